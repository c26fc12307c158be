//! The primitives of linear algebra on complex matrices. The checked ops are made of them, by their decompositions.

use std::sync::OnceLock;

use super::factors::CHOLESKY_UNCHECKED;
use super::matrices::offsets;
use super::systems::SUBSTITUTE;
use crate::eager::{Attrs, Call};
use crate::error::Result;
use crate::kernels::linalg::complex::ComplexMatrix;
use crate::kernels::pool::ensure_room;
use crate::kernels::threads::parallel_ranges;
use crate::tensor::{DType, Tensor};

/// The fewest multiplications worth handing to a thread.
const GRAIN: usize = 2 << 10;

/// Applies `function` to each matrix of the input. It gives the real numbers of its part of each output.
pub(super) fn for_each_complex_matrix(
    call: &Call,
    function: &(dyn Fn(ComplexMatrix) -> Result<Vec<Vec<f64>>> + Sync),
) -> Result<Vec<Tensor>> {
    let x = call.input(0).converted(DType::C128)?;
    let (&[.., m, n], 1..) = (x.shape(), x.numel()) else {
        return Ok(call.outputs.iter().map(|spec| Tensor::repeated(1.0, spec)).collect());
    };
    ensure_room(x.numel() / (m * n), 256, "matrices")?;
    let results = vec![OnceLock::new(); x.numel() / (m * n)];
    parallel_ranges(results.len(), GRAIN.div_ceil((m * n * m.min(n)).max(16)), &|places| {
        for place in places {
            let values = x.values()[place * m * n..][..m * n].to_vec();
            results[place].get_or_init(|| function(ComplexMatrix { values, width: n }));
        }
    });
    let mut outputs = vec![Vec::new(); call.outputs.len()];
    for result in results.into_iter().flat_map(OnceLock::into_inner) {
        outputs.iter_mut().zip(result?).for_each(|(values, part)| values.extend(part));
    }
    outputs.iter().zip(call.outputs).map(|(values, spec)| Tensor::from_f64s(values, spec)).collect()
}

/// The real matrix in which each row has become two: its real parts, and then its imaginary parts.
fn rows_apart(a: &Tensor) -> Tensor {
    let mut shape = a.shape().to_vec();
    shape[a.rank() - 2] *= 2;
    Tensor::stack(&a.parts(), -2).reshape(shape)
}

/// Undoes that, giving the parts.
fn rows_paired(a: &Tensor) -> [Tensor; 2] {
    [0, 1].map(|part| every_other(a, a.rank() - 2, part))
}

fn every_other(a: &Tensor, axis: usize, start: isize) -> Tensor {
    let range = |each| if each == axis { [start, isize::MAX, 2] } else { [0, isize::MAX, 1] };
    a.slice(Vec::from_iter((0..a.rank()).map(range)))
}

/// The real matrix that multiplies as `a` does, in which `x + iy` has become the block `[[x, -y], [y, x]]`.
/// That of a triangle whose diagonal is real is a triangle.
fn real_form(a: &Tensor) -> Tensor {
    let mut shape = a.shape().to_vec();
    shape[a.rank() - 2..].iter_mut().for_each(|size| *size *= 2);
    Tensor::stack(&[rows_apart(a), rows_apart(&Tensor::complex(-a.imag(), a.real()))], -1).reshape(shape)
}

pub(super) fn cholesky(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let factor = CHOLESKY_UNCHECKED.run(&[&real_form(&inputs[0])], attrs)?.remove(0);
    let [real, imag] = rows_paired(&every_other(&factor, factor.rank() - 1, 0));
    Ok(vec![Tensor::complex(real, offsets(&imag).eq(0).select(0.0, imag))])
}

pub(super) fn substitute(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let diagonal = inputs[0].diagonal(0).unsqueeze(-1);
    let (a, b) = (offsets(&inputs[0]).eq(0).select(1.0, &inputs[0] / &diagonal), &inputs[1] / diagonal);
    let [real, imag] = rows_paired(&SUBSTITUTE.run(&[&real_form(&a), &rows_apart(&b)], attrs)?[0]);
    Ok(vec![Tensor::complex(real, imag)])
}
