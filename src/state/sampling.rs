//! Draws from discrete distributions.

use std::ops::Range;

use super::Rng;
use super::rng::{draws, generate, infer_draws, stream_axes, uniform_f64s, words};
use crate::eager::facts::AxisMap;
use crate::eager::{AttrType, Attrs, Batch, Call, Op, attrs, define_ops, run};
use crate::error::{Error, Result, ensure, error};
use crate::kernels::random;
use crate::ops::assertion::assert_none;
use crate::ops::batching::Batched;
use crate::ops::{Operand, same_float};
use crate::tensor::{DType, Spec, Tensor, layout};

define_ops!(
    pub(crate) static RANDOM_INTEGERS: Op = Op::new("RandomIntegers", 1..=1, infer_integers, integers)
        .with_attrs(&[("shape", AttrType::Shape), ("low", AttrType::Int), ("high", AttrType::Int)])
        .with_axes(AxisMap::Leading(1))
        .with_decomposition(decompose_integers);

    pub(crate) static RANDOM_BERNOULLI: Op = Op::new("RandomBernoulli", 2..=2, infer_bernoulli, bernoulli)
        .with_attrs(&[("shape", AttrType::Shape)])
        .with_axes(AxisMap::Indivisible)
        .with_batching(bernoulli_batch)
        .with_decomposition(decompose_bernoulli);

    pub(crate) static RANDOM_CATEGORICAL: Op = Op::new("RandomCategorical", 2..=2, infer_categorical, categorical)
        .with_axes(AxisMap::Leading(1))
        .with_decomposition(decompose_categorical);
);

impl Rng {
    /// i64s that are uniform in a range.
    ///
    /// # Panics
    /// If the range is empty.
    #[track_caller]
    pub fn integers(&self, shape: impl AsRef<[usize]>, range: Range<i64>) -> Tensor {
        let attrs = attrs!(shape = shape.as_ref(), low = range.start, high = range.end);
        run(&RANDOM_INTEGERS, [self.next_stream().into()], attrs)
    }

    /// The i64s `0..len` in a random order.
    #[track_caller]
    pub fn permutation(&self, len: usize) -> Tensor {
        self.bits(&[len]).sort(0).1
    }

    /// Bools that are true with a `probability`, which is broadcast to `shape`.
    ///
    /// # Panics
    /// If a probability is outside 0 to 1.
    #[track_caller]
    pub fn bernoulli(&self, shape: impl AsRef<[usize]>, probability: impl Operand) -> Tensor {
        let probability = probability.into_input(DType::F64);
        let inputs = [self.next_stream().placed_like(&probability).into(), probability];
        run(&RANDOM_BERNOULLI, inputs, attrs!(shape = shape.as_ref()))
    }

    /// An i64 class for each row of `logits`, drawn with the probabilities `logits.softmax(-1)`. The result has all
    /// their axes but the last.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let logits = Tensor::new([f64::NEG_INFINITY, 0.0]).broadcast_to([3, 2]);
    /// assert_eq!(Rng::new(0).categorical(logits), Tensor::new([1i64, 1, 1]));
    /// ```
    ///
    /// # Panics
    /// If a row holds NaN or +∞, or nothing above -∞.
    #[track_caller]
    pub fn categorical(&self, logits: impl Operand) -> Tensor {
        let logits = logits.into_input(DType::F64);
        run(&RANDOM_CATEGORICAL, [self.next_stream().placed_like(&logits).into(), logits], attrs!())
    }
}

fn infer_integers(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let range = attrs.int("low")..attrs.int("high");
    ensure!(!range.is_empty(), "the range {range:?} is empty");
    infer_draws(inputs[0], attrs, DType::I64)
}

fn integers(call: &mut Call) -> Result<Vec<Tensor>> {
    let low = call.attrs.int("low");
    let count = u128::from(call.attrs.int("high").abs_diff(low));
    // The top of a 128-bit fraction times the count: even the widest range has a bias below 2⁻⁶⁴.
    generate(call, |block| {
        let [upper, lower] = random::words(block).map(|word| u128::from(word) * count);
        [low.wrapping_add(((upper + (lower >> 64)) >> 64) as i64)]
    })
}

fn decompose_integers(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (low, count) = (attrs.int("low"), attrs.int("high").abs_diff(attrs.int("low")));
    let words = words(&inputs[0], &[attrs.shape("shape"), &[2]].concat()).unstack(-1);
    let middle = &words[0] * count as i64;
    // Adding the least i64 makes signed numbers compare as unsigned ones.
    let carries = (&middle + high_word(&words[1], count) + i64::MIN).lt(middle + i64::MIN);
    Ok(vec![high_word(&words[0], count) + carries.cast(DType::I64) + low])
}

