//! The gamma distribution, and those of the shares of gamma variables.

use super::Distribution;
use super::draws::log_gamma_draws;
use super::parameters::{Family, Parameters, given, positive, supported};
use crate::error::Result;
use crate::ops::{Keep, Operand};
use crate::state::Rng;
use crate::tensor::{DType, Tensor};

/// The gamma distribution.
#[derive(Clone, Debug)]
pub struct Gamma(Parameters<2>);

impl Gamma {
    /// From the concentration, which is also called the shape, and the rate, which is one over the scale.
    ///
    /// # Errors
    /// Unless both are positive and finite.
    #[track_caller]
    pub fn new(concentration: impl Operand, rate: impl Operand) -> Result<Self> {
        let family = &Family { name: "Gamma", own_axes: [0; 2], needs_f64: true };
        let check = |[a, rate]: [Tensor; 2]| Ok([positive(a, "the concentration")?, positive(rate, "the rate")?]);
        Parameters::new(family, [given(concentration), given(rate)], check).map(Self)
    }

    /// As [`Normal::kl_divergence`](super::Normal::kl_divergence).
    #[track_caller]
    pub fn kl_divergence(&self, other: &Self) -> Tensor {
        self.0.against(&other.0, |[a, rate], [other_a, other_rate]| {
            let ratio = other_rate / rate;
            (&a - &other_a) * a.digamma() + other_a.lgamma() - a.lgamma() - other_a * ratio.log() + a * (ratio - 1.0)
        })
    }
}

impl Distribution for Gamma {
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor {
        self.0.sample(shape.as_ref(), rng, |[a, rate], noise| {
            above_zero((log_gamma_draws(&noise.spread(&a, &[]), rng) - rate.log()).exp(), noise.dtype)
        })
    }

    fn log_prob(&self, value: impl Operand) -> Tensor {
        self.0.at(given(value), &[], |[a, rate], x| {
            let is_inside = is_possible(&x, &a).logical_and(x.is_finite());
            supported(&x, is_inside, 1.0, |x| (&a - 1.0).xlogy(&x) - &rate * x + (&a * rate.log() - a.lgamma()))
        })
    }

    fn entropy(&self) -> Tensor {
        self.0.compute(&[], |[a, rate]| (1.0 - &a) * a.digamma() + a.lgamma() + a - rate.log())
    }

    fn mean(&self) -> Tensor {
        self.0.compute(&[], |[a, rate]| a / rate)
    }

    fn variance(&self) -> Tensor {
        self.0.compute(&[], |[a, rate]| a / &rate / rate)
    }
}

/// The beta distribution, whose density goes as `xᵃ⁻¹ (1 - x)ᵇ⁻¹`.
#[derive(Clone, Debug)]
pub struct Beta(Parameters<2>);

impl Beta {
    /// From the two concentrations.
    ///
    /// # Errors
    /// Unless both are positive and finite.
    #[track_caller]
    pub fn new(a: impl Operand, b: impl Operand) -> Result<Self> {
        let family = &Family { name: "Beta", own_axes: [0; 2], needs_f64: true };
        Parameters::new(family, [given(a), given(b)], |[a, b]| Ok([positive(a, "`a`")?, positive(b, "`b`")?])).map(Self)
    }

    /// As [`Normal::kl_divergence`](super::Normal::kl_divergence).
    #[track_caller]
    pub fn kl_divergence(&self, other: &Self) -> Tensor {
        self.0.against(&other.0, |own, others| divergence(&paired(own), &paired(others)))
    }
}

impl Distribution for Beta {
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor {
        self.0.sample(shape.as_ref(), rng, |both, noise| {
            let logs = log_gamma_draws(&noise.spread(&paired(both), &[2]), rng).unstack(-1);
            let below_one = 1.0 - noise.dtype.epsilon() / 2.0;
            above_zero((&logs[0] - &logs[1]).sigmoid().minimum(below_one), noise.dtype)
        })
    }

    fn log_prob(&self, value: impl Operand) -> Tensor {
        self.0.at(given(value), &[], |[a, b], x| {
            supported(&x, is_possible(&x, &a).logical_and(is_possible(&(1.0 - &x), &b)), 0.5, |x| {
                (&a - 1.0).xlogy(&x) + (&b - 1.0).xlogy(1.0 - x) - log_beta(&paired([a, b]))
            })
        })
    }

