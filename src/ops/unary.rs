//! Elementwise functions of one tensor.

use super::elementwise::{elementwise, wide};
use crate::eager::facts::{Autocast, Identity, Linearity};
use crate::kernels::math::{self, Real};

elementwise! {
    /// `-x`.
    NEG "Neg" neg(x) cheap: -x, integers: x.wrapping_neg()
        => .linear(Linearity::Joint).with_identities(&[Identity::Involution]);
    /// The absolute value. Its gradient at 0 is 0.
    ABS "Abs" abs(x) cheap: x.abs(), integers: wide(x).wrapping_abs() as T;
    /// -1, 0 or 1, and NaN for NaN.
    SIGN "Sign" sign(x) cheap: if x == 0.0 { 0.0 } else { x.signum() }, integers: wide(x).signum() as T, bools: x;
    /// `x²`.
    SQUARE "Square" square(x) cheap: x * x, integers: x.wrapping_mul(x);
    /// `1 / x`.
    RECIP "Recip" recip(x) cheap: 1.0 / x
        => .with_autocast(Autocast::Full);
    /// The square root.
    SQRT "Sqrt" sqrt(x) costly: x.sqrt();
    /// `1 / sqrt(x)`.
    RSQRT "Rsqrt" rsqrt(x) costly: 1.0 / x.sqrt()
        => .with_autocast(Autocast::Full);
    /// `eˣ`.
    EXP "Exp" exp(x) costly: math::exp(x)
        => .with_autocast(Autocast::Full);
    /// `eˣ - 1`, accurate near 0.
    EXPM1 "Expm1" expm1(x) costly: math::expm1(x)
        => .with_autocast(Autocast::Full);
    /// The natural logarithm.
    LOG "Log" log(x) costly: math::ln(x)
        => .with_autocast(Autocast::Full);
    /// `log(1 + x)`, accurate near 0.
    LOG1P "Log1p" log1p(x) costly: math::log1p(x)
        => .with_autocast(Autocast::Full);
    /// The logarithm to base 2, exact at powers of 2.
    LOG2 "Log2" log2(x) slow: x.log2()
        => .with_autocast(Autocast::Full);
    /// The sine.
    SIN "Sin" sin(x) slow: math::sin(x);
    /// The cosine.
    COS "Cos" cos(x) slow: math::cos(x);
    /// The tangent.
    TAN "Tan" tan(x) slow: x.tan()
        => .with_autocast(Autocast::Full);
    /// The inverse sine.
    ASIN "Asin" asin(x) slow: x.asin();
    /// The inverse cosine.
    ACOS "Acos" acos(x) slow: x.acos();
    /// The inverse tangent.
    ATAN "Atan" atan(x) slow: x.atan();
    /// The hyperbolic sine.
    SINH "Sinh" sinh(x) slow: x.sinh()
        => .with_autocast(Autocast::Full);
    /// The hyperbolic cosine.
    COSH "Cosh" cosh(x) slow: x.cosh()
        => .with_autocast(Autocast::Full);
    /// The hyperbolic tangent.
    TANH "Tanh" tanh(x) costly: math::tanh(x);
    /// The inverse hyperbolic sine.
    ASINH "Asinh" asinh(x) slow: T::of(libm::asinh(x.as_f64()));
    /// The inverse hyperbolic cosine.
    ACOSH "Acosh" acosh(x) slow: if x < 1.0 { T::NAN } else { T::of(libm::acosh(x.as_f64())) };
    /// The inverse hyperbolic tangent.
    ATANH "Atanh" atanh(x) slow: T::of(libm::atanh(x.as_f64()));
    /// The error function.
    ERF "Erf" erf(x) costly: math::erf(x);
    /// `1 - erf(x)`, accurate for large `x`.
    ERFC "Erfc" erfc(x) costly: math::erfc(x);
    /// The logarithm of the gamma function's absolute value.
    LGAMMA "Lgamma" lgamma(x) slow: math::lgamma(x)
        => .with_autocast(Autocast::Full);
    /// The derivative of [`lgamma`](Self::lgamma).
    DIGAMMA "Digamma" digamma(x) slow: math::digamma(x)
        => .with_autocast(Autocast::Full);
    /// Rounds down. Its gradient is 0.
    FLOOR "Floor" floor(x) cheap: x.floor(), integers: x;
    /// Rounds up. Its gradient is 0.
    CEIL "Ceil" ceil(x) cheap: x.ceil(), integers: x;
    /// Rounds to the nearest whole number, and halves to the even one. Its gradient is 0.
    ROUND "Round" round(x) cheap: x.round_ties_even(), integers: x;
    /// `max(x, 0)`. Its gradient at 0 is 0.
    RELU "Relu" relu(x) cheap: if x < 0.0 { 0.0 } else { x }, integers: wide(x).max(0) as T;
    /// `1 / (1 + e⁻ˣ)`.
    SIGMOID "Sigmoid" sigmoid(x) costly: math::sigmoid(x);
    /// `log(sigmoid(x))`, accurate for any `x`.
    LOG_SIGMOID "LogSigmoid" log_sigmoid(x) costly: -math::softplus(-x);
    /// `log(1 + eˣ)`, accurate for any `x`.
    SOFTPLUS "Softplus" softplus(x) costly: math::softplus(x);
    /// `x · sigmoid(x)`.
    SILU "Silu" silu(x) costly: x * math::sigmoid(x);
    /// `x · Φ(x)`, where Φ is the normal distribution function.
    GELU "Gelu" gelu(x) costly: math::gelu(x);
    /// The approximation of [`gelu`](Self::gelu) by `tanh`, as in GPT-2.
    GELU_TANH "GeluTanh" gelu_tanh(x) costly: math::gelu_tanh(x);
}
