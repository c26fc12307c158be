//! Each program is compiled once, and each small value copied once.

use std::collections::HashSet;
use std::process::Command;

use gradtape::nn::Linear;
use gradtape::optim::{Adam, Optimizer};
use gradtape::prelude::*;

use super::{assert_close, device};

#[test]
fn a_function_is_compiled_once_for_each_signature_and_device() {
    let (devices, f) = ([device(), device()], function(|[x]| x.exp().sum(..)));
    for _ in 0..3 {
        for ((_, device), length) in devices.iter().flat_map(|device| [(device, 2), (device, 3)]) {
            let y = f.call([&Tensor::zeros([length], DType::F64).to_device(device)]).unwrap();
            assert_eq!((y.device(), y.item()), (device.clone(), length as f64));
        }
    }
    assert_eq!(devices.map(|(watched, _)| watched.take_activity().compiled.len()), [2, 2]);
}

#[test]
fn functions_share_a_program_only_if_they_compute_the_same() {
    let (watched, device) = device();
    let x = Tensor::new([1.0]).to_device(&device);
    for scale in [0.0, -0.0, f64::NAN, 0.0, f64::NAN] {
        let y = function(|[x]| x * scale).call([&x]).unwrap();
        assert_eq!(y.to_vec::<f64>()[0].to_bits(), scale.to_bits());
    }
    let compiled = watched.take_activity().compiled;
    assert_eq!(compiled.len(), 3);
    assert_eq!(compiled.iter().chain(&compiled).map(ToString::to_string).collect::<HashSet<_>>().len(), 3);
    assert!(compiled[0] == compiled[0].clone() && compiled[0] != compiled[1]);
}

#[test]
fn large_constants_are_copied_once_and_uniform_ones_never() {
    let (watched, device) = device();
    let x = Tensor::new([2.0]).to_device(&device);
    watched.take_activity();
    for end in [1.0, 2.0] {
        let table = Tensor::linspace(0.0, end, 1000, DType::F64);
        let f = function(|[x]| Tensor::concat(&[x * &table, Tensor::ones([1000], DType::F64)], 0).sum(..));
        (0..3).for_each(|_| assert_close(&f.call([&x]).unwrap(), &Tensor::new(1000.0 * end + 1000.0), 1e-12));
    }
    let activity = watched.take_activity();
    assert_eq!((activity.compiled.len(), activity.copies_in), (1, 2));
}

#[test]
fn eager_steps_compile_nothing_after_the_first_whatever_the_learning_rate() {
    let (watched, device) = device();
    let (model, x) = (Linear::new(2, 1, &Rng::new(0)), Tensor::ones([3, 2], DType::F32).to_device(&device));
    device.place(&model).unwrap();
    let optimizer = Adam::new(&model, 0.1);
    let step = || {
        let tape = GradientTape::new();
        let loss = (model.forward(&x) * 3.0 - 1.0).square().mean(..);
        optimizer.step(&tape.gradient(&loss, &model).unwrap());
    };
    step();
    watched.take_activity();
    step();
    let activity = watched.take_activity();
    assert_eq!((activity.compiled.len(), activity.copies_in, activity.copies_out), (0, 0, 0));
    optimizer.learning_rate().assign(0.05);
    step();
    let activity = watched.take_activity();
    assert_eq!((activity.compiled.len(), activity.copies_in, activity.on_host), (0, 1, vec![]));
}

#[test]
fn the_cache_of_scalars_forgets_only_what_is_not_in_use() {
    let (watched, device) = device();
    let copy = |value: i64| assert_eq!(Tensor::new(value).to_device(&device).item::<i64>(), value);
    for value in 1..=2000 {
        copy(0);
        copy(value);
    }
    assert_eq!(watched.take_activity().copies_in, 2001);
    copy(1);
    assert_eq!(watched.take_activity().copies_in, 1);
}

/// The test runs itself again, to read its standard error.
#[test]
fn a_function_that_keeps_recompiling_says_so_once() {
    if std::env::var_os("RECOMPILE").is_some() {
        let (device, growing, steady) = (device().1, function(|[x]| x.exp()), function(|[x]| x.sin()));
        for length in 1..40 {
            growing.call([&Tensor::zeros([length], DType::F32).to_device(&device)]).unwrap();
            steady.call([&Tensor::zeros([length % 3], DType::F32).to_device(&device)]).unwrap();
        }
        return;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["keeps_recompiling", "--nocapture"]).env("RECOMPILE", "1").output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && said.contains(file!()), "{said}");
    assert_eq!(said.matches("has been compiled 16 times").count(), 1, "{said}");
}
