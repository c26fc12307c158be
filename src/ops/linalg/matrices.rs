//! What the ops of linear algebra share: their shapes, and how they go through a batch.

use std::sync::OnceLock;

use crate::eager::{Attrs, Call, Op, run_all};
use crate::error::{Error, Result, ensure, error};
use crate::kernels::linalg::{Matrix, View};
use crate::kernels::pool::ensure_room;
use crate::kernels::threads::parallel_ranges;
use crate::ops::assertion::assert_none;
use crate::ops::decomposing::filled;
use crate::ops::same_float;
use crate::tensor::{DType, Spec, Tensor, layout};

/// The fewest multiplications worth handing to a thread.
const GRAIN: usize = 8 << 10;

/// An op on one batch of matrices: a pattern for their shape, the shapes of its outputs, and what it does to one.
macro_rules! matrix_op {
    ($name:literal, $check:ident $dims:pat => [$($output:expr),+], |$a:ident, $attrs:pat_param| $body:expr) => {
        Op::new(
            $name,
            1..=1,
            |inputs, _| {
                let (batch, $dims) = $check(inputs[0])?;
                Ok(vec![$(inputs[0].with_shape([batch, &$output].concat())),+])
            },
            |call| for_each_matrix(call, &|matrices, $attrs| { let $a = matrices[0]; Ok(Vec::from($body)) }),
        )
        .with_axes(crate::eager::facts::AxisMap::Leading(2))
        .with_autocast(crate::eager::facts::Autocast::Full)
    };
}

pub(super) use matrix_op;

#[track_caller]
pub(super) fn several<const N: usize>(op: &'static Op, a: &Tensor, attrs: Attrs) -> Result<[Tensor; N]> {
    Ok(run_all(op, vec![a.into()], attrs)?.try_into().expect("the op has N outputs"))
}

pub(super) fn scalar(value: f64) -> Matrix {
    Matrix::column(vec![value])
}

/// The shape of the batch, and of each matrix.
pub(super) fn matrices(spec: &Spec) -> Result<(&[usize], [usize; 2])> {
    same_float(&[spec])?;
    ensure!(spec.rank() >= 2, "a matrix needs two axes, but this is {spec}");
    let (batch, matrix) = spec.shape().split_at(spec.rank() - 2);
    Ok((batch, [matrix[0], matrix[1]]))
}

pub(super) fn square(spec: &Spec) -> Result<(&[usize], usize)> {
    let (batch, [m, n]) = matrices(spec)?;
    ensure!(m == n, "the matrix must be square, but is {m} by {n}");
    Ok((batch, n))
}

pub(super) fn tall(spec: &Spec) -> Result<(&[usize], [usize; 2])> {
    let (batch, [m, n]) = matrices(spec)?;
    ensure!(m >= n, "the matrix may not be wider than it is tall, but is {m} by {n}");
    Ok((batch, [m, n]))
}

pub(super) type MatrixFunction = dyn Fn(&[View], &Attrs) -> Result<Vec<Matrix>> + Sync;

