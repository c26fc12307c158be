//! The log posterior of a mixture of Gaussians, on traced tensors.

use std::f64::consts::{PI, SQRT_2, TAU};

use gradtape::prelude::*;
use gradtape::scalar::Real;
use serde_json::{Value, json};

use crate::protocol::{Answer, Result, field, timed, unknown};
use crate::tensors::{encode, matrix, nested, vector};

/// The prior on the precision matrices.
struct Wishart {
    extra_freedom: f64,
    precision: f64,
}

/// Triangular matrices from their diagonals and, column by column, what lies below.
fn lower_triangles(diagonals: &Tensor, below: &Tensor) -> Tensor {
    let (count, size) = (diagonals.shape()[0], diagonals.shape()[1]);
    let entries = Tensor::concat(&[&Tensor::zeros([count, 1], DType::F64), diagonals, below], 1);
    let mut places = vec![0; size * size];
    let diagonal = (0..size).map(|i| (i, i));
    let rest = (0..size).flat_map(|column| (column + 1..size).map(move |row| (row, column)));
    for (place, (row, column)) in (1i64..).zip(diagonal.chain(rest)) {
        places[row * size + column] = place;
    }
    entries.take(Tensor::from_vec(places, [size, size]).expect("the shape fits"), 1)
}

impl Wishart {
    fn log_density(&self, factors: &Tensor, log_diagonals: &Tensor) -> Tensor {
        let (count, size) = (factors.shape()[0] as f64, factors.shape()[1]);
        let (dimension, freedom) = (size as f64, size as f64 + self.extra_freedom + 1.0);
        let log_gamma = dimension * (dimension - 1.0) / 4.0 * PI.ln()
            + (0..size).map(|i| ((freedom - i as f64) / 2.0).lgamma()).sum::<f64>();
        count * (freedom * dimension * (self.precision / SQRT_2).ln() - log_gamma)
            - self.precision.powi(2) / 2.0 * factors.square().sum(..)
            + self.extra_freedom * log_diagonals.sum(..)
    }
}

fn log_posterior(x: &Tensor, [alpha, mu, q, l]: [&Tensor; 4], prior: &Wishart) -> Tensor {
    let (count, dimension) = (x.shape()[0], x.shape()[1]);
    let factors = lower_triangles(&q.exp(), l);
    // Q (x - μ), for every point and component.
    let whitened = x.linear(factors.flatten(..2), -factors.matmul(mu.unsqueeze(-1)).flatten(..));
    let scores = alpha + q.sum(1) - 0.5 * whitened.reshape((count, -1, dimension)).square().sum(-1);
    let normaliser = alpha.logsumexp(..) + dimension as f64 / 2.0 * TAU.ln();
    scores.logsumexp(1).sum(..) - count as f64 * normaliser + prior.log_density(&factors, q)
}

pub fn evaluate(name: &str, input: &Value) -> Result<Answer> {
    let prior = Wishart { extra_freedom: field!(input, "m"), precision: field!(input, "gamma") };
    let (x, alpha) = (matrix(field!(input, "x"))?, vector(field!(input, "alpha"))?);
    let (mu, q, l) = (matrix(field!(input, "mu"))?, matrix(field!(input, "q"))?, matrix(field!(input, "l"))?);
    let objective = function(|[x, alpha, mu, q, l]| log_posterior(x, [alpha, mu, q, l], &prior));
    let gradient = function(|[x, alpha, mu, q, l]| grad([alpha, mu, q, l], |it| log_posterior(x, it, &prior)));
    let named = |gradients: gradtape::Result<[Tensor; 4]>| {
        let [alpha, mu, q, l] = gradients?.each_ref().map(nested);
        Ok(json!({"alpha": alpha, "mu": mu, "q": q, "l": l}))
    };
    match name {
        "objective" => timed(input, || objective.call([&x, &alpha, &mu, &q, &l]), encode),
        "jacobian" => timed(input, || gradient.call([&x, &alpha, &mu, &q, &l]), named),
        _ => unknown(name),
    }
}
