//! Attention for one query at a time, which passes over each key of weight zero, whatever that key holds.
//!
//! It serves a step of decoding, which would fill one lane of a tile, and redoes what tiles did not give as finite.

use std::iter::zip;

use super::inputs::Attention;
use crate::kernels::contraction::Matrix;
use crate::kernels::math::{below, exp};
use crate::kernels::pool::Scratch;
use crate::kernels::rows::fold_lanes;
use crate::kernels::simd::{Lane, vectorized};

const LANES: usize = 16;

/// Which query: its item of the batch, its head and its position.
pub(super) type Place = [usize; 3];

pub(super) struct Single<'a, T> {
    attention: &'a Attention<'a, T>,
    query: Scratch<T>,
    /// One for each key. In f64, no score of f32s overflows.
    weights: Scratch<f64>,
    slopes: Scratch<f64>,
    upstream: Scratch<T>,
    /// A key or value that cannot be read where it lies.
    spare: Scratch<T>,
}

impl<'a, T: Lane> Single<'a, T> {
    pub(super) fn new(attention: &'a Attention<'a, T>) -> Self {
        let (features, [_, _, keys, width]) = (attention.key.shape[3], attention.value.shape);
        let [query, upstream, spare] = [features, width, features.max(width)].map(Scratch::new);
        Self { attention, query, weights: Scratch::new(keys), slopes: Scratch::new(keys), upstream, spare }
    }

    /// Writes the query's result, and returns its statistics.
    pub(super) fn forward(&mut self, place: Place, out: &mut [T]) -> [T; 2] {
        let (seen, statistics) = self.weigh(place);
        let values = self.attention.shared_by(self.attention.value, place[0], place[1]);
        out.fill(T::zero());
        vectorized(
            #[inline(always)]
            || {
                for (key, &weight) in self.weights[..seen].iter().enumerate() {
                    add_multiple(out, weight, row(values, key, &mut self.spare));
                }
            },
        );
        statistics.map(T::of)
    }

    /// Writes the query's gradient, and adds to those of its head's keys and values, whose rows are so far apart.
    pub(super) fn backward(
        &mut self,
        place @ [item, head, position]: Place,
        upstream: Matrix<T>,
        for_query: &mut [T],
        [(for_keys, key_step), (for_values, value_step)]: [(&mut [T], usize); 2],
    ) {
        let ((seen, _), it) = (self.weigh(place), self.attention);
        let [keys, values] = [it.key, it.value].map(|heads| it.shared_by(heads, item, head));
        let (g, weights, slopes) =
            (row(upstream, position, &mut self.upstream), &self.weights[..seen], &mut self.slopes[..seen]);
        for_query.fill(T::zero());
        vectorized(
            #[inline(always)]
            || {
                let mut mean = 0.0;
                for (key, (&weight, slope)) in zip(weights, &mut *slopes).enumerate() {
                    *slope = if weight == 0.0 { 0.0 } else { dot(g, row(values, key, &mut self.spare)) };
                    mean += weight * *slope;
                }
                for (key, (&weight, slope)) in zip(weights, &*slopes).enumerate() {
                    let slope = if weight == 0.0 { 0.0 } else { weight * (slope - mean) * it.scale.as_f64() };
                    add_multiple(for_query, slope, row(keys, key, &mut self.spare));
                    add_multiple(&mut for_keys[key * key_step..], slope, &self.query);
                    add_multiple(&mut for_values[key * value_step..], weight, g);
                }
            },
        );
    }

