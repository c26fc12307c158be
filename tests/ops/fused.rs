//! Softmax, normalisations, pooling and losses, against the same formulas in plain ops.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gradtape::prelude::*;
use gradtape::{BceOptions, CrossEntropyOptions, Interpolation, Pool, Reduction, with_thread_count};

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Tensor;

fn normal(shapes: &[&[usize]]) -> Vec<Tensor> {
    let rng = Rng::new(1);
    shapes.iter().map(|shape| rng.normal(shape, DType::F64)).collect()
}

fn channels_last(x: &Tensor) -> Tensor {
    x.permute([0, 2, 3, 1]).contiguous().permute([0, 3, 1, 2])
}

/// The value, then the gradients of some mixture of the results so far, up to `order`.
fn derivatives(function: Function, inputs: &[Tensor], order: usize) -> Vec<Tensor> {
    let (tape, rng) = (GradientTape::new(), Rng::new(2));
    inputs.iter().for_each(|x| tape.watch(x));
    let mut all = vec![function(inputs)];
    for _ in 0..order {
        let terms = all.iter().map(|y| (y.sin() * rng.normal(y.shape(), DType::F64).cast(y.dtype())).sum(..));
        all.extend(tape.gradient_retained(&terms.reduce(|a, b| a + b).unwrap(), inputs).unwrap());
    }
    all
}

#[track_caller]
fn assert_close(got: &[Tensor], want: &[Tensor], tolerance: f64) {
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        assert_eq!(got.shape(), want.shape());
        let (got, want) = (got.cast(DType::F64), want.cast(DType::F64));
        let error = ((got - &want).abs().max(..) / want.abs().max(..)).item::<f64>();
        assert!(error <= tolerance, "result {index}, {}, is off by {error:e}", want.spec());
    }
}

/// Small inputs are compared to the third order, and in half precision too.
#[track_caller]
fn assert_same(fused: Function, plain: Function, inputs: &[Tensor]) {
    let is_small = inputs[0].numel() < 1000;
    let order = if is_small { 3 } else { 1 };
    let got = with_thread_count(3, || derivatives(fused, inputs, order));
    assert_close(&got, &derivatives(plain, inputs, order), 1e-9);
    for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::F16, 0.05)].into_iter().take(1 + usize::from(is_small)) {
        let narrow = derivatives(fused, &Vec::from_iter(inputs.iter().map(|x| x.cast(dtype))), 1);
        assert!(narrow.iter().all(|y| y.dtype() == dtype));
        assert_close(&narrow, &got, tolerance);
    }
}

fn standardised(x: &Tensor, axes: &[i64]) -> Tensor {
    let deviation = x - x.mean(Keep(axes));
    (deviation.square().mean(Keep(axes)) + 1e-3).rsqrt() * deviation
}

#[test]
fn softmax_matches_its_formula() {
    for (shape, axis) in [(&[4, 5][..], -1), (&[3, 37, 2], 1), (&[500, 19], 1), (&[3, 4100], -1)] {
        let plain = |x: &[Tensor]| x[0].exp() / x[0].exp().sum(Keep(axis));
        assert_same(&|x| x[0].softmax(axis), &plain, &normal(&[shape]));
        assert_same(&|x| x[0].log_softmax(axis), &|x| plain(x).log(), &normal(&[shape]));
    }
}

#[test]
fn row_normalisations_match_their_formulas() {
    for (rows, weight) in [(4, &[5][..]), (3, &[37]), (500, &[35]), (2, &[2, 6])] {
        let inputs = normal(&[&[rows, weight[weight.len() - 1]], weight, weight]);
        assert_same(&|x| x[0].layer_norm(&x[1], &x[2], 1e-3), &|x| standardised(&x[0], &[1]) * &x[1] + &x[2], &inputs);
        let plain = |x: &[Tensor]| &x[0] * (x[0].square().mean(Keep(1)) + 1e-3).rsqrt() * &x[1];
        assert_same(&|x| x[0].rms_norm(&x[1], 1e-3), &plain, &inputs[..2]);
    }
}

#[test]
fn channel_normalisations_match_their_formulas_in_both_layouts() {
    for shape @ [batch, channels, ..] in [[2, 6, 3, 2], [5, 21, 1, 1], [2, 21, 19, 17]] {
        let mut inputs = normal(&[&shape, &[channels], &[channels]]);
        let affine = |y: Tensor, x: &[Tensor]| y * x[1].reshape([-1, 1, 1]) + x[2].reshape([-1, 1, 1]);
        for _ in 0..2 {
            let by_group = |x: &[Tensor]| affine(standardised(&x[0].reshape((batch, 3, -1)), &[2]).reshape(shape), x);
            assert_same(&|x| x[0].group_norm(3, &x[1], &x[2], 1e-3), &by_group, &inputs);
            let by_batch = |x: &[Tensor]| affine(standardised(&x[0], &[0, 2, 3]), x);
            assert_same(&|x| x[0].batch_norm(&x[1], &x[2], 1e-3).0, &by_batch, &inputs);
            inputs[0] = channels_last(&inputs[0]);
        }
    }
}

