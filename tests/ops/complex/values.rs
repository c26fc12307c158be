//! Making complex numbers, and the values of their functions.

use std::f64::consts::PI;

use gradtape::Complex;
use gradtape::ndarray::{Array1, array};
use gradtape::prelude::*;

use super::{C, assert_near, noise, refused};

fn scalar(re: f64, im: f64) -> Tensor {
    Tensor::new(C::new(re, im))
}

#[test]
fn they_go_in_and_out_and_print() {
    let z = Tensor::from(array![[C::new(1.0, -2.0), C::I], [C::ZERO, C::new(-0.5, 30.0)]]);
    assert!(z.dtype() == DType::C128 && z.dtype().is_complex() && !z.dtype().is_float());
    assert_eq!(z.adjoint().to_vec::<C>(), [C::new(1.0, 2.0), C::ZERO, -C::I, C::new(-0.5, -30.0)]);
    assert_eq!(Array1::try_from(z.at(0).cast(DType::C64)), Ok(array![Complex::new(1f32, -2.0), Complex::I]));
    assert_eq!(z.as_array::<C>().unwrap()[[1, 1]].im, 30.0);
    assert_eq!(z.to_string(), "[[  1.0-2.0i   0.0+1.0i]\n [  0.0+0.0i -0.5+30.0i]]");
    assert_ne!(z, z.conj());
    approx::assert_abs_diff_eq!(Tensor::polar(z.abs(), z.angle()), z, epsilon = 1e-13);
}

#[test]
fn scalars_take_their_dtype() {
    let z = Tensor::new([Complex::new(1f32, 2.0)]);
    assert_eq!(C::I * &z * 2 - 1.0, Tensor::new([Complex::new(-5f32, 2.0)]));
    assert_eq!(Tensor::new([true]).select(C::I, &z), Tensor::full([1], C::I, DType::C64));
    assert_eq!(Tensor::new([true, false]).select(2.0, C::I), Tensor::new([C::from(2.0), C::I]));
    refused(|| z.real() * C::I, "stands beside a tensor of f32");
}

#[test]
fn imaginary_parts_are_never_dropped_or_ordered() {
    let z = noise([3], 0);
    refused(|| z.cast(DType::F64), "take `real`, `imag` or `abs`");
    for needs_order in [|z: &Tensor| z.max(0), |z: &Tensor| z.argmin(0), |z: &Tensor| z.sort(0).0, |z: &Tensor| z.lt(z)]
    {
        refused(|| needs_order(&z), "not defined for c128");
    }
    refused(|| &z * z.real(), "the dtypes differ");
    refused(|| z.matmul(z.real()), "the dtypes differ");
    refused(|| Tensor::complex(Tensor::ones([], DType::F16), 0.0), "parts of f16");
    assert!(grad(&z, |z| z.sum(..)).unwrap_err().message().contains("a loss must be real"));
    assert!(jacobian(&z, |z| z.exp()).unwrap_err().message().contains("real and imaginary parts"));
    assert!(hessian(&z, |z| z.abs()).unwrap_err().message().contains("real and imaginary parts"));
}

type Pair = (fn(&Tensor) -> Tensor, fn(C) -> C);

macro_rules! pairs {
    ($($ours:ident $theirs:ident),+) => { [$((Tensor::$ours as fn(&Tensor) -> Tensor, C::$theirs as fn(C) -> C)),+] };
}

const FUNCTIONS: [Pair; 16] = pairs!(
    sqrt sqrt, log ln, log2 log2, asin asin, acos acos, atan atan, asinh asinh, acosh acosh, atanh atanh,
    exp exp, sin sin, cos cos, tan tan, sinh sinh, cosh cosh, tanh tanh
);

#[test]
fn functions_agree_with_num_complex_in_every_quadrant() {
    let (z, w) = (noise([64], 1) * 1.5, noise([64], 2));
    for (ours, theirs) in FUNCTIONS {
        assert_near(&ours(&z), &z.to_vec().into_iter().map(theirs).collect(), 1e-13);
    }
    let pairs = || z.to_vec::<C>().into_iter().zip(w.to_vec::<C>());
    assert_near(&(&z / &w), &pairs().map(|(z, w)| z / w).collect(), 1e-14);
    assert_near(&z.pow(&w), &pairs().map(|(z, w)| z.powc(w)).collect(), 1e-13);
    assert_near(&z.prod(..), &Tensor::new(z.to_vec::<C>().into_iter().product::<C>()), 1e-13);
}

#[test]
fn on_a_cut_the_sign_of_zero_picks_the_side_for_values_and_gradients() {
    let at = |gap: f64| {
        let on_axes = [2.0, -2.0].into_iter().flat_map(|x| [gap, -gap].map(|y| [C::new(x, y), C::new(y, x)]));
        on_axes.flatten().collect::<Tensor>()
    };
    for (function, _) in &FUNCTIONS[..9] {
        let both = |z: Tensor| Tensor::stack(&[function(&z), grad(&z, |z| function(z).real()).unwrap()], 0);
        assert_near(&both(at(0.0)), &both(at(1e-9)), 1e-8);
    }
    assert_eq!(scalar(-4.0, 0.0).sqrt(), scalar(0.0, 2.0));
    assert_eq!(scalar(-1.0, -0.0).angle().item::<f64>(), -PI);
}

