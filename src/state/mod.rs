//! What changes: variables, random generators, and named trees of variables.

mod dropout;
mod module;
mod module_macro;
pub(crate) mod notes;
pub(crate) mod rng;
mod rollback;
pub(crate) mod rounding;
pub(crate) mod row_sums;
pub(crate) mod sampling;
pub(crate) mod updates;
mod valueless;
pub(crate) mod variable;

#[cfg(feature = "io")]
pub(crate) use module::name_matches;
pub use module::{Module, State};
pub use rng::Rng;
pub use rollback::Rollback;
pub use valueless::without_values;
pub use variable::Variable;
