//! Layer, RMS, group and batch normalisation.

use super::batching::Batched;
use super::channels::{in_order, inner_len, nearest_order};
use super::decomposing::{widened, with_trailing_axes};
use super::operand::{nearest, unrounded};
use super::{Keep, Operand, same_float};
use crate::eager::facts::Share::{Cut, Term, Whole};
use crate::eager::facts::{Autocast, AxisMap, CallSpec, Linearity, Way};
use crate::eager::{AttrType, Attrs, Batch, Call, Input, Op, attrs, autocast, by_float, define_ops, run, run_all};
use crate::error::{OrPanic, Result, ensure};
use crate::kernels::math::Real;
use crate::kernels::pool::Scratch;
use crate::kernels::rows::channel_norm::ChannelNorm;
use crate::kernels::rows::row_norm::RowNorm;
use crate::tensor::{Element, Spec, Tensor};

const EPS: &[(&str, AttrType)] = &[("eps", AttrType::Float)];
const GROUPED: &[(&str, AttrType)] = &[("groups", AttrType::Int), EPS[0]];

define_ops!(
    // These take x, the weight and, but for RmsNorm, the bias.
    pub(crate) static LAYER_NORM: Op = Op::new("LayerNorm", 3..=3, infer_rows, by_float!(rows))
        .with_attrs(EPS)
        .with_axes(AxisMap::Listed(by_rows))
        .with_batching(rows_batch)
        .with_autocast(Autocast::Full)
        .with_decomposition(widened!(|x, attrs| decompose(Kind::Layer, x, attrs)));

    pub(crate) static RMS_NORM: Op = Op::new("RmsNorm", 2..=2, infer_rows, by_float!(rows))
        .with_attrs(EPS)
        .with_axes(AxisMap::Listed(by_rows))
        .with_batching(rows_batch)
        .with_autocast(Autocast::Full)
        .with_decomposition(widened!(|x, attrs| decompose(Kind::Rms, x, attrs)));

    pub(crate) static GROUP_NORM: Op = Op::new("GroupNorm", 3..=3, infer_groups, by_float!(reads_halves channels))
        .with_attrs(GROUPED)
        .with_axes(AxisMap::Listed(|call| vec![call.carrying(0, 1), by_channels(call, 1).grouped()]))
        .with_autocast(Autocast::Full)
        .with_decomposition(widened!(|x, attrs| decompose(Kind::Group, x, attrs)));

    pub(crate) static BATCH_NORM: Op = Op::new("BatchNorm", 3..=3, infer_batch, by_float!(reads_halves channels))
        .with_attrs(EPS)
        .with_axes(AxisMap::Listed(|call| vec![by_channels(call, 1)]))
        .with_autocast(Autocast::Full)
        .with_decomposition(widened!(|x, attrs| decompose(Kind::Batch, x, attrs)));

    // These take the output's gradient, x and the weight, and return the gradients of x, the weight and a bias.
    pub(crate) static LAYER_NORM_GRAD: Op = Op::new("LayerNormGrad", 3..=3, infer_rows_grad, by_float!(rows_grad))
        .with_attrs(EPS)
        .with_axes(AxisMap::Listed(|call| (0..call.output().len() - 1).map(summing_parameters).collect()))
        .with_batching(|batch| rows_grad_batch(batch, &LAYER_NORM))
        .linear(Linearity::In(0))
        .with_autocast(Autocast::Full)
        .with_decomposition(widened!(|x, attrs| decompose_grad(Kind::Layer, x, attrs)));

    pub(crate) static RMS_NORM_GRAD: Op = Op::new("RmsNormGrad", 3..=3, infer_rows_grad, by_float!(rows_grad))
        .with_attrs(EPS)
        .with_axes(AxisMap::Listed(|call| (0..call.output().len() - 1).map(summing_parameters).collect()))
        .with_batching(|batch| rows_grad_batch(batch, &RMS_NORM))
        .linear(Linearity::In(0))
        .with_autocast(Autocast::Full)
        .with_decomposition(widened!(|x, attrs| decompose_grad(Kind::Rms, x, attrs)));

    pub(crate) static GROUP_NORM_GRAD: Op =
        Op::new("GroupNormGrad", 3..=3, |i, a| infer_grad(i, a, infer_groups), by_float!(reads_halves channels_grad))
            .with_attrs(GROUPED)
            .with_axes(AxisMap::Listed(|call| vec![summing_parameters(0), by_channels(call, 2).grouped()]))
            .linear(Linearity::In(0))
            .with_autocast(Autocast::Full)
            .with_decomposition(widened!(|x, attrs| decompose_grad(Kind::Group, x, attrs)));

    pub(crate) static BATCH_NORM_GRAD: Op =
        Op::new("BatchNormGrad", 3..=3, |i, a| infer_grad(i, a, infer_batch), by_float!(reads_halves channels_grad))
            .with_attrs(EPS)
            .with_axes(AxisMap::Listed(|call| vec![by_channels(call, 2)]))
            .linear(Linearity::In(0))
            .with_autocast(Autocast::Full)
            .with_decomposition(widened!(|x, attrs| decompose_grad(Kind::Batch, x, attrs)));
);

