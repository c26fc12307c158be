//! Checkpoints: the variables of a model and of what trains it, in one safetensors file.

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};

use super::base::{Base, is_frozen};
use super::contents::{Contents, is_checkpoint};
use super::invalid;
use super::roundings::{restore_roundings, roundings_of};
use crate::io::{LoadOptions, Metadata, TensorFile, cast_in_range, write_safetensors};
use crate::{Code, DType, Error, Module, Result, State, Variable, no_grad};

/// Saves and loads a model, together with any other named parts, such as an optimizer and a generator.
///
/// The model's variables keep their own names, as in PyTorch's `state_dict`, and each other part's start with its
/// name. A tied variable is stored once.
///
/// ```
/// use gradtape::{nn::Linear, optim::Adam, prelude::*, train::Checkpoint};
///
/// let rng = Rng::new(0);
/// let model = Linear::new(4, 2, &rng);
/// let optimizer = Adam::new(&model, 1e-3);
/// let checkpoint = Checkpoint::new(&model).with("optimizer", &optimizer).with("rng", &rng);
/// checkpoint.clone().note("epoch", 3).save("mem://run.safetensors")?;
/// assert_eq!(checkpoint.load("mem://run.safetensors")?["epoch"], "3");
///
/// // Parts that are not asked for are passed over.
/// Checkpoint::new(&Linear::new(4, 2, &rng)).load("mem://run.safetensors")?;
/// # Ok::<(), gradtape::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Checkpoint<'a> {
    model: &'a dyn Module,
    parts: Vec<(String, &'a dyn Module)>,
    notes: Metadata,
    trainable_only: bool,
    allow_other_base: bool,
    dtype: Option<DType>,
}

impl<'a> Checkpoint<'a> {
    /// A checkpoint of the model alone.
    pub fn new(model: &'a dyn Module) -> Self {
        let (parts, notes) = (Vec::new(), Metadata::new());
        Self { model, parts, notes, trainable_only: false, allow_other_base: false, dtype: None }
    }

    /// Adds a part. An optimizer brings its moments, its learning rate and its place in its schedule.
    ///
    /// # Panics
    /// If the name is empty or is another part's.
    #[track_caller]
    pub fn with(mut self, name: impl Into<String>, part: &'a dyn Module) -> Self {
        let name = name.into();
        assert!(!name.is_empty() && !self.has_part(&name), "a checkpoint's part needs a name of its own, not {name:?}");
        self.parts.push((name, part));
        self
    }

    /// Adds text to be saved, such as the place in the data. Loading returns it.
    pub fn note(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.notes.insert(key.into(), value.to_string());
        self
    }

    /// Leaves the model's frozen parameters out when saving, and does not miss them when loading, as suits LoRA.
    /// [Buffers](Variable::buffer) are still saved, since training changes them. So is a frozen parameter that the
    /// checkpoint being replaced holds, since it may have been trained before it was frozen.
    pub fn trainable_only(self, trainable_only: bool) -> Self {
        Self { trainable_only, ..self }
    }

    /// Whether training may go on from frozen parameters other than those that [`trainable_only`](Self::trainable_only)
    /// left out. By default that is an error when other parts are loaded with the model. A model alone takes any.
    pub fn allow_other_base(self, allow_other_base: bool) -> Self {
        Self { allow_other_base, ..self }
    }

    /// Saves the model's floats in this dtype. To load them into a model of another, see [`LoadOptions::cast`].
    ///
    /// # Panics
    /// If `dtype` is not a float.
    #[track_caller]
    pub fn save_as(self, dtype: DType) -> Self {
        assert!(dtype.is_float(), "weights must be saved as floats, not {dtype}");
        Self { dtype: Some(dtype), ..self }
    }

