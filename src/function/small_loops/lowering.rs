//! Turns the nodes of a graph into the instructions of a register program. `None` always means that it cannot be done,
//! or would not pay.

use super::arrays::{Array, MOST_ELEMENTS, Place, address_of, format_of};
use crate::eager::facts::Linearity;
use crate::eager::{Flow, Op, Primitive};
use crate::function::definition::{CPU, Function};
use crate::function::graph::{Graph, Node};
use crate::function::tracer;
use crate::kernels::registers::{Builder, Register};
use crate::ops::assertion::ASSERT;
use crate::state::notes::RECALL;
use crate::state::variable::{ASSIGN, NEW_VARIABLE, READ_VARIABLE};
use crate::tensor::{Spec, Tensor};

/// A program may have so many registers, and one op may take so many steps.
pub(super) const MOST_REGISTERS: usize = 1 << 15;

/// What the kernels take for an elementwise op, which is mostly fused, and for any other, in plain instructions.
const COST_OF_A_FUSED_OP: usize = 48;
const COST_OF_AN_OP: usize = 192;

/// The op that the user wrote, as seen from one of the primitives that it decomposes into.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Written {
    /// The primitive itself.
    AsIs,
    /// A sum or a product in another form.
    Linear,
    /// Its kernel may take care over infinities in ways that its decomposition does not.
    Compound,
}

pub(super) struct Lowering {
    pub(super) code: Builder,
    /// The value that each variable has here.
    pub(super) variables: Vec<Array>,
    /// Tensors whose addresses are in the program.
    pub(super) tables: Vec<Tensor>,
    /// Those whose built-in kernels the program stands in for.
    pub(super) ops: Vec<&'static Op>,
    /// What the kernels would take for the nodes so far.
    pub(super) cost_of_kernels: usize,
    pub(super) written: Written,
}

impl Lowering {
    pub(super) fn new() -> Self {
        let (variables, tables, ops) = Default::default();
        Self { code: Builder::new(), variables, tables, ops, cost_of_kernels: 0, written: Written::AsIs }
    }

    /// A body, as the kernels would run it: after the passes.
    pub(super) fn body(&mut self, body: &Function, arguments: Vec<Array>) -> Option<Vec<Array>> {
        self.graph(&body.plan(CPU).ok()?.graph, arguments)
    }

    pub(super) fn graph(&mut self, graph: &Graph, arguments: Vec<Array>) -> Option<Vec<Array>> {
        let mut arrays = vec![None; graph.specs.len()];
        for (value, tensor) in graph.constants().filter(|(_, tensor)| !tensor.is_opaque()) {
            arrays[value.index()] = Some(Array::new(tensor.spec(), Place::Constant(tensor.clone())));
        }
        graph.parameters.iter().zip(arguments).for_each(|(value, array)| arrays[value.index()] = Some(array));
        for node in &graph.nodes {
            let inputs = node.inputs.iter().map(|value| arrays[value.index()].clone()).collect::<Option<Vec<_>>>()?;
            let outputs = self.node(graph, node, &inputs).filter(|_| self.code.size() <= MOST_REGISTERS)?;
            node.outputs().zip(outputs).for_each(|(value, array)| arrays[value.index()] = Some(array));
        }
        graph.outputs.iter().map(|value| arrays[value.index()].clone()).collect()
    }

    pub(super) fn node(&mut self, graph: &Graph, node: &Node, inputs: &[Array]) -> Option<Vec<Array>> {
        let (op, specs) = (node.op, graph.output_specs_of(node));
        let mut dtypes = inputs.iter().map(|input| &input.spec).chain(specs).map(Spec::dtype);
        // Only a journal knows what another thread did to a variable, which the decomposition of a recall leaves out.
        let is_plain = op.runs_as_a_plain_kernel() && !op.facts.has_data_dependent_shapes && *op != RECALL;
        if !(is_plain && dtypes.all(|dtype| format_of(dtype).is_some())) {
            return None;
        }
        if !self.ops.contains(&op) {
            self.ops.push(op);
        }
        if self.written == Written::AsIs {
            self.cost_of_kernels += if op.as_pointwise().is_some() { COST_OF_A_FUSED_OP } else { COST_OF_AN_OP };
        }

        if *op == ASSERT {
            let holds = inputs[0].element(&mut self.code, 0)?;
            self.code.require(holds);
            return Some(Vec::new());
        }
        if [&NEW_VARIABLE, &READ_VARIABLE, &ASSIGN].contains(&op) {
            return self.on_variable(op, inputs);
        }
        // A `While` whose condition also changes the state is no primitive, and goes by its decomposition.
        if node.flow().is_some_and(|flow| flow != Flow::While || graph.primitive(node).is_some()) {
            return self.control(node, inputs, specs);
        }
        let is_cheap = |op: &Op| op.as_pointwise().map(|it| it.cost == 1 && op.decomposition().is_some());
        match graph.primitive(node) {
            Some(Primitive::Identity | Primitive::Reshape) => {
                Some(vec![Array::new(&specs[0], inputs[0].place.clone())])
            }
            _ if specs.iter().any(|spec| spec.numel() > MOST_ELEMENTS) => None,
            Some(primitive) => {
                let results = self.primitive(op, &primitive, inputs, specs)?;
                Some(specs.iter().zip(results).map(|(spec, registers)| Array::of_registers(spec, &registers)).collect())
            }
            None if is_cheap(op) == Some(false) => {
                Some(vec![Array::of_registers(&specs[0], &self.elementwise(op, None, inputs, &specs[0])?)])
            }
            None => self.decomposed(node, inputs),
        }
    }

