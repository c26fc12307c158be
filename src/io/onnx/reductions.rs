//! Combining and ordering the elements along axes. ONNX does not say what its ops make of NaN, so they are shown none.

use super::model::Attribute::{Body, Int, Ints};
use super::writer::Value;
use crate::DType;
use crate::eager::{Reducer, Stencil};
use crate::ops::decomposing::replacing_axis;

/// An i32 1 for each NaN, if the dtype has any.
fn nans(x: Value) -> Option<Value> {
    x.dtype().is_float().then(|| x.is_nan().cast(DType::I32))
}

pub(super) fn reduce<'w>(x: Value<'w>, reducer: Reducer, axes: &[usize]) -> Value<'w> {
    let extreme = match reducer {
        Reducer::Sum => return x.reduce("ReduceSum", axes, false),
        Reducer::Product => return x.reduce("ReduceProd", axes, false),
        Reducer::Max => x.reduce("ReduceMax", axes, false),
        Reducer::Min => x.reduce("ReduceMin", axes, false),
    };
    nans(x).map_or(extreme, |nans| {
        nans.reduce("ReduceMax", axes, false).cast(DType::Bool).select(x.number(f64::NAN), extreme)
    })
}

pub(super) fn cumulate(x: Value, reducer: Reducer, axis: usize) -> Value {
    let writer = x.writer;
    if reducer == Reducer::Sum {
        return x.op("CumSum", &[writer.int(axis as i64)]);
    }
    let slice = x.spec().with_shape(replacing_axis(&x.shape(), axis, &[]));
    let step =
        writer.block(&[slice.clone(), slice.clone()], &mut |it| Ok(vec![(it[0] * it[1]).of_shape(slice.shape()); 2]));
    let (step, axes) = (step.expect("a product is not refused").0, || Ints(vec![axis as i64]));
    let attributes = vec![
        ("body", Body(step)),
        ("num_scan_inputs", Int(1)),
        ("scan_input_axes", axes()),
        ("scan_output_axes", axes()),
    ];
    writer.step("Scan", &[writer.full(1.0, &slice), x], attributes, &[x.dtype(); 2])[1]
}

/// One axis at a time, it gathers the taps of each place and combines them.
pub(super) fn windows<'w>(mut x: Value<'w>, reducer: Reducer, stencils: &[Stencil], result: &[usize]) -> Value<'w> {
    let (writer, first) = (x.writer, result.len() - stencils.len());
    let padding =
        [0, 1].map(|end| [vec![0; first], stencils.iter().map(|it| it.padding[end] as i64).collect()].concat());
    x = x.pad([&padding[0], &padding[1]], x.number(if reducer == Reducer::Max { f64::NEG_INFINITY } else { 0.0 }));
    for (axis, stencil) in (first..).zip(stencils) {
        let starts = (writer.iota(result[axis]) * writer.int(stencil.stride as i64)).unsqueeze(1);
        let taps = starts + writer.iota(stencil.size) * writer.int(stencil.dilation as i64);
        x = reduce(x.with("Gather", &[taps], vec![("axis", Int(axis as i64))]), reducer, &[axis + 1]);
    }
    x
}

pub(super) fn position_of_extreme<'w>(op: &'static str, x: Value<'w>, axis: usize) -> Value<'w> {
    let first =
        |op, x: Value<'w>| x.giving(DType::I64, op, &[], vec![("axis", Int(axis as i64)), ("keepdims", Int(0))]);
    let Some(nans) = nans(x) else { return first(op, x) };
    nans.reduce("ReduceMax", &[axis], false).cast(DType::Bool).select(first("ArgMax", nans), first(op, x))
}

/// `TopK` is stable, so a second one can move the NaNs to their end.
pub(super) fn sorting_positions<'w>(x: Value<'w>, axis: usize, descending: bool, count: usize) -> Value<'w> {
    let (writer, along) = (x.writer, || ("axis", Int(axis as i64)));
    let order = |keys: Value<'w>, count: usize| {
        let attributes = vec![along(), ("largest", Int(descending.into())), ("sorted", Int(1))];
        writer.step("TopK", &[keys, writer.ints(&[count as i64])], attributes, &[keys.dtype(), DType::I64])[1]
    };
    let Some(nans) = nans(x) else { return order(x, count) };
    let by_value = order(x.is_nan().select(x.number(0.0), x), x.shape()[axis]);
    by_value.with(
        "GatherElements",
        &[order(nans.with("GatherElements", &[by_value], vec![along()]), count)],
        vec![along()],
    )
}
