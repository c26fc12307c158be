//! Inverses, and the solutions of linear systems.

use super::complex;
use super::factors::QR;
use super::matrices::{assert_each, for_each_matrix, in_f64, matrices, matrix_op, offsets, several, square};
use crate::eager::facts::Share::{Cut, Whole};
use crate::eager::facts::{Autocast, AxisMap, Linearity, Way};
use crate::eager::{AttrType, Attrs, Batch, Call, Op, Primitive, attrs, autocast, define_ops, run, try_run};
use crate::error::{Result, ensure};
use crate::kernels::linalg;
use crate::ops::batching::Batched;
use crate::ops::decomposing::is;
use crate::ops::{Operand, same_differentiable, same_float};
use crate::tensor::{DType, Spec, Tensor, layout};

define_ops!(
    pub(crate) static INVERSE: Op = matrix_op!("Inverse", square n => [[n, n]], |a, _| [linalg::inverse(a)?])
        .with_decomposition(|x, attrs| in_f64(&INVERSE, x, attrs, &[0.0], &|x| decompose_inverse(&x[0])))
        .also_on_complex();

    pub(crate) static SOLVE: Op = Op::new("Solve", 2..=2, infer_solve, |call| {
        for_each_matrix(call, &|it, _| Ok(vec![linalg::solve(it[0], it[1])?]))
    })
    .with_axes(AxisMap::Broadcasting(2))
    .with_batching(solve_batch)
    .linear(Linearity::In(1))
    .with_autocast(Autocast::Full)
    .with_decomposition(|x, attrs| in_f64(&SOLVE, x, attrs, &[0.0], &|x| decompose_solve(&x[0], &x[1])))
    .also_on_complex();

    pub(crate) static SOLVE_TRIANGULAR: Op = Op::new("SolveTriangular", 2..=2, infer_solve, |call| {
        for_each_matrix(call, &|it, attrs| Ok(vec![linalg::solve_triangular(it[0], it[1], attrs.bool("upper"))?]))
    })
    .with_attrs(&[("upper", AttrType::Bool)])
    .with_axes(AxisMap::Broadcasting(2))
    .with_batching(solve_batch)
    .linear(Linearity::In(1))
    .with_autocast(Autocast::Full)
    .with_decomposition(|x, attrs| {
        in_f64(&SOLVE_TRIANGULAR, x, attrs, &[0.0], &|x| decompose_triangular(&x[0], &x[1], attrs))
    })
    .also_on_complex();

    // The primitives, which never fail.
    pub(crate) static LU: Op =
        Op::new("Lu", 1..=1, infer_lu, lu).with_primitive(is!(Lu)).with_axes(AxisMap::Leading(2));

    pub(crate) static SUBSTITUTE: Op = Op::new("Substitute", 2..=2, infer_solve, |call| {
        for_each_matrix(call, &|it, attrs| Ok(vec![linalg::substituted(it[0], it[1], attrs.bool("upper"))]))
    })
    .with_attrs(&[("upper", AttrType::Bool)])
    .with_primitive(|_, attrs| Some(Primitive::SolveTriangular { upper: attrs.bool("upper") }))
    .with_axes(AxisMap::Broadcasting(2))
    .on_complex(complex::substitute);
);

/// Which half of a matrix holds its values, the diagonal included. The other half is not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    /// On and below the diagonal.
    Lower,
    /// On and above the diagonal.
    Upper,
}

/// Linear algebra works on the last two axes, and treats any others as a batch. Those functions that return a `Result`
/// give `InvalidArgument` for a wrong shape too, and name the first matrix of a batch that fails. All but `qr` and `lstsq`
/// take complex matrices too, for which a transpose below stands for the [`adjoint`](Self::adjoint).
impl Tensor {
    /// The inverse. To apply it to something, [`solve`](Self::solve) is faster and more accurate.
    ///
    /// # Errors
    /// If the matrix is singular, to within rounding.
    #[track_caller]
    pub fn inverse(&self) -> Result<Tensor> {
        try_run(&INVERSE, [self.into()], attrs!())
    }

