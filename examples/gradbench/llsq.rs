//! How well a polynomial fits the sign function, on eager tensors.

use gradtape::prelude::*;
use serde_json::Value;

use crate::protocol::{Answer, Result, field, timed, unknown};
use crate::tensors::{encode, vector};

fn misfit(coefficients: &Tensor, count: usize) -> Tensor {
    let t = Tensor::arange(0, count as i64, 1, DType::F64) * 2.0 / (count as f64 - 1.0) - 1.0;
    let powers = t.broadcast_to([coefficients.numel() - 1, count]).cumprod(0);
    (t.sign() - coefficients.at(0) - coefficients.at(1..).matmul(powers)).square().sum(..) / 2.0
}

pub fn evaluate(function: &str, input: &Value) -> Result<Answer> {
    let (x, count) = (vector(field!(input, "x"))?, field!(input, "n"));
    match function {
        "primal" => timed(input, || Ok(misfit(&x, count)), encode),
        "gradient" => timed(input, || grad(&x, |x| misfit(x, count)), encode),
        _ => unknown(function),
    }
}
