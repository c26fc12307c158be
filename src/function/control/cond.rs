//! One of two branches.

use std::collections::BTreeMap;
use std::panic::Location;

use super::closure::{Closed, check_predicate, is_differentiated, read_variables, record, take_inputs};
use super::knowledge::{known_of, pack, sum_spec, unpack};
use super::rehearsal::{Rehearsal, Rerun, as_body, saving};
use crate::eager::backend::owner;
use crate::eager::observers::Event;
use crate::eager::{AttrType, Attrs, Composite, Flow, Line, Op, Primitive, attrs, autocast, define_ops};
use crate::error::{Result, ensure};
use crate::function::Function;
use crate::function::bodies::{body, infer_body};
use crate::function::graph::{Graph, Value};
use crate::function::skeleton::Skeleton;
use crate::function::tensors::Returned;
use crate::function::tracer::{self, Body, Captures, Trace};
use crate::gradients::{Level, Partial};
use crate::state::Variable;
use crate::tape::{Derivatives, Gradients, Pull};
use crate::tensor::{Spec, Tensor};

define_ops!(
    /// Inputs: the condition, and then the arguments of both functions.
    static COND: Op = Op::new("Cond", 1..=usize::MAX, infer, |call| carry_out(take_inputs(call), call.attrs))
        .with_attrs(&[("if_true", AttrType::Object), ("if_false", AttrType::Object)])
        .with_primitive(|_, _| Some(Primitive::Cond))
        .holding_functions(&Composite { flow: Flow::Cond, call, derivatives: &Derivatives { gradients, tangents } });
);

const BRANCHES: [&str; 2] = ["if_true", "if_false"];

/// Runs one of two closures, by a bool tensor that need not be known while tracing. Only that branch is computed,
/// changes variables, and is differentiated. The closures may capture tracked tensors and variables.
///
/// ```
/// use gradtape::{function::cond, prelude::*};
///
/// let root = function(|[x]| cond(&x.ge(0.0), || x.sqrt(), || x.zeros_like()));
/// assert_eq!(root.call([&Tensor::new(9.0)])?, Tensor::new(3.0));
/// assert_eq!(root.call([&Tensor::new(-9.0)])?, Tensor::new(0.0));
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// The closures', and `InvalidArgument` unless the condition is one bool and, in a trace, both branches return the same
/// structure, shapes and dtypes. Their [`Gradients`] may be for different variables.
#[track_caller]
pub fn cond<R: Returned>(
    condition: &Tensor,
    mut if_true: impl FnMut() -> R,
    mut if_false: impl FnMut() -> R,
) -> Result<R::Value> {
    let (line, mode) = (Location::caller(), autocast::suspend());
    if let Some(holds) = decided(condition)? {
        return mode.carried(|| if holds { if_true() } else { if_false() });
    }
    let trace_branch = |branch: &mut dyn FnMut() -> R| {
        let mut skeleton = None;
        let trace = tracer::trace(Vec::new(), Captures::Lifted, line, &mut |_| {
            let (structure, tensors) = Skeleton::of(mode.carried(&mut *branch)?);
            skeleton = Some(structure);
            Ok(with_flags(tensors))
        });
        trace.map(|trace| (trace, skeleton.expect("the closure has run")))
    };
    let ((first, of_first), (second, of_second)) = (trace_branch(&mut if_true)?, trace_branch(&mut if_false)?);
    let (skeleton, places) = of_first.united(&of_second).map_err(|error| error.context(line))?;
    Ok(skeleton.fill(&mut choose_places(condition, [first, second], &places, line)?.into_iter()))
}

