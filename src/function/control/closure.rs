//! Turns the closures of one control-flow op into functions that take all they capture as further parameters, and
//! calls the op.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use crate::eager::observers::{Audience, Role};
use crate::eager::{Attrs, Call, Effect, Input, Line, Op, execute};
use crate::error::{Result, ensure};
use crate::function::Function;
use crate::function::access::Access;
use crate::function::graph::{Graph, Node, Value};
use crate::function::tracer::{self, Body, Captures, Trace};
use crate::ops::views::STOP_GRADIENT;
use crate::state::variable::READ_VARIABLE;
use crate::tensor::{DType, Spec, Tensor, TensorId};

/// Each function takes its own arguments, and then the captures.
pub(in crate::function) struct Closed {
    pub(in crate::function) functions: Vec<Arc<Function>>,
    pub(in crate::function) captured: Vec<Tensor>,
}

impl Closed {
    pub(in crate::function) fn new(parameters: &[Spec], bodies: &mut [Body], line: Line) -> Result<Self> {
        let traces = bodies.iter_mut().map(|body| tracer::trace(parameters.to_vec(), Captures::Lifted, line, *body));
        Self::of(parameters, &traces.collect::<Result<Vec<_>>>()?)
    }

    /// A variable that the bodies only read is read once, here, and captured as a value.
    pub(in crate::function) fn of<'t>(parameters: &[Spec], traces: &'t [Trace]) -> Result<Self> {
        let mut seen = HashSet::new();
        let used = |trace: &'t Trace| {
            let is_used: HashSet<_> =
                trace.graph.nodes.iter().flat_map(|node| &node.inputs).chain(&trace.graph.outputs).collect();
            let lifted = trace.graph.parameters[parameters.len()..].iter().zip(&trace.lifted);
            lifted.filter(move |(value, _)| is_used.contains(value)).map(|(_, tensor)| tensor)
        };
        let lifted = Vec::from_iter(traces.iter().flat_map(used).filter(|it| seen.insert(it.id())));
        let reads = hoisted_reads(parameters.len(), traces);
        let function = |trace: &Trace| {
            let mut graph = Graph::new();
            let mut arguments: Vec<_> = parameters.iter().map(|spec| graph.push_parameter(spec.clone())).collect();
            let inside: HashMap<_, _> =
                lifted.iter().map(|it| (it.id(), graph.push_parameter(it.spec().clone()))).collect();
            // No node takes what was left out.
            arguments.extend(trace.lifted.iter().map(|it| inside.get(&it.id()).copied().unwrap_or(Value(u32::MAX))));
            let values: HashSet<_> = reads.keys().map(|id| inside[id]).collect();
            let outputs = graph.splice(&trace.graph, &arguments, &mut |graph, node, inputs| {
                Ok(match inputs {
                    _ if node.op.effect() != Effect::Reads => None,
                    [value] if values.contains(value) && node.hidden => {
                        Some(graph.push(Node { op: &STOP_GRADIENT, ..node.with_inputs(inputs) })?.into_vec())
                    }
                    [value] if values.contains(value) => Some(vec![*value]),
                    _ => None,
                })
            })?;
            Ok(Arc::new(Function::new(graph.returning(outputs), Vec::new())))
        };
        let capture = |tensor: &&Tensor| match reads.get(&tensor.id()) {
            Some(read) => Ok(read.as_called(|| read.replay(&mut [Input::Borrowed(tensor)]))?.remove(0)),
            None => Ok(Tensor::clone(tensor)),
        };
        let functions = traces.iter().map(function).collect::<Result<_>>()?;
        Ok(Self { functions, captured: lifted.iter().map(capture).collect::<Result<_>>()? })
    }

    /// The position of the parameter that a function returns as its result `index`, if it does.
    pub(super) fn passed_through(&self, function: usize, index: usize) -> Option<usize> {
        let graph = self.functions[function].graph();
        let value = graph.outputs[index];
        graph.parameters.binary_search(&value).ok()
    }
}

