//! Elementwise ops of one shape as a single pass over memory.

use std::sync::Arc;

use smallvec::SmallVec;

use super::body;
use super::groups::{Fusion, Group};
use crate::eager::pointwise::{SMALLEST_WORTH_REUSING, allocate_like_inputs};
use crate::eager::{AttrType, Attrs, Call, Op, attrs};
use crate::error::Result;
use crate::function::definition::Function;
use crate::function::graph::{Graph, Node};
use crate::kernels::loops::Loop;
use crate::kernels::program::{Instruction, Program};
use crate::kernels::tiles::{self, Strided};
use crate::tensor::{Spec, Tensor};

static FUSED: Op = Op::new("Fused", 1..=usize::MAX, infer, compute)
    .with_attrs(&[("body", AttrType::Object), ("compiled", AttrType::Object)]);

/// Operands of so many elements are too large for the second-level cache.
const FEWEST_STREAMED: usize = 1 << 18;

struct Chain {
    body: Function,
    compiled: Compiled,
}

pub(super) struct Chains;

impl Fusion for Chains {
    const MOST_MEMBERS: usize = 256;
    type Key<'a> = &'a [usize];

    fn key<'a>(&self, graph: &'a Graph, node: &Node) -> Option<&'a [usize]> {
        loop_of(graph, node).map(|_| graph.spec_of(node.output()).shape())
    }

    fn outline(&self, graph: &Graph, group: &Group) -> Result<Option<Node>> {
        let (body, arguments) = group.extract(graph);
        Ok(Compiled::new(&body).map(|compiled| {
            let body = Function::new(body, Vec::new());
            let attrs = attrs!(body = Arc::new(body.clone()), compiled = Arc::new(Chain { body, compiled }));
            Node::new(&FUSED, &arguments, attrs, group.members[0].line)
        }))
    }
}

/// A node's loop and its cost. That of a pointwise op on half floats is the one for f32.
fn loop_of(graph: &Graph, node: &Node) -> Option<(Loop, usize)> {
    let dtype = graph.dtype(*node.inputs.last().filter(|_| node.op.runs_as_a_plain_kernel())?);
    if dtype.size().max(graph.dtype(node.outputs().next()?).size()) > size_of::<u64>() {
        return None;
    }
    if let Some(element_loop) = node.op.facts.element_loop {
        return Some((element_loop(dtype, graph.dtype(node.output())), 1));
    }
    let pointwise = node.op.as_pointwise()?;
    Some((pointwise.loop_for(dtype.widened())?, pointwise.cost))
}

/// An elementwise graph as a program. Its registers are the parameters, the constants, and then the outputs.
struct Compiled {
    program: Program,
    cost: usize,
}

impl Compiled {
    fn new(graph: &Graph) -> Option<Self> {
        let (mut program, mut cost, mut free) = (Program::default(), 0, Vec::new());
        let mut registers = vec![None; graph.specs.len()];
        let constants = graph.constants().map(|(value, _)| value);
        for value in graph.parameters.iter().copied().chain(constants).chain(graph.outputs.iter().copied()) {
            registers[value.index()].get_or_insert_with(|| {
                program.sizes.push(graph.dtype(value).size());
                program.sizes.len() - 1
            });
        }
        for (index, node) in graph.nodes.iter().enumerate() {
            let (body, its_cost) = loop_of(graph, node)?;
            registers[node.output().index()].get_or_insert_with(|| program.temporary(&mut free));
            let operands = || node.outputs().chain(node.inputs.iter().copied());
            let instruction =
                Instruction { body, registers: operands().map(|it| registers[it.index()]).collect::<Option<_>>()? };
            let halves = operands().map(|it| graph.dtype(it).half().filter(|_| node.op.as_pointwise().is_some()));
            program.push_widened(instruction, halves, &mut free);
            for input in node.inputs.iter().filter(|input| graph.last_uses[input.index()] == index) {
                free.extend(registers[input.index()].take().filter(|&register| register >= program.sizes.len()));
            }
            cost += its_cost;
        }
        Some(Self { program, cost })
    }
}

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    body::infer(attrs.object::<Chain>("compiled").map(|chain| &chain.body), inputs, attrs)
}

fn compute(call: &mut Call) -> Result<Vec<Tensor>> {
    let Chain { body, compiled } = call.attrs.object("compiled").expect("inference found it");
    if !body::has_plain_kernels(body) {
        return body::run_unfused(body, call);
    }
    let (specs, shape) = (call.outputs, call.outputs[0].shape());
    let inputs: SmallVec<[Strided; 8]> = call.inputs().map(|x| x.strided(shape)).collect();
    let mut donors = if specs[0].numel() >= SMALLEST_WORTH_REUSING { 0..inputs.len() } else { 0..0 };
    let (mut outputs, mut operands) = (Vec::with_capacity(specs.len()), SmallVec::<[Strided; 8]>::new());
    for spec in specs {
        let reused = donors.find_map(|i| if call.input(i).spec() == spec { call.reuse(i) } else { None });
        let mut out = reused.map_or_else(|| allocate_like_inputs(spec, call), Ok)?;
        operands.push(Strided { start: out.as_mut_ptr(), ..out.strided(shape) });
        outputs.push(out);
    }
    operands.extend(inputs);
    let is_streaming = specs[0].numel() >= FEWEST_STREAMED;
    // SAFETY: the operands cover `shape` in the program's types. Each output is new, or exactly one of the inputs,
    // which the walk writes only after the program has run on a tile.
    unsafe {
        tiles::for_each_tile(shape, &operands, specs.len(), (tiles::GRAIN / compiled.cost).max(1), &|pointers, len| {
            let (outputs, inputs) = pointers.split_at(specs.len());
            compiled.program.run(inputs.iter().chain(outputs), len, is_streaming)
        });
    }
    Ok(outputs)
}
