//! Lowering the learning rate on a plateau. All that it knows follows from the history, and so from any checkpoint.

use super::metrics::LOSS;
use super::{Callback, EpochReport, Run, invalid};
use crate::optim::Optimizer;
use crate::{Result, Variable, no_grad};

/// PyTorch's `eps`: a smaller change of the rate is not made.
const LEAST_CHANGE: f64 = 1e-8;

/// A [`Callback`] that lowers the learning rate when a metric has stopped improving, as PyTorch's `ReduceLROnPlateau`.
///
/// It follows the metric of the validation data or, without any, of training. A resumed run goes on as an unbroken one.
///
/// ```
/// # use gradtape::data::{Loader, TensorDataset};
/// # use gradtape::{nn::Linear, optim::Adam, prelude::*};
/// use gradtape::train::{ReduceOnPlateau, Trainer};
///
/// # let model = Linear::new(2, 1, &Rng::new(0));
/// # let optimizer = Adam::new(&model, 0.1);
/// # let data = Loader::new(TensorDataset::new([Tensor::ones([4, 2], DType::F32)])?, 2);
/// Trainer::new(&model, &optimizer, |[x], _| model.forward(x).square().mean(..))
///     .callback(ReduceOnPlateau::new(&optimizer, 3).factor(0.5))
///     .fit(&data)?;
/// # Ok::<(), gradtape::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct ReduceOnPlateau {
    rate: Variable,
    metric: String,
    /// What to multiply the metric by, so that lower is better.
    sign: f64,
    patience: usize,
    factor: f64,
    threshold: f64,
    cooldown: usize,
    min_rate: f64,
    seen: Seen,
}

#[derive(Debug, Default)]
struct Seen {
    validated: bool,
    best: Option<f64>,
    bad_epochs: usize,
    cooldown_left: usize,
}

impl ReduceOnPlateau {
    /// Lowers the optimizer's base rate once more than `patience` epochs in a row have not lowered the loss.
    pub fn new(optimizer: &dyn Optimizer, patience: usize) -> Self {
        Self {
            rate: optimizer.learning_rate().clone(),
            metric: LOSS.into(),
            sign: 1.0,
            patience,
            factor: 0.1,
            threshold: 1e-4,
            cooldown: 0,
            min_rate: 0.0,
            seen: Seen::default(),
        }
    }

    /// Follows this metric, for which lower is better.
    pub fn minimize(self, metric: impl Into<String>) -> Self {
        Self { metric: metric.into(), sign: 1.0, ..self }
    }

    /// Follows this metric, for which higher is better.
    pub fn maximize(self, metric: impl Into<String>) -> Self {
        Self { metric: metric.into(), sign: -1.0, ..self }
    }

    /// What the rate is multiplied by: 0.1 by default.
    ///
    /// # Panics
    /// Unless it is between 0 and 1.
    #[track_caller]
    pub fn factor(self, factor: f64) -> Self {
        assert!(0.0 < factor && factor < 1.0, "the factor must be between 0 and 1, but is {factor}");
        Self { factor, ..self }
    }

    /// Counts only improvements by more than this share of the best figure's size: 1e-4 by default.
    pub fn threshold(self, threshold: f64) -> Self {
        Self { threshold, ..self }
    }

    /// How many epochs after each change do not count toward the next: none by default.
    pub fn cooldown(self, cooldown: usize) -> Self {
        Self { cooldown, ..self }
    }

    /// The least that it lowers the rate to: 0 by default. It makes no change of 10⁻⁸ or less.
    pub fn min_rate(self, min_rate: f64) -> Self {
        Self { min_rate, ..self }
    }

    /// Takes note of an epoch, and says whether the rate is to be lowered after it.
    fn observe(&mut self, epoch: &EpochReport) -> Result<bool> {
        let metrics = epoch.validation.as_ref().unwrap_or(&epoch.train);
        let absent = || invalid(format!("`ReduceOnPlateau` follows `{}`, but there is only: {metrics}", self.metric));
        let (value, seen) = (self.sign * metrics.get(&self.metric).ok_or_else(absent)?, &mut self.seen);
        if seen.validated != epoch.validation.is_some() {
            *seen = Seen { validated: !seen.validated, ..Seen::default() };
        }
        if value < seen.best.map_or(f64::INFINITY, |best| best - self.threshold * best.abs()) {
            (seen.best, seen.bad_epochs) = (Some(value), 0);
        } else {
            seen.bad_epochs += 1;
        }
        if seen.cooldown_left > 0 {
            (seen.cooldown_left, seen.bad_epochs) = (seen.cooldown_left - 1, 0);
        }
        let is_due = seen.bad_epochs > self.patience;
        if is_due {
            (seen.cooldown_left, seen.bad_epochs) = (self.cooldown, 0);
        }
        Ok(is_due)
    }
}

impl Callback for ReduceOnPlateau {
    fn on_start(&mut self, run: &Run) -> Result<()> {
        // The stored rate already has the changes that these epochs led to.
        self.seen = Seen::default();
        run.history().iter().try_for_each(|epoch| self.observe(epoch).map(drop))
    }

    fn on_epoch(&mut self, _: &Run, epoch: &EpochReport) -> Result<()> {
        if self.observe(epoch)? {
            no_grad(|| {
                let lower = (&self.rate * self.factor).maximum(self.min_rate);
                self.rate.assign((&self.rate - &lower).gt(LEAST_CHANGE).select(lower, &self.rate));
            });
        }
        Ok(())
    }
}
