//! Probability distributions, with log-densities, entropies, divergences and samples that can be differentiated.
//!
//! ```
//! use gradtape::distributions::{Distribution, Normal};
//! use gradtape::prelude::*;
//!
//! let (mean, rng) = (Variable::new(Tensor::new([0.5, -1.0])), Rng::new(0));
//! let tape = GradientTape::new();
//! let (posterior, prior) = (Normal::new(&mean, 0.1)?, Normal::new(0.0, 1.0)?);
//! let likelihood = Normal::new(posterior.sample([100], &rng), 1.0)?.log_prob(2.0).mean(0);
//! let gradient = tape.gradient(&(posterior.kl_divergence(&prior) - likelihood), &mean)?;
//! assert!((gradient - Tensor::new([-1.0, -4.0])).abs().max(..).item::<f64>() < 0.05);
//! # Ok::<(), gradtape::Error>(())
//! ```
//!
//! Parameters are tensors, variables or scalars, and broadcast to a batch of distributions. They are read and checked
//! when a distribution is made, so make it within the tape. One that is out of its range, or NaN, is an error.

mod discrete;
mod draws;
mod gamma;
mod location;
mod multivariate;
mod parameters;

pub use self::discrete::{Bernoulli, Categorical, Poisson};
pub use self::gamma::{Beta, Dirichlet, Gamma};
pub use self::location::{Normal, StudentT, Uniform};
pub use self::multivariate::MultivariateNormal;
use crate::ops::Operand;
use crate::state::Rng;
use crate::tensor::Tensor;

/// A batch of distributions of one family. Results have the parameters' dtype or, if those are all scalars, that of the
/// other operand, or else f64.
pub trait Distribution {
    /// So many independent draws from each: a tensor with the axes `shape`, then the batch's, then a value's own.
    /// Those of a continuous distribution have derivatives by its parameters.
    #[track_caller]
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor;

    /// The logarithm of the density or the probability at `value`, which broadcasts against the batch. Where that
    /// cannot occur it is -∞, with a gradient of 0.
    #[track_caller]
    fn log_prob(&self, value: impl Operand) -> Tensor;

    /// The entropy, in nats.
    #[track_caller]
    fn entropy(&self) -> Tensor;

    /// The mean, which is NaN where there is none.
    #[track_caller]
    fn mean(&self) -> Tensor;

    /// The variance of each element of a value.
    #[track_caller]
    fn variance(&self) -> Tensor;
}
