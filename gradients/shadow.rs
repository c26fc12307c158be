//! Runs a closure a second time as an experiment, and follows its ops on other values.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use hashbrown::HashMap;

use super::own::CUSTOM_GRADIENT;
use crate::eager::observers::{self, Event, Observer, Registration, Role};
use crate::eager::{Input, Op, execute};
use crate::error::Result;
use crate::state::variable::READ_VARIABLE;
use crate::state::{Rollback, Variable};
use crate::tensor::{Tensor, TensorId};

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Vec<Option<Tensor>>>;

/// What a function gives at two points. `None` is zero.
pub(super) struct Outcome {
    pub(super) at_start: Vec<Option<Tensor>>,
    pub(super) at_moved: Vec<Option<Tensor>>,
    /// What the ops that it ran at the start give at the moved point.
    pub(super) replayed: Vec<Option<Tensor>>,
    /// Whether it ran as many ops at both points.
    pub(super) is_same_length: bool,
}

/// No observer hears of this, and variables are left as they were.
pub(super) fn compare(function: Function, start: &[Tensor], moved: &[Tensor]) -> Result<Outcome> {
    let followed = |point: &[Tensor], shadow: Shadow| {
        let (_muted, _undo) = (observers::mute(), Registration::new(Role::Checker, |_| Undo::default()));
        // In this role it hears each op of a `recompute` or a `par_map`.
        let shadow = Registration::new(Role::Accumulator, |_| shadow);
        let Shadow { values, customs, ops } = &shadow.observer;
        function(point).map(|results| (results, values.take(), customs.take(), ops.get()))
    };
    let (at_moved, _, customs, moved_ops) = followed(moved, Shadow::default())?;
    let values = RefCell::new(start.iter().map(Tensor::id).zip(moved.iter().cloned()).collect());
    let (at_start, values, _, ops) =
        followed(start, Shadow { values, customs: RefCell::new(customs), ops: Cell::new(0) })?;
    let replayed = at_start.iter().map(|it| it.as_ref().map(|it| values.get(&it.id()).unwrap_or(it).clone())).collect();
    Ok(Outcome { at_start, at_moved, replayed, is_same_length: ops == moved_ops })
}

#[derive(Default)]
struct Shadow {
    /// What each tensor would have been at the moved point. It is empty for the run at that point.
    values: RefCell<HashMap<TensorId, Tensor>>,
    /// The results of each `custom_gradient` at the moved point, whose closure no observer can follow.
    customs: RefCell<VecDeque<Vec<Tensor>>>,
    ops: Cell<usize>,
}

impl Observer for Shadow {
    fn observe(&self, event: &Event) -> Result<()> {
        let (mut values, mut customs) = (self.values.borrow_mut(), self.customs.borrow_mut());
        self.ops.set(self.ops.get() + 1);
        let outputs = if *event.op == CUSTOM_GRADIENT && values.is_empty() {
            customs.push_back(event.outputs.to_vec());
            return Ok(());
        } else if *event.op == CUSTOM_GRADIENT {
            customs.pop_front().unwrap_or_default()
        } else if !event.outputs.is_empty() && event.inputs.iter().any(|x| values.contains_key(&x.id())) {
            let mut inputs: Vec<Input> = event.inputs.iter().map(|x| values.get(&x.id()).unwrap_or(x).into()).collect();
            let _muted = observers::mute();
            execute(event.op, &mut inputs, event.attrs, event.line).unwrap_or_default()
        } else {
            return Ok(());
        };
        let pairs = event.outputs.iter().zip(outputs).filter(|(output, other)| output.spec() == other.spec());
        values.extend(pairs.map(|(output, other)| (output.id(), other)));
        Ok(())
    }
}

/// Puts back the variables that ops change while it listens.
#[derive(Default)]
struct Undo(RefCell<HashMap<TensorId, Rollback>>);

impl Observer for Undo {
    fn starting(&self, op: &'static Op, inputs: &[Input]) {
        if op.is_stateful() && *op != READ_VARIABLE {
            for variable in inputs.iter().filter_map(|x| Variable::from_handle(x)) {
                self.0.borrow_mut().entry(variable.id()).or_insert_with(|| Rollback::new([&variable]));
            }
        }
    }

    fn observe(&self, _: &Event) -> Result<()> {
        Ok(())
    }
}
