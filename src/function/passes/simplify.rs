//! Constant folding, algebra and common subexpressions in one walk, so that each profits from the others.

use std::hash::{BuildHasher, Hash, Hasher};

use hashbrown::{DefaultHashBuilder, HashMap, HashSet};

use super::algebra;
use crate::eager::{Effect, autocast};
use crate::error::Result;
use crate::function::folding::Folding;
use crate::function::graph::{Graph, Node, Value};
use crate::ops::assertion::ASSERT;
use crate::state::variable::{NEW_VARIABLE, READ_VARIABLE};
use crate::tensor::DType;

pub(super) fn simplify(graph: &Graph, folding: Folding) -> Result<Graph> {
    let writers = graph.nodes.iter().filter(|node| !node.is_pure() && *node.op != READ_VARIABLE);
    let written: HashSet<Value> = writers.flat_map(|node| &node.inputs).copied().collect();
    let mut walk = Walk::default();
    let simplified = graph.rewrite(|new, node, inputs| {
        let unwritten = || graph.producer(node.inputs[0]).filter(|it| !written.contains(&it.output()));
        if *node.op == READ_VARIABLE && unwritten().is_some_and(|it| *it.op == NEW_VARIABLE) {
            return Ok(new.producer(inputs[0]).map(|variable| vec![variable.inputs[0]]));
        }
        walk.add(new, Node { hidden: false, ..node.with_inputs(inputs) }, graph.output_specs_of(node), folding)
            .map(Some)
    });
    simplified?.pruned()
}

#[derive(Default)]
struct Walk {
    hasher: DefaultHashBuilder,
    /// Nodes by their fingerprints.
    seen: HashMap<u64, usize>,
    /// The first of each scalar constant, by its bits.
    scalars: HashMap<(DType, [u8; 16]), Value>,
    /// The value of each variable, if it has been read since anything was last changed.
    reads: HashMap<Value, Value>,
}

impl Walk {
    fn add(
        &mut self,
        graph: &mut Graph,
        mut node: Node,
        specs: &[crate::Spec],
        folding: Folding,
    ) -> Result<Vec<Value>> {
        if *node.op == READ_VARIABLE {
            return Ok(vec![*self.reads.entry(node.inputs[0]).or_insert_with(|| graph.push_inferred(node, specs)[0])]);
        }
        if *node.op == ASSERT && graph.as_constant(node.inputs[0]).is_some_and(|holds| holds.try_item() == Ok(true)) {
            return Ok(vec![]);
        }
        if !node.is_pure() {
            // Two handles may be one variable, but only if their specs are alike.
            let is_spared = |handle: Value| match node.op.effect() {
                Effect::Checks => true,
                Effect::Assigns | Effect::Updates { .. } => {
                    node.inputs.iter().all(|&input| graph.spec_of(input) != graph.spec_of(handle))
                }
                Effect::None | Effect::Reads | Effect::Creates | Effect::Unknown => false,
            };
            self.reads.retain(|&handle, _| node.flow().is_none() && is_spared(handle));
            return Ok(graph.push_inferred(node, specs).into_vec());
        }
        if let Some(values) = folded(graph, &node, specs, folding).or_else(|| algebra::reduce(graph, &mut node, specs))
        {
            return Ok(values);
        }
        for input in &mut node.inputs {
            if let Some(scalar) = graph.as_constant(*input).filter(|it| it.rank() == 0 && !it.is_opaque()) {
                let mut bits = [0; 16];
                bits[..scalar.dtype().size()].copy_from_slice(scalar.as_bytes());
                *input = *self.scalars.entry((scalar.dtype(), bits)).or_insert(*input);
            }
        }
        let index = *self.seen.entry(self.fingerprint(&node)).or_insert(graph.nodes.len());
        match graph.nodes.get(index) {
            Some(it) if it.op == node.op && it.inputs == node.inputs && it.attrs == node.attrs => {
                Ok(it.outputs().collect())
            }
            _ => Ok(graph.push_inferred(node, specs).into_vec()),
        }
    }

    /// Floats count by their bits, since `==` takes 0 and -0 for the same.
    fn fingerprint(&self, node: &Node) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        (node.op.index(), &node.inputs).hash(&mut hasher);
        node.attrs.hash_into(&mut hasher);
        hasher.finish()
    }
}

/// The outputs of a node that takes only constants. One that fails is left to do so when it runs.
fn folded(graph: &mut Graph, node: &Node, specs: &[crate::Spec], folding: Folding) -> Option<Vec<Value>> {
    let constant = |&input: &Value| graph.as_constant(input).filter(|it| !it.is_opaque());
    let inputs = node.inputs.iter().map(constant).collect::<Option<Vec<_>>>()?;
    if !folding.allows(&inputs.iter().map(|it| it.spec()).collect::<Vec<_>>(), specs) {
        return None;
    }
    let _as_traced = autocast::suspend();
    let outputs = node.op.run(&inputs, &node.attrs).ok()?;
    Some(outputs.iter().map(|output| graph.constant(output)).collect())
}
