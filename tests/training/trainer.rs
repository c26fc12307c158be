//! The training loop.

use std::cell::Cell;

use approx::assert_relative_eq;
use gradtape::Error;
use gradtape::data::{Loader, TensorDataset};
use gradtape::nn::Linear;
use gradtape::optim::{Optimizer, Sgd, clip_by_global_norm, clip_by_value};
use gradtape::prelude::*;
use gradtape::train::{Callback, EarlyStopping, EpochReport, Loss, Run, StepReport, Trainer};

use crate::job::Job;
use crate::{assert_says, values};

#[test]
fn it_takes_the_steps_of_a_loop_written_by_hand() {
    let (job, by_hand) = (Job::new(0), Job::new(0));
    let history = job.trainer().seed(9).clip_norm(0.5).epochs(8).fit(&job.data).unwrap();

    let rng = Rng::new(9).split();
    for batch in (0..8).flat_map(|epoch| by_hand.data.epoch(epoch)) {
        let ([x, labels], tape) = (batch.unwrap(), GradientTape::new());
        let loss = by_hand.model.forward(&x, Mode::Train(&rng)).cross_entropy(labels);
        by_hand.optimizer.step(&clip_by_global_norm(tape.gradient(&loss, &by_hand.model).unwrap(), 0.5));
    }
    assert_eq!(job.state(), by_hand.state());
    assert_eq!((history[7].epoch, history[7].steps), (8, 32));
    assert_eq!(history[7].validation, Some(job.trainer().evaluate(&job.data).unwrap()));
    assert!(history[7].validation.as_ref().unwrap()["accuracy"] > 0.8, "{}", history[7]);
}

/// A line through the origin that starts with slope 0, and the numbers from 1 to 5 in batches of two.
fn line() -> (Linear, Sgd, Loader<1>) {
    let model = Linear { weight: Variable::new(Tensor::new([[0.0]])), bias: None };
    let data = TensorDataset::new([Tensor::new([[1.0], [2.0], [3.0], [4.0], [5.0]])]).unwrap();
    (model.clone(), Sgd::new(&model, 1.0), Loader::new(data, 2))
}

#[test]
fn means_are_over_examples_and_not_batches() {
    let (model, optimizer, data) = line();
    let loss = |[x]: &[Tensor; 1], _: Mode| Loss::new(model.forward(x).mean(..) * 0.0 + 1e-5).metric("x", x.clone());
    let history = Trainer::new(&model, &optimizer, loss).validate(&data).fit(&data).unwrap();
    assert_eq!(history[0].to_string(), "epoch 1  loss 1.000e-5  x 3.0000  |  validation loss 1.000e-5  x 3.0000");
}

#[derive(Default)]
struct Diary(Vec<String>);

impl Callback for Diary {
    fn on_start(&mut self, run: &Run) -> gradtape::Result<()> {
        self.0.push(format!("start {}", run.planned_steps()));
        Ok(())
    }

    fn on_step(&mut self, run: &Run, step: &StepReport) -> gradtape::Result<()> {
        self.0.push(format!("step {}: {}", run.steps(), step.gradients["weight"].item::<f64>()));
        Ok(())
    }

    fn on_epoch(&mut self, _: &Run, epoch: &EpochReport) -> gradtape::Result<()> {
        self.0.push(format!("epoch {}", epoch.epoch));
        Ok(())
    }

    fn on_end(&mut self, run: &Run) -> gradtape::Result<()> {
        self.0.push(format!("end {}", run.history().len()));
        Ok(())
    }
}

