//! Linear algebra on the last two axes. It is computed in f64, whatever the float dtype.

use std::sync::OnceLock;

use super::batching::Batched;
use super::{Operand, same_float};
use crate::eager::facts::Share::{Cut, Whole};
use crate::eager::facts::{Autocast, AxisMap, Linearity, Way};
use crate::eager::{AttrType, Attrs, Batch, Call, Op, attrs, define_ops, run, run_all, try_run};
use crate::error::{OrPanic, Result, ensure};
use crate::kernels::linalg::{self, Matrix, View};
use crate::kernels::threads::parallel_ranges;
use crate::tensor::{DType, Spec, Tensor, layout};

/// The fewest multiplications worth handing to a thread.
const GRAIN: usize = 8 << 10;

/// An op on one batch of matrices: a pattern for their shape, the shapes of its outputs, and what it does to one.
macro_rules! matrix_op {
    ($name:literal, $check:ident $dims:pat => [$($output:expr),+], |$a:ident, $attrs:pat_param| $body:expr) => {
        Op::new(
            $name,
            1..=1,
            |inputs, _| {
                let (batch, $dims) = $check(inputs[0])?;
                Ok(vec![$(inputs[0].with_shape([batch, &$output].concat())),+])
            },
            |call| for_each_matrix(call, &|matrices, $attrs| { let $a = matrices[0]; Ok(Vec::from($body)) }),
        )
        .with_axes(AxisMap::Leading(2))
        .with_autocast(Autocast::Full)
    };
}

