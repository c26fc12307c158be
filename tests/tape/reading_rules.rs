//! Gradient functions that read values: to branch, which is harmless, or to compute with, which hides a dependence.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use approx::assert_relative_eq;
use gradtape::prelude::*;
use gradtape::{Attrs, Backward, Op, Result, Saves, register_gradient};

use crate::{assert_says, line_above};

fn ring(x: &Tensor) -> Tensor {
    x * 3.0 - x.roll(1, 0) - x.roll(-1, 0)
}

fn dot(a: &Tensor, b: &Tensor) -> f64 {
    (a * b).sum(..).item()
}

/// Solves `ring(x) = b`, with step sizes that are Rust numbers.
fn conjugate_gradients(b: &Tensor) -> Tensor {
    let (mut x, mut r, mut p) = (b.zeros_like(), b.clone(), b.clone());
    while dot(&r, &r) > 1e-26 {
        let (before, ap) = (dot(&r, &r), ring(&p));
        let step = before / dot(&p, &ap);
        (x, r) = (x + &p * step, r - ap * step);
        p = &r + p * (dot(&r, &r) / before);
    }
    x
}

/// The same, reading values only to stop.
fn iterated(b: &Tensor, tolerance: f64) -> Tensor {
    let mut x = b / 3.0;
    while (b - ring(&x)).abs().max(..).item::<f64>() > tolerance {
        x = &x + (b - ring(&x)) / 3.0;
    }
    x
}

fn point() -> [Tensor; 3] {
    [[1.0, 2.0, 0.5, -1.0], [1.0, 0.0, 0.0, 0.0], [7.0 / 15.0, 0.2, 2.0 / 15.0, 0.2]].map(Tensor::new)
}

#[test]
fn a_solver_that_computes_with_what_it_reads_has_only_a_first_gradient() {
    let [b, direction, column] = point();
    let f = |b: &Tensor| custom_gradient([b], |[b]| conjugate_gradients(b), |g| [conjugate_gradients(g.upstream(0))]);
    let parts = ["read as a Rust number", "`custom_gradient` of its own", &line_above(1)];
    assert_says(jvp(&b, &direction, f).unwrap_err(), &parts);
    assert_says(hvp(&b, &direction, |b| f(b).square()).unwrap_err(), &parts);
    assert_says(hessian(&b.ones_like(), |b| f(b).square()).unwrap_err(), &parts);
    // From here the solver meets every eigenvalue, so its steps serve for any vector.
    let twice = conjugate_gradients(&column) * 2.0;
    assert_relative_eq!(hessian(&b, |b| f(b).square()).unwrap().at(0), twice, epsilon = 1e-12);
    assert_relative_eq!(grad(&b, |b| f(b).at(0)).unwrap(), column, epsilon = 1e-12);
    let tall = jacobian(&b, |b| Tensor::concat(&[f(b), b.clone()], 0)).unwrap();
    assert_relative_eq!(tall.at(0), column, epsilon = 1e-12);
}

#[test]
fn the_same_solver_has_every_order_if_its_gradient_is_itself() {
    fn solve(b: &Tensor) -> Tensor {
        custom_gradient([b], |[b]| conjugate_gradients(b), |g| [solve(g.upstream(0))])
    }
    let [b, direction, column] = point();
    assert_relative_eq!(jvp(&b, &direction, solve).unwrap().1, column, epsilon = 1e-12);
    let twice = conjugate_gradients(&column) * 2.0;
    assert_relative_eq!(hvp(&b, &direction, |b| solve(b).square()).unwrap(), twice, epsilon = 1e-12);
    assert_relative_eq!(hessian(&b, |b| solve(b).square()).unwrap().at(0), twice, epsilon = 1e-12);
}

#[test]
fn a_loop_that_reads_only_to_stop_has_every_order() {
    let [b, direction, column] = point();
    let twice = conjugate_gradients(&column) * 2.0;
    for tolerance in [1e-5, 1e-12] {
        let f =
            |b: &Tensor| custom_gradient([b], |[b]| iterated(b, 1e-12), move |g| [iterated(g.upstream(0), tolerance)]);
        assert_relative_eq!(jvp(&b, &direction, f).unwrap().1, column, epsilon = 10.0 * tolerance);
        assert_relative_eq!(hvp(&b, &direction, |b| f(b).square()).unwrap(), twice, epsilon = 100.0 * tolerance);
        assert_relative_eq!(hessian(&b, |b| f(b).square()).unwrap().at(0), twice, epsilon = 100.0 * tolerance);
    }
}

#[test]
fn forward_mode_refuses_a_rule_with_steps() {
    let rules: [fn(&Tensor) -> Tensor; 5] = [
        |g| (g * 256.0).round() / 256.0,
        |g| g * 0.5 + g.sign() * 0.5,
        |g| g + g.stop_gradient(),
        |g| g + g.cast(DType::I32).cast(DType::F64),
        |g| g / g.norm(2.0, ..).item::<f64>(),
    ];
    let x = Tensor::new([1.0, 2.0]);
    for rule in rules {
        let f = |x: &Tensor| custom_gradient([x], |[x]| x.clone(), move |b| [rule(b.upstream(0))]);
        assert_eq!(jvp(&x, &x, f).unwrap_err().code(), Code::FailedPrecondition);
        let tall = jacobian(&x, |x| Tensor::concat(&[f(x), x.clone()], 0)).unwrap();
        assert_eq!(tall.at(0), rule(&Tensor::new([1.0, 0.0])));
    }
}

