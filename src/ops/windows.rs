//! Padding, and windows that slide along any number of axes. Only decompositions use them.

use super::batching::Batched;
use super::decomposing::replacing_axis;
use super::{same_dtype, same_float};
use crate::eager::facts::AxisMap;
use crate::eager::{AttrType, Attrs, Batch, Call, Op, Primitive, Reducer, Stencil, attrs, define_ops, run};
use crate::error::{Result, ensure};
use crate::kernels::pooling::Window;
use crate::tensor::{Shape, Spec, Tensor};

define_ops!(
    /// A tensor of a `shape` that holds its second input, a scalar, but for the first input at evenly spaced places.
    pub(crate) static PAD: Op = Op::new("Pad", 2..=2, infer_pad, pad)
        .with_attrs(&[("shape", AttrType::Shape), ("starts", AttrType::Shape), ("steps", AttrType::Shape)])
        .with_primitive(pad_primitive)
        .with_axes(AxisMap::Indivisible)
        .with_batching(pad_batch);

    /// The sum or the maximum under each place of a window. The lists have an entry for each of the last axes.
    pub(crate) static REDUCE_WINDOWS: Op =
        Op::new("ReduceWindows", 1..=1, infer_windows, |call| call.widened(reduce_windows))
            .with_attrs(&[
                ("max", AttrType::Bool),
                ("window", AttrType::Shape),
                ("stride", AttrType::Shape),
                ("dilation", AttrType::Shape),
                ("start_padding", AttrType::Shape),
                ("end_padding", AttrType::Shape),
            ])
            .with_primitive(windows_primitive)
            .with_axes(AxisMap::Indivisible)
            .with_batching(|batch| batch.run_leading(batch.attrs()));
);

/// Low enough that arithmetic on windows cannot overflow.
const LARGEST_SETTING: usize = u32::MAX as usize >> 1;
/// A window with more taps than this is read by one lookup, and not by a slice for each.
const FEW_TAPS: usize = 8;

impl Tensor {
    /// `fill` in a `shape`, with these elements from `starts` on, `steps` apart.
    pub(crate) fn spread_out(&self, shape: &[usize], starts: &[usize], steps: &[usize], fill: f64) -> Tensor {
        if self.shape() == shape {
            return self.clone();
        }
        let inputs = [self.into(), Tensor::scalar(fill, self.dtype()).into()];
        run(&PAD, inputs, attrs!(shape = shape, starts = starts, steps = steps))
    }

    /// [`spread_out`](Self::spread_out) along one axis, to a length of `len`.
    pub(crate) fn spread_along(&self, axis: usize, len: usize, [start, step]: [usize; 2], fill: f64) -> Tensor {
        let only_there = |value, elsewhere| replacing_axis(&vec![elsewhere; self.rank()], axis, &[value]);
        self.spread_out(&replacing_axis(self.shape(), axis, &[len]), &only_there(start, 0), &only_there(step, 1), fill)
    }

    /// The sum or the maximum under each of so many `places` of the windows, which slide along the last axes.
    pub(crate) fn reduce_windows(&self, reducer: Reducer, windows: &[Window], places: &[usize]) -> Tensor {
        let list = |field: fn(&Window) -> usize| windows.iter().map(field).collect::<Vec<_>>();
        let size = &self.shape()[self.rank() - windows.len()..];
        let overhang =
            |axis: usize| covered(&windows[axis], places[axis]).saturating_sub(windows[axis].padding + size[axis]);
        let attrs = attrs!(
            max = reducer == Reducer::Max,
            window = list(|it| it.size),
            stride = list(|it| it.stride),
            dilation = list(|it| it.dilation),
            start_padding = list(|it| it.padding),
            end_padding = (0..windows.len()).map(overhang).collect::<Vec<_>>(),
        );
        run(&REDUCE_WINDOWS, [self.into()], attrs)
    }

    /// An axis replaced by two: the `places` of a window along it, and its taps. Past either end they hold `fill`.
    pub(crate) fn patches(&self, axis: usize, window: &Window, places: usize, fill: f64) -> Tensor {
        let (needed, along) = (covered(window, places), axis as isize);
        let len = needed.max(window.padding + self.shape()[axis]);
        let padded = self.spread_along(axis, len, [window.padding, 1], fill);
        if window.dilation == 1 && (window.stride == window.size || places == 1) {
            return padded.narrow(along, 0, needed).reshape(replacing_axis(self.shape(), axis, &[places, window.size]));
        }
        if window.size <= FEW_TAPS {
            let taps = (0..window.size).map(|tap| padded.under_tap(axis, window, places, tap).unsqueeze(along + 1));
            return Tensor::concat(&taps.collect::<Vec<_>>(), along + 1);
        }
        let starts = Tensor::iota(places).unsqueeze(1) * window.stride;
        padded.take_in_range(&(starts + Tensor::iota(window.size) * window.dilation), axis)
    }

    /// What one tap of a window meets at each of its places along an axis that is already padded.
    fn under_tap(&self, axis: usize, window: &Window, places: usize, tap: usize) -> Tensor {
        let (mut ranges, start) = (vec![[0, isize::MAX, 1]; axis], tap * window.dilation);
        ranges.push([start, start + (places - 1) * window.stride + 1, window.stride].map(|it| it as isize));
        self.slice(ranges)
    }
}

