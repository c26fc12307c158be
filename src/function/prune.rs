//! Drops what no output or effect needs, within branches and loops too.

use std::sync::Arc;

use super::cache::Cache;
use super::definition::Function;
use super::graph::{Copier, Graph, Node, Value};
use super::wiring::Wiring;
use crate::error::Result;

impl Graph {
    /// Drops the nodes and constants that no output or effect needs.
    pub(crate) fn pruned(self) -> Result<Self> {
        self.narrowed(&vec![true; self.parameters.len()], &vec![true; self.outputs.len()])
    }

    /// The same, with only these parameters and outputs. The other parameters must then be unused.
    pub(super) fn narrowed(&self, parameters: &[bool], outputs: &[bool]) -> Result<Self> {
        let needed = self.needed_for(outputs);
        let mut graph = Graph::new();
        let copied = |value: Value| (value, graph.push_parameter(self.spec_of(value).clone()));
        let mut copy = Copier::new(self, marked(self.parameters.iter().copied(), parameters).map(copied));
        for node in self.nodes.iter().filter(|node| node.must_run(&needed)) {
            let wiring = Wiring::of(node).map(|wiring| (wiring.live(node, &needed), wiring));
            match wiring.filter(|(live, _)| live.contains(&false)) {
                None => {
                    let inputs = copy.values(&mut graph, &node.inputs);
                    copy.node(&mut graph, node, &inputs)?;
                }
                Some((live, wiring)) => {
                    let (mut narrow, outputs) = wiring.narrowed(node, &live)?;
                    narrow.inputs = copy.values(&mut graph, &narrow.inputs);
                    let made = graph.push_inferred(narrow, &self.specs_of(&outputs));
                    copy.bind(outputs.into_iter().zip(made));
                }
            }
        }
        let outputs = copy.values(&mut graph, &Vec::from_iter(marked(self.outputs.iter().copied(), outputs)));
        Ok(graph.returning(outputs.into_vec()))
    }

    /// By value: whether one of these outputs, or an effect, needs it.
    fn needed_for(&self, outputs: &[bool]) -> Vec<bool> {
        let mut needed = vec![false; self.specs.len()];
        marked(&self.outputs, outputs).for_each(|value| needed[value.index()] = true);
        for node in self.nodes.iter().rev() {
            if !node.must_run(&needed) {
                continue;
            }
            let is_taken = match Wiring::of(node) {
                Some(wiring) => at(&wiring.inputs, &wiring.live(node, &needed)),
                None => vec![true; node.inputs.len()],
            };
            marked(&node.inputs, &is_taken).for_each(|value| needed[value.index()] = true);
        }
        needed
    }
}

/// From the results that are wanted to the parameters that are needed.
#[derive(Default)]
struct Needs(Cache<Vec<bool>, Vec<bool>>);

impl Function {
    /// By parameter: whether one of these results, or an effect, needs it. Without the cache, nested loops would take
    /// time that is exponential in their depth.
    fn parameters_for(&self, results: &[bool]) -> Vec<bool> {
        let make = || {
            let needed = self.graph().needed_for(results);
            Ok((results.to_vec(), self.graph().parameters.iter().map(|it| needed[it.index()]).collect()))
        };
        self.derived::<Needs>().0.get_or_make(|known| known == results, make).expect("`make` cannot fail")
    }
}

impl Node {
    fn must_run(&self, needed: &[bool]) -> bool {
        self.outputs().any(|value| needed[value.index()]) || self.has_effects()
    }
}

impl Wiring<'_> {
    /// By wire: whether the needed outputs or an effect depend on it.
    fn live(&self, node: &Node, needed: &[bool]) -> Vec<bool> {
        let mut live = vec![false; self.count];
        self.pinned.iter().for_each(|&wire| live[wire] = true);
        node.outputs().zip(&self.outputs).for_each(|(value, &wire)| live[wire] |= needed[value.index()]);
        loop {
            let results = |live: &[bool]| Vec::from_iter(self.bodies.iter().map(|body| at(&body.results, live)));
            let before = results(&live);
            for (body, results) in self.bodies.iter().zip(&before) {
                marked(&body.parameters, &body.function.parameters_for(results)).for_each(|&wire| live[wire] = true);
            }
            if results(&live) == before {
                return live;
            }
        }
    }

    /// The node with only the live wires, and which of the old outputs it gives.
    fn narrowed(&self, node: &Node, live: &[bool]) -> Result<(Node, Vec<Value>)> {
        let mut narrow =
            node.with_inputs(&Vec::from_iter(marked(node.inputs.iter().copied(), &at(&self.inputs, live))));
        for body in &self.bodies {
            let graph = body.function.graph().narrowed(&at(&body.parameters, live), &at(&body.results, live))?;
            narrow.attrs = narrow.attrs.with(body.name, Arc::new(Function::new(graph, Vec::new())));
        }
        for (name, wires) in &self.counters {
            narrow.attrs = narrow.attrs.with(*name, wires.clone().filter(|&wire| live[wire]).count());
        }
        Ok((narrow, marked(node.outputs(), &at(&self.outputs, live)).collect()))
    }
}

fn at(wires: &[usize], live: &[bool]) -> Vec<bool> {
    wires.iter().map(|&wire| live[wire]).collect()
}

/// The items whose mark is set.
pub(super) fn marked<T>(items: impl IntoIterator<Item = T>, marks: &[bool]) -> impl Iterator<Item = T> {
    items.into_iter().zip(marks).filter(|(_, marked)| **marked).map(|(item, _)| item)
}
