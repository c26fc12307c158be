//! Reading and adding at positions that a tensor of integers gives.

use std::borrow::Cow;

use super::args::{around_axis, axis_index};
use super::assertion::assert_none;
use super::batching::Batched;
use super::batching::moved;
use super::decomposing::{axis_of, filled, replacing_axis};
use super::slicing::{SLICE_ASSIGN, range_attrs};
use super::{AXIS, Operand, same_dtype};
use crate::eager::facts::Share::{Cut, Whole};
use crate::eager::facts::{AxisMap, CallSpec, Linearity, Way};
use crate::eager::{
    AttrType, Attrs, Batch, Call, Input, Op, Primitive, attrs, define_ops, run, run_with_optional, try_run,
};
use crate::error::{Error, OrPanic, Result, ensure, error};
use crate::kernels::lookup::{self, Rows};
use crate::tensor::{Convert, DType, Element, Spec, Tensor, layout, with_element};

/// With more additions than this to the average row, a running f32 sum would lose too much.
const CROWDED: usize = 1 << 10;
/// To read less than one in this many of a view's elements, it does not pay to copy it first.
const SPARSE: usize = 8;

/// The primitive of a checked op. It never fails: an index out of range stands for the nearest within it.
macro_rules! in_range {
    ($name:literal, $CHECKED:ident, $arity:literal, $primitive:ident) => {
        Op::new($name, $arity..=$arity, |x, attrs| $CHECKED.infer(x, attrs), |call| run_in_range(&$CHECKED, call))
            .with_attrs(AXIS)
            .with_primitive(|x, attrs| Some(Primitive::$primitive { axis: axis_of(x[0], attrs)? }))
    };
}

define_ops!(
    pub(crate) static TAKE: Op = Op::new("Take", 2..=2, infer_take, |call| read(call, taken_rows))
        .with_attrs(AXIS)
        .with_axes(AxisMap::Listed(take_ways))
        .with_batching(take_batch)
        .linear(Linearity::Joint)
        .only_copying()
        .with_decomposition(decompose_take);

    /// Adds its third input into its first, at the places from which `Take` would read it.
    pub(crate) static TAKE_ADD: Op = Op::new(
        "TakeAdd",
        3..=3,
        |inputs, attrs| infer_add(inputs, infer_take(inputs, attrs)?),
        |call| add(call, taken_rows),
    )
    .with_attrs(AXIS)
    .with_axes(AxisMap::Listed(take_ways))
    .with_batching(take_batch)
    .linear(Linearity::AddsToFirst)
    .with_decomposition(decompose_take_add);

    pub(crate) static GATHER: Op = Op::new("Gather", 2..=2, infer_gather, |call| read(call, gathered_elements))
        .with_attrs(AXIS)
        .with_axes(AxisMap::Along)
        .with_batching(gather_batch)
        .linear(Linearity::Joint)
        .only_copying()
        .with_decomposition(decompose_gather);

    pub(crate) static SCATTER_ADD: Op = Op::new(
        "ScatterAdd",
        3..=3,
        |inputs, attrs| infer_add(inputs, infer_gather(inputs, attrs)?),
        |call| add(call, gathered_elements),
    )
    .with_attrs(AXIS)
    .with_axes(AxisMap::Along)
    .linear(Linearity::AddsToFirst)
    .with_decomposition(decompose_scatter_add);

    pub(crate) static ONE_HOT: Op = Op::new("OneHot", 1..=1, infer_one_hot, one_hot)
        .with_attrs(&[("classes", AttrType::Int), ("dtype", AttrType::DType)])
        .with_axes(AxisMap::Leading(0))
        .with_decomposition(decompose_one_hot);

    pub(crate) static TAKE_IN_RANGE: Op = in_range!("TakeInRange", TAKE, 2, Take).with_axes(AxisMap::Listed(take_ways));

    pub(crate) static TAKE_ADD_IN_RANGE: Op =
        in_range!("TakeAddInRange", TAKE_ADD, 3, TakeAdd).with_axes(AxisMap::Listed(take_ways));

    pub(crate) static GATHER_IN_RANGE: Op = in_range!("GatherInRange", GATHER, 2, Gather).with_axes(AxisMap::Along);

    pub(crate) static SCATTER_ADD_IN_RANGE: Op =
        in_range!("ScatterAddInRange", SCATTER_ADD, 3, ScatterAdd).with_axes(AxisMap::Along);
);

impl Tensor {
    /// [`take`](Self::take), for i32 or i64 indices that need no check.
    pub(crate) fn take_in_range(&self, indices: &Tensor, axis: usize) -> Tensor {
        run(&TAKE_IN_RANGE, [self.into(), indices.into()], attrs!(axis = axis))
    }

