//! The tangents of one op's outputs. Every op that has a gradient function has them, by transposing it; direct rules
//! only save time, except for ops whose gradient function does more than differentiate.

use super::Transpose;
use crate::eager::facts::Linearity;
use crate::eager::observers::Event;
use crate::eager::{Forward, Input, Op, execute};
use crate::error::{Result, error};
use crate::gradients::own::{CUSTOM_GRADIENT, OwnGradient};
use crate::gradients::reading::{Reads, Rerun};
use crate::gradients::{Addition, Backward, ContributionList, Edge, GradientRegistry, Held, Rule, Upstream};
use crate::tensor::Tensor;

/// One for each output, where `None` is zero. The list is empty if no derivative passes through at all.
type OutputTangents = Result<Vec<Option<Tensor>>>;

/// An op that has just run, at least one of whose inputs has a tangent.
pub(super) struct MovingOp<'a> {
    pub(super) event: &'a Event<'a>,
    pub(super) tangents: &'a [Option<Tensor>],
    pub(super) registry: &'a GradientRegistry,
}

impl MovingOp<'_> {
    pub(super) fn output_tangents(&self) -> OutputTangents {
        let Event { op, line, .. } = *self.event;
        self.by_best_rule().map_err(|error| error.context(format_args!("the tangent of {op:?}, at {line}")))
    }

    fn by_best_rule(&self) -> OutputTangents {
        let facts = &self.event.op.facts;
        let Event { op, inputs, attrs, outputs, .. } = *self.event;
        let call = &Forward { inputs, tangents: self.tangents, outputs, attrs };
        if let Some(rule) = facts.tangent {
            return run_tangent_rule(op, call, rule);
        }
        if *op == CUSTOM_GRADIENT
            && let Some(tangents) = <dyn OwnGradient>::of(attrs).and_then(|own| own.tangents(call))
        {
            return tangents;
        }
        // A gradient function multiplies by the conjugate of the slope.
        if facts.has_symmetric_jacobian && self.inputs().chain(self.event.outputs).all(|it| it.dtype().is_real()) {
            return symmetric(self);
        }
        let mut moving = (0..self.tangents.len()).filter(|&index| self.tangents[index].is_some());
        match facts.linearity {
            Linearity::AddsToFirst if moving.all(|index| index == 0) => Ok(vec![self.tangents[0].clone()]),
            Linearity::Joint | Linearity::AddsToFirst => linear(self),
            Linearity::Product => product(self),
            Linearity::In(input) if moving.all(|index| index == input) => linear_in_one(self),
            Linearity::In(_) | Linearity::None => transposed(self),
        }
    }

    /// The same op on other inputs.
    fn rerun(&self, mut inputs: Vec<Input>) -> Result<Vec<Tensor>> {
        execute(self.event.op, &mut inputs, self.event.attrs, self.event.line)
    }

    fn inputs(&self) -> impl Iterator<Item = &Tensor> {
        self.event.inputs.iter().map(|input| &**input)
    }

    /// Runs the gradient function as if the op had had these inputs, for those that are marked as wanted.
    /// The outer `None` is an input that the function declined, and the inner one a gradient of zero.
    fn pull_back(&self, inputs: &[Edge], upstream: &mut [Upstream]) -> Result<Vec<Option<Option<Tensor>>>> {
        let Event { op, attrs, .. } = *self.event;
        let Some(Rule::Gradient { function, .. }) = self.registry.rule(op) else {
            return Err(error!(NotFound, "it has no gradient: call `register_gradient` before the accumulator starts"));
        };
        let outputs: Vec<_> = self.event.outputs.iter().map(|output| edge(output, true)).collect();
        let mut list = ContributionList::new();
        function(&mut Backward { op, attrs, inputs, outputs: &outputs, upstream, registry: self.registry }, &mut list)?;
        if list.len() != inputs.len() {
            return Err(error!(Internal, "it returned {} gradients for {} inputs", list.len(), inputs.len()));
        }
        let dense = |(index, (addition, input)): (usize, (Addition, &Edge))| {
            let spec = &input.held.header().spec;
            let gradient = match addition {
                _ if !input.wanted => return Ok(None),
                Addition::Absent => return Ok(None),
                Addition::Zero => return Ok(Some(None)),
                Addition::Dense(gradient) => gradient,
                Addition::Deferred(add) => add(None, spec)?,
            };
            match gradient.spec() == spec {
                true => Ok(Some(Some(gradient))),
                false => Err(error!(Internal, "input {index} is {spec}, but its gradient is {}", gradient.spec())),
            }
        };
        list.into_iter().map(|contribution| contribution.0).zip(inputs).enumerate().map(dense).collect()
    }
}

fn edge(tensor: &Tensor, wanted: bool) -> Edge {
    Edge { held: Held::new(tensor, true), slot: 0, tracked: wanted, wanted }
}

fn plus(sum: Option<Tensor>, term: Tensor) -> Option<Tensor> {
    Some(sum.into_iter().fold(term, |term, sum| sum + term))
}

