//! The blocks of a transformer's encoder and decoder.

use super::attention::padding_mask;
use super::layer::layers;
use super::{Dropout, LayerNorm, Linear, Mode, MultiHeadAttention};
use crate::{AttentionOptions, Rng, Tensor, module};

/// What surrounds the parts of a block.
#[derive(Clone, Copy, Debug)]
struct Wiring {
    activation: fn(&Tensor) -> Tensor,
    dropout: Dropout,
    norm_first: bool,
    causal: bool,
}

impl Wiring {
    fn new(causal: bool) -> Self {
        Self { activation: Tensor::relu, dropout: Dropout::new(0.1), norm_first: false, causal }
    }

    /// What a part gets of `x`.
    #[track_caller]
    fn before(&self, norm: &LayerNorm, x: &Tensor) -> Tensor {
        if self.norm_first { norm.forward(x) } else { x.clone() }
    }

    /// Adds a part's output to `x`.
    #[track_caller]
    fn after(&self, norm: &LayerNorm, output: &Tensor, x: &Tensor, mode: Mode) -> Tensor {
        let sum = self.dropout.forward(output, mode) + x;
        if self.norm_first { sum } else { norm.forward(&sum) }
    }

    #[track_caller]
    fn attend(
        &self,
        layer: &MultiHeadAttention,
        norm: &LayerNorm,
        x: &Tensor,
        seen: AttentionOptions,
        mode: Mode,
    ) -> Tensor {
        let input = self.before(norm, x);
        self.after(norm, &layer.forward(&input, &input, &input, seen.causal(self.causal), mode), x, mode)
    }

    #[track_caller]
    fn perceptron(&self, [first, second]: [&Linear; 2], norm: &LayerNorm, x: &Tensor, mode: Mode) -> Tensor {
        let hidden = (self.activation)(&first.forward(&self.before(norm, x)));
        self.after(norm, &second.forward(&self.dropout.forward(&hidden, mode)), x, mode)
    }
}

/// Self-attention and a two-layer perceptron, each with a residual connection and a normalisation, over
/// `[batch, positions, features]`. It is `torch.nn.TransformerEncoderLayer`, with the same defaults.
///
/// ```
/// use gradtape::nn::{Mode, TransformerBlock};
/// use gradtape::prelude::*;
///
/// let like_gpt = TransformerBlock::new(32, 4, 128, &Rng::new(0)).causal(true).norm_first(true).activation(Tensor::gelu);
/// assert_eq!(like_gpt.forward(&Tensor::ones([2, 7, 32], DType::F32), Mode::Eval).shape(), [2, 7, 32]);
/// ```
#[derive(Clone, Debug)]
pub struct TransformerBlock {
    /// The attention.
    pub self_attn: MultiHeadAttention,
    /// The perceptron's first layer.
    pub linear1: Linear,
    /// The perceptron's second layer.
    pub linear2: Linear,
    /// The attention's normalisation.
    pub norm1: LayerNorm,
    /// The perceptron's normalisation.
    pub norm2: LayerNorm,
    wiring: Wiring,
}

module!(TransformerBlock { self_attn, linear1, linear2, norm1, norm2 } skip { wiring });
layers!(TransformerBlock(mode));

impl TransformerBlock {
    /// A block whose perceptron is `hidden` wide.
    ///
    /// # Panics
    /// If `heads` does not divide `features`.
    #[track_caller]
    pub fn new(features: usize, heads: usize, hidden: usize, rng: &Rng) -> Self {
        Self {
            self_attn: MultiHeadAttention::new(features, heads, rng).dropout(0.1),
            linear1: Linear::new(features, hidden, rng),
            linear2: Linear::new(hidden, features, rng),
            norm1: LayerNorm::new(features),
            norm2: LayerNorm::new(features),
            wiring: Wiring::new(false),
        }
    }