define_ops!(
    pub(crate) static INVERSE: Op = matrix_op!("Inverse", square n => [[n, n]], |a, _| [linalg::inverse(a)?]);

    pub(crate) static DET: Op = matrix_op!("Det", square _ => [[]], |a, _| [scalar(linalg::determinant(a))]);

    /// The gradient of `Det`.
    pub(crate) static COFACTORS: Op = matrix_op!("Cofactors", square n => [[n, n]], |a, _| [linalg::cofactors(a)?]);

    pub(crate) static SLOGDET: Op =
        matrix_op!("SLogDet", square _ => [[], []], |a, _| linalg::log_determinant(a).map(scalar));

    pub(crate) static CHOLESKY: Op = matrix_op!("Cholesky", square n => [[n, n]], |a, _| [linalg::cholesky(a)?]);

    pub(crate) static EIGH: Op = matrix_op!("Eigh", square n => [[n], [n, n]], |a, _| linalg::eigh(a)?);

    pub(crate) static EIGVALSH: Op = matrix_op!("Eigvalsh", square n => [[n]], |a, _| [linalg::eigvalsh(a)?]);

    pub(crate) static SVD: Op =
        matrix_op!("Svd", matrices [m, n] => [[m, m.min(n)], [m.min(n)], [m.min(n), n]], |a, _| linalg::svd(a)?);

    pub(crate) static SVDVALS: Op =
        matrix_op!("Svdvals", matrices [m, n] => [[m.min(n)]], |a, _| [linalg::svdvals(a)?]);

    pub(crate) static QR: Op =
        matrix_op!("Qr", tall [m, n] => [[m, n], [n, n]], |a, attrs| linalg::qr(a, attrs.bool("full_rank"))?)
            .with_attrs(&[("full_rank", AttrType::Bool)]);

    pub(crate) static SOLVE: Op = Op::new("Solve", 2..=2, infer_solve, |call| {
        for_each_matrix(call, &|it, _| Ok(vec![linalg::solve(it[0], it[1])?]))
    })
    .with_axes(AxisMap::Broadcasting(2))
    .with_batching(solve_batch)
    .linear(Linearity::In(1))
    .with_autocast(Autocast::Full);

    pub(crate) static SOLVE_TRIANGULAR: Op = Op::new("SolveTriangular", 2..=2, infer_solve, |call| {
        for_each_matrix(call, &|it, attrs| Ok(vec![linalg::solve_triangular(it[0], it[1], attrs.bool("upper"))?]))
    })
    .with_attrs(&[("upper", AttrType::Bool)])
    .with_axes(AxisMap::Broadcasting(2))
    .with_batching(solve_batch)
    .linear(Linearity::In(1))
    .with_autocast(Autocast::Full);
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
/// give `InvalidArgument` for a wrong shape too, and name the first matrix of a batch that fails.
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
        self.solve_by(&SOLVE, &b.beside(self.dtype()), attrs!())
    }

    /// [`solve`](Self::solve) for a triangular matrix.
    ///
    /// # Errors
    /// If its diagonal has a zero.
    #[track_caller]
    pub fn solve_triangular(&self, b: impl Operand, triangle: Triangle) -> Result<Tensor> {
        self.solve_by(&SOLVE_TRIANGULAR, &b.beside(self.dtype()), attrs!(upper = triangle == Triangle::Upper))
    }

    /// [`solve`](Self::solve) for the matrix whose [`cholesky`](Self::cholesky) factor this is.
    ///
    /// # Errors
    /// If its diagonal has a zero.
    #[track_caller]
    pub fn cholesky_solve(&self, b: impl Operand) -> Result<Tensor> {
        let b = b.beside(self.dtype());
        let halfway = self.solve_triangular(as_columns(&b), Triangle::Lower)?;
        Ok(like_columns(self.t().solve_triangular(halfway, Triangle::Upper)?, &b))
    }

    /// The `x` that brings `self.matmul(x)` nearest to `b`; for a wide matrix, the shortest that reaches it.
    ///
    /// # Errors
    /// If the matrix is not of full rank, to within rounding, or is not finite.
    #[track_caller]
    pub fn lstsq(&self, b: impl Operand) -> Result<Tensor> {
        let b = b.beside(self.dtype());
        let ((_, [m, n]), columns) = (matrices(self.spec())?, as_columns(&b));
        let fits = matrices(columns.spec()).is_ok_and(|(_, [rows, _])| rows == m) && b.dtype() == self.dtype();
        ensure!(
            fits,
            "Lstsq({}, {}): the right-hand side must have {m} rows and the same dtype",
            self.spec(),
            b.spec()
        );
        let tall = if m >= n { self.widened() } else { self.widened().t() };
        let [q, r] = several(&QR, &tall, attrs!(full_rank = true))?;
        let x = match m >= n {
            true => r.solve_triangular(q.t().matmul(columns.widened()), Triangle::Upper)?,
            false => q.matmul(r.t().solve_triangular(columns.widened(), Triangle::Lower)?),
        };
        Ok(like_columns(x.into_dtype(self.dtype()), &b))
    }

    /// The determinant. At a singular matrix it has a gradient, but asking for a second derivative is an error.
    #[track_caller]
    pub fn det(&self) -> Tensor {
        run(&DET, [self.into()], attrs!())
    }

    /// The determinant's sign, and the logarithm of its absolute value.
    #[track_caller]
    pub fn slogdet(&self) -> (Tensor, Tensor) {
        several(&SLOGDET, self, attrs!()).or_panic().into()
    }

    /// The lower triangular `L` for which `L Lᵀ` is the symmetric part of this matrix, `(A + Aᵀ) / 2`.
    ///
    /// # Errors
    /// If that is not positive definite.
    #[track_caller]
    pub fn cholesky(&self) -> Result<Tensor> {
        try_run(&CHOLESKY, [self.into()], attrs!())
    }

    /// The eigenvalues of the symmetric part of this matrix, in rising order, and its eigenvectors as columns.
    /// The largest element of each vector is positive. Where two eigenvalues are equal, the vectors have no gradient.
    ///
    /// # Errors
    /// If the matrix is not finite.
    #[track_caller]
    pub fn eigh(&self) -> Result<(Tensor, Tensor)> {
        Ok(several(&EIGH, self, attrs!())?.into())
    }

    /// The eigenvalues of [`eigh`](Self::eigh) alone.
    #[track_caller]
    pub fn eigvalsh(&self) -> Result<Tensor> {
        try_run(&EIGVALSH, [self.into()], attrs!())
    }

    /// The thin singular value decomposition `(U, S, Vᵀ)`, with `S` in falling order. The largest element of each
    /// column of `U` is positive. Where two singular values are equal, the vectors have no gradient.
    ///
    /// # Errors
    /// If the matrix is not finite.
    #[track_caller]
    pub fn svd(&self) -> Result<(Tensor, Tensor, Tensor)> {
        Ok(several(&SVD, self, attrs!())?.into())
    }

    /// The singular values of [`svd`](Self::svd) alone.
    #[track_caller]
    pub fn svdvals(&self) -> Result<Tensor> {
        try_run(&SVDVALS, [self.into()], attrs!())
    }

    /// The thin factors `(Q, R)`: orthonormal columns, and an upper triangle whose diagonal is not negative.
    ///
    /// # Errors
    /// If the matrix is not finite.
    #[track_caller]
    pub fn qr(&self) -> Result<(Tensor, Tensor)> {
        let (_, [m, n]) = matrices(self.spec())?;
        if m >= n {
            return Ok(several(&QR, self, attrs!(full_rank = false))?.into());
        }
        let parts = self.split([m, n - m], -1);
        let (q, r) = parts[0].qr()?;
        let r = Tensor::concat(&[r, q.t().matmul(&parts[1])], -1);
        Ok((q, r))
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

#[track_caller]
fn several<const N: usize>(op: &'static Op, a: &Tensor, attrs: Attrs) -> Result<[Tensor; N]> {
    Ok(run_all(op, vec![a.into()], attrs)?.try_into().expect("the op has N outputs"))
}

fn scalar(value: f64) -> Matrix {
    Matrix::column(vec![value])
}

/// The shape of the batch, and of each matrix.
fn matrices(spec: &Spec) -> Result<(&[usize], [usize; 2])> {
    same_float(&[spec])?;
    ensure!(spec.rank() >= 2, "a matrix needs two axes, but this is {spec}");
    let (batch, matrix) = spec.shape().split_at(spec.rank() - 2);
    Ok((batch, [matrix[0], matrix[1]]))
}

fn square(spec: &Spec) -> Result<(&[usize], usize)> {
    let (batch, [m, n]) = matrices(spec)?;
    ensure!(m == n, "the matrix must be square, but is {m} by {n}");
    Ok((batch, n))
}

fn tall(spec: &Spec) -> Result<(&[usize], [usize; 2])> {
    let (batch, [m, n]) = matrices(spec)?;
    ensure!(m >= n, "the matrix may not be wider than it is tall, but is {m} by {n}");
    Ok((batch, [m, n]))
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

type MatrixFunction = dyn Fn(&[View], &Attrs) -> Result<Vec<Matrix>> + Sync;

/// Applies `function` to each place in the inputs' broadcast batch, and gathers its results into the outputs.
fn for_each_matrix(call: &Call, function: &MatrixFunction) -> Result<Vec<Tensor>> {
    if call.outputs.iter().all(|spec| spec.numel() == 0) {
        return call.outputs.iter().map(Tensor::allocate).collect();
    }
    let shapes = call.inputs().map(|x| matrices(x.spec())).collect::<Result<Vec<_>>>()?;
    let batch = layout::broadcast_shapes(shapes[0].0, shapes[shapes.len() - 1].0)?;
    let mut inputs = Vec::new();
    for (x, (_, matrix)) in call.inputs().zip(&shapes) {
        inputs.push((x.broadcast_to([&batch, &matrix[..]].concat()).converted(DType::F64)?, *matrix));
    }

    let (attrs, [m, n]) = (call.attrs, shapes[0].1);
    let results = vec![OnceLock::new(); batch.iter().product()];
    parallel_ranges(results.len(), GRAIN.div_ceil((m * n * m.min(n)).max(64)), &|places| {
        for place in places {
            let views: Vec<_> =
                inputs.iter().map(|(x, [m, n])| View::new(&x.values()[place * m * n..], *m, *n)).collect();
            results[place].get_or_init(|| function(&views, attrs));
        }
    });

    let mut outputs = vec![Vec::new(); call.outputs.len()];
    for (place, result) in results.into_iter().flat_map(OnceLock::into_inner).enumerate() {
        let located = |error: crate::Error| error.context(format_args!("matrix {place} of the batch"));
        for (values, matrix) in outputs.iter_mut().zip(if batch.is_empty() { result } else { result.map_err(located) }?)
        {
            values.extend(matrix.values);
        }
    }
    let gathered = |(values, spec): (Vec<f64>, &Spec)| {
        Ok(Tensor::from_vec(values, spec.shape())?.in_dtype(spec.dtype())?.into_owned())
    };
    outputs.into_iter().zip(call.outputs).map(gathered).collect()
}
