//! The derivatives of [`Float`]'s functions. Their values are those of `f64`, and their slopes those of tensors.
//!
//! In the rules, `x` is the argument and `y` the result. Both may have derivatives of an outer level.

use std::f64::consts::{LN_2, LOG2_E, LOG10_E};
use std::num::FpCategory;

use num_traits::Float;

use super::Real;
use super::active::{Active, Derivative};
use super::numbers::constants;

/// Functions of one number, each with its slope.
macro_rules! slopes {
    ($($name:ident($x:pat, $y:pat) => $slope:expr;)+) => {$(
        #[inline]
        fn $name(self) -> Self {
            let primal = self.primal.$name();
            let ($x, $y) = (self.primal, primal);
            self.chain(primal, || $slope)
        }
    )+};
}
pub(super) use slopes;

/// Functions whose slope is 0, so that their results are constants.
macro_rules! steps {
    ($($name:ident),+) => {$(
        #[inline]
        fn $name(self) -> Self {
            Self::of(self.value().$name())
        }
    )+};
}

macro_rules! of_the_value {
    ($Result:ty: $($name:ident),+) => {$(
        #[inline]
        fn $name(self) -> $Result {
            self.value().$name()
        }
    )+};
}

impl<T: Real, D: Derivative<T>> Float for Active<T, D> {
    constants!(Float: nan, infinity, neg_infinity, neg_zero, min_value, min_positive_value, max_value, epsilon);
    of_the_value!(bool: is_nan, is_infinite, is_finite, is_normal, is_sign_positive, is_sign_negative);
    of_the_value!(FpCategory: classify);
    of_the_value!((u64, i16, i8): integer_decode);
    steps!(floor, ceil, round, trunc, signum);

    slopes! {
        abs(x, _) => T::of(sign(x));
        recip(_, y) => -y * y;
        sqrt(_, y) => T::of(0.5) / y;
        cbrt(_, y) => (y * y * 3.0).recip();
        exp(_, y) => y;
        exp2(_, y) => y * LN_2;
        exp_m1(x, _) => x.exp();
        ln(x, _) => x.recip();
        ln_1p(x, _) => (x + 1.0).recip();
        log2(x, _) => T::of(LOG2_E) / x;
        log10(x, _) => T::of(LOG10_E) / x;
        sin(x, _) => x.cos();
        cos(x, _) => -x.sin();
        tan(_, y) => y * y + 1.0;
        asin(x, _) => one_minus_square(x).rsqrt();
        acos(x, _) => -one_minus_square(x).rsqrt();
        atan(x, _) => (x * x + 1.0).recip();
        sinh(x, _) => x.cosh();
        cosh(x, _) => x.sinh();
        tanh(_, y) => one_minus_square(y);
        asinh(x, _) => x.hypot(T::one()).recip();
        acosh(x, _) => (x - 1.0).rsqrt() * (x + 1.0).rsqrt();
        atanh(x, _) => one_minus_square(x).recip();
        to_degrees(_, _) => T::of(1f64.to_degrees());
        to_radians(_, _) => T::of(1f64.to_radians());
    }

    #[inline]
    fn sin_cos(self) -> (Self, Self) {
        let (sin, cos) = self.primal.sin_cos();
        (self.chain(sin, || cos), self.chain(cos, || -sin))
    }

    fn fract(self) -> Self {
        self.shifted_to(self.primal.fract())
    }

