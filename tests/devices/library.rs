//! What is built on the executor works on a device unchanged.

use gradtape::device::{Device, ReplicaGroup};
use gradtape::nn::{BatchNorm, Embedding, Gru, Lstm, RecurrentOptions, TransformerBlock};
use gradtape::optim::{AdamW, GradientAccumulator, Lbfgs, Optimizer, RmsProp, Schedule, Sgd, clip_by_global_norm};
use gradtape::prelude::*;
use gradtape::train::{Checkpoint, EarlyStopping, Trainer};

use crate::byte_device::register;
use crate::replicas::{Model, data, values};
use crate::{Mlp, examples};

/// Runs `program` in main memory, on a custom device and on a parallel one, and compares.
#[track_caller]
fn same_everywhere(name: &str, program: impl Fn(&Device) -> Vec<Tensor>) {
    let expected = program(&Device::cpu(0));
    let (custom, _) = register(&format!("{name}:0"));
    let parallel = ReplicaGroup::parallel(&[Device::cpu(1), custom.clone()]).unwrap();
    for device in [&custom, parallel.device()] {
        let results = program(device);
        assert_eq!(results.len(), expected.len());
        for (index, (result, expected)) in results.iter().zip(&expected).enumerate() {
            assert_eq!(result.device(), *device, "result {index}");
            // The components' layouts differ, and so may their rounding.
            let parts = if *device == custom { vec![result.clone()] } else { parallel.unpack(result).unwrap() };
            parts.iter().for_each(|part| approx::assert_abs_diff_eq!(part, expected, epsilon = 1e-4));
        }
    }
}

fn mlp_on(device: &Device) -> (Mlp, Tensor, Tensor) {
    let (model, (x, labels)) = (Mlp::new(&[6, 4, 3]), examples());
    device.place(&model).unwrap();
    (model, x.to_device(device), labels.to_device(device))
}

#[test]
fn layers() {
    #[derive(Clone)]
    struct Layers {
        table: Embedding,
        block: TransformerBlock,
        lstm: Lstm,
        gru: Gru,
        norm: BatchNorm,
    }
    module!(Layers { table, block, lstm, gru, norm });
    same_everywhere("LAYERS", |device| {
        let (rng, options) = (Rng::new(0), RecurrentOptions::new);
        let model = Layers {
            table: Embedding::new(5, 4, &rng).padding_index(0),
            block: TransformerBlock::new(4, 2, 8, &rng).causal(true).dropout(0.2),
            lstm: Lstm::new(4, 2, options().bidirectional(true), &rng),
            gru: Gru::new(4, 4, options(), &rng),
            norm: BatchNorm::new(3),
        };
        device.place(&model).unwrap();
        let (tape, mode) = (GradientTape::new(), Mode::Train(&rng));
        let x = model.block.forward(&model.table.forward(&Tensor::new([[1, 0, 4], [2, 2, 3]]).to_device(device)), mode);
        let x = model.gru.forward_padded(&model.lstm.forward(&x, None, mode).0, &Tensor::new([3, 2]), None, mode).0;
        let gradients = tape.gradient(&model.norm.forward(&x, mode).sin().mean(..), &model).unwrap();
        gradients.into_iter().map(|entry| entry.2).chain(values(&model.deep_copy())).collect()
    });
}

#[test]
fn optimizers() {
    same_everywhere("OPTIMIZERS", |device| {
        let (model, x, labels) = mlp_on(device);
        let optimizers: [&dyn Optimizer; 3] = [
            &Sgd::new(&model, 0.1).momentum(0.9),
            &RmsProp::new(&model, 0.01),
            &AdamW::new(&model, 0.01).schedule(Schedule::cosine(4, 0.0).after_warm_up(1)),
        ];
        let accumulator = GradientAccumulator::new(&model);
        for optimizer in optimizers.iter().cycle().take(9) {
            let tape = GradientTape::new();
            accumulator.add(&tape.gradient(&model.loss(&x, &labels), &model).unwrap());
            optimizer.step(&clip_by_global_norm(accumulator.take_mean(), 0.1));
        }
        values(&model)
    });
}

#[test]
fn lbfgs() {
    let (model, x, labels) = mlp_on(&register("LBFGS:0").0);
    let before = f64::from(model.loss(&x, &labels).item::<f32>());
    assert!(Lbfgs::new(&model).history(3).step(|| model.loss(&x, &labels)).unwrap() < 0.5 * before);
}

#[test]
fn derivatives_of_closures() {
    same_everywhere("CALCULUS", |device| {
        let x = Tensor::new([0.5, 1.5, 2.5]).to_device(device);
        let rounded = |x: &Tensor| custom_gradient([x], |[x]| x.round(), |b| [b.upstream(0) * 3.0]);
        let energy = |x: &Tensor| (x.sin() * rounded(x).cumsum(0)).sum(..);
        vec![
            grad(&x, energy).unwrap(),
            hessian(&x, energy).unwrap(),
            jacobian(&x, |x| Tensor::concat(&[x.exp(), x.square()], 0)).unwrap(),
        ]
    });
}

#[test]
fn checkpoints() {
    same_everywhere("SAVED", |device| {
        let ((trained, x, labels), (fresh, ..)) = (mlp_on(device), mlp_on(device));
        trained.fit(&x, &labels, 2);
        Checkpoint::new(&trained).save("mem://devices/mlp.safetensors").unwrap();
        Checkpoint::new(&fresh).load("mem://devices/mlp.safetensors").unwrap();
        assert_eq!(values(&fresh), values(&trained));
        values(&fresh)
    });
}

#[test]
fn a_run_on_a_parallel_device_resumes_evaluates_and_restores_its_best_weights() {
    let (group, data) = (ReplicaGroup::parallel(&[Device::cpu(0), Device::cpu(1)]).unwrap(), data(21, 8));
    let fit = |group: Option<&ReplicaGroup>, path: &str, epochs| {
        let model = Model::new(0);
        let optimizer = AdamW::new(&model, 0.5);
        let trainer = Trainer::new(&model, &optimizer, |batch, _| model.loss(batch)).epochs(epochs).progress(false);
        let trainer = trainer.validate(&data).early_stopping(EarlyStopping::new(9)).checkpoint(path);
        let mut trainer = group.into_iter().fold(trainer, Trainer::replicas);
        trainer.fit(&data).unwrap();
        [values(&model), vec![Tensor::new(trainer.evaluate(&data).unwrap()["loss"])]].concat()
    };
    fit(Some(&group), "mem://devices/resumed", 2);
    for (got, want) in fit(Some(&group), "mem://devices/resumed", 4).iter().zip(&fit(None, "mem://devices/alone", 4)) {
        approx::assert_abs_diff_eq!(got, want, epsilon = 1e-10);
    }
}
