//! Two-dimensional convolution and its two backward passes, each as a contraction over a padded copy of an image.
//!
//! Shapes are `[batch, channels, height, width]` and `[out, in / groups, height, width]`. Inputs may have any strides.
//! Images come out channels-last, and weights row-major. No matrix of patches is ever built. Half floats are widened
//! as they are padded or, where each meets only one tap, as they are packed.

mod winograd;

use super::contraction::{Addend, AxisLoop, Source, StridedArray, Tiler, contract};
use super::pool::Scratch;
use super::simd::{Lane, vectorized};
use super::stored::Target;
use super::threads::parallel_chunks;

pub(crate) type Image<'a, T> = StridedArray<'a, T, 4>;

/// Output position `o` and tap `t` meet input position `o * stride + t * dilation - padding`, along each axis.
/// Whatever lies outside the input, on either side, counts as zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub(crate) stride: [usize; 2],
    pub(crate) padding: [usize; 2],
    pub(crate) dilation: [usize; 2],
    pub(crate) groups: usize,
}

/// Writes an image of `size` with a channel for each filter.
pub(crate) fn convolve<T: Lane>(
    input: Image<T>,
    weight: Image<T>,
    bias: Option<StridedArray<T, 1>>,
    geometry: Geometry,
    size: [usize; 2],
    out: Target<T>,
) {
    let [filters, _, kernel @ ..] = weight.shape;
    let shape = [input.shape[0], filters, size[0], size[1]];
    if winograd::suits::<T>(geometry, weight.shape, shape)
        && winograd::convolve(input, weight, bias, (geometry.padding, size), &out)
    {
        return;
    }
    let (input_copy, weight_copy) = (&mut None, &mut None);
    let input = window(input, geometry.padding, geometry.reach(size, kernel), kernel != [1, 1], input_copy);
    let weight = arranged(weight, weight_copy);
    let loops = geometry.loops(shape, weight.shape, input.strides, weight.strides, channels_last(shape));
    let mut loops = loops.map(|(len, strides)| AxisLoop::new(len, strides));
    let ([_, group, filter, ..], (addend, bias_stride)) = (&mut loops, addend(bias));
    *group = group.with_addend(bias_stride * (filters / geometry.groups) as isize);
    *filter = filter.with_addend(bias_stride);
    contract(&loops, input.source, weight.source, addend, out);
}

/// The gradient of [`convolve`] for its weight, whose last two axes are `kernel`.
pub(crate) fn correlate<T: Lane>(
    input: Image<T>,
    upstream: Image<T>,
    geometry: Geometry,
    kernel: [usize; 2],
    out: Target<T>,
) {
    let [_, filters, size @ ..] = upstream.shape;
    let shape = [filters, input.shape[1] / geometry.groups, kernel[0], kernel[1]];
    if winograd::suits::<T>(geometry, shape, upstream.shape)
        && winograd::correlate(input, upstream, geometry.padding, &out)
    {
        return;
    }
    let (input_copy, upstream_copy) = (&mut None, &mut None);
    let input = window(input, geometry.padding, geometry.reach(size, kernel), kernel != [1, 1], input_copy);
    let upstream = window(upstream, [0, 0], size, geometry.groups > 1, upstream_copy);
    let strides = [shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1].map(|stride| stride as isize);
    let loops = geometry.loops(upstream.shape, shape, input.strides, strides, upstream.strides);
    let loops = loops.map(|(len, [input, weight, upstream])| AxisLoop::new(len, [input, upstream, weight]));
    contract(&loops, input.source, upstream.source, Addend::Zero, out);
}

