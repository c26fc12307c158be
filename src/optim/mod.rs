//! Optimizers, learning-rate schedules, and ways to treat gradients before a step.
//!
//! ```
//! use gradtape::optim::{AdamW, Group, Optimizer, Schedule, clip_by_global_norm};
//! use gradtape::prelude::*;
//!
//! struct Line {
//!     slope: Variable,
//!     bias: Variable,
//! }
//! module!(Line { slope, bias });
//!
//! let model = Line { slope: Variable::new(Tensor::new(0.0)), bias: Variable::new(Tensor::new(0.0)) };
//! let optimizer = AdamW::new(&model, 0.1)
//!     .schedule(Schedule::cosine(300, 0.0).after_warm_up(10))
//!     .group(|name, _| name.ends_with("bias"), Group::new().weight_decay(0.0));
//! let (x, y) = (Tensor::new([0.0, 1.0, 2.0]), Tensor::new([1.0, 3.0, 5.0]));
//! for _ in 0..310 {
//!     let tape = GradientTape::new();
//!     let loss = (&x * &model.slope + &model.bias - &y).square().mean(..);
//!     optimizer.step(&clip_by_global_norm(tape.gradient(&loss, &model)?, 10.0));
//! }
//! assert!((model.slope.read().item::<f64>() - 2.0).abs() < 0.05);
//! # Ok::<(), gradtape::Error>(())
//! ```

mod first_order;
mod gradients;
mod lbfgs;
mod line_search;
mod parameters;
mod schedule;
mod update;

pub use first_order::{Adam, AdamW, RmsProp, Sgd};
pub use gradients::{GradientAccumulator, clip_by_global_norm, clip_by_value, global_norm};
pub use lbfgs::Lbfgs;
pub use parameters::Group;
pub use schedule::Schedule;

use crate::{Gradients, Module, Variable};

/// Turns gradients into changes of weights. All its state is in the variables that it has as a [`Module`].
pub trait Optimizer: Module {
    /// Updates each of its parameters that has a gradient. It skips the others, and ignores gradients that are for
    /// another optimizer's parameters.
    ///
    /// # Panics
    /// If there are gradients but none is for its parameters, or one is for a variable that was frozen when it was made.
    /// Also if a device fails; the optimizers here have then changed nothing.
    #[track_caller]
    fn step(&self, gradients: &Gradients);

    /// The base learning rate, an f64 scalar, which the schedule and each group's factor multiply. It may be assigned.
    fn learning_rate(&self) -> &Variable;
}
