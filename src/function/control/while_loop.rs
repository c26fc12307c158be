//! A loop that runs until its condition fails, and the op that its derivatives are.

use std::panic::Location;
use std::sync::Arc;

use super::closure::{
    Closed, check_carried, check_predicate, is_differentiated, read_variables, record, specs, take_inputs,
};
use super::journal::{blank, noting, recalling};
use super::replayed::{self, replay_of};
use super::scan::scan_tensors;
use super::{checkpoints, sweeps};
use crate::eager::{AttrType, Attrs, Call, Composite, Flow, Line, Op, Primitive, attrs, autocast, define_ops};
use crate::error::{Fallible, Result, ensure};
use crate::function::Function;
use crate::function::bodies::{body, infer_body};
use crate::function::skeleton::Skeleton;
use crate::function::small_loops;
use crate::function::tensors::{Returned, Tensors};
use crate::function::tracer::{self, Body};
use crate::tape::Derivatives;
use crate::tensor::{Spec, Tensor};

define_ops!(
    /// Both functions take all the inputs, and return new values for the first few. `condition` then returns its bool.
    static WHILE: Op = Op::new("While", 0..=usize::MAX, infer, kernel)
        .with_attrs(&[("condition", AttrType::Object), ("body", AttrType::Object)])
        .with_primitive(|_, attrs| {
            (body(attrs, "condition").ok()?.graph().outputs.len() == 1).then_some(Primitive::While)
        })
        .with_decomposition(with_plain_condition)
        .holding_functions(&Composite { flow: Flow::While, call, derivatives: &OF_WHILE });
    /// See [`sweeps`].
    static SWEEPS: Op = Op::new("Sweeps", 1..=usize::MAX, sweeps::infer, sweeps::kernel)
        .with_attrs(&[("body", AttrType::Object)])
        .with_decomposition(|inputs, attrs| checkpoints::in_blocks(inputs, body(attrs, "body")?.graph(), while_tensors))
        .holding_functions(&Composite { flow: Flow::Sweeps, call: call_sweeps, derivatives: &OF_SWEEPS });
);

/// The count of steps is the last output but one.
static OF_WHILE: Derivatives = Derivatives {
    gradients: |pull| replayed::gradients(&SWEEPS, pull.outputs[pull.outputs.len() - 2].clone(), pull),
    tangents: |event, tangents| replayed::tangents(&SWEEPS, &event.outputs[event.outputs.len() - 2], event, tangents),
};

static OF_SWEEPS: Derivatives = Derivatives {
    gradients: |pull| replayed::gradients(&SWEEPS, pull.inputs[0].clone(), pull),
    tangents: |event, tangents| replayed::tangents(&SWEEPS, &event.inputs[0], event, tangents),
};

/// Replaces `state` by `body(state)` for as long as `condition(&state)`, a bool tensor, holds. The closures may capture
/// tracked tensors and variables. Unlike a Rust loop on `item()`, it can be traced, and it has every derivative.
///
/// ```
/// use gradtape::{function::while_loop, prelude::*};
///
/// let root = function(|[a]| while_loop(a.clone(), |x| (x.square() - a).abs().gt(1e-12), |x| (a / &x + x) * 0.5));
/// assert!((root.call([&Tensor::new(2.0)])?.item::<f64>() - 2f64.sqrt()).abs() < 1e-12);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// The closures', and `InvalidArgument` unless the condition is one bool and the state keeps its structure, shapes and
/// dtypes.
#[track_caller]
pub fn while_loop<T: Tensors, C: Fallible<Tensor>, R: Returned<Value = T>>(
    state: T,
    mut condition: impl FnMut(&T) -> C,
    mut body: impl FnMut(T) -> R,
) -> Result<T> {
    let mode = autocast::suspend();
    let (skeleton, state) = Skeleton::of(mode.widened(state));
    let fill = |tensors: Vec<Tensor>| skeleton.fill(&mut tensors.into_iter());
    let condition: Body = &mut |state| Ok(vec![mode.resume(|| condition(&fill(state))).into_result()?]);
    let body: Body = &mut |state| skeleton.take_from(mode.carried(|| body(fill(state)))?, "the state of the loop");
    while_tensors(state, Location::caller(), condition, body).map(fill)
}

