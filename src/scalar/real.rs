//! What `f64` and the differentiable scalars have in common.

use std::fmt::{Debug, Display, LowerExp, UpperExp};
use std::iter::{Product, Sum};
use std::ops::{Add, Div, Mul, Sub};

use num_traits::{Float, FloatConst, FromPrimitive, NumAssign};

use super::incomplete;
use crate::kernels::math::{self, special};

/// `f64`, or a [`Reverse`](super::Reverse) or [`Dual`](super::Dual) number over a `Real`.
///
/// It adds to [`Float`] the special functions that tensors have, and arithmetic with an `f64` on the right. A function
/// needs this bound only to use those, or to take derivatives itself. At a kink, each function has the derivative of the
/// [`Tensor`](crate::Tensor) method of its name.
pub trait Real:
    Float
    + FloatConst
    + FromPrimitive
    + NumAssign
    + Add<f64, Output = Self>
    + Sub<f64, Output = Self>
    + Mul<f64, Output = Self>
    + Div<f64, Output = Self>
    + Sum
    + Product
    + Default
    + Debug
    + Display
    + LowerExp
    + UpperExp
    + Send
    + Sync
    + Sealed
    + 'static
{
    /// A constant.
    fn of(value: f64) -> Self;

    /// The number alone, detached from every derivative.
    fn value(self) -> f64;

    /// `x²`.
    #[inline]
    fn square(self) -> Self {
        self * self
    }

    /// `1 / sqrt(x)`.
    fn rsqrt(self) -> Self;
    /// The error function.
    fn erf(self) -> Self;
    /// `1 - erf(x)`, accurate for large `x`.
    fn erfc(self) -> Self;
    /// The inverse of [`erf`](Self::erf).
    fn erfinv(self) -> Self;
    /// `log(Φ(x))`, where Φ is the normal distribution function. It is accurate in both tails.
    fn log_ndtr(self) -> Self;
    /// The inverse of the normal distribution function.
    fn ndtri(self) -> Self;
    /// The modified Bessel function `I₀(x)`, times `exp(-|x|)`.
    fn i0e(self) -> Self;
    /// The modified Bessel function `I₁(x)`, times `exp(-|x|)`.
    fn i1e(self) -> Self;
    /// The logarithm of the gamma function's absolute value.
    fn lgamma(self) -> Self;

    /// The derivative of [`lgamma`](Self::lgamma).
    fn digamma(self) -> Self {
        self.polygamma(0)
    }

    /// The derivative of [`digamma`](Self::digamma) of the given order.
    fn polygamma(self, order: u32) -> Self;

    /// The regularised lower incomplete gamma function `P(self, x)`. It is NaN if either is negative, or `self` is above
    /// 10¹⁰.
    fn gammainc(self, x: Self) -> Self {
        incomplete::gamma_tails(self, x)[0]
    }

    /// One less [`gammainc`](Self::gammainc), accurate far into the tail.
    fn gammaincc(self, x: Self) -> Self {
        incomplete::gamma_tails(self, x)[1]
    }

    /// The regularised incomplete beta function `Iₓ(self, b)`. It is NaN unless `self` and `b` are from 0 to 10¹⁰, and
    /// `x` from 0 to 1.
    fn betainc(self, b: Self, x: Self) -> Self {
        incomplete::beta(self, b, x)
    }

    /// `1 / (1 + e⁻ˣ)`.
    fn sigmoid(self) -> Self;
    /// `log(1 + eˣ)`, accurate for any `x`.
    fn softplus(self) -> Self;

    /// `log(sigmoid(x))`, accurate for any `x`.
    fn log_sigmoid(self) -> Self {
        -(-self).softplus()
    }

    /// `log(exp(self) + exp(other))`, without overflow.
    fn logaddexp(self, other: Self) -> Self;
    /// `self · log(y)`, and 0 where `self` is 0.
    fn xlogy(self, y: Self) -> Self;

    /// `max(x, 0)`. Its derivative at 0 is 0.
    #[inline]
    fn relu(self) -> Self {
        if self.value() <= 0.0 { Self::zero() } else { self }
    }

    /// `x` where it is positive, and `slope · x` elsewhere.
    fn leaky_relu(self, slope: Self) -> Self {
        match self.value() {
            x if x > 0.0 => self,
            f64::NEG_INFINITY if slope.is_zero() => Self::zero(),
            _ => slope * self,
        }
    }

    /// `x` where it is positive, and `alpha · (eˣ - 1)` elsewhere.
    fn elu(self, alpha: Self) -> Self {
        match self.value() {
            x if x > 0.0 => self,
            // As for tensors, the kink has the negative side's slope and no curvature.
            0.0 => alpha * self,
            _ => alpha * self.exp_m1(),
        }
    }

    /// `x · sigmoid(x)`.
    fn silu(self) -> Self;
    /// `x · Φ(x)`, where Φ is the normal distribution function.
    fn gelu(self) -> Self;
    /// The approximation of [`gelu`](Self::gelu) by `tanh`, as in GPT-2.
    fn gelu_tanh(self) -> Self;
}

pub trait Sealed {
    /// How many tapes an op on such a number may write to.
    const TAPES: usize;

    /// The derivative of [`Real::log_ndtr`].
    fn log_ndtr_slope(self) -> Self;
}

macro_rules! as_in_kernels {
    ($module:ident: $($name:ident),+) => {$(
        fn $name(self) -> f64 {
            $module::$name(self)
        }
    )+};
}

impl Sealed for f64 {
    const TAPES: usize = 0;

    as_in_kernels!(special: log_ndtr_slope);
}

impl Real for f64 {
    #[inline(always)]
    fn of(value: f64) -> f64 {
        value
    }

    #[inline(always)]
    fn value(self) -> f64 {
        self
    }

    as_in_kernels!(special: erfinv, log_ndtr, ndtri, i0e, i1e);
    as_in_kernels!(math: erf, erfc, lgamma, softplus, silu, gelu, gelu_tanh);

    #[inline]
    fn rsqrt(self) -> f64 {
        1.0 / self.sqrt()
    }

    /// For one number at a time, the system's `exp` is faster than the kernels'.
    #[inline]
    fn sigmoid(self) -> f64 {
        let decay = (-self.abs()).exp();
        (if self < 0.0 { decay } else { 1.0 }) / (1.0 + decay)
    }

    fn polygamma(self, order: u32) -> f64 {
        math::polygamma(order, self)
    }

    fn logaddexp(self, other: f64) -> f64 {
        // Equal infinities have no difference.
        let gap = if self == other { 0.0 } else { (self - other).abs() };
        self.max(other) + (-gap).softplus()
    }

    fn xlogy(self, y: f64) -> f64 {
        if self == 0.0 && !y.is_nan() { 0.0 } else { self * y.ln() }
    }
}
