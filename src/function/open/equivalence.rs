//! Proves that two graphs of the same sizes compute the same, though one leaves out what does nothing at those sizes.
//!
//! Each value gets a number that stands for its elements in row-major order, whatever their shape. Equal calls on equal
//! numbers give equal numbers, and an op that only adds or drops axes of one element keeps its input's.

use std::fmt::Write;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap, HashSet};

use super::constants::{FEW, agree};
use super::pattern::{is_only_for_derivatives, results_of};
use crate::eager::{Attr, Effect};
use crate::function::{Function, Graph, Node, Value};
use crate::ops::args::listed_axes;
use crate::ops::binary::ADD;
use crate::ops::compare::SELECT;
use crate::ops::matmul::{CONTRACT, Equation, LINEAR, MATMUL};
use crate::ops::reduce::SUM;
use crate::ops::slicing::SLICE;
use crate::ops::views::{BROADCAST_TO, RESHAPE};
use crate::tensor::Tensor;

/// `None` if they are equivalent. Otherwise the name of the first node of each that the other lacks.
pub(super) fn difference(a: &Graph, b: &Graph) -> Option<[String; 2]> {
    let mut numbering = Numbering::default();
    let [x, y] = [a, b].map(|graph| {
        let mut calls = Vec::new();
        (numbering.of_graph(graph, &mut calls), calls)
    });
    let first_lacking = |graph, own: &[Call], other: &[Call]| {
        let known: HashSet<_> = other.iter().map(|call| call.0).collect();
        own.iter().find(|call| !known.contains(&call.0)).map_or_else(|| results_of(graph), |it| it.1.name_of(it.2))
    };
    (x.0 != y.0).then(|| [first_lacking(a, &x.1, &y.1), first_lacking(b, &y.1, &x.1)])
}

/// The number of a call, and where it is.
type Call<'a> = (usize, &'a Graph, &'a Node);

#[derive(Default)]
struct Numbering {
    numbers: HashMap<String, usize>,
    /// Each constant once, by its number.
    constants: HashMap<usize, Tensor>,
    /// For the number of a sum, the hashes of its terms added up.
    sums: HashMap<usize, u64>,
    hasher: DefaultHashBuilder,
}

impl Numbering {
    fn number(&mut self, description: String) -> usize {
        let next = self.numbers.len();
        *self.numbers.entry(description).or_insert(next)
    }

    fn of_constant(&mut self, tensor: &Tensor) -> usize {
        let tensor = if tensor.is_opaque() { tensor.clone() } else { without_unit_axes(tensor) };
        let known = self.constants.iter().filter(|(_, it)| agree(it, &tensor)).map(|(&number, _)| number).min();
        known.unwrap_or_else(|| {
            let number = self.number(format!("constant {}", self.constants.len()));
            self.constants.insert(number, tensor);
            number
        })
    }

