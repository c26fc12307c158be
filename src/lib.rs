#![doc = include_str!("../README.md")]

// Each module uses only those above it.
mod error;
mod platform;

mod kernels;

mod tensor;

mod eager;

mod ops;

mod state;

pub mod scalar;

pub mod device;

#[path = "../gradients/mod.rs"]
mod gradients;

mod tape;

pub mod function;

mod catalog;

mod calculus;

pub mod distributions;
mod expm;
pub mod implicit;
pub mod sparse;

#[cfg(feature = "pjrt")]
pub mod pjrt;

#[cfg(feature = "testing")]
pub mod testing;

#[cfg(feature = "train")]
pub mod nn;
#[cfg(feature = "train")]
pub mod optim;

#[cfg(feature = "train")]
pub mod data;

#[cfg(feature = "train")]
pub mod train;

#[cfg(feature = "io")]
pub mod io;

pub use calculus::{Arguments, Evaluation, Pullback, grad, hessian, hvp, jacobian, jvp, value_and_grad, vjp};
pub use calculus::{GradCheck, TensorInputs, TensorOutputs, custom_jvp, gradcheck};
pub use catalog::{find_op, list_ops, register_op, run_op};
pub use eager::{Attr, AttrType, Attrs, Batch, Call, Forward, Object, Op, Paused, no_grad};
pub use error::{Code, Error, Fallible, Result};
pub use gradients::{Backward, Contribution, Contributions, GradientRegistry, Saves};
pub use gradients::{register_gradient, register_no_gradient};
pub use half::{bf16, f16};
pub use kernels::pool::empty_pool;
pub use kernels::threads::{set_thread_count, thread_count, with_thread_count};
#[cfg(feature = "nalgebra")]
pub use nalgebra;
pub use ndarray;
pub use num_complex::{self, Complex};
pub use ops::grid_sample::GridOptions;
pub use ops::linalg::Triangle;
pub use ops::loss::{BceOptions, CrossEntropyOptions, Reduction};
pub use ops::pooling::Pool;
pub use ops::resize::Interpolation;
pub use ops::{AttentionOptions, ConvOptions, MaybeOperand, autocast};
pub use ops::{Axes, Ints, Keep, Operand, Scalar};
pub use ops::{Step, Subscripts};
pub use state::{Module, Rng, Rollback, State, Variable, without_values};
pub use tape::{ForwardAccumulator, NumericsGuard, Outputs, Tangents, custom_gradient};
pub use tape::{GradientTape, Gradients, OrNone, OrZeros, Seeded, Sources, TapeOptions, Targets};
pub use tape::{Profile, ProfileRow, Profiler, TapeRecord, TapeTensor, par_map, recompute, with_strong_zeros};
pub use tensor::{AnyElement, DType, Element, Nested, Spec, Tensor, TensorId};

/// The manual's pages, so that their examples run as tests.
#[cfg(all(doctest, feature = "train"))]
mod manual {
    #[doc = include_str!("../docs/ops.md")]
    struct Ops;
    #[doc = include_str!("../docs/complex.md")]
    struct Complex;
    #[doc = include_str!("../docs/tape.md")]
    struct Tape;
    #[doc = include_str!("../docs/scalars.md")]
    struct Scalars;
    #[doc = include_str!("../docs/science.md")]
    struct Science;
    #[doc = include_str!("../docs/debugging.md")]
    struct Debugging;
    #[doc = include_str!("../docs/functions.md")]
    struct Functions;
    #[doc = include_str!("../docs/programs.md")]
    struct Programs;
    #[doc = include_str!("../docs/training.md")]
    struct Training;
    #[doc = include_str!("../docs/precision.md")]
    struct Precision;
}

/// What most programs need: `use gradtape::prelude::*;`
pub mod prelude {
    pub use crate::function::{function, vmap};
    #[cfg(feature = "train")]
    pub use crate::nn::{Mode, ModuleExt};
    pub use crate::{AttentionOptions, ConvOptions};
    pub use crate::{Code, DType, Keep, Module, Rng, Step, Tensor, Variable, module};
    pub use crate::{ForwardAccumulator, custom_gradient, grad, hessian, hvp, jacobian, jvp, value_and_grad, vjp};
    pub use crate::{GradientTape, Gradients, NumericsGuard, OrNone, OrZeros, Seeded, no_grad, par_map, recompute};
    pub use crate::{autocast, custom_jvp, gradcheck, with_strong_zeros};
}
