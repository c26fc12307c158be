//! Complex numbers and Fourier transforms.

mod fourier;
mod linalg;
mod meetings;
mod rows;
mod values;

use std::panic::{AssertUnwindSafe, catch_unwind};

use gradtape::prelude::*;

type C = gradtape::Complex<f64>;

fn noise(shape: impl AsRef<[usize]>, seed: u64) -> Tensor {
    let rng = Rng::new(seed);
    Tensor::complex(rng.normal(shape.as_ref(), DType::F64), rng.normal(shape.as_ref(), DType::F64))
}

#[track_caller]
fn assert_near(got: &Tensor, want: &Tensor, tolerance: f64) {
    crate::results::assert_close(std::slice::from_ref(got), std::slice::from_ref(want), tolerance);
}

/// The result, or the message of the panic.
fn caught<R>(call: impl FnOnce() -> R) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|panic| panic.downcast_ref::<String>().cloned().unwrap_or_default())
}

#[track_caller]
fn refused(call: impl FnOnce() -> Tensor, why: &str) {
    let message = caught(call).unwrap_err();
    assert!(message.contains(why), "{message}");
}
