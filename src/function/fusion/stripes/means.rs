//! Writes means as sums and a division, since stripes can share out a sum.

use crate::error::Result;
use crate::function::Function;
use crate::function::graph::{Graph, Node};

pub(super) fn as_sums(graph: &Graph) -> Result<Graph> {
    graph.rewrite(|new, node, inputs| {
        let rule = node.op.facts.as_sum.filter(|_| node.op.runs_as_a_plain_kernel());
        let Some(as_sum) = rule.and_then(|rule| rule(&node.attrs)) else { return Ok(None) };
        // A sum of half floats could overflow where their mean does not.
        if new.dtype(inputs[0]).widened() != new.dtype(inputs[0]) {
            return Ok(None);
        }
        let sum = Function::trace(&new.specs_of(inputs), |inputs| as_sum(inputs, &node.attrs))?;
        if !sum.graph().nodes.iter().all(|step| step.op.runs_as_a_plain_kernel()) {
            return Ok(None);
        }
        let outputs = new.splice(sum.graph(), inputs, &mut |new, step, inputs| {
            Ok(Some(new.push(Node::new(step.op, inputs, step.attrs.clone(), node.line))?.into_vec()))
        });
        outputs.map(Some)
    })
}
