//! What the tape must do, one behaviour to a test.

mod api;
mod calculus;
mod custom_gradient;
mod custom_jvp;
mod custom_ops;
mod distributions;
mod forward;
mod guard;
mod halves;
mod implicit;
mod inspect;
mod missing;
mod numerics;
mod par_map;
mod reading_rules;
mod recompute;
mod recording;
mod scalars;
mod sparse;
mod strong_zeros;
mod validation;

use gradtape::prelude::*;

/// A watched f64 scalar.
fn watched(tape: &GradientTape, value: f64) -> Tensor {
    let x = Tensor::new(value);
    tape.watch(&x);
    x
}

fn items<const N: usize>(tensors: [Tensor; N]) -> [f64; N] {
    tensors.map(|tensor| tensor.item())
}

/// Each element may differ by `tolerance` of its own size, plus 1.
#[track_caller]
fn assert_near(got: &Tensor, want: &Tensor, tolerance: f64) {
    assert_eq!(got.spec(), want.spec());
    if let Err(error) = got.check_close(want, tolerance, tolerance, "the result") {
        panic!("{error}");
    }
}

#[track_caller]
fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}

/// The `file:line:` of the line that is `above` lines before the caller's.
#[track_caller]
fn line_above(above: u32) -> String {
    let caller = std::panic::Location::caller();
    format!("{}:{}:", caller.file(), caller.line() - above)
}

#[track_caller]
fn panic_message<R>(body: impl FnOnce() -> R) -> String {
    let payload = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).err().expect("it should panic");
    payload.downcast_ref::<String>().cloned().unwrap_or_else(|| payload.downcast_ref::<&str>().unwrap().to_string())
}
