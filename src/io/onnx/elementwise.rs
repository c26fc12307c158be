//! Elementwise primitives that are more than one op. Floats are f32 or f64 here.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI};

use super::model::Attribute::{Int, Text};
use super::writer::Value;
use crate::{DType, Tensor};

/// ONNX does not say what the sign of NaN is.
pub(super) fn sign(x: Value) -> Value {
    if x.dtype().is_float() { x.is_nan().select(x, x.op("Sign", &[])) } else { x.op("Sign", &[]) }
}

/// `tanh(x / 2) · (eˣ + 1)`, in which nothing cancels.
pub(super) fn expm1(x: Value) -> Value {
    (x * 0.5).op("Tanh", &[]) * (x.op("Exp", &[]) + 1.0)
}

/// The quotient makes up for the rounding of `1 + x`.
pub(super) fn log1p(x: Value) -> Value {
    let sum = x + 1.0;
    let is_itself = sum.is("Equal", 1.0).op("Or", &[sum.is("Equal", f64::INFINITY)]);
    is_itself.select(x, sum.op("Log", &[]) * (x / (sum - 1.0)))
}

/// Past this, `1 - erf(x)` loses its digits.
const TAIL: f64 = 1.5;

/// Laplace's continued fraction for `exp(-x²) / (√π · erfc(x))`, in the tail.
fn laplace_fraction(x: Value) -> Value {
    let terms = if x.dtype() == DType::F64 { 96 } else { 18 };
    (1..=terms).rev().fold(x, |rest, term| x + x.number(f64::from(term) / 2.0) / rest)
}

pub(super) fn erfc(x: Value) -> Value {
    let tail = (x * x).op("Neg", &[]).op("Exp", &[]) * (FRAC_2_SQRT_PI / 2.0) / laplace_fraction(x);
    x.is("Greater", TAIL).select(tail, x.number(1.0) - x.op("Erf", &[]))
}

/// The normal density over its distribution function. In the tail their exponentials cancel, and so are not rounded.
pub(super) fn log_ndtr_slope(x: Value) -> Value {
    let z = x * -FRAC_1_SQRT_2;
    let near = (z * z).op("Neg", &[]).op("Exp", &[]) * (FRAC_2_SQRT_PI / 2.0) / (z.number(1.0) - z.op("Erf", &[]));
    z.is("Greater", TAIL).select(laplace_fraction(z), near) / FRAC_1_SQRT_2
}

pub(super) fn atan2<'w>(y: Value<'w>, x: Value<'w>) -> Value<'w> {
    let has_minus = |it: Value<'w>| (it + it.op("Reciprocal", &[])).is("Less", 0.0);
    let both_are = |size| {
        let [y, x] = [y, x].map(|it| it.op("Abs", &[]).is("Equal", size));
        y.op("And", &[x])
    };
    let diagonal = y.op("Sign", &[]) * x.op("Sign", &[]);
    let angle = both_are(0.0).op("Or", &[both_are(f64::INFINITY)]).select(diagonal, y / x).op("Atan", &[]);
    has_minus(x).select(angle + has_minus(y).select(y.number(-PI), y.number(PI)), angle)
}

/// ONNX shifts only unsigned integers.
pub(super) fn shift_right<'w>(x: Value<'w>, by: Value<'w>) -> Value<'w> {
    const INT64: i64 = 7;
    const UINT64: i64 = 13;
    let cast = |it: Value<'w>, to| it.with("Cast", &[], vec![("to", Int(to))]);
    cast(cast(x, UINT64).with("BitShift", &[cast(by, UINT64)], vec![("direction", Text("RIGHT"))]), INT64)
}

/// A float that an integer cannot hold saturates, and NaN gives 0.
pub(super) fn cast(x: Value, dtype: DType) -> Value {
    let (least, greatest) = match dtype {
        _ if !x.dtype().is_float() => return x.cast(dtype),
        DType::U8 => (0, u8::MAX.into()),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        DType::I64 => (i64::MIN, i64::MAX),
        _ => return x.cast(dtype),
    };
    let x = x.wide();
    let (is_low, is_high) = (x.is("LessOrEqual", least as f64), x.is("GreaterOrEqual", greatest as f64 + 1.0));
    let fitting = is_low.op("Or", &[is_high]).op("Or", &[x.is_nan()]).select(x.number(0.0), x).cast(dtype);
    let [least, greatest] = [least, greatest].map(|it| x.writer.constant(&Tensor::scalar(it, dtype)));
    is_high.select(greatest, is_low.select(least, fitting))
}