    /// [`gather`](Self::gather), for i32 or i64 indices that need no check, and have this shape but along the axis.
    pub(crate) fn gather_in_range(&self, indices: &Tensor, axis: usize) -> Tensor {
        run(&GATHER_IN_RANGE, [self.into(), indices.into()], attrs!(axis = axis))
    }

    /// The slices at `indices` along an axis, which is replaced by the axes of `indices`. With axis 0 it is an
    /// embedding lookup.
    ///
    /// # Panics
    /// If an index is negative or past the end.
    #[track_caller]
    pub fn take(&self, indices: impl Operand, axis: isize) -> Tensor {
        self.try_take(indices, axis).or_panic()
    }

    /// [`take`](Self::take), with an error in place of the panic: `OutOfRange` for a bad index.
    #[track_caller]
    pub fn try_take(&self, indices: impl Operand, axis: isize) -> Result<Tensor> {
        try_run(&TAKE, [self.into(), indices.into_input(DType::I64)], attrs!(axis = axis))
    }

    /// One element for each index: with axis 1, `out[i][j] = self[i][indices[i][j]]`. The indices have this tensor's
    /// rank, and are no larger than it along the other axes.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (x, indices) = (Tensor::new([[1, 2], [3, 4]]), Tensor::new([[1], [0]]));
    /// assert_eq!(x.gather(&indices, 1), Tensor::new([[2], [3]]));
    /// assert_eq!(x.scatter_add(&indices, 10, 1), Tensor::new([[1, 12], [13, 4]]));
    /// ```
    ///
    /// # Panics
    /// If an index is negative or past the end.
    #[track_caller]
    pub fn gather(&self, indices: impl Operand, axis: isize) -> Tensor {
        self.try_gather(indices, axis).or_panic()
    }

    /// [`gather`](Self::gather), with an error in place of the panic: `OutOfRange` for a bad index.
    #[track_caller]
    pub fn try_gather(&self, indices: impl Operand, axis: isize) -> Result<Tensor> {
        try_run(&GATHER, [self.into(), indices.into_input(DType::I64)], attrs!(axis = axis))
    }

    /// This tensor, with `values` added at the places that [`gather`](Self::gather) would read. Repeated indices add
    /// up. `values` is a scalar or has the shape of `indices`; as in PyTorch, of a larger tensor the start is used.
    ///
    /// # Panics
    /// If an index is negative or past the end.
    #[track_caller]
    pub fn scatter_add(&self, indices: impl Operand, values: impl Operand, axis: isize) -> Tensor {
        let indices = indices.into_input(DType::I64);
        let values = like_indices(values.into_input(self.dtype()), &indices, self);
        run(&SCATTER_ADD, [self.into(), indices, values], attrs!(axis = axis))
    }

    /// A new last axis of size `classes`, which holds 1 at each of these indices, and 0 elsewhere.
    ///
    /// # Panics
    /// If an index is outside `0..classes`.
    #[track_caller]
    pub fn one_hot(&self, classes: usize, dtype: DType) -> Tensor {
        run(&ONE_HOT, [self.into()], attrs!(classes = classes, dtype = dtype))
    }
}

/// Values to scatter into `target`: a scalar repeated, or the start of a larger tensor.
#[track_caller]
pub(super) fn like_indices<'a>(values: Input<'a>, indices: &Tensor, target: &Tensor) -> Input<'a> {
    let covers = values.shape().iter().zip(indices.shape()).all(|(size, needed)| size >= needed);
    if values.rank() == 0 {
        values.into_owned().placed_like(target).broadcast_to(indices.shape()).into()
    } else if values.rank() == indices.rank() && covers && values.shape() != indices.shape() {
        values.slice(indices.shape().iter().map(|&size| [0, size as isize, 1]).collect::<Vec<_>>()).into()
    } else {
        values
    }
}

/// The indices as a contiguous i64 tensor, each checked to be within `0..size`.
pub(crate) fn checked_indices(indices: &Tensor, size: usize) -> Result<Cow<'_, Tensor>> {
    let indices = if indices.dtype() == DType::I64 { indices.row_major()? } else { indices.in_dtype(DType::I64)? };
    match indices.values::<i64>().iter().enumerate().find(|(_, index)| !(0..size as i64).contains(index)) {
        Some((at, &index)) => Err(out_of_range(index, at as i64, size)),
        None => Ok(indices),
    }
}

fn out_of_range(index: i64, at: i64, size: usize) -> Error {
    error!(OutOfRange, "index {index}, at position {at}, is outside 0..{size}")
}

