//! Closures traced into graphs, which are then optimised, fused and vectorised. See `docs/functions.md`.
//!
//! | to | use |
//! |---|---|
//! | make a closure or a whole training step faster | [`function`] |
//! | branch or loop on a tensor's value within it | [`cond`], [`while_loop`], [`scan`] |
//! | apply a function of one example to a batch | [`vmap`] |
//! | trace it for a range of sizes | [`Traced::trace_open`], [`OpenAxis`] |
//! | build, print, save or load a graph | [`Graph`], [`Function`] |
//! | rewrite graphs before they run | [`Pass`], [`register_pass`] |

mod access;
mod bodies;
mod cache;
mod callable;
pub(crate) mod control;
mod definition;
mod display;
mod effects;
mod folding;
mod fusion;
mod graph;
mod inference;
mod interpreter;
pub(crate) mod open;
mod passes;
mod program;
mod prune;
mod skeleton;
mod small_loops;
mod spread;
mod tensors;
mod traced;
mod tracer;
#[cfg(feature = "io")]
mod unfolded;
mod vmap;
mod wiring;

pub use crate::eager::{Comparison, Primitive, Reducer, Stencil};
pub use control::{cond, scan, while_loop};
pub use definition::Function;
#[cfg(feature = "testing")]
pub(crate) use fusion::stripe_ways;
pub use graph::{Graph, Node, Value};
pub use open::axes::OpenAxis;
pub use passes::{Pass, register_pass};
pub use tensors::{Returned, Tensors};
pub use traced::{Traced, Traces, function};
pub(crate) use vmap::for_each_unit;
pub use vmap::vmap;

use crate::eager::Op;

pub(crate) static FAMILIES: [&[&Op]; 6] = {
    use control::{cond, derivative, journal, scan, while_loop};
    [cond::OPS, scan::OPS, while_loop::OPS, journal::OPS, derivative::OPS, vmap::map::OPS]
};
