//! One step of training, and what happens when it fails.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::accumulate::as_one;
use super::loss_scale::LossScale;
use super::outcome::Outcome;
use super::replicas::Replicas;
use super::shards::Job;
use super::{Loss, StepReport};
use crate::device::{Device, DeviceScope, Shard};
use crate::function::Traces;
use crate::nn::Mode;
use crate::optim::Optimizer;
use crate::{
    Code, DType, Error, GradientTape, Gradients, Module, NumericsGuard, OrNone, Result, Rng, Rollback, Tensor,
    Variable, autocast, no_grad,
};

pub(super) type Objective<'a> = Box<dyn Fn(&[Tensor], Mode) -> Result<Loss> + 'a>;

pub(super) struct Stepper<'a> {
    pub(super) model: &'a dyn Module,
    pub(super) optimizer: &'a dyn Optimizer,
    pub(super) objective: Objective<'a>,
    pub(super) transforms: Vec<Box<dyn Fn(Gradients) -> Result<Gradients> + 'a>>,
    /// How many tensors a batch has. A step may be given those of several, one after another.
    pub(super) batch_len: usize,
    pub(super) allow_unused: bool,
    pub(super) rng: Rng,
    pub(super) replicas: Replicas,
    /// `None` runs each step eagerly.
    pub(super) traces: Option<Traces<Outcome>>,
    /// The dtype of products, in mixed precision.
    pub(super) autocast: Option<DType>,
    pub(super) loss_scale: Option<LossScale>,
}

