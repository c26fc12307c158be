//! Samples the eight schools model by Hamiltonian Monte Carlo, with gradients from reverse mode on scalars.
//!
//! Each school has measured the effect of coaching, with a standard error. The true effects are θ = μ + τ η, where η is
//! standard normal, μ is normal with scale 5, and τ is half-Cauchy with scale 5.

use gradtape::scalar::{Real, value_and_grad};
use gradtape::{DType, Rng};

const EFFECTS: [f64; 8] = [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0];
const ERRORS: [f64; 8] = [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0];
const PRIOR_SCALE: f64 = 5.0;

/// The sampler moves in μ over its prior scale, log τ, and each η.
const DIMENSIONS: usize = 10;
const CHAINS: usize = 4;
const WARM_UP: usize = 1000;
const DRAWS: usize = 5000;
/// Draws in a batch. Batches are long enough to count as independent.
const BATCH: usize = 100;
const MOST_LEAPS: f64 = 20.0;
const TARGET_ACCEPTANCE: f64 = 0.9;

/// μ, τ, and each θ.
fn parameters<T: Real>(position: &[T]) -> [T; DIMENSIONS] {
    let (mu, tau) = (position[0] * PRIOR_SCALE, position[1].exp());
    std::array::from_fn(|i| match i {
        0 => mu,
        1 => tau,
        _ => mu + tau * position[i],
    })
}

/// Up to a constant. The term log τ is for the change of variable.
fn log_density<T: Real>(position: &[T]) -> T {
    let [_, tau, theta @ ..] = parameters(position);
    let mut squares = position[0].square();
    for school in 0..8 {
        squares += position[2 + school].square() + ((theta[school] - EFFECTS[school]) / ERRORS[school]).square();
    }
    position[1] - (tau / PRIOR_SCALE).square().ln_1p() - squares / 2.0
}

#[derive(Clone)]
struct Point {
    position: Vec<f64>,
    log_density: f64,
    gradient: Vec<f64>,
}

impl Point {
    fn at(position: Vec<f64>) -> Self {
        let (log_density, gradient) = value_and_grad(&position, log_density);
        Self { position, log_density, gradient }
    }

    fn energy(&self, momentum: &[f64]) -> f64 {
        momentum.iter().map(|p| p * p / 2.0).sum::<f64>() - self.log_density
    }
}

fn advance(values: &mut [f64], rates: &[f64], time: f64) {
    values.iter_mut().zip(rates).for_each(|(value, rate)| *value += rate * time);
}

/// Follows a trajectory by the leapfrog method, and perhaps moves to its end. Returns the chance that it did.
fn transition(point: &mut Point, step: f64, rng: &Rng) -> f64 {
    let uniform = || rng.uniform([], DType::F64).item::<f64>();
    let mut momentum = rng.normal([DIMENSIONS], DType::F64).to_vec();
    let (mut end, energy) = (point.clone(), point.energy(&momentum));
    // A length that varies cannot resonate with the target.
    for _ in 0..=(uniform() * MOST_LEAPS) as usize {
        advance(&mut momentum, &end.gradient, step / 2.0);
        advance(&mut end.position, &momentum, step);
        end = Point::at(end.position);
        advance(&mut momentum, &end.gradient, step / 2.0);
    }
    let ratio = (energy - end.energy(&momentum)).exp();
    let chance = if ratio.is_nan() { 0.0 } else { ratio.min(1.0) };
    if uniform() < chance {
        *point = end;
    }
    chance
}

fn chain(rng: &Rng) -> Vec<[f64; DIMENSIONS]> {
    let (mut point, mut step) = (Point::at(rng.normal([DIMENSIONS], DType::F64).to_vec()), 0.1);
    for round in 1..=WARM_UP {
        let excess = transition(&mut point, step, rng) - TARGET_ACCEPTANCE;
        step *= (excess / (round as f64).sqrt()).exp();
    }
    let draw = |_| {
        transition(&mut point, step, rng);
        parameters(&point.position)
    };
    (0..DRAWS).map(draw).collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn variance(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).square()).sum::<f64>() / (values.len() - 1) as f64
}

fn main() {
    let rng = Rng::new(0);
    let draws: Vec<_> = (0..CHAINS).flat_map(|_| chain(&rng.split())).collect();
    println!("{CHAINS} chains of {DRAWS} draws. `error` is the Monte Carlo standard error of the mean.\n");
    println!("{:8} {:>7} {:>7} {:>7} {:>16}", "", "mean", "error", "sd", "effective draws");
    let names = ["mu".into(), "tau".into()].into_iter().chain((1..=8).map(|school| format!("theta[{school}]")));
    for (index, name) in names.enumerate() {
        let values: Vec<_> = draws.iter().map(|draw| draw[index]).collect();
        let batches: Vec<_> = values.chunks(BATCH).map(mean).collect();
        let (error, deviation) = ((variance(&batches) / batches.len() as f64).sqrt(), variance(&values).sqrt());
        println!("{name:8} {:7.3} {error:7.3} {deviation:7.3} {:16.0}", mean(&values), (deviation / error).square());
    }
}
