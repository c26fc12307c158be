//! Derivatives of a solution, from the equation that it satisfies and not from the steps that found it.
//!
//! | for | use |
//! |---|---|
//! | the `x` at which `f(x)` is 0, or at which a gradient is | [`root`] |
//! | the `x` that `f(x)` gives back | [`fixed_point`] |
//! | a linear system whose matrix is known only by its products | [`linear_solve`] |
//!
//! Each has derivatives of every order in both modes, by all the tracked tensors and variables that the equation
//! captures. They cost one linear solve or a few, and no step of any solver is kept. The equation is traced, so it may
//! not read values, and it may not assign a variable or draw from an outside generator.

mod derivatives;
mod krylov;
mod solver;

use std::panic::Location;

use self::derivatives::{Map, System};
pub use self::solver::{LinearMap, Solver};
use crate::eager::no_grad;
use crate::error::{Fallible, Result, ensure};
use crate::function::Function;
use crate::state::Variable;
use crate::tensor::{DType, Tensor};

/// What `find` returns, differentiated as the `x` at which `equation(x)`, a tensor like `x`, is 0.
///
/// No tape sees `find`, which may work on tensors or on plain numbers. `solver` solves the linear systems of the
/// derivatives, whose matrix is the equation's Jacobian.
///
/// ```
/// use gradtape::implicit::{Solver, root};
/// use gradtape::prelude::*;
///
/// let cube_root = |a: &Tensor| root(|| Tensor::new(a.item::<f64>().cbrt()), |x| x.powi(3) - a, &Solver::gmres());
/// let slope = grad(&Tensor::new(8.0), cube_root)?;
/// assert!((slope.item::<f64>() - 1.0 / 12.0).abs() < 1e-15);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// The closures', and `InvalidArgument` unless `x` is f32 or f64 and satisfies the equation to within the solver's
/// [`slack`](Solver::slack). A derivative fails if its linear solve does.
#[track_caller]
pub fn root<X: Fallible<Tensor>, Y: Fallible<Tensor>>(
    find: impl FnOnce() -> X,
    mut equation: impl FnMut(&Tensor) -> Y,
    solver: &Solver,
) -> Result<Tensor> {
    let x = no_grad(|| find().into_result())?;
    let (system, captured) = system_of(Map::Jacobian, &x, &mut |x| equation(x).into_result(), solver)?;
    system.root(&x, &captured)
}

/// What `find` returns, differentiated as the `x` that `step(x)` gives back. It is otherwise like [`root`].
///
/// ```
/// use gradtape::implicit::{Solver, fixed_point};
/// use gradtape::prelude::*;
///
/// let slope = grad(&Tensor::new(0.5), |a| {
///     let step = |x: &Tensor| a * x + 1.0;
///     fixed_point(|| (0..100).fold(Tensor::new(0.0), |x, _| step(&x)), step, &Solver::gmres())
/// })?;
/// assert!((slope.item::<f64>() - 4.0).abs() < 1e-12);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// As for [`root`].
#[track_caller]
pub fn fixed_point<X: Fallible<Tensor>, Y: Fallible<Tensor>>(
    find: impl FnOnce() -> X,
    mut step: impl FnMut(&Tensor) -> Y,
    solver: &Solver,
) -> Result<Tensor> {
    root(find, |x| -> Result<Tensor> { Ok(x - like(x, step(x).into_result()?)?) }, solver)
}

/// The `x` for which `product(x)` is `b`, where `product` is linear and keeps the shape.
///
/// ```
/// use gradtape::implicit::{Solver, linear_solve};
/// use gradtape::prelude::*;
///
/// let (diagonal, b) = (Tensor::new([1.0, 3.0]), Tensor::new([4.0, 6.0]));
/// let x = linear_solve(|v| &diagonal * v + v.sum(..), &b, &Solver::conjugate_gradients())?;
/// assert!((x - Tensor::new([10.0, 8.0]) / 7.0).norm(2.0, ..).item::<f64>() < 1e-14);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// The closure's, and `InvalidArgument` unless `b` is f32 or f64 and the solver converges.
#[track_caller]
pub fn linear_solve<Y: Fallible<Tensor>>(
    mut product: impl FnMut(&Tensor) -> Y,
    b: &Tensor,
    solver: &Solver,
) -> Result<Tensor> {
    let (system, captured) = system_of(Map::Linear, b, &mut |x| product(x).into_result(), solver)?;
    system.solve(b, &captured)
}

/// Traces a closure of tensors like `x`, and gives what it captured.
#[track_caller]
fn system_of(
    map: Map,
    x: &Tensor,
    closure: &mut dyn FnMut(&Tensor) -> Result<Tensor>,
    solver: &Solver,
) -> Result<(System, Vec<Tensor>)> {
    let line = Location::caller();
    ensure!(
        matches!(x.dtype(), DType::F32 | DType::F64),
        "the unknown, at {line}, must be f32 or f64, but is {}",
        x.spec()
    );
    solver.check()?;
    let body = &mut |x: Vec<Tensor>| Ok(vec![like(&x[0], closure(&x[0])?)?]);
    let (function, captured) = Function::closed_over(x.spec(), line, body)?;
    ensure!(
        captured.iter().all(|it| Variable::from_handle(it).is_none()),
        "the equation at {line} changes a variable or draws from a generator, so it would differ at each use"
    );
    Ok((System { function, map, is_transposed: false, solver: solver.clone(), line }, captured))
}

fn like(x: &Tensor, y: Tensor) -> Result<Tensor> {
    ensure!(x.spec() == y.spec(), "the unknown is {}, but the closure gives {}", x.spec(), y.spec());
    Ok(y)
}
