//! Each layer against PyTorch, from PyTorch's saved weights. `tests/fixtures/nn/make.py` made the fixture.

use std::collections::BTreeMap;

use approx::assert_relative_eq;
use gradtape::io::{LoadOptions, TensorFile, load_tensors};
use gradtape::nn::*;
use gradtape::prelude::*;
use gradtape::{AttentionOptions, ConvOptions, Pool};

fn stored(case: &str, kind: &str) -> BTreeMap<String, Tensor> {
    let file = TensorFile::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/nn/layers.safetensors")).unwrap();
    let prefix = format!("{case}/{kind}/");
    file.entries().iter().filter_map(|it| Some((it.name().strip_prefix(&prefix)?.into(), it.read().unwrap()))).collect()
}

fn assert_matches(case: &str, kind: &str, found: BTreeMap<String, Tensor>) {
    let expected = stored(case, kind);
    assert!(found.keys().eq(expected.keys()), "{case}: {kind} has {:?}, not {:?}", found.keys(), expected.keys());
    for (name, value) in found {
        println!("{case}/{kind}/{name}");
        assert_relative_eq!(value, expected[&name], epsilon = 1e-11, max_relative = 1e-11);
    }
}

fn check<M: Module>(case: &str, layer: M, forward: impl Fn(&M, &[Tensor]) -> Vec<Tensor>) {
    let layer = layer.into_dtype(DType::F64);
    compare(case, &layer, &|inputs| forward(&layer, inputs));
}

fn compare(case: &str, layer: &dyn Module, forward: &dyn Fn(&[Tensor]) -> Vec<Tensor>) {
    load_tensors(layer, stored(case, "state"), &LoadOptions::new()).unwrap();
    let [inputs, seeds] = ["input", "seed"].map(|kind| stored(case, kind).into_values().collect::<Vec<_>>());
    let floats: Vec<_> = inputs.iter().filter(|input| input.dtype().is_float()).collect();
    let numbered = |tensors: Vec<Tensor>| tensors.into_iter().enumerate().map(|(index, it)| (index.to_string(), it));

    let tape = GradientTape::new();
    tape.watch(&floats);
    let outputs = forward(&inputs);
    let targets: Vec<_> = outputs.iter().zip(&seeds).map(|(output, seed)| Seeded(output, seed)).collect();
    let (for_inputs, for_layer) = tape.gradient(&targets[..], (&floats, layer)).unwrap();

    assert_matches(case, "output", numbered(outputs).collect());
    let for_layer = for_layer.into_iter().map(|(name, _, gradient)| (name, gradient));
    let places = (0..inputs.len()).filter(|&index| inputs[index].dtype().is_float()).map(|index| index.to_string());
    assert_matches(case, "gradient", places.zip(for_inputs).chain(for_layer).collect());
    let buffers = layer.named_variables().into_iter().filter(|(_, variable)| variable.is_buffer());
    assert_matches(case, "after", buffers.map(|(name, variable)| (name, variable.read())).collect());
}

fn check_training(case: &str, layer: impl Layer) {
    check(case, layer, |layer, x| vec![layer.forward(&x[0], Mode::Train(&Rng::new(0)))]);
}

fn check_evaluating(case: &str, layer: impl Layer) {
    check(case, layer, |layer, x| vec![layer.forward(&x[0], Mode::Eval)]);
}

#[test]
fn linear_and_embedding() {
    let rng = Rng::new(0);
    check_training("linear", Linear::new(4, 3, &rng));
    check_training("linear_without_bias", Linear::new(4, 3, &rng).without_bias());
    check_training("embedding", Embedding::new(5, 3, &rng));
    check_training("embedding_with_padding", Embedding::new(5, 3, &rng).padding_index(2));
    let tokens = Embedding::new(5, 3, &rng);
    let head = Linear { weight: tokens.weight.clone(), bias: None };
    check_training("tied", Sequential::new().layer(tokens).function(Tensor::tanh).layer(head));
}

#[test]
fn convolutions() {
    let (rng, options) = (Rng::new(0), ConvOptions::new);
    check_training("conv1d", Conv1d::new(4, 2, 3, options().stride(2).padding(1).groups(2), &rng));
    check_training("conv2d", Conv2d::new(2, 3, [3, 2], options().padding([1, 0]).dilation([1, 2]), &rng));
    let transposed = ConvTranspose1d::new(2, 3, 3, options().stride(2).output_padding(1), &rng);
    check_training("conv_transpose1d", transposed.without_bias());
    check_training("conv_transpose2d", ConvTranspose2d::new(4, 2, 2, options().stride(2).padding(1).groups(2), &rng));
}

