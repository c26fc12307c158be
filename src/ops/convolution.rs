//! Convolution along one or two axes, its transpose, and its gradient for the weight.
//!
//! The three are one sum seen from three sides, so each one's gradients are the other two.

use super::decomposing::{widened, with_trailing_axes};
use super::{Ints, MaybeOperand, Operand, or_refuse, same_float};
use crate::eager::facts::Share::{Cut, Term, Whole};
use crate::eager::facts::{Autocast, AxisMap, CallSpec, Linearity, Way};
use crate::eager::{
    AttrType, Attrs, Call, Input, Op, Primitive, Stencil, attrs, by_float, define_ops, run_with_optional,
};
use crate::error::{OrPanic, Result, ensure};
use crate::kernels::convolution::{Geometry, Image, convolve, convolve_transposed, correlate};
use crate::kernels::simd::Lane;
use crate::tensor::{Element, Shape, Spec, Tensor};

define_ops!(
    /// Inputs: an image, the weight, and perhaps a bias.
    pub(crate) static CONV: Op = Op::new("Conv", 2..=3, infer_conv, by_float!(reads_halves compute))
        .with_attrs(ATTRS.split_at(5).0)
        .with_axes(AxisMap::Listed(|call| image_ways(call, 0)))
        .linear(Linearity::Product)
        .with_flops(|call| flops(call.output(), call.input(1)))
        .with_autocast(Autocast::Half)
        .with_primitive(|x, attrs| primitive(x, attrs, |stencils, groups| Primitive::Convolution { stencils, groups }))
        .with_decomposition(widened!(|x, attrs| with_bias_apart(&CONV, x, attrs)))
        .with_defaults(|| attrs!(groups = 1));

    /// Takes the attributes of the convolution whose transpose it is.
    pub(crate) static CONV_TRANSPOSE: Op =
        Op::new("ConvTranspose", 2..=3, infer_transpose, by_float!(reads_halves compute))
            .with_attrs(ATTRS.split_at(5).0)
            .with_axes(AxisMap::Listed(|call| image_ways(call, 1)))
            .linear(Linearity::Product)
            .with_flops(|call| flops(call.input(0), call.input(1)))
            .with_autocast(Autocast::Half)
            .with_primitive(|x, attrs| {
                primitive(x, attrs, |stencils, groups| Primitive::ConvolutionTranspose { stencils, groups })
            })
            .with_decomposition(widened!(|x, attrs| with_bias_apart(&CONV_TRANSPOSE, x, attrs)))
            .with_defaults(|| attrs!(groups = 1));

    /// Inputs: a convolution's input, and its output's gradient.
    pub(crate) static CONV_WEIGHT_GRADIENT: Op =
        Op::new("ConvWeightGradient", 2..=2, infer_weight_gradient, by_float!(reads_halves compute))
            .with_attrs(ATTRS)
            .with_axes(AxisMap::Listed(weight_gradient_ways))
            .linear(Linearity::Product)
            .with_flops(|call| flops(call.input(1), call.output()))
            .with_autocast(Autocast::Half)
            .with_primitive(|x, attrs| {
                primitive(x, attrs, |stencils, groups| Primitive::ConvolutionWeightGradient { stencils, groups })
            })
            .with_defaults(|| attrs!(groups = 1));
);

/// The lists have an entry for each spatial axis. A negative `end_padding` crops.
const ATTRS: &[(&str, AttrType)] = &[
    ("stride", AttrType::Ints),
    ("dilation", AttrType::Ints),
    ("start_padding", AttrType::Ints),
    ("end_padding", AttrType::Ints),
    ("groups", AttrType::Int),
    ("kernel", AttrType::Shape),
];
/// The largest stride, dilation or padding. It keeps the kernels' arithmetic on offsets from overflowing.
const LARGEST_STEP: i64 = 1 << 24;

/// How a convolution moves over its input. Each length is one number for all spatial axes, or one for each.
///
/// ```
/// # use gradtape::prelude::*;
/// let (x, weight) = (Tensor::ones([8, 3, 32, 32], DType::F32), Tensor::ones([16, 3, 3, 3], DType::F32));
/// let y = x.conv2d(&weight, None, ConvOptions::new().stride(2).padding([1, 0]));
/// assert_eq!(y.shape(), [8, 16, 16, 15]);
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct ConvOptions {
    stride: Vec<i64>,
    dilation: Vec<i64>,
    /// `None` keeps the input's size.
    padding: Option<Vec<i64>>,
    output_padding: Vec<i64>,
    pub(crate) groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self { stride: vec![1], dilation: vec![1], padding: Some(vec![0]), output_padding: vec![0], groups: 1 }
    }
}

