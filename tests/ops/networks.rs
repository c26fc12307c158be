//! Volumes, sampling, scattering and losses: what the table and the conformance cases cannot show.

use approx::assert_relative_eq;
use gradtape::function::vmap;
use gradtape::prelude::*;
use gradtape::{GridOptions, Reduction};

use crate::refusals::refused;

fn gradient(x: &Tensor, function: impl Fn(&Tensor) -> Tensor) -> Tensor {
    let tape = GradientTape::new();
    tape.watch(x);
    tape.gradient(&function(x), x).unwrap()
}

#[test]
fn scattering_settles_repeats_ties_and_nans() {
    let (at, values) = (Tensor::new([0, 0, 1, 2]), Tensor::new([3.0, 3.0, 1.0, f64::NAN]));
    let x = Tensor::new([3.0, 2.0, 0.0]);
    assert_eq!(gradient(&values, |values| x.scatter(&at, values, 0)), Tensor::new([0.0, 1.0, 1.0, 1.0]));
    assert_eq!(gradient(&values, |values| x.scatter_max(&at, values, 0) * 3.0), Tensor::new([1.0, 1.0, 0.0, 3.0]));
    assert_eq!(x.scatter_max(&at, &values, 0).is_nan(), Tensor::new([false, false, true]));
    let mask = Tensor::zeros([3], DType::Bool).scatter(Tensor::new([2, 0]), true, 0);
    assert_eq!(mask, Tensor::new([true, false, true]));
}

#[test]
fn a_shape_that_depends_on_data_is_refused_under_a_trace_or_vmap() {
    let x = Tensor::new([[1.0, -2.0], [3.0, 4.0]]);
    let traced = function(|[x]| x.masked_select(x.gt(0.0))).call([&x]).unwrap_err();
    let mapped = vmap(x.clone(), |row: Tensor| row.nonzero()).unwrap_err();
    for error in [traced, mapped] {
        assert_eq!(error.code(), Code::FailedPrecondition);
        assert!(error.message().contains(file!()), "{error}");
    }
    let known = Tensor::new([false, true]);
    assert_eq!(function(|[x]| x.masked_select(&known)).call([&x]).unwrap(), Tensor::new([[3.0, 4.0]]));
}

#[test]
fn ctc_ignores_its_padding_and_an_impossible_target_spoils_no_gradient() {
    let log_probs = Rng::new(0).normal([2, 3, 3], DType::F64).log_softmax(-1);
    let (targets, lengths, counts) = (Tensor::new([[1, -1], [2, 2]]), Tensor::new([2, 2]), Tensor::new([1, 2]));
    let losses = |x: &Tensor| x.ctc_loss_with(&targets, &lengths, &counts, Reduction::None);
    let padded = log_probs.with_slice((.., 2), f64::NAN);
    assert_eq!(losses(&padded), losses(&log_probs));
    assert_eq!(losses(&padded).at(1).item::<f64>(), f64::INFINITY);
    // At each real step of the first, the classes share a probability of 1.
    let expected = Tensor::new([[-1.0, -1.0, 0.0], [0.0; 3]]);
    assert_relative_eq!(gradient(&padded, losses).sum(-1), expected, epsilon = 1e-12);
}

#[test]
fn attention_drops_out_the_weights_of_grouped_keys() {
    let rng = Rng::new(0);
    let [q, k, v] = [[2, 4, 3, 2], [2, 2, 5, 2], [2, 2, 5, 3]].map(|shape| rng.normal(shape, DType::F64));
    let options = || AttentionOptions::new().causal_offset(1);
    let (weights, values) = (q.attention_weights(&k, options()), v.repeat_interleave(2, 1));
    assert_relative_eq!(weights.matmul(&values), q.attention(&k, &v, options()), epsilon = 1e-12);

    let [eager, traced, plain] = [1; 3].map(Rng::new);
    let step = function(|[q]| q.attention(&k, &v, options().dropout(0.5, &traced)));
    for _ in 0..2 {
        let expected = weights.dropout(0.5, &plain).matmul(&values);
        assert_relative_eq!(q.attention(&k, &v, options().dropout(0.5, &eager)), expected, epsilon = 1e-12);
        assert_relative_eq!(step.call([&q]).unwrap(), expected, epsilon = 1e-12);
    }
}

#[test]
fn bad_input_names_the_function() {
    let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32);
    let (volume, image, one) = (zeros(&[1, 2, 2, 3, 3]), zeros(&[1, 2, 3, 3]), Tensor::new([1]));
    refused(|| volume.conv3d(zeros(&[1, 3, 1, 1, 1]), None, ConvOptions::new()), "Conv3d(", "2 channels");
    refused(|| volume.conv3d(zeros(&[1, 2, 3, 1, 1]), None, ConvOptions::new()), "Conv3d(", "spans 3");
    refused(|| volume.max_pool3d(3), "MaxPool3d(f32[1, 2, 2, 3, 3])", "window");
    refused(|| image.grid_sample(&image, GridOptions::new()), "GridSample(", "[1, rows, columns, 2]");
    refused(|| image.pixel_shuffle(2), "PixelShuffle(", "2 channels");
    refused(|| image.repeat_interleave([1, 2], -1), "RepeatInterleave(", "3 slices");
    refused(|| image.unfold(2, 1, 0), "Unfold(", "step");
    refused(|| image.masked_select(Tensor::new([true, true])), "MaskedSelect(", "leading axes");
    refused(|| image.at(0).at(..1).ctc_loss(Tensor::new([[0]]), &one, &one), "CtcLoss(", "targets");
}
