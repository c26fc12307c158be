//! Branches and loops within a program.

use gradtape::function::{cond, scan, while_loop};
use gradtape::prelude::*;

use super::same_as_eager;

fn zeros<const N: usize>() -> [Tensor; N] {
    [(); N].map(|()| Tensor::new(0.0))
}

#[test]
fn only_the_branch_that_is_taken_writes_or_fails() {
    for x in [4.0, -4.0, f64::INFINITY] {
        let (result, activity) = same_as_eager(Tensor::new([x]), &zeros::<3>(), |x, state| {
            let root = || {
                state[0].assign_add(1.0);
                x.sqrt().check_numerics("root")
            };
            let negated = || {
                state[1].assign_add(x.sum(..));
                Ok(-x)
            };
            let y = cond(&x.gt(0.0), root, negated)?;
            state[2].assign(y.sum(..));
            Ok(vec![y])
        });
        assert_eq!((result.is_err(), activity.runs), (x.is_infinite(), 1));
    }
}

#[test]
fn a_failed_check_ends_a_loop_that_would_never_end() {
    let (result, activity) = same_as_eager(Tensor::new(3.0), &zeros::<2>(), |x, state| {
        let step = |x: Tensor| {
            state[0].assign_add(1.0);
            x.recip().check_numerics("reciprocal")?;
            state[1].assign_add(1.0);
            Ok(x - 1.0)
        };
        Ok(vec![while_loop(x.clone(), |x| x.lt(10.0), step)?])
    });
    assert_eq!((result.is_err(), activity.runs), (true, 1));
}

#[test]
fn a_loop_after_a_failed_check_does_not_start() {
    let (result, _) = same_as_eager(Tensor::new(f64::INFINITY), &[], |x, _| {
        Ok(vec![while_loop(x.check_numerics("x")?, |x| x.gt(1.0), |x| x * 0.5)?])
    });
    assert!(result.is_err());
}

#[test]
fn a_condition_may_write_and_check() {
    for (x, fails) in [(9.0, false), (0.5, false), (8.0, true)] {
        let (result, activity) = same_as_eager(Tensor::new([x]), &zeros::<1>(), |x, state| {
            let goes_on = |x: &Tensor| {
                state[0].assign_add(x.sum(..));
                (x - 2.0).recip().check_numerics("pole").map(|_| x.gt(1.0))
            };
            Ok(vec![while_loop(x.clone(), goes_on, |x| x * 0.5)?])
        });
        assert_eq!((result.is_err(), activity.runs), (fails, 1));
    }
}

#[test]
fn a_scan_keeps_the_writes_of_the_steps_before_its_failure() {
    for (xs, fails) in [(vec![1.0, 2.0, 3.0], false), (vec![1.0, -2.0, -3.0], true), (vec![], false)] {
        let (result, _) = same_as_eager(Tensor::from(xs), &zeros::<2>(), |xs, state| {
            let (last, logs) = scan(xs.sum(..), xs.clone(), |total, x| {
                state[0].assign_add(&x);
                let log = cond(&x.ne(2.0), || x.log().check_numerics("log"), || Ok(x.clone()))?;
                state[1].assign_add(&log);
                Ok((total * &x, log))
            })?;
            Ok(vec![last, logs])
        });
        assert_eq!(result.is_err(), fails);
    }
}

#[test]
fn large_constants_reach_nested_bodies_as_parameters() {
    let (table, other) = (Tensor::linspace(0.0, 1.0, 100, DType::F64), Tensor::linspace(1.0, 3.0, 100, DType::F64));
    let (_, activity) = same_as_eager(Tensor::new(1.0), &[], |x, _| {
        let step = |x: Tensor| cond(&x.lt(9.0), || (&x * &table).sum(..) * 0.1, || (&x + &other).max(..) * 2.0);
        Ok(vec![while_loop(x.clone(), |x| (x * &other).min(..).lt(200.0), step)?])
    });
    assert_eq!((activity.runs, activity.copies_in), (1, 2));
}

#[test]
fn gradients_of_control_flow_are_in_the_same_program() {
    let (_, activity) = same_as_eager(Tensor::new([0.3, -0.7, 0.9]), &[Tensor::new(0.8)], |xs, state| {
        let (tape, w) = (GradientTape::new(), &state[0]);
        let step = |h: Tensor, x: Tensor| Ok((cond(&x.gt(0.0), || (&h * w + &x).tanh(), || &h * &x)?, ()));
        let (h, ()) = scan(xs.sum(..), xs.clone(), step)?;
        let grown = while_loop(h.abs() + 1.0, |y| y.lt(5.0), |y| y * (w + 1.0))?;
        let gradient = tape.gradient(&grown, w)?;
        w.assign_sub(&gradient * 0.01);
        Ok(vec![grown, gradient])
    });
    assert_eq!((activity.runs, activity.on_host), (1, vec![]));
}
