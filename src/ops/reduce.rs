//! Reductions over any set of axes.

use super::args::{axis_mask, listed_axes};
use super::complex::{each_part, reductions};
use super::decomposing::{is_summable, widened};
use super::folds::Folds;
use super::{Axes, Keep, or_refuse, ordered, same_float};
use crate::eager::facts::{Autocast, AxisMap, Linearity};
use crate::eager::{AttrType, Attrs, Call, Op, Primitive, Reducer, attrs, define_ops, run};
use crate::error::{Result, ensure};
use crate::kernels::fold::fold;
use crate::kernels::math::Real;
use crate::tensor::{DType, Shape, Spec, Tensor, layout};

pub(crate) const AXES: &[(&str, AttrType)] = &[("axes", AttrType::Ints), ("keep", AttrType::Bool)];

/// The [`Folds`] of a reduction, from its neutral element and its step on floats and on integers.
macro_rules! folding {
    ($float_identity:expr, $float_step:expr, $integer_identity:expr, $integer_step:expr) => {{
        fn floats<T: Real>(values: &[T], sizes: [usize; 2], out: &mut [T]) {
            fold(values, sizes, out, T::of($float_identity), as_step::<T, _>($float_step))
        }
        Folds {
            f32: floats,
            f64: floats,
            i64: |values, sizes, out| fold(values, sizes, out, $integer_identity, $integer_step),
        }
    }};
}

fn as_step<T, F: Fn(T, T) -> T>(step: F) -> F {
    step
}

define_ops!(
    pub(crate) static SUM: Op = Op::new("Sum", 1..=1, infer_arithmetic, SUM_KERNEL)
        .with_attrs(AXES)
        .with_axes(AxisMap::SummingAlong)
        .linear(Linearity::Joint)
        .with_autocast(Autocast::Full)
        .with_primitive(|x, attrs| primitive(Reducer::Sum, x[0], attrs))
        .with_decomposition(widened!(|x, attrs| in_normal_form(&SUM, &x[0], attrs)))
        .on_complex(each_part!(SUM));

    pub(crate) static PROD: Op = Op::new("Prod", 1..=1, infer_arithmetic, PROD_KERNEL)
        .with_attrs(AXES)
        .with_axes(AxisMap::Along)
        .with_autocast(Autocast::Full)
        .with_primitive(|x, attrs| primitive(Reducer::Product, x[0], attrs))
        .with_decomposition(widened!(|x, attrs| in_normal_form(&PROD, &x[0], attrs)))
        .on_complex(reductions::product);

    pub(crate) static MEAN: Op = Op::new("Mean", 1..=1, infer_float_reduction, mean)
        .with_attrs(AXES)
        .with_axes(AxisMap::Along)
        .with_mean_as_sum(|_| Some(mean_by_sum))
        .linear(Linearity::Joint)
        .with_autocast(Autocast::Full)
        .with_decomposition(widened!(mean_by_sum))
        .on_complex(each_part!(MEAN));

    pub(crate) static MAX: Op = Op::new("Max", 1..=1, infer_extreme, MAX_KERNEL)
        .with_attrs(AXES)
        .with_axes(AxisMap::Along)
        .with_primitive(|x, attrs| primitive(Reducer::Max, x[0], attrs))
        .with_decomposition(widened!(|x, attrs| in_normal_form(&MAX, &x[0], attrs)));

    pub(crate) static MIN: Op = Op::new("Min", 1..=1, infer_extreme, MIN_KERNEL)
        .with_attrs(AXES)
        .with_axes(AxisMap::Along)
        .with_primitive(|x, attrs| primitive(Reducer::Min, x[0], attrs))
        .with_decomposition(widened!(|x, attrs| in_normal_form(&MIN, &x[0], attrs)));
);

type ReductionKernel = fn(&mut Call) -> Result<Vec<Tensor>>;
const SUM_KERNEL: ReductionKernel = |call| rounded(call, sum_over(call, 1)?);
const PROD_KERNEL: ReductionKernel = |call| rounded(call, product(call)?);
const MAX_KERNEL: ReductionKernel = |call| rounded(call, LARGEST.apply(call.input(0), call)?);
const MIN_KERNEL: ReductionKernel = |call| rounded(call, SMALLEST.apply(call.input(0), call)?);

