//! The trace of one example, made ready for batches; and the op that it becomes if its examples may part ways.
//!
//! A tape that saw the masks of such a batch would give zeros to the idle lanes of what a branch takes, and could not
//! skip the rules behind them as eager code does. The op is differentiated example by example, and expanded afterwards.

use std::panic::Location;

use super::lanes::{Lanes, Operands, is_draw, sets_a_variable, varies};
use crate::eager::observers::{Audience, Event};
use crate::eager::{AttrType, Attrs, Composite, Effect, Flow, Line, Op, attrs, define_ops};
use crate::error::Result;
use crate::function::access::Access;
use crate::function::bodies::{ScanForm, body};
use crate::function::control::closure::{Closed, is_differentiated, record, specs};
use crate::function::control::cond::only_if;
use crate::function::control::journal::without_recalls;
use crate::function::control::knowledge::{Knowledge, known_of, row_of, sum_spec};
use crate::function::control::rehearsal::{Rehearsal, Rerun, as_body, saving};
use crate::function::control::scan::derivatives::{self as of_scan, saved, slice_spec, sliced, values_of};
use crate::function::control::scan::run::{infer_steps, slices_of};
use crate::function::control::scan::{SCAN, scan_tensors};
use crate::function::control::threading::{Gradients, threaded};
use crate::function::graph::{Graph, Node};
use crate::function::small_loops;
use crate::function::tracer::{self, Body, Captures, Trace};
use crate::gradients::Partial;
use crate::state::Rng;
use crate::state::notes::Keeping;
use crate::tape::{Demand, Derivatives, Pull};
use crate::tensor::{Spec, Tensor};

type OfExample<'a> = &'a dyn Fn(Rehearsal, &mut dyn Iterator<Item = Tensor>) -> Result<Vec<Partial>>;

define_ops!(
    /// A `Scan` that carries nothing, and whose steps run together.
    static MAP: Op = Op::new(
        "Map",
        1..=usize::MAX,
        |inputs, attrs| infer_steps(form(attrs), inputs, attrs),
        |call| small_loops::run(call).map_or_else(|| expand(call.inputs().cloned().collect(), call.attrs, false), Ok),
    )
    .with_attrs(&[("body", AttrType::Object), ("scanned", AttrType::Int)])
    .with_decomposition(|inputs, attrs| expand(inputs.to_vec(), attrs, false))
    .portable()
    .holding_functions(&Composite { flow: Flow::Map, call, derivatives: &Derivatives { gradients, tangents } });
);

/// Past this, each example's gradient of what the examples share is worth avoiding, where that is safe.
const CHEAP_SHARED_BYTES: usize = 1 << 20;
/// Past this, they are added up one example at a time.
const MOST_SHARED_BYTES: usize = 64 << 20;

pub(super) fn map_tensors(xs: Vec<Tensor>, line: Line, body: Body) -> Result<Vec<Tensor>> {
    Example::trace(slices_of(&specs(&xs))?.1, line, body)?.map(xs)
}

pub(super) struct Example {
    /// It takes a slice of each mapped tensor, the state of each generator, and then what it captured.
    pub(super) trace: Trace,
    parameters: Vec<Spec>,
    /// Where draws depend on control flow, each example has a generator of its own, split from one of these.
    generators: Vec<Rng>,
    line: Line,
}

impl Example {
    pub(super) fn trace(mut parameters: Vec<Spec>, line: Line, body: Body) -> Result<Self> {
        let (mut trace, own) = (tracer::trace(parameters.clone(), Captures::Lifted, line, body)?, parameters.len());
        let is_irregular = |node: &Node| !node.is_pure() && node.flow().is_some();
        let has_state = trace.graph.nodes.iter().any(|node| is_irregular(node) || node.makes_variables());
        let accessed = trace.lifted.iter().zip(trace.graph.accesses().split_off(own));
        let is_split = |(_, access): &(&Tensor, Access)| has_state || *access == Access::Read;
        let handles: Vec<_> =
            accessed.filter(is_split).map(|it| it.0.clone()).filter(|it| Rng::from_handle(it).is_some()).collect();
        if has_state || !handles.is_empty() {
            parameters.extend(specs(&handles));
            let (graph, lifted) = (without_recalls(&trace.graph)?, &trace.lifted);
            trace = tracer::trace(parameters.clone(), Captures::Lifted, line, &mut |mut arguments| {
                let states: Vec<_> = handles.iter().cloned().zip(arguments.split_off(own)).collect();
                Ok(threaded(&graph, [&arguments[..], lifted].concat(), &states, Gradients::Kept)?.0)
            })?;
        }
        check_writes(&trace.graph)?;
        Ok(Self { trace, parameters, generators: handles.iter().filter_map(Rng::from_handle).collect(), line })
    }

