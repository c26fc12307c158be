//! The trainer's options. The loop itself is in `fit.rs`.

use std::fmt;

use super::callback::{OnEpoch, OnStep};
use super::loss_scale::LossScale;
use super::step::Stepper;
use super::{Autosave, Callback, Checkpoint, EarlyStopping, EpochReport, IntoLoss, Run, StepReport};
use crate::data::Loader;
use crate::device::ReplicaGroup;
use crate::nn::Mode;
use crate::optim::{Optimizer, clip_by_global_norm};
use crate::{DType, Fallible, Gradients, Module, Rng, Tensor};

pub(super) const LOSS_SCALE: &str = "trainer.loss_scale";

/// Trains a model on batches of `N` tensors. See the [module](super) for an example.
#[must_use = "call `fit` to train"]
pub struct Trainer<'a, const N: usize> {
    pub(super) step: Stepper<'a>,
    /// The model and the user's other state.
    pub(super) state: Checkpoint<'a>,
    pub(super) epochs: Option<usize>,
    pub(super) steps: Option<usize>,
    pub(super) batches_per_step: usize,
    pub(super) validation: Option<Loader<N>>,
    pub(super) early_stopping: Option<EarlyStopping>,
    pub(super) autosave: Option<Autosave>,
    pub(super) callbacks: Vec<Box<dyn Callback + 'a>>,
    #[cfg_attr(target_family = "wasm", allow(dead_code))]
    pub(super) progress: bool,
}

