//! What a tape writes down, and how it forgets what can no longer matter.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::{SmallVec, smallvec};

use super::slots::{NO_SLOT, Slots, Standing};
use crate::eager::observers::Event;
use crate::eager::{Attrs, Input, Line, Op};
use crate::gradients::own::{OwnGradient, PAR_MAP};
use crate::gradients::{Edge, Held, Rule, Saves};
use crate::kernels::simd::prefetch;
use crate::state::variable::{READ_VARIABLE, VariableCell};
use crate::tensor::{Header, Tensor, TensorId, thread_number};

/// A tape that holds less than this is not swept.
const FIRST_SWEEP_BYTES: usize = 256 << 10;
/// How many records a sweep keeps only to explain a missing gradient. Without a limit, a running total of constants
/// would keep the history of each.
const MOST_EXPLAINING: usize = 512;
/// A long tape outgrows the caches, so each pass fetches what it will need after this many records.
pub(super) const RECORDS_AHEAD: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// An op that a gradient can pass through.
    Op(&'static Op),
    /// An op that it cannot, noted only to explain a missing gradient. It saves no tensor.
    Note(&'static Op),
    /// A tensor was watched.
    Watch,
    /// A tensor arrived from another thread, where its history went unrecorded.
    Foreign,
}

#[derive(Clone)]
pub(super) struct Record {
    pub(super) kind: Kind,
    pub(super) attrs: Attrs,
    pub(super) line: Line,
    /// The inputs, then the outputs.
    pub(super) edges: SmallVec<[Edge; 3]>,
    pub(super) input_count: u32,
}

impl Record {
    #[inline]
    fn new(kind: Kind, line: Line, input_count: usize) -> Self {
        Self { kind, attrs: Attrs::new(), line, edges: SmallVec::new_const(), input_count: input_count as u32 }
    }

    #[inline]
    pub(super) fn inputs(&self) -> &[Edge] {
        &self.edges[..self.input_count as usize]
    }

    #[inline]
    pub(super) fn outputs(&self) -> &[Edge] {
        &self.edges[self.input_count as usize..]
    }

    /// Whether a gradient can reach it, if it can reach the slots that are marked.
    #[inline]
    pub(super) fn is_on_the_way(&self, reached: &[bool]) -> bool {
        self.outputs().iter().any(|output| output.tracked && reached[output.slot as usize])
    }

    /// A source that the ops which it stands for made, and used on the way to a slot that is `reached`.
    pub(super) fn concealed(&self, is_source: &dyn Fn(TensorId) -> bool, reached: &[bool]) -> Option<TensorId> {
        let own = <dyn OwnGradient>::of(&self.attrs)?;
        let reached: Vec<_> = self.outputs().iter().map(|it| it.tracked && reached[it.slot as usize]).collect();
        own.concealed(is_source, &reached)
    }

    /// Counts a view as if it were dense: this only decides when to sweep.
    #[inline]
    fn weight(&self) -> usize {
        let saved = self.edges.iter().filter_map(|edge| edge.held.value());
        let within = match self.kind == Kind::Op(&PAR_MAP) {
            true => <dyn OwnGradient>::of(&self.attrs).map_or(0, OwnGradient::weight),
            false => 0,
        };
        saved.fold(size_of::<Self>() + within, |bytes, x| bytes.saturating_add(x.numel() * x.dtype().size()))
    }
}

/// The records of one tape, oldest first. Each slot is the output of exactly one.
pub(super) struct History {
    pub(super) records: Vec<Record>,
    pub(super) slots: Slots,
    /// Working space: the slot of each input of the op being recorded, and whether it is tracked.
    found: Vec<(u32, bool)>,
    epoch: u64,
    watches_variables: bool,
    pub(super) weight: usize,
    next_sweep: usize,
    /// A cut on a path of which some records were dropped for want of room.
    pub(super) forgotten_cut: Option<(&'static Op, Line)>,
}

impl History {
    pub(super) fn new(epoch: u64, watches_variables: bool) -> Self {
        let (records, slots, found) = Default::default();
        Self {
            records,
            slots,
            found,
            epoch,
            watches_variables,
            weight: 0,
            next_sweep: FIRST_SWEEP_BYTES,
            forgotten_cut: None,
        }
    }

    /// Moves everything out, and leaves the history as new.
    pub(super) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.epoch, self.watches_variables))
    }

    pub(super) fn watch(&mut self, tensor: &Tensor, line: Line) {
        tensor.header().watched_epoch.fetch_max(self.epoch, Relaxed);
        match self.slots.find(tensor.header()) {
            Some((slot, _)) => self.slots.track(slot),
            None => drop(self.add_leaf(Kind::Watch, tensor, line)),
        }
    }

    /// The slot of a tensor that is being used at `line`, if it is of any concern to this tape.
    #[inline]
    pub(super) fn meet(&mut self, tensor: &Tensor, line: Line) -> Option<(u32, Standing)> {
        let header = tensor.header();
        self.slots.find(header).or_else(|| {
            let foreign = header.inherited_epoch >= self.epoch && header.thread != thread_number();
            foreign.then(|| (self.add_leaf(Kind::Foreign, tensor, line), Standing::Tracked))
        })
    }

    fn add_leaf(&mut self, kind: Kind, tensor: &Tensor, line: Line) -> u32 {
        let slot = self.slots.insert(tensor.header(), Standing::Tracked, false);
        let edges = smallvec![Edge { held: Held::new(tensor, false), slot, tracked: true, wanted: false }];
        self.records.push(Record { edges, ..Record::new(kind, line, 0) });
        self.grow_by(size_of::<Record>());
        slot
    }

    pub(super) fn tracks(&self, tensor: &Header) -> bool {
        match self.slots.find(tensor) {
            Some((_, standing)) => standing == Standing::Tracked,
            None => tensor.inherited_epoch >= self.epoch && tensor.thread != thread_number(),
        }
    }

    /// Whether recording an op on these inputs could save the one at `index`.
    pub(super) fn would_save(&self, rule: &Rule, inputs: &[Input], index: usize) -> bool {
        let untracked = |x: &Tensor| match self.slots.find(x.header()) {
            Some((_, standing)) => standing != Standing::Tracked,
            None => x.header().inherited_epoch < self.epoch,
        };
        inputs.iter().enumerate().any(|(i, x)| rule.saves_for(i).has_input(index) && !untracked(x))
    }

    #[inline]
    pub(super) fn record(&mut self, event: &Event, rule: Option<&Rule>) {
        let is_read = *event.op == READ_VARIABLE;
        if is_read && self.watches_variables && VariableCell::of(&event.inputs[0]).is_ok_and(|it| it.is_trainable()) {
            self.watch(&event.inputs[0], event.line);
        }

        let (mut saves, mut any_tracked, mut any_past_cut) = (Saves::NOTHING, false, false);
        self.found.clear();
        for (index, input) in event.inputs.iter().enumerate() {
            let (slot, standing) = self.meet(input, event.line).unzip();
            let tracked = standing == Some(Standing::Tracked);
            if tracked && let Some(rule) = rule {
                saves = saves | rule.saves_for(index);
            }
            any_tracked |= tracked;
            any_past_cut |= standing == Some(Standing::PastCut);
            self.found.push((slot.unwrap_or(NO_SLOT), tracked));
        }
        // Were they not noted, the values that a `par_map` reveals would be taken for unrecorded work of other threads.
        if !(any_tracked || any_past_cut || is_read || *event.op == PAR_MAP) || event.outputs.is_empty() {
            return;
        }

        let has_float_output = event.outputs.iter().any(|output| output.dtype().is_differentiable());
        let passes_gradient = any_tracked && has_float_output && !matches!(rule, Some(Rule::Cut(_)));
        let (kind, saves) =
            if passes_gradient { (Kind::Op(event.op), saves) } else { (Kind::Note(event.op), Saves::NOTHING) };
        // The record is filled where it lies: moving a finished one costs as much as a scalar op.
        self.records.resize_with(self.records.len() + 1, || Record::new(kind, event.line, event.inputs.len()));
        prefetch(self.records.as_ptr_range().end.wrapping_add(RECORDS_AHEAD), size_of::<Record>());
        let record = self.records.last_mut().expect("it was just added");
        if passes_gradient {
            record.attrs.clone_from(event.attrs);
        }
        for (index, (input, &(slot, tracked))) in event.inputs.iter().zip(&self.found).enumerate() {
            record.edges.push(Edge { held: Held::new(input, saves.has_input(index)), slot, tracked, wanted: false });
        }
        for (index, output) in event.outputs.iter().enumerate() {
            let tracked = passes_gradient && output.dtype().is_differentiable();
            let otherwise = if any_tracked || any_past_cut { Standing::PastCut } else { Standing::Unwatched };
            let slot = self.slots.insert(output.header(), if tracked { Standing::Tracked } else { otherwise }, true);
            record.edges.push(Edge { held: Held::new(output, saves.has_output(index)), slot, tracked, wanted: false });
        }
        let weight = record.weight();
        self.grow_by(weight);
    }

    #[inline]
    fn grow_by(&mut self, weight: usize) {
        self.weight = self.weight.saturating_add(weight);
        if self.weight > self.next_sweep {
            self.sweep();
        }
    }

    /// Drops the records whose outputs the program has dropped, unless a live record descends from them.
    /// Going newest first frees a whole dead chain in one pass.
    #[cold]
    pub(super) fn sweep(&mut self) {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        enum Need {
            None,
            /// It would explain a missing gradient, but there is no room.
            Forgotten,
            Diagnosis,
            Gradient,
        }
        let mut needs = vec![Need::None; self.slots.len()];
        let (mut any_dropped, mut explaining, mut newest_cut) = (false, 0, None);
        for record in self.records.iter_mut().rev() {
            let need_of = |output: &Edge| match &output.held {
                _ if needs[output.slot as usize] == Need::Gradient => Need::Gradient,
                Held::Value(tensor) if tensor.clone_count() > 1 => Need::Gradient,
                Held::Identity(identity) if identity.is_alive() => Need::Gradient,
                _ => needs[output.slot as usize],
            };
            let mut need = record.outputs().iter().map(need_of).max().unwrap_or(Need::None);
            if need != Need::None
                && let Kind::Note(op) = record.kind
                && record.inputs().iter().any(|input| input.tracked)
            {
                newest_cut = newest_cut.or(Some((op, record.line)));
            }
            explaining += usize::from(need == Need::Diagnosis);
            if need == Need::Diagnosis && explaining > MOST_EXPLAINING {
                need = Need::Forgotten;
            }
            if need != Need::Gradient {
                self.weight = self.weight.saturating_sub(record.weight());
            }
            let passed_on = if matches!(record.kind, Kind::Op(_)) { need } else { need.min(Need::Diagnosis) };
            for input in record.inputs().iter().filter(|input| input.slot != NO_SLOT) {
                needs[input.slot as usize] = needs[input.slot as usize].max(passed_on);
            }
            if need < Need::Diagnosis {
                record.outputs().iter().for_each(|output| self.slots.remove(output.slot));
                (record.edges, record.attrs, any_dropped) = (SmallVec::new(), Attrs::new(), true);
                continue;
            }
            if need == Need::Diagnosis {
                self.weight = self.weight.saturating_add(size_of::<Record>());
                record.attrs = Attrs::new();
                for edge in &mut record.edges {
                    if let Held::Value(tensor) = &edge.held {
                        edge.held = Held::Identity(tensor.identity());
                    }
                }
            }
        }
        if any_dropped {
            self.records.retain(|record| !record.edges.is_empty());
        }
        if explaining > MOST_EXPLAINING {
            self.forgotten_cut = newest_cut.or(self.forgotten_cut);
            for edge in self.records.iter_mut().flat_map(|record| &mut record.edges) {
                if edge.slot != NO_SLOT && self.slots.is_free(edge.slot) {
                    (edge.slot, edge.tracked) = (NO_SLOT, false);
                }
            }
        }
        self.next_sweep = self.weight.saturating_mul(2).max(FIRST_SWEEP_BYTES);
    }
}
