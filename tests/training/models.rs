//! Models as wholes: first values, modes, freezing, ties, copies and summaries.

use approx::assert_relative_eq;
use gradtape::nn::*;
use gradtape::optim::{Optimizer, Sgd};
use gradtape::prelude::*;
use gradtape::{AttentionOptions, ConvOptions};

use crate::{assert_says, panic_message, values};

/// An embedding, batch normalisation, and a head that is tied to the embedding.
fn tied_model(seed: u64) -> Sequential {
    let tokens = Embedding::new(300, 4, &Rng::new(seed));
    let head = Linear { weight: tokens.weight.clone(), bias: None };
    Sequential::new().layer(tokens).layer(BatchNorm::new(4)).layer(head)
}

fn gradients(model: &Sequential) -> Gradients {
    let (tokens, tape) = (Tensor::new([3i64, 1, 4]), GradientTape::new());
    tape.gradient(&model.forward(&tokens, Mode::Train(&Rng::new(0))).cross_entropy(&tokens), model).unwrap()
}

#[test]
fn first_values_are_spread_as_in_pytorch() {
    let rng = Rng::new(0);
    let attention = MultiHeadAttention::new(64, 4, &rng);
    let grouped = || ConvOptions::new().groups(2);
    let uniform = [
        (Linear::new(100, 50, &rng).weight.read(), 0.1),
        (Linear::new(4, 5000, &rng).bias.unwrap().read(), 0.5),
        (Conv2d::new(8, 100, 5, grouped(), &rng).weight.read(), 0.1),
        (ConvTranspose2d::new(100, 8, 5, grouped(), &rng).weight.read(), 0.1),
        (values(&Lstm::new(50, 25, RecurrentOptions::new(), &rng))[0].1.clone(), 0.2),
        (attention.in_proj_weight.read(), (6.0f64 / 256.0).sqrt()),
    ];
    let scalar = |x: Tensor| f64::from(x.item::<f32>());
    for (weight, bound) in uniform {
        assert_relative_eq!(scalar(weight.max(..)), bound, max_relative = 0.01);
        assert_relative_eq!(scalar(weight.min(..)), -bound, max_relative = 0.01);
        assert_relative_eq!(scalar(weight.std(.., 0)), bound / 3f64.sqrt(), max_relative = 0.03);
    }
    assert_relative_eq!(scalar(init::kaiming_normal([100, 2, 25], &rng).std(.., 0)), 0.2, max_relative = 0.03);
    let table = Embedding::new(1000, 8, &rng).padding_index(7).weight.read();
    assert_relative_eq!(scalar(table.std(.., 0)), 1.0, max_relative = 0.03);
    for zeros in [table.at(7), attention.in_proj_bias.read(), attention.out_proj.bias.unwrap().read()] {
        assert_eq!(zeros, zeros.zeros_like());
    }
}

#[test]
fn dropout_acts_only_in_training_and_follows_the_generator() {
    let rng = Rng::new(0);
    let x = rng.normal([2, 5, 4], DType::F32);
    let (block, attention) = (TransformerBlock::new(4, 2, 8, &rng), MultiHeadAttention::new(4, 2, &rng).dropout(0.5));
    let gru = Gru::new(4, 3, RecurrentOptions::new().layers(2).dropout(0.5), &rng);
    let layers: [&dyn Fn(Mode) -> Tensor; 4] = [
        &|mode| Dropout::new(0.5).forward(&x, mode),
        &|mode| block.forward(&x, mode),
        &|mode| attention.forward(&x, &x, &x, AttentionOptions::new(), mode),
        &|mode| gru.forward(&x, None, mode).0,
    ];
    for layer in layers {
        let trained = |seed| layer(Mode::Train(&Rng::new(seed)));
        assert_eq!(layer(Mode::Eval), layer(Mode::Eval));
        assert_eq!(trained(1), trained(1));
        assert_ne!(trained(1), trained(2));
    }
}

#[test]
fn a_tied_weight_is_updated_once() {
    let model = tied_model(0);
    let weight = &model.get::<Embedding>(0).unwrap().weight;
    let (before, gradients) = (weight.read(), gradients(&model));
    Sgd::new(&model, 0.5).step(&gradients);
    assert_eq!(gradients.len(), 3);
    assert_relative_eq!(weight.read(), before - &gradients[weight] * 0.5, epsilon = 1e-6);
}

#[test]
fn freezing_goes_by_name_and_leaves_buffers_alone() {
    let model = tied_model(0);
    let trained = || gradients(&model).into_iter().map(|entry| entry.0).collect::<Vec<_>>();
    assert_eq!(model.freeze("1"), Ok(2));
    assert_eq!(trained(), ["0.weight"]);
    assert_eq!((model.unfreeze("*"), model.freeze("2.weight"), model.freeze("*.bias")), (Ok(3), Ok(1), Ok(1)));
    assert_eq!(trained(), ["1.weight"]);
    assert_says(model.freeze("weight").unwrap_err(), &["no parameter matches `weight`", "0.weight"]);
}

#[test]
fn a_deep_copy_keeps_ties_and_flags_and_serves_while_training_goes_on() {
    let model = tied_model(0);
    model.freeze("1.bias").unwrap();
    let (copy, before) = (model.deep_copy(), values(&model));
    let serve = |model: &Sequential| model.forward(&Tensor::new([5i64]), Mode::Eval);
    let answer = serve(&model);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..20).for_each(|_| assert_eq!(serve(&copy), answer)));
        let optimizer = Sgd::new(&model, 0.1);
        (0..20).for_each(|_| optimizer.step(&gradients(&model)));
    });
    assert_ne!(serve(&model), answer);
    assert_eq!(values(&copy), before);
    assert_eq!(copy.summary().to_string(), model.summary().to_string());
}