    /// The perceptron's activation: `relu` by default.
    #[must_use]
    pub fn activation(self, activation: fn(&Tensor) -> Tensor) -> Self {
        Self { wiring: Wiring { activation, ..self.wiring }, ..self }
    }

    /// Dropout on the attention weights, within the perceptron, and on the results of both: 0.1 by default.
    ///
    /// # Panics
    /// Unless `probability` is from 0 to 1.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, probability: f64) -> Self {
        let wiring = Wiring { dropout: Dropout::new(probability), ..self.wiring };
        Self { self_attn: self.self_attn.dropout(probability), wiring, ..self }
    }

    /// Whether to normalise before each half, and not, as by default, after its residual sum.
    #[must_use]
    pub fn norm_first(self, norm_first: bool) -> Self {
        Self { wiring: Wiring { norm_first, ..self.wiring }, ..self }
    }

    /// Whether each position sees only itself and those before it. By default it sees all.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { wiring: Wiring { causal, ..self.wiring }, ..self }
    }

    /// The block's output, of the shape of `x`.
    ///
    /// # Panics
    /// If the shape or dtype does not fit the block.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, mode: Mode) -> Tensor {
        self.run(x, AttentionOptions::new(), mode)
    }

    /// The same with a mask, as [`MultiHeadAttention::forward`] describes it. One of two axes is `[queries, keys]`,
    /// so hide padding with [`forward_padded`](Self::forward_padded).
    #[track_caller]
    pub fn forward_masked(&self, x: &Tensor, mask: &Tensor, mode: Mode) -> Tensor {
        self.run(x, AttentionOptions::new().mask(mask), mode)
    }

    /// The same for sequences that are padded to one length. `real` is `[batch, positions]` of `bool`, and false for
    /// padding, which no position then sees. To apply a mask too, give [`forward_masked`](Self::forward_masked)
    /// `mask.logical_and(real.unsqueeze(1).unsqueeze(1))`.
    #[track_caller]
    pub fn forward_padded(&self, x: &Tensor, real: &Tensor, mode: Mode) -> Tensor {
        self.run(x, hiding_padding(Some(real), x), mode)
    }

    #[track_caller]
    fn run(&self, x: &Tensor, options: AttentionOptions, mode: Mode) -> Tensor {
        let x = self.wiring.attend(&self.self_attn, &self.norm1, x, options, mode);
        self.wiring.perceptron([&self.linear1, &self.linear2], &self.norm2, &x, mode)
    }
}

/// Self-attention, attention to an encoder's output, and a two-layer perceptron, over `[batch, positions, features]`.
/// It is `torch.nn.TransformerDecoderLayer`, with the same defaults, except that it is causal without a mask.
///
/// ```
/// use gradtape::nn::{DecoderBlock, Mode};
/// use gradtape::prelude::*;
///
/// let (x, memory) = (Tensor::ones([2, 7, 32], DType::F32), Tensor::ones([2, 9, 32], DType::F32));
/// assert_eq!(DecoderBlock::new(32, 4, 128, &Rng::new(0)).forward(&x, &memory, Mode::Eval).shape(), [2, 7, 32]);
/// ```
#[derive(Clone, Debug)]
pub struct DecoderBlock {
    /// The attention to its own input.
    pub self_attn: MultiHeadAttention,
    /// The attention to the encoder's output.
    pub multihead_attn: MultiHeadAttention,
    /// The perceptron's first layer.
    pub linear1: Linear,
    /// The perceptron's second layer.
    pub linear2: Linear,
    /// The first attention's normalisation.
    pub norm1: LayerNorm,
    /// The second attention's normalisation.
    pub norm2: LayerNorm,
    /// The perceptron's normalisation.
    pub norm3: LayerNorm,
    wiring: Wiring,
}

module!(DecoderBlock { self_attn, multihead_attn, linear1, linear2, norm1, norm2, norm3 } skip { wiring });