    /// Loads the query and the weights of the keys up to its last. Returns how many those are, and its statistics.
    fn weigh(&mut self, [item, head, position]: Place) -> (usize, [f64; 2]) {
        let it = self.attention;
        let (keys, mask) = (it.shared_by(it.key, item, head), it.mask.map(|mask| mask.matrix(item, head)));
        self.query.copy_from_slice(row(it.query.matrix(item, head), position, &mut self.spare));
        let weights = &mut self.weights[..it.keys_before(position + 1)];
        let added = |key: usize| mask.map_or(0.0, |mask| element(mask, position, key).as_f64());
        vectorized(
            #[inline(always)]
            || {
                let mut peak = f64::NEG_INFINITY;
                for (key, score) in weights.iter_mut().enumerate() {
                    *score = added(key);
                    if *score != f64::NEG_INFINITY {
                        *score += dot(&self.query, row(keys, key, &mut self.spare)) * it.scale.as_f64();
                    }
                    peak = if *score > peak { *score } else { peak };
                }
                if peak.is_infinite() {
                    let tied = (0..weights.len()).filter(|&key| weights[key] == peak && added(key).is_finite());
                    break_tie(tied.collect(), &self.query, it.scale, keys, weights);
                }
                for weight in &mut *weights {
                    *weight = exp(below(*weight, peak.max(f64::MIN)));
                }
                let total: f64 = weights.iter().sum();
                let share = if total == 0.0 { 0.0 } else { total.recip() };
                for weight in &mut *weights {
                    *weight = if *weight == 0.0 { 0.0 } else { *weight * share };
                }
                (weights.len(), [peak.max(T::min_value().as_f64()), share])
            },
        )
    }
}

/// Of the keys whose best scores overflowed alike, gives +∞ to those that lie furthest along the query, and -∞ to the rest.
#[cold]
fn break_tie<T: Lane>(tied: Vec<usize>, query: &[T], scale: T, keys: Matrix<T>, scores: &mut [f64]) {
    let largest = query.iter().fold(T::zero(), |largest, x| x.abs().max(largest));
    let direction = |x: T| if x.is_infinite() { x.signum() } else { x / largest } * scale.signum();
    let reach = |&key: &usize| -> f64 {
        let terms = query.iter().enumerate().map(|(at, &x)| direction(x).as_f64() * element(keys, key, at).as_f64());
        terms.map(|term| term / query.len() as f64).sum()
    };
    let furthest = tied.iter().map(reach).fold(f64::NEG_INFINITY, f64::max);
    for key in &tied {
        scores[*key] = if reach(key) < furthest { f64::NEG_INFINITY } else { f64::INFINITY };
    }
}

#[inline(always)]
fn offset<T>(matrix: &Matrix<T>, row: usize, column: usize) -> usize {
    matrix.source.offset.wrapping_add_signed(row as isize * matrix.strides[0] + column as isize * matrix.strides[1])
}

#[inline(always)]
fn element<T: Lane>(matrix: Matrix<T>, row: usize, column: usize) -> T {
    matrix.source.data.get(offset(&matrix, row, column))
}

/// A row where it lies or, if it has gaps or holds half floats, copied to `spare`.
#[inline(always)]
fn row<'a, T: Lane>(matrix: Matrix<'a, T>, index: usize, spare: &'a mut [T]) -> &'a [T] {
    let len = matrix.shape[1];
    if matrix.strides[1] == 1 && len > 0 {
        let start = offset(&matrix, index, 0);
        return matrix.source.data.read(start..start + len, spare);
    }
    for (column, value) in spare[..len].iter_mut().enumerate() {
        *value = element(matrix, index, column);
    }
    &spare[..len]
}

#[inline(always)]
fn dot<T: Lane>(first: &[T], second: &[T]) -> f64 {
    let ((blocks, rest), (other_blocks, other_rest)) = (first.as_chunks::<LANES>(), second.as_chunks::<LANES>());
    let mut lanes = [T::zero(); LANES];
    for (block, other) in zip(blocks, other_blocks) {
        for lane in 0..LANES {
            lanes[lane] += block[lane] * other[lane];
        }
    }
    let sum = zip(rest, other_rest).fold(fold_lanes(lanes, |a, b| a + b), |sum, (&a, &b)| sum + a * b);
    if sum.is_finite() { sum.as_f64() } else { zip(first, second).map(|(a, b)| a.as_f64() * b.as_f64()).sum() }
}

/// A factor of zero adds nothing, even to an infinity or a NaN.
#[inline(always)]
fn add_multiple<T: Lane>(sums: &mut [T], factor: f64, terms: &[T]) {
    if factor != 0.0 {
        zip(sums, terms).for_each(|(sum, &term)| *sum += T::of(factor) * term);
    }
}
