//! Elementwise functions of one tensor.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::complex::{MODULUS, each_part, elementary as complex};
use super::decomposing::{formula, is};
use super::elementwise::{elementwise, wide};
use crate::eager::facts::{Autocast, Identity, Linearity};
use crate::eager::{Primitive, attrs, run};
use crate::kernels::math::{self, Real};
use crate::tensor::{DType, Spec, Tensor};

elementwise! {
    /// `-x`.
    NEG "Neg" neg(x) cheap: -x, integers: x.wrapping_neg(), complex: -x
        => .linear(Linearity::Joint).with_identities(&[Identity::Involution]).with_primitive(is!(Neg))
        .on_complex(each_part!(NEG));
    ABS "Abs" _(x) cheap: x.abs(), integers: wide(x).wrapping_abs() as T
        => .with_primitive(|x, _| Some(if is_signed(x[0]) { Primitive::Abs } else { Primitive::Identity }));
    /// -1, 0 or 1, and NaN for NaN. That of a complex number is `z / |z|`, or 0.
    SIGN "Sign" sign(x) cheap: if x == 0.0 { 0.0 } else { x.signum() }, integers: wide(x).signum() as T, bools: x,
        complex_simd: math::complex::direction(x)
        => .with_primitive(|x, _| is_signed(x[0]).then_some(Primitive::Sign))
        .with_decomposition(formula!(|x| x.ne(0).cast(x.dtype())))
        .on_complex(formula!(|z| complex::sign(z)));
    /// `x²`.
    SQUARE "Square" square(x) cheap: x * x, integers: x.wrapping_mul(x) => .with_decomposition(formula!(|x| x * x))
        .also_on_complex();
    /// `1 / x`.
    RECIP "Recip" recip(x) cheap: 1.0 / x
        => .with_autocast(Autocast::Full).with_decomposition(formula!(|x| 1.0 / x))
        .also_on_complex();
    /// The square root.
    SQRT "Sqrt" sqrt(x) costly: x.sqrt() => .with_primitive(is!(Sqrt))
        .on_complex(formula!(|z| complex::sqrt(z)));
    /// `1 / sqrt(x)`.
    RSQRT "Rsqrt" rsqrt(x) costly: 1.0 / x.sqrt()
        => .with_autocast(Autocast::Full).with_primitive(is!(Rsqrt))
        .on_complex(formula!(|z| z.sqrt().recip()));
    /// `eˣ`.
    EXP "Exp" exp(x) costly: math::exp(x)
        => .with_autocast(Autocast::Full).with_primitive(is!(Exp))
        .on_complex(formula!(|z| complex::exp(z)));
    /// `eˣ - 1`, accurate near 0.
    EXPM1 "Expm1" expm1(x) costly: math::expm1(x)
        => .with_autocast(Autocast::Full).with_primitive(is!(Expm1))
        .on_complex(formula!(|z| complex::expm1(z)));
    /// The natural logarithm.
    LOG "Log" log(x) costly: math::ln(x)
        => .with_autocast(Autocast::Full).with_primitive(is!(Log))
        .on_complex(formula!(|z| complex::log(z)));
    /// `log(1 + x)`, accurate near 0.
    LOG1P "Log1p" log1p(x) costly: math::log1p(x)
        => .with_autocast(Autocast::Full).with_primitive(is!(Log1p))
        .on_complex(formula!(|z| complex::log1p(z)));
    /// The logarithm to base 2, exact at powers of 2.
    LOG2 "Log2" log2(x) slow: x.log2()
        => .with_autocast(Autocast::Full).with_decomposition(formula!(|x| log2(x)))
        .on_complex(formula!(|z| complex::scaled(&z.log(), LOG2_E)));
    /// The sine.
    SIN "Sin" sin(x) slow: math::sin(x) => .with_primitive(is!(Sin))
        .on_complex(formula!(|z| complex::circular(z, complex::sinh)));
    /// The cosine.
    COS "Cos" cos(x) slow: math::cos(x) => .with_primitive(is!(Cos))
        .on_complex(formula!(|z| complex::cos(z)));
    /// The tangent.
    TAN "Tan" tan(x) slow: x.tan()
        => .with_autocast(Autocast::Full).with_primitive(is!(Tan))
        .on_complex(formula!(|z| complex::circular(z, complex::tanh)));
    /// The inverse sine.
    ASIN "Asin" asin(x) slow: x.asin() => .with_decomposition(formula!(|x| x.atan2(other_leg(x))))
        .on_complex(formula!(|z| complex::asin(z)));
    /// The inverse cosine.
    ACOS "Acos" acos(x) slow: x.acos() => .with_decomposition(formula!(|x| other_leg(x).atan2(x)))
        .on_complex(formula!(|z| complex::acos(z)));
    /// The inverse tangent.
    ATAN "Atan" atan(x) slow: x.atan() => .with_decomposition(formula!(|x| x.atan2(1.0)))
        .on_complex(formula!(|z| complex::circular(z, complex::atanh)));
    /// The hyperbolic sine.
    SINH "Sinh" sinh(x) slow: x.sinh()
        => .with_autocast(Autocast::Full).with_decomposition(formula!(|x| odd(x, sinh)))
        .on_complex(formula!(|z| complex::sinh(z)));
    /// The hyperbolic cosine.
    COSH "Cosh" cosh(x) slow: x.cosh()
        => .with_autocast(Autocast::Full).with_decomposition(formula!(|x| exp_halves(&x.abs(), 1.0)))
        .on_complex(formula!(|z| complex::cosh(z)));
    /// The hyperbolic tangent.
    TANH "Tanh" tanh(x) costly: math::tanh(x) => .with_primitive(is!(Tanh))
        .on_complex(formula!(|z| complex::tanh(z)));
    /// The inverse hyperbolic sine.
    ASINH "Asinh" asinh(x) slow: T::of(libm::asinh(x.as_f64())) => .with_decomposition(formula!(|x| odd(x, asinh)))
        .on_complex(formula!(|z| complex::circular(z, complex::asin)));
    /// The inverse hyperbolic cosine.
    ACOSH "Acosh" acosh(x) slow: if x < 1.0 { T::NAN } else { T::of(libm::acosh(x.as_f64())) }
        => .with_decomposition(formula!(|x| acosh(x)))
        .on_complex(formula!(|z| complex::acosh(z)));
    /// The inverse hyperbolic tangent.
    ATANH "Atanh" atanh(x) slow: T::of(libm::atanh(x.as_f64()))
        => .with_decomposition(formula!(|x| (x.log1p() - x.neg().log1p()) * 0.5))
        .on_complex(formula!(|z| complex::atanh(z)));
    /// The error function.
    ERF "Erf" erf(x) costly: math::erf(x) => .with_primitive(is!(Erf));
    /// `1 - erf(x)`, accurate for large `x`.
    ERFC "Erfc" erfc(x) costly: math::erfc(x) => .with_primitive(is!(Erfc));
    /// The logarithm of the gamma function's absolute value.
    LGAMMA "Lgamma" lgamma(x) slow: math::lgamma(x)
        => .with_autocast(Autocast::Full).with_primitive(is!(Lgamma));
    /// The derivative of [`lgamma`](Self::lgamma).
    DIGAMMA "Digamma" digamma(x) slow: math::digamma(x)
        => .with_autocast(Autocast::Full).with_primitive(is!(Digamma));
    /// Rounds down. Its gradient is 0.
    FLOOR "Floor" floor(x) cheap: x.floor(), integers: x => .with_primitive(|x, _| rounding(x[0], Primitive::Floor));
    /// Rounds up. Its gradient is 0.
    CEIL "Ceil" ceil(x) cheap: x.ceil(), integers: x => .with_primitive(|x, _| rounding(x[0], Primitive::Ceil));
    /// Rounds to the nearest whole number, and halves to the even one. Its gradient is 0.
    ROUND "Round" round(x) cheap: x.round_ties_even(), integers: x
        => .with_primitive(|x, _| rounding(x[0], Primitive::Round));
    /// `max(x, 0)`. Its gradient at 0 is 0.
    RELU "Relu" relu(x) cheap: if x < 0.0 { 0.0 } else { x }, integers: wide(x).max(0) as T
        => .with_decomposition(formula!(|x| x.lt(0).select(0, x)));
    /// `1 / (1 + e⁻ˣ)`.
    SIGMOID "Sigmoid" sigmoid(x) costly: math::sigmoid(x)
        => .with_decomposition(formula!(|x| sigmoid(x)));
    /// `log(sigmoid(x))`, accurate for any `x`.
    LOG_SIGMOID "LogSigmoid" log_sigmoid(x) costly: -math::softplus(-x)
        => .with_decomposition(formula!(|x| -x.neg().softplus()));
    /// `log(1 + eˣ)`, accurate for any `x`.
    SOFTPLUS "Softplus" softplus(x) costly: math::softplus(x)
        => .with_decomposition(formula!(|x| x.relu() + x.abs().neg().exp().log1p()));
    /// `x · sigmoid(x)`.
    SILU "Silu" silu(x) costly: math::silu(x)
        => .with_decomposition(formula!(|x| x.maximum(-FAR) * x.sigmoid()));
    /// `x · Φ(x)`, where Φ is the normal distribution function.
    GELU "Gelu" gelu(x) costly: math::gelu(x)
        => .with_decomposition(formula!(|x| x.maximum(-FAR) * normal_distribution(x)));
    /// The approximation of [`gelu`](Self::gelu) by `tanh`, as in GPT-2.
    GELU_TANH "GeluTanh" gelu_tanh(x) costly: math::gelu_tanh(x)
        => .with_decomposition(formula!(|x| x.maximum(-FAR) * gelu_tanh_argument(x).0.sigmoid()));
}

