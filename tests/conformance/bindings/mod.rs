//! From the name and attributes of a case to a call of gradtape, one file to a family.

mod arranging;
mod complex;
mod elementwise;
mod layers;
mod linalg;
mod networks;
mod products;
mod reductions;
mod science;

use gradtape::{Result, Tensor};

use crate::arguments::Arguments;

pub type Binding = fn(&Arguments) -> Result<Vec<Tensor>>;

const FAMILIES: &[&[(&str, Binding)]] = &[
    // Sorted by name.
    arranging::BINDINGS,
    complex::BINDINGS,
    elementwise::BINDINGS,
    linalg::BINDINGS,
    networks::BINDINGS,
    products::BINDINGS,
    layers::BINDINGS,
    reductions::BINDINGS,
    science::BINDINGS,
];

pub fn find(name: &str) -> Option<Binding> {
    FAMILIES.concat().into_iter().find(|binding| binding.0 == name).map(|binding| binding.1)
}

/// Defines a family's `BINDINGS`. Each is `name => call;`, where the call gives any `TensorOutputs`.
macro_rules! bindings {
    (|$a:ident| $($name:ident => $call:expr;)+) => {
        pub const BINDINGS: &[(&str, super::Binding)] = &[$((stringify!($name), |$a| super::listed($call))),+];
    };
}

use bindings;

fn listed(outputs: impl gradtape::TensorOutputs) -> Result<Vec<Tensor>> {
    outputs.into_tensors()
}
