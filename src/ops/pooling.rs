//! Max and average pooling under a sliding window.

use super::Ints;
use super::channels::{channels_last, in_order};
use super::decomposing::{repeat_each, widened};
use super::resize::{by_images, check_image, per_axis, resample, weighted, with_image_size};
use crate::eager::facts::{AxisMap, Linearity};
use crate::eager::{AttrType, Attrs, Call, Op, Reducer, attrs, by_float, define_ops, refuse, run_all};
use crate::error::{OrPanic, Result, ensure, error};
use crate::kernels::math::Real;
use crate::kernels::pooling::resample::{Divisor, Span, averages};
use crate::kernels::pooling::{Window, max::MaxPool};
use crate::tensor::{DType, Element, Shape, Spec, Tensor};

/// Far above any use, and low enough that arithmetic on windows cannot overflow.
const LARGEST_SETTING: i64 = i32::MAX as i64;

// Each list has an entry for each pooled axis. A `divisor_override` of 0 is none.
macro_rules! pool_attrs {
    ($($name:ident $type:ident),*) => {
        &[
            ("window", AttrType::Ints),
            ("stride", AttrType::Ints),
            ("padding", AttrType::Ints),
            ("ceil_mode", AttrType::Bool),
            $((stringify!($name), AttrType::$type)),*
        ]
    };
}

define_ops!(
    /// Returns the maxima and, as i32, the pixel of its image that each came from.
    pub(crate) static MAX_POOL: Op = Op::new("MaxPool", 1..=1, infer_max, by_float!(max))
        .with_attrs(pool_attrs!(dilation Ints))
        .with_axes(AxisMap::Listed(by_images))
        .with_decomposition(decompose_max)
        .with_defaults(|| attrs!(ceil_mode = false));

    /// Takes the maxima's gradient and their pixels, and adds each to its pixel.
    pub(crate) static MAX_POOL_GRAD: Op = Op::new("MaxPoolGrad", 2..=2, infer_max_grad, by_float!(max_grad))
        .with_attrs(pool_attrs!(dilation Ints, input_size Shape))
        .with_axes(AxisMap::Listed(by_images))
        .linear(Linearity::Joint)
        .with_decomposition(widened!(decompose_max_grad))
        .with_defaults(|| attrs!(ceil_mode = false));

    /// Takes a tensor like the input and the maxima's pixels, and reads it at them.
    pub(crate) static MAX_POOL_GRAD_GRAD: Op =
        Op::new("MaxPoolGradGrad", 2..=2, infer_max_grad_grad, by_float!(max_grad_grad))
            .with_attrs(pool_attrs!(dilation Ints))
            .with_axes(AxisMap::Listed(by_images))
            .linear(Linearity::Joint)
            .with_decomposition(decompose_max_grad_grad)
            .with_defaults(|| attrs!(ceil_mode = false));

    pub(crate) static AVG_POOL: Op = Op::new("AvgPool", 1..=1, infer_average, by_float!(average))
        .with_attrs(pool_attrs!(count_include_pad Bool, divisor_override Int))
        .with_axes(AxisMap::Listed(by_images))
        .linear(Linearity::Joint)
        .with_decomposition(widened!(decompose_average))
        .with_defaults(average_defaults);

    pub(crate) static AVG_POOL_GRAD: Op = Op::new("AvgPoolGrad", 1..=1, infer_average_grad, by_float!(average))
        .with_attrs(pool_attrs!(count_include_pad Bool, divisor_override Int, input_size Shape))
        .with_axes(AxisMap::Listed(by_images))
        .linear(Linearity::Joint)
        .with_decomposition(widened!(decompose_average_grad))
        .with_defaults(average_defaults);
);

/// A pooling window and how it slides. Each size is one integer for all pooled axes, or a list with one for each.
///
/// A bare size converts into it: `x.max_pool2d(2)` is `x.max_pool2d(Pool::new(2))`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pool {
    window: Vec<i64>,
    stride: Vec<i64>,
    padding: Vec<i64>,
    dilation: Vec<i64>,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Option<usize>,
}

