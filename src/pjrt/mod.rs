//! GPUs, TPUs and XLA's CPU compiler as devices, through their PJRT plug-ins. `docs/accelerators.md` is the guide.
//!
//! ```no_run
//! use gradtape::{pjrt, prelude::*};
//!
//! let _scope = pjrt::device("cuda")?.scope();
//! let x = Rng::new(0).normal([4096, 4096], DType::F32);
//! println!("{}", x.matmul(&x).mean(..));
//! # Ok::<(), gradtape::Error>(())
//! ```

mod abi;
mod api;
mod buffer;
mod cache;
mod client;
mod compile_options;
mod compiled;
mod device;
mod loaded;
mod locate;
mod options;
mod plugin;
mod runtime;
mod stablehlo;

pub use client::{Client, Statistics, device};
pub use options::{OptionValue, Options};
pub use plugin::Plugin;
pub use stablehlo::stablehlo;

#[cfg(all(doctest, feature = "train"))]
#[doc = include_str!("../../docs/accelerators.md")]
struct Guide;
