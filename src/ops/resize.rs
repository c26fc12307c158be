//! Interpolation, and the pooling that is given its output's size.

use std::ops::Range;

use super::channels::{in_order, inner_len, nearest_order};
use super::decomposing::{filled, repeat_each, replacing_axis, widened, with_trailing_axes};
use super::{Ints, same_float};
use crate::eager::facts::{AxisMap, CallSpec, Linearity, Way};
use crate::eager::{AttrType, Attrs, Call, Op, attrs, by_float, define_ops, refuse, run};
use crate::error::{Result, ensure, error};
use crate::kernels::math::Real;
use crate::kernels::pool::ensure_room;
use crate::kernels::pooling::resample::{self as kernel, Filter, Span, interpolations};
use crate::tensor::{Element, Shape, Spec, Tensor};

const ATTRS: &[(&str, AttrType)] = &[
    ("size", AttrType::Shape),
    ("mode", AttrType::String),
    ("align_corners", AttrType::Bool),
    ("input_size", AttrType::Shape),
];

define_ops!(
    pub(crate) static RESIZE: Op = Op::new("Resize", 1..=1, infer, by_float!(resize))
        .with_attrs(ATTRS.split_at(3).0)
        .with_axes(AxisMap::Listed(by_images))
        .linear(Linearity::Joint)
        .with_decomposition(widened!(decompose))
        .with_defaults(|| attrs!(align_corners = false));

    pub(crate) static RESIZE_GRAD: Op = Op::new("ResizeGrad", 1..=1, infer_grad, by_float!(resize))
        .with_attrs(ATTRS)
        .with_axes(AxisMap::Listed(by_images))
        .linear(Linearity::Joint)
        .with_decomposition(widened!(decompose))
        .with_defaults(|| attrs!(align_corners = false));
);

/// How [`Tensor::resize`] finds each new value. These are the modes of PyTorch's `interpolate`, with no antialiasing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The pixel under the new pixel's first corner.
    Nearest,
    /// The pixel under the new pixel's centre.
    NearestExact,
    /// Linear along each axis: bilinear for an image.
    Linear,
    /// [`Linear`](Self::Linear) with `align_corners`: the centres of the corner pixels stay in place, not their edges.
    LinearAligned,
    /// Cubic along each axis: bicubic for an image. It can overshoot.
    Cubic,
    /// [`Cubic`](Self::Cubic) with `align_corners`.
    CubicAligned,
    /// The mean of the pixels that the new pixel overlaps.
    Area,
}

impl Tensor {
    /// Resamples the spatial axes of `[batch, channels, ...]` to `size`: one integer for each, or one for all.
    ///
    /// ```
    /// # use gradtape::{Interpolation, prelude::*};
    /// let x = Tensor::new([[[[0.0, 4.0]]]]);
    /// assert_eq!(x.resize([1, 4], Interpolation::Nearest), Tensor::new([[[[0.0, 0.0, 4.0, 4.0]]]]));
    /// assert_eq!(x.resize([1, 4], Interpolation::Linear), Tensor::new([[[[0.0, 1.0, 3.0, 4.0]]]]));
    /// ```
    ///
    /// # Panics
    /// If the dtype is not a float, `size` does not fit the rank, or an old or new size is not positive.
    #[track_caller]
    pub fn resize(&self, size: impl Ints, interpolation: Interpolation) -> Tensor {
        self.resize_last(self.rank().saturating_sub(2).max(1), &size.to_ints(), interpolation)
    }

    /// Averages `[batch, channels, height, width]` down to `size`, with windows chosen to cover it evenly. The batch
    /// axis is optional.
    ///
    /// # Panics
    /// As [`resize`](Self::resize) does, except that a new size may be 0.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, size: impl Ints) -> Tensor {
        self.resize_last(2, &size.to_ints(), Interpolation::Area)
    }

    #[track_caller]
    fn resize_last(&self, axes: usize, size: &[i64], interpolation: Interpolation) -> Tensor {
        let size = per_axis("size", size, axes).and_then(|size| {
            ensure!(size.iter().all(|&len| len >= 0), "the size {size:?} is negative");
            Ok(size.iter().map(|&len| len as usize).collect::<Vec<_>>())
        });
        let (mode, align_corners) = match interpolation {
            Interpolation::Nearest => ("nearest", false),
            Interpolation::NearestExact => ("nearest-exact", false),
            Interpolation::Linear => ("linear", false),
            Interpolation::LinearAligned => ("linear", true),
            Interpolation::Cubic => ("cubic", false),
            Interpolation::CubicAligned => ("cubic", true),
            Interpolation::Area => ("area", false),
        };
        match size {
            Ok(size) => run(&RESIZE, [self.into()], attrs!(size = size, mode = mode, align_corners = align_corners)),
            Err(error) => refuse("Resize", &[self], error),
        }
    }
}

