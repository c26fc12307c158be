//! ONNX export. The numbers of each model here are compared with onnxruntime's by `tests/interop/test_onnx.py`.

#[path = "../interop/exported.rs"]
mod exported;

use gradtape::function::{Function, Graph, OpenAxis, cond, scan, while_loop};
use gradtape::io::{OnnxOptions, fs, write_onnx};
use gradtape::nn::{BatchNorm, Conv2d, Embedding, LayerNorm, Linear, Lstm, TransformerBlock};
use gradtape::prelude::*;
use gradtape::{Interpolation, Pool, Result, Spec};

use crate::assert_fails;

fn normal<const N: usize>(shape: [usize; N]) -> Tensor {
    Rng::new(shape.iter().sum::<usize>() as u64).normal(shape, DType::F32)
}

fn batch() -> OpenAxis {
    OpenAxis::new("batch", 1..=6).at(0, 0)
}

/// Exports a closure for the shapes of the first call. The model must hold each of the `ops`.
#[track_caller]
fn export(
    name: &str,
    axes: &[OpenAxis],
    calls: &[Vec<Tensor>],
    ops: &[&str],
    body: &dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>,
) {
    let specs = Vec::from_iter(calls[0].iter().map(|x| x.spec().clone()));
    let function =
        if axes.is_empty() { Function::trace(&specs, body) } else { Function::trace_open(&specs, axes, body) };
    let path = exported::export(name, &function.unwrap(), &OnnxOptions::new(), calls).unwrap();
    let bytes = fs::read(path).unwrap();
    for op in ops {
        // Field 4 of a node is its op.
        assert!(holds(&bytes, &[&[4 << 3 | 2, op.len() as u8], op.as_bytes()].concat()), "{name} has no {op}");
    }
}

