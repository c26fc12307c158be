//! Cutting tensors into parts, and joining them.

use super::args::axis_index;
use super::batching::Batched;
use super::binary::ADD;
use super::decomposing::{axis_of, filled};
use super::{Ints, same_dtype};
use crate::eager::facts::{AxisMap, CallSpec, Linearity, View, Way};
use crate::eager::{AttrType, Attrs, Batch, Call, Op, Primitive, attrs, define_ops, refuse, run, run_all};
use crate::error::{OrPanic, Result, ensure, error};
use crate::kernels::join::join;
use crate::tensor::layout::Strides;
use crate::tensor::{DType, Shape, Spec, Tensor, with_element};

/// Python's `start:stop:step`, for the leading axes.
pub(crate) const RANGES: &[(&str, AttrType)] =
    &[("starts", AttrType::Ints), ("stops", AttrType::Ints), ("steps", AttrType::Ints)];

define_ops!(
    pub(crate) static SLICE: Op = Op::new("Slice", 1..=1, infer_slice, slice)
        .with_attrs(RANGES)
        .with_axes(AxisMap::Listed(slice_ways))
        .with_batching(slice_batch)
        .linear(Linearity::Joint)
        .with_view(View::AsARule(part_layout))
        .with_primitive(slice_primitive)
        .with_decomposition(decompose_slice);

    /// Adds its second input into a slice of its first.
    pub(crate) static SLICE_ADD: Op = Op::new("SliceAdd", 2..=2, infer_slice_update, |call| update_slice(call, true))
        .with_attrs(RANGES)
        .with_axes(AxisMap::Listed(slice_ways))
        .with_batching(slice_batch)
        .linear(Linearity::AddsToFirst)
        .with_decomposition(decompose_slice_add);

    /// Its first input, with a slice replaced by its second.
    pub(crate) static SLICE_ASSIGN: Op =
        Op::new("SliceAssign", 2..=2, infer_slice_update, |call| update_slice(call, false))
            .with_attrs(RANGES)
            .with_axes(AxisMap::Listed(slice_ways))
            .with_batching(slice_batch)
            .linear(Linearity::Joint)
            .with_primitive(assign_primitive)
            .with_decomposition(decompose_slice_assign);

    pub(crate) static SPLIT: Op = Op::new("Split", 1..=1, infer_split, split)
        .with_attrs(&[("sizes", AttrType::Ints), ("axis", AttrType::Int)])
        .with_axes(AxisMap::Along)
        .linear(Linearity::Joint)
        .with_view(View::AsARule(part_layout))
        .with_decomposition(decompose_split);

    pub(crate) static CONCAT: Op = Op::new("Concat", 1..=usize::MAX, infer_concat, concat)
        .with_attrs(&[("axis", AttrType::Int)])
        .with_axes(AxisMap::Along)
        .linear(Linearity::Joint)
        .only_copying()
        .with_primitive(|x, attrs| Some(Primitive::Concat { axis: axis_of(x[0], attrs)? }));
);

impl Tensor {
    /// A view of `[start, stop, step]` along each of the leading axes. As in Python, negative positions count from
    /// the end, those past an end are moved to it, and a negative step goes backwards.
    #[track_caller]
    pub fn slice(&self, ranges: impl AsRef<[[isize; 3]]>) -> Tensor {
        run(&SLICE, [self.into()], range_attrs(ranges.as_ref()))
    }

    /// A view of `len` positions along an axis, from `start`.
    #[track_caller]
    pub fn narrow(&self, axis: isize, start: usize, len: usize) -> Tensor {
        let index = self.axis_for("Narrow", axis);
        let (size, stop) = (self.shape()[index], start.saturating_add(len));
        if stop > size {
            refuse("Narrow", &[self], error!(OutOfRange, "{start}..{stop} is past the end of axis {axis}"));
        }
        let mut ranges = vec![[0, isize::MAX, 1]; index];
        ranges.push([start as isize, stop as isize, 1]);
        self.slice(ranges)
    }

    /// Views of consecutive parts along an axis. The sizes must add up to the axis's.
    #[track_caller]
    pub fn split(&self, sizes: impl Ints, axis: isize) -> Vec<Tensor> {
        run_all(&SPLIT, vec![self.into()], attrs!(sizes = sizes.to_ints(), axis = axis)).or_panic()
    }

    /// Joins tensors along an axis. Their other sizes must agree.
    #[track_caller]
    pub fn concat(parts: &[impl AsRef<Tensor>], axis: isize) -> Tensor {
        let parts: Vec<_> = parts.iter().map(AsRef::as_ref).collect();
        CONCAT.run(&parts, &attrs!(axis = axis)).or_panic().remove(0)
    }
}

pub(crate) fn range_attrs(ranges: &[[isize; 3]]) -> Attrs {
    let column = |index: usize| ranges.iter().map(|range| range[index] as i64).collect::<Vec<_>>();
    attrs!(starts = column(0), stops = column(1), steps = column(2))
}

