use super::reduce::{shared_among, with_reduced_axes};
use super::{Contribution, Rules, Saves};
use crate::ops::Keep;
use crate::ops::statistics::*;
use crate::tensor::Tensor;

pub(super) fn register(rules: &mut Rules) {
    rules.add(&LOGSUMEXP, Saves::INPUTS | Saves::OUTPUTS, |b| {
        let (g, y) = (with_reduced_axes(b, b.upstream(0))?, with_reduced_axes(b, b.output(0))?.widened());
        let (x, largest) = (b.input(0).widened(), y.dtype().largest());
        // Each +∞ is level with the result, and -∞ has no weight even where there is nothing else.
        let exponents = match y.is_known_finite() {
            true => x - &y,
            false => x
                .eq(f64::INFINITY)
                .select(0.0, y.eq(f64::INFINITY).select(f64::NEG_INFINITY, &x - y.clamp(-largest, largest))),
        };
        // The weights would sum to 1, had `y` not been rounded.
        let weights = exponents.exp();
        let total = weights.sum(Keep(b.attrs().ints("axes")));
        Ok([(weights * (g.widened() / total.eq(0.0).select(1.0, &total))).into_dtype(g.dtype())])
    });
    rules.add(&NORM, Saves::INPUTS | Saves::OUTPUTS, |b| {
        let (x, y) = (b.input(0), with_reduced_axes(b, b.output(0))?);
        let g = y.eq(0.0).select(0.0, with_reduced_axes(b, b.upstream(0))?);
        Ok([match b.attrs().float("p") {
            0.0 => Contribution::ZERO,
            1.0 => (g * x.sign()).into(),
            p if p.is_infinite() => (shared_among(b, &x.abs().eq(&y), &g) * x.sign()).into(),
            p => {
                let (axes, wide) = (b.attrs().ints("axes"), x.widened());
                let y = if x.dtype().is_half() { wide.norm(p, Keep(axes)) } else { y };
                (g.widened() * norm_slope(wide, y, p, axes)).into_dtype(x.dtype()).into()
            }
        }])
    });
}

/// The slope of the `p`-norm `y`, which depends only on the direction of `x`.
fn norm_slope(mut x: Tensor, mut y: Tensor, p: f64, axes: &[i64]) -> Tensor {
    if x.numel() > 0 && !y.is_known_finite() {
        let is_infinite = y.eq(f64::INFINITY);
        let unit = is_infinite.select(x.stop_gradient().abs().max(Keep(axes)), 1.0);
        x = is_infinite.select(x.in_units_of(&unit), x);
        y = x.norm(p, Keep(axes));
    }
    let y = y.eq(0.0).select(1.0, &y);
    if p == 2.0 {
        return x / y;
    }
    let adds_nothing = x.eq(0.0).logical_or(x.abs().eq(if p < 0.0 { f64::INFINITY } else { 0.0 }));
    adds_nothing.select(0.0, x.sign()) * (adds_nothing.select(&y, x) / y).abs().pow(p - 1.0)
}