#[test]
fn callbacks_hear_of_everything_and_can_stop_or_fail() {
    let (model, optimizer, data) = line();
    let trainer = || Trainer::new(&model, &optimizer, |[x], _| model.forward(x).mean(..)).progress(false);
    let (mut cut_short, mut stopped) = (Diary::default(), Diary::default());

    trainer().steps(4).callback(&mut cut_short).fit(&data).unwrap();
    let expected = ["start 4", "step 1: 1.5", "step 2: 3.5", "step 3: 5", "epoch 1", "step 4: 1.5", "epoch 2", "end 2"];
    assert_eq!(cut_short.0, expected);

    trainer().epochs(9).on_step(|run, _| run.stop()).callback(&mut stopped).fit(&data).unwrap();
    assert_eq!(stopped.0, ["start 27", "step 1: 1.5", "end 0"]);
    assert_eq!(trainer().epochs(9).on_epoch(|run, _| run.stop()).fit(&data).unwrap().len(), 1);
    let failed = trainer().on_epoch(|_, _| Err(Error::new(Code::Aborted, "enough"))).fit(&data);
    assert_eq!(failed.unwrap_err().code(), Code::Aborted);
}

#[test]
fn early_stopping_waits_and_can_restore_the_best_weights() {
    // Each epoch lowers the slope by 10, and the score peaks at -20.
    let slope_after = |rule: EarlyStopping| {
        let (model, optimizer, data) = line();
        let score = || -(&model.weight + 20.0).abs();
        let trainer =
            Trainer::new(&model, &optimizer, |[x], _| Loss::new(model.forward(x).mean(..)).metric("score", score()));
        trainer.epochs(9).validate(&data).early_stopping(rule).fit(&data).map(|_| model.weight.read().item::<f64>())
    };
    let rule = || EarlyStopping::new(3).maximize("score");
    assert_eq!(slope_after(rule()), Ok(-50.0));
    assert_eq!(slope_after(rule().restore_best(true)), Ok(-20.0));
    assert_eq!(slope_after(rule().min_delta(15.0)), Ok(-40.0));
    assert_eq!(slope_after(EarlyStopping::new(1)), Ok(-90.0));
    assert_says(slope_after(rule().minimize("scor")).unwrap_err(), &["`scor`", "score"]);
}

#[test]
fn a_step_that_is_not_finite_changes_nothing_and_names_the_op_and_line() {
    type Fault = fn(Tensor) -> Tensor;
    let line = format!("trainer.rs:{}", line!() + 2);
    let faults: [(Fault, [&str; 3]); 2] = [
        (|loss| (-loss).log(), ["`loss` has 1 NaN", "Log", &line]),
        (|loss| (&loss - loss.stop_gradient()).sqrt(), ["gradient of 0.weight", "Sqrt", "backward"]),
    ];
    let unbroken = Job::new(0);
    unbroken.trainer().steps(5).fit(&unbroken.data).unwrap();
    for (fault, expected) in faults {
        let (job, own_rng, faulty) = (Job::new(0), Rng::new(3), Cell::new(false));
        let spoil = |loss| if faulty.get() { fault(loss + own_rng.uniform([], DType::F32)) } else { loss };
        let trainer = job.trainer_with(spoil).with_state("own", &own_rng).map_gradients(|all| clip_by_value(all, 1e9));
        let error = trainer.epochs(3).on_step(|run, _| faulty.set(run.steps() == 5)).fit(&job.data).unwrap_err();
        println!("{error}");
        assert_says(&error, &[&expected[..], &["step 6 (epoch 2, batch 2)"]].concat());
        assert!(!error.message().contains("step.rs"));
        assert_eq!(job.state(), unbroken.state());
        assert_eq!(values(&own_rng), values(&Rng::new(3)));
    }
}

#[test]
fn the_second_run_of_a_failed_step_makes_the_same_draws() {
    let (model, optimizer, data) = line();
    let draws = std::cell::RefCell::new(Vec::new());
    let mut trainer = Trainer::new(&model, &optimizer, |[x], mode| {
        let Mode::Train(rng) = mode else { unreachable!("there is no validation") };
        draws.borrow_mut().push(rng.uniform([], DType::F64));
        model.forward(x).mean(..).log()
    });
    for _ in 0..2 {
        trainer.fit(&data).unwrap_err();
    }
    let first = draws.borrow()[0].clone();
    assert_eq!(*draws.borrow(), vec![first; 4]);
}