/// [`while_loop`] on lists of tensors.
pub(in crate::function) fn while_tensors(
    mut state: Vec<Tensor>,
    line: Line,
    condition: Body,
    body: Body,
) -> Result<Vec<Tensor>> {
    let carried = specs(&state);
    let condition: Body = &mut |state| {
        let holds = condition(state)?;
        check_predicate(holds[0].spec()).map(|()| holds)
    };
    let body: Body = &mut |state| {
        let next = body(state)?;
        check_carried(&carried, &next).map(|()| next)
    };
    if !tracer::is_tracing() {
        while condition(state.clone())?[0].try_item()? {
            state = body(state)?;
        }
        return Ok(state);
    }
    let closed = Closed::new(&carried, &mut [condition, body], line)?;
    let attrs = attrs!(condition = closed.functions[0].clone(), body = closed.functions[1].clone());
    let mut outputs = call(&WHILE, [&state[..], &closed.captured].concat(), &attrs, line)?;
    for (index, start) in state.into_iter().enumerate().filter(|&(at, _)| closed.passed_through(1, at) == Some(at)) {
        outputs[index] = start;
    }
    Ok(outputs)
}

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (mut checked, carried) = (infer_body(attrs, "condition", inputs)?, infer_body(attrs, "body", inputs)?);
    let predicate = checked.pop();
    let fits = carried.starts_with(&checked) && carried.iter().eq(inputs.iter().copied().take(carried.len()));
    ensure!(fits && predicate.is_some(), "the condition and the body must return new values for the first inputs");
    predicate.iter().try_for_each(check_predicate)?;
    Ok(carried)
}

fn kernel(call: &mut Call) -> Result<Vec<Tensor>> {
    small_loops::run(call).map_or_else(|| carry_out(take_inputs(call), call.attrs), Ok)
}

fn carry_out(mut state: Vec<Tensor>, attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (condition, body) = (body(attrs, "condition")?, body(attrs, "body")?);
    let (check, step) = (condition.runner(&state)?, body.runner(&state)?);
    let captured = state.split_off(body.graph().outputs.len());
    loop {
        let mut checked = check([&state[..], &captured].concat())?;
        let holds = checked.pop().expect("inference found the condition").try_item::<bool>()?;
        state.splice(..checked.len(), checked);
        if !holds {
            return Ok(state);
        }
        state.extend_from_slice(&captured);
        state = step(state)?;
    }
}

/// A loop whose condition comes last in each step, so that the loop itself only looks at a bool.
pub(in crate::function) struct Rotated {
    /// From the op's inputs to the first state, which ends with the bool.
    pub(in crate::function) start: Function,
    /// From a state and the captures to the next state.
    pub(in crate::function) step: Function,
}

impl Rotated {
    pub(in crate::function) fn of(attrs: &Attrs, line: Line) -> Result<Self> {
        let (condition, body) = (body(attrs, "condition")?.graph(), body(attrs, "body")?.graph());
        let (mut parameters, carried) = (body.parameter_specs(), body.outputs.len());
        let checked = |mut inputs: Vec<Tensor>| {
            let mut checked = condition.replay(inputs.clone())?;
            let holds = checked.pop().expect("inference found the condition");
            inputs.splice(..checked.len(), checked);
            inputs.splice(carried.., [if holds.rank() == 0 { holds } else { holds.reshape([0usize; 0]) }]);
            Ok(inputs)
        };
        let start = Function::of_body(parameters.clone(), line, &mut |inputs| checked(inputs))?;
        parameters.insert(carried, Tensor::new(true).spec().clone());
        let step = Function::of_body(parameters, line, &mut |mut inputs| {
            inputs.remove(carried);
            checked([&body.replay(inputs.clone())?, &inputs[carried..]].concat())
        })?;
        Ok(Self { start, step })
    }
}

