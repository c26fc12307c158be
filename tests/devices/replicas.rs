//! What training must do on every kind of replica group. The MPI tests run this file too.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gradtape::data::{Loader, TensorDataset};
use gradtape::device::{Device, ReplicaGroup};
use gradtape::nn::BatchNorm;
use gradtape::optim::{Adam, Sgd};
use gradtape::prelude::*;
use gradtape::train::{Loss, Trainer, accuracy};
use gradtape::{CrossEntropyOptions, Reduction};

pub struct Model {
    hidden: Variable,
    bias: Variable,
    head: Variable,
}
module!(Model { hidden, bias, head });

impl Model {
    pub fn new(seed: u64) -> Self {
        let rng = Rng::new(seed);
        let weight = |shape: &[usize]| Variable::new(rng.normal(shape, DType::F64) * 0.5);
        Self { hidden: weight(&[8, 5]), bias: weight(&[8]), head: weight(&[3, 8]) }
    }

    pub fn loss(&self, [x, labels]: &[Tensor; 2]) -> Loss {
        let logits = x.linear(&self.hidden, &self.bias).tanh().linear(&self.head, None);
        Loss::new(logits.cross_entropy(labels)).metric("accuracy", accuracy(&logits, labels))
    }
}

pub fn values(module: &dyn Module) -> Vec<Tensor> {
    module.named_variables().iter().map(|(_, variable)| variable.read()).collect()
}

pub fn data(examples: usize, batch: usize) -> Loader<2> {
    let x = Rng::new(7).normal([examples, 5], DType::F64);
    let labels = x.narrow(1, 0, 3).argmax(1);
    Loader::new(TensorDataset::new([x, labels]).unwrap(), batch).shuffle(1)
}

pub fn check(group: &ReplicaGroup) {
    // Last batches of 7 rows, which no group divides, and of 1, which leaves replicas idle; then every batch uneven.
    for (examples, batch) in [(43, 12), (25, 12), (33, 11)] {
        gives_the_weights_of_one_process(group, &data(examples, batch));
    }
    one_bad_shard_stops_every_replica(group);
    replicas_draw_apart_and_share_their_buffers(group);
    one_process_can_stop_all(group);
    shards_count_as_their_losses_say(group);
    a_tape_within_the_loss_sees_only_its_replica(group);
    what_the_model_changes_is_kept_in_step(group);
}

fn gives_the_weights_of_one_process(group: &ReplicaGroup, data: &Loader<2>) {
    let fit = |group: Option<&ReplicaGroup>| {
        // Only the first process's weights may matter.
        let model = Model::new(group.map_or(0, |group| group.rank() as u64));
        let optimizer = Adam::new(&model, 0.05);
        let trainer = Trainer::new(&model, &optimizer, |batch, _| model.loss(batch));
        let trainer = trainer.steps(20).validate(data).clip_norm(0.5).progress(false);
        let history = group.into_iter().fold(trainer, Trainer::replicas).fit(data).unwrap();
        ([values(&model), values(&optimizer)].concat(), history)
    };
    let ((state, history), (expected_state, expected_history)) = (fit(Some(group)), fit(None));
    for (value, expected) in state.iter().zip(&expected_state) {
        assert_eq!(value.device(), Device::cpu(0));
        approx::assert_abs_diff_eq!(value, expected, epsilon = 1e-10);
    }
    assert_eq!((history.len(), history.last().unwrap().steps), (expected_history.len(), 20));
    for (epoch, expected) in history.iter().zip(&expected_history) {
        let validation = |report: &gradtape::train::EpochReport| report.validation.as_ref().unwrap()["accuracy"];
        approx::assert_abs_diff_eq!(epoch.train["loss"], expected.train["loss"], epsilon = 1e-10);
        approx::assert_abs_diff_eq!(validation(epoch), validation(expected), epsilon = 1e-10);
    }
}