impl Tensor {
    /// The absolute value, which is real. Its gradient at 0 is 0.
    #[track_caller]
    #[inline]
    pub fn abs(&self) -> Tensor {
        run(if self.dtype().is_complex() { &MODULUS } else { &ABS }, [self.into()], attrs!())
    }
}

/// Past this, `e⁻ˣ` is 0 in every dtype. Holding a factor there keeps ∞ · 0 from being NaN.
pub(super) const FAR: f64 = 1e3;
/// Past this, 1 is lost beside `x²`.
const LARGE: f64 = 1e9;
/// The normal density at 0.
pub(super) const PEAK: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;

fn is_signed(x: &Spec) -> bool {
    !matches!(x.dtype(), DType::U8 | DType::Bool)
}

fn rounding(x: &Spec, of_floats: Primitive) -> Option<Primitive> {
    Some(if x.dtype().is_float() { of_floats } else { Primitive::Identity })
}

fn log2(x: &Tensor) -> Tensor {
    let rough = x.log() * LOG2_E;
    let whole = rough.round();
    Tensor::scalar(2.0, x.dtype()).pow(&whole).eq(x).select(whole, rough)
}

/// `sqrt(1 - x²)`, accurate near ±1.
fn other_leg(x: &Tensor) -> Tensor {
    ((1.0 - x) * (1.0 + x)).sqrt()
}

