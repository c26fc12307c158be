//! Scalars in generic Rust code.

mod as_op;
mod calculus;
mod functions;
#[cfg(feature = "nalgebra")]
mod matrices;
mod misuse;

#[track_caller]
fn assert_close<'a>(actual: impl IntoIterator<Item = &'a f64>, expected: &[f64]) {
    let actual: Vec<_> = actual.into_iter().copied().collect();
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-9 * b.abs().max(1.0);
    assert!(actual.len() == expected.len() && actual.iter().zip(expected).all(is_close), "{actual:?} != {expected:?}");
}
