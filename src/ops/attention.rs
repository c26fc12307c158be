//! Scaled dot-product attention.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use super::batching::Batched;
use super::batching::moved;
use super::decomposing::{filled, repeat_each, widened};
use super::{Keep, Operand, or_refuse, same_float};
use crate::eager::facts::{Autocast, AxisMap, CallSpec, Linearity, Way};
use crate::eager::{AttrType, Attrs, Batch, Call, Input, Op, attrs, by_float, define_ops, run_all};
use crate::error::{OrPanic, Result, ensure};
use crate::kernels::attention::{Attention, Heads};
use crate::kernels::simd::Lane;
use crate::tensor::{DType, Element, Shape, Spec, Tensor, layout};

define_ops!(
    /// Inputs: query, key and value as `[batch, heads, positions, features]`, and perhaps a mask to add to the scores.
    /// Outputs: the result, and the bits of the softmax's statistics. Those are integers because they are only a shortcut
    /// for the backward kernel, with no derivative of their own.
    pub(crate) static ATTENTION: Op = Op::new("Attention", 3..=4, infer, by_float!(reads_halves forward))
        .with_attrs(ATTRS)
        .with_axes(AxisMap::Listed(|call| by_batch(call, 3)))
        .with_batching(attention_batch)
        .with_flops(|call| flops(call, 0, [1, 1]))
        .with_autocast(Autocast::Half)
        .with_decomposition(widened!(decompose))
        .with_defaults(|| attrs!(causal = false, offset = 0));

    /// Inputs: the result's gradient, the two outputs of `Attention`, and then its inputs.
    /// Outputs: the gradients for query, key and value.
    pub(crate) static ATTENTION_GRADIENT: Op =
        Op::new("AttentionGradient", 6..=7, infer_gradient, by_float!(reads_halves backward))
            .with_attrs(ATTRS)
            .with_axes(AxisMap::Listed(|call| by_batch(call, 6)))
            .with_batching(|batch| with_masks_joined(batch, 6))
            .linear(Linearity::In(0))
            // The scores are computed again, and each of the two products has two gradients.
            .with_flops(|call| flops(call, 3, [3, 2]))
            .with_autocast(Autocast::Half)
            .with_decomposition(widened!(decompose_gradient))
            .with_defaults(|| attrs!(causal = false, offset = 0));
);

const ATTRS: &[(&str, AttrType)] = &[("scale", AttrType::Float), ("causal", AttrType::Bool), ("offset", AttrType::Int)];

/// Which keys each query of [`Tensor::attention`] sees, and how its scores are scaled.
#[derive(Clone, Debug, Default)]
pub struct AttentionOptions {
    mask: Option<Tensor>,
    causal: bool,
    offset: usize,
    scale: Option<f64>,
    pub(crate) dropout: Option<WeightDropout>,
}

/// What drops some weights. It is a closure because generators are made above the ops.
#[derive(Clone)]
pub(crate) struct WeightDropout(pub(crate) Arc<dyn Fn(&Tensor) -> Tensor + Send + Sync + RefUnwindSafe>);

impl fmt::Debug for WeightDropout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Dropout")
    }
}

impl AttentionOptions {
    /// Every query sees every key, and scores are divided by the square root of the number of features.
    pub fn new() -> Self {
        Self::default()
    }

    /// A mask that broadcasts to `[.., queries, keys]`. A `bool` one is true where the query may see the key. A float
    /// one is added to the scores, and can be differentiated. It applies together with [`causal`](Self::causal).
    #[track_caller]
    pub fn mask(self, mask: impl Operand) -> Self {
        let dtype = mask.dtype();
        Self { mask: Some(mask.into_input(dtype).into_owned()), ..self }
    }

    /// Whether query `i` sees only the keys up to `i`.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Causal attention for queries that come after `cached` earlier keys: query `i` sees the keys up to `cached + i`.
    pub fn causal_offset(self, cached: usize) -> Self {
        Self { causal: true, offset: cached, ..self }
    }

    /// Multiplies the scores by this instead.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides the keys where `visible` is false, as well as those that the mask so far hides.
    #[cfg(feature = "train")]
    #[track_caller]
    pub(crate) fn also_hiding(self, visible: &Tensor) -> Self {
        let mask = match &self.mask {
            None => visible.clone(),
            Some(mask) if mask.dtype() == DType::Bool => visible.select(mask, visible),
            Some(mask) => visible.select(mask, f64::NEG_INFINITY),
        };
        Self { mask: Some(mask), ..self }
    }

