//! Tangents that a loop adds up. They should cost only what each step adds, and lose nothing to a half float.

use std::cell::RefCell;

use super::table::{Table, Value};
use crate::eager::facts::Linearity;
use crate::eager::observers::Event;
use crate::eager::{Input, Op, execute};
use crate::error::Result;
use crate::ops::slicing::SLICE_ASSIGN;
use crate::tensor::Tensor;

type Rule<'a> = &'a dyn Fn(&Event, &[Option<Tensor>]) -> Result<Vec<Option<Tensor>>>;

/// Whether the op is linear, and changes only a part of its first input.
pub(super) fn updates_in_place(op: &Op) -> bool {
    op.facts.linearity == Linearity::AddsToFirst || *op == SLICE_ASSIGN
}

/// The tangent of such an op, which reads no value of that input. If the input ends here, its tangent is written over.
pub(super) fn updated(table: &RefCell<Table>, event: &Event, tangents: &mut [Option<Tensor>]) -> Result<Value> {
    let is_reused = matches!(&event.inputs[0], Input::Owned(first) if first.clone_count() == 1);
    if is_reused {
        table.borrow_mut().remove(&event.inputs[0]);
    }
    if event.op.facts.linearity == Linearity::AddsToFirst && tangents[1..].iter().all(Option::is_none) {
        return Ok(Value { is_reused: true, ..Value::new(tangents[0].take().expect("an input has a tangent")) });
    }
    let inputs = event.inputs.iter().zip(tangents).map(|(input, tangent)| match tangent.take() {
        Some(tangent) => tangent.into(),
        None if input.dtype().is_differentiable() => Tensor::repeated(0.0, input.spec()).placed_like(input).into(),
        None => Input::Borrowed(input),
    });
    let tangent = execute(event.op, &mut inputs.collect::<Vec<_>>(), event.attrs, event.line)?.remove(0);
    Ok(Value { is_reused, ..Value::new(tangent) })
}

/// Whether the op may be a link in a running sum of half floats.
pub(super) fn works_in_f32(table: &RefCell<Table>, event: &Event) -> bool {
    let ([output], facts) = (event.outputs, &event.op.facts) else { return false };
    let passes_on = |x: &Tensor| x.numel() == output.numel() && table.borrow().unrounded(x).is_some();
    let is_view = facts.view.is_the_rule() && facts.linearity == Linearity::Joint;
    output.dtype() != output.dtype().widened()
        && (event.op.as_pointwise().is_some() || (is_view && passes_on(&event.inputs[0])))
}

/// Runs `rule` as if the op had been on f32, and keeps what it gives beside the rounded tangent.
pub(super) fn in_f32(
    table: &RefCell<Table>,
    event: &Event,
    tangents: &[Option<Tensor>],
    rule: Rule,
) -> Result<Vec<Option<Value>>> {
    let wide_tangent = |(input, tangent): (&Input, &Option<Tensor>)| {
        let unrounded = table.borrow().unrounded(input);
        unrounded.or_else(|| tangent.as_ref().map(Tensor::widened))
    };
    let tangents: Vec<_> = event.inputs.iter().zip(tangents).map(wide_tangent).collect();
    let inputs: Vec<Input> = event.inputs.iter().map(|x| x.widened().into()).collect();
    let results = rule(&Event { inputs: &inputs, outputs: &[event.outputs[0].widened()], ..*event }, &tangents)?;
    let rounded =
        |wide: Tensor| Value { unrounded: Some(wide.clone()), ..Value::new(wide.cast(event.outputs[0].dtype())) };
    Ok(results.into_iter().map(|tangent| tangent.map(rounded)).collect())
}