    #[inline]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self { primal: self.primal.mul_add(factor.primal, term.primal), ..self * factor + term }
    }

    #[inline]
    fn powi(self, n: i32) -> Self {
        let x = self.primal;
        match n {
            0 => Self::of(1.0),
            1.. => self.chain(x.powi(n), || x.powi(n - 1) * f64::from(n)),
            _ => self.chain(x.powi(n), || x.powi(n) * f64::from(n) / x),
        }
    }

    fn powf(self, exponent: Self) -> Self {
        let (x, n) = (self.primal, exponent.primal);
        let y = x.powf(n);
        self.chain_with(exponent, y, || slope_in_base(x, n, y), || slope_in_exponent(x, n, y))
    }

    fn log(self, base: Self) -> Self {
        self.ln() / base.ln()
    }

    fn hypot(self, other: Self) -> Self {
        let (x, y) = (self.primal, other.primal);
        self.chain_with(other, x.hypot(y), || Ray::to(x, y).cosine(), || Ray::to(y, x).cosine())
    }

    fn atan2(self, other: Self) -> Self {
        let (y, x) = (self.primal, other.primal);
        self.chain_with(other, y.atan2(x), || Ray::to(x, y).over_radius(), || -Ray::to(y, x).over_radius())
    }

    #[inline]
    fn max(self, other: Self) -> Self {
        if self == other {
            return self.chain_with(other, self.primal.max(other.primal), || T::of(0.5), || T::of(0.5));
        }
        if self > other || other.is_nan() { self } else { other }
    }

    #[inline]
    fn min(self, other: Self) -> Self {
        if self == other {
            return self.chain_with(other, self.primal.min(other.primal), || T::of(0.5), || T::of(0.5));
        }
        if self < other || other.is_nan() { self } else { other }
    }

    #[inline]
    fn clamp(self, min: Self, max: Self) -> Self {
        let limited = Float::clamp(self.value(), min.value(), max.value());
        if max == limited {
            max
        } else if min == limited {
            min
        } else {
            self
        }
    }

    fn abs_sub(self, other: Self) -> Self {
        if self <= other { Self::of(0.0) } else { self - other }
    }

    fn copysign(self, sign: Self) -> Self {
        if self.is_sign_negative() == sign.is_sign_negative() { self } else { -self }
    }
}

/// As for tensors, it is 0 at 0.
#[inline]
pub(super) fn sign<T: Real>(x: T) -> f64 {
    if x.is_zero() { 0.0 } else { x.value().signum() }
}

/// Accurate near ±1.
#[inline]
fn one_minus_square<T: Real>(x: T) -> T {
    (T::one() - x) * (x + 1.0)
}

/// `n xⁿ⁻¹`, where `y = xⁿ`. Near 0 that power may overflow though `y` and the slope do not, so there it divides last.
fn slope_in_base<T: Real>(x: T, n: T, y: T) -> T {
    // A power that vanishes outruns an infinite exponent.
    let factor = if n.is_infinite() { T::of(f64::MAX.copysign(n.value())) } else { n };
    if !x.is_zero() && x.is_finite() && n.value() < 1.0 {
        y * factor / x
    } else if n.is_zero() {
        y * factor
    } else {
        x.powf(n - 1.0) * factor
    }
}

/// `y log x`, where `y = xⁿ`. A power that vanishes outruns its logarithm.
fn slope_in_exponent<T: Real>(x: T, n: T, y: T) -> T {
    let vanishes = (x.is_zero() && n.value() >= 0.0) || (x.value() == f64::INFINITY && n.value() < 0.0);
    if vanishes { T::zero() } else { y * x.ln() }
}

/// The direction of a point, in units of its larger coordinate, so that no square overflows or vanishes.
struct Ray<T> {
    x: T,
    /// 1 at the origin, so that it is safe to divide by.
    radius_squared: T,
    unit: f64,
    is_origin: bool,
}

impl<T: Real> Ray<T> {
    fn to(x: T, y: T) -> Self {
        if x.is_zero() && y.is_zero() {
            return Self { x, radius_squared: T::one(), unit: 1.0, is_origin: true };
        }
        let unit = x.value().abs().max(y.value().abs());
        let [x, y] = [x, y].map(|it| if it.is_infinite() { it.signum() } else { it / unit });
        Self { x, radius_squared: x * x + y * y, unit, is_origin: false }
    }

    fn cosine(self) -> T {
        self.x / self.radius_squared.sqrt()
    }

    /// The cosine over the radius.
    fn over_radius(self) -> T {
        if self.is_origin { T::zero() } else { self.x / self.radius_squared / self.unit }
    }
}