    fn scale_for(&self, query: &Tensor) -> f64 {
        self.scale.unwrap_or_else(|| (query.shape()[query.rank() - 1].max(1) as f64).sqrt().recip())
    }
}

impl Tensor {
    /// `softmax(self · keyᵀ · scale + mask) · value`, for queries `[.., queries, features]`, keys
    /// `[.., keys, features]` and values `[.., keys, width]`. A query that sees no key gives zeros, and a
    /// hidden key changes nothing, even if it or its value is infinite or NaN.
    ///
    /// The leading axes broadcast. With `[batch, heads, positions, features]`, keys and values may also have fewer
    /// heads than the queries, and then each serves a run of neighbouring query heads.
    ///
    /// The scores are never stored, so memory is linear in the sequence, for the gradient too. Only dropout, higher
    /// derivatives and the gradient of a mask build the whole matrix.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (zeros, value) = (Tensor::zeros([3, 8], DType::F64), Tensor::new([[2.0], [4.0], [9.0]]));
    /// let running_mean = zeros.attention(&zeros, &value, AttentionOptions::new().causal(true));
    /// assert_eq!(running_mean.to_vec::<f64>(), [2.0, 3.0, 5.0]);
    /// ```
    ///
    /// # Panics
    /// If the shapes or dtypes do not fit each other.
    #[track_caller]
    pub fn attention(&self, key: impl Operand, value: impl Operand, options: AttentionOptions) -> Tensor {
        self.attended(&key.into_input(self.dtype()), &value.into_input(self.dtype()), options)
    }

    /// The weights that [`attention`](Self::attention) gives each key, `[.., queries, keys]`, to look at or to drop out.
    ///
    /// # Panics
    /// If the shapes or dtypes do not fit each other.
    #[track_caller]
    pub fn attention_weights(&self, key: impl Operand, options: AttentionOptions) -> Tensor {
        let key = key.into_input(self.dtype());
        let given: Vec<&Tensor> = [self, &key, &key].into_iter().chain(&options.mask).collect();
        let checked = leading_axes(&given).and_then(|_| same_float(&[self.spec(), key.spec()]));
        or_refuse("AttentionWeights", &given, checked);
        self.widened_weights(&key, &options).0.into_dtype(self.dtype())
    }

    #[track_caller]
    fn widened_weights(&self, key: &Tensor, options: &AttentionOptions) -> (Tensor, Seen) {
        let seen = Seen::new(self, key, options.mask.as_ref(), options.causal.then_some(options.offset));
        let keys = seen.keys(self.for_each_head(key.widened()));
        let weights = seen.weights((seen.queries(self.widened()) * options.scale_for(self)).matmul(keys.t()));
        (if let Some(dropout) = &options.dropout { dropout.0(&weights) } else { weights }, seen)
    }

    /// Keys or values whose heads each serve a run of these queries' heads, with one for each.
    #[track_caller]
    fn for_each_head(&self, shared: Tensor) -> Tensor {
        match (self.shape(), shared.shape()) {
            (&[.., heads, _, _], &[.., fewer, _, _]) if (2..heads).contains(&fewer) => {
                repeat_each(&shared, shared.rank() - 3, heads / fewer)
            }
            _ => shared,
        }
    }

    #[track_caller]
    fn attended(&self, key: &Tensor, value: &Tensor, options: AttentionOptions) -> Tensor {
        let given: Vec<&Tensor> = [self, key, value].into_iter().chain(&options.mask).collect();
        let [leading, key_leading] = or_refuse("Attention", &given, leading_axes(&given));
        if options.dropout.is_some() {
            or_refuse("Attention", &given, same_float(&[self.spec(), key.spec(), value.spec()]));
            let (weights, seen) = self.widened_weights(key, &options);
            return weights.matmul(seen.keys(self.for_each_head(value.widened()))).into_dtype(self.dtype());
        }
        let scale = options.scale_for(self);
        let mut inputs = vec![with_four_axes(self, &leading)];
        inputs.extend([with_four_axes(key, &key_leading), with_four_axes(value, &key_leading)]);
        if let Some(mut mask) = options.mask {
            if mask.dtype() == DType::Bool {
                mask = mask.select(Tensor::scalar(0.0, self.dtype()), Tensor::scalar(f64::NEG_INFINITY, self.dtype()));
            }
            // Up to three axes broadcast within the op, whatever the batch is made of.
            if mask.rank() > 3 && leading.len() > 2 {
                let heads = &mask.shape()[mask.rank() - 3..][..1];
                mask = with_four_axes(&mask, &[&leading[..leading.len() - 1], heads].concat()).into_owned();
            }
            inputs.push(mask.into());
        }
        let attrs = attrs!(scale = scale, causal = options.causal, offset = options.offset);
        let result = run_all(&ATTENTION, inputs, attrs).or_panic().remove(0);
        if leading.len() == 2 { result } else { result.reshape([&leading, &result.shape()[2..]].concat()) }
    }
}