#[test]
fn batch_statistics_have_gradients_of_their_own() {
    let fused = |x: &[Tensor]| {
        let (_, mean, variance) = x[0].batch_norm(1.0, 0.0, 1e-3);
        mean + variance
    };
    let plain = |x: &[Tensor]| x[0].mean(0) + (&x[0] - x[0].mean(0)).square().mean(0);
    assert_same(&fused, &plain, &normal(&[&[6, 3]]));
}

#[test]
fn f32_normalisations_survive_a_large_offset() {
    let x = (&normal(&[&[40, 50]])[0] + 1e6).cast(DType::F32);
    let functions: [Function; 2] = [&|x| x[0].layer_norm(1, 0, 1e-5), &|x| x[0].batch_norm(1, 0, 1e-5).0];
    for function in functions {
        let exact = derivatives(function, &[x.cast(DType::F64)], 2);
        assert_close(&derivatives(function, std::slice::from_ref(&x), 2), &exact, 1e-5);
    }
}

#[test]
fn f32_sums_over_many_rows_or_a_long_row_do_not_drift() {
    // A running f32 sum of 200,000 tenths is off by more than 0.1%.
    let tenths = Tensor::full([200_000, 1], 0.1, DType::F32);
    let (tape, bias) = (GradientTape::new(), Tensor::zeros([1], DType::F32));
    tape.watch(&bias);
    let (by_row, (by_channel, ..)) = (tenths.layer_norm(1, &bias, 1e-5), tenths.batch_norm(1, &bias, 1e-5));
    let dbias = tape.gradient([Seeded(&by_row, &tenths), Seeded(&by_channel, &tenths)], &bias).unwrap();
    assert_close(&[dbias], &[Tensor::new([40_000.0])], 1e-6);
    assert_close(&[tenths.reshape([1, 1, -1]).adaptive_avg_pool2d(1).reshape([])], &[Tensor::new(0.1)], 1e-6);
}

/// Each element of a 3x2 window, at every place of a stride of (2, 1).
fn taps(x: &Tensor) -> impl Iterator<Item = Tensor> {
    let [batch, channels, height, width] = x.dims().map(|size| size as isize);
    (0..6).map(move |tap| {
        x.slice([
            [0, batch, 1],
            [0, channels, 1],
            [tap / 2, height - 2 + tap / 2, 2],
            [tap % 2, width - 1 + tap % 2, 1],
        ])
    })
}

#[test]
fn pooling_matches_a_fold_over_slices_in_both_layouts() {
    let pool = || Pool::new([3, 2]).stride([2, 1]);
    for x in normal(&[&[1, 21, 6, 4], &[3, 21, 23, 14]]) {
        for x in [[channels_last(&x)], [x]] {
            // Rounding can change a winner, so these values are whole numbers, distinct within each window.
            let [.., height, width] = x[0].dims::<4>();
            let ranks =
                Vec::from_iter((0..height * width).map(|pixel| (pixel / width % 3 * 2 + pixel % width % 2) as f64));
            let distinct = [(x[0].round() * 6.0 + Tensor::from_vec(ranks, [height, width]).unwrap()) / 8.0];
            assert_same(&|x| x[0].max_pool2d(pool()), &|x| taps(&x[0]).reduce(|a, b| a.maximum(b)).unwrap(), &distinct);
            assert_same(&|x| x[0].avg_pool2d(pool()), &|x| taps(&x[0]).reduce(|a, b| a + b).unwrap() / 6.0, &x);
        }
    }
}

#[test]
fn channels_last_survives_both_passes() {
    let x = channels_last(&normal(&[&[2, 4, 6, 6]])[0]);
    let functions: [Function; 5] = [
        &|x| x[0].max_pool2d(2),
        &|x| x[0].avg_pool2d(2),
        &|x| x[0].resize([3, 9], Interpolation::Linear),
        &|x| x[0].batch_norm(1, 0, 1e-5).0,
        &|x| x[0].group_norm(2, 1, 0, 1e-5),
    ];
    for function in functions {
        let tape = GradientTape::new();
        tape.watch(&x);
        let y = function(std::slice::from_ref(&x));
        assert_eq!([y.strides()[1], tape.gradient(&y, &x).unwrap().strides()[1]], [1, 1]);
    }
}

