//! Running sums and products along an axis.

use super::args::lines_along;
use super::decomposing::{axis_of, is_summable, widened};
use super::reduce::counting_bools;
use super::{AXIS, same_float};
use crate::eager::facts::{Autocast, AxisMap, Linearity};
use crate::eager::{Attrs, Call, Op, Primitive, Reducer, attrs, define_ops, run};
use crate::error::{Result, ensure};
use crate::kernels::threads::parallel_chunks;
use crate::tensor::{DType, Element, Spec, Tensor};

/// The fewest elements worth handing to a thread.
const GRAIN: usize = 16 << 10;

define_ops!(
    pub(crate) static CUMSUM: Op =
        Op::new("CumSum", 1..=1, infer_scan, |call| running(call, |a, b| a + b, i64::wrapping_add))
            .with_attrs(AXIS)
            .with_axes(AxisMap::Along)
            .linear(Linearity::Joint)
            .with_autocast(Autocast::Full)
            .with_primitive(|x, attrs| primitive(Reducer::Sum, x[0], attrs))
            .with_decomposition(widened!(|x, attrs| in_normal_form(&CUMSUM, &x[0], attrs)));

    pub(crate) static CUMPROD: Op =
        Op::new("CumProd", 1..=1, infer_scan, |call| running(call, |a, b| a * b, i64::wrapping_mul))
            .with_attrs(AXIS)
            .with_axes(AxisMap::Along)
            .with_autocast(Autocast::Full)
            .with_primitive(|x, attrs| primitive(Reducer::Product, x[0], attrs))
            .with_decomposition(widened!(|x, attrs| in_normal_form(&CUMPROD, &x[0], attrs)));

    /// From `x` and `links`, `y[0] = x[0]` and `y[i] = x[i] + links[i] · y[i - 1]`. It differentiates products with no
    /// division, so zeros need no special case at any order.
    pub(crate) static RECURRENCE: Op = Op::new("Recurrence", 2..=2, infer_recurrence, recurrence)
        .with_attrs(AXIS)
        .with_axes(AxisMap::Along)
        .linear(Linearity::In(0))
        .with_autocast(Autocast::Full)
        .with_decomposition(decompose_recurrence);
);

impl Tensor {
    /// The running sum along an axis. Floats are added in f64, and bools are counted in i64.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// assert_eq!(Tensor::new([1, 2, 3]).cumsum(0), Tensor::new([1, 3, 6]));
    /// ```
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Tensor {
        run(&CUMSUM, [self.into()], attrs!(axis = axis))
    }

    /// The running product along an axis. Its derivatives are exact where there are zeros.
    #[track_caller]
    pub fn cumprod(&self, axis: isize) -> Tensor {
        run(&CUMPROD, [self.into()], attrs!(axis = axis))
    }
}

fn infer_scan(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    lines_along(inputs[0].shape(), attrs.int("axis"))?;
    Ok(vec![counting_bools(inputs[0])])
}

fn infer_recurrence(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    same_float(inputs)?;
    ensure!(inputs[0] == inputs[1], "the shapes differ");
    infer_scan(inputs, attrs)
}

fn running(
    call: &Call,
    floats: impl Fn(f64, f64) -> f64 + Sync,
    integers: impl Fn(i64, i64) -> i64 + Sync,
) -> Result<Vec<Tensor>> {
    match call.input(0).dtype().is_float() {
        true => scan(call, |before, x, _| floats(before, x)),
        false => scan(call, |before, x, _| integers(before, x)),
    }
}

fn recurrence(call: &mut Call) -> Result<Vec<Tensor>> {
    let links = call.input(1).converted(DType::F64)?;
    let links = links.values::<f64>();
    scan(call, |before: f64, x, position| x + links[position] * before)
}

/// Replaces each element but a line's first by `step(the result before it, itself, its row-major position)`.
fn scan<T: Element>(call: &Call, step: impl Fn(T, T, usize) -> T + Sync) -> Result<Vec<Tensor>> {
    let [_, len, inner] = lines_along(call.input(0).shape(), call.attrs.int("axis"))?;
    let (mut out, block) = (call.input(0).converted(T::DTYPE)?, (len * inner).max(1));
    parallel_chunks(out.values_mut::<T>(), block, GRAIN.div_ceil(block), |first, blocks| {
        for (index, values) in (first..).zip(blocks.chunks_exact_mut(block)) {
            if inner == 1 {
                // Keeps the running value in a register.
                let mut total = values[0];
                for (at, value) in values.iter_mut().enumerate().skip(1) {
                    total = step(total, *value, index * block + at);
                    *value = total;
                }
            } else {
                (inner..block).for_each(|at| values[at] = step(values[at - inner], values[at], index * block + at));
            }
        }
    });
    Ok(vec![out.in_dtype(call.outputs[0].dtype())?.into_owned()])
}

fn primitive(reducer: Reducer, x: &Spec, attrs: &Attrs) -> Option<Primitive> {
    is_summable(x.dtype()).then_some(Primitive::Cumulate { reducer, axis: axis_of(x, attrs)? })
}

fn in_normal_form(op: &'static Op, x: &Tensor, attrs: &Attrs) -> Result<Vec<Tensor>> {
    let x = x.clone().into_dtype(counting_bools(x.spec()).dtype());
    if x.rank() == 0 { Ok(vec![x]) } else { op.run(&[&x], attrs) }
}

/// Each round doubles how far back an element has looked, so there are as many as the length has bits. As in the
/// kernel, f64 keeps a run of links from overflowing.
fn decompose_recurrence(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let Some(axis) = axis_of(inputs[0].spec(), attrs) else { return Ok(vec![inputs[0].clone()]) };
    let (len, axis) = (inputs[0].shape()[axis], axis as isize);
    let [mut y, mut links] = [0, 1].map(|index| inputs[index].cast(DType::F64));
    let mut reach = 1;
    while reach < len {
        let (earlier, later) =
            (|x: &Tensor| x.narrow(axis, 0, len - reach), |x: &Tensor| x.narrow(axis, reach, len - reach));
        let updated = |old: &Tensor, new| Tensor::concat(&[old.narrow(axis, 0, reach), new], axis);
        y = updated(&y, later(&y) + later(&links) * earlier(&y));
        links = updated(&links, later(&links) * earlier(&links));
        reach *= 2;
    }
    Ok(vec![y.cast(inputs[0].dtype())])
}
