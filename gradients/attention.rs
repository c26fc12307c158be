//! With scores S, weights P = softmax(S) and C(X) = X - Σ P∘X along each row, the gradient for S is P∘C(g·vᵀ).

use super::{Backward, Rules, Saves};
use crate::eager::{Input, run_all};
use crate::ops::Keep;
use crate::ops::attention::*;
use crate::tensor::{Spec, Tensor};

pub(super) fn register(rules: &mut Rules) {
    rules.add(&ATTENTION, Saves::INPUTS | Saves::OUTPUTS, |b| {
        let given =
            [b.upstream(0), b.output(0), b.output(1)].into_iter().chain((0..b.input_count()).map(|i| b.input(i)));
        let fused = run_all(&ATTENTION_GRADIENT, given.map(Input::from).collect(), b.attrs().clone())?;
        let mut gradients: Vec<_> = fused.into_iter().map(Some).collect();
        if b.input_count() == 4 {
            gradients.push(b.if_wanted(3, || {
                let at = Unfused::new(b, 0);
                at.for_mask(&at.p * at.centred(at.rows(b.upstream(0)).matmul(at.v.t())), b.input_spec(3))
            }));
        }
        Ok(gradients)
    });

    // The result that it is given follows from the other inputs, whose gradients account for it.
    rules.add(&ATTENTION_GRADIENT, Saves::INPUTS, |b| {
        let at = Unfused::new(b, 3);
        let (Unfused { q, k, v, p, scale, .. }, g) = (&at, at.rows(b.input(0)));
        let (dq, dk, dv) = (at.rows(b.upstream(0)), b.upstream(1).widened(), b.upstream(2).widened());
        let slope = at.centred(g.matmul(v.t()));
        let drift = at.centred((dq.matmul(k.t()) + q.matmul(dk.t())) * *scale);
        let (first, dp) = (p * &slope, p * &drift);
        let second = p * at.centred(slope * drift + g.matmul(dv.t()));
        let like =
            |input: usize, x: Tensor| x.reshape(b.input_spec(input).shape()).into_dtype(b.input_spec(input).dtype());
        let mut gradients = vec![
            b.if_wanted(0, || like(0, dp.matmul(v) + p.matmul(&dv))),
            None,
            None,
            b.if_wanted(3, || like(3, (second.matmul(k) + first.matmul(&dk)) * *scale)),
            b.if_wanted(4, || like(4, (second.t().matmul(q) + first.t().matmul(&dq)) * *scale)),
            b.if_wanted(5, || like(5, dp.t().matmul(&g))),
        ];
        gradients.extend((b.input_count() == 7).then(|| b.if_wanted(6, || at.for_mask(second, b.input_spec(6)))));
        gradients
    });
}

/// Attention in ordinary ops. The queries of the heads that share a key head are rows of one matrix.
struct Unfused {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor,
    scale: f64,
    /// `[batch, heads, queries, keys]`.
    scores_shape: [usize; 4],
}

impl Unfused {
    /// The attention whose query is input `first`.
    fn new(b: &Backward, first: usize) -> Self {
        let [q, k, v] = [0, 1, 2].map(|index| b.input(first + index).widened());
        let ([batch, heads, queries, _], keys, scale) = (q.dims(), k.shape()[2], b.attrs().float("scale"));
        let mask = (b.input_count() > first + 3).then(|| b.input(first + 3));
        let seen = Seen::new(&q, &k, mask, causal_offset(b.attrs()));
        let (k, v) = (seen.keys(k), seen.keys(v));
        let (q, p) = grouped_weights(&seen.queries(q), &k, &seen, scale);
        Self { q, k, v, p, scale, scores_shape: [batch, heads, queries, keys] }
    }

    /// Something with a row for each query, in the shape of `q`.
    fn rows(&self, x: &Tensor) -> Tensor {
        x.widened().reshape([&self.q.shape()[..3], &x.shape()[3..]].concat())
    }

    fn centred(&self, x: Tensor) -> Tensor {
        &x - (&self.p * &x).sum(Keep(-1))
    }

    fn for_mask(&self, for_scores: Tensor, mask: &Spec) -> Tensor {
        for_scores.reshape(self.scores_shape).into_sum_to(mask.shape()).into_dtype(mask.dtype())
    }
}
