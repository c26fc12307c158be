//! How MLIR spells types, lists and numbers.

use std::fmt::Display;

use crate::tensor::{DType, Spec};

pub(super) fn list(items: impl IntoIterator<Item: Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub(super) fn array(items: impl IntoIterator<Item: Display>) -> String {
    let items = list(items);
    if items.is_empty() { "array<i64>".to_owned() } else { format!("array<i64: {items}>") }
}

/// What comes before and after each axis of a windowed op.
pub(super) fn padding(pairs: &[[isize; 2]]) -> String {
    let rows = list(pairs.iter().map(|pair| format!("{pair:?}")));
    let rows = if pairs.is_empty() { rows } else { format!("[{rows}]") };
    format!("dense<{rows}> : tensor<{}x2xi64>", pairs.len())
}

pub(super) fn tensor_type(spec: &Spec) -> String {
    let element = match spec.dtype() {
        DType::F32 => "f32",
        DType::F64 => "f64",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::U8 => "ui8",
        DType::Bool => "i1",
        DType::C64 => "complex<f32>",
        DType::C128 => "complex<f64>",
    };
    format!("tensor<{}{element}>", spec.shape().iter().map(|size| format!("{size}x")).collect::<String>())
}

/// An element of a dtype, from an f64 that holds it exactly.
pub(super) fn number(value: f64, dtype: DType) -> String {
    match dtype {
        DType::Bool => (value != 0.0).to_string(),
        DType::I32 | DType::I64 | DType::U8 => (value as i64).to_string(),
        DType::F32 | DType::F64 | DType::F16 | DType::BF16 if value.is_finite() => {
            // A float must have a point.
            let text = format!("{value:?}");
            if text.contains('.') { text } else { text.replace('e', ".0e") }
        }
        DType::C64 | DType::C128 => complex(&[value, 0.0], dtype),
        DType::F32 => format!("{:#X}", (value as f32).to_bits()),
        DType::F64 => format!("{:#X}", value.to_bits()),
        DType::F16 => format!("{:#X}", half::f16::from_f64(value).to_bits()),
        DType::BF16 => format!("{:#X}", half::bf16::from_f64(value).to_bits()),
    }
}

/// A complex element, from its two parts.
pub(super) fn complex(parts: &[f64], dtype: DType) -> String {
    format!("({})", list(parts.iter().map(|&part| number(part, dtype.part()))))
}

/// Elements in row-major order, within a pair of brackets for each axis. None of the axes is empty.
pub(super) fn nested(elements: &[String], shape: &[usize]) -> String {
    match shape {
        [] => elements[0].clone(),
        [size, rest @ ..] => format!("[{}]", list(elements.chunks(elements.len() / size).map(|it| nested(it, rest)))),
    }
}
