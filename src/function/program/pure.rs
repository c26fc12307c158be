//! Takes the state and the errors out of a graph.
//!
//! The status of its checks is first made into one more variable: a check assigns to it, every other assignment keeps
//! the old value once it is set, and a loop ends on it. Then all variables are threaded through as plain values.

use std::sync::Arc;

use super::lower::lower;
use super::target::Target;
use crate::device::placement::TO_DEVICE;
use crate::device::routine::{Check, Routine};
use crate::eager::{Attrs, Effect, Line, Op};
use crate::error::Result;
use crate::function::Function;
use crate::function::access::Access;
use crate::function::control::threading::{Gradients, threaded};
use crate::function::graph::{Graph, Node, Value};
use crate::function::tracer::{self, Body};
use crate::ops::assertion::ASSERT;
use crate::state::variable::{ASSIGN, NEW_VARIABLE, READ_VARIABLE};
use crate::tensor::{DType, Spec, Tensor};

/// The routine for a graph that the target holds. For each handle that the graph takes, it takes the variable's value.
/// After the graph's outputs it returns the new value of each variable that the graph writes.
pub(super) fn routine(graph: &Graph, target: &Target) -> Result<Routine> {
    let line = graph.nodes.first().map_or(std::panic::Location::caller(), |node| node.line);
    let (accesses, mut gates) = (graph.accesses(), Gates::default());
    let mut closed = Graph::new();
    let mut arguments: Vec<_> = graph.parameter_specs().into_iter().map(|spec| closed.push_parameter(spec)).collect();
    for (argument, _) in arguments.iter_mut().zip(&accesses).filter(|&(_, &access)| access != Access::None) {
        *argument = add(&mut closed, &NEW_VARIABLE, &[*argument], line)?[0];
    }
    let mut status = None;
    if let Some(witnesses) = most_witnesses(graph) {
        let clear = closed.constant(&Tensor::zeros([1 + witnesses], DType::I64));
        status = add(&mut closed, &NEW_VARIABLE, &[clear], line)?.pop();
    }
    let mut outputs = gates.splice(&mut closed, graph, &arguments, status)?;
    let written = (0..accesses.len()).filter(|&at| accesses[at] == Access::Write);
    let replacements: Vec<_> = written.zip(outputs.len()..).collect();
    for handle in replacements.iter().map(|&(at, _)| arguments[at]).chain(status) {
        outputs.extend(add(&mut closed, &READ_VARIABLE, &[handle], line)?);
    }

    let mut pure = closed.returning(outputs);
    if has_state(&pure) {
        let thread: Body = &mut |arguments| Ok(threaded(&pure, arguments, &[], Gradients::Dropped)?.0);
        pure = target.decomposed(&tracer::trace_decomposition(graph.parameter_specs(), line, thread)?)?;
    }
    lower(&pure, &replacements, gates.checks)
}

fn has_state(graph: &Graph) -> bool {
    graph.nodes.iter().any(|node| node.op.is_stateful() || node.bodies().any(|body| has_state(body.graph())))
}

/// `None` if there is no check.
fn most_witnesses(graph: &Graph) -> Option<usize> {
    graph.nodes.iter().filter_map(most_witnesses_in).max()
}

fn most_witnesses_in(node: &Node) -> Option<usize> {
    let own = (*node.op == ASSERT).then(|| node.inputs.len() - 1);
    own.or_else(|| node.bodies().filter_map(|body| most_witnesses(body.graph())).max())
}

/// Rewrites graphs so that they heed a status, in the form that [`Routine::checks`] describes.
#[derive(Default)]
struct Gates {
    checks: Vec<Check>,
    /// Whether a check could have failed by now.
    are_set: bool,
}

impl Gates {
    /// Adds the nodes of `source`, which are given the handle of the status.
    fn splice(
        &mut self,
        graph: &mut Graph,
        source: &Graph,
        arguments: &[Value],
        status: Option<Value>,
    ) -> Result<Vec<Value>> {
        graph.splice(source, arguments, &mut |graph, node, inputs| {
            // A loop's check comes before the assignments of its next step.
            self.are_set |= most_witnesses_in(node).is_some();
            match status.filter(|_| self.are_set) {
                // Its input is on the device already.
                _ if *node.op == TO_DEVICE => Ok(Some(inputs.to_vec())),
                Some(status) if *node.op == ASSERT => self.check(graph, node, inputs, status).map(Some),
                Some(status) if node.op.effect() == Effect::Assigns => assign(graph, node, inputs, status).map(Some),
                Some(status) if node.bodies().next().is_some() => self.control(graph, node, inputs, status).map(Some),
                _ => Ok(None),
            }
        })
    }

