//! Products of many complex numbers, which mix their parts. As those of floats, they are carried in the widest dtype.

use crate::eager::Attrs;
use crate::error::Result;
use crate::ops::args::listed_axes;
use crate::ops::decomposing::{axis_of, filled};
use crate::ops::reduce::reduced_shape;
use crate::tensor::{DType, Tensor};

/// Multiplies each axis by halves.
pub(crate) fn product(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, axes) = (&inputs[0], attrs.ints("axes"));
    let shape = reduced_shape(x.shape(), axes, attrs.bool("keep"))?;
    if x.numel() == 0 {
        return Ok(vec![filled(1.0, &shape, x.dtype())]);
    }
    let mut y = x.cast(DType::C128);
    for axis in listed_axes(axes, x.rank()) {
        while let len @ 2.. = y.shape()[axis] {
            let parts = y.split([len / 2, len / 2, len % 2], axis as isize);
            y = Tensor::concat(&[&(&parts[0] * &parts[1]), &parts[2]], axis as isize);
        }
    }
    Ok(vec![y.reshape(&*shape).cast(x.dtype())])
}

/// Each round doubles how far back an element has looked.
pub(crate) fn running_product(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let Some(axis) = axis_of(inputs[0].spec(), attrs) else { return Ok(inputs.to_vec()) };
    let (len, axis) = (inputs[0].shape()[axis], axis as isize);
    let (mut y, mut reach) = (inputs[0].cast(DType::C128), 1);
    while reach < len {
        let later = y.narrow(axis, reach, len - reach) * y.narrow(axis, 0, len - reach);
        y = Tensor::concat(&[y.narrow(axis, 0, reach), later], axis);
        reach *= 2;
    }
    Ok(vec![y.cast(inputs[0].dtype())])
}
