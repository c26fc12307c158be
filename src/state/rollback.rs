//! Changing several variables all at once or not at all.

use super::Variable;
use crate::tensor::Tensor;

/// Puts variables back as they were when it was made, unless it is [committed](Self::commit). It does so when it is
/// dropped, so after an error and a panic alike, and it runs no op, so a device that has failed cannot stop it.
///
/// ```
/// use gradtape::{Rollback, prelude::*};
///
/// let count = Variable::new(Tensor::new(0));
/// let rollback = Rollback::new([&count]);
/// count.assign_add(1);
/// drop(rollback);
/// assert_eq!(count.read().item::<i32>(), 0);
/// ```
///
/// It keeps the old values alive, so meanwhile they cannot be changed in place. It leaves nothing in a trace.
#[derive(Debug)]
#[must_use = "the variables are put back as soon as this is dropped"]
pub struct Rollback(Vec<(Variable, Tensor)>);

impl Rollback {
    /// Remembers the values of these variables, and where they are.
    pub fn new<'a>(variables: impl IntoIterator<Item = &'a Variable>) -> Self {
        Self(variables.into_iter().map(|variable| (variable.clone(), variable.cell().get())).collect())
    }

    /// Puts them back now, and goes on remembering.
    pub fn restore(&self) {
        self.0.iter().for_each(|(variable, value)| *variable.cell().lock() = value.alias());
    }

    /// Lets the changes stand.
    pub fn commit(mut self) {
        self.0.clear();
    }
}

impl Drop for Rollback {
    fn drop(&mut self) {
        self.restore();
    }
}
