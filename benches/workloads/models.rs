//! The eight workloads. `peers/time_torch.py` defines them, and `tests/workloads` holds them to it.

use std::sync::OnceLock;

use gradtape::function::{Function, scan};
use gradtape::optim::{Adam, AdamW, Optimizer};
use gradtape::prelude::*;
use gradtape::{AttentionOptions, ConvOptions, Result};

use super::data::Data;

/// From a workload's inputs to its loss, followed by its gradients.
type Step = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;
pub type Builder = fn(&Data) -> Workload;

/// The inputs stand apart from the step, so that a tracer cannot take them for constants.
pub struct Workload {
    pub inputs: Vec<Tensor>,
    pub step: Step,
    /// The same work with `scan` or `vmap` in place of a Rust loop, as one would write it for tracing.
    rolled: Option<Step>,
    /// Whether the step uses its gradients to change weights.
    trains: bool,
}

impl Workload {
    /// A step that changes nothing, and is written the same way for tracing.
    #[allow(dead_code)]
    pub fn of(inputs: Vec<Tensor>, step: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static) -> Self {
        Self { inputs, step: Box::new(step), rolled: None, trains: false }
    }

    /// A training step that does not return its gradients, as the peers' do not. A compiler then need not store them.
    #[allow(dead_code)]
    pub fn loss_only(self) -> Self {
        let Self { step, trains, .. } = self;
        let kept = if trains { 1 } else { usize::MAX };
        Self { step: Box::new(move |inputs| Ok(step(inputs)?.into_iter().take(kept).collect())), ..self }
    }

    /// The step as a function, which is traced within its first call.
    pub fn traced(self) -> Self {
        let (body, function) = (self.rolled.unwrap_or(self.step), OnceLock::new());
        let step = move |inputs: &[Tensor]| {
            let trace = || Function::trace(&inputs.iter().map(|x| x.spec().clone()).collect::<Vec<_>>(), &body);
            function.get_or_init(trace).clone()?.call(&inputs.iter().collect::<Vec<_>>())
        };
        Self { step: Box::new(step), rolled: None, ..self }
    }
}

pub const WORKLOADS: [(&str, Builder); 8] = [
    ("chain", chain),
    ("pointwise", pointwise),
    ("mlp", mlp),
    ("cnn", cnn),
    ("lstm", lstm),
    ("gpt", gpt),
    ("pinn", pinn),
    ("per_example", per_example),
];

/// A step that differentiates `loss` with respect to its inputs.
fn differentiating(inputs: Vec<Tensor>, loss: impl Fn(&[Tensor]) -> Tensor + Send + Sync + 'static) -> Workload {
    let step = move |inputs: &[Tensor]| {
        let tape = GradientTape::new();
        tape.watch(inputs);
        let loss = loss(inputs);
        let gradients = tape.gradient(&loss, inputs)?;
        Ok([vec![loss], gradients].concat())
    };
    Workload { inputs, step: Box::new(step), rolled: None, trains: false }
}

/// A step with no gradients.
#[allow(dead_code)]
pub fn inferring(inputs: Vec<Tensor>, result: impl Fn(&[Tensor]) -> Tensor + Send + Sync + 'static) -> Workload {
    Workload { inputs, step: Box::new(move |inputs| Ok(vec![result(inputs)])), rolled: None, trains: false }
}

pub fn training<M: Module + Send + Sync + 'static>(
    optimizer: impl Optimizer + Send + Sync + 'static,
    model: M,
    inputs: Vec<Tensor>,
    loss: fn(&M, &[Tensor]) -> Result<Tensor>,
) -> Workload {
    let step = move |inputs: &[Tensor]| {
        let tape = GradientTape::new();
        let loss = loss(&model, inputs)?;
        let gradients = tape.gradient(&loss, &model)?;
        optimizer.step(&gradients);
        Ok([loss].into_iter().chain(gradients.into_iter().map(|(_, _, gradient)| gradient)).collect())
    };
    Workload { inputs, step: Box::new(step), rolled: None, trains: true }
}

struct Layer {
    weight: Variable,
    bias: Variable,
}
module!(Layer { weight, bias });

impl Layer {
    /// A weight of one axis is a normalisation's, and starts near 1.
    fn new(data: &Data, shape: &[usize]) -> Self {
        Self { weight: data.weight(f64::from(shape.len() == 1), shape), bias: data.weight(0.0, &shape[..1]) }
    }

