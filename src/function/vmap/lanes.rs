//! Runs the graph of one example on a whole batch, node by node. Each example is a lane.

use super::rules;
use crate::eager::backend::owner;
use crate::eager::context::Differentiated;
use crate::eager::{Effect, Flow, Input};
use crate::error::{Error, Result, error};
use crate::function::control::cond::choose;
use crate::function::control::scan::scan_tensors;
use crate::function::graph::{Graph, Node};
use crate::function::prune::marked;
use crate::function::spread::marks_of;
use crate::tensor::{DType, Tensor};

#[derive(Clone)]
pub(super) struct Lanes {
    pub(super) size: usize,
    /// Whether a derivative or a guard may look at what idle lanes compute.
    pub(super) is_watched: bool,
    /// Where some lanes may be idle and an op must know it: for each lane, the busy one that it mirrors, or itself.
    pub(super) mirrored: Option<Tensor>,
}

/// Some tensors, and which of them have the batch axis. The others are the same for every example.
#[derive(Clone)]
pub(super) struct Operands {
    pub(super) tensors: Vec<Tensor>,
    pub(super) batched: Vec<bool>,
}

/// How the scans of a graph get their length.
pub(super) enum Steps {
    /// From their inputs.
    Own,
    /// From the graph's first parameter, as in the function of `Sweeps`. Their stacks have the steps before the lanes.
    Shared,
    /// The same, and each lane takes only so many of them.
    Counted(Tensor),
}

/// Whether a node's outputs differ between examples, given whether its inputs do. A draw always does.
pub(super) fn varies(node: &Node, any_input: bool) -> bool {
    any_input || node.has_unknown_effects() || is_draw(node)
}

pub(super) fn is_draw(node: &Node) -> bool {
    matches!(node.op.effect(), Effect::Updates { .. }) && !node.outputs.is_empty()
}

pub(super) fn sets_a_variable(graph: &Graph, node: &Node) -> Error {
    error!(FailedPrecondition, "{} sets a variable, which `vmap` cannot do for each example", graph.name_of(node))
}

impl Lanes {
    /// Every result has the batch axis.
    pub(super) fn run(&self, graph: &Graph, arguments: Operands) -> Result<Vec<Tensor>> {
        Ok(self.all_batched(self.run_as_needed(graph, arguments, &Steps::Own)?))
    }

    pub(super) fn run_as_needed(&self, graph: &Graph, arguments: Operands, steps: &Steps) -> Result<Operands> {
        let is_batched = graph.spread(&arguments.batched, &varies);
        let tensors = graph.evaluate(arguments.tensors, &mut |node, inputs| {
            let (_step, batched) = (Differentiated::resume(node.step_of), marks_of(&node.inputs, &is_batched));
            graph.gather_on_device(node, inputs)?;
            gather_scalars_on_device(graph, node, inputs);
            if !varies(node, batched.contains(&true)) {
                return node.as_called(|| node.replay(inputs));
            }
            let tensors = inputs.iter_mut().map(|x| std::mem::replace(x, Tensor::absent().into()).into_owned());
            let inputs = Operands { tensors: tensors.collect(), batched };
            node.as_called(|| self.node(graph, node, inputs, steps))
        })?;
        Ok(Operands { tensors, batched: marks_of(&graph.outputs, &is_batched) })
    }

    fn node(&self, graph: &Graph, node: &Node, mut inputs: Operands, steps: &Steps) -> Result<Vec<Tensor>> {
        if let Some(flow) = node.flow().filter(|&flow| flow != Flow::Reenact) {
            return self.control(flow, graph, node, inputs, steps);
        }
        match node.op.effect() {
            // Such a variable only stands in for another, and is never changed.
            Effect::Creates | Effect::Reads => node.replay_on(self.all_batched(inputs)),
            Effect::Assigns | Effect::Updates { .. } if inputs.batched.contains(&true) => {
                Err(sets_a_variable(graph, node))
            }
            _ if !inputs.batched.contains(&true) => self.looped(graph, node, &inputs),
            Effect::Unknown if self.mirrored.is_some() => self.looped(graph, node, &inputs),
            _ => match rules::apply(graph, node, &mut inputs.tensors, &mut inputs.batched, self.size)? {
                Some(outputs) => Ok(outputs),
                None => self.looped(graph, node, &inputs),
            },
        }
    }

    /// Runs the node on each example in turn, which is right for any op. An effect happens only in the busy lanes.
    fn looped(&self, graph: &Graph, node: &Node, inputs: &Operands) -> Result<Vec<Tensor>> {
        let mirrored = self.mirrored.as_ref().filter(|_| node.op.effect() == Effect::Unknown);
        let is_busy = match mirrored {
            Some(mirrored) => mirrored.eq(self.numbers().placed_like(mirrored)),
            None => Tensor::new(true).broadcast_to([self.size]),
        };
        let mut xs = Vec::from_iter(marked(inputs.tensors.iter().cloned(), &inputs.batched));
        xs.extend((mirrored.is_some() || xs.is_empty()).then_some(is_busy));
        let outputs = scan_tensors(Vec::new(), xs, false, node.line, &mut |slices| {
            let mut slices = slices.into_iter();
            let example =
                |(input, batched): (&Tensor, &bool)| batched.then(|| slices.next()).flatten().unwrap_or(input.clone());
            let example: Vec<_> = inputs.tensors.iter().zip(&inputs.batched).map(example).collect();
            let Some(is_busy) = slices.next().filter(|_| mirrored.is_some()) else { return node.replay_on(example) };
            let zeros =
                || graph.output_specs_of(node).iter().map(|spec| Tensor::repeated(0.0, spec).placed_like(&is_busy));
            choose(&is_busy, [&mut |_| node.replay_on(example.clone()), &mut |_| Ok(zeros().collect())], node.line)
        })?;
        Ok(outputs.into_iter().map(|output| mirrored.map_or(output.clone(), |it| output.take(it, 0))).collect())
    }

    pub(super) fn numbers(&self) -> Tensor {
        Tensor::arange(0, self.size as i64, 1, DType::I64)
    }

    pub(super) fn all_batched(&self, operands: Operands) -> Vec<Tensor> {
        let wanted = vec![true; operands.tensors.len()];
        self.batched_as(operands, &wanted)
    }

    /// The tensors, with a batch axis for each that is `wanted` to have one.
    pub(super) fn batched_as(&self, operands: Operands, wanted: &[bool]) -> Vec<Tensor> {
        let device = operands.tensors.iter().find_map(owner);
        let batch = |((tensor, batched), &wanted): ((Tensor, bool), &bool)| match wanted && !batched {
            true => tensor.clone().placed_on(device.clone()).broadcast_to([&[self.size], tensor.shape()].concat()),
            false => tensor,
        };
        operands.tensors.into_iter().zip(operands.batched).zip(wanted).map(batch).collect()
    }
}

/// A scalar in main memory may join an op on any device, and so may a batch of them.
fn gather_scalars_on_device(graph: &Graph, node: &Node, inputs: &mut [Input]) {
    let Some(device) = inputs.iter().find_map(|input| owner(input)).filter(|_| !node.op.is_portable()) else {
        return;
    };
    for (input, &value) in inputs.iter_mut().zip(&node.inputs) {
        if input.rank() == 1 && graph.spec_of(value).rank() == 0 {
            *input = Input::Owned(Tensor::clone(input).placed_on(Some(device.clone())));
        }
    }
}
