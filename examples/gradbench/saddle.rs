//! A saddle point: gradient descent on the result of a gradient ascent.

use gradtape::scalar::Real;
use serde_json::Value;

use crate::descent::{Backward, Forward, Mode, argmin};
use crate::protocol::{Answer, Result, field, plain, timed, unknown};

fn payoff<T: Real>(x: &[T], y: &[T]) -> T {
    (x[0].square() + x[1].square()) - (y[0].square() + y[1].square())
}

/// The `y` that makes the payoff largest.
fn best_reply<M: Mode, T: Real>(x: &[T], start: [f64; 2]) -> Vec<T> {
    let fixed = [x[0], x[1]].map(M::constant);
    argmin(&start.map(T::of), |y| -payoff(x, y), |y| M::grad(y, |y| -payoff(&fixed, y)))
}

fn worst_case<M: Mode, T: Real>(x: &[T], start: [f64; 2]) -> T {
    payoff(x, &best_reply::<M, T>(x, start))
}

fn saddle<Outer: Mode, Inner: Mode>(start: [f64; 2]) -> Vec<f64> {
    let gradient = |x: &[f64]| Outer::grad(x, |x| worst_case::<Inner, _>(x, start));
    let x = argmin(&start, |x| worst_case::<Inner, _>(x, start), gradient);
    let y = best_reply::<Outer, _>(&x, start);
    [x, y].concat()
}

pub fn evaluate(function: &str, input: &Value) -> Result<Answer> {
    let solve = match function {
        "ff" => saddle::<Forward, Forward>,
        "fr" => saddle::<Forward, Backward>,
        "rf" => saddle::<Backward, Forward>,
        "rr" => saddle::<Backward, Backward>,
        _ => return unknown(function),
    };
    let start = field!(input, "start");
    timed(input, || solve(start), plain)
}
