//! 3×3 convolutions by Winograd's F(2×2, 3×3), which takes 16 multiplications for a 2×2 tile of pixels instead of 36.
//!
//! Tiles and filters are transformed to 16 points, by additions and halving alone. At each point the channels meet in a
//! matrix product. The rounding error is that of the plain sum, but relative to the largest terms in the tile.
//!
//! A transform turns an infinity into a NaN, so a result that is not finite is given up, for the caller to compute plainly.

// Indexed loops over arrays of constant size unroll into registers, which iterator chains do not always do.
#![allow(clippy::needless_range_loop)]

use std::iter::zip;
use std::ops::{Add, Mul, Neg, Range, Sub};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fearless_simd::{Simd, SimdBase};

use super::{Geometry, Image, window};
use crate::kernels::contraction::{Matrix, StridedArray, Tiler, widest_tile};
use crate::kernels::pool::Scratch;
use crate::kernels::simd::{Lane, vectorized, with_simd};
use crate::kernels::stored::Target;
use crate::kernels::threads::{SharedMut, parallel_for, piece, thread_count};

const POINTS: usize = 16;
/// So many tiles are taken through all the steps together, in the cache.
const BLOCK: usize = 48;
/// The same for the weight's gradient, where they are the terms of a sum.
const SUMMED_BLOCK: usize = 96;
/// Keeps the points apart in the cache's sets.
const GAP: usize = 16;

/// Whether a convolution to an output of this shape can be done here, and is large enough to repay the transforms.
pub(super) fn suits<T>(geometry: Geometry, weight: [usize; 4], [batch, _, height, width]: [usize; 4]) -> bool {
    let Geometry { stride, dilation, padding, groups } = geometry;
    let [filters, inputs, kernel @ ..] = weight;
    size_of::<T>() == 4
        && (kernel, stride, dilation, groups) == ([3, 3], [1, 1], [1, 1], 1)
        && padding.iter().all(|&padding| padding <= 2)
        && [filters, inputs].iter().all(|&channels| channels >= 32 && channels.is_multiple_of(16))
        && height.min(width) >= 7
        && batch * height * width >= 8 * BLOCK
}

/// The convolution of `input` to an image of `size`. Returns whether `out` holds it.
pub(super) fn convolve<T: Lane>(
    input: Image<T>,
    weight: Image<T>,
    bias: Option<StridedArray<T, 1>>,
    (padding, size): ([usize; 2], [usize; 2]),
    out: &Target<T>,
) -> bool {
    let ([filters, inputs, ..], copy) = (weight.shape, &mut None);
    let (input, tiling) = (channels_last(input, copy), Tiling::new(input.shape[0], size));
    let width = panel_width::<T>(filters);
    let panels = transformed_filters(weight, width);
    let bias: Vec<T> = (0..filters).map(|filter| bias.map_or(T::zero(), |bias| bias.get([filter]))).collect();
    let is_finite = AtomicBool::new(true);
    let blocks = tiling.len().div_ceil(BLOCK).next_multiple_of(thread_count());
    parallel_for(blocks, &|block| {
        let tiles = piece(tiling.len(), blocks, block);
        let (points, spacing) = transformed_tiles::<T, 4>(input, &tiling, tiles.clone(), padding, inputs);
        let (mut sums, mut pixels) = (Scratch::new(POINTS * (BLOCK * width + GAP)), Scratch::new(BLOCK * 4 * filters));
        let mut tiler = Tiler::default();
        for (index, panel) in panels.chunks(POINTS * inputs * width).enumerate() {
            for (point, (panel, sums)) in
                zip(panel.chunks(inputs * width), sums.chunks_mut(BLOCK * width + GAP)).enumerate()
            {
                let points = Matrix::row_major(&points[point * spacing..], [tiles.len(), inputs], inputs);
                tiler.multiply(points, panel, width, sums, false);
            }
            with_simd!(|simd| for tile in 0..tiles.len() {
                let from = spaced(&sums[tile * width..], BLOCK * width + GAP, width);
                transform::<_, T, 4, 2>(
                    simd,
                    from,
                    &mut pixels[tile * 4 * filters + index * width..],
                    filters,
                    Line::Pixels,
                );
            });
        }
        let (mut spare, mut all_finite) = (Scratch::new(filters), true);
        vectorized(
            #[inline(always)]
            || {
                for (tile, pixels) in zip(tiles, pixels.chunks(4 * filters)) {
                    let [item, top, left] = tiling.corner(tile);
                    for (index, pixel) in pixels.chunks(filters).enumerate() {
                        let (row, column) = (top + index / 2, left + index % 2);
                        if row < size[0] && column < size[1] {
                            let start = ((item * size[0] + row) * size[1] + column) * filters;
                            zip(&mut *spare, zip(pixel, &bias)).for_each(|(to, (&sum, &bias))| *to = sum + bias);
                            all_finite &= are_finite(pixel);
                            // SAFETY: each pixel is in one tile.
                            unsafe { out.write(start, &spare) };
                        }
                    }
                }
            },
        );
        is_finite.fetch_and(all_finite, Relaxed);
    });
    is_finite.into_inner()
}