impl<I: Ints> From<I> for Pool {
    fn from(window: I) -> Self {
        Self::new(window)
    }
}

impl Pool {
    /// A window of this size that steps by its own size, with no padding.
    pub fn new(window: impl Ints) -> Self {
        Self {
            window: window.to_ints(),
            stride: window.to_ints(),
            padding: vec![0],
            dilation: vec![1],
            ceil_mode: false,
            count_include_pad: true,
            divisor_override: None,
        }
    }

    /// How far the window steps.
    pub fn stride(self, stride: impl Ints) -> Self {
        Self { stride: stride.to_ints(), ..self }
    }

    /// How much is added at each end, at most half a window: -∞ for a maximum, and zeros for an average.
    pub fn padding(self, padding: impl Ints) -> Self {
        Self { padding: padding.to_ints(), ..self }
    }

    /// For a maximum, the distance between the elements of a window. It is 1 by default.
    pub fn dilation(self, dilation: impl Ints) -> Self {
        Self { dilation: dilation.to_ints(), ..self }
    }

    /// Whether a last window that overhangs the end is kept. By default it is not.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// For an average, whether padding counts in the divisor. By default it does.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }

    /// For an average, what to divide each window's sum by, in place of its size.
    pub fn divisor_override(self, divisor: usize) -> Self {
        Self { divisor_override: Some(divisor), ..self }
    }

    /// The attributes that both kinds of pooling have.
    fn attrs(&self, axes: usize) -> Result<Attrs> {
        let window = per_axis("window", &self.window, axes)?;
        let (stride, padding) = (per_axis("stride", &self.stride, axes)?, per_axis("padding", &self.padding, axes)?);
        Ok(attrs!(window = window, stride = stride, padding = padding, ceil_mode = self.ceil_mode))
    }

    pub(super) fn max_attrs(&self, axes: usize) -> Result<Attrs> {
        let applies = self.count_include_pad && self.divisor_override.is_none();
        ensure!(applies, "count_include_pad and divisor_override apply to averages only");
        Ok(self.attrs(axes)?.with("dilation", per_axis("dilation", &self.dilation, axes)?))
    }

    pub(super) fn average_attrs(&self, axes: usize) -> Result<Attrs> {
        ensure!(self.dilation.iter().all(|&dilation| dilation == 1), "dilation applies to maxima only");
        ensure!(self.divisor_override != Some(0), "divisor_override must not be 0");
        let attrs = self.attrs(axes)?.with("count_include_pad", self.count_include_pad);
        Ok(attrs.with("divisor_override", self.divisor_override.unwrap_or(0)))
    }
}

impl Tensor {
    /// The maximum under each window along the last axis of `[batch, channels, length]` or `[channels, length]`.
    ///
    /// # Panics
    /// As [`max_pool2d`](Self::max_pool2d) does.
    #[track_caller]
    pub fn max_pool1d(&self, pool: impl Into<Pool>) -> Tensor {
        self.pool(&MAX_POOL, pool.into().max_attrs(1))
    }

    /// The maximum under each window over `[batch, channels, height, width]`, where the batch axis is optional.
    ///
    /// NaN wins. Of equal elements, the first takes the whole gradient.
    ///
    /// ```
    /// # use gradtape::{Pool, prelude::*};
    /// let x = Tensor::new([[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]]);
    /// assert_eq!(x.max_pool2d(2), Tensor::new([[[5.0]]]));
    /// assert_eq!(x.max_pool2d(Pool::new(2).ceil_mode(true)), Tensor::new([[[5.0, 6.0]]]));
    /// ```
    ///
    /// # Panics
    /// If the rank or dtype is wrong, the window does not fit, or an option is out of range.
    #[track_caller]
    pub fn max_pool2d(&self, pool: impl Into<Pool>) -> Tensor {
        self.pool(&MAX_POOL, pool.into().max_attrs(2))
    }

