//! What varies within a graph: found by comparing traces, and filled in for a call.

use std::sync::Arc;

use hashbrown::HashSet;

use super::constants::{Stretch, is_identical, shape_at};
use super::formula::{Formula, Measures, varies};
use crate::eager::{Attr, Attrs};
use crate::error::{Error, Result, ensure, error};
use crate::function::graph::{Copier, Origin};
use crate::function::{Function, Graph, Node, Value};
use crate::tensor::{Spec, Tensor};

/// Formulas for all in a graph that depends on the open sizes.
pub(crate) struct Pattern {
    /// The shape of each parameter.
    pub(crate) parameters: Vec<Vec<Formula>>,
    /// One for each node.
    pub(crate) nodes: Vec<NodePattern>,
    /// The constants that are first used as results, by their place among those.
    pub(crate) results: Vec<(usize, Stretch)>,
}

#[derive(Default)]
pub(crate) struct NodePattern {
    /// The constants that it is the first to use, by their place among its inputs.
    pub(crate) constants: Vec<(usize, Stretch)>,
    /// Each integer of the attributes that vary.
    pub(crate) attrs: Vec<(String, Vec<Formula>)>,
    pub(crate) bodies: Vec<(String, Pattern)>,
    /// The next measures, each an output and one of its axes.
    pub(crate) measures: Vec<[usize; 2]>,
}

impl Pattern {
    /// From traces that have no [`difference`].
    pub(super) fn fit(graphs: &[&Graph], measures: &mut Measures) -> Result<Self> {
        let (first, outer, mut seen) = (graphs[0], measures.count(), HashSet::new());
        let mut parameters = Vec::new();
        for &value in &first.parameters {
            let shape = (0..first.spec_of(value).rank()).map(|axis| measures.fit(&sizes(graphs, value, axis)));
            let unfitted = || unfitted(format_args!("the shape of what a body takes, {}", first.spec_of(value)));
            parameters.push(shape.collect::<Option<_>>().ok_or_else(unfitted)?);
        }
        let mut nodes = Vec::new();
        for (index, node) in first.nodes.iter().enumerate() {
            let constants = fit_constants(graphs, &node.inputs, &mut seen, measures)
                .ok_or_else(|| unfitted(format_args!("a constant of {}", first.name_of(node))))?;
            nodes.push(NodePattern { constants, ..NodePattern::fit(graphs, index, measures)? });
        }
        let results = fit_constants(graphs, &first.outputs, &mut seen, measures)
            .ok_or_else(|| unfitted(format_args!("a constant that the closure returns")))?;
        measures.truncate(outer);
        Ok(Self { parameters, nodes, results })
    }

    /// `graph`, which has this pattern, for other sizes. A file may have given the pattern, so nothing is trusted.
    pub(super) fn apply(&self, graph: &Graph, measures: &mut Vec<i64>) -> Result<Graph> {
        let is_whole = self.parameters.len() == graph.parameters.len() && self.nodes.len() == graph.nodes.len();
        ensure!(is_whole, "the formulas for the sizes are not those of this graph");
        let (mut new, outer) = (Graph::new(), measures.len());
        for (shape, spec) in self.parameters.iter().zip(graph.parameter_specs()) {
            let spec = spec.with_shape(computed(shape_at(shape, measures))?);
            spec.byte_size()?;
            new.push_parameter(spec);
        }
        let mut copy = Copier::new(graph, graph.parameters.iter().copied().zip(new.parameters.clone()));
        for (node, pattern) in graph.nodes.iter().zip(&self.nodes) {
            add_constants(&pattern.constants, &node.inputs, measures, &mut copy, &mut new)?;
            let attrs = pattern.attrs(node, measures).map_err(|error| error.context(graph.name_of(node)))?;
            let inputs = copy.values(&mut new, &node.inputs);
            let outputs = new.push(Node { attrs, ..node.with_inputs(&inputs) })?;
            ensure!(outputs.len() == node.outputs.len(), "{} now has {} outputs", graph.name_of(node), outputs.len());
            for &[output, axis] in &pattern.measures {
                let size = outputs.get(output).and_then(|&value| new.spec_of(value).shape().get(axis));
                measures.push(*computed(size)? as i64);
            }
            copy.bind(node.outputs().zip(outputs));
        }
        add_constants(&self.results, &graph.outputs, measures, &mut copy, &mut new)?;
        measures.truncate(outer);
        Ok(copy.finish(new))
    }
}