fn holds(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

/// A value, and the gradient of the sum of its squares for each of some tensors.
fn with_gradients(sources: &[Tensor], body: impl FnOnce() -> Result<Tensor>) -> Result<Vec<Tensor>> {
    let (tape, sources) = (GradientTape::new(), sources.to_vec());
    tape.watch(&sources);
    let y = body()?;
    Ok([vec![y.clone()], tape.gradient(&y.square().mean(..), OrZeros(&sources))?].concat())
}

#[test]
fn a_cnn_has_the_layers_of_onnx_and_its_gradient() {
    let rng = Rng::new(0);
    let (first, norm) = (Conv2d::new(1, 4, 3, ConvOptions::new().padding(1), &rng), BatchNorm::new(4));
    let (second, head) = (Conv2d::new(4, 6, 3, ConvOptions::new().stride(2).groups(2), &rng), Linear::new(6, 10, &rng));
    norm.forward(&(normal([5, 4, 3]) * 2.0 + 1.0), Mode::Train(&rng));
    let forward = |x: &Tensor, pool: &dyn Fn(Tensor) -> Tensor| {
        let x = norm.forward(&first.forward(x), Mode::Eval).relu().max_pool2d(Pool::new(2).ceil_mode(true));
        head.forward(&pool(second.forward(&x).group_norm(2, 1.0, 0.0, 1e-5).gelu()).flatten(1..))
    };
    let open = [batch(), OpenAxis::new("height", 9..=40).at(0, 2), OpenAxis::new("width", 9..=40).at(0, 3)];
    let calls = [[2, 1, 12, 12], [1, 1, 9, 40], [6, 1, 23, 17], [7, 1, 12, 12]].map(|shape| vec![normal(shape)]);
    let ops =
        ["Conv", "BatchNormalization", "Relu", "MaxPool", "InstanceNormalization", "Gelu", "GlobalAveragePool", "Gemm"];
    export("cnn", &open, &calls, &ops, &|x| Ok(vec![forward(&x[0], &|x| x.adaptive_avg_pool2d(1))]));

    let calls = [[2, 1, 12, 12], [1, 1, 12, 12], [6, 1, 12, 12]].map(|shape| vec![normal(shape)]);
    export("cnn-gradients", &[batch()], &calls, &["ConvTranspose", "AveragePool"], &|x| {
        let tape = GradientTape::new();
        tape.watch(&x[0]);
        let loss = forward(&x[0], &|x| x.avg_pool2d(2)).square().mean(..);
        let (of_x, [of_first, of_second]) = tape.gradient(&loss, (&x[0], [&first.weight, &second.weight]))?;
        Ok(vec![loss, of_x, of_first, of_second])
    });
}

#[test]
fn images_of_any_size_are_resampled() {
    let (weight, open) = (normal([2, 2, 3, 3]), [OpenAxis::new("side", 4..=20).at(0, 2).at(0, 3)]);
    let calls = [[1, 2, 4, 4], [1, 2, 9, 9], [1, 2, 20, 20], [1, 2, 8, 9]].map(|shape| vec![normal(shape)]);
    export("resampled", &open, &calls, &["Resize"], &|x| {
        let (side, halving) = (x[0].shape()[2], ConvOptions::new().stride(2).padding(1));
        let padded = x[0].pad([[0, 0], [0, 0], [0, side.next_multiple_of(4) - side], [1, 1]], 0.0);
        let resized = [Interpolation::Linear, Interpolation::Nearest].map(|mode| x[0].resize(10, mode));
        let halved = with_gradients(x, || Ok(x[0].conv2d(&weight, None, &halving)))?;
        Ok([vec![padded.max_pool2d(2)], resized.into(), halved].concat())
    });
}

#[test]
fn an_lstm_scans_any_length() {
    let rng = Rng::new(0);
    let (from_input, from_hidden) = (Linear::new(3, 16, &rng), Linear::new(4, 16, &rng));
    let open = [batch(), OpenAxis::new("time", 1..=9).at(0, 1)];
    let calls = [[2, 5, 3], [1, 1, 3], [6, 9, 3], [1, 7, 3]].map(|shape| vec![normal(shape)]);
    export("lstm", &open, &calls, &["Scan"], &|x| {
        with_gradients(x, || {
            let zeros = Tensor::zeros([x[0].shape()[0], 4], DType::F32);
            let (_, outputs) = scan((zeros.clone(), zeros), x[0].transpose(0, 1), |(hidden, cell), x| {
                let gates = (from_input.forward(&x) + from_hidden.forward(&hidden)).chunk(4, -1);
                let cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
                let hidden = gates[3].sigmoid() * cell.tanh();
                ((hidden.clone(), cell), hidden)
            })?;
            Ok(outputs.transpose(0, 1))
        })
    });
    let layer = Lstm::new(3, 4, Default::default(), &rng);
    let calls = [[2, 5, 3], [1, 5, 3]].map(|shape| vec![normal(shape)]);
    export("lstm-layer", &[batch()], &calls, &[], &|x| Ok(vec![layer.forward(&x[0], None, Mode::Eval).0]));
}

/// The model of `examples/char_gpt.rs`.
#[test]
fn a_gpt_takes_any_batch_and_length() {
    let (rng, alphabet, width) = (Rng::new(0), 30, 128);
    let (tokens, positions) = (Embedding::new(alphabet, width, &rng), Variable::new(normal([64, width]) * 0.1));
    tokens.weight.assign(normal([alphabet, width]) * 0.1);
    let block =
        |_| TransformerBlock::new(width, 4, 4 * width, &rng).causal(true).norm_first(true).activation(Tensor::gelu);
    let (blocks, norm) = ([0; 3].map(block), LayerNorm::new(width));
    let open = [batch(), OpenAxis::new("time", 1..=64).at(0, 1)];
    let mut calls =
        Vec::from([[1, 1], [1, 9], [3, 9], [3, 64], [2, 65]].map(|it| vec![rng.integers(it, 0..alphabet as i64)]));
    calls.extend([-1i64, alphabet as i64].map(|bad| vec![Tensor::new([[0, bad]])]));
    export("char_gpt", &open, &calls, &["Gather", "LayerNormalization", "Softmax", "Gelu"], &|x| {
        let x = tokens.forward(&x[0]) + positions.read().narrow(0, 0, x[0].shape()[1]);
        let x = blocks.iter().fold(x, |x, block| block.forward(&x, Mode::Eval));
        Ok(vec![norm.forward(&x).linear(&tokens.weight, None)])
    });
}

#[test]
fn constants_follow_the_sizes() {
    let open = [OpenAxis::new("time", 2..=100).at(0, 0).at(1, 1).multiple_of(2)];
    let calls = [[2, 2], [38, 38], [100, 100], [7, 7], [4, 6]].map(|[a, b]| vec![normal([a, 4]), normal([3, b])]);
    export("constants", &open, &calls, &[], &|x| {
        let time = x[0].shape()[0];
        let (steps, mask) = (Tensor::arange(0, time, 1, DType::F32), Tensor::ones([time, time], DType::F32).tril(0));
        let mixed = x[1].matmul(mask).matmul(&x[0] + steps.sin().unsqueeze(1)) / (time as f64).sqrt();
        Ok(vec![mixed, x[0].narrow(0, time / 2, time / 2), Tensor::new([time as i64 - 1, 4]), x[0].var(0, 1)])
    });
}

#[test]
fn control_flow_has_its_gradients_and_checks() {
    let scale = Variable::new(Tensor::new(0.6f32));
    let calls = [[3.0f32, 9.0], [-4.0, 0.5], [0.1, 0.2], [f32::NAN, 5.0]].map(|x| vec![Tensor::new(x)]);
    export("control", &[], &calls, &["If", "Loop"], &|x| {
        with_gradients(x, || {
            let x = cond(&x[0].sum(..).lt(0.0), || Ok(x[0].square()), || x[0].check_numerics("x"))?;
            while_loop(x, |x| x.max(..).gt(1.0), |x| (x * &scale).check_numerics("step"))
        })
    });
    let calls = [vec![normal([3, 4])], vec![normal([1, 4])], vec![normal([2, 4]) * 1e3]];
    export("mapped", &[batch()], &calls, &[], &|x| {
        let total = Variable::new(Tensor::zeros([4], DType::F32));
        scan((), x[0].clone(), |(), row| Ok((total.assign_add(row.check_range(-99.0, 99.0, "row")?), ())))?;
        let slopes =
            vmap(x[0].clone(), |x| grad(&x, |x| cond(&x.sum(..).gt(0.0), || x.exp().sum(..), || x.sin().sum(..))))?;
        Ok(vec![total.read() + Rng::new(1).normal([4], DType::F32), slopes, x[0].clone(), x[0].clone()])
    });
}

/// Each is a pair of ops that onnxruntime fuses.
#[test]
fn neighbours_keep_their_meaning() {
    export("neighbours", &[], &[vec![normal([3, 2]), normal([3]), normal([1, 2, 4, 4]) - 2.0]], &[], &|x| {
        let padded = || x[2].pad([[0, 0], [0, 0], [1, 1], [1, 1]], 0.0);
        let averages = (padded() * 1.5).pad([[0, 0], [0, 0], [1, 0], [0, 1]], 0.0);
        Ok(vec![
            x[0].t().matmul(&x[1]),
            x[1].linear(x[0].t(), None),
            padded().max_pool2d(3),
            averages.avg_pool2d(Pool::new(3).padding(1).count_include_pad(false)),
            x[2].relu().clamp(-1.0, 0.25),
        ])
    });
}

#[test]
fn systems_of_any_size_are_solved() {
    let open = [batch(), OpenAxis::new("rows", 1..=5).at(0, 1).at(0, 2)];
    let mut calls = Vec::from([[1, 1, 1], [3, 2, 2], [2, 5, 5]].map(|shape| vec![normal(shape)]));
    calls.push(vec![Tensor::zeros([1, 3, 3], DType::F32)]);
    export("systems", &open, &calls, &["Loop"], &|x| {
        let definite = x[0].matmul(x[0].t()) + Tensor::eye(x[0].shape()[1], DType::F32);
        Ok(vec![x[0].inverse()?, x[0].det(), definite.cholesky()?])
    });
}

#[test]
fn every_dtype_is_computed_on() {
    let x = Tensor::new([[1.5f32, -300.25, 0.0], [3e10, f32::NAN, 7.0]]);
    for dtype in crate::DTYPES {
        export(&format!("dtype-{dtype}"), &[], &[vec![x.clone()]], &[], &|x| {
            let y = x[0].cast(dtype);
            let flipped = y.flip(1).pad([[0, 0], [1, -1]], 1);
            let results =
                [y.maximum(&flipped), &y + &flipped, y.lt(&flipped).select(&y, &flipped), y.max(1), y.sort(1).1];
            Ok(results.iter().chain([&y.argmin(1)]).map(|it| it.cast(DType::F64)).collect())
        });
    }
}

#[test]
fn weights_can_go_to_a_file_of_their_own() {
    let (layer, table) = (Linear::new(600, 500, &Rng::new(0)), normal([500]));
    let function = function(|[x]| layer.forward(x) * &table).trace([&normal([2, 600])]).unwrap();
    let options = OnnxOptions::new().external_data(true);
    let path = exported::export("external", &function, &options, &[vec![normal([2, 600])]]).unwrap();
    let (model, data) = (fs::read(&path).unwrap(), fs::read(path.with_extension("onnx.data")).unwrap());
    assert!(model.len() < 1000 && holds(&model, b"external.onnx.data"));
    assert_eq!(data[..4], layer.weight.read().at((0, 0)).item::<f32>().to_le_bytes());
}

#[test]
fn inputs_and_outputs_have_their_names() {
    let weight = Variable::new(normal([2])).named("v2");
    let function = function(|[x]| (x * &weight, x.clone())).trace([&normal([2])]).unwrap();
    let named =
        |inputs: &[&str], outputs: &[&str]| OnnxOptions::new().inputs(inputs.to_vec()).outputs(outputs.to_vec());
    let path = exported::export("named", &function, &named(&["v2"], &["scaled", "v3"]), &[vec![normal([2])]]).unwrap();
    assert!(holds(&fs::read(path).unwrap(), b"scaled"));
    let write = |options| write_onnx("mem://misnamed.onnx", &function, &options);
    assert_fails(write(named(&["x"], &["y"])), Code::InvalidArgument, &["2 outputs"]);
    assert_fails(write(named(&["x"], &["y", "x"])), Code::InvalidArgument, &["\"x\""]);
    assert!(fs::read("mem://misnamed.onnx").is_err());
}

#[test]
fn what_onnx_cannot_say_is_named_with_its_line() {
    let (rng, total) = (Rng::new(0), Variable::new(Tensor::new(0.0f32)));
    let write = |function: Result<Function>| write_onnx("mem://refused.onnx", &function?, &OnnxOptions::new());
    let refuses = |line: u32, words: [&str; 2], body: &dyn Fn(&Tensor) -> Tensor| {
        let function = Function::trace(&[Spec::new([2, 2], DType::F32)], |x| body(&x[0]));
        assert_fails(write(function), Code::Unimplemented, &[&format!("{}:{line}:", file!()), words[0], words[1]]);
    };
    refuses(line!(), ["Lgamma", "lacks"], &|x| x.lgamma() + 1.0);
    refuses(line!(), ["Svdvals", "Svd"], &|x| x.svdvals().unwrap());
    refuses(line!(), ["generator", "Mode::Eval"], &|x| x.dropout(0.5, &rng));
    refuses(line!(), ["Assign", "variable"], &|x| (total.assign(x.sum(..)), x.exp()).1);

    let (specs, open) = ([Spec::new([1, 1, 4], DType::F32)], [OpenAxis::new("time", 2..=9).at(0, 2)]);
    let whole = Function::trace_open(&specs, &open, |x| x[0].max_pool1d(x[0].shape()[2]));
    assert_fails(write(whole), Code::Unimplemented, &["MaxPool", file!(), "open sizes"]);

    let mut graph = Graph::new();
    let x = graph.parameter([None], DType::F32);
    assert_fails(write(graph.finish(&[x])), Code::InvalidArgument, &["trace_open"]);
    assert_fails(write(Function::trace(&specs, |_| ())), Code::InvalidArgument, &["nothing"]);
}