    pub(super) fn map(&self, mut xs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (size, graph, _journals) = (xs[0].shape()[0], &self.trace.graph, Keeping::start());
        let states: Vec<_> = self.generators.iter().map(|rng| rng.bits(&[size, 2]).placed_like(&xs[0])).collect();
        xs.extend(states);
        let batched: Vec<_> = (0..graph.parameters.len()).map(|at| at < xs.len()).collect();
        if !parts_ways(graph, &batched, size) {
            let tensors = [&xs[..], &self.trace.lifted].concat();
            return Lanes { size, is_watched: true, mirrored: None }.run(graph, Operands { tensors, batched });
        }
        let Closed { functions, captured } = Closed::of(&self.parameters, std::slice::from_ref(&self.trace))?;
        let attrs = attrs!(body = functions[0].clone(), scanned = xs.len());
        call(&MAP, [xs, captured].concat(), &attrs, self.line)
    }
}

/// Refuses a write to a variable that the examples share.
fn check_writes(graph: &Graph) -> Result<()> {
    for node in graph.nodes.iter().filter(|node| !node.is_pure() && !is_draw(node)) {
        let is_shared = |(&input, access)| access == Access::Write && graph.producer(input).is_none();
        if node.inputs.iter().zip(node.accesses()).any(is_shared) {
            node.bodies().try_for_each(|body| check_writes(body.graph()))?;
            return Err(sets_a_variable(graph, node));
        }
    }
    Ok(())
}

/// Whether the graph must be differentiated example by example.
fn parts_ways(graph: &Graph, batched: &[bool], size: usize) -> bool {
    let branches = |op: &&Op| op.composite().is_some_and(|it| !matches!(it.flow, Flow::Scan | Flow::Reenact));
    let is_batched = graph.spread(batched, &varies);
    graph.nodes.iter().filter(|node| node.flow().is_some()).any(|node| {
        let is_nested = node.bodies().any(|body| body.ops().iter().any(branches));
        let parts = match node.flow() {
            Some(Flow::Cond) if !is_nested && is_batched[node.inputs[0].index()] => {
                let shared = node.inputs.iter().filter(|input| !is_batched[input.index()]);
                let bytes: usize = shared.map(|&input| bytes_of(graph.spec_of(input))).sum();
                bytes.saturating_mul(size) <= CHEAP_SHARED_BYTES || !is_even(graph, node)
            }
            Some(Flow::Cond | Flow::Scan) => is_nested,
            _ => branches(&node.op),
        };
        parts && varies(node, node.inputs.iter().any(|input| is_batched[input.index()]))
    })
}

fn bytes_of(spec: &Spec) -> usize {
    spec.numel().saturating_mul(spec.dtype().size())
}

/// Whether both branches of a `Cond` connect the same results to the same computed inputs, so that a lane has the same
/// derivatives whichever way it goes.
fn is_even(graph: &Graph, node: &Node) -> bool {
    let connected = |parameters: Vec<bool>| {
        let outputs = |branch: &Graph| {
            let passes = |node: &Node, any| {
                any && !node.hidden && !node.op.makes_constants() && branch.dtype(node.output()).is_differentiable()
            };
            let marks = branch.spread(&parameters, &|node, any| !node.outputs.is_empty() && passes(node, any));
            Vec::from_iter(branch.outputs.iter().map(|value| marks[value.index()]))
        };
        let both = Vec::from_iter(node.bodies().map(|body| outputs(body.graph())));
        both[0] == both[1]
    };
    let floats = Vec::from_iter(node.inputs[1..].iter().map(|&input| graph.dtype(input).is_differentiable()));
    let is_computed =
        |&at: &usize| graph.producer(node.inputs[1 + at]).is_some_and(|it| it.op.effect() != Effect::Reads);
    let mut computed = (0..floats.len()).filter(|&at| floats[at]).filter(is_computed);
    computed.all(|at| connected((0..floats.len()).map(|other| other == at).collect())) && connected(floats.clone())
}

fn form(attrs: &Attrs) -> ScanForm {
    ScanForm { scanned: attrs.int("scanned") as usize, ..ScanForm::default() }
}

fn expand(tensors: Vec<Tensor>, attrs: &Attrs, is_watched: bool) -> Result<Vec<Tensor>> {
    let (size, scanned) = (tensors[0].shape()[0], form(attrs).scanned);
    if size == 0 {
        return in_turn(&tensors, attrs, Location::caller());
    }
    let batched = (0..tensors.len()).map(|at| at < scanned).collect();
    Lanes { size, is_watched, mirrored: None }.run(body(attrs, "body")?.graph(), Operands { tensors, batched })
}

fn in_turn(inputs: &[Tensor], attrs: &Attrs, line: Line) -> Result<Vec<Tensor>> {
    let ((xs, captured), graph) = (inputs.split_at(form(attrs).scanned), body(attrs, "body")?.graph());
    scan_tensors(Vec::new(), xs.to_vec(), false, line, &mut |example| graph.replay([&example[..], captured].concat()))
}

