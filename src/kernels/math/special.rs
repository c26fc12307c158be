//! The normal distribution's logarithm and inverse, and Bessel functions. All compute in f64, one number at a time.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, SQRT_2};

use super::{Real, erf, erfc};

/// ln √(2π).
pub(crate) const LN_ROOT_TAU: f64 = 0.918_938_533_204_672_8;
/// Left of this, the normal tail comes from Laplace's continued fraction.
pub(crate) const FAR_TAIL: f64 = -8.0;
/// The depth at which that fraction has converged.
pub(crate) const FRACTION_DEPTH: u32 = 18;
/// The constant of Winitzki's approximation to the inverse error function, which is good to 0.3%.
pub(crate) const WINITZKI: f64 = 0.147;
/// Halley's method triples the digits of a guess at each step.
pub(crate) const HALLEY_STEPS: usize = 2;
/// Below this a Bessel function comes from its power series, and above from its asymptotic one.
pub(crate) const BESSEL_SWITCH: f64 = 20.0;

/// For orders 0 and 1: the coefficients of Iₙ(x) / (x/2)ⁿ, in x²/4.
pub(crate) static BESSEL_SERIES: [[f64; 36]; 2] = [bessel_series(0.0), bessel_series(1.0)];
/// For orders 0 and 1: the coefficients of Iₙ(x) e⁻ˣ √(2πx), in 1/x.
pub(crate) static BESSEL_ASYMPTOTE: [[f64; 24]; 2] = [bessel_asymptote(0.0), bessel_asymptote(1.0)];

const fn bessel_series<const N: usize>(order: f64) -> [f64; N] {
    let (mut coefficients, mut k) = ([1.0; N], 1);
    while k < N {
        coefficients[k] = coefficients[k - 1] / (k as f64 * (k as f64 + order));
        k += 1;
    }
    coefficients
}

const fn bessel_asymptote<const N: usize>(order: f64) -> [f64; N] {
    let (mut coefficients, mut k) = ([1.0; N], 1);
    while k < N {
        let odd = (2 * k - 1) as f64;
        coefficients[k] = coefficients[k - 1] * (odd * odd - 4.0 * order * order) / (8 * k) as f64;
        k += 1;
    }
    coefficients
}

/// ln Φ(x), where Φ is the normal distribution function.
pub(crate) fn log_ndtr<T: Real>(x: T) -> T {
    let x = x.as_f64();
    T::of(if x < FAR_TAIL {
        -0.5 * x * x - LN_ROOT_TAU - log_ndtr_slope(x).ln()
    } else if x < 0.0 {
        ndtr(x).ln()
    } else {
        (-ndtr(-x)).ln_1p()
    })
}

/// The derivative of [`log_ndtr`], φ(x) / Φ(x).
pub(crate) fn log_ndtr_slope<T: Real>(x: T) -> T {
    let x = x.as_f64();
    T::of(if x < FAR_TAIL {
        (1..=FRACTION_DEPTH).rev().fold(-x, |rest, k| f64::from(k) / rest - x)
    } else {
        (-0.5 * x * x - LN_ROOT_TAU).exp() / ndtr(x)
    })
}

fn ndtr(x: f64) -> f64 {
    0.5 * erfc(-FRAC_1_SQRT_2 * x)
}

/// The inverse of Φ.
pub(crate) fn ndtri<T: Real>(p: T) -> T {
    let p = p.as_f64();
    let centred = 2.0 * p - 1.0;
    T::of(match centred.abs() < 0.5 {
        true => SQRT_2 * central_erfinv(centred),
        false => left_quantile(p.min(1.0 - p)).copysign(centred),
    })
}

/// The inverse of the error function.
pub(crate) fn erfinv<T: Real>(y: T) -> T {
    let y = y.as_f64();
    T::of(match y.abs() < 0.5 {
        true => central_erfinv(y),
        false => (FRAC_1_SQRT_2 * left_quantile(0.5 * (1.0 - y.abs()))).copysign(y),
    })
}

/// For |y| < ½.
fn central_erfinv(y: f64) -> f64 {
    (0..HALLEY_STEPS).fold(y / FRAC_2_SQRT_PI * (1.0 + PI / 12.0 * y * y), |x, _| {
        let newton = (erf(x) - y) / FRAC_2_SQRT_PI * (x * x).exp();
        x - newton / (1.0 + x * newton)
    })
}

/// The x at which Φ is `p`, for p ≤ ¼. It solves for the logarithm, which cannot underflow.
fn left_quantile(p: f64) -> f64 {
    if p == 0.0 {
        return f64::NEG_INFINITY;
    }
    let log = (4.0 * p * (1.0 - p)).ln();
    let middle = 2.0 / (PI * WINITZKI) + 0.5 * log;
    let guess = -(2.0 * ((middle * middle - log / WINITZKI).sqrt() - middle)).sqrt();
    (0..HALLEY_STEPS).fold(guess, |x, _| {
        let slope = log_ndtr_slope(x);
        let newton = (log_ndtr(x) - p.ln()) / slope;
        x - newton / (1.0 + 0.5 * newton * (x + slope))
    })
}

/// I₀(x) e^-|x|.
pub(crate) fn i0e<T: Real>(x: T) -> T {
    T::of(scaled_bessel(0, x.as_f64().abs()))
}

/// I₁(x) e^-|x|.
pub(crate) fn i1e<T: Real>(x: T) -> T {
    T::of(scaled_bessel(1, x.as_f64().abs())).copysign(x)
}

fn scaled_bessel(order: usize, x: f64) -> f64 {
    let polynomial = |coefficients: &[f64], at: f64| coefficients.iter().rev().fold(0.0, |sum, c| sum * at + c);
    match x < BESSEL_SWITCH {
        true => polynomial(&BESSEL_SERIES[order], 0.25 * x * x) * (0.5 * x).powi(order as i32) * (-x).exp(),
        false => polynomial(&BESSEL_ASYMPTOTE[order], x.recip()) * (-LN_ROOT_TAU).exp() / x.sqrt(),
    }
}
