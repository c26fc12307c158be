//! The fused op behind [`Tensor::cross_entropy`]. Its classes are on the last axis.

use std::borrow::Cow;

use super::assertion::assert_none;
use super::batching::Batched;
use super::batching::moved;
use super::decomposing::{filled, widened};
use super::reduction::Reduction;
use super::{Axes, Keep, same_float};
use crate::eager::facts::Share::{Cut, Term, Whole};
use crate::eager::facts::{Autocast, AxisMap, CallSpec, Linearity, Way};
use crate::eager::{AttrType, Attrs, Batch, Call, Op, attrs, by_float, define_ops, try_run};
use crate::error::{Code, Error, Result, ensure, error};
use crate::kernels::math::Real;
use crate::kernels::pool::Scratch;
use crate::kernels::rows::cross_entropy::{self as kernel, Targets};
use crate::tensor::{DType, Element, Spec, Tensor};

const ATTRS: &[(&str, AttrType)] =
    &[("reduction", AttrType::String), ("ignore_index", AttrType::Int), ("label_smoothing", AttrType::Float)];

define_ops!(
    /// Takes logits and labels.
    pub(crate) static CROSS_ENTROPY: Op = Op::new("CrossEntropy", 2..=2, infer, by_float!(reads_halves forward))
        .with_attrs(ATTRS)
        .with_axes(AxisMap::Listed(by_rows))
        .with_batching(loss_batch)
        .with_mean_as_sum(|attrs| is_mean(attrs).then_some(loss_by_sum))
        .with_autocast(Autocast::Full)
        .with_decomposition(widened!(decompose))
        .with_defaults(|| LossAttrs::DEFAULT.to_attrs());

    /// Takes the loss's gradient, logits and labels.
    pub(crate) static CROSS_ENTROPY_GRAD: Op =
        Op::new("CrossEntropyGrad", 3..=3, infer_grad, by_float!(reads_halves backward))
            .with_attrs(ATTRS)
            .with_axes(AxisMap::Listed(by_rows))
            .with_batching(gradient_batch)
            .with_mean_as_sum(|attrs| is_mean(attrs).then_some(gradient_by_sum))
            .linear(Linearity::In(0))
            .with_autocast(Autocast::Full)
            .with_decomposition(widened!(decompose_grad))
            .with_defaults(|| LossAttrs::DEFAULT.to_attrs());
);

/// The attributes of both ops.
#[derive(Clone, Copy)]
pub(crate) struct LossAttrs {
    pub(crate) reduction: Reduction,
    pub(crate) ignore_index: i64,
    pub(crate) smoothing: f64,
}

impl LossAttrs {
    pub(super) const DEFAULT: Self = Self { reduction: Reduction::Mean, ignore_index: -100, smoothing: 0.0 };

    /// Of a call that inference has accepted.
    pub(crate) fn of(attrs: &Attrs) -> Self {
        let reduction = Reduction::of(attrs).expect("inference checked the reduction");
        Self { reduction, ignore_index: attrs.int("ignore_index"), smoothing: attrs.float("label_smoothing") }
    }

    pub(super) fn to_attrs(self) -> Attrs {
        attrs!(reduction = self.reduction.name(), ignore_index = self.ignore_index, label_smoothing = self.smoothing)
    }
}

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

fn is_mean(attrs: &Attrs) -> bool {
    LossAttrs::of(attrs).reduction == Reduction::Mean
}

/// A mean has no way, since it divides by a count of all the labels.
fn by_rows(call: &CallSpec) -> Vec<Way> {
    let cutting = |axis| match (LossAttrs::of(call.attrs).reduction, call.inputs.len()) {
        (Reduction::None, _) => Some(call.carrying(axis, 3)),
        (Reduction::Sum, 2) => Some(Way::new(&[Cut(axis), Cut(axis)], &[Term])),
        (Reduction::Sum, _) => Some(Way::new(&[Whole, Cut(axis), Cut(axis)], &[Cut(axis)])),
        (Reduction::Mean, _) => None,
    };
    (0..call.input(call.inputs.len() - 1).len()).filter_map(cutting).collect()
}

/// How many labels along these axes are not ignored.
fn counted(labels: &Tensor, axes: impl Axes, attrs: &Attrs, dtype: DType) -> Tensor {
    labels.clone().into_dtype(DType::I64).ne(LossAttrs::of(attrs).ignore_index).sum(axes).cast(dtype.widened())
}