fn transposed(step: &MovingOp) -> OutputTangents {
    let outputs = step.event.outputs;
    let is_float = |output: &&Tensor| output.dtype().is_differentiable();
    let mut connected = false;
    let transpose = Transpose::of(outputs.iter().filter(is_float), |probes| {
        let inputs: Vec<_> = step.inputs().zip(step.tangents).map(|(x, t)| edge(x, t.is_some())).collect();
        let mut probes = probes.iter().cloned();
        let upstream = outputs.iter().map(|y| Upstream::new(is_float(&y).then(|| probes.next()).flatten()));
        let gradients = step.pull_back(&inputs, &mut upstream.collect::<Vec<_>>())?;
        connected = gradients.iter().any(Option::is_some);
        Ok(gradients.into_iter().map(Option::flatten).collect())
    })?;
    let mut tangents = transpose.apply(step.tangents)?.into_iter();
    Ok(outputs.iter().filter(|_| connected).map(|y| is_float(&y).then(|| tangents.next()).flatten()?).collect())
}

/// Where the Jacobian for each input is its own transpose, as an elementwise op's diagonal one is, the gradient
/// function gives the tangent too. It is shown the input already broadcast, so that it sums nothing.
fn symmetric(step: &MovingOp) -> OutputTangents {
    let shape = step.event.outputs[0].shape();
    let whole = |x: &Tensor| if x.shape() == shape { x.clone() } else { x.broadcast_to(shape) };
    let mut sum = None;
    for (index, tangent) in step.tangents.iter().enumerate().filter_map(|(i, t)| Some((i, t.as_ref()?))) {
        let shown = |(i, x)| if i == index { edge(&whole(x), true) } else { edge(x, false) };
        let inputs: Vec<_> = step.inputs().enumerate().map(shown).collect();
        let term = step.pull_back(&inputs, &mut [Upstream::new(Some(whole(tangent)))])?.swap_remove(index);
        sum = term.flatten().into_iter().fold(sum, plus);
    }
    Ok(vec![sum])
}

/// Runs a rule that may be a user's, checks its results, and sees to it that they are not differentiated wrongly.
pub(crate) fn run_tangent_rule(
    op: &'static Op,
    call: &Forward,
    rule: impl Fn(&Forward) -> OutputTangents + Send + Sync + 'static,
) -> OutputTangents {
    let (reads, outputs) = (Reads::start(), call.outputs);
    let mut tangents = rule(call)?;
    if reads.may_matter() {
        rerun_of(op, call, rule).protect(&mut tangents)?;
    }
    if !tangents.is_empty() && tangents.len() != outputs.len() {
        return Err(error!(Internal, "it returned {} tangents for {} outputs", tangents.len(), outputs.len()));
    }
    for (index, (output, tangent)) in outputs.iter().zip(&tangents).enumerate() {
        if let Some(tangent) = tangent.as_ref().filter(|tangent| tangent.spec() != output.spec()) {
            return Err(error!(Internal, "output {index} is {}, but its tangent is {}", output.spec(), tangent.spec()));
        }
    }
    Ok(tangents)
}

fn rerun_of(
    op: &'static Op,
    call: &Forward,
    rule: impl Fn(&Forward) -> OutputTangents + Send + Sync + 'static,
) -> Rerun {
    let (tangents, attrs) = (call.tangents.to_vec(), call.attrs.clone());
    let saved: Vec<_> = call.inputs.iter().map(|input| &**input).chain(call.outputs).cloned().collect();
    Rerun::new(op, tangents.iter().flatten().cloned().collect(), saved.clone(), move |other| {
        let (inputs, outputs) = saved.split_at(tangents.len());
        rule(&Forward {
            inputs: &inputs.iter().map(|x| other(x).into()).collect::<Vec<_>>(),
            tangents: &tangents.iter().map(|tangent| tangent.as_ref().map(other)).collect::<Vec<_>>(),
            outputs: &outputs.iter().map(other).collect::<Vec<_>>(),
            attrs: &attrs,
        })
    })
}

/// Linear in all its float inputs together. A part that has no tangent is a view of one zero.
fn linear(step: &MovingOp) -> OutputTangents {
    let inputs = step.inputs().zip(step.tangents).map(|(input, tangent)| match tangent {
        Some(tangent) => tangent.into(),
        None if input.dtype().is_differentiable() => Tensor::repeated(0.0, input.spec()).placed_like(input).into(),
        None => input.into(),
    });
    Ok(step.rerun(inputs.collect())?.into_iter().map(Some).collect())
}

/// Linear in the only input that has a tangent.
fn linear_in_one(step: &MovingOp) -> OutputTangents {
    let inputs = step.inputs().zip(step.tangents).map(|(input, tangent)| tangent.as_ref().unwrap_or(input).into());
    Ok(step.rerun(inputs.collect())?.into_iter().map(Some).collect())
}

/// Linear in each of two factors, plus a bias if there is a third input.
fn product(step: &MovingOp) -> OutputTangents {
    let (mut sum, mut bias) = (None, step.tangents.get(2).and_then(Option::as_ref));
    for (index, tangent) in step.tangents[..2].iter().enumerate().filter_map(|(i, t)| Some((i, t.as_ref()?))) {
        let mut inputs: Vec<Input> = step.inputs().take(2).chain(bias.take()).map(Into::into).collect();
        inputs[index] = tangent.into();
        sum = plus(sum, step.rerun(inputs)?.remove(0));
    }
    if sum.is_some() { Ok(vec![sum]) } else { transposed(step) }
}