    /// The mean under each window over `[batch, channels, height, width]`, where the batch axis is optional.
    ///
    /// # Panics
    /// As [`max_pool2d`](Self::max_pool2d) does.
    #[track_caller]
    pub fn avg_pool2d(&self, pool: impl Into<Pool>) -> Tensor {
        self.pool(&AVG_POOL, pool.into().average_attrs(2))
    }

    #[track_caller]
    fn pool(&self, op: &'static Op, attrs: Result<Attrs>) -> Tensor {
        match attrs {
            Ok(attrs) => run_all(op, vec![self.into()], attrs).or_panic().swap_remove(0),
            Err(error) => refuse(op.name(), &[self], error),
        }
    }
}

fn average_defaults() -> Attrs {
    attrs!(ceil_mode = false, count_include_pad = true, divisor_override = 0)
}

fn windows(attrs: &Attrs) -> Result<Vec<Window>> {
    let (axes, is_dilated) = (attrs.ints("window").len(), attrs.get("dilation").is_some());
    ensure!(axes == 1 || axes == 2, "the window must have 1 or 2 axes, but has {axes}");
    let setting = |name, axis: usize, least| {
        let values = attrs.ints(name);
        let is_valid = values.len() == axes && (least..=LARGEST_SETTING).contains(&values[axis]);
        ensure!(is_valid, "the {name} must be {axes} value(s) from {least} to {LARGEST_SETTING}, but is {values:?}");
        Ok(values[axis] as usize)
    };
    let window = |axis| {
        let (size, stride, padding) =
            (setting("window", axis, 1)?, setting("stride", axis, 1)?, setting("padding", axis, 0)?);
        ensure!(padding <= size / 2, "the padding, {padding}, is more than half of the window, {size}");
        Ok(Window { size, stride, padding, dilation: if is_dilated { setting("dilation", axis, 1)? } else { 1 } })
    };
    (0..axes).map(window).collect()
}

fn pooled(x: &Spec, attrs: &Attrs) -> Result<Spec> {
    let windows = windows(attrs)?;
    let size = check_image(x, windows.len())?;
    let places: Shape =
        windows.iter().zip(size).map(|(window, &len)| window.places(len, attrs.bool("ceil_mode"))).collect();
    if places.contains(&0) {
        let extents: Vec<_> = windows.iter().map(Window::extent).collect();
        return Err(error!(
            InvalidArgument,
            "the window spans {extents:?}, more than the input's {size:?} and its padding"
        ));
    }
    with_image_size(x, &places)
}

fn infer_max(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let y = pooled(inputs[0], attrs)?;
    let pixels: usize = check_image(inputs[0], attrs.ints("window").len())?.iter().product();
    ensure!(i32::try_from(pixels).is_ok(), "an image may have at most {} pixels", i32::MAX);
    Ok(vec![y.clone(), y.with_dtype(DType::I32)])
}

fn infer_max_grad(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let x = with_image_size(inputs[0], attrs.shape("input_size"))?;
    ensure!(infer_max(&[&x], attrs)?.iter().eq(inputs.iter().copied()), "the inputs must be like MaxPool's outputs");
    Ok(vec![x])
}

fn infer_max_grad_grad(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let mut outputs = infer_max(inputs, attrs)?;
    ensure!(outputs.pop().as_ref() == Some(inputs[1]), "the second input must be like MaxPool's second output");
    Ok(outputs)
}

fn infer_average(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let divisor = attrs.int("divisor_override");
    ensure!(divisor >= 0, "divisor_override must not be negative, but is {divisor}");
    Ok(vec![pooled(inputs[0], attrs)?])
}

fn infer_average_grad(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let x = with_image_size(inputs[0], attrs.shape("input_size"))?;
    ensure!(infer_average(&[&x], attrs)?[0] == *inputs[0], "the gradient must be like AvgPool's output");
    Ok(vec![x])
}

