//! Reduces the middle axis of a dense `[outer, len, inner]` array.
//!
//! Short blocks are reduced first, then the blocks' results, and so on. A sum's error therefore grows with the
//! logarithm of `len`, and its bits do not depend on the thread count.

use bytemuck::Pod;

use super::math::Real;
use super::pool::Scratch;
use super::simd::vectorized;
use super::threads::parallel_chunks;

const LANES: usize = 32;
/// The most terms that are combined one after another.
const RUN: usize = 64;
/// The fewest elements worth handing to a thread.
const GRAIN: usize = 32 << 10;

/// Writes the `[outer, inner]` results to `out`. `combine` must be associative, and `identity` neutral for it.
pub(crate) fn fold<T: Pod + Send + Sync>(
    values: &[T],
    [len, inner]: [usize; 2],
    out: &mut [T],
    identity: T,
    combine: impl Fn(T, T) -> T + Copy + Sync,
) {
    if values.is_empty() {
        return out.fill(identity);
    }
    let block = len.min(if inner == 1 { RUN * LANES } else { RUN });
    let blocks = len.div_ceil(block);
    let mut partial = (blocks > 1).then(|| Scratch::new(out.len() * blocks));
    // The rows of `values` that make one row of results.
    let rows_for = |row: usize| {
        let (start, first) = (row / blocks * len, row % blocks * block);
        &values[(start + first) * inner..(start + len.min(first + block)) * inner]
    };
    parallel_chunks(partial.as_deref_mut().unwrap_or(&mut *out), 1, GRAIN / block, |mut position, mut results| {
        vectorized(
            #[inline(always)]
            || {
                while !results.is_empty() {
                    let (rows, column) = (rows_for(position / inner), position % inner);
                    let count = results.len().min(inner - column);
                    let (segment, rest) = std::mem::take(&mut results).split_at_mut(count);
                    if inner == 1 {
                        segment[0] = fold_line(rows, identity, combine);
                    } else {
                        fold_rows(&rows[column..], inner, segment, identity, combine);
                    }
                    (position, results) = (position + count, rest);
                }
            },
        )
    });
    if let Some(partial) = partial {
        fold(&partial, [blocks, inner], out, identity, combine);
    }
}

/// Whether there is no infinity and no NaN.
pub(crate) fn all_finite<T: Real>(values: &[T]) -> bool {
    vectorized(
        #[inline(always)]
        || values.iter().fold(true, |finite, x| finite & (x.abs() < T::infinity())),
    )
}

#[inline(always)]
fn fold_line<T: Copy>(line: &[T], identity: T, combine: impl Fn(T, T) -> T) -> T {
    let (chunks, rest) = line.as_chunks::<LANES>();
    let rest = rest.iter().fold(identity, |total, &value| combine(total, value));
    if chunks.is_empty() {
        return rest;
    }
    let mut lanes = [identity; LANES];
    for chunk in chunks {
        for i in 0..LANES {
            lanes[i] = combine(lanes[i], chunk[i]);
        }
    }
    for half in [16, 8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = combine(lanes[i], lanes[i + half]);
        }
    }
    combine(lanes[0], rest)
}

/// Combines the first `out.len()` columns of rows that are `stride` apart.
#[inline(always)]
fn fold_rows<T: Copy>(rows: &[T], stride: usize, out: &mut [T], identity: T, combine: impl Fn(T, T) -> T) {
    let (chunks, rest) = out.as_chunks_mut::<LANES>();
    for (index, chunk) in chunks.iter_mut().enumerate() {
        let mut lanes = [identity; LANES];
        for row in rows.chunks(stride) {
            let row = &row[index * LANES..][..LANES];
            for i in 0..LANES {
                lanes[i] = combine(lanes[i], row[i]);
            }
        }
        *chunk = lanes;
    }
    if !rest.is_empty() {
        rest.fill(identity);
        for row in rows.chunks(stride) {
            for (total, &value) in rest.iter_mut().zip(&row[chunks.len() * LANES..]) {
                *total = combine(*total, value);
            }
        }
    }
}
