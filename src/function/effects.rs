//! What nodes and graphs do besides compute their outputs, within their bodies too.

use super::definition::Function;
use super::graph::{Graph, Node};
use crate::eager::{Effect, Flow};

impl Node {
    /// The functions among its attributes: the branches of a `cond`, or the body of a loop.
    pub(crate) fn bodies(&self) -> impl Iterator<Item = &Function> {
        self.attrs.iter().filter_map(|(name, _)| self.attrs.object(name))
    }

    pub(crate) fn flow(&self) -> Option<Flow> {
        self.op.composite().map(|composite| composite.flow)
    }

    /// The functions that it runs as control flow.
    fn run_bodies(&self) -> impl Iterator<Item = &Function> {
        self.flow().filter(|&flow| flow != Flow::Reenact).into_iter().flat_map(|_| self.bodies())
    }

    /// Whether it must run even if nothing uses its outputs.
    pub(crate) fn has_effects(&self) -> bool {
        match self.op.effect() {
            Effect::None => self.run_bodies().any(Function::has_effects),
            Effect::Reads | Effect::Creates => false,
            Effect::Assigns | Effect::Updates { .. } | Effect::Checks | Effect::Unknown => true,
        }
    }

    /// Whether it may be moved, merged with its like, or dropped.
    pub(crate) fn is_pure(&self) -> bool {
        !self.op.is_stateful() && self.run_bodies().all(Function::is_pure)
    }

    pub(crate) fn has_unknown_effects(&self) -> bool {
        self.has_at_any_depth(Effect::Unknown)
    }

    pub(crate) fn makes_variables(&self) -> bool {
        self.has_at_any_depth(Effect::Creates)
    }

    fn has_at_any_depth(&self, effect: Effect) -> bool {
        self.op.effect() == effect || self.run_bodies().flat_map(Function::ops).any(|op| op.effect() == effect)
    }
}

impl Graph {
    /// Whether running it does anything besides compute its outputs.
    pub(crate) fn has_effects(&self) -> bool {
        self.nodes.iter().any(|node| node.has_effects() && !self.is_on_local_variable(node))
    }

    /// Whether its outputs depend on its arguments alone, and it has no effects.
    pub(crate) fn is_pure(&self) -> bool {
        self.nodes.iter().all(|node| node.is_pure() || self.is_on_local_variable(node))
    }

    /// Whether a node only makes, reads or changes variables that last for one call.
    pub(crate) fn is_on_local_variable(&self, node: &Node) -> bool {
        let handles = match node.op.effect() {
            Effect::Creates => &[],
            Effect::Reads | Effect::Assigns => &node.inputs[..1],
            Effect::Updates { operands } => &node.inputs[..node.inputs.len() - operands],
            Effect::None | Effect::Checks | Effect::Unknown => return false,
        };
        handles.iter().all(|&handle| self.producer(handle).is_some_and(|maker| maker.op.effect() == Effect::Creates))
    }
}
