//! Combining and ordering the elements along axes.

use super::syntax::{array, padding};
use super::value::{Value, scalar_region};
use super::writer::Region;
use crate::eager::{Comparison, Reducer, Stencil};
use crate::tensor::{DType, Spec};

/// The scalar from which a reduction of `x` starts, and the region that takes in one more element.
fn fold(x: Value, reducer: Reducer) -> (Value, Region) {
    let scalar = Spec::scalar(x.dtype());
    let number = |value| Value::full(x.writer, value, &scalar);
    let (least, greatest) = match x.dtype() {
        DType::F32 | DType::F64 | DType::F16 | DType::BF16 => (f64::NEG_INFINITY, f64::INFINITY),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        // The cast back to i64 saturates, which undoes the rounding.
        DType::I64 => (i64::MIN as f64, i64::MAX as f64),
        DType::U8 => (0.0, u8::MAX.into()),
        DType::Bool => (0.0, 1.0),
        DType::C64 | DType::C128 => unreachable!("complex numbers go by their parts"),
    };
    let is_bool = x.dtype() == DType::Bool;
    match reducer {
        Reducer::Sum => (number(0.0), x.combiner("add")),
        Reducer::Product => (number(1.0), x.combiner("multiply")),
        Reducer::Max => (number(least), x.combiner(if is_bool { "or" } else { "maximum" })),
        Reducer::Min => (number(greatest), x.combiner(if is_bool { "and" } else { "minimum" })),
    }
}

pub(super) fn reduce<'w>(x: Value<'w>, reducer: Reducer, axes: &[usize], shape: &[usize]) -> Value<'w> {
    let ((start, region), attributes) = (fold(x, reducer), format!("dimensions = {}", array(axes)));
    x.op("reduce", &[start], &attributes).region(region).result(x.spec().with_shape(shape))
}

/// XLA knows a window as long as its axis for a running total, and computes it in linear time.
pub(super) fn cumulate(x: Value, reducer: Reducer, axis: usize) -> Value {
    let shape = x.shape();
    let mut stencils = vec![POINT; shape.len()];
    stencils[axis] = Stencil { size: shape[axis], padding: [shape[axis] as isize - 1, 0], ..POINT };
    windows(x, reducer, &stencils, &shape)
}

/// The window that leaves an axis as it is.
const POINT: Stencil = Stencil { size: 1, stride: 1, dilation: 1, padding: [0, 0] };

/// The stencils are for the last axes.
pub(super) fn windows<'w>(x: Value<'w>, reducer: Reducer, stencils: &[Stencil], shape: &[usize]) -> Value<'w> {
    let stencils = [&vec![POINT; shape.len() - stencils.len()], stencils].concat();
    let attributes = format!(
        "window_dimensions = {}, window_strides = {}, window_dilations = {}, padding = {}",
        array(stencils.iter().map(|it| it.size)),
        array(stencils.iter().map(|it| it.stride)),
        array(stencils.iter().map(|it| it.dilation)),
        padding(&Vec::from_iter(stencils.iter().map(|it| it.padding))),
    );
    let (start, region) = fold(x, reducer);
    x.op("reduce_window", &[start], &attributes).region(region).result(x.spec().with_shape(shape))
}

/// Each element's position along an axis, in the narrowest dtype that has room.
fn positions(x: Value, axis: usize) -> Value {
    let dtype = if i32::try_from(x.shape()[axis]).is_ok() { DType::I32 } else { DType::I64 };
    Value::iota(x.writer, x.spec().with_dtype(dtype), axis)
}

/// The position of the first NaN, or else of the first element that no other `beats`.
pub(super) fn position_of_extreme<'w>(x: Value<'w>, axis: usize, beats: Comparison, shape: &[usize]) -> Value<'w> {
    let positions = positions(x, axis);
    let (start, _) = fold(x, if beats == Comparison::Greater { Reducer::Max } else { Reducer::Min });
    // The start ties with the worst value that there is, and then loses by coming last.
    let (last, _) = fold(positions, Reducer::Min);
    let dtypes = [x.dtype(), positions.dtype()];
    let better = scalar_region(x.writer, &[dtypes, dtypes].concat(), |pairs| {
        let [a, a_at, b, b_at] = [pairs[0], pairs[1], pairs[2], pairs[3]];
        let wins = a.compare(beats, b) | (a.is_nan() & b.is_nan().map("not", &[]));
        let ties = a.compare(Comparison::Equal, b) | (a.is_nan() & b.is_nan());
        let is_chosen = wins | (ties & a_at.compare(Comparison::Less, b_at));
        vec![is_chosen.select(a, b), is_chosen.select(a_at, b_at)]
    });
    let attributes = format!("dimensions = {}", array([axis]));
    let reduction = x.op("reduce", &[positions, start, last], &attributes).region(better);
    reduction.results(dtypes.map(|dtype| Spec::new(shape, dtype)))[1].cast(DType::I64)
}

pub(super) fn sorting_positions<'w>(x: Value<'w>, axis: usize, descending: bool, shape: &[usize]) -> Value<'w> {
    let (keys, positions) = (ordinals(x), positions(x, axis));
    let order = if descending { Comparison::Greater } else { Comparison::Less };
    let dtypes = [keys.dtype(), keys.dtype(), positions.dtype(), positions.dtype()];
    let comes_first = scalar_region(x.writer, &dtypes, |pairs| vec![pairs[0].compare(order, pairs[1])]);
    let attributes = format!("dimension = {axis} : i64, is_stable = true");
    let sorted =
        keys.op("sort", &[positions], &attributes).region(comes_first).results([keys.spec(), positions.spec()]);
    sorted[1].slice(&vec![0; shape.len()], &vec![1; shape.len()], shape).cast(DType::I64)
}

/// Integers that sort as the elements should: both zeros alike, and every NaN last.
fn ordinals(x: Value) -> Value {
    let (integer, greatest) = match x.dtype() {
        DType::I32 | DType::I64 | DType::U8 => return x,
        DType::Bool => return x.cast(DType::U8),
        DType::F32 | DType::F16 | DType::BF16 => (DType::I32, i32::MAX.into()),
        DType::F64 => (DType::I64, i64::MAX as f64),
        DType::C64 | DType::C128 => unreachable!("complex numbers have no order"),
    };
    let bits = x.widened().op("bitcast_convert", &[], "").result(x.spec().with_dtype(integer));
    let magnitude = bits & greatest;
    let signed = bits.compare(Comparison::Less, bits.filled(0.0)).select(magnitude.map("negate", &[]), magnitude);
    x.is_nan().select(bits.filled(greatest), signed)
}
