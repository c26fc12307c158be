//! Products, reductions and the elementwise ops between them, run on one stripe of the batch at a time.
//!
//! What lies between the ops then stays in the cache of one core, and threads meet only at the end. Where an op sums
//! over the batch, as a weight's gradient does, each stripe gives one term. This file finds the regions of a graph that
//! can run so.

mod means;
mod run;
mod ways;

use hashbrown::{HashMap, HashSet};

use self::run::Striped;
pub(crate) use self::ways::stripe_ways;
use super::groups::Group;
use crate::eager::facts::{Share, Way};
use crate::error::Result;
use crate::function::graph::{Copier, Graph, Node, Origin, Value};
use crate::tensor::NumberKind;

/// A node with no more elements than this waits for a region to end, as the last steps of a loss do. A larger one ends it.
const MOST_WAITING: usize = 4096;
/// What other nodes make in the midst of a region lives until its end, so only this much is allowed.
const MOST_HELD_BYTES: usize = 64 << 20;
/// The fewest units that two stripes can share.
const FEWEST_UNITS: usize = 2 * crate::eager::parts::UNITS_IN_A_PART;

/// `None` if no region would gain.
pub(super) fn fuse(graph: &Graph) -> Result<Option<Graph>> {
    if !graph.specs.iter().any(|spec| spec.numel() > MOST_WAITING) {
        return Ok(None);
    }
    let graph = &means::as_sums(graph)?;
    let mut is_data: Vec<_> = graph.origins.iter().map(|origin| matches!(origin, Origin::Parameter)).collect();
    let mut is_used_purely = vec![false; is_data.len()];
    for node in &graph.nodes {
        let from_data = node.inputs.iter().any(|input| is_data[input.index()]);
        node.outputs().for_each(|output| is_data[output.index()] = from_data);
        node.inputs.iter().filter(|_| node.is_pure()).for_each(|input| is_used_purely[input.index()] = true);
    }

    let (fused, copy) = Copier::start(graph);
    let (mut writer, mut region) = (Writer { graph, fused, copy, any_fused: false }, Region::default());
    for (index, node) in graph.nodes.iter().enumerate() {
        let may_wait =
            node.outputs().all(|it| graph.spec_of(it).numel() <= MOST_WAITING || !is_used_purely[it.index()]);
        // Cutting a weight would not do, since most ops need theirs whole.
        let may_start = node.inputs.iter().any(|&input| is_data[input.index()])
            && node.inputs.iter().any(|&input| graph.dtype(input).is_float());
        if !region.take(graph, node, may_start, may_wait) {
            writer.write(std::mem::take(&mut region), index)?;
            if !region.take(graph, node, may_start, may_wait) {
                writer.copy_node(node)?;
            }
        }
    }
    writer.write(region, graph.nodes.len())?;
    Ok(writer.any_fused.then(|| writer.copy.finish(writer.fused)))
}

/// When a node runs, in relation to the region that it stands in.
enum Turn {
    Before,
    Within(Way),
    After,
}

/// Consecutive nodes, none of which has an effect.
#[derive(Default)]
struct Region<'a> {
    nodes: Vec<(&'a Node, Turn)>,
    /// Of the values that are made within.
    shares: HashMap<Value, Share>,
    made_after: HashSet<Value>,
    /// The greatest common divisor of the axes that are cut. Each stripe is a whole number of such units.
    units: usize,
    held_bytes: usize,
}

