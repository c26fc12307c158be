//! Prints a line for each tensor in safetensors, `.npy`, `.npz`, a file of `torch.save` or a TensorFlow checkpoint.
//!
//! ```text
//! $ cargo run --release --example inspect -- weights.npz
//! dense/kernel f32 [3, 4] sum=1.25 nonfinite=0
//! ```

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use gradtape::io::TensorFile;
use gradtape::{DType, Result, Tensor};

/// Lists the tensors in a file, with their sums and their counts of NaNs and infinities.
#[derive(Parser)]
struct Args {
    /// A safetensors file or index, .npy, .npz, .pt, a TensorFlow checkpoint's prefix or index, or a folder with one.
    path: PathBuf,
}

fn main() -> ExitCode {
    let mut status = ExitCode::SUCCESS;
    let mut report = |error| {
        eprintln!("{error:?}");
        status = ExitCode::FAILURE;
    };
    let file = TensorFile::open(Args::parse().path).map(|file| file.widen_integers(true)).map_err(&mut report);
    // One damaged tensor does not hide the others.
    for entry in file.iter().flat_map(TensorFile::entries) {
        let summary: Result<_> =
            if entry.dtype().is_some() { entry.read().map(summarise) } else { Ok("(not read)".into()) };
        if let Ok(summary) = summary.map_err(&mut report)
            && writeln!(std::io::stdout(), "{entry} {summary}").is_err()
        {
            break; // The reader, such as `head`, has had enough.
        }
    }
    status
}

fn summarise(tensor: Tensor) -> String {
    // In pieces, so that a large tensor of bytes is not held again at eight times the size.
    const PIECE: usize = 1 << 20;
    let flat = tensor.reshape([tensor.numel()]);
    let (mut sum, mut whole_sum, mut non_finite) = (0.0, 0, 0);
    for start in (0..flat.numel()).step_by(PIECE) {
        let piece = flat.narrow(0, start, PIECE.min(flat.numel() - start));
        if tensor.dtype().is_float() {
            let values = piece.cast(DType::F64).to_vec::<f64>();
            sum += values.iter().sum::<f64>();
            non_finite += values.iter().filter(|value| !value.is_finite()).count();
        } else {
            whole_sum += piece.cast(DType::I64).to_vec::<i64>().into_iter().map(i128::from).sum::<i128>();
        }
    }
    let sum = if tensor.dtype().is_float() { sum.to_string() } else { whole_sum.to_string() };
    format!("sum={sum} nonfinite={non_finite}")
}