impl NodePattern {
    fn fit(graphs: &[&Graph], index: usize, measures: &mut Measures) -> Result<Self> {
        let (mut pattern, node) = (Self::default(), &graphs[0].nodes[index]);
        for (name, attr) in node.attrs.iter() {
            let all = || graphs.iter().map(|graph| &graph.nodes[index].attrs);
            if node.attrs.object::<Function>(name).is_some() {
                let bodies = Vec::from_iter(all().filter_map(|attrs| attrs.object(name)).map(Function::graph));
                pattern.bodies.push((name.to_owned(), Pattern::fit(&bodies, measures)?));
                continue;
            }
            let lists = Vec::from_iter(all().filter_map(|attrs| integers(attrs.get(name)?)));
            if varies(&lists) {
                let fit = |at: usize| measures.fit(&Vec::from_iter(lists.iter().map(|list| list[at])));
                let unfitted = || unfitted(format_args!("`{name}`, here {attr:?}, of {}", graphs[0].name_of(node)));
                pattern
                    .attrs
                    .push((name.to_owned(), (0..lists[0].len()).map(fit).collect::<Option<_>>().ok_or_else(unfitted)?));
            }
        }
        for (output, value) in node.outputs().enumerate() {
            let new = (0..graphs[0].spec_of(value).rank()).filter(|&axis| measures.add(&sizes(graphs, value, axis)));
            pattern.measures.extend(new.map(|axis| [output, axis]));
        }
        Ok(pattern)
    }

    fn attrs(&self, node: &Node, measures: &mut Vec<i64>) -> Result<Attrs> {
        let mut attrs = node.attrs.clone();
        for (name, formulas) in &self.attrs {
            let attr = match (attrs.get(name), &formulas[..]) {
                (Some(Attr::Int(_)), [formula]) => formula.at(measures).map(Attr::Int),
                (Some(Attr::Ints(_)), _) => {
                    formulas.iter().map(|it| it.at(measures)).collect::<Option<_>>().map(Attr::Ints)
                }
                (Some(Attr::Shape(_)), _) => shape_at(formulas, measures).map(Attr::Shape),
                _ => None,
            };
            attrs = attrs.with(name.clone(), computed(attr)?);
        }
        for (name, pattern) in &self.bodies {
            let body: &Function = computed(node.attrs.object(name))?;
            attrs = attrs.with(name.clone(), Arc::new(body.with_graph(pattern.apply(body.graph(), measures)?)));
        }
        Ok(attrs)
    }
}

fn sizes(graphs: &[&Graph], value: Value, axis: usize) -> Vec<i64> {
    graphs.iter().map(|graph| graph.spec_of(value).shape()[axis] as i64).collect()
}

fn integers(attr: &Attr) -> Option<Vec<i64>> {
    match attr {
        Attr::Int(int) => Some(vec![*int]),
        Attr::Ints(ints) => Some(ints.clone()),
        Attr::Shape(shape) => Some(shape.iter().map(|&size| size as i64).collect()),
        _ => None,
    }
}

pub(super) fn constant(graph: &Graph, value: Value) -> Option<&Tensor> {
    if let Origin::Constant(tensor) = &graph.origins[value.index()] { Some(tensor) } else { None }
}

fn fit_constants(
    graphs: &[&Graph],
    values: &[Value],
    seen: &mut HashSet<Value>,
    measures: &mut Measures,
) -> Option<Vec<(usize, Stretch)>> {
    let mut fitted = Vec::new();
    for (place, &value) in values.iter().enumerate() {
        if let Some(first) = constant(graphs[0], value).filter(|_| seen.insert(value)) {
            let all = graphs.iter().map(|graph| constant(graph, value)).collect::<Option<Vec<_>>>()?;
            if !all.iter().all(|it| is_identical(it, first)) {
                fitted.push((place, Stretch::fit(&all, measures)?));
            }
        }
    }
    Some(fitted)
}