fn loss_by_sum(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (logits, labels) = (&inputs[0], &inputs[1]);
    let count = counted(labels, .., attrs, logits.dtype());
    Ok(vec![try_run(&CROSS_ENTROPY, [logits.into(), labels.into()], attrs.clone().with("reduction", "sum"))? / count])
}

fn gradient_by_sum(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (g, logits, labels) = (&inputs[0], &inputs[1], &inputs[2]);
    let weight = g / counted(labels, .., attrs, g.dtype()).maximum(1.0);
    CROSS_ENTROPY_GRAD.run(&[&weight, logits, labels], &attrs.clone().with("reduction", "sum"))
}

/// The loss of each row, reduced for each example.
fn loss_batch(batch: &mut Batch) -> Batched {
    let (attrs, dtype) = (batch.attrs(), batch.output_specs()[0].dtype());
    batch.give_batch_axis(1);
    let (labels, rows) = (batch.inputs[1].clone(), Vec::from_iter(1..batch.inputs[1].rank()));
    let losses = match batch.is_shared(0) && batch.example.inputs[0].numel() > 0 {
        true => losses_of_shared_logits(&batch.inputs[0], &labels, attrs)?,
        false => {
            batch.give_batch_axis(0);
            batch.run(&attrs.clone().with("reduction", "none"))?.remove(0)
        }
    };
    let reduced = match LossAttrs::of(attrs).reduction {
        Reduction::None => losses,
        Reduction::Sum => losses.widened().sum(&rows),
        Reduction::Mean => losses.widened().sum(&rows) / counted(&labels, &rows, attrs, dtype),
    };
    Ok(Some(vec![reduced.into_dtype(dtype)]))
}

/// Takes the softmax once, and looks each example's labels up in it.
fn losses_of_shared_logits(logits: &Tensor, labels: &Tensor, attrs: &Attrs) -> Result<Tensor> {
    let (labels, smoothing) = (labels.clone().into_dtype(DType::I64), LossAttrs::of(attrs).smoothing);
    let (counts, last) = (labels.ne(LossAttrs::of(attrs).ignore_index), labels.rank() - 1);
    // What a row holds that no example counts, even NaN, must not reach the gradient.
    let log_probabilities = counts.any(0).unsqueeze(-1).select(logits.widened(), 0.0).log_softmax(-1);
    let picked = log_probabilities.try_gather(moved(counts.select(&labels, 0), 0, last), -1);
    let picked = moved(
        picked.map_err(|error| Error::new(Code::InvalidArgument, format!("a label is out of range: {error}")))?,
        last,
        0,
    );
    let smoothed = match smoothing {
        0.0 => picked,
        1.0 => log_probabilities.mean(-1),
        _ => picked * (1.0 - smoothing) + log_probabilities.mean(-1) * smoothing,
    };
    Ok(counts.select(-smoothed, 0.0))
}

fn gradient_batch(batch: &mut Batch) -> Batched {
    let (attrs, reduction) = (batch.attrs(), LossAttrs::of(batch.attrs()).reduction);
    (0..3).for_each(|index| batch.give_batch_axis(index));
    if reduction != Reduction::None {
        let (g, labels) = (batch.inputs[0].clone(), batch.inputs[2].clone());
        if reduction == Reduction::Mean {
            let count = counted(&labels, Vec::from_iter(1..labels.rank()), attrs, g.dtype());
            batch.inputs[0] = (g.widened() / count.maximum(1.0)).into_dtype(g.dtype());
        }
        batch.align(0, labels.rank() - 1);
        batch.inputs[0] = batch.inputs[0].broadcast_to(labels.shape());
    }
    batch.run(&attrs.clone().with("reduction", "none")).map(Some)
}

fn dense_labels(labels: &Tensor) -> Result<Cow<'_, Tensor>> {
    if labels.dtype() == DType::I64 { labels.row_major() } else { labels.in_dtype(DType::I64) }
}

fn out_of_range(label: i64, position: i64, classes: usize) -> Error {
    error!(InvalidArgument, "label {label}, at position {position}, is out of range for {classes} classes")
}

fn targets<'a>(attrs: &Attrs, logits: &Tensor, labels: &'a Tensor) -> Result<Targets<'a>> {
    let (classes, ignored) = (logits.shape()[logits.rank() - 1], LossAttrs::of(attrs).ignore_index);
    for (position, &label) in labels.values::<i64>().iter().enumerate() {
        if label != ignored && !(0..classes as i64).contains(&label) {
            return Err(out_of_range(label, position as i64, classes));
        }
    }
    Ok(Targets { labels: labels.values(), classes, ignored, smoothing: LossAttrs::of(attrs).smoothing })
}

