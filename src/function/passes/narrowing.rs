//! Converts a weight to a half float before a loop, in place of at each of its steps.

use std::sync::Arc;

use crate::eager::Flow;
use crate::error::Result;
use crate::function::bodies::{ScanForm, body};
use crate::function::definition::Function;
use crate::function::graph::{Graph, Node, Value};
use crate::ops::views::CAST;
use crate::tensor::Spec;

/// `None` if no loop has such a conversion.
pub(super) fn hoisted(graph: &Graph) -> Result<Option<Graph>> {
    let has_any = |node: &Node| conversions(node).is_some_and(|(_, casts)| !casts.is_empty());
    let hoist = |new: &mut Graph, node: &Node, inputs: &[Value]| {
        let Some((step, casts)) = conversions(node).filter(|(_, casts)| !casts.is_empty()) else { return Ok(None) };
        let converted = casts.iter().map(|&cast| made_outside(step, cast, new, inputs)).collect::<Result<Vec<_>>>()?;
        let mut attrs = node.attrs.clone();
        for name in ["body", "condition"].into_iter().filter(|name| node.attrs.get(name).is_some()) {
            let taken = if name == "body" { &casts[..] } else { &[] };
            let graph = taking(body(&node.attrs, name)?.graph(), &new.specs_of(&converted), taken)?;
            attrs = attrs.with(name, Arc::new(Function::new(graph, Vec::new())));
        }
        Ok(Some(new.push(Node { attrs, ..node.with_inputs(&[inputs, &converted].concat()) })?.into_vec()))
    };
    graph.nodes.iter().any(has_any).then(|| graph.rewrite(hoist)).transpose()
}

/// A loop's body, and the half floats that it makes from views of what it captures.
fn conversions(node: &Node) -> Option<(&Graph, Vec<Value>)> {
    let step = node.flow().and_then(|_| body(&node.attrs, "body").ok())?.graph();
    let varying = match node.flow()? {
        Flow::Scan => ScanForm::of(&node.attrs).carried + ScanForm::of(&node.attrs).scanned,
        Flow::While => step.outputs.len(),
        _ => return None,
    };
    let is_captured = |mut value: Value| {
        while let Some(view) = step.producer(value).filter(|it| is_view(it)) {
            value = view.inputs[0];
        }
        step.parameters[varying..].contains(&value)
    };
    let is_narrowing = |it: &&Node| *it.op == CAST && step.dtype(it.output()).is_half() && is_captured(it.inputs[0]);
    Some((step, step.nodes.iter().filter(is_narrowing).map(Node::output).collect()))
}

fn is_view(node: &Node) -> bool {
    node.is_pure() && node.inputs.len() == 1 && node.op.facts.view.is_the_rule()
}

/// One of those conversions, or a view on the way to it, in the graph that gives the loop these `inputs`.
fn made_outside(step: &Graph, value: Value, outside: &mut Graph, inputs: &[Value]) -> Result<Value> {
    let (mut chain, mut source) = (Vec::new(), value);
    while let Some(node) = step.producer(source) {
        chain.push((node, node.outputs().position(|it| it == source).expect("it makes the value")));
        source = node.inputs[0];
    }
    let start = inputs[step.parameters.iter().position(|&it| it == source).expect("it is a capture")];
    chain.into_iter().rev().try_fold(start, |x, (node, output)| Ok(outside.push(node.with_inputs(&[x]))?[output]))
}

/// The graph with further parameters, of which the first replace the values `taken`.
fn taking(graph: &Graph, further: &[Spec], taken: &[Value]) -> Result<Graph> {
    let mut new = Graph::new();
    let own = Vec::from_iter(graph.parameter_specs().into_iter().map(|spec| new.push_parameter(spec)));
    let further = Vec::from_iter(further.iter().map(|spec| new.push_parameter(spec.clone())));
    let outputs = new.splice(graph, &own, &mut |_, node, _| {
        Ok(taken.iter().position(|&value| node.outputs().eq([value])).map(|at| vec![further[at]]))
    })?;
    new.returning(outputs).pruned()
}