/// Applies `function` to each place in the inputs' broadcast batch, and gathers its results into the outputs.
pub(super) fn for_each_matrix(call: &Call, function: &MatrixFunction) -> Result<Vec<Tensor>> {
    if call.outputs.iter().all(|spec| spec.numel() == 0) {
        return call.outputs.iter().map(Tensor::allocate).collect();
    }
    let shapes = call.inputs().map(|x| matrices(x.spec())).collect::<Result<Vec<_>>>()?;
    let batch = layout::broadcast_shapes(shapes[0].0, shapes[shapes.len() - 1].0)?;
    let mut inputs = Vec::new();
    for (x, (_, matrix)) in call.inputs().zip(&shapes) {
        inputs.push((x.broadcast_to([&batch, &matrix[..]].concat()).converted(DType::F64)?, *matrix));
    }

    let (attrs, [m, n]) = (call.attrs, shapes[0].1);
    ensure_room(batch.iter().product(), 256, "matrices")?;
    let results = vec![OnceLock::new(); batch.iter().product()];
    parallel_ranges(results.len(), GRAIN.div_ceil((m * n * m.min(n)).max(64)), &|places| {
        for place in places {
            let views: Vec<_> =
                inputs.iter().map(|(x, [m, n])| View::new(&x.values()[place * m * n..], *m, *n)).collect();
            results[place].get_or_init(|| function(&views, attrs));
        }
    });

    let mut outputs = vec![Vec::new(); call.outputs.len()];
    for (place, result) in results.into_iter().flat_map(OnceLock::into_inner).enumerate() {
        let located = |error| of_matrix(place, error);
        for (values, matrix) in outputs.iter_mut().zip(if batch.is_empty() { result } else { result.map_err(located) }?)
        {
            values.extend(matrix.values);
        }
    }
    let gathered = |(values, spec): (Vec<f64>, &Spec)| {
        Ok(Tensor::from_vec(values, spec.shape())?.in_dtype(spec.dtype())?.into_owned())
    };
    outputs.into_iter().zip(call.outputs).map(gathered).collect()
}

/// Runs the `decomposition` of an op on f64 or c128 matrices with one batch. If they are empty, each output is filled with its
/// value in `of_nothing` instead.
pub(super) fn in_f64(
    op: &Op,
    inputs: &[Tensor],
    attrs: &Attrs,
    of_nothing: &[f64],
    decomposition: &dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let specs = op.infer(&inputs.iter().map(Tensor::spec).collect::<Vec<_>>(), attrs)?;
    if inputs.iter().any(|x| x.numel() == 0) {
        return Ok(specs
            .iter()
            .zip(of_nothing)
            .map(|(spec, &value)| filled(value, spec.shape(), spec.dtype()))
            .collect());
    }
    let [first, last] = [&inputs[0], &inputs[inputs.len() - 1]].map(|x| &x.shape()[..x.rank() - 2]);
    let batch = layout::broadcast_shapes(first, last)?;
    let wide = |x: &Tensor| x.cast(x.dtype().widest()).broadcast_to([&batch, &x.shape()[x.rank() - 2..]].concat());
    let outputs = decomposition(&inputs.iter().map(wide).collect::<Vec<_>>())?;
    Ok(outputs.iter().zip(specs).map(|(y, spec)| y.cast(spec.dtype())).collect())
}

/// Fails if any element of `bad`, which has a vector for each matrix, is true. The `message` is made from its place in
/// that vector, and from the elements of `shown` there.
pub(super) fn assert_each(bad: &Tensor, shown: &[&Tensor], message: fn(usize, &[Tensor]) -> String) -> Result<()> {
    let (is_batch, len) = (bad.rank() > 1, bad.shape()[bad.rank() - 1]);
    assert_none(bad, shown, move |witnesses, _| {
        let position = witnesses[0].item::<i64>() as usize;
        let error = error!(InvalidArgument, "{}", message(position % len, &witnesses[1..]));
        if is_batch { of_matrix(position / len, error) } else { error }
    })
}

fn of_matrix(place: usize, error: Error) -> Error {
    error.context(format_args!("matrix {place} of the batch"))
}

/// For each matrix, whether it has a NaN or an infinity.
pub(super) fn is_not_finite(a: &Tensor) -> Tensor {
    a.is_finite().logical_not().max([-2, -1])
}

/// The matrices, asserted to be finite, with zeros in place of what is not.
pub(super) fn asserted_finite(a: &Tensor) -> Result<Tensor> {
    assert_each(&is_not_finite(a).unsqueeze(-1), &[], |_, _| "the matrix has a NaN or an infinity".into())?;
    Ok(a.is_finite().select(a, 0.0))
}

/// For each element of a square matrix like these, how far it lies to the right of the diagonal.
pub(super) fn offsets(a: &Tensor) -> Tensor {
    let indices = Tensor::iota(a.shape()[a.rank() - 1]);
    &indices - indices.unsqueeze(1)
}
