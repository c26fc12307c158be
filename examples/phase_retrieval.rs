//! Recovers a complex image from the magnitudes of its Fourier transforms, which are all that a detector records.
//!
//! Light passes through the image and then through one of a few known plates, each of which scrambles its phase. The
//! detector sees `|fft(plate · image)|`. Gradient descent on the misfit, from noise, finds both the image's amplitude
//! and its phase, up to one turn of the whole that no measurement can show.

use std::error::Error;
use std::f64::consts::TAU;
use std::path::PathBuf;

use clap::Parser;
use gradtape::prelude::*;
use plotters::coord::Shift;
use plotters::prelude::*;

const SIDE: usize = 64;

/// Recovers a complex image from the magnitudes of its Fourier transforms.
#[derive(Parser)]
struct Arguments {
    /// How many plates the image is measured through. With fewer, the descent takes longer or stalls
    #[arg(long, value_name = "N", default_value_t = 6, value_parser = clap::value_parser!(u8).range(1..))]
    plates: u8,
    /// Steps of gradient descent
    #[arg(long, value_name = "N", default_value_t = 200)]
    steps: usize,
    /// The SVG file to draw in
    #[arg(long, value_name = "FILE", default_value = "target/phase_retrieval.svg")]
    plot: PathBuf,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Arguments::parse();
    if arguments.plot.extension().is_none_or(|it| it != "svg") {
        return Err(format!("{}: the plot is SVG, so its name must end in .svg", arguments.plot.display()).into());
    }
    let (rng, truth) = (Rng::new(arguments.seed), image());
    let plates = Tensor::polar(1.0, rng.uniform([arguments.plates.into(), SIDE, SIDE], DType::F32) * TAU);
    let measure = |image: &Tensor| (&plates * image).fft([1, 2]).abs() / SIDE;
    let measured = measure(&truth);

    let mut guess = Tensor::complex(rng.normal([SIDE, SIDE], DType::F32), rng.normal([SIDE, SIDE], DType::F32));
    let (mut velocity, mut errors) = (guess.zeros_like(), vec![error(&guess, &truth)]);
    for step in 1..=arguments.steps {
        let (misfit, gradient) = value_and_grad(&guess, |guess| (measure(guess) - &measured).square().mean(0).sum(..))?;
        velocity = velocity * 0.85 + gradient;
        guess -= &velocity * 0.7;
        errors.push(error(&guess, &truth));
        if step % 25 == 0 {
            eprintln!("step {step}: misfit {:.3e}", misfit.item::<f32>());
        }
    }
    println!("relative error of the image: {:.1e}", errors[arguments.steps]);

    let svg = plot(&truth, &measured.at(0), &aligned(&guess, &truth), &errors)?;
    let write = || {
        arguments.plot.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        std::fs::write(&arguments.plot, svg)
    };
    write().map_err(|error| format!("{}: {error}", arguments.plot.display()))?;
    println!("drew {}", arguments.plot.display());
    Ok(())
}

/// Its amplitude is 64 handwritten digits, and its phase a spiral.
fn image() -> Tensor {
    let digits = include_str!("data/digits.csv").lines().filter(|line| line.starts_with(char::is_numeric)).take(64);
    let pixels: Tensor = digits.flat_map(|line| line.split(',').take(64)).flat_map(str::parse::<f32>).collect();
    let amplitude = pixels.reshape([8, 8, 8, 8]).transpose(1, 2).reshape([SIDE, SIDE]) / 20.0 + 0.2;
    let across = Tensor::linspace(-1.0, 1.0, SIDE, DType::F32);
    let place = Tensor::complex(&across, across.unsqueeze(1));
    Tensor::polar(amplitude, place.angle() + place.abs() * 6.0)
}

/// The guess, turned as a whole to lie nearest to the truth.
fn aligned(guess: &Tensor, truth: &Tensor) -> Tensor {
    guess * (guess.conj() * truth).sum(..).sign()
}

fn error(guess: &Tensor, truth: &Tensor) -> f32 {
    ((aligned(guess, truth) - truth).norm(2.0, ..) / truth.norm(2.0, ..)).item()
}

fn plot(truth: &Tensor, measured: &Tensor, guess: &Tensor, errors: &[f32]) -> Result<String, Box<dyn Error>> {
    let mut svg = String::new();
    let figure = SVGBackend::with_string(&mut svg, (1080, 740)).into_drawing_area();
    figure.fill(&WHITE)?;
    let panels = figure.split_evenly((2, 3));
    let (grey, hue) = (|level| HSLColor(0.0, 0.0, level), |angle| HSLColor(angle / TAU + 0.5, 0.7, 0.55));
    draw(&panels[0], "true amplitude", &truth.abs(), grey)?;
    draw(&panels[1], "recovered amplitude", &guess.abs(), grey)?;
    draw(&panels[2], "one measurement", &(measured / measured.max(..)), grey)?;
    draw(&panels[3], "true phase", &truth.angle(), hue)?;
    draw(&panels[4], "recovered phase", &guess.angle(), hue)?;

    let mut builder = ChartBuilder::on(&panels[5]);
    builder.caption("relative error", ("sans-serif", 20)).margin_right(20).x_label_area_size(44).y_label_area_size(52);
    let mut chart = builder.build_cartesian_2d(0..errors.len(), (1e-7f32..4.0).log_scale())?;
    let mut mesh = chart.configure_mesh();
    mesh.x_labels(5).x_desc("step").y_label_formatter(&|error| format!("{error:.0e}"));
    mesh.label_style(("sans-serif", 15)).light_line_style(TRANSPARENT).draw()?;
    chart.draw_series(LineSeries::new(errors.iter().copied().enumerate(), BLUE.stroke_width(2)))?;
    figure.present()?;
    drop((chart, panels, figure));
    Ok(svg)
}

fn draw(
    panel: &DrawingArea<SVGBackend, Shift>,
    title: &str,
    values: &Tensor,
    colour: fn(f64) -> HSLColor,
) -> Result<(), Box<dyn Error>> {
    let square = panel.titled(title, ("sans-serif", 20))?.shrink((20, 4), (5 * SIDE as u32, 5 * SIDE as u32));
    for (cell, value) in square.split_evenly((SIDE, SIDE)).iter().zip(values.to_vec::<f32>()) {
        cell.fill(&colour(value.into()))?;
    }
    Ok(())
}