#[test]
fn no_step_overflows_or_cancels() {
    let same = |got: Tensor, re: f64, im: f64| {
        approx::assert_relative_eq!(got, scalar(re, im), epsilon = 0.0, max_relative = 1e-14);
    };
    for size in [1e-300, 1e300] {
        let z = scalar(3.0 * size, 4.0 * size);
        same(z.abs().cast(DType::C128), 5.0 * size, 0.0);
        same(z.sign(), 0.6, 0.8);
        same(z.conj() / &z, -0.28, -0.96);
        same(z.sqrt(), 2.0 * size.sqrt(), size.sqrt());
        same(z.log(), (5.0 * size).ln(), 4f64.atan2(3.0));
    }
    assert_eq!(
        Tensor::new(Complex::new(3.0 * 2f32.powi(120), 2f32.powi(122))).abs().item::<f32>(),
        5.0 * 2f32.powi(120)
    );
    for odd in [Tensor::expm1, Tensor::log1p, Tensor::asin, Tensor::atan, Tensor::asinh, Tensor::tanh] {
        same(odd(&scalar(1e-20, -3e-20)), 1e-20, -3e-20);
    }
    same(scalar(800.0, 1.0).tanh(), 1.0, 0.0);
    assert_eq!(scalar(800.0, 0.0).exp(), scalar(f64::INFINITY, 0.0));
    assert_eq!(
        Tensor::new([C::ZERO; 3]).pow(Tensor::new([C::ZERO, C::ONE, C::new(2.0, 1.0)])).real(),
        Tensor::new([1.0, 0.0, 0.0])
    );
}

#[test]
fn the_gradient_has_pytorchs_convention_and_the_tangent_no_conjugate() {
    let (z, c) = (scalar(1.0, 2.0), C::new(3.0, -1.0));
    assert_eq!(grad(&z, |z| (z * c).real()).unwrap(), Tensor::new(c.conj()));
    assert_eq!(grad(&z, |z| z.imag()).unwrap(), Tensor::new(C::I));
    assert_eq!(jvp(&z, Tensor::new(c), |z| z.square()).unwrap().1, &z * c * 2.0);
    assert_eq!(grad(&scalar(0.0, 0.0), |z| z.abs() + z.angle()).unwrap(), scalar(0.0, 0.0));
    // More results than arguments would have called for forward passes.
    let rows = jacobian(&z, |z| Tensor::stack(&[z.real(), z.imag()], 0)).unwrap();
    assert_eq!(rows, Tensor::new([C::ONE, C::I]));
}

#[test]
fn gradcheck_names_the_part_at_which_a_conjugate_is_missing() {
    let z = noise([2], 3);
    let error = gradcheck([&z], |[z]| z.conj() - z.conj().stop_gradient() + z.stop_gradient()).unwrap_err();
    assert!(error.message().contains("by the imaginary part of input 0 at [0]"), "{error}");
}

#[test]
fn a_norm_is_smooth_where_one_element_is_zero() {
    gradcheck([&Tensor::new([C::ZERO, C::I])], |[z]| [z.norm(2.0, ..), z.std(0, 0)]).unwrap();
}

#[test]
fn quotients_and_logarithms_hold_near_the_largest_float() -> gradtape::Result<()> {
    let body = |z: &Tensor| {
        Tensor::stack(
            &[z / z.conj(), z.real().cast(z.dtype()) / z, z / C::new(2.0, 2.0) / z.real().cast(z.dtype()), z.log()],
            0,
        )
    };
    for (dtype, size) in [(DType::C64, 3e38f64), (DType::C128, 1.5e308)] {
        let (z, log) = (scalar(size, size).cast(dtype), C::new(size.ln() + 2f64.ln() / 2.0, 1f64.atan()));
        let want = Tensor::new([C::I, C::new(0.5, -0.5), C::new(0.5, 0.0), log]);
        approx::assert_relative_eq!(body(&z).cast(DType::C128), want, max_relative = 1e-6);
        let decomposed = function(|[z]| body(z)).trace([&z])?.decomposed()?.call(&[&z])?;
        approx::assert_relative_eq!(decomposed[0].cast(DType::C128), want, max_relative = 1e-6);
    }
    Ok(())
}

#[test]
fn slopes_of_inverse_functions_do_not_square_their_input() -> gradtape::Result<()> {
    let z = scalar(1e20, 1e20).cast(DType::C64);
    let slope = |f: fn(&Tensor) -> Tensor| grad(&z, |z| f(z).real()).map(|it| it.cast(DType::C128));
    approx::assert_relative_eq!(slope(Tensor::asinh)?, scalar(5e-21, 5e-21), epsilon = 0.0, max_relative = 1e-5);
    for f in [Tensor::atan, Tensor::atanh] {
        assert!(slope(f)?.abs().item::<f64>() < 1e-39);
    }
    Ok(())
}

#[test]
fn the_angle_has_no_curvature_at_zero() -> gradtape::Result<()> {
    assert_eq!(hvp(&scalar(0.0, 0.0), scalar(1.0, 2.0), |z| z.angle())?, scalar(0.0, 0.0));
    Ok(())
}

#[test]
fn nonzero_looks_at_both_parts() -> gradtape::Result<()> {
    assert_eq!(Tensor::new([C::ZERO, C::I, C::ONE]).nonzero()?, Tensor::new([[1i64], [2]]));
    Ok(())
}
