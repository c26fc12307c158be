//! Control flow on a whole batch.
//!
//! Where the lanes part ways, a body runs on all of them, and a mask picks its results. Each idle lane is given the
//! inputs of a busy one, so it can raise no error and make no NaN that the batch does not have anyway.

use super::lanes::{Lanes, Operands, Steps, varies};
use crate::eager::Flow;
use crate::error::Result;
use crate::function::bodies::{ScanForm, body};
use crate::function::control::cond::choose;
use crate::function::control::scan::scan_tensors;
use crate::function::control::sweeps::over_steps;
use crate::function::control::while_loop::{Rotated, while_tensors};
use crate::function::graph::{Graph, Node};
use crate::function::tracer::Body;
use crate::tensor::{DType, Tensor};

impl Operands {
    fn from(&self, start: usize) -> Self {
        Self { tensors: self.tensors[start..].to_vec(), batched: self.batched[start..].to_vec() }
    }

    fn first(&self, count: usize) -> Self {
        Self { tensors: self.tensors[..count].to_vec(), batched: self.batched[..count].to_vec() }
    }
}

impl Lanes {
    /// Every output has the batch axis.
    pub(super) fn control(
        &self,
        flow: Flow,
        graph: &Graph,
        node: &Node,
        inputs: Operands,
        steps: &Steps,
    ) -> Result<Vec<Tensor>> {
        match flow {
            Flow::Cond => self.cond(node, &inputs),
            Flow::Scan => {
                let has_own_length = graph.parameters.first() != Some(&node.inputs[ScanForm::of(&node.attrs).carried]);
                self.scan(node, inputs, if has_own_length { &Steps::Own } else { steps })
            }
            Flow::While => self.while_loop(node, &inputs),
            Flow::Sweeps => self.sweeps(node, &inputs),
            Flow::Map | Flow::Derivative | Flow::Reenact => {
                self.run(node.expansion(graph.specs_of(&node.inputs))?.graph(), inputs)
            }
        }
    }

    /// Whether a graph can run on any values at all, and nothing will look at the results of idle lanes.
    fn is_harmless(&self, graph: &Graph) -> bool {
        let cannot_fail = |node: &Node| node.op.as_pointwise().is_some() || node.op.facts.view.is_the_rule();
        !self.is_watched && graph.nodes.iter().all(|node| node.is_pure() && cannot_fail(node))
    }

    /// Runs a graph for the lanes in `mask`, which are at least one.
    fn masked(&self, mask: &Tensor, graph: &Graph, mut arguments: Operands) -> Result<Vec<Tensor>> {
        if self.is_harmless(graph) {
            return self.run(graph, arguments);
        }
        let busy = mask.cast(DType::U8).argmax(0);
        let mirror = |x: &Tensor| pick(mask, x, &x.stop_gradient().placed_like(mask).take(&busy, 0));
        for (argument, _) in arguments.tensors.iter_mut().zip(&arguments.batched).filter(|(_, batched)| **batched) {
            *argument = mirror(argument);
        }
        let has_effects = graph.nodes.iter().any(Node::has_unknown_effects);
        let mirrored = has_effects.then(|| mirror(&self.mirrored.clone().unwrap_or_else(|| self.numbers())));
        Self { mirrored, ..self.clone() }.run(graph, arguments)
    }

    fn cond(&self, node: &Node, inputs: &Operands) -> Result<Vec<Tensor>> {
        let [if_true, if_false] = [body(&node.attrs, "if_true")?.graph(), body(&node.attrs, "if_false")?.graph()];
        if !inputs.batched[0] {
            let branches: [Body; 2] =
                [&mut |_| self.run(if_true, inputs.from(1)), &mut |_| self.run(if_false, inputs.from(1))];
            return choose(&inputs.tensors[0], branches, node.line);
        }
        let side = |graph: &Graph, mask: &Tensor| {
            if self.is_harmless(graph) {
                return self.run(graph, inputs.from(1));
            }
            let zeros = |&value| {
                let spec = graph.spec_of(value);
                Tensor::repeated(0.0, &spec.with_shape([&[self.size], spec.shape()].concat()))
            };
            let taken: Body = &mut |_| self.masked(mask, graph, inputs.from(1));
            choose(&mask.any(0), [taken, &mut |_| Ok(graph.outputs.iter().map(zeros).collect())], node.line)
        };
        let mask = inputs.tensors[0].reshape([self.size]);
        Ok(picked(&mask, side(if_true, &mask)?, &side(if_false, &mask.logical_not())?))
    }

