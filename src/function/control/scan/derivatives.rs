//! The derivatives of a scan: another scan, over what the first one saved.

use hashbrown::HashMap;

use super::run::trace_scan;
use crate::eager::observers::Event;
use crate::eager::{Line, Op};
use crate::error::{Result, error};
use crate::function::bodies::{ScanForm, body};
use crate::function::control::closure::specs;
use crate::function::control::cond::{either, only_if};
use crate::function::control::knowledge::{known_of, pack, presence_of, row_of, sum_spec, unpack};
use crate::function::control::rehearsal::{Rehearsal, Rerun};
use crate::function::graph::{Graph, Node, Value};
use crate::gradients::{GradientRegistry, Partial};
use crate::tape::{Demand, Pull};
use crate::tensor::{Spec, Tensor};

/// A scan that carries and stacks derivatives.
struct Sweep {
    scan: &'static Op,
    xs: Vec<Tensor>,
    reverse: bool,
    line: Line,
    carried: Vec<Spec>,
    /// Of one step's share of each result.
    results: Vec<Spec>,
}

/// Takes what is carried and a slice of each of `xs`. It gives what is carried on, and then the step's results.
type SweepStep<'a> = &'a dyn Fn(Vec<Partial>, Vec<Tensor>) -> Result<Vec<Partial>>;

impl Sweep {
    /// The step is traced again until what is assumed of the carried derivatives holds for every step.
    fn run(&self, start: &[Partial], step: SweepStep) -> Result<Vec<Partial>> {
        let (count, mut assumed, mut found) = (start.len(), known_of(start), Vec::new());
        let levels = || self.results.iter().map(|_| Partial::ABSENT.presence.level());
        let mut outputs = loop {
            let mut is_settled = true;
            let state = pack(start, &self.carried).into_iter().chain(levels()).collect();
            let outputs = trace_scan(self.scan, state, self.xs.clone(), self.reverse, self.line, &mut |arguments| {
                let mut arguments = arguments.into_iter();
                let carried = unpack(&assumed, &mut arguments, only_if)?;
                let levels: Vec<_> = arguments.by_ref().take(self.results.len()).collect();
                let next = step(carried, arguments.collect())?;
                found = known_of(&next);
                let wider: Vec<_> = assumed.iter().zip(&found).map(|(assumed, found)| assumed.or(found)).collect();
                if wider != assumed {
                    (assumed, is_settled) = (wider, false);
                    return Err(error!(Internal, "the step must be traced again"));
                }
                let mut outputs = pack(&next[..count], &self.carried);
                outputs.extend(levels.iter().zip(&next[count..]).map(|(most, it)| most.maximum(it.presence.level())));
                outputs.extend(next[count..].iter().zip(&self.results).map(|(result, spec)| result.dense(spec)));
                outputs.extend(
                    next.iter().zip(&found).skip(count).filter(|it| it.1.depends_on_data()).map(|it| row_of(it.0)),
                );
                Ok(outputs)
            });
            if is_settled {
                break outputs?.into_iter();
            }
        };
        let last = if self.xs[0].shape()[0] > 0 { &found[..count] } else { &assumed };
        let mut partials = unpack(last, &mut outputs, only_if)?;
        let levels: Vec<_> = outputs.by_ref().take(self.results.len()).collect();
        let stacks: Vec<_> = outputs.by_ref().take(self.results.len()).collect();
        for ((known, stack), level) in found[count..].iter().zip(stacks).zip(levels) {
            let rows = known.depends_on_data().then(|| outputs.next()).flatten();
            partials.push(known.unpack(stack, level, only_if)?.with_rows(rows));
        }
        Ok(partials)
    }
}

/// What is to be sliced of stacked derivatives: their values and the levels of their rows, where they have them.
pub(in crate::function) fn values_of(partials: &[Partial]) -> Vec<Tensor> {
    partials.iter().flat_map(|partial| partial.value.iter().chain(partial.presence.rows())).cloned().collect()
}

/// One step's share of each, from the next `slices` of [`values_of`] them.
pub(in crate::function) fn sliced(partials: &[Partial], slices: &mut dyn Iterator<Item = Tensor>) -> Vec<Partial> {
    let share = |stack: &Partial| {
        let value = stack.value.as_ref().and_then(|_| slices.next());
        let row = stack.presence.rows().and_then(|_| slices.next());
        Partial { value, presence: row.map_or_else(|| stack.presence.clone(), |row| presence_of(row, only_if)) }
    };
    partials.iter().map(share).collect()
}

/// One step's share of the outputs that a body's results `from` that position were stacked into.
pub(in crate::function) fn saved(
    graph: &Graph,
    from: usize,
    slices: &mut dyn Iterator<Item = Tensor>,
) -> HashMap<Value, Tensor> {
    graph.outputs[from..].iter().copied().zip(slices).collect()
}

pub(in crate::function) fn slice_spec(stacked: &Tensor) -> Spec {
    stacked.spec().with_shape(&stacked.shape()[1..])
}

/// What is needed of each parameter at some step. No total is in it.
fn settled_demands(graph: &Graph, carried: usize, demands: &[Demand], registry: &GradientRegistry) -> Vec<Demand> {
    let passes = |node: &Node, any: bool| any && !node.hidden && registry.reason_for_none(node.op).is_none();
    let settled = |is: fn(&Demand) -> bool| graph.settled(&Vec::from_iter(demands.iter().map(is)), carried, &passes);
    let (tracked, wanted) = (settled(|it| !matches!(it, Demand::Untracked)), settled(Demand::is_wanted));
    let demand = |at: usize| match (graph.dtype(graph.parameters[at]).is_differentiable() && tracked[at], wanted[at]) {
        (true, true) => Demand::Wanted(None),
        (true, false) => Demand::Unwanted,
        (false, _) => Demand::Untracked,
    };
    (0..demands.len()).map(demand).collect()
}