impl<'a> Region<'a> {
    /// Adds the next node, unless the region must end before it.
    fn take(&mut self, graph: &Graph, node: &'a Node, may_start: bool, may_wait: bool) -> bool {
        let is_late = node.inputs.iter().any(|input| self.made_after.contains(input));
        let is_fed = node.inputs.iter().any(|input| self.shares.contains_key(input));
        if node.has_effects() || self.held_bytes > MOST_HELD_BYTES {
            return false;
        }
        let may_join = !is_late && (is_fed || may_start);
        let ways = if may_join { graph.with_call_spec(node, |call| stripe_ways(node.op, call)) } else { Vec::new() };
        let mut ways = ways.into_iter().filter(|way| is_fed || way.outputs[0] == Share::Cut(0));
        let turn = match ways.find_map(|way| Some((self.units_with(graph, node, &way)?, way))) {
            Some((units, way)) => {
                self.shares.extend(node.outputs().zip(way.outputs.iter().copied()));
                self.units = units;
                Turn::Within(way)
            }
            None if !(is_late || is_fed) => {
                let is_held = node.is_pure() && !self.shares.is_empty();
                self.held_bytes += node.outputs().filter(|_| is_held).map(|it| run::bytes(graph, it)).sum::<usize>();
                Turn::Before
            }
            None if may_wait => {
                self.made_after.extend(node.outputs());
                Turn::After
            }
            None => return false,
        };
        self.nodes.push((node, turn));
        true
    }

    /// The units once a node has joined in this way, if it can.
    fn units_with(&self, graph: &Graph, node: &Node, way: &Way) -> Option<usize> {
        let fits = |(input, &share)| self.shares.get(input).map_or(share != Share::Term, |&known| known == share);
        let values = node.inputs.iter().copied().zip(&way.inputs).chain(node.outputs().zip(&way.outputs));
        let mut units = node.inputs.iter().zip(&way.inputs).all(fits).then_some(self.units)?;
        for (value, share) in values {
            match (share, graph.spec_of(value)) {
                (_, spec) if spec.numel() == 0 => return None,
                (&Share::Cut(axis), spec) => units = greatest_common_divisor(units, spec.shape()[axis]),
                // Half floats would round each term.
                (Share::Term, spec) if spec.dtype().kind() != NumberKind::Float || spec.dtype().is_half() => {
                    return None;
                }
                _ => {}
            }
        }
        (units >= FEWEST_UNITS).then_some(units)
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

struct Writer<'a> {
    graph: &'a Graph,
    fused: Graph,
    copy: Copier<'a>,
    any_fused: bool,
}

impl Writer<'_> {
    /// Writes the nodes of a region, which ends before the node at `end`.
    fn write(&mut self, Region { nodes, shares, units, .. }: Region, end: usize) -> Result<()> {
        let before = nodes.iter().filter(|it| matches!(it.1, Turn::Before)).map(|it| it.0);
        let mut after = nodes.iter().filter(|it| matches!(it.1, Turn::After)).map(|it| it.0);
        let within = nodes.iter().filter_map(|it| if let Turn::Within(way) = &it.1 { Some((it.0, way)) } else { None });
        let (members, ways): (Vec<_>, Vec<_>) = within.map(|(node, way)| (node, way.clone())).unzip();

        let used_after: HashSet<_> = after.clone().flat_map(|node| &node.inputs).collect();
        let is_needed = |value: &Value| self.graph.last_uses[value.index()] >= end || used_after.contains(value);
        let group =
            Group { outputs: members.iter().flat_map(|node| node.outputs()).filter(is_needed).collect(), members };
        let (body, arguments) = group.extract(self.graph);
        let output_shares = group.outputs.iter().map(|value| shares[value]).collect();
        let Some(striped) = Striped::if_worthwhile(body, ways, output_shares, units) else {
            return nodes.iter().try_for_each(|it| self.copy_node(it.0));
        };

        before.into_iter().try_for_each(|node| self.copy_node(node))?;
        let node = striped.into_node(&self.copy.values(&mut self.fused, &arguments), group.members[0].line);
        let outputs = self.fused.push_inferred(node, &self.graph.specs_of(&group.outputs));
        self.copy.bind(group.outputs.into_iter().zip(outputs));
        self.any_fused = true;
        after.try_for_each(|node| self.copy_node(node))
    }

    fn copy_node(&mut self, node: &Node) -> Result<()> {
        let inputs = self.copy.values(&mut self.fused, &node.inputs);
        self.copy.node(&mut self.fused, node, &inputs)
    }
}