#[test]
fn bad_data_is_blamed_and_not_an_op() {
    let (model, optimizer, data) = line();
    let data = data.map(|[x], _| [x.eq(4.0).select(f64::NAN, x)]);
    let error = Trainer::new(&model, &optimizer, |[x], _| model.forward(x).mean(..)).fit(&data).unwrap_err();
    assert_says(error, &["step 2", "`batch[0]` has 1 NaN, the first at index [1, 0]"]);
    assert_relative_eq!(model.weight.read().item::<f64>(), -1.5);
}

#[test]
fn misuse_is_refused_with_the_reason() {
    let (_, _, data) = line();
    let model = Linear::new(1, 1, &Rng::new(0)).into_dtype(DType::F64);
    let optimizer = Sgd::new(&model, 0.1);
    let trainer = |loss: fn(&Linear, &Tensor) -> Loss| {
        let model = &model;
        Trainer::new(model, &optimizer, move |[x], _| loss(model, x)).progress(false)
    };
    let skips_bias = |model: &Linear, x: &Tensor| Loss::new((x * &model.weight).mean(..));
    assert_says(trainer(skips_bias).fit(&data).unwrap_err(), &["bias"]);
    assert_eq!(trainer(skips_bias).allow_unused(true).fit(&data).unwrap().len(), 1);
    assert_says(trainer(|model, x| Loss::new(model.forward(x))).fit(&data).unwrap_err(), &["take its mean"]);
    assert_says(trainer(|_, x| Loss::new(x.mean(..)).metric("loss", x.clone())).fit(&data).unwrap_err(), &["taken"]);
    let empty = Loader::new(TensorDataset::new([Tensor::new([[1.0]])]).unwrap(), 2).drop_last(true);
    assert_says(trainer(skips_bias).fit(&empty).unwrap_err(), &["no training data", "1 examples in 0 batches of 2"]);
    model.freeze("*").unwrap();
    assert_says(trainer(skips_bias).fit(&data).unwrap_err(), &["frozen"]);
}

#[test]
fn accumulated_batches_train_as_one_large_one() {
    let train = |batch_size, adjust: &dyn for<'a> Fn(Trainer<'a, 1>) -> Trainer<'a, 1>| {
        let model = Linear::new(2, 1, &Rng::new(0)).into_dtype(DType::F64);
        let optimizer = Sgd::new(&model, 0.1).momentum(0.5);
        let data = Loader::new(TensorDataset::new([Rng::new(1).normal([17, 2], DType::F64)]).unwrap(), batch_size);
        let loss = |[x]: &[Tensor; 1], _: Mode| Loss::new(model.forward(x).square().mean(..)).metric("x", x.clone());
        let trainer = Trainer::new(&model, &optimizer, loss).epochs(2).clip_norm(0.5).progress(false);
        let last = adjust(trainer).fit(&data.shuffle(0))?.pop().unwrap();
        let figures = Tensor::new([last.steps as f64, last.train["loss"], last.train["x"]]);
        Ok::<_, Error>(Tensor::concat(&[model.weight.read().reshape([2]), figures], 0))
    };
    let group = gradtape::device::ReplicaGroup::parallel(&[0, 1].map(gradtape::device::Device::cpu)).unwrap();
    let whole = train(12, &|trainer| trainer).unwrap();
    assert_relative_eq!(train(4, &|it| it.accumulate(3)).unwrap(), whole, epsilon = 1e-12);
    assert_relative_eq!(train(4, &|it| it.accumulate(3).traced()).unwrap(), whole, epsilon = 1e-12);
    assert_relative_eq!(train(4, &|it| it.accumulate(3).replicas(&group)).unwrap(), whole, epsilon = 1e-12);

    train(4, &|it| it.accumulate(3).steps(3).checkpoint("mem://accumulated")).unwrap();
    let other = train(4, &|it| it.accumulate(2).checkpoint("mem://accumulated"));
    assert_says(other.unwrap_err(), &["3 batches to a step", "2 batches to a step"]);
    assert_eq!(train(4, &|it| it.accumulate(3).checkpoint("mem://accumulated")), train(4, &|it| it.accumulate(3)));
}