impl ConvOptions {
    /// A stride and dilation of 1, no padding, and one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between neighbouring windows.
    pub fn stride(self, stride: impl Ints) -> Self {
        Self { stride: stride.to_ints(), ..self }
    }

    /// The distance between neighbouring taps of a window.
    pub fn dilation(self, dilation: impl Ints) -> Self {
        Self { dilation: dilation.to_ints(), ..self }
    }

    /// How many zeros surround the input on each side. A transposed convolution crops its output by as much.
    pub fn padding(self, padding: impl Ints) -> Self {
        Self { padding: Some(padding.to_ints()), ..self }
    }

    /// Pads so that the output is as large as the input, with any odd zero at the end. The stride must be 1.
    pub fn same_padding(self) -> Self {
        Self { padding: None, ..self }
    }

    /// Lengthens the output of a transposed convolution at its end. It must be less than the stride or the dilation.
    pub fn output_padding(self, output_padding: impl Ints) -> Self {
        Self { output_padding: output_padding.to_ints(), ..self }
    }

    /// Splits the channels into this many groups that do not mix. One for each input channel is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// What [`groups`](Self::groups) set, which a weight's shape depends on.
    pub fn group_count(&self) -> usize {
        self.groups
    }

    /// The attributes for a call of `op` along so many `axes`.
    fn checked(&self, op: &Op, axes: usize, input: &[usize], weight: &[usize]) -> Result<Attrs> {
        let (rank, transposed) = (axes + 2, *op == CONV_TRANSPOSE);
        ensure!(weight.len() == rank, "the weight must have {rank} axes");
        ensure!(
            (rank - 1..=rank).contains(&input.len()),
            "the input must have {rank} axes, or one fewer with no batch"
        );
        let attrs = self.to_attrs(&weight[2..], transposed)?;
        if transposed {
            // The op itself allows an empty output, as the gradient for an empty input.
            let size = Sliding::new(&attrs, &weight[2..])?.input_size(&input[input.len() - axes..])?;
            ensure!(!size.contains(&0), "the padding leaves an empty output, of size {size:?}");
        }
        Ok(attrs)
    }

    pub(super) fn to_attrs(&self, kernel: &[usize], transposed: bool) -> Result<Attrs> {
        let axes = kernel.len();
        let per_axis = |name: &str, values: &[i64], least: i64| {
            ensure!(
                values.len() == 1 || values.len() == axes,
                "the {name} {values:?} must be one number, or one for each of {axes} axes"
            );
            check_range(name, values, least)?;
            Ok(values.iter().copied().cycle().take(axes).collect::<Vec<_>>())
        };
        let (stride, dilation) = (per_axis("stride", &self.stride, 1)?, per_axis("dilation", &self.dilation, 1)?);
        let extra = per_axis("output padding", &self.output_padding, 0)?;
        let (start, end) = match &self.padding {
            Some(padding) => {
                let start = per_axis("padding", padding, 0)?;
                let end: Vec<i64> = start.iter().zip(&extra).map(|(padding, extra)| padding - extra).collect();
                (start, end)
            }
            None => {
                ensure!(!transposed, "a transposed convolution has no `same_padding`");
                ensure!(stride.iter().all(|&step| step == 1), "`same_padding` needs a stride of 1, not {stride:?}");
                let totals = kernel.iter().zip(&dilation).map(|(&taps, step)| (taps as i64 - 1).saturating_mul(*step));
                totals.map(|total| (total / 2, total - total / 2)).unzip()
            }
        };
        ensure!(
            transposed || extra.iter().all(|&extra| extra == 0),
            "only a transposed convolution has output padding"
        );
        ensure!(
            (0..axes).all(|axis| extra[axis] < stride[axis].max(dilation[axis])),
            "the output padding {extra:?} must be less than the stride {stride:?} or the dilation {dilation:?}"
        );
        Ok(attrs!(stride = stride, dilation = dilation, start_padding = start, end_padding = end, groups = self.groups))
    }
}

