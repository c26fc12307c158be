//! Layer and RMS normalisation: each row by its own statistics, then a weight for each column.

use std::iter::zip;

use super::moments::{Moments, origin, terms, unit};
use super::{GRAIN, for_each_tile, sums};
use crate::kernels::math::Real;
use crate::kernels::pool::Scratch;
use crate::kernels::simd::vectorized;
use crate::kernels::threads::{SharedMut, parallel_chunks, piece, piece_count};

/// How many rows' terms are added up in the element type before the sum moves to f64.
const ROWS_PER_BLOCK: usize = 32;

pub(crate) struct RowNorm<'a, T> {
    pub x: &'a [T],
    /// As long as a row.
    pub weight: &'a [T],
    pub eps: f64,
    /// Whether the mean is subtracted.
    pub centred: bool,
}

impl<T: Real> RowNorm<'_, T> {
    /// A row's moments and the sums of h and h d, where h = g weight. Those are zeros if `K` is 2.
    #[inline(always)]
    fn summarise<const K: usize>(&self, x: &[T], g: &[T]) -> (Moments, [f64; 2]) {
        let origin = if self.centred { origin(x[0]) } else { 0.0 };
        let mut all = [0.0; 4];
        all[..K].copy_from_slice(&sums(
            [x, g, self.weight],
            #[inline(always)]
            |[x, g, w]| terms::<T, K>(x, origin, g * w),
        ));
        let [d, squares, h, products] = if self.centred { all } else { [0.0, all[1], 0.0, all[3]] };
        (Moments::new(origin, [d, squares], x.len(), self.eps), [h, products])
    }

    pub(crate) fn forward(&self, bias: &[T], out: &mut [T]) {
        let len = self.weight.len();
        for_each_tile(
            out,
            len,
            #[inline(always)]
            |at, out| {
                for (x, out) in zip(self.x[at].chunks(len), out.chunks_mut(len)) {
                    match self.summarise::<2>(x, x).0 {
                        moments if moments.is_in_range::<T>() => self.forward_row(moments, x, bias, out),
                        _ => self.rescaled(x, &mut |row, _| {
                            row.forward_row(row.summarise::<2>(row.x, row.x).0, row.x, bias, out)
                        }),
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn forward_row(&self, moments: Moments, x: &[T], bias: &[T], out: &mut [T]) {
        let standard = moments.affine(1.0, 0.0);
        for ((out, &x), (&weight, &bias)) in zip(out, x).zip(zip(self.weight, bias)) {
            *out = standard.at(x) * weight + bias;
        }
    }

    /// Calls `body` with the normalisation of one row in another unit, and that unit.
    #[cold]
    fn rescaled(&self, x: &[T], body: &mut dyn FnMut(&RowNorm<T>, f64)) {
        let unit = unit(x.iter().fold(0.0, |largest, x| x.as_f64().abs().max(largest)), self.eps);
        let x: Vec<T> = x.iter().map(|x| T::of(x.as_f64() / unit)).collect();
        body(&RowNorm { x: &x, eps: self.eps / unit / unit, ..*self }, unit)
    }

    /// Writes the gradients of x, the weight and the bias.
    pub(crate) fn backward(&self, g: &[T], dx: &mut [T], dweight: &mut [T], dbias: &mut [T]) {
        let len = self.weight.len();
        let Some(rows) = g.len().checked_div(len) else { return };
        let pieces = piece_count(rows, GRAIN.div_ceil(len));
        let mut totals = Scratch::<f64>::new(pieces * 2 * len);
        let dx = SharedMut::new(dx);
        parallel_chunks(&mut totals, 2 * len, 1, |first, totals| {
            for (index, totals) in zip(first.., totals.chunks_mut(2 * len)) {
                let rows = piece(rows, pieces, index);
                let at = rows.start * len..rows.end * len;
                // SAFETY: each piece has rows of its own.
                let dx = unsafe { dx.slice(at.clone()) };
                vectorized(
                    #[inline(always)]
                    || self.backward_rows(&g[at.clone()], &self.x[at], dx, totals),
                );
            }
        });
        for (column, out) in dweight.iter_mut().chain(dbias).enumerate() {
            *out = T::of((0..pieces).fold(0.0, |sum, piece| sum + totals[piece * 2 * len + column]));
        }
    }

    /// `totals` gets these rows' share of the weight's gradient, and then of the bias's.
    #[inline(always)]
    fn backward_rows(&self, g: &[T], x: &[T], dx: &mut [T], totals: &mut [f64]) {
        let (len, block) = (self.weight.len(), self.weight.len() * ROWS_PER_BLOCK);
        let mut recent = Scratch::<T>::zeroed(2 * len);
        totals.fill(0.0);
        for ((g, x), dx) in zip(g.chunks(block), x.chunks(block)).zip(dx.chunks_mut(block)) {
            let (dweight, dbias) = recent.split_at_mut(len);
            for ((g, x), dx) in zip(g.chunks(len), x.chunks(len)).zip(dx.chunks_mut(len)) {
                match self.summarise::<4>(x, g) {
                    summary if summary.0.is_in_range::<T>() => self.backward_row(summary, [g, x], dx, dweight, dbias),
                    _ => self.rescaled(x, &mut |row, unit| {
                        row.backward_row(row.summarise::<4>(row.x, g), [g, row.x], dx, dweight, dbias);
                        dx.iter_mut().for_each(|dx| *dx = T::of(dx.as_f64() / unit));
                    }),
                }
            }
            for (total, recent) in zip(&mut *totals, &mut *recent) {
                *total += std::mem::take(recent).as_f64();
            }
        }
    }

    #[inline(always)]
    fn backward_row(
        &self,
        (moments, h_sums): (Moments, [f64; 2]),
        [g, x]: [&[T]; 2],
        dx: &mut [T],
        dweight: &mut [T],
        dbias: &mut [T],
    ) {
        let (standard, correction) = (moments.affine::<T>(1.0, 0.0), moments.correction(h_sums));
        for (((&g, &x), &weight), (dx, (dweight, dbias))) in
            zip(g, x).zip(self.weight).zip(zip(dx, zip(dweight, dbias)))
        {
            *dx = g * weight * standard.slope + correction.at(x);
            *dweight += g * standard.at(x);
            *dbias += g;
        }
    }
}
