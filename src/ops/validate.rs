//! Ops that pass their input on unchanged, or fail.

use std::fmt;

use super::assertion::assert_none;
use super::batching::Batched;
use super::decomposing::is;
use super::operand::{as_bound, nearest};
use super::{Ints, Operand, identity, like_input, ordered, same_dtype};
use crate::eager::facts::{AxisMap, View, tangent_of_first};
use crate::eager::{AttrType, Attrs, Batch, Call, Effect, Forward, Line, Op, attrs, define_ops, try_run};
use crate::error::{Error, Result, ensure, error};
use crate::kernels::fold;
use crate::kernels::math::Real;
use crate::tensor::{DType, Element, Spec, Tensor, layout};

const LABEL: (&str, AttrType) = ("label", AttrType::String);

define_ops!(
    pub(crate) static CHECK_NUMERICS: Op = Op::new("CheckNumerics", 1..=1, like_input, check_numerics)
        .with_attrs(&[LABEL])
        .with_effect(Effect::Checks)
        .with_axes(AxisMap::Leading(0))
        .with_tangent(checked_tangent)
        .with_view(View::WHOLE)
        .with_decomposition(decompose_numerics);

    pub(crate) static CHECK_SHAPE: Op = Op::new("CheckShape", 1..=1, infer_shape, identity)
        .with_attrs(&[LABEL, ("shape", AttrType::Ints)])
        .portable()
        .with_axes(AxisMap::Indivisible)
        .with_batching(check_shape_batch)
        .with_tangent(tangent_of_first)
        .with_view(View::WHOLE)
        .with_primitive(is!(Identity));

    pub(crate) static CHECK_RANGE: Op = Op::new("CheckRange", 1..=1, infer_range, check_range)
        .with_attrs(&[LABEL, ("min", AttrType::Float), ("max", AttrType::Float)])
        .with_effect(Effect::Checks)
        .with_axes(AxisMap::Leading(0))
        .with_tangent(tangent_of_first)
        .with_view(View::WHOLE)
        .with_decomposition(decompose_range);

    pub(crate) static CHECK_CLOSE: Op = Op::new("CheckClose", 2..=2, infer_close, check_close)
        .with_attrs(&[LABEL, ("relative", AttrType::Float), ("absolute", AttrType::Float)])
        .with_effect(Effect::Checks)
        .with_axes(AxisMap::Broadcasting(0))
        .with_batching(check_close_batch)
        .with_tangent(tangent_of_first)
        .with_view(View::WHOLE)
        .with_decomposition(decompose_close)
        .on_complex(complex_close);
);

impl Tensor {
    /// The same values with no copy, if all are finite. In the backward pass it checks the gradient likewise.
    ///
    /// # Errors
    /// `InvalidArgument`, with the label, how many of each kind of bad value there are, the first, and this line.
    #[track_caller]
    pub fn check_numerics(&self, label: &str) -> Result<Tensor> {
        try_run(&CHECK_NUMERICS, [self.into()], attrs!(label = label))
    }