    fn linear(&self, x: &Tensor) -> Tensor {
        x.linear(&self.weight, &self.bias)
    }

    fn conv(&self, x: &Tensor) -> Tensor {
        x.conv2d(&self.weight, &self.bias, ConvOptions::new().padding(1))
    }

    fn norm(&self, x: &Tensor) -> Tensor {
        x.layer_norm(&self.weight, &self.bias, 1e-5)
    }
}

struct Stack {
    layers: Vec<Layer>,
}
module!(Stack { layers });

impl Stack {
    fn new(data: &Data, shapes: &[&[usize]]) -> Self {
        Self { layers: shapes.iter().map(|shape| Layer::new(data, shape)).collect() }
    }
}

fn chain(data: &Data) -> Workload {
    let rounds = data.scaled(2500);
    let round = |x: Tensor, inputs: &[Tensor]| x.sin() * &inputs[1] + x * &inputs[2];
    let rolled = differentiating(Vec::new(), move |inputs| {
        let counter = Tensor::zeros([rounds], DType::U8);
        scan(inputs[0].clone(), counter, |x, _| (round(x, inputs), ())).expect("the state keeps its shape").0
    });
    let looped = move |inputs: &[Tensor]| (0..rounds).fold(inputs[0].clone(), |x, _| round(x, inputs));
    Workload { rolled: Some(rolled.step), ..differentiating([0.5, 0.3, 0.7].map(Tensor::new).into(), looped) }
}

fn pointwise(data: &Data) -> Workload {
    differentiating([(); 3].map(|()| data.normal(&[data.scaled(1 << 22)])).into(), |inputs| {
        let (x, w, b) = (&inputs[0], &inputs[1], &inputs[2]);
        ((x * w + b).tanh() * x.sigmoid() + (-x * x).exp()).sum(..)
    })
}

fn mlp(data: &Data) -> Workload {
    let (net, batch) = (Stack::new(data, &[&[256, 784], &[128, 256], &[10, 128]]), data.scaled(128));
    let inputs = vec![data.normal(&[batch, 784]), data.labels(10, &[batch])];
    training(Adam::new(&net, 1e-3), net, inputs, |Stack { layers }, inputs| {
        let hidden = layers[1].linear(&layers[0].linear(&inputs[0]).relu()).relu();
        Ok(layers[2].linear(&hidden).cross_entropy(&inputs[1]))
    })
}

fn cnn(data: &Data) -> Workload {
    let net = Stack::new(data, &[&[32, 1, 3, 3], &[64, 32, 3, 3], &[128, 64 * 7 * 7], &[10, 128]]);
    let inputs = vec![data.normal(&[data.scaled(64), 1, 28, 28]), data.labels(10, &[data.scaled(64)])];
    training(Adam::new(&net, 1e-3), net, inputs, |Stack { layers }, inputs| {
        let x = layers[0].conv(&inputs[0]).relu().max_pool2d(2);
        let x = layers[1].conv(&x).relu().max_pool2d(2);
        let x = layers[2].linear(&x.reshape([-1, 64 * 7 * 7])).relu();
        Ok(layers[3].linear(&x).cross_entropy(&inputs[1]))
    })
}

fn lstm(data: &Data) -> Workload {
    struct Cell {
        from_input: Layer,
        from_state: Variable,
    }
    module!(Cell { from_input, from_state });

    let cell = Cell { from_input: Layer::new(data, &[512, 64]), from_state: data.weight(0.0, &[512, 128]) };
    training(Adam::new(&cell, 1e-3), cell, vec![data.normal(&[data.scaled(64), 32, 64])], |cell, inputs| {
        let start = (Tensor::zeros([32, 128], DType::F32), Tensor::zeros([32, 128], DType::F32));
        let ((h, _), ()) = scan(start, inputs[0].clone(), |(h, c), x| {
            let gates = (cell.from_input.linear(&x) + h.linear(&cell.from_state, None)).chunk(4, 1);
            let [i, f, g, o] = &gates[..] else { unreachable!("there are four gates") };
            let c = f.sigmoid() * c + i.sigmoid() * g.tanh();
            ((o.sigmoid() * c.tanh(), c), ())
        })?;
        Ok((&h * &h).mean(..))
    })
}

