//! Trains a small GPT on the characters of a text file, and then samples from it.
//!
//! ```text
//! cargo run --release --example char_gpt -- --text book.txt --steps 5000 --prompt "Chapter 1"
//! ```

mod device;

use std::collections::BTreeSet;
use std::error::Error;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use gradtape::data::{Dataset, Loader};
use gradtape::device::Device;
use gradtape::nn::{Embedding, LayerNorm, Linear, TransformerBlock, init};
use gradtape::optim::{AdamW, Group, Schedule};
use gradtape::prelude::*;
use gradtape::train::{Autosave, Trainer};

const CONTEXT: usize = 64;
const WIDTH: usize = 128;
const DEFAULT_TEXT: &str = concat!(include_str!("../docs/training.md"), include_str!("../docs/architecture.md"));

/// Trains a small GPT on the characters of a text, by default this crate's manual, and samples from it.
#[derive(Parser)]
struct Arguments {
    /// The text to learn, in UTF-8
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    #[arg(long, value_name = "N", default_value = "600")]
    steps: NonZeroUsize,
    /// How the sample starts [default: as the text does]
    #[arg(long)]
    prompt: Option<String>,
    /// How many characters to sample
    #[arg(long, value_name = "N", default_value_t = 400)]
    length: usize,
    /// Saves to this file as it goes, and resumes from it if it exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Trains on this device, with each step as one program: xla_cpu, cuda or cuda:1. It needs the feature pjrt
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
}

struct Gpt {
    tokens: Embedding,
    positions: Variable,
    blocks: Vec<TransformerBlock>,
    norm: LayerNorm,
    head: Linear,
}

module!(Gpt { tokens, positions, blocks, norm, head });

impl Gpt {
    fn new(alphabet: usize, rng: &Rng) -> Self {
        let tokens = Embedding::new(alphabet, WIDTH, rng);
        tokens.weight.assign(init::normal([alphabet, WIDTH], 0.1, rng));
        let block = |_| {
            let block = TransformerBlock::new(WIDTH, 4, 4 * WIDTH, rng);
            block.causal(true).norm_first(true).activation(Tensor::gelu).dropout(0.0)
        };
        Self {
            head: Linear { weight: tokens.weight.clone(), bias: None },
            tokens,
            positions: Variable::new(init::normal([CONTEXT, WIDTH], 0.1, rng)),
            blocks: (0..3).map(block).collect(),
            norm: LayerNorm::new(WIDTH),
        }
    }

    /// From `[batch, time]` characters to the logits of each one's successor.
    fn forward(&self, characters: &Tensor, mode: Mode) -> Tensor {
        let [_, time] = characters.dims();
        let x = self.tokens.forward(characters) + self.positions.read().narrow(0, 0, time);
        let x = self.blocks.iter().fold(x, |x, block| block.forward(&x, mode));
        self.head.forward(&self.norm.forward(&x))
    }

    fn sample(&self, mut characters: Vec<i64>, length: usize, rng: &Rng) -> gradtape::Result<Vec<i64>> {
        for _ in 0..length {
            let recent = &characters[characters.len().saturating_sub(CONTEXT)..];
            let logits = self.forward(&Tensor::from_vec(recent.to_vec(), [1, recent.len()])?, Mode::Eval);
            characters.push(rng.categorical(logits.at((0, -1)) / 0.7).item());
        }
        Ok(characters)
    }
}

/// Stretches of a text that start `stride` apart, each with the characters that follow its own.
struct Windows {
    text: Tensor,
    stride: usize,
}

impl Dataset<2> for Windows {
    fn len(&self) -> usize {
        (self.text.numel() - CONTEXT).div_ceil(self.stride)
    }

    fn example(&self, index: usize) -> gradtape::Result<[Tensor; 2]> {
        Ok([0, 1].map(|shift| self.text.narrow(0, index * self.stride + shift, CONTEXT)))
    }
}

fn main() -> ExitCode {
    let Err(error) = run(&Arguments::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn run(arguments: &Arguments) -> Result<(), Box<dyn Error>> {
    let device = arguments.device.as_deref().map(device::named).transpose()?;
    let text = match &arguments.text {
        Some(path) => std::fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()))?,
        None => DEFAULT_TEXT.to_owned(),
    };
    let alphabet: Vec<char> = text.chars().collect::<BTreeSet<_>>().into_iter().collect();
    let encode = |text: &str| -> Result<Vec<i64>, String> {
        let code = |c| alphabet.binary_search(&c).map(|code| code as i64).map_err(|_| format!("the text has no {c:?}"));
        text.chars().map(code).collect()
    };
    let characters = encode(&text)?;
    let (count, held_out) = (characters.len(), (characters.len() / 10).clamp(CONTEXT + 1, 20_000));
    if count < 2 * (CONTEXT + 1) {
        return Err(format!("the text has {count} characters, and needs at least {}", 2 * (CONTEXT + 1)).into());
    }
    let prompt = match arguments.prompt.as_deref() {
        None | Some("") => characters[..8].to_vec(),
        Some(prompt) => encode(prompt).map_err(|error| format!("cannot use the prompt: {error}"))?,
    };
    let parts = Tensor::from_vec(characters, [count])?.split([count - held_out, held_out], 0);
    let train = Loader::new(Windows { text: parts[0].clone(), stride: 5 }, 16).shuffle(0);
    let validation = Loader::new(Windows { text: parts[1].clone(), stride: CONTEXT }, 16);

    let (rng, steps) = (Rng::new(0), arguments.steps.get());
    let model = Gpt::new(alphabet.len(), &rng);
    eprintln!("{count} characters of {} kinds; {} parameters", alphabet.len(), model.summary().parameters());
    if let Some(device) = &device {
        device.place(&model)?;
    }
    let optimizer = AdamW::new(&model, 3e-3)
        .schedule(Schedule::cosine(steps, 0.1).after_warm_up(steps / 20))
        .group(|_, weight| weight.shape().len() < 2, Group::new().weight_decay(0.0));
    let mut trainer = Trainer::new(&model, &optimizer, |[characters, successors], mode| {
        model.forward(characters, mode).flatten(..2).cross_entropy(successors.flatten(..))
    });
    if let Some(path) = &arguments.checkpoint {
        trainer = trainer.checkpoint(Autosave::new(path).every_steps(200));
    }
    if device.is_some() {
        trainer = trainer.traced();
    }
    trainer.steps(steps).clip_norm(1.0).validate(&validation).fit(&train)?;

    // Each length of the growing sample would be compiled anew.
    Device::cpu(0).place(&model)?;
    let sample = model.sample(prompt, arguments.length, &rng)?;
    println!("{}", sample.into_iter().map(|code| alphabet[code as usize]).collect::<String>());
    Ok(())
}