fn call(op: &'static Op, inputs: Vec<Tensor>, attrs: &Attrs, line: Line) -> Result<Vec<Tensor>> {
    let (function, is_checked) = (body(attrs, "body")?, Audience::with_checkers().is_some());
    if !is_differentiated() {
        let is_one_op =
            tracer::is_tracing() || function.runs_on_kernels(&inputs) && is_a_small_loop(op, &inputs, attrs, line);
        return if is_one_op { record(op, inputs, attrs, line) } else { expand(inputs, attrs, is_checked) };
    }
    // A gradient function of the user's may read values, and so cannot be traced. A guard must see each op to blame it.
    let is_opaque = || is_checked || !function.ops().iter().all(|op| op.is_built_in());
    if inputs[0].shape()[0] == 0 || (!tracer::is_tracing() && is_opaque()) {
        return in_turn(&inputs, attrs, line);
    }
    let mut outputs = record(op, inputs, &attrs.clone().with("body", as_body(saving(function, 0, line)?)), line)?;
    outputs.truncate(function.graph().outputs.len());
    Ok(outputs)
}

fn is_a_small_loop(op: &'static Op, inputs: &[Tensor], attrs: &Attrs, line: Line) -> bool {
    let inputs = Vec::from_iter(inputs.iter().map(Tensor::spec));
    op.infer(&inputs, attrs).is_ok_and(|outputs| small_loops::takes(op, attrs, &inputs, &outputs, line))
}

/// What `derivatives` gives for each example, stacked. It is also given the next slices, of `further`.
fn for_each_example(
    (attrs, inputs, outputs, line): (&Attrs, &[Tensor], &[Tensor], Line),
    further: Vec<Tensor>,
    specs: &[Spec],
    derivatives: OfExample,
) -> Result<Vec<Partial>> {
    let (graph, scanned, mut known) = (body(attrs, "body")?.graph(), form(attrs).scanned, Vec::new());
    let packed = map_tensors([&inputs[..scanned], outputs, &further].concat(), line, &mut |slices| {
        let slices = &mut slices.into_iter();
        let arguments = slices.take(scanned).chain(inputs[scanned..].to_vec()).collect();
        let rehearsal =
            Rehearsal { graph, arguments, saved: saved(graph, 0, slices), rerun: Rerun::Cheap { varying: scanned } };
        let partials = derivatives(rehearsal, slices)?;
        known = known_of(&partials);
        Ok(partials.iter().zip(specs).flat_map(|(partial, spec)| [partial.dense(spec), row_of(partial)]).collect())
    })?;
    let stacked = |(known, pair): (&Knowledge, &[Tensor])| {
        let rows = known.depends_on_data().then(|| pair[1].clone());
        Ok(known.unpack(pair[0].clone(), pair[1].max(..), only_if)?.with_rows(rows))
    };
    known.iter().zip(packed.chunks(2)).map(stacked).collect()
}

fn gradients(mut pull: Pull) -> Result<Vec<Partial>> {
    let (form, size) = (form(pull.attrs), pull.inputs[0].shape()[0]);
    let shared = pull.inputs.iter().zip(&pull.demands).skip(form.scanned).filter(|(_, demand)| demand.is_wanted());
    if shared.map(|(input, _)| bytes_of(input.spec())).sum::<usize>().saturating_mul(size) > MOST_SHARED_BYTES {
        return of_scan::gradients(&SCAN, form, pull);
    }
    let totals: Vec<_> = pull.demands.iter_mut().map(Demand::take_total).collect();
    let Pull { attrs, line, inputs, outputs, seeds, demands, sources, registry, .. } = &pull;
    let (mapped, captured) = inputs.split_at(form.scanned);
    let of_sources = sources.iter().map(|&at| slice_spec(&outputs[at]));
    let specs: Vec<_> = mapped.iter().map(slice_spec).chain(captured.iter().map(sum_spec)).chain(of_sources).collect();
    let mut gradients =
        for_each_example((attrs, inputs, outputs, line), values_of(seeds), &specs, &|example, slices| {
            example.gradients(&sliced(seeds, slices), demands.clone(), sources, registry)
        })?;
    for (at, total) in totals.into_iter().enumerate() {
        let mut gradient = std::mem::replace(&mut gradients[at], Partial::ABSENT);
        if at >= form.scanned {
            gradient =
                Partial { value: gradient.value.map(|each| each.sum(0)), presence: gradient.presence.whole().clone() };
        }
        gradients[at] = gradient.plus(total);
    }
    Ok(gradients)
}

fn tangents(event: &Event, tangents: Vec<Partial>) -> Result<Vec<Partial>> {
    let inputs = Vec::from_iter(event.inputs.iter().map(|input| Tensor::clone(input)));
    let (mapped, captured) = tangents.split_at(form(event.attrs).scanned);
    let specs: Vec<_> = event.outputs.iter().map(slice_spec).collect();
    for_each_example(
        (event.attrs, &inputs, event.outputs, event.line),
        values_of(mapped),
        &specs,
        &|example, slices| Ok(example.tangents(&[&sliced(mapped, slices)[..], captured].concat())?.1),
    )
}
