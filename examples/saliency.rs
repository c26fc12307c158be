//! Draws which pixels of a picture decide its class: the gradient of ResNet-18's best logit with respect to its input.
//!
//! ```text
//! hf download timm/resnet18.a1_in1k model.safetensors --local-dir resnet18
//! cargo run --release --features image --example saliency -- --model resnet18 photo.jpg
//! ```

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use gradtape::io::{LoadOptions, TensorFile, write_npz};
use gradtape::nn::{BatchNorm, Conv2d, Linear, Mode, Sequential};
use gradtape::prelude::*;
use gradtape::{ConvOptions, Error, Pool, Result};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult, RgbImage};

/// The model was trained on central squares of this side, cut from pictures whose shorter side was `RESIZED`.
const SIDE: usize = 224;
const RESIZED: usize = 235;

const FETCH: &str = "Fetch the weights with:
  pip install huggingface-hub && hf download timm/resnet18.a1_in1k model.safetensors --local-dir resnet18";

/// Draws which pixels of a picture decide its ImageNet class.
#[derive(Parser)]
#[command(arg_required_else_help = true, after_help = FETCH)]
struct Args {
    /// A PNG or JPEG file.
    picture: PathBuf,
    /// The weights of timm's ResNet-18, or their folder.
    #[arg(long, default_value = "resnet18")]
    model: PathBuf,
    /// Where to draw the picture beside its gradient.
    #[arg(long, default_value = "saliency.png")]
    out: PathBuf,
    /// Also saves the model's input, the logits and the gradient to this .npz file.
    #[arg(long)]
    tensors: Option<PathBuf>,
}

fn conv(inputs: usize, outputs: usize, kernel: usize, stride: usize, rng: &Rng) -> Conv2d {
    Conv2d::new(inputs, outputs, kernel, ConvOptions::new().stride(stride).padding(kernel / 2), rng).without_bias()
}

/// The fields have timm's names, so its weights load with no renaming.
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    downsample: Sequential,
}
module!(Block { conv1, bn1, conv2, bn2, downsample });

impl Block {
    fn new(inputs: usize, outputs: usize, rng: &Rng) -> Self {
        // A block that doubles the channels halves the sides.
        let stride = outputs / inputs;
        let mut downsample = Sequential::new();
        if stride > 1 {
            downsample = downsample.layer(conv(inputs, outputs, 1, stride, rng)).layer(BatchNorm::new(outputs));
        }
        let (conv1, conv2) = (conv(inputs, outputs, 3, stride, rng), conv(outputs, outputs, 3, 1, rng));
        Self { conv1, bn1: BatchNorm::new(outputs), conv2, bn2: BatchNorm::new(outputs), downsample }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let hidden = self.bn1.forward(&self.conv1.forward(x), Mode::Eval).relu();
        (self.bn2.forward(&self.conv2.forward(&hidden), Mode::Eval) + self.downsample.forward(x, Mode::Eval)).relu()
    }
}

struct ResNet18 {
    conv1: Conv2d,
    bn1: BatchNorm,
    layer1: [Block; 2],
    layer2: [Block; 2],
    layer3: [Block; 2],
    layer4: [Block; 2],
    fc: Linear,
}
module!(ResNet18 { conv1, bn1, layer1, layer2, layer3, layer4, fc });

impl ResNet18 {
    fn new(rng: &Rng) -> Self {
        let stage = |(inputs, outputs)| [Block::new(inputs, outputs, rng), Block::new(outputs, outputs, rng)];
        let [layer1, layer2, layer3, layer4] = [(64, 64), (64, 128), (128, 256), (256, 512)].map(stage);
        let (conv1, bn1, fc) = (conv(3, 64, 7, 2, rng), BatchNorm::new(64), Linear::new(512, 1000, rng));
        Self { conv1, bn1, layer1, layer2, layer3, layer4, fc }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let x = self.bn1.forward(&self.conv1.forward(x), Mode::Eval).relu();
        let x = x.max_pool2d(Pool::new(3).stride(2).padding(1));
        let blocks = [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
        self.fc.forward(&blocks.fold(x, |x, block| block.forward(&x)).mean([2, 3]))
    }
}

/// The middle of the picture, upright, as `[SIDE, SIDE, 3]` from 0 to 1.
fn read_picture(path: &Path) -> ImageResult<Tensor> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);
    // These round as torchvision does.
    let sides = [picture.width(), picture.height()].map(|side| side as usize);
    let [width, height] = sides.map(|side| (side * RESIZED / sides[0].min(sides[1])) as u32);
    let [left, top] = [width, height].map(|side| ((f64::from(side) - SIDE as f64) / 2.0).round_ties_even() as u32);
    let resized = picture.resize_exact(width, height, FilterType::CatmullRom);
    let middle = resized.crop_imm(left, top, SIDE as u32, SIDE as u32);
    Ok(Tensor::from(middle.into_rgb32f().into_raw()).reshape([SIDE, SIDE, 3]))
}

/// The picture beside the size of its gradient, which runs from black through red and yellow to white.
fn draw(picture: &Tensor, gradient: &Tensor) -> RgbImage {
    let size = gradient.abs().max([0, 1]);
    // The brightest 0.5% saturate, or a few outliers would leave the rest black.
    let white = size.flatten(..).top_k(SIDE * SIDE / 200, 0).0.min(..);
    let heat = (size / white).unsqueeze(-1) * 3.0 - Tensor::new([0.0f32, 1.0, 2.0]);
    let pixels = (Tensor::concat(&[picture, &heat], 1).maximum(0.0).minimum(1.0) * 255.0).round().cast(DType::U8);
    RgbImage::from_raw(2 * SIDE as u32, SIDE as u32, pixels.to_vec()).expect("two squares of pixels")
}

fn run(args: &Args) -> Result<()> {
    let about = |path: &Path, error| Error::new(Code::InvalidArgument, format!("{}: {error}", path.display()));
    let picture = read_picture(&args.picture).map_err(|error| about(&args.picture, error))?;
    let weights =
        TensorFile::open(&args.model).map_err(|error| Error::new(error.code(), format!("{error}\n{FETCH}")))?;
    let model = ResNet18::new(&Rng::new(0));
    weights.load_into(&model, &LoadOptions::new())?;

    let (mean, deviation) = (Tensor::new([0.485f32, 0.456, 0.406]), Tensor::new([0.229f32, 0.224, 0.225]));
    let input = ((&picture - mean) / deviation).permute([2, 0, 1]).unsqueeze(0);
    let tape = GradientTape::new();
    tape.watch(&input);
    let logits = model.forward(&input);
    let gradient = tape.gradient(&logits.max(..), &input)?;

    let (chances, classes) = logits.softmax(-1).top_k(5, -1);
    for (class, chance) in classes.to_vec::<i64>().into_iter().zip(chances.to_vec::<f32>()) {
        println!("class {class:3}  {:5.1}%", 100.0 * chance);
    }
    draw(&picture, &gradient).save(&args.out).map_err(|error| about(&args.out, error))?;
    println!("drew {}", args.out.display());
    let tensors = [("input", input), ("logits", logits), ("gradient", gradient)];
    args.tensors.as_ref().map_or(Ok(()), |path| write_npz(path, tensors))
}

fn main() -> ExitCode {
    run(&Args::parse()).inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
