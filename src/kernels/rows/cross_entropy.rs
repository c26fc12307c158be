//! The cross-entropy between the softmax of each row of logits and a labelled class.

use std::iter::zip;

use super::softmax::shifted_exp;
use super::{GRAIN, TILE, largest, sum};
use crate::kernels::math::{Real, below};
use crate::kernels::pool::Scratch;
use crate::kernels::simd::vectorized;
use crate::kernels::stored::{Stored, Target};
use crate::kernels::threads::{parallel_chunks, parallel_ranges};

/// What each row should predict.
pub(crate) struct Targets<'a> {
    /// One for each row: a class, or `ignored`.
    pub labels: &'a [i64],
    pub classes: usize,
    pub ignored: i64,
    /// The share of the probability that is spread over all classes.
    pub smoothing: f64,
}

impl Targets<'_> {
    #[inline(always)]
    fn class(&self, row: usize) -> Option<usize> {
        (self.labels[row] != self.ignored).then_some(self.labels[row] as usize)
    }

    /// How many rows are not ignored.
    pub(crate) fn counted(&self) -> usize {
        self.labels.iter().filter(|&&label| label != self.ignored).count()
    }
}

/// Writes each row's loss.
pub(crate) fn forward<T: Real>(logits: Stored<T>, targets: &Targets, losses: &mut [f64]) {
    let &Targets { classes, smoothing, .. } = targets;
    if classes == 0 {
        return losses.fill(0.0);
    }
    parallel_chunks(losses, 1, GRAIN.div_ceil(classes), |first_row, losses| {
        let tile_rows = TILE.div_ceil(classes);
        let [mut scratch, mut spare] = [(); 2].map(|()| Scratch::new(tile_rows * classes));
        vectorized(
            #[inline(always)]
            || {
                for (first_row, losses) in zip((first_row..).step_by(tile_rows), losses.chunks_mut(tile_rows)) {
                    let tile = logits.read(first_row * classes..(first_row + losses.len()) * classes, &mut spare);
                    shifted_exp(tile, classes, &mut scratch[..tile.len()]);
                    for ((row, loss), (x, exp)) in
                        zip(first_row.., losses).zip(zip(tile.chunks(classes), scratch.chunks(classes)))
                    {
                        let Some(class) = targets.class(row) else {
                            *loss = 0.0;
                            continue;
                        };
                        let mut target = x[class].as_f64();
                        if smoothing > 0.0 {
                            target = (1.0 - smoothing) * target + smoothing * sum(x) / classes as f64;
                        }
                        let gap = largest(x).as_f64() - target;
                        *loss = if gap.is_finite() { gap } else { mean_gap(x, class, smoothing) } + sum(exp).ln();
                    }
                }
            },
        );
    });
}

/// How far the logits lie below their largest, on average under the target. It goes term by term, for a row that
/// holds an infinity or whose sum overflows.
#[cold]
fn mean_gap<T: Real>(x: &[T], class: usize, smoothing: f64) -> f64 {
    let max = largest(x).as_f64();
    let term = |share: f64, x: T| if share == 0.0 { 0.0 } else { -2.0 * share * below(x.as_f64() / 2.0, max / 2.0) };
    term(1.0 - smoothing, x[class]) + x.iter().map(|&logit| term(smoothing / x.len() as f64, logit)).sum::<f64>()
}

/// Writes `scale` g (softmax - target), where `g` has one element for each row, or one for all.
pub(crate) fn backward<T: Real>(g: Stored<T>, scale: f64, logits: Stored<T>, targets: &Targets, out: Target<T>) {
    let classes = targets.classes.max(1);
    parallel_ranges(logits.len() / classes, GRAIN.div_ceil(classes), &|rows| {
        let tile_rows = TILE.div_ceil(classes);
        let [mut logits_spare, mut out_spare] = [(); 2].map(|()| Scratch::new(tile_rows * classes));
        vectorized(
            #[inline(always)]
            || {
                for first_row in rows.clone().step_by(tile_rows) {
                    let at = first_row * classes..rows.end.min(first_row + tile_rows) * classes;
                    let tile = logits.read(at.clone(), &mut logits_spare);
                    let weight = |row: usize| g.get(row.min(g.len() - 1)).as_f64() * scale;
                    // SAFETY: each thread has its own rows.
                    unsafe {
                        out.fill(
                            at,
                            &mut out_spare,
                            #[inline(always)]
                            |out| differentiate(tile, first_row, weight, targets, out),
                        )
                    };
                }
            },
        );
    });
}

#[inline(always)]
fn differentiate<T: Real>(
    tile: &[T],
    first_row: usize,
    weight: impl Fn(usize) -> f64,
    targets: &Targets,
    out: &mut [T],
) {
    let &Targets { classes, smoothing, .. } = targets;
    shifted_exp(tile, classes, out);
    for (row, out) in zip(first_row.., out.chunks_mut(classes)) {
        let Some(class) = targets.class(row) else {
            out.fill(T::zero());
            continue;
        };
        let (g, total, spread) = (weight(row), sum(out), smoothing / classes as f64);
        let labelled = g * (out[class].as_f64() / total - spread - (1.0 - smoothing));
        let (slope, offset) = (T::of(g / total), T::of(g * spread));
        for value in &mut *out {
            *value = *value * slope - offset;
        }
        out[class] = T::of(labelled);
    }
}
