//! What a batch, or one replica's shard of it, gives.

use super::Loss;
use crate::device::Tally;
use crate::function::Tensors;
use crate::{Gradients, Tensor};

#[derive(Clone)]
pub(super) struct Outcome {
    pub(super) loss: Loss,
    pub(super) gradients: Gradients,
    /// It is empty except for a part of a step: a shard, or one of several batches.
    pub(super) tally: Tally,
}

impl Tensors for Outcome {
    fn visit_tensors(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
        self.loss.visit_tensors(visitor);
        self.gradients.visit_tensors(visitor);
        self.tally.means.visit_tensors(visitor);
    }
}