/// The kernel between these shapes, and the order of axes that it works in. A single pooled axis is the width.
fn max_pool(attrs: &Attrs, input: &[usize], output: &[usize]) -> Result<(MaxPool, Shape)> {
    fn pair<T: Copy>(all: &[T], axes: usize, unit: T) -> [T; 2] {
        [if axes == 2 { all[all.len() - 2] } else { unit }, all[all.len() - 1]]
    }
    let windows = windows(attrs)?;
    let (axes, channel) = (windows.len(), input.len() - windows.len() - 1);
    let (windows, channels) = (pair(&windows, axes, Window::UNIT), input[channel]);
    let kernel = MaxPool { windows, input: pair(input, axes, 1), output: pair(output, axes, 1), channels };
    Ok((kernel, channels_last(input.len(), channel)))
}

fn max<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (kernel, order) = max_pool(call.attrs(), call.input(0).shape(), call.outputs[0].shape())?;
    let allocate = |index| Tensor::allocate_in_order(&call.outputs[index], order.iter().copied());
    let (mut y, mut winners) = (allocate(0)?, allocate(1)?);
    kernel.forward::<T>(in_order(call.input(0), &order)?.values(), y.values_mut(), winners.values_mut());
    Ok(vec![y, winners])
}

fn max_grad<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    route(call, call.outputs[0].shape(), MaxPool::scatter::<T>)
}

fn max_grad_grad<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    route(call, call.input(0).shape(), MaxPool::gather::<T>)
}

/// Moves values to or from their winners.
fn route<T: Element>(call: &Call, input: &[usize], how: fn(&MaxPool, &[T], &[i32], &mut [T])) -> Result<Vec<Tensor>> {
    let (kernel, order) = max_pool(call.attrs(), input, call.input(1).shape())?;
    let mut out = Tensor::allocate_in_order(&call.outputs[0], order.iter().copied())?;
    how(
        &kernel,
        in_order(call.input(0), &order)?.values(),
        in_order(call.input(1), &order)?.values(),
        out.values_mut(),
    );
    Ok(vec![out])
}

/// The number of each pixel of an image of this size.
fn pixels(size: &[usize]) -> Tensor {
    Tensor::iota(size.iter().product()).cast(DType::I32).reshape(size)
}

fn decompose_max(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, windows, output) = (&inputs[0], windows(attrs)?, pooled(inputs[0].spec(), attrs)?);
    let first = x.rank() - windows.len();
    let places = &output.shape()[first..];
    let maxima = x.reduce_windows(Reducer::Max, &windows, places);

    let (mut values, mut pixels, mut largest) = (x.clone(), pixels(&x.shape()[first..]), maxima.clone());
    for (axis, window) in windows.iter().enumerate().rev() {
        values = values.patches(first + axis, window, places[axis], f64::NEG_INFINITY);
        pixels = pixels.patches(axis, window, places[axis], -1.0);
        largest = largest.unsqueeze((first + axis + 1) as isize);
    }
    // The last NaN has the highest rank, then the first of the largest, and padding the lowest.
    let ranks = values.eq(largest).logical_and(pixels.ge(0)).select(-&pixels - 1, i32::MIN);
    let taps: Vec<_> = (0..windows.len()).map(|axis| first + 2 * axis + 1).collect();
    let best = values.is_nan().select(pixels, ranks).max(taps);
    Ok(vec![maxima, best.ge(0).select(&best, best.eq(i32::MIN).select(-1, -&best - 1))])
}

/// An axis of a window's places, replaced by two: each of the `len` elements that it slid over, and the places from
/// which it could reach that. Past either end they hold `fill`.
fn covering(x: &Tensor, axis: usize, window: &Window, len: usize, fill: f64) -> Tensor {
    let stride = window.stride.min(len + window.padding);
    let size = window.extent().div_ceil(window.stride);
    let earlier = Window { size, padding: size - 1, ..Window::UNIT };
    let reaching = x.patches(axis, &earlier, (len + window.padding).div_ceil(stride), fill);
    repeat_each(&reaching, axis, stride).narrow(axis as isize, window.padding, len)
}

