//! Contractions, convolutions, Fourier transforms and the linear algebra that StableHLO has.

use super::syntax::{array, list, padding};
use super::value::Value;
use crate::eager::{Comparison, Stencil};
use crate::tensor::{DType, Spec};

/// By default a GPU rounds f32 operands to TF32, which loses nothing of a half float that was widened.
fn precision(left: Value, right: Value) -> String {
    let is_short = |x: Value| x.dtype() != DType::F32 || x.half_behind().is_some();
    let level = if left.writer.tf32 || (is_short(left) && is_short(right)) { "DEFAULT" } else { "HIGHEST" };
    format!("precision_config = [#stablehlo<precision {level}>, #stablehlo<precision {level}>]")
}

pub(super) fn contract<'w>(
    left: Value<'w>,
    right: Value<'w>,
    batch: &[Vec<usize>; 2],
    summed: &[Vec<usize>; 2],
    result: &Spec,
) -> Value<'w> {
    // Tensor cores multiply halves into f32 directly.
    let halves = left.half_behind().zip(right.half_behind()).filter(|(left, right)| left.dtype() == right.dtype());
    let (left, right) = halves.unwrap_or((left, right));
    let batch = format!("lhs_batching_dimensions = {:?}, rhs_batching_dimensions = {:?}", batch[0], batch[1]);
    let summed = format!("lhs_contracting_dimensions = {:?}, rhs_contracting_dimensions = {:?}", summed[0], summed[1]);
    let attributes = format!("dot_dimension_numbers = #stablehlo.dot<{batch}, {summed}>, {}", precision(left, right));
    left.op("dot_general", &[right], &attributes).result(result.clone())
}

/// How StableHLO's convolution slides along one axis.
struct Slide {
    stride: usize,
    /// The distances between neighbours, in the input and in the kernel.
    dilations: [usize; 2],
    /// What comes before the input. What comes after follows from the size of the result.
    before: isize,
}

/// One of StableHLO's convolutions, whose spatial axes all come last.
struct Convolution {
    /// The roles of the first two axes of the input, the kernel and the result.
    roles: [&'static str; 3],
    slides: Vec<Slide>,
    feature_groups: usize,
    batch_groups: usize,
}

impl Convolution {
    fn apply<'w>(self, input: Value<'w>, kernel: Value<'w>, result: &Spec) -> Value<'w> {
        let pair = |(axis, slide): (usize, &Slide)| {
            let span = |shape: &[usize], step: usize| ((shape[2 + axis] - 1) * step) as isize;
            let covered = span(result.shape(), slide.stride) + span(&kernel.shape(), slide.dilations[1]);
            let after = covered - span(&input.shape(), slide.dilations[0]) - slide.before;
            // Up to a stride's worth more changes nothing, and libraries are quickest with equal padding.
            let fitting = after..after + slide.stride as isize;
            [slide.before, [slide.before, 0].into_iter().find(|it| fitting.contains(it)).unwrap_or(after)]
        };
        let spatial = || (0..self.slides.len()).map(|axis| axis.to_string());
        let [from, by, to] = self.roles.map(|roles| list([roles.to_owned()].into_iter().chain(spatial())));
        let attributes = [
            format!("dimension_numbers = #stablehlo.conv<[{from}]x[{by}]->[{to}]>"),
            format!("window_strides = {}", array(self.slides.iter().map(|it| it.stride))),
            format!("padding = {}", padding(&Vec::from_iter(self.slides.iter().enumerate().map(pair)))),
            format!("lhs_dilation = {}", array(self.slides.iter().map(|it| it.dilations[0]))),
            format!("rhs_dilation = {}", array(self.slides.iter().map(|it| it.dilations[1]))),
            format!("feature_group_count = {} : i64", self.feature_groups),
            format!("batch_group_count = {} : i64", self.batch_groups),
            precision(input, kernel),
        ];
        input.op("convolution", &[kernel], &list(attributes)).result(result.clone())
    }
}

pub(super) fn convolution<'w>(
    x: Value<'w>,
    weight: Value<'w>,
    stencils: &[Stencil],
    groups: usize,
    result: &Spec,
) -> Value<'w> {
    let slide = |it: &Stencil| Slide { stride: it.stride, dilations: [1, it.dilation], before: it.padding[0] };
    let slides = stencils.iter().map(slide).collect();
    Convolution { roles: ["b, f", "o, i", "b, f"], slides, feature_groups: groups, batch_groups: 1 }
        .apply(x, weight, result)
}

