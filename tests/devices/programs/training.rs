//! The models of the examples `classify` and `char_gpt`, made small, follow the CPU step by step.

use std::cell::RefCell;

use gradtape::data::{Loader, TensorDataset};
use gradtape::device::{Device, ReplicaGroup};
use gradtape::nn::{Conv2d, Embedding, Flatten, LayerNorm, Linear, MaxPool2d, Sequential, TransformerBlock, init};
use gradtape::optim::{Adam, AdamW, Group, Schedule};
use gradtape::prelude::*;
use gradtape::testing::{Activity, ProgramDevice};
use gradtape::train::{Loss, ReduceOnPlateau, Trainer, accuracy};

use super::{assert_close, device};
use crate::replicas::{Model, data, values};

const STEPS: usize = 6;

/// So that all steps are in one epoch, and their losses can be compared.
fn for_each_step(batch: Tensor) -> Tensor {
    Tensor::concat(&[&batch; STEPS], 0)
}

/// The loss at each step, and what the device did in the last one.
fn train(trainer: Trainer<2>, data: &Loader<2>, watched: &ProgramDevice) -> (Tensor, Activity) {
    let (losses, last) = (RefCell::new(Vec::new()), RefCell::default());
    let trainer = trainer.steps(STEPS).progress(false).on_step(|_, step| {
        losses.borrow_mut().push(step.metrics["loss"]);
        last.replace(watched.take_activity());
    });
    { trainer }.fit(data).unwrap();
    (Tensor::from(losses.take()), last.take())
}

/// `fit` trains a model on a device, traced or not.
fn follows_the_cpu(fit: impl Fn(&Device, bool, &ProgramDevice) -> (Tensor, Activity)) {
    let (watched, device) = device();
    let expected = fit(&Device::cpu(0), false, &watched).0;
    assert!(expected.at(-1).lt(expected.at(0)).item::<bool>(), "{expected}");

    let (losses, eager) = fit(&device, false, &watched);
    assert_close(&losses, &expected, 1e-3);
    assert_eq!((eager.compiled.len(), eager.on_host), (0, vec![]));

    let (losses, traced) = fit(&device, true, &watched);
    assert_close(&losses, &expected, 1e-3);
    assert_eq!((traced.compiled.len(), traced.runs, traced.on_host), (0, 1, vec![]));
    // The batch goes in. The status, the loss and at most one metric come out.
    assert!(traced.copies_in <= 2 && traced.copies_out <= 3 && traced.donations > 20, "{:?}", traced.donations);
}

#[test]
fn the_convolutional_classifier_follows_the_cpu() {
    let (images, labels) = (Rng::new(1).uniform([8, 1, 7, 7], DType::F32), Tensor::new([0i64, 1, 2, 0, 1, 2, 0, 1]));
    let data = Loader::new(TensorDataset::new([images, labels].map(for_each_step)).unwrap(), 8);
    follows_the_cpu(|device, traced, watched| {
        let (rng, halve) = (Rng::new(0), MaxPool2d::new(gradtape::Pool::new(2).ceil_mode(true)));
        let model = Sequential::new()
            .layer(Conv2d::new(1, 3, 3, ConvOptions::new().padding(1), &rng))
            .function(Tensor::relu)
            .layer(halve.clone())
            .layer(Conv2d::new(3, 4, 3, ConvOptions::new().padding(1), &rng))
            .function(Tensor::relu)
            .layer(halve)
            .layer(Flatten)
            .layer(Linear::new(16, 8, &rng))
            .function(Tensor::relu)
            .layer(Linear::new(8, 3, &rng));
        device.place(&model).unwrap();
        let optimizer = Adam::new(&model, 1e-2).schedule(Schedule::cosine(STEPS, 0.0));
        let trainer = Trainer::new(&model, &optimizer, |[images, labels], mode| {
            let logits = model.forward(images, mode);
            Loss::new(logits.cross_entropy(labels)).metric("accuracy", accuracy(&logits, labels))
        });
        train(if traced { trainer.traced() } else { trainer }, &data, watched)
    });
}

