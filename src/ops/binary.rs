//! Elementwise functions of several tensors, which broadcast as in NumPy.

use super::Operand;
use super::complex::{each_part, elementary as complex};
use super::decomposing::{formula, is};
use super::elementwise::{elementwise, wide};
use super::operand::run_binary;
use super::unary::{FAR, PEAK, gelu_tanh_argument, normal_distribution};
use crate::eager::Primitive;
use crate::eager::facts::{Autocast, Identity, Linearity};
use crate::kernels::math::{self, Real};
use crate::tensor::{DType, Spec, Tensor};

elementwise! {
    /// `self + other`. For bools, as in NumPy, whether either is true.
    ADD "Add" add(x, other) cheap: x + other, integers: x.wrapping_add(other), bools: x | other, complex: x + other
        => .linear(Linearity::Joint).with_identities(&[Identity::Neutral { input: 1, value: -0.0 }])
        .with_primitive(|x, _| unless_bool(x[0], Primitive::Add, Primitive::Or))
        .on_complex(each_part!(ADD));
    /// `self - other`.
    SUB "Sub" sub(x, other) cheap: x - other, integers: x.wrapping_sub(other), complex: x - other
        => .linear(Linearity::Joint).with_identities(&[Identity::Neutral { input: 1, value: 0.0 }])
        .with_primitive(is!(Sub))
        .on_complex(each_part!(SUB));
    /// `self * other`, element by element.
    MUL "Mul" mul(x, other) cheap: x * other, integers: x.wrapping_mul(other), bools: x & other, complex_simd: x * other
        => .linear(Linearity::Product)
           .with_identities(&[Identity::Neutral { input: 1, value: 1.0 }, Identity::Neutral { input: 0, value: 1.0 }])
        .with_primitive(|x, _| unless_bool(x[0], Primitive::Mul, Primitive::And))
        .on_complex(formula!(|z, w| complex::mul(z, w)));
    /// `self / other`, for floats and complex numbers.
    DIV "Div" div(x, other) cheap: x / other, complex_simd: math::complex::quotient(x, other)
        => .linear(Linearity::In(0)).with_identities(&[Identity::Neutral { input: 1, value: 1.0 }])
        .with_primitive(is!(Div))
        .on_complex(formula!(|z, w| complex::div(z, w)));
    POW "Pow" _(x, y) slow: x.powf(y), integers: integer_power(wide(x), wide(y)) as T
        => .with_autocast(Autocast::Full)
        .with_primitive(|x, _| x[0].dtype().is_float().then_some(Primitive::Pow))
        .with_decomposition(formula!(|x, y| power_by_squaring(x, y)))
        .on_complex(formula!(|z, w| complex::pow(z, w)));
    /// The larger of each pair, or NaN if either is. At a tie they share the gradient equally.
    MAXIMUM "Maximum" maximum(x, other)
        cheap: if x > other || x.is_nan() { x } else { other }, integers: x.max(other), bools: x | other
        => .with_primitive(|x, _| unless_bool(x[0], Primitive::Maximum, Primitive::Or));
    /// The smaller of each pair, or NaN if either is. At a tie they share the gradient equally.
    MINIMUM "Minimum" minimum(x, other)
        cheap: if x < other || x.is_nan() { x } else { other }, integers: x.min(other), bools: x & other
        => .with_primitive(|x, _| unless_bool(x[0], Primitive::Minimum, Primitive::And));
    /// The angle of the point whose coordinates are (`x`, `self`).
    ATAN2 "Atan2" atan2(y, x) slow: y.atan2(x) => .with_primitive(is!(Atan2));
    /// `sqrt(self² + other²)`, without overflow. Its gradient at the origin is 0.
    HYPOT "Hypot" hypot(x, other) slow: x.hypot(other) => .with_decomposition(formula!(|x, y| hypot(x, y)));
    /// `log(exp(self) + exp(other))`, without overflow.
    LOGADDEXP "LogAddExp" logaddexp(x, other) costly: log_add_exp(x, other)
        => .with_decomposition(formula!(|x, y| x.maximum(y) + x.eq(y).select(0.0, -(x - y).abs()).exp().log1p()));
    /// `self · log(y)`, and 0 where `self` is 0.
    XLOGY "XLogY" xlogy(x, y) costly: if x == 0.0 && !y.is_nan() { 0.0 } else { x * math::ln(y) }
        => .linear(Linearity::In(0))
        .with_decomposition(formula!(|x, y| x.eq(0.0).logical_and(y.eq(y)).select(0.0, x * y.log())));
    /// `x` where it is positive, and `slope · x` elsewhere.
    LEAKY_RELU "LeakyRelu" leaky_relu(x, slope) cheap: leaky(x, slope)
        => .with_decomposition(formula!(|x, slope| x.gt(0.0).select(x, slope * slope.eq(0.0).logical_and(x.lt(0.0)).select(-0.0, x))));
    /// `x` where it is positive, and `alpha · (eˣ - 1)` elsewhere.
    ELU "Elu" elu(x, alpha) costly: if x > 0.0 { x } else { alpha * math::expm1(x) }
        => .with_decomposition(formula!(|x, alpha| x.gt(0.0).select(x, alpha * x.expm1())));
    /// Limits each element to `min..=max`. At a bound, the gradient goes to the bound, so that of `self` is 0.
    CLAMP "Clamp" clamp(x, min, max)
        cheap: if min.is_nan() || max.is_nan() { T::NAN } else { limited(x, min, max) }, integers: limited(x, min, max)
        => .with_decomposition(formula!(|x, min, max| x.maximum(min).minimum(max)));
    // The derivative of `digamma` of a whole order, which is a tensor so that the op can be elementwise.
    POLYGAMMA "Polygamma" _(x, order) slow: math::polygamma(order as u32, x) => .with_primitive(is!(Polygamma));

    // The backward passes of activations, in one pass each. `y` is the activation's output.
    RELU_GRAD "ReluGrad" _(g, y) cheap: if y <= 0.0 { 0.0 } else { g }
        => .linear(Linearity::In(0)).with_decomposition(formula!(|g, y| y.le(0.0).select(0.0, g)));
    TANH_GRAD "TanhGrad" _(g, y) cheap: g * ((1.0 - y) * (1.0 + y))
        => .linear(Linearity::In(0)).with_decomposition(formula!(|g, y| g * ((1.0 - y) * (1.0 + y))));
    SIGMOID_GRAD "SigmoidGrad" _(g, y) cheap: g * (y * (1.0 - y))
        => .linear(Linearity::In(0)).with_decomposition(formula!(|g, y| g * (y * (1.0 - y))));
    GELU_GRAD "GeluGrad" _(g, x) costly: g * math::gelu_slope(x)
        => .linear(Linearity::In(0)).with_decomposition(formula!(|g, x| g * gelu_slope(x)));
    GELU_TANH_GRAD "GeluTanhGrad" _(g, x) costly: g * math::gelu_tanh_slope(x)
        => .linear(Linearity::In(0)).with_decomposition(formula!(|g, x| g * gelu_tanh_slope(x)));
}

