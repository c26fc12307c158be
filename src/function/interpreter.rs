//! Runs a graph, node by node. A value is handed over at its last use, so that a kernel may write over it.

use smallvec::SmallVec;

use super::graph::{Graph, Node, Origin};
use crate::eager::backend::owner;
use crate::eager::context::Differentiated;
use crate::eager::{Input, autocast, execute, no_grad, run_inferred};
use crate::error::Result;
use crate::tensor::Tensor;

type RunNode<'a> = &'a mut dyn FnMut(&Node, &mut [Input]) -> Result<Vec<Tensor>>;
/// Gives the outputs of a node, or `None` to let it run.
type Replace<'a> = &'a mut dyn FnMut(&Node, &[Input]) -> Result<Option<Vec<Tensor>>>;

impl Graph {
    /// Runs each op as the closure did, in full view of observers, devices and tracers.
    pub(super) fn replay(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.replay_with(arguments, &mut |_, _| Ok(None))
    }

    /// The same, except for the nodes that `replace` takes on itself.
    pub(super) fn replay_with(&self, arguments: Vec<Tensor>, replace: Replace) -> Result<Vec<Tensor>> {
        self.evaluate(arguments, &mut |node, inputs| {
            let _step = Differentiated::resume(node.step_of);
            if let Some(outputs) = node.as_called(|| replace(node, inputs))? {
                return Ok(outputs);
            }
            self.gather_on_device(node, inputs)?;
            node.as_called(|| node.replay(inputs))
        })
    }

    /// Moves what the graph itself made to the device of the node's other inputs. It was made to stand beside them, but
    /// the trace could not know where its arguments would be.
    pub(super) fn gather_on_device(&self, node: &Node, inputs: &mut [Input]) -> Result<()> {
        let runs_in_one_place = || !node.op.is_portable() && node.bodies().all(|body| body.stays_in_main_memory());
        let Some(device) = inputs.iter().find_map(|input| owner(input)).filter(|_| runs_in_one_place()) else {
            return Ok(());
        };
        for (input, value) in inputs.iter_mut().zip(&node.inputs) {
            if !(input.rank() == 0 || input.is_opaque() || matches!(self.origins[value.index()], Origin::Parameter)) {
                *input = Input::Owned(device.clone().adopt(Tensor::clone(input), node.line)?);
            }
        }
        Ok(())
    }

    /// Runs the kernels alone. Everything must be in main memory, and no observer listening.
    pub(super) fn run_kernels(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.evaluate(arguments, &mut |node, inputs| {
            if node.op.has_registered_kernel() {
                return node.replay(inputs);
            }
            run_inferred(node.op, inputs, &node.attrs, self.output_specs_of(node), node.line)
        })
    }

    pub(super) fn evaluate(&self, arguments: Vec<Tensor>, step: RunNode) -> Result<Vec<Tensor>> {
        let _as_traced = autocast::suspend();
        let constant =
            |origin: &Origin| if let Origin::Constant(tensor) = origin { Some(tensor.clone()) } else { None };
        let mut slots: Vec<_> = self.origins.iter().map(constant).collect();
        self.parameters.iter().zip(arguments).for_each(|(value, tensor)| slots[value.index()] = Some(tensor));
        let read = |slot: &Option<Tensor>| slot.clone().expect("a value lives until its last use");
        let mut inputs = SmallVec::<[Input; 8]>::new();
        for (index, node) in self.nodes.iter().enumerate() {
            inputs.extend(node.inputs.iter().map(|value| Input::Owned(read(&slots[value.index()]))));
            for value in node.inputs.iter().filter(|value| self.last_uses[value.index()] == index) {
                slots[value.index()] = None;
            }
            let outputs = step(node, &mut inputs)?;
            inputs.clear();
            for (value, tensor) in node.outputs().zip(outputs) {
                slots[value.index()] = (self.last_uses[value.index()] > index).then_some(tensor);
            }
        }
        // A caller may go on to watch a result, which must not make a constant tracked.
        let result = |&value| self.as_constant(value).map_or_else(|| read(&slots[value.index()]), Tensor::alias);
        Ok(self.outputs.iter().map(result).collect())
    }
}

impl Node {
    /// Runs `body` within `no_grad` if the node was.
    pub(super) fn as_called<R>(&self, body: impl FnOnce() -> R) -> R {
        if self.hidden { no_grad(body) } else { body() }
    }

    pub(super) fn replay(&self, inputs: &mut [Input]) -> Result<Vec<Tensor>> {
        let _as_traced = autocast::suspend();
        let Some(composite) = self.op.composite() else { return execute(self.op, inputs, &self.attrs, self.line) };
        let inputs = inputs.iter_mut().map(|input| std::mem::replace(input, Tensor::absent().into()).into_owned());
        (composite.call)(self.op, inputs.collect(), &self.attrs, self.line)
    }

    pub(super) fn replay_on(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.replay(&mut Vec::from_iter(inputs.into_iter().map(Input::Owned)))
    }
}
