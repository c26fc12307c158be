//! The graph behind a function: values, and the nodes that compute them, in program order.

use std::ops::Range;

use smallvec::SmallVec;

use super::inference::{self, OPEN};
use crate::eager::context::Differentiated;
use crate::eager::facts::CallSpec;
use crate::eager::{Attrs, Line, Op, Primitive};
use crate::error::{Result, ensure};
use crate::state::Variable;
use crate::tensor::{DType, Spec, Tensor};

/// A tensor within one [`Graph`]: a parameter, a constant, a variable's handle or the output of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub(crate) u32);

impl Value {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

pub(crate) type Values = SmallVec<[Value; 4]>;

#[derive(Clone)]
pub(crate) enum Origin {
    Parameter,
    /// A tensor, or the handle of a variable.
    Constant(Tensor),
    Node(usize),
}

/// One call of an op in a [`Graph`].
#[derive(Clone)]
pub struct Node {
    pub(crate) op: &'static Op,
    pub(crate) attrs: Attrs,
    pub(crate) inputs: Values,
    pub(crate) outputs: Range<u32>,
    pub(crate) line: Line,
    /// Whether it was called within `no_grad`.
    pub(crate) hidden: bool,
    /// The derivative that it helps to compute, which a guard blames in its place.
    pub(crate) step_of: Option<Differentiated>,
}

impl Node {
    /// A node that is yet to be added to a graph.
    pub(crate) fn new(op: &'static Op, inputs: &[Value], attrs: Attrs, line: Line) -> Self {
        Self { op, attrs, inputs: inputs.into(), outputs: 0..0, line, hidden: false, step_of: None }
    }

    pub(crate) fn with_inputs(&self, inputs: &[Value]) -> Self {
        Self { hidden: self.hidden, step_of: self.step_of, ..Self::new(self.op, inputs, self.attrs.clone(), self.line) }
    }

    /// The op that it calls.
    pub fn op(&self) -> &'static Op {
        self.op
    }

    /// The op's attributes.
    pub fn attrs(&self) -> &Attrs {
        &self.attrs
    }

    /// The values that it takes.
    pub fn inputs(&self) -> &[Value] {
        &self.inputs
    }

    /// The values that it makes.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = Value> + Clone + use<> {
        self.outputs.clone().map(Value)
    }

    /// The first output.
    pub(crate) fn output(&self) -> Value {
        Value(self.outputs.start)
    }
}

/// Parameters, constants and op calls in program order, each value with its inferred dtype and shape.
///
/// Build one by hand and [`finish`](Self::finish) it, or look at a traced one through [`Function::graph`](super::Function::graph).
///
/// ```
/// use gradtape::function::Graph;
/// use gradtape::{Attrs, prelude::*};
///
/// let mut graph = Graph::new();
/// let x = graph.parameter([None, Some(2)], DType::F64); // any number of rows
/// let w = graph.constant(&Tensor::new([[1.0], [10.0]]));
/// let y = graph.add("MatMul", &[x, w], &Attrs::new())?[0];
/// assert_eq!(graph.shape(y), [None, Some(1)]);
///
/// let function = graph.finish(&[y])?;
/// assert_eq!(function.call(&[&Tensor::new([[1.0, 2.0]])])?, [Tensor::new([[21.0]])]);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Panics
/// The methods that describe a [`Value`] may panic for one of another graph.
#[derive(Clone, Default)]
pub struct Graph {
    /// By value. A size that is not yet known is [`OPEN`].
    pub(crate) specs: Vec<Spec>,
    pub(crate) origins: Vec<Origin>,
    pub(crate) parameters: Vec<Value>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<Value>,
    /// By value, once the outputs are set: the last node that needs it, and `usize::MAX` for an output.
    pub(crate) last_uses: Vec<usize>,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next parameter. A size of `None` is left open, to be fixed by each call.
    pub fn parameter(&mut self, shape: impl IntoIterator<Item: Into<Option<usize>>>, dtype: DType) -> Value {
        let shape: Vec<_> = shape.into_iter().map(|size| size.into().unwrap_or(OPEN)).collect();
        self.push_parameter(Spec::new(shape, dtype))
    }

    /// Adds a constant.
    pub fn constant(&mut self, tensor: &Tensor) -> Value {
        let kept = if Variable::from_handle(tensor).is_some() { tensor.clone() } else { tensor.alias() };
        self.push_value(tensor.spec().clone(), Origin::Constant(kept))
    }

    /// Adds the handle of a variable, for ops such as `ReadVariable` and `Assign`.
    pub fn variable(&mut self, variable: &Variable) -> Value {
        self.constant(variable.handle())
    }

    /// A copy in which `rule` may replace nodes. It is given the new graph so far, each node of this one, and the
    /// node's inputs in the new graph. It returns the values that stand for the node's outputs, or `None` to keep it.
    ///
    /// # Errors
    /// Those of `rule`, and `InvalidArgument`, naming the node, if a later one refuses what it is then given.
    pub fn rewrite(
        &self,
        mut rule: impl FnMut(&mut Graph, &Node, &[Value]) -> Result<Option<Vec<Value>>>,
    ) -> Result<Graph> {
        self.rebuilt(self.parameter_specs(), &mut rule)
    }

