//! Writing at positions that a tensor of integers gives.

use super::decomposing::filled;
use super::indexing::{SCATTER_ADD, gathered_elements, gathering, like_indices};
use super::slicing::{SLICE_ASSIGN, range_attrs};
use super::{AXIS, Operand, or_refuse};
use crate::eager::autocast::are_alike;
use crate::eager::facts::AxisMap;
use crate::eager::{Attrs, Call, Op, attrs, define_ops, run, try_run};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Element, Spec, Tensor};

define_ops!(
    /// Takes the inputs of `ScatterAdd`.
    pub(crate) static SCATTER_MAX: Op = Op::new("ScatterMax", 3..=3, infer, |call| call.widened(scatter_max))
        .with_attrs(AXIS)
        .with_axes(AxisMap::Along)
        .with_decomposition(decompose);
);

impl Tensor {
    /// This tensor, with `values` at the places that [`gather`](Self::gather) would read. Where an index repeats, the
    /// last value stays, and alone has a gradient. `values` is as for [`scatter_add`](Self::scatter_add).
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (x, indices, values) = (Tensor::new([5, 5, 5]), Tensor::new([0, 0, 2]), Tensor::new([9, 7, 1]));
    /// assert_eq!(x.scatter(&indices, &values, 0), Tensor::new([7, 5, 1]));
    /// assert_eq!(x.scatter_max(&indices, &values, 0), Tensor::new([9, 5, 5]));
    /// ```
    ///
    /// # Panics
    /// If an index is negative or past the end.
    #[track_caller]
    pub fn scatter(&self, indices: impl Operand, values: impl Operand, axis: isize) -> Tensor {
        let indices = indices.into_input(DType::I64);
        scatter(self, &indices, &like_indices(values.into_input(self.dtype()), &indices, self), axis)
    }

    /// The largest of each element and of the `values` that [`scatter`](Self::scatter) would write there. NaN wins, and
    /// equal winners share the gradient.
    ///
    /// # Panics
    /// If an index is negative or past the end, or the dtype is `bool`.
    #[track_caller]
    pub fn scatter_max(&self, indices: impl Operand, values: impl Operand, axis: isize) -> Tensor {
        let indices = indices.into_input(DType::I64);
        let values = like_indices(values.into_input(self.dtype()), &indices, self);
        run(&SCATTER_MAX, [self.into(), indices, values], attrs!(axis = axis))
    }
}

#[track_caller]
fn scatter(x: &Tensor, indices: &Tensor, values: &Tensor, axis: isize) -> Tensor {
    let (given, attrs) = ([x, indices, values], attrs!(axis = axis));
    let dtype = if are_alike(x.dtype(), values.dtype()) { x.dtype() } else { values.dtype() };
    or_refuse(
        "Scatter",
        &given,
        SCATTER_ADD.infer(&[x.spec(), indices.spec(), &values.spec().with_dtype(dtype)], &attrs),
    );
    if indices.numel() == 0 {
        return x.reshape(x.shape());
    }
    let none = filled(-1.0, x.shape(), DType::I64).placed_like(x);
    let numbers = indices.positions(indices.numel()).reshape(indices.shape());
    let last =
        or_refuse("Scatter", &given, try_run(&SCATTER_MAX, [none.into(), indices.into(), numbers.into()], attrs));
    last.ge(0).select(values.flatten(..).take(last.maximum(0), 0), x)
}

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let dtype = inputs[0].dtype();
    ensure!(dtype.is_float() || dtype.is_integer(), "it is not defined for {dtype}");
    SCATTER_ADD.infer(inputs, attrs)
}

fn scatter_max(call: &mut Call) -> Result<Vec<Tensor>> {
    fn raise<T: Element + PartialOrd>(largest: &mut Tensor, places: &[i64], values: &Tensor) {
        let largest = largest.values_mut::<T>();
        for (&place, &value) in places.iter().zip(values.values::<T>()) {
            let is_nan = value.partial_cmp(&value).is_none();
            if value > largest[place as usize] || is_nan {
                largest[place as usize] = value;
            }
        }
    }
    let ((places, _), dtype) = (gathered_elements(call)?, call.input(0).dtype());
    let wide = if dtype.is_float() { dtype } else { DType::I64 };
    let (mut largest, values) = (call.input(0).in_dtype(wide)?.copied()?, call.input(2).in_dtype(wide)?);
    let raise = match wide {
        DType::F32 => raise::<f32>,
        DType::F64 => raise::<f64>,
        _ => raise::<i64>,
    };
    raise(&mut largest, places.values(), &*values.row_major()?);
    Ok(vec![if wide == dtype { largest } else { largest.in_dtype(dtype)?.into_owned() }])
}

/// Sorted by value and then by index, each run of equal indices ends with its largest value.
fn decompose(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, indices, axis, reach) = gathering(inputs, attrs)?;
    if indices.numel() == 0 || x.numel() == 0 {
        return Ok(vec![inputs[0].clone()]);
    }
    let (along, count, part) = (axis as isize, indices.shape()[axis], x.slice(&reach));
    let (values, order) = inputs[2].reshape(indices.shape()).sort(along);
    let (indices, order) = indices.gather_in_range(&order, axis).sort(along);
    let numbers = Tensor::iota(count).reshape([&[count][..], &vec![1; x.rank() - axis - 1]].concat());
    let is_last = indices.ne(indices.roll(-1, along)).logical_or(numbers.eq(count - 1));
    let ends = filled(0.0, part.shape(), DType::I64).scatter_add(&indices, is_last.select(numbers + 1, 0), along);
    let best = values.gather_in_range(&order, axis).gather_in_range(&(&ends - 1).maximum(0), axis);
    let mut largest = ends.gt(0).select(part.maximum(best), &part);
    if largest.shape() != x.shape() {
        largest = run(&SLICE_ASSIGN, [x.into(), largest.into()], range_attrs(&reach));
    }
    Ok(vec![largest.reshape(inputs[0].shape())])
}
