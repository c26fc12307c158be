//! Tensors from and to nested lists.

use gradtape::Tensor;
use serde_json::Value;

use crate::protocol::Result;

pub fn vector(values: Vec<f64>) -> Result<Tensor> {
    let len = values.len();
    Ok(Tensor::from_vec(values, [len])?)
}

pub fn matrix(rows: Vec<Vec<f64>>) -> Result<Tensor> {
    let width = rows.first().map_or(0, Vec::len);
    if rows.iter().any(|row| row.len() != width) {
        return Err("a matrix has rows of different lengths".into());
    }
    Ok(Tensor::from_vec(rows.concat(), [rows.len(), width])?)
}

pub fn nested(tensor: &Tensor) -> Value {
    match tensor.shape() {
        [] => tensor.item::<f64>().into(),
        [_] => tensor.to_vec::<f64>().into(),
        _ => tensor.unstack(0).iter().map(nested).collect(),
    }
}

pub fn encode(result: gradtape::Result<Tensor>) -> Result<Value> {
    Ok(nested(&result?))
}
