//! Running sums, products and `logsumexp` along an axis.

use super::args::lines_along;
use super::binary::log_add_exp;
use super::complex::{each_part, reductions};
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
/// How many neighbouring lines advance together.
const COLUMNS: usize = 1 << 10;

define_ops!(
    pub(crate) static CUMSUM: Op =
        Op::new("CumSum", 1..=1, infer_scan, |call| running(call, |a, b| a + b, i64::wrapping_add))
            .with_attrs(AXIS)
            .with_axes(AxisMap::Along)
            .linear(Linearity::Joint)
            .with_autocast(Autocast::Full)
            .with_primitive(|x, attrs| primitive(Reducer::Sum, x[0], attrs))
            .with_decomposition(widened!(|x, attrs| in_normal_form(&CUMSUM, &x[0], attrs)))
            .on_complex(each_part!(CUMSUM));

    pub(crate) static CUMPROD: Op =
        Op::new("CumProd", 1..=1, infer_scan, |call| running(call, |a, b| a * b, i64::wrapping_mul))
            .with_attrs(AXIS)
            .with_axes(AxisMap::Along)
            .with_autocast(Autocast::Full)
            .with_primitive(|x, attrs| primitive(Reducer::Product, x[0], attrs))
            .with_decomposition(widened!(|x, attrs| in_normal_form(&CUMPROD, &x[0], attrs)))
            .on_complex(reductions::running_product);

    pub(crate) static LOGCUMSUMEXP: Op = Op::new("LogCumSumExp", 1..=1, infer_float_scan, |call| {
        scan_floats(call, |before, x, _| log_add_exp(before, x))
    })
    .with_attrs(AXIS)
    .with_axes(AxisMap::Along)
    .with_autocast(Autocast::Full)
    .with_decomposition(widened!(decompose_logcumsumexp));

    /// From `x` and `links`, `y[0] = x[0]` and `y[i] = x[i] + links[i] · y[i - 1]`. It differentiates products with no
    /// division, so zeros need no special case at any order.
    pub(crate) static RECURRENCE: Op = Op::new("Recurrence", 2..=2, infer_float_scan, recurrence)
        .with_attrs(AXIS)
        .with_axes(AxisMap::Along)
        .linear(Linearity::In(0))
        .with_autocast(Autocast::Full)
        .with_decomposition(decompose_recurrence)
        .also_on_complex();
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

    /// `self.exp().cumsum(axis).log()`, without overflow or underflow.
    #[track_caller]
    pub fn logcumsumexp(&self, axis: isize) -> Tensor {
        run(&LOGCUMSUMEXP, [self.into()], attrs!(axis = axis))
    }
}

fn infer_scan(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    lines_along(inputs[0].shape(), attrs.int("axis"))?;
    Ok(vec![counting_bools(inputs[0])])
}

fn infer_float_scan(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    same_float(inputs)?;
    ensure!(inputs.iter().all(|&spec| spec == inputs[0]), "the shapes differ");
    infer_scan(inputs, attrs)
}

fn running(
    call: &Call,
    floats: impl Fn(f64, f64) -> f64 + Sync,
    integers: impl Fn(i64, i64) -> i64 + Sync,
) -> Result<Vec<Tensor>> {
    let integers = |before, x, _| integers(before, x);
    match call.outputs[0].dtype() {
        DType::I64 | DType::Bool => scan::<i64, _>(call, integers),
        DType::I32 => scan::<i32, _>(call, integers),
        DType::U8 => scan::<u8, _>(call, integers),
        DType::F64 | DType::F32 | DType::F16 | DType::BF16 => scan_floats(call, |before, x, _| floats(before, x)),
        DType::C64 | DType::C128 => unreachable!("complex numbers go by their parts"),
    }
}

fn recurrence(call: &mut Call) -> Result<Vec<Tensor>> {
    let links = call.input(1).converted(DType::F64)?;
    let links = links.values::<f64>();
    scan_floats(call, |before, x, position| x + links[position] * before)
}

fn scan_floats(call: &Call, step: impl Fn(f64, f64, usize) -> f64 + Sync) -> Result<Vec<Tensor>> {
    match call.outputs[0].dtype() {
        DType::F16 => scan::<half::f16, _>(call, step),
        DType::BF16 => scan::<half::bf16, _>(call, step),
        DType::F32 => scan::<f32, _>(call, step),
        _ => scan::<f64, _>(call, step),
    }
}

/// Replaces each element but a line's first by `step(the result before it, itself, its row-major position)`. The
/// elements are `T`, and only the running results are `Wide`.
fn scan<T: Element, Wide: Element>(
    call: &Call,
    step: impl Fn(Wide, Wide, usize) -> Wide + Sync,
) -> Result<Vec<Tensor>> {
    let [_, len, inner] = lines_along(call.input(0).shape(), call.attrs.int("axis"))?;
    let (mut out, block) = (call.input(0).converted(T::DTYPE)?, (len * inner).max(1));
    parallel_chunks(out.values_mut::<T>(), block, GRAIN.div_ceil(block), |first, blocks| {
        let mut totals = Vec::new();
        for (index, values) in (first..).zip(blocks.chunks_exact_mut(block)) {
            let advance = |total: &mut Wide, value: &mut T, at: usize| {
                *total = step(*total, value.convert(), index * block + at);
                *value = total.convert();
            };
            if inner == 1 {
                // Keeps the running value in a register.
                let mut total = values[0].convert();
                (1..).zip(&mut values[1..]).for_each(|(at, value)| advance(&mut total, value, at));
                continue;
            }
            for column in (0..inner).step_by(COLUMNS) {
                totals.clear();
                totals.extend(values[column..inner.min(column + COLUMNS)].iter().map(|value| value.convert::<Wide>()));
                for start in (column..block).step_by(inner).skip(1) {
                    let line = totals.iter_mut().zip(&mut values[start..]);
                    (start..).zip(line).for_each(|(at, (total, value))| advance(total, value, at));
                }
            }
        }
    });
    Ok(vec![out])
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
    let [mut y, mut links] = [0, 1].map(|index| inputs[index].cast(inputs[0].dtype().widest()));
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

/// In rounds that double, as above.
fn decompose_logcumsumexp(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let Some(axis) = axis_of(inputs[0].spec(), attrs) else { return Ok(vec![inputs[0].clone()]) };
    let (len, axis) = (inputs[0].shape()[axis], axis as isize);
    let reaches = (0..).map(|round| 1 << round).take_while(|&reach| reach < len);
    Ok(vec![reaches.fold(inputs[0].clone(), |y, reach| {
        let later = y.narrow(axis, reach, len - reach).logaddexp(y.narrow(axis, 0, len - reach));
        Tensor::concat(&[y.narrow(axis, 0, reach), later], axis)
    })])
}