fn forward<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (logits, labels) = (call.input(0).row_major()?, dense_labels(call.input(1))?);
    let (targets, reduction) = (targets(call.attrs(), &logits, &labels)?, LossAttrs::of(call.attrs()).reduction);
    let mut losses = Scratch::new(labels.numel());
    kernel::forward::<T>(logits.source().data, &targets, &mut losses);
    let total = |share: f64| losses.iter().fold(0.0, |total, loss| total + loss * share);
    let loss = Tensor::build(call.outputs[0].shape(), |out| match reduction {
        Reduction::None => out.iter_mut().zip(&*losses).for_each(|(out, &loss)| *out = T::of(loss)),
        Reduction::Sum => out[0] = T::of(total(1.0)),
        Reduction::Mean => {
            // A power of two changes no bits, and leaves the sum room.
            let share = 1.0 / losses.len().next_power_of_two() as f64;
            out[0] = T::of(total(share) / (targets.counted() as f64 * share))
        }
    });
    Ok(vec![loss?.in_dtype(logits.dtype())?.into_owned()])
}

fn backward<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (g, logits, labels) = (call.input(0).row_major()?, call.input(1).row_major()?, dense_labels(call.input(2))?);
    let targets = targets(call.attrs(), &logits, &labels)?;
    let scale =
        if LossAttrs::of(call.attrs()).reduction == Reduction::Mean { 1.0 / targets.counted() as f64 } else { 1.0 };
    let mut out = Tensor::allocate(logits.spec())?;
    kernel::backward::<T>(g.source().data, scale, logits.source().data, &targets, out.target());
    Ok(vec![out])
}

/// The labels, asserted to be valid and moved among the classes; and which of them are not ignored.
fn asserted_labels(labels: &Tensor, classes: usize, attrs: &Attrs) -> Result<(Tensor, Tensor)> {
    let labels = labels.cast(DType::I64);
    let counts = labels.ne(LossAttrs::of(attrs).ignore_index);
    assert_none(&labels.lt(0).logical_or(labels.ge(classes)).logical_and(&counts), &[&labels], move |witnesses, _| {
        out_of_range(witnesses[1].item(), witnesses[0].item(), classes)
    })?;
    Ok((labels.clamp(0, classes.saturating_sub(1)), counts))
}

fn decompose(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (logits, last, smoothing) = (&inputs[0], inputs[0].rank() - 1, LossAttrs::of(attrs).smoothing);
    let (labels, counts) = asserted_labels(&inputs[1], logits.shape()[last], attrs)?;
    let losses = if logits.numel() == 0 {
        filled(0.0, labels.shape(), logits.dtype())
    } else {
        let shifted = logits.below(&logits.max(Keep(-1)));
        let mut target = logits.gather_in_range(&labels.unsqueeze(-1), last).below(&logits.max(Keep(-1)));
        if smoothing == 1.0 {
            target = shifted.mean(Keep(-1));
        } else if smoothing > 0.0 {
            target = target * (1.0 - smoothing) + shifted.mean(Keep(-1)) * smoothing;
        }
        counts.select(shifted.exp().sum(-1).log() - target.squeeze(-1), 0.0)
    };
    Ok(vec![match LossAttrs::of(attrs).reduction {
        Reduction::None => losses,
        Reduction::Sum => losses.sum(..),
        Reduction::Mean => losses.sum(..) / counts.sum(..).cast(logits.dtype()),
    }])
}

fn decompose_grad(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (mut g, logits, smoothing) = (inputs[0].clone(), &inputs[1], LossAttrs::of(attrs).smoothing);
    let classes = logits.shape()[logits.rank() - 1];
    let (labels, counts) = asserted_labels(&inputs[2], classes, attrs)?;
    if Reduction::of(attrs)? == Reduction::Mean {
        g /= counts.sum(..).cast(logits.dtype());
    }
    let (spread, is_label) = (smoothing / classes as f64, labels.unsqueeze(-1).eq(Tensor::iota(classes)));
    let target = is_label.select(Tensor::scalar(spread + 1.0 - smoothing, logits.dtype()), spread);
    Ok(vec![counts.unsqueeze(-1).select(g.unsqueeze(-1) * (logits.softmax(-1) - target), 0.0)])
}
