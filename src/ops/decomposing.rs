//! What the primitives and decompositions of many ops share.

use crate::eager::{Attrs, Decomposition};
use crate::error::Result;
use crate::tensor::{DType, Spec, Tensor};

/// The primitive of an op whose every call is the same one: `is!(Exp)`, or `is!(Compare(Less))`.
macro_rules! is {
    ($primitive:ident $(($comparison:ident))?) => {
        |_, _| Some($crate::eager::Primitive::$primitive $(($crate::eager::Comparison::$comparison))?)
    };
}

/// A decomposition that is shown half floats as f32, and whose results are rounded once.
macro_rules! widened {
    ($decomposition:expr) => {
        |inputs, attrs| $crate::ops::decomposing::run_widened(inputs, attrs, $decomposition)
    };
}

/// The [`widened`] decomposition of an elementwise op: `formula!(|x, y| x * y)`.
macro_rules! formula {
    (|$($input:ident),+| $body:expr) => {
        $crate::ops::decomposing::widened!(|inputs, _| {
            let [$($input),+] = inputs else { unreachable!("the op has checked its arity") };
            Ok(vec![$body])
        })
    };
}

pub(crate) use {formula, is, widened};

pub(crate) fn run_widened(inputs: &[Tensor], attrs: &Attrs, decomposition: Decomposition) -> Result<Vec<Tensor>> {
    let Some(half) = inputs.iter().map(Tensor::dtype).find(|&dtype| dtype.is_half()) else {
        return decomposition(inputs, attrs);
    };
    let outputs = decomposition(&inputs.iter().map(Tensor::widened).collect::<Vec<_>>(), attrs)?;
    Ok(outputs.into_iter().map(|y| if y.dtype() == DType::F32 { y.cast(half) } else { y }).collect())
}

/// Whether a primitive may add up elements of this dtype.
pub(crate) fn is_summable(dtype: DType) -> bool {
    !dtype.is_half() && dtype != DType::Bool
}

/// One value in every place, which takes no memory.
pub(crate) fn filled(value: f64, shape: &[usize], dtype: DType) -> Tensor {
    Tensor::scalar(value, dtype).broadcast_to(shape)
}

/// The position of an axis that inference has accepted. `None` for a scalar, which may be given axis 0 or -1.
pub(crate) fn axis_of(x: &Spec, attrs: &Attrs) -> Option<usize> {
    attrs.int("axis").checked_rem_euclid(x.rank() as i64).map(|axis| axis as usize)
}

/// The shape with other sizes, any number of them, in place of one axis.
pub(crate) fn replacing_axis(shape: &[usize], axis: usize, sizes: &[usize]) -> Vec<usize> {
    [&shape[..axis], sizes, &shape[axis + 1..]].concat()
}

/// `values` with so many more axes of size 1 at the end, so that it broadcasts along them.
pub(crate) fn with_trailing_axes(values: &Tensor, count: usize) -> Tensor {
    values.reshape([values.shape(), &vec![1; count]].concat())
}

/// Each element along an axis so many times in a row.
pub(crate) fn repeat_each(x: &Tensor, axis: usize, times: usize) -> Tensor {
    let (shape, len) = (x.shape(), x.shape()[axis]);
    let repeats = x.unsqueeze(axis as isize + 1).broadcast_to(replacing_axis(shape, axis, &[len, times]));
    repeats.reshape(replacing_axis(shape, axis, &[len * times]))
}
