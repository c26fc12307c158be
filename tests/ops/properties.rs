//! What holds for every row of the table.

use std::cell::RefCell;
use std::collections::BTreeSet;

use gradtape::prelude::*;
use gradtape::testing::{log_calls, views};
use gradtape::{GradientRegistry, list_ops, with_thread_count};

use crate::results::{assert_close, floats, in_dtype, results, weights};
use crate::table::{Case, Round, for_each_case};

/// Ops that cannot be a row, since they have no result to compare or need more than tensors, and what tests them.
const TESTED_ELSEWHERE: &[(&str, &str)] = &[
    ("Cond", "tests/function"),
    ("Scan", "tests/function"),
    ("While", "tests/function"),
    ("Derivative", "tests/function"),
    ("Sweeps", "tests/function"),
    ("Map", "tests/function"),
    ("Reenact", "tests/function"),
    ("Note", "tests/function"),
    ("Recall", "tests/function"),
    ("NewVariable", "tests/function"),
    ("RoundRandomly", "tests/training/halves.rs"),
    ("LogGammaDraw", "tests/tape/distributions"),
    ("SgdUpdate", "tests/training/optim"),
    ("AdamUpdate", "tests/training/optim"),
    ("RmsPropUpdate", "tests/training/optim"),
];

/// Only decomposed graphs hold these, and `decomposed` runs every row on those.
const PRIMITIVES: &str = "BitAnd Bitcast CholeskyUnchecked Decomposed EighUnchecked EigvalshUnchecked GatherInRange Iota Lu \
    Pad QrUnchecked ReduceWindows Rem ScatterAddInRange ShiftRight Substitute SvdUnchecked SvdvalsUnchecked TakeAddInRange \
    TakeInRange";

fn is_differentiable(case: &Case) -> bool {
    !floats(&case.inputs).is_empty() && !floats(&(case.function)(&case.inputs)).is_empty()
}

#[test]
fn every_op_has_a_gradient_or_a_reason_for_none() {
    let registry = GradientRegistry::global();
    let mut ops = list_ops();
    ops.retain(|op| !registry.has_gradient(op) && registry.reason_for_none(op).is_none());
    assert!(ops.is_empty(), "{ops:?} have no rule");
}

#[test]
fn every_op_has_a_row() {
    let missing = RefCell::new(list_ops().iter().map(|op| op.name()).collect::<BTreeSet<_>>());
    for_each_case(Round::USUAL, |_, case, _| {
        for call in log_calls(|| drop(results(case, &case.inputs, 1, &mut weights))) {
            missing.borrow_mut().remove(call.op.name());
        }
    });
    let mut missing = missing.into_inner();
    missing.retain(|name| PRIMITIVES.split_whitespace().all(|op| op != *name));
    missing.retain(|name| TESTED_ELSEWHERE.iter().all(|(op, _)| op != name));
    assert!(missing.is_empty(), "no row of the table runs {missing:?}");
}

#[test]
fn first_and_second_derivatives_match_differences() {
    for_each_case(Round::USUAL, |row, case, _| {
        if !row.alters_gradients && is_differentiable(case) {
            gradcheck(&case.inputs, |inputs| (case.function)(inputs)).unwrap();
        }
    });
}

/// ⟨v, J u⟩ = ⟨Jᵀ v, u⟩, for each input moving alone and for all together.
#[test]
fn forward_mode_is_the_transpose_of_reverse_mode() {
    let dot = |a: &[Tensor], b: &[Tensor]| a.iter().zip(b).map(|(a, b)| (a * b).sum(..)).sum::<Tensor>();
    for_each_case(Round::USUAL, |row, case, _| {
        let (sources, outputs) = (floats(&case.inputs), (case.function)(&case.inputs));
        let gradients = results(case, &case.inputs, 1, &mut weights).split_off(outputs.len());
        let seeds: Vec<_> = floats(&outputs).iter().map(weights).collect();
        let directions: Vec<_> = sources.iter().map(|x| weights(x).exp()).collect();
        let alone = (0..sources.len()).map(|index| index..index + 1);
        for moving in alone.chain(std::iter::once(0..sources.len())).filter(|_| !row.alters_gradients) {
            let forward = ForwardAccumulator::new();
            forward.watch(&sources[moving.clone()], &directions[moving.clone()]);
            let tangents = forward.jvp(OrZeros(&floats(&(case.function)(&case.inputs)))).unwrap();
            drop(forward);
            assert_close(&[dot(&seeds, &tangents)], &[dot(&gradients[moving.clone()], &directions[moving])], 1e-10);
        }
    });
}

