//! Distributions that are shifted and scaled.

use super::Distribution;
use super::draws::log_gamma_draws;
use super::parameters::{Family, Parameters, finite, given, positive, supported};
use crate::error::Result;
use crate::kernels::math::special::LN_ROOT_TAU;
use crate::ops::Operand;
use crate::ops::incomplete::{log_peak, log_peak_slope};
use crate::state::Rng;
use crate::tensor::Tensor;

/// The normal distribution.
#[derive(Clone, Debug)]
pub struct Normal(Parameters<2>);

impl Normal {
    /// From the mean and the standard deviation.
    ///
    /// # Errors
    /// Unless both are finite and `scale` is positive.
    #[track_caller]
    pub fn new(mean: impl Operand, scale: impl Operand) -> Result<Self> {
        let family = &Family { name: "Normal", own_axes: [0; 2], needs_f64: false };
        let check = |[mean, scale]: [Tensor; 2]| Ok([finite(mean, "the mean")?, positive(scale, "the scale")?]);
        Parameters::new(family, [given(mean), given(scale)], check).map(Self)
    }

    /// The Kullback-Leibler divergence from `other`: the mean, under this one, of the difference of their `log_prob`.
    #[track_caller]
    pub fn kl_divergence(&self, other: &Self) -> Tensor {
        self.0.against(&other.0, |[mean, scale], [other_mean, other_scale]| {
            let (ratio, gap) = (&scale / &other_scale, (mean - other_mean) / &other_scale);
            (ratio.square() + gap.square() - 1.0) * 0.5 - scale.log() + other_scale.log()
        })
    }
}

impl Distribution for Normal {
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor {
        self.0.sample(shape.as_ref(), rng, |[mean, scale], noise| {
            (noise.normal(&[]) * scale + mean).into_dtype(noise.dtype)
        })
    }

    fn log_prob(&self, value: impl Operand) -> Tensor {
        self.0.at(given(value), &[], |[mean, scale], x| {
            supported(&x, x.is_finite(), 0.0, |x| ((x - mean) / &scale).square() * -0.5 - (scale.log() + LN_ROOT_TAU))
        })
    }

    fn entropy(&self) -> Tensor {
        self.0.compute(&[], |[_, scale]| scale.log() + (0.5 + LN_ROOT_TAU))
    }

    fn mean(&self) -> Tensor {
        self.0.compute(&[], |[mean, _]| mean)
    }

    fn variance(&self) -> Tensor {
        self.0.compute(&[], |[_, scale]| scale.square())
    }
}

/// The uniform distribution from `low` up to, but without, `high`.
#[derive(Clone, Debug)]
pub struct Uniform(Parameters<2>);

impl Uniform {
    /// From the ends.
    ///
    /// # Errors
    /// Unless `high - low` is positive and finite.
    #[track_caller]
    pub fn new(low: impl Operand, high: impl Operand) -> Result<Self> {
        let family = &Family { name: "Uniform", own_axes: [0; 2], needs_f64: false };
        let check = |[low, high]: [Tensor; 2]| positive(&high - &low, "`high - low`").map(|_| [low, high]);
        Parameters::new(family, [given(low), given(high)], check).map(Self)
    }

    /// As [`Normal::kl_divergence`]. It is ∞ unless `other` covers this one.
    #[track_caller]
    pub fn kl_divergence(&self, other: &Self) -> Tensor {
        self.0.against(&other.0, |[low, high], [other_low, other_high]| {
            let is_covered = other_low.le(&low).logical_and(other_high.ge(&high));
            is_covered.select(((other_high - other_low) / (high - low)).log(), f64::INFINITY)
        })
    }
}

impl Distribution for Uniform {
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor {
        self.0.sample(shape.as_ref(), rng, |[low, high], noise| {
            let drawn = noise.uniform(low.dtype()) * (&high - &low) + &low;
            let [drawn, low, high] = [drawn, low, high].map(|it| it.into_dtype(noise.dtype));
            // Rounding may have reached the end.
            drawn.lt(high).select(&drawn, low)
        })
    }

