//! Derivatives of a body from its saved values.
//!
//! A control-flow op that a tape hears of returns every value of its bodies, and those that go unused are pruned. Its
//! rule shows a fresh tape or accumulator each node of a body, with those values, as if it had just run.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use crate::eager::context::Stage;
use crate::eager::observers::Event;
use crate::eager::{Effect, Line};
use crate::error::Result;
use crate::function::Function;
use crate::function::access::Access;
use crate::function::graph::{Graph, Node, Value};
use crate::function::tracer;
use crate::gradients::{GradientRegistry, Partial};
use crate::tape::{Demand, ForwardAccumulator, GradientTape};
use crate::tensor::Tensor;

/// A body that also returns each value that it makes, and the parameters that a loop carries.
pub(in crate::function) fn saving(body: &Function, carried: usize, line: Line) -> Result<Graph> {
    let mut graph = body.graph().clone();
    if graph.nodes.iter().any(|node| node.flow().is_some()) {
        graph = tracer::trace_whole(graph.parameter_specs(), line, &mut |arguments| {
            // So that the control flow within saves its values too.
            let _listener = GradientTape::options().watch_variables(false).start();
            body.graph().replay(arguments)
        })?;
    }
    let mut outputs = graph.outputs.clone();
    let returned: HashSet<_> = graph.outputs[carried..].iter().copied().collect();
    let made = graph.nodes.iter().filter(|node| node.op.effect() != Effect::Creates).flat_map(Node::outputs);
    outputs.extend(graph.parameters[..carried].iter().copied().chain(made).filter(|value| !returned.contains(value)));
    Ok(graph.returning(outputs))
}

pub(in crate::function) fn as_body(graph: Graph) -> Arc<Function> {
    Arc::new(Function::new(graph, Vec::new()))
}

/// Which pure nodes run again, in place of their values being kept.
#[derive(Clone, Copy)]
pub(in crate::function) enum Rerun {
    /// Views, what follows a move to another device, and whatever depends on none of the first `varying` parameters:
    /// a loop would keep a copy for each step.
    Cheap {
        varying: usize,
    },
    Pure,
    /// Nothing was saved, and the graph has no effect that may not be repeated.
    All,
}

pub(in crate::function) struct Rehearsal<'a> {
    pub(in crate::function) graph: &'a Graph,
    pub(in crate::function) arguments: Vec<Tensor>,
    pub(in crate::function) saved: HashMap<Value, Tensor>,
    pub(in crate::function) rerun: Rerun,
}

impl Rehearsal<'_> {
    /// As for [`Derivatives::gradients`](crate::tape::Derivatives), for the graph's parameters and outputs.
    pub(in crate::function) fn gradients(
        mut self,
        seeds: &[Partial],
        demands: Vec<Demand>,
        sources: &[usize],
        registry: &GradientRegistry,
    ) -> Result<Vec<Partial>> {
        let tracked: Vec<_> = demands.iter().map(|demand| !matches!(demand, Demand::Untracked)).collect();
        let arguments = self.distinct_arguments(&tracked);
        let tape = GradientTape::options().watch_variables(false).overriding(registry).start();
        let mut wanted = Vec::new();
        for (argument, mut demand) in arguments.iter().zip(demands) {
            if argument.dtype().is_differentiable() && !matches!(demand, Demand::Untracked) {
                tape.watch(argument);
            }
            wanted.push(demand.is_wanted().then(|| (argument.clone(), demand.take_total())));
        }
        let outputs = self.run(arguments, &|event| tape.hear(event))?;
        wanted.extend(sources.iter().map(|&at| Some((outputs[at].clone(), None))));
        let mut gradients = tape.partial_gradients(outputs.iter().zip(seeds), wanted)?;
        let first = gradients.len() - sources.len();
        // An output that is a constant of the body has only its uses outside.
        for (gradient, &at) in gradients[first..].iter_mut().zip(sources).filter(|(it, _)| it.is_absent()) {
            *gradient = seeds[at].clone();
        }
        Ok(gradients)
    }

    /// The outputs, and their tangents.
    pub(in crate::function) fn tangents(mut self, tangents: &[Partial]) -> Result<(Vec<Tensor>, Vec<Partial>)> {
        let arguments = self.distinct_arguments(&Vec::from_iter(tangents.iter().map(|it| !it.is_absent())));
        let accumulator = ForwardAccumulator::new();
        arguments.iter().zip(tangents).for_each(|(argument, tangent)| accumulator.watch_partial(argument, tangent));
        let outputs = self.run(arguments, &|event| accumulator.hear(event))?;
        let tangents = outputs.iter().map(|output| accumulator.partial_tangent(output)).collect();
        Ok((outputs, tangents))
    }

    /// Two arguments may be one tensor, so each that is `chosen` gets an id of its own. A handle needs nothing else.
    fn distinct_arguments(&mut self, chosen: &[bool]) -> Vec<Tensor> {
        let renew = |((argument, access), &chosen): ((Tensor, Access), &bool)| match access {
            Access::Read | Access::Write => Tensor::repeated(0.0, argument.spec()),
            Access::None if chosen => renewed(&argument),
            Access::None => argument,
        };
        std::mem::take(&mut self.arguments).into_iter().zip(self.graph.accesses()).zip(chosen).map(renew).collect()
    }

    fn run(&self, arguments: Vec<Tensor>, hear: &dyn Fn(&Event) -> Result<()>) -> Result<Vec<Tensor>> {
        let _own_lines = Stage { line: None, ..Stage::current() }.enter();
        let varying = match self.rerun {
            Rerun::Cheap { varying } => Vec::from_iter((0..arguments.len()).map(|at| at < varying)),
            Rerun::Pure | Rerun::All => Vec::new(),
        };
        let varies = self.graph.spread(&varying, &|node, any| any || !node.is_pure());
        // A saved symbol does not know its device, which a rule needs in order to put constants beside it.
        let has_moved = self.graph.spread(&[], &|node, any| any || node.op.facts.crossing.is_some());
        self.graph.replay_with(arguments, &mut |node, inputs| {
            let is_fixed = || node.outputs().all(|value| !varies[value.index()]);
            let is_away = || node.outputs().any(|value| has_moved[value.index()]);
            let reruns = match self.rerun {
                Rerun::Cheap { .. } => node.is_pure() && (node.op.facts.view.is_the_rule() || is_fixed() || is_away()),
                Rerun::Pure => node.is_pure(),
                Rerun::All => true,
            };
            if reruns {
                return Ok(None);
            }
            let output = |value| match self.saved.get(&value) {
                Some(saved) => renewed(saved),
                None => Tensor::repeated(0.0, self.graph.spec_of(value)),
            };
            let outputs: Vec<_> = node.outputs().map(output).collect();
            if !node.hidden {
                hear(&Event { op: node.op, inputs, attrs: &node.attrs, outputs: &outputs, line: node.line })?;
            }
            Ok(Some(outputs))
        })
    }
}

/// The same values under a new id, by an op, so that outer tapes follow.
fn renewed(tensor: &Tensor) -> Tensor {
    tensor.cast(tensor.dtype())
}
