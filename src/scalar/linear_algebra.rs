//! The traits that nalgebra asks of the elements of its matrices and decompositions.

use nalgebra::{ComplexField, Field, RealField, SimdValue};
use num_traits::{Float, FloatConst, ToPrimitive};
use simba::scalar::SubsetOf;

use super::Real;
use super::active::{Active, Derivative};

impl<T: Real, D: Derivative<T>> SimdValue for Active<T, D> {
    const LANES: usize = 1;
    type Element = Self;
    type SimdBool = bool;

    fn splat(value: Self) -> Self {
        value
    }

    fn extract(&self, _: usize) -> Self {
        *self
    }

    unsafe fn extract_unchecked(&self, _: usize) -> Self {
        *self
    }

    fn replace(&mut self, _: usize, value: Self) {
        *self = value;
    }

    unsafe fn replace_unchecked(&mut self, _: usize, value: Self) {
        *self = value;
    }

    fn select(self, condition: bool, other: Self) -> Self {
        if condition { self } else { other }
    }
}

impl<T: Real, D: Derivative<T>> Field for Active<T, D> {}

impl<T: Real, D: Derivative<T>> SubsetOf<Self> for Active<T, D> {
    fn to_superset(&self) -> Self {
        *self
    }

    fn from_superset_unchecked(element: &Self) -> Self {
        *element
    }

    fn is_in_subset(_: &Self) -> bool {
        true
    }
}

/// Only a constant is a plain float, so that no conversion drops a derivative.
macro_rules! constants_are {
    ($($float:ty),+) => {$(
        impl<T: Real, D: Derivative<T>> SubsetOf<Active<T, D>> for $float {
            fn to_superset(&self) -> Active<T, D> {
                Active::of((*self).into())
            }

            fn from_superset_unchecked(element: &Active<T, D>) -> Self {
                element.to_f64().expect("the conversion would drop a derivative: use `value()` if that is meant") as Self
            }

            fn is_in_subset(element: &Active<T, D>) -> bool {
                element.to_f64().is_some()
            }
        }
    )+};
}

constants_are!(f32, f64);

/// Methods that [`Float`] has under the same name.
macro_rules! as_for_float {
    ($($name:ident($($argument:ident),*)),+) => {$(
        #[inline]
        fn $name(self, $($argument: Self),*) -> Self {
            Float::$name(self, $($argument),*)
        }
    )+};
}

/// Methods that are one expression in `x`, which is `self`.
macro_rules! formulas {
    ($($name:ident($x:pat $(, $argument:ident)*) => $result:expr;)+) => {$(
        #[inline]
        fn $name(self, $($argument: Self),*) -> Self {
            let $x = self;
            $result
        }
    )+};
}

impl<T: Real, D: Derivative<T>> ComplexField for Active<T, D> {
    type RealField = Self;

    as_for_float!(floor(), ceil(), round(), trunc(), fract(), abs(), signum(), recip(), sqrt(), cbrt());
    as_for_float!(sin(), cos(), tan(), asin(), acos(), atan(), sinh(), cosh(), tanh(), asinh(), acosh(), atanh());
    as_for_float!(exp(), exp2(), exp_m1(), ln(), ln_1p(), log2(), log10(), log(base), powf(exponent));
    as_for_float!(hypot(other), mul_add(factor, term));

    formulas! {
        real(x) => x;
        imaginary(_) => Self::of(0.0);
        conjugate(x) => x;
        modulus(x) => Float::abs(x);
        norm1(x) => Float::abs(x);
        modulus_squared(x) => x.square();
        argument(x) => if x >= 0.0 { Self::of(0.0) } else { Self::PI() };
        scale(x, factor) => x * factor;
        unscale(x, factor) => x / factor;
        powc(x, exponent) => Float::powf(x, exponent);
        sinc(x) => if Float::abs(x) < SMALL { sinhc_series(-x.square()) } else { Float::sin(x) / x };
        sinhc(x) => if Float::abs(x) < SMALL { sinhc_series(x.square()) } else { Float::sinh(x) / x };
    }

    fn from_real(real: Self) -> Self {
        real
    }

    fn to_exp(self) -> (Self, Self) {
        // The product of the two must have the derivative of `self` even at 0, where that of `abs` is 0.
        if self >= 0.0 { (self, Self::of(1.0)) } else { (-self, Self::of(-1.0)) }
    }

    fn sin_cos(self) -> (Self, Self) {
        Float::sin_cos(self)
    }

    fn powi(self, n: i32) -> Self {
        Float::powi(self, n)
    }

    fn is_finite(&self) -> bool {
        self.value().is_finite()
    }

    fn try_sqrt(self) -> Option<Self> {
        (self >= 0.0).then(|| Float::sqrt(self))
    }
}

/// Below this, the slope of `sin(x) / x` would be lost to cancellation.
const SMALL: f64 = 0.01;

/// `sinh(x) / x` for a small `x`, from its square.
fn sinhc_series<T: Real>(square: T) -> T {
    [72.0, 42.0, 20.0, 6.0].into_iter().fold(T::one(), |rest, divisor| rest * square / divisor + 1.0)
}

macro_rules! renamed_constants {
    ($($name:ident = $constant:ident),+) => {$(
        fn $name() -> Self {
            Self::$constant()
        }
    )+};
}

impl<T: Real, D: Derivative<T>> RealField for Active<T, D> {
    as_for_float!(copysign(sign), max(other), min(other), clamp(min, max), atan2(other));
    renamed_constants!(pi = PI, two_pi = TAU, frac_pi_2 = FRAC_PI_2, frac_pi_3 = FRAC_PI_3, frac_pi_4 = FRAC_PI_4);
    renamed_constants!(frac_pi_6 = FRAC_PI_6, frac_pi_8 = FRAC_PI_8, frac_1_pi = FRAC_1_PI, frac_2_pi = FRAC_2_PI);
    renamed_constants!(frac_2_sqrt_pi = FRAC_2_SQRT_PI, e = E, log2_e = LOG2_E, log10_e = LOG10_E);
    renamed_constants!(ln_2 = LN_2, ln_10 = LN_10);

    fn is_sign_positive(&self) -> bool {
        self.value().is_sign_positive()
    }

    fn is_sign_negative(&self) -> bool {
        self.value().is_sign_negative()
    }

    fn min_value() -> Option<Self> {
        Some(Self::of(f64::MIN))
    }

    fn max_value() -> Option<Self> {
        Some(Self::of(f64::MAX))
    }
}