    fn log_prob(&self, value: impl Operand) -> Tensor {
        self.0.at(given(value), &[], |[low, high], x| {
            supported(&x, x.ge(&low).logical_and(x.lt(&high)), 0.0, |_| -(high - low).log())
        })
    }

    fn entropy(&self) -> Tensor {
        self.0.compute(&[], |[low, high]| (high - low).log())
    }

    fn mean(&self) -> Tensor {
        self.0.compute(&[], |[low, high]| low * 0.5 + high * 0.5)
    }

    fn variance(&self) -> Tensor {
        self.0.compute(&[], |[low, high]| (high - low).square() / 12.0)
    }
}

/// Student's t distribution.
#[derive(Clone, Debug)]
pub struct StudentT(Parameters<3>);

impl StudentT {
    /// From the degrees of freedom, the centre and the scale.
    ///
    /// # Errors
    /// Unless all are finite, and `degrees` and `scale` are positive.
    #[track_caller]
    pub fn new(degrees: impl Operand, centre: impl Operand, scale: impl Operand) -> Result<Self> {
        let family = &Family { name: "StudentT", own_axes: [0; 3], needs_f64: true };
        let check = |[degrees, centre, scale]: [Tensor; 3]| {
            Ok([
                positive(degrees, "the degrees of freedom")?,
                finite(centre, "the centre")?,
                positive(scale, "the scale")?,
            ])
        };
        Parameters::new(family, [given(degrees), given(centre), given(scale)], check).map(Self)
    }
}

/// The log-density at the centre, from half the degrees of freedom. It keeps its digits as those grow.
fn log_height(half: &Tensor, scale: &Tensor) -> Tensor {
    let raised = half + 0.5;
    &raised * (0.5 / half).log1p() + log_peak(half) - log_peak(&raised) - (0.5 + LN_ROOT_TAU) - scale.log()
}

impl Distribution for StudentT {
    fn sample(&self, shape: impl AsRef<[usize]>, rng: &Rng) -> Tensor {
        self.0.sample(shape.as_ref(), rng, |[degrees, centre, scale], noise| {
            let half = degrees * 0.5;
            let widening = ((half.log() - log_gamma_draws(&noise.spread(&half, &[]), rng)) * 0.5).exp();
            (noise.normal(&[]) * widening * scale + centre).into_dtype(noise.dtype)
        })
    }

    fn log_prob(&self, value: impl Operand) -> Tensor {
        self.0.at(given(value), &[], |[degrees, centre, scale], x| {
            supported(&x, x.is_finite(), 0.0, |x| {
                let spread = (((x - centre) / &scale).square() / &degrees).log1p();
                log_height(&(&degrees * 0.5), &scale) - (degrees + 1.0) * 0.5 * spread
            })
        })
    }

    fn entropy(&self) -> Tensor {
        self.0.compute(&[], |[degrees, _, scale]| {
            let (half, raised) = (&degrees * 0.5, (&degrees + 1.0) * 0.5);
            let digammas = degrees.recip().log1p() + log_peak_slope(&half) - log_peak_slope(&raised);
            raised * digammas - log_height(&half, &scale)
        })
    }

    fn mean(&self) -> Tensor {
        self.0.compute(&[], |[degrees, centre, _]| degrees.gt(1.0).select(centre, f64::NAN))
    }

    fn variance(&self) -> Tensor {
        self.0.compute(&[], |[degrees, _, scale]| {
            let (is_finite, otherwise) = (degrees.gt(2.0), degrees.gt(1.0).select(f64::INFINITY, f64::NAN));
            is_finite.select(scale.square() * &degrees / is_finite.select(&degrees - 2.0, 1.0), otherwise)
        })
    }
}
