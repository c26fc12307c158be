//! Training state keeps its range: beside huge gradients, and in models of half floats.

use approx::assert_relative_eq;
use gradtape::data::{Loader, TensorDataset};
use gradtape::io::{LoadOptions, load_tensors};
use gradtape::nn::{BatchNorm, Mode};
use gradtape::optim::*;
use gradtape::prelude::*;

use crate::{panic_message, values};

struct Model {
    weight: Variable,
}
module!(Model { weight });

fn gradients(weight: &Variable, gradient: f64) -> Gradients {
    std::iter::once((String::new(), weight.clone(), Tensor::new(gradient).cast(weight.dtype()))).collect()
}

fn weight_after<O: Optimizer>(make: fn(&Model) -> O, steps: &[f64]) -> f32 {
    let weight = Variable::new(Tensor::new(1f32));
    let optimizer = make(&Model { weight: weight.clone() });
    steps.iter().for_each(|&gradient| optimizer.step(&gradients(&weight, gradient)));
    weight.read().item()
}

#[test]
fn a_gradient_whose_square_overflows_leaves_the_weight_finite() {
    assert_relative_eq!(weight_after(|w| Adam::new(w, 0.1), &[1e20, 1.0]), 0.833, epsilon = 1e-3);
    assert_relative_eq!(weight_after(|w| RmsProp::new(w, 0.1), &[1e20, 1.0]), 0.0, epsilon = 1e-5);
    // Past that the mean square itself is infinite, and the weight stands still.
    assert_eq!(weight_after(|w| Adam::new(w, 10.0), &[3e38, -3e38, 1.0]), 1.0);
    assert_relative_eq!(weight_after(|w| RmsProp::new(w, 0.1).alpha(0.0), &[1e30, 1.0]), 0.9);
}

#[test]
fn a_gradient_whose_square_overflows_can_be_clipped() {
    for (dtype, gradient) in [(DType::F64, 1e200), (DType::F32, 1e30), (DType::F16, 6e4)] {
        let weight = Variable::new(Tensor::zeros([], dtype));
        let clipped = clip_by_global_norm(gradients(&weight, gradient), 1e-3);
        assert_relative_eq!(global_norm(&clipped).item::<f64>(), 1e-3, max_relative = 1e-3);
    }
}

#[test]
fn a_batch_norm_of_halves_keeps_its_statistics_in_f32() {
    let x = Tensor::new([[-300.0], [300.0], [-300.0], [300.0]]).cast(DType::F16);
    for (scale, variance) in [(1.0, 12_000.9), (100.0, 1.2e8)] {
        let (norm, x) = (BatchNorm::new(1).into_dtype(DType::F16).deep_copy().into_dtype(DType::F16), &x * scale);
        assert_eq!(norm.forward(&x, Mode::Train(&Rng::new(0))), x.sign());
        assert_relative_eq!(norm.running_var.read().item::<f32>(), variance, max_relative = 1e-6);
        assert_eq!(norm.forward(&x, Mode::Eval), x.sign() * 2.738);
    }
    let (norm, tens) = (BatchNorm::new(1).into_dtype(DType::BF16), Tensor::full([2, 1], 10, DType::BF16));
    (0..100).for_each(|_| drop(norm.forward(&tens, Mode::Train(&Rng::new(0)))));
    assert_relative_eq!(norm.running_mean.read().item::<f32>(), 10.0, epsilon = 1e-3);
    assert!(panic_message(|| norm.forward(&x, Mode::Eval)).contains("weights are bf16, but its input is f16"));
}

#[test]
fn statistics_that_were_stored_as_halves_load() {
    let norm = BatchNorm::new(1).into_dtype(DType::F16);
    let halve = |value: Tensor| if value.dtype().is_float() { value.cast(DType::F16) + 2.0 } else { value };
    let stored: Vec<_> = values(&norm).into_iter().map(|(name, value)| (name, halve(value))).collect();
    load_tensors(&norm, stored, &LoadOptions::new()).unwrap();
    assert_eq!(norm.running_var.read(), Tensor::new([3f32]));
    norm.running_var.assign(Tensor::ones([1], DType::F16));
    assert_eq!(norm.running_var.read(), Tensor::new([1f32]));
}

#[test]
fn blending_passes_over_masks_and_spans_the_whole_range() {
    let variable = |values: [f64; 2]| Model { weight: Variable::buffer(Tensor::new(values).cast(DType::F16)) };
    let average = variable([f64::NEG_INFINITY, -6e4]);
    average.blend_toward(&variable([f64::NEG_INFINITY, 6e4]), 0.25);
    assert_eq!(average.weight.read(), variable([f64::NEG_INFINITY, -3e4]).weight.read());
}

#[test]
fn an_epoch_too_long_to_put_in_order_is_refused() {
    let dataset = TensorDataset::new([Tensor::new(1f32).broadcast_to([1 << 50])]).unwrap();
    let loader = Loader::new(dataset, 2);
    for loader in [loader.clone().shuffle(0), loader] {
        assert!(panic_message(|| loader.epoch(0)).contains("cannot allocate"));
    }
}
