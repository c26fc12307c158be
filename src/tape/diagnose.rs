//! Finds out, before the backward pass, whether a gradient would be wrong or missing, and says why.

use hashbrown::HashMap;

use super::history::{Kind, Record};
use super::slots::NO_SLOT;
use super::sources::{Source, Unconnected};
use crate::eager::{Line, Op};
use crate::error::{Error, Result, error};
use crate::gradients::own::{PAR_MAP, RECOMPUTE};
use crate::gradients::{Edge, GradientRegistry};
use crate::state::Variable;
use crate::state::variable::READ_VARIABLE;

/// One call for gradients, in terms of a tape's slots.
pub(super) struct Request<'a> {
    pub(super) records: &'a [Record],
    pub(super) slot_count: usize,
    pub(super) registry: &'a GradientRegistry,
    /// A cut on a path that the tape no longer knows in full.
    pub(super) forgotten_cut: Option<(&'static Op, Line)>,
    /// The slots of the targets that have one.
    pub(super) targets: &'a [u32],
    pub(super) sources: &'a [Source],
    /// The slot of each source that is tracked.
    pub(super) source_slots: &'a [Option<u32>],
}

impl Request<'_> {
    /// Fails if a gradient would be partial, or if a source that must have one has no path to the targets.
    /// Otherwise it says which slots a gradient can reach.
    pub(super) fn check(&self) -> Result<Vec<bool>> {
        let reached = self.walk_back_from_targets()?;
        let mut missing = (0..self.sources.len()).filter(|&index| {
            let connected = self.source_slots[index].is_some_and(|slot| reached[slot as usize]);
            !connected && self.sources[index].unconnected == Unconnected::Error
        });
        let Some(first) = missing.next() else { return Ok(reached) };
        let others: Vec<_> = missing.map(|index| self.sources[index].label(index)).collect();
        let others =
            if others.is_empty() { String::new() } else { format!(" Also without one: {}.", others.join(", ")) };
        Err(no_gradient(&self.sources[first], first, &format!("{}.{others}", self.why_unconnected(first))))
    }

    /// Which slots a gradient can reach.
    fn walk_back_from_targets(&self) -> Result<Vec<bool>> {
        let source_at: HashMap<_, _> = self.sources.iter().enumerate().map(|(i, it)| (it.tensor.id(), i)).collect();
        let source_of = |edge: &Edge| source_at.get(&edge.held.header().id).copied();
        let mut reached = vec![false; self.slot_count];
        // For slots that are not tracked: an op on the way to the targets that took one.
        let mut takers = HashMap::new();
        self.targets.iter().for_each(|&slot| reached[slot as usize] = true);
        for record in self.records.iter().rev() {
            let on_the_way = record.is_on_the_way(&reached);
            match record.kind {
                Kind::Foreign if on_the_way => return Err(computed_elsewhere(record, self.where_it_joins(record))),
                Kind::Op(op) if on_the_way => {
                    if [&RECOMPUTE, &PAR_MAP].contains(&op)
                        && let Some(id) = record.concealed(&|id| source_at.contains_key(&id), &reached)
                    {
                        let source = source_at[&id];
                        return Err(used_within(&self.sources[source].label(source), op, record.line));
                    }
                    for input in record.inputs() {
                        if input.tracked {
                            reached[input.slot as usize] = true;
                        } else if let Some(source) = source_of(input) {
                            return Err(self.taken_unwatched(source, record));
                        } else if input.slot != NO_SLOT {
                            takers.insert(input.slot, record);
                        }
                    }
                }
                Kind::Note(op) if *op == READ_VARIABLE => {
                    if let Some((source, taker)) = source_of(&record.edges[0]).zip(takers.get(&record.edges[1].slot)) {
                        return Err(self.taken_unwatched(source, taker));
                    }
                }
                _ => {}
            }
        }
        Ok(reached)
    }

    /// The first op that combines a foreign term with something recorded here; failing that, where it was first seen.
    fn where_it_joins(&self, foreign: &Record) -> Line {
        // For each slot that descends from foreign terms alone: whether this one is among them.
        let mut unrecorded = HashMap::new();
        for record in self.records {
            let inputs = || record.inputs().iter().filter(|input| input.tracked).map(|it| unrecorded.get(&it.slot));
            let descends = std::ptr::eq(record, foreign) || inputs().any(|it| it == Some(&true));
            if record.kind != Kind::Watch && inputs().all(|it| it.is_some()) {
                unrecorded.extend(record.outputs().iter().map(|output| (output.slot, descends)));
            } else if descends {
                return record.line;
            }
        }
        foreign.line
    }

    fn taken_unwatched(&self, source: usize, taker: &Record) -> Error {
        let (Kind::Op(op) | Kind::Note(op)) = taker.kind else { unreachable!("only ops have inputs") };
        let (label, line) = (self.sources[source].label(source), taker.line);
        let when =
            if self.source_slots[source].is_some() { "while it was not watched" } else { "but it was never watched" };
        error!(
            FailedPrecondition,
            "the gradient for {label} would be incomplete: {op:?}, at {line}, took it {when}. \
             Call `watch` earlier, before its first use"
        )
    }

    fn why_unconnected(&self, index: usize) -> String {
        let source = &self.sources[index].tensor;
        if let Some(slot) = self.source_slots[index] {
            return match self.find_cut(slot) {
                Some(&Record { kind: Kind::Op(op) | Kind::Note(op), line, .. }) => {
                    let reason = self.registry.reason_for_none(op).unwrap_or("its result is not a float");
                    format!("its path to the targets is cut by {op:?}, at {line}, which has no gradient ({reason})")
                }
                _ => {
                    let unused = "it is watched, but used by no op that leads to the targets";
                    match self.forgotten_cut {
                        Some((op, line)) => format!("{unused}, unless its path is cut, as by {op:?}, at {line}"),
                        None => format!("{unused}; `watch` must come before use"),
                    }
                }
            };
        }
        let was_read = |record: &Record| record.inputs().first().is_some_and(|it| it.held.header().id == source.id());
        match Variable::from_handle(source) {
            _ if !source.dtype().is_differentiable() => "only floats have gradients".into(),
            Some(variable) if !variable.is_trainable() => {
                "it is not trainable, so it was never watched; call `watch` before use".into()
            }
            Some(_) if !self.records.iter().any(was_read) => {
                "it is unused: no op that leads to the targets read it while the tape was recording".into()
            }
            _ => "it was never watched; call `watch` before use".into(),
        }
    }

    /// The first op without a gradient on some path from `source` to a target.
    fn find_cut(&self, source: u32) -> Option<&Record> {
        // For each slot that descends from the source: the cut that it is past, if any.
        let mut descendants = HashMap::<u32, Option<&Record>>::from_iter([(source, None)]);
        for record in self.records {
            let mut paths = record.inputs().iter().filter_map(|input| descendants.get(&input.slot).copied());
            let Some(first) = paths.next() else { continue };
            let cut = first.or(paths.flatten().next());
            for output in record.outputs() {
                descendants.insert(output.slot, cut.or((!output.tracked).then_some(record)));
            }
        }
        self.targets.iter().find_map(|target| descendants.get(target).copied().flatten())
    }
}

