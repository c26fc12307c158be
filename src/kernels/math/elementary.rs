//! The exponential, the logarithm, and what is built from them.
//!
//! Each polynomial is a minimax fit to the function and over the interval that its comment names.

use std::f64::consts::{FRAC_1_SQRT_2, LOG2_E};

use num_traits::{WrappingAdd, WrappingSub};

use super::real::{Real, at_most, polynomial, select};

/// ln 2 as a sum whose first term is so short that its product with any exponent is exact.
#[inline(always)]
fn split_ln_2<T: Real>() -> (T, T) {
    let (high, low) = T::pick((0.693359375, -2.1219444005469057e-4), (0.6931471803691238, 1.9082149292705877e-10));
    (T::of(high), T::of(low))
}

/// Adding this rounds a small number to an integer, and leaves the integer in the sum's lowest bits.
#[inline(always)]
fn rounder<T: Real>() -> f64 {
    (3u64 << (T::FRACTION_BITS - 1)) as f64
}

/// Writes e^(x + dx) as 2ⁿ(1 + q), and returns q and bits whose low end holds n + `offset`.
#[inline(always)]
fn reduce<T: Real>(x: T, dx: T, offset: f64) -> (T, T::Bits) {
    let shift = T::of(rounder::<T>() + offset);
    let shifted = (x + dx) * T::of(LOG2_E) + shift;
    let (n, (high, low)) = (shifted - shift, split_ln_2::<T>());
    let r = (x - n * high) - n * low + dx;
    // (eʳ - 1 - r) / r², for |r| ≤ ½ ln 2.
    let rest = polynomial(
        r,
        [0.5, 0.16666542, 0.041666288, 0.008366614, 0.0013945933],
        [
            0.5,
            0.16666666666666677,
            0.0416666666666667,
            0.008333333333321594,
            0.0013888888888867344,
            0.00019841269886222107,
            2.4801587359519185e-05,
            2.7557244109973465e-06,
            2.755724366446066e-07,
            2.5109072512672326e-08,
            2.0924160501217995e-09,
        ],
    );
    (r + r * r * rest, shifted.bits())
}

#[inline(always)]
fn power_of_two<T: Real>(biased_exponent: T::Bits) -> T {
    T::of_bits(biased_exponent << T::FRACTION_BITS)
}

/// `factor` e^(x + dx), where the sum is not rounded, and is above twice the logarithm of the least normal number.
#[inline(always)]
pub(super) fn times_exp<T: Real>(factor: T, x: T, dx: T) -> T {
    let (q, exponent) = reduce(x, dx, 2.0 * T::EXPONENT_BIAS);
    // In two steps, the product can reach the subnormals and infinity.
    let half = exponent >> 1;
    (q + T::one()) * factor * power_of_two(half) * power_of_two(exponent.wrapping_sub(&half))
}

/// Just past where eˣ overflows.
#[inline(always)]
fn overflow<T: Real>() -> f64 {
    T::pick(89.0, 710.0)
}

#[inline(always)]
pub(crate) fn exp<T: Real>(x: T) -> T {
    exp_bounded(at_most(x, overflow::<T>()))
}

/// Wants x ≤ `overflow`.
#[inline(always)]
fn exp_bounded<T: Real>(x: T) -> T {
    // Adding -0 is no work at all, where adding +0 is.
    select(x < T::of(T::pick(-104.0, -746.0)), T::zero(), times_exp(T::one(), x, T::neg_zero()))
}

#[inline(always)]
pub(crate) fn expm1<T: Real>(x: T) -> T {
    let (q, exponent) = reduce(at_most(x, overflow::<T>()), T::neg_zero(), T::EXPONENT_BIAS - 1.0);
    // 2ⁿ may overflow where the result does not.
    let half_scale: T = power_of_two(exponent);
    let y = (half_scale * q + (half_scale - T::of(0.5))) * T::of(2.0);
    select(x.abs() < T::of(1e-20), x, select(x < T::of(-40.0), -T::one(), y))
}