fn gpt(data: &Data) -> Workload {
    struct Gpt {
        tokens: Variable,
        positions: Variable,
        blocks: [Stack; 4],
        norm: Layer,
        head: Layer,
    }
    module!(Gpt { tokens, positions, blocks, norm, head });

    fn block(x: Tensor, block: &Stack) -> Tensor {
        let [norm1, norm2, qkv, out, up, down] = &block.layers[..] else { unreachable!("a block has six layers") };
        let qkv = qkv.linear(&norm1.norm(&x)).reshape([-1, 128, 3, 4, 32]).permute([2, 0, 3, 1, 4]).unstack(0);
        let mixed = qkv[0].attention(&qkv[1], &qkv[2], AttentionOptions::new().causal(true));
        let x = x + out.linear(&mixed.transpose(1, 2).reshape([-1, 128, 128]));
        &x + down.linear(&up.linear(&norm2.norm(&x)).gelu())
    }

    let net = Gpt {
        tokens: data.weight(0.0, &[256, 128]),
        positions: data.weight(0.0, &[128, 128]),
        blocks: [(); 4]
            .map(|()| Stack::new(data, &[&[128], &[128], &[384, 128], &[128, 128], &[512, 128], &[128, 512]])),
        norm: Layer::new(data, &[128]),
        head: Layer::new(data, &[256, 128]),
    };
    let inputs = vec![data.labels(256, &[data.scaled(16), 128]), data.labels(256, &[data.scaled(16) * 128])];
    training(AdamW::new(&net, 1e-3), net, inputs, |net, inputs| {
        let x = net.blocks.iter().fold(net.tokens.read().take(&inputs[0], 0) + &net.positions, block);
        Ok(net.head.linear(&net.norm.norm(&x)).reshape([-1, 256]).cross_entropy(&inputs[1]))
    })
}

fn pinn(data: &Data) -> Workload {
    let net = Stack::new(data, &[&[32, 2], &[32, 32], &[32, 32], &[1, 32]]);
    training(Adam::new(&net, 1e-3), net, vec![data.uniform(&[data.scaled(1024), 2])], |Stack { layers }, inputs| {
        let (tape, points) = (GradientTape::new(), &inputs[0]); // The columns are x and t.
        tape.watch(points);
        let u =
            layers[3].linear(&layers[..3].iter().fold(points.clone(), |x, layer| layer.linear(&x).tanh())).at((.., 0));
        let du = tape.gradient_retained(&u, points)?;
        let (u_x, u_t) = (du.at((.., 0)), du.at((.., 1)));
        let u_xx = tape.gradient(&u_x, points)?.at((.., 0));
        Ok((u_t + u * u_x - 0.01 * u_xx).square().mean(..))
    })
}

fn per_example(data: &Data) -> Workload {
    let zeros = |len| Tensor::zeros([len], DType::F32);
    let mut inputs = vec![data.normal(&[64, 128]) / 8, zeros(128), data.normal(&[128, 10]) / 11, zeros(10)];
    inputs.extend([data.normal(&[data.scaled(64), 64]), data.labels(10, &[data.scaled(64)])]);
    fn one(w: &[Tensor], (x, y): (Tensor, Tensor)) -> Result<Vec<Tensor>> {
        let tape = GradientTape::new();
        tape.watch(w);
        let loss = ((x.matmul(&w[0]) + &w[1]).tanh().matmul(&w[2]) + &w[3]).cross_entropy(y);
        let gradients = tape.gradient(&loss, w)?;
        Ok([loss].into_iter().chain(gradients).collect())
    }
    let step = |inputs: &[Tensor]| {
        let mut columns = [const { Vec::new() }; 5];
        for example in inputs[4].unstack(0).into_iter().zip(inputs[5].unstack(0)) {
            columns.iter_mut().zip(one(&inputs[..4], example)?).for_each(|(column, it)| column.push(it));
        }
        Ok(columns.iter().map(|column| Tensor::stack(column, 0)).collect())
    };
    let mapped = |inputs: &[Tensor]| vmap((inputs[4].clone(), inputs[5].clone()), |example| one(&inputs[..4], example));
    Workload { inputs, step: Box::new(step), rolled: Some(Box::new(mapped)), trains: false }
}
