//! The backward pass: runs a tape's records from newest to oldest, and adds up what their gradient functions return.

use super::history::{Kind, RECORDS_AHEAD, Record};
use super::strong_zeros::Mending;
use crate::eager::context::Stage;
use crate::eager::observers::{Audience, Derivative, Pass};
use crate::eager::{Line, Op};
use crate::error::{Result, error};
use crate::gradients::{
    Addition, Backward, Contribution, ContributionList, GradientRegistry, Presence, Rule, Upstream,
};
use crate::kernels::simd::prefetch;
use crate::state::variable::READ_VARIABLE;
use crate::tensor::{DType, Spec, Tensor};

/// The gradient of one tensor, as far as it has been added up.
#[derive(Clone, Default)]
pub(super) struct Total {
    /// `None` is zero.
    pub(super) value: Option<Tensor>,
    /// The tensor's dtype, while the value is a sum of half floats that is kept in f32.
    pub(super) narrow: Option<DType>,
    /// Whether anything has been added, if only a zero.
    pub(super) connected: bool,
    pub(super) is_source: bool,
    pub(super) leads_to_source: bool,
    /// The slot that is added to in place of this one.
    pub(super) forwarded_to: Option<u32>,
}

impl Total {
    /// `value` in the tensor's own dtype.
    #[inline]
    fn narrowed(&self, value: Option<Tensor>) -> Option<Tensor> {
        match self.narrow {
            Some(dtype) => value.map(|sum| sum.into_dtype(dtype)),
            None => value,
        }
    }

    fn so_far(&self) -> Option<Tensor> {
        self.narrowed(self.value.clone())
    }
}

pub(super) struct BackwardPass<'a> {
    pub(super) registry: &'a GradientRegistry,
    /// By slot.
    pub(super) totals: Vec<Total>,
    /// For the slots whose totals do not tell it by themselves.
    pub(super) presences: hashbrown::HashMap<u32, Presence>,
    /// The last op whose function gave nothing for an input that was wanted.
    pub(super) declined: Option<(&'static Op, Line)>,
    checkers: Option<Audience>,
    mending: Option<Mending>,
    /// Working space for one step.
    upstream: Vec<Upstream>,
}

impl<'a> BackwardPass<'a> {
    /// Marks the inputs that lead to a source, which alone are given gradients.
    pub(super) fn new(
        records: &mut [Record],
        slot_count: usize,
        sources: impl Iterator<Item = u32>,
        registry: &'a GradientRegistry,
    ) -> Self {
        let mut totals = vec![Total::default(); slot_count];
        for slot in sources {
            totals[slot as usize] = Total { is_source: true, leads_to_source: true, ..Total::default() };
        }
        for record in records {
            let Kind::Op(op) = record.kind else { continue };
            let (inputs, outputs) = record.edges.split_at_mut(record.input_count as usize);
            let mut any_wanted = false;
            for input in &mut *inputs {
                input.wanted = input.tracked && totals[input.slot as usize].leads_to_source;
                any_wanted |= input.wanted;
            }
            // Within a branch or a loop, one output may lead to another.
            any_wanted |= op.composite().is_some() && outputs.iter().any(|it| totals[it.slot as usize].is_source);
            for output in outputs.iter().filter(|output| any_wanted && output.tracked) {
                let total = &mut totals[output.slot as usize];
                total.leads_to_source = true;
                // All the reads of a variable add straight into its total, so many lookups build one dense table.
                if *op == READ_VARIABLE && !total.is_source {
                    total.forwarded_to = Some(inputs[0].slot);
                }
            }
        }
        // A pass within a gradient function is one of that function's inner steps, which are not checked.
        let checkers = Audience::with_guards().filter(|_| Stage::current().rule.is_none());
        Self {
            registry,
            totals,
            presences: Default::default(),
            declined: None,
            checkers,
            mending: Mending::if_strong(),
            upstream: Vec::new(),
        }
    }

    pub(super) fn seed(&mut self, slot: u32, seed: Tensor) -> Result<()> {
        let spec = seed.spec().clone();
        if self.totals[slot as usize].leads_to_source { self.add(slot, &spec, Addition::Dense(seed)) } else { Ok(()) }
    }

    /// Each record is dropped, with what it saved, as soon as it has run.
    pub(super) fn run(&mut self, records: &mut Vec<Record>) -> Result<()> {
        let mut contributions = ContributionList::new();
        while let Some(record) = records.last() {
            if let Some(soon) = records.get(records.len().wrapping_sub(RECORDS_AHEAD)) {
                prefetch(std::ptr::from_ref(soon).wrapping_sub(RECORDS_AHEAD), size_of::<Record>());
                soon.outputs().iter().for_each(|output| output.held.header().prefetch());
            }
            match record.kind {
                Kind::Op(op) if self.presences.is_empty() && op.composite().is_none() => {
                    self.step(op, record, &mut contributions)?
                }
                Kind::Op(op) => self.step_with_flags(op, record, &mut contributions)?,
                Kind::Note(_) | Kind::Watch | Kind::Foreign => {}
            }
            records.truncate(records.len() - 1);
        }
        Ok(())
    }

    /// Rounds the totals of half floats, once nothing more will be added.
    pub(super) fn round(&mut self) {
        for total in self.totals.iter_mut().filter(|total| total.narrow.is_some()) {
            (total.value, total.narrow) = (total.so_far(), None);
        }
    }

    pub(super) fn total(&self, slot: u32) -> &Total {
        &self.totals[slot as usize]
    }

