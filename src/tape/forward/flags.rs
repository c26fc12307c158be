//! Forward mode where tangents may be absent, as they may once they have come through traced control flow.

use std::rc::Rc;

use super::accumulator::{Accumulator, ForwardAccumulator, computed_elsewhere};
use super::table::{Tangent, Use, Value};
use crate::eager::context::Stage;
use crate::eager::facts::Linearity;
use crate::eager::observers::{self, Event, Observer, Pass, Role};
use crate::error::Result;
use crate::gradients::{Flag, Level, Partial, Presence};
use crate::tape::composite::{Derivatives, keeps_rows};
use crate::tensor::Tensor;

impl ForwardAccumulator {
    pub(crate) fn watch_partial(&self, tensor: &Tensor, tangent: &Partial) {
        if !tangent.is_absent() {
            tensor.header().watched_epoch.fetch_max(self.0.epoch, std::sync::atomic::Ordering::Relaxed);
            let _own_work = self.pause();
            self.0.observer.set_partial(tensor, tangent.clone(), Tangent::Constant, 0);
        }
    }

    pub(crate) fn partial_tangent(&self, tensor: &Tensor) -> Partial {
        self.0.observer.partial(tensor)
    }

    /// Follows an op as if it had just run.
    pub(crate) fn hear(&self, event: &Event) -> Result<()> {
        let _busy = self.pause();
        self.0.observer.observe(event)
    }
}

impl Accumulator {
    fn partial(&self, tensor: &Tensor) -> Partial {
        let (value, presence) = match self.table.borrow().get(tensor).map(|entry| &entry.tangent) {
            Some(Tangent::Value(value)) => {
                (Some(value.unrounded.as_ref().unwrap_or(&value.tensor).clone()), Presence::Known(Level::Value))
            }
            Some(Tangent::Zero) => (None, Presence::Known(Level::Zero)),
            Some(Tangent::Unknown(error)) => {
                return Partial { value: None, presence: Presence::Failed((**error).clone()) };
            }
            _ if self.is_foreign(tensor.header()) => {
                return Partial { value: None, presence: Presence::Failed(computed_elsewhere(tensor, "is used")) };
            }
            _ => return Partial::ABSENT,
        };
        Partial { value, presence: self.flags.borrow().get(&tensor.id()).cloned().unwrap_or(presence) }
    }

    fn set_partial(&self, tensor: &Tensor, partial: Partial, if_absent: Tangent, step: u64) {
        let tangent = match (&partial.presence, partial.value) {
            (Presence::Failed(error), _) => Tangent::Unknown(Rc::new(error.clone())),
            (Presence::Known(Level::Absent), _) => if_absent,
            (Presence::Known(Level::Zero), _) | (_, None) => Tangent::Zero,
            (_, Some(value)) if value.dtype() == tensor.dtype() => Tangent::Value(Value::new(value)),
            (_, Some(wide)) => {
                Tangent::Value(Value { unrounded: Some(wide.clone()), ..Value::new(wide.cast(tensor.dtype())) })
            }
        };
        self.table.borrow_mut().set(tensor, tangent, step);
        if let Presence::Flagged(_) | Presence::ByRow { .. } = partial.presence {
            let (mut flags, table) = (self.flags.borrow_mut(), self.table.borrow());
            if flags.len() == flags.capacity() {
                flags.retain(|&id, _| table.has_tangent(id));
                let kept = flags.len();
                flags.reserve(kept);
            }
            flags.insert(tensor.id(), partial.presence);
        }
    }

