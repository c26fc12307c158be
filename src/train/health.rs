//! Notices state that training has spoilt. A finite loss and finite gradients do not rule that out: a weight, a moment
//! or a running variance can overflow all the same.

use std::collections::HashSet;

use crate::{Code, Error, Result, TensorId, Variable, no_grad};

/// What was not finite before training, such as a mask of -∞, and may stay so.
pub(super) struct Health {
    with_infinities: HashSet<TensorId>,
    with_nans: HashSet<TensorId>,
}

impl Health {
    pub(super) fn before_training(variables: &[(String, Variable)]) -> Result<Self> {
        let mut health = Self { with_infinities: HashSet::new(), with_nans: HashSet::new() };
        for (name, variable) in variables {
            if finds_fault(check_finite(name, variable))? {
                let has_nan = finds_fault(check_no_nan(name, variable))?;
                if has_nan { &mut health.with_nans } else { &mut health.with_infinities }.insert(variable.id());
            }
        }
        Ok(health)
    }

    pub(super) fn check(&self, variables: &[(String, Variable)]) -> Result<()> {
        variables.iter().try_for_each(|(name, variable)| match variable.id() {
            id if self.with_nans.contains(&id) => Ok(()),
            id if self.with_infinities.contains(&id) => check_no_nan(name, variable),
            _ => check_finite(name, variable),
        })
    }
}

/// Tells a check that has failed from one that could not be made, as on a device that is out of memory.
fn finds_fault(checked: Result<()>) -> Result<bool> {
    match checked {
        Err(error) if error.code() == Code::InvalidArgument => Ok(true),
        checked => checked.map(|()| false),
    }
}

fn check_finite(name: &str, variable: &Variable) -> Result<()> {
    if !variable.dtype().is_differentiable() {
        return Ok(());
    }
    no_grad(|| variable.read().check_numerics(name)).map(drop).map_err(without_own_line)
}

fn check_no_nan(name: &str, variable: &Variable) -> Result<()> {
    no_grad(|| variable.read().as_reals().check_range(f64::NEG_INFINITY, f64::INFINITY, name))
        .map(drop)
        .map_err(without_own_line)
}

fn without_own_line(error: Error) -> Error {
    match error.message().split_once(concat!(", at ", file!())) {
        Some((message, _)) => Error::new(error.code(), message),
        None => error,
    }
}