macro_rules! convolutions {
    ($($(#[$doc:meta])* $name:ident $OP:ident $axes:literal;)+) => {
        impl Tensor {$(
            $(#[$doc])*
            ///
            /// The batch axis may be left out, and the bias, one value for each output channel, may be `None`. The
            /// result has its channels last in memory. See [`ConvOptions`] for an example.
            ///
            /// # Panics
            /// If the shapes, dtypes and options do not fit each other, or the output would have no positions.
            #[track_caller]
            pub fn $name(&self, weight: impl Operand, bias: impl MaybeOperand, options: impl AsRef<ConvOptions>) -> Tensor {
                let (weight, bias) = (weight.into_input(self.dtype()), bias.into_optional_input(self.dtype()));
                self.convolved(&$OP, $axes, weight, bias, options.as_ref())
            }
        )+}
    };
}

convolutions! {
    /// Slides a weight `[outputs, channels / groups, taps]` along `[batch, channels, length]`, without flipping it.
    conv1d CONV 1;
    /// Slides a weight `[outputs, channels / groups, rows, columns]` over `[batch, channels, height, width]`, without
    /// flipping it.
    conv2d CONV 2;
    /// The transpose of [`conv1d`](Self::conv1d), with a weight `[channels, outputs / groups, taps]`.
    conv_transpose1d CONV_TRANSPOSE 1;
    /// The transpose of [`conv2d`](Self::conv2d), with a weight `[channels, outputs / groups, rows, columns]`.
    conv_transpose2d CONV_TRANSPOSE 2;
}

impl AsRef<ConvOptions> for ConvOptions {
    fn as_ref(&self) -> &ConvOptions {
        self
    }
}

impl Tensor {
    #[track_caller]
    fn convolved(
        &self,
        op: &'static Op,
        axes: usize,
        weight: Input,
        bias: Option<Input>,
        options: &ConvOptions,
    ) -> Tensor {
        let attrs = or_refuse(op.name(), &[self, &weight], options.checked(op, axes, self.shape(), weight.shape()));
        if self.rank() == axes + 1 {
            return run_with_optional(op, [self.unsqueeze(0).into(), weight], bias, attrs).or_panic().squeeze(0);
        }
        run_with_optional(op, [self.into(), weight], bias, attrs).or_panic()
    }
}

fn check_range(name: &str, values: &[i64], least: i64) -> Result<()> {
    let in_range = values.iter().all(|value| (least..=LARGEST_STEP).contains(value));
    ensure!(in_range, "the {name} {values:?} must be from {least} to {LARGEST_STEP}");
    Ok(())
}

/// A convolution's checked attributes, and the size of its kernel.
pub(crate) struct Sliding<'a> {
    stride: &'a [i64],
    dilation: &'a [i64],
    start: &'a [i64],
    end: &'a [i64],
    groups: usize,
    kernel: &'a [usize],
}

impl<'a> Sliding<'a> {
    pub(crate) fn new(attrs: &'a Attrs, kernel: &'a [usize]) -> Result<Self> {
        ensure!(matches!(kernel.len(), 1 | 2), "there must be one or two spatial axes, not {}", kernel.len());
        ensure!(!kernel.contains(&0), "the kernel, of size {kernel:?}, is empty");
        let list = |name, least| {
            let values = attrs.ints(name);
            ensure!(values.len() == kernel.len(), "the {name} {values:?} must have {} entries", kernel.len());
            check_range(name, values, least).map(|()| values)
        };
        let (stride, dilation, groups) = (list("stride", 1)?, list("dilation", 1)?, attrs.int("groups"));
        let (start, end) = (list("start_padding", 0)?, list("end_padding", -LARGEST_STEP)?);
        ensure!(groups > 0, "there must be at least one group, not {groups}");
        Ok(Self { stride, dilation, start, end, groups: groups as usize, kernel })
    }

    /// How many positions of the input lie under the first window, from its first tap to its last.
    fn span(&self, axis: usize) -> i128 {
        (self.kernel[axis] as i128 - 1) * i128::from(self.dilation[axis]) + 1
    }

    fn padding(&self, axis: usize) -> i128 {
        (self.start[axis] + self.end[axis]).into()
    }

    fn output_size(&self, input: &[usize]) -> Result<Shape> {
        let size = |axis: usize| {
            let (padded, span) = (input[axis] as i128 + self.padding(axis), self.span(axis));
            ensure!(
                padded >= span,
                "along spatial axis {axis} the kernel spans {span}, but the padded input only {padded}"
            );
            Ok(((padded - span) / i128::from(self.stride[axis]) + 1) as usize)
        };
        (0..input.len()).map(size).collect()
    }

    /// The smallest input that gives an output of this size.
    fn input_size(&self, output: &[usize]) -> Result<Shape> {
        ensure!(!output.contains(&0), "the input, of size {output:?}, has no positions");
        let size = |axis: usize| {
            let covered = (output[axis] as i128 - 1) * i128::from(self.stride[axis]) + self.span(axis);
            let size = covered - self.padding(axis);
            ensure!(
                size >= 0,
                "along spatial axis {axis} the padding crops {} of {covered} positions",
                self.padding(axis)
            );
            Ok(size.try_into().unwrap_or(usize::MAX))
        };
        (0..output.len()).map(size).collect()
    }

    /// The attributes of the same convolution with no padding past the last window, given its input and output.
    /// With them, its transpose has the input's size.
    pub(crate) fn exact_attrs(&self, input: &[usize], output: &[usize]) -> Attrs {
        let covered = |axis: usize| (output[axis] as i64 - 1) * self.stride[axis] + self.span(axis) as i64;
        let end: Vec<i64> =
            (0..input.len()).map(|axis| covered(axis) - input[axis] as i64 - self.start[axis]).collect();
        let Self { stride, dilation, start, groups, .. } = *self;
        attrs!(stride = stride, dilation = dilation, start_padding = start, end_padding = end, groups = groups)
    }

    fn per_group(&self, count: usize, what: &str) -> Result<usize> {
        ensure!(count.is_multiple_of(self.groups), "{count} {what} do not divide into {} groups", self.groups);
        Ok(count / self.groups)
    }

    fn geometry(&self) -> Geometry {
        let pair = |values: &[i64], absent| as_pair(values, absent).map(|value| value as usize);
        let (stride, dilation, padding) = (pair(self.stride, 1), pair(self.dilation, 1), pair(self.start, 0));
        Geometry { stride, dilation, padding, groups: self.groups }
    }
}

/// One spatial axis is the width of an image with one row.
fn as_pair<T: Copy>(values: &[T], absent: T) -> [T; 2] {
    [if values.len() == 2 { values[0] } else { absent }, values[values.len() - 1]]
}

/// The first two sizes of each of the first two inputs, and their spatial sizes.
fn split_shapes<'a>(inputs: &[&'a Spec]) -> Result<[(usize, usize, &'a [usize]); 2]> {
    same_float(inputs)?;
    let shapes = [inputs[0].shape(), inputs[1].shape()];
    ensure!(shapes[0].len() == shapes[1].len() && shapes[0].len() > 2, "the operands must both have 3 axes, or both 4");
    Ok(shapes.map(|shape| (shape[0], shape[1], &shape[2..])))
}

fn image_spec(inputs: &[&Spec], batch: usize, channels: usize, size: &[usize]) -> Result<Vec<Spec>> {
    if let Some(bias) = inputs.get(2) {
        ensure!(
            bias.shape() == [channels],
            "the bias must have the shape [{channels}], a value for each output channel"
        );
    }
    Ok(vec![inputs[0].with_shape([&[batch, channels], size].concat())])
}

fn infer_conv(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let [(batch, channels, size), (filters, per_filter, kernel)] = split_shapes(inputs)?;
    let sliding = Sliding::new(attrs, kernel)?;
    sliding.per_group(filters, "filters")?;
    let wanted = per_filter.saturating_mul(sliding.groups);
    ensure!(
        channels == wanted,
        "the input has {channels} channels, but the weight takes {wanted} in {} group(s)",
        sliding.groups
    );
    image_spec(inputs, batch, filters, &sliding.output_size(size)?)
}

fn infer_transpose(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let [(batch, channels, size), (wanted, per_channel, kernel)] = split_shapes(inputs)?;
    let sliding = Sliding::new(attrs, kernel)?;
    ensure!(channels == wanted, "the input has {channels} channels, but the weight takes {wanted}");
    sliding.per_group(channels, "channels")?;
    image_spec(inputs, batch, per_channel.saturating_mul(sliding.groups), &sliding.input_size(size)?)
}

fn infer_weight_gradient(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let [(batch, channels, size), (other_batch, filters, output)] = split_shapes(inputs)?;
    let sliding = Sliding::new(attrs, attrs.shape("kernel"))?;
    ensure!(sliding.kernel.len() == size.len(), "the kernel {:?} must have {} axes", sliding.kernel, size.len());
    let wanted = sliding.output_size(size)?;
    ensure!(
        batch == other_batch && *wanted == *output,
        "the gradient must have a batch of {batch} and size {wanted:?}"
    );
    sliding.per_group(filters, "filters")?;
    image_spec(inputs, filters, sliding.per_group(channels, "channels")?, sliding.kernel)
}

/// By images, by the output's channels, which lie along this axis of the weight, and by groups.
fn image_ways(call: &CallSpec, filter_axis: usize) -> Vec<Way> {
    let mut ways = vec![call.carrying(0, 1)];
    if call.attrs.int("groups") == 1 {
        ways.push(call.way(&[Whole, Cut(filter_axis), Cut(0)], &[Cut(1)]));
    }
    ways.push(call.way(&[Cut(1), Cut(0), Cut(0)], &[Cut(1)]).grouped());
    ways
}

fn weight_gradient_ways(call: &CallSpec) -> Vec<Way> {
    let mut ways = vec![Way::new(&[Cut(0), Cut(0)], &[Term])];
    if call.attrs.int("groups") == 1 {
        ways.extend([Way::new(&[Whole, Cut(1)], &[Cut(0)]), Way::new(&[Cut(1), Whole], &[Cut(1)])]);
    }
    ways.push(Way::new(&[Cut(1), Cut(1)], &[Cut(0)]).grouped());
    ways
}

/// Each element of the convolution's output meets each tap of one filter.
fn flops(output: &[usize], weight: &[usize]) -> u128 {
    2 * output.iter().chain(&weight[1..]).map(|&size| size as u128).product::<u128>()
}

fn image<T: Element>(x: &Tensor) -> Image<'_, T> {
    let ([height, width], [row, column]) = (as_pair(&x.shape()[2..], 1), as_pair(&x.strides()[2..], 0));
    let (shape, strides) = (x.shape(), x.strides());
    Image {
        source: x.source(),
        shape: [shape[0], shape[1], height, width],
        strides: [strides[0], strides[1], row, column],
    }
}

