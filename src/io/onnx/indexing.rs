//! Padding, and writing or adding at positions.

use super::model::Attribute::{Int, Text};
use super::writer::{Value, ints};
use crate::ops::args::around_axis;
use crate::{DType, Spec};

pub(super) fn update_slice<'w>(x: Value<'w>, values: Value<'w>, starts: &[usize]) -> Value<'w> {
    if values.is_empty() {
        return x;
    }
    let (writer, whole, part) = (x.writer, x.shape(), values.shape());
    let after = Vec::from_iter((0..whole.len()).map(|axis| whole[axis] - starts[axis] - part[axis]));
    let surrounded = |it: Value<'w>, fill| it.pad([&ints(starts), &ints(&after)], fill);
    if let Some(fill) = x.as_repeated() {
        return surrounded(values, writer.constant(&fill));
    }
    let ones = writer.full(1.0, &Spec::new(&part, DType::I32));
    let is_replaced = surrounded(ones, ones.number(0.0)).cast(DType::Bool);
    is_replaced.select(surrounded(values, values.number(0.0)).wide(), x.wide())
}

pub(super) fn spread_out<'w>(
    mut x: Value<'w>,
    fill: Value<'w>,
    [before, after, between]: [&Vec<usize>; 3],
    result: &[usize],
) -> Value<'w> {
    if x.is_empty() {
        return fill.wide().expand(result);
    }
    let (mut shape, mut after) = (x.shape(), ints(after));
    // Each element is followed by its gap, and the last gap counts towards what comes after.
    for (axis, &gap) in between.iter().enumerate().filter(|(_, gap)| **gap > 0) {
        let (none, mut gaps) = (vec![0; shape.len() + 1], vec![0; shape.len() + 1]);
        gaps[axis + 1] = gap as i64;
        shape[axis] *= gap + 1;
        after[axis] -= gap as i64;
        x = x.unsqueeze(axis + 1).pad([&none, &gaps], fill).reshape(&shape);
    }
    x.pad([&ints(before), &after], fill)
}

/// As `ScatterElements`, since onnxruntime's `ScatterND` adds at repeated indices from several threads at once.
pub(super) fn take_add<'w>(x: Value<'w>, indices: Value<'w>, values: Value<'w>, axis: usize) -> Value<'w> {
    let ([outer, len, inner], count) = (around_axis(&x.shape(), axis), indices.spec().numel());
    let indices = indices.reshape(&[1, count, 1]).expand(&[outer, count, inner]);
    scatter_add(x.reshape(&[outer, len, inner]), indices, values.reshape(&[outer, count, inner]), 1).reshape(&x.shape())
}

pub(super) fn scatter_add<'w>(x: Value<'w>, indices: Value<'w>, values: Value<'w>, axis: usize) -> Value<'w> {
    let attributes = vec![("axis", Int(axis as i64)), ("reduction", Text("add"))];
    x.wide().with("ScatterElements", &[indices, values.wide()], attributes)
}