impl Tensor {
    /// `(x - mean) / sqrt(variance + eps) * weight + bias`, by the mean and biased variance of the last axis.
    ///
    /// The weight and bias usually have that axis's length, but any that broadcast will do. For none, pass 1 and 0.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let x = Tensor::new([[1.0, 3.0], [1e9, 1e9 - 8.0]]);
    /// assert_eq!(x.layer_norm(1.0, 0.0, 0.0), Tensor::new([[-1.0, 1.0], [1.0, -1.0]]));
    /// ```
    ///
    /// # Panics
    /// If the dtypes are not one float, the shapes do not fit, or `eps` is negative.
    #[track_caller]
    pub fn layer_norm(&self, weight: impl Operand, bias: impl Operand, eps: f64) -> Tensor {
        let [x, weight, bias] = self.with_parameters(weight, bias);
        let (weight, bias) = (x.per_index(-1, weight), x.per_index(-1, bias));
        if weight.rank() > 1 || bias.rank() > 1 {
            return (x.layer_norm(1, 0, eps) * &*weight + &*bias).rounded_to(self.dtype());
        }
        run(&LAYER_NORM, [x, weight, bias], attrs!(eps = eps)).rounded_to(self.dtype())
    }

    /// `x / sqrt(mean(x²) + eps) * weight`, by the mean over the last axis.
    ///
    /// # Panics
    /// As [`layer_norm`](Self::layer_norm) does.
    #[track_caller]
    pub fn rms_norm(&self, weight: impl Operand, eps: f64) -> Tensor {
        let [x, weight, _] = self.with_parameters(weight, 0);
        let weight = x.per_index(-1, weight);
        if weight.rank() > 1 {
            return (x.rms_norm(1, eps) * &*weight).rounded_to(self.dtype());
        }
        run(&RMS_NORM, [x, weight], attrs!(eps = eps)).rounded_to(self.dtype())
    }

    /// Normalises each sample of `[batch, channels, ...]` within each of `groups` runs of channels, then applies a
    /// weight and a bias for each channel. For none, pass 1 and 0.
    ///
    /// # Panics
    /// If the dtypes are not one float, the shapes do not fit, `groups` does not divide the channels, or `eps` is
    /// negative.
    #[track_caller]
    pub fn group_norm(&self, groups: usize, weight: impl Operand, bias: impl Operand, eps: f64) -> Tensor {
        let [x, weight, bias] = self.with_parameters(weight, bias);
        let (weight, bias) = (x.per_index(1, weight), x.per_index(1, bias));
        run(&GROUP_NORM, [x, weight, bias], attrs!(groups = groups, eps = eps)).rounded_to(self.dtype())
    }

    /// Normalises each channel of `[batch, channels, ...]` by this batch's statistics, as in training, then applies
    /// a weight and a bias for each channel. Returns the result, each channel's mean, and its biased variance.
    ///
    /// # Panics
    /// If the dtypes are not one float, the shapes do not fit, or `eps` is negative.
    #[track_caller]
    pub fn batch_norm(&self, weight: impl Operand, bias: impl Operand, eps: f64) -> (Tensor, Tensor, Tensor) {
        let [x, weight, bias] = self.with_parameters(weight, bias);
        let (weight, bias) = (x.per_index(1, weight), x.per_index(1, bias));
        let outputs = run_all(&BATCH_NORM, vec![x, weight, bias], attrs!(eps = eps)).or_panic();
        let [y, mean, variance] = outputs.try_into().expect("it has three outputs");
        (y.rounded_to(self.dtype()), mean.rounded_to(self.dtype()), variance.rounded_to(self.dtype()))
    }

