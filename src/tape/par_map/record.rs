//! The tape of one item, which watches whatever the caller's tapes might be tracking.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::eager::observers::{Event, Observer, Registration, Role};
use crate::eager::{Input, Line, Op};
use crate::error::Result;
use crate::gradients::GradientRegistry;
use crate::state::Variable;
use crate::tape::history::{History, Record};
use crate::tape::slots::Standing;
use crate::tensor::{Tensor, TensorId, thread_number};

/// What comes back from an item. A tensor that its tape tracks comes with its slot.
#[derive(Default)]
pub(super) struct Finished {
    pub(super) results: Vec<(Tensor, Option<u32>)>,
    /// The floats that it took from outside.
    pub(super) captured: Vec<(Tensor, Option<u32>)>,
    pub(super) records: Vec<Record>,
    pub(super) slot_count: usize,
    pub(super) weight: usize,
}

/// `recording` has the rules of the caller's tapes, and the epoch of the oldest.
pub(super) fn run_item(
    recording: Option<(&Arc<GradientRegistry>, u64)>,
    line: Line,
    task: &dyn Fn() -> Vec<Tensor>,
) -> Finished {
    let Some((registry, epoch)) = recording else {
        return Finished { results: task().into_iter().map(|result| (result, None)).collect(), ..Finished::default() };
    };
    let state = RefCell::new(ItemState { history: History::new(epoch, false), epoch, aliases: HashMap::new() });
    let recorder = Registration::new(Role::Tape, |_| ItemRecorder { state, registry: registry.clone() });
    let results = task();
    let state = &mut *recorder.observer.state.borrow_mut();
    results.iter().for_each(|result| state.adopt(result, line));
    let with_slot = |tensor: &Tensor| {
        let found = state.history.slots.find(own(&state.aliases, tensor).header());
        (tensor.clone(), found.filter(|found| found.1 == Standing::Tracked).map(|found| found.0))
    };
    let mut captured: Vec<_> = state.aliases.values().filter(|it| it.original.dtype().is_differentiable()).collect();
    captured.sort_by_key(|it| it.own.id());
    Finished {
        results: results.iter().map(with_slot).collect(),
        captured: captured.into_iter().map(|it| with_slot(&it.original)).collect(),
        slot_count: state.history.slots.len(),
        weight: state.history.weight,
        records: std::mem::take(&mut state.history.records),
    }
}

struct ItemRecorder {
    state: RefCell<ItemState>,
    registry: Arc<GradientRegistry>,
}

struct ItemState {
    history: History,
    epoch: u64,
    aliases: HashMap<TensorId, Alias>,
}

/// An item records its own alias of each tensor from outside, so that threads do not contend for one reference count.
struct Alias {
    original: Tensor,
    own: Tensor,
}

fn is_outside(tensor: &Tensor) -> bool {
    tensor.header().thread != thread_number()
}

fn own<'a>(aliases: &'a HashMap<TensorId, Alias>, tensor: &'a Tensor) -> &'a Tensor {
    if is_outside(tensor) { &aliases[&tensor.id()].own } else { tensor }
}

impl ItemState {
    fn adopt(&mut self, tensor: &Tensor, line: Line) {
        if is_outside(tensor) && !self.aliases.contains_key(&tensor.id()) {
            let own = local_alias(tensor, lineage(tensor));
            if lineage(tensor) >= self.epoch || Variable::from_handle(tensor).is_some_and(|it| it.is_trainable()) {
                self.history.watch(&own, line);
            }
            self.aliases.insert(tensor.id(), Alias { original: tensor.clone(), own });
        }
    }
}

impl Observer for ItemRecorder {
    fn needs_input(&self, op: &'static Op, inputs: &[Input], index: usize) -> bool {
        let would_save = |rule| self.state.borrow().history.would_save(rule, inputs, index);
        inputs.iter().any(|input| is_outside(input)) || self.registry.rule(op).is_some_and(would_save)
    }

    fn observe(&self, event: &Event) -> Result<()> {
        let (state, rule) = (&mut *self.state.borrow_mut(), self.registry.rule(event.op));
        if event.inputs.iter().any(|input| is_outside(input)) {
            event.inputs.iter().for_each(|input| state.adopt(input, event.line));
            let inputs: SmallVec<[Input; 4]> = event.inputs.iter().map(|x| own(&state.aliases, x).into()).collect();
            state.history.record(&Event { inputs: &inputs, ..*event }, rule);
        } else {
            state.history.record(event, rule);
        }
        Ok(())
    }
}

/// The epoch of the newest observer that could be tracking a tensor.
pub(super) fn lineage(tensor: &Tensor) -> u64 {
    tensor.header().inherited_epoch.max(tensor.header().watched_epoch.load(Relaxed))
}

/// The same values under a fresh id, as made on this thread.
pub(super) fn local_alias(tensor: &Tensor, lineage: u64) -> Tensor {
    let mut alias = tensor.alias();
    alias.header_mut().expect("an alias is fresh").inherited_epoch = lineage;
    alias
}
