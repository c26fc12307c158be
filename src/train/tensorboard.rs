//! Training curves for TensorBoard.

use std::path::Path;

use super::{Callback, EpochReport, Metrics, Run, StepReport};
use crate::io::EventWriter;
use crate::{DType, Result};

/// A [`Callback`] that logs losses, metrics and gradient norms, against the count of steps.
///
/// | tag | value |
/// |---|---|
/// | `train/loss`, `train/METRIC` | of one batch |
/// | `gradient_norm`, `gradient_norm/VARIABLE` | the L2 norm of all the gradients, and of each, after any clipping |
/// | `train_epoch/..`, `validation/..` | the means of an epoch |
///
/// ```
/// # use gradtape::data::{Loader, TensorDataset};
/// # use gradtape::{nn::Linear, optim::Adam, prelude::*};
/// use gradtape::train::{TensorBoard, Trainer};
///
/// # let model = Linear::new(2, 1, &Rng::new(0));
/// # let optimizer = Adam::new(&model, 0.1);
/// # let data = Loader::new(TensorDataset::new([Tensor::ones([4, 2], DType::F32)])?, 2);
/// Trainer::new(&model, &optimizer, |[x], _| model.forward(x).mean(..))
///     .callback(TensorBoard::create("mem://runs/first")?.every(10))
///     .fit(&data)?;
/// # Ok::<(), gradtape::Error>(())
/// ```
#[derive(Debug)]
pub struct TensorBoard {
    log: EventWriter,
    every: usize,
}

impl TensorBoard {
    /// Logs each step to `folder`, which TensorBoard shows as one run.
    ///
    /// # Errors
    /// As [`EventWriter::create`].
    pub fn create(folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { log: EventWriter::create(folder)?, every: 1 })
    }

    /// Logs only the steps whose count is a multiple of `steps`, or none for 0. Epochs are always logged.
    #[must_use]
    pub fn every(self, steps: usize) -> Self {
        Self { every: steps, ..self }
    }

    fn log_metrics(&mut self, group: &str, metrics: &Metrics, step: u64) -> Result<()> {
        metrics.iter().try_for_each(|(name, value)| self.log.scalar(&format!("{group}/{name}"), value, step))
    }
}

impl Callback for TensorBoard {
    fn on_start(&mut self, run: &Run) -> Result<()> {
        if run.is_resumed() { self.log.resume_at(run.steps() as u64 + 1) } else { Ok(()) }
    }

    fn on_step(&mut self, run: &Run, report: &StepReport) -> Result<()> {
        if !run.steps().is_multiple_of(self.every) {
            return Ok(());
        }
        let step = run.steps() as u64;
        self.log_metrics("train", &report.metrics, step)?;
        let mut total = 0.0;
        for (name, _, gradient) in report.gradients.iter() {
            // The norm of half floats can be too large for one.
            let norm: f64 = gradient.widened().norm(2.0, ..).cast(DType::F64).item();
            self.log.scalar(&format!("gradient_norm/{name}"), norm, step)?;
            total = norm.hypot(total);
        }
        self.log.scalar("gradient_norm", total, step)
    }

    fn on_epoch(&mut self, _: &Run, epoch: &EpochReport) -> Result<()> {
        let step = epoch.steps as u64;
        self.log_metrics("train_epoch", &epoch.train, step)?;
        epoch.validation.iter().try_for_each(|metrics| self.log_metrics("validation", metrics, step))
    }

    fn on_end(&mut self, _: &Run) -> Result<()> {
        self.log.sync()
    }
}
