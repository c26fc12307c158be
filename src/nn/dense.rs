//! Layers that are one matrix.

use super::init;
use super::layer::layers;
use crate::{Rng, Tensor, Variable, module};

/// `x · weightᵀ + bias` along the last axis.
///
/// Clones of a variable share it, so this ties an output layer to an embedding. The weight then gets the sum of both
/// gradients, and one update:
///
/// ```
/// use gradtape::nn::{Embedding, Linear};
///
/// let tokens = Embedding::new(100, 16, &gradtape::Rng::new(0));
/// let head = Linear { weight: tokens.weight.clone(), bias: None };
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Variable,
    /// `[outputs]`.
    pub bias: Option<Variable>,
}

module!(Linear { weight, bias });

impl Linear {
    /// A layer whose weight and bias are uniform within `1 / sqrt(inputs)`.
    pub fn new(inputs: usize, outputs: usize, rng: &Rng) -> Self {
        let weight = Variable::new(init::scaled_to(inputs, [outputs, inputs], rng));
        Self { weight, bias: Some(Variable::new(init::scaled_to(inputs, [outputs], rng))) }
    }

    /// Drops the bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    ///
    /// # Panics
    /// If the last axis or the dtype is not the layer's.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.linear(&self.weight, &self.bias)
    }
}

/// A table with a learnt vector for each integer.
#[derive(Clone, Debug)]
pub struct Embedding {
    /// `[count, features]`.
    pub weight: Variable,
    padding: Option<usize>,
}

module!(Embedding { weight } skip { padding });

impl Embedding {
    /// A table of `count` vectors from the standard normal distribution.
    pub fn new(count: usize, features: usize, rng: &Rng) -> Self {
        Self { weight: Variable::new(init::normal([count, features], 1.0, rng)), padding: None }
    }

    /// Sets one vector to zeros, and gives it no gradient, as PyTorch's `padding_idx` does.
    ///
    /// # Panics
    /// If `index` is not in the table.
    #[must_use]
    #[track_caller]
    pub fn padding_index(self, index: usize) -> Self {
        let count = self.weight.shape()[0];
        assert!(index < count, "the padding index is {index}, but the table has {count} rows");
        let kept =
            Tensor::from_vec((0..count).map(|row| row != index).collect(), [count, 1]).expect("one for each row");
        self.weight.assign(kept.to_device(&self.weight.read().device()).select(&self.weight, 0.0));
        Self { padding: Some(index), ..self }
    }

    /// Makes optimizers leave alone each row whose gradient is all zeros: its weights, its decay and its state. A step
    /// then costs only the rows that were looked up, as with PyTorch's `sparse=True` and `SparseAdam`.
    ///
    /// The result is the same in a trace, on a device, or if the table is used in other ways too, but not the speed.
    #[must_use]
    pub fn lazy_rows(self) -> Self {
        self.weight.set_lazy_rows(true);
        self
    }

    /// From integers of any shape to `[.., features]`.
    ///
    /// # Panics
    /// If `indices` are not integers, or one is past the end of the table.
    #[track_caller]
    pub fn forward(&self, indices: &Tensor) -> Tensor {
        let rows = self.weight.read().take(indices, 0);
        match self.padding {
            Some(padding) => indices.eq(padding).unsqueeze(-1).select(rows.stop_gradient(), rows),
            None => rows,
        }
    }
}

layers!(Linear, Embedding);
