//! A Newton step for k-means, by forward mode over reverse mode on traced tensors.

use gradtape::prelude::*;
use serde_json::Value;

use crate::protocol::{Answer, Result, field, timed, unknown};
use crate::tensors::{encode, matrix};

fn cost(points: &Tensor, centroids: &Tensor) -> Tensor {
    // A squared distance, less the point's own squared length, which is the same for every centroid.
    let nearest = points.linear(centroids * -2.0, centroids.square().sum(1)).argmin(1);
    (centroids.take(nearest, 0) - points).square().sum(..)
}

/// The Hessian is diagonal, so its product with ones is that diagonal.
fn newton_step(points: &Tensor, centroids: &Tensor) -> gradtape::Result<Tensor> {
    let (gradient, diagonal) = jvp(centroids, centroids.ones_like(), |at| grad(at, |at| cost(points, at)))?;
    Ok(gradient / diagonal)
}

pub fn evaluate(name: &str, input: &Value) -> Result<Answer> {
    let (points, centroids) = (matrix(field!(input, "points"))?, matrix(field!(input, "centroids"))?);
    let cost = function(|[points, centroids]| cost(points, centroids));
    let step = function(|[points, centroids]| newton_step(points, centroids));
    match name {
        "cost" => timed(input, || cost.call([&points, &centroids]), encode),
        "dir" => timed(input, || step.call([&points, &centroids]), encode),
        _ => unknown(name),
    }
}
