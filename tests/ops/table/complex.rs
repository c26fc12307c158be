//! The ops that only complex numbers have. `complex/rows.rs` gives complex numbers to all the other rows.

use gradtape::prelude::*;

use super::{Row, case, row};

/// Halves have no complex dtype.
fn wide(x: &Tensor) -> Tensor {
    if matches!(x.dtype(), DType::F16 | DType::BF16) { x.cast(DType::F32) } else { x.clone() }
}

fn joined(re: &Tensor, im: &Tensor) -> Tensor {
    Tensor::complex(wide(re), wide(im))
}

fn parts(z: Tensor, like: &Tensor) -> [Tensor; 2] {
    [z.real(), z.imag()].map(|part| part.cast(like.dtype()))
}

fn elementwise(name: &'static str, function: fn(&Tensor) -> Tensor) -> Row {
    row(name, move |d| {
        let [first, second] = d.shape_pair();
        case([d.floats(first), d.floats(second)], move |[re, im]| parts(function(&joined(re, im)), re))
    })
}

/// The first axis is a batch, and some of the others are transformed.
fn transform(name: &'static str, function: fn(&Tensor, &[isize]) -> Tensor) -> Row {
    row(name, move |d| {
        let signal = d.filled(1..=2);
        let axes = Vec::from_iter(d.axes(&signal).iter().map(|axis| axis + 1));
        let shape = [&[d.batch().min(2)], signal.shape()].concat();
        case([d.floats(&shape), d.floats(&shape)], move |[re, im]| parts(function(&joined(re, im), &axes), re))
    })
}

pub fn rows() -> Vec<Row> {
    vec![
        elementwise("complex conj", Tensor::conj),
        elementwise("complex abs", Tensor::abs),
        transform("fft", |z, axes| z.fft(axes)),
        transform("fft, inverse", |z, axes| z.ifft(axes)),
        transform("fft, real", |z, axes| z.real().rfft(axes)),
        transform("fft, real inverse", |z, axes| {
            let mut sizes = Vec::from_iter(axes.iter().map(|&axis| z.shape()[axis as usize]));
            sizes[axes.len() - 1] = 2 * sizes[axes.len() - 1] - 1 - usize::from(axes.len() == 1);
            z.irfft(axes, Vec::from_iter(sizes.iter().map(|&size| size.max(1))))
        }),
    ]
}
