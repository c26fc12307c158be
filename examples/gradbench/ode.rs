//! The classical Runge-Kutta method, on traced tensors.

use gradtape::prelude::*;
use serde_json::Value;

use crate::protocol::{Answer, Result, field, timed, unknown};
use crate::tensors::{encode, vector};

const END_TIME: f64 = 2.0;

fn solve(x: &Tensor, steps: usize) -> Tensor {
    let h = END_TIME / steps as f64;
    let rate = |y: &Tensor| x * y.at(..-1).pad([[1, 0]], 1.0);
    (0..steps).fold(x.zeros_like(), |y, _| {
        let k1 = rate(&y);
        let k2 = rate(&(&y + &k1 * (h / 2.0)));
        let k3 = rate(&(&y + &k2 * (h / 2.0)));
        let k4 = rate(&(&y + &k3 * h));
        y + (k1 + (k2 + k3) * 2.0 + k4) * (h / 6.0)
    })
}

pub fn evaluate(name: &str, input: &Value) -> Result<Answer> {
    let (x, steps) = (vector(field!(input, "x"))?, field!(input, "s"));
    let (primal, gradient) = (function(|[x]| solve(x, steps)), function(|[x]| grad(x, |x| solve(x, steps).at(-1))));
    match name {
        "primal" => timed(input, || primal.call([&x]), encode),
        "gradient" => timed(input, || gradient.call([&x]), encode),
        _ => unknown(name),
    }
}
