//! The eager executor: what an op is, and the one path that every op takes.

mod attrs;
pub(crate) mod backend;
mod call;
mod execute;
mod family;
pub(crate) mod observers;
mod op;
pub(crate) mod pointwise;

pub(crate) use attrs::attrs;
pub use attrs::{Attr, AttrType, Attrs, Object};
pub use call::Call;
pub(crate) use call::{Input, by_float};
pub(crate) use execute::{
    DIFFERENTIATING, Line, execute, refuse, run, run_all, run_inferred, run_with_optional, try_run,
};
pub(crate) use family::define_ops;
pub use observers::{Paused, no_grad};
pub(crate) use op::Effect;
pub use op::Op;
