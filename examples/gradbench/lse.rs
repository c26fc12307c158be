//! The logarithm of a sum of exponentials, from its primitive steps, on traced tensors.

use gradtape::prelude::*;
use serde_json::Value;

use crate::protocol::{Answer, Result, field, timed, unknown};
use crate::tensors::{encode, vector};

fn log_sum_exp(x: &Tensor) -> Tensor {
    let largest = x.max(..);
    (x - &largest).exp().sum(..).log() + largest
}

pub fn evaluate(name: &str, input: &Value) -> Result<Answer> {
    let x = vector(field!(input, "x"))?;
    let (primal, gradient) = (function(|[x]| log_sum_exp(x)), function(|[x]| grad(x, log_sum_exp)));
    match name {
        "primal" => timed(input, || primal.call([&x]), encode),
        "gradient" => timed(input, || gradient.call([&x]), encode),
        _ => unknown(name),
    }
}