/// The length from the first tap at the first of so many places to the last tap at the last.
fn covered(window: &Window, places: usize) -> usize {
    (places - 1) * window.stride + window.extent()
}

/// How many positions lie from the first element along an axis to the last, once they are `step` apart.
fn spread_len(len: usize, step: usize) -> usize {
    len.saturating_sub(1).saturating_mul(step).saturating_add(len.min(1))
}

fn pad_batch(batch: &mut Batch) -> Batched {
    if !batch.is_shared(1) {
        return Ok(None);
    }
    let after = |first, name| [&[first], batch.attrs().shape(name)].concat();
    let attrs = attrs!(shape = after(batch.size, "shape"), starts = after(0, "starts"), steps = after(1, "steps"));
    batch.run(&attrs).map(Some)
}

fn infer_pad(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    same_dtype(inputs)?;
    let (size, [shape, starts, steps]) =
        (inputs[0].shape(), ["shape", "starts", "steps"].map(|name| attrs.shape(name)));
    ensure!(inputs[1].rank() == 0, "the filling must be a scalar");
    ensure!(
        [shape, starts, steps].iter().all(|list| list.len() == size.len()),
        "each list must have an entry for each axis"
    );
    for axis in 0..size.len() {
        let end = starts[axis].saturating_add(spread_len(size[axis], steps[axis]));
        ensure!(steps[axis] > 0 && end <= shape[axis], "the elements do not fit along axis {axis}");
    }
    Ok(vec![inputs[0].with_shape(shape)])
}

fn pad(call: &mut Call) -> Result<Vec<Tensor>> {
    let (x, [starts, steps]) = (call.input(0), ["starts", "steps"].map(|name| call.attrs.shape(name)));
    let mut out = Tensor::allocate(&call.outputs[0])?;
    out.copy_from(call.input(1));
    if x.numel() > 0 {
        let offset = starts.iter().zip(out.strides()).map(|(&start, stride)| start as isize * stride).sum();
        let stride = |axis: usize| out.strides()[axis] * steps[axis].min(out.shape()[axis]) as isize;
        out.write_view(x.shape(), (0..x.rank()).map(stride).collect(), offset, x, None);
    }
    Ok(vec![out])
}

fn pad_primitive(inputs: &[&Spec], attrs: &Attrs) -> Option<Primitive> {
    let (size, [shape, starts, steps]) =
        (inputs[0].shape(), ["shape", "starts", "steps"].map(|name| attrs.shape(name)));
    let after = (0..size.len()).map(|axis| shape[axis] - starts[axis] - spread_len(size[axis], steps[axis])).collect();
    Some(Primitive::Pad { before: starts.to_vec(), after, between: steps.iter().map(|step| step - 1).collect() })
}

/// Each window, and the padding at the end of its axis.
fn windows(attrs: &Attrs) -> Result<Vec<(Window, usize)>> {
    let lists = ["window", "stride", "dilation", "start_padding", "end_padding"].map(|name| attrs.shape(name));
    ensure!(lists.iter().all(|list| list.len() == lists[0].len()), "the lists differ in length");
    ensure!(lists[..3].iter().all(|list| !list.contains(&0)), "a window, stride or dilation is 0");
    ensure!(lists[..4].concat().iter().all(|&it| it <= LARGEST_SETTING), "a setting is above {LARGEST_SETTING}");
    let window = |axis: usize| {
        let [size, stride, dilation, padding, end] = lists.map(|list| list[axis]);
        (Window { size, stride, padding, dilation }, end)
    };
    Ok((0..lists[0].len()).map(window).collect())
}

fn infer_windows(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    same_float(inputs)?;
    let (mut shape, windows) = (Shape::from_slice(inputs[0].shape()), windows(attrs)?);
    ensure!(windows.len() <= shape.len(), "there are {} windows for {} axes", windows.len(), shape.len());
    for (size, (window, end)) in shape.iter_mut().rev().zip(windows.iter().rev()) {
        let padded = size.saturating_add(window.padding).saturating_add(*end);
        ensure!(padded >= window.extent(), "a window spans {}, but its padded axis only {padded}", window.extent());
        *size = (padded - window.extent()) / window.stride + 1;
    }
    Ok(vec![inputs[0].with_shape(shape)])
}

fn reduce_windows(call: &mut Call) -> Result<Vec<Tensor>> {
    let (mut x, windows, is_max) = (call.input(0).clone(), windows(call.attrs)?, call.attrs.bool("max"));
    for (axis, (window, _)) in (x.rank() - windows.len()..).zip(&windows) {
        let places = call.outputs[0].shape()[axis];
        let taps = x.patches(axis, window, places, if is_max { f64::NEG_INFINITY } else { 0.0 });
        x = if is_max { taps.max(axis + 1) } else { taps.sum(axis + 1) };
    }
    Ok(vec![x])
}

fn windows_primitive(_: &[&Spec], attrs: &Attrs) -> Option<Primitive> {
    let stencil = |(Window { size, stride, padding, dilation }, end)| Stencil {
        size,
        stride,
        dilation,
        padding: [padding as isize, end as isize],
    };
    let reducer = if attrs.bool("max") { Reducer::Max } else { Reducer::Sum };
    Some(Primitive::ReduceWindows { reducer, stencils: windows(attrs).ok()?.into_iter().map(stencil).collect() })
}
