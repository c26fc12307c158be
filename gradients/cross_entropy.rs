use super::{Backward, Rules, Saves};
use crate::eager::try_run;
use crate::error::Result;
use crate::ops::cross_entropy::*;
use crate::ops::loss::Reduction;
use crate::ops::operand::run_binary;
use crate::ops::softmax::SOFTMAX_GRAD;
use crate::tensor::{DType, Tensor};

pub(super) fn register(rules: &mut Rules) {
    rules.add(&CROSS_ENTROPY, Saves::INPUTS, |b| Ok([Some(fused(b, b.upstream(0), b.input(0), b.input(1))?), None]));
    rules.add(&CROSS_ENTROPY_GRAD, Saves::INPUTS, |b| {
        let (h, g, logits, labels) = (b.upstream(0).widened(), b.input(0).widened(), b.input(1).widened(), b.input(2));
        let dg =
            b.if_wanted(0, || Ok((&h * fused(b, &g.ones_like(), &logits, labels)?).sum(-1).into_sum_to(g.shape())));
        let counts = labels.cast(DType::I64).ne(LossAttrs::of(b.attrs()).ignore_index);
        // An ignored row may have no softmax.
        let softmax = || counts.unsqueeze(-1).select(&logits, 0.0).softmax(-1);
        let dlogits = b.if_wanted(1, || Ok(run_binary(&SOFTMAX_GRAD, &h * row_weights(b, &g, &counts)?, softmax())));
        let narrowed = |d: Option<Result<Tensor>>| d.map(|d| d.map(|d| d.into_dtype(b.input(0).dtype()))).transpose();
        Ok([narrowed(dg)?, narrowed(dlogits)?, None])
    });
}

fn fused(b: &Backward, g: &Tensor, logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    try_run(&CROSS_ENTROPY_GRAD, [g.into(), logits.into(), labels.into()], b.attrs().clone())
}

/// The gradient of each row's own loss.
fn row_weights(b: &Backward, g: &Tensor, counts: &Tensor) -> Result<Tensor> {
    let is_mean = Reduction::of(b.attrs())? == Reduction::Mean;
    let g = if is_mean { g / counts.cast(g.dtype()).sum(..).maximum(1.0) } else { g.clone() };
    Ok(counts.select(g, 0.0).unsqueeze(-1))
}
