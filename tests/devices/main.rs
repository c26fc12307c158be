//! Devices, through the public API. Tests run side by side, so each has a type of device to itself.

mod byte_device;
mod collectives;
mod custom;
mod failures;
mod library;
mod parallel;
mod placement;
mod plug_ins;
mod programs;
mod replicas;
mod scopes;
mod shipped;

use std::panic::{UnwindSafe, catch_unwind};

use gradtape::optim::{Adam, Optimizer};
use gradtape::prelude::*;

fn panic_message<T>(body: impl FnOnce() -> T + UnwindSafe) -> String {
    let Err(payload) = catch_unwind(body) else { panic!("it did not panic") };
    payload.downcast_ref::<String>().cloned().unwrap_or_else(|| payload.downcast_ref::<&str>().unwrap().to_string())
}

#[track_caller]
fn assert_mentions(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}

struct Mlp {
    weights: Vec<Variable>,
    biases: Vec<Variable>,
}
module!(Mlp { weights, biases });

impl Mlp {
    fn new(sizes: &[usize]) -> Self {
        let rng = Rng::new(1);
        let weight = |pair: &[usize]| Variable::new(rng.normal([pair[1], pair[0]], DType::F32) * 0.3);
        let bias = |&size: &usize| Variable::new(Tensor::zeros([size], DType::F32));
        Self { weights: sizes.windows(2).map(weight).collect(), biases: sizes[1..].iter().map(bias).collect() }
    }

    fn loss(&self, x: &Tensor, labels: &Tensor) -> Tensor {
        let logits = self
            .weights
            .iter()
            .zip(&self.biases)
            .enumerate()
            .fold(x.clone(), |x, (depth, (w, b))| if depth == 0 { x } else { x.tanh() }.linear(w, b));
        logits.cross_entropy(labels)
    }

    /// The loss before each step.
    fn fit(&self, x: &Tensor, labels: &Tensor, steps: usize) -> Vec<Tensor> {
        let optimizer = Adam::new(self, 0.02);
        let step = |_| {
            let tape = GradientTape::new();
            let loss = self.loss(x, labels);
            optimizer.step(&tape.gradient(&loss, self).unwrap());
            loss
        };
        (0..steps).map(step).collect()
    }
}

/// Twelve examples of six features, in three classes.
fn examples() -> (Tensor, Tensor) {
    (Rng::new(2).normal([12, 6], DType::F32), Tensor::from((0..12).map(|row| row % 3).collect::<Vec<i64>>()))
}