const SUMS: Folds = folding!(0.0, |a, b| a + b, 0, i64::wrapping_add);
const PRODUCTS: Folds = folding!(1.0, |a, b| a * b, 1, i64::wrapping_mul);
const LARGEST: Folds = folding!(-f64::INFINITY, |a, b| if a > b || a.is_nan() { a } else { b }, i64::MIN, i64::max);
const SMALLEST: Folds = folding!(f64::INFINITY, |a, b| if a < b || a.is_nan() { a } else { b }, i64::MAX, i64::min);

impl Tensor {
    /// The sum, in the same dtype, except that bools are counted in i64. Floats are added in a tree, so long sums stay accurate.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let x = Tensor::new([[1.0, 2.0], [3.0, 4.0]]);
    /// assert_eq!(x.sum(..), Tensor::new(10.0));
    /// assert_eq!(x.sum(-1), Tensor::new([3.0, 7.0]));
    /// assert_eq!(x.sum(Keep(0)), Tensor::new([[4.0, 6.0]]));
    /// ```
    #[track_caller]
    pub fn sum(&self, axes: impl Axes) -> Tensor {
        self.reduce(&SUM, axes.to_axes(self.rank()))
    }

    /// The product. Its derivatives are exact where there are zeros.
    #[track_caller]
    pub fn prod(&self, axes: impl Axes) -> Tensor {
        self.reduce(&PROD, axes.to_axes(self.rank()))
    }

    /// Whether any element is true, or not zero.
    #[track_caller]
    pub fn any(&self, axes: impl Axes) -> Tensor {
        self.count_where("Any", true, axes.to_axes(self.rank())).gt(0)
    }

    /// Whether every element is true, or not zero. That holds of no elements.
    #[track_caller]
    pub fn all(&self, axes: impl Axes) -> Tensor {
        self.count_where("All", false, axes.to_axes(self.rank())).eq(0)
    }

    #[track_caller]
    fn count_where(&self, name: &str, truth: bool, axes: (Vec<i64>, bool)) -> Tensor {
        or_refuse(name, &[self], axis_mask(&axes.0, self.rank()));
        if truth { self.ne(0) } else { self.eq(0) }.reduce(&SUM, axes)
    }

    /// The mean of floats. That of no elements is NaN.
    #[track_caller]
    pub fn mean(&self, axes: impl Axes) -> Tensor {
        self.reduce(&MEAN, axes.to_axes(self.rank()))
    }

    /// The largest element, or NaN if there is one. Elements that tie share the gradient equally.
    #[track_caller]
    pub fn max(&self, axes: impl Axes) -> Tensor {
        self.reduce(&MAX, axes.to_axes(self.rank()))
    }

    /// The smallest element, or NaN if there is one. Elements that tie share the gradient equally.
    #[track_caller]
    pub fn min(&self, axes: impl Axes) -> Tensor {
        self.reduce(&MIN, axes.to_axes(self.rank()))
    }

    /// Undoes broadcasting: sums over the axes along which `shape` would be repeated to give this tensor's.
    #[track_caller]
    pub fn sum_to(&self, shape: impl AsRef<[usize]>) -> Tensor {
        self.clone().into_sum_to(shape.as_ref())
    }

    #[track_caller]
    #[inline(always)]
    pub(crate) fn into_sum_to(self, shape: &[usize]) -> Tensor {
        if self.shape().iter().eq(shape) { self } else { self.sum_repeats(shape) }
    }

    #[track_caller]
    fn sum_repeats(&self, shape: &[usize]) -> Tensor {
        let fits = layout::broadcast_shapes(shape, self.shape()).is_ok_and(|both| *both == *self.shape());
        assert!(fits, "SumTo({}): {shape:?} does not broadcast to this shape", self.spec());
        let added = self.rank() - shape.len();
        let is_repeated = |&axis: &usize| axis < added || shape[axis - added] != self.shape()[axis];
        let axes: Vec<_> = (0..self.rank()).filter(is_repeated).collect();
        match added {
            0 => self.sum(Keep(axes)),
            _ if axes.len() == added => self.sum(axes),
            _ => self.sum(axes).reshape(shape),
        }
    }

    #[track_caller]
    pub(crate) fn reduce(&self, op: &'static Op, (axes, keep): (Vec<i64>, bool)) -> Tensor {
        run(op, [self.into()], attrs!(axes = axes, keep = keep))
    }
}

/// The shape of a reduction's result, with the reduced axes kept or not.
pub(crate) fn reduced_shape(shape: &[usize], axes: &[i64], keep: bool) -> Result<Shape> {
    let sizes = shape.iter().zip(axis_mask(axes, shape.len())?);
    Ok(sizes.filter_map(|(&size, reduced)| if reduced { keep.then_some(1) } else { Some(size) }).collect())
}

