//! The transforms against their definition.

use std::f64::consts::TAU;

use gradtape::prelude::*;
use gradtape::with_thread_count;

use super::{assert_near, noise, refused};

/// The sum that defines the transform, as a product.
fn by_definition(z: &Tensor, axes: &[isize]) -> Tensor {
    axes.iter().fold(z.clone(), |z, &axis| {
        let len = z.shape()[axis as usize];
        let steps = Tensor::arange(0, len, 1, DType::F64);
        let waves = Tensor::polar(1.0, steps.unsqueeze(1) * &steps * (-TAU / len as f64));
        z.transpose(axis, -1).matmul(waves).transpose(axis, -1)
    })
}

fn check(shape: &[usize], axes: &[isize]) {
    let (z, last) = (noise(shape, 0), axes[axes.len() - 1]);
    let sizes = Vec::from_iter(axes.iter().map(|&axis| shape[axis as usize]));
    let (whole, half) = (by_definition(&z, axes), by_definition(&z.real().cast(DType::C128), axes));
    let half = half.narrow(last, 0, sizes[axes.len() - 1] / 2 + 1);
    for (dtype, tolerance) in [(DType::C128, 1e-12), (DType::C64, 2e-6)] {
        assert_near(&z.cast(dtype).fft(axes), &whole, tolerance);
        assert_near(&whole.cast(dtype).ifft(axes), &z, tolerance);
        assert_near(&z.cast(dtype).real().rfft(axes), &half, tolerance);
        assert_near(&half.cast(dtype).irfft(axes, &sizes), &z.real(), tolerance);
    }
}

#[test]
fn every_length_agrees_with_the_definition() {
    for len in (1..=20).chain([31, 64, 74, 97, 100]) {
        check(&[2, len], &[1]);
        check(&[len, 3], &[0]);
    }
}

#[test]
fn so_do_several_axes_in_any_order_and_on_threads() {
    for axes in [&[0, 1, 2, 3][..], &[3, 0], &[2, 1], &[1, 3]] {
        check(&[3, 6, 5, 4], axes);
    }
    with_thread_count(2, || {
        check(&[19, 30, 35], &[1, 2]);
        check(&[19, 30, 35], &[2, 0]);
    });
}

#[test]
fn irfft_cuts_pads_and_ignores_what_no_real_signal_has() {
    let z = noise([3, 4], 1);
    assert_eq!(z.irfft([0, 1], [2, 4]), z.at((..2, ..3)).irfft([0, 1], [2, 4]));
    assert_eq!(z.irfft(1, 9), z.pad([[0, 0], [0, 1]], 0.0).irfft(1, 9));
    let is_paired = Tensor::new([false, true, true, false]);
    assert_eq!(z.irfft(1, 6), is_paired.select(&z, z.real().cast(DType::C128)).irfft(1, 6));
}

#[test]
fn a_nan_stays_in_its_own_line() {
    let x = Tensor::new([[f64::NAN, 1.0, 2.0, 3.0], [0.0, 1.0, 2.0, 3.0]]);
    assert_eq!(x.rfft(1).at(1), x.at(1).rfft(0));
}

#[test]
fn bad_axes_sizes_and_dtypes_are_refused() {
    let z = noise([0, 4], 2);
    assert_eq!(z.fft(1).shape(), [0, 4]);
    refused(|| z.fft(0), "no elements along axis 0");
    refused(|| z.ifft([1, -1]), "appears twice");
    refused(|| z.fft(2), "out of range");
    refused(|| z.rfft(1), "use `fft` for c128");
    refused(|| z.real().rfft([]), "needs an axis");
    refused(|| z.irfft(1, [4, 4]), "one positive size each");
    refused(|| z.irfft(1, 0), "one positive size each");
    refused(|| Tensor::new([1, 2]).fft(0), "Fft(i32[2]): no complex dtype");
    refused(|| noise([], 0).broadcast_to([1 << 50]).fft(0), "cannot allocate");
}
