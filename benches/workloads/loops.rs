//! Long loops over tiny f64 tensors. `peers/time_loops.py` defines them, and `tests/workloads` holds them to it.

use gradtape::Result;
use gradtape::function::{scan, while_loop};
use gradtape::prelude::*;

use super::data::Data;
use super::models::{Builder, Workload};

pub const LOOPS: [(&str, Builder); 4] =
    [("leapfrog", leapfrog), ("kalman", kalman), ("predator", predator), ("kepler", kepler)];

/// What a scan with nothing to go through takes its length from.
fn steps(count: usize) -> Tensor {
    Tensor::zeros([count], DType::U8)
}

fn leapfrog(data: &Data) -> Workload {
    let effects = Tensor::new([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]);
    let errors = Tensor::new([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]);
    let log_density = move |q: &Tensor| {
        let (mean, spread, z) = (q.at(0), q.at(1).exp(), q.at(2..));
        let prior = -0.5 * (&mean / 5).square() - (&spread / 5).square().log1p() + q.at(1) - 0.5 * (&z * &z).sum(..);
        prior - 0.5 * ((&effects - mean - spread * z) / &errors).square().sum(..)
    };
    let count = data.scaled(10_000);
    Workload::of(vec![Tensor::linspace(-1.0, 1.0, 10, DType::F64), Tensor::ones([10], DType::F64)], move |inputs| {
        let step = |state: Vec<Tensor>, _| {
            let momentum = &state[1] + 0.01 * grad(&state[0], &log_density)?;
            Ok((vec![&state[0] + 0.01 * &momentum, momentum], ()))
        };
        Ok(scan(inputs.to_vec(), steps(count), step)?.0)
    })
}

fn kalman(data: &Data) -> Workload {
    fn loss(logs: &Tensor, observations: &Tensor) -> Result<Tensor> {
        let (motion, see) = (Tensor::new([[1.0, 1.0], [0.0, 1.0]]), Tensor::new([1.0, 0.0]));
        let step = |(mean, spread): (Tensor, Tensor), y: Tensor| {
            let mean = motion.matmul(mean);
            let spread = motion.matmul(spread).matmul(motion.t()) + logs.at(..2).exp().diag_embed(0);
            let seen = spread.matmul(&see);
            let (variance, error) = (see.matmul(&seen) + logs.at(2).exp(), y - see.matmul(&mean));
            let gain = &seen / &variance;
            let next = (mean + &gain * &error, spread - gain.unsqueeze(1) * seen);
            (next, &error * &error / &variance + variance.log())
        };
        let start = (Tensor::zeros([2], DType::F64), Tensor::eye(2, DType::F64));
        Ok(scan(start, observations.clone(), step)?.1.sum(..))
    }
    let observations = Tensor::arange(0, data.scaled(1000) as i64, 1, DType::F64).sin();
    Workload::of(vec![Tensor::new([-1.0, -2.0, 0.0]), observations], |inputs| {
        Ok(vec![grad(&inputs[0], |logs| loss(logs, &inputs[1]))?])
    })
}

fn predator(data: &Data) -> Workload {
    let count = data.scaled(1000);
    let loss = move |rates: &Tensor| {
        let slope = |y: &Tensor| {
            let prey = y.at(0) * (rates.at(0) - rates.at(1) * y.at(1));
            Tensor::stack(&[prey, y.at(1) * (rates.at(3) * y.at(0) - rates.at(2))], 0)
        };
        let step = |y: Tensor, _| {
            let k1 = slope(&y);
            let k2 = slope(&(&y + 0.005 * &k1));
            let k3 = slope(&(&y + 0.005 * &k2));
            let y = &y + 0.01 / 6.0 * (k1 + 2.0 * k2 + 2.0 * &k3 + slope(&(&y + 0.01 * &k3)));
            (y.clone(), (y - 2).square().sum(..))
        };
        scan(Tensor::ones([2], DType::F64), steps(count), step).map(|(_, misses)| misses.mean(..))
    };
    Workload::of(vec![Tensor::new([1.3, 0.9, 2.8, 1.1])], move |inputs| Ok(vec![grad(&inputs[0], loss)?]))
}

fn kepler(data: &Data) -> Workload {
    fn anomaly(mean: &Tensor) -> Result<Tensor> {
        let miss = |e: &Tensor| e - 0.5 * e.sin() - mean;
        while_loop(mean.clone(), |e| miss(e).abs().gt(1e-12), |e| &e - miss(&e) / (1.0 - 0.5 * e.cos()))
    }
    Workload::of(vec![Tensor::linspace(-2.0, 2.0, data.scaled(10_000), DType::F64)], |inputs| {
        Ok(vec![vmap(inputs[0].clone(), |mean| jvp(&mean, mean.ones_like(), anomaly).map(|(_, slope)| slope))?])
    })
}