/// The part of a shape that [`RANGES`] select.
pub(crate) struct Selection {
    pub(crate) shape: Shape,
    starts: Strides,
    steps: Strides,
}

impl Selection {
    pub(crate) fn new(whole: &[usize], attrs: &Attrs) -> Result<Self> {
        let (starts, stops, steps) = (attrs.ints("starts"), attrs.ints("stops"), attrs.ints("steps"));
        ensure!(starts.len() == stops.len() && stops.len() == steps.len(), "starts, stops and steps differ in length");
        ensure!(starts.len() <= whole.len(), "there are {} ranges for {} axes", starts.len(), whole.len());
        let mut window = Self { shape: whole.into(), starts: Strides::new(), steps: Strides::new() };
        for (axis, &step) in steps.iter().enumerate() {
            ensure!(step != 0, "the step along axis {axis} is 0");
            let (size, backward) = (whole[axis] as i64, i64::from(step < 0));
            let clamped = |at: i64| (if at < 0 { at + size } else { at }).clamp(-backward, size - backward);
            let distance = (clamped(stops[axis]) - clamped(starts[axis])) * step.signum();
            window.shape[axis] = (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
            window.starts.push(clamped(starts[axis]) as isize);
            window.steps.push(if window.shape[axis] > 1 { step as isize } else { 1 });
        }
        Ok(window)
    }

    /// For each axis, the lowest position and a positive step; and the axes along which it runs backwards.
    fn rising(&self) -> (Vec<usize>, Vec<usize>, Vec<usize>) {
        let (mut starts, mut steps, mut backward) = (vec![0; self.shape.len()], vec![1; self.shape.len()], Vec::new());
        if !self.shape.contains(&0) {
            for (axis, (&start, &step)) in self.starts.iter().zip(&self.steps).enumerate() {
                starts[axis] = (start + step.min(0) * (self.shape[axis] as isize - 1)) as usize;
                steps[axis] = step.unsigned_abs();
                backward.extend((step < 0).then_some(axis));
            }
        }
        (starts, steps, backward)
    }

    /// The same elements as ranges that all run forwards.
    fn rising_ranges(&self) -> Vec<[isize; 3]> {
        let (starts, steps, _) = self.rising();
        let range = |axis: usize| [starts[axis], starts[axis] + self.shape[axis] * steps[axis], steps[axis]];
        (0..self.shape.len()).map(|axis| range(axis).map(|it| it as isize)).collect()
    }

    /// Its strides and offset within a tensor.
    pub(crate) fn within(&self, tensor: &Tensor) -> (Strides, isize) {
        let mut strides = Strides::from_slice(tensor.strides());
        let offset = self.starts.iter().zip(&strides).map(|(start, stride)| start * stride).sum();
        strides.iter_mut().zip(&self.steps).for_each(|(stride, step)| *stride *= step);
        (strides, offset)
    }
}

fn infer_slice(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    Ok(vec![inputs[0].with_shape(Selection::new(inputs[0].shape(), attrs)?.shape)])
}

fn slice(call: &mut Call) -> Result<Vec<Tensor>> {
    let x = call.input(0);
    let window = Selection::new(x.shape(), call.attrs)?;
    let (strides, offset) = window.within(x);
    Ok(vec![x.view(&window.shape, strides, offset)])
}

fn slice_primitive(inputs: &[&Spec], attrs: &Attrs) -> Option<Primitive> {
    let (starts, steps, backward) = Selection::new(inputs[0].shape(), attrs).ok()?.rising();
    backward.is_empty().then_some(Primitive::Slice { starts, steps })
}

fn decompose_slice(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let window = Selection::new(inputs[0].shape(), attrs)?;
    Ok(vec![inputs[0].slice(window.rising_ranges()).flip(window.rising().2)])
}

pub(crate) fn infer_slice_update(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let part = infer_slice(inputs, attrs)?.remove(0);
    ensure!(*inputs[1] == part, "the slice is {part}, but the values are {}", inputs[1]);
    Ok(vec![inputs[0].clone()])
}

fn update_slice(call: &mut Call, adds: bool) -> Result<Vec<Tensor>> {
    let mut total = call.reuse_or_copy(0)?;
    let window = Selection::new(total.shape(), call.attrs)?;
    let (strides, offset) = window.within(&total);
    let add = ADD.as_pointwise().and_then(|add| add.loop_for(total.dtype())).filter(|_| adds);
    let values = match add {
        // Half floats have no loop of their own. Only the slice is widened, so that the cost stays in proportion to it.
        None if adds => {
            ADD.run(&[&total.view(&window.shape, strides.clone(), offset), call.input(1)], &attrs!())?.remove(0)
        }
        _ => call.input(1).clone(),
    };
    total.write_view(&window.shape, strides, offset, &values, add);
    Ok(vec![total])
}

/// Along the axes that the slice takes whole and in order.
fn slice_ways(call: &CallSpec) -> Vec<Way> {
    let (whole, part) = (call.input(0), call.inputs.get(1).map_or(call.output(), |values| values.shape()));
    let is_forward = |axis| call.attrs.ints("steps").get(axis).is_none_or(|&step| step == 1);
    let carried = (0..whole.len()).filter(|&axis| part[axis] == whole[axis] && is_forward(axis));
    carried.map(|axis| call.carrying(axis, 2)).collect()
}

fn slice_batch(batch: &mut Batch) -> Batched {
    let after = |first, name| [&[first], batch.attrs().ints(name)].concat();
    let attrs = attrs!(starts = after(0, "starts"), stops = after(i64::MAX, "stops"), steps = after(1, "steps"));
    batch.run_leading(&attrs)
}

fn part_layout(call: &CallSpec, is_contiguous: bool) -> Option<bool> {
    Some(is_contiguous && call.input(0).get(1..) == call.output().get(1..))
}

fn decompose_slice_add(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let sums = run(&SLICE, [(&inputs[0]).into()], attrs.clone()) + &inputs[1];
    SLICE_ASSIGN.run(&[&inputs[0], &sums], attrs)
}

fn assign_primitive(inputs: &[&Spec], attrs: &Attrs) -> Option<Primitive> {
    let (starts, steps, backward) = Selection::new(inputs[0].shape(), attrs).ok()?.rising();
    (backward.is_empty() && steps.iter().all(|&step| step == 1)).then_some(Primitive::UpdateSlice { starts })
}

fn decompose_slice_assign(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (whole, window) = (&inputs[0], Selection::new(inputs[0].shape(), attrs)?);
    let (starts, steps, backward) = window.rising();
    if !backward.is_empty() {
        return SLICE_ASSIGN.run(&[whole, &inputs[1].flip(backward)], &range_attrs(&window.rising_ranges()));
    }
    let spread = |part: &Tensor| part.spread_out(whole.shape(), &starts, &steps, 0.0);
    Ok(vec![spread(&filled(1.0, &window.shape, DType::Bool)).select(spread(&inputs[1]), whole)])
}

fn resized(spec: &Spec, axis: usize, size: usize) -> Spec {
    let mut shape = Shape::from_slice(spec.shape());
    shape[axis] = size;
    spec.with_shape(shape)
}

fn infer_split(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (axis, sizes) = (axis_index(attrs.int("axis"), inputs[0].rank())?, attrs.ints("sizes"));
    let total = sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size.try_into().ok()?));
    let whole = inputs[0].shape()[axis];
    ensure!(total == Some(whole), "the sizes {sizes:?} do not add up to {whole}, the size of axis {axis}");
    Ok(sizes.iter().map(|&size| resized(inputs[0], axis, size as usize)).collect())
}