#[test]
fn accumulation_counts_labels_and_adds_up_sums() {
    let train = |batch_size, form: &str, adjust: &dyn for<'a> Fn(Trainer<'a, 2>) -> Trainer<'a, 2>| {
        let model = Linear::new(2, 3, &Rng::new(0)).into_dtype(DType::F64);
        let labels = Tensor::new([0, -100, -100, -100, 1, 2, 2, 0, -100, 1, 1]);
        let data = TensorDataset::new([Rng::new(1).normal([11, 2], DType::F64), labels]).unwrap();
        let loss = |[x, y]: &[Tensor; 2], _: Mode| {
            let logits = model.forward(x);
            if form == "sum" {
                return Ok(Loss::sum(logits.square().sum(..)));
            }
            let other = (form == "beside another").then(|| (-&logits).cross_entropy(y));
            let loss = logits.cross_entropy(y);
            Ok::<_, Error>(match (form, other) {
                (_, Some(other)) => Loss::new(loss).metric("other", other),
                ("reported", _) => Loss::new(loss.clone()).metric("perplexity", loss.exp()),
                ("checked", _) => Loss::new(loss.check_numerics("loss")?),
                _ => Loss::new(loss),
            })
        };
        let optimizer = Sgd::new(&model, 0.01);
        let trainer = Trainer::new(&model, &optimizer, loss).progress(false);
        let loss = adjust(trainer).fit(&Loader::new(data, batch_size)).unwrap()[0].train["loss"];
        Tensor::concat(&[model.weight.read().flatten(..), Tensor::new([loss])], 0)
    };
    let group = gradtape::device::ReplicaGroup::parallel(&[0, 1].map(gradtape::device::Device::cpu)).unwrap();
    for form in ["sum", "alone", "reported", "checked", "beside another"] {
        let whole = train(11, form, &|trainer| trainer);
        assert_relative_eq!(train(1, form, &|it| it.accumulate(11)), whole, epsilon = 1e-12);
        assert_relative_eq!(train(4, form, &|it| it.accumulate(3).traced()), whole, epsilon = 1e-12);
        assert_relative_eq!(train(4, form, &|it| it.accumulate(3).replicas(&group)), whole, epsilon = 1e-12);
    }
}

#[test]
fn a_traced_accumulation_skips_what_no_batch_used_and_sees_a_thawed_layer() {
    let train = |traced: bool| {
        let model = Linear::new(1, 1, &Rng::new(0)).into_dtype(DType::F64);
        let (optimizer, bias) = (gradtape::optim::AdamW::new(&model, 0.1), model.bias.as_ref().unwrap());
        model.weight.set_trainable(false);
        let data = TensorDataset::new([Tensor::new([[1.0], [-1.0], [-2.0], [-3.0]])]).unwrap();
        let loss = |[x]: &[Tensor; 1], _: Mode| {
            let plain = || x.linear(&model.weight, None).square().mean(..);
            gradtape::function::cond(&x.sum(..).gt(0.0), || model.forward(x).square().mean(..), plain)
        };
        let mut biases = Vec::new();
        let trainer = Trainer::new(&model, &optimizer, loss).accumulate(2).allow_unused(true).epochs(2).progress(false);
        let trainer =
            trainer.on_step(|_, _| biases.push(bias.read())).on_epoch(|_, _| model.weight.set_trainable(true));
        { if traced { trainer.traced() } else { trainer } }.fit(&Loader::new(data, 1)).unwrap();
        assert!(biases[0] == biases[1] && biases[1] != biases[2] && biases[2] == biases[3], "{biases:?}");
        Tensor::concat(&[model.weight.read().flatten(..), bias.read()], 0)
    };
    assert_relative_eq!(train(true), train(false), epsilon = 1e-12);
}