impl DecoderBlock {
    /// A block whose perceptron is `hidden` wide.
    ///
    /// # Panics
    /// If `heads` does not divide `features`.
    #[track_caller]
    pub fn new(features: usize, heads: usize, hidden: usize, rng: &Rng) -> Self {
        Self {
            self_attn: MultiHeadAttention::new(features, heads, rng).dropout(0.1),
            multihead_attn: MultiHeadAttention::new(features, heads, rng).dropout(0.1),
            linear1: Linear::new(features, hidden, rng),
            linear2: Linear::new(hidden, features, rng),
            norm1: LayerNorm::new(features),
            norm2: LayerNorm::new(features),
            norm3: LayerNorm::new(features),
            wiring: Wiring::new(true),
        }
    }

    /// The perceptron's activation: `relu` by default.
    #[must_use]
    pub fn activation(self, activation: fn(&Tensor) -> Tensor) -> Self {
        Self { wiring: Wiring { activation, ..self.wiring }, ..self }
    }

    /// Dropout on the attention weights, within the perceptron, and on the results of all three: 0.1 by default.
    ///
    /// # Panics
    /// Unless `probability` is from 0 to 1.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, probability: f64) -> Self {
        Self {
            self_attn: self.self_attn.dropout(probability),
            multihead_attn: self.multihead_attn.dropout(probability),
            wiring: Wiring { dropout: Dropout::new(probability), ..self.wiring },
            ..self
        }
    }

    /// Whether to normalise before each part, and not, as by default, after its residual sum.
    #[must_use]
    pub fn norm_first(self, norm_first: bool) -> Self {
        Self { wiring: Wiring { norm_first, ..self.wiring }, ..self }
    }

    /// Whether each position of the input sees only itself and those before it, as by default.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { wiring: Wiring { causal, ..self.wiring }, ..self }
    }

    /// The block's output, of the shape of `x`. `memory` is the encoder's output, of any number of positions.
    ///
    /// # Panics
    /// If a shape or dtype does not fit the block.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, memory: &Tensor, mode: Mode) -> Tensor {
        self.forward_padded(x, None, memory, None, mode)
    }

    /// The same, where either may be padded to one length. Its mask is `[batch, positions]` of `bool`, and false for
    /// padding.
    #[track_caller]
    pub fn forward_padded(
        &self,
        x: &Tensor,
        real: Option<&Tensor>,
        memory: &Tensor,
        real_memory: Option<&Tensor>,
        mode: Mode,
    ) -> Tensor {
        self.run(x, hiding_padding(real, x), memory, hiding_padding(real_memory, memory), mode)
    }

    /// The same with a mask for either attention, as [`MultiHeadAttention::forward`] describes it.
    #[track_caller]
    pub fn forward_masked(
        &self,
        x: &Tensor,
        mask: Option<&Tensor>,
        memory: &Tensor,
        memory_mask: Option<&Tensor>,
        mode: Mode,
    ) -> Tensor {
        self.run(x, masking(mask), memory, masking(memory_mask), mode)
    }

    #[track_caller]
    fn run(&self, x: &Tensor, own: AttentionOptions, memory: &Tensor, recall: AttentionOptions, mode: Mode) -> Tensor {
        let x = self.wiring.attend(&self.self_attn, &self.norm1, x, own, mode);
        let query = self.wiring.before(&self.norm2, &x);
        let recalled = self.multihead_attn.forward(&query, memory, memory, recall, mode);
        let x = self.wiring.after(&self.norm2, &recalled, &x, mode);
        self.wiring.perceptron([&self.linear1, &self.linear2], &self.norm3, &x, mode)
    }
}

fn masking(mask: Option<&Tensor>) -> AttentionOptions {
    mask.into_iter().fold(AttentionOptions::new(), AttentionOptions::mask)
}

#[track_caller]
fn hiding_padding(real: Option<&Tensor>, keys: &Tensor) -> AttentionOptions {
    match real {
        Some(real) => AttentionOptions::new().mask(padding_mask(real, keys)),
        None => AttentionOptions::new(),
    }
}
