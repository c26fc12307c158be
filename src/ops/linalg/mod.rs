//! Linear algebra on the last two axes. It is computed in f64 or c128, whatever the dtype.

mod complex;
pub(crate) mod determinants;
pub(crate) mod factors;
mod matrices;
pub(crate) mod pseudoinverse;
pub(crate) mod systems;

pub use systems::Triangle;