impl<'a, const N: usize> Trainer<'a, N> {
    /// A trainer that minimises what `loss` returns for a batch. Pass the mode on to the model, as validation uses the
    /// same closure.
    pub fn new<L: IntoLoss>(
        model: &'a dyn Module,
        optimizer: &'a dyn Optimizer,
        loss: impl Fn(&[Tensor; N], Mode) -> L + 'a,
    ) -> Self {
        let objective = Box::new(move |batch: &[Tensor], mode: Mode<'_>| {
            loss(batch.try_into().expect("a batch has N tensors"), mode).into_loss()?.validated()
        });
        // Not `Rng::new(0)` itself, whose draws the model's first weights most likely are.
        let rng = Rng::new(0).split();
        Self {
            step: Stepper {
                model,
                optimizer,
                objective,
                transforms: Vec::new(),
                batch_len: N,
                allow_unused: false,
                rng,
                replicas: Default::default(),
                traces: None,
                autocast: None,
                loss_scale: None,
            },
            state: Checkpoint::new(model),
            epochs: None,
            steps: None,
            batches_per_step: 1,
            validation: None,
            early_stopping: None,
            autosave: None,
            callbacks: Vec::new(),
            progress: true,
        }
    }

    /// How many passes over the data to make in all. With neither this nor [`steps`](Self::steps), it is 1.
    pub fn epochs(self, epochs: usize) -> Self {
        Self { epochs: Some(epochs), ..self }
    }

    /// How many steps to take in all, at most. An epoch that this cuts short is still validated and reported.
    pub fn steps(self, steps: usize) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Takes each step from this many batches, with the memory of one. An epoch's last step may have fewer.
    ///
    /// It trains as on one large batch if the loss is a mean over the rows, a cross-entropy that ignores some labels, or
    /// a [sum](super::Loss::sum). Any other loss is averaged by the batches' numbers of rows.
    ///
    /// # Panics
    /// If it is 0.
    #[track_caller]
    pub fn accumulate(self, batches: usize) -> Self {
        assert!(batches > 0, "a step needs at least one batch");
        Self { batches_per_step: batches, ..self }
    }

    /// Evaluates on this data after each epoch.
    pub fn validate(self, data: &Loader<N>) -> Self {
        Self { validation: Some(data.clone()), ..self }
    }

    /// Stops when a metric no longer improves.
    pub fn early_stopping(self, rule: EarlyStopping) -> Self {
        Self { early_stopping: Some(rule), ..self }
    }

    /// Saves checkpoints to a path, or as an [`Autosave`] says. If the file exists, training resumes from it.
    ///
    /// On the same machine and number of threads, a resumed run ends with the same bits as an unbroken one.
    pub fn checkpoint(self, autosave: impl Into<Autosave>) -> Self {
        Self { autosave: Some(autosave.into()), ..self }
    }

    /// Adds other state to checkpoints, such as an average of the weights. A failed step puts back those of its
    /// variables that are not trainable.
    ///
    /// # Panics
    /// If the name is empty or taken.
    #[track_caller]
    pub fn with_state(self, name: impl Into<String>, state: &'a dyn Module) -> Self {
        Self { state: self.state.with(name, state), ..self }
    }

    /// Seeds the generator in [`Mode::Train`]. It is 0 by default.
    pub fn seed(mut self, seed: u64) -> Self {
        self.step.rng = Rng::new(seed).split();
        self
    }

    /// Scales the gradients down whenever their global norm is above `max_norm`.
    pub fn clip_norm(self, max_norm: f64) -> Self {
        self.map_gradients(move |gradients| clip_by_global_norm(gradients, max_norm))
    }

    /// Passes the gradients through `transform` on their way to the optimizer. Calls add up.
    pub fn map_gradients<R: Fallible<Gradients>>(mut self, transform: impl Fn(Gradients) -> R + 'a) -> Self {
        self.step.transforms.push(Box::new(move |gradients| transform(gradients).into_result()));
        self
    }

    /// Whether a step skips a trainable parameter that its loss does not depend on. By default that is an error.
    pub fn allow_unused(mut self, allow: bool) -> Self {
        self.step.allow_unused = allow;
        self
    }

    /// Shares each batch, along its first axis, among a parallel device's components or an MPI job's processes.
    ///
    /// They start from rank 0's weights and average their gradients, so a loss trains as it would in one process if it is
    /// a mean over rows or labels, or a [sum](super::Loss::sum). A step that fails on any replica fails on all. Rank 0 alone shows progress, and writes and
    /// reads checkpoints. Every process must have the same data and options, and call `fit` or `evaluate` together.
    pub fn replicas(mut self, group: &ReplicaGroup) -> Self {
        self.step.replicas.group = Some(group.clone());
        self
    }

    /// Traces the step once for each shape of batch, as [`function`](crate::function::function) does, and then runs its
    /// graph. The loss's closure may then not read a tensor's value, and what changes between steps must be a variable.
    pub fn traced(mut self) -> Self {
        self.step.traces = Some(Default::default());
        self
    }

    /// Runs the loss's closure within [`autocast`](crate::autocast), in training and in validation.
    ///
    /// With f16 the loss is also scaled, so that small gradients do not vanish. A step whose gradients overflow is taken
    /// again at a smaller scale, so no batch is lost. Transforms and callbacks see the gradients unscaled.
    ///
    /// # Panics
    /// Unless `dtype` is f16, bf16 or f32.
    #[track_caller]
    pub fn autocast(mut self, dtype: DType) -> Self {
        self.step.autocast = Some(crate::autocast(dtype, || dtype));
        self.step.loss_scale = (dtype == DType::F16).then(LossScale::new);
        self
    }

    /// Whether to show progress on standard error, as by default: a bar on a terminal, and plain lines anywhere else.
    pub fn progress(self, progress: bool) -> Self {
        Self { progress, ..self }
    }

    /// Adds a callback. They run in the order in which they were added, and before any checkpoint is saved.
    pub fn callback(mut self, callback: impl Callback + 'a) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Adds a closure as [`Callback::on_step`].
    pub fn on_step<R: Fallible<()>>(self, mut hook: impl FnMut(&Run, &StepReport) -> R + 'a) -> Self {
        self.callback(OnStep(move |run: &Run, step: &StepReport| hook(run, step).into_result()))
    }

    /// Adds a closure as [`Callback::on_epoch`].
    pub fn on_epoch<R: Fallible<()>>(self, mut hook: impl FnMut(&Run, &EpochReport) -> R + 'a) -> Self {
        self.callback(OnEpoch(move |run: &Run, epoch: &EpochReport| hook(run, epoch).into_result()))
    }

    /// All that a forward pass can change.
    pub(super) fn forward_state(&self) -> Checkpoint<'_> {
        self.state.clone().with("trainer.rng", &self.step.rng)
    }

    /// All that a step can change.
    pub(super) fn whole_state(&self) -> Checkpoint<'_> {
        let state = self.forward_state().with("trainer.optimizer", self.step.optimizer);
        match &self.step.loss_scale {
            Some(scale) => state.with(LOSS_SCALE, scale),
            None => state,
        }
    }
}

impl<const N: usize> fmt::Debug for Trainer<'_, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Trainer");
        fields.field("epochs", &self.epochs).field("steps", &self.steps).field("validation", &self.validation);
        fields.field("early_stopping", &self.early_stopping).field("autosave", &self.autosave).finish_non_exhaustive()
    }
}
