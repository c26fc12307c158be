//! The normal distribution of vectors.

use super::Distribution;
use super::parameters::{Family, Parameters, finite, given, positive, supported};
use crate::error::{OrPanic, Result, ensure};
use crate::kernels::math::special::LN_ROOT_TAU;
use crate::ops::Operand;
use crate::ops::linalg::Triangle;
use crate::state::Rng;
use crate::tensor::Tensor;

const FAMILY: &Family<2> = &Family { name: "MultivariateNormal", own_axes: [1, 2], needs_f64: false };
/// How far a covariance may be from symmetric, as a correlation. Rounding leaves less, even in half floats.
const ASYMMETRY: f64 = 1e-2;

/// The normal distribution of vectors, which lie along the last axis.
#[derive(Clone, Debug)]
pub struct MultivariateNormal(Parameters<2>);

impl MultivariateNormal {
    /// From the mean and the covariance matrix.
    ///
    /// # Errors
    /// Unless both are finite and of one size, and the matrix is symmetric and positive definite.
    #[track_caller]
    pub fn new(mean: impl Operand, covariance: impl Operand) -> Result<Self> {
        let prepare = |[mean, covariance]: [Tensor; 2]| {
            let mean = checked_mean(mean, &covariance)?;
            let (factor, spreads) = (covariance.cholesky()?, covariance.diagonal(0).sqrt());
            let gaps = &covariance - covariance.t();
            gaps.require(
                gaps.abs().le(spreads.outer(&spreads) * ASYMMETRY),
                "the covariance less its transpose must be 0",
            )?;
            Ok([mean, factor])
        };
        Parameters::new(FAMILY, [given(mean), given(covariance)], prepare).map(Self)
    }

    /// From the mean and the [`cholesky`](Tensor::cholesky) factor of the covariance. Only its lower triangle is read.
    ///
    /// # Errors
    /// Unless both are finite and of one size, and the factor's diagonal is positive.
    #[track_caller]
    pub fn from_cholesky(mean: impl Operand, factor: impl Operand) -> Result<Self> {
        let prepare = |[mean, factor]: [Tensor; 2]| {
            let mean = checked_mean(mean, &factor)?;
            positive(factor.diagonal(0), "the factor's diagonal")?;
            Ok([mean, finite(factor.tril(0), "the factor")?])
        };
        Parameters::new(FAMILY, [given(mean), given(factor)], prepare).map(Self)
    }

    /// As [`Normal::kl_divergence`](super::Normal::kl_divergence).
    #[track_caller]
    pub fn kl_divergence(&self, other: &Self) -> Tensor {
        self.0.against(&other.0, |[mean, factor], [other_mean, other_factor]| {
            let spread = (divided(&other_factor, &factor).square().sum(-1) - 1.0).sum(-1);
            let gap = whitened(&other_factor, &(mean - other_mean)).square().sum(-1);
            (spread + gap) * 0.5 + log_volume(&other_factor, 0.0) - log_volume(&factor, 0.0)
        })
    }
}

impl Distribution for MultivariateNormal {
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor {
        self.0.sample(shape.as_ref(), rng, |[mean, factor], noise| {
            (applied(&factor, &noise.normal(self.0.own_shape(0))) + mean).into_dtype(noise.dtype)
        })
    }

    fn log_prob(&self, value: impl Operand) -> Tensor {
        self.0.at(given(value), self.0.own_shape(0), |[mean, factor], x| {
            let is_inside = x.is_finite().all(-1);
            let gap = is_inside.unsqueeze(-1).select(&x, 0.0) - mean;
            let inside = |_| whitened(&factor, &gap).square().sum(-1) * -0.5 - log_volume(&factor, LN_ROOT_TAU);
            supported(&x.abs().max(-1), is_inside, 0.0, inside)
        })
    }

    fn entropy(&self) -> Tensor {
        self.0.compute(&[], |[_, factor]| log_volume(&factor, 0.5 + LN_ROOT_TAU))
    }

    fn mean(&self) -> Tensor {
        self.0.compute(self.0.own_shape(0), |[mean, _]| mean)
    }

    fn variance(&self) -> Tensor {
        self.0.compute(self.0.own_shape(0), |[_, factor]| factor.square().sum(-1))
    }
}

fn checked_mean(mean: Tensor, matrix: &Tensor) -> Result<Tensor> {
    let size = mean.shape()[mean.rank() - 1];
    ensure!(matrix.shape().ends_with(&[size; 2]), "the mean has {size} elements, but the matrix is {}", matrix.spec());
    finite(mean, "the mean")
}

/// The logarithm of the factor's determinant, plus so much for each dimension.
fn log_volume(factor: &Tensor, for_each: f64) -> Tensor {
    (factor.diagonal(0).log() + for_each).sum(-1)
}

fn divided(factor: &Tensor, matrix: &Tensor) -> Tensor {
    factor.solve_triangular(matrix, Triangle::Lower).or_panic()
}

fn applied(matrix: &Tensor, vectors: &Tensor) -> Tensor {
    matrix.matmul(vectors.unsqueeze(-1)).squeeze(-1)
}

/// The vectors divided by the factor, with no copy of it for each.
fn whitened(factor: &Tensor, vectors: &Tensor) -> Tensor {
    let size = factor.shape()[factor.rank() - 1];
    if factor.rank() == 2 {
        return divided(factor, &vectors.reshape((-1, size)).t()).t().reshape(vectors.shape());
    }
    applied(&divided(factor, &Tensor::eye(size, factor.dtype()).placed_like(factor)), vectors)
}