fn integers(indices: &Spec) -> Result<&[usize]> {
    ensure!(indices.dtype().is_integer(), "the indices must be integers, not {}", indices.dtype());
    Ok(indices.shape())
}

fn infer_take(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (shape, indices) = (inputs[0].shape(), integers(inputs[1])?);
    let axis = axis_index(attrs.int("axis"), shape.len())?;
    Ok(vec![inputs[0].with_shape([&shape[..axis], indices, &shape[axis + 1..]].concat())])
}

/// A shape in which a scalar has one axis, of size 1.
fn with_an_axis(shape: &[usize]) -> &[usize] {
    if shape.is_empty() { &[1] } else { shape }
}

fn infer_gather(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (shape, indices) = (with_an_axis(inputs[0].shape()), with_an_axis(integers(inputs[1])?));
    let axis = axis_index(attrs.int("axis"), shape.len())?;
    ensure!(indices.len() == shape.len(), "the indices must have as many axes as the tensor");
    for other in (0..shape.len()).filter(|&other| other != axis) {
        ensure!(indices[other] <= shape[other], "the indices are larger than the tensor along axis {other}");
    }
    Ok(vec![inputs[0].with_shape(inputs[1].shape())])
}

fn infer_add(inputs: &[&Spec], selected: Vec<Spec>) -> Result<Vec<Spec>> {
    same_dtype(&[inputs[0], inputs[2]])?;
    ensure!(*inputs[2] == selected[0], "the indices select {}, but the values are {}", selected[0], inputs[2]);
    Ok(vec![inputs[0].clone()])
}

/// Along an axis of the indices, if the op only reads, or along another axis of the table.
fn take_ways(call: &CallSpec) -> Vec<Way> {
    let (axis, index_rank, adds) = (call.named_axes()[0], call.input(1).len(), call.inputs.len() == 3);
    let by_indices = (0..index_rank).filter(|_| !adds).map(|at| Way::new(&[Whole, Cut(at)], &[Cut(axis + at)]));
    let by_table = (0..call.input(0).len()).filter(|&other| other != axis).map(|other| {
        let taken = Cut(if other < axis { other } else { other + index_rank - 1 });
        call.way(&[Cut(other), Whole, taken], &[if adds { Cut(other) } else { taken }])
    });
    by_indices.chain(by_table).collect()
}

/// For `Take` and `TakeAdd`.
fn take_batch(batch: &mut Batch) -> Batched {
    let (example, size) = (batch.example, batch.size);
    let (axis, adds) = (example.named_axes()[0], example.inputs.len() == 3);
    if batch.is_shared(1) {
        (0..batch.inputs.len()).step_by(2).for_each(|index| batch.give_batch_axis(index));
        return batch.run(&attrs!(axis = axis + 1)).map(Some);
    }
    if batch.is_shared(0) && !adds {
        return Ok(Some(vec![moved(batch.run(example.attrs)?.remove(0), axis, 0)]));
    }
    // Each example has a table and indices of its own, as each line of a `gather` has.
    (0..batch.inputs.len()).for_each(|index| batch.give_batch_axis(index));
    let ([outer, rows, inner], count) = (around_axis(example.input(0), axis), example.inputs[1].numel());
    let table = batch.inputs[0].reshape([size, outer, rows, inner]);
    let indices = batch.inputs[1].reshape([size, 1, count, 1]).broadcast_to([size, outer, count, inner]);
    let values = batch.inputs.get(2).map(|values| values.reshape(indices.shape()).into());
    let op = if adds { &SCATTER_ADD } else { &GATHER };
    let result = run_with_optional(op, [table.into(), indices.into()], values, attrs!(axis = 2))?;
    Ok(Some(vec![result.reshape(batch.of_each(example.output()))]))
}

/// A shared table is read once for all the examples, so that its gradient is one table too.
fn gather_batch(batch: &mut Batch) -> Batched {
    if !batch.is_shared(0) {
        return Ok(None);
    }
    if batch.example.output().is_empty() {
        return batch.run(batch.attrs()).map(Some);
    }
    let along = Cut(batch.example.named_axes()[0]);
    batch.run_joined(&Way::new(&[Whole, along], &[along]))
}

/// Where an op reads or adds, in its first input seen as row-major: the i64 number of each row, and the rows' width.
type Places = fn(&Call) -> Result<(Tensor, usize)>;

