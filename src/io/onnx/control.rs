//! Branches and loops. A body uses what it captures straight from the block around it.

use super::lower::inline;
use super::model::Attribute::{Body, Int, Ints};
use super::writer::{Value, Writer};
use crate::eager::Primitive;
use crate::function::{Function, Graph, Node};
use crate::{DType, Result, Spec};

/// `None` if the primitive is not control flow.
pub(super) fn lower<'w>(
    writer: &'w Writer,
    primitive: &Primitive,
    node: &Node,
    x: &[Value<'w>],
    specs: &[Spec],
) -> Result<Option<Vec<Value<'w>>>> {
    let body = |name| node.attrs.object::<Function>(name).expect("inference has found it").graph();
    let mut dtypes = Vec::from_iter(specs.iter().map(Spec::dtype));
    // If there are checks within, their token is one more output.
    let mut results = match *primitive {
        Primitive::Cond => cond(x[0], &x[1..], [body("if_true"), body("if_false")], &mut dtypes)?,
        Primitive::Scan { carried, .. } if writer.is_empty(&x[carried].shape()[..1]) => {
            x[..carried].iter().copied().chain(specs[carried..].iter().map(|spec| writer.full(0.0, spec))).collect()
        }
        Primitive::Scan { carried, scanned, reverse } => {
            scan(x, [carried, scanned], reverse, body("body"), &mut dtypes)?
        }
        Primitive::While => while_loop(writer, x, body("condition"), body("body"), &mut dtypes)?,
        _ => return Ok(None),
    };
    for tokens in results.split_off(specs.len()) {
        writer.require(tokens.with("ReduceSum", &[], vec![("keepdims", Int(0))]));
    }
    Ok(Some(results))
}

fn cond<'w>(
    condition: Value<'w>,
    arguments: &[Value<'w>],
    branches: [&Graph; 2],
    dtypes: &mut Vec<DType>,
) -> Result<Vec<Value<'w>>> {
    let writer = condition.writer;
    let [if_true, if_false] = branches.map(|graph| writer.block(&[], &mut |_| inline(writer, graph, arguments, 0)));
    let mut blocks = [if_true?, if_false?];
    if blocks.iter().any(|(_, has_checks)| *has_checks) {
        dtypes.push(DType::I64);
        blocks.iter_mut().filter(|it| !it.1).for_each(|(block, _)| block.outputs.push(writer.int(0).port()));
    }
    let attributes = ["then_branch", "else_branch"].into_iter().zip(blocks.map(|(block, _)| Body(block))).collect();
    Ok(writer.step("If", &[condition], attributes, dtypes))
}

fn scan<'w>(
    operands: &[Value<'w>],
    [carried, scanned]: [usize; 2],
    reverse: bool,
    body: &Graph,
    dtypes: &mut Vec<DType>,
) -> Result<Vec<Value<'w>>> {
    let (writer, (own, captured)) = (operands[0].writer, operands.split_at(carried + scanned));
    let parameters = &body.parameter_specs()[..own.len()];
    let (block, has_checks) =
        writer.block(parameters, &mut |own| inline(writer, body, &[own, captured].concat(), 0))?;
    dtypes.extend(has_checks.then_some(DType::I64));
    let mut attributes = vec![("body", Body(block)), ("num_scan_inputs", Int(scanned as i64))];
    if reverse {
        attributes.push(("scan_input_directions", Ints(vec![1; scanned])));
    }
    if reverse && dtypes.len() > carried {
        attributes.push(("scan_output_directions", Ints(vec![1; dtypes.len() - carried])));
    }
    Ok(writer.step("Scan", own, attributes, dtypes))
}

/// ONNX's loop is told at the end of each step whether to go on, so the condition is written twice.
fn while_loop<'w>(
    writer: &'w Writer,
    operands: &[Value<'w>],
    condition: &Graph,
    body: &Graph,
    dtypes: &mut Vec<DType>,
) -> Result<Vec<Value<'w>>> {
    let (start, captured) = operands.split_at(dtypes.len());
    let holds = |state: &[Value<'w>]| {
        Result::<_>::Ok(inline(writer, condition, &[state, captured].concat(), 0)?[0].reshape(&[]))
    };
    let counters = [Spec::scalar(DType::I64), Spec::scalar(DType::Bool)];
    let parameters = [&counters, &body.parameter_specs()[..start.len()]].concat();
    let (mut block, has_checks) = writer.block(&parameters, &mut |state| {
        let next = inline(writer, body, &[&state[counters.len()..], captured].concat(), 0)?;
        Ok([vec![holds(&next)?], next].concat())
    })?;
    let origin = writer.origin.get();
    let mut inputs = [&[writer.absent(), holds(start)?], start].concat();
    if has_checks {
        block.inputs.push(writer.declare(DType::I64).of_shape(&[]).port());
        inputs.push(writer.int(0));
        dtypes.push(DType::I64);
    }
    writer.origin.set(origin);
    Ok(writer.step("Loop", &inputs, vec![("body", Body(block))], dtypes))
}
