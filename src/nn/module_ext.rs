//! What can be done to any model as a whole.

use std::collections::{HashMap, HashSet};

use super::Summary;
use crate::{Code, DType, Error, Module, Result, Tensor, Variable, no_grad};

/// Methods for every [`Module`].
///
/// ```
/// use gradtape::nn::{Linear, Sequential};
/// use gradtape::prelude::*;
///
/// let rng = Rng::new(0);
/// let model = Sequential::new().layer(Linear::new(4, 8, &rng)).function(Tensor::tanh).layer(Linear::new(8, 2, &rng));
/// model.freeze("0")?;
/// assert_eq!(model.summary().trainable(), 18);
///
/// let average = model.deep_copy();
/// // After each step of training:
/// average.blend_toward(&model, 0.01);
/// # Ok::<(), gradtape::Error>(())
/// ```
pub trait ModuleExt: Module {
    /// Stops the training of the parameters that match `pattern`, and returns how many do.
    ///
    /// A pattern names a parameter or a module around it, and `*` stands for any run of characters: `blocks.0`,
    /// `*.bias`, `*`. A tied parameter matches by any of its names.
    ///
    /// # Errors
    /// `NotFound` if none matches.
    fn freeze(&self, pattern: &str) -> Result<usize> {
        set_trainable(self, pattern, false)
    }

    /// The opposite of [`freeze`](Self::freeze). [Buffers](Variable::buffer) stay as they are.
    ///
    /// # Errors
    /// `NotFound` if no parameter matches.
    fn unfreeze(&self, pattern: &str) -> Result<usize> {
        set_trainable(self, pattern, true)
    }

    /// A table of the variables, to print, with their totals.
    fn summary(&self) -> Summary {
        Summary::new(self.named_variables())
    }

    /// A copy with variables of its own, where `clone` would share them. Tied variables stay tied to each other.
    ///
    /// No memory is copied until one side is updated. Take it between steps, and another thread can use it while
    /// training goes on.
    fn deep_copy(&self) -> Self
    where
        Self: Clone,
    {
        let mut copy = self.clone();
        replace_variables(&mut copy, None);
        copy
    }

    /// The model with new variables in place of its own, where those that hold floats have this dtype.
    /// In a model of half floats, a [`BatchNorm`](super::BatchNorm)'s running statistics are f32.
    ///
    /// # Panics
    /// If `dtype` is not a float.
    #[must_use]
    #[track_caller]
    fn into_dtype(mut self, dtype: DType) -> Self
    where
        Self: Sized,
    {
        assert!(dtype.is_float(), "a model's weights must be floats, not {dtype}");
        replace_variables(&mut self, Some(dtype));
        self
    }

    /// Moves each variable this share of the way to its namesake in `other`, for target networks and weight averaging.
    /// A share of 1 copies exactly. Variables that do not hold floats are copied, unless the share is 0. Half floats are
    /// rounded at random, so that a small share still moves them on average.
    ///
    /// # Panics
    /// If the share is not from 0 to 1, or the two differ in their names or shapes. Nothing has then changed.
    #[track_caller]
    fn blend_toward(&self, other: &dyn Module, share: f64) {
        blend(&self.named_variables(), &other.named_variables(), share);
    }
}

impl<M: Module + ?Sized> ModuleExt for M {}

fn set_trainable(module: &(impl Module + ?Sized), pattern: &str, trainable: bool) -> Result<usize> {
    let mut matched = HashSet::new();
    for (_, variable) in module.variables_matching(pattern).iter().filter(|(_, variable)| !variable.is_buffer()) {
        variable.set_trainable(trainable);
        matched.insert(variable.id());
    }
    if matched.is_empty() {
        let names: Vec<_> = module.named_variables().into_iter().take(5).map(|(name, _)| name).collect();
        return Err(Error::new(Code::NotFound, format!("no parameter matches `{pattern}`; the names begin {names:?}")));
    }
    Ok(matched.len())
}

fn replace_variables(module: &mut dyn Module, float: Option<DType>) {
    let mut replacements = HashMap::new();
    module.visit_mut("", &mut |_, variable| {
        let replacement = replacements.entry(variable.id()).or_insert_with(|| {
            let dtype = float.filter(|_| variable.dtype().is_float()).unwrap_or(variable.dtype());
            let value = no_grad(|| variable.read().cast(variable.dtype_for(dtype)));
            let new = if variable.is_buffer() { Variable::buffer(value) } else { Variable::new(value) };
            let new = new.statistic(variable.is_statistic());
            new.set_lazy_rows(variable.has_lazy_rows());
            new.set_trainable(variable.is_trainable());
            variable.name().into_iter().fold(new, Variable::named)
        });
        *variable = replacement.clone();
    });
}

#[track_caller]
fn blend(ours: &[(String, Variable)], theirs: &[(String, Variable)], share: f64) {
    assert!((0.0..=1.0).contains(&share), "the share of a blend must be from 0 to 1, but is {share}");
    for index in 0..ours.len().max(theirs.len()) {
        let [a, b] = [ours, theirs].map(|side| side.get(index).map(|(name, variable)| (name, variable.shape())));
        let describe = |side: Option<_>| side.map_or("nothing".into(), |(name, shape)| format!("`{name}` {shape:?}"));
        assert!(a == b, "cannot blend models that differ: one has {} where the other has {}", describe(a), describe(b));
    }
    let mut seen = HashSet::new();
    for ((name, ours), (_, theirs)) in ours.iter().zip(theirs).filter(|((_, ours), _)| seen.insert(ours.id())) {
        no_grad(|| move_toward(ours, &theirs.read(), share, &format!("blend of {name}")));
    }
}

/// Moves a variable a share of the way to `goal`, and rounds once: a half float at random, seeded by `label`.
#[track_caller]
pub(super) fn move_toward(variable: &Variable, goal: &Tensor, share: f64, label: &str) {
    if share == 0.0 {
        return;
    }
    if share == 1.0 || !variable.dtype().is_differentiable() {
        return variable.assign(goal.cast(variable.dtype()));
    }
    let start = variable.read().widened();
    let goal = goal.clone().into_dtype(start.dtype());
    let step = (&goal - &start) * share;
    // Between infinities, or across the whole range, there is no finite step.
    let end = match step.is_known_finite() {
        true => step + start,
        false => step.is_finite().select(&step + &start, start * (1.0 - share) + goal * share),
    };
    variable.assign_rounded(end, label);
}
