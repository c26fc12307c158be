//! Distributions over whole numbers. Their samples have no derivatives.

use super::Distribution;
use super::draws::poisson_draws;
use super::parameters::{Family, Given, Parameters, finite, given, positive, supported};
use crate::error::Result;
use crate::kernels::math::special::LN_ROOT_TAU;
use crate::ops::special::polynomial;
use crate::ops::{Keep, Operand};
use crate::state::Rng;
use crate::tensor::{DType, Tensor};

/// Both keep the probability of each class along a last axis, and its logarithm.
const CATEGORICAL: &Family<2> = &Family { name: "Categorical", own_axes: [1; 2], needs_f64: false };
const BERNOULLI: &Family<2> = &Family { name: "Bernoulli", own_axes: [1; 2], needs_f64: false };

/// From this rate on, a Poisson distribution's entropy comes from its asymptotic series.
const HIGH_RATE: f64 = 100.0;
/// Below that rate, so many counts hold all of its probability.
const COUNTS: usize = 208;

/// A choice among the classes `0..n`. Its samples are i64s.
#[derive(Clone, Debug)]
pub struct Categorical(Parameters<2>);

impl Categorical {
    /// From the logarithm of each class's weight, along the last axis. A class with -∞ is masked, and has no gradient.
    ///
    /// # Errors
    /// If a row holds NaN or +∞, or nothing above -∞.
    #[track_caller]
    pub fn from_logits(logits: impl Operand) -> Result<Self> {
        Self::of(CATEGORICAL, given(logits), |logits| {
            finite(logits.max(-1), "the largest logit of a row")?;
            let logs = logits.log_softmax(-1);
            Ok([logs.exp(), logs])
        })
    }

    /// From each class's weight, along the last axis. They are divided by their sum.
    ///
    /// # Errors
    /// If one is negative or not finite, or a row is all zeros.
    #[track_caller]
    pub fn from_probs(weights: impl Operand) -> Result<Self> {
        Self::of(CATEGORICAL, given(weights), |weights| {
            let total = weights.require(weights.ge(0.0), "a weight must be 0 or more")?.sum(Keep(-1));
            let probs = weights / positive(total, "the sum of a row's weights")?;
            Ok([probs.clone(), log_unless(&probs.eq(0.0), &probs, Tensor::log)])
        })
    }

    #[track_caller]
    fn of(family: &'static Family<2>, given: Given, prepare: fn(Tensor) -> Result<[Tensor; 2]>) -> Result<Self> {
        Parameters::new(family, [given.clone(), given], |[it, _]| prepare(it)).map(Self)
    }

    /// The probability of each class, along the last axis.
    #[track_caller]
    pub fn probs(&self) -> Tensor {
        self.0.compute(self.0.own_shape(0), |[probs, _]| probs)
    }

    /// As [`Normal::kl_divergence`](super::Normal::kl_divergence). It is ∞ if `other` masks a class that this does not.
    #[track_caller]
    pub fn kl_divergence(&self, other: &Self) -> Tensor {
        self.0.against(&other.0, |[probs, logs], [_, others]| {
            let is_uncovered = is_masked(&others).logical_and(is_masked(&logs).logical_not()).any(-1);
            is_uncovered.select(f64::INFINITY, (probs * (unmasked(&logs) - unmasked(&others))).sum(-1))
        })
    }
}

impl Distribution for Categorical {
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor {
        let (count, classes) = (shape.as_ref().iter().product::<usize>(), self.0.own_shape(0)[0]);
        self.0.sample(shape.as_ref(), rng, |[probs, _], noise| {
            let sums = probs.stop_gradient().cast(DType::F64).reshape((-1, classes)).cumsum(-1);
            let draws =
                noise.uniform(DType::F64).reshape([count, sums.shape()[0]]).t() * sums.narrow(-1, classes - 1, 1);
            sums.searchsorted_right(draws).t().reshape(&*noise.shape)
        })
    }

    fn log_prob(&self, value: impl Operand) -> Tensor {
        let (value, classes) = (given(value), self.0.own_shape(0)[0]);
        // An f32 could not tell all the classes apart.
        let class = value.tensor.stop_gradient().cast(DType::F64);
        self.0.at(value, &[], |[_, logs], _| {
            supported(&class, is_count(&class).logical_and(class.lt(classes)), 0.0, |class| {
                let rows = logs.positions(logs.numel() / classes).reshape(&logs.shape()[..logs.rank() - 1]);
                let chosen = logs.reshape(-1).take(rows * classes + class.cast(DType::I64), 0);
                is_masked(&chosen).select(f64::NEG_INFINITY, &chosen)
            })
        })
    }

    fn entropy(&self) -> Tensor {
        self.0.compute(&[], |[probs, logs]| -(probs * unmasked(&logs)).sum(-1))
    }

    fn mean(&self) -> Tensor {
        self.0.compute(&[], |[probs, _]| (classes(&probs) * probs).sum(-1))
    }

    fn variance(&self) -> Tensor {
        self.0.compute(&[], |[probs, _]| {
            let mean = (classes(&probs) * &probs).sum(Keep(-1));
            ((classes(&probs) - mean).square() * probs).sum(-1)
        })
    }
}

/// A choice between 0 and 1. Its samples are floats.
#[derive(Clone, Debug)]
pub struct Bernoulli(Categorical);

impl Bernoulli {
    /// From the logarithm of the odds of a 1, which may be infinite.
    ///
    /// # Errors
    /// If it is NaN.
    #[track_caller]
    pub fn from_logits(logits: impl Operand) -> Result<Self> {
        let prepare = |logits: Tensor| {
            let logits = logits.squeeze(-1);
            let logits = logits.require(logits.is_nan().logical_not(), "a logit must be a number")?;
            let both = Tensor::stack(&[-&logits, logits], -1);
            Ok([both.sigmoid(), both.log_sigmoid()])
        };
        Categorical::of(BERNOULLI, given(logits).in_a_row(), prepare).map(Self)
    }

