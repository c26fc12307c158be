//! The training loop.

use std::io::{Write, stderr};

use super::best::Best;
use super::health::Health;
use super::metrics::{Totals, examples_in};
use super::position::Position;
use super::replicas::{Replicas, Spread};
use super::roundings::{restore_roundings, roundings_of};
use super::session::Session;
use super::{Callback, EpochReport, Metrics, Run, Trainer, invalid};
use crate::data::Loader;
use crate::{Code, Error, Result};

impl<const N: usize> Trainer<'_, N> {
    /// Trains, and returns a report of each epoch, those before a resumed checkpoint included.
    ///
    /// # Errors
    /// `InvalidArgument` if a loss or gradient is not finite. The weights, running statistics and random state are then
    /// as they were before that step, and the message names the op and line that are to blame. It is the same code if
    /// a weight, a buffer or the optimizer's state has overflowed, which is checked after each epoch and before each
    /// save, so that the last checkpoint stays good. Also any error of the data, the loss, a callback or a checkpoint,
    /// and `Aborted` if an op panics in a step on a device. A step that fails or panics has changed nothing.
    pub fn fit(&mut self, data: &Loader<N>) -> Result<Vec<EpochReport>> {
        require_batches(data, "training")?;
        self.validation.iter().try_for_each(|data| require_batches(data, "validation"))?;
        if self.step.model.trainable_variables().is_empty() {
            return Err(Error::new(Code::FailedPrecondition, "the model has nothing to train: all of it is frozen"));
        }
        let restores = self.early_stopping.as_ref().is_some_and(|rule| rule.restore_best);
        let mut session = Session {
            run: Run { batches: data.len().div_ceil(self.batches_per_step), ..Run::default() },
            best: restores.then(|| Best::new(self.step.model)),
            health: self.step.replicas.agree(Health::before_training(&self.whole_state().variables()))?,
            standing: Default::default(),
            saves: Default::default(),
            progress: None,
            trainer: self,
            data,
        };
        let _spread = session.start()?;
        session.train()?;
        Ok(session.run.position.history)
    }

    /// The mean loss and metrics over `data`, in [`Mode::Eval`](crate::nn::Mode::Eval).
    ///
    /// # Errors
    /// Those of the data and the loss, and `InvalidArgument` if there are no batches.
    pub fn evaluate(&self, data: &Loader<N>) -> Result<Metrics> {
        require_batches(data, "evaluation")?;
        let (mut totals, state) = (Totals::default(), self.forward_state().variables());
        let _spread = self.step.replicas.place(state.clone())?;
        for batch in data.epoch(0) {
            let batch = batch?;
            totals.add(&self.step.evaluate(&batch, &state)?.to_metrics(), examples_in(&batch));
        }
        Ok(totals.means())
    }
}

fn require_batches<const N: usize>(data: &Loader<N>, purpose: &str) -> Result<()> {
    if data.is_empty() { Err(invalid(format!("there is no {purpose} data: {data}"))) } else { Ok(()) }
}

impl<const N: usize> Session<'_, '_, N> {
    /// Resumes if there is a checkpoint, and brings every replica to the same state.
    fn start(&mut self) -> Result<Option<Spread>> {
        self.trainer.step.place_generator()?;
        let resumed = if self.replicas().leads() { self.resume() } else { Ok(()) };
        self.replicas().agree(resumed)?;
        let position = Position::decode(&self.replicas().share(&self.run.position.encode(), 0)?);
        self.run.position = position.ok_or_else(|| invalid("the ranks run different versions of gradtape"))?;
        self.run.resumed = self.replicas().any(vec![self.run.resumed])?[0];
        self.follow_the_leaders_best()?;
        self.follow_the_leaders_roundings()?;
        for notice in &self.run.notices {
            // A closed pipe is no reason to stop training.
            _ = writeln!(stderr(), "note: {notice}");
        }
        self.replicas().spread(self.checkpoint().variables())
    }

    /// Only the leader has read which frozen variables the checkpoint keeps for the best epoch.
    fn follow_the_leaders_best(&mut self) -> Result<()> {
        let Some(best) = &mut self.best else { return Ok(()) };
        let kept: Vec<_> = best.kept.0.iter().map(|(name, _)| name).collect();
        let kept = self.trainer.step.replicas.share(&serde_json::json!(kept).to_string(), 0)?;
        let kept: Vec<String> = serde_json::from_str(&kept).unwrap_or_default();
        best.follow(|name, _| kept.iter().any(|it| it == name));
        Ok(())
    }

    fn follow_the_leaders_roundings(&self) -> Result<()> {
        let variables = self.checkpoint().variables();
        let roundings = self.replicas().agree(roundings_of(&variables))?;
        let roundings = self.replicas().share(&serde_json::json!(roundings).to_string(), 0)?;
        restore_roundings(&variables, &serde_json::from_str(&roundings).unwrap_or_default());
        Ok(())
    }

    fn replicas(&self) -> &Replicas {
        &self.trainer.step.replicas
    }