struct Gpt {
    tokens: Embedding,
    positions: Variable,
    block: TransformerBlock,
    norm: LayerNorm,
    head: Linear,
}

module!(Gpt { tokens, positions, block, norm, head });

#[test]
fn the_transformer_follows_the_cpu() {
    let text = Tensor::from((0..28).map(|at| at * at % 5).collect::<Vec<i64>>()).reshape([4, 7]);
    let data = Loader::new(TensorDataset::new([0, 1].map(|start| for_each_step(text.narrow(1, start, 6)))).unwrap(), 4);
    follows_the_cpu(|device, traced, watched| {
        let rng = Rng::new(0);
        let (tokens, block) = (Embedding::new(5, 8, &rng), TransformerBlock::new(8, 2, 16, &rng));
        let model = Gpt {
            head: Linear { weight: tokens.weight.clone(), bias: None },
            tokens,
            positions: Variable::new(init::normal([6, 8], 0.1, &rng)),
            block: block.causal(true).norm_first(true).activation(Tensor::gelu).dropout(0.1),
            norm: LayerNorm::new(8),
        };
        device.place(&model).unwrap();
        let optimizer = AdamW::new(&model, 1e-2)
            .schedule(Schedule::cosine(STEPS, 0.1).after_warm_up(2))
            .group(|_, weight| weight.shape().len() < 2, Group::new().weight_decay(0.0));
        let trainer = Trainer::new(&model, &optimizer, |[characters, successors], mode| {
            let x = model.block.forward(&(model.tokens.forward(characters) + &model.positions), mode);
            model.head.forward(&model.norm.forward(&x)).flatten(..2).cross_entropy(successors.flatten(..))
        });
        train(if traced { trainer.traced() } else { trainer }.clip_norm(1.0), &data, watched)
    });
}

/// The model and the optimizer's state after training.
fn fit(device: &Device, options: impl Fn(Trainer<2>) -> Trainer<2>) -> Vec<Tensor> {
    let (model, data) = (Model::new(0), data(43, 12));
    device.place(&model).unwrap();
    let optimizer = Adam::new(&model, 0.05);
    let trainer = Trainer::new(&model, &optimizer, |batch, _| model.loss(batch));
    options(trainer.steps(STEPS).validate(&data).progress(false)).fit(&data).unwrap();
    assert!(model.named_variables().iter().all(|(_, variable)| variable.device() == *device));
    [values(&model), values(&optimizer)].concat()
}

#[track_caller]
fn assert_all_close(actual: &[Tensor], expected: &[Tensor]) {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).for_each(|(actual, expected)| assert_close(actual, expected, 1e-9));
}

#[test]
fn two_devices_end_with_the_weights_of_one() {
    let (watched, expected) = (ProgramDevice::new(), fit(&Device::cpu(0), |it| it));
    let group = ReplicaGroup::parallel(&[watched.register(), watched.register()]).unwrap();
    assert_all_close(&fit(&Device::cpu(0), |it| it.replicas(&group)), &expected);
    watched.take_activity();
    assert_all_close(&fit(&Device::cpu(0), |it| it.replicas(&group).traced()), &expected);
    // For each component and each length of shard, one program holds both passes.
    let texts = watched.take_activity().compiled.into_iter().map(|program| program.to_string());
    assert_eq!(texts.filter(|text| text.contains("Tanh(") && text.matches("Contract").count() == 5).count(), 2 * 3);
}

