//! The fused op behind [`Tensor::cross_entropy`]. Its classes are on the last axis.

use std::borrow::Cow;

use super::loss::Reduction;
use super::same_float;
use crate::eager::{AttrType, Attrs, Call, Op, by_float, define_ops};
use crate::error::{Result, ensure};
use crate::kernels::math::Real;
use crate::kernels::pool::Scratch;
use crate::kernels::rows::cross_entropy::{self as kernel, Targets};
use crate::tensor::{DType, Element, Spec, Tensor};

const ATTRS: &[(&str, AttrType)] =
    &[("reduction", AttrType::String), ("ignore_index", AttrType::Int), ("label_smoothing", AttrType::Float)];

define_ops!(
    /// Takes logits and labels.
    pub(crate) static CROSS_ENTROPY: Op = Op::new("CrossEntropy", 2..=2, infer, by_float!(forward)).with_attrs(ATTRS);

    /// Takes the loss's gradient, logits and labels.
    pub(crate) static CROSS_ENTROPY_GRAD: Op =
        Op::new("CrossEntropyGrad", 3..=3, infer_grad, by_float!(backward)).with_attrs(ATTRS);
);

pub(super) fn check_smoothing(smoothing: f64) -> Result<()> {
    ensure!((0.0..=1.0).contains(&smoothing), "label_smoothing must be from 0 to 1, but is {smoothing}");
    Ok(())
}

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (logits, labels) = (inputs[0], inputs[1]);
    same_float(&[logits])?;
    check_smoothing(attrs.float("label_smoothing"))?;
    ensure!(matches!(labels.dtype(), DType::I64 | DType::I32 | DType::U8), "the labels must be integers");
    let rows = logits.shape().split_last().map(|(_, rows)| rows);
    ensure!(rows == Some(labels.shape()), "the labels must have the shape of the logits without their class axis");
    Ok(vec![logits.with_shape(if Reduction::of(attrs)? == Reduction::None { labels.shape() } else { &[] })])
}

fn infer_grad(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ensure!(infer(&inputs[1..], attrs)?[0] == *inputs[0], "the gradient must be like the loss");
    Ok(vec![inputs[1].clone()])
}

fn dense_labels(labels: &Tensor) -> Result<Cow<'_, Tensor>> {
    if labels.dtype() == DType::I64 { labels.row_major() } else { labels.in_dtype(DType::I64) }
}

fn targets<'a>(attrs: &Attrs, logits: &Tensor, labels: &'a Tensor) -> Result<Targets<'a>> {
    let (classes, ignored) = (logits.shape()[logits.rank() - 1], attrs.int("ignore_index"));
    for (position, &label) in labels.values::<i64>().iter().enumerate() {
        let is_valid = label == ignored || (0..classes as i64).contains(&label);
        ensure!(is_valid, "label {label}, at position {position}, is out of range for {classes} classes");
    }
    Ok(Targets { labels: labels.values(), classes, ignored, smoothing: attrs.float("label_smoothing") })
}

fn forward<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (logits, labels) = (call.input(0).row_major()?, dense_labels(call.input(1))?);
    let (targets, reduction) = (targets(call.attrs(), &logits, &labels)?, Reduction::of(call.attrs())?);
    let mut losses = Scratch::new(labels.numel());
    kernel::forward::<T>(logits.values(), &targets, &mut losses);
    let total = || losses.iter().fold(0.0, |total, loss| total + loss);
    let loss = Tensor::build(call.outputs[0].shape(), |out| match reduction {
        Reduction::None => out.iter_mut().zip(&*losses).for_each(|(out, &loss)| *out = T::of(loss)),
        Reduction::Sum => out[0] = T::of(total()),
        Reduction::Mean => out[0] = T::of(total() / targets.counted() as f64),
    });
    Ok(vec![loss?])
}

fn backward<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (g, logits, labels) = (call.input(0).row_major()?, call.input(1).row_major()?, dense_labels(call.input(2))?);
    let targets = targets(call.attrs(), &logits, &labels)?;
    let scale = if Reduction::of(call.attrs())? == Reduction::Mean { 1.0 / targets.counted() as f64 } else { 1.0 };
    Ok(vec![Tensor::build(logits.shape(), |out| {
        kernel::backward::<T>(g.values(), scale, logits.values(), &targets, out)
    })?])
}
