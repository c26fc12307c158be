//! Scans whose length is known only when they run: the derivatives of a `while_loop`, once its steps are counted.
//!
//! The op takes the count, and then the arguments of its function. That function's first parameter holds the numbers
//! of the steps. It is traced as if there were none, and only scans touch what has that length, so it serves for any.

use std::sync::Arc;

use super::closure::{Closed, take_inputs};
use super::rehearsal::as_body;
use super::scan::SCAN;
use crate::eager::{Attrs, Call, Flow, Line, Op, attrs};
use crate::error::{Result, ensure};
use crate::function::Function;
use crate::function::bodies::{ScanForm, body, infer_body};
use crate::function::graph::{Graph, Node, Value};
use crate::function::small_loops;
use crate::function::tracer::{self, Body};
use crate::tensor::{DType, Spec, Tensor};

pub(super) fn steps_spec() -> Spec {
    Spec::new([0], DType::I64)
}

/// Calls `body` on the numbers up to `count`, by the op `sweeps` if this is a trace.
pub(in crate::function) fn over_steps(
    sweeps: &'static Op,
    count: &Tensor,
    line: Line,
    body: Body,
) -> Result<Vec<Tensor>> {
    if !tracer::is_tracing() {
        return body(vec![steps(count)?]);
    }
    let closed = Closed::new(&[steps_spec()], &mut [body], line)?;
    let attrs = attrs!(body = as_body(only_scans(closed.functions[0].graph())?));
    Node::new(sweeps, &[], attrs, line).replay_on([vec![count.clone()], closed.captured].concat())
}

fn steps(count: &Tensor) -> Result<Tensor> {
    let length = usize::try_from(count.try_item::<i64>()?).unwrap_or(0);
    let steps =
        Tensor::build(&[length], |steps: &mut [i64]| steps.iter_mut().zip(0..).for_each(|(step, at)| *step = at))?;
    Ok(steps.placed_like(count))
}

/// By value: whether it has a place for each step.
pub(in crate::function) fn stacks(graph: &Graph) -> Vec<bool> {
    let mut is_stack = vec![false; graph.specs.len()];
    is_stack[graph.parameters[0].index()] = true;
    for node in &graph.nodes {
        if node.inputs.iter().any(|value| is_stack[value.index()]) {
            let carried = if is_scan(node) { ScanForm::of(&node.attrs).carried } else { 0 };
            node.outputs().skip(carried).for_each(|value| is_stack[value.index()] = true);
        }
    }
    is_stack
}

fn is_scan(node: &Node) -> bool {
    node.flow() == Some(Flow::Scan)
}

/// Puts the elementwise ops by which a tape adds up stacks into scans of their own.
fn only_scans(graph: &Graph) -> Result<Graph> {
    let is_stack = stacks(graph);
    graph.rewrite(|new, node, inputs| {
        let is_cut = Vec::from_iter(node.inputs.iter().map(|value| is_stack[value.index()]));
        if is_scan(node) || !is_cut.contains(&true) {
            return Ok(None);
        }
        let (mut step, mut order) = (Graph::new(), Vec::from_iter(0..inputs.len()));
        order.sort_by_key(|&at| !is_cut[at]);
        step.push_parameter(Spec::scalar(DType::I64));
        let mut operands = inputs.to_vec();
        for &at in &order {
            let spec = new.spec_of(inputs[at]);
            operands[at] = step.push_parameter(spec.with_shape(&spec.shape()[usize::from(is_cut[at])..]));
        }
        let results = step.push(node.with_inputs(&operands))?.into_vec();
        let (body, scanned) = (as_body(step.returning(results)), 1 + is_cut.iter().filter(|&&it| it).count());
        let attrs = attrs!(body = body, carried = 0, scanned = scanned, reverse = false, history = false);
        let inputs: Vec<Value> = [new.parameters[0]].into_iter().chain(order.iter().map(|&at| inputs[at])).collect();
        Ok(Some(new.push(Node::new(&SCAN, &inputs, attrs, node.line))?.into_vec()))
    })
}

pub(super) fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ensure!(*inputs[0] == Spec::scalar(DType::I64), "the count must be i64[], but is {}", inputs[0]);
    let outputs = infer_body(attrs, "body", &[&[&steps_spec()], &inputs[1..]].concat())?;
    let graph = body(attrs, "body")?.graph();
    let is_stack = stacks(graph);
    let is_fit = |node: &Node| {
        let ScanForm { carried, scanned, .. } =
            if is_scan(node) { ScanForm::of(&node.attrs) } else { ScanForm::default() };
        let cut = Vec::from_iter((0..node.inputs.len()).filter(|&at| is_stack[node.inputs[at].index()]));
        cut.is_empty()
            || (cut.into_iter().eq(carried..carried + scanned) && node.inputs[carried] == graph.parameters[0])
    };
    let is_confined = graph.nodes.iter().all(is_fit) && graph.outputs.iter().all(|value| !is_stack[value.index()]);
    ensure!(is_confined, "only scans, which take the steps first, may use what has their length");
    Ok(outputs)
}

pub(super) fn kernel(call: &mut Call) -> Result<Vec<Tensor>> {
    small_loops::run(call).map_or_else(|| carry_out(take_inputs(call), body(call.attrs, "body")?), Ok)
}

/// The top level is not optimised, since its lengths are not those of the trace. The scans' bodies are.
pub(super) fn carry_out(mut inputs: Vec<Tensor>, function: &Function) -> Result<Vec<Tensor>> {
    inputs[0] = steps(&inputs[0])?;
    function.graph().replay(inputs)
}

pub(super) fn with_body(function: Function) -> Attrs {
    attrs!(body = Arc::new(function))
}
