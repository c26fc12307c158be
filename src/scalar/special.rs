//! The derivatives of [`Real`]'s functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::active::{Active, Derivative};
use super::float::{sign, slopes};
use super::real::{Real, Sealed};
use crate::kernels::math::special::{BESSEL_SERIES, FAR_TAIL, FRACTION_DEPTH, LN_ROOT_TAU};

/// The normal density at 0.
const PEAK: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;

impl<T: Real, D: Derivative<T>> Sealed for Active<T, D> {
    const TAPES: usize = T::TAPES + D::TAPES;

    slopes! {
        log_ndtr_slope(x, _) => log_ndtr_curvature(x);
    }
}

impl<T: Real, D: Derivative<T>> Real for Active<T, D> {
    #[inline(always)]
    fn of(value: f64) -> Self {
        Self::constant(T::of(value))
    }

    #[inline(always)]
    fn value(self) -> f64 {
        self.primal.value()
    }

    slopes! {
        square(x, _) => x * 2.0;
        rsqrt(_, y) => y * -0.5 * y * y;
        erf(x, _) => (-held(x).square()).exp() * FRAC_2_SQRT_PI;
        erfc(x, _) => (-held(x).square()).exp() * -FRAC_2_SQRT_PI;
        erfinv(_, y) => y.square().exp() / FRAC_2_SQRT_PI;
        log_ndtr(x, _) => x.log_ndtr_slope();
        ndtri(_, y) => (y.square() * 0.5 + LN_ROOT_TAU).exp();
        i0e(x, y) => x.i1e() - y * sign(x);
        i1e(x, y) => x.i0e() - y * sign(x) - i1e_over_x(x, y);
        lgamma(x, _) => x.digamma();
        sigmoid(_, y) => y * (T::one() - y);
        softplus(x, _) => x.sigmoid();
        log_sigmoid(x, _) => (-x).sigmoid();
        silu(x, _) => gated_slope(held(x), held(x), T::one());
        gelu(x, _) => gelu_slope(held(x));
        gelu_tanh(x, _) => gelu_tanh_slope(held(x));
    }

    fn polygamma(self, order: u32) -> Self {
        self.chain(self.primal.polygamma(order), || self.primal.polygamma(order.saturating_add(1)))
    }

    fn logaddexp(self, other: Self) -> Self {
        let (x, y) = (self.primal, other.primal);
        self.chain_with(other, x.logaddexp(y), || share_of_exp(x, y), || share_of_exp(y, x))
    }

    fn xlogy(self, other: Self) -> Self {
        let (x, y) = (self.primal, other.primal);
        let slope = || if x.is_zero() && y.value() <= 0.0 { T::zero() } else { y.ln() };
        self.chain_with(other, x.xlogy(y), slope, || if x.is_zero() && y.is_zero() { x } else { x / y })
    }
}

/// The slopes that use this have long been flat at its bounds, and beyond them an infinity could meet a zero.
fn held<T: Real>(x: T) -> T {
    x.clamp(T::of(-800.0), T::of(800.0))
}

/// The slope of `x · sigmoid(gate)`.
fn gated_slope<T: Real>(x: T, gate: T, gate_slope: T) -> T {
    let open = gate.sigmoid();
    open + x * gate_slope * open * (-gate).sigmoid()
}

fn gelu_slope<T: Real>(x: T) -> T {
    (x * -FRAC_1_SQRT_2).erfc() * 0.5 + x * PEAK * (x.square() * -0.5).exp()
}

fn gelu_tanh_slope<T: Real>(x: T) -> T {
    let cubic = x.square() * (4.0 * PEAK * 0.044715);
    gated_slope(x, x * (cubic + 4.0 * PEAK), cubic * 3.0 + 4.0 * PEAK)
}

/// `eˣ / (eˣ + eʸ)`. Two +∞ share equally, and -∞ has no share.
fn share_of_exp<T: Real>(x: T, y: T) -> T {
    if x == y && x.is_infinite() { T::of(x.value().min(0.0).sigmoid()) } else { (x - y).sigmoid() }
}

fn log_ndtr_curvature<T: Real>(x: T) -> T {
    // It has long been -1 and 0 at these bounds.
    let x = x.clamp(T::of(-1e10), T::of(1e10));
    let slope = x.log_ndtr_slope();
    // In the far tail the two terms of `slope + x` would cancel, so their sum comes from Laplace's continued fraction.
    let far = || (2..=FRACTION_DEPTH).rev().fold(-x, |rest, k| T::of(k.into()) / rest - x).recip();
    -slope * if x.value() < FAR_TAIL { far() } else { slope + x }
}

/// Near 0 it comes from its series, since the derivatives of the quotient would cancel.
fn i1e_over_x<T: Real>(x: T, i1e: T) -> T {
    if x.value().abs() >= 0.5 {
        return i1e / x;
    }
    let series = BESSEL_SERIES[1][..8].iter().rev().fold(T::zero(), |sum, &it| sum * x.square() * 0.25 + it);
    series * (-x.abs()).exp() * 0.5
}
