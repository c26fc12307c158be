//! The order of elements along an axis. NaN counts as the largest value, and of equal ones the earlier comes first.

use super::args::lines_along;
use super::decomposing::axis_of;
use super::ordered;
use super::reduce::reduced_shape;
use super::{AXIS, or_refuse};
use crate::eager::facts::AxisMap;
use crate::eager::{AttrType, Attrs, Call, Op, Primitive, attrs, define_ops, run};
use crate::error::{Result, ensure};
use crate::kernels::pool::Scratch;
use crate::kernels::threads::parallel_chunks;
use crate::tensor::{Convert, DType, Element, Shape, Spec, Tensor, with_element};

/// The fewest elements worth handing to a thread.
const GRAIN: usize = 8 << 10;
/// How many neighbouring lines are searched together.
const COLUMNS: usize = 256;

define_ops!(
    pub(crate) static ARGMAX: Op = Op::new("ArgMax", 1..=1, infer_extreme, extreme::<true>)
        .with_attrs(AXIS)
        .with_axes(AxisMap::Along)
        .with_primitive(|x, attrs| Some(Primitive::ArgMax { axis: axis_of(x[0], attrs)? }))
        .with_decomposition(position_in_scalar);

    pub(crate) static ARGMIN: Op = Op::new("ArgMin", 1..=1, infer_extreme, extreme::<false>)
        .with_attrs(AXIS)
        .with_axes(AxisMap::Along)
        .with_primitive(|x, attrs| Some(Primitive::ArgMin { axis: axis_of(x[0], attrs)? }))
        .with_decomposition(position_in_scalar);

    /// The positions of the first `count` elements in sorted order.
    pub(crate) static ARGSORT: Op = Op::new("ArgSort", 1..=1, infer_argsort, argsort)
        .with_attrs(&[("axis", AttrType::Int), ("descending", AttrType::Bool), ("count", AttrType::Int)])
        .with_axes(AxisMap::Along)
        .with_primitive(|x, attrs| {
            Some(Primitive::ArgSort { axis: axis_of(x[0], attrs)?, descending: attrs.bool("descending") })
        })
        .with_decomposition(position_in_scalar);
);

impl Tensor {
    /// The i64 position of the largest element along an axis: the first at a tie, and the first NaN if there is one.
    ///
    /// # Panics
    /// If the axis is empty.
    #[track_caller]
    pub fn argmax(&self, axis: isize) -> Tensor {
        run(&ARGMAX, [self.into()], attrs!(axis = axis))
    }

    /// The position of the smallest element, in the manner of [`argmax`](Self::argmax).
    #[track_caller]
    pub fn argmin(&self, axis: isize) -> Tensor {
        run(&ARGMIN, [self.into()], attrs!(axis = axis))
    }

    /// The elements in order along an axis, and the i64 positions that they came from. The sort is stable, and NaN
    /// counts as the largest value.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (values, positions) = Tensor::new([3.0, 1.0, 2.0]).sort(0);
    /// assert_eq!((values.to_vec(), positions.to_vec()), (vec![1.0, 2.0, 3.0], vec![1i64, 2, 0]));
    /// ```
    #[track_caller]
    pub fn sort(&self, axis: isize) -> (Tensor, Tensor) {
        self.first_in_order("Sort", axis, false, None)
    }

    /// [`sort`](Self::sort), with the largest first. Equal elements still keep their order.
    #[track_caller]
    pub fn sort_descending(&self, axis: isize) -> (Tensor, Tensor) {
        self.first_in_order("Sort", axis, true, None)
    }

    /// The first `k` of [`sort_descending`](Self::sort_descending), found without sorting the rest.
    ///
    /// # Panics
    /// If the axis has fewer than `k` elements.
    #[track_caller]
    pub fn top_k(&self, k: usize, axis: isize) -> (Tensor, Tensor) {
        self.first_in_order("TopK", axis, true, Some(k))
    }

    #[track_caller]
    fn first_in_order(&self, name: &str, axis: isize, descending: bool, count: Option<usize>) -> (Tensor, Tensor) {
        let [_, len, _] = or_refuse(name, &[self], lines_along(self.shape(), axis as i64));
        let attrs = attrs!(axis = axis, descending = descending, count = count.unwrap_or(len));
        or_refuse(name, &[self], infer_argsort(&[self.spec()], &attrs));
        let positions = run(&ARGSORT, [self.into()], attrs);
        (self.gather(&positions, axis), positions)
    }
}

fn position_in_scalar(_: &[Tensor], _: &Attrs) -> Result<Vec<Tensor>> {
    Ok(vec![Tensor::new(0i64)])
}

fn infer_extreme(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ordered(inputs[0])?;
    let (shape, axis) = (inputs[0].shape(), attrs.int("axis"));
    ensure!(lines_along(shape, axis)?[1] > 0, "there are no elements along axis {axis}");
    Ok(vec![Spec::new(reduced_shape(shape, &[axis], false)?, DType::I64)])
}