/// Attention's masking in ordinary ops, on widened floats.
pub(crate) struct Seen {
    /// Whether each query sees each key, with two axes or more. `None` if all do.
    visible: Option<Tensor>,
    /// A float mask.
    added: Option<Tensor>,
    /// Only a mask can hide every key from a query.
    is_masked: bool,
}

impl Seen {
    #[track_caller]
    pub(crate) fn new(query: &Tensor, key: &Tensor, mask: Option<&Tensor>, causal_offset: Option<usize>) -> Self {
        let [queries, keys] = [query, key].map(|x| x.shape()[x.rank() - 2]);
        let added = mask.filter(|mask| mask.dtype() != DType::Bool).map(Tensor::widened);
        let by_mask = added.as_ref().map(|added| added.ne(f64::NEG_INFINITY)).or(mask.cloned());
        let by_order = causal_offset
            .filter(|&offset| offset < keys.saturating_sub(1))
            .map(|offset| query.positions(keys).le(query.positions(queries).unsqueeze(-1) + offset));
        let visible = match (by_mask, by_order) {
            (Some(by_mask), Some(by_order)) => Some(by_mask.logical_and(by_order)),
            (Some(by_mask), None) if by_mask.rank() < 2 => Some(by_mask.reshape([1, by_mask.numel()])),
            (by_mask, by_order) => by_mask.or(by_order),
        };
        Self { visible, added, is_masked: mask.is_some() }
    }

    /// Zeros in place of the queries that see no key, so that what they hold reaches no product.
    #[track_caller]
    pub(crate) fn queries(&self, query: Tensor) -> Tensor {
        match &self.visible {
            Some(visible) if self.is_masked && !query.is_known_finite() => visible.any(Keep(-1)).select(query, 0.0),
            _ => query,
        }
    }

    /// The same for the keys or values that no query sees. They may have fewer heads than the mask.
    #[track_caller]
    pub(crate) fn keys(&self, key: Tensor) -> Tensor {
        let Some(visible) = self.visible.as_ref().filter(|_| !key.is_known_finite()) else { return key };
        let mut seen = visible.any(-2);
        if let ([batch @ .., heads, keys], &[.., key_heads, _, _]) = (seen.shape(), key.shape())
            && (1..*heads).contains(&key_heads)
        {
            seen = seen.reshape([batch, &[key_heads, heads / key_heads, *keys]].concat()).any(-2);
        }
        seen.unsqueeze(-1).select(key, 0.0)
    }

    /// The softmax of the masked scores. A row that sees no key gives zeros.
    #[track_caller]
    pub(crate) fn weights(&self, mut scores: Tensor) -> Tensor {
        if scores.numel() == 0 {
            return scores;
        }
        if let Some(added) = &self.added {
            scores += added;
        }
        if let Some(visible) = &self.visible {
            scores = visible.select(scores, f64::NEG_INFINITY);
        }
        if !self.is_masked {
            return scores.softmax(-1);
        }
        let sees_nothing = scores.stop_gradient().max(Keep(-1)).eq(f64::NEG_INFINITY);
        sees_nothing.select(0.0, sees_nothing.select(0.0, scores).softmax(-1))
    }
}

/// The queries and their weights, with the queries of all the heads that share a key head as rows of one matrix.
#[track_caller]
pub(crate) fn grouped_weights(query: &Tensor, key: &Tensor, seen: &Seen, scale: f64) -> (Tensor, Tensor) {
    let ([batch, heads, queries, features], [_, key_heads, keys, _]) = (query.dims(), key.dims());
    let rows = heads / key_heads.max(1) * queries;
    let query = query.reshape([batch, key_heads, rows, features]);
    let scores = (&query * scale).matmul(key.t()).reshape([batch, heads, queries, keys]);
    (query, seen.weights(scores).reshape([batch, key_heads, rows, keys]))
}

