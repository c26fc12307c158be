//! Each way in which an op says that its work divides gives what the whole call does.

use std::cell::RefCell;
use std::collections::BTreeSet;

use gradtape::prelude::*;
use gradtape::testing::{divide_calls, log_calls};

use crate::results::{assert_close, results, weights};
use crate::table::{Round, for_each_case};

/// Ops with no effect that stripes still leave whole, and why.
const UNDIVIDED: &[(&str, &[&str])] = &[
    ("a stream is drawn from in order", &["RandomBits", "RandomUniform", "RandomNormal", "RandomIntegers"]),
    ("likewise", &["RandomBernoulli", "RandomCategorical"]),
    ("they move tensors between devices", &["ToDevice", "Pack", "Unpack"]),
    ("they are about the whole tensor", &["CheckShape", "InspectGradient"]),
];

#[test]
fn every_op_divides_and_its_parts_give_the_whole() {
    let (ran, divided) = (RefCell::new(BTreeSet::new()), RefCell::new(BTreeSet::new()));
    for_each_case(&[Round::Small, Round::Long(4)], |row, case, _| {
        // A batch of two gives every op an axis to divide.
        let doubled: Vec<_> = case.inputs.iter().map(|x| Tensor::stack(&[x, x], 0)).collect();
        let run = || {
            results(case, &case.inputs, 1, &mut weights);
            if !row.uses_state {
                vmap(doubled, |inputs| results(case, &inputs, 1, &mut weights)).unwrap();
            }
        };
        let mut calls = Vec::new();
        let log = log_calls(|| calls = divide_calls(run));
        ran.borrow_mut().extend(log.iter().filter(|call| !call.op.is_stateful()).map(|call| call.op.name()));
        for call in calls {
            println!("{:?}, {}", call.op, call.way);
            assert_close(&call.from_parts, &call.whole, 1e-9);
            divided.borrow_mut().insert(call.op.name());
        }
    });
    let mut whole = &ran.into_inner() - &divided.into_inner();
    whole.retain(|name| UNDIVIDED.iter().all(|(_, ops)| !ops.contains(name)));
    assert!(whole.is_empty(), "{whole:?} have no way to divide");
}