impl Gradients {
    /// Calls `apply` with the gradient of a variable, if there is one.
    ///
    /// In a trace, whether there is one may depend on data, as for an expert that [`cond`] did not choose. Then
    /// [`get`](Self::get) gives zeros, whereas `apply` runs only in the calls where eager code would have a gradient.
    ///
    /// # Errors
    /// Those of `apply`.
    #[track_caller]
    pub fn if_present(&self, variable: &Variable, mut apply: impl FnMut(&Tensor) -> Result<()>) -> Result<()> {
        let Some(gradient) = self.get(variable) else { return Ok(()) };
        match gradient.presence_flag() {
            Some(flag) => cond(&flag, || apply(gradient), || Ok(())),
            None => apply(gradient),
        }
    }
}

/// The condition's value, unless it is being traced.
fn decided(condition: &Tensor) -> Result<Option<bool>> {
    check_predicate(condition.spec())?;
    if tracer::is_symbolic(condition) && tracer::is_tracing() { Ok(None) } else { condition.try_item().map(Some) }
}

/// Each tensor, and then whether it is present.
fn with_flags(tensors: Vec<Tensor>) -> Vec<Tensor> {
    let flag = |tensor: &Tensor| tensor.presence_flag().unwrap_or_else(|| Tensor::new(true));
    tensors.into_iter().flat_map(|tensor| [tensor.clone(), flag(&tensor)]).collect()
}

/// For traces that return [`with_flags`]. Each of `places` gives the position of one result in each, if it has it.
fn choose_places(
    condition: &Tensor,
    mut traces: [Trace; 2],
    places: &[[Option<usize>; 2]],
    line: Line,
) -> Result<Vec<Tensor>> {
    let (mut outputs, mut specs, mut is_sure) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()], Vec::new());
    for place in places {
        let found =
            [0, 1].map(|side| place[side].map(|at| [0, 1].map(|part| traces[side].graph.outputs[2 * at + part])));
        let spec_in = |side: usize| found[side].map(|[value, _]| traces[side].graph.spec_of(value).clone());
        let spec = [spec_in(0).or(spec_in(1)), spec_in(1).or(spec_in(0))].map(|it| it.expect("one branch has it"));
        let is_constant =
            |side: usize| found[side].is_some_and(|[_, flag]| traces[side].graph.as_constant(flag).is_some());
        is_sure.push(is_constant(0) && is_constant(1));
        for (side, spec) in spec.into_iter().enumerate() {
            let graph = &mut traces[side].graph;
            let absent = || [Tensor::repeated(0.0, &spec), Tensor::new(false)].map(|it| graph.constant(&it));
            outputs[side].extend(found[side].unwrap_or_else(absent));
            specs[side].push(spec);
        }
    }
    check_branches(&specs[0], &specs[1]).map_err(|error| error.context(line))?;
    traces.iter_mut().zip(outputs).for_each(|(trace, outputs)| trace.graph.outputs = outputs);
    let results = call_closed(condition, Closed::of(&[], &traces)?, line)?;
    let flagged =
        |(pair, is_sure): (&[Tensor], bool)| if is_sure { pair[0].clone() } else { pair[0].present_if(&pair[1]) };
    Ok(results.chunks(2).zip(is_sure).map(flagged).collect())
}

/// [`cond`] on lists of tensors.
pub(in crate::function) fn choose(condition: &Tensor, mut branches: [Body; 2], line: Line) -> Result<Vec<Tensor>> {
    match decided(condition)? {
        Some(holds) => branches[usize::from(!holds)](Vec::new()),
        None => call_closed(condition, Closed::new(&[], &mut branches, line)?, line),
    }
}

fn call_closed(condition: &Tensor, closed: Closed, line: Line) -> Result<Vec<Tensor>> {
    let attrs = attrs!(if_true = closed.functions[0].clone(), if_false = closed.functions[1].clone());
    let inputs = [std::slice::from_ref(condition), &closed.captured].concat();
    let mut outputs = call(&COND, inputs, &attrs, line).map_err(|error| error.context(line))?;
    for (index, output) in outputs.iter_mut().enumerate() {
        if let Some(at) = closed.passed_through(0, index).filter(|&at| closed.passed_through(1, index) == Some(at)) {
            *output = closed.captured[at].clone();
        }
    }
    Ok(outputs)
}

