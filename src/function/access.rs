//! Which inputs and parameters are variables' handles, and what is done with them.

use std::sync::OnceLock;

use super::definition::Function;
use super::graph::{Graph, Node};
use super::wiring::Wiring;
use crate::eager::Effect;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    /// It is a plain tensor, or unused.
    None,
    Read,
    Write,
}

impl Node {
    /// For each input.
    pub(super) fn accesses(&self) -> Vec<Access> {
        let mut accesses = vec![Access::None; self.inputs.len()];
        match self.op.effect() {
            Effect::Reads => accesses[0] = Access::Read,
            Effect::Assigns => accesses[0] = Access::Write,
            Effect::Updates { operands } => accesses[..self.inputs.len() - operands].fill(Access::Write),
            Effect::Creates | Effect::Checks | Effect::Unknown => {}
            Effect::None => {
                let Some(wiring) = Wiring::of(self).filter(|_| !self.is_pure()) else { return accesses };
                let mut by_wire = vec![Access::None; wiring.count];
                for body in &wiring.bodies {
                    for (access, &wire) in body.function.accesses().into_iter().zip(&body.parameters) {
                        by_wire[wire] = by_wire[wire].max(access);
                    }
                }
                return wiring.inputs.iter().map(|&wire| by_wire[wire]).collect();
            }
        }
        accesses
    }
}

impl Function {
    /// As for its graph. It is remembered, since each level of nesting asks again.
    fn accesses(&self) -> Vec<Access> {
        self.derived::<OnceLock<Vec<Access>>>().get_or_init(|| self.graph().accesses()).clone()
    }
}

impl Graph {
    /// For each parameter.
    pub(super) fn accesses(&self) -> Vec<Access> {
        let mut by_value = vec![Access::None; self.specs.len()];
        for node in self.nodes.iter().filter(|node| !node.is_pure()) {
            for (value, access) in node.inputs.iter().zip(node.accesses()) {
                by_value[value.index()] = by_value[value.index()].max(access);
            }
        }
        self.parameters.iter().map(|value| by_value[value.index()]).collect()
    }
}
