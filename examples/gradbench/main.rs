//! A tool for [GradBench](https://github.com/gradbench/gradbench), which asks for derivatives in lines of JSON.
//!
//! ```text
//! echo '{"id": 0, "kind": "evaluate", "module": "hello", "function": "double", "input": 3}' |
//!     cargo run --release --example gradbench
//! ```
//!
//! Each problem is its plain algorithm, and every derivative comes from the engine.

mod protocol;

// On scalars.
mod ba;
mod descent;
mod det;
mod hello;
mod ht;
mod lstm;
mod particle;
mod saddle;

// On tensors.
mod gmm;
mod kmeans;
mod llsq;
mod lse;
mod ode;
mod tensors;

fn main() -> protocol::Result<()> {
    protocol::serve(&[
        ("ba", ba::evaluate),
        ("det", det::evaluate),
        ("gmm", gmm::evaluate),
        ("hello", hello::evaluate),
        ("ht", ht::evaluate),
        ("kmeans", kmeans::evaluate),
        ("llsq", llsq::evaluate),
        ("lse", lse::evaluate),
        ("lstm", lstm::evaluate),
        ("ode", ode::evaluate),
        ("particle", particle::evaluate),
        ("saddle", saddle::evaluate),
    ])
}