    /// The elements of each result.
    fn primitive(
        &mut self,
        op: &Op,
        primitive: &Primitive,
        inputs: &[Array],
        specs: &[Spec],
    ) -> Option<Vec<Vec<Register>>> {
        use Primitive::*;
        let spec = specs.first()?;
        let elements = match primitive {
            Iota => Some((0..spec.numel()).map(|at| self.code.integer(at as i64)).collect()),
            RandomBits => self.random_bits(&inputs[0], spec),
            Broadcast | Permute { .. } | Reverse { .. } | Slice { .. } => self.viewed(primitive, &inputs[0], spec),
            UpdateSlice { .. } | Pad { .. } | Concat { .. } => self.assembled(primitive, inputs, spec),
            Take { .. } | TakeAdd { .. } | Gather { .. } | ScatterAdd { .. } => self.indexed(primitive, inputs),
            Reduce { reducer, axes } => self.reduced(*reducer, axes, &inputs[0]),
            Cumulate { reducer, axis } => self.cumulated(*reducer, *axis, &inputs[0]),
            ArgMax { axis } | ArgMin { axis } => {
                self.extreme_positions(matches!(primitive, ArgMax { .. }), *axis, &inputs[0])
            }
            Contract { batch, summed } => self.contracted(batch, summed, inputs),
            Cholesky | SolveTriangular { .. } | Lu => return self.for_each_matrix(primitive, inputs),
            _ => self.elementwise(op, Some(primitive), inputs, spec),
        };
        Some(vec![elements?])
    }

    /// An op of the user's keeps its kernel: its decomposition is meant for devices.
    fn decomposed(&mut self, node: &Node, inputs: &[Array]) -> Option<Vec<Array>> {
        let decomposition = node.op.decomposition().filter(|_| node.op.is_built_in())?;
        let parameters = inputs.iter().map(|input| input.spec.clone()).collect();
        let steps = tracer::trace_decomposition(parameters, node.line, &mut |x| decomposition(&x, &node.attrs)).ok()?;
        let written = match node.op.facts.linearity {
            _ if node.flow().is_some() => Written::AsIs,
            Linearity::Joint | Linearity::AddsToFirst | Linearity::Product => Written::Linear,
            Linearity::None | Linearity::In(_) => Written::Compound,
        };
        let outer = self.written;
        if written > outer {
            self.written = written;
        }
        let outputs = self.graph(&steps, inputs.to_vec());
        self.written = outer;
        outputs
    }

    fn on_variable(&mut self, op: &Op, inputs: &[Array]) -> Option<Vec<Array>> {
        let spec = &inputs[0].spec;
        if *op == NEW_VARIABLE {
            self.variables.push(inputs[0].clone());
            return Some(vec![Array::new(spec, Place::Variable(self.variables.len() - 1))]);
        }
        let Place::Variable(number) = inputs[0].place else { return None };
        if *op == READ_VARIABLE {
            return Some(vec![self.variables[number].clone()]);
        }
        let elements =
            (spec.numel() <= MOST_ELEMENTS).then(|| self.viewed(&Primitive::Broadcast, &inputs[1], spec))??;
        self.variables[number] = Array::of_registers(spec, &elements);
        Some(Vec::new())
    }

    /// The address of an array's elements, in row-major order. Those in registers are stored first.
    pub(super) fn in_memory(&mut self, array: &Array) -> Option<Register> {
        match &array.place {
            Place::Memory(address) => Some(*address),
            Place::Constant(tensor) => Some(self.table(tensor.row_major().ok()?.into_owned())),
            Place::Registers(registers) => {
                let count = self.code.integer(registers.len() as i64);
                let address = self.code.reserve(count, array.spec.dtype().size() as u32);
                array.store(&mut self.code, address).map(|()| address)
            }
            Place::Rows { .. } | Place::Steps(_) | Place::Variable(_) => None,
        }
    }

    pub(super) fn table(&mut self, tensor: Tensor) -> Register {
        let address = self.code.integer(address_of(tensor.as_ptr()) as i64);
        self.tables.push(tensor);
        address
    }
}
