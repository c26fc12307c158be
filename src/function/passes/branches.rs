//! Control flow that is better off as plain ops, once nothing will be differentiated.

use super::simplify::simplify;
use crate::eager::{Attrs, Flow};
use crate::error::Result;
use crate::function::bodies::body;
use crate::function::folding::Folding;
use crate::function::graph::{Graph, Node, Value};
use crate::ops::compare::SELECT;

/// Both branches cost less than choosing one, if they have no more nodes and elements than this.
const MOST_NODES: usize = 24;
const MOST_ELEMENTS: usize = 64;

/// Replaces the ops that exist for the sake of derivatives, or of stored graphs. A map stays whole if it `may_stay`.
pub(super) fn expanded(graph: &Graph, may_stay: &dyn Fn(&Node) -> bool) -> Result<Option<Graph>> {
    let is_transient = |node: &Node| match node.flow() {
        Some(Flow::Map) => !may_stay(node),
        Some(Flow::Derivative) => true,
        Some(Flow::Scan) => node.attrs.bool("history"),
        Some(Flow::Cond | Flow::While | Flow::Sweeps | Flow::Reenact) | None => false,
    };
    let expand = |new: &mut Graph, node: &Node, inputs: &[Value]| {
        let expansion = is_transient(node).then(|| node.expansion(new.specs_of(inputs))).transpose()?;
        expansion.map(|it| new.call(&it, inputs)).transpose()
    };
    graph.nodes.iter().any(is_transient).then(|| graph.rewrite(expand)).transpose()
}

/// Computes both branches of each small elementwise `Cond`, which can then be fused with what surrounds it.
pub(super) fn flattened(graph: Graph) -> Result<Graph> {
    if !graph.nodes.iter().any(|node| node.flow() == Some(Flow::Cond)) {
        return Ok(graph);
    }
    let flat = graph.rewrite(|new, node, inputs| {
        let is_small = |graph: &Graph| graph.specs.iter().all(|spec| spec.numel() <= MOST_ELEMENTS);
        let is_short = |graph: &Graph| graph.nodes.len() <= 4 * MOST_NODES;
        let may_fit = node.flow() == Some(Flow::Cond) && node.is_pure() && new.spec_of(inputs[0]).rank() == 0;
        if !may_fit || !node.bodies().all(|body| is_small(body.graph()) && is_short(body.graph())) {
            return Ok(None);
        }
        let branch = |name| flattened(simplify(body(&node.attrs, name)?.graph(), Folding::Always)?);
        let branches = [branch("if_true")?, branch("if_false")?];
        let nodes = || branches.iter().flat_map(|branch| &branch.nodes);
        let cannot_fail = |node: &Node| node.op.as_pointwise().is_some() && !node.op.has_registered_kernel();
        if nodes().count() > MOST_NODES || !nodes().all(cannot_fail) || SELECT.has_registered_kernel() {
            return Ok(None);
        }
        let [if_true, if_false] = branches.each_ref().map(|it| new.splice(it, &inputs[1..], &mut |_, _, _| Ok(None)));
        let select = |(a, b)| Ok(new.push(Node::new(&SELECT, &[inputs[0], a, b], Attrs::new(), node.line))?[0]);
        if_true?.into_iter().zip(if_false?).map(select).collect::<Result<_>>().map(Some)
    });
    simplify(&flat?, Folding::Always)
}
