//! Normalisations. Each weight starts at one and each bias at zero.

use super::Mode;
use super::layer::layers;
use super::module_ext::move_toward;
use crate::eager::autocast::are_alike;
use crate::{DType, Tensor, Variable, module, no_grad};

const EPS: f64 = 1e-5;

fn ones(count: usize) -> Tensor {
    Tensor::ones([count], DType::F32)
}

fn zeros(count: usize) -> Tensor {
    Tensor::zeros([count], DType::F32)
}

/// Gives each vector along the last axis mean 0 and variance 1, then applies a weight and a bias.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    /// `[features]`.
    pub weight: Variable,
    /// `[features]`.
    pub bias: Option<Variable>,
    eps: f64,
}

module!(LayerNorm { weight, bias } skip { eps });

impl LayerNorm {
    /// A layer for vectors of this length.
    pub fn new(features: usize) -> Self {
        Self { weight: Variable::new(ones(features)), bias: Some(Variable::new(zeros(features))), eps: EPS }
    }

    /// What is added to the variance: 1e-5 by default.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Drops the bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Applies [`Tensor::layer_norm`].
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        match &self.bias {
            Some(bias) => x.layer_norm(&self.weight, bias, self.eps),
            None => x.layer_norm(&self.weight, 0.0, self.eps),
        }
    }
}

/// Divides each vector along the last axis by its root mean square, then applies a weight.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// `[features]`.
    pub weight: Variable,
    eps: Option<f64>,
}

module!(RmsNorm { weight } skip { eps });

impl RmsNorm {
    /// A layer for vectors of this length.
    pub fn new(features: usize) -> Self {
        Self { weight: Variable::new(ones(features)), eps: None }
    }

    /// What is added to the mean square. By default it is the machine epsilon of f64 for f64, and else of f32.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps: Some(eps), ..self }
    }

    /// Applies [`Tensor::rms_norm`].
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let epsilon = if x.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        x.rms_norm(&self.weight, self.eps.unwrap_or(epsilon))
    }
}

/// Normalises each sample of `[batch, channels, ..]` within groups of channels.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    /// `[channels]`.
    pub weight: Variable,
    /// `[channels]`.
    pub bias: Variable,
    groups: usize,
    eps: f64,
}

module!(GroupNorm { weight, bias } skip { groups, eps });

impl GroupNorm {
    /// A layer that splits `channels` into `groups`.
    ///
    /// # Panics
    /// If they do not split evenly.
    #[track_caller]
    pub fn new(groups: usize, channels: usize) -> Self {
        assert!(groups > 0 && channels.is_multiple_of(groups), "{groups} groups do not divide {channels} channels");
        Self { weight: Variable::new(ones(channels)), bias: Variable::new(zeros(channels)), groups, eps: EPS }
    }

    /// What is added to the variance: 1e-5 by default.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Applies [`Tensor::group_norm`].
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.group_norm(self.groups, &self.weight, &self.bias, self.eps)
    }
}

/// Normalises each channel of `[batch, channels, ..]`: by the batch's statistics in training, and otherwise by their
/// running averages. It stands for PyTorch's `BatchNorm1d`, `2d` and `3d`.
///
/// In a layer of half floats the running averages are f32, and load from either.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    /// `[channels]`.
    pub weight: Variable,
    /// `[channels]`.
    pub bias: Variable,
    /// The running average of each channel's mean.
    pub running_mean: Variable,
    /// The running average of each channel's unbiased variance.
    pub running_var: Variable,
    /// How many batches it has trained on, as an i64.
    pub num_batches_tracked: Variable,
    momentum: f64,
    eps: f64,
}

module!(BatchNorm { weight, bias, running_mean, running_var, num_batches_tracked } skip { momentum, eps });

impl BatchNorm {
    /// A layer for this many channels.
    pub fn new(channels: usize) -> Self {
        Self {
            weight: Variable::new(ones(channels)),
            bias: Variable::new(zeros(channels)),
            running_mean: Variable::buffer(zeros(channels)).statistic(true),
            running_var: Variable::buffer(ones(channels)).statistic(true),
            num_batches_tracked: Variable::buffer(Tensor::new(0i64)),
            momentum: 0.1,
            eps: EPS,
        }
    }

    /// The share of each batch in the running averages: 0.1 by default.
    ///
    /// # Panics
    /// Unless it is from 0 to 1.
    #[must_use]
    #[track_caller]
    pub fn momentum(self, momentum: f64) -> Self {
        assert!((0.0..=1.0).contains(&momentum), "BatchNorm's momentum must be from 0 to 1, but is {momentum}");
        Self { momentum, ..self }
    }

    /// What is added to the variance: 1e-5 by default.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Normalises `x`, and in training updates the running averages.
    ///
    /// # Panics
    /// If the channels or the dtype are not the layer's, or if it trains on fewer than two values a channel.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, mode: Mode) -> Tensor {
        let (shape, channels) = (x.shape(), self.weight.shape()[0]);
        assert!(shape.get(1) == Some(&channels), "BatchNorm needs [batch, {channels}, ..], but got {shape:?}");
        let dtype = self.weight.dtype();
        assert!(
            are_alike(x.dtype(), dtype),
            "BatchNorm's weights are {dtype}, but its input is {}: `cast` it",
            x.dtype()
        );
        let (x, [weight, bias]) = (x.widened(), [&self.weight, &self.bias].map(|it| it.read().widened()));
        if !mode.is_training() {
            let per_channel = [vec![channels], vec![1; x.rank() - 2]].concat();
            let scale = (self.running_var.read().widened() + self.eps).rsqrt() * weight;
            let centred = x - self.running_mean.read().widened().reshape(&per_channel);
            return (centred * scale.reshape(&per_channel) + bias.reshape(&per_channel)).rounded_to(dtype);
        }
        assert!(
            x.numel() > channels,
            "BatchNorm cannot train on {shape:?}, as a variance needs two values: drop such a batch"
        );
        let (y, mean, variance) = x.batch_norm(weight, bias, self.eps);
        no_grad(|| {
            move_toward(&self.running_mean, &mean, self.momentum, "running_mean");
            let count = x.count_of(&[&shape[..1], &shape[2..]].concat(), x.dtype());
            move_toward(&self.running_var, &(variance * (&count / (&count - 1.0))), self.momentum, "running_var");
            self.num_batches_tracked.assign_add(1);
        });
        y.rounded_to(dtype)
    }
}

layers!(LayerNorm, RmsNorm, GroupNorm, BatchNorm(mode));
