//! Draws that take a number of tries. Each loops until every element has had one accepted, so it can be traced.

use crate::eager::no_grad;
use crate::error::OrPanic;
use crate::function::while_loop;
use crate::ops::incomplete::gamma::log_kernel;
use crate::ops::incomplete::{LOG_GAMMA_DRAW, exp_excess};
use crate::ops::operand::run_binary;
use crate::state::Rng;
use crate::tensor::{DType, Tensor};

/// From this rate on, Poisson counts are drawn by rejection.
const HIGH_RATE: f64 = 10.0;
/// No uniform draw can fall on a count that is less likely than this.
const NEGLIGIBLE: f64 = 1e-18;

/// In (0, 1], so that it has a logarithm.
fn uniform(like: &Tensor, rng: &Rng) -> Tensor {
    1.0 - rng.uniform(like.shape(), DType::F64).placed_like(like)
}

/// Fills each element that `is_open` with its first candidate that is accepted. `propose` gives both.
fn by_rejection(values: Tensor, is_open: Tensor, propose: &dyn Fn() -> (Tensor, Tensor)) -> Tensor {
    let step = |(values, is_open): (Tensor, Tensor)| {
        let (candidates, is_accepted) = propose();
        (is_open.select(candidates, values), is_open.logical_and(is_accepted.logical_not()))
    };
    while_loop((values, is_open), |(_, is_open)| is_open.any(..), step).or_panic().0
}

/// The logarithm of a gamma variable for each f64 concentration, which cannot underflow however small that is.
///
/// It is Marsaglia and Tsang's method for a concentration that is higher by 1, brought back by a uniform draw.
pub(super) fn log_gamma_draws(concentration: &Tensor, rng: &Rng) -> Tensor {
    let logs = no_grad(|| {
        let a = concentration.stop_gradient();
        let centre = &a + 2.0 / 3.0;
        let raised = by_rejection(a.zeros_like(), a.gt(0.0), &|| {
            let normal = rng.normal(a.shape(), DType::F64).placed_like(&a);
            let log_ratio = (&normal * (&centre * 9.0).rsqrt()).maximum(f64::EPSILON - 1.0).log1p() * 3.0;
            let is_accepted = uniform(&a, rng).log().le(normal.square() * 0.5 - &centre * exp_excess(&log_ratio));
            (log_ratio, is_accepted)
        });
        centre.log() + raised + uniform(&a, rng).log() / a.maximum(1e-300)
    });
    run_binary(&LOG_GAMMA_DRAW, logs.stop_gradient(), concentration)
}

/// A Poisson count for each f64 rate.
pub(super) fn poisson_draws(rate: &Tensor, rng: &Rng) -> Tensor {
    let rate = rate.stop_gradient();
    no_grad(|| {
        let is_high = rate.ge(HIGH_RATE);
        let low_counts = by_inversion(&is_high.select(0.0, &rate), rng);
        let rate = rate.maximum(HIGH_RATE);
        // Hörmann's transformed rejection, with the constants that he fitted.
        let width = rate.sqrt() * 2.53 + 0.931;
        let (tails, height) = (&width * 0.02483 - 0.059, 1.1328 / (&width - 3.4) + 1.1239);
        by_rejection(low_counts, is_high, &|| {
            let place = uniform(&rate, rng) - 0.5;
            let margin = (0.5 - place.abs()).maximum(f64::EPSILON);
            let count = ((&tails * 2.0 / &margin + &width) * place + &rate + 0.43).floor();
            let hat = uniform(&rate, rng) * &height / (&tails / margin.square() + &width);
            let is_under = (hat * &rate).log().le(log_kernel(&(count.abs() + 1.0), &rate));
            let is_accepted = count.ge(0.0).logical_and(is_under);
            (count, is_accepted)
        })
    })
}

/// Takes the probability of each count in turn from a uniform draw, until that is used up.
fn by_inversion(rate: &Tensor, rng: &Rng) -> Tensor {
    let first = (-rate).exp();
    let goes_on = |[_, term, left]: &[Tensor; 3]| left.gt(0.0).logical_and(term.gt(NEGLIGIBLE));
    let step = |state: [Tensor; 3]| {
        let count = &state[0] + goes_on(&state).cast(DType::F64);
        let term = goes_on(&state).select(&state[1] * rate / count.maximum(1.0), 0.0);
        [count, term.clone(), &state[2] - term]
    };
    let start = [rate.zeros_like(), first.clone(), uniform(rate, rng) - first];
    let [counts, ..] = while_loop(start, |state| goes_on(state).any(..), step).or_panic();
    counts
}
