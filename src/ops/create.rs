//! Tensors made from nothing but a shape.

use super::decomposing::is;
use super::operand::IntoInput;
use super::{Scalar, or_refuse};
use crate::eager::context::Modes;
use crate::eager::facts::AxisMap;
use crate::eager::{AttrType, Attrs, Call, Op, attrs, define_ops, run};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Element, Spec, Tensor};

define_ops!(
    /// The i64s from 0 up, as an op, so that a decomposed graph need not hold them.
    pub(crate) static IOTA: Op = Op::new("Iota", 0..=0, infer_iota, iota)
        .with_attrs(&[("shape", AttrType::Shape)])
        .with_primitive(is!(Iota))
        .with_axes(AxisMap::Indivisible);
);

impl Tensor {
    pub(crate) fn iota(len: usize) -> Tensor {
        run(&IOTA, [], attrs!(shape = vec![len]))
    }

    /// A tensor with `value` in every place.
    ///
    /// # Panics
    /// If the memory cannot be had, stating its size; or if `value` does not fit `dtype`.
    #[track_caller]
    pub fn full(shape: impl AsRef<[usize]>, value: impl Scalar, dtype: DType) -> Tensor {
        let repeated = value.into_input(dtype).broadcast_to(shape);
        // A weight that is about to be replaced should take no memory meanwhile.
        if Modes::current().without_values { repeated } else { repeated.contiguous() }
    }

    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: impl AsRef<[usize]>, dtype: DType) -> Tensor {
        Self::full(shape, 0, dtype)
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(shape: impl AsRef<[usize]>, dtype: DType) -> Tensor {
        Self::full(shape, 1, dtype)
    }

    /// The identity matrix.
    #[track_caller]
    pub fn eye(size: usize, dtype: DType) -> Tensor {
        1.into_input(dtype).broadcast_to([size]).diag_embed(0)
    }

    /// `start`, `start + step` and so on, up to but without `stop`.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// assert_eq!(Tensor::arange(0, 5, 2, DType::I32), Tensor::new([0, 2, 4]));
    /// assert_eq!(Tensor::linspace(0.0, 1.0, 3, DType::F64), Tensor::new([0.0, 0.5, 1.0]));
    /// ```
    ///
    /// # Panics
    /// If `step` is 0, an argument is not finite, or the values do not fit `dtype`.
    #[track_caller]
    pub fn arange(start: impl Scalar, stop: impl Scalar, step: impl Scalar, dtype: DType) -> Tensor {
        let wide = if dtype.is_differentiable() { DType::F64 } else { DType::I64 };
        let arguments = [start.into_input(wide), stop.into_input(wide), step.into_input(wide)];
        let values = match dtype.is_differentiable() {
            true => float_steps(arguments.map(|x| x.item())),
            false => integer_steps(arguments.map(|x| x.item()), dtype),
        };
        or_refuse("Arange", &[], values).into_dtype(dtype)
    }

    /// `count` evenly spaced floats, of which the first is exactly `start` and the last exactly `stop`.
    #[track_caller]
    pub fn linspace(start: f64, stop: f64, count: usize, dtype: DType) -> Tensor {
        or_refuse("Linspace", &[], evenly_spaced(start, stop, count, dtype)).into_dtype(dtype)
    }

    /// `value` in this tensor's shape and dtype, on its device.
    #[track_caller]
    pub fn full_like(&self, value: impl Scalar) -> Tensor {
        value.into_input(self.dtype()).into_owned().placed_like(self).broadcast_to(self.shape()).contiguous()
    }

    /// Zeros in this tensor's shape and dtype, on its device.
    #[track_caller]
    pub fn zeros_like(&self) -> Tensor {
        self.full_like(0)
    }

    /// Ones in this tensor's shape and dtype, on its device.
    #[track_caller]
    pub fn ones_like(&self) -> Tensor {
        self.full_like(1)
    }
}

fn tabulated<T: Element>(len: usize, value: impl Fn(usize) -> T) -> Result<Tensor> {
    Tensor::build(&[len], |out| out.iter_mut().enumerate().for_each(|(index, out)| *out = value(index)))
}

fn float_steps([start, stop, step]: [f64; 3]) -> Result<Tensor> {
    let len = ((stop - start) / step).ceil();
    ensure!(len.is_finite() && step.is_finite(), "steps of {step} do not lead from {start} to {stop}");
    tabulated(len as usize, |index| start + index as f64 * step)
}

fn integer_steps([start, stop, step]: [i64; 3], dtype: DType) -> Result<Tensor> {
    ensure!(step != 0, "steps of 0 do not lead from {start} to {stop}");
    let len =
        if (stop > start) == (step > 0) { stop.abs_diff(start).div_ceil(step.unsigned_abs()) as usize } else { 0 };
    let value = |index: usize| start.wrapping_add(step.wrapping_mul(index as i64));
    for end in len.checked_sub(1).into_iter().flat_map(|last| [start, value(last)]) {
        ensure!(Tensor::scalar(end, dtype).converted(DType::I64)?.item::<i64>() == end, "{end} does not fit {dtype}");
    }
    tabulated(len, value)
}

fn evenly_spaced(start: f64, stop: f64, count: usize, dtype: DType) -> Result<Tensor> {
    ensure!(dtype.is_differentiable(), "it makes floats, not {dtype}");
    ensure!((stop - start).is_finite(), "there is no finite distance from {start} to {stop}");
    let last = count.saturating_sub(1);
    let step = (stop - start) / last.max(1) as f64;
    tabulated(
        count,
        |index| if index <= last / 2 { start + index as f64 * step } else { stop - (last - index) as f64 * step },
    )
}

fn infer_iota(_: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ensure!(attrs.shape("shape").len() == 1, "it makes a vector, not {:?}", attrs.shape("shape"));
    Ok(vec![Spec::new(attrs.shape("shape"), DType::I64)])
}

fn iota(call: &mut Call) -> Result<Vec<Tensor>> {
    Ok(vec![tabulated(call.outputs[0].numel(), |index| index as i64)?])
}
