//! The determinant, its logarithm and its gradient.

use super::factors::SVD_UNCHECKED;
use super::matrices::{
    asserted_finite, for_each_matrix, in_f64, is_not_finite, matrix_op, offsets, scalar, several, square,
};
use super::systems::Elimination;
use crate::eager::facts::{Autocast, AxisMap, Linearity};
use crate::eager::{Attrs, Op, attrs, define_ops, run};
use crate::error::{OrPanic, Result, ensure};
use crate::kernels::linalg;
use crate::ops::Keep;
use crate::ops::decomposing::with_trailing_axes;
use crate::tensor::{Spec, Tensor};

define_ops!(
    pub(crate) static DET: Op = matrix_op!("Det", square _ => [[]], |a, _| [scalar(linalg::determinant(a))])
        .with_decomposition(|x, attrs| {
            in_f64(&DET, x, attrs, &[1.0], &|x| Ok(vec![determinant(&x[0], &Elimination::new(&x[0])?)]))
        })
        .also_on_complex();

    /// The gradient of `Det`.
    pub(crate) static COFACTORS: Op = matrix_op!("Cofactors", square n => [[n, n]], |a, _| [linalg::cofactors(a)?])
        .with_decomposition(|x, attrs| in_f64(&COFACTORS, x, attrs, &[0.0], &|x| decompose_cofactors(&x[0])))
        .also_on_complex();

    /// The gradient of `Cofactors`, from the matrix and the cofactors' gradient: the Hessian of `Det` times that.
    pub(crate) static COFACTORS_GRAD: Op =
        Op::new("CofactorsGrad", 2..=2, infer_cofactors_grad, |call| cofactors_grad(call.input(0), call.input(1)))
            .with_axes(AxisMap::Leading(2))
            .linear(Linearity::In(1))
            .with_autocast(Autocast::Full)
            .with_decomposition(|x, _| cofactors_grad(&x[0], &x[1]))
            .also_on_complex();

    pub(crate) static SLOGDET: Op =
        matrix_op!("SLogDet", square _ => [[], []], |a, _| linalg::log_determinant(a).map(scalar))
            .with_decomposition(|x, attrs| in_f64(&SLOGDET, x, attrs, &[1.0, 0.0], &|x| decompose_slogdet(&x[0])))
            .also_on_complex()
            .with_real_output(1);
);

impl Tensor {
    /// The determinant. At a singular matrix it has two derivatives, but asking for a third is an error.
    #[track_caller]
    pub fn det(&self) -> Tensor {
        run(&DET, [self.into()], attrs!())
    }

    /// The determinant's [`sign`](Self::sign), and the logarithm of its absolute value.
    #[track_caller]
    pub fn slogdet(&self) -> (Tensor, Tensor) {
        several(&SLOGDET, self, attrs!()).or_panic().into()
    }
}

/// For each matrix, numbers whose product is its determinant.
fn factors(a: &Tensor, lu: &Elimination) -> Tensor {
    let of_singular = is_not_finite(a).select(f64::NAN, 0.0).unsqueeze(-1).into_dtype(a.dtype());
    let factors = Tensor::concat(&[&lu.pivots, &lu.sign.unsqueeze(-1)], -1);
    factors.eq(0.0).max(-1).unsqueeze(-1).select(of_singular, factors)
}

fn determinant(a: &Tensor, lu: &Elimination) -> Tensor {
    // The exponents are kept apart, so that only the result can overflow.
    let (factors, power) = (factors(a, lu), |exponent: &Tensor| Tensor::new(2.0).pow(exponent).into_dtype(a.dtype()));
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
    let others = offsets(a).eq(0).select(1.0, values.unsqueeze(-2)).prod(-1).into_dtype(a.dtype()) * sign.unsqueeze(-1);
    let of_regular = with_trailing_axes(&determinant(a, &lu), 2) * lu.inverse().t();
    Ok(vec![is_singular.select((left.conj() * others.unsqueeze(-2)).matmul(right.conj()), of_regular)])
}

fn infer_cofactors_grad(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    square(inputs[0])?;
    ensure!(inputs[0] == inputs[1], "the gradient must be like the matrix");
    Ok(vec![inputs[0].clone()])
}

/// Between its singular vectors a matrix is diagonal, and each second derivative is a product of all values but two.
fn cofactors_grad(a: &Tensor, g: &Tensor) -> Result<Vec<Tensor>> {
    if a.numel() == 0 {
        return Ok(vec![g.reshape(g.shape())]);
    }
    let (is_finite, positions) = (a.is_finite().all(Keep([-2, -1])), Tensor::iota(a.shape()[a.rank() - 1]));
    let (u, s, vt) = is_finite.select(a, 0.0).into_widest().svd()?;
    let sign = (u.det() * vt.det()).sign().unsqueeze(-1).unsqueeze(-1);
    let (u, vt) = (u.conj(), vt.conj());
    let (turned, diagonal) = (u.t().matmul(g.cast(u.dtype())).matmul(vt.t()), positions.eq(positions.unsqueeze(-1)));
    let factors = diagonal.select(1.0, s.unsqueeze(-2));
    let before = |x: &Tensor| positions.eq(0).select(1.0, x.roll(1, -1)).cumprod(-1);
    let others = diagonal.select(0.0, before(&factors) * before(&factors.flip(-1)).flip(-1)).into_dtype(u.dtype());
    let inner = (&others * turned.diagonal(0).unsqueeze(-2)).sum(-1).diag_embed(0) - turned.t() * others;
    Ok(vec![is_finite.select(u.matmul(inner).matmul(vt) * sign, f64::NAN).into_dtype(a.dtype())])
}
