//! Clipping gradients, and averaging them over several batches.

use super::parameters::{counter, non_negative, zeros_for};
use crate::{DType, Gradients, Module, State, Tensor, Variable};

/// The Euclidean norm of all the gradients together, as an f64 scalar.
pub fn global_norm(gradients: &Gradients) -> Tensor {
    // In f64, since the square of an exploding f32 gradient overflows just when it most needs clipping.
    let norms: Vec<_> = gradients.iter().map(|(_, _, gradient)| gradient.clone().into_widest().norm(2.0, ..)).collect();
    if norms.is_empty() { Tensor::new(0.0) } else { Tensor::stack(&norms, 0).norm(2.0, ..) }
}

/// Scales all the gradients alike, if need be, so that their [`global_norm`] is at most `max_norm`.
#[track_caller]
pub fn clip_by_global_norm(gradients: Gradients, max_norm: f64) -> Gradients {
    let scale = (non_negative("the largest norm", max_norm) / (global_norm(&gradients) + 1e-6)).minimum(1.0);
    gradients.map(|gradient| match gradient.dtype() {
        // The scale may be too small for a half float.
        half @ (DType::F16 | DType::BF16) => (gradient.cast(DType::F32) * scale.cast(DType::F32)).cast(half),
        dtype => gradient * scale.cast(dtype),
    })
}

/// Limits each element of each gradient, or each part of a complex one, to `-limit..=limit`.
#[track_caller]
pub fn clip_by_value(gradients: Gradients, limit: f64) -> Gradients {
    let limit = non_negative("the limit", limit);
    gradients.map(|gradient| gradient.as_reals().clamp(-limit, limit).reals_into(gradient.dtype()))
}

/// Averages a model's gradients over several small batches, to stand for one large one. Clones share its state.
#[derive(Clone, Debug)]
pub struct GradientAccumulator {
    sums: Vec<Sum>,
    count: Variable,
}

#[derive(Clone, Debug)]
struct Sum {
    name: String,
    weight: Variable,
    total: Variable,
}

impl GradientAccumulator {
    /// An empty accumulator for a model's trainable variables.
    pub fn new(model: &(impl Module + ?Sized)) -> Self {
        let sums = model.trainable_variables().into_iter();
        Self {
            sums: sums.map(|(name, weight)| Sum { name, total: zeros_for(&weight), weight }).collect(),
            count: counter(),
        }
    }

    /// Adds one batch's gradients. A variable that has none counts as zeros.
    ///
    /// # Panics
    /// If one is for a variable that the accumulator was not made for.
    #[track_caller]
    pub fn add(&self, gradients: &Gradients) {
        let known: Vec<_> =
            self.sums.iter().filter_map(|sum| Some((&sum.total, gradients.get(&sum.weight)?))).collect();
        assert!(
            known.len() == gradients.len(),
            "the gradients are for another model than the accumulator was made for"
        );
        known.into_iter().for_each(|(total, gradient)| total.assign_add(gradient.cast(total.dtype())));
        self.count.assign_add(1);
    }

    /// The mean of what has been added, or zeros if nothing has. The accumulator is then empty again.
    pub fn take_mean(&self) -> Gradients {
        let count = self.count.read().maximum(1);
        self.count.assign(0);
        let means = self.sums.iter().map(|Sum { name, weight, total }| {
            let mean = (total / count.cast(total.dtype())).cast(weight.dtype());
            total.assign(0.0);
            (name.clone(), weight.clone(), mean)
        });
        means.collect()
    }
}

impl Module for GradientAccumulator {
    fn visit(&self, prefix: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
        self.count.visit_as(prefix, "count", visitor);
        self.sums.iter().for_each(|sum| sum.total.visit_as(prefix, &format!("sum.{}", sum.name), visitor));
    }

    fn visit_mut(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
        self.count.visit_mut_as(prefix, "count", visitor);
        self.sums.iter_mut().for_each(|sum| sum.total.visit_mut_as(prefix, &format!("sum.{}", sum.name), visitor));
    }
}