/// The axes before the last two that queries broadcast to, and those that keys and values do.
fn leading_axes(given: &[&Tensor]) -> Result<[Shape; 2]> {
    ensure!(given[..3].iter().all(|x| x.rank() >= 2), "query, key and value each need axes for positions and features");
    let [query, key, value] = [0, 1, 2].map(|index| &given[index].shape()[..given[index].rank() - 2]);
    let mut shared = layout::broadcast_shapes(key, value)?;
    let mut key_heads = None;
    if let (Some(&heads), Some(fewer)) = (query.last(), shared.last_mut())
        && (*fewer == 1 || query.len() >= 2 && *fewer != 0 && heads.is_multiple_of(*fewer))
    {
        key_heads = Some(std::mem::replace(fewer, heads));
    }
    let leading = layout::broadcast_shapes(query, &shared).map_err(|error| error.context("the batch and head axes"))?;
    if let Some(mask) = given.get(3) {
        let [queries, keys] = [given[0], given[1]].map(|x| x.shape()[x.rank() - 2]);
        check_mask(mask.shape(), &[&leading[..], &[queries, keys]].concat())?;
    }
    let mut key_leading = leading.clone();
    key_leading.last_mut().into_iter().zip(key_heads).for_each(|(heads, fewer)| *heads = fewer);
    Ok([leading, key_leading])
}

fn check_mask(mask: &[usize], scores: &[usize]) -> Result<()> {
    let fits = layout::broadcast_shapes(mask, scores).is_ok_and(|both| *both == *scores);
    ensure!(fits, "the mask, of shape {mask:?}, does not broadcast to the scores' shape {scores:?}");
    Ok(())
}

/// Broadcasts the axes before the last two to `leading`, and folds them into a batch and heads.
#[track_caller]
fn with_four_axes<'a>(x: &'a Tensor, leading: &[usize]) -> Input<'a> {
    let (own, matrix) = x.shape().split_at(x.rank() - 2);
    let x: Input = if own == leading { x.into() } else { x.broadcast_to([leading, matrix].concat()).into() };
    let (&heads, batch) = leading.split_last().unwrap_or((&1, &[]));
    if batch.len() == 1 { x } else { x.reshape([batch.iter().product(), heads, matrix[0], matrix[1]]).into() }
}

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    same_float(inputs)?;
    ensure!(
        inputs[..3].iter().all(|x| x.rank() == 4),
        "query, key and value must be [batch, heads, positions, features]"
    );
    ensure!(attrs.int("offset") >= 0, "the offset {} is negative", attrs.int("offset"));
    let [query, key, value] = [0, 1, 2].map(|index| inputs[index].shape());
    ensure!(query[3] == key[3], "queries have {} features, but keys have {}", query[3], key[3]);
    ensure!(key[2] == value[2], "there are {} keys, but {} values", key[2], value[2]);
    ensure!(query[0] == key[0] && key[..2] == value[..2], "the batches, and the heads of key and value, must be equal");
    ensure!(query[1].is_multiple_of(key[1]), "{} query heads cannot share {} key heads equally", query[1], key[1]);
    if let Some(mask) = inputs.get(3) {
        check_mask(mask.shape(), &[query[0], query[1], query[2], key[2]])?;
    }
    let bits = if inputs[0].dtype() == DType::F64 { DType::I64 } else { DType::I32 };
    let per_query = |width| [query[0], query[1], query[2], width];
    Ok(vec![inputs[0].with_shape(per_query(value[3])), Spec::new(per_query(2), bits)])
}

fn infer_gradient(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let outputs = infer(&inputs[3..], attrs)?;
    let wanted = [&outputs[0], &outputs[0], &outputs[1]];
    ensure!(inputs[..3] == wanted, "the first three inputs must be {wanted:?}");
    Ok(inputs[3..6].iter().map(|&spec| spec.clone()).collect())
}

/// The input after the first `count` is a mask.
fn by_batch(call: &CallSpec, count: usize) -> Vec<Way> {
    let mut way = call.carrying(0, count);
    (count..way.inputs.len()).for_each(|mask| way.inputs[mask] = call.aligned(mask, 0));
    vec![way]
}