fn add_constants(
    constants: &[(usize, Stretch)],
    values: &[Value],
    measures: &[i64],
    copy: &mut Copier,
    graph: &mut Graph,
) -> Result<()> {
    for (place, stretch) in constants {
        let (&old, new) = computed(values.get(*place).zip(stretch.at(measures)))?;
        copy.bind(std::iter::once((old, graph.constant(&new))));
    }
    Ok(())
}

fn computed<T>(value: Option<T>) -> Result<T> {
    value.ok_or_else(|| error!(InvalidArgument, "a formula for the sizes has no value here"))
}

fn unfitted(what: std::fmt::Arguments) -> Error {
    error!(FailedPrecondition, "{what}, depends on the open sizes in a way that cannot be fitted")
}

/// Where two traces first differ in more than sizes, integer attributes and constants: the name of that node in each.
pub(super) fn difference(a: &Graph, b: &Graph) -> Option<[String; 2]> {
    let form = |spec: &Spec| (spec.dtype(), spec.rank());
    let are_alike = |values: &[Value]| values.iter().all(|&it| form(a.spec_of(it)) == form(b.spec_of(it)));
    for (x, y) in a.nodes.iter().zip(&b.nodes) {
        let same_call = x.op == y.op && x.hidden == y.hidden && x.inputs == y.inputs && x.outputs == y.outputs;
        if !(same_call && are_alike(&x.inputs) && are_alike(&Vec::from_iter(x.outputs())) && same_settings(x, y)) {
            return Some([a.name_of(x), b.name_of(y)]);
        }
        if let Some(within) = x.bodies().zip(y.bodies()).find_map(|(x, y)| difference(x.graph(), y.graph())) {
            return Some(within);
        }
    }
    let shared = a.nodes.len().min(b.nodes.len());
    let same_ends = a.nodes.len() == b.nodes.len() && a.parameters == b.parameters && a.outputs == b.outputs;
    let next = |graph: &Graph| graph.nodes.get(shared).map_or_else(|| results_of(graph), |node| graph.name_of(node));
    (!(same_ends && are_alike(&a.outputs))).then(|| [next(a), next(b)])
}

pub(super) fn results_of(graph: &Graph) -> String {
    format!("the results {:?}", graph.specs_of(&graph.outputs))
}

fn same_settings(a: &Node, b: &Node) -> bool {
    let is_same = |((name, x), (other_name, y)): ((&str, &Attr), (&str, &Attr))| {
        name == other_name
            && match (x, y) {
                // Each trace makes its own closures and bodies.
                (Attr::Object(_), Attr::Object(_)) => x == y || a.flow().is_some() || is_only_for_derivatives(a),
                _ => match (integers(x), integers(y)) {
                    (Some(x), Some(y)) => x.len() == y.len(),
                    _ => x == y || format!("{x:?}") == format!("{y:?}"),
                },
            }
    };
    a.attrs.iter().count() == b.attrs.iter().count() && a.attrs.iter().zip(b.attrs.iter()).all(is_same)
}

/// Whether the Rust values that a node holds have no bearing on its results.
pub(super) fn is_only_for_derivatives(node: &Node) -> bool {
    node.op.is_portable() && !node.op.is_stateful()
}

/// Whether a graph has an axis of one element or none where the `largest` of its pattern has more. Code takes short
/// cuts there: a gradient, for one, is not summed along such an axis.
pub(crate) fn is_degenerate(graph: &Graph, largest: &Graph) -> bool {
    let shrinks = |(a, b): (&Spec, &Spec)| a.shape().iter().zip(b.shape()).any(|(&a, &b)| a <= 1 && a < b);
    let [bodies, largest_bodies] = [graph, largest].map(|graph| graph.nodes.iter().flat_map(Node::bodies));
    graph.specs.iter().zip(&largest.specs).any(shrinks)
        || bodies.zip(largest_bodies).any(|(a, b)| is_degenerate(a.graph(), b.graph()))
}