#[test]
fn normalisations_and_dropout() {
    check_training("layer_norm", LayerNorm::new(4));
    check_training("layer_norm_without_bias", LayerNorm::new(4).eps(0.1).without_bias());
    check_training("rms_norm", RmsNorm::new(4));
    check_training("group_norm", GroupNorm::new(2, 4));
    check_training("batch_norm1d", BatchNorm::new(3).momentum(0.3));
    check_training("batch_norm2d", BatchNorm::new(3));
    check_evaluating("batch_norm_eval", BatchNorm::new(3).eps(0.1));
    check_evaluating("dropout_eval", Dropout::new(0.5));
}

#[test]
fn pooling_and_sequential() {
    let rng = Rng::new(0);
    check_training("max_pool1d", MaxPool1d::new(Pool::new(3).stride(2)));
    check_training("adaptive_avg_pool2d", AdaptiveAvgPool2d::new([2, 3]));
    let features = Sequential::new().layer(Conv2d::new(1, 2, 3, ConvOptions::new(), &rng)).function(Tensor::relu);
    let pooled = features.layer(MaxPool2d::new(2)).layer(AvgPool2d::new(Pool::new(2).stride(1)));
    check_training("sequential", pooled.layer(Flatten).layer(Linear::new(4, 3, &rng)));
}

#[test]
fn recurrent_networks() {
    let rng = Rng::new(0);
    let stacked = RecurrentOptions::new().layers(2).bidirectional(true);
    for (suffix, options) in [("", RecurrentOptions::new()), ("_stacked", stacked)] {
        check(&format!("lstm{suffix}"), Lstm::new(3, 2, options, &rng), |lstm, x| {
            let (output, [hidden, cell]) = lstm.forward(&x[0], x[1..].try_into().ok(), Mode::Train(&rng));
            vec![output, hidden, cell]
        });
        check(&format!("gru{suffix}"), Gru::new(3, 2, options, &rng), |gru, x| {
            let (output, hidden) = gru.forward(&x[0], x.get(1), Mode::Train(&rng));
            vec![output, hidden]
        });
    }
}

#[test]
fn attention_and_transformer() {
    let rng = Rng::new(0);
    // A dropout too small to drop anything takes the path that stores the attention weights.
    for dropout in [0.0, 1e-300] {
        check("attention", MultiHeadAttention::new(4, 2, &rng).dropout(dropout), |layer, x| {
            vec![layer.forward(&x[0], &x[1], &x[2], AttentionOptions::new().mask(&x[3]), Mode::Train(&rng))]
        });
        let block = TransformerBlock::new(4, 2, 6, &rng).dropout(dropout).activation(Tensor::gelu);
        check("transformer_like_gpt", block.norm_first(true).causal(true), |block, x| {
            vec![block.forward_masked(&x[0], &x[1], Mode::Train(&rng))]
        });
    }
    check_evaluating("transformer", TransformerBlock::new(4, 2, 6, &rng));
}

#[test]
fn attention_weights_give_what_attention_does_even_for_a_query_that_sees_nothing() {
    let rng = Rng::new(0);
    let [q, k, v] = [[2, 3, 4], [2, 5, 4], [2, 5, 2]].map(|shape| rng.normal(shape, DType::F64));
    let blind = Tensor::new([[true], [false], [true]]);
    let options = AttentionOptions::new;
    for options in
        [options().causal_offset(1).scale(0.3), options().mask(&blind), options().mask(blind.cast(DType::F64).log())]
    {
        let weights = q.attention_weights(&k, options.clone());
        assert_relative_eq!(weights.matmul(&v), q.attention(&k, &v, options), epsilon = 1e-12);
    }
}

#[test]
fn recurrent_networks_with_lengths() {
    let (rng, stacked) = (Rng::new(0), RecurrentOptions::new().layers(2).bidirectional(true));
    check("lstm_padded", Lstm::new(3, 2, stacked, &rng), |lstm, x| {
        let (output, [hidden, cell]) = lstm.forward_padded(&x[0], &x[1], x[2..].try_into().ok(), Mode::Eval);
        vec![output, hidden, cell]
    });
    check("gru_padded", Gru::new(3, 2, stacked, &rng), |gru, x| {
        let (output, hidden) = gru.forward_padded(&x[0], &x[1], None, Mode::Eval);
        vec![output, hidden]
    });
}