pub(super) fn per_axis(name: &str, values: &[i64], axes: usize) -> Result<Vec<i64>> {
    ensure!(values.len() == 1 || values.len() == axes, "the {name} {values:?} is not for {axes} spatial axes");
    Ok(values.iter().cycle().take(axes).copied().collect())
}

/// Checks that `x` is floats with channels, perhaps a batch, and `axes` spatial axes. Returns the sizes of those.
pub(super) fn check_image(x: &Spec, axes: usize) -> Result<&[usize]> {
    same_float(&[x])?;
    let fits = axes > 0 && (axes + 1..=axes + 2).contains(&x.rank());
    ensure!(fits, "the input must be [batch, channels, ...] or [channels, ...], with {axes} spatial axes");
    let size = &x.shape()[x.rank() - axes..];
    ensure!(!size.contains(&0), "a spatial axis is empty");
    Ok(size)
}

/// `x` with other sizes for its last axes.
pub(super) fn with_image_size(x: &Spec, size: &[usize]) -> Result<Spec> {
    ensure!(size.len() < x.rank(), "the size {size:?} leaves no axis for channels");
    let resized = x.with_shape([&x.shape()[..x.rank() - size.len()], size].concat());
    resized.byte_size().map(|_| resized)
}

/// The first axis holds the images or, if there is no batch, the channels. Neither mix.
pub(super) fn by_images(call: &CallSpec) -> Vec<Way> {
    vec![call.carrying(0, 2)]
}

fn filter(attrs: &Attrs) -> Result<Filter> {
    match (attrs.string("mode"), attrs.bool("align_corners")) {
        ("nearest", false) => Ok(Filter::Nearest),
        ("nearest-exact", false) => Ok(Filter::NearestExact),
        ("area", false) => Ok(Filter::Area),
        ("linear", align_corners) => Ok(Filter::Linear { align_corners }),
        ("cubic", align_corners) => Ok(Filter::Cubic { align_corners }),
        (mode, _) => Err(error!(
            InvalidArgument,
            "the mode must be linear or cubic or, without align_corners, nearest, nearest-exact or area, but is {mode:?}"
        )),
    }
}

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let size = attrs.shape("size");
    check_image(inputs[0], size.len())?;
    ensure!(matches!(filter(attrs)?, Filter::Area) || !size.contains(&0), "the size {size:?} is empty");
    Ok(vec![with_image_size(inputs[0], size)?])
}

fn infer_grad(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let x = with_image_size(inputs[0], attrs.shape("input_size"))?;
    ensure!(infer(&[&x], attrs)?[0] == *inputs[0], "the gradient must be like Resize's output");
    Ok(vec![x])
}

fn resize<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let filter = filter(call.attrs())?;
    resample::<T>(call, call.attrs().shape("size").len(), &|_, from, to| interpolations(filter, from, to))
}

