//! Rewrites a graph in the primitives, and in the fused ops that a back end takes whole.

use std::sync::Arc;

use hashbrown::HashMap;

use super::simplify::simplify;
use crate::eager::context::Stage;
use crate::eager::{Attrs, Decomposition, Effect, Primitive, Scope, attrs, observers};
use crate::error::{Result, ensure, error};
use crate::function::Function;
use crate::function::folding::Folding;
use crate::function::graph::{Graph, Node, Value};
use crate::function::inference::is_open;
use crate::function::tracer;
use crate::ops::assertion::ASSERT;
use crate::ops::gradient_only::DECOMPOSED;
use crate::ops::views::BROADCAST_TO;
use crate::tensor::{Spec, Tensor};

/// Decompositions nest far less deeply than this, unless they never end.
const DEEPEST: usize = 64;

/// Whether a back end takes a node of this graph as it is.
pub(crate) type Keep<'a> = &'a dyn Fn(&Graph, &Node) -> bool;

impl Function {
    /// The same function in [`Primitive`]s, as a back end that compiles programs is given it. Beside those its graph
    /// has only `ReadVariable`, `Assign`, `NewVariable`, `Assert`, and ops that the host alone can run.
    ///
    /// It gives the same results to rounding, and the same errors. It has no derivatives: trace those first.
    ///
    /// ```
    /// use gradtape::function::{Function, Primitive};
    /// use gradtape::{Spec, prelude::*};
    ///
    /// let function = Function::trace(&[Spec::new([], DType::F64)], |x| x[0].square())?.decomposed()?;
    /// let graph = function.graph();
    /// assert_eq!(graph.primitive(&graph.nodes()[0]), Some(Primitive::Mul));
    /// assert_eq!(function.call(&[&Tensor::new(3.0)])?, [Tensor::new(9.0)]);
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if a size is left open or, naming the op, if a
    /// [decomposition](crate::Op::with_decomposition) fails, never ends, or gives other shapes or dtypes than its op.
    #[track_caller]
    pub fn decomposed(&self) -> Result<Function> {
        ensure!(self.opening().is_none(), "a function with open sizes cannot be decomposed: trace a call of it first");
        let (mut graph, line) = (decompose(self.graph(), &|_, _| false)?, std::panic::Location::caller());
        let mut outputs = graph.outputs.clone();
        for output in &mut outputs {
            if graph.dtype(*output).is_differentiable() {
                *output = graph.push(Node::new(&DECOMPOSED, &[*output], attrs!(), line))?[0];
            }
        }
        Ok(self.with_graph(graph.returning(outputs)))
    }
}

/// A simplified graph with the same results and effects, each node of which is a primitive, is one that `keep` takes,
/// or has no decomposition. The bodies of the first two kinds are decomposed too. Like any optimised graph, it has lost
/// its cuts.
pub(crate) fn decompose(graph: &Graph, keep: Keep) -> Result<Graph> {
    ensure!(!graph.specs.iter().any(is_open), "a graph with open sizes cannot be decomposed: trace a call of it first");
    let _unseen = (observers::mute(), Scope::enter(None), Stage::FORWARD.enter());
    decompose_at(graph, keep, 0)
}

fn decompose_at(graph: &Graph, keep: Keep, depth: usize) -> Result<Graph> {
    let mut compact = HashMap::new();
    let decomposed = graph.rewrite(|new, node, inputs| {
        let mut inputs = inputs.to_vec();
        for input in &mut inputs {
            *input = *compact.entry(*input).or_insert_with(|| compacted(new, *input, node));
        }
        Expansion { keep, written: (graph, node) }.add(new, graph, node, &inputs, depth).map(Some)
    })?;
    simplify(&decomposed, Folding::WithoutGrowth)
}

/// Adds what one node of the user's graph becomes.
struct Expansion<'a> {
    keep: Keep<'a>,
    written: (&'a Graph, &'a Node),
}

