//! Times the workloads of `docs/performance.md`, and prints a line of JSON for each.

#[cfg(feature = "pjrt")]
mod compiled;
mod data;
mod llama;
mod loops;
mod models;
mod published;
mod resnet;
mod timing;

use std::hint::black_box;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use data::Data;
use loops::LOOPS;
use models::{WORKLOADS, Workload};
use published::PUBLISHED;

const TRACED: &str = "gradtape-traced";
#[cfg(not(feature = "pjrt"))]
const ENGINES: [&str; 2] = ["gradtape", TRACED];
#[cfg(feature = "pjrt")]
const ENGINES: [&str; 4] = ["gradtape", TRACED, compiled::PJRT, compiled::HOST_SHARE];

/// Times training steps and other gradients
#[derive(Parser)]
struct Options {
    /// Which to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(WORKLOADS.iter().chain(&LOOPS).chain(&PUBLISHED).map(|(name, _)| name)))]
    workloads: Vec<String>,
    /// How to run them
    #[arg(long, value_parser = ENGINES, default_values = ENGINES)]
    engine: Vec<String>,
    /// Multiplies each workload's length or batch
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// How long to measure each
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let options = Options::parse();
    let is_chosen = |name: &str| options.workloads.is_empty() || options.workloads.iter().any(|it| it == name);
    for (name, build) in WORKLOADS.into_iter().chain(LOOPS).chain(PUBLISHED).filter(|(name, _)| is_chosen(name)) {
        let is_eager_only = PUBLISHED.iter().any(|(published, _)| *published == name);
        for engine in options.engine.iter().filter(|engine| *engine == ENGINES[0] || !is_eager_only) {
            #[cfg(feature = "pjrt")]
            if [compiled::PJRT, compiled::HOST_SHARE].contains(&&**engine) {
                let target = compiled::Target::new(engine).unwrap_or_else(|error| panic!("{error}"));
                timing::report(engine, name, options.seconds, || {
                    let mut step = target.step(build, &Data::new(options.scale));
                    move || step().unwrap_or_else(|error| panic!("{name}: {error}"))
                });
                continue;
            }
            timing::report(engine, name, options.seconds, || {
                let workload = build(&Data::new(options.scale));
                let Workload { inputs, step, .. } = if engine == TRACED { workload.traced() } else { workload };
                move || drop(black_box(step(&inputs).unwrap_or_else(|error| panic!("{name}: {error}"))))
            });
        }
    }
}