/// Maps each of the last `axes` axes in turn, by the spans for its number and its sizes before and after. An op
/// that has an `input_size` is a gradient, and applies the transpose.
pub(super) fn resample<T: Real + Element>(
    call: &Call,
    axes: usize,
    spans: &dyn Fn(usize, usize, usize) -> Vec<Span>,
) -> Result<Vec<Tensor>> {
    let (x, target) = (call.input(0), &call.outputs[0]);
    if x.numel() == 0 || target.numel() == 0 {
        return Ok(vec![Tensor::build(target.shape(), |out| out.fill(T::zero()))?]);
    }
    let first = x.rank() - axes;
    let order = nearest_order(x, first - 1);
    let mut current = in_order(x, &order)?.into_owned();
    // The last axis is the slowest to map, so it goes when the tensor is smallest. No step outgrows both ends.
    let mut steps: Shape = (first..x.rank()).collect();
    steps.sort_by_key(|&axis| if target.shape()[axis] > x.shape()[axis] { 2 * x.rank() - axis } else { axis });
    for axis in steps {
        let mut shape = Shape::from_slice(current.shape());
        let (from, to) = (std::mem::replace(&mut shape[axis], target.shape()[axis]), target.shape()[axis]);
        let mut next = Tensor::allocate_in_order(&target.with_shape(&shape), order.iter().copied())?;
        ensure_room(from.max(to), 2 * size_of::<Span>(), "positions along an axis")?;
        let (inner, out) = (inner_len(&shape, &order, axis), next.values_mut::<T>());
        match call.attrs().get("input_size") {
            None => kernel::forward(current.values(), from, inner, &spans(axis - first, from, to), out),
            Some(_) => kernel::backward(current.values(), to, inner, &spans(axis - first, to, from), out),
        }
        current = next;
    }
    Ok(vec![current])
}

fn decompose(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (mut x, filter, is_gradient) = (inputs[0].clone(), filter(attrs)?, attrs.get("input_size").is_some());
    let size = attrs.shape(if is_gradient { "input_size" } else { "size" });
    let (first, target) = (x.rank() - size.len(), with_image_size(x.spec(), size)?);
    if x.numel() == 0 || target.numel() == 0 {
        return Ok(vec![filled(0.0, target.shape(), x.dtype())]);
    }
    // Shrinking first keeps every step as small as the larger end.
    let mut axes: Shape = (first..x.rank()).collect();
    axes.sort_by_key(|&axis| target.shape()[axis] > x.shape()[axis]);
    for axis in axes {
        let (from, to) = (x.shape()[axis], target.shape()[axis]);
        x = if is_gradient {
            let spans = interpolations(filter, to, from);
            weighted_sums(&x, axis, &kernel::readers(&spans, to), &|input, output| spans[output].weight(input))?
        } else {
            let spans = interpolations(filter, from, to);
            let sources: Vec<_> = spans.iter().map(|span| span.inputs.clone()).collect();
            weighted_sums(&x, axis, &sources, &|output, input| spans[output].weight(input))?
        };
    }
    Ok(vec![x])
}

/// For each range of `sources` along an axis, the sum of its elements, each times `weight(range, element)`.
fn weighted_sums(
    x: &Tensor,
    axis: usize,
    sources: &[Range<usize>],
    weight: &dyn Fn(usize, usize) -> f64,
) -> Result<Tensor> {
    let (len, count, taps) = (x.shape()[axis], sources.len(), sources.iter().map(Range::len).fold(1, usize::max));
    let (mut positions, mut weights) = (Vec::new(), Vec::new());
    for (index, range) in sources.iter().enumerate() {
        for source in range.start..range.start + taps {
            positions.push(source.min(len - 1) as i64);
            weights.push(if source < range.end { weight(index, source) } else { 0.0 });
        }
    }
    // Whole factors, up or down, need no lookup.
    let repeats = positions.len() / len;
    let is_even = positions.len() == repeats * len && (0..).zip(&positions).all(|(at, &it)| it == at / repeats as i64);
    let mut terms = match is_even {
        true => repeat_each(x, axis, repeats).reshape(replacing_axis(x.shape(), axis, &[count, taps])),
        false => x.take_in_range(&Tensor::from_vec(positions, [count, taps])?, axis),
    };
    let trailing = x.rank() - axis - 1;
    if weights.contains(&0.0) {
        // A neighbour with no weight must not pass on its infinity or NaN.
        let is_read = weights.iter().map(|&weight| weight != 0.0).collect();
        terms = with_trailing_axes(&Tensor::from_vec(is_read, [count, taps])?, trailing).select(terms, 0.0);
    }
    Ok(weighted(&terms, weights, &[count, taps], trailing)?.sum(axis + 1))
}

/// `x` times weights of a `shape`, which lie along the axes before its `trailing` ones.
pub(super) fn weighted(x: &Tensor, weights: Vec<f64>, shape: &[usize], trailing: usize) -> Result<Tensor> {
    if weights.iter().all(|&weight| weight == weights[0]) {
        return Ok(x * weights[0]);
    }
    Ok(x * with_trailing_axes(&Tensor::from_vec(weights, shape)?.converted(x.dtype())?, trailing))
}