#[test]
fn each_input_alone_gets_the_same_gradient() {
    for_each_case(&[Round::Small], |_, case, _| {
        let outputs = (case.function)(&case.inputs).len();
        let together = results(case, &case.inputs, 1, &mut weights);
        for (source, want) in floats(&case.inputs).iter().zip(&together[outputs..]) {
            let tape = GradientTape::new();
            tape.watch(source);
            let seeded: Vec<_> = floats(&(case.function)(&case.inputs)).into_iter().map(|y| (weights(&y), y)).collect();
            let targets: Vec<_> = seeded.iter().map(|(g, y)| Seeded(y, g)).collect();
            assert_close(&[tape.gradient(targets, OrZeros(source)).unwrap()], std::slice::from_ref(want), 1e-12);
        }
    });
}

#[test]
fn a_view_equals_its_copy() {
    for_each_case(&[Round::Small, Round::Small, Round::Empty, Round::Long(19)], |_, case, d| {
        let strided: Vec<_> = case.inputs.iter().map(|x| d.pick(views(x.clone()))).collect();
        let got = results(case, &strided, 2, &mut |y| d.pick(views(weights(y))));
        assert_close(&got, &results(case, &case.inputs, 2, &mut weights), 1e-10);
    });
}

#[test]
fn a_broadcast_equals_its_copy() {
    for_each_case(&[Round::Repeated, Round::Repeated], |_, case, _| {
        let seed = |y: &Tensor| Tensor::full([], 0.75, y.dtype()).broadcast_to(y.shape());
        let copies: Vec<_> = case.inputs.iter().map(Tensor::contiguous).collect();
        let want = results(case, &copies, 1, &mut |y| seed(y).contiguous());
        assert_close(&results(case, &case.inputs, 1, &mut { seed }), &want, 1e-10);
    });
}

fn agrees_with_f64(case: &Case, dtype: DType, order: usize, tolerance: f64) {
    let narrow = in_dtype(&case.inputs, dtype);
    let got = results(case, &narrow, order, &mut weights);
    assert!(floats(&got).iter().all(|y| y.dtype() == dtype), "a result is not {dtype}");
    assert_close(&got, &results(case, &in_dtype(&narrow, DType::F64), order, &mut weights), tolerance);
}

#[test]
fn f32_agrees_with_f64() {
    for_each_case(Round::USUAL, |_, case, _| agrees_with_f64(case, DType::F32, 2, 1e-4));
}

#[test]
fn half_floats_agree_with_f64() {
    for_each_case(&[Round::Small, Round::Lowest, Round::Empty], |_, case, _| {
        agrees_with_f64(case, DType::F16, 1, 8e-3);
        agrees_with_f64(case, DType::BF16, 1, 6e-2);
    });
}

#[test]
fn inferred_shapes_equal_real_ones() {
    for_each_case(&[Round::Small, Round::Lowest, Round::Empty], |_, case, _| {
        for call in log_calls(|| drop(results(case, &case.inputs, 2, &mut weights))) {
            let inferred = call.op.infer(&call.inputs.iter().collect::<Vec<_>>(), &call.attrs);
            assert_eq!(inferred, Ok(call.outputs), "{:?}", call.op);
        }
    });
}

#[test]
fn the_numerics_guard_blames_no_inner_step() {
    for_each_case(&[Round::Small, Round::Lowest, Round::Empty, Round::Repeated], |_, case, _| {
        let guard = NumericsGuard::new();
        results(case, &case.inputs, 1, &mut weights);
        guard.finish().unwrap();
    });
}

/// f32 and f64 fill vectors at different lengths, so each checks the other's whole vectors and tails.
#[test]
fn lengths_around_each_vector_width_agree() {
    for_each_case(&[7, 16, 17, 33, 67].map(Round::Long), |_, case, _| {
        with_thread_count(3, || agrees_with_f64(case, DType::F32, 1, 1e-4));
    });
}
