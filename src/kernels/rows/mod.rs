//! Kernels that summarise a row or a channel, and then rewrite it while it is in cache.
//!
//! Sums are kept in f64, so their accuracy does not depend on a row's length. A backward kernel works its statistics
//! out again, which costs little beside reading the row and leaves each op a function of its inputs alone.

pub(crate) mod channel_norm;
pub(crate) mod cross_entropy;
mod moments;
pub(crate) mod row_norm;
pub(crate) mod softmax;

use std::array;
use std::ops::Range;

use super::math::Real;
use super::simd::vectorized;
use super::threads::parallel_chunks;

/// Independent partial results, enough to fill the widest vector.
const LANES: usize = 16;
/// The fewest elements that are worth another thread.
const GRAIN: usize = 4096;
/// Short rows are taken in runs of about this many elements, so that elementwise steps fill their vectors.
const TILE: usize = 1024;

/// Calls `body`, vectorised and in parallel, with runs of whole rows of `out` and their places in it.
#[inline(always)]
fn for_each_tile<T: Send>(out: &mut [T], len: usize, body: impl Fn(Range<usize>, &mut [T]) + Sync) {
    parallel_chunks(out, len, GRAIN.div_ceil(len.max(1)), |first_row, chunk| {
        let tile_len = TILE.div_ceil(len) * len;
        vectorized(
            #[inline(always)]
            || {
                for (index, tile) in chunk.chunks_mut(tile_len).enumerate() {
                    let start = first_row * len + index * tile_len;
                    body(start..start + tile.len(), tile);
                }
            },
        );
    });
}

/// The `K` sums of `terms` over slices of one length.
#[inline(always)]
fn sums<T: Real, const N: usize, const K: usize>(slices: [&[T]; N], terms: impl Fn([T; N]) -> [f64; K]) -> [f64; K] {
    let len = slices[0].len();
    let split: [_; N] = array::from_fn(|n| slices[n][..len].as_chunks::<LANES>());
    let mut totals = [0.0; K];
    if len >= LANES {
        let mut lanes = [[0.0; LANES]; K];
        for block in 0..len / LANES {
            let blocks: [_; N] = array::from_fn(|n| &split[n].0[block]);
            for lane in 0..LANES {
                for (lanes, term) in lanes.iter_mut().zip(terms(array::from_fn(|n| blocks[n][lane]))) {
                    lanes[lane] += term;
                }
            }
        }
        for (total, lanes) in totals.iter_mut().zip(lanes) {
            *total = fold_lanes(lanes, |a, b| a + b);
        }
    }
    for index in 0..len % LANES {
        for (total, term) in totals.iter_mut().zip(terms(array::from_fn(|n| split[n].1[index]))) {
            *total += term;
        }
    }
    totals
}

#[inline(always)]
fn sum<T: Real>(row: &[T]) -> f64 {
    sums([row], |[x]| [x.as_f64()])[0]
}

/// The largest element. With a NaN in the row it may be any.
#[inline(always)]
fn largest<T: Real>(row: &[T]) -> T {
    let larger = |best: T, x: T| if x > best { x } else { best };
    let Some(&(mut lanes)) = row.last_chunk::<LANES>() else {
        return row.iter().copied().fold(T::neg_infinity(), larger);
    };
    for block in row.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            lanes[lane] = larger(lanes[lane], block[lane]);
        }
    }
    fold_lanes(lanes, larger)
}

#[inline(always)]
pub(super) fn fold_lanes<T: Copy>(lanes: [T; LANES], combine: impl Fn(T, T) -> T) -> T {
    // Hidden from the optimiser, which would otherwise cut the loop before it into vectors as narrow as the last step.
    let lanes = std::hint::black_box(lanes);
    let half: [T; 8] = array::from_fn(|lane| combine(lanes[lane], lanes[lane + 8]));
    let quarter: [T; 4] = array::from_fn(|lane| combine(half[lane], half[lane + 4]));
    combine(combine(quarter[0], quarter[2]), combine(quarter[1], quarter[3]))
}