/// The weight's gradient, by the transpose of each step. Returns whether `out` holds it.
pub(super) fn correlate<T: Lane>(input: Image<T>, upstream: Image<T>, padding: [usize; 2], out: &Target<T>) -> bool {
    let ([batch, filters, size @ ..], inputs, copies) = (upstream.shape, input.shape[1], (&mut None, &mut None));
    let (input, upstream) = (channels_last(input, copies.0), channels_last(upstream, copies.1));
    let (tiling, width) = (Tiling::new(batch, size), panel_width::<T>(filters));
    let (panels, panel_len) = (filters / width, POINTS * inputs * width);
    // A cut of the tiles costs a copy of the sums, and a cut of the filters transforms the input again.
    let tile_parts = thread_count().min(tiling.len() / (2 * filters)).max(1);
    let filter_parts = thread_count().div_ceil(tile_parts).min(panels);
    let mut sums = Scratch::<T>::new(tile_parts * panels * panel_len);
    let shared = SharedMut::new(&mut sums);
    parallel_for(tile_parts * filter_parts, &|task| {
        let (part, own) = (task / filter_parts, piece(panels, filter_parts, task % filter_parts));
        let (all_tiles, mut tiler) = (piece(tiling.len(), tile_parts, part), Tiler::default());
        let blocks = all_tiles.len().div_ceil(SUMMED_BLOCK);
        let upstream = upstream.narrowed(1, own.start * width..own.end * width);
        for block in 0..blocks {
            let Range { start, end } = piece(all_tiles.len(), blocks, block);
            let tiles = all_tiles.start + start..all_tiles.start + end;
            let (points, spacing) = transformed_tiles::<T, 4>(input, &tiling, tiles.clone(), padding, inputs);
            let (weights, weight_spacing) = transformed_tiles::<T, 2>(upstream, &tiling, tiles.clone(), [0, 0], width);
            for point in 0..POINTS {
                let points = Matrix::row_major(&points[point * spacing..], [tiles.len(), inputs], inputs).t();
                for (panel, weights) in zip(own.clone(), weights[point * weight_spacing..].chunks(tiles.len() * width))
                {
                    let start = (part * panels + panel) * panel_len + point * inputs * width;
                    // SAFETY: tasks differ in their part or their panels.
                    tiler.multiply(
                        points,
                        weights,
                        width,
                        unsafe { shared.slice(start..start + inputs * width) },
                        block > 0,
                    );
                }
            }
        }
    });
    let is_finite = AtomicBool::new(true);
    parallel_for(panels, &|panel| {
        // SAFETY: each task has its own panel of every part.
        let of_part = |part: usize| unsafe {
            shared.slice((part * panels + panel) * panel_len..(part * panels + panel + 1) * panel_len)
        };
        let (total, len) = (of_part(0), inputs * width);
        (1..tile_parts).for_each(|part| zip(&mut *total, of_part(part)).for_each(|(total, term)| *total += *term));
        let (mut taps, mut filter) = (Scratch::new(9 * (len + GAP)), Scratch::new(9 * inputs));
        with_simd!(|simd| transform::<_, T, 4, 3>(simd, spaced(total, len, len), &mut taps, len + GAP, Line::Taps));
        for column in 0..width {
            for (channel, to) in filter.as_chunks_mut::<9>().0.iter_mut().enumerate() {
                *to = std::array::from_fn(|tap| taps[tap * (len + GAP) + channel * width + column]);
            }
            is_finite.fetch_and(are_finite(&filter), Relaxed);
            // SAFETY: each filter is in one panel.
            unsafe { out.write((panel * width + column) * filter.len(), &filter) };
        }
    });
    is_finite.into_inner()
}

/// The images of a batch, in tiles of 2×2 pixels.
struct Tiling([usize; 3]);

impl Tiling {
    fn new(batch: usize, size: [usize; 2]) -> Self {
        Self([batch, size[0].div_ceil(2), size[1].div_ceil(2)])
    }

    fn len(&self) -> usize {
        self.0.iter().product()
    }

    /// A tile's image, and its first row and column.
    #[inline(always)]
    fn corner(&self, tile: usize) -> [usize; 3] {
        let [_, rows, columns] = self.0;
        [tile / columns / rows, tile / columns % rows * 2, tile % columns * 2]
    }
}

fn channels_last<'a, T: Lane>(image: Image<'a, T>, copy: &'a mut Option<Scratch<T>>) -> Image<'a, T> {
    window(image, [0, 0], [image.shape[2], image.shape[3]], false, copy)
}

/// The filters are taken so many at a time.
fn panel_width<T: Lane>(filters: usize) -> usize {
    widest_tile::<T>().min(1 << filters.trailing_zeros())
}

