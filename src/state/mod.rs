//! What changes: variables, random generators, and named trees of variables.

mod dropout;
mod module;
pub(crate) mod notes;
pub(crate) mod rng;
pub(crate) mod sampling;
pub(crate) mod updates;
pub(crate) mod variable;

#[cfg(feature = "io")]
pub(crate) use module::name_matches;
pub use module::{Module, State};
pub use rng::Rng;
pub use variable::Variable;
