//! Integrates one tail of a density whose logarithm is concave, and the parts of such a logarithm that would cancel.

use std::f64::consts::PI;
use std::sync::LazyLock;

use crate::kernels::math::special::LN_ROOT_TAU;
use crate::ops::Keep;
use crate::ops::special::polynomial;
use crate::tensor::{DType, Tensor};

const POINTS: usize = 32;
/// How far the logarithm of the density falls before the rest of a tail is lost in rounding.
const DEPTH: f64 = 36.0;
/// The lengths that a tail may be given, in units of its scale.
const REACHES: [f64; 8] = [3.0, 4.5, 6.6, 9.8, 14.6, 21.7, 32.3, 48.0];
/// A lower tail is long if its parameter is small, so that is raised by this much. Each step leaves a term of a series.
pub(super) const RAISE: f64 = 4.0;
/// From here on, Stirling's series has converged.
pub(super) const LARGE: f64 = 16.0;

/// Gauss and Legendre's points from 0 to 1, and their weights.
static RULE: LazyLock<[[f64; POINTS]; 2]> = LazyLock::new(|| {
    let n = POINTS as f64;
    let value_and_slope = |x: f64| {
        let next = |(before, now), k| (now, ((2.0 * k + 1.0) * x * now - k * before) / (k + 1.0));
        let (before, now) = (1..POINTS).map(|k| k as f64).fold((1.0, x), next);
        (now, n * (before - x * now) / (1.0 - x * x))
    };
    let newton = |x: f64, _| x - value_and_slope(x).0 / value_and_slope(x).1;
    let roots = std::array::from_fn(|k| (0..6).fold((PI * (k as f64 + 0.75) / (n + 0.5)).cos(), newton));
    [roots.map(|x| 0.5 * (1.0 - x)), roots.map(|x| ((1.0 - x * x) * value_and_slope(x).1.powi(2)).recip())]
});

/// The points of a tail along the last axis, and the probability that each stands for.
pub(super) struct Tail {
    pub(super) points: Tensor,
    pub(super) masses: Tensor,
}

impl Tail {
    /// The tail from `start` on, in the direction of `scale`, over which the density falls by about a factor of e.
    pub(super) fn new(start: &Tensor, scale: Tensor, log_density: &dyn Fn(&Tensor) -> Tensor) -> Self {
        // Any length that is long enough gives the same integral, so it has no derivative.
        let [fixed, scale] = [start, &scale].map(Tensor::stop_gradient);
        let reaches = Tensor::new(REACHES).placed_like(start);
        let is_enough = log_density(&(&fixed + &scale * &reaches)).lt(log_density(&fixed) - DEPTH);
        let length = is_enough.select(reaches, REACHES[REACHES.len() - 1]).min(Keep(-1)) * scale;
        let [places, weights] = RULE.map(|row| Tensor::new(row).placed_like(start));
        let points = start + &length * places;
        Self { masses: log_density(&points).exp() * (length.abs() * weights), points }
    }
}

/// 1, 2 and so on, for each term of the series after the first.
pub(super) fn steps(like: &Tensor) -> Tensor {
    Tensor::linspace(1.0, RAISE - 1.0, RAISE as usize - 1, DType::F64).placed_like(like)
}

/// The terms of the series, from the first and the ratio of each other to the one before.
pub(super) fn terms(first: &Tensor, ratios: Tensor) -> Tensor {
    Tensor::concat(&[first.clone(), first * ratios.cumprod(-1)], -1)
}

/// The slopes of the terms' logarithms, from that of the first and those of the ratios.
pub(super) fn scores(first: &Tensor, of_ratios: Tensor) -> Tensor {
    Tensor::concat(&[first.clone(), first + of_ratios.cumsum(-1)], -1)
}

pub(super) fn total(x: Tensor) -> Tensor {
    x.sum(Keep(-1))
}

/// The logarithm of a ratio that may have overflowed or vanished, held where a density has long been 0.
pub(super) fn log_ratio(x: &Tensor, y: &Tensor) -> Tensor {
    (x / y).clamp(f64::from_bits(1), f64::MAX).log()
}

/// `eˣ - 1 - x`, held short of overflow.
pub(crate) fn exp_excess(x: &Tensor) -> Tensor {
    let (is_small, x) = (x.abs().lt(0.01), x.minimum(700.0));
    let series = polynomial(&[1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0], &x);
    is_small.select(series * x.square(), x.expm1() - x)
}

/// `a log a - a - lgamma a`: the logarithm of the peak density of the logarithm of a gamma variable.
pub(crate) fn log_peak(a: &Tensor) -> Tensor {
    let is_small = a.lt(LARGE);
    let (small, inverse) = (is_small.select(a, 1.0), is_small.select(1.0, a).recip());
    let stirling =
        polynomial(&[1.0 / 12.0, -1.0 / 360.0, 1.0 / 1260.0, -1.0 / 1680.0, 1.0 / 1188.0], &inverse.square());
    is_small.select(&small * small.log() - &small - small.lgamma(), a.log() * 0.5 - LN_ROOT_TAU - stirling * inverse)
}

/// The derivative of [`log_peak`], `log a - digamma a`.
pub(crate) fn log_peak_slope(a: &Tensor) -> Tensor {
    let is_small = a.lt(LARGE);
    let inverse = is_small.select(1.0, a).recip();
    let stirling = polynomial(&[1.0 / 12.0, -1.0 / 120.0, 1.0 / 252.0, -1.0 / 240.0, 1.0 / 132.0], &inverse.square());
    is_small.select(a.log() - a.digamma(), (stirling * &inverse + 0.5) * inverse)
}
