//! A loss on one replica's part of a batch.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;

use hashbrown::{HashMap, HashSet};

use super::cross_entropy::CROSS_ENTROPY;
use super::reduction::Reduction;
use super::slicing::{SLICE, SPLIT};
use crate::eager::context::{Modes, Restore};
use crate::eager::observers::{Audience, Event, Observer, Registration, Role};
use crate::eager::{Effect, Input, Op, no_grad};
use crate::error::Result;
use crate::tensor::{DType, Tensor, TensorId};

/// Runs this thread's code as one replica's work on its rows of a batch, until it is dropped. The trainer uses it; so
/// can a loop of your own that shares a batch among replicas.
///
/// - Each component of a parallel device keeps its own gradient for a tensor from main memory, as a process would.
///   Elsewhere that gradient is the sum over the components.
/// - A cross-entropy of the rows' labels is a mean over those that count, and shards differ in how many those are. So
///   each such mean is listed with its count, and is 0 and not NaN if none counts.
#[must_use = "the shard ends as soon as this is dropped"]
pub struct Shard {
    counter: Registration<Counter>,
    _modes: Restore<Modes>,
}

/// What a loss did on a [`Shard`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tally {
    /// An f64 row for each mean over labels, of its value and its count, if there are any.
    pub means: Option<Tensor>,
    /// Which of those rows is the loss itself, if one is, whatever else is computed from it.
    pub row_of_loss: Option<usize>,
    /// `Mean` if the loss is the only such mean and nothing else uses it, and `Sum` if it is a loss's sum.
    pub reduction: Option<Reduction>,
    /// The ids of the variables that it may have changed.
    pub changed: Vec<TensorId>,
}

impl Shard {
    /// Starts on these tensors of a batch. `whole` is for a second run, once all shards' [`Tally::means`] are known. It
    /// has an f64 row for each mean: the value for the whole batch, which the mean then takes, and a factor for its
    /// gradient.
    pub fn enter(rows: &[Tensor], whole: Option<&Tensor>) -> Self {
        let given: Vec<_> = rows.iter().map(Tensor::id).collect();
        let state = RefCell::new(State { of_all_rows: given.iter().copied().collect(), ..State::default() });
        let counter = Registration::new(Role::Checker, |_| Counter { given, whole: whole.cloned(), state });
        Self { counter, _modes: Modes { per_replica: true, ..Modes::current() }.enter() }
    }

    /// Stops counting. Call it once the loss is known, and keep the shard for the backward pass.
    pub fn tally(&self, loss: &Tensor) -> Tally {
        self.counter.end();
        let State { means, rows, is_used, sums, changed, .. } = self.counter.observer.state.take();
        let row_of_loss = rows.get(&loss.id()).copied();
        let reduction = match row_of_loss {
            Some(_) if means.len() == 1 && !is_used => Some(Reduction::Mean),
            _ => sums.contains(&loss.id()).then_some(Reduction::Sum),
        };
        let means = (!means.is_empty()).then(|| no_grad(|| Tensor::stack(means.as_flattened(), 0).reshape([-1, 2])));
        Tally { means, row_of_loss, reduction, changed: changed.into_iter().collect() }
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Shard")
    }
}

/// A loss's mean, as `total / count` over these labels.
#[track_caller]
pub(super) fn mean_over_labels(total: Tensor, count: Tensor, labels: &Tensor, dtype: DType) -> Tensor {
    let pooled = with_counter(|counter| {
        let mean = || (&total / count.eq(0.0).select(1.0, &count)).rounded_to(dtype);
        counter.has_all_rows(labels).then(|| counter.pool(mean(), &count))
    });
    pooled.flatten().unwrap_or_else(|| (total / count).rounded_to(dtype))
}

/// A loss's result, noted if it is a sum.
pub(super) fn reduced(loss: Tensor, reduction: Reduction) -> Tensor {
    if reduction == Reduction::Sum {
        with_counter(|counter| counter.state.borrow_mut().sums.insert(loss.id()));
    }
    loss
}

fn with_counter<R>(use_it: impl FnOnce(&Counter) -> R) -> Option<R> {
    Audience::current()?.checkers().find_map(|checker| (checker as &dyn Any).downcast_ref()).map(use_it)
}

struct Counter {
    given: Vec<TensorId>,
    whole: Option<Tensor>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// What descends from the batch, other than through a choice of some of its rows.
    of_all_rows: HashSet<TensorId>,
    /// The value and the count of each mean in turn.
    means: Vec<[Tensor; 2]>,
    /// The row of what the loss was given for each, and of each checked copy of that.
    rows: HashMap<TensorId, usize>,
    /// Whether an op has taken any of those.
    is_used: bool,
    sums: HashSet<TensorId>,
    changed: HashSet<TensorId>,
}

impl Counter {
    fn has_all_rows(&self, labels: &Tensor) -> bool {
        self.state.borrow().of_all_rows.contains(&labels.id())
    }

    fn pool(&self, mean: Tensor, count: &Tensor) -> Tensor {
        let figures = no_grad(|| [mean.cast(DType::F64), count.cast(DType::F64)]);
        let index = self.state.borrow().means.len();
        let result = match self.whole.as_ref().filter(|whole| index < whole.shape()[0]) {
            Some(whole) => {
                let (own, row) = (mean.widened(), whole.at(index).cast(mean.dtype().widened()));
                ((&own - own.stop_gradient()) * row.at(1) + row.at(0)).into_dtype(mean.dtype())
            }
            None => mean,
        };
        let mut state = self.state.borrow_mut();
        state.means.push(figures);
        state.rows.insert(result.id(), index);
        result
    }
}

impl Observer for Counter {
    fn needs_input(&self, op: &'static Op, _: &[Input], _: usize) -> bool {
        *op == CROSS_ENTROPY
    }

    fn observe(&self, event: &Event) -> Result<()> {
        let (&Event { op, inputs, outputs, .. }, state) = (event, &mut *self.state.borrow_mut());
        let ids = || inputs.iter().map(|input| input.id());
        let chooses_rows = [&SLICE, &SPLIT].contains(&op)
            && self.given.contains(&inputs[0].id())
            && outputs.iter().any(|output| output.shape().first() != inputs[0].shape().first());
        if !chooses_rows && ids().any(|id| state.of_all_rows.contains(&id)) {
            state.of_all_rows.extend(outputs.iter().map(Tensor::id));
        }
        state.is_used |= ids().any(|id| state.rows.contains_key(&id));
        if let (Effect::Checks, Some(checked), [passed]) = (op.effect(), ids().next(), outputs) {
            if let Some(&row) = state.rows.get(&checked) {
                state.rows.insert(passed.id(), row);
            }
            if state.sums.contains(&checked) {
                state.sums.insert(passed.id());
            }
        }
        if !matches!(op.effect(), Effect::None | Effect::Reads | Effect::Checks) {
            state.changed.extend(ids());
        }
        if *op == CROSS_ENTROPY && Reduction::of(event.attrs)? == Reduction::Sum {
            state.sums.insert(outputs[0].id());
        }
        Ok(())
    }

    fn amend(&self, event: &Event) -> Result<Option<Vec<Tensor>>> {
        let is_mean = *event.op == CROSS_ENTROPY && Reduction::of(event.attrs)? == Reduction::Mean;
        if !is_mean || !self.has_all_rows(&event.inputs[1]) {
            return Ok(None);
        }
        let count = event.inputs[1].cast(DType::I64).ne(event.attrs.int("ignore_index")).sum(..);
        Ok(Some(vec![self.pool(count.eq(0).select(0.0, &event.outputs[0]), &count)]))
    }
}
