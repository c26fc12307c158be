//! Derivatives of solutions, against those of a dense solve or a closed form.

use gradtape::Result;
use gradtape::function::while_loop;
use gradtape::implicit::{LinearMap, Solver, fixed_point, linear_solve, root};
use gradtape::prelude::*;

use crate::{assert_near, assert_says};

/// Builds the matrix, and solves for it directly.
fn dense(matrix: &LinearMap, b: &Tensor) -> Result<Tensor> {
    let columns: Result<Vec<_>> =
        Tensor::eye(b.numel(), b.dtype()).unstack(0).iter().map(|it| matrix.apply(it)).collect();
    Tensor::stack(&columns?, 1).solve(b)
}

/// The value, both first derivatives, and the second in all four orders of the two modes.
fn derivatives(at: &Tensor, function: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    let direction = Rng::new(9).normal(at.shape(), at.dtype());
    let f = |x: &Tensor| -> Result<Tensor> { Ok(function(x)?.sin().sum(..)) };
    let reverse = |x: &Tensor| -> Result<Tensor> { Ok(grad(x, f)? * &direction) };
    let forward = |x: &Tensor| -> Result<Tensor> { Ok(jvp(x, &direction, f)?.1) };
    let (of_reverse, of_forward) = (jvp(at, &direction, reverse)?, jvp(at, &direction, forward)?);
    Ok(vec![
        function(at)?,
        of_reverse.0,
        of_reverse.1,
        of_forward.0,
        of_forward.1,
        grad(at, reverse)?,
        grad(at, forward)?,
    ])
}

#[track_caller]
fn assert_same_derivatives(
    at: &Tensor,
    got: &dyn Fn(&Tensor) -> Result<Tensor>,
    want: &dyn Fn(&Tensor) -> Result<Tensor>,
) {
    for (got, want) in derivatives(at, got).unwrap().iter().zip(derivatives(at, want).unwrap()) {
        assert_near(got, &want, 1e-10);
    }
}

/// A matrix, with a right-hand side as its last row.
fn system(size: usize) -> Tensor {
    Rng::new(0).normal([size + 1, size], DType::F64) + Tensor::eye(size + 1, DType::F64).at((.., ..size)) * 5.0
}

#[test]
fn a_linear_solve_has_the_derivatives_of_a_dense_one() {
    for solver in [Solver::gmres(), Solver::gmres().restart(3), Solver::custom(dense)] {
        let implicit = |p: &Tensor| linear_solve(|v| p.at(..4).matmul(v), &p.at(4), &solver);
        assert_same_derivatives(&system(4), &implicit, &|p| p.at(..4).solve(p.at(4)));
    }
    let square = |p: &Tensor| p.at(..4).matmul(p.at(..4).t());
    let implicit = |p: &Tensor| linear_solve(|v| square(p).matmul(v), &p.at(4), &Solver::conjugate_gradients());
    assert_same_derivatives(&system(4), &implicit, &|p| square(p).solve(p.at(4)));
}

#[test]
fn a_root_and_a_fixed_point_have_the_derivatives_of_their_closed_forms() {
    let exact = |p: &Tensor| -> Result<Tensor> { Ok(p.at(..3).solve(p.at(3))?.asinh()) };
    let as_numbers = |p: &Tensor| Tensor::from_vec(exact(p)?.to_vec::<f64>(), [3]);
    let equation = |p: &Tensor, x: &Tensor| p.at(..3).matmul(x.sinh()) - p.at(3);
    assert_same_derivatives(&system(3), &|p| root(|| as_numbers(p), |x| equation(p, x), &Solver::gmres()), &exact);
    let settled = |p: &Tensor| fixed_point(|| as_numbers(p), |x| x - equation(p, x) * 0.1, &Solver::custom(dense));
    assert_same_derivatives(&system(3), &settled, &exact);
}

fn square_root(a: &Tensor) -> Result<Tensor> {
    let newton = || while_loop(a.clone(), |x| (x.square() - a).abs().max(..).gt(1e-14), |x| (a / &x + x) * 0.5);
    root(newton, |x| x.square() - a, &Solver::gmres())
}

#[test]
fn there_is_a_third_order_and_roots_nest() -> Result<()> {
    let third = grad(&Tensor::new(4.0), |a| grad(a, |a| grad(a, square_root)))?;
    assert_near(&third, &Tensor::new(3.0 / 256.0), 1e-12);
    let nested = |a: &Tensor| root(|| a.square(), |x| -> Result<Tensor> { Ok(square_root(x)? - a) }, &Solver::gmres());
    assert_near(&hessian(&Tensor::new(1.5), nested)?, &Tensor::new(2.0), 1e-10);
    Ok(())
}