    fn scan(&self, node: &Node, inputs: Operands, steps: &Steps) -> Result<Vec<Tensor>> {
        let (ScanForm { carried, scanned, reverse }, graph) =
            (ScanForm::of(&node.attrs), body(&node.attrs, "body")?.graph());
        let (mut batched, lanes_first) = (inputs.batched.clone(), matches!(steps, Steps::Own));
        if let Steps::Counted(_) = steps {
            batched[..carried].fill(true);
            batched[carried] = false;
        }
        let batched = graph.settled(&batched, carried, &varies);
        let state = self.batched_as(inputs.clone(), &batched[..carried]);
        let mut xs = inputs.tensors[carried..carried + scanned].to_vec();
        xs.iter_mut()
            .zip(&batched[carried..])
            .filter(|it| lanes_first && *it.1)
            .for_each(|(x, _)| *x = x.transpose(0, 1));
        let wanted: Vec<_> = (0..graph.outputs.len()).map(|at| at >= carried || batched[at]).collect();
        let mut outputs = scan_tensors(state, xs, reverse, node.line, &mut |own| {
            let tensors = [&own[..], &inputs.tensors[carried + scanned..]].concat();
            let arguments = Operands { tensors, batched: batched.clone() };
            let Steps::Counted(counts) = steps else {
                return Ok(self.batched_as(self.run_as_needed(graph, arguments, &Steps::Own)?, &wanted));
            };
            let mask = counts.gt(&own[carried]);
            let mut next = self.masked(&mask, graph, arguments)?;
            let results = next.split_off(carried);
            Ok([picked(&mask, next, &own), results].concat())
        })?;
        outputs[carried..].iter_mut().filter(|_| lanes_first).for_each(|stacked| *stacked = stacked.transpose(0, 1));
        Ok(self.all_batched(Operands { tensors: outputs, batched: wanted }))
    }

    fn while_loop(&self, node: &Node, inputs: &Operands) -> Result<Vec<Tensor>> {
        let (Rotated { start, step }, carried) = (Rotated::of(&node.attrs, node.line)?, node.outputs.len());
        let (start, step, captured) =
            (self.run_as_needed(start.graph(), inputs.clone(), &Steps::Own)?, step.graph(), inputs.from(carried));
        let mut batched = step.settled(&[&start.batched[..], &captured.batched].concat(), carried + 1, &varies);
        let parts_ways = batched[carried];
        if parts_ways {
            batched[..carried].fill(true);
        }
        let holds: Body =
            &mut |state| Ok(vec![if parts_ways { state[carried].any(0) } else { state[carried].clone() }]);
        let next: Body = &mut |state| {
            let arguments = Operands { tensors: [&state[..], &captured.tensors].concat(), batched: batched.clone() };
            match parts_ways {
                true => Ok(picked(&state[carried], self.masked(&state[carried], step, arguments)?, &state)),
                false => Ok(self.batched_as(self.run_as_needed(step, arguments, &Steps::Own)?, &batched)),
            }
        };
        let tensors = while_tensors(self.batched_as(start, &batched), node.line, holds, next)?;
        Ok(self.all_batched(Operands { tensors, batched: batched.clone() }.first(carried)))
    }

    fn sweeps(&self, node: &Node, inputs: &Operands) -> Result<Vec<Tensor>> {
        let (graph, count) = (body(&node.attrs, "body")?.graph(), inputs.tensors[0].clone());
        let (most, steps) =
            if inputs.batched[0] { (count.max(0), Steps::Counted(count)) } else { (count, Steps::Shared) };
        over_steps(node.op, &most, node.line, &mut |numbers| {
            let tensors = [&numbers[..], &inputs.tensors[1..]].concat();
            Ok(self.all_batched(self.run_as_needed(
                graph,
                Operands { tensors, batched: inputs.batched.clone() },
                &steps,
            )?))
        })
    }
}

/// The lanes of `if_true` that are in `mask`, and otherwise `if_false`, which may be one lane.
fn pick(mask: &Tensor, if_true: &Tensor, if_false: &Tensor) -> Tensor {
    let shape = [mask.shape(), &vec![1; if_true.rank() - 1]].concat();
    let mask = if if_true.rank() > 1 { &mask.reshape(shape) } else { mask };
    let on_device = [mask, if_true, if_false].into_iter().find(|it| it.is_opaque()).unwrap_or(mask);
    let [mask, if_true, if_false] = [mask, if_true, if_false].map(|it| it.clone().placed_like(on_device));
    mask.select(if_true, if_false)
}

fn picked(mask: &Tensor, if_true: Vec<Tensor>, if_false: &[Tensor]) -> Vec<Tensor> {
    if_true.iter().zip(if_false).map(|(if_true, if_false)| pick(mask, if_true, if_false)).collect()
}
