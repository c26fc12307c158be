//! A training loop to adopt or ignore, and checkpoints for either case.
//!
//! ```
//! use gradtape::data::{Loader, TensorDataset};
//! use gradtape::train::{Loss, Trainer, accuracy};
//! use gradtape::{nn::Linear, optim::Adam, prelude::*};
//!
//! let rng = Rng::new(0);
//! let points = rng.normal([200, 2], DType::F32);
//! let data = Loader::new(TensorDataset::new([points.clone(), points.argmax(1)])?, 20).shuffle(0);
//!
//! let model = Linear::new(2, 2, &rng);
//! let optimizer = Adam::new(&model, 0.1);
//! let history = Trainer::new(&model, &optimizer, |[x, labels], _mode| {
//!     let logits = model.forward(x);
//!     Loss::new(logits.cross_entropy(labels)).metric("accuracy", accuracy(&logits, labels))
//! })
//! .epochs(5)
//! .fit(&data)?;
//! assert!(history[4].train["accuracy"] > 0.9);
//! # Ok::<(), gradtape::Error>(())
//! ```

mod accumulate;
mod base;
mod best;
mod callback;
mod checkpoint;
mod contents;
mod fit;
mod health;
mod loss_scale;
mod metrics;
mod outcome;
mod plateau;
mod position;
// WebAssembly has no terminal.
#[cfg(not(target_family = "wasm"))]
mod progress;
mod replicas;
mod resume;
mod roundings;
mod session;
mod shards;
mod step;
mod stopping;
mod tensorboard;
mod trainer;
mod weighing;

pub use callback::{Callback, EpochReport, Run, StepReport};
pub use checkpoint::{Autosave, Checkpoint};
pub use metrics::{IntoLoss, Loss, Metrics, accuracy};
pub use plateau::ReduceOnPlateau;
pub use stopping::EarlyStopping;
pub use tensorboard::TensorBoard;
pub use trainer::Trainer;

use crate::{Code, Error};

fn invalid(message: impl Into<String>) -> Error {
    Error::new(Code::InvalidArgument, message)
}
