//! Loss functions. Half floats are widened first, and the loss is rounded once.

use super::channels::channels_last;
use super::cross_entropy::{CROSS_ENTROPY, LossAttrs, check_smoothing};
pub use super::reduction::Reduction;
use super::shard::{mean_over_labels, reduced};
use super::{Keep, Operand, or_refuse, same_float};
use crate::eager::autocast::are_alike;
use crate::eager::{Input, refuse, run};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Spec, Tensor, layout};

impl Reduction {
    #[track_caller]
    pub(super) fn apply(self, terms: Tensor, dtype: DType) -> Tensor {
        let loss = match self {
            Self::Mean => terms.mean(..),
            Self::Sum => terms.sum(..),
            Self::None => terms,
        };
        reduced(loss.rounded_to(dtype), self)
    }
}

/// The options of [`Tensor::cross_entropy_with`]. A [`Reduction`] converts into them.
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropyOptions {
    reduction: Reduction,
    ignore_index: i64,
    label_smoothing: f64,
    weight: Option<Tensor>,
}

impl Default for CrossEntropyOptions {
    fn default() -> Self {
        Reduction::Mean.into()
    }
}

impl From<Reduction> for CrossEntropyOptions {
    fn from(reduction: Reduction) -> Self {
        Self { reduction, ignore_index: -100, label_smoothing: 0.0, weight: None }
    }
}

impl CrossEntropyOptions {
    /// PyTorch's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The mean by default.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// Rows with this label have no loss, and do not count in the mean. It is -100 by default.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index, ..self }
    }

    /// The share of each target that is spread evenly over all classes. It is 0 by default.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// A weight for each class. With labels, the mean then divides by the sum of the labels' weights.
    pub fn weight(self, weight: &Tensor) -> Self {
        Self { weight: Some(weight.clone()), ..self }
    }
}

/// The options of [`Tensor::bce_with_logits_with`]. A [`Reduction`] converts into them.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BceOptions {
    reduction: Reduction,
    weight: Option<Tensor>,
    pos_weight: Option<Tensor>,
}

impl From<Reduction> for BceOptions {
    fn from(reduction: Reduction) -> Self {
        Self::new().reduction(reduction)
    }
}

impl BceOptions {
    /// The unweighted mean.
    pub fn new() -> Self {
        Self::default()
    }

    /// The mean by default.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// Multiplies each term. It must broadcast to the logits' shape.
    pub fn weight(self, weight: &Tensor) -> Self {
        Self { weight: Some(weight.clone()), ..self }
    }

    /// Multiplies the part of each term that is due to a positive target. It must broadcast to the logits' shape.
    pub fn pos_weight(self, pos_weight: &Tensor) -> Self {
        Self { pos_weight: Some(pos_weight.clone()), ..self }
    }
}

impl Tensor {
    /// The mean cross-entropy between the softmax of these logits and a target.
    ///
    /// The logits are `[classes]` or `[batch, classes, ...]`, so flatten `[batch, time, classes]` to two axes first.
    /// The target is integer labels, shaped like the logits without the class axis, or probabilities shaped like the
    /// logits. A label of -100 is ignored.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (logits, labels) = (Tensor::new([[0.0, 0.0], [5.0, 5.0]]), Tensor::new([0, 1]));
    /// assert_eq!(logits.cross_entropy(&labels).item::<f64>(), 2f64.ln());
    /// ```
    ///
    /// # Panics
    /// If the shapes or dtypes do not fit, or a label is out of range.
    #[track_caller]
    pub fn cross_entropy(&self, target: impl Operand) -> Tensor {
        self.cross_entropy_with(target, Reduction::Mean)
    }

    /// [`cross_entropy`](Self::cross_entropy) with options.
    ///
    /// ```
    /// # use gradtape::{CrossEntropyOptions, Reduction, prelude::*};
    /// # let (logits, labels) = (Tensor::new([[0.0, 0.0], [5.0, 5.0]]), Tensor::new([0, 1]));
    /// let smoothed = logits.cross_entropy_with(&labels, CrossEntropyOptions::new().label_smoothing(0.1));
    /// assert_eq!(logits.cross_entropy_with(&labels, Reduction::None).shape(), [2]);
    /// ```
    ///
    /// # Panics
    /// Also if the smoothing is not from 0 to 1, or the weight is not one for each class.
    #[track_caller]
    pub fn cross_entropy_with(&self, target: impl Operand, options: impl Into<CrossEntropyOptions>) -> Tensor {
        let dtype = target.dtype();
        cross_entropy(self, &target.into_input(dtype), &options.into())
    }

