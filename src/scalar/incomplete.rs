//! The regularised incomplete gamma and beta functions.
//!
//! They are series and continued fractions in plain arithmetic, so they have every derivative by every argument. The
//! fractions have a fixed depth: at a whole parameter their values end early, but their derivatives do not.

use super::Real;
use crate::kernels::math::special::LN_ROOT_TAU;

/// The steps grow as the root of a parameter, so one above this gives NaN.
const LARGEST: f64 = 1e10;
/// From here on, Stirling's series has converged.
const LARGE: f64 = 16.0;

/// `P(a, x)` and `1 - P(a, x)`.
pub(super) fn gamma_tails<T: Real>(a: T, x: T) -> [T; 2] {
    if !(0.0..=LARGEST).contains(&a.value()) || x.value() < 0.0 || x.is_nan() {
        return [(a + x) * f64::NAN; 2];
    }
    if x.is_infinite() {
        return [T::one(), T::zero()];
    }
    if a.is_zero() && x.is_zero() {
        return [T::zero(), T::one()];
    }
    if x < a + 1.0 {
        let lower = poisson_term(a, x) * lower_series(a, x);
        return [lower, T::one() - lower];
    }
    let step = |rest: T, k: f64| x - a + (2.0 * k - 1.0) + (a - k) * k / rest;
    let upper = poisson_term(a, x) * a / levels(a.value()).fold(x, step);
    [T::one() - upper, upper]
}

fn lower_series<T: Real>(a: T, x: T) -> T {
    let (mut sum, mut term, mut count) = (T::one(), T::one(), 0.0);
    // Near x = 0, the first terms are nothing to the value but all of the higher derivatives.
    while count < 8.0 || term.value() > 1e-20 * sum.value() {
        count += 1.0;
        term *= x / (a + count);
        sum += term;
    }
    sum
}

/// `Iₓ(a, b)`.
pub(super) fn beta<T: Real>(a: T, b: T, x: T) -> T {
    if ![a, b].iter().all(|it| (0.0..=LARGEST).contains(&it.value())) || !(0.0..=1.0).contains(&x.value()) {
        return (a + b + x) * f64::NAN;
    }
    let y = T::one() - x;
    if (a.is_zero() && x.is_zero()) || (b.is_zero() && y.is_zero()) {
        return T::of(x.value());
    }
    if x * (b + 1.0) > y * (a + 1.0) { T::one() - beta_tail(b, a, y, x) } else { beta_tail(a, b, x, y) }
}

/// The same where `x` is below the bulk of the distribution, and `y` is `1 - x`.
fn beta_tail<T: Real>(a: T, b: T, x: T, y: T) -> T {
    let sum = a + b;
    let fraction = levels(a.value().min(b.value())).fold(T::one(), |rest, k| {
        let (middle, even) = (a + 2.0 * k, (b - k) * k * x);
        let rest = T::one() - (a + k) * (sum + k) * x / (middle * (middle + 1.0) * rest);
        even / ((middle - 1.0) * middle * rest) + 1.0
    });
    // Below 1, the slope at x = 0 is infinite, and must not meet the parameters.
    let of_x =
        if a.value() < 1.0 { poisson_term(a, x) * sum.powf(a) * (x - sum * x).exp() } else { poisson_term(a, sum * x) };
    let front = of_x * poisson_term(b, sum * y) / poisson_term(sum, sum) * b / sum;
    front / (T::one() - sum * x / ((a + 1.0) * fraction))
}

/// Those of a continued fraction, from the deepest up to 1.
fn levels(parameter: f64) -> impl Iterator<Item = f64> {
    (1..=120 + (2.0 * parameter.sqrt()) as u32).rev().map(f64::from)
}

/// `xᵃ e⁻ˣ / Γ(a + 1)`, with no cancellation however large `a` is.
fn poisson_term<T: Real>(a: T, x: T) -> T {
    if x.value() < 1.0 && a.value() < 2.0 * LARGE || x.is_zero() {
        return x.powf(a) * (-x - (a + 1.0).lgamma()).exp();
    }
    if a.value() < LARGE {
        return (a * x.ln() - x - (a + 1.0).lgamma()).exp();
    }
    let coefficients = [1.0 / 1188.0, -1.0 / 1680.0, 1.0 / 1260.0, -1.0 / 360.0, 1.0 / 12.0];
    let stirling = coefficients.into_iter().fold(T::zero(), |sum, coefficient| sum / a.square() + coefficient) / a;
    let ratio = x / a;
    (a * (ratio.ln() - (ratio - 1.0)) - stirling - LN_ROOT_TAU).exp() * a.rsqrt()
}