    /// This tensor, a weight and a bias. Half floats are widened if a scalar or a step between ops would be rounded.
    #[track_caller]
    fn with_parameters<'a>(&'a self, weight: impl Operand + 'a, bias: impl Operand + 'a) -> [Input<'a>; 3] {
        let dtype = autocast::full(self.dtype());
        let scalars = [None, weight.beside_halves(dtype), bias.beside_halves(dtype)];
        let x = if dtype == self.dtype() { self.into() } else { self.widened().into() };
        let inputs = [x, weight.into_input(dtype), bias.into_input(dtype)];
        let is_composed = inputs[1..].iter().any(|it: &Input| it.rank() > 1);
        if (is_composed || scalars.iter().flatten().any(|&value| nearest(value, dtype) != value))
            && let Some(wide) = unrounded(&inputs, &scalars)
        {
            return wide.try_into().expect("there are three");
        }
        inputs
    }

    /// A weight or bias, with a single value repeated for each index of an axis.
    #[track_caller]
    fn per_index<'a>(&self, axis: isize, values: Input<'a>) -> Input<'a> {
        match if axis < 0 { self.shape().last() } else { self.shape().get(axis as usize) } {
            Some(&len) if values.rank() == 0 || (values.shape() == [1] && len != 1) => {
                values.into_owned().placed_like(self).broadcast_to([len]).into()
            }
            _ => values,
        }
    }
}

/// Checks x, the parameters after it, and `eps`.
fn check(inputs: &[&Spec], attrs: &Attrs, len: usize, unit: &str) -> Result<()> {
    same_float(inputs)?;
    let fit = inputs[1..].iter().all(|spec| spec.shape() == [len]);
    ensure!(fit, "a weight or bias must have shape [{len}], with one value for each {unit}");
    ensure!(attrs.float("eps") >= 0.0, "eps must be at least 0, but is {}", attrs.float("eps"));
    Ok(())
}

fn infer_rows(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let x = inputs[0];
    ensure!(x.rank() > 0, "a scalar has no axis to normalise");
    check(inputs, attrs, x.shape()[x.rank() - 1], "index of the last axis")?;
    Ok(vec![x.clone()])
}

fn infer_batch(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let x = inputs[0];
    ensure!(x.rank() >= 2, "the input must be [batch, channels, ...]");
    check(inputs, attrs, x.shape()[1], "channel, which is axis 1")?;
    Ok(vec![x.clone(), inputs[1].clone(), inputs[1].clone()])
}

fn infer_groups(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    infer_batch(inputs, attrs)?;
    let (channels, groups) = (inputs[0].shape()[1], attrs.int("groups"));
    ensure!(groups > 0 && channels as i64 % groups == 0, "{channels} channels do not divide into {groups} groups");
    Ok(vec![inputs[0].clone()])
}

fn infer_grad(
    inputs: &[&Spec],
    attrs: &Attrs,
    forward: fn(&[&Spec], &Attrs) -> Result<Vec<Spec>>,
) -> Result<Vec<Spec>> {
    ensure!(forward(&inputs[1..], attrs)?[0] == *inputs[0], "the gradient must be like the input");
    Ok(vec![inputs[1].clone(), inputs[2].clone(), inputs[2].clone()])
}

fn infer_rows_grad(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    infer_grad(inputs, attrs, infer_rows)
}

fn by_rows(call: &CallSpec) -> Vec<Way> {
    (0..call.output().len() - 1).map(|axis| call.carrying(axis, 1)).collect()
}

/// The inputs after the first `images`, and the outputs after the first, hold a value for each channel.
fn by_channels(call: &CallSpec, images: usize) -> Way {
    call.way(&[Cut(1), Cut(usize::from(images > 1)), Cut(0)], &[Cut(1), Cut(0), Cut(0)])
}

/// For a gradient: each part of an axis adds its term to the gradients of the weight and the bias.
fn summing_parameters(axis: usize) -> Way {
    Way::new(&[Cut(axis), Cut(axis), Whole], &[Cut(axis), Term, Term])
}

/// Where the examples have weights or biases of their own, the op only normalises.
fn rows_batch(batch: &mut Batch) -> Batched {
    if !batch.batched[1..].contains(&true) {
        return batch.run(batch.attrs()).map(Some);
    }
    (0..batch.inputs.len()).for_each(|index| batch.align(index, batch.example.output().len()));
    let given: Vec<_> = batch.inputs.iter().map(Tensor::widened).collect();
    let scaled = (batch.call)(with_neutral_parameters(&given[0], given.len()), batch.attrs())?.remove(0) * &given[1];
    let shifted = if let Some(bias) = given.get(2) { scaled + bias } else { scaled };
    Ok(Some(vec![shifted.into_dtype(batch.output_specs()[0].dtype())]))
}

