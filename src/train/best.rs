//! The weights of the best epoch so far.

use std::collections::HashSet;

use super::base::is_frozen;
use super::checkpoint::Variables;
use crate::{Module, Variable, no_grad};

/// The variables that training changes, and their values at the end of one epoch.
pub(super) struct Best {
    /// That epoch, or 0 before there is one.
    pub(super) epoch: usize,
    pub(super) kept: Variables,
    live: Vec<Variable>,
    /// Those that have been frozen all along, and so need no copy.
    frozen: Vec<(String, Variable)>,
}

impl Best {
    pub(super) fn new(model: &dyn Module) -> Self {
        let (mut frozen, mut seen) = (model.named_variables(), HashSet::new());
        frozen.retain(|(_, variable)| seen.insert(variable.id()));
        let mut best = Self { epoch: 0, kept: Variables(Vec::new()), live: Vec::new(), frozen };
        best.follow_thawed();
        best
    }

    /// Starts to keep those that are no longer frozen. Call it before a step can change them.
    pub(super) fn follow_thawed(&mut self) {
        self.follow(|_, variable| !is_frozen(variable));
    }

    pub(super) fn follow(&mut self, mut select: impl FnMut(&str, &Variable) -> bool) {
        for (name, variable) in self.frozen.extract_if(.., |(name, variable)| select(name, variable)) {
            self.kept.0.push((name, Variable::buffer(no_grad(|| variable.read())).statistic(variable.is_statistic())));
            self.live.push(variable);
        }
    }

    /// Takes the present values of the variables that `select` names, as those of `epoch`.
    pub(super) fn keep(&mut self, epoch: usize, select: impl Fn(&str) -> bool) {
        self.epoch = epoch;
        for ((_, kept), live) in self.kept.0.iter().zip(&self.live).filter(|((name, _), _)| select(name)) {
            kept.assign(live);
        }
    }

    pub(super) fn restore(&self) {
        self.kept.0.iter().zip(&self.live).for_each(|((_, kept), live)| live.assign(kept));
    }
}
