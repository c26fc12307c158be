//! The steps of which batching rules are made.

use crate::eager::backend::owner;
use crate::eager::facts::{Share, Way};
use crate::eager::{Attrs, Batch};
use crate::error::Result;
use crate::tensor::Tensor;

/// `None` declines.
pub(crate) type Batched = Result<Option<Vec<Tensor>>>;

impl Batch<'_> {
    /// Repeats a shared input for each example.
    pub(crate) fn give_batch_axis(&mut self, index: usize) {
        if !std::mem::replace(&mut self.batched[index], true) {
            let shared = self.inputs[index].clone().placed_on(self.inputs.iter().find_map(owner));
            self.inputs[index] = shared.broadcast_to(self.of_each(shared.shape()));
        }
    }

    /// Puts axes of size 1 after the batch axis of an input that has one, until each example has this rank.
    pub(crate) fn align(&mut self, index: usize, rank: usize) {
        if self.batched[index] && self.inputs[index].rank() <= rank {
            let own = &self.inputs[index].shape()[1..];
            let shape = [&[self.size], &vec![1; rank - own.len()][..], own].concat();
            self.inputs[index] = self.inputs[index].reshape(shape);
        }
    }

    /// Calls the op with the batch axis in every input.
    pub(crate) fn run_leading(&mut self, attrs: &Attrs) -> Batched {
        (0..self.inputs.len()).for_each(|index| self.give_batch_axis(index));
        self.run(attrs).map(Some)
    }

    /// Joins the examples along the axis that `way` cuts. It must cut every output, and every input that has the batch.
    pub(crate) fn run_joined(&mut self, way: &Way) -> Batched {
        for (index, &share) in way.inputs.iter().enumerate() {
            if let Share::Cut(axis) = share {
                self.give_batch_axis(index);
                self.inputs[index] = joined(&self.inputs[index], axis);
            }
        }
        let mut attrs = self.attrs().clone();
        if way.is_grouped {
            attrs = attrs.with("groups", self.attrs().int("groups").saturating_mul(self.size as i64));
        }
        let mut outputs = self.run(&attrs)?;
        for ((output, share), spec) in outputs.iter_mut().zip(&way.outputs).zip(self.example.outputs) {
            let Share::Cut(axis) = *share else { unreachable!("the way cuts every output") };
            let (before, rest) = spec.shape().split_at(axis);
            *output = moved(output.reshape([before, &[self.size], rest].concat()), axis, 0);
        }
        Ok(Some(outputs))
    }
}

/// The examples one after another along one of their axes.
fn joined(batch: &Tensor, axis: usize) -> Tensor {
    moved(batch.clone(), 0, axis).flatten(axis as isize..=axis as isize + 1)
}

/// A view with one axis in another place.
pub(super) fn moved(tensor: Tensor, from: usize, to: usize) -> Tensor {
    let mut order: Vec<_> = (0..tensor.rank()).filter(|&axis| axis != from).collect();
    order.insert(to, from);
    if from == to { tensor } else { tensor.permute(order) }
}
