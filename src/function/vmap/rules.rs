//! One op on a whole batch: by its own batching rule, or else as its axes map.

use crate::eager::facts::{AxisMap, Share, Way};
use crate::eager::{Attrs, Batch, Input, execute};
use crate::error::error;
use crate::function::graph::{Graph, Node};
use crate::ops::batching::Batched;
use crate::tensor::Tensor;

/// The outputs, each with the batch axis. `None` leaves the node to a loop over `inputs`, of which more may then be
/// `batched`.
pub(super) fn apply(
    graph: &Graph,
    node: &Node,
    inputs: &mut Vec<Tensor>,
    batched: &mut Vec<bool>,
    size: usize,
) -> Batched {
    let call = |inputs: Vec<Tensor>, attrs: &Attrs| {
        execute(node.op, &mut Vec::from_iter(inputs.into_iter().map(Input::Owned)), attrs, node.line)
    };
    graph.with_call_spec(node, |&example| {
        let mut batch =
            Batch { example, inputs: std::mem::take(inputs), batched: std::mem::take(batched), size, call: &call };
        let outputs = match by_own_rule(node, &mut batch)? {
            None => by_axes(node, &mut batch)?,
            outputs => outputs,
        };
        (*inputs, *batched) = (batch.inputs, batch.batched);
        Ok(outputs)
    })
}

fn by_own_rule(node: &Node, batch: &mut Batch) -> Batched {
    let Some(rule) = node.op.facts.batching else { return Ok(None) };
    let Some(outputs) = rule(batch)? else { return Ok(None) };
    let wanted: Vec<_> = batch.output_specs().iter().map(|spec| spec.with_shape(batch.of_each(spec.shape()))).collect();
    let given: Vec<_> = outputs.iter().map(Tensor::spec).collect();
    if !given.iter().copied().eq(&wanted) {
        let (op, line) = (node.op, node.line);
        return Err(error!(Internal, "the batching rule of {op:?}, at {line}, returned {given:?} for {wanted:?}"));
    }
    Ok(Some(outputs))
}

fn by_axes(node: &Node, batch: &mut Batch) -> Batched {
    let example = batch.example;
    let attrs = || node.op.attrs_for_shape(example.attrs, &batch.of_each(example.output()));
    match node.op.facts.axes {
        None | Some(AxisMap::Indivisible) => Ok(None),
        Some(AxisMap::Broadcasting(_)) => {
            let attrs = attrs();
            (0..batch.inputs.len()).for_each(|index| batch.align(index, example.output().len()));
            batch.run(&attrs).map(Some)
        }
        Some(AxisMap::Leading(last)) => {
            let attrs = attrs();
            leading(batch, last.min(1), &attrs)
        }
        Some(AxisMap::Along | AxisMap::SummingAlong) => {
            let axes: Vec<_> = example.named_axes().iter().map(|&axis| axis as i64 + 1).collect();
            let attrs = match example.attrs.get("axis") {
                Some(_) => example.attrs.clone().with("axis", axes[0]),
                None => example.attrs.clone().with("axes", &*axes),
            };
            leading(batch, axes.len().min(1), &attrs)
        }
        Some(AxisMap::Listed(ways)) => {
            let usable = ways(&example).into_iter().filter(|way| can_join(batch, way));
            match usable.min_by_key(|way| repeated_elements(batch, way)) {
                Some(way) => batch.run_joined(&way),
                None => Ok(None),
            }
        }
    }
}

/// An op that lets a scalar stand for one element along its axis is given that axis, so as not to work along the batch.
fn leading(batch: &mut Batch, least_rank: usize, attrs: &Attrs) -> Batched {
    for index in 0..batch.inputs.len() {
        batch.give_batch_axis(index);
        batch.align(index, least_rank);
    }
    let mut outputs = batch.run(attrs)?;
    for (output, spec) in outputs.iter_mut().zip(batch.output_specs()) {
        if output.rank() != spec.rank() + 1 {
            *output = output.reshape(batch.of_each(spec.shape()));
        }
    }
    Ok(Some(outputs))
}

fn can_join(batch: &Batch, way: &Way) -> bool {
    let is_cut = |share: &Share| matches!(share, Share::Cut(_));
    let cuts_the_batched = way.inputs.iter().zip(&batch.batched).all(|(share, batched)| is_cut(share) || !batched);
    cuts_the_batched && way.outputs.iter().all(is_cut) && !(way.is_grouped && batch.size == 0)
}

/// Of the shared inputs, what must be copied for each example.
fn repeated_elements(batch: &Batch, way: &Way) -> usize {
    let is_repeated = |&index: &usize| batch.is_shared(index) && way.inputs[index] != Share::Whole;
    (0..way.inputs.len()).filter(is_repeated).map(|index| batch.inputs[index].numel()).sum()
}