#[inline(always)]
fn are_finite<T: Lane>(values: &[T]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// `[panel, point, input channel, width]`.
fn transformed_filters<T: Lane>(weight: Image<T>, width: usize) -> Scratch<T> {
    let [filters, inputs, ..] = weight.shape;
    let mut panels = Scratch::new(POINTS * inputs * filters);
    let (shared, len) = (SharedMut::new(&mut panels), inputs * width);
    parallel_for(filters / width, &|panel| {
        let mut taps = Scratch::new(9 * (len + GAP));
        for channel in 0..inputs {
            for column in 0..width {
                for tap in 0..9 {
                    taps[tap * (len + GAP) + channel * width + column] =
                        weight.get([panel * width + column, channel, tap / 3, tap % 3]);
                }
            }
        }
        // SAFETY: each task has its own panel.
        let to = unsafe { shared.slice(panel * POINTS * len..(panel + 1) * POINTS * len) };
        with_simd!(|simd| transform::<_, T, 3, 4>(simd, spaced(&taps, len + GAP, len), to, len, Line::Filter));
    });
    panels
}

/// The points of `N`×`N` pixels from `padding` before each tile's corner, and how far apart they are. Each point is
/// `[panel, tile, width]`, for panels of `width` channels.
fn transformed_tiles<T: Lane, const N: usize>(
    image: Image<T>,
    tiling: &Tiling,
    tiles: Range<usize>,
    padding: [usize; 2],
    width: usize,
) -> (Scratch<T>, usize) {
    let [_, channels, size @ ..] = image.shape;
    let spacing = tiles.len() * channels + GAP;
    let (mut points, zeros, mut spare) =
        (Scratch::new(POINTS * spacing), Scratch::zeroed(channels), Scratch::new(N * N * channels));
    with_simd!(|simd| for (index, tile) in tiles.clone().enumerate() {
        let ([item, top, left], mut pixels) = (tiling.corner(tile), [[&zeros[..]; N]; N]);
        for (at, spare) in spare.chunks_mut(channels).enumerate() {
            let (row, column) = ((top + at / N).wrapping_sub(padding[0]), (left + at % N).wrapping_sub(padding[1]));
            if row < size[0] && column < size[1] {
                let start = image.offset_of([item, 0, row, column]);
                pixels[at / N][at % N] = image.source.data.read(start..start + channels, spare);
            }
        }
        for first in (0..channels).step_by(width) {
            let mut from = pixels;
            from.as_flattened_mut().iter_mut().for_each(|pixel| *pixel = &pixel[first..][..width]);
            let to = &mut points[first * tiles.len() + index * width..];
            transform::<_, T, N, 4>(simd, from, to, spacing, if N == 4 { Line::Input } else { Line::Upstream });
        }
    });
    (points, spacing)
}

#[inline(always)]
fn spaced<T, const N: usize>(values: &[T], spacing: usize, len: usize) -> [[&[T]; N]; N] {
    let mut slices = [[&values[..0]; N]; N];
    for index in 0..N * N {
        slices[index / N][index % N] = &values[index * spacing..][..len];
    }
    slices
}

/// A transform along one axis.
#[derive(Clone, Copy)]
enum Line {
    /// From 4 pixels to points.
    Input,
    /// From 3 taps to points.
    Filter,
    /// From points to 2 pixels.
    Pixels,
    /// The transpose of `Pixels`.
    Upstream,
    /// The transpose of `Filter`.
    Taps,
}

impl Line {
    /// Places that a line does not have hold anything.
    #[inline(always)]
    fn apply<V>(self, [a, b, c, d]: [V; 4], half: V) -> [V; 4]
    where
        V: Copy + Add<Output = V> + Sub<Output = V> + Mul<Output = V> + Neg<Output = V>,
    {
        match self {
            Self::Input => [a - c, b + c, c - b, b - d],
            Self::Filter => [a, (a + c + b) * half, (a + c - b) * half, c],
            Self::Pixels => [a + b + c, b - c - d, a, a],
            Self::Upstream => [a, a + b, a - b, -b],
            Self::Taps => [a + (b + c) * half, (b - c) * half, d + (b + c) * half, a],
        }
    }
}

/// Applies `line` along both axes of `from`, whose slices are whole vectors of one length. The `M`×`M` results start
/// `spacing` apart in `to`.
#[inline(always)]
fn transform<S: Simd, T: Lane, const N: usize, const M: usize>(
    simd: S,
    from: [[&[T]; N]; N],
    to: &mut [T],
    spacing: usize,
    line: Line,
) {
    let (len, lanes, half) = (from[0][0].len(), T::Native::<S>::LEN, T::Native::splat(simd, T::of(0.5)));
    assert!(from.as_flattened().iter().all(|slice| slice.len() == len) && (M * M - 1) * spacing + len <= to.len());
    for at in (0..len / lanes).map(|vector| vector * lanes) {
        let mut columns = [[half; 4]; 4];
        for j in 0..N {
            for i in 0..N {
                // SAFETY: the lengths were checked.
                columns[j][i] = T::Native::from_slice(simd, unsafe { from[i][j].get_unchecked(at..at + lanes) });
            }
            columns[j] = line.apply(columns[j], half);
        }
        for i in 0..M {
            let row = line.apply([columns[0][i], columns[1][i], columns[2][i], columns[3][i]], half);
            for j in 0..M {
                let start = (i * M + j) * spacing + at;
                // SAFETY: as above.
                row[j].store_slice(unsafe { to.get_unchecked_mut(start..start + lanes) });
            }
        }
    }
}