    /// From the probability of a 1.
    ///
    /// # Errors
    /// Unless it is from 0 to 1.
    #[track_caller]
    pub fn from_probs(probs: impl Operand) -> Result<Self> {
        let prepare = |p: Tensor| {
            let p = p.squeeze(-1);
            let p = p.require(p.ge(0.0).logical_and(p.le(1.0)), "a probability must be from 0 to 1")?;
            let logs = [log_unless(&p.eq(1.0), &-&p, Tensor::log1p), log_unless(&p.eq(0.0), &p, Tensor::log)];
            Ok([Tensor::stack(&[1.0 - &p, p], -1), Tensor::stack(&logs, -1)])
        };
        Categorical::of(BERNOULLI, given(probs).in_a_row(), prepare).map(Self)
    }

    /// As [`Categorical::kl_divergence`].
    #[track_caller]
    pub fn kl_divergence(&self, other: &Self) -> Tensor {
        self.0.kl_divergence(&other.0)
    }
}

impl Distribution for Bernoulli {
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor {
        self.0.0.sample(shape.as_ref(), rng, |[probs, _], noise| {
            noise.uniform(DType::F64).lt(probs.unstack(-1)[1].cast(DType::F64)).cast(noise.dtype)
        })
    }

    fn log_prob(&self, value: impl Operand) -> Tensor {
        self.0.log_prob(value)
    }

    fn entropy(&self) -> Tensor {
        self.0.entropy()
    }

    fn mean(&self) -> Tensor {
        self.0.mean()
    }

    fn variance(&self) -> Tensor {
        self.0.variance()
    }
}

/// The Poisson distribution of counts. Its samples are floats.
#[derive(Clone, Debug)]
pub struct Poisson(Parameters<1>);

impl Poisson {
    /// From the rate, which is the mean.
    ///
    /// # Errors
    /// Unless it is finite, and 0 or more.
    #[track_caller]
    pub fn new(rate: impl Operand) -> Result<Self> {
        let family = &Family { name: "Poisson", own_axes: [0], needs_f64: true };
        let check = |[rate]: [Tensor; 1]| {
            Ok([rate.require(rate.ge(0.0).logical_and(rate.is_finite()), "the rate must be 0 or more, and finite")?])
        };
        Parameters::new(family, [given(rate)], check).map(Self)
    }

    /// As [`Normal::kl_divergence`](super::Normal::kl_divergence).
    #[track_caller]
    pub fn kl_divergence(&self, other: &Self) -> Tensor {
        self.0.against(&other.0, |[rate], [other]| rate.xlogy(&rate) - rate.xlogy(&other) + other - rate)
    }
}

impl Distribution for Poisson {
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor {
        self.0.sample(shape.as_ref(), rng, |[rate], noise| {
            poisson_draws(&noise.spread(&rate, &[]), rng).into_dtype(noise.dtype)
        })
    }

    fn log_prob(&self, value: impl Operand) -> Tensor {
        self.0.at(given(value), &[], |[rate], count| {
            let is_inside = is_count(&count).logical_and(rate.gt(0.0).logical_or(count.eq(0.0)));
            supported(&count, is_inside, 0.0, |count| log_poisson(&rate, &count))
        })
    }

    fn entropy(&self) -> Tensor {
        self.0.compute(&[], |[rate]| {
            let is_low = rate.gt(0.0).logical_and(rate.lt(HIGH_RATE));
            let counts = Tensor::arange(0, COUNTS, 1, DType::F64).placed_like(&rate);
            let logs = log_poisson(&is_low.select(&rate, 1.0).unsqueeze(-1), &counts);
            let high = rate.ge(HIGH_RATE).select(&rate, HIGH_RATE);
            let series = [0.5 + LN_ROOT_TAU, -1.0 / 12.0, -1.0 / 24.0, -19.0 / 360.0, -9.0 / 80.0, -863.0 / 2520.0];
            let asymptote = high.log() * 0.5 + polynomial(&series, &high.recip());
            is_low.select(-(logs.exp() * &logs).sum(-1), rate.eq(0.0).select(0.0, asymptote))
        })
    }

    fn mean(&self) -> Tensor {
        self.0.compute(&[], |[rate]| rate)
    }

    fn variance(&self) -> Tensor {
        self.mean()
    }
}

fn log_poisson(rate: &Tensor, count: &Tensor) -> Tensor {
    count.xlogy(rate) - rate - (count + 1.0).lgamma()
}

fn is_count(x: &Tensor) -> Tensor {
    x.ge(0.0).logical_and(x.eq(x.floor())).logical_and(x.is_finite())
}

fn classes(probs: &Tensor) -> Tensor {
    probs.positions(probs.shape()[probs.rank() - 1]).cast(probs.dtype())
}

/// A logarithm that is -∞ where it `vanishes`, with a gradient of 0 and not NaN.
fn log_unless(vanishes: &Tensor, x: &Tensor, log: fn(&Tensor) -> Tensor) -> Tensor {
    vanishes.select(f64::NEG_INFINITY, log(&vanishes.select(1.0, x)))
}

fn is_masked(logs: &Tensor) -> Tensor {
    logs.eq(f64::NEG_INFINITY)
}

/// With 0 in place of -∞, to be weighted by a probability of 0.
fn unmasked(logs: &Tensor) -> Tensor {
    is_masked(logs).select(0.0, logs)
}
