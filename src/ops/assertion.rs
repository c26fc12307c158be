//! The op by which a decomposition states what its kernel would have failed on.

use std::sync::Arc;

use crate::eager::{AttrType, Attrs, Call, Effect, Line, Op, attrs, run_all};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, Spec, Tensor};

/// Inputs: a bool scalar that must hold, and then scalar witnesses of any dtypes. It has no outputs. `origin` is the
/// call that it speaks for, such as `Take(f32[3], i64[2])`.
pub(crate) static ASSERT: Op = Op::new("Assert", 1..=usize::MAX, infer, check)
    .with_attrs(&[("failure", AttrType::Object), ("origin", AttrType::String)])
    .with_effect(Effect::Checks)
    .naming_its_errors();

/// Makes the error from the witnesses, in main memory, and the user's line.
type Failure = Box<dyn Fn(&[Tensor], Line) -> Error + Send + Sync>;

/// Fails with the error that `failure` makes of the `witnesses`, unless `holds`.
pub(crate) fn assert_that(
    holds: Tensor,
    witnesses: Vec<Tensor>,
    failure: impl Fn(&[Tensor], Line) -> Error + Send + Sync + 'static,
) -> Result<()> {
    let (inputs, failure): (_, Failure) = ([holds].into_iter().chain(witnesses), Box::new(failure));
    run_all(&ASSERT, inputs.map(Into::into).collect(), attrs!(failure = Arc::new(failure), origin = "")).map(drop)
}

/// The error of an `Assert` with these attributes that did not hold, as the op that it speaks for would have given it.
pub(crate) fn failure(attrs: &Attrs, witnesses: &[Tensor], line: Line) -> Error {
    match (attrs.object::<Failure>("failure"), attrs.string("origin")) {
        (Some(failure), "") => failure(witnesses, line),
        (Some(failure), origin) => failure(witnesses, line).context(origin),
        (None, _) => error!(InvalidArgument, "the assertion at {line} does not hold"),
    }
}

fn infer(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    ensure!(inputs[0].dtype() == DType::Bool, "the condition must be bool");
    ensure!(inputs.iter().all(|spec| spec.rank() == 0), "the condition and the witnesses must be scalars");
    Ok(vec![])
}

fn check(call: &mut Call) -> Result<Vec<Tensor>> {
    if call.input(0).try_item()? {
        return Ok(vec![]);
    }
    Err(failure(call.attrs, &call.inputs().skip(1).cloned().collect::<Vec<_>>(), call.line))
}

/// Fails if any element of `bad` is true. The witnesses are the i64 row-major position of the first, and then each of
/// `shown`: a scalar as it is, and of a tensor in the shape of `bad` the element there.
pub(crate) fn assert_none(
    bad: &Tensor,
    shown: &[&Tensor],
    failure: impl Fn(&[Tensor], Line) -> Error + Send + Sync + 'static,
) -> Result<()> {
    if bad.numel() == 0 { Ok(()) } else { assert_that(bad.max(..).logical_not(), first_where(bad, shown), failure) }
}

fn first_where(bad: &Tensor, shown: &[&Tensor]) -> Vec<Tensor> {
    let position = bad.reshape(-1).argmax(0);
    let there = |x: &&Tensor| if x.rank() == 0 { (*x).clone() } else { x.reshape(-1).take_in_range(&position, 0) };
    [position.clone()].into_iter().chain(shown.iter().map(there)).collect()
}
