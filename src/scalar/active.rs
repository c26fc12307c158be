//! A number with a derivative, and the chain rule that both modes share.

use super::Real;

/// A value of type `T` and its derivative. Name it as [`Reverse`](super::Reverse) or [`Dual`](super::Dual).
///
/// It is a [`Float`](super::Float) and a [`Real`]. It compares and prints as its value does, so code takes the branches
/// that it would take on `f64`.
///
/// `T::from(x)` would drop a derivative in silence, so `to_f64` and `to_f32` give `None` unless the number is a
/// constant. [`Real::value`] detaches on purpose.
#[derive(Clone, Copy)]
pub struct Active<T, D> {
    pub(super) primal: T,
    pub(super) derivative: D,
}

/// How a mode keeps a number's derivative. Apart from `is_none`, its methods are not called on constants.
pub trait Derivative<T: Real>: Copy + Send + Sync + 'static {
    /// 1 if it is on a tape, and otherwise 0.
    const TAPES: usize;

    /// That of a constant.
    fn none() -> Self;

    fn is_none(&self) -> bool;

    /// `self`, for a number that differs by a constant.
    fn unchanged(self) -> Self;

    /// `self · slope`.
    fn scaled(self, slope: T) -> Self;

    /// `self · slope + other · other_slope`.
    fn combined(self, slope: T, other: Self, other_slope: T) -> Self;

    /// `self + other`.
    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self.combined(T::one(), other, T::one())
    }

    /// `self - other`.
    #[inline(always)]
    fn minus(self, other: Self) -> Self {
        self.combined(T::one(), other, T::of(-1.0))
    }
}

impl<T: Real, D: Derivative<T>> Active<T, D> {
    /// A number that this level of differentiation holds fixed. It needs no tape.
    ///
    /// `value` keeps any derivatives of its own, so this is how an inner closure uses a number of an outer one:
    ///
    /// ```
    /// use gradtape::scalar::{Dual, derivative};
    ///
    /// assert_eq!(derivative(1.0, |x| x * derivative(x, |y| Dual::constant(x) + y)), 1.0);
    /// ```
    #[inline(always)]
    pub fn constant(value: T) -> Self {
        Self { primal: value, derivative: D::none() }
    }

    /// The result of a function of `self`. A constant's slope is never computed, since it may be infinite.
    #[inline(always)]
    pub(super) fn chain(self, primal: T, slope: impl FnOnce() -> T) -> Self {
        Self { primal, derivative: if self.derivative.is_none() { D::none() } else { self.derivative.scaled(slope()) } }
    }

    /// The result of a function of `self` and `other`.
    #[inline(always)]
    pub(super) fn chain_with(
        self,
        other: Self,
        primal: T,
        slope: impl FnOnce() -> T,
        other_slope: impl FnOnce() -> T,
    ) -> Self {
        let derivative = match (self.derivative.is_none(), other.derivative.is_none()) {
            (false, false) => self.derivative.combined(slope(), other.derivative, other_slope()),
            (false, true) => self.derivative.scaled(slope()),
            (true, false) => other.derivative.scaled(other_slope()),
            (true, true) => D::none(),
        };
        Self { primal, derivative }
    }

    /// The result of a function of `self` whose slope is 1.
    #[inline(always)]
    pub(super) fn shifted_to(self, primal: T) -> Self {
        Self { primal, derivative: if self.derivative.is_none() { D::none() } else { self.derivative.unchanged() } }
    }
}

/// What to do about scalars of two calls that have met.
pub(super) const HOW_TO_NEST: &str = "To nest derivatives, give the inner call a point made of the outer call's \
    scalars, and bring others in with `Reverse::constant` or `Dual::constant`. To keep a number for later, take its \
    `value()`";
