//! Forward mode: tangents are computed as ops run, so nothing is recorded.

mod accumulator;
mod flags;
mod rules;
mod sums;
mod table;
mod tangents;
mod transpose;

pub use accumulator::ForwardAccumulator;
pub(crate) use rules::run_tangent_rule;
pub use tangents::Tangents;
pub(crate) use tangents::pair_with_tangents;
pub(crate) use transpose::Transpose;
