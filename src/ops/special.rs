//! Special functions of one tensor.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG10_E, PI, SQRT_2};

use super::binary::POLYGAMMA;
use super::decomposing::formula;
use super::elementwise::elementwise;
use super::operand::run_binary;
use super::or_refuse;
use super::unary::{PEAK, normal_distribution};
use crate::eager::facts::Autocast;
use crate::eager::{attrs, run};
use crate::error::error;
use crate::kernels::math::special::*;
use crate::tensor::Tensor;

/// The factorial of a higher order would soon overflow.
const HIGHEST_POLYGAMMA: u32 = 100;

elementwise! {
    /// The logarithm to base 10.
    LOG10 "Log10" log10(x) slow: x.log10()
        => .with_autocast(Autocast::Full).with_decomposition(formula!(|x| decompose_log10(x)));
    /// `log(Φ(x))`, where Φ is the normal distribution function. It and its derivatives are accurate in both tails.
    LOG_NDTR "LogNdtr" log_ndtr(x) slow: log_ndtr(x)
        => .with_autocast(Autocast::Full).with_decomposition(formula!(|x| decompose_log_ndtr(x)));
    LOG_NDTR_SLOPE "LogNdtrSlope" _(x) slow: log_ndtr_slope(x)
        => .with_autocast(Autocast::Full).with_decomposition(formula!(|x| decompose_slope(x)));
    /// The inverse of the normal distribution function: ∓∞ at 0 and 1, and NaN beyond them.
    NDTRI "Ndtri" ndtri(p) slow: ndtri(p)
        => .with_autocast(Autocast::Full).with_decomposition(formula!(|p| decompose_ndtri(p)));
    /// The inverse of [`erf`](Self::erf): ±∞ at ±1, and NaN beyond them.
    ERFINV "Erfinv" erfinv(y) slow: erfinv(y)
        => .with_autocast(Autocast::Full).with_decomposition(formula!(|y| decompose_erfinv(y)));
    /// The modified Bessel function `I₀(x)`, times `exp(-|x|)`. Its gradient at 0 is 0.
    I0E "I0e" i0e(x) slow: i0e(x) => .with_decomposition(formula!(|x| scaled_bessel(0, x)));
    /// The modified Bessel function `I₁(x)`, times `exp(-|x|)`.
    I1E "I1e" i1e(x) slow: i1e(x) => .with_decomposition(formula!(|x| scaled_bessel(1, x)));
}

impl Tensor {
    /// The derivative of [`digamma`](Self::digamma) of an order.
    ///
    /// # Panics
    /// If the order is above 100.
    #[track_caller]
    pub fn polygamma(&self, order: u32) -> Tensor {
        let too_high = || error!(InvalidArgument, "the order {order} is above {HIGHEST_POLYGAMMA}");
        or_refuse("Polygamma", &[self], (order <= HIGHEST_POLYGAMMA).then_some(()).ok_or_else(too_high));
        run_binary(&POLYGAMMA, self, i64::from(order))
    }

    /// Raises each element to a whole power by multiplying, which is faster than [`pow`](Self::pow). As with Rust's
    /// `powi`, the rounding error grows with the power.
    #[track_caller]
    pub fn powi(&self, exponent: i32) -> Tensor {
        if exponent == 0 || exponent < 0 && self.dtype().is_integer() {
            return self.pow(exponent);
        }
        let (base, count) =
            (if exponent < 0 { self.widened().recip() } else { self.widened() }, exponent.unsigned_abs());
        let mut power = base.clone();
        for bit in (0..count.ilog2()).rev() {
            power = if count >> bit & 1 == 1 { power.square() * &base } else { power.square() };
        }
        power.rounded_to(self.dtype())
    }
}

/// The polynomial with these coefficients, from the constant term up.
pub(crate) fn polynomial(coefficients: &[f64], x: &Tensor) -> Tensor {
    let [lower @ .., next, highest] = coefficients else { unreachable!("a polynomial has two terms or more") };
    lower.iter().rev().fold(x * *highest + *next, |sum, &coefficient| sum * x + coefficient)
}