fn with_plain_condition(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let line = Location::caller();
    let Rotated { start, step } = Rotated::of(attrs, line)?;
    let state = start.graph().replay(inputs.to_vec())?;
    let carried = state.len() - 1;
    let next: Body = &mut |state| step.graph().replay([&state, &inputs[carried..]].concat());
    let mut outputs = while_tensors(state, line, &mut |state| Ok(vec![state[carried].clone()]), next)?;
    outputs.truncate(carried);
    Ok(outputs)
}

/// Where it will be differentiated, the loop also carries its bool, a count and a cursor.
fn call(op: &'static Op, inputs: Vec<Tensor>, attrs: &Attrs, line: Line) -> Result<Vec<Tensor>> {
    if !tracer::is_tracing() {
        return carry_out(inputs, attrs);
    }
    if !is_differentiated() {
        return record(op, inputs, attrs, line);
    }
    let Rotated { start, step } = Rotated::of(attrs, line)?;
    let (state, step) = (start.graph().replay(inputs.clone())?, step.graph());
    let (carried, held) = (state.len() - 1, state.len());
    let mut variables = read_variables(op, &inputs, attrs, line)?;
    variables.iter_mut().for_each(|(at, _)| *at += 3);
    let inputs = [&state, &[Tensor::new(0i64), blank()][..], &inputs[carried..]].concat();
    let captured = held + 2..inputs.len();

    let replay = replay_of(&inputs, &variables, line, &|steps, cursor, inputs| {
        let state = [&inputs[..held], &[cursor]].concat();
        let mut outputs = scan_tensors(state, vec![steps], false, line, &mut |state| {
            let (next, cursor) =
                recalling(step, [&state[..held], &inputs[captured.clone()]].concat(), state[held].clone())?;
            Ok([next, vec![cursor]].concat())
        })?;
        outputs.truncate(carried);
        Ok(outputs)
    })?;
    let inputs: Vec<_> = inputs.into_iter().chain(variables.into_iter().map(|(_, value)| value)).collect();
    let condition = Function::of_body(specs(&inputs), line, &mut |inputs| Ok(vec![inputs[carried].clone()]))?;
    let body = Function::of_body(specs(&inputs), line, &mut |inputs| {
        let (next, cursor) =
            noting(step, [&inputs[..held], &inputs[captured.clone()]].concat(), inputs[held + 1].clone())?;
        Ok([next, vec![&inputs[held] + 1, cursor]].concat())
    })?;
    let attrs = attrs!(condition = Arc::new(condition), body = Arc::new(body.replayed_by(replay)));
    let mut outputs = record(op, inputs, &attrs, line)?;
    outputs.truncate(carried);
    Ok(outputs)
}

/// Where it will be differentiated, the op also gives a cursor.
fn call_sweeps(op: &'static Op, inputs: Vec<Tensor>, attrs: &Attrs, line: Line) -> Result<Vec<Tensor>> {
    let function = body(attrs, "body")?;
    if !tracer::is_tracing() {
        return sweeps::carry_out(inputs, function);
    }
    if !is_differentiated() {
        return record(op, inputs, attrs, line);
    }
    let (graph, variables) = (function.graph(), read_variables(op, &inputs, attrs, line)?);
    let replay = replay_of(&inputs, &variables, line, &|steps, cursor, inputs| {
        Ok(recalling(graph, [&[steps], &inputs[1..]].concat(), cursor)?.0)
    })?;
    let inputs: Vec<_> = inputs.into_iter().chain(variables.into_iter().map(|(_, value)| value)).collect();
    let body = Function::of_body([vec![sweeps::steps_spec()], specs(&inputs[1..])].concat(), line, &mut |inputs| {
        let (results, cursor) = noting(graph, inputs[..graph.parameters.len()].to_vec(), blank())?;
        Ok([results, vec![cursor]].concat())
    })?;
    let mut outputs = record(op, inputs, &sweeps::with_body(body.replayed_by(replay)), line)?;
    outputs.truncate(graph.outputs.len());
    Ok(outputs)
}