/// The gradient of [`convolve`] for an input of `size`, plus a bias: a transposed convolution.
///
/// Positions that are equal modulo the stride meet the same taps, so each such phase is a convolution of its own,
/// and no product with an inserted zero is computed.
pub(crate) fn convolve_transposed<T: Lane>(
    upstream: Image<T>,
    weight: Image<T>,
    bias: Option<StridedArray<T, 1>>,
    geometry: Geometry,
    size: [usize; 2],
    mut out: Target<T>,
) {
    if out.len() == 0 {
        return;
    }
    let (Geometry { stride, padding, dilation, groups }, [filters, inputs, kernel @ ..]) = (geometry, weight.shape);
    if winograd::suits::<T>(geometry, weight.shape, [upstream.shape[0], inputs, size[0], size[1]]) {
        let turned = weight.transposed(0, 1).reversed(2).reversed(3);
        if winograd::convolve(upstream, turned, bias, (padding.map(|padding| 2 - padding), size), &out) {
            return;
        }
    }
    let margin = [0, 1].map(|at| ((kernel[at] - 1) * dilation[at]).saturating_sub(padding[at]) / stride[at]);
    let extent = [0, 1].map(|at| margin[at] + (size[at] - 1 + padding[at]) / stride[at] + 1);
    let (upstream_copy, weight_copy) = (&mut None, &mut None);
    let upstream = window(upstream, margin, extent, kernel != [1, 1], upstream_copy);
    let weight = arranged(weight, weight_copy);
    let (batch, (addend, bias_stride)) = (upstream.shape[0], addend(bias));
    let (from, by, to) = (upstream.strides, weight.strides, channels_last([batch, inputs * groups, size[0], size[1]]));
    let (group_filters, group_inputs) = ((filters / groups) as isize, inputs as isize);
    let channels = [
        AxisLoop::new(batch, [from[0], 0, to[0]]),
        AxisLoop::new(groups, [from[1] * group_filters, by[0] * group_filters, group_inputs])
            .with_addend(bias_stride * group_inputs),
        AxisLoop::new(filters / groups, [from[1], by[0], 0]),
        AxisLoop::new(inputs, [0, by[1], 1]).with_addend(bias_stride),
    ];
    for row in 0..stride[0].min(size[0]) {
        for column in 0..stride[1].min(size[1]) {
            let (mut upstream, mut weight, mut loops) = (upstream, weight, channels.to_vec());
            for (at, phase) in [row, column].into_iter().enumerate() {
                let (axis, stride, dilation, position) = (2 + at, stride[at], dilation[at], phase + padding[at]);
                let mut taps = (0..kernel[at]).filter(|tap| tap * dilation % stride == position % stride);
                let count = taps.clone().count();
                let (first, second) = (taps.next(), taps.next());
                if let Some(first) = first {
                    let start = (margin[at] * stride + position - first * dilation) / stride;
                    upstream = upstream.narrowed(axis, start..extent[at]);
                    weight = weight.narrowed(axis, first..kernel[at]);
                }
                let step = second.zip(first).map_or(0, |(second, first)| second - first);
                loops.extend([
                    AxisLoop::new((size[at] - phase).div_ceil(stride), [from[axis], 0, to[axis] * stride as isize]),
                    AxisLoop::new(
                        count,
                        [-from[axis] * (step * dilation / stride) as isize, by[axis] * step as isize, 0],
                    ),
                ]);
            }
            let out = out.tail(row * to[2] as usize + column * to[3] as usize);
            contract(&loops, upstream.source, weight.source, addend, out);
        }
    }
}

