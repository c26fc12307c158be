//! Conversions, printing, and the lesser traits that generic code asks of a number.

use std::fmt;

use approx::{AbsDiffEq, RelativeEq, UlpsEq};
use num_traits::{Bounded, Float, FloatConst, FromPrimitive, Num, NumCast, One, Signed, ToPrimitive, Zero};

use super::Real;
use super::active::{Active, Derivative};

/// Functions of no argument that give what they give for `f64`.
macro_rules! constants {
    ($Trait:ident: $($name:ident),+) => {$(
        #[inline(always)]
        fn $name() -> Self {
            Self::of(<f64 as $Trait>::$name())
        }
    )+};
}
pub(super) use constants;

impl<T: Real, D: Derivative<T>> Zero for Active<T, D> {
    constants!(Zero: zero);

    #[inline(always)]
    fn is_zero(&self) -> bool {
        self.primal.is_zero()
    }
}

impl<T: Real, D: Derivative<T>> One for Active<T, D> {
    constants!(One: one);
}

impl<T: Real, D: Derivative<T>> Default for Active<T, D> {
    constants!(Default: default);
}

impl<T: Real, D: Derivative<T>> Bounded for Active<T, D> {
    constants!(Bounded: min_value, max_value);
}

impl<T: Real, D: Derivative<T>> FloatConst for Active<T, D> {
    constants!(FloatConst: E, LN_2, LN_10, LOG2_E, LOG2_10, LOG10_E, LOG10_2, SQRT_2, FRAC_1_SQRT_2, PI, TAU);
    constants!(FloatConst: FRAC_1_PI, FRAC_2_PI, FRAC_2_SQRT_PI, FRAC_PI_2, FRAC_PI_3, FRAC_PI_4, FRAC_PI_6, FRAC_PI_8);
}

impl<T: Real, D: Derivative<T>> Num for Active<T, D> {
    type FromStrRadixErr = <f64 as Num>::FromStrRadixErr;

    fn from_str_radix(text: &str, radix: u32) -> Result<Self, Self::FromStrRadixErr> {
        f64::from_str_radix(text, radix).map(Self::of)
    }
}

impl<T: Real, D: Derivative<T>> Signed for Active<T, D> {
    fn abs(&self) -> Self {
        Float::abs(*self)
    }

    fn abs_sub(&self, other: &Self) -> Self {
        Float::abs_sub(*self, *other)
    }

    fn signum(&self) -> Self {
        Float::signum(*self)
    }

    fn is_positive(&self) -> bool {
        Signed::is_positive(&self.value())
    }

    fn is_negative(&self) -> bool {
        Signed::is_negative(&self.value())
    }
}

/// A whole number has no derivative to lose, so only the conversions to floats are refused.
impl<T: Real, D: Derivative<T>> ToPrimitive for Active<T, D> {
    fn to_i64(&self) -> Option<i64> {
        self.value().to_i64()
    }

    fn to_u64(&self) -> Option<u64> {
        self.value().to_u64()
    }

    fn to_i128(&self) -> Option<i128> {
        self.value().to_i128()
    }

    fn to_u128(&self) -> Option<u128> {
        self.value().to_u128()
    }

    #[inline]
    fn to_f64(&self) -> Option<f64> {
        if self.derivative.is_none() { self.primal.to_f64() } else { None }
    }
}

impl<T: Real, D: Derivative<T>> NumCast for Active<T, D> {
    #[inline(always)]
    fn from<N: ToPrimitive>(number: N) -> Option<Self> {
        number.to_f64().map(Self::of)
    }
}

macro_rules! from_primitives {
    ($($name:ident($type:ty)),+) => {$(
        #[inline]
        fn $name(number: $type) -> Option<Self> {
            f64::$name(number).map(Self::of)
        }
    )+};
}

impl<T: Real, D: Derivative<T>> FromPrimitive for Active<T, D> {
    from_primitives!(from_i64(i64), from_u64(u64), from_i128(i128), from_u128(u128), from_f64(f64));
}

impl<T: Real, D: Derivative<T>> From<f64> for Active<T, D> {
    #[inline(always)]
    fn from(value: f64) -> Self {
        Self::of(value)
    }
}

macro_rules! printed_as_value {
    ($($Trait:ident),+) => {$(
        impl<T: Real, D> fmt::$Trait for Active<T, D> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::$Trait::fmt(&self.primal, f)
            }
        }
    )+};
}

printed_as_value!(Debug, Display, LowerExp, UpperExp);

impl<T: Real, D: Derivative<T>> AbsDiffEq for Active<T, D> {
    type Epsilon = Self;

    constants!(AbsDiffEq: default_epsilon);

    fn abs_diff_eq(&self, other: &Self, epsilon: Self) -> bool {
        self.value().abs_diff_eq(&other.value(), epsilon.value())
    }
}

impl<T: Real, D: Derivative<T>> RelativeEq for Active<T, D> {
    constants!(RelativeEq: default_max_relative);

    fn relative_eq(&self, other: &Self, epsilon: Self, max_relative: Self) -> bool {
        self.value().relative_eq(&other.value(), epsilon.value(), max_relative.value())
    }
}

impl<T: Real, D: Derivative<T>> UlpsEq for Active<T, D> {
    fn default_max_ulps() -> u32 {
        f64::default_max_ulps()
    }

    fn ulps_eq(&self, other: &Self, epsilon: Self, max_ulps: u32) -> bool {
        self.value().ulps_eq(&other.value(), epsilon.value(), max_ulps)
    }
}

impl<T: Real, D: Derivative<T>> ndarray::ScalarOperand for Active<T, D> {}

impl<T: Real, D: Derivative<T>> ndarray::NdFloat for Active<T, D> {}
