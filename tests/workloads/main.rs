//! The benchmarks do the work of their PyTorch definitions: from the same weights, the same losses and gradients.
//!
//! The second step shows that the optimizers agree too. `make_expected.py` writes what PyTorch gives.

#[path = "../../benches/workloads/data.rs"]
mod data;
#[path = "../../benches/workloads/llama.rs"]
mod llama;
#[path = "../../benches/workloads/loops.rs"]
mod loops;
#[path = "../../benches/workloads/models.rs"]
mod models;
#[path = "../../benches/workloads/published.rs"]
mod published;
#[path = "../../benches/workloads/resnet.rs"]
mod resnet;

use gradtape::prelude::*;
use serde_json::Value;

/// The norm, then the products with two random directions, which an error in any element moves.
fn summary(tensor: &Tensor) -> [f64; 3] {
    let values = tensor.cast(DType::F64).to_vec::<f64>();
    let along = |stream| values.iter().enumerate().map(|(i, value)| value * (2.0 * data::unit(stream, i) - 1.0)).sum();
    [values.iter().map(|value| value * value).sum::<f64>().sqrt(), along(0), along(1)]
}

#[test]
fn each_workload_matches_pytorch() {
    check_on(|eager| eager);
}

#[test]
fn each_workload_matches_pytorch_when_traced() {
    check_on(models::Workload::traced);
}

/// For each workload, the sum and the sum of squares of the first result of `benches/peers/time_loops.py`.
#[test]
fn each_loop_matches_jax_when_traced() {
    let expected = [
        [6.797598507069239, 11.070439092906975],
        [679.0996239298313, 233276.54374576348],
        [-10.550491028973276, 214.0820049734578],
        [11770.775833538655, 15419.26979504072],
    ];
    for ((name, build), wanted) in loops::LOOPS.into_iter().zip(expected) {
        let models::Workload { inputs, step, .. } = build(&data::Data::new(1.0)).traced();
        let result = step(&inputs).unwrap().remove(0);
        for (got, want) in [result.sum(..).item::<f64>(), result.square().sum(..).item()].into_iter().zip(wanted) {
            assert!((got / want - 1.0).abs() < 1e-9, "{name}: {got}, but JAX gives {want}");
        }
    }
}

fn check_on(engine: fn(models::Workload) -> models::Workload) {
    let expected: Value = serde_json::from_str(include_str!("expected.json")).unwrap();
    for (name, build) in models::WORKLOADS {
        let models::Workload { inputs, step, .. } =
            engine(build(&data::Data::new(expected["scale"].as_f64().unwrap())));
        let steps: Vec<Vec<[f64; 3]>> = serde_json::from_value(expected[name].clone()).unwrap();
        for (number, wanted) in steps.iter().enumerate() {
            let results = step(&inputs).unwrap();
            assert_eq!(results.len(), wanted.len(), "{name}");
            for (index, (got, want)) in results.iter().map(summary).zip(wanted).enumerate() {
                let agree = got.iter().zip(want).all(|(got, it)| (got - it).abs() <= 1e-4 * want[0]);
                assert!(agree, "{name}, step {number}, result {index}: {got:?}, but PyTorch gives {want:?}");
            }
        }
    }
}

/// In bf16, a result may be about as far from PyTorch's in f32 as PyTorch's own in bf16 is.
#[test]
fn each_published_architecture_matches_pytorch() {
    let expected: Value = serde_json::from_str(include_str!("expected.json")).unwrap();
    for (name, build) in published::PUBLISHED {
        let models::Workload { inputs, step, .. } =
            build(&data::Data::new(expected["published_scale"].as_f64().unwrap()));
        let in_f32 = name.trim_end_matches("_bf16");
        let steps: Vec<Vec<[f64; 4]>> = serde_json::from_value(expected[in_f32].clone()).unwrap();
        // Adam's first step goes by each gradient's sign, which rounding may flip.
        for (number, wanted) in steps.iter().enumerate().take(if name == in_f32 { 2 } else { 1 }) {
            let results = step(&inputs).unwrap();
            assert_eq!(results.len(), wanted.len(), "{name}");
            for (index, (got, want @ [norm, .., distance])) in results.iter().map(summary).zip(wanted).enumerate() {
                // An error of some length moves a summary by 0.58 of that, as a standard deviation.
                let tolerance = if name == in_f32 { 1e-4 * norm } else { 3.0 * distance + norm / 256.0 };
                let agree = got.iter().zip(want).all(|(got, it)| (got - it).abs() <= tolerance);
                assert!(agree, "{name}, step {number}, result {index}: {got:?}, but PyTorch gives {want:?}");
            }
        }
    }
}