fn extreme<const LARGEST: bool>(call: &mut Call) -> Result<Vec<Tensor>> {
    let [_, len, inner] = lines_along(call.input(0).shape(), call.attrs.int("axis"))?;
    let x = call.input(0).row_major()?;
    let positions = Tensor::build(call.outputs[0].shape(), |out| {
        parallel_chunks(
            out,
            1,
            GRAIN.div_ceil(len),
            |first, out| with_element!(x.dtype(), T => search::<T, LARGEST>(x.values(), [len, inner], first, out)),
        )
    });
    Ok(vec![positions?])
}

/// Searches the middle axis of `[outer, len, inner]` where it lies, for the results from `first` on.
fn search<T: Element, const LARGEST: bool>(
    values: &[T],
    [len, inner]: [usize; 2],
    mut first: usize,
    mut out: &mut [i64],
) {
    // A NaN beats all but an earlier one.
    let beats = |value: T, best: T| {
        let is_no_better = if LARGEST { value <= best } else { value >= best };
        !is_no_better && best.partial_cmp(&best).is_some()
    };
    let mut best = [T::default(); COLUMNS];
    while !out.is_empty() {
        let (values, column) = (&values[first / inner * len * inner..][..len * inner], first % inner);
        let count = out.len().min(inner - column).min(COLUMNS);
        let (positions, rest) = std::mem::take(&mut out).split_at_mut(count);
        if inner == 1 {
            let better =
                |best: (i64, T), (at, &value): (i64, &T)| if beats(value, best.1) { (at, value) } else { best };
            positions[0] = (0..).zip(values).fold((0, values[0]), better).0;
        } else {
            positions.fill(0);
            best[..count].copy_from_slice(&values[column..][..count]);
            for (at, row) in (0..).zip(values[column..].chunks(inner)) {
                for ((position, best), &value) in positions.iter_mut().zip(&mut best).zip(row) {
                    if beats(value, *best) {
                        (*position, *best) = (at, value);
                    }
                }
            }
        }
        (first, out) = (first + count, rest);
    }
}

fn infer_argsort(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ordered(inputs[0])?;
    let (mut shape, axis, count) = (Shape::from_slice(inputs[0].shape()), attrs.int("axis"), attrs.int("count"));
    let len = lines_along(&shape, axis)?[1] as i64;
    ensure!((0..=len).contains(&count), "it cannot pick {count} of the {len} elements along axis {axis}");
    match shape.len() as i64 {
        0 => {
            ensure!(count == 1, "a scalar has no axis to leave empty");
        }
        rank => shape[axis.rem_euclid(rank) as usize] = count as usize,
    }
    Ok(vec![Spec::new(shape, DType::I64)])
}

fn argsort(call: &mut Call) -> Result<Vec<Tensor>> {
    let (count, reversal) = (call.attrs.int("count") as usize, -i64::from(call.attrs.bool("descending")));
    let [outer, len, inner] = lines_along(call.input(0).shape(), call.attrs.int("axis"))?;
    let lines = call.input(0).reshape([outer, len, inner]).t().row_major()?.into_owned();
    let positions = Tensor::build(&[outer, inner, count], |out| {
        parallel_chunks(out, count.max(1), GRAIN.div_ceil(len.max(1)), |first, out| {
            let mut pairs = Scratch::new(len.min(2 * count + GRAIN));
            for (line, out) in (first..).zip(out.chunks_exact_mut(count.max(1))) {
                with_element!(lines.dtype(), T => {
                    let key = |&value: &T| if T::DTYPE.is_float() { ordinal(value.convert()) } else { value.convert() };
                    let line = &lines.values::<T>()[line * len..][..len];
                    first_positions(&mut line.iter().map(|value| key(value) ^ reversal), &mut pairs, out)
                })
            }
        })
    });
    Ok(vec![positions?.t().reshape(call.outputs[0].shape())])
}

/// Writes the positions of the least keys, in order. `pairs` has room for all the keys, or for more than are wanted.
fn first_positions(keys: &mut dyn Iterator<Item = i64>, pairs: &mut [[i64; 2]], out: &mut [i64]) {
    // Pairs are all different, so an unstable sort gives the stable order.
    let order = |&[key, position]: &[i64; 2]| (key, position);
    let mut held = 0;
    for (position, key) in (0..).zip(keys) {
        if held == pairs.len() {
            pairs.select_nth_unstable_by_key(out.len(), order);
            held = out.len();
        }
        pairs[held] = [key, position];
        held += 1;
    }
    if out.len() < held {
        pairs[..held].select_nth_unstable_by_key(out.len(), order);
    }
    pairs[..out.len()].sort_unstable_by_key(order);
    out.iter_mut().zip(pairs).for_each(|(out, pair)| *out = pair[1]);
}

/// An integer that sorts as the float should: both zeros alike, and every NaN last.
fn ordinal(value: f64) -> i64 {
    let magnitude = value.abs().to_bits() as i64;
    match value {
        _ if value.is_nan() => i64::MAX,
        ..0.0 => -magnitude,
        _ => magnitude,
    }
}