    /// Writes a temporary file, syncs it and renames it, so that `path` always holds a whole checkpoint.
    ///
    /// # Errors
    /// `OutOfRange` if a value is too large for the dtype of [`save_as`](Self::save_as), and those of the file system,
    /// such as `ResourceExhausted` for a full disk. Any earlier file is then untouched.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let base = match self.trainable_only {
            true => Base::of(self.model, TensorFile::open(path).ok().filter(is_checkpoint).as_ref()),
            false => Base::default(),
        };
        self.save_without(base, path)
    }

    /// Leaves out those of `base` that are frozen.
    pub(super) fn save_without(&self, mut base: Base, path: &Path) -> Result<()> {
        let (of_model, mut seen) = (self.model.named_variables(), HashSet::new());
        for (name, variable) in &of_model {
            if base.contains(name) && is_frozen(variable) {
                seen.insert(variable.id());
            } else {
                base.0.remove(name);
            }
        }
        let mut tensors = Vec::new();
        for (index, (name, variable)) in self.variables().into_iter().enumerate() {
            if seen.insert(variable.id()) {
                let mut value = no_grad(|| variable.read());
                if let Some(dtype) = self.dtype.filter(|_| index < of_model.len() && variable.dtype().is_float()) {
                    let refuse = |error: Error| error.context(format_args!("{}: cannot save `{name}`", path.display()));
                    value = cast_in_range(&value, dtype).map_err(refuse)?;
                }
                tensors.push((name, value));
            }
        }
        let parts = self.parts.iter().map(|part| part.0.clone()).collect();
        let contents = Contents { parts, base, roundings: roundings_of(&self.variables())?, notes: self.notes.clone() };
        write_safetensors(path, tensors, &contents.into_metadata())
    }

    /// Assigns every variable from a checkpoint, or from plain weights such as PyTorch's, and returns the notes.
    ///
    /// # Errors
    /// `InvalidArgument`, listing every name that is missing or unexpected, or has another shape or dtype. `DataLoss`
    /// for a truncated or corrupt file, and `Unimplemented` for one of a later version. `FailedPrecondition` as
    /// [`allow_other_base`](Self::allow_other_base) says. Nothing has then changed.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        self.load_with(path, LoadOptions::new())
    }

    /// [`load`](Self::load) with options, which can allow missing names, cast and rename.
    ///
    /// # Errors
    /// As for `load`.
    pub fn load_with(&self, path: impl AsRef<Path>, options: LoadOptions<'_>) -> Result<Metadata> {
        let file = TensorFile::open(&path)?;
        let contents = Contents::of(&file).map_err(|error| error.context(path.as_ref().display()))?;
        self.load_file(&file, &contents, options)?;
        Ok(contents.notes)
    }

    pub(super) fn load_file(&self, file: &TensorFile, contents: &Contents, mut options: LoadOptions<'_>) -> Result<()> {
        for part in contents.parts.iter().filter(|part| !self.has_part(part)) {
            options = options.allow_unexpected(format!("{part}.*"));
        }
        if self.trainable_only {
            options = self.left_out(&contents.base)?.into_iter().fold(options, LoadOptions::allow_missing);
        }
        let (variables, mut names) = (self.variables(), HashSet::new());
        if let Some((name, _)) = variables.iter().find(|(name, _)| !names.insert(name)) {
            return Err(invalid(format!("`{name}` names two variables: give the checkpoint's part another name")));
        }
        let variables = Variables(variables);
        file.load_into(&variables, &options)?;
        restore_roundings(&variables.0, &contents.roundings);
        Ok(())
    }

    /// The names that may be missing: the frozen ones, and those of `base` that have been thawed but not yet changed.
    fn left_out(&self, base: &Base) -> Result<Vec<String>> {
        let (mut variables, unchanged) = (self.model.named_variables(), base.unchanged_in(self.model));
        variables.retain(|(name, variable)| is_frozen(variable) || unchanged.contains(name));
        let names: Vec<_> = variables.into_iter().map(|(name, _)| name).collect();
        let changed: Vec<_> = names.iter().filter(|name| base.contains(name) && !unchanged.contains(name)).collect();
        if changed.is_empty() || self.parts.is_empty() || self.allow_other_base {
            return Ok(names);
        }
        let message = format!(
            "`trainable_only` left out frozen parameters whose values then were not those that they have now: \
             {changed:?}. Load those values first or, if the change is meant, set `allow_other_base`"
        );
        Err(Error::new(Code::FailedPrecondition, message))
    }

    pub(super) fn has_part(&self, name: &str) -> bool {
        self.parts.iter().any(|part| part.0 == name)
    }

    /// Those of the model, and then those of each part.
    pub(super) fn variables(&self) -> Vec<(String, Variable)> {
        let mut found = self.model.named_variables();
        for (prefix, part) in &self.parts {
            part.visit(prefix, &mut |name, variable| found.push((name.to_owned(), variable.clone())));
        }
        found
    }
}

impl fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self.parts.iter().map(|part| &part.0).collect();
        f.debug_struct("Checkpoint").field("parts", &parts).field("notes", &self.notes).finish_non_exhaustive()
    }
}

/// Variables under names of any form.
pub(super) struct Variables(pub(super) Vec<(String, Variable)>);

impl Module for Variables {
    fn visit(&self, prefix: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
        self.0.iter().for_each(|(name, variable)| variable.visit_as(prefix, name, visitor));
    }

    fn visit_mut(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
        self.0.iter_mut().for_each(|(name, variable)| variable.visit_mut_as(prefix, name, visitor));
    }
}

/// Where and how often a [`Trainer`](super::Trainer) saves. A path converts into it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Autosave {
    pub(super) path: PathBuf,
    pub(super) every_steps: Option<usize>,
    pub(super) trainable_only: bool,
    pub(super) allow_other_base: bool,
    pub(super) override_learning_rate: bool,
}

impl Autosave {
    /// Saves to this file at the start, after each epoch, and when training stops.
    pub fn new(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref().to_owned();
        Self { path, every_steps: None, trainable_only: false, allow_other_base: false, override_learning_rate: false }
    }

    /// Also saves each time that this many more steps are done.
    ///
    /// # Panics
    /// If it is 0.
    #[track_caller]
    pub fn every_steps(self, steps: usize) -> Self {
        assert!(steps > 0, "there must be at least 1 step between checkpoints");
        Self { every_steps: Some(steps), ..self }
    }

    /// Leaves out the parameters that have been frozen and unchanged since the run began. See
    /// [`Checkpoint::trainable_only`].
    pub fn trainable_only(self, trainable_only: bool) -> Self {
        Self { trainable_only, ..self }
    }

    /// See [`Checkpoint::allow_other_base`].
    pub fn allow_other_base(self, allow_other_base: bool) -> Self {
        Self { allow_other_base, ..self }
    }

    /// Whether a resumed run takes the learning rate that its optimizer was given. By default it takes the stored one,
    /// which a callback may have changed, and says so if they differ.
    pub fn override_learning_rate(self, override_learning_rate: bool) -> Self {
        Self { override_learning_rate, ..self }
    }
}

impl<P: AsRef<Path>> From<P> for Autosave {
    fn from(path: P) -> Self {
        Self::new(path)
    }
}
