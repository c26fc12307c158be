//! The backward pass where gradients may be absent, as they may once they have come through traced control flow.

use super::backward::BackwardPass;
use super::composite::{Demand, Derivatives, Pull, keeps_rows};
use super::history::Record;
use crate::eager::context::Stage;
use crate::eager::observers::Pass;
use crate::eager::{Attr, Op};
use crate::error::Result;
use crate::gradients::{ContributionList, Edge, Flag, Level, Partial, Presence};
use crate::tensor::{Spec, Tensor};

impl BackwardPass<'_> {
    pub(super) fn partial(&self, slot: u32) -> Partial {
        Partial { value: self.totals[slot as usize].value.clone(), presence: self.presence(slot) }
    }

    fn presence(&self, slot: u32) -> Presence {
        self.presences.get(&slot).cloned().unwrap_or_else(|| Presence::Known(self.plain_level(slot)))
    }

    /// What a total says by itself.
    fn plain_level(&self, slot: u32) -> Level {
        match &self.totals[slot as usize] {
            total if !total.connected => Level::Absent,
            total if total.value.is_none() => Level::Zero,
            _ => Level::Value,
        }
    }

    fn set_presence(&mut self, slot: u32, presence: Presence) {
        self.totals[slot as usize].connected = !matches!(presence, Presence::Known(Level::Absent));
        match presence {
            Presence::Known(level) if level == self.plain_level(slot) => self.presences.remove(&slot),
            presence => self.presences.insert(slot, presence),
        };
    }

    pub(super) fn add_partial(&mut self, slot: u32, spec: &Spec, partial: Partial) {
        let (before, total) = (self.presence(slot), &mut self.totals[slot as usize]);
        let Partial { value, presence } = partial.plus(total.value.take());
        total.narrow = value.as_ref().filter(|value| value.dtype() != spec.dtype()).map(|_| spec.dtype());
        total.value = value;
        self.set_presence(slot, before.or(presence));
    }

    /// Moves a total's value out, and leaves its presence as it was.
    fn take_value(&mut self, slot: u32) -> Option<Tensor> {
        let (presence, value) = (self.presence(slot), self.totals[slot as usize].value.take());
        self.set_presence(slot, presence);
        value
    }

    fn slot_of(&self, input: &Edge) -> u32 {
        self.totals[input.slot as usize].forwarded_to.unwrap_or(input.slot)
    }

    /// [`step`](Self::step) for an op that holds functions, or for any op while some gradient has a flag.
    #[cold]
    pub(super) fn step_with_flags(
        &mut self,
        op: &'static Op,
        record: &Record,
        list: &mut ContributionList,
    ) -> Result<()> {
        let outputs = || record.outputs().iter().filter(|output| output.tracked);
        let whole = |output: &Edge| self.presence(output.slot).whole().clone();
        let upstream = outputs().map(whole).fold(Presence::Known(Level::Absent), Presence::or);
        if matches!(upstream, Presence::Known(Level::Absent)) {
            return Ok(());
        }
        let _differentiating = Stage::of_rule(op, Pass::Backward, record.line).enter();
        match (Derivatives::of(op), upstream) {
            (Some(derivatives), _) => self.pull(op, record, derivatives)?,
            (None, Presence::Flagged(flag)) if may_spoil_zeros(record) => self.guarded_step(op, record, &flag, list)?,
            (None, upstream) => {
                let inputs = self.wanted_inputs(record);
                let before: Vec<_> = inputs.iter().map(|&(slot, _)| self.presence(slot)).collect();
                let rows = keeps_rows(op).then(|| self.presence(record.outputs()[0].slot).rows().cloned()).flatten();
                let levels = self.levels_added(op, record, &inputs, list)?;
                for (((slot, _), before), level) in inputs.into_iter().zip(before).zip(levels) {
                    let added = if let Presence::Flagged(flag) = &upstream {
                        Presence::after(flag, level)
                    } else {
                        Presence::Known(level)
                    };
                    self.set_presence(slot, before.or(added.with_rows(rows.clone())));
                }
            }
        }
        for output in outputs().filter(|output| !self.totals[output.slot as usize].is_source) {
            self.presences.remove(&output.slot);
        }
        Ok(())
    }

    /// The slots that a record adds to, each once.
    fn wanted_inputs<'r>(&self, record: &'r Record) -> Vec<(u32, &'r Spec)> {
        let wanted = record.inputs().iter().filter(|input| input.wanted);
        let mut inputs: Vec<_> = wanted.map(|input| (self.slot_of(input), &input.held.header().spec)).collect();
        inputs.sort_by_key(|&(slot, _)| slot);
        inputs.dedup_by_key(|&mut (slot, _)| slot);
        inputs
    }

    /// Takes an ordinary step, and tells how much it added to each of `inputs`.
    fn levels_added(
        &mut self,
        op: &'static Op,
        record: &Record,
        inputs: &[(u32, &Spec)],
        list: &mut ContributionList,
    ) -> Result<Vec<Level>> {
        let id = |pass: &Self, slot: u32| pass.totals[slot as usize].value.as_ref().map(Tensor::id);
        let before: Vec<_> = inputs.iter().map(|&(slot, _)| id(self, slot)).collect();
        inputs.iter().for_each(|&(slot, _)| self.totals[slot as usize].connected = false);
        self.step(op, record, list)?;
        let level = |(&(slot, _), before): (&(u32, &Spec), _)| match self.totals[slot as usize].connected {
            false => Level::Absent,
            true if id(self, slot) == before => Level::Zero,
            true => Level::Value,
        };
        Ok(inputs.iter().zip(before).map(level).collect())
    }

    /// Runs the op's rule only in the calls where eager code would.
    fn guarded_step(
        &mut self,
        op: &'static Op,
        record: &Record,
        flag: &Flag,
        list: &mut ContributionList,
    ) -> Result<()> {
        let inputs = self.wanted_inputs(record);
        if inputs.is_empty() {
            return Ok(());
        }
        let slots = inputs.iter().map(|input| input.0).chain(record.outputs().iter().map(|output| output.slot));
        let (kept, mut levels) =
            (Vec::from_iter(slots.map(|slot| (slot, self.totals[slot as usize].clone()))), Vec::new());
        let values = (flag.only_if)(&flag.reaches(Level::Value), &mut || {
            for &(slot, _) in &inputs {
                self.totals[slot as usize].value = None;
                self.totals[slot as usize].narrow = None;
            }
            levels = self.levels_added(op, record, &inputs, list)?;
            let values = inputs.iter().filter_map(|&(slot, _)| self.totals[slot as usize].value.clone()).collect();
            kept.iter().for_each(|(slot, total)| self.totals[*slot as usize] = total.clone());
            Ok(values)
        })?;
        let mut values = values.into_iter();
        for ((slot, spec), level) in inputs.into_iter().zip(levels) {
            let value = (level == Level::Value).then(|| values.next()).flatten();
            self.add_partial(slot, spec, Partial { value, presence: Presence::after(flag, level) });
        }
        Ok(())
    }

    fn pull(&mut self, op: &'static Op, record: &Record, derivatives: &Derivatives) -> Result<()> {
        let (inputs, outputs) = (record.inputs(), record.outputs());
        let sources = Vec::from_iter((0..outputs.len()).filter(|&at| self.totals[outputs[at].slot as usize].is_source));
        if sources.is_empty() && !inputs.iter().any(|input| input.wanted) {
            return Ok(());
        }
        let seeds = outputs.iter().map(|output| self.partial(output.slot)).collect();
        outputs.iter().for_each(|output| self.totals[output.slot as usize].value = None);
        let demand = |input: &Edge| match (input.wanted, input.tracked) {
            (true, _) => Demand::Wanted(self.take_value(self.slot_of(input))),
            (false, true) => Demand::Unwanted,
            (false, false) => Demand::Untracked,
        };
        let demands: Vec<_> = inputs.iter().map(demand).collect();
        let had_total: Vec<_> = demands.iter().map(|demand| matches!(demand, Demand::Wanted(Some(_)))).collect();
        let values = |edges: &[Edge]| edges.iter().filter_map(|edge| edge.held.value().cloned()).collect();
        let (attrs, line, registry) = (&record.attrs, record.line, self.registry);
        let (given, made) = (values(inputs), values(outputs));
        let pull =
            Pull { attrs, line, inputs: given, outputs: made, seeds, demands, sources: sources.clone(), registry };
        let mut gradients = (derivatives.gradients)(pull)?;

        for (gradient, at) in gradients.split_off(inputs.len()).into_iter().zip(sources) {
            self.set_presence(outputs[at].slot, Presence::Known(Level::Absent));
            self.add_partial(outputs[at].slot, &outputs[at].held.header().spec, gradient);
        }
        for ((input, mut gradient), had_total) in inputs.iter().zip(gradients).zip(had_total).filter(|it| it.0.0.wanted)
        {
            if gradient.is_absent() {
                self.declined = Some((op, line));
            }
            if !had_total && matches!(gradient.presence, Presence::Known(Level::Absent | Level::Zero)) {
                gradient.value = None;
            }
            self.add_partial(self.slot_of(input), &input.held.header().spec, gradient);
        }
        Ok(())
    }
}

/// Whether a rule could make anything but zeros of zeros: it has a slope to multiply them by, or is Rust code.
fn may_spoil_zeros(record: &Record) -> bool {
    record.edges.iter().any(|edge| edge.held.value().is_some_and(|saved| saved.dtype().is_differentiable()))
        || record.attrs.iter().any(|(_, attr)| matches!(attr, Attr::Object(_)))
}
