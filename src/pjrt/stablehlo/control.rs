//! Branches and loops.

use super::syntax::array;
use super::value::{Value, ids, op};
use crate::eager::Comparison;
use crate::error::Result;
use crate::tensor::{DType, Spec};

/// Writes a body on these arguments into the current block, and returns its outputs.
pub(super) type Body<'a, 'w> = &'a dyn Fn(&[Value<'w>]) -> Result<Vec<Value<'w>>>;

pub(super) fn cond<'w>(
    condition: Value<'w>,
    arguments: &[Value<'w>],
    branches: [Body<'_, 'w>; 2],
    results: &[Spec],
) -> Result<Vec<Value<'w>>> {
    let condition = condition.reshape(&[]);
    let [if_true, if_false] =
        branches.map(|branch| condition.writer.region(&[], || branch(arguments).map(|it| ids(&it))));
    Ok(condition.op("if", &[], "").region(if_true?).region(if_false?).results(results.to_vec()))
}

/// Both bodies take what is carried, which is not nothing, and then what is captured.
pub(super) fn while_loop<'w>(
    carried: &[Value<'w>],
    captured: &[Value<'w>],
    condition: Body<'_, 'w>,
    step: Body<'_, 'w>,
) -> Result<Vec<Value<'w>>> {
    let (writer, specs) = (carried[0].writer, || carried.iter().map(|value| value.spec()));
    let region = |body: Body<'_, 'w>| {
        let state = Value::parameters(writer, specs());
        writer.region(&ids(&state), || body(&[&state, captured].concat()).map(|it| ids(&it)))
    };
    let condition = region(&|arguments| Ok(vec![condition(arguments)?[0].reshape(&[])]))?;
    Ok(op(writer, "while", carried, "").region(condition).region(region(step)?).results(specs()))
}

/// A loop whose state is a count of steps, what is carried, and the stacks of results so far.
pub(super) fn scan<'w>(
    operands: &[Value<'w>],
    carried: usize,
    scanned: usize,
    reverse: bool,
    body: Body<'_, 'w>,
    results: &[Spec],
) -> Result<Vec<Value<'w>>> {
    let (sequences, captured) = operands[carried..].split_at(scanned);
    let (writer, len) = (sequences[0].writer, sequences[0].shape()[0]);
    let stacks = results[carried..].iter().map(|spec| Value::full(writer, 0.0, spec));
    let start: Vec<_> = operands[..carried].iter().copied().chain(stacks).collect();
    if len == 0 {
        return Ok(start);
    }
    let integer = |value: usize| Value::full(writer, value as f64, &Spec::scalar(DType::I64));
    let corner = |position: Value<'w>, of: Value| [vec![position], vec![integer(0); of.spec().rank() - 1]].concat();
    let one_row = |of: Value| [&[1], &of.shape()[1..]].concat();

    let step = |state: &[Value<'w>]| {
        let (count, (carried_in, stacks)) = (state[0], state[1..].split_at(carried));
        let position = if reverse { integer(len - 1) - count } else { count };
        let rows = sequences.iter().map(|&sequence| {
            let (spec, sizes) = (sequence.spec(), format!("slice_sizes = {}", array(one_row(sequence))));
            let row = sequence.op("dynamic_slice", &corner(position, sequence), &sizes);
            row.result(spec.with_shape(one_row(sequence))).reshape(&spec.shape()[1..])
        });
        let outputs = body(&[carried_in, &rows.collect::<Vec<_>>(), captured].concat())?;
        let stacks = stacks.iter().zip(&outputs[carried..]).map(|(&stack, row)| {
            let operands = [vec![row.reshape(&one_row(stack))], corner(position, stack)].concat();
            stack.op("dynamic_update_slice", &operands, "").like(stack)
        });
        Ok([&[count + 1.0], &outputs[..carried], &stacks.collect::<Vec<_>>()].concat())
    };
    let goes_on = |state: &[Value<'w>]| Ok(vec![state[0].compare(Comparison::Less, integer(len))]);
    Ok(while_loop(&[vec![integer(0)], start].concat(), &[], &goes_on, &step)?.split_off(1))
}
