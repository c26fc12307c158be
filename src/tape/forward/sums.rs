//! Tangents that a loop adds up. They should cost only what each step adds, and lose nothing to a half float.

use std::cell::RefCell;

use super::table::{Table, Value};
use crate::eager::observers::Event;
use crate::eager::{Input, Op, execute};
use crate::error::Result;
use crate::ops::indexing::{SCATTER_ADD, TAKE_ADD};
use crate::ops::slicing::{SLICE_ADD, SLICE_ASSIGN};
use crate::ops::views::{BROADCAST_TO, CONTIGUOUS, FLIP, PERMUTE, RESHAPE};
use crate::tensor::Tensor;

type Rule<'a> = &'a dyn Fn(&Event, &[Option<Tensor>]) -> Result<Vec<Option<Tensor>>>;

/// Whether the op is linear, and changes only a part of its first input.
pub(super) fn updates_in_place(op: &Op) -> bool {
    [&SLICE_ADD, &SLICE_ASSIGN, &TAKE_ADD, &SCATTER_ADD].contains(&op)
}

/// The tangent of such an op, which reads no value of that input. If the input ends here, its tangent is written over.
pub(super) fn updated(table: &RefCell<Table>, event: &Event, tangents: &mut [Option<Tensor>]) -> Result<Value> {
    let is_reused = matches!(&event.inputs[0], Input::Owned(first) if first.clone_count() == 1);
    if is_reused {
        table.borrow_mut().remove(&event.inputs[0]);
    }
    let inputs = event.inputs.iter().zip(tangents).map(|(input, tangent)| match tangent.take() {
        Some(tangent) => tangent.into(),
        None if input.dtype().is_float() => Tensor::repeated(0.0, input.spec()).placed_like(input).into(),
        None => Input::Borrowed(input),
    });
    let tangent = execute(event.op, &mut inputs.collect::<Vec<_>>(), event.attrs, event.line)?.remove(0);
    Ok(Value { is_reused, ..Value::new(tangent) })
}

/// Whether the op may be a link in a running sum of half floats.
pub(super) fn works_in_f32(table: &RefCell<Table>, event: &Event) -> bool {
    let is_view = || [&RESHAPE, &PERMUTE, &BROADCAST_TO, &FLIP, &CONTIGUOUS].contains(&event.op);
    event.outputs.iter().any(|y| y.dtype() != y.dtype().widened())
        && (event.op.as_pointwise().is_some() || (is_view() && table.borrow().unrounded(&event.inputs[0]).is_some()))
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
