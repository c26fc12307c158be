//! Replays a graph, within a trace, with variables carried as plain values through all its control flow.

use hashbrown::HashMap;

use super::closure::{record, specs};
use super::rebuild::{WithState, rebuild};
use crate::eager::{Attrs, Effect, Flow, Input, Line};
use crate::error::Result;
use crate::function::access::Access;
use crate::function::graph::{Graph, Node};
use crate::state::variable::{NEW_VARIABLE, READ_VARIABLE};
use crate::tensor::{Tensor, TensorId};

/// Whether the result may still be differentiated.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::function) enum Gradients {
    /// Then a variable that stands in for another remains as one that is read once, and never changed.
    Kept,
    Dropped,
}

/// The graph's results, and the last value of each of `variables`, which are handles with their first values. A handle
/// may be among the arguments or the graph's constants. Variables that the graph itself makes become values too.
pub(in crate::function) fn threaded(
    graph: &Graph,
    arguments: Vec<Tensor>,
    variables: &[(Tensor, Tensor)],
    gradients: Gradients,
) -> Result<WithState> {
    let slot = |(handle, value): &(Tensor, Tensor)| (handle.id(), Slot { value: value.clone(), source: None });
    let mut threads = Threads { slots: variables.iter().map(slot).collect(), gradients };
    let results = threads.replay(graph, arguments)?;
    Ok((results, variables.iter().map(|(handle, _)| threads.slots[&handle.id()].value.clone()).collect()))
}

#[derive(Clone)]
struct Slot {
    value: Tensor,
    /// Where the gradients of its reads go.
    source: Option<Tensor>,
}

#[derive(Clone)]
struct Threads {
    slots: HashMap<TensorId, Slot>,
    gradients: Gradients,
}

impl Threads {
    fn replay(&mut self, graph: &Graph, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        graph.replay_with(arguments, &mut |node, inputs| self.step(node, inputs))
    }

    fn step(&mut self, node: &Node, inputs: &[Input]) -> Result<Option<Vec<Tensor>>> {
        let inputs = || Vec::from_iter(inputs.iter().map(|input| Tensor::clone(input)));
        let is_threaded = inputs().iter().any(|input| self.slots.contains_key(&input.id()));
        let runs_bodies = node.flow().is_some_and(|flow| flow != Flow::Reenact);
        Ok(Some(match node.op.effect() {
            Effect::Creates => vec![self.create(&inputs())],
            Effect::None if runs_bodies && (is_threaded || node.makes_variables()) => self.control(node, &inputs())?,
            _ if !is_threaded => return Ok(None),
            Effect::Reads => vec![self.read(&inputs()[0], node.line)?],
            Effect::Assigns => {
                let [handle, value] = &inputs()[..] else { unreachable!("an assignment has two inputs") };
                self.set(handle, if value.rank() == 0 { value.broadcast_to(handle.shape()) } else { value.clone() });
                Vec::new()
            }
            Effect::Updates { .. } if node.op.decomposition().is_some() => {
                self.replay(node.expansion(specs(&inputs()))?.graph(), inputs())?
            }
            _ => self.on_real_variables(node, &inputs())?,
        }))
    }

    /// The handle is a token, which no op will see.
    fn create(&mut self, inputs: &[Tensor]) -> Tensor {
        let token = Tensor::repeated(0.0, inputs[0].spec());
        let source = inputs.get(1).filter(|_| self.gradients == Gradients::Kept).cloned();
        self.slots.insert(token.id(), Slot { value: token.clone(), source });
        self.set(&token, inputs[0].clone());
        token
    }

    fn set(&mut self, handle: &Tensor, value: Tensor) {
        let is_cut = self.gradients == Gradients::Kept && value.dtype().is_differentiable();
        let slot = self.slots.get_mut(&handle.id()).expect("it is threaded");
        slot.value = if is_cut { value.stop_gradient() } else { value };
    }

    fn read(&self, handle: &Tensor, line: Line) -> Result<Tensor> {
        let Slot { value, source } = self.slots[&handle.id()].clone();
        let Some(source) = source else { return Ok(value) };
        let local = record(&NEW_VARIABLE, vec![value, source], &Attrs::new(), line)?;
        Ok(record(&READ_VARIABLE, local, &Attrs::new(), line)?.remove(0))
    }

    fn control(&mut self, node: &Node, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let is_written =
            |(input, access): &(&Tensor, Access)| *access == Access::Write && self.slots.contains_key(&input.id());
        let mut written: Vec<_> =
            inputs.iter().zip(node.accesses()).filter(is_written).map(|(it, _)| it.id()).collect();
        written.sort_unstable();
        written.dedup();
        let values = |threads: &Self| Vec::from_iter(written.iter().map(|id| threads.slots[id].value.clone()));
        let restore = |threads: &mut Self, values: Vec<Tensor>| {
            for (id, value) in written.iter().zip(values) {
                threads.slots.entry(*id).and_modify(|slot| slot.value = value);
            }
        };
        let (outputs, state) = rebuild(node, inputs, values(self), &mut |body, arguments, state| {
            let mut inner = self.clone();
            restore(&mut inner, state);
            Ok((inner.replay(body, arguments)?, values(&inner)))
        })?;
        restore(self, state);
        Ok(outputs)
    }

    /// For an op that knows nothing but handles: each lasts for this one call.
    fn on_real_variables(&mut self, node: &Node, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let one = |op, input: &Tensor| Ok(record(op, vec![input.clone()], &Attrs::new(), node.line)?.remove(0));
        let real =
            |input: &Tensor| self.slots.get(&input.id()).map_or(Ok(input.clone()), |it| one(&NEW_VARIABLE, &it.value));
        let real = inputs.iter().map(real).collect::<Result<Vec<_>>>()?;
        let outputs = node.replay_on(real.clone())?;
        for (input, real) in inputs.iter().zip(&real).filter(|(input, real)| input.id() != real.id()) {
            self.set(input, one(&READ_VARIABLE, real)?);
        }
        Ok(outputs)
    }
}