fn compute<T: Lane + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (spec, first, second) = (&call.outputs[0], image::<T>(call.input(0)), image(call.input(1)));
    let size = as_pair(&spec.shape()[2..], 1);
    if *call.op == CONV_WEIGHT_GRADIENT {
        let geometry = Sliding::new(call.attrs, &spec.shape()[2..])?.geometry();
        let mut out = Tensor::allocate(spec)?;
        correlate(first, second, geometry, size, out.target());
        return Ok(vec![out]);
    }
    let geometry = Sliding::new(call.attrs, &call.input(1).shape()[2..])?.geometry();
    let mut out = Tensor::allocate_in_order(spec, [0].into_iter().chain(2..spec.rank()).chain([1]))?;
    let kernel = if *call.op == CONV { convolve } else { convolve_transposed };
    kernel(first, second, call.inputs().nth(2).map(Tensor::array), geometry, size, out.target());
    Ok(vec![out])
}

fn primitive(inputs: &[&Spec], attrs: &Attrs, variant: fn(Vec<Stencil>, usize) -> Primitive) -> Option<Primitive> {
    let kernel = if attrs.get("kernel").is_some() { attrs.shape("kernel") } else { &inputs[1].shape()[2..] };
    let Sliding { stride, dilation, start, end, groups, .. } = Sliding::new(attrs, kernel).ok()?;
    let stencil = |axis: usize| Stencil {
        size: kernel[axis],
        stride: stride[axis] as usize,
        dilation: dilation[axis] as usize,
        padding: [start[axis] as isize, end[axis] as isize],
    };
    (inputs.len() == 2).then(|| variant((0..kernel.len()).map(stencil).collect(), groups))
}

fn with_bias_apart(op: &'static Op, inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let image = op.run(&[&inputs[0], &inputs[1]], attrs)?.remove(0);
    Ok(vec![image + with_trailing_axes(&inputs[2], inputs[0].rank() - 2)])
}
