//! Products and reductions that are fused to run on stripes of the batch give what eager code gives.

use gradtape::function::Function;
use gradtape::prelude::*;
use gradtape::{CrossEntropyOptions, Interpolation, Reduction, with_thread_count};

use crate::{assert_all_close, normal, op_names};

/// No number of threads here divides the batch.
const SHAPE: [usize; 4] = [13, 4, 48, 8];

/// From an `x` of `SHAPE` and an `[8, 8]` weight.
type Layer = fn(&Tensor, &Tensor) -> Tensor;

/// A constant, since a draw within the trace would end the region.
fn labels(shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product()).map(|at: usize| (at * at % 11 % 8) as i64).collect(), shape).unwrap()
}

fn classified(x: &Tensor, reduction: Reduction) -> Tensor {
    let (logits, options) = (x.reshape([-1, 8]), CrossEntropyOptions::from(reduction).ignore_index(3));
    logits.cross_entropy_with(labels(&logits.shape()[..1]), options)
}

/// Each with the ops of its own that must run in stripes.
const LAYERS: &[(&str, &str, Layer)] = &[
    ("linear", "Linear", |x, w| x.linear(w, w.at(0))),
    ("batched product", "Permute MatMul", |x, _| x.t().matmul(x)),
    ("broadcast product", "Slice MatMul", |x, _| x.matmul(x.at((.., ..1, ..8)))),
    ("product over the batch", "Reshape", |x, _| x.reshape([-1, 8]).t().matmul(x.reshape([-1, 8]))),
    ("reductions within", "Max Sum", |x, _| (x - x.mean(Keep([1, 2]))).max(2) * x.sum(2)),
    ("sum over the batch", "Sum", |x, _| x.sum(0).sin()),
    ("centred on the batch", "", |x, _| x - x.mean(0) * x.max(0)),
    ("softmax", "Softmax LogSoftmax", |x, _| x.softmax(-1) + x.log_softmax(2)),
    ("softmax over the batch", "Permute", |x, _| x.softmax(0)),
    ("row norms", "LayerNorm RmsNorm LayerNormGrad RmsNormGrad", |x, w| {
        x.layer_norm(w.at(0), w.at(1), 0.1).rms_norm(w.at(2), 0.1)
    }),
    ("group norm", "GroupNorm GroupNormGrad", |x, w| x.group_norm(2, w.at((0, ..4)), w.at((1, ..4)), 0.1)),
    ("batch norm", "", |x, w| x.batch_norm(w.at((0, ..4)), w.at((1, ..4)), 0.1).0),
    ("convolution", "Conv ConvTranspose ConvWeightGradient", |x, w| {
        x.conv2d(w.reshape([4, 4, 2, 2]), w.at((0, ..4)), ConvOptions::new().stride(2))
    }),
    ("pooling", "MaxPool AvgPool Resize MaxPoolGrad", |x, _| {
        x.max_pool2d(2) * x.avg_pool2d(2) + x.resize([24, 4], Interpolation::Linear)
    }),
    ("attention", "Attention AttentionGradient", |x, _| {
        x.attention(x.sin(), x.cos(), AttentionOptions::new().causal(true))
    }),
    ("masked attention", "Attention", |x, _| {
        x.attention(x, x, AttentionOptions::new().mask(x.at((.., ..1, .., ..1)).t()))
    }),
    ("slices", "Split Slice", |x, _| Tensor::concat(&[x.chunk(2, 1).remove(1), x.at((.., 1..3)), x.flip(0)], 1)),
    ("slices of the batch", "", |x, _| x.at(1..) * x.at(..12)),
    ("turned", "Contiguous", |x, _| x.transpose(0, 2).contiguous().reshape([6, -1, 2]).softmax(-1)),
    ("lookup", "Take", |x, w| x * w.take(labels(&SHAPE[..3]), 0)),
    ("running", "CumSum Flip ArgSort Gather", |x, _| x.cumsum(2).flip(1).sort(-1).0),
    ("spread", "LogSumExp Norm", |x, _| x.logsumexp(2) * x.norm(2.0, 2)),
    ("mean loss", "CrossEntropy", |x, _| classified(x, Reduction::Mean)),
    ("summed loss", "CrossEntropy", |x, _| classified(x, Reduction::Sum)),
    ("loss of each", "CrossEntropy CrossEntropyGrad", |x, _| classified(x, Reduction::None)),
];

/// Enough products that stripes pay. The backward pass needs none of the inner values.
fn stem(x: &Tensor, w: &Tensor) -> Tensor {
    let turn = normal(2, [8, 8]) / 3.0;
    (0..5).fold(x.matmul(w), |x, _| x.matmul(&turn)).tanh()
}

fn striped(inputs: &[Tensor], wanted: &str, body: impl Fn(&[Tensor]) -> Vec<Tensor>) -> Function {
    let specs: Vec<_> = inputs.iter().map(|x| x.spec().clone()).collect();
    let function = Function::trace(&specs, body).unwrap();
    let graph = function.optimized(&specs).unwrap();
    let regions = graph.nodes().iter().filter(|node| node.op().name() == "Striped");
    let within: Vec<_> =
        regions.flat_map(|it| op_names(it.attrs().object::<Function>("body").unwrap().graph())).collect();
    for op in wanted.split_whitespace().chain(["MatMul"]) {
        assert!(within.contains(&op), "{op} does not run in stripes, only {within:?}");
    }
    function
}

#[test]
fn values_and_gradients_are_those_of_eager_code() {
    let inputs = [normal(0, SHAPE), normal(1, [8, 8]) / 3.0];
    for (name, ops, layer) in LAYERS {
        println!("{name}");
        let step = |inputs: &[Tensor]| {
            let tape = GradientTape::new();
            tape.watch(inputs);
            let y = layer(&stem(&inputs[0], &inputs[1]), &inputs[1]);
            let loss = y.sin().mean(..);
            [tape.gradient(&(&loss * y.numel()), inputs).unwrap(), vec![y, loss]].concat()
        };
        let (function, want) = (striped(&inputs, ops, step), step(&inputs));
        for threads in [1, 2, 3] {
            assert_all_close(&with_thread_count(threads, || function.call(&inputs.each_ref())).unwrap(), &want);
        }
    }
}

#[test]
fn a_fault_in_one_stripe_is_reported_for_the_whole() {
    let inputs = [normal(0, [4096, 8]), normal(1, [8, 8]), labels(&[4096]).with_slice(4000, 9)];
    let loss = |inputs: &[Tensor]| vec![stem(&inputs[0], &inputs[1]).cross_entropy(&inputs[2])];
    let function = striped(&inputs, "CrossEntropy", loss);
    let error = with_thread_count(2, || function.call(&inputs.each_ref())).unwrap_err();
    crate::assert_mentions(error, &["CrossEntropy", "[4096, 8]", "9"]);
}