    fn train(&mut self) -> Result<()> {
        let epochs = self.trainer.epochs.unwrap_or(if self.trainer.steps.is_some() { usize::MAX } else { 1 });
        let Position { steps, batch, history, .. } = &self.run.position;
        let left = epochs.saturating_sub(history.len()).saturating_mul(self.run.batches).saturating_sub(*batch);
        self.run.planned_steps = steps.saturating_add(left).min(self.trainer.steps.unwrap_or(usize::MAX));
        #[cfg(not(target_family = "wasm"))]
        if self.trainer.progress && self.replicas().leads() {
            self.progress = Some(Box::new(super::progress::Progress::new(&self.run)));
        }
        self.notify(|callback, run| callback.on_start(run))?;

        while self.run.history().len() < epochs && self.has_work()? {
            self.take_steps()?;
            self.check_health()?;
            if self.run.position.batch < self.run.batches {
                // Saved before the epoch is closed, so that a longer run can go on from the middle of it.
                self.save()?;
                if self.run.position.batch > 0 && !self.run.stop_asked.get() {
                    self.close_epoch()?;
                }
                break;
            }
            self.close_epoch()?;
            self.save()?;
        }
        if let (Ok(1..), Some(best)) = (self.best_epoch(), &self.best) {
            best.restore();
        }
        self.notify(|callback, run| callback.on_end(run))
    }

    /// Trains to the end of the epoch, or until it is time to stop.
    fn take_steps(&mut self) -> Result<()> {
        let epoch = self.run.history().len();
        let state = self.trainer.forward_state().variables();
        let allowed = self.run.planned_steps.saturating_sub(self.run.steps());
        let (done, per_step) = (self.run.position.batch, self.trainer.batches_per_step);
        let mut data = self.data.epoch_from(epoch, done.saturating_mul(per_step));
        for _ in 0..allowed.min(data.len().div_ceil(per_step)) {
            let position = &mut self.run.position;
            let place = |error: Error| {
                let (step, epoch, batch) = (position.steps + 1, epoch + 1, position.batch * per_step + 1);
                error.context(format_args!("step {step} (epoch {epoch}, batch {batch}) was not taken"))
            };
            let batches = data.by_ref().take(per_step).collect::<Result<Vec<_>>>().map_err(place)?;
            let report = self.trainer.step.take(batches.as_flattened(), &state).map_err(place)?;
            position.totals.add(&report.metrics, batches.iter().map(|batch| examples_in(batch)).sum());
            (position.steps, position.batch) = (position.steps + 1, position.batch + 1);

            self.notify(|callback, run| callback.on_step(run, &report))?;
            if self.run.stop_asked.get() {
                break;
            }
            let every = self.trainer.autosave.as_ref().and_then(|autosave| autosave.every_steps);
            if every.is_some_and(|every| self.run.steps().is_multiple_of(every)) {
                self.save()?;
            }
        }
        Ok(())
    }

    fn close_epoch(&mut self) -> Result<()> {
        let validation = self.trainer.validation.as_ref().map(|data| self.trainer.evaluate(data)).transpose();
        let validation = validation.map_err(|error| {
            // The epoch's steps are sound. The failure that led here is the one to report.
            _ = self.save();
            error.context("in validation")
        })?;
        let position = &mut self.run.position;
        let (epoch, train) = (position.history.len() + 1, std::mem::take(&mut position.totals).means());
        let report = EpochReport { epoch, steps: position.steps, train, validation };
        position.history.push(report.clone());
        position.batch = 0;
        if let (true, Some(best)) = (self.best_epoch()? == epoch, &mut self.best) {
            best.keep(epoch, |_| true);
        }
        self.notify(|callback, run| callback.on_epoch(run, &report))
    }

    fn best_epoch(&mut self) -> Result<usize> {
        let Some(rule) = &self.trainer.early_stopping else { return Ok(0) };
        rule.best_epoch(&mut self.standing, self.run.history())
    }

    /// Whether there are steps to take or an epoch to close, and no reason to stop.
    fn has_work(&mut self) -> Result<bool> {
        let rule = self.trainer.early_stopping.as_ref();
        let early = rule.map_or(Ok(false), |rule| rule.is_due(&mut self.standing, self.run.history()))?;
        let unfinished = self.run.steps() < self.run.planned_steps || self.run.position.batch > 0;
        Ok(unfinished && !early && !self.run.stop_asked.get())
    }

    fn notify(&mut self, tell: impl Fn(&mut dyn Callback, &Run) -> Result<()>) -> Result<()> {
        let _scope = self.replicas().scope();
        let shown = self.progress.iter_mut().try_for_each(|progress| tell(&mut **progress, &self.run));
        let told = shown.and_then(|()| self.trainer.callbacks.iter_mut().try_for_each(|it| tell(&mut **it, &self.run)));
        self.replicas().agree(told)?;
        self.best.iter_mut().for_each(Best::follow_thawed);
        self.run.stop_asked.set(self.replicas().any(vec![self.run.stop_asked.get()])?[0]);
        Ok(())
    }

    /// Not after each step, where it would be as costly as the update. A spoilt weight fails the next step anyway.
    fn check_health(&self) -> Result<()> {
        let _scope = self.replicas().scope();
        let checked = self.health.check(&self.trainer.whole_state().variables()).map_err(|error| {
            if error.code() != Code::InvalidArgument {
                return error;
            }
            let kept = self.saves.last_step.map(|step| format!(" The checkpoint of step {step} is kept."));
            let cure = "Look for huge values in the data, clip the gradients, or lower the learning rate.";
            invalid(format!("by step {}, {error}.{} {cure}", self.run.steps(), kept.unwrap_or_default()))
        });
        self.replicas().agree(checked)
    }

    fn save(&mut self) -> Result<()> {
        if self.replicas().any(vec![self.trainer.autosave.is_some()])?[0] {
            self.check_health()?;
        }
        let written = if self.replicas().leads() { self.write() } else { Ok(()) };
        self.replicas().agree(written)
    }
}