    #[inline]
    pub(super) fn step(
        &mut self,
        op: &'static Op,
        record: &Record,
        contributions: &mut ContributionList,
    ) -> Result<()> {
        let (inputs, outputs, line) = (record.inputs(), record.outputs(), record.line);
        let connected = outputs.iter().any(|output| output.tracked && self.total(output.slot).connected);
        if !connected || !inputs.iter().any(|input| input.wanted) {
            return Ok(());
        }
        let Some(Rule::Gradient { function, .. }) = self.registry.rule(op) else {
            return Err(error!(
                NotFound,
                "{op:?}, at {line}, has no gradient: call `register_gradient` before the tape starts"
            ));
        };
        let _differentiating = Stage::of_rule(op, Pass::Backward, line).enter();

        let checked_upstream = self.checkers.is_some().then(|| self.upstream_of(record));
        let mut all_zero = true;
        for output in outputs {
            let total = &mut self.totals[output.slot as usize];
            let value = if total.is_source { total.value.clone() } else { total.value.take() };
            all_zero &= value.is_none();
            self.upstream.push(Upstream::new(total.narrowed(value)));
        }
        if all_zero {
            contributions.extend(inputs.iter().map(|_| Contribution::ZERO));
        } else {
            let mut backward = Backward {
                op,
                attrs: &record.attrs,
                inputs,
                outputs,
                upstream: &mut self.upstream,
                registry: self.registry,
            };
            if let Some(mending) = &self.mending {
                mending.follow((0..outputs.len()).map(|index| backward.upstream(index)));
            }
            function(&mut backward, contributions)?;
        }
        self.upstream.clear(); // So that a gradient passed straight through can be added to in place.

        let blame = |error: crate::Error| error.context(format_args!("the gradient function of {op:?}, at {line}"));
        if contributions.len() != inputs.len() {
            return Err(blame(error!(
                Internal,
                "it returned {} gradients for {} inputs",
                contributions.len(),
                inputs.len()
            )));
        }
        for (index, input) in inputs.iter().enumerate().rev() {
            match contributions.pop().map(|contribution| contribution.0) {
                _ if !input.wanted => {}
                Some(Addition::Absent) | None => self.declined = Some((op, line)),
                Some(addition) => {
                    let added = match &checked_upstream {
                        None => self.add(input.slot, &input.held.header().spec, addition),
                        Some(upstream) => self.add_checked(op, record, upstream, index, addition),
                    };
                    added.map_err(|error| blame(error.context(format_args!("input {index}"))))?;
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn upstream_of(&self, record: &Record) -> Vec<Option<Tensor>> {
        record.outputs().iter().map(|output| self.total(output.slot).so_far()).collect()
    }

    /// Adds to the gradient of one input, and shows the checkers the sum.
    #[cold]
    fn add_checked(
        &mut self,
        op: &'static Op,
        record: &Record,
        upstream: &[Option<Tensor>],
        index: usize,
        addition: Addition,
    ) -> Result<()> {
        let input = &record.inputs()[index];
        let slot = self.total(input.slot).forwarded_to.unwrap_or(input.slot);
        let before = self.total(slot).so_far();
        self.add(slot, &input.held.header().spec, addition)?;
        let Some(result) = &self.total(slot).so_far() else { return Ok(()) };

        let mut operands = Vec::new();
        for (role, edges) in [("input", record.inputs()), ("output", record.outputs())] {
            operands.extend(edges.iter().enumerate().filter_map(|(i, edge)| Some((role, i, edge.held.value()?))));
        }
        operands.extend(upstream.iter().enumerate().filter_map(|(i, g)| Some(("gradient of output", i, g.as_ref()?))));
        operands.extend(before.iter().map(|sum| ("sum so far for input", index, sum)));
        let (attrs, line, operands) = (&record.attrs, record.line, &*operands);
        let step = Derivative { op, attrs, line, pass: Pass::Backward, index, result, operands };
        self.checkers.iter().flat_map(Audience::checkers).for_each(|checker| checker.observe_derivative(&step));
        Ok(())
    }

    #[inline]
    fn add(&mut self, slot: u32, spec: &Spec, addition: Addition) -> Result<()> {
        let slot = self.total(slot).forwarded_to.unwrap_or(slot);
        let total = &mut self.totals[slot as usize];
        total.connected = true;
        let checked = |it: Tensor| if it.spec().matches(spec) { Ok(it) } else { Err(mismatch(spec, it.spec())) };
        let is_half = spec.dtype() != spec.dtype().widened();
        total.value = match (total.value.take(), addition) {
            (sum, Addition::Absent | Addition::Zero) => sum,
            (None, Addition::Dense(gradient)) => Some(checked(gradient)?),
            // In a half float, a sum stops growing after a few hundred equal terms.
            (Some(sum), addition) if is_half => {
                let sum = sum.into_dtype(spec.dtype().widened());
                total.narrow = Some(spec.dtype());
                Some(match addition {
                    Addition::Deferred(add) => add(Some(sum), spec)?,
                    Addition::Dense(gradient) => sum + checked(gradient)?.widened(),
                    Addition::Absent | Addition::Zero => sum,
                })
            }
            (Some(sum), Addition::Dense(gradient)) => Some(sum + checked(gradient)?),
            (sum, Addition::Deferred(add)) => Some(checked(add(sum, spec)?)?),
        };
        Ok(())
    }
}

#[cold]
fn mismatch(input: &Spec, gradient: &Spec) -> crate::Error {
    error!(Internal, "the input is {input}, but its gradient is {gradient}")
}