    /// The same values with no copy, if they have this shape, in which -1 stands for any size.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let logits = Tensor::zeros([32, 10], DType::F32).check_shape([-1, 10], "logits")?;
    /// assert!(logits.check_range(0.5, 1.0, "logits").is_err());
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument`, with the label, both shapes and this line.
    #[track_caller]
    pub fn check_shape(&self, shape: impl Ints, label: &str) -> Result<Tensor> {
        let line = std::panic::Location::caller();
        try_run(&CHECK_SHAPE, [self.into()], attrs!(label = label, shape = shape.to_ints()))
            .map_err(|error| Error::new(error.code(), format!("{error}, at {line}")))
    }

    /// The same values with no copy, if all lie from `min` to `max` inclusive. A NaN does not. Derivatives pass unchecked.
    ///
    /// # Errors
    /// `InvalidArgument`, with the label, how many values lie outside, the first, and this line.
    #[track_caller]
    pub fn check_range(&self, min: f64, max: f64, label: &str) -> Result<Tensor> {
        try_run(&CHECK_RANGE, [self.into()], attrs!(label = label, min = min, max = max))
    }

    /// The same values with no copy, if each is within `absolute + relative * |expected|` of `expected`, which is
    /// broadcast. An infinity is close only to itself, and a NaN to nothing. No derivative passes to `expected`.
    ///
    /// # Errors
    /// `InvalidArgument`, with the label, how many values are not close, the first, and this line.
    #[track_caller]
    pub fn check_close(&self, expected: impl Operand, relative: f64, absolute: f64, label: &str) -> Result<Tensor> {
        let dtype = self.dtype();
        if let Some(value) = expected.beside_halves(dtype).filter(|&it| as_bound(it, dtype) != nearest(it, dtype)) {
            return Ok(self.widened().check_close(value, relative, absolute, label)?.cast(dtype));
        }
        let expected = expected.into_input(dtype).stop_gradient();
        try_run(
            &CHECK_CLOSE,
            [self.into(), expected.into()],
            attrs!(label = label, relative = relative, absolute = absolute),
        )
    }
}

fn infer_shape(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (shape, wanted) = (inputs[0].shape(), attrs.ints("shape"));
    let fits =
        shape.len() == wanted.len() && shape.iter().zip(wanted).all(|(&size, &it)| it == -1 || it == size as i64);
    ensure!(fits, "`{}` has shape {shape:?}, but should have {wanted:?}", attrs.string("label"));
    like_input(inputs, attrs)
}

fn check_shape_batch(batch: &mut Batch) -> Batched {
    batch.run_leading(&batch.attrs().clone().with("shape", [&[-1], batch.attrs().ints("shape")].concat()))
}

/// Only the expected values broadcast.
fn check_close_batch(batch: &mut Batch) -> Batched {
    batch.give_batch_axis(0);
    Ok(None)
}

fn checked_tangent(call: &Forward) -> Result<Vec<Option<Tensor>>> {
    let label = format!("tangent of {}", call.attrs().string("label"));
    call.tangents().iter().flatten().map(|tangent| tangent.check_numerics(&label).map(Some)).collect()
}

fn infer_range(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (min, max) = (attrs.float("min"), attrs.float("max"));
    ordered(inputs[0])?;
    ensure!(min <= max, "there is nothing from {min} to {max}");
    like_input(inputs, attrs)
}

fn infer_close(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    same_dtype(inputs)?;
    let (shape, expected) = (inputs[0].shape(), inputs[1].shape());
    ensure!(*layout::broadcast_shapes(shape, expected)? == *shape, "{expected:?} does not broadcast to {shape:?}");
    ensure!(attrs.float("relative") >= 0.0 && attrs.float("absolute") >= 0.0, "the tolerances must be 0 or more");
    like_input(inputs, attrs)
}

fn bounds(dtype: DType, attrs: &Attrs) -> [f64; 2] {
    let rounded = |bound| if dtype.is_float() { as_bound(bound, dtype) } else { bound };
    ["min", "max"].map(|name| rounded(attrs.float(name)))
}

fn outside(attrs: &Attrs) -> String {
    format!("outside [{}, {}]", attrs.float("min"), attrs.float("max"))
}

fn check_range(call: &mut Call) -> Result<Vec<Tensor>> {
    let (values, [min, max]) = (call.input(0).to_f64s(), bounds(call.input(0).dtype(), call.attrs));
    let failures = (0..values.len()).filter(|&at| !(min..=max).contains(&values[at]));
    pass_unless(call, failures, &outside(call.attrs), &[&values])
}

fn decompose_range(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, [min, max]) = (&inputs[0], bounds(inputs[0].dtype(), attrs));
    let values = if x.dtype().is_float() { x.clone() } else { x.cast(DType::F64) };
    assert_all(x, attrs, &values.ge(min).logical_and(values.le(max)), outside(attrs), &[&values])
}

fn check_close(call: &mut Call) -> Result<Vec<Tensor>> {
    let (values, expected) = (call.input(0).to_f64s(), call.input(1).broadcast_to(call.input(0).shape()).to_f64s());
    let (relative, absolute) = (call.attrs.float("relative"), call.attrs.float("absolute"));
    let is_close = |x: f64, y: f64| x == y || (x - y).is_finite() && (x - y).abs() <= absolute + relative * y.abs();
    let failures = (0..values.len()).filter(|&at| !is_close(values[at], expected[at]));
    pass_unless(call, failures, "not close", &[&values, &expected])
}

fn decompose_close(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, y) = (inputs[0].cast(DType::F64), inputs[1].cast(DType::F64).broadcast_to(inputs[0].shape()));
    let (gap, tolerance) = ((&x - &y).abs(), y.abs() * attrs.float("relative") + attrs.float("absolute"));
    let is_close = x.eq(&y).logical_or(gap.is_finite().logical_and(gap.le(tolerance)));
    assert_all(&inputs[0], attrs, &is_close, "not close".into(), &[&x, &y])
}

fn complex_close(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let [x, y] = [0, 1].map(|index| inputs[index].cast(DType::C128));
    let (gap, tolerance) = ((&x - &y).abs(), y.abs() * attrs.float("relative") + attrs.float("absolute"));
    let is_close = x.eq(&y).logical_or(gap.is_finite().logical_and(gap.le(tolerance)));
    assert_all(&inputs[0], attrs, &is_close, "differences that are too large".into(), &[&gap])
}

/// Returns the first input, unless some row-major positions fail.
fn pass_unless(
    call: &mut Call,
    mut failures: impl Iterator<Item = usize>,
    fault: &str,
    shown: &[&[f64]],
) -> Result<Vec<Tensor>> {
    let Some(first) = failures.next() else { return identity(call) };
    let (index, shown) = (unravel(first, call.input(0).shape()), shown.iter().map(|values| values[first]).collect());
    Err(refusal(call.attrs, fault, 1 + failures.count(), shown, &index, call.line))
}

/// [`pass_unless`], for a decomposition.
fn assert_all(x: &Tensor, attrs: &Attrs, passes: &Tensor, fault: String, shown: &[&Tensor]) -> Result<Vec<Tensor>> {
    let (fails, attrs, shape) = (passes.logical_not(), attrs.clone(), x.shape().to_vec());
    assert_none(&fails, &[&[&fails.sum(..)], shown].concat(), move |witnesses, line| {
        let [first, count] = [0, 1].map(|index| witnesses[index].item::<i64>() as usize);
        let shown = witnesses[2..].iter().flat_map(Tensor::to_f64s).collect();
        refusal(&attrs, &fault, count, shown, &unravel(first, &shape), line)
    })?;
    Ok(vec![x.clone()])
}

fn refusal(attrs: &Attrs, fault: &str, count: usize, shown: Vec<f64>, index: &[usize], line: Line) -> Error {
    let (label, first) =
        (attrs.string("label"), shown.iter().map(f64::to_string).collect::<Vec<_>>().join(" against "));
    error!(InvalidArgument, "`{label}` has {count} {fault}, the first {first} at index {index:?}, at {line}")
}

fn check_numerics(call: &mut Call) -> Result<Vec<Tensor>> {
    match NonFinite::find(call.input(0))? {
        Some(found) => Err(not_finite(call.attrs, &found, call.line)),
        None => identity(call),
    }
}

fn decompose_numerics(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, attrs, shape) = (&inputs[0], attrs.clone(), inputs[0].shape().to_vec());
    if x.dtype().is_differentiable() {
        let reals = x.as_reals();
        let counts = [reals.eq(f64::NEG_INFINITY), reals.eq(f64::INFINITY), reals.is_nan()].map(|found| found.sum(..));
        assert_none(&x.is_finite().logical_not(), &counts.each_ref(), move |witnesses, line| {
            let [first, negative_infinities, positive_infinities, nans] =
                std::array::from_fn(|index| witnesses[index].item::<i64>() as usize);
            let found = NonFinite { negative_infinities, positive_infinities, nans, first: unravel(first, &shape) };
            not_finite(&attrs, &found, line)
        })?;
    }
    Ok(vec![x.clone()])
}

fn not_finite(attrs: &Attrs, found: &NonFinite, line: Line) -> Error {
    error!(InvalidArgument, "`{}` has {found}, at {line}", attrs.string("label"))
}

/// The values of a tensor that are not finite. Each part of a complex number counts.
pub(crate) struct NonFinite {
    pub(crate) negative_infinities: usize,
    pub(crate) positive_infinities: usize,
    pub(crate) nans: usize,
    pub(crate) first: Vec<usize>,
}

impl NonFinite {
    /// `None`, after one quick pass, if every value is finite.
    pub(crate) fn find(tensor: &Tensor) -> Result<Option<Self>> {
        let finite = match tensor.dtype() {
            DType::F32 | DType::F16 | DType::BF16 => all_finite::<f32>(tensor)?,
            DType::F64 => all_finite::<f64>(tensor)?,
            DType::C64 | DType::C128 => fold::all_finite(tensor.converted(DType::C128)?.reals::<f64>()),
            DType::I32 | DType::I64 | DType::U8 | DType::Bool => true,
        };
        if finite {
            return Ok(None);
        }
        let values = tensor.to_f64s();
        let count = |test: fn(&&f64) -> bool| values.iter().filter(test).count();
        Ok(Some(Self {
            negative_infinities: count(|x| **x == f64::NEG_INFINITY),
            positive_infinities: count(|x| **x == f64::INFINITY),
            nans: count(|x| x.is_nan()),
            first: unravel(
                values.iter().take_while(|x| x.is_finite()).count() / tensor.dtype().part_count(),
                tensor.shape(),
            ),
        }))
    }
}

impl fmt::Display for NonFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [(self.negative_infinities, "-Inf"), (self.positive_infinities, "+Inf"), (self.nans, "NaN")];
        let found: Vec<_> =
            kinds.iter().filter(|kind| kind.0 > 0).map(|(count, name)| format!("{count} {name}")).collect();
        write!(f, "{}, the first at index {:?}", found.join(", "), self.first)
    }
}

/// The index of the element at a row-major position.
pub(crate) fn unravel(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = shape.to_vec();
    for size in index.iter_mut().rev() {
        (*size, position) = (position % *size, position / *size);
    }
    index
}

fn all_finite<T: Real + Element>(tensor: &Tensor) -> Result<bool> {
    let dense = if tensor.dtype() == T::DTYPE && tensor.is_dense() { tensor } else { &tensor.converted(T::DTYPE)? };
    Ok(fold::all_finite(dense.values::<T>()))
}
