//! One op as a program, which is how a device that compiles runs eager code.

use super::pure;
use super::target::Target;
use crate::device::loaded::OpCall;
use crate::device::routine::Routine;
use crate::device::{CustomDevice, Device};
use crate::eager::context::Stage;
use crate::eager::{Attrs, Line};
use crate::error::Result;
use crate::function::graph::{Graph, Node};
use crate::state::variable::{NEW_VARIABLE, READ_VARIABLE};

impl Device {
    /// Makes a device of your own, under a name such as `GPU:0`.
    ///
    /// # Errors
    /// `AlreadyExists` if a device has the name. `InvalidArgument` if the name is malformed, lacks a type or an index,
    /// or is of type `CPU` or `PARALLEL`, which are built in. `device` is then dropped.
    pub fn register(name: &str, device: impl CustomDevice) -> Result<Self> {
        Self::register_with(name, device, lower_op)
    }
}

/// An op of which any part needs the host goes there whole, which takes one trip.
fn lower_op(device: &Device, call: &OpCall, line: Line) -> Result<Option<Routine>> {
    let (_own_lines, target) = (Stage::FORWARD.enter(), Target::for_one_op(device));
    let mut graph = Graph::new();
    let mut inputs: Vec<_> = call.inputs.iter().map(|spec| graph.push_parameter(spec.clone())).collect();
    for &at in &call.variables {
        inputs[at] = graph.push(Node::new(&NEW_VARIABLE, &[inputs[at]], Attrs::new(), line))?[0];
    }
    let mut outputs = graph.push(Node::new(call.op, &inputs, call.attrs.clone(), line))?.into_vec();
    for &at in &call.variables {
        outputs.extend(graph.push(Node::new(&READ_VARIABLE, &[inputs[at]], Attrs::new(), line))?);
    }
    let graph = target.decomposed(&graph.returning(outputs))?;
    if !target.holds_all(&graph)? {
        return Ok(None);
    }
    let mut routine = pure::routine(&graph, &target)?;
    // The executor names the op in any error.
    routine.checks.iter_mut().for_each(|check| check.attrs = check.attrs.clone().with("origin", ""));
    Ok(Some(routine))
}