/// For a source whose path ended in the backward pass, perhaps at this op.
pub(super) fn declined(source: &Source, index: usize, culprit: Option<(&'static Op, Line)>) -> Error {
    let why = match culprit {
        Some((op, line)) if [&RECOMPUTE, &PAR_MAP].contains(&op) || op.composite().is_some() => format!(
            "within {op:?}, at {line}, it leads to none of the results that the targets use, or only through an op \
             that has no gradient, such as `stop_gradient` or a comparison."
        ),
        Some((op, line)) => format!("the gradient function of {op:?}, at {line}, gave none."),
        None => "a gradient function gave none.".to_owned(),
    };
    no_gradient(source, index, &why)
}

fn no_gradient(source: &Source, index: usize, why: &str) -> Error {
    let label = source.label(index);
    error!(
        FailedPrecondition,
        "no gradient for {label}: {why} If that is intended, wrap the sources in `OrZeros` or `OrNone`"
    )
}

fn used_within(label: &str, op: &Op, line: Line) -> Error {
    let name = if *op == RECOMPUTE { "recompute" } else { "par_map" };
    error!(
        FailedPrecondition,
        "the gradient for {label} would be incomplete: it was both made and used within `{name}`, at {line}. \
         End one `{name}` where it is made, and start another"
    )
}

fn computed_elsewhere(record: &Record, line: Line) -> Error {
    error!(
        FailedPrecondition,
        "a term ({}) that joins at {line} was computed on another thread from a watched tensor or a trainable variable. \
         Those ops were not recorded, so the gradient would be incomplete. Use `par_map`, or a tape on each thread; \
         if the term is meant as a constant, use `no_grad` or `stop_gradient`",
        record.edges[0].held.header().spec
    )
}