/// The [`OnlyIf`](crate::gradients::OnlyIf) of every flag.
pub(in crate::function) fn only_if(
    condition: &Tensor,
    body: &mut dyn FnMut() -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let line = Location::caller();
    let trace = tracer::trace(Vec::new(), Captures::Lifted, line, &mut |_| body())?;
    let zeros: Vec<_> = trace.graph.specs_of(&trace.graph.outputs).iter().map(|it| Tensor::repeated(0.0, it)).collect();
    let otherwise = tracer::trace(Vec::new(), Captures::Lifted, line, &mut |_| Ok(zeros.clone()))?;
    call_closed(condition, Closed::of(&[], &[trace, otherwise])?, line)
}

/// The derivatives that `branch` gives for 0 where the condition holds, and otherwise for 1.
pub(super) fn either(
    condition: &Tensor,
    specs: &[Spec],
    line: Line,
    branch: &dyn Fn(usize) -> Result<Vec<Partial>>,
) -> Result<Vec<Partial>> {
    if let Some(holds) = decided(condition)? {
        return branch(usize::from(!holds));
    }
    let (mut known, mut by_row) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
    let mut trace_branch = |side: usize| {
        tracer::trace(Vec::new(), Captures::Lifted, line, &mut |_| {
            let partials = branch(side)?;
            known[side] = known_of(&partials);
            by_row[side] = (0..partials.len()).filter(|&at| partials[at].presence.rows().is_some()).collect();
            let rows = partials.iter().filter_map(|partial| partial.presence.rows().cloned());
            Ok(pack(&partials, specs).into_iter().chain(rows).collect())
        })
    };
    let mut traces = [trace_branch(0)?, trace_branch(1)?];
    let by_row = unite_rows(&mut traces, &by_row);
    let mut outputs = call_closed(condition, Closed::of(&[], &traces)?, line)?.into_iter();
    let known: Vec<_> = known[0].iter().zip(&known[1]).map(|(first, second)| first.or(second)).collect();
    let mut partials = unpack(&known, &mut outputs, only_if)?;
    for (at, limits) in by_row.into_iter().zip(outputs) {
        let levels = limits.minimum(partials[at].presence.level());
        partials[at] = partials[at].clone().with_rows(Some(levels));
    }
    Ok(partials)
}

/// Each trace ends with the levels of the rows of its derivatives at the positions `by_row`. This makes both end with
/// those of either, and gives their positions. Where a branch has none, its rows are limited only by the whole's level.
fn unite_rows(traces: &mut [Trace; 2], by_row: &[Vec<usize>; 2]) -> Vec<usize> {
    let (mut specs, mut own) = (BTreeMap::new(), Vec::new());
    for (Trace { graph, .. }, positions) in traces.iter_mut().zip(by_row) {
        let levels = graph.outputs.split_off(graph.outputs.len() - positions.len());
        specs.extend(positions.iter().copied().zip(graph.specs_of(&levels)));
        own.push(BTreeMap::from_iter(positions.iter().copied().zip(levels)));
    }
    for (Trace { graph, .. }, own) in traces.iter_mut().zip(own) {
        for (at, spec) in &specs {
            let levels = own.get(at).copied().filter(|&levels| graph.spec_of(levels) == spec);
            let levels =
                levels.unwrap_or_else(|| graph.constant(&Tensor::repeated(f64::from(Level::Value as u8), spec)));
            graph.outputs.push(levels);
        }
    }
    specs.into_keys().collect()
}

fn check_branches(first: &[Spec], second: &[Spec]) -> Result<()> {
    ensure!(first == second, "one branch returns {first:?}, but the other {second:?}");
    Ok(())
}

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    check_predicate(inputs[0])?;
    let [first, second] = BRANCHES.map(|name| infer_body(attrs, name, &inputs[1..]));
    let (first, second) = (first?, second?);
    check_branches(&first, &second).map(|()| first)
}

