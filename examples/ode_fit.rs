//! Recovers the four rates of Lotka and Volterra's equations from noisy counts of prey and predators:
//!
//! ```text
//! prey' = (α - β predators) prey,   predators' = (δ prey - γ) predators
//! ```
//!
//! The gradient passes through an adaptive Runge-Kutta solver, which is a plain Rust loop. Its step sizes are read as
//! numbers, so they are constants to the tape, as they should be: the solution does not depend on them.

use std::error::Error;
use std::path::PathBuf;

use clap::Parser;
use gradtape::distributions::{Distribution, Normal};
use gradtape::optim::Lbfgs;
use gradtape::prelude::*;
use plotters::prelude::*;

const NAMES: [&str; 4] = ["α", "β", "γ", "δ"];
const TRUE_RATES: [f64; 4] = [1.5, 1.0, 3.0, 0.8];
const FIRST_GUESS: [f64; 4] = [1.0, 1.5, 2.0, 1.2];
const START: [f64; 2] = [1.0, 1.0];
const END: f64 = 10.0;
const COUNTS: usize = 40;
/// The standard deviation of the logarithm of a count.
const NOISE: f64 = 0.1;
const TOLERANCE: f64 = 1e-7;
const MOST_STEPS: usize = 10_000;

/// Dormand and Prince's weights for each stage. The last stage is at the solution of fifth order.
const STAGES: [&[f64]; 6] = [
    &[1.0 / 5.0],
    &[3.0 / 40.0, 9.0 / 40.0],
    &[44.0 / 45.0, -56.0 / 15.0, 32.0 / 9.0],
    &[19372.0 / 6561.0, -25360.0 / 2187.0, 64448.0 / 6561.0, -212.0 / 729.0],
    &[9017.0 / 3168.0, -355.0 / 33.0, 46732.0 / 5247.0, 49.0 / 176.0, -5103.0 / 18656.0],
    &[35.0 / 384.0, 0.0, 500.0 / 1113.0, 125.0 / 192.0, -2187.0 / 6784.0, 11.0 / 84.0],
];
/// Those of its difference from the solution of fourth order.
const ERROR: [f64; 7] =
    [71.0 / 57600.0, 0.0, -71.0 / 16695.0, 71.0 / 1920.0, -17253.0 / 339200.0, 22.0 / 525.0, -1.0 / 40.0];

/// Recovers the rates of Lotka and Volterra's equations through an adaptive solver.
#[derive(Parser)]
struct Arguments {
    /// The SVG file to draw in
    #[arg(long, value_name = "FILE", default_value = "target/ode_fit.svg")]
    plot: PathBuf,
    /// The seed of the noise
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

struct Model {
    log_rates: Variable,
}
module!(Model { log_rates });

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Arguments::parse();
    if arguments.plot.extension().is_none_or(|it| it != "svg") {
        return Err(format!("{}: the plot is SVG, so its name must end in .svg", arguments.plot.display()).into());
    }
    let times = times(COUNTS);
    let observed =
        Normal::new(simulate(&Tensor::new(TRUE_RATES), &times)?, NOISE)?.sample([], &Rng::new(arguments.seed));
    let loss = |rates: &Tensor, count: usize| -> gradtape::Result<Tensor> {
        Ok(-Normal::new(simulate(rates, &times[..count])?, NOISE)?.log_prob(observed.at(..count)).sum(..))
    };

    // A wrong period puts local minima in a long fit, so it starts with the first few counts.
    let model = Model { log_rates: Variable::new(Tensor::new(FIRST_GUESS).log()) };
    for count in [COUNTS / 4, COUNTS / 2, COUNTS] {
        let mean_loss = || loss(&model.log_rates.read().exp(), count).map(|total| total / count);
        eprintln!("{count} counts: loss {:.3}", Lbfgs::new(&model).max_iterations(60).step(mean_loss)?);
    }

    let rates = model.log_rates.read().exp();
    let errors = hessian(&rates, |rates| loss(rates, COUNTS))?.inverse()?.diagonal(0).sqrt();
    for (at, (name, truth)) in NAMES.iter().zip(TRUE_RATES).enumerate() {
        println!("{name} = {:.3} ± {:.3}, truly {truth}", rates.at(at).item::<f64>(), errors.at(at).item::<f64>());
    }
    let svg = plot(&rates, &observed)?;
    gradtape::io::fs::write_atomic(&arguments.plot, |file| Ok(file.write_all(svg.as_bytes())?))?;
    eprintln!("the plot is in {}", arguments.plot.display());
    Ok(())
}

