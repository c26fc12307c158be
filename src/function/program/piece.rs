//! Calls the program for one piece of a graph, and gives the variables their new values.

use std::sync::Arc;

use super::pure;
use super::split::{Cut, PIECE};
use super::target::Target;
use crate::device::compiled::Outcome;
use crate::device::loaded::Loaded;
use crate::device::{Device, owns_its_buffer};
use crate::eager::{Attrs, Input, attrs};
use crate::error::Result;
use crate::function::access::Access;
use crate::function::graph::Node;
use crate::state::variable::VariableCell;
use crate::tensor::Tensor;

pub(super) struct Piece {
    cut: Cut,
    /// Its results are the cut's outputs, and then the new values of the variables that it assigns.
    loaded: Loaded,
    /// Which inputs those are.
    assigned: Vec<usize>,
    /// By input, whether the program can use its memory.
    donatable: Vec<bool>,
    /// It is dropped after what was loaded on it.
    device: Device,
}

impl Piece {
    pub(super) fn new(cut: Cut, target: &Target, device: &Device) -> Result<Self> {
        let routine = pure::routine(&cut.graph, target)?;
        let assigned = (0..cut.accesses.len()).filter(|&at| cut.accesses[at] == Access::Write).collect();
        let mut donatable = vec![false; cut.accesses.len()];
        if device.components().is_none() {
            routine.program.donations().iter().for_each(|&(input, _)| donatable[input] = true);
        }
        Ok(Self { loaded: device.load(routine)?, cut, assigned, donatable, device: device.clone() })
    }

    /// Whether the device had to compile it.
    pub(super) fn is_new(&self) -> bool {
        self.loaded.is_new
    }

    pub(super) fn into_attrs(self) -> Attrs {
        attrs!(piece = Arc::new(self))
    }

    pub(super) fn of(node: &Node) -> Option<&Self> {
        (*node.op == PIECE).then(|| node.attrs.object("piece")).flatten()
    }

    pub(super) fn run(&self, inputs: &[Input]) -> Result<Vec<Tensor>> {
        match self.run_whole(inputs)? {
            Some(outputs) => Ok(outputs),
            None => self.cut.graph.replay(inputs.iter().map(|input| Tensor::clone(input)).collect()),
        }
    }

    /// `None`, with nothing changed, if only running the ops one by one gives the right answer or the right error.
    fn run_whole(&self, inputs: &[Input]) -> Result<Option<Vec<Tensor>>> {
        if self.cut.may_alias && self.repeats_a_variable(inputs) {
            return Ok(None);
        }
        // No variable is read while another is locked, and all are locked in one order, so threads cannot deadlock.
        let mut held: Vec<Option<Tensor>> = Vec::with_capacity(inputs.len());
        for (input, access) in inputs.iter().zip(&self.cut.accesses) {
            held.push(match access {
                Access::None => Some(Tensor::clone(input)),
                Access::Read => Some(VariableCell::of(input)?.get()),
                Access::Write => None,
            });
        }
        let mut order: Vec<_> = self.assigned.iter().copied().enumerate().collect();
        order.sort_unstable_by_key(|&(_, at)| inputs[at].id());
        let locks = order.iter().map(|&(_, at)| Ok(VariableCell::of(&inputs[at])?.lock()));
        let mut values = locks.collect::<Result<Vec<_>>>()?;

        let mut donated = vec![false; inputs.len()];
        for (value, &(_, at)) in values.iter_mut().zip(&order) {
            donated[at] = self.donatable[at] && owns_its_buffer(value);
            held[at] = Some(Tensor::clone(value));
        }
        for argument in held.iter_mut().flatten().filter(|argument| !self.device.holds(argument)) {
            if argument.is_opaque() {
                return Ok(None);
            }
            *argument = self.device.import(argument)?;
        }

        let arguments: Vec<_> = held.iter().flatten().collect();
        let Outcome { mut results, status } = self.device.launch(&self.loaded, &arguments, &donated, None)?;
        let mut verdict = match status {
            // Each component has stopped its writes by its own checks, where all must stop at the first.
            Ok(Some(_)) if self.device.components().is_some() => return Ok(None),
            Ok(failure) => failure.map_or(Ok(()), Err),
            Err(error) if !donated.contains(&true) => return Err(error),
            // The old values are gone, so the new ones are all that there is.
            Err(error) => Err(error),
        };
        let mut new_values = results.split_off(self.cut.graph.outputs.len());
        // A variable in main memory stays there.
        for (value, &(place, _)) in values.iter().zip(&order).filter(|(value, _)| !value.is_opaque()) {
            new_values[place] = match new_values[place].fetched() {
                Ok(fetched) => fetched.alias(),
                Err(error) if !donated.contains(&true) => return Err(error),
                Err(error) => {
                    verdict = verdict.and(Err(error));
                    Tensor::clone(value)
                }
            };
        }
        values.iter_mut().zip(&order).for_each(|(value, &(place, _))| **value = new_values[place].clone());
        verdict.map(|()| Some(results))
    }

    fn repeats_a_variable(&self, inputs: &[Input]) -> bool {
        let handles = inputs.iter().zip(&self.cut.accesses).filter(|&(_, &access)| access != Access::None);
        let mut ids: Vec<_> = handles.map(|(handle, _)| handle.id()).collect();
        ids.sort_unstable();
        ids.windows(2).any(|pair| pair[0] == pair[1])
    }
}
