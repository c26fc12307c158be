//! The square of a number, and its derivative.

use gradtape::scalar::{Float, derivative};
use serde_json::Value;

use crate::protocol::{Answer, Result, plain, timed, unknown};

fn square<T: Float>(x: T) -> T {
    x * x
}

pub fn evaluate(function: &str, input: &Value) -> Result<Answer> {
    let x = input.as_f64().ok_or("the input is not a number")?;
    match function {
        "square" => timed(input, || square(x), plain),
        "double" => timed(input, || derivative(x, square), plain),
        _ => unknown(function),
    }
}
