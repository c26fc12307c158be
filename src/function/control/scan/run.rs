//! Calling and running the op `Scan`.

use crate::eager::backend::owner;
use crate::eager::{Attrs, Call, Input, Line, Op, attrs, run_inferred};
use crate::error::{Result, ensure, error};
use crate::function::bodies::{ScanForm, body, infer_body};
use crate::function::control::closure::{Closed, is_differentiated, read_variables, record, specs, take_inputs};
use crate::function::control::rehearsal::{as_body, saving};
use crate::function::small_loops;
use crate::function::tracer::{self, Body};
use crate::tensor::{Spec, Tensor};

/// The length of the first axis, and the specs without it.
pub(in crate::function) fn slices_of(xs: &[Spec]) -> Result<(usize, Vec<Spec>)> {
    let length = xs.first().and_then(|x| x.shape().first());
    let length = length.filter(|&length| xs.iter().all(|x| x.shape().first() == Some(length)));
    let length =
        length.ok_or_else(|| error!(InvalidArgument, "expected tensors with one first axis, but got {xs:?}"))?;
    Ok((*length, xs.iter().map(|x| x.with_shape(&x.shape()[1..])).collect()))
}

/// Traces `body` once, and calls the op `scan` with it.
pub(in crate::function) fn trace_scan(
    scan: &'static Op,
    state: Vec<Tensor>,
    xs: Vec<Tensor>,
    reverse: bool,
    line: Line,
    body: Body,
) -> Result<Vec<Tensor>> {
    let closed = Closed::new(&[specs(&state), slices_of(&specs(&xs))?.1].concat(), &mut [body], line)?;
    let body = closed.functions[0].clone();
    let attrs = attrs!(body = body, carried = state.len(), scanned = xs.len(), reverse = reverse, history = false);
    let mut outputs = call(scan, [&state[..], &xs, &closed.captured].concat(), &attrs, line)?;
    for (index, start) in state.into_iter().enumerate().filter(|&(at, _)| closed.passed_through(0, at) == Some(at)) {
        outputs[index] = start;
    }
    Ok(outputs)
}

pub(in crate::function) fn step_through(
    mut state: Vec<Tensor>,
    xs: &[Tensor],
    reverse: bool,
    body: Body,
) -> Result<Vec<Tensor>> {
    let (length, carried) = (xs[0].shape()[0], state.len());
    let mut columns = Vec::<Vec<Tensor>>::new();
    for step in 0..length {
        let position = if reverse { length - 1 - step } else { step };
        state.extend(xs.iter().map(|x| x.narrow(0, position, 1).squeeze(0)));
        state = body(state)?;
        columns.resize(state.len() - carried, Vec::new());
        columns.iter_mut().zip(state.drain(carried..)).for_each(|(column, result)| column.push(result.unsqueeze(0)));
    }
    for mut column in columns {
        ensure!(
            column.iter().all(|it| it.spec() == column[0].spec()),
            "the results of the steps differ in shape or dtype"
        );
        if reverse {
            column.reverse();
        }
        // A step that took another branch may have given a constant, in main memory.
        let device = column.iter().find_map(owner);
        column.iter_mut().for_each(|part| *part = part.clone().placed_on(device.clone()));
        state.push(Tensor::concat(&column, 0));
    }
    Ok(state)
}

pub(super) fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let mut outputs = infer_steps(ScanForm::of(attrs), inputs, attrs)?;
    if attrs.bool("history") {
        let carried = ScanForm::of(attrs).carried;
        let stacked = |spec: &&Spec| spec.with_shape([&inputs[carried].shape()[..1], spec.shape()].concat());
        outputs.extend(inputs[..carried].iter().map(stacked));
    }
    Ok(outputs)
}

pub(in crate::function) fn infer_steps(form: ScanForm, inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let ScanForm { carried, scanned, .. } = form;
    ensure!(carried.saturating_add(scanned) <= inputs.len(), "it carries and scans more inputs than there are");
    let (length, slices) = slices_of(&Vec::from_iter(inputs[carried..carried + scanned].iter().copied().cloned()))?;
    let mut arguments = inputs.to_vec();
    arguments.splice(carried..carried + scanned, &slices);
    let mut outputs = infer_body(attrs, "body", &arguments)?;
    ensure!(outputs.iter().take(carried).eq(inputs[..carried].iter().copied()), "the body must return what it carries");
    outputs[carried..].iter_mut().for_each(|spec| *spec = spec.with_shape([&[length], spec.shape()].concat()));
    Ok(outputs)
}

