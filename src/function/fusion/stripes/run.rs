//! The op that runs a region, and its choice of how many stripes to cut.

use std::ops::Range;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use crate::eager::facts::{Share, Way};
use crate::eager::parts::{UNITS_IN_A_PART, Units};
use crate::eager::{AttrType, Attrs, Call, Input, Line, Op, attrs, run_inferred};
use crate::error::Result;
use crate::function::Function;
use crate::function::cache::Cache;
use crate::function::fusion::{body, elementwise, groups};
use crate::function::graph::{Graph, Node, Value, Values};
use crate::kernels::threads::thread_count;
use crate::ops::binary::ADD;
use crate::tensor::{Spec, Tensor};

static STRIPED: Op = Op::new("Striped", 1..=usize::MAX, infer, compute)
    .with_attrs(&[("body", AttrType::Object), ("stripes", AttrType::Object)]);

/// Stripes are cut until the largest value is this small, so that it fits in the second-level cache.
const VALUE_BYTES: usize = 512 << 10;
/// The bytes that stripes keep in cache must be this many times those that they move in addition.
const LEAST_GAIN: f64 = 2.0;
/// Starting an op takes about as long as moving this much.
const NODE_BYTES: usize = 8 << 10;
/// The terms of all stripes are kept until the end, so that the order of adding them is fixed.
const MOST_TERM_BYTES: usize = 256 << 20;

pub(super) struct Striped {
    whole: Function,
    /// For each node.
    ways: Vec<Way>,
    /// For each output.
    shares: Vec<Share>,
    units: Units,
    /// So many stripes would fit the cache, and only so many cost less than they save.
    wanted: usize,
    affordable: usize,
    /// By their number of units.
    bodies: Cache<usize, Arc<Body>>,
}

/// The graph of one stripe.
struct Body {
    graph: Graph,
    /// For each parameter: which input of the region it is, and how much of that.
    sources: Vec<(usize, Share)>,
}

pub(super) fn bytes(graph: &Graph, value: Value) -> usize {
    graph.spec_of(value).numel().saturating_mul(graph.dtype(value).size())
}

impl Striped {
    /// Weighs the bytes that stay in cache against those that each stripe must read or write afresh.
    pub(super) fn if_worthwhile(whole: Graph, ways: Vec<Way>, shares: Vec<Share>, units: usize) -> Option<Self> {
        let size = |value| bytes(&whole, value) as f64;
        let (mut saved, mut repeated, mut terms, mut largest) = (0.0, 0.0, 0.0, 0.0f64);
        let mut counted = HashSet::new();
        for (node, way) in whole.nodes.iter().zip(&ways).filter(|it| !it.0.op.facts.view.is_the_rule()) {
            repeated += NODE_BYTES as f64;
            for (value, share) in node.inputs.iter().copied().zip(&way.inputs).chain(node.outputs().zip(&way.outputs)) {
                let is_inner = whole.producer(value).is_some() && whole.last_uses[value.index()] != usize::MAX;
                match share {
                    // A weight stays in cache between its uses, and a sum grows in place.
                    Share::Whole if counted.insert(value) => repeated += size(value),
                    Share::Term if !way.inputs.contains(&Share::Term) => repeated += size(value),
                    Share::Whole | Share::Term => {}
                    // Within a chain of elementwise ops, a value would stay in cache anyway.
                    Share::Cut(_) if is_inner && node.op.as_pointwise().is_none() => {
                        (saved, largest) = (saved + size(value), largest.max(size(value)));
                    }
                    Share::Cut(_) => {}
                }
            }
        }
        for (&output, share) in whole.outputs.iter().zip(&shares) {
            match share {
                Share::Term => terms += size(output),
                _ => saved -= size(output),
            }
        }
        let affordable = (saved / LEAST_GAIN / (repeated + terms)).min(MOST_TERM_BYTES as f64 / terms) as usize;
        let (affordable, wanted) = (affordable.min(units / UNITS_IN_A_PART), largest as usize / VALUE_BYTES);
        let whole = (affordable >= 2).then(|| Function::new(whole, Vec::new()))?;
        Some(Self { whole, ways, shares, units: Units(units), wanted, affordable, bodies: Cache::default() })
    }

    pub(super) fn into_node(self, inputs: &[Value], line: Line) -> Node {
        Node::new(&STRIPED, inputs, attrs!(body = Arc::new(self.whole.clone()), stripes = Arc::new(self)), line)
    }

    /// The same number for each thread. If that is none, threads share each op in place of the batch.
    fn count(&self) -> usize {
        let threads = thread_count();
        self.wanted.max(1).div_ceil(threads).min(self.affordable / threads) * threads
    }

    fn body(&self, units: usize) -> Result<Arc<Body>> {
        let make = || {
            let (whole, mut graph, mut sources) = (self.whole.graph(), Graph::new(), Vec::new());
            let indices: HashMap<_, _> = whole.parameters.iter().zip(0..).collect();
            let mut copies = HashMap::<(Value, Share), Value>::new();
            for (node, way) in whole.nodes.iter().zip(&self.ways) {
                let copy = |(&input, &share): (&Value, &Share)| {
                    *copies.entry((input, share)).or_insert_with(|| {
                        sources.push((indices[&input], share));
                        graph.push_parameter(self.units.spec_in(units, whole.spec_of(input), share))
                    })
                };
                let mut part = node.with_inputs(&node.inputs.iter().zip(&way.inputs).map(copy).collect::<Values>());
                let spec = self.units.spec_in(units, whole.spec_of(node.output()), way.outputs[0]);
                part.attrs = node.op.attrs_for_shape(&node.attrs, spec.shape());
                copies.extend(node.outputs().zip(way.outputs.iter().copied()).zip(graph.push(part)?));
            }
            let outputs = whole.outputs.iter().zip(&self.shares).map(|(&value, &share)| copies[&(value, share)]);
            let graph = groups::fuse(&graph.returning(outputs.collect()), &elementwise::Chains)?;
            Ok((units, Arc::new(Body { graph, sources })))
        };
        self.bodies.get_or_make(|&known| known == units, make)
    }

    fn run(&self, units: &Range<usize>, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let Body { graph, sources } = &*self.body(units.len())?;
        graph.run_kernels(sources.iter().map(|&(index, share)| self.units.part(units, inputs[index], share)).collect())
    }

    fn run_in_stripes(&self, count: usize, call: &Call) -> Result<Vec<Tensor>> {
        let inputs = Vec::from_iter(call.inputs());
        let add = |sum: Tensor, term| {
            let specs = [sum.spec().clone()];
            Ok(run_inferred(&ADD, &mut [sum, term].map(Input::Owned), &Attrs::new(), &specs, call.line)?.remove(0))
        };
        self.units.run(count, (call.outputs, &self.shares), &|units| self.run(units, &inputs), &add)
    }
}

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    body::infer(attrs.object::<Striped>("stripes").map(|striped| &striped.whole), inputs, attrs)
}

fn compute(call: &mut Call) -> Result<Vec<Tensor>> {
    let striped: &Striped = call.attrs.object("stripes").expect("inference found it");
    if !body::has_plain_kernels(&striped.whole) {
        return body::run_unfused(&striped.whole, call);
    }
    let in_stripes = (striped.count() > 1).then(|| striped.run_in_stripes(striped.count(), call));
    // A stripe's error has the wrong shapes and positions in it. The whole fails as eager code would.
    in_stripes
        .and_then(Result::ok)
        .map_or_else(|| striped.run(&(0..striped.units.0), &Vec::from_iter(call.inputs())), Ok)
}