    fn of_graph<'a>(&mut self, graph: &'a Graph, calls: &mut Vec<Call<'a>>) -> usize {
        let mut numbers = vec![0; graph.specs.len()];
        for (index, value) in graph.parameters.iter().enumerate() {
            numbers[value.index()] = self.number(format!("parameter {index}"));
        }
        for (value, tensor) in graph.constants() {
            numbers[value.index()] = self.of_constant(tensor);
        }
        let mut last_effect = None;
        for node in &graph.nodes {
            let inputs = Vec::from_iter(node.inputs.iter().map(|value| numbers[value.index()]));
            if let Some(number) = self.already_known(graph, node, &inputs) {
                numbers[node.output().index()] = number;
                continue;
            }
            if let Some(sum) = self.of_sum(graph, node, &inputs) {
                numbers[node.output().index()] = sum;
                calls.push((sum, graph, node));
                continue;
            }
            let mut description = format!("{} {} {inputs:?} {}", node.op.index(), node.hidden, settings(graph, node));
            for body in node.bodies().map(Function::graph) {
                let _ = write!(description, " body {}", self.of_graph(body, calls));
            }
            let call = self.number(format!("{description} after {:?}", last_effect.filter(|_| !node.is_pure())));
            if !node.is_pure() && node.op.effect() != Effect::Reads {
                last_effect = Some(call);
            }
            for (index, value) in node.outputs().enumerate() {
                numbers[value.index()] = self.number(format!("output {index} of {call}"));
            }
            calls.push((call, graph, node));
        }
        let results = Vec::from_iter(graph.outputs.iter().map(|&it| (numbers[it.index()], graph.spec_of(it))));
        self.number(format!("from {:?} to {results:?} after {last_effect:?}", graph.parameter_specs()))
    }

    /// The terms of a gradient arrive in an order that depends on which ops are left out, so that does not count.
    fn of_sum(&mut self, graph: &Graph, node: &Node, inputs: &[usize]) -> Option<usize> {
        const PRIME: u64 = (1 << 61) - 1;
        let is_whole = |&input: &Value| graph.spec_of(input).numel() == graph.spec_of(node.output()).numel();
        if *node.op != ADD || node.hidden || !node.inputs.iter().all(is_whole) {
            return None;
        }
        let terms =
            inputs.iter().map(|it| self.sums.get(it).copied().unwrap_or_else(|| self.hasher.hash_one(it) % PRIME));
        let hash = terms.sum::<u64>() % PRIME;
        let number = self.number(format!("sum {hash}"));
        self.sums.insert(number, hash);
        Some(number)
    }

    /// The number of a node's one output, if that is an input's or a small constant's.
    fn already_known(&mut self, graph: &Graph, node: &Node, inputs: &[usize]) -> Option<usize> {
        let [output] = graph.output_specs_of(node) else { return None };
        let constant = |at: usize| {
            let (known, spec) = (self.constants.get(&inputs[at])?, graph.spec_of(node.inputs[at]));
            let is_small = !known.is_opaque() && known.numel() <= FEW;
            is_small.then(|| Tensor::from_bytes(known.row_major().ok()?.as_bytes(), spec.shape(), spec.dtype()).ok())?
        };
        if node.is_pure() && node.op.is_built_in() && node.flow().is_none() && output.numel() <= FEW {
            let constants = (0..inputs.len()).map(constant).collect::<Option<Vec<_>>>();
            if let Some(Ok(folded)) = constants.map(|it| node.op.run(&Vec::from_iter(&it), &node.attrs)) {
                return Some(self.of_constant(&folded[0]));
            }
        }
        let passed = if *node.op == SELECT {
            let choices = constant(0)?.to_vec::<bool>();
            [true, false].iter().position(|side| choices.iter().all(|it| it == side))? + 1
        } else {
            let is_forward = *node.op == SLICE && node.attrs.ints("steps").iter().all(|&step| step > 0);
            (is_forward || [&RESHAPE, &BROADCAST_TO, &SUM].contains(&node.op)).then_some(0)?
        };
        let input = graph.spec_of(node.inputs[passed]);
        // Within `no_grad` it also cuts the gradient, as will whatever takes its result there.
        let is_cut = node.hidden && !graph.producer(node.inputs[passed]).is_some_and(|it| it.hidden);
        (input.numel() == output.numel() && input.dtype() == output.dtype() && !is_cut).then(|| inputs[passed])
    }
}

fn without_unit_axes(tensor: &Tensor) -> Tensor {
    let long = || (0..tensor.rank()).filter(|&axis| tensor.shape()[axis] != 1);
    let shape = Vec::from_iter(long().map(|axis| tensor.shape()[axis]));
    tensor.view(&shape, long().map(|axis| tensor.strides()[axis]).collect(), 0)
}

/// All that decides a node's results, besides its op, its bodies and the elements of its inputs.
fn settings(graph: &Graph, node: &Node) -> String {
    let shape = |value: Value| graph.spec_of(value).shape();
    if *node.op == SUM {
        let input = shape(node.inputs[0]);
        let axes = listed_axes(node.attrs.ints("axes"), input.len());
        let long = input.iter().enumerate().filter(|(_, size)| **size != 1);
        return format!("{:?}", Vec::from_iter(long.map(|(axis, size)| (size, axes.contains(&axis)))));
    }
    let specs = graph.specs_of(&node.inputs);
    let mut attrs = Vec::from_iter(node.attrs.iter());
    if [&MATMUL, &LINEAR, &CONTRACT].contains(&node.op) {
        attrs.retain(|(name, _)| !["left", "right", "output"].contains(name));
        return format!("{:?} {:?} {attrs:?}", long_labels(graph, node), &specs[2..]);
    }
    let mut objects = Vec::new();
    attrs.retain(|(_, attr)| {
        let Attr::Object(object) = attr else { return true };
        objects.push(object.address());
        false
    });
    // Each trace makes its own closures and bodies.
    let is_opaque = node.flow().is_none() && !is_only_for_derivatives(node);
    format!("{specs:?} {attrs:?} {:?}", is_opaque.then_some(objects))
}

/// For the operands and the result of a product, the size of each axis that is not 1, and where its label is first seen.
fn long_labels(graph: &Graph, node: &Node) -> [Vec<[usize; 2]>; 3] {
    let shapes = [node.inputs[0], node.inputs[1], node.output()].map(|value| graph.spec_of(value).shape());
    let Equation { left, right, output } = Equation::of(node.op, shapes[0], shapes[1], &node.attrs);
    let mut order = HashMap::new();
    [(left, shapes[0]), (right, shapes[1]), (output, shapes[2])].map(|(labels, shape)| {
        let mut place = |label: i64| {
            let next = order.len();
            *order.entry(label).or_insert(next)
        };
        labels
            .into_iter()
            .zip(shape)
            .filter(|(_, size)| **size != 1)
            .map(|(label, &size)| [size, place(label)])
            .collect()
    })
}