/// The sizes of the axes that are reduced.
pub(crate) fn reduced_sizes(shape: &[usize], axes: &[i64]) -> Result<Shape> {
    Ok(shape.iter().zip(axis_mask(axes, shape.len())?).filter(|(_, reduced)| *reduced).map(|(&size, _)| size).collect())
}

/// How many elements make each one of a reduction's result.
pub(crate) fn reduced_count(shape: &[usize], axes: &[i64]) -> Result<usize> {
    Ok(reduced_sizes(shape, axes)?.iter().product())
}

pub(crate) fn infer_reduction(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    Ok(vec![inputs[0].with_shape(reduced_shape(inputs[0].shape(), attrs.ints("axes"), attrs.bool("keep"))?)])
}

fn infer_arithmetic(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    infer_reduction(&[&counting_bools(inputs[0])], attrs)
}

/// The spec in which a tensor's elements are added or multiplied.
pub(crate) fn counting_bools(spec: &Spec) -> Spec {
    if spec.dtype() == DType::Bool { spec.with_dtype(DType::I64) } else { spec.clone() }
}

pub(crate) fn infer_float_reduction(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    same_float(inputs)?;
    infer_reduction(inputs, attrs)
}

fn infer_extreme(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ordered(inputs[0])?;
    let axes = attrs.ints("axes");
    ensure!(reduced_count(inputs[0].shape(), axes)? > 0, "there are no elements along the axes {axes:?}");
    infer_reduction(inputs, attrs)
}

fn rounded(call: &Call, result: Tensor) -> Result<Vec<Tensor>> {
    Ok(vec![result.into_dtype(call.outputs[0].dtype())])
}

fn mean_by_sum(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let x = &inputs[0];
    Ok(vec![run(&SUM, [x.into()], attrs.clone()) / reduced_count(x.shape(), attrs.ints("axes"))?])
}

fn primitive(reducer: Reducer, x: &Spec, attrs: &Attrs) -> Option<Primitive> {
    let axes = listed_axes(attrs.ints("axes"), x.rank());
    let fits = matches!(reducer, Reducer::Max | Reducer::Min) || is_summable(x.dtype());
    (fits && !axes.is_empty() && !attrs.bool("keep")).then_some(Primitive::Reduce { reducer, axes })
}

/// A reduction by one that is a primitive, or by none if it has no axes.
fn in_normal_form(op: &'static Op, x: &Tensor, attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (spec, axes) = (op.infer(&[x.spec()], attrs)?.remove(0), attrs.ints("axes"));
    let x = x.clone().into_dtype(spec.dtype());
    let reduced = if axes.is_empty() || x.rank() == 0 { x } else { x.reduce(op, (axes.to_vec(), false)) };
    Ok(vec![reduced.reshape(spec.shape())])
}

fn mean(call: &mut Call) -> Result<Vec<Tensor>> {
    rounded(call, sum_over(call, reduced_count(call.input(0).shape(), call.attrs.ints("axes"))?)?)
}

/// The sums, each divided by `divisor`.
fn sum_over(call: &Call, divisor: usize) -> Result<Tensor> {
    let divided = |sums: Tensor| if divisor == 1 { sums } else { sums / divisor };
    let (x, sums) = (call.input(0), SUMS.apply(call.input(0), call)?);
    if !sums.dtype().is_float() || sums.is_known_finite() {
        return Ok(divided(sums));
    }
    // A partial sum may have overflowed, which it cannot do once each term is this much smaller.
    let room = (x.numel() / sums.numel().max(1)).next_power_of_two();
    let again = divided(SUMS.apply(&(x.widened() / room), call)?) * room;
    Ok(sums.is_finite().select(divided(sums), again))
}

fn product(call: &Call) -> Result<Tensor> {
    let (x, products) = (call.input(0), PRODUCTS.apply(call.input(0), call)?);
    if !products.dtype().is_float() || products.is_known_finite() && products.recip().is_known_finite() {
        return Ok(products);
    }
    // A partial product may have overflowed or vanished, as a sum of logarithms does not.
    let sizes = SUMS.apply(&x.cast(DType::F64).abs().log(), call)?.exp();
    let again = sizes.into_dtype(products.dtype()) * PRODUCTS.apply(&x.sign(), call)?;
    Ok(products.is_finite().logical_and(products.recip().is_finite()).select(products, again))
}