    fn check(&mut self, graph: &mut Graph, node: &Node, inputs: &[Value], status: Value) -> Result<Vec<Value>> {
        let witnesses = inputs[1..].iter().map(|&witness| graph.dtype(witness)).collect();
        self.checks.push(Check { attrs: node.attrs.clone(), line: node.line, witnesses });
        let (number, width) = (self.checks.len() as i64, graph.spec_of(status).numel());
        let before = add(graph, &READ_VARIABLE, &[status], node.line)?;
        let after = compute(graph, &[&before, inputs].concat(), node.line, &|inputs| {
            let [before, holds, witnesses @ ..] = inputs else { unreachable!("an `Assert` has a condition") };
            let mut words = vec![Tensor::new([number])];
            words.extend(witnesses.iter().map(|witness| Check::encoded(witness).reshape([1])));
            words.extend((words.len()..width).map(|_| Tensor::new([0i64])));
            is_clear(before).logical_and(holds.logical_not()).select(Tensor::concat(&words, 0), before)
        })?;
        add(graph, &ASSIGN, &[status, after], node.line)
    }

    /// Each body takes the status as one more capture.
    fn control(&mut self, graph: &mut Graph, node: &Node, inputs: &[Value], status: Value) -> Result<Vec<Value>> {
        let mut attrs = node.attrs.clone();
        for (name, _) in node.op.attrs() {
            let Some(source) = node.attrs.object::<Function>(name).map(Function::graph) else { continue };
            let mut body = Graph::new();
            let arguments: Vec<_> = source.parameter_specs().into_iter().map(|it| body.push_parameter(it)).collect();
            let inner = body.push_parameter(graph.spec_of(status).clone());
            let mut outputs = self.splice(&mut body, source, &arguments, Some(inner))?;
            if let Some(holds) = outputs.last_mut().filter(|_| *name == "condition") {
                let now = add(&mut body, &READ_VARIABLE, &[inner], node.line)?[0];
                *holds = compute(&mut body, &[*holds, now], node.line, &|x| x[0].logical_and(is_clear(&x[1])))?;
            }
            attrs = attrs.with(*name, Arc::new(Function::new(body.returning(outputs), Vec::new())));
        }
        Ok(graph.push(Node { attrs, ..node.with_inputs(&[inputs, &[status]].concat()) })?.into_vec())
    }
}

fn assign(graph: &mut Graph, node: &Node, inputs: &[Value], status: Value) -> Result<Vec<Value>> {
    let (handle, new, line) = (inputs[0], inputs[1], node.line);
    let (now, old) = (add(graph, &READ_VARIABLE, &[status], line)?[0], add(graph, &READ_VARIABLE, &[handle], line)?[0]);
    let value = compute(graph, &[now, new, old], line, &|x| is_clear(&x[0]).select(&x[1], &x[2]))?;
    add(graph, &ASSIGN, &[handle, value], line)
}

fn is_clear(status: &Tensor) -> Tensor {
    status.narrow(0, 0, 1).squeeze(0).eq(0)
}

fn add(graph: &mut Graph, op: &'static Op, inputs: &[Value], line: Line) -> Result<Vec<Value>> {
    Ok(graph.push(Node::new(op, inputs, Attrs::new(), line))?.into_vec())
}

/// Adds the ops of a formula, which go by the user's line.
fn compute(graph: &mut Graph, inputs: &[Value], line: Line, formula: &dyn Fn(&[Tensor]) -> Tensor) -> Result<Value> {
    let specs: Vec<Spec> = graph.specs_of(inputs);
    let outputs = graph.splice(Function::trace(&specs, formula)?.graph(), inputs, &mut |graph, node, inputs| {
        Ok(Some(graph.push(Node { line, ..node.with_inputs(inputs) })?.into_vec()))
    })?;
    Ok(outputs[0])
}
