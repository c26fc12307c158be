//! Turns the trace of one example into ops on a whole batch. The batch is the first axis of every tensor that has it.

mod rules;

use std::panic::Location;

use super::control::{self, scan_tensors, slices_of};
use super::graph::{Graph, Node};
use super::local::NEW_VARIABLE;
use super::tensors::{Returned, Skeleton, Tensors, put_together, take_apart};
use super::tracer::{self, Body, Captures};
use crate::eager::backend::owner;
use crate::eager::context::Differentiated;
use crate::eager::{Input, Line};
use crate::error::{Result, error};
use crate::state::rng::NEXT_STREAM;
use crate::state::variable::{ASSIGN, READ_VARIABLE};
use crate::state::{Rng, Variable};
use crate::tensor::{Convert, DType, Spec, Tensor, with_element};

/// The most that the intermediate values of one chunk of a Jacobian may add up to.
const CHUNK_BYTES: usize = 32 << 20;

/// Applies `body` to each slice along the first axis of `xs`, and stacks the results, using ops on the whole batch in
/// place of a loop. What the examples share, the closure captures: tracked tensors and variables too.
///
/// ```
/// use gradtape::prelude::*;
///
/// let w = Variable::new(Tensor::new([1.0, 1.0]));
/// let (xs, ys) = (Tensor::new([[1.0, 0.0], [0.0, 2.0]]), Tensor::new([0.0, 1.0]));
/// let per_example = vmap((xs, ys), |(x, y)| {
///     let tape = GradientTape::new();
///     tape.gradient(&(x.matmul(&w) - y).square(), &w)
/// })?;
/// assert_eq!(per_example, Tensor::new([[2.0, 0.0], [0.0, 4.0]]));
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// The closure is traced at each call, unless this is within a [`function`](super::function). Each example gets random
/// draws of its own. Calls nest, and can be differentiated.
///
/// # Errors
/// The closure's; `InvalidArgument` unless `xs` share a first axis; `FailedPrecondition` if it assigns a variable.
#[track_caller]
pub fn vmap<X: Tensors, R: Returned>(xs: X, mut body: impl FnMut(X) -> R) -> Result<R::Value> {
    let ((slices, xs), mut skeleton) = (Skeleton::of(xs), None);
    let body: Body = &mut |example| take_apart(body(slices.fill(&mut example.into_iter())), &mut skeleton);
    let results = map_tensors(xs, Location::caller(), body)?;
    Ok(put_together(skeleton, results))
}

fn map_tensors(xs: Vec<Tensor>, line: Line, body: Body) -> Result<Vec<Tensor>> {
    let (size, specs) = slices_of(&xs.iter().map(Tensor::spec).collect::<Vec<_>>())?;
    let trace = tracer::trace(specs, Captures::Lifted, line, body)?;
    let batched: Vec<_> = (0..trace.graph.parameters.len()).map(|index| index < xs.len()).collect();
    trace.graph.run_batched([xs, trace.lifted].concat(), &batched, size)
}

/// Applies `body` to each tensor that is like `like`, with a single 1 among zeros, and stacks the results. It works on
/// as many at a time as [`CHUNK_BYTES`] allows.
#[track_caller]
pub(crate) fn for_each_unit(like: &Tensor, body: Body) -> Result<Vec<Tensor>> {
    let tracer::Trace { graph, lifted, .. } =
        tracer::trace(vec![like.spec().clone()], Captures::Lifted, Location::caller(), body)?;
    let batched: Vec<_> = (0..graph.parameters.len()).map(|index| index == 0).collect();
    let (mut varies, mut bytes) = (vec![false; graph.specs.len()], like.spec().byte_size()?);
    varies[graph.parameters[0].index()] = true;
    for node in &graph.nodes {
        if node.inputs.iter().any(|value| varies[value.index()]) {
            node.outputs().for_each(|value| varies[value.index()] = true);
            bytes += graph.output_specs_of(node).iter().map(Spec::byte_size).sum::<Result<usize>>()?;
        }
    }
    let (count, chunk) = (like.numel(), (CHUNK_BYTES / bytes.max(1)).max(1));
    let mut parts = vec![Vec::new(); graph.outputs.len()];
    for start in (0..count).step_by(chunk) {
        let size = chunk.min(count - start);
        let units = with_element!(like.dtype(), T => Tensor::build::<T>(&[&[size], like.shape()].concat(), |units| {
            units.fill(T::default());
            units[start..].iter_mut().step_by(count + 1).for_each(|one| *one = T::from_integer(1));
        }));
        let results = graph.run_batched([&[units?.placed_like(like)], &lifted[..]].concat(), &batched, size)?;
        parts.iter_mut().zip(results).for_each(|(parts, result)| parts.push(result));
    }
    Ok(parts.into_iter().map(|mut it| if it.len() == 1 { it.remove(0) } else { Tensor::concat(&it, 0) }).collect())
}

/// One node, and its inputs for a batch.
struct Batch<'a> {
    graph: &'a Graph,
    node: &'a Node,
    inputs: Vec<Tensor>,
    /// Which inputs have the batch axis. The others are the same for every example.
    batched: Vec<bool>,
    size: usize,
}

