//! Layers with no values.

use gradtape::io::{LoadOptions, load_tensors};
use gradtape::nn::{BatchNorm, Embedding, Linear, Sequential, TransformerBlock};
use gradtape::optim::{Adam, Optimizer};
use gradtape::prelude::*;
use gradtape::testing::bytes_allocated;
use gradtape::train::Checkpoint;
use gradtape::{Result, without_values};

use crate::{assert_says, panic_message, values};

fn network(width: usize, rng: &Rng) -> Sequential {
    let tokens = Embedding::new(5, width, rng).padding_index(0);
    let head = Linear { weight: tokens.weight.clone(), bias: None };
    Sequential::new()
        .layer(tokens)
        .layer(TransformerBlock::new(width, 2, width, rng))
        .layer(BatchNorm::new(3))
        .layer(head)
}

#[test]
fn layers_without_values_take_no_memory_and_draw_as_often() {
    let (rng, twin) = (Rng::new(0), Rng::new(0));
    let bytes = bytes_allocated(|| drop(without_values(|| network(1 << 16, &rng))));
    assert!(bytes < 1000, "{bytes} bytes");
    network(4, &twin);
    assert_eq!(values(&rng), values(&twin));
}

#[test]
fn once_loaded_they_train_like_any_others() -> Result<()> {
    let real = network(4, &Rng::new(0)).into_dtype(DType::F64);
    Checkpoint::new(&real).save("mem://valueless")?;
    let loaded = without_values(|| network(4, &Rng::new(1))).into_dtype(DType::F64);
    assert_eq!(loaded.summary().to_string(), real.summary().to_string());
    let optimizers = [&real, &loaded].map(|model| Adam::new(model, 0.1));
    Checkpoint::new(&loaded).load("mem://valueless")?;
    for (model, optimizer) in [&real, &loaded].into_iter().zip(optimizers) {
        let tape = GradientTape::new();
        let loss = model.forward(&Tensor::new([[1, 0, 4], [2, 2, 3]]), Mode::Train(&Rng::new(2))).square().sum(..);
        optimizer.step(&tape.gradient(&loss, model)?);
    }
    assert_eq!(values(&loaded), values(&real));
    Ok(())
}

#[test]
fn what_was_not_loaded_cannot_be_used() -> Result<()> {
    let (x, real) = (Tensor::ones([2], DType::F32), Linear::new(2, 2, &Rng::new(0)));
    let (model, mask) = without_values(|| (Linear::new(2, 2, &Rng::new(0)), Tensor::ones([2], DType::F32) * 3.0));
    assert_eq!(mask, &x * 3.0);
    load_tensors(&model, [("bias", &x)], &LoadOptions::new().allow_missing("*"))?;

    let messages = [
        panic_message(|| model.forward(&x)),
        panic_message(|| model.weight.assign_add(1.0)),
        panic_message(|| real.blend_toward(&model, 1.0)),
        panic_message(|| without_values(|| real.weight.assign_add(&model.weight))),
        panic_message(|| model.weight.read().to_vec::<f32>()),
        function(|[x]| model.forward(x)).call([&x]).unwrap_err().to_string(),
        Checkpoint::new(&model).save("mem://nothing").unwrap_err().to_string(),
    ];
    messages.iter().for_each(|message| assert_says(message, &["`without_values`", "load"]));
    assert_says(model.weight.read(), &["f32[2, 2] with no values"]);
    Ok(())
}