fn taken_rows(call: &Call) -> Result<(Tensor, usize)> {
    let x = call.input(0);
    let [outer, size, inner] = around_axis(x.shape(), axis_index(call.attrs.int("axis"), x.rank())?);
    let indices = checked_indices(call.input(1), size)?;
    let indices = indices.values::<i64>();
    let rows = Tensor::build(&[outer * usize::from(inner > 0), indices.len()], |rows| {
        for (block, rows) in (0..).zip(rows.chunks_exact_mut(indices.len().max(1))) {
            rows.iter_mut().zip(indices).for_each(|(row, index)| *row = block * size as i64 + index);
        }
    });
    Ok((rows?, inner))
}

pub(super) fn gathered_elements(call: &Call) -> Result<(Tensor, usize)> {
    let (shape, sizes) = (with_an_axis(call.input(0).shape()), with_an_axis(call.input(1).shape()));
    let (axis, last) = (axis_index(call.attrs.int("axis"), shape.len())?, shape.len() - 1);
    let mut strides = layout::row_major(shape);
    let along = std::mem::take(&mut strides[axis]) as i64;
    let mut elements = checked_indices(call.input(1), shape[axis])?.copied()?;
    for (mut line, indices) in elements.values_mut::<i64>().chunks_exact_mut(sizes[last].max(1)).enumerate() {
        let mut position = 0;
        for outer in (0..last).rev() {
            position += (line % sizes[outer]) as i64 * strides[outer] as i64;
            line /= sizes[outer];
        }
        for index in indices {
            *index = position + *index * along;
            position += strides[last] as i64;
        }
    }
    Ok((elements, 1))
}

fn read(call: &mut Call, places: Places) -> Result<Vec<Tensor>> {
    let ((numbers, width), x, spec) = (places(call)?, call.input(0), &call.outputs[0]);
    let numbers = numbers.values();
    let out = Tensor::from_reader(spec.shape(), x.dtype(), |out| {
        if x.is_contiguous() || x.numel() / SPARSE <= spec.numel() {
            lookup::read(x.row_major()?.as_bytes(), Rows { numbers, width: width * x.dtype().size() }, out);
        } else {
            // SAFETY: these are the tensor's own shape and strides.
            unsafe { lookup::read_strided(x.shape(), &x.strided(x.shape()), Rows { numbers, width }, out) };
        }
        Ok(())
    });
    Ok(vec![out?])
}

fn add(call: &mut Call, places: Places) -> Result<Vec<Tensor>> {
    fn widely<T: Element, Wide: Element>(total: &mut Tensor, rows: Rows, values: &Tensor, add: fn(Wide, Wide) -> Wide) {
        lookup::add_widely(total.reals_mut::<T>(), rows, values.reals(), T::convert, Wide::convert, add)
    }
    let (numbers, width) = places(call)?;
    let mut total = if call.input(0).is_contiguous() { call.reuse_or_copy(0)? } else { call.input(0).copied()? };
    let (rows, values) =
        (Rows { numbers: numbers.values(), width: width * total.dtype().part_count() }, call.input(2).row_major()?);
    match total.dtype() {
        DType::F64 | DType::C128 => lookup::add::<f64>(total.reals_mut(), rows, values.reals()),
        DType::F32 | DType::C64 if values.numel() / CROWDED <= total.numel() => {
            lookup::add::<f32>(total.reals_mut(), rows, values.reals())
        }
        DType::F32 | DType::C64 => widely::<f32, f64>(&mut total, rows, &values, |a, b| a + b),
        DType::F16 => widely::<half::f16, f64>(&mut total, rows, &values, |a, b| a + b),
        DType::BF16 => widely::<half::bf16, f64>(&mut total, rows, &values, |a, b| a + b),
        DType::I32 => widely::<i32, i64>(&mut total, rows, &values, i64::wrapping_add),
        DType::I64 => widely::<i64, i64>(&mut total, rows, &values, i64::wrapping_add),
        DType::U8 => widely::<u8, i64>(&mut total, rows, &values, i64::wrapping_add),
        DType::Bool => widely::<bool, i64>(&mut total, rows, &values, i64::wrapping_add),
    }
    Ok(vec![total])
}

fn infer_one_hot(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let classes = attrs.int("classes");
    ensure!(classes >= 0, "there cannot be {classes} classes");
    Ok(vec![Spec::new([integers(inputs[0])?, &[classes as usize]].concat(), attrs.dtype("dtype"))])
}

fn one_hot(call: &mut Call) -> Result<Vec<Tensor>> {
    let classes = call.attrs.int("classes") as usize;
    let indices = checked_indices(call.input(0), classes)?;
    let mut out = Tensor::repeated(0.0, &call.outputs[0]).copied()?;
    with_element!(out.dtype(), any T => {
        let rows = out.values_mut::<T>().chunks_exact_mut(classes.max(1));
        rows.zip(indices.values::<i64>()).for_each(|(row, &index)| row[index as usize] = T::from_integer(1));
    });
    Ok(vec![out])
}

