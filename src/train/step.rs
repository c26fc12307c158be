//! One step of training, and what happens when it fails.

use super::Loss;
use super::replicas::Replicas;
use crate::device::{Device, DeviceScope};
use crate::function::Traces;
use crate::nn::Mode;
use crate::optim::Optimizer;
use crate::{
    Code, Error, GradientTape, Gradients, Module, NumericsGuard, OrNone, Result, Rng, Tensor, Variable, no_grad,
};

pub(super) type Objective<'a> = Box<dyn Fn(&[Tensor], Mode) -> Result<Loss> + 'a>;
type Outcome = (Loss, Gradients);

pub(super) struct Step<'a> {
    pub(super) model: &'a dyn Module,
    pub(super) optimizer: &'a dyn Optimizer,
    pub(super) objective: Objective<'a>,
    pub(super) transforms: Vec<Box<dyn Fn(Gradients) -> Result<Gradients> + 'a>>,
    pub(super) allow_unused: bool,
    pub(super) rng: Rng,
    pub(super) replicas: Replicas,
    /// `None` runs each step eagerly.
    pub(super) traces: Option<Traces<Outcome>>,
}

impl Step<'_> {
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
    fn run(&self, batch: &[Tensor]) -> Result<Outcome> {
        let (loss, gradients) = self.differentiate(batch)?;
        let gradients = self.accept(&loss, gradients)?;
        self.optimizer.step(&gradients);
        Ok((loss, gradients))
    }

    fn traced(&self, work: fn(&Self, &[Tensor]) -> Result<Outcome>, batch: &[Tensor]) -> Result<Outcome> {
        let Some(traces) = &self.traces else { return work(self, batch) };
        traces.call(&batch.iter().collect::<Vec<_>>(), &|batch| work(self, batch))
    }

    fn differentiate(&self, batch: &[Tensor]) -> Result<Outcome> {
        let Some(group) = &self.replicas.group else { return self.differentiate_alone(batch) };
        // Each replica checks its own shard, so that the error says where the fault is.
        self.replicas.average(group, self.model, batch, Some(&self.rng), &|shard| {
            let (loss, gradients) = self.traced(Self::differentiate_alone, shard)?;
            loss.value.check_numerics("loss")?;
            check_gradients(&gradients).map(|()| (loss, gradients))
        })
    }

    fn differentiate_alone(&self, batch: &[Tensor]) -> Result<Outcome> {
        let tape = GradientTape::new();
        let loss = (self.objective)(batch, Mode::Train(&self.rng))?;
        let gradients = match self.allow_unused {
            true => tape.gradient(&loss.value, OrNone(self.model))?,
            false => tape.gradient(&loss.value, self.model)?,
        };
        Ok((loss, gradients))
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

    /// Runs the step. If it fails, it puts back all of `state` that the forward pass may have changed.
    pub(super) fn take(&self, batch: &[Tensor], state: &[(String, Variable)]) -> Result<Outcome> {
        let _scope = self.scope(state);
        // Weights change only once nothing can fail, and to hold a read of one would make its update a copy.
        let changeable = state.iter().map(|(_, variable)| variable).filter(|variable| !variable.is_trainable());
        let before: Vec<_> = changeable.map(|variable| (variable, variable.read())).collect();
        let put_back = || before.iter().for_each(|(variable, value)| variable.assign(value));
        // Replicas must talk to each other within the step, so only their own work is traced.
        let outcome = if self.replicas.group.is_some() { self.run(batch) } else { self.traced(Self::run, batch) };
        outcome.map_err(|error| {
            put_back();
            let cause = (error.code() == Code::InvalidArgument).then(|| self.find_cause(batch, state)).flatten();
            put_back();
            let cause = cause.map_or(String::new(), |cause| format!("\n{cause}"));
            Error::new(error.code(), format!("{}{cause}", without_own_line(&error)))
        })
    }

    /// Where a value that is not finite came from.
    fn find_cause(&self, batch: &[Tensor], state: &[(String, Variable)]) -> Option<String> {
        // The guard blames ops, and so is silent about values that were bad from the start.
        let given = batch.iter().enumerate().map(|(index, tensor)| (format!("batch[{index}]"), tensor.clone()));
        let mut given = given.chain(state.iter().map(|(name, variable)| (name.clone(), variable.read())));
        let bad_input = given.find_map(|(label, tensor)| tensor.check_numerics(&label).err());

        let guard = NumericsGuard::new();
        // The failure is known. Only what the guard sees on the way to it is new.
        _ = self.differentiate(batch).and_then(|(loss, gradients)| self.accept(&loss, gradients));
        let causes = bad_input.map(|error| format!("before the step, {}", without_own_line(&error)));
        causes.into_iter().chain(guard.finish().err().map(|error| error.to_string())).reduce(|a, b| a + "\n" + &b)
    }

    pub(super) fn evaluate(&self, batch: &[Tensor]) -> Result<Loss> {
        let evaluate = |batch: &[Tensor]| no_grad(|| (self.objective)(batch, Mode::Eval));
        let _scope = self.scope(&self.model.named_variables());
        let Some(group) = &self.replicas.group else { return evaluate(batch) };
        Ok(self
            .replicas
            .average(group, self.model, batch, None, &|shard| Ok((evaluate(shard)?, Gradients::default())))?
            .0)
    }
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