/// The same call, with the history among the body's own results.
fn without_history(attrs: &Attrs) -> Result<Attrs> {
    let graph = body(attrs, "body")?.graph().clone();
    let outputs = [&graph.outputs[..], &graph.parameters[..ScanForm::of(attrs).carried]].concat();
    Ok(attrs.clone().with("body", as_body(graph.returning(outputs))).with("history", false))
}

pub(super) fn call(op: &'static Op, inputs: Vec<Tensor>, attrs: &Attrs, line: Line) -> Result<Vec<Tensor>> {
    if attrs.bool("history") {
        return call(op, inputs, &without_history(attrs)?, line);
    }
    let function = body(attrs, "body")?;
    if !tracer::is_tracing() {
        if !function.runs_on_kernels(&inputs) {
            return carry_out(inputs, attrs);
        }
        let outputs = infer(&Vec::from_iter(inputs.iter().map(Tensor::spec)), attrs)?;
        return run_inferred(op, &mut Vec::from_iter(inputs.into_iter().map(Input::Owned)), attrs, &outputs, line);
    }
    if !is_differentiated() {
        return record(op, inputs, attrs, line);
    }
    read_variables(op, &inputs, attrs, line)?;
    let saving = as_body(saving(function, ScanForm::of(attrs).carried, line)?);
    let mut outputs = record(op, inputs, &attrs.clone().with("body", saving), line)?;
    outputs.truncate(function.graph().outputs.len());
    Ok(outputs)
}

/// Op by op, in full view.
fn carry_out(mut inputs: Vec<Tensor>, attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (ScanForm { carried, scanned, reverse }, body) = (ScanForm::of(attrs), body(attrs, "body")?);
    if inputs[carried].shape()[0] == 0 {
        let stacked = infer(&inputs.iter().map(Tensor::spec).collect::<Vec<_>>(), attrs)?.split_off(carried);
        let stacked: Vec<_> =
            stacked.iter().map(|spec| Tensor::repeated(0.0, spec).placed_like(&inputs[carried])).collect();
        inputs.splice(carried.., stacked);
        return Ok(inputs);
    }
    let (captured, xs) = (inputs.split_off(carried + scanned), inputs.split_off(carried));
    step_through(inputs, &xs, reverse, &mut |mut arguments| {
        arguments.extend_from_slice(&captured);
        body.run(arguments)
    })
}

/// Each step's results are copied into place as they come.
pub(super) fn kernel(call: &mut Call) -> Result<Vec<Tensor>> {
    let (attrs, specs) = (call.attrs, call.outputs);
    let (ScanForm { carried, scanned, reverse }, body) = (ScanForm::of(attrs), body(attrs, "body")?);
    if attrs.bool("history") {
        return carry_out(take_inputs(call), &without_history(attrs)?);
    }
    if let Some(outputs) = small_loops::run(call) {
        return Ok(outputs);
    }
    let mut state = take_inputs(call);
    if !body.runs_on_kernels(&state) {
        return carry_out(state, attrs);
    }
    let step_once = body.runner(&state)?;
    let (captured, xs) = (state.split_off(carried + scanned), state.split_off(carried));
    let mut stacked = specs[carried..].iter().map(Tensor::allocate).collect::<Result<Vec<_>>>()?;
    let length = xs[0].shape()[0];
    for step in 0..length {
        let position = (if reverse { length - 1 - step } else { step }) as isize;
        state.extend(xs.iter().map(|x| x.view(&x.shape()[1..], x.strides()[1..].into(), position * x.strides()[0])));
        state.extend_from_slice(&captured);
        state = step_once(state)?;
        for (stack, result) in stacked.iter_mut().zip(state.drain(carried..)) {
            let (strides, offset) = (stack.strides()[1..].into(), position * stack.strides()[0]);
            stack.write_view(result.shape(), strides, offset, &result, None);
        }
    }
    state.extend(stacked);
    Ok(state)
}
