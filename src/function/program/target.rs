//! What a program may hold.

use crate::device::{Device, Operation};
use crate::eager::Effect;
use crate::error::Result;
use crate::function::graph::{Graph, Node};
use crate::function::passes::decompose::decompose;
use crate::ops::assertion::ASSERT;
use crate::tensor::Spec;

/// Whom a program is for.
pub(super) struct Target<'a> {
    /// With none, it may hold every primitive and no fused op.
    pub(super) device: Option<&'a Device>,
    /// Whether an op for which the user has registered a kernel must be left to that.
    heeds_kernels: bool,
}

impl<'a> Target<'a> {
    pub(super) const PRIMITIVES: Target<'static> = Target { device: None, heeds_kernels: false };

    pub(super) fn for_graphs(device: &'a Device) -> Self {
        Self { device: Some(device), heeds_kernels: true }
    }

    /// The op is known to have no registered kernel, and those of its parts are no reason to leave it to the host.
    pub(super) fn for_one_op(device: &'a Device) -> Self {
        Self { device: Some(device), heeds_kernels: false }
    }

    pub(super) fn decomposed(&self, graph: &Graph) -> Result<Graph> {
        // If the device fails to answer, it fails again in `holds`, which can say so.
        decompose(graph, &|graph, node| self.has_kernel(graph, node) || self.lowers(graph, node).unwrap_or(true))
    }

    /// Whether a node of a decomposed graph can become part of a program.
    pub(super) fn holds(&self, graph: &Graph, node: &Node) -> Result<bool> {
        if *node.op == ASSERT || matches!(node.op.effect(), Effect::Reads | Effect::Creates | Effect::Assigns) {
            return Ok(true);
        }
        for body in node.bodies() {
            if !self.holds_all(body.graph())? {
                return Ok(false);
            }
        }
        Ok(!self.has_kernel(graph, node) && self.lowers(graph, node)?)
    }

    pub(super) fn holds_all(&self, graph: &Graph) -> Result<bool> {
        graph.nodes.iter().try_fold(true, |all, node| Ok(all && self.holds(graph, node)?))
    }

    fn lowers(&self, graph: &Graph, node: &Node) -> Result<bool> {
        let operation = operation(graph, node);
        let is_primitive = matches!(operation, Operation::Primitive(_));
        let may_be_fused = !(node.op.is_stateful() || node.op.is_portable() || node.attrs.has_objects());
        match self.device {
            Some(device) if is_primitive || may_be_fused => {
                device.lowers(&operation, &input_specs(graph, node), graph.output_specs_of(node))
            }
            _ => Ok(is_primitive),
        }
    }

    fn has_kernel(&self, graph: &Graph, node: &Node) -> bool {
        let device = self.device.filter(|_| self.heeds_kernels);
        device
            .is_some_and(|it| it.has_registered_kernel(node.op, &input_specs(graph, node), graph.output_specs_of(node)))
    }
}

/// What a node is, or would be, in a program.
pub(super) fn operation(graph: &Graph, node: &Node) -> Operation {
    graph.primitive(node).map_or_else(|| Operation::Fused(node.op, node.attrs.clone()), Operation::Primitive)
}

fn input_specs<'a>(graph: &'a Graph, node: &Node) -> Vec<&'a Spec> {
    node.inputs.iter().map(|&input| graph.spec_of(input)).collect()
}