impl Expansion<'_> {
    /// Adds a `node` of the graph `source` to `new`, on these inputs.
    fn add(&self, new: &mut Graph, source: &Graph, node: &Node, inputs: &[Value], depth: usize) -> Result<Vec<Value>> {
        let (primitive, specs) = (source.primitive(node), source.output_specs_of(node));
        let on_complex = node.op.complex_formula(node.inputs.first().map(|&first| source.dtype(first)));
        let mut attrs = node.attrs.clone();
        if primitive == Some(Primitive::Identity) || changes_nothing(primitive.as_ref(), source, node) {
            return Ok(vec![inputs[0]]);
        } else if primitive.is_some() || (self.keep)(source, node) {
            attrs = self.with_decomposed_bodies(node, depth)?;
        } else if let Some(decomposition) = on_complex.or(node.op.decomposition()) {
            ensure!(depth < DEEPEST, "the decomposition of {:?} never ends", node.op);
            let (steps, arguments) = traced(decomposition, source, node, inputs)
                .map_err(|error| error.context(format_args!("the decomposition of {}", call_of(source, node))))?;
            return new.splice(&steps, &arguments, &mut |new, step, inputs| {
                self.add(new, &steps, step, inputs, depth + 1).map(Some)
            });
        } else if *node.op == ASSERT && attrs.string("origin").is_empty() {
            attrs = attrs.with("origin", call_of(self.written.0, self.written.1));
        } else if node.op.is_built_in() && !is_left_in_place(node) {
            return Err(error!(Internal, "{} has neither a primitive nor a decomposition", call_of(source, node)));
        }
        let placed = Node { op: node.op, attrs, ..self.written.1.with_inputs(inputs) };
        Ok(new.push_inferred(placed, specs).into_vec())
    }

    fn with_decomposed_bodies(&self, node: &Node, depth: usize) -> Result<Attrs> {
        let mut attrs = node.attrs.clone();
        for (name, _) in node.attrs.iter() {
            if let Some(body) = node.attrs.object::<Function>(name) {
                let graph = decompose_at(body.graph(), self.keep, depth)?;
                attrs = attrs.with(name.to_owned(), Arc::new(body.with_graph(graph)));
            }
        }
        Ok(attrs)
    }
}

fn is_left_in_place(node: &Node) -> bool {
    let is_state = matches!(node.op.effect(), Effect::Reads | Effect::Assigns | Effect::Creates);
    is_state || node.op.is_on_host() || *node.op == ASSERT || node.bodies().next().is_some()
}

/// Whether it is a rearrangement that leaves every element where it is.
fn changes_nothing(primitive: Option<&Primitive>, graph: &Graph, node: &Node) -> bool {
    matches!(primitive, Some(Primitive::Reshape | Primitive::Broadcast | Primitive::Cast | Primitive::Slice { .. }))
        && graph.spec_of(node.inputs[0]) == graph.spec_of(node.output())
}

/// As errors begin: `Take(f32[3], i64[2])`.
fn call_of(graph: &Graph, node: &Node) -> String {
    let specs: Vec<_> = graph.specs_of(&node.inputs).iter().map(Spec::to_string).collect();
    format!("{:?}({})", node.op, specs.join(", "))
}

/// The graph of a node's decomposition, and the arguments for it: each of `inputs` once.
fn traced(decomposition: Decomposition, source: &Graph, node: &Node, inputs: &[Value]) -> Result<(Graph, Vec<Value>)> {
    let (mut arguments, mut parameters, mut known) = (Vec::new(), Vec::new(), HashMap::new());
    for (&input, &written) in inputs.iter().zip(&node.inputs) {
        known.entry(input).or_insert_with(|| {
            arguments.push(input);
            parameters.push(source.spec_of(written).clone());
            arguments.len() - 1
        });
    }
    let graph = tracer::trace_decomposition(parameters, node.line, &mut |symbols| {
        decomposition(&inputs.iter().map(|input| symbols[known[input]].clone()).collect::<Vec<_>>(), &node.attrs)
    })?;
    let (given, inferred) = (graph.specs_of(&graph.outputs), source.output_specs_of(node));
    ensure!(given == inferred, "it gives {given:?}, but the op gives {inferred:?}");
    Ok((graph, arguments))
}

/// A large constant that repeats itself, as a trace makes of `zeros`, is held once and broadcast.
fn compacted(graph: &mut Graph, value: Value, user: &Node) -> Value {
    let Some(whole) = graph.as_constant(value).filter(|it| !it.is_opaque()) else { return value };
    let part = repeated_part(whole);
    if Folding::WithoutGrowth.allows(&[part.spec()], std::slice::from_ref(whole.spec())) {
        return value;
    }
    let (spec, part) = (whole.spec().clone(), graph.constant(&part));
    let broadcast = Node::new(&BROADCAST_TO, &[part], attrs!(shape = spec.shape()), user.line);
    graph.push_inferred(broadcast, &[spec])[0]
}

fn repeated_part(tensor: &Tensor) -> Tensor {
    let size = tensor.dtype().size();
    if tensor.numel() > 0
        && tensor.is_contiguous()
        && tensor.as_bytes().ends_with(&tensor.as_bytes()[..(tensor.numel() - 1) * size])
    {
        return tensor.view(&[], Default::default(), 0);
    }
    let sizes =
        tensor.shape().iter().zip(tensor.strides()).map(|(&len, &stride)| if stride == 0 { len.min(1) } else { len });
    tensor.view(&sizes.collect::<Vec<_>>(), tensor.strides().into(), 0)
}