    /// The mean binary cross-entropy between the sigmoid of these logits and probabilities of the same shape.
    ///
    /// # Panics
    /// If the shapes differ, or the dtypes are not one float.
    #[track_caller]
    pub fn bce_with_logits(&self, target: impl Operand) -> Tensor {
        self.bce_with_logits_with(target, Reduction::Mean)
    }

    /// [`bce_with_logits`](Self::bce_with_logits) with options.
    ///
    /// # Panics
    /// Also if a weight does not broadcast to the logits' shape.
    #[track_caller]
    pub fn bce_with_logits_with(&self, target: impl Operand, options: impl Into<BceOptions>) -> Tensor {
        let BceOptions { reduction, weight, pos_weight } = options.into();
        let (x, target) = self.paired("BceWithLogits", target);
        for weight in weight.iter().chain(&pos_weight) {
            let fits = layout::broadcast_shapes(weight.shape(), self.shape()).is_ok_and(|both| *both == *self.shape());
            if !fits || !are_alike(weight.dtype(), self.dtype()) {
                let error =
                    error!(InvalidArgument, "a weight must have the logits' dtype, and broadcast to their shape");
                refuse("BceWithLogits", &[self, weight], error);
            }
        }
        let terms = |x: &Tensor, target: &Tensor| {
            x.softplus().weighted_by(&(1.0 - target))
                - x.log_sigmoid().weighted_by(&weighted(target.clone(), &pos_weight))
        };
        let terms = match weight.as_ref().map(Tensor::widened) {
            None => terms(&x, &target),
            // What a weight of zero hides must be kept out of the gradient too.
            Some(weight) => {
                let counts = (!(x.is_known_finite() && target.is_known_finite()))
                    .then(|| x.is_finite().logical_and(target.is_finite()).logical_or(weight.ne(0.0)));
                let [x, target, weight] = [x, target, weight].map(|it| it.zeroed_unless(counts.as_ref()));
                terms(&x, &target).weighted_by(&weight)
            }
        };
        reduction.apply(terms, self.dtype())
    }

    /// The mean squared error against a target of the same shape, or a Rust scalar.
    ///
    /// # Panics
    /// If the dtypes are not one float, or the shapes differ: `[n, 1]` against `[n]` would compare every pair.
    #[track_caller]
    pub fn mse(&self, target: impl Operand) -> Tensor {
        self.mse_with(target, Reduction::Mean)
    }

    /// [`mse`](Self::mse) with another reduction.
    ///
    /// # Panics
    /// As `mse` does.
    #[track_caller]
    pub fn mse_with(&self, target: impl Operand, reduction: Reduction) -> Tensor {
        let (x, target) = self.paired("Mse", target);
        reduction.apply((x - target).square(), self.dtype())
    }

    /// The mean absolute error.
    ///
    /// # Panics
    /// As [`mse`](Self::mse) does.
    #[track_caller]
    pub fn l1(&self, target: impl Operand) -> Tensor {
        self.l1_with(target, Reduction::Mean)
    }

    /// [`l1`](Self::l1) with another reduction.
    ///
    /// # Panics
    /// As `l1` does.
    #[track_caller]
    pub fn l1_with(&self, target: impl Operand, reduction: Reduction) -> Tensor {
        let (x, target) = self.paired("L1", target);
        reduction.apply((x - target).abs(), self.dtype())
    }

    /// The mean of `target · (log(target) - self)`, for these log-probabilities and a `target` of probabilities. As in
    /// PyTorch it is a mean over all elements: the Kullback-Leibler divergence itself is the sum over the classes.
    ///
    /// # Panics
    /// As [`mse`](Self::mse) does.
    #[track_caller]
    pub fn kl_div(&self, target: impl Operand) -> Tensor {
        self.kl_div_with(target, Reduction::Mean)
    }