fn times(count: usize) -> Vec<f64> {
    (1..=count).map(|index| END * index as f64 / count as f64).collect()
}

/// The logarithms of both populations at each time. Solving for those keeps them positive.
fn simulate(rates: &Tensor, times: &[f64]) -> gradtape::Result<Tensor> {
    let growth = rates.at(Step(.., 2)) * Tensor::new([1.0, -1.0]);
    let meeting = rates.at(Step(1.., 2)) * Tensor::new([-1.0, 1.0]);
    integrate(|logs| logs.exp().flip(0) * &meeting + &growth, Tensor::new(START).log(), times)
}

/// The solution of `y' = slope(y)` at each of the rising `times`, from `y` at time 0.
fn integrate(slope: impl Fn(&Tensor) -> Tensor, mut y: Tensor, times: &[f64]) -> gradtape::Result<Tensor> {
    let (mut now, mut size, mut first_slope, mut solution) = (0.0, 0.1f64, slope(&y), Vec::new());
    for _ in 0..MOST_STEPS {
        let Some(&stop) = times.get(solution.len()) else { return Ok(Tensor::stack(&solution, 0)) };
        let (step, mut slopes, mut next) = (size.min(stop - now), vec![first_slope.clone()], y.clone());
        let change = |weights: &[f64], slopes: &[Tensor]| {
            slopes.iter().zip(weights).map(|(k, w)| k * (w * step)).sum::<Tensor>()
        };
        for weights in STAGES {
            next = &y + change(weights, &slopes);
            slopes.push(slope(&next));
        }
        let error = no_grad(|| change(&ERROR, &slopes).abs().max(..).item::<f64>()) / TOLERANCE;
        size = step * if error.is_nan() { 0.2 } else { (0.9 * error.powf(-0.2)).clamp(0.2, 5.0) };
        if error <= 1.0 {
            (y, first_slope) = (next, slopes.swap_remove(STAGES.len()));
            now = if step == stop - now { stop } else { now + step };
            solution.extend((now == stop).then(|| y.clone()));
        }
    }
    Err(gradtape::Error::new(Code::DeadlineExceeded, format!("the solver is at {now} after {MOST_STEPS} steps")))
}

fn plot(rates: &Tensor, observed: &Tensor) -> Result<String, Box<dyn Error>> {
    let (mut svg, font, fine) = (String::new(), ("sans-serif", 15), times(400));
    let figure = SVGBackend::with_string(&mut svg, (1200, 420)).into_drawing_area();
    figure.fill(&WHITE)?;
    let curves = [
        ("first guess", simulate(&Tensor::new(FIRST_GUESS), &fine)?, RGBColor(170, 170, 170).stroke_width(2)),
        ("truth", simulate(&Tensor::new(TRUE_RATES), &fine)?, CYAN.stroke_width(6)),
        ("fit", simulate(rates, &fine)?, BLACK.stroke_width(1)),
    ];
    for (species, (panel, title)) in figure.split_evenly((1, 2)).iter().zip(["prey", "predators"]).enumerate() {
        let points =
            |times: Vec<f64>, logs: &Tensor| times.into_iter().zip(logs.at((.., species)).exp().to_vec::<f64>());
        let highest = observed.at((.., species)).max(0).item::<f64>().exp();
        let mut builder = ChartBuilder::on(panel);
        builder.caption(title, ("sans-serif", 22)).margin(16).x_label_area_size(40).y_label_area_size(52);
        let mut chart = builder.build_cartesian_2d(0.0..END, 0.0..highest * 1.45)?;
        chart
            .configure_mesh()
            .x_desc("time")
            .y_desc("population")
            .label_style(font)
            .light_line_style(TRANSPARENT)
            .draw()?;
        for &(name, ref logs, style) in &curves {
            let line = chart.draw_series(LineSeries::new(points(fine.clone(), logs), style))?;
            line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let dots = chart.draw_series(points(times(COUNTS), observed).map(|at| Circle::new(at, 3, RED.filled())))?;
        dots.label("counts").legend(|(x, y)| Circle::new((x + 10, y), 3, RED.filled()));
        chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).label_font(font).draw()?;
    }
    figure.present()?;
    drop(figure);
    Ok(svg)
}
