//! Conjugate gradients and GMRES. They loop by `while_loop` on tensors of fixed shapes, so they can be traced.

use super::solver::Product;
use crate::error::Result;
use crate::function::while_loop;
use crate::ops::linalg::Triangle;
use crate::tensor::Tensor;

/// A round that leaves more of the residual than this has stalled.
const STALL: f64 = 0.999;

/// From a residual and the count of steps so far, to a correction and the new count.
type Round<'a> = &'a dyn Fn(Tensor, Tensor) -> Result<[Tensor; 2]>;

/// A system on vectors, whose right-hand side has a norm of 1 or 0.
pub(super) struct Krylov<'a> {
    pub(super) product: &'a Product<'a>,
    /// The norm of a residual that is small enough.
    pub(super) aim: f64,
    pub(super) max_steps: usize,
}

impl Krylov<'_> {
    fn goes_on(&self, residual: &Tensor, steps: &Tensor) -> Tensor {
        residual.gt(self.aim).logical_and(steps.lt(self.max_steps))
    }

    /// A round's own estimate of the residual drifts, so each starts from the true one.
    fn in_rounds(&self, b: &Tensor, round: Round) -> Result<Tensor> {
        let size = b.norm(2.0, 0);
        let [x, ..] = while_loop(
            [b.zeros_like(), b.clone(), &size * 2.0, size, Tensor::new(0i64)],
            |[_, _, before, size, steps]| self.goes_on(size, steps).logical_and(size.lt(before * STALL)),
            |[x, residual, _, before, steps]| -> Result<_> {
                let [correction, steps] = round(residual, steps)?;
                let x = x + correction;
                let residual = b - (self.product)(&x)?;
                let size = residual.norm(2.0, 0);
                Ok([x, residual, before, size, steps])
            },
        )?;
        Ok(x)
    }

    pub(super) fn conjugate_gradients(&self, b: &Tensor) -> Result<Tensor> {
        self.in_rounds(b, &|residual, steps| {
            let [x, .., steps] = while_loop(
                [residual.zeros_like(), residual.clone(), residual.clone(), residual.dot(&residual), steps],
                |[.., square, steps]| self.goes_on(&square.sqrt(), steps),
                |[x, residual, direction, before, steps]| -> Result<_> {
                    let image = (self.product)(&direction)?;
                    let length = &before / direction.dot(&image);
                    let residual = residual - image * &length;
                    let square = residual.dot(&residual);
                    let next = &direction * (&square / before) + &residual;
                    Ok([x + direction * length, residual, next, square, steps + 1])
                },
            )?;
            Ok([x, steps])
        })
    }

    /// The rows of `basis` are orthonormal, and zero until they are found. `turns` is the product of the rotations
    /// that make the system's Hessenberg matrix upper triangular, and the rows of `triangle` are its columns then.
    pub(super) fn gmres(&self, b: &Tensor, restart: usize) -> Result<Tensor> {
        let (places, identity) = (b.positions(restart + 1), Tensor::eye(restart + 1, b.dtype()).placed_like(b));
        let with_row = |matrix: Tensor, is_row: &Tensor, row: &Tensor| is_row.unsqueeze(1).select(row, matrix);
        self.in_rounds(b, &|residual, earlier| {
            let size = residual.norm(2.0, 0);
            let first = residual / &size;
            let basis = places.eq(0).unsqueeze(1).select(&first, 0.0);
            let [basis, _, turns, triangle, _, step] = while_loop(
                [basis, first, identity.clone(), identity.clone(), size.clone(), Tensor::new(0i64)],
                |[.., left, step]| self.goes_on(left, &(step + &earlier)).logical_and(step.lt(restart)),
                |[basis, latest, turns, triangle, left, step]| -> Result<_> {
                    let (rest, column) = orthogonalised((self.product)(&latest)?, &basis);
                    let (below, column) = (rest.norm(2.0, 0), turns.matmul(column));
                    let (is_this, is_next) = (places.eq(&step), places.eq(&step + 1));
                    let diagonal = is_this.select(&column, 0.0).sum(0);
                    let radius = or_one(diagonal.hypot(&below));
                    let (cos, sin) = (diagonal / &radius, &below / &radius);
                    let (this, next) = (is_this.cast(b.dtype()).matmul(&turns), is_next.cast(b.dtype()));
                    let turns = with_row(turns, &is_this, &(&cos * &this + &sin * &next));
                    let turns = with_row(turns, &is_next, &(cos * next - &sin * this));
                    let triangle = with_row(triangle, &is_this, &is_this.select(radius, column));
                    let latest = rest / or_one(below);
                    Ok([with_row(basis, &is_next, &latest), latest, turns, triangle, left * sin, step + 1])
                },
            )?;
            let target = places.lt(&step).select(turns.at((.., 0)) * size, 0.0);
            Ok([triangle.t().solve_triangular(target, Triangle::Upper)?.matmul(basis), step + earlier])
        })
    }
}

/// What is left of a vector outside a basis, and its coordinates within. The second pass mends the first's rounding.
fn orthogonalised(vector: Tensor, basis: &Tensor) -> (Tensor, Tensor) {
    let coordinates = basis.matmul(&vector);
    let rest = vector - coordinates.matmul(basis);
    let correction = basis.matmul(&rest);
    (rest - correction.matmul(basis), coordinates + correction)
}

fn or_one(divisor: Tensor) -> Tensor {
    divisor.eq(0.0).select(1.0, divisor)
}
