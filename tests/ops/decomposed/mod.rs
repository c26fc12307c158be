//! A decomposed graph holds only primitives, and gives what the kernels give.

mod cases;
mod loops;
mod pass;
mod rows;

use std::panic::{AssertUnwindSafe, catch_unwind};

use gradtape::function::Function;
use gradtape::prelude::*;

use crate::results::parts;

type Body<'a> = &'a dyn Fn(&[Tensor]) -> Vec<Tensor>;

/// What a decomposed graph may hold beside primitives.
const LEFT_IN_PLACE: &[&str] = &["ReadVariable", "Assign", "NewVariable", "Assert"];
const ON_THE_HOST: &[&str] = &["ToDevice", "Pack", "Unpack", "AllReduce", "AllGather", "Broadcast"];

fn decomposed(inputs: &[Tensor], body: Body) -> Function {
    let specs: Vec<_> = inputs.iter().map(|x| x.spec().clone()).collect();
    let function = Function::trace(&specs, body).unwrap().decomposed().unwrap();
    assert_only_primitives(&function);
    function
}

fn assert_only_primitives(function: &Function) {
    for node in function.graph().nodes() {
        let may_stay = [LEFT_IN_PLACE, ON_THE_HOST].concat().contains(&node.op().name());
        assert!(may_stay || function.graph().primitive(node).is_some(), "{:?} is no primitive", node.op());
        node.attrs().iter().filter_map(|(name, _)| node.attrs().object(name)).for_each(assert_only_primitives);
    }
}

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-10,
        DType::F32 => 5e-5,
        DType::F16 => 2e-3,
        DType::BF16 => 2e-2,
        _ => 0.0,
    }
}

/// Floats may differ by the `tolerance` of their dtype, relative to their own size plus `floor(all that are wanted)`.
fn assert_agree(got: &[Tensor], want: &[Tensor], tolerance: impl Fn(DType) -> f64, floor: fn(&[f64]) -> f64) {
    assert_eq!(got.len(), want.len());
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        assert_eq!(got.spec(), want.spec(), "result {index}");
        if !want.dtype().is_float() && !want.dtype().is_complex() {
            assert_eq!(got, want, "result {index}");
            continue;
        }
        let (tolerance, [got, want]) =
            (tolerance(want.dtype()), [got, want].map(|x| parts(x).cast(DType::F64).to_vec::<f64>()));
        let floor = floor(&want);
        for (at, (got, want)) in got.into_iter().zip(want).enumerate() {
            let is_near = want.is_finite() && (got - want).abs() <= tolerance * (want.abs() + floor);
            assert!(
                got == want || is_near || got.is_nan() && want.is_nan(),
                "result {index} has {got:e} at {at}, not {want:e}"
            );
        }
    }
}

fn largest(values: &[f64]) -> f64 {
    values.iter().filter(|x| x.is_finite()).fold(1.0, |largest, x| x.abs().max(largest))
}

/// The results of eager code, or the message with which it panics.
fn eager(inputs: &[Tensor], body: Body) -> Result<Vec<Tensor>, String> {
    catch_unwind(AssertUnwindSafe(|| body(inputs)))
        .map_err(|panic| panic.downcast::<String>().map_or_else(|_| String::new(), |it| *it))
}

/// The decomposed body gives the results of the eager one, or its error.
fn assert_same(inputs: &[Tensor], body: Body) {
    let dtype = inputs.iter().map(Tensor::dtype).find(|dtype| dtype.is_float());
    match (decomposed(inputs, body).call(&inputs.iter().collect::<Vec<_>>()), eager(inputs, body)) {
        (Ok(got), Ok(want)) => {
            assert_agree(&got, &want, |own| tolerance(own).max(dtype.map_or(0.0, tolerance)), largest)
        }
        (Err(got), Err(want)) => {
            // The pivot at which a Cholesky factorisation failed is not known to every back end.
            let message = got.message().split("a pivot").next().unwrap();
            assert!(want.contains(message), "it fails with `{got}`, not `{want}`");
        }
        (got, want) => panic!("it gives {got:?}, not {want:?}"),
    }
}
