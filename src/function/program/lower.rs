//! Writes a pure, decomposed graph down as a program.

use hashbrown::{HashMap, HashSet};

use super::target::operation;
use crate::device::routine::{Check, Routine, Source};
use crate::device::{Operation, Program, Register};
use crate::eager::{Line, Primitive};
use crate::error::Result;
use crate::function::Function;
use crate::function::graph::{Graph, Node, Value};
use crate::tensor::{DType, Spec, Tensor};

/// Each of `replacements` is an argument that the caller may give up, and the output that it keeps in its place.
pub(super) fn lower(graph: &Graph, replacements: &[(usize, usize)], checks: Vec<Check>) -> Result<Routine> {
    let constants = large_constants(&[graph]);
    let (program, returned) = written(graph, &constants)?;
    let arguments = program.parameters()[..graph.parameters.len()].iter().enumerate();
    let mut sources: HashMap<_, _> = arguments.map(|(at, &register)| (register, Source::Argument(at))).collect();
    let (mut outputs, mut results) = (Vec::new(), Vec::new());
    for register in returned {
        results.push(*sources.entry(register).or_insert_with(|| {
            outputs.push(register);
            Source::Output(outputs.len() - 1)
        }));
    }
    let (returned, mut taken) = (results.iter().copied().collect::<HashSet<_>>(), HashSet::new());
    let donations = replacements.iter().filter_map(|&(argument, result)| match results[result] {
        Source::Output(at) if !returned.contains(&Source::Argument(argument)) && taken.insert(at) => {
            Some((argument, at))
        }
        _ => None,
    });
    Ok(Routine { program: program.returning(outputs, donations.collect()), constants, results, checks })
}

/// The constants of these graphs and their bodies that must be parameters, each once.
fn large_constants(graphs: &[&Graph]) -> Vec<Tensor> {
    let mut large = Vec::new();
    for graph in graphs {
        let constants = graph.constants().map(|(_, tensor)| tensor);
        large.extend(constants.filter(|tensor| tensor.is_opaque() || tensor.numel() > Program::SMALL).cloned());
        large.extend(large_constants(&Vec::from_iter(graph.nodes.iter().flat_map(Node::bodies).map(Function::graph))));
    }
    let mut seen = HashSet::new();
    large.retain(|tensor| seen.insert(tensor.id()));
    large
}

/// A graph as instructions, and its outputs. Its parameters are followed by one for each of the `large` constants.
fn written(graph: &Graph, large: &[Tensor]) -> Result<(Program, Vec<Register>)> {
    let (mut program, mut registers) = (Program::default(), HashMap::<Value, Register>::new());
    registers
        .extend(graph.parameters.iter().map(|&value| (value, program.push_parameter(graph.spec_of(value).clone()))));
    let large: HashMap<_, _> = large.iter().map(|it| (it.id(), program.push_parameter(it.spec().clone()))).collect();
    for (value, tensor) in graph.constants() {
        let register = match large.get(&tensor.id()) {
            Some(&parameter) => parameter,
            None => program.push_constant(tensor.copied()?),
        };
        registers.insert(value, register);
    }
    for node in &graph.nodes {
        let (operation, bodies) = (operation(graph, node), Vec::from_iter(node.bodies().map(Function::graph)));
        let (mut operands, needed) =
            (Vec::from_iter(node.inputs.iter().map(|it| registers[it])), large_constants(&bodies));
        operands.extend(needed.iter().map(|tensor| large[&tensor.id()]));
        let mut bodies = bodies.iter().map(|body| written(body, &needed)).collect::<Result<Vec<_>>>()?;
        match (&operation, &mut bodies[..]) {
            (Operation::Primitive(Primitive::Cond), _) => make_scalar(&mut program, &mut operands[0], node.line),
            (Operation::Primitive(Primitive::While), [(condition, holds), _]) => {
                make_scalar(condition, &mut holds[0], node.line)
            }
            _ => {}
        }
        let bodies = bodies.into_iter().map(|(body, outputs)| body.returning(outputs, Vec::new())).collect();
        let results = program.push(operation, operands, bodies, graph.output_specs_of(node), node.line);
        registers.extend(node.outputs().zip(results));
    }
    Ok((program, graph.outputs.iter().map(|output| registers[output]).collect()))
}

/// In a graph, a condition is any tensor of one bool.
fn make_scalar(program: &mut Program, flag: &mut Register, line: Line) {
    if program.spec(*flag).rank() > 0 {
        let reshape = Operation::Primitive(Primitive::Reshape);
        *flag = program.push(reshape, vec![*flag], Vec::new(), &[Spec::scalar(DType::Bool)], line)[0];
    }
}
