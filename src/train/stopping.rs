//! Early stopping. It is worked out from the history alone, so it has no state of its own to save.

use super::metrics::LOSS;
use super::{EpochReport, invalid};
use crate::Result;

/// Ends training when a metric has stopped improving: that of the validation data or, without any, of training.
#[derive(Clone, Debug)]
#[must_use]
pub struct EarlyStopping {
    patience: usize,
    pub(super) metric: String,
    /// What to multiply the metric by, so that lower is better.
    sign: f64,
    min_delta: f64,
    pub(super) restore_best: bool,
}

impl EarlyStopping {
    /// Stops once `patience` epochs in a row have not lowered the loss below its best.
    ///
    /// # Panics
    /// If `patience` is 0.
    #[track_caller]
    pub fn new(patience: usize) -> Self {
        assert!(patience > 0, "early stopping needs a patience of at least 1 epoch");
        Self { patience, metric: LOSS.into(), sign: 1.0, min_delta: 0.0, restore_best: false }
    }

    /// Follows this metric, for which lower is better.
    pub fn minimize(self, metric: impl Into<String>) -> Self {
        Self { metric: metric.into(), sign: 1.0, ..self }
    }

    /// Follows this metric, for which higher is better.
    pub fn maximize(self, metric: impl Into<String>) -> Self {
        Self { metric: metric.into(), sign: -1.0, ..self }
    }

    /// Counts only improvements that are larger than this.
    pub fn min_delta(self, min_delta: f64) -> Self {
        Self { min_delta, ..self }
    }

    /// Whether the model ends with the weights of its best epoch, and not of its last. That keeps a copy of them.
    pub fn restore_best(self, restore_best: bool) -> Self {
        Self { restore_best, ..self }
    }

    /// The number of the best epoch, or 0 if none has a usable figure. It reads only what `standing` has not seen.
    pub(super) fn best_epoch(&self, standing: &mut Standing, history: &[EpochReport]) -> Result<usize> {
        for report in &history[standing.seen..] {
            // A figure of training cannot be compared with one of validation, which a resumed run may have added.
            if report.validation.is_some() != standing.validated {
                *standing = Standing { seen: standing.seen, validated: !standing.validated, best: None };
            }
            let metrics = report.validation.as_ref().unwrap_or(&report.train);
            let absent = || invalid(format!("early stopping follows `{}`, but there is only: {metrics}", self.metric));
            let value = self.sign * metrics.get(&self.metric).ok_or_else(absent)?;
            if value < standing.best.map_or(f64::INFINITY, |(_, best)| best) - self.min_delta {
                standing.best = Some((report.epoch, value));
            }
            standing.seen += 1;
        }
        Ok(standing.best.map_or(0, |(epoch, _)| epoch))
    }

    pub(super) fn is_due(&self, standing: &mut Standing, history: &[EpochReport]) -> Result<bool> {
        Ok(history.len() - self.best_epoch(standing, history)? >= self.patience)
    }
}

/// The best of the epochs that a rule has seen.
#[derive(Default)]
pub(super) struct Standing {
    seen: usize,
    validated: bool,
    /// Its number, and its figure times the rule's sign.
    best: Option<(usize, f64)>,
}