#[test]
fn cross_entropy_matches_its_formula_with_every_option() {
    for (rows, classes) in [(5, 4), (300, 35)] {
        let inputs = normal(&[&[rows, classes], &[classes]]);
        let labels = Tensor::from_vec((0..rows).map(|row| (row * 3 % classes) as i32).collect(), [rows]).unwrap();
        let one_hot = labels.unsqueeze(1).eq(Tensor::from_vec((0..classes as i32).collect(), [classes]).unwrap());
        let (one_hot, counts) = (one_hot.cast(DType::F64), labels.ne(3).cast(DType::F64).unsqueeze(1));
        let plain = |logits: &Tensor, weight: &Tensor| {
            let terms = logits.log_softmax(1) * (&one_hot * 0.8 + 0.2 / classes as f64) * weight * &counts;
            -terms.sum(..) / (&one_hot * weight * &counts).sum(..)
        };
        let options = || CrossEntropyOptions::new().label_smoothing(0.2).ignore_index(3);
        assert_same(
            &|x| x[0].cross_entropy_with(&labels, options()),
            &|x| plain(&x[0], &Tensor::new(1.0)),
            &inputs[..1],
        );
        let weighted = |x: &[Tensor]| x[0].cross_entropy_with(&labels, options().weight(&x[1].exp()));
        assert_same(&weighted, &|x| plain(&x[0], &x[1].exp()), &inputs);
    }
}

#[test]
fn the_hessian_of_cross_entropy_is_that_of_the_softmax() {
    let (tape, logits) = (GradientTape::new(), Tensor::new([0.0, 0.0]));
    tape.watch(&logits);
    let gradient = tape.gradient_retained(&logits.cross_entropy(0), &logits).unwrap();
    let row = |index| tape.gradient_retained(&gradient.take(index, 0), &logits).unwrap().to_vec::<f64>();
    assert_eq!([row(0), row(1)], [[0.25, -0.25], [-0.25, 0.25]]);
}

#[test]
fn binary_cross_entropy_is_weighted_and_keeps_its_tails() {
    let fused =
        |x: &[Tensor]| x[0].bce_with_logits_with(x[1].sigmoid(), BceOptions::new().weight(&x[2]).pos_weight(&x[3]));
    let plain = |x: &[Tensor]| {
        let (p, target) = (x[0].sigmoid(), x[1].sigmoid());
        -((p.log() * &target * &x[3] + (1.0 - p).log() * (1.0 - target)) * &x[2]).mean(..)
    };
    assert_same(&fused, &plain, &normal(&[&[3, 4], &[3, 4], &[3, 1], &[4]]));
    assert_close(&[Tensor::new(-50.0).bce_with_logits(0.0)], &[Tensor::new((-50f64).exp())], 1e-12);
}

#[test]
fn dropout_keeps_the_mean_and_masks_the_gradient_alike() {
    let (tape, rng, x) = (GradientTape::new(), Rng::new(0), Tensor::ones([10_000], DType::F32));
    tape.watch(&x);
    let y = x.dropout(0.2, &rng);
    assert!((y.mean(..).item::<f32>() - 1.0).abs() < 0.02);
    assert_eq!(tape.gradient(&y, &x).unwrap(), y);
    assert_ne!(x.dropout(0.2, &rng), y);
    assert_eq!([x.dropout(0.0, &rng), x.dropout(1.0, &rng)], [x.clone(), x.zeros_like()]);
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let (x, image) = (Tensor::zeros([2, 3], DType::F32), Tensor::zeros([1, 4, 3, 3], DType::F32));
    let cases: [(&dyn Fn() -> Tensor, &str); 16] = [
        (&|| x.softmax(2), "Softmax(f32[2, 3]): axis 2 is out of range"),
        (&|| x.cast(DType::I32).softmax(1), "not defined for i32"),
        (&|| x.layer_norm(x.sum(1), 0, 1e-5), "must have shape [3]"),
        (&|| x.rms_norm(1, -1.0), "eps must be at least 0"),
        (&|| image.group_norm(3, 1, 0, 1e-5), "4 channels do not divide into 3 groups"),
        (&|| image.max_pool2d(Pool::new(2).stride(0)), "the stride must be 2 value(s) from 1"),
        (&|| image.max_pool2d(Pool::new(2).dilation(3)), "the window spans [4, 4]"),
        (&|| image.max_pool2d([2, 2, 2]), "is not for 2 spatial axes"),
        (&|| image.avg_pool2d(Pool::new(2).padding(2)), "more than half of the window"),
        (&|| image.avg_pool2d(Pool::new(2).dilation(2)), "dilation applies to maxima only"),
        (&|| image.resize([1i64 << 40; 2], Interpolation::Nearest), "overflows the address space"),
        (&|| x.cross_entropy(Tensor::new([0, 3])), "label 3, at position 1, is out of range for 3 classes"),
        (&|| image.cross_entropy(Tensor::new([0])), "the labels must have shape [1, 3, 3]"),
        (&|| x.mse_with(x.sum(Keep(1)), Reduction::Sum), "Mse(f32[2, 3], f32[2, 1]): the shapes differ"),
        (&|| x.huber(&x, 0.0), "delta must be positive"),
        (&|| x.dropout(1.5, &Rng::new(0)), "must be from 0 to 1, but is 1.5"),
    ];
    for (call, cause) in cases {
        let message = *catch_unwind(AssertUnwindSafe(call)).unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains(cause), "{message}");
    }
}
