//! How often each half-float variable has been blended. That count decides how its next blend is rounded, so a resumed
//! run needs it.

use std::collections::BTreeMap;

use crate::{Result, Variable};

/// By name. It leaves out the variables that have never been rounded.
pub(super) type Roundings = BTreeMap<String, i64>;

pub(super) fn roundings_of(variables: &[(String, Variable)]) -> Result<Roundings> {
    let counts = variables.iter().map(|(name, variable)| Ok((name.clone(), variable.rounding_count()?)));
    counts.filter(|count| !matches!(count, Ok((_, 0)))).collect()
}

pub(super) fn restore_roundings(variables: &[(String, Variable)], roundings: &Roundings) {
    for (name, variable) in variables.iter().filter(|(_, variable)| variable.dtype().is_half()) {
        variable.set_rounding_count(roundings.get(name).copied().unwrap_or(0));
    }
}