    /// The `x` for which `self.matmul(x)` is `b`, a vector or a batch of matrices. Batches broadcast.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let a = Tensor::new([[2.0, 0.0], [1.0, 4.0]]);
    /// assert_eq!(a.solve(Tensor::new([2.0, 9.0]))?, Tensor::new([1.0, 2.0]));
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the matrix is singular, to within rounding.
    #[track_caller]
    pub fn solve(&self, b: impl Operand) -> Result<Tensor> {
        self.solve_by(&SOLVE, &b.into_input(self.dtype()), attrs!())
    }

    /// [`solve`](Self::solve) for a triangular matrix.
    ///
    /// # Errors
    /// If its diagonal has a zero.
    #[track_caller]
    pub fn solve_triangular(&self, b: impl Operand, triangle: Triangle) -> Result<Tensor> {
        self.solve_by(&SOLVE_TRIANGULAR, &b.into_input(self.dtype()), attrs!(upper = triangle == Triangle::Upper))
    }

    /// [`solve`](Self::solve) for the matrix whose [`cholesky`](Self::cholesky) factor this is.
    ///
    /// # Errors
    /// If its diagonal has a zero.
    #[track_caller]
    pub fn cholesky_solve(&self, b: impl Operand) -> Result<Tensor> {
        let b = b.into_input(self.dtype());
        same_differentiable(&[self.spec(), b.spec()])
            .map_err(|error| error.context(format_args!("CholeskySolve({}, {})", self.spec(), b.spec())))?;
        let factor = self.widened();
        let halfway = factor.solve_triangular(as_columns(&b).widened(), Triangle::Lower)?;
        Ok(like_columns(factor.adjoint().solve_triangular(halfway, Triangle::Upper)?.rounded_to(self.dtype()), &b))
    }

    /// The `x` that brings `self.matmul(x)` nearest to `b`; for a wide matrix, the shortest that reaches it.
    ///
    /// # Errors
    /// If the matrix is not of full rank, to within rounding, or is not finite.
    #[track_caller]
    pub fn lstsq(&self, b: impl Operand) -> Result<Tensor> {
        let b = b.into_input(self.dtype());
        let ((_, [m, n]), columns) = (matrices(self.spec())?, as_columns(&b));
        let fits = matrices(columns.spec()).is_ok_and(|(_, [rows, _])| rows == m)
            && autocast::are_alike(b.dtype(), self.dtype());
        ensure!(
            fits,
            "Lstsq({}, {}): the right-hand side must have {m} rows and the same dtype",
            self.spec(),
            b.spec()
        );
        let (dtype, _products_in_full) = (autocast::full(self.dtype()), autocast::suspend());
        let tall = if m >= n { self.widened() } else { self.widened().t() };
        let [q, r] = several(&QR, &tall, attrs!(full_rank = true))?;
        let x = match m >= n {
            true => r.solve_triangular(q.t().matmul(columns.widened()), Triangle::Upper)?,
            false => q.matmul(r.t().solve_triangular(columns.widened(), Triangle::Lower)?),
        };
        Ok(like_columns(x.into_dtype(dtype), &b))
    }

    #[track_caller]
    fn solve_by(&self, op: &'static Op, b: &Tensor, attrs: Attrs) -> Result<Tensor> {
        Ok(like_columns(try_run(op, [self.into(), as_columns(b).into()], attrs)?, b))
    }
}

#[track_caller]
fn as_columns(b: &Tensor) -> Tensor {
    if b.rank() == 1 { b.unsqueeze(-1) } else { b.clone() }
}

#[track_caller]
fn like_columns(x: Tensor, b: &Tensor) -> Tensor {
    if b.rank() == 1 { x.squeeze(-1) } else { x }
}

fn infer_solve(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    same_float(inputs)?;
    let ((batch, n), (other_batch, [rows, columns])) = (square(inputs[0])?, matrices(inputs[1])?);
    ensure!(rows == n, "the matrix has {n} rows, but the right-hand side {rows}");
    Ok(vec![inputs[0].with_shape([&layout::broadcast_shapes(batch, other_batch)?, &[n, columns][..]].concat())])
}

