//! Softmax and its logarithm over rows of `len` elements.

use std::iter::zip;

use super::{for_each_tile, largest, sum, sums};
use crate::kernels::math::{self, Real};

/// Writes x - max - `less` for one row.
#[inline(always)]
fn shift<T: Real>(x: &[T], less: T, out: &mut [T]) {
    let max = largest(x);
    if max == T::infinity() {
        return zip(out, x).for_each(|(out, &x)| *out = math::below(x, max) - less);
    }
    for (out, &x) in zip(out, x) {
        *out = x - max - less;
    }
}

/// Writes e^(x - max), each row by its own maximum.
#[inline(always)]
pub(super) fn shifted_exp<T: Real>(x: &[T], len: usize, out: &mut [T]) {
    for (x, out) in zip(x.chunks(len), out.chunks_mut(len)) {
        shift(x, T::zero(), out);
    }
    for value in out {
        *value = math::exp(*value);
    }
}

pub(crate) fn softmax<T: Real>(x: &[T], len: usize, out: &mut [T]) {
    for_each_tile(
        out,
        len,
        #[inline(always)]
        |at, out| {
            shifted_exp(&x[at], len, out);
            for row in out.chunks_mut(len) {
                let scale = T::of(sum(row)).recip();
                for value in row {
                    *value *= scale;
                }
            }
        },
    );
}

pub(crate) fn log_softmax<T: Real>(x: &[T], len: usize, out: &mut [T]) {
    for_each_tile(
        out,
        len,
        #[inline(always)]
        |at, out| {
            shifted_exp(&x[at.clone()], len, out);
            for (x, out) in zip(x[at].chunks(len), out.chunks_mut(len)) {
                shift(x, T::of(sum(out).ln()), out);
            }
        },
    );
}

/// y (g - Σ g y), where y is the softmax.
pub(crate) fn softmax_backward<T: Real>(g: &[T], y: &[T], len: usize, out: &mut [T]) {
    for_each_tile(
        out,
        len,
        #[inline(always)]
        |at, out| {
            for ((g, y), out) in zip(g[at.clone()].chunks(len), y[at].chunks(len)).zip(out.chunks_mut(len)) {
                let mean = T::of(sums([g, y], |[g, y]| [(g * y).as_f64()])[0]);
                for (out, (&g, &y)) in zip(out, zip(g, y)) {
                    *out = y * (g - mean);
                }
            }
        },
    );
}

/// g - eʸ Σ g, where y is the logarithm of the softmax.
pub(crate) fn log_softmax_backward<T: Real>(g: &[T], y: &[T], len: usize, out: &mut [T]) {
    for_each_tile(
        out,
        len,
        #[inline(always)]
        |at, out| {
            for (out, &y) in zip(&mut *out, &y[at.clone()]) {
                *out = math::exp(y);
            }
            for (g, out) in zip(g[at].chunks(len), out.chunks_mut(len)) {
                let total = T::of(sum(g));
                for (out, &g) in zip(out, g) {
                    *out = g - *out * total;
                }
            }
        },
    );
}