/// Slides the flipped weight over the gradient, which is spread out by the stride.
pub(super) fn input_gradient<'w>(
    g: Value<'w>,
    weight: Value<'w>,
    stencils: &[Stencil],
    groups: usize,
    result: &Spec,
) -> Value<'w> {
    let shape = weight.shape();
    let (filters, channels, taps) = (shape[0] / groups, shape[1], &shape[2..]);
    // The groups move from the axis of the filters to that of the channels.
    let split = weight.reshape(&[groups, filters, channels * taps.iter().product::<usize>()]);
    let regrouped = if groups == 1 { weight } else { split.permute(&[1, 0, 2]) };
    let flipped = regrouped.reshape(&[&[filters, groups * channels], taps].concat()).reverse(2..shape.len());
    let slide = |it: &Stencil| {
        let before = ((it.size - 1) * it.dilation) as isize - it.padding[0];
        Slide { stride: 1, dilations: [it.stride, it.dilation], before }
    };
    let slides = stencils.iter().map(slide).collect();
    Convolution { roles: ["b, f", "i, o", "b, f"], slides, feature_groups: groups, batch_groups: 1 }
        .apply(g, flipped, result)
}

/// Slides the gradient over the input, and sums over the batch.
pub(super) fn weight_gradient<'w>(
    x: Value<'w>,
    g: Value<'w>,
    stencils: &[Stencil],
    groups: usize,
    result: &Spec,
) -> Value<'w> {
    let slide = |it: &Stencil| Slide { stride: it.dilation, dilations: [1, it.stride], before: it.padding[0] };
    let slides = stencils.iter().map(slide).collect();
    Convolution { roles: ["f, b", "i, o", "f, b"], slides, feature_groups: 1, batch_groups: groups }.apply(x, g, result)
}

/// StableHLO transforms the last axes, and at most three.
pub(super) fn fourier<'w>(x: Value<'w>, axes: &[usize]) -> Value<'w> {
    let rank = x.spec().rank();
    axes.chunks(3).fold(x, |x, axes| {
        let order = Vec::from_iter((0..rank).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()));
        let mut back = Vec::from_iter(0..rank);
        back.sort_by_key(|&axis| order[axis]);
        let (moved, lengths) = (x.permute(&order), array(axes.iter().map(|&axis| x.shape()[axis])));
        let attributes = format!("fft_type = #stablehlo<fft_type FFT>, fft_length = {lengths}");
        moved.op("fft", &[], &attributes).like(moved).permute(&back)
    })
}

/// StableHLO leaves anything in the upper triangle.
pub(super) fn cholesky(a: Value) -> Value {
    let factor = a.op("cholesky", &[], "lower = true").like(a);
    let [row, column] =
        [2, 1].map(|back| Value::iota(a.writer, a.spec().with_dtype(DType::I32), a.spec().rank() - back));
    row.compare(Comparison::GreaterEqual, column).select(factor, a.filled(0.0))
}

pub(super) fn solve_triangular<'w>(a: Value<'w>, b: Value<'w>, upper: bool) -> Value<'w> {
    let plain = "left_side = true, unit_diagonal = false, transpose_a = #stablehlo<transpose NO_TRANSPOSE>";
    a.op("triangular_solve", &[b], &format!("{plain}, lower = {}", !upper)).like(b)
}