fn split(call: &mut Call) -> Result<Vec<Tensor>> {
    let x = call.input(0);
    let axis = axis_index(call.attrs.int("axis"), x.rank())?;
    let parts = call.outputs.iter().scan(0, |start, part| {
        let offset = *start as isize * x.strides()[axis];
        *start += part.shape()[axis];
        Some(x.view(part.shape(), x.strides().into(), offset))
    });
    Ok(parts.collect())
}

fn decompose_split(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for &size in attrs.ints("sizes") {
        parts.push(inputs[0].narrow(attrs.int("axis") as isize, start, size as usize));
        start += size as usize;
    }
    Ok(parts)
}

fn infer_concat(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    same_dtype(inputs)?;
    let axis = axis_index(attrs.int("axis"), inputs[0].rank())?;
    let (rest, mut total) = (resized(inputs[0], axis, 0), 0usize);
    for (index, part) in inputs.iter().enumerate() {
        let fits = part.rank() == rest.rank() && resized(part, axis, 0) == rest;
        ensure!(fits, "parts 0 and {index} may differ only along axis {axis}");
        total = total.saturating_add(part.shape()[axis]);
    }
    Ok(vec![resized(&rest, axis, total)])
}

fn concat(call: &mut Call) -> Result<Vec<Tensor>> {
    let mut out = Tensor::allocate(&call.outputs[0])?;
    let axis = axis_index(call.attrs.int("axis"), out.rank())?;
    if call.inputs().all(Tensor::is_contiguous) {
        let rows = out.shape()[..axis].iter().product();
        with_element!(out.dtype(), any T => join(&Vec::from_iter(call.inputs().map(Tensor::values::<T>)), rows, out.values_mut()));
        return Ok(vec![out]);
    }
    let (strides, mut offset) = (Strides::from_slice(out.strides()), 0);
    for part in call.inputs() {
        out.write_view(part.shape(), strides.clone(), offset, part, None);
        offset += part.shape()[axis] as isize * strides[axis];
    }
    Ok(vec![out])
}