/// The indices as i32 or i64, asserted to be within `0..size`, and moved there in case they are not.
fn asserted_indices(indices: &Tensor, size: usize) -> Result<Tensor> {
    let is_narrow = indices.dtype() != DType::I64 && i32::try_from(size).is_ok();
    let indices = indices.cast(if is_narrow { DType::I32 } else { DType::I64 });
    assert_none(&indices.lt(0).logical_or(indices.ge(size)), &[&indices], move |witnesses, _| {
        out_of_range(witnesses[1].cast(DType::I64).item(), witnesses[0].item(), size)
    })?;
    Ok(indices.clamp(0, size.saturating_sub(1)))
}

fn decompose_take(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, axis) = (&inputs[0], axis_index(attrs.int("axis"), inputs[0].rank())?);
    let indices = asserted_indices(&inputs[1], x.shape()[axis])?;
    if x.shape()[axis] == 0 {
        return Ok(vec![filled(0.0, infer_take(&[x.spec(), indices.spec()], attrs)?[0].shape(), x.dtype())]);
    }
    Ok(vec![x.take_in_range(&indices, axis)])
}

fn decompose_take_add(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, axis) = (&inputs[0], axis_index(attrs.int("axis"), inputs[0].rank())?);
    let indices = asserted_indices(&inputs[1], x.shape()[axis])?;
    Ok(vec![add_in_range(&TAKE_ADD_IN_RANGE, x, &indices, &inputs[2], axis)])
}

fn add_in_range(op: &'static Op, x: &Tensor, indices: &Tensor, values: &Tensor, axis: usize) -> Tensor {
    if x.numel() == 0 {
        return x.clone();
    }
    if x.dtype().is_complex() {
        let [re, im] =
            [Tensor::real, Tensor::imag].map(|part| add_in_range(op, &part(x), indices, &part(values), axis));
        return Tensor::complex(re, im);
    }
    let wide = if x.dtype() == DType::Bool { DType::I64 } else { x.dtype().widened() };
    run(op, [x.cast(wide).into(), indices.into(), values.cast(wide).into()], attrs!(axis = axis)).cast(x.dtype())
}

/// For `Gather` and `ScatterAdd`: the tensor and the asserted indices, each with an axis at least; that axis; and the
/// ranges of the tensor that the indices reach.
pub(super) fn gathering(inputs: &[Tensor], attrs: &Attrs) -> Result<(Tensor, Tensor, usize, Vec<[isize; 3]>)> {
    let [x, indices] = [0, 1].map(|index| inputs[index].reshape(with_an_axis(inputs[index].shape())));
    let axis = axis_index(attrs.int("axis"), x.rank())?;
    let reach = replacing_axis(indices.shape(), axis, &[x.shape()[axis]]);
    let indices = asserted_indices(&indices, x.shape()[axis])?;
    Ok((x, indices, axis, reach.into_iter().map(|len| [0, len as isize, 1]).collect()))
}

fn decompose_gather(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, indices, axis, reach) = gathering(inputs, attrs)?;
    if x.shape()[axis] == 0 {
        return Ok(vec![filled(0.0, inputs[1].shape(), x.dtype())]);
    }
    Ok(vec![x.slice(reach).gather_in_range(&indices, axis).reshape(inputs[1].shape())])
}

fn decompose_scatter_add(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, indices, axis, reach) = gathering(inputs, attrs)?;
    let values = inputs[2].reshape(indices.shape());
    let mut sums = add_in_range(&SCATTER_ADD_IN_RANGE, &x.slice(&reach), &indices, &values, axis);
    if sums.shape() != x.shape() {
        sums = run(&SLICE_ASSIGN, [x.into(), sums.into()], range_attrs(&reach));
    }
    Ok(vec![sums.reshape(inputs[0].shape())])
}

fn decompose_one_hot(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let classes = attrs.int("classes") as usize;
    let indices = asserted_indices(&inputs[0], classes)?;
    Ok(vec![indices.unsqueeze(-1).eq(Tensor::iota(classes).cast(indices.dtype())).cast(attrs.dtype("dtype"))])
}

fn run_in_range(checked: &'static Op, call: &mut Call) -> Result<Vec<Tensor>> {
    let size = call.input(0).shape()[call.attrs.int("axis") as usize];
    let indices = call.input(1).cast(DType::I64).clamp(0, size - 1);
    let mut inputs: Vec<_> = call.inputs().collect();
    inputs[1] = &indices;
    checked.run(&inputs, call.attrs)
}