/// A shared matrix is factorised once, and has one gradient: the examples are more columns on the right.
fn solve_batch(batch: &mut Batch) -> Batched {
    if !batch.is_shared(0) {
        return Ok(None);
    }
    let [right, output] = [batch.example.input(1), batch.example.output()].map(|shape| Cut(shape.len() - 1));
    batch.run_joined(&Way::new(&[Whole, right], &[output]))
}

fn infer_lu(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    let part = inputs[0].with_dtype(inputs[0].dtype().part());
    let (batch, n) = square(&part)?;
    Ok(vec![inputs[0].clone(), Spec::new([batch, &[n]].concat(), DType::I64), part.with_shape(batch)])
}

fn lu(call: &mut Call) -> Result<Vec<Tensor>> {
    match call.input(0).dtype().is_complex() {
        true => complex::for_each_complex_matrix(call, &|a| Ok(linalg::complex::lu(a))),
        false => for_each_matrix(call, &|it, _| Ok(linalg::lu(it[0]).into())),
    }
}

fn substitute(a: &Tensor, b: &Tensor, upper: bool) -> Tensor {
    run(&SUBSTITUTE, [a.into(), b.into()], attrs!(upper = upper))
}

/// The results of [`Primitive::Lu`], for decompositions.
pub(super) struct Elimination {
    factors: Tensor,
    order: Tensor,
    pub(super) sign: Tensor,
    pub(super) pivots: Tensor,
}

impl Elimination {
    pub(super) fn new(a: &Tensor) -> Result<Self> {
        let [factors, order, sign] = several(&LU, a, attrs!())?;
        Ok(Self { pivots: factors.diagonal(0), sign: sign.into_dtype(a.dtype()), factors, order })
    }

    /// Which pivots are zero but for rounding, by the kernel's test.
    pub(super) fn vanishing_pivots(&self) -> Tensor {
        let cancelled = offsets(&self.factors).lt(0).select((&self.factors * self.factors.t()).abs(), 0.0).sum(-1);
        let steps = Tensor::iota(cancelled.shape()[cancelled.rank() - 1]).cast(DType::F64);
        let tolerance = steps.sqrt() * (2.0 * f64::EPSILON) * cancelled;
        self.pivots.abs().le(tolerance.lt(f64::MAX).select(tolerance, f64::MAX))
    }

    fn asserted_regular(self) -> Result<Self> {
        let shown = if self.pivots.dtype().is_complex() { self.pivots.abs() } else { self.pivots.clone() };
        assert_each(&self.vanishing_pivots(), &[&shown], |k, pivot| {
            format!("the matrix is singular: pivot {k} is {:e}", pivot[0].item::<f64>())
        })?;
        Ok(self)
    }

    fn solve(&self, b: &Tensor) -> Tensor {
        self.solve_reordered(&b.gather_in_range(&self.order.unsqueeze(-1).broadcast_to(b.shape()), b.rank() - 2))
    }

    pub(super) fn inverse(&self) -> Tensor {
        let columns = Tensor::iota(self.order.shape()[self.order.rank() - 1]);
        self.solve_reordered(&self.order.unsqueeze(-1).eq(columns).cast(self.factors.dtype()))
    }

    fn solve_reordered(&self, b: &Tensor) -> Tensor {
        let lower = offsets(&self.factors).eq(0).select(1.0, &self.factors);
        substitute(&self.factors, &substitute(&lower, b, false), true)
    }
}

fn decompose_inverse(a: &Tensor) -> Result<Vec<Tensor>> {
    Ok(vec![Elimination::new(a)?.asserted_regular()?.inverse()])
}

fn decompose_solve(a: &Tensor, b: &Tensor) -> Result<Vec<Tensor>> {
    Ok(vec![Elimination::new(a)?.asserted_regular()?.solve(b)])
}

fn decompose_triangular(a: &Tensor, b: &Tensor, attrs: &Attrs) -> Result<Vec<Tensor>> {
    assert_each(&a.diagonal(0).eq(0.0), &[], |k, _| {
        format!("the matrix is singular: element {k} of its diagonal is 0")
    })?;
    Ok(vec![substitute(a, b, attrs.bool("upper"))])
}