    /// Follows an op that holds functions, or that takes a tangent with a flag. It does nothing for any other.
    pub(super) fn follow_with_flags(&self, event: &Event, step: u64) -> bool {
        let Event { op, inputs, outputs, line, .. } = *event;
        let (derivatives, flags) = (Derivatives::of(op), self.flags.borrow().len());
        let matters = |presence: &Presence| keeps_rows(op) || matches!(presence.whole(), Presence::Flagged(_));
        let is_flagged = |input: &Tensor| self.flags.borrow().get(&input.id()).is_some_and(matters);
        if derivatives.is_none() && (flags == 0 || !inputs.iter().any(|input| is_flagged(input))) {
            return false;
        }
        for input in inputs.iter().filter(|input| input.dtype().is_differentiable()) {
            self.table.borrow_mut().note_use(input, Use { op, line, step });
        }
        let _newer = observers::hide(|other| other.role == Role::Accumulator && other.epoch > self.epoch);
        let _differentiating = Stage::of_rule(op, Pass::Tangent, line).enter();
        let given: Vec<_> = inputs.iter().map(|input| self.partial(input)).collect();
        let results = match derivatives {
            Some(derivatives) => (derivatives.tangents)(event, given),
            None => self.in_groups(event, &given),
        };
        let failed = |error| vec![Partial { value: None, presence: Presence::Failed(error) }; outputs.len()];
        for (output, tangent) in outputs.iter().zip(results.unwrap_or_else(failed)) {
            let tangent = if output.dtype().is_differentiable() { tangent } else { Partial::ABSENT };
            self.set_partial(output, tangent, Tangent::PastCut(op, line), step);
        }
        true
    }

    /// A tangent is a sum of terms, one for each input. Those of each flag are computed only where eager code would.
    fn in_groups(&self, event: &Event, given: &[Partial]) -> Result<Vec<Partial>> {
        let is_linear = matches!(event.op.facts.linearity, Linearity::Joint | Linearity::AddsToFirst);
        let mut groups = Vec::<(Presence, Vec<Option<Tensor>>)>::new();
        for (at, Partial { value, presence }) in given.iter().enumerate().filter(|(_, tangent)| !tangent.is_absent()) {
            let presence = presence.whole();
            if let Presence::Failed(error) = presence {
                return Err(error.clone());
            }
            let found = groups.iter().position(|(other, _)| is_linear || flag_id(other) == flag_id(presence));
            let index = found.unwrap_or_else(|| {
                groups.push((presence.clone(), vec![None; given.len()]));
                groups.len() - 1
            });
            groups[index].0 = groups[index].0.clone().or(presence.clone());
            groups[index].1[at] = value.clone().map(|value| value.into_dtype(event.inputs[at].dtype()));
        }
        let mut sums = vec![Partial::ABSENT; event.outputs.len()];
        for (presence, tangents) in groups {
            let flag = if let Presence::Flagged(flag) = &presence { Some(flag) } else { None };
            let terms = self.terms(event, &tangents, flag.filter(|_| !is_linear))?;
            for (sum, value) in sums.iter_mut().zip(terms) {
                let level = if value.is_some() { Level::Value } else { Level::Zero };
                let presence =
                    sum.presence.clone().or(flag.map_or(Presence::Known(level), |it| Presence::after(it, level)));
                let value = match (sum.value.take(), value) {
                    (Some(sum), Some(term)) => Some(sum.widened() + term.widened()),
                    (sum, term) => sum.or(term),
                };
                *sum = Partial { value, presence };
            }
        }
        if keeps_rows(event.op) {
            sums[0].presence = sums[0].presence.clone().with_rows(given[0].presence.rows().cloned());
        }
        Ok(sums)
    }

    /// One for each output, or none at all if no derivative passes through.
    fn terms(&self, event: &Event, tangents: &[Option<Tensor>], guard: Option<&Flag>) -> Result<Vec<Option<Tensor>>> {
        if tangents.iter().all(Option::is_none) {
            return Ok(vec![None; event.outputs.len()]);
        }
        let rule = || {
            let results = self.push_forward(event, tangents.iter().cloned().collect())?;
            Ok(Vec::from_iter(results.into_iter().map(|result| result.map(|it| it.unrounded.unwrap_or(it.tensor)))))
        };
        let Some(flag) = guard else { return rule() };
        let mut terms = Vec::new();
        let values = (flag.only_if)(&flag.reaches(Level::Value), &mut || {
            terms = rule()?;
            Ok(terms.iter().flatten().cloned().collect())
        })?;
        terms.iter_mut().flatten().zip(values).for_each(|(term, value)| *term = value);
        Ok(terms)
    }
}

fn flag_id(presence: &Presence) -> Option<crate::TensorId> {
    if let Presence::Flagged(flag) = presence { Some(flag.level.id()) } else { None }
}