/// The op would add up the gradients of the weight and the bias over all the examples, so it gives only that of x.
fn rows_grad_batch(batch: &mut Batch, forward: &'static Op) -> Batched {
    let (attrs, rank) = (batch.attrs(), batch.example.output().len());
    let x = batch.inputs[1].widened();
    let neutral = with_neutral_parameters(&x, *forward.arity().end());
    let normalised = run_all(forward, neutral.iter().map(Input::from).collect(), attrs.clone())?.remove(0);
    batch.give_batch_axis(0);
    batch.align(2, rank);
    let (g, rows) = (batch.inputs[0].widened(), Vec::from_iter(1..rank));
    let inputs = vec![&g * batch.inputs[2].widened(), x.broadcast_to(g.shape()), neutral[1].clone()];
    let gradients = [(batch.call)(inputs, attrs)?.remove(0), (&g * normalised).sum(&rows), g.sum(&rows)];
    Ok(Some(gradients.map(|gradient| gradient.into_dtype(batch.output_specs()[0].dtype())).into()))
}

/// The first `count` of `x`, a weight of ones and a bias of zeros.
fn with_neutral_parameters(x: &Tensor, count: usize) -> Vec<Tensor> {
    [x.clone()]
        .into_iter()
        .chain(
            [1, 0]
                .iter()
                .take(count - 1)
                .map(|&value| x.per_index(-1, Tensor::scalar(value, x.dtype()).into()).into_owned()),
        )
        .collect()
}

fn row_norm<'a, T: Element>(call: &Call, x: &'a Tensor, weight: &'a Tensor) -> RowNorm<'a, T> {
    let centred = [&LAYER_NORM, &LAYER_NORM_GRAD].contains(&call.op());
    RowNorm { x: x.values(), weight: weight.values(), eps: call.attrs().float("eps"), centred }
}

fn rows<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (x, weight) = (call.input(0).row_major()?, call.input(1).row_major()?);
    let (bias, zeros) = (call.inputs().nth(2).map(Tensor::row_major).transpose()?, Scratch::zeroed(weight.numel()));
    let bias = bias.as_ref().map_or(&*zeros, |bias| bias.values());
    Ok(vec![Tensor::build(x.shape(), |out| row_norm::<T>(call, &x, &weight).forward(bias, out))?])
}

fn rows_grad<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (g, x, weight) = (call.input(0).row_major()?, call.input(1).row_major()?, call.input(2).row_major()?);
    let [mut dx, mut dweight, mut dbias] = allocate(&x, &weight, &(0..x.rank()).collect::<Vec<_>>())?;
    row_norm::<T>(call, &x, &weight).backward(g.values(), dx.values_mut(), dweight.values_mut(), dbias.values_mut());
    Ok(vec![dx, dweight, dbias])
}

/// A tensor like `x`, laid out in `order`, and two like `weight`.
fn allocate(x: &Tensor, weight: &Tensor, order: &[usize]) -> Result<[Tensor; 3]> {
    let like_x = Tensor::allocate_in_order(x.spec(), order.iter().copied())?;
    Ok([like_x, Tensor::allocate(weight.spec())?, Tensor::allocate(weight.spec())?])
}

/// `x` is dense in `order`. `None` if it is empty.
fn channel_norm<'a, T: Element>(
    call: &Call,
    x: &'a Tensor,
    order: &[usize],
    weight: &'a Tensor,
) -> Option<ChannelNorm<'a, T>> {
    let (channels, inner) = (weight.numel(), inner_len(x.shape(), order, 1));
    let (samples, groups) = match call.attrs().get("groups") {
        Some(_) => (x.shape()[0], call.attrs().int("groups") as usize),
        None => (1, channels),
    };
    (x.numel() > 0).then(|| ChannelNorm {
        x: x.source().data,
        samples,
        outer: x.numel() / (samples * channels * inner),
        inner,
        weight: weight.values(),
        channels_per_group: channels / groups,
        eps: call.attrs().float("eps"),
        units: None,
    })
}

/// The values for each channel are few, so they are computed on as a copy.
fn per_channel<T: Element>(values: &Tensor) -> Result<Tensor> {
    Ok(values.in_dtype(T::DTYPE)?.row_major()?.into_owned())
}

fn rounded(outputs: [Tensor; 3], call: &Call) -> Result<Vec<Tensor>> {
    outputs.iter().zip(call.outputs).map(|(y, spec)| Ok(y.in_dtype(spec.dtype())?.into_owned())).collect()
}

