use super::Rules;
use crate::ops::sorting::*;

pub(super) fn register(rules: &mut Rules) {
    rules.none(&[&ARGMAX, &ARGMIN, &ARGSORT], "its result is a position");
}