fn carry_out(mut inputs: Vec<Tensor>, attrs: &Attrs) -> Result<Vec<Tensor>> {
    let device = inputs.iter().find_map(owner);
    let branch = body(attrs, BRANCHES[usize::from(!inputs.remove(0).try_item::<bool>()?)])?;
    let mut outputs = branch.run(inputs)?;
    // The zeros for what the other branch makes go where it would have.
    for (output, &value) in
        outputs.iter_mut().zip(&branch.graph().outputs).filter(|_| device.is_some() && branch.stays_in_main_memory())
    {
        if output.rank() > 0 && branch.graph().as_constant(value).is_some() {
            *output = output.clone().placed_on(device.clone());
        }
    }
    Ok(outputs)
}

fn call(op: &'static Op, inputs: Vec<Tensor>, attrs: &Attrs, line: Line) -> Result<Vec<Tensor>> {
    if !(tracer::is_tracing() && inputs[0].is_opaque()) {
        return carry_out(inputs, attrs);
    }
    if !is_differentiated() {
        return record(op, inputs, attrs, line);
    }
    read_variables(op, &inputs, attrs, line)?;
    let count = body(attrs, BRANCHES[0])?.graph().outputs.len();
    let [first, second] = BRANCHES.map(|name| saving(body(attrs, name)?, 0, line));
    let (first, second) = (first?, second?);
    let (of_first, of_second) = (first.specs_of(&first.outputs[count..]), second.specs_of(&second.outputs[count..]));
    let attrs = attrs!(
        if_true = as_body(with_zeros(first, count + of_first.len(), &of_second)),
        if_false = as_body(with_zeros(second, count, &of_first))
    );
    let mut outputs = record(op, inputs, &attrs, line)?;
    outputs.truncate(count);
    Ok(outputs)
}

/// A branch that returns zeros, from position `at`, for what the other one saves.
fn with_zeros(mut graph: Graph, at: usize, specs: &[Spec]) -> Graph {
    let zeros: Vec<Value> = specs.iter().map(|spec| graph.constant(&Tensor::repeated(0.0, spec))).collect();
    let mut outputs = graph.outputs.clone();
    outputs.splice(at..at, zeros);
    graph.returning(outputs)
}

/// A function that was called on `arguments`, and returned all its values as `outputs`.
pub(super) fn rehearsal<'a>(function: &'a Function, arguments: &[Tensor], outputs: &[Tensor]) -> Rehearsal<'a> {
    let graph = function.graph();
    let saved = graph.outputs.iter().copied().zip(outputs.iter().cloned()).collect();
    Rehearsal { graph, arguments: arguments.to_vec(), saved, rerun: Rerun::Cheap { varying: arguments.len() } }
}

fn gradients(pull: Pull) -> Result<Vec<Partial>> {
    let Pull { inputs, outputs, seeds, demands, sources, .. } = &pull;
    let specs: Vec<_> = inputs[1..].iter().chain(sources.iter().map(|&at| &outputs[at])).map(sum_spec).collect();
    let mut gradients = either(&inputs[0], &specs, pull.line, &|side| {
        let branch = rehearsal(body(pull.attrs, BRANCHES[side])?, &inputs[1..], outputs);
        branch.gradients(seeds, demands[1..].to_vec(), sources, pull.registry)
    })?;
    gradients.insert(0, Partial::ABSENT);
    Ok(gradients)
}

fn tangents(event: &Event, tangents: Vec<Partial>) -> Result<Vec<Partial>> {
    let inputs: Vec<_> = event.inputs.iter().map(|input| Tensor::clone(input)).collect();
    either(&inputs[0], &Vec::from_iter(event.outputs.iter().map(sum_spec)), event.line, &|side| {
        let branch = rehearsal(body(event.attrs, BRANCHES[side])?, &inputs[1..], event.outputs);
        Ok(branch.tangents(&tangents[1..])?.1)
    })
}