impl Graph {
    /// Every result has the batch axis.
    fn run_batched(&self, arguments: Vec<Tensor>, batched_arguments: &[bool], size: usize) -> Result<Vec<Tensor>> {
        let mut is_batched = vec![false; self.specs.len()];
        self.parameters.iter().zip(batched_arguments).for_each(|(value, &it)| is_batched[value.index()] = it);
        let results = self.evaluate(arguments, &mut |node, inputs| {
            let _step = Differentiated::resume(node.step_of);
            let batched: Vec<_> = node.inputs.iter().map(|value| is_batched[value.index()]).collect();
            self.gather_on_device(node, inputs)?;
            self.gather_scalars_on_device(node, inputs);
            // A branch or a loop that draws takes its generator's state, and assigns it afterwards. Each example gets
            // that of a split generator, which is not kept.
            if let Some(rng) = inputs.first().and_then(|x| Rng::from_handle(x)) {
                if *node.op == READ_VARIABLE {
                    is_batched[node.output().index()] = true;
                    return Ok(vec![rng.bits(&[size, 2])]);
                } else if *node.op == ASSIGN && batched[1] {
                    return Ok(Vec::new());
                }
            }
            let changes_outside =
                *node.op != READ_VARIABLE && inputs.iter().any(|x| Variable::from_handle(x).is_some());
            let is_local = *node.op == NEW_VARIABLE || self.is_on_local_variable(node);
            if !batched.contains(&true) && (is_local || !changes_outside) {
                return node.as_called(|| node.replay(inputs));
            }
            if (is_local || changes_outside) && *node.op != NEXT_STREAM {
                let name = self.name_of(node);
                return Err(error!(
                    FailedPrecondition,
                    "{name} sets a variable, which `vmap` cannot do for each example"
                ));
            }
            node.outputs().for_each(|value| is_batched[value.index()] = true);
            let inputs =
                inputs.iter_mut().map(|x| std::mem::replace(x, Tensor::absent().into()).into_owned()).collect();
            node.as_called(|| Batch { graph: self, node, inputs, batched, size }.run())
        })?;
        let full = |(result, value): (Tensor, &super::Value)| {
            if is_batched[value.index()] { result } else { repeated(&result, size) }
        };
        Ok(results.into_iter().zip(&self.outputs).map(full).collect())
    }

    /// A scalar in main memory may join an op on any device, and so may a batch of them.
    fn gather_scalars_on_device(&self, node: &Node, inputs: &mut [Input]) {
        let Some(device) = inputs.iter().find_map(|input| owner(input)).filter(|_| !node.op.is_portable()) else {
            return;
        };
        for (input, &value) in inputs.iter_mut().zip(&node.inputs) {
            if input.rank() == 1 && self.spec_of(value).rank() == 0 {
                *input = Input::Owned(Tensor::clone(input).placed_on(Some(device.clone())));
            }
        }
    }
}

fn repeated(tensor: &Tensor, size: usize) -> Tensor {
    tensor.broadcast_to([&[size], tensor.shape()].concat())
}

impl Batch<'_> {
    fn run(mut self) -> Result<Vec<Tensor>> {
        if *self.node.op == control::SCAN {
            return self.scan();
        }
        match rules::apply(self.graph, self.node, &mut self.inputs, &mut self.batched, self.size)? {
            Some(outputs) => Ok(outputs),
            None => self.looped(),
        }
    }

    /// Runs the node on each example in turn, which is right for any op.
    fn looped(self) -> Result<Vec<Tensor>> {
        let mut xs: Vec<_> = self.inputs.iter().zip(&self.batched).filter(|it| *it.1).map(|it| it.0.clone()).collect();
        if xs.is_empty() {
            xs.push(Tensor::zeros([self.size], DType::U8));
        }
        scan_tensors(Vec::new(), xs, false, self.node.line, &mut |slices| {
            let mut slices = slices.into_iter();
            let example = |(input, batched): (&Tensor, &bool)| {
                batched.then(|| slices.next()).flatten().unwrap_or_else(|| input.clone())
            };
            let mut inputs: Vec<_> = self.inputs.iter().zip(&self.batched).map(example).map(Input::Owned).collect();
            let mut outputs = self.node.replay(&mut inputs)?;
            outputs.truncate(self.node.outputs.len());
            Ok(outputs)
        })
    }

    /// A scan whose body is batched, unless that sets variables of its own, as it does to draw.
    fn scan(mut self) -> Result<Vec<Tensor>> {
        let control::ScanForm { carried, scanned, reverse, history } = control::ScanForm::of(&self.node.attrs);
        let body = control::body(&self.node.attrs, "body")?.graph();
        if body.nodes.iter().any(|node| *node.op != READ_VARIABLE && body.is_on_local_variable(node)) {
            return self.looped();
        }
        (0..carried).for_each(|index| self.give_batch_axis(index));
        let mut xs = self.inputs[carried..carried + scanned].to_vec();
        xs.iter_mut().zip(&self.batched[carried..]).filter(|it| *it.1).for_each(|(x, _)| *x = x.transpose(0, 1));
        let mut outputs = scan_tensors(self.inputs[..carried].to_vec(), xs, reverse, self.node.line, &mut |step| {
            let before = step[..if history { carried } else { 0 }].to_vec();
            let arguments = [&step[..], &self.inputs[carried + scanned..]].concat();
            Ok([body.run_batched(arguments, &self.batched, self.size)?, before].concat())
        })?;
        outputs[carried..].iter_mut().for_each(|stacked| *stacked = stacked.transpose(0, 1));
        Ok(outputs)
    }

    fn give_batch_axis(&mut self, index: usize) {
        if !std::mem::replace(&mut self.batched[index], true) {
            let device = self.inputs.iter().find_map(owner);
            self.inputs[index] = repeated(&self.inputs[index].clone().placed_on(device), self.size);
        }
    }
}
