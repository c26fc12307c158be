//! Whole Jacobians and Hessians.

use super::arguments::{Arguments, Evaluation};
use super::products::{Recording, shaped_like};
use crate::eager::context::Stage;
use crate::eager::observers::Audience;
use crate::eager::{Op, autocast};
use crate::error::{Result, ensure};
use crate::function::for_each_unit;
use crate::tape::{OrNone, OrZeros, Seeded, Transpose};
use crate::tensor::{DType, Tensor};

/// The Jacobian of `function` at a point: for each argument, a tensor with the result's axes and then the argument's.
///
/// The closure runs once. Then comes a reverse pass for each element of the result or, if there are fewer, a forward
/// pass for each element of the arguments. The passes are [vectorised](crate::function::vmap), in chunks of bounded memory.
///
/// ```
/// use gradtape::prelude::*;
///
/// let j = jacobian(&Tensor::new([2.0, 3.0]), |x| x * x.sum(..))?;
/// assert_eq!(j, Tensor::new([[7.0, 2.0], [3.0, 8.0]]));
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// As for [`grad`](super::grad).
#[track_caller]
pub fn jacobian<A: Arguments, R: Evaluation<Output = Tensor>>(
    at: A,
    function: impl FnOnce(A::Lent<'_>) -> R,
) -> Result<R::With<A::Gradient>> {
    let recording = Recording::start(&at);
    let (value, auxiliary) = function(recording.lend(&at)).split()?;
    recording.tape.stop();
    let _as_recorded = autocast::suspend();
    // A gradient function that is not linear has no transpose, but reverse mode can still use it.
    let is_tall = value.numel() > recording.watched.iter().map(Tensor::numel).sum() && value.dtype().is_float();
    let is_tall = is_tall && recording.watched.iter().all(|x| x.dtype().is_real());
    // On a parallel device the two differ: forward mode keeps the replicas apart, and reverse mode adds them up.
    let blocks = match (is_tall && value.device().components().is_none()).then(|| by_columns(&recording, &value)) {
        Some(Ok(blocks)) => blocks,
        _ => by_rows(&recording, &value)?,
    };
    Ok(R::join(shaped_like(&at, blocks), auxiliary))
}

/// The second derivatives of `function` at a point. A result that is not a scalar stands for its sum.
///
/// For one tensor it is a tensor with the argument's axes twice. For several, `h[i][j]` is the block for arguments `i`
/// and `j`, and for a module `h["weight"]["bias"]`.
///
/// ```
/// use gradtape::prelude::*;
///
/// let h = hessian(&Tensor::new([1.0, 2.0]), |x| x.pow(3.0).sum(..))?;
/// assert_eq!(h, Tensor::new([[6.0, 0.0], [0.0, 12.0]]));
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// As for [`grad`](super::grad).
#[track_caller]
pub fn hessian<A: Arguments, R: Evaluation<Output = Tensor>>(
    at: A,
    function: impl FnOnce(A::Lent<'_>) -> R,
) -> Result<R::With<A::Each<A::Gradient>>> {
    let recording = Recording::start(&at);
    let (value, auxiliary) = function(recording.lend(&at)).split()?;
    let gradients = recording.tape.gradient_retained(&value, OrZeros(&recording.watched))?;
    recording.tape.stop();
    let rows: Result<Vec<_>> = gradients.iter().map(|gradient| by_rows(&recording, gradient)).collect();
    let mut rows = rows?.into_iter();
    let blocks = at.each(&mut || shaped_like(&at, rows.next().expect("there is a row for each argument")));
    Ok(R::join(blocks, auxiliary))
}

/// The Jacobian of `output` for each watched tensor, by reverse mode.
fn by_rows(recording: &Recording, output: &Tensor) -> Result<Vec<Tensor>> {
    ensure!(
        output.dtype().is_real(),
        "no one matrix holds the derivatives of {}: differentiate its real and imaginary parts, or use `jvp` or `vjp`",
        output.spec()
    );
    let Recording { tape, watched } = recording;
    let rows =
        stacked(recording, output, watched, &|unit| tape.gradient_retained(Seeded(output, unit), OrZeros(watched)))?;
    Ok(rows.iter().zip(watched).map(|(rows, input)| rows.reshape([output.shape(), input.shape()].concat())).collect())
}

/// The same by forward mode, over the linear function that the tape's backward pass is.
fn by_columns(recording: &Recording, output: &Tensor) -> Result<Vec<Tensor>> {
    let Recording { tape, watched } = recording;
    let pull_back = |seeds: &[Tensor]| tape.gradient_retained(Seeded(output, &seeds[0]), OrNone(watched));
    let transpose = Transpose::of([output].into_iter(), pull_back)?;
    transpose.apply(&watched.iter().map(|x| Some(Tensor::repeated(1.0, x.spec()))).collect::<Vec<_>>())?;
    transpose.trust();

    let mut blocks = Vec::new();
    for (position, input) in watched.iter().enumerate() {
        let columns = stacked(recording, input, std::slice::from_ref(output), &|unit| {
            let tangents: Vec<_> = (0..watched.len()).map(|index| (index == position).then(|| unit.clone())).collect();
            Ok(vec![transpose.apply(&tangents)?.remove(0).unwrap_or_else(|| output.zeros_like())])
        })?;
        let block = columns[0].reshape((input.numel(), output.numel())).t();
        blocks.push(block.reshape([output.shape(), input.shape()].concat()).into_dtype(input.dtype()));
    }
    Ok(blocks)
}

/// What `pass` gives for each unit tensor like `like`, stacked. Its results are like `results`.
fn stacked(
    recording: &Recording,
    like: &Tensor,
    results: &[Tensor],
    pass: &dyn Fn(&Tensor) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let _in_place = Stage::current().following_inputs().enter();
    // A gradient function of the user's, which a branch or a loop may hold, may read values, and so cannot be traced.
    // A guard must see each pass to blame it.
    let is_all_ours = |op: &Op| op.is_built_in() && (op.facts.crossing.is_some() || !op.holds_rust_values());
    // A trace would not know that its argument is on a parallel device, whose copies have gradients of their own.
    let is_worth_it = like.numel() > 2 && like.device().components().is_none();
    if is_worth_it && recording.tape.holds_only(is_all_ours) && Audience::with_checkers().is_none() {
        return for_each_unit(like, &mut |unit| pass(&unit[0]));
    }
    let passes = (0..like.numel()).map(|index| pass(&unit(like, index)?)).collect::<Result<Vec<_>>>()?;
    let stack = |(index, result): (usize, &Tensor)| match passes.iter().map(|pass| &pass[index]).collect::<Vec<_>>() {
        parts if parts.is_empty() => Tensor::zeros([0], result.dtype()),
        parts => Tensor::stack(&parts, 0),
    };
    Ok(results.iter().enumerate().map(stack).collect())
}

/// Zeros, with a one at a row-major position.
fn unit(like: &Tensor, index: usize) -> Result<Tensor> {
    let values = Tensor::build(like.shape(), |out| (0..).zip(out).for_each(|(at, out)| *out = at == index))?;
    Ok(values.converted(like.dtype())?.placed_like(like))
}

/// Numbers like `like` with no pattern, so that only by chance does a matrix that is not zero take them to zero.
pub(crate) fn probe(like: &Tensor) -> Tensor {
    let places = like.positions(like.numel()).cast(DType::F64);
    (places.square() * 0.618_033_988_749_895).cos().cast(like.dtype()).reshape(like.shape())
}
