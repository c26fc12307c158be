//! Tracing, control flow, graphs, passes, `vmap` and saved functions. `tests/ops` tries them all on every op.

mod absence;
mod control;
mod effects;
#[cfg(feature = "io")]
mod files;
mod graphs;
mod growth;
mod mixtures;
mod open_sizes;
mod own_ops;
mod passes;
mod programs;
mod random_control;
mod sharing;
mod small_loops;
mod stripes;
mod tracing;
#[cfg(feature = "train")]
mod training;
mod vectorising;

use std::panic::{AssertUnwindSafe, catch_unwind};

use gradtape::function::Graph;
use gradtape::prelude::*;

#[track_caller]
fn assert_close(got: &Tensor, want: &Tensor) {
    let tolerance = if want.dtype() == DType::F32 { 1e-4 } else { 1e-10 };
    approx::assert_relative_eq!(got, want, epsilon = tolerance, max_relative = tolerance);
}

#[track_caller]
fn assert_all_close(got: &[Tensor], want: &[Tensor]) {
    assert_eq!(got.len(), want.len());
    got.iter().zip(want).for_each(|(got, want)| assert_close(got, want));
}

#[track_caller]
fn assert_mentions(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not all in: {message}");
}

fn panic_of<T>(body: impl FnOnce() -> T) -> String {
    *catch_unwind(AssertUnwindSafe(body)).err().expect("it panics").downcast().expect("the panic has a message")
}

/// A place in a test's own file, as errors give it.
macro_rules! line_at {
    ($offset:expr) => {
        format!("{}:{}:", file!(), line!() as i32 + $offset)
    };
}
use line_at;

fn op_names(graph: &Graph) -> Vec<&'static str> {
    graph.nodes().iter().map(|node| node.op().name()).collect()
}

fn normal<const N: usize>(seed: u64, shape: [usize; N]) -> Tensor {
    Rng::new(seed).normal(shape, DType::F64)
}
