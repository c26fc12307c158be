//! Cuts a decomposed graph into pieces that programs can hold, around the nodes that only the host can run.

use std::ops::Range;

use hashbrown::HashMap;

use super::target::Target;
use crate::device::Device;
use crate::device::placement::TO_DEVICE;
use crate::eager::facts::Crossing;
use crate::eager::{Attrs, Effect, Op};
use crate::error::Result;
use crate::function::access::Access;
use crate::function::graph::{Copier, Graph, Node, Origin, Value};

/// Stands for a piece, in a graph whose nodes are run by hand.
pub(super) static PIECE: Op =
    Op::new("Piece", 0..=usize::MAX, |_, _| unreachable!("it is added with its specs"), |_| unreachable!()).stateful();

/// A run of nodes, as a graph of its own. Its only constants are plain tensors in main memory.
pub(super) struct Cut {
    pub(super) graph: Graph,
    /// What it does with each parameter.
    pub(super) accesses: Vec<Access>,
    /// Whether two handles could turn out to be one variable.
    pub(super) may_alias: bool,
}

/// The graph with a [`PIECE`] in place of each cut, whose attributes `describe` makes.
pub(super) fn split(graph: &Graph, target: &Target, describe: &mut dyn FnMut(Cut) -> Result<Attrs>) -> Result<Graph> {
    let graph = &with_one_value_for_each_variable(graph)?;
    let on_host = host_nodes(graph, target)?;
    let (mut outer, mut copy) = Copier::start(graph);
    let mut start = 0;
    for run in on_host.chunk_by(|&a, &b| !a && !b) {
        let (range, first) = (start..start + run.len(), &graph.nodes[start]);
        start = range.end;
        if run[0] {
            let inputs = copy.values(&mut outer, &first.inputs);
            copy.node(&mut outer, first, &inputs)?;
            continue;
        }
        let (inputs, outputs) = boundary(graph, range.clone());
        let piece = extracted(graph, range, &inputs, &outputs)?;
        let accesses = piece.accesses();
        let is_constant = |value: &Value| matches!(graph.origins[value.index()], Origin::Constant(_));
        let may_alias =
            inputs.iter().zip(&accesses).any(|(input, &access)| access != Access::None && !is_constant(input));
        let attrs = describe(Cut { graph: piece, accesses, may_alias })?;
        let node = Node::new(&PIECE, &copy.values(&mut outer, &inputs), attrs, first.line);
        let results = outer.push_inferred(node, &graph.specs_of(&outputs));
        copy.bind(outputs.into_iter().zip(results));
    }
    Ok(copy.finish(outer))
}

/// A graph that was built by hand, or from other functions, may hold a variable's handle more than once.
fn with_one_value_for_each_variable(graph: &Graph) -> Result<Graph> {
    let (mut merged, mut copy) = Copier::start(graph);
    let mut known = HashMap::new();
    for (value, tensor) in graph.constants().filter(|&(value, _)| graph.as_constant(value).is_none()) {
        copy.bind([(value, *known.entry(tensor.id()).or_insert_with(|| merged.constant(tensor)))].into_iter());
    }
    for node in &graph.nodes {
        let inputs = copy.values(&mut merged, &node.inputs);
        copy.node(&mut merged, node, &inputs)?;
    }
    Ok(copy.finish(merged))
}

/// By node, whether it must run outside any program.
fn host_nodes(graph: &Graph, target: &Target) -> Result<Vec<bool>> {
    // What the graph sends to another device is worked on there, op by op, until it comes back.
    let mut is_away = vec![false; graph.specs.len()];
    let mut on_host = Vec::new();
    for node in &graph.nodes {
        let takes_away = node.inputs.iter().any(|input| is_away[input.index()]);
        let (is_held, leaves) = match (node.op.facts.crossing, target.device) {
            (Some(Crossing::To(name)), Some(device)) => {
                let arrives = Device::in_attrs(&node.attrs, name)? == device;
                (arrives && *node.op == TO_DEVICE, !arrives)
            }
            (Some(Crossing::ToComponentsOf(_)), Some(_)) => (false, true),
            _ => (target.holds(graph, node)?, takes_away),
        };
        node.outputs().for_each(|output| is_away[output.index()] = leaves);
        on_host.push(takes_away || !is_held);
    }
    // A local variable that outlives its piece has to be a real one.
    let mut next_on_host = graph.nodes.len();
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        on_host[index] |= node.op.effect() == Effect::Creates && graph.last_uses[node.output().index()] >= next_on_host;
        if on_host[index] {
            next_on_host = index;
        }
    }
    Ok(on_host)
}

/// What a run of nodes takes from outside, the graph's parameters first, and what is needed after it.
fn boundary(graph: &Graph, range: Range<usize>) -> (Vec<Value>, Vec<Value>) {
    let nodes = &graph.nodes[range.clone()];
    let is_outside = |value: &Value| match &graph.origins[value.index()] {
        Origin::Parameter => true,
        Origin::Constant(tensor) => tensor.is_opaque(),
        Origin::Node(index) => *index < range.start,
    };
    let mut inputs: Vec<_> = nodes.iter().flat_map(|node| &node.inputs).copied().filter(is_outside).collect();
    inputs.sort();
    inputs.dedup();
    let outputs = nodes.iter().flat_map(Node::outputs).filter(|output| graph.last_uses[output.index()] >= range.end);
    let mut outputs: Vec<_> = outputs.collect();
    outputs.sort_by_cached_key(|output| graph.outputs.iter().position(|result| result == output));
    (inputs, outputs)
}

fn extracted(graph: &Graph, range: Range<usize>, inputs: &[Value], outputs: &[Value]) -> Result<Graph> {
    let mut piece = Graph::new();
    let parameters = inputs.iter().map(|&input| (input, piece.push_parameter(graph.spec_of(input).clone())));
    let mut copy = Copier::new(graph, parameters);
    for node in &graph.nodes[range] {
        let inputs = copy.values(&mut piece, &node.inputs);
        copy.node(&mut piece, node, &inputs)?;
    }
    let outputs = copy.values(&mut piece, outputs);
    Ok(piece.returning(outputs.into_vec()))
}
