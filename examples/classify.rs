//! Trains an image classifier: on the bundled handwritten digits, or on any folder in the format of MNIST.
//!
//! ```text
//! cargo run --release --example classify
//! cargo run --release --example classify -- --idx /usr/share/datasets/fashion-mnist --model cnn --epochs 3
//! cargo run --release --example classify -- --model cnn --export digits.onnx
//! cargo run --release --features pjrt --example classify -- --device xla_cpu
//! ```

mod device;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, ValueEnum, builder::RangedU64ValueParser};
use gradtape::data::{CsvOptions, Loader, TensorDataset, read_csv, read_mnist};
use gradtape::function::OpenAxis;
use gradtape::io::{OnnxOptions, write_onnx};
use gradtape::nn::{Conv2d, Flatten, Linear, MaxPool2d, Sequential};
use gradtape::optim::{Adam, Schedule};
use gradtape::prelude::*;
use gradtape::train::{EpochReport, Loss, Trainer, accuracy};
use plotters::prelude::*;

/// Trains an image classifier, by default on the 1,797 UCI handwritten digits.
#[derive(Parser)]
struct Arguments {
    /// A folder of IDX files, gzipped or not, such as Debian's dataset-fashion-mnist installs
    #[arg(long, value_name = "DIR")]
    idx: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t = Model::Mlp)]
    model: Model,
    /// Passes over the data [default: 30 for the digits, and else 5]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1_000_000))]
    epochs: Option<usize>,
    /// Draws the curves of loss and accuracy in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Saves to this file after each epoch, and resumes from it if it exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Trains on this device, with each step as one program: xla_cpu, cuda or cuda:1. It needs the feature pjrt
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Runs products and convolutions in this half float, with the weights in f32
    #[arg(long, value_enum, value_name = "DTYPE", num_args = 0..=1, default_missing_value = "bf16")]
    autocast: Option<Half>,
    /// Writes the trained model to this ONNX file. It takes `images`, f32 [batch, 1, height, width] from 0 to 1
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    Mlp,
    Cnn,
}

#[derive(Clone, Copy, ValueEnum)]
enum Half {
    Bf16,
    F16,
}