#[test]
fn lengths_hide_even_nans_and_may_change_under_a_trace() {
    let gru = Gru::new(1, 2, RecurrentOptions::new().bidirectional(true), &Rng::new(0)).into_dtype(DType::F64);
    let slopes = |x: &Tensor, lengths: &Tensor| {
        let tape = GradientTape::new();
        let (output, hidden) = gru.forward_padded(x, lengths, None, Mode::Eval);
        tape.gradient(&(output.sum(..) + hidden.sum(..)), &gru).map(|all| all["weight_ih_l0_reverse"].clone())
    };
    let traced = function(|[x, lengths]| slopes(x, lengths));
    let x = Tensor::new([[[1.0], [2.0], [f64::NAN]]]);
    for length in [1, 2] {
        let lengths = Tensor::new([length as i32]);
        let unpadded = slopes(&x.narrow(1, 0, length), &lengths).unwrap();
        assert_relative_eq!(slopes(&x, &lengths).unwrap(), unpadded, epsilon = 1e-12);
        assert_relative_eq!(traced.call([&x, &lengths]).unwrap(), unpadded, epsilon = 1e-12);
    }
    crate::assert_says(traced.call([&x, &Tensor::new([4])]).unwrap_err(), &["`lengths`", "[0, 3]"]);
    assert_eq!(gru.forward_padded(&x, &Tensor::new([0]), None, Mode::Eval).1, Tensor::zeros([2, 1, 2], DType::F64));
}

#[test]
fn padding_masks_and_the_decoder() {
    let rng = Rng::new(0);
    for as_float in [false, true] {
        check("attention_padded", MultiHeadAttention::new(4, 2, &rng), |layer, x| {
            let options =
                AttentionOptions::new().mask(if as_float { x[3].cast(DType::F64).log() } else { x[3].clone() });
            vec![layer.forward_padded(&x[0], &x[1], &x[1], &x[2], options, Mode::Eval)]
        });
    }
    let block = || TransformerBlock::new(4, 2, 6, &rng);
    check("transformer_padded", block(), |block, x| vec![block.forward_padded(&x[0], &x[1], Mode::Eval)]);
    let decoder = || DecoderBlock::new(4, 2, 6, &rng);
    check("decoder", decoder(), |block, x| vec![block.forward(&x[0], &x[1], Mode::Eval)]);
    check("decoder_padded", decoder().dropout(0.0).activation(Tensor::gelu).norm_first(true), |block, x| {
        vec![block.forward_padded(&x[0], Some(&x[2]), &x[1], Some(&x[3]), Mode::Train(&rng))]
    });
    check("decoder_padded", decoder().causal(false).activation(Tensor::gelu).norm_first(true), |block, x| {
        let own = Tensor::ones([3, 3], DType::Bool).tril(0).logical_and(x[2].reshape([2, 1, 1, 3]));
        vec![block.forward_masked(&x[0], Some(&own), &x[1], Some(&x[3].reshape([2, 1, 1, 2])), Mode::Eval)]
    });
    let (x, ones) = (Tensor::ones([2, 3, 4], DType::F32), Tensor::ones([2, 3], DType::I64));
    crate::assert_says(
        crate::panic_message(|| block().forward_padded(&x, &ones, Mode::Eval)),
        &["of bool", "i64[2, 3]"],
    );
}

#[test]
fn volumes() {
    let (rng, spread) = (Rng::new(0), ConvOptions::new().dilation([2, 1, 1]).groups(2));
    check_training("conv3d", Conv3d::new(4, 2, [2, 3, 1], spread.clone().stride([2, 1, 1]).padding([1, 0, 1]), &rng));
    let options = spread.stride([3, 2, 1]).padding([1, 0, 0]).output_padding([2, 1, 0]);
    check_training("conv_transpose3d", ConvTranspose3d::new(2, 4, 2, options, &rng));
    let overhanging = |size| Pool::new(size).padding(1).ceil_mode(true);
    check_training("max_pool3d", MaxPool3d::new(overhanging(2).stride([2, 1, 2]).dilation([2, 1, 1])));
    check_training("avg_pool3d", AvgPool3d::new(overhanging(3).stride(2).count_include_pad(false)));
    check_training("avg_pool3d_divided", AvgPool3d::new(Pool::new(2).divisor_override(3)));
}