/// A scan the other way. It carries the gradients of the state, the totals of the captures, and the gradients of the
/// outputs that are sources, which come from its first step.
pub(in crate::function) fn gradients(scan: &'static Op, form: ScanForm, pull: Pull) -> Result<Vec<Partial>> {
    let Pull { attrs, line, inputs, outputs, seeds, mut demands, sources, registry, .. } = pull;
    let (ScanForm { carried, scanned, reverse }, graph) = (form, body(attrs, "body")?.graph());
    let (varying, captures) = (carried + scanned, inputs.len() - carried - scanned);
    let of_steps = settled_demands(graph, carried, &demands, registry);
    let probed: Vec<_> = sources.iter().copied().filter(|&at| at < carried).collect();

    let mut start = seeds[..carried].to_vec();
    start.extend(demands[varying..].iter_mut().map(|demand| Partial::ABSENT.plus(demand.take_total())));
    start.extend(probed.iter().map(|&at| seeds[at].clone()));
    start.push(Partial::of(Tensor::new(true)));
    let held = inputs[..carried].iter().chain(&inputs[varying..]).chain(probed.iter().map(|&at| &outputs[at]));
    let held: Vec<_> = held.map(sum_spec).chain([Tensor::new(true).spec().clone()]).collect();
    let xs = [&inputs[carried..varying], &outputs[carried..], &values_of(&seeds[carried..])].concat();
    let results = inputs[carried..varying].iter().map(slice_spec).collect();
    let sweep = Sweep { scan, xs, reverse: !reverse, line, carried: held.clone(), results };

    let mut found = sweep.run(&start, &|mut state, slices| {
        let (slices, is_first) = (&mut slices.into_iter(), state.pop().and_then(|it| it.value).expect("it is carried"));
        let (so_far, totals) = (state.split_off(carried + captures), state.split_off(carried));
        let xs: Vec<_> = slices.take(scanned).collect();
        let saved = saved(graph, carried, slices);
        state.extend(sliced(&seeds[carried..], slices));
        let before = graph.parameters[..carried].iter().map(|value| saved[value].clone());
        let arguments = before.chain(xs).chain(inputs[varying..].iter().cloned()).collect();
        let mut demands = of_steps.clone();
        for (demand, total) in demands[varying..].iter_mut().zip(&totals).filter(|(demand, _)| demand.is_wanted()) {
            *demand = Demand::Wanted(total.value.clone());
        }
        let rehearsal = Rehearsal { graph, arguments, saved, rerun: Rerun::Cheap { varying } };
        let mut next = rehearsal.gradients(&state, demands, &probed, registry)?;

        let within = next.split_off(inputs.len());
        for (sum, total) in next[varying..].iter_mut().zip(totals) {
            sum.presence = total.presence.or(sum.presence.clone());
        }
        if !probed.is_empty() {
            let choices = [within, so_far];
            next.extend(either(&is_first, &held[carried + captures..], line, &|side| Ok(choices[side].clone()))?);
        }
        next.push(Partial::of(Tensor::new(false)));
        next[carried..].rotate_left(scanned);
        Ok(next)
    })?;

    let stacked = found.split_off(start.len());
    let mut of_probed = found.split_off(carried + captures).into_iter();
    found.splice(carried..carried, stacked);
    let added = found.into_iter().zip(&mut demands).map(|(gradient, demand)| gradient.plus(demand.take_total()));
    let of_sources =
        sources.iter().map(|&at| (at < carried).then(|| of_probed.next()).flatten().unwrap_or(seeds[at].clone()));
    Ok(added.chain(of_sources).collect())
}

/// A scan the same way, which computes the state again beside its tangent, so that no history is kept.
pub(super) fn tangents(event: &Event, tangents: Vec<Partial>) -> Result<Vec<Partial>> {
    let (ScanForm { carried, scanned, reverse }, graph) =
        (ScanForm::of(event.attrs), body(event.attrs, "body")?.graph());
    let (inputs, varying) = (Vec::from_iter(event.inputs.iter().map(|input| Tensor::clone(input))), carried + scanned);
    let start: Vec<_> =
        inputs[..carried].iter().cloned().map(Partial::of).chain(tangents[..carried].to_vec()).collect();
    let sweep = Sweep {
        scan: event.op,
        xs: [&inputs[carried..varying], &event.outputs[carried..], &values_of(&tangents[carried..varying])].concat(),
        reverse,
        line: event.line,
        carried: [specs(&inputs[..carried]), inputs[..carried].iter().map(sum_spec).collect()].concat(),
        results: event.outputs[carried..].iter().map(slice_spec).collect(),
    };
    let mut found = sweep.run(&start, &|mut state, slices| {
        let (slices, mut given) = (&mut slices.into_iter(), state.split_off(carried));
        let arguments =
            values_of(&state).into_iter().chain(slices.take(scanned)).chain(inputs[varying..].to_vec()).collect();
        let saved = saved(graph, carried, slices);
        given.extend(sliced(&tangents[carried..varying], slices).into_iter().chain(tangents[varying..].to_vec()));
        let (outputs, tangents) = Rehearsal { graph, arguments, saved, rerun: Rerun::Pure }.tangents(&given)?;
        Ok(outputs.into_iter().take(carried).map(Partial::of).chain(tangents).collect())
    })?;
    Ok(found.split_off(carried))
}
