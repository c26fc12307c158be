//! Each function of scalars against the op of tensors, at kinks and infinities too.

use gradtape::prelude::*;
use gradtape::scalar::{self, Dual, Float, Real, Reverse};

const INFINITY: f64 = f64::INFINITY;
const POINTS: [f64; 15] =
    [-INFINITY, -1e200, -30.0, -2.5, -1.0, -0.3, 0.0, 1e-200, 0.7, 1.0, 2.0, 3.0, 30.0, 1e200, INFINITY];

/// One formula, for each kind of number.
struct Case {
    name: &'static str,
    tensors: fn(&[Tensor]) -> Tensor,
    plain: fn(&[f64]) -> f64,
    reverse: fn(&[Reverse]) -> Reverse,
    forward: fn(&[Dual]) -> Dual,
    second: fn(&[Reverse<Dual<4>>]) -> Reverse<Dual<4>>,
}

macro_rules! cases {
    ($x:ident: $($scalars:expr => $tensors:expr;)+) => {
        [$(Case {
            name: stringify!($scalars),
            tensors: |$x| $tensors,
            plain: |$x| $scalars,
            reverse: |$x| $scalars,
            forward: |$x| $scalars,
            second: |$x| $scalars,
        }),+]
    };
}

macro_rules! unary {
    ($Trait:ident: $($name:ident),+) => {
        cases!(x: $($Trait::$name(x[0]) => x[0].$name();)+)
    };
}

fn agrees(ours: f64, theirs: f64) -> bool {
    ours == theirs
        || (ours.is_nan() && theirs.is_nan())
        || (ours - theirs).abs() <= 1e-11 * theirs.abs().clamp(0.01, f64::MAX)
}