fn one_bad_shard_stops_every_replica(group: &ReplicaGroup) {
    // The second batch's last row, which falls to the last replica, has no logarithm.
    let x = Tensor::ones([12, 5], DType::F64).with_slice((11, ..), -1.0);
    let data = Loader::new(TensorDataset::new([x, Tensor::zeros([12], DType::I64)]).unwrap(), 6);
    let (model, after_first) = (Model::new(0), RefCell::new(Vec::new()));
    let optimizer = Sgd::new(&model, 0.1);
    let error = Trainer::new(&model, &optimizer, |[x, labels], _| model.loss(&[x.log(), labels.clone()]))
        .on_step(|_, _| *after_first.borrow_mut() = values(&model))
        .replicas(group)
        .progress(false)
        .fit(&data)
        .unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);
    assert!(error.message().starts_with("step 2") && error.message().contains("NaN"), "{error}");
    let has_the_row = group.local_replicas().end == group.size();
    assert_eq!(error.message().contains("Log made 5 NaN"), has_the_row, "{error}");
    assert_eq!(values(&model), *after_first.borrow());
    assert_ne!(values(&model), values(&Model::new(0)));
}

fn replicas_draw_apart_and_share_their_buffers(group: &ReplicaGroup) {
    let (norm, draws) = (BatchNorm::new(1), RefCell::new(Vec::new()));
    let optimizer = Sgd::new(&norm, 0.1);
    let rows = Tensor::arange(0, 2 * group.size() + 1, 1, DType::F32).reshape([-1, 1]);
    let data = Loader::new(TensorDataset::new([rows]).unwrap(), 100);
    let loss = |[x]: &[Tensor; 1], mode: Mode| {
        let Mode::Train(rng) = mode else { unreachable!("there is no validation") };
        *draws.borrow_mut() = group.all_gather(&rng.uniform([1], DType::F64)).unwrap().to_vec::<f64>();
        norm.forward(x, mode).mean(..)
    };
    Trainer::new(&norm, &optimizer, loss).replicas(group).progress(false).fit(&data).unwrap();
    let draws = draws.into_inner();
    assert!((1..draws.len()).all(|replica| !draws[..replica].contains(&draws[replica])), "{draws:?}");
    // One update, from the first replica's rows 0, 1 and 2.
    let buffer = |name: &str| norm.named_variables().into_iter().find(|entry| entry.0 == name).unwrap().1.read();
    approx::assert_abs_diff_eq!(buffer("running_mean"), Tensor::new([0.1f32]), epsilon = 1e-6);
    assert_eq!(buffer("num_batches_tracked").item::<i64>(), 1);
}

fn one_process_can_stop_all(group: &ReplicaGroup) {
    let (model, steps) = (Model::new(0), RefCell::new(0));
    let optimizer = Sgd::new(&model, 0.1);
    let trainer = Trainer::new(&model, &optimizer, |batch, _| model.loss(batch)).on_step(|run, _| {
        *steps.borrow_mut() = run.steps();
        if run.steps() == 2 && group.local_replicas().end == group.size() {
            run.stop();
        }
    });
    trainer.steps(9).replicas(group).progress(false).fit(&data(60, 6)).unwrap();
    assert_eq!(steps.into_inner(), 2);
}

fn shards_count_as_their_losses_say(group: &ReplicaGroup) {
    type Objective = fn(&Tensor, &Tensor) -> Loss;
    fn weighted(logits: &Tensor, labels: &Tensor) -> Tensor {
        logits.cross_entropy_with(labels, CrossEntropyOptions::new().weight(&Tensor::new([0.2, 1.0, 5.0])))
    }
    let objectives: [Objective; 7] = [
        |logits, labels| Loss::new(logits.cross_entropy(labels)).metric("size", logits.abs()),
        |logits, labels| Loss::new(weighted(logits, labels)),
        |logits, labels| {
            let plain = recompute(|| logits.cross_entropy(labels));
            Loss::new(&plain + weighted(logits, labels).square() + logits.square().mean(..)).metric("ppl", plain.exp())
        },
        |logits, labels| Loss::new(logits.cross_entropy_with(labels, Reduction::Sum)),
        |logits, _| Loss::new(logits.mse_with(1.0, Reduction::Sum)),
        |logits, _| Loss::sum(logits.square().sum(..)).metric("size", logits.abs()),
        // A mean of each row's own mean.
        |logits, labels| {
            let options = |row: usize| CrossEntropyOptions::new().weight(&Tensor::new([0.2, 1.0, 5.0 + row as f64]));
            let of_row = |row| logits.at(row).cross_entropy_with(labels.at(row).maximum(0), options(row));
            Loss::new((0..logits.shape()[0]).map(of_row).sum::<Tensor>() / logits.shape()[0])
        },
    ];
    // In the first batch, the first shard has no label that counts. The second cannot be shared evenly.
    let labels = Tensor::new([-100i64, -100, -100, 2, 0, 1, 2, -100, 2, 0, 1]);
    let data = Loader::new(TensorDataset::new([Rng::new(7).normal([11, 5], DType::F64), labels]).unwrap(), 6);
    for (index, objective) in objectives.into_iter().enumerate() {
        let fit = |group: Option<&ReplicaGroup>, is_traced: bool| {
            let w = Layer { weight: Variable::new(Rng::new(1).normal([3, 5], DType::F64)) };
            let optimizer = Sgd::new(&w, 0.05);
            let trainer = Trainer::new(&w, &optimizer, |[x, labels], _| objective(&x.linear(&w.weight, None), labels));
            let trainer = group.into_iter().fold(trainer.validate(&data).progress(false), Trainer::replicas);
            let report = if is_traced { trainer.traced() } else { trainer }.fit(&data).unwrap().remove(0);
            let figures = report.train.iter().chain(report.validation.as_ref().unwrap().iter()).map(|it| it.1);
            Tensor::concat(&[w.weight.read().reshape([-1]), Tensor::from(figures.collect::<Vec<_>>())], 0)
        };
        let wanted = fit(None, false);
        // Tracing is slow, so only the loss with every kind of term is traced too.
        for is_traced in [false, true].into_iter().take(1 + usize::from(index == 2)) {
            let got = fit(Some(group), is_traced);
            assert!(approx::abs_diff_eq!(got, wanted, epsilon = 1e-10), "objective {index}: {got} for {wanted}");
        }
    }
}