/// Each pixel looks for the windows that it won, which needs no scatter.
fn decompose_max_grad(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (windows, size) = (windows(attrs)?, attrs.shape("input_size"));
    let (mut g, mut winners, mut pixels) = (inputs[0].clone(), inputs[1].clone(), pixels(size));
    let first = g.rank() - windows.len();
    for (axis, window) in windows.iter().enumerate().rev() {
        g = covering(&g, first + axis, window, size[axis], 0.0);
        winners = covering(&winners, first + axis, window, size[axis], -1.0);
        pixels = pixels.unsqueeze(axis as isize + 1);
    }
    let places: Vec<_> = (0..windows.len()).map(|axis| first + 2 * axis + 1).collect();
    Ok(vec![winners.eq(pixels).select(g, 0.0).sum(places)])
}

fn decompose_max_grad_grad(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let first = inputs[0].rank() - attrs.ints("window").len();
    let [x, winners] = [0, 1].map(|index| inputs[index].flatten(first as isize..));
    let in_range = winners.clamp(0, x.shape()[first] - 1);
    Ok(vec![winners.eq(&in_range).select(x.gather_in_range(&in_range, first), 0.0).reshape(inputs[1].shape())])
}

fn average_spans(attrs: &Attrs, windows: &[Window], axis: usize, len: usize, places: usize) -> Vec<Span> {
    let divisor = match attrs.int("divisor_override") {
        0 if attrs.bool("count_include_pad") => Divisor::ElementsAndPadding,
        0 => Divisor::Elements,
        fixed => Divisor::Fixed(if axis == 0 { fixed as usize } else { 1 }),
    };
    averages(windows[axis], len, places, divisor)
}

fn average<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (windows, attrs) = (windows(call.attrs())?, call.attrs());
    resample::<T>(call, windows.len(), &|axis, len, places| average_spans(attrs, &windows, axis, len, places))
}

/// A tensor like the output, divided by the divisor of each window over an image of this size.
fn divided(mut y: Tensor, attrs: &Attrs, size: &[usize]) -> Result<Tensor> {
    let (windows, first) = (windows(attrs)?, y.rank() - size.len());
    for (axis, &len) in size.iter().enumerate() {
        let spans = average_spans(attrs, &windows, axis, len, y.shape()[first + axis]);
        let weights = spans.iter().map(|span| span.weight(span.inputs.start)).collect();
        y = weighted(&y, weights, &[spans.len()], size.len() - axis - 1)?;
    }
    Ok(y)
}

fn decompose_average(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, windows, output) = (&inputs[0], windows(attrs)?, pooled(inputs[0].spec(), attrs)?);
    let first = x.rank() - windows.len();
    let sums = x.reduce_windows(Reducer::Sum, &windows, &output.shape()[first..]);
    Ok(vec![divided(sums, attrs, &x.shape()[first..])?])
}

fn decompose_average_grad(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (mut windows, size) = (windows(attrs)?, attrs.shape("input_size"));
    let (mut g, first) = (divided(inputs[0].clone(), attrs, size)?, inputs[0].rank() - size.len());
    for ((axis, window), &len) in (first..).zip(&mut windows).zip(size) {
        if window.stride == window.size {
            g = covering(&g, axis, window, len, 0.0).squeeze(axis as isize + 1);
            *window = Window::UNIT;
        } else {
            g = g.spread_along(axis, len + window.size - 1, [window.size - 1 - window.padding, window.stride], 0.0);
            *window = Window { size: window.size, ..Window::UNIT };
        }
    }
    let is_done = windows.iter().all(|window| window.size == 1);
    Ok(vec![if is_done { g } else { g.reduce_windows(Reducer::Sum, &windows, size) }])
}