/// Compares values and gradients at every combination of `points`, and Hessians where nothing is near overflow.
fn check(cases: &[Case], arity: usize, points: &[f64]) {
    let count = points.len().pow(arity as u32);
    let point =
        |index: usize| (0..arity).map(move |input| points[index / points.len().pow(input as u32) % points.len()]);
    let all = Tensor::from_vec((0..count).flat_map(point).collect(), [count, arity]).unwrap();
    let mut faults = Vec::new();
    for case in cases {
        let (tape, inputs) = (GradientTape::new(), all.unstack(1));
        tape.watch(&inputs);
        let values = (case.tensors)(&inputs);
        let derivatives = |of: &Tensor| tape.gradient_retained(of, OrZeros(&inputs)).unwrap();
        let gradient = derivatives(&values);
        let hessian: Vec<_> = gradient.iter().flat_map(derivatives).map(|it| it.to_vec::<f64>()).collect();
        let (values, gradient) = (values.to_vec::<f64>(), Vec::from_iter(gradient.iter().map(Tensor::to_vec::<f64>)));
        for index in 0..count {
            let at: Vec<_> = point(index).collect();
            let mut compare = |what, ours: f64, theirs: f64| {
                if !agrees(ours, theirs) {
                    faults.push(format!("{} at {at:?}: {what} is {ours:e}, and for tensors {theirs:e}", case.name));
                }
            };
            let (value, reverse) = scalar::value_and_grad(&at, case.reverse);
            compare("the value", value, values[index]);
            assert!(value == (case.plain)(&at) || value.is_nan(), "{} at {at:?} differs from f64", case.name);
            for input in (0..arity).filter(|_| !value.is_nan()) {
                let others_fixed =
                    |x| (0..arity).map(|i| if i == input { x } else { Dual::of(at[i]) }).collect::<Vec<_>>();
                let forward = scalar::derivative(at[input], |x| (case.forward)(&others_fixed(x)));
                compare("the gradient", reverse[input], gradient[input][index]);
                compare("the tangent", forward, gradient[input][index]);
            }
            let is_tame = at.iter().all(|x| *x == 0.0 || (0.1..100.0).contains(&x.abs()));
            if is_tame && value.is_finite() && hessian.iter().chain(&gradient).all(|it| it[index].is_finite()) {
                let ours = scalar::hessian(&at, case.second);
                ours.iter().zip(&hessian).for_each(|(&ours, theirs)| compare("the Hessian", ours, theirs[index]));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn functions_of_one_number_match_their_ops() {
    check(&unary!(Float: abs, recip, sqrt, exp, log2, floor, ceil, sin, cos, tan, asin, acos, atan), 1, &POINTS);
    check(&unary!(Float: sinh, cosh, tanh, asinh, acosh, atanh), 1, &POINTS);
    check(&unary!(Real: square, rsqrt, erf, erfc, lgamma, digamma, relu, sigmoid, log_sigmoid, softplus), 1, &POINTS);
    check(&unary!(Real: silu, gelu, gelu_tanh, erfinv, log_ndtr, ndtri, i0e, i1e), 1, &POINTS);
    let renamed = cases! { x:
        -x[0] => -&x[0];
        x[0].ln() => x[0].log();
        x[0].ln_1p() => x[0].log1p();
        x[0].polygamma(2) => x[0].polygamma(2);
        x[0].exp_m1() => x[0].expm1();
        x[0].leaky_relu(Real::of(0.2)) => x[0].leaky_relu(0.2);
        x[0].elu(Real::of(1.5)) => x[0].elu(1.5);
        x[0].powi(0) => x[0].pow(0.0);
        x[0].powi(1) => x[0].pow(1.0);
        x[0].powi(3) => x[0].pow(3.0);
        x[0].powi(-2) => x[0].pow(-2.0);
    };
    check(&renamed, 1, &POINTS);
}

#[test]
fn functions_of_several_numbers_match_their_ops() {
    let binary = cases! { x:
        x[0] + x[1] => &x[0] + &x[1];
        x[0] - x[1] => &x[0] - &x[1];
        x[0] * x[1] => &x[0] * &x[1];
        x[0] / x[1] => &x[0] / &x[1];
        x[0].powf(x[1]) => x[0].pow(&x[1]);
        x[0].max(x[1]) => x[0].maximum(&x[1]);
        x[0].min(x[1]) => x[0].minimum(&x[1]);
        x[0].hypot(x[1]) => x[0].hypot(&x[1]);
        x[0].atan2(x[1]) => x[0].atan2(&x[1]);
        x[0].logaddexp(x[1]) => x[0].logaddexp(&x[1]);
        x[0].xlogy(x[1]) => x[0].xlogy(&x[1]);
    };
    check(&binary, 2, &POINTS);
    let with_parameters = cases! { x:
        x[0].leaky_relu(x[1]) => x[0].leaky_relu(&x[1]);
        x[0].elu(x[1]) => x[0].elu(&x[1]);
    };
    check(&with_parameters, 2, &[-1.0, 0.3, 2.5]);
    let ternary = cases! { x:
        x[0].mul_add(x[1], x[2]) => &x[0] * &x[1] + &x[2];
        x[0].clamp(x[1], x[1] + x[2].abs()) => x[0].clamp(&x[1], &x[1] + x[2].abs());
    };
    check(&ternary, 3, &[-1.0, 0.0, 1.0, 2.5]);
}

#[test]
fn incomplete_functions_match_their_ops() {
    let gamma = cases! { x:
        x[0].gammainc(x[1]) => x[0].gammainc(&x[1]);
        x[0].gammaincc(x[1]) => x[0].gammaincc(&x[1]);
    };
    check(&gamma, 2, &[0.01, 0.5, 1.0, 2.0, 17.0, 20.5, 1e4, 1.01e4]);
    let beta = cases! { x:
        x[0].betainc(x[1], x[2] / (x[2] + 1.0)) => x[0].betainc(&x[1], &x[2] / (&x[2] + 1.0));
    };
    check(&beta, 3, &[0.2, 1.0, 3.0, 40.0, 5000.0]);
    let at_the_ends = cases! { x:
        Real::gammainc(Real::of(1.0), x[0]) => x[0].ones_like().gammainc(&x[0]);
        Real::gammainc(Real::of(2.0), x[0]) => x[0].full_like(2.0).gammainc(&x[0]);
        Real::betainc(Real::of(1.0), Real::of(2.0), x[0]) => x[0].ones_like().betainc(2.0, &x[0]);
    };
    check(&at_the_ends, 1, &[-1.0, 0.0, 1.0, INFINITY]);
    let zero = Tensor::new(0.0);
    let of_tensors =
        [zero.gammainc(0.0), zero.gammaincc(0.0), zero.betainc(2.0, 0.0), zero.ones_like().betainc(0.0, 1.0)];
    let plain = [0.0.gammainc(0.0), 0.0.gammaincc(0.0), 0.0.betainc(2.0, 0.0), 1.0.betainc(0.0, 1.0)];
    assert_eq!(plain, of_tensors.map(|it| it.item::<f64>()));
}

#[test]
fn functions_that_tensors_lack_match_their_formulas() {
    let formulas = cases! { x:
        x[0].cbrt() => x[0].abs().pow(1.0 / 3.0) * x[0].sign();
        x[0].exp2() => (&x[0] * 2f64.ln()).exp();
        x[0].log10() => x[0].log() / 10f64.ln();
        x[0].log(x[1]) => x[0].log() / x[1].log();
        x[0].sin_cos().0 * x[1].sin_cos().1 => x[0].sin() * x[1].cos();
        x[0].to_degrees() + x[1].to_radians() => &x[0] * 1f64.to_degrees() + &x[1] * 1f64.to_radians();
        x[0].fract() * x[1].trunc() => (&x[0] - x[0].abs().floor() * x[0].sign()) * x[1].abs().floor() * x[1].sign();
        x[0].round() * x[1].signum() => x[0].round() * x[1].sign();
        x[0] % x[1] => &x[0] - (&x[0] / &x[1]).abs().floor() * x[1].abs() * x[0].sign();
        x[0].copysign(x[1]) => x[0].abs() * x[1].sign();
        Float::abs_sub(x[0], x[1]) => (&x[0] - &x[1]).relu();
        2.0 / (1.5 - x[0]) * 3.0 + x[1] / 4.0 - 1.0 => 2.0 / (1.5 - &x[0]) * 3.0 + &x[1] / 4.0 - 1.0;
    };
    check(&formulas, 2, &[-2.3, 0.7, 5.2]);
}

#[test]
fn where_tensors_and_f64_differ_in_value_scalars_side_with_f64() {
    assert_eq!(scalar::value_and_grad(&[2.5], |x| x[0].round()), (3.0, vec![0.0]));
    assert_eq!(scalar::value_and_grad(&[1.0, f64::NAN], |x| x[0].max(x[1]) + x[1].min(x[0])), (2.0, vec![2.0, 0.0]));
}
