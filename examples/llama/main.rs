//! Asks SmolLM2, a small Llama from Hugging Face, a question. It can first be tuned on a text, with LoRA.
//!
//! ```text
//! hf download HuggingFaceTB/SmolLM2-135M-Instruct config.json tokenizer.json model.safetensors --local-dir smollm2
//! cargo run --release --features tokenizers --example llama -- --dtype bf16 --prompt "What is a derivative?"
//! cargo run --release --features tokenizers --example llama -- --text book.txt --adapters book.safetensors
//! ```

mod model;

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use gradtape::data::{Loader, TensorDataset};
use gradtape::io::write_npy;
use gradtape::optim::AdamW;
use gradtape::prelude::*;
use gradtape::train::{Autosave, Checkpoint, Trainer};
use model::Llama;
use tokenizers::Tokenizer;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const FETCH: &str =
    "hf download HuggingFaceTB/SmolLM2-135M-Instruct config.json tokenizer.json model.safetensors --local-dir smollm2";
/// What the model was taught to expect before a question.
const SYSTEM: &str = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";

/// Asks a Llama from Hugging Face a question, perhaps after tuning it on a text.
#[derive(Parser)]
struct Arguments {
    /// A folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, value_name = "DIR", default_value = "smollm2")]
    model: PathBuf,
    /// What the weights and activations are stored as
    #[arg(long, default_value = "f32")]
    dtype: Precision,
    #[arg(long, default_value = "What is a derivative?")]
    prompt: String,
    /// The most tokens in the answer
    #[arg(long, value_name = "N", default_value_t = 64)]
    length: usize,
    /// Writes the logits from which each token was chosen to this .npy file
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
    /// A text to tune on, in UTF-8
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// With --text, saves the adapters here and resumes from them. Without, loads them
    #[arg(long, value_name = "FILE")]
    adapters: Option<PathBuf>,
    /// The adapters' rank
    #[arg(long, value_name = "RANK", default_value = "8")]
    lora: NonZeroUsize,
    #[arg(long, value_name = "N", default_value_t = 30)]
    steps: usize,
    /// Tokens in each step
    #[arg(long, value_name = "N", default_value = "256")]
    context: NonZeroUsize,
    #[arg(long, value_name = "RATE", default_value_t = 1e-3)]
    learning_rate: f64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    Bf16,
}

fn main() -> ExitCode {
    let Err(error) = run(&Arguments::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn about(path: &Path, error: &dyn Error) -> String {
    format!("{}: {error}", path.display())
}

fn run(arguments: &Arguments) -> Outcome<()> {
    let unusable = |error: &dyn Error| format!("{}\nTo fetch a model, run: {FETCH}", about(&arguments.model, error));
    let dtype = match arguments.dtype {
        Precision::F32 => DType::F32,
        Precision::Bf16 => DType::BF16,
    };
    let mut model = Llama::load(&arguments.model, dtype).map_err(|error| unusable(&*error))?;
    let mut tokenizer =
        Tokenizer::from_file(arguments.model.join("tokenizer.json")).map_err(|error| unusable(&*error))?;
    // A marker such as <|im_end|> in the user's text is then only text.
    tokenizer.set_encode_special_tokens(true);

    if arguments.text.is_some() || arguments.adapters.is_some() {
        model.adapt(arguments.lora.get(), &Rng::new(0));
    }
    match (&arguments.text, &arguments.adapters) {
        (Some(path), _) => {
            let text = std::fs::read_to_string(path).map_err(|error| about(path, &error))?;
            tune(&model, &encode(&tokenizer, &text)?, arguments)?;
        }
        (None, Some(path)) => drop(Checkpoint::new(&model).load(path)?),
        (None, None) => {}
    }
    println!("{}", answer(&model, &tokenizer, arguments)?);
    Ok(())
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Outcome<Vec<i64>> {
    Ok(tokenizer.encode_fast(text, false)?.get_ids().iter().map(|&token| token.into()).collect())
}

fn tune(model: &Llama, tokens: &[i64], arguments: &Arguments) -> Outcome<()> {
    if tokens.len() < 2 {
        return Err("the text needs at least two tokens".into());
    }
    let context = arguments.context.get().min(tokens.len() - 1);
    let rows = (tokens.len() - 1) / context;
    let windows = |shift| Tensor::from_vec(tokens[shift..shift + rows * context].to_vec(), [rows, context]);
    let data = Loader::new(TensorDataset::new([windows(0)?, windows(1)?])?, 1).shuffle(0);

    let optimizer = AdamW::new(model, arguments.learning_rate);
    let mut trainer = Trainer::new(model, &optimizer, |[tokens, successors], _| {
        let logits = model.logits(&model.features(tokens, &mut model.empty_caches()).flatten(..2));
        logits.cast(DType::F32).cross_entropy(successors.flatten(..))
    });
    if let Some(path) = &arguments.adapters {
        trainer = trainer.checkpoint(Autosave::new(path).every_steps(100).trainable_only(true));
    }
    trainer.steps(arguments.steps).fit(&data)?;
    Ok(())
}

/// Takes the likeliest token each time.
fn answer(model: &Llama, tokenizer: &Tokenizer, arguments: &Arguments) -> Outcome<String> {
    let marker = |name| tokenizer.token_to_id(name).map(i64::from).ok_or(format!("tokenizer.json has no {name}"));
    let (start, end) = (marker("<|im_start|>")?, marker("<|im_end|>")?);
    let mut unread = Vec::new();
    for turn in [format!("system\n{SYSTEM}"), format!("user\n{}", arguments.prompt)] {
        unread.extend([vec![start], encode(tokenizer, &turn)?, vec![end], encode(tokenizer, "\n")?].concat());
    }
    unread.extend([vec![start], encode(tokenizer, "assistant\n")?].concat());

    let (mut caches, mut answer, mut all_logits, started) =
        (model.empty_caches(), Vec::new(), Vec::new(), Instant::now());
    while answer.len() < arguments.length && unread != [end] {
        let tokens = Tensor::from_vec(unread.clone(), [1, unread.len()])?;
        let logits = model.logits(&model.features(&tokens, &mut caches).at((0, -1)));
        unread = vec![logits.argmax(0).item()];
        answer.push(unread[0] as u32);
        all_logits.extend(arguments.logits.iter().map(|_| logits.cast(DType::F32)));
    }
    eprintln!("{} tokens in {:.2} s", answer.len(), started.elapsed().as_secs_f64());
    if let Some(path) = arguments.logits.as_ref().filter(|_| !answer.is_empty()) {
        write_npy(path, &Tensor::stack(&all_logits, 0))?;
    }
    tokenizer.decode(&answer, true)
}