#[test]
fn accumulation_and_a_plateau_follow_the_cpu() {
    let fit = |device: &Device, options: &dyn Fn(Trainer<2>) -> Trainer<2>| {
        let model = Model::new(0);
        device.place(&model).unwrap();
        let optimizer = Adam::new(&model, 0.05).schedule(Schedule::one_cycle(6));
        let trainer = Trainer::new(&model, &optimizer, |batch, _| model.loss(batch)).accumulate(2).epochs(3);
        let trainer = trainer.callback(ReduceOnPlateau::new(&optimizer, 0).threshold(1.0).factor(0.5));
        options(trainer.progress(false)).fit(&data(12, 4)).unwrap();
        [values(&model), values(&optimizer)].concat()
    };
    let (cpu, device) = (Device::cpu(0), device().1);
    let (expected, group) = (fit(&cpu, &|it| it), ReplicaGroup::parallel(&[cpu.clone(), Device::cpu(1)]).unwrap());
    assert_eq!(expected[3], Tensor::new(0.0125));
    assert_all_close(&fit(&device, &|it| it), &expected);
    assert_all_close(&fit(&device, &|it| it.traced()), &expected);
    assert_all_close(&fit(&cpu, &|it| it.replicas(&group).traced()), &expected);
}

#[test]
fn every_kind_of_training_on_replicas_works_on_devices_that_compile() {
    crate::replicas::check(&ReplicaGroup::parallel(&[device().1, device().1]).unwrap());
}

#[test]
fn collectives_stay_on_the_devices() {
    let watched = ProgramDevice::new();
    let group = ReplicaGroup::parallel(&[(); 3].map(|()| watched.register())).unwrap();
    let x = group.pack(&[2048.0, 1.0, 1.0].map(|value| Tensor::full([20], value, DType::F16))).unwrap();
    watched.take_activity();
    let results = [group.all_reduce(&x), group.broadcast(&x, 1), group.all_gather(&x)].map(Result::unwrap);
    let activity = watched.take_activity();
    assert_eq!((activity.copies_in, activity.copies_out), (0, 0));
    assert_eq!(results.map(|it| it.cast(DType::F32).to_vec::<f32>()[0]), [2050.0, 1.0, 2048.0]);
}

#[test]
fn a_check_that_fails_on_one_component_stops_the_writes_of_all() {
    let group = ReplicaGroup::parallel(&[device().1, device().1]).unwrap();
    let [before, after] = [(); 2].map(|()| super::variable(0.0, group.device()));
    let step = function(|[x]| {
        before.assign_add(1.0);
        after.assign_add(x.check_numerics("x")?);
        Ok(())
    });
    step.call([&group.pack(&[Tensor::new(1.0), Tensor::new(f64::NAN)]).unwrap()]).unwrap_err();
    assert_eq!([before, after].map(|it| it.read().item::<f64>()), [1.0, 0.0]);
}

#[test]
fn training_resumes_from_a_checkpoint_of_another_device() {
    let (cpu, device) = (Device::cpu(0), device().1);
    let expected = fit(&cpu, |it| it);
    for (index, (first, second)) in [(&cpu, &device), (&device, &cpu)].into_iter().enumerate() {
        let path = format!("{}/moved-{}-{index}.safetensors", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        fit(first, |it| it.traced().steps(3).checkpoint(&*path));
        assert_all_close(&fit(second, |it| it.traced().checkpoint(&*path)), &expected);
        std::fs::remove_file(path).unwrap();
    }
}

#[test]
fn a_traced_step_that_fails_leaves_the_model_as_it_was() {
    let (watched, device) = device();
    let (model, poison) = (Model::new(0), Variable::new(Tensor::new(1.0)).frozen());
    device.place(&model).unwrap();
    let optimizer = Adam::new(&model, 0.05);
    let state = || [values(&model), values(&optimizer)].concat().iter().map(super::on_host).collect::<Vec<_>>();
    let failure = |spoil_the_next_step: &dyn Fn()| {
        let before = RefCell::default();
        let loss = |[x, labels]: &[Tensor; 2], _: Mode<'_>| model.loss(&[x * &poison, labels.clone()]);
        let trainer = Trainer::new(&model, &optimizer, loss).traced().progress(false).on_step(|_, _| {
            before.replace(state());
            spoil_the_next_step();
        });
        let error = { trainer }.fit(&data(24, 12)).unwrap_err();
        assert_eq!(state(), before.take());
        error
    };
    assert_eq!(failure(&|| watched.fail_after(0)).code(), Code::ResourceExhausted);
    crate::assert_mentions(failure(&|| poison.assign(f64::NAN)), &["step 2", "loss"]);
}