/// Where the examples have a mask each, that is given the batch axis of the op, along which they are then joined.
fn with_masks_joined(batch: &mut Batch, mask: usize) -> Batched {
    if batch.batched.get(mask) != Some(&true) {
        return Ok(None);
    }
    batch.align(mask, 4);
    let [size, _, heads, queries, keys] = batch.inputs[mask].dims();
    batch.inputs[mask] = batch.inputs[mask].broadcast_to([size, batch.example.input(0)[0], heads, queries, keys]);
    batch.run_joined(&batch.example.carrying(0, usize::MAX))
}

/// Keys and values that the examples share are not repeated: the examples become query heads that share them.
fn attention_batch(batch: &mut Batch) -> Batched {
    if !(batch.is_shared(1) && batch.is_shared(2)) || batch.size == 0 {
        return with_masks_joined(batch, 3);
    }
    let (size, heads) = (batch.size, batch.example.input(0)[1]);
    let is_mask_for_all =
        |batch: &Batch| batch.is_shared(3) && matches!(batch.example.input(3), [] | [_] | [_, _] | [.., 1, _, _]);
    for index in [0].into_iter().chain((batch.inputs.len() == 4 && !is_mask_for_all(batch)).then_some(3)) {
        batch.give_batch_axis(index);
        batch.align(index, 4);
        let [_, rows, _, queries, last] = batch.inputs[index].dims();
        let each = batch.inputs[index].broadcast_to([size, rows, heads, queries, last]);
        batch.inputs[index] = moved(each, 0, 2).flatten(1..3);
    }
    let parted = |output: &Tensor| {
        let [rows, _, queries, last] = output.dims();
        moved(output.reshape([rows, heads, size, queries, last]), 2, 0)
    };
    Ok(Some(batch.run(batch.attrs())?.iter().map(parted).collect()))
}

/// Of the attention whose query is input `first`, with so many products over the features and over the values' width.
fn flops(call: &CallSpec, first: usize, [over_features, over_width]: [u128; 2]) -> u128 {
    let size = |input: usize, axis: usize| call.input(first + input)[axis] as u128;
    let scores = size(0, 0) * size(0, 1) * size(0, 2) * size(1, 2);
    2 * scores * (over_features * size(0, 3) + over_width * size(2, 3))
}

/// The attention whose query is input `first`.
fn attention<'a, T: Lane + Element>(call: &'a Call, first: usize) -> Attention<'a, T> {
    let [query, key, value] = [0, 1, 2].map(|index| call.input(first + index).array());
    let shape = [query.shape[0], query.shape[1], query.shape[2], key.shape[2]];
    let mask = call.inputs().nth(first + 3).map(|mask| {
        let strides = layout::broadcast_strides(mask.shape(), mask.strides(), &shape);
        Heads { source: mask.source(), shape, strides: std::array::from_fn(|axis| strides[axis]) }
    });
    let causal_offset = causal_offset(call.attrs);
    Attention { query, key, value, mask, causal_offset, scale: T::of(call.attrs.float("scale")) }
}

pub(crate) fn causal_offset(attrs: &Attrs) -> Option<usize> {
    attrs.bool("causal").then(|| attrs.int("offset") as usize)
}

fn allocate(spec: &Spec) -> Result<Tensor> {
    Tensor::allocate_in_order(spec, [0, 2, 1, 3].into_iter())
}

fn forward<T: Lane + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (mut result, mut statistics) = (allocate(&call.outputs[0])?, allocate(&call.outputs[1])?);
    let bits: &mut [T] = match size_of::<T>() {
        8 => bytemuck::cast_slice_mut(statistics.values_mut::<i64>()),
        _ => bytemuck::cast_slice_mut(statistics.values_mut::<i32>()),
    };
    attention(call, 0).forward(result.target(), bits);
    Ok(vec![result, statistics])
}

fn backward<T: Lane + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let [mut query, mut key, mut value] =
        [allocate(&call.outputs[0])?, allocate(&call.outputs[1])?, allocate(&call.outputs[2])?];
    let given = [1, 2, 0].map(|index| call.input(index).array());
    attention::<T>(call, 3).backward(given, [query.target(), key.target(), value.target()]);
    Ok(vec![query, key, value])
}

/// A tensor with a row for each query, with the queries of all the heads that share a key head as rows of one matrix.
fn by_key_head(x: &Tensor, key: &Tensor) -> Tensor {
    let ([batch, heads, queries, width], key_heads) = (x.dims(), key.shape()[1]);
    x.reshape([batch, key_heads, heads / key_heads.max(1) * queries, width])
}

