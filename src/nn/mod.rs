//! Layers, with PyTorch's initialisations and parameter names, so that its weights load unchanged.
//!
//! A layer is a struct of public [`Variable`](crate::Variable)s with a `forward` method. It is made in f32 from an
//! [`Rng`](crate::Rng), and one that trains differently from how it evaluates takes a [`Mode`]. Sequences are
//! `[batch, time, features]`. [`ModuleExt`] freezes, copies, blends and summarises any model.
//!
//! ```
//! use gradtape::nn::{Dropout, Linear, Mode, Sequential};
//! use gradtape::prelude::*;
//!
//! let rng = Rng::new(0);
//! let model = Sequential::new()
//!     .layer(Linear::new(4, 16, &rng))
//!     .function(Tensor::relu)
//!     .layer(Dropout::new(0.1))
//!     .layer(Linear::new(16, 3, &rng));
//!
//! let tape = GradientTape::new();
//! let loss = model.forward(&rng.normal([8, 4], DType::F32), Mode::Train(&rng)).square().mean(..);
//! assert_eq!(tape.gradient(&loss, &model)?["3.weight"].shape(), [3, 16]);
//! # Ok::<(), gradtape::Error>(())
//! ```

mod attention;
mod convolution;
mod dense;
mod dropout;
pub mod init;
mod key_cache;
mod layer;
mod module_ext;
mod normalization;
mod pooling;
mod recurrent;
mod rotary;
mod sequential;
mod summary;
mod transformer;

pub use attention::MultiHeadAttention;
pub use convolution::{Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d};
pub use dense::{Embedding, Linear};
pub use dropout::Dropout;
pub use key_cache::KeyCache;
pub use layer::{Layer, Mode};
pub use module_ext::ModuleExt;
pub use normalization::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use pooling::{AdaptiveAvgPool2d, AvgPool2d, AvgPool3d, Flatten, MaxPool1d, MaxPool2d, MaxPool3d};
pub use recurrent::{Gru, Lstm, RecurrentOptions};
pub use rotary::Rotary;
pub use sequential::Sequential;
pub use summary::Summary;
pub use transformer::{DecoderBlock, TransformerBlock};
