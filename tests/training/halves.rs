//! Training in half floats follows f32 on average, however small its steps.

use approx::assert_relative_eq;
use gradtape::data::{Loader, TensorDataset};
use gradtape::device::Device;
use gradtape::nn::{BatchNorm, Linear};
use gradtape::optim::{AdamW, Optimizer, RmsProp, Sgd};
use gradtape::prelude::*;
use gradtape::testing::ProgramDevice;
use gradtape::train::Trainer;
use gradtape::{Attrs, Result, run_op};

use crate::values;
use DType::{BF16, F16, F32};

fn mean(x: Tensor) -> f32 {
    x.cast(F32).mean(..).item()
}

fn layer(dtype: DType) -> Linear {
    Linear::new(32, 32, &Rng::new(0)).into_dtype(BF16).into_dtype(dtype)
}

fn ones_for(model: &Linear) -> Gradients {
    let gradient = |(name, variable): (String, Variable)| (name, variable.clone(), variable.read().ones_like());
    model.trainable_variables().into_iter().map(gradient).collect()
}

#[test]
fn steps_below_a_weights_precision_add_up() {
    type NewOptimizer = fn(&Linear) -> Box<dyn Optimizer>;
    let optimizers: [NewOptimizer; 3] = [
        |model| Box::new(AdamW::new(model, 1e-5)),
        |model| Box::new(Sgd::new(model, 2e-6).momentum(0.9)),
        |model| Box::new(RmsProp::new(model, 1e-5)),
    ];
    for optimizer in optimizers {
        let [exact, in_bf16, in_f16] = [F32, BF16, F16].map(|dtype| {
            let model = layer(dtype);
            let (optimizer, start) = (optimizer(&model), model.weight.read().cast(F32));
            (0..100).for_each(|_| optimizer.step(&ones_for(&model)));
            mean(start - model.weight.read().cast(F32))
        });
        assert_relative_eq!(in_bf16, exact, max_relative = 0.05);
        assert_relative_eq!(in_f16, exact, max_relative = 0.05);
    }
}

#[test]
fn averages_of_half_floats_keep_moving() {
    let (average, goal) = (layer(BF16), layer(BF16));
    average.weight.assign(1.0);
    goal.weight.assign(2.0);
    (0..200).for_each(|_| average.blend_toward(&goal, 0.001));
    assert_relative_eq!(mean(average.weight.read()) - 1.0, 1.0 - 0.999f32.powi(200), max_relative = 0.02);
    // What is at its goal stays there.
    assert_eq!(values(&average)[1], values(&goal)[1]);

    let (norm, tens) = (BatchNorm::new(1).momentum(0.01).into_dtype(BF16), Tensor::full([2, 1], 10, BF16));
    (0..400).for_each(|_| drop(norm.forward(&tens, Mode::Train(&Rng::new(0)))));
    assert_relative_eq!(mean(norm.running_mean.read()), 10.0 - 10.0 * 0.99f32.powi(400), max_relative = 1e-4);
}

#[test]
fn a_value_is_rounded_to_a_neighbour_alike_on_the_cpu_and_in_a_program() -> Result<()> {
    let edges =
        Tensor::new([0.0, -0.0, 1.0, -2.0, 0.99999, 1.00001, 3e-8, 6e-5, 65503.0, 65519.0, 65520.0, 3.39e38f32]);
    let spread = Rng::new(0).normal([500], F32) * (Rng::new(1).normal([500], F32) * 6.0).exp();
    let x = Tensor::concat(&[edges, spread, Tensor::new([f32::MAX, f32::NEG_INFINITY, f32::NAN])], 0);
    let device = ProgramDevice::new().register();
    for (dtype, epsilon, least) in [(BF16, 1.0 / 128.0, 0.0), (F16, 1.0 / 1024.0, 6e-8)] {
        let round = |x: &Tensor| {
            let rounded = run_op(
                "RoundRandomly",
                &[x, &Tensor::new(7i64), &Tensor::new(3i64)],
                &Attrs::new().with("dtype", dtype),
            );
            rounded.unwrap()[0].cast(F32).to_vec::<f32>()
        };
        let (here, there, nearest) = (round(&x), round(&x.to_device(&device)), x.cast(dtype).cast(F32));
        assert_eq!(format!("{here:?}"), format!("{there:?}"));
        for ((x, y), nearest) in x.to_vec::<f32>().into_iter().zip(here).zip(nearest.to_vec::<f32>()) {
            let is_neighbour = nearest.is_finite() && (x - y).abs() < (x.abs() * epsilon).max(least);
            assert!(is_neighbour || y == nearest || (x.is_nan() && y.is_nan()), "{x} became {y}");
        }
        assert_eq!(format!("{:?}", round(&nearest)), format!("{:?}", nearest.to_vec::<f32>()));
    }
    Ok(())
}

#[test]
fn the_rounding_is_the_same_traced_and_on_a_device() -> Result<()> {
    let train = |is_traced: bool, device: Device| -> Result<_> {
        let (model, average) = (layer(BF16), layer(BF16));
        device.place(&model)?;
        device.place(&average)?;
        // A power of two leaves the arithmetic exact, whatever its order.
        let optimizer = Sgd::new(&model, 0.5f64.powi(12));
        let step = |[]: [&Tensor; 0]| {
            optimizer.step(&ones_for(&model));
            average.blend_toward(&model, 0.25);
        };
        let traced = function(step);
        for _ in 0..4 {
            if is_traced { traced.call([])? } else { step([]) }
        }
        Ok([model, average].map(|it| it.weight.read().to_device(&Device::cpu(0))))
    };
    let eager = train(false, Device::cpu(0))?;
    assert!(eager[0] != layer(BF16).weight.read() && eager[1] != layer(BF16).weight.read());
    let compiling = ProgramDevice::new().register();
    for (is_traced, device) in
        [(true, Device::cpu(0)), (false, Device::cpu(1)), (false, compiling.clone()), (true, compiling)]
    {
        assert_eq!(train(is_traced, device)?, eager);
    }
    Ok(())
}

#[test]
fn a_resumed_run_rounds_as_an_unbroken_one() -> Result<()> {
    let data = Loader::new(TensorDataset::new([Rng::new(1).normal([8, 32], BF16)])?, 2);
    let train = |path: &str, steps| -> Result<_> {
        let (model, average) = (layer(BF16), layer(BF16));
        let optimizer = AdamW::new(&model, 1e-3);
        let trainer = Trainer::new(&model, &optimizer, |[x], _| model.forward(x).square().mean(..)).progress(false);
        let trainer = trainer.with_state("average", &average).on_step(|_, _| average.blend_toward(&model, 0.1));
        trainer.checkpoint(path).steps(steps).fit(&data)?;
        Ok([values(&model), values(&average)])
    };
    train("mem://rounded", 3)?;
    assert_eq!(train("mem://rounded", 7)?, train("mem://rounded_whole", 7)?);
    Ok(())
}
