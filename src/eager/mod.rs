//! The eager executor: what an op is, and the one path that every op takes.

mod attrs;
pub(crate) mod autocast;
pub(crate) mod backend;
mod call;
mod complex;
pub(crate) mod context;
mod execute;
pub(crate) mod facts;
mod family;
mod loops;
mod narrowed;
mod observer;
pub(crate) mod observers;
mod op;
pub(crate) mod parts;
pub(crate) mod pointwise;
mod primitive;
mod scope;
mod snapshot;
mod stating;
mod widening;

pub(crate) use attrs::attrs;
pub use attrs::{Attr, AttrType, Attrs, Object};
pub(crate) use call::by_float;
pub(crate) use execute::{execute, refuse, run, run_all, run_beside_f32, run_inferred, run_with_optional, try_run};
pub use facts::{Batch, Forward};
pub(crate) use family::define_ops;
pub(crate) use narrowed::Narrowed;
pub use observers::{Paused, no_grad};
pub use op::{Call, Op};
pub(crate) use op::{Composite, Decomposition, Effect, Flow, Input, Line};
pub use primitive::{Comparison, Primitive, Reducer, Stencil};
pub(crate) use scope::{Scope, route_through};
pub(crate) use snapshot::Snapshot;