fn decompose_log10(x: &Tensor) -> Tensor {
    let rough = x.log() * LOG10_E;
    let whole = rough.round();
    Tensor::scalar(10.0, x.dtype()).pow(&whole).eq(x).select(whole, rough)
}

/// `φ(x) / Φ(x)`.
pub(crate) fn normal_hazard(x: &Tensor) -> Tensor {
    run(&LOG_NDTR_SLOPE, [x.into()], attrs!())
}

/// `φ(x) / Φ(x) + x` in the far tail, where those two terms would cancel.
pub(crate) fn far_hazard_excess(x: &Tensor) -> Tensor {
    (2..=FRACTION_DEPTH).rev().fold(-x, |rest, k| f64::from(k) / rest - x).recip()
}

fn decompose_log_ndtr(x: &Tensor) -> Tensor {
    let tail = normal_distribution(&-x.abs());
    let far = x * -0.5 * x - LN_ROOT_TAU - (far_hazard_excess(x) - x).log();
    x.lt(FAR_TAIL).select(far, x.lt(0.0).select(tail.log(), (-&tail).log1p()))
}

fn decompose_slope(x: &Tensor) -> Tensor {
    x.lt(FAR_TAIL).select(far_hazard_excess(x) - x, (x * -0.5 * x).exp() * PEAK / normal_distribution(x))
}

fn decompose_ndtri(p: &Tensor) -> Tensor {
    let centred = p * 2.0 - 1.0;
    let outer = -centred.sign() * left_quantile(&p.minimum(1.0 - p));
    centred.abs().lt(0.5).select(central_erfinv(&centred) * SQRT_2, outer)
}

fn decompose_erfinv(y: &Tensor) -> Tensor {
    y.abs().lt(0.5).select(central_erfinv(y), y.sign() * left_quantile(&((1.0 - y.abs()) * 0.5)) * -FRAC_1_SQRT_2)
}

fn central_erfinv(y: &Tensor) -> Tensor {
    (0..HALLEY_STEPS).fold(y / FRAC_2_SQRT_PI * (y.square() * (PI / 12.0) + 1.0), |x, _| {
        let newton = (x.erf() - y) / FRAC_2_SQRT_PI * x.square().exp();
        &x - &newton / (&x * &newton + 1.0)
    })
}

fn left_quantile(p: &Tensor) -> Tensor {
    let log = (p * 4.0 * (1.0 - p)).log();
    let middle = &log * 0.5 + 2.0 / (PI * WINITZKI);
    let guess = -(((middle.square() - log / WINITZKI).sqrt() - middle) * 2.0).sqrt();
    let x = (0..HALLEY_STEPS).fold(guess, |x, _| {
        let slope = normal_hazard(&x);
        let newton = (x.log_ndtr() - p.log()) / &slope;
        &x - &newton / (&newton * 0.5 * (&x + slope) + 1.0)
    });
    p.eq(0.0).select(f64::NEG_INFINITY, x)
}

fn scaled_bessel(order: usize, x: &Tensor) -> Tensor {
    let size = x.abs();
    // In units of the switch, since the later coefficients would underflow in f32.
    let powers = (0..).map(|k| (BESSEL_SWITCH / 2.0).powi(2 * k));
    let series: Vec<_> =
        BESSEL_SERIES[order].iter().zip(powers).map(|(coefficient, power)| coefficient * power).collect();
    let near = polynomial(&series, &(x / BESSEL_SWITCH).square()) * (-&size).exp();
    let far = polynomial(&BESSEL_ASYMPTOTE[order], &size.recip()) * PEAK * size.rsqrt();
    let (near, far) = if order == 0 { (near, far) } else { (near * x * 0.5, far * x.sign()) };
    size.lt(BESSEL_SWITCH).select(near, far)
}
