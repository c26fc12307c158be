//! The determinant, its logarithm and its gradient.

use super::factors::SVD_UNCHECKED;
use super::matrices::{
    asserted_finite, for_each_matrix, in_f64, is_not_finite, matrix_op, offsets, scalar, several, square,
};
use super::systems::Elimination;
use crate::eager::{Op, attrs, define_ops, run};
use crate::error::{OrPanic, Result};
use crate::kernels::linalg;
use crate::ops::decomposing::with_trailing_axes;
use crate::tensor::Tensor;

define_ops!(
    pub(crate) static DET: Op = matrix_op!("Det", square _ => [[]], |a, _| [scalar(linalg::determinant(a))])
        .with_decomposition(|x, attrs| {
            in_f64(&DET, x, attrs, &[1.0], &|x| Ok(vec![determinant(&x[0], &Elimination::new(&x[0])?)]))
        });

    /// The gradient of `Det`.
    pub(crate) static COFACTORS: Op = matrix_op!("Cofactors", square n => [[n, n]], |a, _| [linalg::cofactors(a)?])
        .with_decomposition(|x, attrs| in_f64(&COFACTORS, x, attrs, &[0.0], &|x| decompose_cofactors(&x[0])));

    pub(crate) static SLOGDET: Op =
        matrix_op!("SLogDet", square _ => [[], []], |a, _| linalg::log_determinant(a).map(scalar))
            .with_decomposition(|x, attrs| in_f64(&SLOGDET, x, attrs, &[1.0, 0.0], &|x| decompose_slogdet(&x[0])));
);

impl Tensor {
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
}

/// For each matrix, numbers whose product is its determinant.
fn factors(a: &Tensor, lu: &Elimination) -> Tensor {
    let of_singular = is_not_finite(a).select(f64::NAN, 0.0).unsqueeze(-1);
    let factors = Tensor::concat(&[&lu.pivots, &lu.sign.unsqueeze(-1)], -1);
    factors.eq(0.0).max(-1).unsqueeze(-1).select(of_singular, factors)
}

fn determinant(a: &Tensor, lu: &Elimination) -> Tensor {
    // The exponents are kept apart, so that only the result can overflow.
    let (factors, power) = (factors(a, lu), |exponent: &Tensor| Tensor::new(2.0).pow(exponent));
    let exponents = (factors.abs().log() * std::f64::consts::LOG2_E).round();
    let exponents = exponents.is_finite().select(exponents.clamp(-1022.0, 1023.0), 0.0);
    let total = exponents.sum(-1).clamp(-2044.0, 2046.0);
    let half = (&total * 0.5).floor();
    (factors / power(&exponents)).prod(-1) * power(&half) * power(&(total - half))
}

fn decompose_slogdet(a: &Tensor) -> Result<Vec<Tensor>> {
    let factors = factors(a, &Elimination::new(a)?);
    Ok(vec![factors.sign().prod(-1), factors.abs().log().sum(-1)])
}

/// A regular matrix has them in its inverse, and a singular one in its singular vectors.
fn decompose_cofactors(a: &Tensor) -> Result<Vec<Tensor>> {
    let lu = Elimination::new(a)?;
    let is_singular = with_trailing_axes(&lu.vanishing_pivots().max(-1), 2);
    let [left, values, right] = several(&SVD_UNCHECKED, &asserted_finite(&is_singular.select(a, 0.0))?, attrs!())?;
    let rotation = left.matmul(&right);
    let sign = determinant(&rotation, &Elimination::new(&rotation)?).sign();
    let others = offsets(a).eq(0).select(1.0, values.unsqueeze(-2)).prod(-1) * sign.unsqueeze(-1);
    let of_regular = with_trailing_axes(&determinant(a, &lu), 2) * lu.inverse().t();
    Ok(vec![is_singular.select((left * others.unsqueeze(-2)).matmul(right), of_regular)])
}
