//! The Moore-Penrose pseudo-inverse.

use super::matrices::{asserted_finite, in_f64, matrices};
use crate::eager::facts::{Autocast, AxisMap};
use crate::eager::{Attrs, Op, attrs, define_ops, try_run};
use crate::error::Result;
use crate::tensor::{DType, Spec, Tensor};

define_ops!(
    /// It is an op because its derivatives, unlike those of the singular vectors, exist where two values are equal.
    pub(crate) static PINV: Op = Op::new("Pinv", 1..=1, infer, |call| by_svd(&[call.input(0).clone()], call.attrs))
        .with_axes(AxisMap::Leading(2))
        .with_autocast(Autocast::Full)
        .with_decomposition(by_svd);
);

impl Tensor {
    /// The pseudo-inverse of a matrix of any shape and rank. A singular value counts as zero unless it is above the
    /// largest, times the longer side, times the precision of f64 or, for any other dtype, of f32.
    ///
    /// Its derivatives are those among the matrices of the same rank.
    ///
    /// # Errors
    /// If the matrix is not finite.
    #[track_caller]
    pub fn pinv(&self) -> Result<Tensor> {
        try_run(&PINV, [self.into()], attrs!())
    }
}

fn infer(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    let (batch, [m, n]) = matrices(inputs[0])?;
    Ok(vec![inputs[0].with_shape([batch, &[n, m]].concat())])
}

fn by_svd(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (_, [m, n]) = matrices(inputs[0].spec())?;
    let precision = if inputs[0].dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    in_f64(&PINV, inputs, attrs, &[0.0], &|x| {
        let (u, s, vt) = asserted_finite(&x[0])?.svd()?;
        let inverses = s.gt(s.narrow(-1, 0, 1) * (m.max(n) as f64 * precision)).select(s.recip(), 0.0);
        Ok(vec![(vt.t() * inverses.unsqueeze(-2)).matmul(u.t())])
    })
}