    /// [`kl_div`](Self::kl_div) with another reduction.
    ///
    /// # Panics
    /// As `kl_div` does.
    #[track_caller]
    pub fn kl_div_with(&self, target: impl Operand, reduction: Reduction) -> Tensor {
        let (log_q, p) = self.paired("KlDiv", target);
        reduction.apply(p.xlogy(&p) - log_q.weighted_by(&p), self.dtype())
    }

    /// The cosine of the angle between the vectors along an axis of two tensors, which broadcast. A length counts as at
    /// least 10⁻⁸.
    ///
    /// # Panics
    /// If the dtypes are not one float, or the shapes do not broadcast.
    #[track_caller]
    pub fn cosine_similarity(&self, other: impl Operand, axis: isize) -> Tensor {
        let other = other.into_input(self.dtype());
        let shape = same_float(&[self.spec(), other.spec()]).and(layout::broadcast_shapes(self.shape(), other.shape()));
        let shape = or_refuse("CosineSimilarity", &[self, &other], shape);
        let [a, b] = [self.widened().broadcast_to(&shape), other.widened().broadcast_to(&shape)];
        let axis = a.axis_for("CosineSimilarity", axis) as isize;
        (a.direction(axis) * b.direction(axis)).sum(axis).rounded_to(self.dtype())
    }

    /// Vectors of length 1. Large ones are scaled down first, since their lengths may overflow.
    #[track_caller]
    fn direction(&self, axis: isize) -> Tensor {
        let scaled = self / self.stop_gradient().norm(f64::INFINITY, Keep(axis)).maximum(1.0);
        &scaled / scaled.norm(2.0, Keep(axis)).maximum(1e-8)
    }

    /// The mean Huber loss: half the squared error up to `delta`, and growing linearly from there.
    ///
    /// # Panics
    /// As [`mse`](Self::mse) does, and if `delta` is not positive.
    #[track_caller]
    pub fn huber(&self, target: impl Operand, delta: f64) -> Tensor {
        self.huber_with(target, delta, Reduction::Mean)
    }

    /// [`huber`](Self::huber) with another reduction.
    ///
    /// # Panics
    /// As `huber` does.
    #[track_caller]
    pub fn huber_with(&self, target: impl Operand, delta: f64, reduction: Reduction) -> Tensor {
        let (x, target) = self.paired("Huber", target);
        if delta <= 0.0 || delta.is_nan() {
            refuse("Huber", &[self, &target], error!(InvalidArgument, "delta must be positive, but is {delta}"));
        }
        let (delta, error) = (delta.min(x.dtype().largest()), x - target);
        let size = error.abs();
        let is_near = size.lt(delta);
        let near = is_near.select(error, 0.0);
        reduction.apply(is_near.select(&near * 0.5 * near, (size - delta / 2.0) * delta), self.dtype())
    }

    /// This tensor and a target like it, both widened.
    #[track_caller]
    fn paired(&self, name: &str, target: impl Operand) -> (Tensor, Tensor) {
        if target.literal().is_some() {
            let target = target.into_input(self.dtype().widened()).into_owned();
            or_refuse(name, &[self, &target], same_float(&[self.spec()]));
            return (self.widened(), target);
        }
        let target = target.into_input(self.dtype());
        let checked = same_float(&[self.spec(), target.spec()]).and_then(|()| {
            ensure!(self.shape() == target.shape(), "the shapes differ, and a loss does not broadcast");
            Ok(())
        });
        if let Err(error) = checked {
            refuse(name, &[self, &target], error);
        }
        (self.widened(), target.widened())
    }
}

#[track_caller]
fn weighted(terms: Tensor, weight: &Option<Tensor>) -> Tensor {
    match weight {
        Some(weight) => terms * weight.widened(),
        None => terms,
    }
}