impl Function {
    /// A closure of one tensor, as a function of that and of what it captured, and those captures.
    pub(crate) fn closed_over(parameter: &Spec, line: Line, body: Body) -> Result<(Self, Vec<Tensor>)> {
        let Closed { functions, captured } = Closed::new(std::slice::from_ref(parameter), &mut [body], line)?;
        Ok((Self::clone(&functions[0]), captured))
    }
}

/// For each captured variable that nothing in the traces could change, one of its reads: a visible one if there is any.
fn hoisted_reads(own: usize, traces: &[Trace]) -> HashMap<TensorId, &Node> {
    let (mut reads, mut others) = (HashMap::<TensorId, &Node>::new(), HashSet::new());
    for Trace { graph, lifted, .. } in traces {
        let ids: HashMap<_, _> = graph.parameters[own..].iter().zip(lifted.iter().map(Tensor::id)).collect();
        for node in &graph.nodes {
            if node.has_unknown_effects() {
                return HashMap::new();
            }
            for &id in node.inputs.iter().filter_map(|value| ids.get(value)) {
                if node.op.effect() != Effect::Reads {
                    others.insert(id);
                } else if reads.get(&id).is_none_or(|read| read.hidden) {
                    reads.insert(id, node);
                }
            }
        }
    }
    reads.retain(|id, _| !others.contains(id));
    reads
}

/// Whether a tape or an accumulator will hear of the next op, which must then keep what its derivatives need.
pub(in crate::function) fn is_differentiated() -> bool {
    Audience::current().iter().flat_map(Audience::listening).any(|entry| entry.role != Role::Checker)
}

/// The positions of the inputs of a call that are variables' handles, each with the variable's value now. A tape starts
/// to watch a variable when it sees it read.
pub(super) fn read_variables(
    op: &'static Op,
    inputs: &[Tensor],
    attrs: &Attrs,
    line: Line,
) -> Result<Vec<(usize, Tensor)>> {
    let mut graph = Graph::new();
    let parameters: Vec<_> = inputs.iter().map(|input| graph.push_parameter(input.spec().clone())).collect();
    graph.push(Node::new(op, &parameters, attrs.clone(), line))?;
    let handles = graph.nodes[0].accesses().into_iter().enumerate().filter(|(_, access)| *access != Access::None);
    handles
        .map(|(at, _)| Ok((at, record(&READ_VARIABLE, vec![inputs[at].clone()], &Attrs::new(), line)?.remove(0))))
        .collect()
}

/// Runs an op as one op, even if it holds functions.
pub(in crate::function) fn record(
    op: &'static Op,
    inputs: Vec<Tensor>,
    attrs: &Attrs,
    line: Line,
) -> Result<Vec<Tensor>> {
    execute(op, &mut Vec::from_iter(inputs.into_iter().map(Input::Owned)), attrs, line)
}

/// A kernel's inputs, by value where nothing will look at them again, so that a body may write over them.
pub(super) fn take_inputs(call: &mut Call) -> Vec<Tensor> {
    let is_unobserved = call.audience.is_none();
    let take = |input: &mut Input| match input {
        Input::Owned(_) if is_unobserved => std::mem::replace(input, Tensor::absent().into()).into_owned(),
        _ => Tensor::clone(input),
    };
    call.inputs.iter_mut().map(take).collect()
}

pub(in crate::function) fn specs(tensors: &[Tensor]) -> Vec<Spec> {
    tensors.iter().map(|tensor| tensor.spec().clone()).collect()
}

pub(super) fn check_predicate(spec: &Spec) -> Result<()> {
    ensure!(spec.dtype() == DType::Bool && spec.numel() == 1, "the condition must be one bool, but is {spec}");
    Ok(())
}

pub(super) fn check_carried(before: &[Spec], after: &[Tensor]) -> Result<()> {
    let same = after.len() >= before.len() && before.iter().zip(after).all(|(spec, tensor)| spec == tensor.spec());
    ensure!(same, "what a loop carries must keep its shapes and dtypes, but {before:?} became {:?}", specs(after));
    Ok(())
}