#[test]
fn a_blend_moves_each_variable_once() {
    let (average, model) = (tied_model(0), tied_model(1));
    gradients(&model);
    let before = values(&average);
    average.blend_toward(&model, 0.25);
    for (((_, found), (_, start)), (_, goal)) in values(&average).into_iter().zip(before).zip(values(&model)) {
        let expected = if goal.dtype().is_float() { start * 0.75 + goal * 0.25 } else { goal };
        assert_relative_eq!(found, expected, epsilon = 1e-6);
    }
    average.blend_toward(&model, 1.0);
    assert_eq!(values(&average), values(&model));

    let longer = tied_model(2).layer(LayerNorm::new(300));
    assert_says(panic_message(|| average.blend_toward(&longer, 0.5)), &["nothing", "`3.weight` [300]"]);
    assert_eq!(values(&average), values(&model));
}

#[test]
fn a_summary_counts_ties_once() {
    let model = tied_model(0);
    model.freeze("1.bias").unwrap();
    let expected = "\
0.weight               f32 [300, 4]  1,200
1.weight               f32 [4]           4
1.bias                 f32 [4]           4  frozen
1.running_mean         f32 [4]           4  buffer
1.running_var          f32 [4]           4  buffer
1.num_batches_tracked  i64 []            1  buffer
2.weight               f32 [300, 4]         tied to 0.weight
1,208 parameters, 1,204 trainable, 4,872 bytes";
    assert_eq!(model.summary().to_string(), expected);
}

#[test]
fn misuse_is_refused_with_the_reason() {
    let (rng, zeros) = (Rng::new(0), |shape: &[usize]| Tensor::zeros(shape, DType::F32));
    let gru = Gru::new(3, 2, RecurrentOptions::new(), &rng);
    assert_says(panic_message(|| BatchNorm::new(3).forward(&zeros(&[1, 3]), Mode::Train(&rng))), &["two values"]);
    assert_says(panic_message(|| BatchNorm::new(3).forward(&zeros(&[4, 1]), Mode::Eval)), &["[batch, 3, ..]"]);
    assert_says(panic_message(|| gru.forward(&zeros(&[4, 3]), None, Mode::Eval)), &["[batch, time, features]"]);
    assert_says(panic_message(|| gru.forward(&zeros(&[4, 5, 3]), Some(&zeros(&[4, 2])), Mode::Eval)), &["[1, 4, 2]"]);
    assert_says(panic_message(|| Conv1d::new(4, 3, 3, ConvOptions::new().groups(2), &rng)), &["2 groups"]);
    assert_says(panic_message(|| Conv2d::new(4, 3, [3, 3, 3], ConvOptions::new(), &rng)), &["[3, 3, 3]"]);
    assert_says(panic_message(|| MultiHeadAttention::new(10, 4, &rng)), &["4 heads", "10 features"]);
}

#[test]
fn a_module_may_be_generic_and_hold_tuples_maps_and_shared_parts() {
    use std::collections::{BTreeMap, HashMap};
    use std::sync::Arc;

    #[derive(Clone)]
    struct Scale(Variable, f64);
    module!(Scale { 0 } skip { 1 });

    #[derive(Clone)]
    struct Mixed<'a, S, M: Module + Clone, I: Clone + Into<Option<Vec<u8>>>, const N: usize> {
        pairs: [(S, Option<S>); N],
        shared: (Arc<M>, Arc<M>),
        by_task: HashMap<&'a str, S>,
        by_size: BTreeMap<u8, S>,
        note: I,
    }
    module!(Mixed<'a, S, M: Module + Clone, I: Clone + Into<Option<Vec<u8>>>, const N: usize> {
        pairs, shared, by_task, by_size
    } skip { note });

    struct Last<F: Fn(&Tensor) -> Tensor, I: Into<Vec<u8>>>(F, I);
    module!(Last<F: Fn(&Tensor) -> Tensor, I: Into<Vec<u8>>> {} skip { 0, 1 });
    struct Claused<M, F>(M, F);
    module!(Claused<M, F> where M: Module, F: Fn(&Tensor) -> Tensor, { 0 } skip { 1 });
    let claused = Claused(Linear::new(1, 1, &Rng::new(0)), Tensor::relu);
    assert_eq!((&claused.named_variables()[0].0[..], claused.1(&Tensor::new(2))), ("0.weight", Tensor::new(2)));
    let last = Last(Tensor::relu, "");
    assert_eq!((last.named_variables().len(), last.0(&Tensor::new(-1)), last.1), (0, Tensor::new(0), ""));

    let one = || Variable::new(Tensor::new(1.0));
    let scale = Arc::new(Scale(one(), 2.0));
    let (by_task, by_size) = (["c", "a", "b"].map(|task| (task, one())).into(), [(7, one())].into());
    let model =
        Mixed { pairs: [(one(), Some(one()))], shared: (scale.clone(), scale), by_task, by_size, note: vec![1] };
    let names: Vec<_> = model.named_variables().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names.join(" "), "pairs.0.0 pairs.0.1 shared.0.0 shared.1.0 by_task.a by_task.b by_task.c by_size.7");

    let copy = model.deep_copy();
    copy.shared.0.0.assign(copy.shared.0.1);
    assert_eq!([&copy, &model].map(|it| it.shared.1.0.read().item::<f64>()), [2.0, 1.0]);
    assert_eq!(copy.note, [1]);
}