fn number(x: &Tensor) -> f64 {
    x.cast(DType::F64).item()
}

/// The second derivative of `cube(x) + x²`, in each of the ways to take it.
fn curvatures(x: &Tensor, cube: impl Fn(&Tensor) -> Tensor + Sync) -> [Result<f64>; 4] {
    let f = |x: &Tensor| cube(x) + x.square();
    let in_parts = |x: &Tensor| par_map([x, x], |x| recompute(|| f(x) * 0.5)).iter().sum::<Tensor>();
    let of_tangent = grad(x, |x| Ok(jvp(x, x.ones_like(), f)?.1));
    [hessian(x, f), hvp(x, x.ones_like(), f), of_tangent, hessian(x, in_parts)].map(|it| it.map(|it| number(&it)))
}

#[test]
fn a_second_derivative_through_a_value_that_was_read_is_refused() {
    static CUBE: Op = Op::new("Cube", 1..=1, |x, _| Ok(vec![x[0].clone()]), |call| Ok(vec![call.input(0).pow(3.0)]));
    let rules: [fn(&Backward) -> [Tensor; 1]; 2] = [
        |b| [b.upstream(0) * (3.0 * number(b.input(0)).powi(2))],
        |b| [b.upstream(0) * b.input(0) * (3.0 * number(b.output(0)).cbrt())],
    ];
    register_gradient(&CUBE, Saves::INPUTS, rules[0]).unwrap();
    let registered = |x: &Tensor| CUBE.run(&[x], &Attrs::new()).unwrap().remove(0);
    for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
        let x = Tensor::new(2.0).cast(dtype);
        let customs = rules.map(|rule| curvatures(&x, |x| custom_gradient([x], |[x]| x.pow(3.0), rule)));
        for result in customs.into_iter().flatten().chain(curvatures(&x, registered)) {
            assert_says(result.unwrap_err(), &["an input or output", "read as a Rust number"]);
        }
        // What does not differentiate that value is right.
        assert_eq!(number(&jvp(&x, x.ones_like(), registered).unwrap().1), 12.0);
        assert_eq!(number(&grad(&x.ones_like(), |k| grad(&x, |x| registered(x) * k)).unwrap()), 12.0);
    }
}

#[test]
fn a_rule_may_branch_on_a_value_even_at_the_branch() {
    let rules: [fn(&Backward) -> [Tensor; 1]; 3] = [
        |b| [if number(b.input(0)) > 2.0 { b.upstream(0) * 12.0 } else { b.upstream(0) * b.input(0).square() * 3.0 }],
        |b| [if number(b.input(0)) < 2.0 { b.upstream(0) * 12.0 } else { b.upstream(0) * b.input(0).square() * 3.0 }],
        |b| {
            let scale = number(b.input(0));
            [b.upstream(0) * (b.input(0) / scale).square() * (3.0 * scale * scale)]
        },
    ];
    for rule in rules {
        for result in curvatures(&Tensor::new(2.0), |x| custom_gradient([x], |[x]| x.pow(3.0), rule)) {
            assert_eq!(result.unwrap(), 14.0);
        }
    }
}

#[test]
fn a_first_gradient_calls_the_rule_once_and_the_check_changes_no_variable() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let (tape, x, count) = (GradientTape::new(), Tensor::new(2.0), Variable::new(Tensor::new(0)));
    tape.watch(&x);
    let counter = count.clone();
    let rule = move |b: &Backward| {
        CALLS.fetch_add(usize::from(number(b.upstream(0)) > 0.0), Relaxed);
        counter.assign_add(1);
        [b.upstream(0) * b.input(0) * 2.0]
    };
    let slope = tape.gradient_retained(&custom_gradient([&x], |[x]| x.square(), rule), &x).unwrap();
    assert_eq!((slope.item::<f64>(), CALLS.load(Relaxed)), (4.0, 1));
    assert_eq!(tape.gradient(&slope, &x).unwrap(), Tensor::new(2.0));
    assert_eq!(count.read(), Tensor::new(1));
}

#[test]
fn a_tangent_rule_that_computes_with_what_it_reads_has_only_a_first_order() {
    static CUBE: Op = Op::new("Cube", 1..=1, |x, _| Ok(vec![x[0].clone()]), |call| Ok(vec![call.input(0).pow(3.0)]))
        .with_tangent(|call| Ok(vec![call.tangents()[0].as_ref().map(|t| t * (3.0 * number(call.input(0)).powi(2)))]));
    let slope = |x: &Tensor| Ok(jvp(x, x.ones_like(), |x| CUBE.run(&[x], &Attrs::new()))?.1.remove(0));
    let x = Tensor::new(2.0);
    assert_eq!(value_and_grad(&x, |k| Ok(slope(&x)? * k)).unwrap().1, Tensor::new(12.0));
    assert_says(grad(&x, slope).unwrap_err(), &["Cube", "read as a Rust number"]);
}
