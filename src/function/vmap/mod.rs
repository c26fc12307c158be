//! Turns the trace of one example into ops on a whole batch. The batch is the first axis of every tensor that has it.

mod control;
mod lanes;
pub(super) mod map;
mod rules;

use std::panic::Location;

use self::map::{Example, map_tensors};
use super::skeleton::{Skeleton, put_together, take_apart};
use super::tensors::{Returned, Tensors};
use super::tracer::Body;
use crate::eager::autocast;
use crate::error::Result;
use crate::tensor::{Convert, Spec, Tensor, with_element};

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
    let mode = autocast::suspend();
    let body: Body =
        &mut |example| take_apart(mode.resume(|| body(slices.fill(&mut example.into_iter()))), &mut skeleton);
    let results = map_tensors(xs, Location::caller(), body)?;
    Ok(put_together(skeleton, results))
}

/// Applies `body` to each tensor that is like `like`, with a single 1 among zeros, and stacks the results. It works on
/// as many at a time as [`CHUNK_BYTES`] allows.
#[track_caller]
pub(crate) fn for_each_unit(like: &Tensor, body: Body) -> Result<Vec<Tensor>> {
    let example = Example::trace(vec![like.spec().clone()], Location::caller(), body)?;
    let (graph, mut bytes) = (&example.trace.graph, like.spec().byte_size()?);
    let varies = graph.spread(&[true], &|_, any| any);
    for node in graph.nodes.iter().filter(|node| node.outputs().any(|value| varies[value.index()])) {
        bytes += graph.output_specs_of(node).iter().map(Spec::byte_size).sum::<Result<usize>>()?;
    }
    let (count, chunk) = (like.numel(), (CHUNK_BYTES / bytes.max(1)).max(1));
    let mut parts = vec![Vec::new(); graph.outputs.len()];
    for start in (0..count).step_by(chunk) {
        let size = chunk.min(count - start);
        let units = with_element!(like.dtype(), any T => Tensor::build::<T>(&[&[size], like.shape()].concat(), |units| {
            units.fill(T::default());
            units[start..].iter_mut().step_by(count + 1).for_each(|one| *one = T::from_integer(1));
        }));
        let results = example.map(vec![units?.placed_like(like)])?;
        parts.iter_mut().zip(results).for_each(|(parts, result)| parts.push(result));
    }
    Ok(parts.into_iter().map(|mut it| if it.len() == 1 { it.remove(0) } else { Tensor::concat(&it, 0) }).collect())
}
