//! Programs on single numbers in registers, with loops and branches. An interpreter runs them. With the feature `jit`,
//! one that has taken many steps becomes native code, which gives the same bits.

mod builder;
mod instruction;
mod interpreter;
#[cfg(feature = "jit")]
mod native;
mod operations;
mod program;
mod tidy;

pub(crate) use builder::Builder;
pub(crate) use instruction::Register;
pub(crate) use operations::{Format, Kind, Operation};
pub(crate) use program::RegisterProgram;
