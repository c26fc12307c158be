//! The gradient of each op. Every rule is written in ordinary ops, so it can itself be differentiated.
//!
//! In the rules, `g` is the gradient of the output, `x` an input, and `y` the output or the second input.

mod backward;
mod contribution;
pub(crate) mod own;
mod partial;
mod pointwise;
pub(crate) mod reading;
mod registry;
mod saves;
mod shadow;
pub(crate) mod users;

mod attention;
mod binary;
mod carried;
mod compare;
mod complex;
mod convolution;
mod cross_entropy;
mod decomposed;
mod device;
mod diagonals;
mod fourier;
mod gradient_only;
mod indexing;
mod linalg;
mod matmul;
mod normalization;
mod pooling;
mod reduce;
mod scalar;
mod scans;
mod slicing;
mod softmax;
mod sorting;
mod special;
mod state;
mod statistics;
mod unary;
mod validate;
mod views;

pub use backward::Backward;
pub(crate) use backward::{Edge, Held, Upstream};
pub(crate) use contribution::{Addition, ContributionList};
pub use contribution::{Contribution, Contributions};
pub(crate) use partial::{Flag, Level, OnlyIf, Partial, Presence};
pub use registry::{GradientRegistry, register_gradient, register_no_gradient};
pub(crate) use registry::{Rule, Rules};
pub use saves::Saves;

fn built_in(rules: &mut Rules) {
    attention::register(rules);
    binary::register(rules);
    compare::register(rules);
    complex::register(rules);
    cross_entropy::register(rules);
    convolution::register(rules);
    decomposed::register(rules);
    diagonals::register(rules);
    device::register(rules);
    fourier::register(rules);
    gradient_only::register(rules);
    indexing::register(rules);
    linalg::register(rules);
    matmul::register(rules);
    normalization::register(rules);
    carried::register(rules);
    pooling::register(rules);
    reduce::register(rules);
    scalar::register(rules);
    scans::register(rules);
    slicing::register(rules);
    softmax::register(rules);
    sorting::register(rules);
    special::register(rules);
    state::register(rules);
    statistics::register(rules);
    unary::register(rules);
    validate::register(rules);
    views::register(rules);
}