impl Geometry {
    /// How much of the padded input an output of `size` reads.
    fn reach(self, size: [usize; 2], kernel: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|at| size[at].saturating_sub(1) * self.stride[at] + (kernel[at] - 1) * self.dilation[at] + 1)
    }

    /// The length of each loop of a convolution, and its strides in the input, weight and output.
    fn loops(
        self,
        [batch, filters, height, width]: [usize; 4],
        [_, inputs, tap_rows, tap_columns]: [usize; 4],
        input: [isize; 4],
        weight: [isize; 4],
        output: [isize; 4],
    ) -> [(usize, [isize; 3]); 8] {
        let [stride, dilation] = [self.stride, self.dilation].map(|pair| pair.map(|step| step as isize));
        let filters = filters / self.groups;
        [
            (batch, [input[0], 0, output[0]]),
            (self.groups, [input[1] * inputs as isize, weight[0] * filters as isize, output[1] * filters as isize]),
            (filters, [0, weight[0], output[1]]),
            (inputs, [input[1], weight[1], 0]),
            (height, [input[2] * stride[0], 0, output[2]]),
            (width, [input[3] * stride[1], 0, output[3]]),
            (tap_rows, [input[2] * dilation[0], weight[2], 0]),
            (tap_columns, [input[3] * dilation[1], weight[3], 0]),
        ]
    }
}

fn addend<T>(bias: Option<StridedArray<T, 1>>) -> (Addend<T>, isize) {
    bias.map_or((Addend::Zero, 0), |bias| (Addend::Bias(bias.source), bias.strides[0]))
}

fn channels_last([_, channels, height, width]: [usize; 4]) -> [isize; 4] {
    [height * width * channels, 1, width * channels, channels].map(|stride| stride as isize)
}

/// Where one kind of channel is too few to fill a vector, vectors run along the other, which must then be dense.
fn arranged<'a, T: Lane>(weight: Image<'a, T>, copy: &'a mut Option<Scratch<T>>) -> Image<'a, T> {
    match weight.shape {
        [_, ..=4, kernel @ ..] => window(weight.transposed(0, 1), [0, 0], kernel, true, copy).transposed(0, 1),
        [..=4, _, kernel @ ..] => window(weight, [0, 0], kernel, true, copy),
        [_, _, kernel @ ..] if kernel != [1, 1] => window(weight, [0, 0], kernel, true, copy),
        _ => weight,
    }
}

/// A channels-last image of `size` that holds `image` from `corner` on, and zeros around it. If that takes a copy, or
/// it must `widen` half floats, the copy is kept in `copy`.
fn window<'a, T: Lane>(
    image: Image<'a, T>,
    corner: [usize; 2],
    size: [usize; 2],
    widen: bool,
    copy: &'a mut Option<Scratch<T>>,
) -> Image<'a, T> {
    const ELEMENTS_PER_TASK: usize = 1 << 14;
    let Image { source: Source { data, .. }, shape: [batch, channels, height, width], strides } = image;
    let has_dense_channels = channels == 1 || strides[1] == 1;
    let fits = corner == [0, 0] && size[0] <= height && size[1] <= width && has_dense_channels;
    if fits && !(widen && data.half().is_some()) {
        return image;
    }
    let shape = [batch, channels, size[0], size[1]];
    let copy = copy.insert(Scratch::new(shape.into_iter().fold(1, usize::saturating_mul)));
    let (line_len, left) = (size[1] * channels, corner[1].min(size[1]));
    let kept = left * channels..size[1].min(left + width) * channels;
    parallel_chunks(copy, line_len, ELEMENTS_PER_TASK.div_ceil(line_len.max(1)), |first, lines| {
        let mut tiler = Tiler::default();
        for (index, line) in (first..).zip(lines.chunks_mut(line_len)) {
            let row = (index % size[0]).wrapping_sub(corner[0]);
            if row >= height || kept.is_empty() {
                line.fill(T::zero());
                continue;
            }
            line[..kept.start].fill(T::zero());
            line[kept.end..].fill(T::zero());
            let pixels = image.transposed(1, 2).matrix(index / size[0], row).t().narrowed(0, 0..kept.len() / channels);
            if has_dense_channels && strides[3] == channels as isize {
                vectorized(
                    #[inline(always)]
                    || data.copy_to(pixels.source.offset, &mut line[kept.clone()]),
                );
            } else {
                tiler.pack(pixels, &mut line[kept.clone()], channels);
            }
        }
    });
    Image { source: (&copy[..]).into(), shape, strides: channels_last(shape) }
}
