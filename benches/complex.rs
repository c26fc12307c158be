//! Gradients through Fourier transforms and complex products. `peers/time_complex.py` is its twin in PyTorch.

#[path = "workloads/timing.rs"]
mod timing;

use std::hint::black_box;

use gradtape::prelude::*;

const IMAGES: [usize; 3] = [16, 256, 256];
const MATRIX: [usize; 2] = [512, 512];

fn main() {
    let chosen: Vec<String> = std::env::args().skip(1).filter(|it| !it.starts_with("--")).collect();
    let rng = Rng::new(0);
    let complex = |shape: &[usize], part| Tensor::complex(rng.normal(shape, part), rng.normal(shape, part));
    for (suffix, part) in [("c64", DType::F32), ("c128", DType::F64)] {
        // Each step is the function, and its gradient for every input from a given seed.
        let time = |name: &str, inputs: &[Tensor], function: &dyn Fn(&[Tensor]) -> Tensor| {
            let (name, seed) = (format!("{name}_{suffix}"), function(inputs));
            let step = || {
                let tape = GradientTape::new();
                tape.watch(inputs);
                black_box(tape.gradient(Seeded(&function(inputs), &seed), inputs).unwrap());
            };
            if chosen.is_empty() || chosen.contains(&name) {
                timing::report("gradtape", &name, 0.5, || step);
            }
        };
        time("fft", &[complex(&IMAGES, part)], &|z| z[0].fft([1, 2]));
        time("rfft", &[rng.normal(IMAGES, part)], &|x| x[0].rfft([1, 2]));
        time("magnitudes", &[complex(&IMAGES, part)], &|z| (z[0].fft([1, 2]).abs() - 1.0).square().sum(..));
        time("product", &[complex(&MATRIX, part), complex(&MATRIX, part)], &|z| z[0].matmul(&z[1]));
    }
}
