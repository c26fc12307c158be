use super::{Rules, Saves};
use crate::state::notes::{NOTE, RECALL};
use crate::state::sampling;
use crate::state::variable::*;
use crate::state::{rng, rounding, updates};

pub(super) fn register(rules: &mut Rules) {
    rules.add(&READ_VARIABLE, Saves::NOTHING, |b| [b.take_upstream()]);
    rules.add(&NEW_VARIABLE, Saves::NOTHING, |b| {
        (0..b.input_count()).map(|i| (i == 1).then(|| b.upstream(0).clone())).collect::<Vec<_>>()
    });
    rules.none(&[&ASSIGN, &ASSIGN_ADD, &ASSIGN_SUB, &ASSIGN_SLICE], "it changes a variable, and has no result");
    rules.none(&[&NOTE], "its result is a position");
    rules.add(&RECALL, Saves::NOTHING, |b| [None, Some(b.take_upstream())]);
    rules.none(
        &[&updates::SGD_UPDATE, &updates::ADAM_UPDATE, &updates::RMS_PROP_UPDATE],
        "it changes variables, and has no result",
    );
    rules.none(
        &[&rng::NEXT_STREAM, &rng::RANDOM_BITS, &rng::RANDOM_UNIFORM, &rng::RANDOM_NORMAL],
        "its result is random",
    );
    rules.none(&[&rounding::ROUND_RANDOMLY], "its result is random");
    let choices = [&sampling::RANDOM_INTEGERS, &sampling::RANDOM_BERNOULLI, &sampling::RANDOM_CATEGORICAL];
    rules.none(&choices, "its result is a random choice");
}