#[track_caller]
fn cross_entropy(logits: &Tensor, target: &Tensor, options: &CrossEntropyOptions) -> Tensor {
    if let Err(error) = check_cross_entropy(logits, target, options) {
        refuse("CrossEntropy", &[logits, target], error);
    }
    let &CrossEntropyOptions { reduction, ignore_index, label_smoothing: smoothing, ref weight } = options;
    let (dtype, logits) = (logits.dtype(), classes_last(logits));
    let classes = logits.shape()[logits.rank() - 1];
    let fused = |reduction, smoothing| LossAttrs { reduction, ignore_index, smoothing }.to_attrs();
    if target.dtype().is_float() {
        let mut target = in_rows(&classes_last(target));
        if smoothing > 0.0 {
            target = target * (1.0 - smoothing) + smoothing / logits.count_of(&[classes], dtype.widened());
        }
        return reduction.apply(against_shares(&in_rows(&logits), &weighted(target, weight)), dtype);
    }
    let Some(weight) = weight else {
        return run(&CROSS_ENTROPY, [logits, target.into()], fused(reduction, smoothing));
    };

    let (logits, weight, labels) = (in_rows(&logits), weight.widened(), target.cast(DType::I64));
    let counts = labels.ne(ignore_index);
    let row_weights = counts.select(weight.take(counts.select(&labels, 0), 0), 0.0);
    let shares = &row_weights * (1.0 - smoothing);
    let inputs = [without_void_rows(&logits, &shares.unsqueeze(-1)).into(), target.into()];
    let mut terms = run(&CROSS_ENTROPY, inputs, fused(Reduction::None, 0.0)).weighted_by(&shares);
    if smoothing > 0.0 {
        let even_share = smoothing / logits.count_of(&[classes], dtype.widened());
        terms += against_shares(&logits, &counts.unsqueeze(-1).select(weight * even_share, 0.0));
    }
    match reduction {
        Reduction::Mean => mean_over_labels(terms.sum(..), row_weights.sum(..), target, dtype),
        _ => reduction.apply(terms, dtype),
    }
}

/// Widened and row-major, as its gradients then are too, so that a trace adds up in the order that eager code does.
#[track_caller]
fn in_rows(x: &Tensor) -> Tensor {
    if x.rank() > 2 { x.widened().flatten(..).reshape(x.shape()) } else { x.widened() }
}

/// Each row's cross-entropy against a share for each class.
#[track_caller]
fn against_shares(logits: &Tensor, shares: &Tensor) -> Tensor {
    -without_void_rows(logits, shares).log_softmax(-1).weighted_by(shares).sum(-1)
}

/// Zeros in place of each row that has no softmax and no share in the loss, so that its gradient is zero too.
#[track_caller]
fn without_void_rows(logits: &Tensor, shares: &Tensor) -> Tensor {
    if logits.numel() == 0 || logits.is_known_finite() {
        return logits.zeroed_unless(None);
    }
    let has_softmax = logits.stop_gradient().max(Keep(-1)).gt(f64::NEG_INFINITY);
    has_softmax.logical_or(shares.any(Keep(-1))).select(logits, 0.0)
}

#[track_caller]
fn classes_last(x: &Tensor) -> Input<'_> {
    if x.rank() > 2 { x.permute(&*channels_last(x.rank(), 1)).into() } else { x.into() }
}

fn is_like(a: &Spec, b: &Spec) -> bool {
    a.shape() == b.shape() && are_alike(a.dtype(), b.dtype())
}

fn check_cross_entropy(logits: &Tensor, target: &Tensor, options: &CrossEntropyOptions) -> Result<()> {
    ensure!(logits.rank() > 0, "the logits must be [classes] or [batch, classes, ...]");
    same_float(&[logits.spec()])?;
    check_smoothing(options.label_smoothing)?;
    let axis = usize::from(logits.rank() > 1);
    if let Some(weight) = &options.weight {
        let wanted = logits.spec().with_shape([logits.shape()[axis]]);
        ensure!(
            is_like(weight.spec(), &wanted),
            "the weight must be {wanted}, one for each class, but is {}",
            weight.spec()
        );
    }
    if target.dtype().is_float() {
        ensure!(
            is_like(target.spec(), logits.spec()),
            "probabilities must be like the logits, and labels must be integers"
        );
        ensure!(options.ignore_index < 0, "ignore_index applies to labels, not to probabilities");
    } else {
        let rows = || logits.shape()[..axis].iter().chain(&logits.shape()[axis + 1..]);
        let fits = rows().eq(target.shape());
        ensure!(fits, "the classes are on axis {axis}, so the labels must have shape {:?}", Vec::from_iter(rows()));
    }
    Ok(())
}
