use std::f64::consts::{FRAC_2_SQRT_PI, LOG2_E};

use num_complex::Complex;

use super::complex::{rsqrt1p, through_direction};
use super::pointwise::{INPUTS as INPUT, NOTHING, OUTPUT};
use super::{Contribution, Rules};
use crate::ops::binary::{GELU_GRAD, GELU_TANH_GRAD, POLYGAMMA, RELU_GRAD, SIGMOID_GRAD, TANH_GRAD};
use crate::ops::operand::run_binary;
use crate::ops::unary::*;
use crate::tensor::Tensor;

pub(super) fn register(rules: &mut Rules) {
    rules.flat(&[&FLOOR, &CEIL, &ROUND]);
    rules.add(&SIGN, INPUT, |b| match b.input_spec(0).dtype().is_complex() {
        true => [through_direction(b.upstream(0), b.input(0)).into()],
        false => [Contribution::ZERO],
    });
    rules.unary(&NEG, NOTHING, |g, _| -g);
    rules.unary(&ABS, INPUT, |g, x| g * x.sign());
    rules.composed_unary(&SQUARE, INPUT, |g, x| g * x * 2.0);
    rules.composed_unary(&RECIP, OUTPUT, |g, y| -g * y * y);
    rules.composed_unary(&SQRT, OUTPUT, |g, y| g * 0.5 / y);
    rules.composed_unary(&RSQRT, OUTPUT, |g, y| g * -0.5 * y * y * y);
    rules.unary(&EXP, OUTPUT, |g, y| g * y);
    rules.composed_unary(&EXPM1, INPUT, |g, x| g * x.exp());
    rules.unary(&LOG, INPUT, |g, x| g / x);
    rules.composed_unary(&LOG1P, INPUT, |g, x| g / (x + 1.0));
    rules.composed_unary(&LOG2, INPUT, |g, x| g / x * LOG2_E);
    rules.composed_unary(&SIN, INPUT, |g, x| g * x.cos());
    rules.composed_unary(&COS, INPUT, |g, x| -g * x.sin());
    rules.composed_unary(&TAN, OUTPUT, |g, y| g * (y.square() + 1.0));
    rules.composed_unary(&ASIN, INPUT, |g, x| g * asin_slope(x));
    rules.composed_unary(&ACOS, INPUT, |g, x| -g * asin_slope(x));
    rules.composed_unary(&ATAN, INPUT, |g, x| match x.dtype().is_complex() {
        true => g / (x + Complex::<f64>::I) / (x - Complex::<f64>::I),
        false => g / (x.square() + 1.0),
    });
    rules.composed_unary(&SINH, INPUT, |g, x| g * x.cosh());
    rules.composed_unary(&COSH, INPUT, |g, x| g * x.sinh());
    rules.unary(&TANH, OUTPUT, |g, y| match g.dtype().is_complex() {
        true => g * ((1.0 - y) * (1.0 + y)),
        false => run_binary(&TANH_GRAD, g, y),
    });
    rules.composed_unary(&ASINH, INPUT, |g, x| match x.dtype().is_complex() {
        true => g * asin_slope(&Tensor::complex(x.imag(), x.real())).conj(),
        false => g / x.hypot(1.0),
    });
    rules.composed_unary(&ACOSH, INPUT, |g, x| g * (x - 1.0).rsqrt() * rsqrt1p(x));
    rules.composed_unary(&ATANH, INPUT, |g, x| match x.dtype().is_complex() {
        true => g / (1.0 - x) / (1.0 + x),
        false => g / ((1.0 - x) * (1.0 + x)),
    });
    rules.composed_unary(&ERF, INPUT, |g, x| g * (-x.square()).exp() * FRAC_2_SQRT_PI);
    rules.composed_unary(&ERFC, INPUT, |g, x| g * (-x.square()).exp() * -FRAC_2_SQRT_PI);
    rules.composed_unary(&LGAMMA, INPUT, |g, x| g * x.digamma());
    rules.composed_unary(&DIGAMMA, INPUT, |g, x| g * run_binary(&POLYGAMMA, x, 1.0));
    rules.unary(&RELU, OUTPUT, |g, y| run_binary(&RELU_GRAD, g, y));
    rules.unary(&SIGMOID, OUTPUT, |g, y| run_binary(&SIGMOID_GRAD, g, y));
    rules.composed_unary(&LOG_SIGMOID, INPUT, |g, x| g * (-x).sigmoid());
    rules.composed_unary(&SOFTPLUS, INPUT, |g, x| g * x.sigmoid());
    rules.composed_unary(&SILU, INPUT, |g, x| g * silu_slope(x));
    rules.unary(&GELU, INPUT, |g, x| run_binary(&GELU_GRAD, g, x));
    rules.unary(&GELU_TANH, INPUT, |g, x| run_binary(&GELU_TANH_GRAD, g, x));
}

fn asin_slope(x: &Tensor) -> Tensor {
    if x.dtype().is_real() { ((1.0 - x) * (1.0 + x)).rsqrt() } else { rsqrt1p(&-x) * rsqrt1p(x) }
}

fn silu_slope(x: &Tensor) -> Tensor {
    // It has long been 0 or 1 at these bounds, and an infinite `x` would meet a zero.
    let x = x.clamp(-800.0, 800.0);
    let sigmoid = x.sigmoid();
    run_binary(&SIGMOID_GRAD, x, &sigmoid) + sigmoid
}
