//! A lazy embedding changes only in the rows that a step used, and costs only those.

use approx::assert_abs_diff_eq;
use gradtape::data::{Loader, TensorDataset};
use gradtape::nn::Embedding;
use gradtape::optim::{Adam, AdamW, Optimizer, RmsProp, Sgd, clip_by_global_norm, clip_by_value, global_norm};
use gradtape::prelude::*;
use gradtape::testing::{ProgramDevice, bytes_allocated};
use gradtape::train::Trainer;
use gradtape::{Result, device::Device};

use crate::{assert_says, values};

fn table(rows: usize) -> Embedding {
    Embedding::new(rows, 4, &Rng::new(0)).padding_index(0)
}

fn gradients(table: &Embedding, tokens: &Tensor) -> Result<Gradients> {
    let tape = GradientTape::new();
    let lookups = tokens.unstack(0).into_iter().map(|row| table.forward(&row).cast(DType::F32).sin().sum(..));
    tape.gradient(&lookups.sum::<Tensor>(), table)
}

#[test]
fn its_gradient_is_a_tensor_like_any_other() -> Result<()> {
    let tokens = Tensor::new([[1, 5, 1], [8, 0, 5], [2, 2, 2], [1, 7, 3]]);
    for dtype in [DType::F32, DType::BF16] {
        let [dense, lazy] =
            [table(9), table(9).lazy_rows()].map(|it| gradients(&it.into_dtype(dtype), &tokens).unwrap());
        let uses: [fn(Gradients) -> Tensor; 9] = [
            |it| it["weight"].clone(),
            |it| global_norm(&it),
            |it| clip_by_global_norm(it, 0.5)["weight"].clone(),
            |it| clip_by_value(it, 0.5)["weight"].clone(),
            |it| &it["weight"] + &it["weight"] * 2.0 + 1.0,
            |it| (&it["weight"] * f64::INFINITY).is_nan().cast(DType::F32),
            |it| it["weight"].stop_gradient().t().matmul(&it["weight"]),
            |it| function(|[x]| x.exp()).call([&it["weight"]]).unwrap(),
            |it| {
                let kept = Variable::new(it["weight"].clone());
                kept.assign_slice(0, 1.0);
                kept.read()
            },
        ];
        for used in uses {
            let epsilon = if dtype == DType::F32 { 1e-5 } else { 0.1 };
            assert_abs_diff_eq!(used(lazy.clone()), used(dense.clone()), epsilon = epsilon);
        }
        assert_eq!(lazy["weight"].to_string(), dense["weight"].to_string());
        assert_says((&lazy["weight"] * 1e30 * 1e30).check_numerics("it").unwrap_err(), &["index [1, 0]"]);
    }
    Ok(())
}

#[test]
fn it_has_higher_derivatives_and_may_be_tied() -> Result<()> {
    let [dense, lazy] = [table(5), table(5).lazy_rows()].map(|table| {
        let (outer, inner) = (GradientTape::new(), GradientTape::new());
        let loss = table.forward(&Tensor::new([1, 3, 1])).linear(&table.weight, None).square().sum(..);
        let first = inner.gradient(&loss, &table.weight).unwrap();
        let rows = table.forward(&Tensor::new([2]));
        [outer.gradient(&(first.square().sum(..) + rows.sum(..)), &table.weight).unwrap(), first]
    });
    dense.iter().zip(lazy).for_each(|(dense, lazy)| assert_abs_diff_eq!(*dense, lazy, epsilon = 1e-2));
    Ok(())
}

#[test]
fn rows_that_a_step_did_not_use_stay_as_they_are() -> Result<()> {
    type NewOptimizer = fn(&Embedding) -> Box<dyn Optimizer>;
    let optimizers: [NewOptimizer; 3] = [
        |table| Box::new(AdamW::new(table, 0.1)),
        |table| Box::new(Sgd::new(table, 0.1).momentum(0.9).weight_decay(0.1)),
        |table| Box::new(RmsProp::new(table, 0.1).momentum(0.5)),
    ];
    let batches = [[[1, 2], [1, 0]], [[1, 3], [3, 3]], [[0, 0], [1, 1]]].map(Tensor::new);
    for optimizer in optimizers {
        let train = |table: Embedding, steps: usize, device: Option<Device>| {
            device.iter().for_each(|device| device.place(&table).unwrap());
            let optimizer = optimizer(&table);
            let step = |[tokens]: [&Tensor; 1]| gradients(&table, tokens).map(|it| optimizer.step(&it));
            let traced = function(step);
            for tokens in &batches[..steps] {
                if device.is_some() { traced.call([tokens]) } else { step([tokens]) }.unwrap();
            }
            table.weight.read().to_device(&Device::cpu(0))
        };
        let lazy = train(table(5).lazy_rows().deep_copy(), 3, None);
        // Row 1 is in every batch, row 2 in the first, and row 4 in none.
        for (row, steps) in [(0, 0), (1, 3), (2, 1), (4, 0)] {
            assert_abs_diff_eq!(lazy.at(row), train(table(5), steps, None).at(row), epsilon = 1e-6);
        }
        for device in [Device::cpu(0), ProgramDevice::new().register()] {
            assert_abs_diff_eq!(train(table(5).lazy_rows(), 3, Some(device)), lazy, epsilon = 1e-5);
        }
        let halves = train(table(5).lazy_rows().into_dtype(DType::BF16), 3, None);
        assert_abs_diff_eq!(halves.cast(DType::F32), lazy, epsilon = 0.2);
        assert_eq!(halves.at(4), lazy.at(4).cast(DType::BF16));
    }
    Ok(())
}

#[test]
fn a_trainers_step_costs_only_the_rows() -> Result<()> {
    let data = Loader::new(TensorDataset::new([Tensor::arange(0, 32, 1, DType::I64) * 7])?, 4);
    let bytes_of_a_step = |rows: usize| {
        let table = table(rows).lazy_rows();
        let (optimizer, before) = (Adam::new(&table, 0.1), values(&table)[0].1.at(7) + 0.0);
        let bytes = |steps| {
            let trainer = Trainer::new(&table, &optimizer, |[tokens], _| table.forward(tokens).sin().mean(..));
            let mut trainer = trainer.clip_norm(1.0).accumulate(2).autocast(DType::F16).steps(steps).progress(false);
            bytes_allocated(|| drop(trainer.fit(&data).unwrap()))
        };
        bytes(1);
        assert_ne!(table.weight.read().at(7), before);
        bytes(3) - bytes(2)
    };
    assert_eq!(bytes_of_a_step(300), bytes_of_a_step(3000));
    Ok(())
}
