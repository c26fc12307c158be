//! Times a training step of GPT-2 small on a PJRT device, and prints a line of JSON. `peers/gpt2_compare.py` runs it
//! in turn with its twins in JAX and PyTorch, which have the same weights, tokens and optimizer.

use std::cell::Cell;
use std::time::Instant;

use clap::Parser;
use gradtape::Result;
use gradtape::optim::{AdamW, Optimizer};
use gradtape::pjrt::{Client, Options, Plugin};
use gradtape::prelude::*;

const VOCABULARY: usize = 50257;
const WIDTH: usize = 768;
const HEADS: usize = 12;
const WARM_UP_STEPS: usize = 4;

/// Times a training step of GPT-2 small
#[derive(Parser)]
struct Arguments {
    /// The name of a PJRT plug-in
    #[arg(long, default_value = "cuda")]
    device: String,
    /// Of the products
    #[arg(long, value_parser = ["f32", "tf32"], default_value = "tf32")]
    precision: String,
    #[arg(long, default_value_t = 12)]
    layers: usize,
    #[arg(long, default_value_t = 8)]
    batch: usize,
    /// The tokens in each sequence
    #[arg(long, default_value_t = 1024)]
    length: usize,
    /// How many steps are timed
    #[arg(long, default_value_t = 15)]
    steps: usize,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// Makes matrices by a formula that the peers repeat.
struct Weights(Cell<f64>);

impl Weights {
    fn matrix(&self, rows: usize, columns: usize) -> Variable {
        let phases = Tensor::arange(0, rows * columns, 1, DType::F64).square() + self.0.replace(self.0.get() + 1.0);
        Variable::new((phases.sin() * 0.03).cast(DType::F32).reshape([rows, columns]))
    }

    fn dense(&self, outputs: usize, inputs: usize) -> Layer {
        Layer { weight: self.matrix(outputs, inputs), bias: Variable::new(Tensor::zeros([outputs], DType::F32)) }
    }
}

struct Layer {
    weight: Variable,
    bias: Variable,
}
module!(Layer { weight, bias });

impl Layer {
    fn new_norm() -> Self {
        let [weight, bias] = [1.0, 0.0].map(|value| Variable::new(Tensor::full([WIDTH], value, DType::F32)));
        Self { weight, bias }
    }

    fn linear(&self, x: &Tensor) -> Tensor {
        x.linear(&self.weight, &self.bias)
    }

    fn norm(&self, x: &Tensor) -> Tensor {
        x.layer_norm(&self.weight, &self.bias, 1e-5)
    }
}

struct Block {
    norms: [Layer; 2],
    qkv: Layer,
    out: Layer,
    up: Layer,
    down: Layer,
}
module!(Block { norms, qkv, out, up, down });

impl Block {
    fn new(weights: &Weights) -> Self {
        Self {
            norms: [Layer::new_norm(), Layer::new_norm()],
            qkv: weights.dense(3 * WIDTH, WIDTH),
            out: weights.dense(WIDTH, WIDTH),
            up: weights.dense(4 * WIDTH, WIDTH),
            down: weights.dense(WIDTH, 4 * WIDTH),
        }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        let [batch, length, _] = x.dims();
        let qkv = self.qkv.linear(&self.norms[0].norm(&x)).reshape([batch, length, 3, HEADS, WIDTH / HEADS]);
        let qkv = qkv.permute([2, 0, 3, 1, 4]).unstack(0);
        let mixed = qkv[0].attention(&qkv[1], &qkv[2], AttentionOptions::new().causal(true));
        let x = &x + self.out.linear(&mixed.transpose(1, 2).reshape(x.shape()));
        &x + self.down.linear(&self.up.linear(&self.norms[1].norm(&x)).gelu_tanh())
    }
}

struct Gpt {
    tokens: Variable,
    positions: Variable,
    blocks: Vec<Block>,
    norm: Layer,
}
module!(Gpt { tokens, positions, blocks, norm });

impl Gpt {
    fn new(Arguments { layers, length, .. }: &Arguments) -> Self {
        let weights = Weights(Cell::new(0.0));
        Self {
            tokens: weights.matrix(VOCABULARY, WIDTH),
            positions: weights.matrix(*length, WIDTH),
            blocks: (0..*layers).map(|_| Block::new(&weights)).collect(),
            norm: Layer::new_norm(),
        }
    }

    fn loss(&self, tokens: &Tensor, next: &Tensor) -> Tensor {
        let x = self.tokens.read().take(tokens, 0) + &self.positions;
        let x = self.blocks.iter().fold(x, |x, block| block.forward(x));
        self.norm.norm(&x).reshape([-1, WIDTH as isize]).linear(&self.tokens, None).cross_entropy(next.flatten(..))
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let Arguments { precision, batch, length, steps, .. } = &arguments;
    let client = Client::new(&Plugin::named(&arguments.device)?, &Options::new().tf32(precision == "tf32"))?;
    let device = &client.devices()[0];
    let [tokens, next] = [0, 1].map(|shift| {
        let ids = Vec::from_iter((shift..batch * length + shift).map(|at| (at * at % VOCABULARY) as i64));
        Tensor::from(ids).reshape([*batch, *length]).to_device(device)
    });

    let scope = device.scope();
    let model = Gpt::new(&arguments);
    let optimizer = AdamW::new(&model, 1e-4).weight_decay(0.01);
    drop(scope);
    let step = function(|[tokens, next]| {
        let tape = GradientTape::new();
        let loss = model.loss(tokens, next);
        optimizer.step(&tape.gradient(&loss, &model)?);
        Ok(loss)
    });

    let (mut times, mut loss) = (Vec::new(), 0.0);
    for _ in 0..WARM_UP_STEPS + steps.max(&1) {
        let start = Instant::now();
        loss = step.call([&tokens, &next])?.try_item::<f32>()?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    let (first, timed) = (times[0], &mut times[WARM_UP_STEPS..]);
    timed.sort_by(f64::total_cmp);
    let median = timed[timed.len() / 2];
    println!(r#"{{"engine": "gradtape", "ms": {median:.2}, "first_ms": {first:.0}, "loss": {loss}}}"#);
    Ok(())
}