/// From the inputs of `Attention`, the weights by key head, and the two statistics of each query.
fn weights_and_statistics(inputs: &[Tensor], attrs: &Attrs) -> (Tensor, [Tensor; 2]) {
    let (query, key) = (&inputs[0], &inputs[1]);
    let ([batch, heads, queries, _], keys) = (query.dims(), key.shape()[2]);
    let mut scores =
        by_key_head(query, key).matmul(key.t()).reshape([batch, heads, queries, keys]) * attrs.float("scale");
    if let Some(mask) = inputs.get(3) {
        scores = mask.eq(f64::NEG_INFINITY).select(f64::NEG_INFINITY, scores + mask);
    }
    if let Some(offset) = causal_offset(attrs).filter(|&offset| offset < keys.saturating_sub(1)) {
        scores = Tensor::iota(keys).le(Tensor::iota(queries).unsqueeze(1) + offset).select(scores, f64::NEG_INFINITY);
    }
    // A finite peak keeps a query that sees no key from computing ∞ - ∞.
    let lowest = if query.dtype() == DType::F64 { f64::MIN } else { f32::MIN.into() };
    let peak = if keys == 0 {
        filled(lowest, &[batch, heads, queries, 1], query.dtype())
    } else {
        scores.max(Keep(-1)).maximum(lowest)
    };
    let exps = scores.below(&peak).exp();
    let total = exps.sum(Keep(-1));
    let share = total.eq(0.0).select(0.0, total.recip());
    (by_key_head(&scores.eq(f64::NEG_INFINITY).select(0.0, exps * &share), key), [peak, share])
}

fn decompose(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let ((weights, statistics), mut value) = (weights_and_statistics(inputs, attrs), inputs[2].clone());
    let (shape, is_masked) = ([&inputs[0].shape()[..3], &value.shape()[3..]].concat(), inputs.len() == 4);
    if is_masked && weights.numel() > 0 {
        value = weights.ne(0.0).max(-2).unsqueeze(-1).select(value, 0.0);
    }
    let mut result = match causal_offset(attrs).filter(|&offset| offset + 1 < value.shape()[2]) {
        Some(offset) => {
            let last_seen =
                (Tensor::iota(shape[2]) + offset).unsqueeze(1).broadcast_to([shape[0], shape[1], shape[2], 1]);
            mixed_causally(&weights, &value, &by_key_head(&last_seen, &value))
        }
        None => weights.matmul(value),
    }
    .reshape(shape);
    if is_masked {
        result = statistics[1].eq(0.0).select(0.0, result);
    }
    Ok(vec![result, Tensor::concat(&statistics, -1).float_bits()])
}

/// `weights · value`, in which what is not finite reaches only the queries whose `last_seen` key is not before it.
fn mixed_causally(weights: &Tensor, value: &Tensor, last_seen: &Tensor) -> Tensor {
    let keys = Tensor::iota(value.shape()[2]).cast(DType::I32).unsqueeze(1);
    let mut result = weights.matmul(finite_part(value));
    // A NaN counts as both infinities.
    for infinity in [f64::INFINITY, f64::NEG_INFINITY] {
        let first = value.eq(infinity).logical_or(value.is_nan()).select(&keys, i32::MAX).min(Keep(-2));
        result = first.le(last_seen.cast(DType::I32)).select(&result + infinity, &result);
    }
    result
}

fn finite_part(x: &Tensor) -> Tensor {
    x.is_finite().select(x, 0.0)
}

/// The weights are computed as in the forward pass, so that the two are merged where they are in one graph.
fn decompose_gradient(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (query, key, value) = (&inputs[3], &inputs[4], &inputs[5]);
    let (weights, _) = weights_and_statistics(&inputs[3..], attrs);
    let (g, result) = (by_key_head(&inputs[0], key), by_key_head(&inputs[1], key));
    let of_scores = (g.matmul(value.t()) - (&g * result).sum(Keep(-1))) * &weights * attrs.float("scale");
    // A hidden key must not pass on what it holds. One that is seen has already spread it through the weights.
    let of_scores = weights.eq(0.0).select(0.0, of_scores);
    let of_query = of_scores.matmul(finite_part(key)).reshape(query.shape());
    let of_key = of_scores.t().matmul(finite_part(&by_key_head(query, key)));
    Ok(vec![of_query, of_key, weights.t().matmul(g)])
}