#[inline(always)]
pub(crate) fn tanh<T: Real>(x: T) -> T {
    let magnitude = at_most(x.abs(), 20.0);
    let (q, exponent) = reduce(magnitude + magnitude, T::neg_zero(), T::EXPONENT_BIAS);
    let scale: T = power_of_two(exponent);
    let expm1 = scale * q + (scale - T::one());
    (expm1 / (expm1 + T::of(2.0))).copysign(x)
}

/// e^-|x|, which cannot overflow.
#[inline(always)]
pub(super) fn decay<T: Real>(x: T) -> T {
    exp_bounded(-x.abs())
}

#[inline(always)]
pub(crate) fn sigmoid<T: Real>(x: T) -> T {
    let decay = decay(x);
    select(x < T::zero(), decay, T::one()) / (T::one() + decay)
}

/// x · sigmoid(x), which tends to 0 at -∞.
#[inline(always)]
pub(crate) fn silu<T: Real>(x: T) -> T {
    select(x < T::min_value(), T::min_value(), x) * sigmoid(x)
}

/// The exponent of a softmax's term. +∞ is level with itself, and so takes all the weight.
#[inline(always)]
pub(crate) fn below<T: Real>(x: T, max: T) -> T {
    select(x == T::infinity(), T::zero(), x - max)
}

/// ln(1 + eˣ).
#[inline(always)]
pub(crate) fn softplus<T: Real>(x: T) -> T {
    select(x > T::zero(), x, T::zero()) + log1p(decay(x))
}

#[inline(always)]
pub(crate) fn ln<T: Real>(x: T) -> T {
    let subnormal = x < T::min_positive_value();
    let normal = select(subnormal, x * T::of((1u128 << 64) as f64), x);
    with_ln_edges(x, ln_plus(normal, select(subnormal, T::of(64.0), T::zero()), T::neg_zero()))
}

#[inline(always)]
pub(crate) fn log1p<T: Real>(x: T) -> T {
    let sum = T::one() + x;
    let lost = x - (sum - T::one());
    select(sum == T::one(), x, with_ln_edges(sum, ln_plus(sum, T::zero(), lost / sum)))
}

/// `y` if x is positive and finite, else what ln x is there.
#[inline(always)]
fn with_ln_edges<T: Real>(x: T, y: T) -> T {
    let y = select(x < T::infinity(), y, x);
    select(x < T::zero(), T::nan(), select(x == T::zero(), T::neg_infinity(), y))
}

/// ln(x / 2^`halvings`) + `small`, for a positive normal x.
#[inline(always)]
fn ln_plus<T: Real>(x: T, halvings: T, small: T) -> T {
    // x = 2ⁿ(1 + f), with 1 + f between √½ and √2.
    let (one, least, shift) = (T::one().bits(), T::of(FRAC_1_SQRT_2).bits(), T::of(rounder::<T>()));
    let exponent = x.bits().wrapping_add(&one.wrapping_sub(&least)) >> T::FRACTION_BITS;
    let f = T::of_bits(x.bits().wrapping_add(&one).wrapping_sub(&(exponent << T::FRACTION_BITS))) - T::one();
    let n = T::of_bits(exponent | shift.bits()) - (shift + T::of(T::EXPONENT_BIAS)) - halvings;

    let s = f / (T::of(2.0) + f);
    // (2 artanh(s) / s - 2) / s², in s², for |s| ≤ 3 - 2√2.
    let rest = polynomial(
        s * s,
        [0.66666776, 0.3997751, 0.29872483],
        [
            0.6666666666666735,
            0.3999999999941295,
            0.285714287427279,
            0.22222198541035254,
            0.18183565902176899,
            0.15314011889088508,
            0.14796324943853603,
        ],
    );
    let (half_square, (high, low)) = (T::of(0.5) * f * f, split_ln_2::<T>());
    s * (half_square + s * s * rest) + (n * low + small) - half_square + f + n * high
}

/// The standard library's, which reduces any argument exactly. It does not vectorise.
#[inline(always)]
pub(crate) fn sin<T: Real>(x: T) -> T {
    x.sin()
}

/// As [`sin`].
#[inline(always)]
pub(crate) fn cos<T: Real>(x: T) -> T {
    x.cos()
}
