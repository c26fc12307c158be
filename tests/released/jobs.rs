//! Small training jobs, each with every kind of state. The released version runs this file too.

use gradtape::Result;
use gradtape::data::{Loader, TensorDataset};
use gradtape::nn::{BatchNorm, Dropout, Linear, Sequential};
use gradtape::optim::{Adam, AdamW, Group, Lbfgs, Optimizer, RmsProp, Schedule, Sgd};
use gradtape::prelude::*;
use gradtape::train::{Autosave, Checkpoint, EarlyStopping, Loss, Trainer, accuracy};

use crate::outcome::Named;

pub const JOBS: [&str; 9] =
    ["sgd", "nesterov", "adam", "adamw", "rmsprop", "best_epoch", "trainable_only", "bf16", "lbfgs"];

/// How much of a job to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Leg {
    /// From the start to the middle of the second epoch.
    First,
    /// From the checkpoint to the end, starting with other weights.
    Rest,
    Whole,
}

/// Runs a job with its checkpoint at `path`, and gives the weights and losses that it reaches.
pub fn run(job: &str, path: &str, leg: Leg) -> Result<Named> {
    let rng = Rng::new(u64::from(leg == Leg::Rest));
    // A frozen layer is not in its checkpoint. A bias before the norm would move by rounding errors alone.
    let first = Linear::new(3, 4, &if job == "trainable_only" { Rng::new(7) } else { rng.clone() }).without_bias();
    let hidden = Sequential::new().layer(first).layer(BatchNorm::new(4)).function(Tensor::tanh);
    let mut model = hidden.layer(Dropout::new(0.2)).layer(Linear::new(4, 3, &rng));
    match job {
        "trainable_only" => _ = model.freeze("0.*")?,
        "bf16" => model = model.into_dtype(DType::BF16),
        _ => {}
    }
    let cosine = Schedule::cosine(20, 0.1).after_warm_up(3);
    let biases = |name: &str, _: &Variable| name.ends_with("bias");
    match job {
        "sgd" => train(job, &model, &Sgd::new(&model, 0.2), path, leg),
        "nesterov" => {
            let optimizer = Sgd::new(&model, 0.1).nesterov(0.9).weight_decay(0.01).schedule(Schedule::step(4, 0.5));
            train(job, &model, &optimizer, path, leg)
        }
        "adamw" => {
            let optimizer = AdamW::new(&model, 0.05).group(biases, Group::new().weight_decay(0.0).rate_factor(2.0));
            train(job, &model, &optimizer, path, leg)
        }
        "rmsprop" => train(job, &model, &RmsProp::new(&model, 0.01).momentum(0.5), path, leg),
        "lbfgs" => descend(&model, path, leg),
        _ => train(job, &model, &Adam::new(&model, 0.05).schedule(cosine), path, leg),
    }
}

fn examples() -> [Tensor; 2] {
    let points = Rng::new(100).uniform([29, 3], DType::F32) * 2.0 - 1.0;
    [points.clone(), points.argmax(1)]
}

fn train(job: &str, model: &Sequential, optimizer: &impl Optimizer, path: &str, leg: Leg) -> Result<Named> {
    let dtype = if job == "bf16" { DType::BF16 } else { DType::F32 };
    let jitter = |[x, labels]: [Tensor; 2], rng: &Rng| [rng.uniform(x.shape(), DType::F32) * 0.1 + x, labels];
    let data = Loader::new(TensorDataset::new(examples())?, 8).shuffle(1).map(jitter);
    let (average, mut steps_taken) = (model.deep_copy(), 0);
    let mut trainer = Trainer::new(model, optimizer, |[x, labels], mode| {
        let logits = model.forward(&x.cast(dtype), mode).cast(DType::F32);
        Loss::new(logits.cross_entropy(labels)).metric("accuracy", accuracy(&logits, labels))
    });
    trainer = match job {
        "adamw" => trainer.traced().clip_norm(0.5),
        // The worst epoch counts as the best, so that the weights to restore are those in the checkpoint.
        "best_epoch" => trainer.early_stopping(EarlyStopping::new(5).maximize("loss").restore_best(true)),
        _ => trainer,
    };
    let autosave = Autosave::new(path).trainable_only(job == "trainable_only");
    let trainer =
        trainer.validate(&data).progress(false).epochs(3).checkpoint(autosave).with_state("average", &average);
    let history = trainer
        .on_step(|run, _| {
            steps_taken += 1;
            average.blend_toward(model, 0.25);
            if leg == Leg::First && run.steps() == 6 {
                run.stop();
            }
        })
        .fit(&data)?;
    assert_eq!(steps_taken, if leg == Leg::Whole { 12 } else { 6 }, "the steps of {job}");
    let losses = history.iter().flat_map(|epoch| [epoch.train["loss"], epoch.validation.as_ref().unwrap()["loss"]]);
    let mut reached = values("model", model);
    reached.extend(values("average", &average));
    reached.insert("losses".into(), Tensor::from(losses.collect::<Vec<_>>()));
    Ok(reached)
}

/// L-BFGS takes a closure, so it has a loop and a checkpoint of its own.
fn descend(model: &Sequential, path: &str, leg: Leg) -> Result<Named> {
    let model = model.clone().into_dtype(DType::F64);
    let (optimizer, [x, labels]) = (Lbfgs::new(&model).history(3).max_iterations(4), examples());
    let checkpoint = Checkpoint::new(&model).with("optimizer", &optimizer);
    if leg == Leg::Rest {
        assert_eq!(checkpoint.load(path)?["step"], "1");
    }
    for _ in 0..if leg == Leg::Whole { 2 } else { 1 } {
        optimizer.step(|| model.forward(&x.cast(DType::F64), Mode::Eval).cross_entropy(&labels))?;
    }
    checkpoint.note("step", 1).save(path)?;
    Ok(values("model", &model))
}

fn values(prefix: &str, model: &Sequential) -> Named {
    model.named_variables().into_iter().map(|(name, it)| (format!("{prefix}.{name}"), it.read())).collect()
}