/// An odd function, from what it is for positive numbers.
fn odd(x: &Tensor, of_positive: fn(&Tensor) -> Tensor) -> Tensor {
    let y = of_positive(&x.abs());
    x.gt(0.0).select(&y, x.lt(0.0).select(-&y, x))
}

/// `(eˣ + sign · e⁻ˣ) / 2`, which overflows only where the result does.
fn exp_halves(x: &Tensor, sign: f64) -> Tensor {
    let root = (x * 0.5).exp();
    &root * 0.5 * &root + 0.5 * sign / &root / &root
}

fn sinh(x: &Tensor) -> Tensor {
    let growth = x.expm1();
    x.lt(1.0).select((&growth + &growth / (&growth + 1.0)) * 0.5, exp_halves(x, -1.0))
}

fn asinh(x: &Tensor) -> Tensor {
    let square = x * x;
    x.gt(LARGE).select(x.log() + LN_2, (x + &square / ((&square + 1.0).sqrt() + 1.0)).log1p())
}

fn acosh(x: &Tensor) -> Tensor {
    let excess = x - 1.0;
    x.gt(LARGE).select(x.log() + LN_2, (&excess + excess.sqrt() * (x + 1.0).sqrt()).log1p())
}

fn sigmoid(x: &Tensor) -> Tensor {
    let decay = x.abs().neg().exp();
    x.lt(0.0).select(&decay, 1.0) / (decay + 1.0)
}

pub(super) fn normal_distribution(x: &Tensor) -> Tensor {
    (x * -FRAC_1_SQRT_2).erfc() * 0.5
}

/// Twice the argument of the tanh in `gelu_tanh`, and the derivative of that.
pub(super) fn gelu_tanh_argument(x: &Tensor) -> (Tensor, Tensor) {
    let cubic = x * x * (4.0 * PEAK * 0.044715);
    (x * (&cubic + 4.0 * PEAK), cubic * 3.0 + 4.0 * PEAK)
}
