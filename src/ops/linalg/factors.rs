//! The factorisations.

use super::complex;
use super::matrices::{
    assert_each, asserted_finite, for_each_matrix, in_f64, is_not_finite, matrices, matrix_op, scalar, several, square,
    tall,
};
use crate::eager::facts::AxisMap;
use crate::eager::{AttrType, Attrs, Call, Op, Primitive, attrs, define_ops, run, try_run};
use crate::error::{OrPanic, Result};
use crate::kernels::linalg;
use crate::ops::decomposing::{filled, is};
use crate::ops::{Keep, or_refuse};
use crate::tensor::{DType, Spec, Tensor};

/// The primitive of a checked op. Where that would fail, it gives NaNs.
macro_rules! unchecked {
    ($name:literal, $CHECKED:ident, $primitive:expr $(, $of_complex:expr)?) => {
        Op::new($name, 1..=1, |x, attrs| $CHECKED.infer(x, attrs), |call| {
            $(if call.input(0).dtype().is_complex() {
                return or_nans(complex::for_each_complex_matrix(call, &$of_complex), call);
            })?
            or_nans($CHECKED.run(&[call.input(0)], call.attrs), call)
        })
            .with_axes(AxisMap::Leading(2))
            .with_primitive(|_, _| Some($primitive))
    };
}

define_ops!(
    pub(crate) static CHOLESKY: Op = matrix_op!("Cholesky", square n => [[n, n]], |a, _| [linalg::cholesky(a)?])
        .with_decomposition(|x, attrs| in_f64(&CHOLESKY, x, attrs, &[0.0; 3], &|x| decompose_cholesky(&x[0])))
        .also_on_complex();

    pub(crate) static CHOLESKY_FAILS: Op = Op::new(
        "CholeskyFails",
        1..=1,
        |x, _| Ok(vec![Spec::new(square(x[0])?.0, DType::Bool)]),
        |call| for_each_matrix(call, &|a, _| Ok(vec![scalar(linalg::cholesky(a[0]).is_err().into())])),
    )
    .with_axes(AxisMap::Leading(2))
    .with_decomposition(|x, _| Ok(vec![decompose_cholesky_fails(&x[0].cast(x[0].dtype().widest()))]))
    .also_on_complex();

    pub(crate) static EIGH: Op = matrix_op!("Eigh", square n => [[n], [n, n]], |a, _| linalg::eigh(a)?)
        .with_decomposition(|x, attrs| in_f64(&EIGH, x, attrs, &[0.0; 3], &|x| decompose_eigh(&x[0])))
        .also_on_complex()
        .with_real_output(0);

    pub(crate) static EIGVALSH: Op = matrix_op!("Eigvalsh", square n => [[n]], |a, _| [linalg::eigvalsh(a)?])
        .with_decomposition(|x, attrs| in_f64(&EIGVALSH, x, attrs, &[0.0; 3], &|x| decompose_eigvalsh(&x[0])))
        .also_on_complex()
        .with_real_output(0);

    pub(crate) static SVD: Op =
        matrix_op!("Svd", matrices [m, n] => [[m, m.min(n)], [m.min(n)], [m.min(n), n]], |a, _| linalg::svd(a)?)
            .with_decomposition(|x, attrs| in_f64(&SVD, x, attrs, &[0.0; 3], &|x| decompose_svd(&x[0])))
            .also_on_complex()
            .with_real_output(1);

    pub(crate) static SVDVALS: Op =
        matrix_op!("Svdvals", matrices [m, n] => [[m.min(n)]], |a, _| [linalg::svdvals(a)?])
            .with_decomposition(|x, attrs| in_f64(&SVDVALS, x, attrs, &[0.0; 3], &|x| decompose_svdvals(&x[0])))
            .also_on_complex()
            .with_real_output(0);

    pub(crate) static QR: Op =
        matrix_op!("Qr", tall [m, n] => [[m, n], [n, n]], |a, attrs| linalg::qr(a, attrs.bool("full_rank"))?)
            .with_attrs(&[("full_rank", AttrType::Bool)])
            .with_decomposition(|x, attrs| in_f64(&QR, x, attrs, &[0.0; 3], &|x| decompose_qr(&x[0], attrs)));

    pub(crate) static CHOLESKY_UNCHECKED: Op =
        matrix_op!("CholeskyUnchecked", square n => [[n, n]], |a, _| [linalg::cholesky_or_nans(a)])
            .with_primitive(is!(Cholesky))
            .on_complex(complex::cholesky);

    pub(crate) static EIGH_UNCHECKED: Op =
        unchecked!("EighUnchecked", EIGH, Primitive::Eigh { vectors: true }, |a| linalg::complex::eigh(a, true));

    pub(crate) static EIGVALSH_UNCHECKED: Op =
        unchecked!("EigvalshUnchecked", EIGVALSH, Primitive::Eigh { vectors: false }, |a| linalg::complex::eigh(
            a, false
        ));

    pub(crate) static SVD_UNCHECKED: Op =
        unchecked!("SvdUnchecked", SVD, Primitive::Svd { vectors: true }, |a| linalg::complex::svd(a, true));

    pub(crate) static SVDVALS_UNCHECKED: Op =
        unchecked!("SvdvalsUnchecked", SVDVALS, Primitive::Svd { vectors: false }, |a| linalg::complex::svd(a, false));

    pub(crate) static QR_UNCHECKED: Op =
        unchecked!("QrUnchecked", QR, Primitive::Qr).with_attrs(&[("full_rank", AttrType::Bool)]);
);