#[test]
fn a_minimum_is_the_root_of_a_gradient_and_may_read_variables() -> Result<()> {
    let (decay, y) = (Variable::new(Tensor::new(1.0)), Tensor::new([2.0, 4.0]));
    let objective = |w: &Tensor| ((w - &y).square() + w.square() * &decay).sum(..);
    let tape = GradientTape::new();
    let best = root(|| &y / (&decay + 1.0), |w| grad(w, objective), &Solver::conjugate_gradients())?;
    assert!(tape.records().len() < 5);
    assert_near(&tape.gradient(&best, &decay)?, &Tensor::new(-1.5), 1e-12);
    Ok(())
}

#[test]
fn it_can_be_traced_mapped_and_transposed() -> Result<()> {
    let a = Tensor::new([4.0, 9.0, 0.25]);
    let slopes = 0.5 / a.sqrt();
    let (inside, outside) = (function(|[a]| grad(a, square_root)), function(|[a]| square_root(a)));
    assert_near(&inside.call([&a])?, &slopes, 1e-12);
    assert_near(&inside.trace([&a])?.decomposed()?.call(&[&a])?[0], &slopes, 1e-12);
    assert_near(&grad(&a, |a| outside.call([a]))?, &slopes, 1e-12);
    assert_near(&vmap(a.clone(), |a| grad(&a, square_root))?, &slopes, 1e-12);
    assert_near(&grad(&a, |a| vmap(a.clone(), |a| square_root(&a)))?, &slopes, 1e-12);
    assert_near(&jacobian(&a, |a| square_root(a).map(|x| x.tile([2])))?, &slopes.diag_embed(0).tile([2, 1]), 1e-12);
    assert_near(&with_strong_zeros(|| grad(&a, |a| recompute(|| square_root(a))))?, &slopes, 1e-12);
    Ok(())
}

#[test]
fn the_scale_and_the_shape_of_the_right_hand_side_do_not_matter() -> Result<()> {
    let (matrix, b) = (system(6).at(..6), Rng::new(1).normal([6, 2], DType::F64));
    let solve = |b: &Tensor| linear_solve(|v| matrix.cast(b.dtype()).matmul(v), b, &Solver::gmres());
    for scale in [1e-200, 1e200] {
        assert_near(&(solve(&(&b * scale))? / scale), &matrix.solve(&b)?, 1e-12);
    }
    assert_eq!(solve(&b.zeros_like())?, b.zeros_like());
    assert_near(&solve(&b.cast(DType::F32))?, &matrix.solve(&b)?.cast(DType::F32), 1e-5);
    Ok(())
}

#[test]
fn what_would_give_a_wrong_derivative_is_an_error() {
    let (b, gmres, gradients) = (Tensor::new([1.0, 2.0, 3.0]), Solver::gmres(), Solver::conjugate_gradients());
    let unsolved = [
        linear_solve(|v| v * &b, &b, &gmres.clone().max_steps(2)),
        linear_solve(|v| v * &b, &b, &gradients.clone().max_steps(2)),
        linear_solve(|v| v * (&b - 1.0), &b, &gmres),
        linear_solve(|v| v.roll(1, 0) - v * 0.1, &b, &gradients),
        linear_solve(|v| v + 1.0, &b, &Solver::custom(|_, b| b - 1.0)),
        grad(&Tensor::new(0.0), |a| root(|| Tensor::new(0.0), |x| x.square() - a, &gmres)),
    ];
    unsolved.into_iter().for_each(|result| assert_says(result.unwrap_err(), &["did not converge", file!()]));
    assert_says(root(|| b.clone(), |x| x.square() - &b, &gmres).unwrap_err(), &["does not satisfy its equation"]);
    assert_says(root(|| b.clone(), |x| x.sum(..), &gmres).unwrap_err(), &["f64[3]", "f64[]"]);
    assert_says(linear_solve(Tensor::clone, &b.cast(DType::F16), &gmres).unwrap_err(), &["f32 or f64"]);
    let rng = Rng::new(0);
    assert_says(linear_solve(|v| v.dropout(0.5, &rng), &b, &gmres).unwrap_err(), &["generator"]);
}
