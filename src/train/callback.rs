//! Hooks into the loop, and what they are told.

use std::cell::Cell;
use std::fmt;

use super::Metrics;
use crate::{Gradients, Result};

/// Hears how training goes. An error from any method ends training with that error.
///
/// For one hook a closure is shorter: see [`Trainer::on_step`](super::Trainer::on_step). A callback's own state is in
/// checkpoints only if it is given to [`Trainer::with_state`](super::Trainer::with_state).
#[allow(unused_variables)]
pub trait Callback {
    /// Before the first step, and after any checkpoint has been loaded.
    fn on_start(&mut self, run: &Run) -> Result<()> {
        Ok(())
    }

    /// After each update of the weights.
    fn on_step(&mut self, run: &Run, step: &StepReport) -> Result<()> {
        Ok(())
    }

    /// After each epoch and its validation.
    fn on_epoch(&mut self, run: &Run, epoch: &EpochReport) -> Result<()> {
        Ok(())
    }

    /// When training ends without an error.
    fn on_end(&mut self, run: &Run) -> Result<()> {
        Ok(())
    }
}

/// Lend a callback to look at it afterwards.
impl<C: Callback + ?Sized> Callback for &mut C {
    fn on_start(&mut self, run: &Run) -> Result<()> {
        (**self).on_start(run)
    }

    fn on_step(&mut self, run: &Run, step: &StepReport) -> Result<()> {
        (**self).on_step(run, step)
    }

    fn on_epoch(&mut self, run: &Run, epoch: &EpochReport) -> Result<()> {
        (**self).on_epoch(run, epoch)
    }

    fn on_end(&mut self, run: &Run) -> Result<()> {
        (**self).on_end(run)
    }
}

pub(super) struct OnStep<F>(pub(super) F);

impl<F: FnMut(&Run, &StepReport) -> Result<()>> Callback for OnStep<F> {
    fn on_step(&mut self, run: &Run, step: &StepReport) -> Result<()> {
        self.0(run, step)
    }
}

pub(super) struct OnEpoch<F>(pub(super) F);

impl<F: FnMut(&Run, &EpochReport) -> Result<()>> Callback for OnEpoch<F> {
    fn on_epoch(&mut self, run: &Run, epoch: &EpochReport) -> Result<()> {
        self.0(run, epoch)
    }
}

/// How far training has come. The counts include what was done before a checkpoint that it resumed from.
#[derive(Debug, Default)]
pub struct Run {
    pub(super) position: super::position::Position,
    /// How many steps an epoch has.
    pub(super) batches: usize,
    pub(super) planned_steps: usize,
    pub(super) stop_asked: Cell<bool>,
    pub(super) resumed: bool,
    pub(super) notices: Vec<String>,
}

impl Run {
    /// How many steps have been taken.
    pub fn steps(&self) -> usize {
        self.position.steps
    }

    /// How many there will be in all, unless training stops early.
    pub fn planned_steps(&self) -> usize {
        self.planned_steps
    }

    /// The epochs that are finished.
    pub fn history(&self) -> &[EpochReport] {
        &self.position.history
    }

    /// The means over the steps of the epoch that is under way.
    pub fn epoch_means(&self) -> Metrics {
        self.position.totals.means()
    }

    /// Whether it goes on from a checkpoint.
    pub fn is_resumed(&self) -> bool {
        self.resumed
    }

    /// Where the checkpoint and the program disagreed, and which won. These are also written to standard error.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// Ends training before the next step. A checkpoint, if there is one, is saved first.
    pub fn stop(&self) {
        self.stop_asked.set(true);
    }
}

/// What one step computed.
#[derive(Debug)]
#[non_exhaustive]
pub struct StepReport {
    /// The batch's loss and metrics, from before the update.
    pub metrics: Metrics,
    /// The gradients as the optimizer got them.
    pub gradients: Gradients,
}

/// The means of one epoch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EpochReport {
    /// Its number, from 1.
    pub epoch: usize,
    /// How many steps had been taken by its end.
    pub steps: usize,
    /// The means over its training examples, each from the weights of its step.
    pub train: Metrics,
    /// The means over the validation data, if there is any.
    pub validation: Option<Metrics>,
}

impl fmt::Display for EpochReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "epoch {}  {}", self.epoch, self.train)?;
        self.validation.iter().try_for_each(|metrics| write!(f, "  |  validation {metrics}"))
    }
}