/// The upper 64 bits of each unsigned product.
fn high_word(words: &Tensor, factor: u64) -> Tensor {
    let (low, high) = (words.low_bits(32), words.shifted_right(32));
    let [factor_low, factor_high] = [factor & u64::from(u32::MAX), factor >> 32].map(|half| half as i64);
    let first = &high * factor_low + (&low * factor_low).shifted_right(32);
    let second = low * factor_high + first.low_bits(32);
    high * factor_high + first.shifted_right(32) + second.shifted_right(32)
}

/// An f64 in [0, 1) for each element of the output.
fn uniform_draws(call: &Call) -> Result<Tensor> {
    draws(call, random::uniform_f64)
}

fn infer_bernoulli(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    same_float(&inputs[1..])?;
    let outputs = infer_draws(inputs[0], attrs, DType::Bool)?;
    let shape = outputs[0].shape();
    let fits = layout::broadcast_shapes(inputs[1].shape(), shape).is_ok_and(|both| *both == *shape);
    ensure!(fits, "the probabilities do not broadcast to {shape:?}");
    Ok(outputs)
}

fn bernoulli_batch(batch: &mut Batch) -> Batched {
    batch.give_batch_axis(0);
    batch.align(1, batch.example.output().len());
    batch.run(batch.attrs()).map(Some)
}

fn bernoulli(call: &mut Call) -> Result<Vec<Tensor>> {
    let probabilities = call.input(1).converted(DType::F64)?;
    match probabilities.values::<f64>().iter().find(|p| !(0.0..=1.0).contains(*p)) {
        Some(&p) => Err(no_probability(p)),
        None => Ok(vec![uniform_draws(call)?.lt(probabilities)]),
    }
}

fn no_probability(p: f64) -> Error {
    error!(InvalidArgument, "the probability {p} is not from 0 to 1")
}

fn decompose_bernoulli(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let p = inputs[1].cast(DType::F64);
    assert_none(&p.ge(0.0).logical_and(p.le(1.0)).logical_not(), &[&p], |witnesses, _| {
        no_probability(witnesses[1].item())
    })?;
    Ok(vec![uniform_f64s(&inputs[0], attrs.shape("shape")).lt(p)])
}

fn infer_categorical(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    same_float(&inputs[1..])?;
    match inputs[1].shape() {
        [rows @ .., 1..=usize::MAX] => {
            let streams = stream_axes(inputs[0])?;
            ensure!(rows.starts_with(streams), "the logits must start with the axes {streams:?} of the streams");
            Ok(vec![Spec::new(rows, DType::I64)])
        }
        _ => Err(error!(InvalidArgument, "the logits need a last axis with at least one class")),
    }
}

fn categorical(call: &mut Call) -> Result<Vec<Tensor>> {
    let logits = call.input(1).cast(DType::F64);
    let largest = logits.max(-1);
    if let Some((row, value)) = largest.to_f64s().into_iter().enumerate().find(|(_, value)| !value.is_finite()) {
        return Err(no_distribution(row as i64, value));
    }
    Ok(vec![chosen(logits, &largest, &uniform_draws(call)?)])
}

fn decompose_categorical(inputs: &[Tensor], _: &Attrs) -> Result<Vec<Tensor>> {
    let (streams, logits) = (&inputs[0], inputs[1].cast(DType::F64));
    let largest = logits.max(-1);
    assert_none(&largest.is_finite().logical_not(), &[&largest], |witnesses, _| {
        no_distribution(witnesses[0].item(), witnesses[1].item())
    })?;
    Ok(vec![chosen(logits, &largest, &uniform_f64s(streams, &largest.shape()[streams.rank() - 1..]))])
}

fn no_distribution(row: i64, largest: f64) -> Error {
    error!(InvalidArgument, "row {row} of the logits is no distribution: its largest is {largest}")
}

/// The class of each row on which its uniform draw falls.
fn chosen(logits: Tensor, largest: &Tensor, draws: &Tensor) -> Tensor {
    let cumulative = (logits - largest.unsqueeze(-1)).exp().cumsum(-1);
    let last = cumulative.shape()[cumulative.rank() - 1] - 1;
    let threshold = draws.unsqueeze(-1) * cumulative.narrow(-1, last, 1);
    cumulative.gt(threshold).argmax(-1)
}
