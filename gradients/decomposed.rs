//! The ops that only decomposed graphs hold. Such a graph has lost its cuts and its custom gradients, so any gradient
//! through it could be wrong.

use super::{Contribution, Rules, Saves};
use crate::error::{Result, error};
use crate::ops::{bits, gradient_only, indexing, windows};

pub(super) fn register(rules: &mut Rules) {
    let on_floats = [
        &gradient_only::DECOMPOSED,
        &indexing::TAKE_IN_RANGE,
        &indexing::TAKE_ADD_IN_RANGE,
        &indexing::GATHER_IN_RANGE,
        &indexing::SCATTER_ADD_IN_RANGE,
    ];
    for op in on_floats.iter().chain(windows::OPS) {
        rules.add(op, Saves::NOTHING, |_| refusal());
    }
    rules.none(bits::OPS, "its result is an integer");
    rules.none(&[&bits::BITCAST], "its result is an integer");
}

fn refusal() -> Result<Vec<Contribution>> {
    Err(error!(FailedPrecondition, "a decomposed function has no derivatives: trace them first, and decompose that"))
}
