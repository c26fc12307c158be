//! What a batch scores, and the means over many.

use std::fmt;
use std::ops::Index;

use super::invalid;
use crate::device::Device;
use crate::function::Tensors;
use crate::{DType, Result, Tensor, no_grad};

pub(super) const LOSS: &str = "loss";

/// A batch's loss, with other figures to report.
#[derive(Clone, Debug)]
#[must_use]
pub struct Loss {
    pub(super) value: Tensor,
    pub(super) metrics: Vec<(String, Tensor)>,
    pub(super) is_sum: bool,
}

impl Tensors for Loss {
    fn visit_tensors(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
        visitor(&mut self.value);
        self.metrics.iter_mut().for_each(|(_, value)| visitor(value));
    }
}

impl Loss {
    /// The scalar to minimise, which should be a mean over the batch.
    pub fn new(value: Tensor) -> Self {
        Self { value, metrics: Vec::new(), is_sum: false }
    }

    /// A scalar that is a sum over the batch, so that [replicas](super::Trainer::replicas) and
    /// [accumulated](super::Trainer::accumulate) batches add theirs up.
    pub fn sum(value: Tensor) -> Self {
        Self { is_sum: true, ..Self::new(value) }
    }

    /// Reports the mean of `value` under this name.
    #[track_caller]
    pub fn metric(mut self, name: impl Into<String>, value: Tensor) -> Self {
        self.metrics.push((name.into(), no_grad(|| value.cast(DType::F64).mean(..))));
        self
    }

    pub(super) fn validated(self) -> Result<Self> {
        if self.value.numel() != 1 || !self.value.dtype().is_float() {
            return Err(invalid(format!("the loss must be one float, but is {}: take its mean", self.value.spec())));
        }
        let names = || self.metrics.iter().map(|(name, _)| name.as_str());
        match names().enumerate().find(|&(index, name)| name == LOSS || names().take(index).any(|n| n == name)) {
            Some((_, name)) => Err(invalid(format!("the metric name `{name}` is taken"))),
            None => Ok(self),
        }
    }

    pub(super) fn to_metrics(&self) -> Metrics {
        let loss = (LOSS.to_owned(), self.value.to_device(&Device::cpu(0)).cast(DType::F64).item());
        Metrics(
            [loss].into_iter().chain(self.metrics.iter().map(|(name, value)| (name.clone(), value.item()))).collect(),
        )
    }
}

/// What the closure of a [`Trainer`](super::Trainer) may return: a `Tensor`, a [`Loss`], or a `Result` of either.
pub trait IntoLoss {
    /// The value as a [`Loss`].
    ///
    /// # Errors
    /// If it is an error itself.
    fn into_loss(self) -> Result<Loss>;
}

impl IntoLoss for Loss {
    fn into_loss(self) -> Result<Loss> {
        Ok(self)
    }
}

impl IntoLoss for Tensor {
    fn into_loss(self) -> Result<Loss> {
        Ok(Loss::new(self))
    }
}

impl<L: IntoLoss> IntoLoss for Result<L> {
    fn into_loss(self) -> Result<Loss> {
        self?.into_loss()
    }
}

/// The share of rows of `[batch, classes]` or `[batch, classes, ..]` whose largest logit is at the label, as an f64.
///
/// # Panics
/// Unless `labels` are integers, shaped like `logits` without the classes.
#[track_caller]
pub fn accuracy(logits: &Tensor, labels: &Tensor) -> Tensor {
    let predicted = logits.argmax(1);
    assert!(
        predicted.shape() == labels.shape() && labels.dtype().is_integer(),
        "logits of shape {:?} need integer labels of shape {:?}, but they are {}",
        logits.shape(),
        predicted.shape(),
        labels.spec()
    );
    predicted.eq(labels.cast(predicted.dtype())).cast(DType::F64).mean(..)
}

/// Figures by name, with `loss` first. Index it as in `metrics["accuracy"]`, or print it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics(pub(super) Vec<(String, f64)>);

impl Metrics {
    /// The figure of this name, if there is one.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    /// Each name and figure.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}

impl Index<&str> for Metrics {
    type Output = f64;

    #[track_caller]
    fn index(&self, name: &str) -> &f64 {
        let Some((_, value)) = self.0.iter().find(|entry| entry.0 == name) else {
            panic!("there is no metric `{name}` in: {self}")
        };
        value
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (name, value)) in self.iter().enumerate() {
            write!(f, "{}{name} ", if index == 0 { "" } else { "  " })?;
            if value == 0.0 || (1e-3..1e6).contains(&value.abs()) {
                write!(f, "{value:.4}")
            } else {
                write!(f, "{value:.3e}")
            }?;
        }
        Ok(())
    }
}

pub(super) fn examples_in(batch: &[Tensor]) -> usize {
    batch.first().and_then(|tensor| tensor.shape().first().copied()).unwrap_or(1)
}

/// For each metric, its sum over examples and how many those were, so that a short batch counts for less.
#[derive(Clone, Debug, Default)]
pub(super) struct Totals(pub(super) Vec<(String, f64, usize)>);

impl Totals {
    pub(super) fn add(&mut self, metrics: &Metrics, examples: usize) {
        for (name, value) in metrics.iter() {
            let sum = value * examples as f64;
            match self.0.iter_mut().find(|total| total.0 == name) {
                Some(total) => (total.1, total.2) = (total.1 + sum, total.2 + examples),
                None => self.0.push((name.to_owned(), sum, examples)),
            }
        }
    }

    pub(super) fn means(&self) -> Metrics {
        Metrics(self.0.iter().map(|(name, sum, examples)| (name.clone(), sum / *examples as f64)).collect())
    }
}