impl Stepper<'_> {
    /// Lets the batch, and the user's other tensors, mix with the weights.
    fn scope(&self, variables: &[(String, Variable)]) -> Option<DeviceScope> {
        self.replicas.scope().or_else(|| Some(accelerator(variables)?.scope()))
    }

    /// Keeps the trainer's own generator where a compiled step can change it without waiting.
    pub(super) fn place_generator(&self) -> Result<()> {
        let was_placed = || self.rng.named_variables().iter().any(|(_, state)| state.device().compiles());
        let home = accelerator(&self.model.named_variables()).or_else(|| was_placed().then(|| Device::cpu(0)));
        home.map_or(Ok(()), |home| home.place(&self.rng))
    }

    /// The whole step, in ops alone. It changes no weight unless the loss and every gradient are finite.
    fn run(&self, batch: &[Tensor], state: &[(String, Variable)]) -> Result<Outcome> {
        let outcome = self.in_precision(|| self.differentiate(batch, state))?;
        let gradients = self.accept(&outcome.loss, outcome.gradients)?;
        self.optimizer.step(&gradients);
        Ok(Outcome { gradients, ..outcome })
    }

    fn in_precision<R>(&self, body: impl FnOnce() -> R) -> R {
        match self.autocast {
            Some(dtype) => autocast(dtype, body),
            None => body(),
        }
    }

    fn traced(&self, arguments: &[&Tensor], work: &dyn Fn(&[Tensor]) -> Result<Outcome>) -> Result<Outcome> {
        match &self.traces {
            Some(traces) => traces.call(arguments, work),
            None => work(&arguments.iter().copied().cloned().collect::<Vec<_>>()),
        }
    }

    fn differentiate(&self, batches: &[Tensor], state: &[(String, Variable)]) -> Result<Outcome> {
        if batches.len() == self.batch_len {
            return self.differentiate_one(batches, state, false);
        }
        as_one(&Vec::from_iter(batches.chunks(self.batch_len)), &|batch| self.differentiate_one(batch, state, true))
    }

    fn differentiate_one(&self, batch: &[Tensor], state: &[(String, Variable)], is_part: bool) -> Result<Outcome> {
        let Some(group) = &self.replicas.group else {
            return self.differentiate_alone(batch, is_part.then(|| Shard::enter(batch, None)).as_ref());
        };
        let work = |rows: &[Tensor], whole: Option<&Tensor>| {
            let outcome = self.traced(&rows.iter().chain(whole).collect::<Vec<_>>(), &|arguments| {
                let (rows, whole) = arguments.split_at(batch.len());
                self.differentiate_alone(rows, Some(&Shard::enter(rows, whole.first())))
            })?;
            // Each replica checks its own shard, so that the error says where the fault is.
            outcome.loss.value.check_numerics("loss")?;
            check_gradients(&outcome.gradients).map(|()| outcome)
        };
        self.replicas.average(group, &Job { model: self.model, batch, state, is_training: true, work: &work })
    }

    fn differentiate_alone(&self, batch: &[Tensor], shard: Option<&Shard>) -> Result<Outcome> {
        let tape = GradientTape::new();
        let loss = (self.objective)(batch, Mode::Train(&self.rng))?;
        let tally = shard.map(|shard| shard.tally(&loss.value)).unwrap_or_default();
        let differentiate = |loss: &Tensor| match self.allow_unused {
            true => tape.gradient(loss, OrNone(self.model)),
            false => tape.gradient(loss, self.model),
        };
        let gradients = match &self.loss_scale {
            Some(scale) => scale.gradients(&loss.value, differentiate)?,
            None => differentiate(&loss.value)?,
        };
        Ok(Outcome { loss, gradients, tally })
    }

    /// The gradients for the optimizer, if the step is finite.
    fn accept(&self, loss: &Loss, mut gradients: Gradients) -> Result<Gradients> {
        loss.value.check_numerics("loss")?;
        // Before any transform too, since clipping would hide an infinity.
        check_gradients(&gradients)?;
        for transform in &self.transforms {
            gradients = transform(gradients)?;
            check_gradients(&gradients)?;
        }
        Ok(gradients)
    }

    /// Runs the step. If it fails or panics, it puts back all that it has changed: `state`, and the optimizer.
    pub(super) fn take(&self, batch: &[Tensor], state: &[(String, Variable)]) -> Result<StepReport> {
        let mut devices = state.iter().map(|(_, variable)| variable.device()).chain(batch.iter().map(Tensor::device));
        let on_devices = devices.any(|device| device != Device::cpu(0));
        // To hold a weight makes its update a copy. There is no need in main memory, where weights change only once
        // nothing can fail, nor for one compiled program, which changes all or none.
        let is_one_program = self.traces.is_some() && self.replicas.group.is_none() && accelerator(state).is_some();
        let holds_all = on_devices && !is_one_program;
        let of_optimizer = if holds_all { self.optimizer.named_variables() } else { Vec::new() };
        let held = state.iter().chain(&of_optimizer).map(|(_, variable)| variable);
        let rollback = Rollback::new(held.filter(|variable| holds_all || !variable.is_trainable()));

        let attempt = || {
            let _scope = self.scope(state);
            match self.replicas.group {
                // Replicas must talk to each other within the step, so only their own work is traced.
                Some(_) => self.run(batch, state),
                None => self.traced(&batch.iter().collect::<Vec<_>>(), &|batch| self.run(batch, state)),
            }
        };
        let attempt = || self.loss_scale.as_ref().map_or_else(attempt, |scale| scale.until_finite(&rollback, attempt));
        let report = |Outcome { loss, gradients, .. }| StepReport { metrics: loss.to_metrics(), gradients };
        let result = if holds_all {
            caught(|| attempt().map(report))
        } else {
            // The weights cannot be put back, so the step stands even if its loss cannot be read.
            match attempt() {
                Ok(outcome) => {
                    rollback.commit();
                    return Ok(report(outcome));
                }
                Err(error) => Err(error),
            }
        };
        let Err(error) = result else {
            rollback.commit();
            return result;
        };
        rollback.restore();
        let cause = (error.code() == Code::InvalidArgument).then(|| self.find_cause(batch, state)).flatten();
        let cause = cause.map_or(String::new(), |cause| format!("\n{cause}"));
        Err(Error::new(error.code(), format!("{}{cause}", without_own_line(&error))))
    }

    /// Where a value that is not finite came from.
    fn find_cause(&self, batch: &[Tensor], state: &[(String, Variable)]) -> Option<String> {
        let _scope = self.scope(state);
        // The guard blames ops, and so is silent about values that were bad from the start.
        let given = batch
            .iter()
            .enumerate()
            .map(|(index, tensor)| (format!("batch[{}]", index % self.batch_len), tensor.clone()));
        let mut given = given.chain(state.iter().map(|(name, variable)| (name.clone(), variable.read())));
        let bad_input = given.find_map(|(label, tensor)| tensor.check_numerics(&label).err());

        let _unscaled = self.loss_scale.as_ref().map(LossScale::set_aside);
        let guard = NumericsGuard::new();
        // The failure is known. Only what the guard sees on the way to it is new.
        _ = self
            .in_precision(|| self.differentiate(batch, state))
            .and_then(|outcome| self.accept(&outcome.loss, outcome.gradients));
        let causes = bad_input.map(|error| format!("before the step, {}", without_own_line(&error)));
        causes.into_iter().chain(guard.finish().err().map(|error| error.to_string())).reduce(|a, b| a + "\n" + &b)
    }

    pub(super) fn evaluate(&self, batch: &[Tensor], state: &[(String, Variable)]) -> Result<Loss> {
        let evaluate = |batch: &[Tensor]| no_grad(|| self.in_precision(|| (self.objective)(batch, Mode::Eval)));
        let _scope = self.scope(&self.model.named_variables());
        let Some(group) = &self.replicas.group else { return evaluate(batch) };
        let work = |rows: &[Tensor], whole: Option<&Tensor>| {
            let shard = Shard::enter(rows, whole);
            evaluate(rows).map(|loss| Outcome {
                tally: shard.tally(&loss.value),
                loss,
                gradients: Gradients::default(),
            })
        };
        Ok(self
            .replicas
            .average(group, &Job { model: self.model, batch, state, is_training: false, work: &work })?
            .loss)
    }
}

/// A typed method panics if its device fails, which is no bug of the caller's.
fn caught<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| match payload.downcast::<String>() {
        Ok(message) => Err(Error::new(Code::Aborted, *message)),
        Err(payload) => resume_unwind(payload),
    })
}

/// The device that holds all the weights among these, if it is one that compiles.
fn accelerator(variables: &[(String, Variable)]) -> Option<Device> {
    let mut devices = variables.iter().filter(|(_, variable)| !variable.is_buffer()).map(|(_, weight)| weight.device());
    let first = devices.next().filter(Device::compiles)?;
    devices.all(|device| device == first).then_some(first)
}

fn check_gradients(gradients: &Gradients) -> Result<()> {
    gradients
        .iter()
        .try_for_each(|(name, _, gradient)| gradient.check_numerics(&format!("gradient of {name}")).map(drop))
}

/// A line of this file would only send the user to the wrong place.
fn without_own_line(error: &Error) -> &str {
    error.message().split_once(concat!(", at ", file!())).map_or(error.message(), |(message, _)| message)
}
