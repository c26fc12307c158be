//! The classical Runge-Kutta method, on traced tensors.

use gradtape::prelude::*;
use serde_json::Value;

use crate::protocol::{Answer, Result, field, timed, unknown};
use crate::tensors::{encode, vector};

const END_TIME: f64 = 2.0;

/// What multiplies `x` in the rate of each component: 1 for the first, and the one before for the others.
fn drivers(y: &Tensor) -> Tensor {
    let parts = y.split([y.numel() - 1, 1], 0);
    Tensor::concat(&[&Tensor::new([1.0]), &parts[0]], 0)
}

fn solve(x: &Tensor, steps: usize) -> Tensor {
    let h = END_TIME / steps as f64;
    let (half_step, whole_step) = (x * (h / 2.0), x * h);
    (0..steps).fold(x.zeros_like(), |y, _| {
        // Each stage's rate, times the length of step that it is used for.
        let k1 = &half_step * drivers(&y);
        let k2 = &half_step * drivers(&(&y + &k1));
        let k3 = &whole_step * drivers(&(&y + &k2));
        let k4 = &half_step * drivers(&(&y + &k3));
        y + (k1 + &k2 + k2 + k3 + k4) * (1.0 / 3.0)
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
