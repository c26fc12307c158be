//! Jacobians and Hessians that are mostly zeros, in far fewer passes than they have rows.
//!
//! Rows that share no column are found in one reverse pass, and columns that share no row in one forward pass. A
//! [`Pattern`] says where the entries may be, and groups them so.
//!
//! ```
//! use gradtape::prelude::*;
//! use gradtape::sparse::{self, Pattern};
//!
//! let (x, pattern) = (Tensor::new([1.0, 2.0, 3.0, 4.0]), Pattern::banded([3, 4], 0, 1)?);
//! let jacobian = sparse::jacobian(&x, &pattern, |x| x.square().diff(0))?;
//! let (row_starts, columns, values) = jacobian.to_csr::<f64>();
//! assert_eq!((row_starts, columns), (vec![0, 2, 4, 6], vec![0, 1, 1, 2, 2, 3]));
//! assert_eq!((values, pattern.passes()), (vec![-2.0, 4.0, -4.0, 6.0, -6.0, 8.0], 2));
//! # Ok::<(), gradtape::Error>(())
//! ```

mod colouring;
mod matrix;
mod pattern;

use self::colouring::Direction;
pub use self::matrix::Matrix;
pub use self::pattern::Pattern;
use crate::calculus::{grad, jvp, probe, vjp};
use crate::eager::context::Stage;
use crate::eager::no_grad;
use crate::error::{Fallible, Result, ensure};
use crate::tensor::{DType, Tensor};

/// The Jacobian of `function` at a point, with a row for each element of the result and a column for each of the
/// argument, both in row-major order. Its values have derivatives.
///
/// The closure runs once for all the reverse passes, and once for each forward one, so it must give the same each time.
///
/// An entry that the pattern lacks may be added to one that it has. That is an error wherever the passes show it, and
/// a [verified](Pattern::verified) pattern makes sure that they do.
///
/// # Errors
/// As for [`grad`] and [`jvp`], and `InvalidArgument` if the pattern has another shape or is seen to lack an entry.
#[track_caller]
pub fn jacobian<Y: Fallible<Tensor>>(
    at: &Tensor,
    pattern: &Pattern,
    mut function: impl FnMut(&Tensor) -> Y,
) -> Result<Matrix> {
    entries(at, pattern, false, &mut |x| function(x).into_result())
}

/// The Hessian of `function` at a point, in the manner of [`jacobian`]. A result that is not a scalar stands for its
/// sum. The closure runs once.
///
/// # Errors
/// As for [`jacobian`], and `InvalidArgument` unless the pattern is [symmetric](Pattern::symmetric).
#[track_caller]
pub fn hessian<Y: Fallible<Tensor>>(
    at: &Tensor,
    pattern: &Pattern,
    mut function: impl FnMut(&Tensor) -> Y,
) -> Result<Matrix> {
    ensure!(pattern.plan().is_symmetric, "the pattern of a Hessian must have both triangles: use `Pattern::symmetric`");
    entries(at, pattern, true, &mut |x| grad(x, |x| function(x).into_result()))
}

/// Where the matrix `is_symmetric`, a reverse pass serves for a forward one.
#[track_caller]
fn entries(
    at: &Tensor,
    pattern: &Pattern,
    is_symmetric: bool,
    function: &mut dyn FnMut(&Tensor) -> Result<Tensor>,
) -> Result<Matrix> {
    let (plan, [rows, columns], line) = (pattern.plan(), pattern.shape(), std::panic::Location::caller());
    ensure!(at.dtype().is_float(), "the argument must hold real floats, but is {}", at.spec());
    ensure!(at.numel() == columns, "the pattern has {columns} columns, but the argument is {}", at.spec());
    let mut flat = |x: &Tensor| {
        let y = function(&x.reshape(at.shape()))?;
        ensure!(
            y.numel() == rows && y.dtype().is_float(),
            "the pattern has {rows} rows of floats, but the result is {}",
            y.spec()
        );
        Ok(y.cast(at.dtype()).reshape(-1))
    };
    let (x, mut recorded, mut parts, mut strays) = (at.reshape(-1), None, Vec::new(), Vec::new());
    if is_symmetric || pattern.is_verified || plan.passes.last().is_none_or(|pass| pass.direction == Direction::Reverse)
    {
        recorded = Some(vjp(&x, &mut flat)?.1);
    }
    let pull = |seed: Tensor| recorded.as_ref().expect("there is a tape for any reverse pass").apply(seed);
    let marks = |len: usize, places: &Tensor| {
        Tensor::zeros([len], at.dtype()).placed_like(at).scatter_add(places.clone().placed_like(at), 1.0, 0)
    };
    for pass in &plan.passes {
        let sums = match pass.direction {
            Direction::Forward if !is_symmetric => jvp(&x, marks(columns, &pass.members), &mut flat)?.1,
            Direction::Forward | Direction::Reverse => pull(marks(rows, &pass.members))?,
        };
        parts.push(sums.take(pass.sources.clone().placed_like(at), 0));
        let mut claims = marks(sums.numel(), &pass.sources);
        if pass.direction == Direction::Forward {
            claims += marks(rows, &plan.reversed_rows);
        }
        strays.push(no_grad(|| largest(&claims.eq(0.0).select(&sums, 0.0))));
    }
    let values = if parts.is_empty() { at.reshape(-1).at(..0) } else { Tensor::concat(&parts, 0) };
    let matrix = Matrix { values: values.take(plan.order.clone().placed_like(at), 0), pattern: pattern.clone() };
    let _line = Stage::at(line).enter();
    no_grad(|| {
        if pattern.is_verified {
            let seed = probe(&Tensor::zeros([rows], at.dtype()).placed_like(at));
            strays.push(largest(&(matrix.transposed_times(&seed) - pull(seed)?)));
        }
        check_strays(&strays, &matrix.values)
    })?;
    Ok(matrix)
}

/// The largest finite magnitude, or 0.
fn largest(vector: &Tensor) -> Tensor {
    vector.is_finite().select(vector.abs(), 0.0).pad([[0, 1]], 0.0).max(0)
}

/// Fails if something that should be zero is more than rounding could have left, beside the `values`.
fn check_strays(strays: &[Tensor], values: &Tensor) -> Result<()> {
    let Some(stray) = strays.iter().cloned().reduce(|a, b| a.maximum(b)) else { return Ok(()) };
    let noise = match values.dtype() {
        DType::F64 => 1e-9,
        DType::F32 => 1e-3,
        _ => 0.1,
    };
    stray.require(stray.le(largest(values) * noise), "the pattern lacks an entry: all outside it must be 0").map(drop)
}
