//! Within a loop on small tensors, which is a register program, every row gives what its kernel gives.

use gradtape::function::{Function, scan};
use gradtape::prelude::*;

use super::{Body, assert_agree, eager, largest, tolerance};
use crate::results::{in_dtype, results, weights};
use crate::table::{Round, for_each_case};

/// As the one step of a scan, the body gives the results of eager code, or its error.
fn assert_same_in_a_loop(inputs: &[Tensor], body: Body) {
    let specs: Vec<_> = inputs.iter().map(|x| x.spec().clone()).collect();
    let looped = Function::trace(&specs, |inputs| {
        let (_, stacked) = scan((), Tensor::zeros([1], DType::U8), |(), _| ((), body(inputs))).unwrap();
        Vec::from_iter(stacked.iter().map(|stack| stack.squeeze(0)))
    });
    let least = inputs.iter().map(|x| tolerance(x.dtype())).fold(0.0, f64::max);
    match (looped.unwrap().call(&inputs.iter().collect::<Vec<_>>()), eager(inputs, body)) {
        (Ok(got), Ok(want)) => assert_agree(&got, &want, |own| tolerance(own).max(least), largest),
        (Err(got), Err(want)) => assert!(want.contains(got.message()), "it fails with `{got}`, not `{want}`"),
        (got, want) => panic!("it gives {got:?}, not {want:?}"),
    }
}

#[test]
fn every_row_runs_in_a_loop_with_its_gradients() {
    for_each_case(&[Round::Small, Round::Lowest, Round::Empty], |_, case, _| {
        assert_same_in_a_loop(&case.inputs, &|inputs| results(case, inputs, 1, &mut weights));
    });
}

#[test]
fn every_row_runs_in_a_loop_in_each_dtype_and_at_ties_infinities_and_nans() {
    for_each_case(&[Round::Small], |_, case, d| {
        let with_floats = |change: &mut dyn FnMut(&Tensor) -> Tensor| {
            Vec::from_iter(case.inputs.iter().map(|x| if x.dtype().is_float() { change(x) } else { x.clone() }))
        };
        assert_same_in_a_loop(&in_dtype(&case.inputs, DType::F32), &*case.function);
        assert_same_in_a_loop(&with_floats(&mut |x| x.round()), &*case.function);
        for special in [f64::INFINITY, -f64::INFINITY, f64::NAN] {
            assert_same_in_a_loop(
                &with_floats(&mut |x| d.floats(x.shape()).gt(1.4).select(special, x)),
                &*case.function,
            );
        }
        for dtype in [DType::I64, DType::I32, DType::U8, DType::Bool] {
            let inputs = with_floats(&mut |x| (x * 1e5).cast(DType::I64).cast(dtype));
            if eager(&inputs, &*case.function).is_ok() {
                assert_same_in_a_loop(&inputs, &*case.function);
            }
        }
    });
}
