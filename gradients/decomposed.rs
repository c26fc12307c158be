//! The ops that only decomposed graphs hold. Such a graph has lost its cuts and its custom gradients, so any gradient
//! through it could be wrong.

use super::{Contribution, Rules, Saves};
use crate::error::{Result, error};
use crate::ops::linalg::{factors, systems};
use crate::ops::{bits, create, division, gradient_only, indexing, windows};

pub(super) fn register(rules: &mut Rules) {
    let on_floats = [
        &gradient_only::DECOMPOSED,
        &indexing::TAKE_IN_RANGE,
        &indexing::TAKE_ADD_IN_RANGE,
        &indexing::GATHER_IN_RANGE,
        &indexing::SCATTER_ADD_IN_RANGE,
        &factors::CHOLESKY_UNCHECKED,
        &factors::EIGH_UNCHECKED,
        &factors::EIGVALSH_UNCHECKED,
        &factors::SVD_UNCHECKED,
        &factors::SVDVALS_UNCHECKED,
        &factors::QR_UNCHECKED,
        &division::REM,
        &systems::LU,
        &systems::SUBSTITUTE,
        &windows::PAD,
        &windows::REDUCE_WINDOWS,
    ];
    for op in on_floats {
        rules.add(op, Saves::NOTHING, |_| refusal());
    }
    rules.none(&[&bits::BIT_AND, &bits::SHIFT_RIGHT, &bits::BITCAST, &create::IOTA], "its result is an integer");
}

fn refusal() -> Result<Vec<Contribution>> {
    Err(error!(FailedPrecondition, "a decomposed function has no derivatives: trace them first, and decompose that"))
}