struct Layer {
    weight: Variable,
}
module!(Layer { weight });

fn a_tape_within_the_loss_sees_only_its_replica(group: &ReplicaGroup) {
    let data = Loader::new(TensorDataset::new([Tensor::ones([6, 1], DType::F64)]).unwrap(), 6);
    for (times, is_traced) in [(Tensor::new([0.5, 2.0]), false), (Tensor::new(0.5), false), (Tensor::new([0.5]), true)]
    {
        let model = Layer { weight: Variable::new(Tensor::new(0.0)) };
        let optimizer = Sgd::new(&model, 0.5);
        let loss = |[x]: &[Tensor; 1], _: Mode| {
            let tape = GradientTape::new();
            tape.watch(&times);
            let slope = tape.gradient(&(&times * &model.weight), &times)?;
            Ok(((slope - 3.0).square() * x).mean(..))
        };
        let trainer = Trainer::new(&model, &optimizer, loss).replicas(group).epochs(2).progress(false);
        if is_traced { trainer.traced() } else { trainer }.fit(&data).unwrap();
        approx::assert_abs_diff_eq!(model.weight.read(), Tensor::new(3.0), epsilon = 1e-12);
    }
}

fn what_the_model_changes_is_kept_in_step(group: &ReplicaGroup) {
    struct Noisy {
        weight: Variable,
        last_mean: Variable,
        rng: Rng,
    }
    module!(Noisy { weight, last_mean, rng });
    let scalar = || Variable::new(Tensor::new(1.0));
    let (model, draws) =
        (Noisy { weight: scalar(), last_mean: scalar().frozen(), rng: Rng::new(3) }, RefCell::new(vec![]));
    let optimizer = Sgd::new(&model, 0.1);
    let data = Loader::new(TensorDataset::new([Tensor::arange(0, 2 * group.size(), 1, DType::F64)]).unwrap(), 100);
    let loss = |[x]: &[Tensor; 1], _: Mode| {
        let draw = model.rng.uniform([1], DType::F64);
        draws.borrow_mut().extend(group.all_gather(&draw).unwrap().to_vec::<f64>());
        model.last_mean.assign(x.mean(..));
        (x * draw * &model.weight).mean(..)
    };
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    let path = format!("mem://in_step_{}.safetensors", RUNS.fetch_add(1, Relaxed));
    let trainer = Trainer::new(&model, &optimizer, loss).replicas(group).validate(&data).checkpoint(&path);
    trainer.epochs(2).progress(false).fit(&data).unwrap();
    let draws = draws.take();
    assert_eq!(draws.len(), 4 * group.size());
    assert!((1..draws.len()).all(|at| !draws[..at].contains(&draws[at])), "{draws:?}");
    assert_eq!(model.last_mean.read(), Tensor::new(0.5));
}
