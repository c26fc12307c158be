//! Derivatives and training within a device's scope, or with data on a device, are those of main memory.

use gradtape::data::{Loader, TensorDataset};
use gradtape::device::{Device, ReplicaGroup};
use gradtape::optim::Sgd;
use gradtape::prelude::*;
use gradtape::train::Trainer;

use crate::{Mlp, examples};

fn pair() -> ReplicaGroup {
    ReplicaGroup::parallel(&[Device::cpu(0), Device::cpu(1)]).unwrap()
}

#[test]
fn a_backward_pass_ignores_the_scope_that_it_is_started_in() {
    let (group, x) = (pair(), Tensor::new([1.0, 2.0]));
    let square = |x: &Tensor| x.square().sum(..);
    let ways: [&dyn Fn() -> Tensor; 3] =
        [&|| recompute(|| square(&x)), &|| par_map(x.unstack(0), |x| recompute(|| square(&x))).iter().sum(), &|| {
            function(|[x]| square(x)).call([&x]).unwrap()
        }];
    for way in ways {
        let (tape, unused) = (GradientTape::new(), Tensor::new(1.0));
        tape.watch(&x);
        let y = way();
        let _scope = group.device().scope();
        let [dx, zero] = tape.gradient(&y, OrZeros([&x, &unused])).unwrap();
        assert_eq!((dx.device(), zero.device(), dx), (Device::cpu(0), Device::cpu(0), Tensor::new([2.0, 4.0])));
    }
}

#[test]
fn recompute_saves_memory_within_a_scope() {
    for device in [Device::cpu(1), pair().device().clone()] {
        let (w, rng) = (Variable::new(Tensor::new(0.5)), Rng::new(1));
        let body = |rng: &Rng| {
            let start = Tensor::arange(0, 64, 1, DType::F64) * rng.uniform([64], DType::F64);
            (0..8).fold(start, |x, _| (x * &w).sin()).sum(..)
        };
        let on_tape = |f: &dyn Fn() -> Tensor| {
            let tape = GradientTape::new();
            let scope = device.scope();
            let y = f();
            drop(scope);
            (tape.saved_bytes().values().sum::<usize>(), tape.gradient(&y, &w).unwrap())
        };
        let twin = Rng::new(1);
        let ((few, gradient), (many, wanted)) = (on_tape(&|| recompute(|| body(&rng))), on_tape(&|| body(&twin)));
        assert!(4 * few < many, "{few} bytes, and {many} without it");
        approx::assert_relative_eq!(gradient, wanted, max_relative = 1e-12);
    }
}

#[test]
fn what_all_replicas_share_gets_the_sum_of_their_gradients_in_every_way() {
    let (group, w) = (pair(), Variable::new(Tensor::new(1.0)));
    let x = group.pack(&[Tensor::new([1.0, 2.0, 3.0]), Tensor::new([10.0, 20.0, 30.0])]).unwrap();
    let slope = |[x]: [&Tensor; 1]| grad(&w, |w| x * w);
    assert_eq!([slope([&x]).unwrap(), function(slope).call([&x]).unwrap()], [Tensor::new(66.0), Tensor::new(66.0)]);

    let tall = jacobian(&Tensor::new([1.0]), |k| &x * k.at(0)).unwrap();
    let wide = jacobian(&Tensor::new([1.0, 1.0, 1.0, 1.0]), |k| &x * k.at(0)).unwrap();
    assert_eq!([tall.at((.., 0)), wide.at((.., 0))].map(|it| it.to_vec::<f64>()), [[11.0, 22.0, 33.0]; 2]);
}

#[test]
fn data_and_models_may_live_on_another_device() {
    let (x, labels) = examples();
    let run = |device: Device, group: Option<&ReplicaGroup>| {
        let model = Mlp::new(&[6, 3]);
        device.place(&model).unwrap();
        let optimizer = Sgd::new(&model, 0.1);
        let data = TensorDataset::new([x.to_device(&device), labels.to_device(&device)]).unwrap();
        let data = Loader::new(data.hold_out(2, 0).unwrap().0, 4).shuffle(0);
        let trainer = Trainer::new(&model, &optimizer, |[x, labels], _| model.loss(x, labels)).progress(false);
        let mut trainer = group.into_iter().fold(trainer, Trainer::replicas);
        trainer.fit(&data).unwrap();
        let loss = trainer.evaluate(&data).unwrap()["loss"];
        assert_eq!(model.weights[0].device(), device);
        loss
    };
    let wanted = run(Device::cpu(0), None);
    assert_eq!(run(Device::cpu(1), None), wanted);
    approx::assert_relative_eq!(run(Device::cpu(1), Some(&pair())), wanted, max_relative = 1e-5);
}
