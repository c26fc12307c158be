//! Runs a loop on small tensors as one register program, in which each element of each tensor is a register.
//!
//! Views then cost nothing, and products and reductions are plain arithmetic. Whatever this cannot do is left to the
//! kernels, with nothing changed: a loop that holds an op, a dtype or a size that it does not take, and a run in which a
//! check fails or a sum overflows.

mod arranging;
mod arrays;
mod control;
mod elements;
mod folds;
mod lowering;
mod matrices;
mod running;

pub(super) use running::{run, takes};
