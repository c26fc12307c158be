use super::pointwise::FIRST;
use super::{Rules, Saves};
use crate::ops::compare::*;

pub(super) fn register(rules: &mut Rules) {
    let predicates = [&EQ, &NE, &LT, &LE, &GT, &GE, &IS_NAN, &IS_FINITE, &LOGICAL_AND, &LOGICAL_OR, &LOGICAL_NOT];
    rules.none(&predicates, "its result is true or false");
    rules.add(&SELECT, [Saves::NOTHING, FIRST], |b| {
        let (g, condition) = (b.upstream(0), b.input(0));
        [
            None,
            b.if_wanted(1, || condition.select(g, 0.0).into_sum_to(b.input_spec(1).shape())),
            b.if_wanted(2, || condition.select(0.0, g).into_sum_to(b.input_spec(2).shape())),
        ]
    });
}
