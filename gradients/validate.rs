use super::{Rules, Saves};
use crate::ops::require::REQUIRE;
use crate::ops::validate::*;

pub(super) fn register(rules: &mut Rules) {
    rules.add(&CHECK_NUMERICS, Saves::NOTHING, |b| {
        Ok([b.upstream(0).check_numerics(&format!("gradient of {}", b.attrs().string("label")))?])
    });
    for op in [&CHECK_SHAPE, &CHECK_RANGE] {
        rules.add(op, Saves::NOTHING, |b| [b.take_upstream()]);
    }
    for op in [&CHECK_CLOSE, &REQUIRE] {
        rules.add(op, Saves::NOTHING, |b| [Some(b.take_upstream()), None]);
    }
}