    /// The parameters, in order.
    pub fn parameters(&self) -> &[Value] {
        &self.parameters
    }

    /// The nodes, in the order in which they run.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// What the function returns. It is empty until the graph is finished.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// The dtype of a value.
    pub fn dtype(&self, value: Value) -> DType {
        self.spec_of(value).dtype()
    }

    /// The shape of a value, with `None` for each size that is not known until a call.
    pub fn shape(&self, value: Value) -> Vec<Option<usize>> {
        self.spec_of(value).shape().iter().map(|&size| (size != OPEN).then_some(size)).collect()
    }

    /// The node that makes a value, if any does.
    pub fn producer(&self, value: Value) -> Option<&Node> {
        Some(&self.nodes[self.producer_index(value)?])
    }

    /// The primitive that one of its nodes is, if it is one. See [`Function::decomposed`](super::Function::decomposed).
    pub fn primitive(&self, node: &Node) -> Option<Primitive> {
        let inputs: SmallVec<[&Spec; 4]> = node.inputs.iter().map(|&input| self.spec_of(input)).collect();
        node.op.primitive(&inputs, &node.attrs)
    }

    /// The tensor of a value that is a constant.
    pub fn as_constant(&self, value: Value) -> Option<&Tensor> {
        match &self.origins[value.index()] {
            Origin::Constant(tensor) if Variable::from_handle(tensor).is_none() => Some(tensor),
            _ => None,
        }
    }
}

pub(crate) type Rule<'a> = &'a mut dyn FnMut(&mut Graph, &Node, &[Value]) -> Result<Option<Vec<Value>>>;

impl Graph {
    pub(crate) fn spec_of(&self, value: Value) -> &Spec {
        &self.specs[value.index()]
    }

    pub(crate) fn producer_index(&self, value: Value) -> Option<usize> {
        if let Origin::Node(index) = self.origins[value.index()] { Some(index) } else { None }
    }

    pub(crate) fn specs_of(&self, values: &[Value]) -> Vec<Spec> {
        values.iter().map(|&value| self.spec_of(value).clone()).collect()
    }

    pub(crate) fn parameter_specs(&self) -> Vec<Spec> {
        self.specs_of(&self.parameters)
    }

    pub(crate) fn output_specs_of(&self, node: &Node) -> &[Spec] {
        &self.specs[node.outputs.start as usize..node.outputs.end as usize]
    }

    /// Shows a node to one of its op's rules.
    pub(crate) fn with_call_spec<R>(&self, node: &Node, rule: impl FnOnce(&CallSpec) -> R) -> R {
        let inputs: SmallVec<[&Spec; 4]> = node.inputs.iter().map(|&input| self.spec_of(input)).collect();
        rule(&CallSpec { inputs: &inputs, outputs: self.output_specs_of(node), attrs: &node.attrs })
    }

    /// Every constant, the handles of variables included.
    pub(crate) fn constants(&self) -> impl Iterator<Item = (Value, &Tensor)> {
        self.origins.iter().zip(0..).filter_map(|(origin, index)| match origin {
            Origin::Constant(tensor) => Some((Value(index), tensor)),
            _ => None,
        })
    }

    pub(crate) fn push_value(&mut self, spec: Spec, origin: Origin) -> Value {
        let value = Value(self.specs.len().try_into().expect("a graph has fewer than 2³² values"));
        self.specs.push(spec);
        self.origins.push(origin);
        value
    }

    pub(crate) fn push_parameter(&mut self, spec: Spec) -> Value {
        let value = self.push_value(spec, Origin::Parameter);
        self.parameters.push(value);
        value
    }

    /// Adds a node, and infers its outputs.
    pub(crate) fn push(&mut self, node: Node) -> Result<Values> {
        self.check_values(&node.inputs)?;
        node.op.check_traceable(node.line)?;
        let specs = self.infer(&node)?;
        Ok(self.push_inferred(node, &specs))
    }

    pub(crate) fn push_inferred(&mut self, mut node: Node, specs: &[Spec]) -> Values {
        let (first, origin) = (self.specs.len() as u32, Origin::Node(self.nodes.len()));
        let outputs = specs.iter().map(|spec| self.push_value(spec.clone(), origin.clone())).collect();
        node.outputs = first..self.specs.len() as u32;
        self.nodes.push(node);
        outputs
    }

    pub(crate) fn infer(&self, node: &Node) -> Result<Vec<Spec>> {
        let inputs: SmallVec<[&Spec; 4]> = node.inputs.iter().map(|&input| self.spec_of(input)).collect();
        inference::infer(node.op, &inputs, &node.attrs).map_err(|error| error.context(self.name_of(node)))
    }