impl Tensor {
    /// The lower triangular `L` for which `L Lᵀ` is the symmetric part of this matrix, `(A + Aᵀ) / 2`.
    ///
    /// # Errors
    /// If that is not positive definite.
    #[track_caller]
    pub fn cholesky(&self) -> Result<Tensor> {
        try_run(&CHOLESKY, [self.into()], attrs!())
    }

    /// [`cholesky`](Self::cholesky) for a batch in which some matrices may fail: the factors, and a bool for each
    /// matrix that says whether it did. One that failed has the identity as its factor, and a gradient of 0.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (factors, failed) = Tensor::new([[[4.0]], [[-4.0]]]).cholesky_each();
    /// assert_eq!((factors, failed), (Tensor::new([[[2.0]], [[1.0]]]), Tensor::new([false, true])));
    /// ```
    #[track_caller]
    pub fn cholesky_each(&self) -> (Tensor, Tensor) {
        let (_, n) = or_refuse("Cholesky", &[self], square(&self.spec().with_dtype(self.dtype().part())));
        let failed = run(&CHOLESKY_FAILS, [self.into()], attrs!());
        let safe = failed.unsqueeze(-1).unsqueeze(-1).select(Tensor::eye(n, self.dtype()).placed_like(self), self);
        (safe.cholesky().or_panic(), failed)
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
}

fn or_nans(checked: Result<Vec<Tensor>>, call: &Call) -> Result<Vec<Tensor>> {
    let nans = || call.outputs.iter().map(|spec| Tensor::repeated(f64::NAN, spec)).collect();
    match checked {
        Err(error) if error.code() == crate::Code::InvalidArgument => Ok(nans()),
        outputs => outputs,
    }
}

fn symmetric_part(a: &Tensor) -> Result<Tensor> {
    asserted_finite(&(a * 0.5 + a.adjoint() * 0.5))
}

fn asserted_converged(values: Tensor) -> Result<Tensor> {
    assert_each(&values.is_nan(), &[], |_, _| "the iteration did not converge".into()).map(|()| values)
}

/// A row with the sign of the largest element of each column, and of equals the last.
fn column_signs(vectors: &Tensor) -> Tensor {
    let rows = match vectors.dtype().is_complex() {
        true => last_near_largest(&vectors.abs()),
        false => last_largest(&vectors.abs()),
    };
    signs(&vectors.gather_in_range(&rows.unsqueeze(-2), vectors.rank() - 2))
}

fn last_largest(sizes: &Tensor) -> Tensor {
    -sizes.flip(-2).argmax(-2) + (sizes.shape()[sizes.rank() - 2] - 1)
}

/// The row that sets each complex column's phase. Symmetry often makes sizes equal, and rounding must not choose then.
pub(crate) fn last_near_largest(sizes: &Tensor) -> Tensor {
    last_largest(&sizes.minimum(sizes.max(Keep(-2)) * 0.9999))
}

/// What makes each element positive.
fn signs(x: &Tensor) -> Tensor {
    if x.dtype().is_complex() { x.sign().conj() } else { x.lt(0.0).select(-1.0, 1.0) }
}

fn decompose_cholesky(a: &Tensor) -> Result<Vec<Tensor>> {
    let factor = run(&CHOLESKY_UNCHECKED, [symmetric_part(a)?.into()], attrs!());
    // A back end need not show which pivot it was.
    let fails = factor.diagonal(0).real().gt(0.0).logical_not().max(Keep(-1));
    assert_each(&fails, &[], |_, _| "the matrix is not positive definite: a pivot is not positive".into())?;
    Ok(vec![factor])
}

fn decompose_cholesky_fails(a: &Tensor) -> Tensor {
    if a.numel() == 0 {
        return filled(0.0, &a.shape()[..a.rank() - 2], DType::Bool);
    }
    let factor = run(&CHOLESKY_UNCHECKED, [(a * 0.5 + a.adjoint() * 0.5).into()], attrs!());
    factor.diagonal(0).real().gt(0.0).logical_not().max(-1).logical_or(is_not_finite(a))
}

fn decompose_eigh(a: &Tensor) -> Result<Vec<Tensor>> {
    let [values, vectors] = several(&EIGH_UNCHECKED, &symmetric_part(a)?, attrs!())?;
    Ok(vec![asserted_converged(values)?, column_signs(&vectors) * vectors])
}

fn decompose_eigvalsh(a: &Tensor) -> Result<Vec<Tensor>> {
    Ok(vec![asserted_converged(run(&EIGVALSH_UNCHECKED, [symmetric_part(a)?.into()], attrs!()))?])
}

fn decompose_svd(a: &Tensor) -> Result<Vec<Tensor>> {
    let [left, values, right] = several(&SVD_UNCHECKED, &asserted_finite(a)?, attrs!())?;
    let signs = column_signs(&left);
    Ok(vec![left * &signs, asserted_converged(values)?, right * signs.adjoint()])
}

fn decompose_svdvals(a: &Tensor) -> Result<Vec<Tensor>> {
    Ok(vec![asserted_converged(run(&SVDVALS_UNCHECKED, [asserted_finite(a)?.into()], attrs!()))?])
}

fn decompose_qr(a: &Tensor, attrs: &Attrs) -> Result<Vec<Tensor>> {
    let [q, r] = several(&QR_UNCHECKED, &asserted_finite(a)?, attrs!(full_rank = false))?;
    let diagonal = r.diagonal(0);
    if attrs.bool("full_rank") {
        let tolerance = 4.0 * a.shape()[a.rank() - 2] as f64 * f64::EPSILON;
        assert_each(&diagonal.abs().le(a.norm(2.0, -2) * tolerance), &[], |k, _| {
            format!("the matrix is not of full rank: column {k} depends on those before it")
        })?;
    }
    let signs = signs(&diagonal).unsqueeze(-2);
    Ok(vec![q * &signs, r * signs.t()])
}
