//! Multi-head attention.

use super::{Dropout, Linear, Mode, init};
use crate::{AttentionOptions, DType, Rng, Tensor, Variable, module};

/// Attention with several heads over `[batch, positions, features]`, as `torch.nn.MultiheadAttention` with
/// `batch_first=True`.
#[derive(Clone, Debug)]
pub struct MultiHeadAttention {
    /// `[3 * features, features]`: the projections of the queries, the keys and the values.
    pub in_proj_weight: Variable,
    /// `[3 * features]`.
    pub in_proj_bias: Variable,
    /// Mixes the heads' results.
    pub out_proj: Linear,
    heads: usize,
    dropout: Dropout,
}

module!(MultiHeadAttention { in_proj_weight, in_proj_bias, out_proj } skip { heads, dropout });

impl MultiHeadAttention {
    /// A layer that shares `features` out among `heads`.
    ///
    /// # Panics
    /// If they do not share evenly.
    #[track_caller]
    pub fn new(features: usize, heads: usize, rng: &Rng) -> Self {
        assert!(heads > 0 && features.is_multiple_of(heads), "{heads} heads do not divide {features} features");
        let zeros = |count| Variable::new(Tensor::zeros([count], DType::F32));
        Self {
            in_proj_weight: Variable::new(init::xavier_uniform([3 * features, features], rng)),
            in_proj_bias: zeros(3 * features),
            out_proj: Linear { bias: Some(zeros(features)), ..Linear::new(features, features, rng) },
            heads,
            dropout: Dropout::new(0.0),
        }
    }

    /// Dropout on the attention weights: none by default. With it, training stores a weight for each pair of positions.
    ///
    /// # Panics
    /// Unless `probability` is from 0 to 1.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: Dropout::new(probability), ..self }
    }

    /// Lets each position of `query` gather from those of `key` and `value`. For self-attention pass one tensor thrice.
    ///
    /// A mask in `options` broadcasts to `[batch, heads, queries, keys]`. A `bool` one is true where a query **may** see
    /// a key, as in `scaled_dot_product_attention` and unlike in `torch.nn.MultiheadAttention`.
    ///
    /// # Panics
    /// If the shapes or dtypes do not fit the layer and each other.
    #[track_caller]
    pub fn forward(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        options: AttentionOptions,
        mode: Mode,
    ) -> Tensor {
        let sizes = [self.in_proj_weight.shape()[1]; 3];
        let mut parts = Vec::new();
        if query.id() == key.id() && key.id() == value.id() {
            parts = query.linear(&self.in_proj_weight, &self.in_proj_bias).split(sizes, -1);
        } else {
            let (weights, biases) =
                (self.in_proj_weight.read().split(sizes, 0), self.in_proj_bias.read().split(sizes, 0));
            for ((x, weight), bias) in [query, key, value].into_iter().zip(weights).zip(biases) {
                parts.push(x.linear(weight, bias));
            }
        }
        let (q, k, v) = (self.by_head(&parts[0]), self.by_head(&parts[1]), self.by_head(&parts[2]));
        let mixed = if self.dropout.is_active(mode) {
            self.dropout.forward(&q.attention_weights(k, options), mode).matmul(v)
        } else {
            q.attention(k, v, options)
        };
        self.out_proj.forward(&mixed.transpose(1, 2).reshape(query.shape()))
    }

    /// The same for sequences that are padded to one length. `real_keys` is `[batch, keys]` of `bool`, and false for
    /// padding: the opposite of PyTorch's `key_padding_mask`. It applies together with `options`.
    ///
    /// # Panics
    /// As `forward`, and if `real_keys` has another shape or dtype.
    #[track_caller]
    pub fn forward_padded(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        real_keys: &Tensor,
        options: AttentionOptions,
        mode: Mode,
    ) -> Tensor {
        self.forward(query, key, value, options.also_hiding(&padding_mask(real_keys, key)), mode)
    }

    #[track_caller]
    fn by_head(&self, x: &Tensor) -> Tensor {
        let &[batch, positions, features] = x.shape() else {
            panic!("attention needs [batch, positions, features], but got {:?}", x.shape())
        };
        x.reshape([batch, positions, self.heads, features / self.heads]).transpose(1, 2)
    }
}

/// `real`, which has a `bool` for each position of `keys`, as a mask for every head and query.
#[track_caller]
pub(super) fn padding_mask(real: &Tensor, keys: &Tensor) -> Tensor {
    let fits = real.dtype() == DType::Bool && keys.rank() == 3 && *real.shape() == keys.shape()[..2];
    assert!(fits, "a padding mask for {} must be [batch, positions] of bool, but is {}", keys.spec(), real.spec());
    real.unsqueeze(1).unsqueeze(1)
}
