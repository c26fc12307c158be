//! Dropout.

use std::sync::Arc;

use super::Rng;
use super::rng::RANDOM_UNIFORM;
use crate::eager::{attrs, refuse, run};
use crate::error::error;
use crate::ops::attention::WeightDropout;
use crate::ops::{AttentionOptions, same_float};
use crate::tensor::Tensor;

impl Tensor {
    /// Zeroes each element with probability `p`, and divides the others by `1 - p`, so that the mean is kept.
    ///
    /// It always drops: leave the call out when evaluating. With a `p` of 0 it draws nothing.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let y = Tensor::ones([100], DType::F64).dropout(0.5, &Rng::new(0));
    /// assert!(y.to_vec::<f64>().iter().all(|&y| y == 0.0 || y == 2.0));
    /// ```
    ///
    /// # Panics
    /// If `p` is not from 0 to 1, or the dtype is not a float.
    #[track_caller]
    pub fn dropout(&self, p: f64, rng: &Rng) -> Tensor {
        if let Err(error) = same_float(&[self.spec()]) {
            refuse("Dropout", &[self], error);
        }
        if !(0.0..=1.0).contains(&p) {
            refuse("Dropout", &[self], error!(InvalidArgument, "the probability must be from 0 to 1, but is {p}"));
        }
        if p == 0.0 {
            return self.clone();
        }
        // Half floats are too coarse both for the draw and for the scale.
        let draw = attrs!(shape = self.shape(), dtype = self.dtype().widened());
        let kept = run(&RANDOM_UNIFORM, [rng.next_stream().placed_like(self).into()], draw).placed_like(self).ge(p);
        let scale = if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 };
        (kept.select(self.widened(), 0.0) * scale).into_dtype(self.dtype())
    }
}

impl AttentionOptions {
    /// Applies [`Tensor::dropout`] to the weights, which then are stored: one for each query and key. A hidden value that
    /// is not finite stays hidden only if no query sees it.
    ///
    /// # Panics
    /// If `p` is not from 0 to 1.
    #[track_caller]
    pub fn dropout(mut self, p: f64, rng: &Rng) -> Self {
        assert!((0.0..=1.0).contains(&p), "the probability of dropout must be from 0 to 1, but is {p}");
        let rng = rng.clone();
        self.dropout = (p > 0.0).then(|| WeightDropout(Arc::new(move |weights| weights.dropout(p, &rng))));
        self
    }
}
