//! Lets a derivative run a loop again without its effects.
//!
//! The first run notes what each read, draw and stateful op gave. The second recalls that, whatever other threads have
//! done meanwhile. A place in a journal is a cursor, which graphs carry like any tensor: its number, and a position.

use std::sync::Arc;

use super::closure::{record, specs};
use super::cond::rehearsal;
use super::rebuild::{WithState, rebuild};
use crate::eager::{AttrType, Attrs, Composite, Effect, Flow, Input, Op, attrs, define_ops};
use crate::error::Result;
use crate::function::Function;
use crate::function::bodies::{body, infer_body};
use crate::function::graph::{Graph, Node};
use crate::gradients::Partial;
use crate::state::notes::{NOTE, RECALL, cursor_spec, recall};
use crate::tape::{Derivatives, Pull};
use crate::tensor::{Spec, Tensor};

define_ops!(
    /// What was noted at the cursor, as the results of `function` on the further inputs, whose derivatives it has.
    static REENACT: Op = Op::new("Reenact", 1..=usize::MAX, infer_reenact, recall)
        .with_attrs(&[("function", AttrType::Object)])
        .portable()
        .holding_functions(&Composite { flow: Flow::Reenact, call: record, derivatives: &DERIVATIVES });
);

static DERIVATIVES: Derivatives = Derivatives {
    gradients: |Pull { attrs, inputs, outputs, seeds, demands, sources, registry, .. }| {
        let function = rehearsal(body(attrs, "function")?, &inputs[1..], &outputs);
        Ok([vec![Partial::ABSENT], function.gradients(&seeds, demands[1..].to_vec(), &sources, registry)?].concat())
    },
    tangents: |event, tangents| {
        let inputs: Vec<_> = event.inputs[1..].iter().map(|input| Tensor::clone(input)).collect();
        Ok(rehearsal(body(event.attrs, "function")?, &inputs, event.outputs).tangents(&tangents[1..])?.1)
    },
};

/// The cursor of a journal that has yet to be started.
pub(super) fn blank() -> Tensor {
    Tensor::new([0i64, 0])
}

/// The start of a cursor's journal.
pub(super) fn rewound(cursor: &Tensor) -> Tensor {
    cursor * Tensor::new([1i64, 0])
}

/// Replays a graph within a trace, and notes what cannot be computed again. It also gives the cursor after that.
pub(super) fn noting(graph: &Graph, arguments: Vec<Tensor>, cursor: Tensor) -> Result<(Vec<Tensor>, Tensor)> {
    at_each_effect(graph, arguments, cursor, |node, inputs, cursor| {
        let outputs = node.replay_on(inputs)?;
        if outputs.is_empty() {
            return Ok((outputs, vec![cursor]));
        }
        let after = record(&NOTE, [&[cursor], &outputs[..]].concat(), &attrs!(), node.line)?;
        Ok((outputs, after))
    })
}

/// Replays a graph that has been run by [`noting`]. Its variables must be stand-ins, as they are changed again.
pub(super) fn recalling(graph: &Graph, arguments: Vec<Tensor>, cursor: Tensor) -> Result<(Vec<Tensor>, Tensor)> {
    at_each_effect(graph, arguments, cursor, |node, inputs, cursor| {
        let at = |offset: usize| &cursor + Tensor::new([0, offset as i64]);
        let outputs = if node.op.effect() != Effect::Unknown {
            let recall =
                |(offset, value)| Ok(record(&RECALL, vec![at(offset), value], &attrs!(), node.line)?.remove(0));
            node.replay_on(inputs)?.into_iter().enumerate().map(recall).collect::<Result<_>>()?
        } else if node.outputs.is_empty() {
            Vec::new()
        } else {
            let function =
                Arc::new(Function::of_body(specs(&inputs), node.line, &mut |inputs| node.replay_on(inputs))?);
            record(&REENACT, [vec![cursor.clone()], inputs].concat(), &attrs!(function = function), node.line)?
        };
        let after = at(outputs.len());
        Ok((outputs, vec![after]))
    })
}

/// Gives the outputs of a node that reads or changes something, and the cursor after it.
type AtEffect = fn(&Node, Vec<Tensor>, Tensor) -> Result<WithState>;

fn at_each_effect(
    graph: &Graph,
    arguments: Vec<Tensor>,
    mut cursor: Tensor,
    each: AtEffect,
) -> Result<(Vec<Tensor>, Tensor)> {
    let results = graph.replay_with(arguments, &mut |node, inputs: &[Input]| {
        let inputs = || Vec::from_iter(inputs.iter().map(|input| Tensor::clone(input)));
        let (outputs, mut after) = match node.op.effect() {
            Effect::Reads if graph.is_on_local_variable(node) => return Ok(None),
            Effect::Reads | Effect::Updates { .. } | Effect::Unknown => each(node, inputs(), cursor.clone())?,
            Effect::None if !node.is_pure() => {
                rebuild(node, &inputs(), vec![cursor.clone()], &mut |body, arguments, state| {
                    let (results, after) = at_each_effect(body, arguments, state[0].clone(), each)?;
                    Ok((results, vec![after]))
                })?
            }
            Effect::None | Effect::Creates | Effect::Assigns | Effect::Checks => return Ok(None),
        };
        cursor = after.remove(0);
        Ok(Some(outputs))
    })?;
    Ok((results, cursor))
}

fn infer_reenact(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    cursor_spec(inputs[0]).and_then(|_| infer_body(attrs, "function", &inputs[1..]))
}

/// The graph without the journals that it keeps only against other threads, for when its variables are its own.
pub(in crate::function) fn without_recalls(graph: &Graph) -> Result<Graph> {
    let rewritten = graph.rewrite(|new, node, inputs| {
        if *node.op == RECALL {
            return Ok(Some(vec![inputs[1]]));
        }
        let mut attrs = node.attrs.clone();
        for &(name, _) in node.op.attrs() {
            if let Some(body) = node.attrs.object::<Function>(name).filter(|body| body.ops().contains(&&RECALL)) {
                attrs = attrs.with(name, Arc::new(Function::new(without_recalls(body.graph())?, Vec::new())));
            }
        }
        Ok(Some(new.push_inferred(Node { attrs, ..node.with_inputs(inputs) }, graph.output_specs_of(node)).into_vec()))
    });
    rewritten?.pruned()
}