fn main() -> ExitCode {
    let Err(error) = run(&Arguments::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn run(arguments: &Arguments) -> Result<(), Box<dyn Error>> {
    if let Some(path) = arguments.plot.as_ref().filter(|path| path.extension().is_none_or(|it| it != "svg")) {
        return Err(format!("{}: the plot is SVG, so its name must end in .svg", path.display()).into());
    }
    let device = arguments.device.as_deref().map(device::named).transpose()?;
    let ((train, test), brightest, default_epochs) = match &arguments.idx {
        Some(folder) => (read_mnist(folder)?, 255.0, 5),
        None => (digits()?, 16.0, 30),
    };
    let [_, height, width] = train.tensors()[0].dims();
    let classes = 1 + train.tensors()[1].max(..).maximum(test.tensors()[1].max(..)).item::<i64>() as usize;
    let scale =
        move |[images, labels]: [Tensor; 2], _: &Rng| [images.cast(DType::F32).unsqueeze(1) / brightest, labels];
    let train = Loader::new(train, 64).shuffle(arguments.seed).map(scale);
    let test = Loader::new(test, 250).map(scale);

    let rng = Rng::new(arguments.seed);
    let model = match arguments.model {
        Model::Mlp => mlp(height * width, classes, &rng),
        Model::Cnn => cnn(height, width, classes, &rng),
    };
    eprintln!("{}\n{train}", model.summary());
    if let Some(device) = &device {
        device.place(&model)?;
    }

    let epochs = arguments.epochs.unwrap_or(default_epochs);
    let optimizer = Adam::new(&model, 3e-3).schedule(Schedule::cosine(epochs * train.len(), 0.0));
    let mut trainer = Trainer::new(&model, &optimizer, |[images, labels], mode| {
        let logits = model.forward(images, mode);
        Loss::new(logits.cross_entropy(labels)).metric("accuracy", accuracy(&logits, labels))
    });
    if let Some(path) = &arguments.checkpoint {
        trainer = trainer.checkpoint(path);
    }
    if let Some(half) = arguments.autocast {
        trainer = trainer.autocast(match half {
            Half::Bf16 => DType::BF16,
            Half::F16 => DType::F16,
        });
    }
    if device.is_some() {
        trainer = trainer.traced();
    }
    // The test set is only reported: it decides nothing.
    let history = trainer.epochs(epochs).validate(&test).fit(&train)?;

    let last = history.last().and_then(|epoch| epoch.validation.as_ref()).ok_or("no epoch was validated")?;
    println!("test accuracy {:.4}", last["accuracy"]);
    if let Some(path) = &arguments.export {
        export(path, &model, [height, width])?;
    }
    if let Some(path) = &arguments.plot {
        plot(path, &history).map_err(|error| format!("{}: {error}", path.display()))?;
    }
    Ok(())
}

/// The bundled digits, with a fifth held out for testing. `data/README.md` has their credit and licence.
fn digits() -> gradtape::Result<(TensorDataset<2>, TensorDataset<2>)> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/digits.csv");
    let (pixels, labels) = read_csv(path, &CsvOptions::new().header(false))?.split_column("65")?;
    TensorDataset::new([pixels.reshape([-1, 8, 8]), labels.cast(DType::I64)])?.hold_out(labels.numel() / 5, 0)
}

fn mlp(pixels: usize, classes: usize, rng: &Rng) -> Sequential {
    Sequential::new()
        .layer(Flatten)
        .layer(Linear::new(pixels, 256, rng))
        .function(Tensor::relu)
        .layer(Linear::new(256, 128, rng))
        .function(Tensor::relu)
        .layer(Linear::new(128, classes, rng))
}

fn cnn(height: usize, width: usize, classes: usize, rng: &Rng) -> Sequential {
    let halve = MaxPool2d::new(gradtape::Pool::new(2).ceil_mode(true));
    Sequential::new()
        .layer(Conv2d::new(1, 32, 3, ConvOptions::new().padding(1), rng))
        .function(Tensor::relu)
        .layer(halve.clone())
        .layer(Conv2d::new(32, 64, 3, ConvOptions::new().padding(1), rng))
        .function(Tensor::relu)
        .layer(halve)
        .layer(Flatten)
        .layer(Linear::new(64 * height.div_ceil(4) * width.div_ceil(4), 128, rng))
        .function(Tensor::relu)
        .layer(Linear::new(128, classes, rng))
}

fn export(path: &Path, model: &Sequential, [height, width]: [usize; 2]) -> gradtape::Result<()> {
    let image = Tensor::zeros([1, 1, height, width], DType::F32);
    let batch = OpenAxis::new("batch", 1..=1_000_000).at(0, 0);
    let predict = function(|[images]| model.forward(images, Mode::Eval)).trace_open([&image], &[batch])?;
    write_onnx(path, &predict, &OnnxOptions::new().inputs(["images"]).outputs(["logits"]))
}

fn plot(path: &Path, history: &[EpochReport]) -> Result<(), Box<dyn Error>> {
    let figure = SVGBackend::new(path, (960, 400)).into_drawing_area();
    figure.fill(&WHITE)?;
    let sides = [
        (figure.split_evenly((1, 2)).remove(0), "loss", SeriesLabelPosition::UpperRight),
        (figure.split_evenly((1, 2)).remove(1), "accuracy", SeriesLabelPosition::LowerRight),
    ];
    for (panel, metric, corner) in sides {
        let train: Vec<_> = history.iter().map(|it| (it.epoch, it.train[metric])).collect();
        let test: Vec<_> = history.iter().filter_map(|it| Some((it.epoch, it.validation.as_ref()?[metric]))).collect();
        let values = || train.iter().chain(&test).map(|point| point.1);
        let (low, high) = (values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max));
        let margin = 0.05 * (high - low).max(1e-3);

        let mut chart = ChartBuilder::on(&panel)
            .caption(metric, ("sans-serif", 22))
            .margin(16)
            .x_label_area_size(40)
            .y_label_area_size(44)
            .build_cartesian_2d(0..history.len(), low - margin..high + margin)?;
        chart.configure_mesh().x_desc("epoch").label_style(("sans-serif", 15)).light_line_style(TRANSPARENT).draw()?;
        for (points, name, colour) in [(train, "train", BLUE), (test, "test", RED)] {
            let style = colour.filled().stroke_width(2);
            let line = chart.draw_series(LineSeries::new(points, style).point_size(2))?;
            line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(corner)
            .label_font(("sans-serif", 15))
            .background_style(WHITE)
            .draw()?;
    }
    Ok(figure.present()?)
}
