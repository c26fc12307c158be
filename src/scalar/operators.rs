//! Arithmetic and comparisons.

use std::cmp::Ordering;
use std::iter::{Product, Sum};
use std::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Rem, RemAssign, Sub, SubAssign};

use super::Real;
use super::active::{Active, Derivative};

impl<T: Real, D: Derivative<T>> Add for Active<T, D> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        let primal = self.primal + other.primal;
        match (self.derivative.is_none(), other.derivative.is_none()) {
            (false, false) => Self { primal, derivative: self.derivative.plus(other.derivative) },
            (false, true) => self.shifted_to(primal),
            (true, _) => other.shifted_to(primal),
        }
    }
}

impl<T: Real, D: Derivative<T>> Sub for Active<T, D> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        let primal = self.primal - other.primal;
        match (self.derivative.is_none(), other.derivative.is_none()) {
            (false, false) => Self { primal, derivative: self.derivative.minus(other.derivative) },
            (false, true) => self.shifted_to(primal),
            (true, _) => other.chain(primal, || T::of(-1.0)),
        }
    }
}

impl<T: Real, D: Derivative<T>> Mul for Active<T, D> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        self.chain_with(other, self.primal * other.primal, || other.primal, || self.primal)
    }
}

impl<T: Real, D: Derivative<T>> Div for Active<T, D> {
    type Output = Self;

    #[inline(always)]
    fn div(self, other: Self) -> Self {
        let quotient = self.primal / other.primal;
        self.chain_with(other, quotient, || other.primal.recip(), || -quotient / other.primal)
    }
}

impl<T: Real, D: Derivative<T>> Rem for Active<T, D> {
    type Output = Self;

    fn rem(self, other: Self) -> Self {
        let rest = self.primal % other.primal;
        self.chain_with(other, rest, T::one, || T::of(-whole_quotient(self.value(), other.value())))
    }
}

/// The one that `%` leaves the rest of. `x / y` itself may round up to the next.
fn whole_quotient(x: f64, y: f64) -> f64 {
    ((x - x % y) / y).round()
}

impl<T: Real, D: Derivative<T>> Neg for Active<T, D> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self.chain(-self.primal, || T::of(-1.0))
    }
}

impl<T: Real, D: Derivative<T>> Neg for &Active<T, D> {
    type Output = Active<T, D>;

    #[inline(always)]
    fn neg(self) -> Self::Output {
        -*self
    }
}

/// An operator for references, for an `f64` on either side, and in place.
macro_rules! other_forms {
    ($($Operator:ident $method:ident, $Assign:ident $assign:ident;)+) => {$(
        other_forms!($Operator $method(x: Active<T, D>, y: &Active<T, D>) x, *y);
        other_forms!($Operator $method(x: &Active<T, D>, y: Active<T, D>) *x, y);
        other_forms!($Operator $method(x: &Active<T, D>, y: &Active<T, D>) *x, *y);
        other_forms!($Operator $method(x: Active<T, D>, y: f64) x, Active::<T, D>::of(y));
        other_forms!($Operator $method(x: &Active<T, D>, y: f64) *x, Active::<T, D>::of(y));
        other_forms!($Operator $method(x: f64, y: Active<T, D>) Active::<T, D>::of(x), y);
        other_forms!($Operator $method(x: f64, y: &Active<T, D>) Active::<T, D>::of(x), *y);
        other_forms!($Assign $assign by $method: Self, &Self, f64);
    )+};
    ($Operator:ident $method:ident($x:ident: $X:ty, $y:ident: $Y:ty) $left:expr, $right:expr) => {
        impl<T: Real, D: Derivative<T>> $Operator<$Y> for $X {
            type Output = Active<T, D>;

            #[inline(always)]
            fn $method(self, $y: $Y) -> Active<T, D> {
                let $x = self;
                $Operator::$method($left, $right)
            }
        }
    };
    ($Assign:ident $assign:ident by $method:ident: $($Y:ty),+) => {$(
        impl<T: Real, D: Derivative<T>> $Assign<$Y> for Active<T, D> {
            #[inline(always)]
            fn $assign(&mut self, other: $Y) {
                *self = (*self).$method(other);
            }
        }
    )+};
}

other_forms! {
    Add add, AddAssign add_assign;
    Sub sub, SubAssign sub_assign;
    Mul mul, MulAssign mul_assign;
    Div div, DivAssign div_assign;
    Rem rem, RemAssign rem_assign;
}

impl<T: Real, D: Derivative<T>> Sum for Active<T, D> {
    #[inline]
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        // As for `f64`, since only -0 leaves every number as it is.
        terms.fold(Self::of(-0.0), Add::add)
    }
}

impl<'a, T: Real, D: Derivative<T>> Sum<&'a Self> for Active<T, D> {
    #[inline]
    fn sum<I: Iterator<Item = &'a Self>>(terms: I) -> Self {
        terms.copied().sum()
    }
}

impl<T: Real, D: Derivative<T>> Product for Active<T, D> {
    #[inline]
    fn product<I: Iterator<Item = Self>>(factors: I) -> Self {
        factors.reduce(Mul::mul).unwrap_or(Self::of(1.0))
    }
}

impl<'a, T: Real, D: Derivative<T>> Product<&'a Self> for Active<T, D> {
    #[inline]
    fn product<I: Iterator<Item = &'a Self>>(factors: I) -> Self {
        factors.copied().product()
    }
}

impl<T: Real, D> PartialEq for Active<T, D> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.primal == other.primal
    }
}

impl<T: Real, D> PartialOrd for Active<T, D> {
    #[inline(always)]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.primal.partial_cmp(&other.primal)
    }
}

impl<T: Real, D> PartialEq<f64> for Active<T, D> {
    #[inline(always)]
    fn eq(&self, other: &f64) -> bool {
        self.primal.value() == *other
    }
}

impl<T: Real, D> PartialOrd<f64> for Active<T, D> {
    #[inline(always)]
    fn partial_cmp(&self, other: &f64) -> Option<Ordering> {
        self.primal.value().partial_cmp(other)
    }
}