fn channels<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let order = nearest_order(call.input(0), 1);
    let x = in_order(call.input(0), &order)?;
    let (weight, bias) = (per_channel::<T>(call.input(1))?, per_channel::<T>(call.input(2))?);
    let [mut y, mut mean, mut variance] = allocate(&x, &weight, &order)?;
    let moments = channel_norm::<T>(call, &x, &order, &weight).map(|norm| norm.forward(bias.values(), y.target()));
    if *call.op() == GROUP_NORM {
        return Ok(vec![y]);
    }
    for (channel, (mean, variance)) in mean.values_mut().iter_mut().zip(variance.values_mut()).enumerate() {
        [*mean, *variance] = moments.as_ref().map_or([f64::NAN; 2], |moments| moments[channel]).map(T::of);
    }
    rounded([y, mean, variance], call)
}

fn channels_grad<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let order = nearest_order(call.input(1), 1);
    let (g, x) = (in_order(call.input(0), &order)?, in_order(call.input(1), &order)?);
    let weight = per_channel::<T>(call.input(2))?;
    let [mut dx, mut dweight, mut dbias] = allocate(&x, &weight, &order)?;
    match channel_norm::<T>(call, &x, &order, &weight) {
        Some(norm) => norm.backward(g.source().data, dx.target(), dweight.values_mut(), dbias.values_mut()),
        None => [&mut dweight, &mut dbias].into_iter().for_each(|sums| sums.values_mut().fill(T::zero())),
    }
    rounded([dx, dweight, dbias], call)
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Layer,
    Rms,
    Group,
    Batch,
}

/// An input, in a shape in which each set that shares its statistics lies along some `axes`.
struct Standardised {
    values: Tensor,
    axes: Keep<Vec<usize>>,
    mean: Tensor,
    variance: Tensor,
    /// 1 / √(variance + eps).
    scale: Tensor,
    /// The axis of the input along which the weight lies.
    weighted: usize,
}

impl Standardised {
    fn new(kind: Kind, x: &Tensor, attrs: &Attrs) -> Self {
        let (rank, shape) = (x.rank(), x.shape());
        let (x, axes, weighted) = match kind {
            Kind::Layer | Kind::Rms => (x.clone(), vec![rank - 1], rank - 1),
            Kind::Batch => (x.clone(), (0..rank).filter(|&axis| axis != 1).collect(), 1),
            Kind::Group => {
                let groups = attrs.int("groups") as usize;
                (x.reshape([shape[0], groups, shape[1..].iter().product::<usize>() / groups]), vec![2], 1)
            }
        };
        let (mut deviations, mut mean) = (x.clone(), Tensor::scalar(0.0, x.dtype()));
        if kind != Kind::Rms {
            // Measuring from a member of the set keeps the digits of a spread that its mean dwarfs.
            if x.numel() > 0 {
                let first = axes.iter().fold(x.clone(), |x, &axis| x.narrow(axis as isize, 0, 1));
                mean = first.is_finite().select(first, 0.0);
                deviations -= &mean;
            }
            let offset = deviations.mean(Keep(&axes));
            (deviations, mean) = (deviations - &offset, mean + offset);
        }
        let variance = deviations.square().mean(Keep(&axes));
        let scale = (&variance + attrs.float("eps")).rsqrt();
        Self { values: deviations * &scale, axes: Keep(axes), mean, variance, scale, weighted }
    }
}

fn decompose(kind: Kind, inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, Standardised { values, mean, variance, weighted, .. }) =
        (&inputs[0], Standardised::new(kind, &inputs[0], attrs));
    let aligned = |parameter| with_trailing_axes(parameter, x.rank() - weighted - 1);
    let mut y = values.reshape(x.shape()) * aligned(&inputs[1]);
    if let Some(bias) = inputs.get(2) {
        y += aligned(bias);
    }
    Ok(if kind == Kind::Batch {
        vec![y, mean.reshape(inputs[1].shape()), variance.reshape(inputs[1].shape())]
    } else {
        vec![y]
    })
}

fn decompose_grad(kind: Kind, inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (g, Standardised { values, axes, scale, weighted, .. }) =
        (&inputs[0], Standardised::new(kind, &inputs[1], attrs));
    let of_values = (g * with_trailing_axes(&inputs[2], g.rank() - weighted - 1)).reshape(values.shape());
    let mut dx = &of_values - (&of_values * &values).mean(axes.clone()) * &values;
    if kind != Kind::Rms {
        dx -= of_values.mean(axes);
    }
    let others: Vec<_> = (0..g.rank()).filter(|&axis| axis != weighted).collect();
    Ok(vec![(dx * scale).reshape(g.shape()), (g * values.reshape(g.shape())).sum(&others), g.sum(&others)])
}