    fn entropy(&self) -> Tensor {
        self.0.compute(&[], |both| entropy(&paired(both)))
    }

    fn mean(&self) -> Tensor {
        self.0.compute(&[], |[a, b]| &a / (&a + b))
    }

    fn variance(&self) -> Tensor {
        self.0.compute(&[], |[a, b]| {
            let total = &a + &b;
            a / &total * (b / &total) / (total + 1.0)
        })
    }
}

/// The Dirichlet distribution, over vectors of shares that add up to 1.
#[derive(Clone, Debug)]
pub struct Dirichlet(Parameters<1>);

impl Dirichlet {
    /// From a concentration for each share, along the last axis.
    ///
    /// # Errors
    /// Unless there is at least one, and all are positive and finite.
    #[track_caller]
    pub fn new(concentrations: impl Operand) -> Result<Self> {
        let family = &Family { name: "Dirichlet", own_axes: [1], needs_f64: true };
        Parameters::new(family, [given(concentrations)], |[a]| Ok([positive(a, "a concentration")?])).map(Self)
    }

    /// As [`Normal::kl_divergence`](super::Normal::kl_divergence).
    #[track_caller]
    pub fn kl_divergence(&self, other: &Self) -> Tensor {
        self.0.against(&other.0, |[own], [others]| divergence(&own, &others))
    }
}

impl Distribution for Dirichlet {
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor {
        self.0.sample(shape.as_ref(), rng, |[a], noise| {
            above_zero(log_gamma_draws(&noise.spread(&a, self.0.own_shape(0)), rng).softmax(-1), noise.dtype)
        })
    }

    /// Shares that miss a sum of 1 by up to 10⁻⁴, or by the rounding of half floats, still count.
    fn log_prob(&self, value: impl Operand) -> Tensor {
        let slack = if value.dtype().is_half() { value.dtype().epsilon() } else { 1e-4 };
        self.0.at(given(value), self.0.own_shape(0), |[a], x| {
            let total = x.sum(-1);
            let is_inside = is_possible(&x, &a).all(-1).logical_and((&total - 1.0).abs().le(slack));
            let safe = is_inside.unsqueeze(-1).select(x, 1.0);
            supported(&total, is_inside, 1.0, |_| (&a - 1.0).xlogy(safe).sum(-1) - log_beta(&a))
        })
    }

    fn entropy(&self) -> Tensor {
        self.0.compute(&[], |[a]| entropy(&a))
    }

    fn mean(&self) -> Tensor {
        self.0.compute(self.0.own_shape(0), |[a]| &a / a.sum(Keep(-1)))
    }

    fn variance(&self) -> Tensor {
        self.0.compute(self.0.own_shape(0), |[a]| {
            let total = a.sum(Keep(-1));
            &a / &total * ((&total - a) / &total) / (total + 1.0)
        })
    }
}

/// Whether a density that goes as `xᵃ⁻¹` is above 0.
fn is_possible(x: &Tensor, a: &Tensor) -> Tensor {
    x.gt(0.0).logical_or(x.eq(0.0).logical_and(a.le(1.0)))
}

/// A sample in its dtype, kept from underflowing to where its `log_prob` would not be finite.
fn above_zero(sample: Tensor, dtype: DType) -> Tensor {
    let least = match dtype {
        DType::F64 => f64::MIN_POSITIVE,
        DType::F16 => half::f16::MIN_POSITIVE_SUBNORMAL.into(),
        _ => f32::MIN_POSITIVE.into(),
    };
    sample.maximum(least).into_dtype(dtype)
}

/// A beta distribution's parameters as a Dirichlet's.
fn paired([a, b]: [Tensor; 2]) -> Tensor {
    Tensor::new([true, false]).placed_like(&a).select(a.unsqueeze(-1), b.unsqueeze(-1))
}

fn log_beta(a: &Tensor) -> Tensor {
    a.lgamma().sum(-1) - a.sum(-1).lgamma()
}

fn mean_logs(a: &Tensor) -> Tensor {
    a.digamma() - a.sum(Keep(-1)).digamma()
}

fn entropy(a: &Tensor) -> Tensor {
    log_beta(a) - ((a - 1.0) * mean_logs(a)).sum(-1)
}

fn divergence(a: &Tensor, other: &Tensor) -> Tensor {
    log_beta(other) - log_beta(a) + ((a - other) * mean_logs(a)).sum(-1)
}
