//! The logarithm of the gamma function, and its derivatives. All compute in f64, one number at a time.

use std::f64::consts::PI;

use super::Real;

/// The Bernoulli numbers B₂, B₄, B₆, ...
const BERNOULLI: [f64; 8] =
    [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0, -3617.0 / 510.0];
/// From here on, the asymptotic series have converged by the last of those numbers.
const ASYMPTOTIC: f64 = 12.0;

/// ln |Γ(x)|.
#[inline(always)]
pub(crate) fn lgamma<T: Real>(x: T) -> T {
    T::of(libm::lgamma(x.as_f64()))
}

/// The derivative of [`lgamma`]. At ±0 it is ∓∞, and at the other poles NaN.
#[inline(always)]
pub(crate) fn digamma<T: Real>(x: T) -> T {
    polygamma(0, x)
}

/// The derivative of [`digamma`] of the given order. At its poles it has the sign that it has just right of them.
#[inline(always)]
pub(crate) fn polygamma<T: Real>(order: u32, x: T) -> T {
    T::of(if order == 0 { psi(x.as_f64()) } else { psi_derivative(order, x.as_f64()) })
}

fn psi(mut x: f64) -> f64 {
    if x < 0.0 {
        let offset = x - x.round();
        return if offset == 0.0 { f64::NAN } else { psi(1.0 - x) - PI / (PI * offset).tan() };
    }
    let mut steps = 0.0;
    while x < ASYMPTOTIC {
        steps += x.recip();
        x += 1.0;
    }
    let terms = BERNOULLI.iter().enumerate().rev();
    let series = terms.fold(0.0, |sum, (k, bernoulli)| (sum + bernoulli / (2 * k + 2) as f64) / (x * x));
    x.ln() - 0.5 / x - series - steps
}

fn psi_derivative(order: u32, x: f64) -> f64 {
    let (sign, power) = (if order % 2 == 1 { 1.0 } else { -1.0 }, f64::from(order) + 1.0);
    let zeta = |from| hurwitz_zeta(libm::tgamma(power), power, from);
    sign * if x > 0.0 {
        zeta(x)
    } else if x == x.floor() && x.is_finite() {
        f64::INFINITY
    } else {
        // The negative terms are those of one series less those of another, however many there are.
        zeta(x - x.floor()) + sign * (zeta(x.ceil() - x) - zeta(1.0 - x))
    }
}

/// `scale` Σ (x + k)^-`power` over k ≥ 0, for a positive x, by the Euler-Maclaurin formula.
fn hurwitz_zeta(scale: f64, power: f64, mut x: f64) -> f64 {
    // The whole power may underflow where the scaled one does not.
    let scaled = |x: f64, exponent: f64| match x.powf(0.5 * exponent) {
        0.0 => 0.0,
        root => root * scale * root,
    };
    let mut sum = 0.0;
    while x < ASYMPTOTIC + 2.0 * power {
        let term = scaled(x, -power);
        if sum + term == sum {
            return sum;
        }
        sum += term;
        x += 1.0;
    }
    let (mut series, mut factor) = (0.0, power / (2.0 * x * x));
    for (k, bernoulli) in (1..).zip(BERNOULLI) {
        let k = f64::from(2 * k);
        series += bernoulli * factor;
        factor *= (power + k - 1.0) * (power + k) / ((k + 1.0) * (k + 2.0) * x * x);
    }
    sum + scaled(x, 1.0 - power) * ((power - 1.0).recip() + 0.5 / x + series)
}