impl Tensor {
    /// Raises each element to a power. At `0⁰` and `0ʸ` the gradients are 0 rather than NaN.
    #[track_caller]
    pub fn pow(&self, exponent: impl Operand) -> Tensor {
        match exponent.literal() {
            Some(2.0) if self.dtype().is_differentiable() => self.square(),
            _ => run_binary(&POW, self, exponent),
        }
    }
}

#[inline(always)]
fn limited<T: PartialOrd>(x: T, min: T, max: T) -> T {
    let raised = if x < min { min } else { x };
    if raised > max { max } else { raised }
}

/// With no slope it is `relu`, even at -∞.
#[inline(always)]
fn leaky<T: Real>(x: T, slope: T) -> T {
    let held = if (slope == T::zero()) & (x < T::zero()) { T::neg_zero() } else { x };
    if x > T::zero() { x } else { slope * held }
}

#[inline(always)]
pub(super) fn log_add_exp<T: Real>(x: T, y: T) -> T {
    // Equal infinities have no difference.
    let gap = if x == y { T::zero() } else { (x - y).abs() };
    (if x > y { x } else { y }) + math::softplus(-gap)
}

/// A negative power rounds toward zero.
fn integer_power(base: i64, exponent: i64) -> i64 {
    match exponent {
        ..0 if base.unsigned_abs() != 1 => 0,
        _ => num_traits::pow(std::num::Wrapping(base), exponent.unsigned_abs() as usize).0,
    }
}

fn unless_bool(x: &Spec, of_numbers: Primitive, of_bools: Primitive) -> Option<Primitive> {
    Some(if x.dtype() == DType::Bool { of_bools } else { of_numbers })
}

fn power_by_squaring(base: &Tensor, exponent: &Tensor) -> Tensor {
    let bits = exponent.cast(DType::I64);
    let (mut power, mut square) = (Tensor::scalar(1, base.dtype()), base.clone());
    for bit in 0..8 * base.dtype().size() {
        power = bits.shifted_right(bit).low_bits(1).eq(1).select(&power * &square, &power);
        square = &square * &square;
    }
    // For a base of ±1 only the lowest bit counts, which a negative exponent shares with its magnitude.
    exponent.lt(0).logical_and(base.abs().ne(1)).select(0, power)
}

fn hypot(x: &Tensor, y: &Tensor) -> Tensor {
    let (x, y) = (x.abs(), y.abs());
    let longer = x.maximum(&y);
    let length = longer.eq(0.0).select(0.0, ((x.minimum(&y) / &longer).square() + 1.0).sqrt() * &longer);
    x.eq(f64::INFINITY).logical_or(y.eq(f64::INFINITY)).select(f64::INFINITY, length)
}

fn gelu_slope(x: &Tensor) -> Tensor {
    normal_distribution(x) + x.clamp(-FAR, FAR) * PEAK * (x * x * -0.5).exp()
}

fn gelu_tanh_slope(x: &Tensor) -> Tensor {
    let x = x.clamp(-FAR, FAR);
    let (argument, slope) = gelu_tanh_argument(&x);
    let decay = argument.abs().neg().exp();
    let larger = 1.0 / (&decay + 1.0);
    let smaller = decay * &larger;
    x.lt(0.0).select(&smaller, &larger) + x * slope * larger * smaller
}
