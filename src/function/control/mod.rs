//! Control flow that depends on data. Outside a trace it is plain Rust; within one it is an op that holds functions.
//!
//! A body's effects stay where they are: it takes variables' handles as parameters, and reads and assigns them in place.
//! Derivatives are control flow too, built while tracing, and they never run an effect a second time.

mod checkpoints;
pub(super) mod closure;
pub(super) mod cond;
pub(super) mod derivative;
pub(super) mod journal;
pub(super) mod knowledge;
mod precision;
pub(super) mod rebuild;
pub(super) mod rehearsal;
mod replayed;
pub(super) mod scan;
pub(super) mod sweeps;
pub(super) mod threading;
pub(super) mod while_loop;

pub use cond::cond;
pub use scan::scan;
pub use while_loop::while_loop;