    pub(super) fn check_values(&self, values: &[Value]) -> Result<()> {
        ensure!(values.iter().all(|value| value.index() < self.specs.len()), "{values:?} are not all of this graph");
        Ok(())
    }

    pub(crate) fn check_arguments(&self, arguments: &[&Spec]) -> Result<()> {
        let count = self.parameters.len();
        ensure!(arguments.len() == count, "the function takes {count} arguments, but got {}", arguments.len());
        for (index, (&parameter, argument)) in self.parameters.iter().zip(arguments).enumerate() {
            ensure!(
                inference::may_match(self.spec_of(parameter), argument),
                "argument {index} is {}, but the function takes {} there",
                inference::show(argument),
                inference::show(self.spec_of(parameter))
            );
        }
        Ok(())
    }

    /// Sets the outputs, and plans when each value's memory is given up.
    pub(crate) fn returning(mut self, outputs: Vec<Value>) -> Self {
        self.last_uses = vec![0; self.specs.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.inputs.iter().copied().chain(node.outputs()).for_each(|value| self.last_uses[value.index()] = index);
        }
        outputs.iter().for_each(|value| self.last_uses[value.index()] = usize::MAX);
        Self { outputs, ..self }
    }

    /// A copy for parameters of these specs, with nodes replaced as in [`Self::rewrite`].
    pub(crate) fn rebuilt(&self, parameters: Vec<Spec>, rule: Rule) -> Result<Graph> {
        let mut graph = Graph::new();
        let arguments: Vec<_> = parameters.into_iter().map(|spec| graph.push_parameter(spec)).collect();
        let outputs = graph.splice(self, &arguments, rule)?;
        graph.check_values(&outputs)?;
        Ok(graph.returning(outputs))
    }

    /// Adds the nodes of `other`, on these arguments, and returns its outputs.
    pub(crate) fn splice(&mut self, other: &Graph, arguments: &[Value], rule: Rule) -> Result<Vec<Value>> {
        let mut copy = Copier::new(other, other.parameters.iter().copied().zip(arguments.iter().copied()));
        for node in &other.nodes {
            let inputs = copy.values(self, &node.inputs);
            match rule(self, node, &inputs)? {
                None => copy.node(self, node, &inputs)?,
                Some(values) => {
                    let (name, count) = (|| other.name_of(node), node.outputs.len());
                    ensure!(values.len() == count, "{} has {count} outputs, but got {values:?} for them", name());
                    self.check_values(&values)?;
                    copy.bind(node.outputs().zip(values));
                }
            }
        }
        Ok(copy.values(self, &other.outputs).into_vec())
    }
}

/// Copies nodes from one graph to another. A constant comes along when it is first used.
pub(crate) struct Copier<'a> {
    source: &'a Graph,
    copies: hashbrown::HashMap<Value, Value>,
}

impl<'a> Copier<'a> {
    pub(crate) fn new(source: &'a Graph, known: impl Iterator<Item = (Value, Value)>) -> Self {
        Self { source, copies: known.collect() }
    }

    /// A new graph with the source's parameters.
    pub(crate) fn start(source: &'a Graph) -> (Graph, Self) {
        let mut graph = Graph::new();
        let parameters = source.parameters.iter().map(|&it| (it, graph.push_parameter(source.spec_of(it).clone())));
        let mut copy = Self::new(source, parameters);
        copy.copies.reserve(source.specs.len());
        (graph, copy)
    }

    /// Gives the new graph the source's outputs.
    pub(crate) fn finish(mut self, mut graph: Graph) -> Graph {
        let outputs = self.values(&mut graph, &self.source.outputs);
        graph.returning(outputs.into_vec())
    }

    pub(crate) fn bind(&mut self, pairs: impl Iterator<Item = (Value, Value)>) {
        self.copies.extend(pairs);
    }

    pub(crate) fn values(&mut self, target: &mut Graph, values: &[Value]) -> Values {
        let copy = |&value: &Value| {
            *self.copies.entry(value).or_insert_with(|| match &self.source.origins[value.index()] {
                origin @ Origin::Constant(tensor) => target.push_value(tensor.spec().clone(), origin.clone()),
                _ => unreachable!("a value is made before it is used"),
            })
        };
        values.iter().map(copy).collect()
    }

    /// Infers the outputs afresh only if the inputs' specs have changed.
    pub(crate) fn node(&mut self, target: &mut Graph, node: &Node, inputs: &[Value]) -> Result<()> {
        let unchanged = |(&old, &new)| self.source.spec_of(old).matches(target.spec_of(new));
        let outputs = match node.inputs.iter().zip(inputs).all(unchanged) {
            true => target.push_inferred(node.with_inputs(inputs), self.source.output_specs_of(node)),
            false => target.push(node.with_inputs(inputs))?,
        };
        ensure!(outputs.len() == node.outputs.len(), "{} now has {} outputs", self.source.name_of(node), outputs.len());
        self.bind(node.outputs().zip(outputs));
        Ok(())
    }
}
