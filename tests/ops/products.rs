//! Convolution, attention and `einsum` against plain references, at sizes that cross their kernels' tiles.

use gradtape::ndarray::{Array4, Ix4};
use gradtape::prelude::*;
use gradtape::with_thread_count;

fn wave(shape: &[usize], phase: f64) -> Tensor {
    let values = (0..shape.iter().product()).map(|index: usize| (index as f64 * 1.7 + phase).powi(2).sin());
    Tensor::from_vec(values.collect(), shape).unwrap()
}

/// The result, its gradients for a fixed seed, and the gradients of a fixed mixture of those.
fn derivatives(inputs: &[Tensor], function: &dyn Fn(&[Tensor]) -> Tensor) -> Vec<Tensor> {
    let mixed = |x: &Tensor| (x * wave(x.shape(), 0.3).cast(x.dtype())).sum(..);
    let tape = GradientTape::new();
    inputs.iter().for_each(|x| tape.watch(x));
    let y = function(inputs);
    let first = tape.gradient_retained(&mixed(&y.square()), inputs).unwrap();
    let second = tape.gradient(&first.iter().map(mixed).collect::<Vec<_>>()[..], inputs).unwrap();
    [vec![y], first, second].concat()
}

#[track_caller]
fn assert_close(got: &Tensor, want: &Tensor) {
    assert_eq!(got.shape(), want.shape());
    let tolerance = if got.dtype() == DType::F64 { 1e-11 } else { 1e-4 };
    let (got, want) = (got.cast(DType::F64).to_vec::<f64>(), want.to_vec::<f64>());
    let scale = want.iter().fold(1.0, |most, value| value.abs().max(most));
    for (index, (got, want)) in got.iter().zip(&want).enumerate() {
        assert!((got - want).abs() <= tolerance * scale, "element {index} is {got}, not {want}");
    }
}

#[track_caller]
fn assert_same_function(shapes: &[&[usize]], fast: impl Fn(&[Tensor]) -> Tensor, plain: impl Fn(&[Tensor]) -> Tensor) {
    let inputs: Vec<_> = shapes.iter().zip(0..).map(|(shape, phase)| wave(shape, phase.into())).collect();
    let wanted = derivatives(&inputs, &plain);
    for (dtype, threads) in [(DType::F64, 1), (DType::F32, 3)] {
        let inputs: Vec<_> = inputs.iter().map(|x| x.cast(dtype)).collect();
        for (got, want) in with_thread_count(threads, || derivatives(&inputs, &fast)).iter().zip(&wanted) {
            assert_close(got, want);
        }
    }
}

#[test]
fn convolution_and_its_gradients_equal_the_sums_that_define_them() {
    // channels, filters, groups, kernel, stride, padding, dilation
    for (channels, filters, groups, taps, stride, padding, dilation) in [
        (1, 32, 1, 3, 1, 1, 1),
        (18, 17, 1, 2, 2, 0, 2),
        (19, 19, 19, 3, 2, 2, 1),
        (17, 2, 1, 3, 3, 4, 2),
        (4, 6, 2, 1, 2, 0, 1),
    ] {
        let (x, w) = (wave(&[2, channels, 7, 6], 0.0), wave(&[filters, channels / groups, taps, taps], 1.0));
        let tape = GradientTape::new();
        tape.watch(&x);
        tape.watch(&w);
        let y =
            x.conv2d(&w, None, ConvOptions::new().groups(groups).stride(stride).padding(padding).dilation(dilation));
        let g = wave(y.shape(), 2.0);
        let (dx, dw) = tape.gradient(Seeded(&y, &g), (&x, &w)).unwrap();

        let [x, w, g] = [x, w, g].map(|x| x.to_array::<f64>().into_dimensionality::<Ix4>().unwrap());
        let [mut want_dx, mut want_dw, mut want_y] = [&x, &w, &g].map(|x| Array4::<f64>::zeros(x.dim()));
        for ((item, filter, row, column), &g) in g.indexed_iter() {
            for (channel, tap_row, tap_column) in gradtape::ndarray::indices((channels / groups, taps, taps)) {
                let under = |at: usize, tap: usize| (at * stride + tap * dilation).wrapping_sub(padding);
                let first_channel = filter / (filters / groups) * (channels / groups);
                let pixel = [item, first_channel + channel, under(row, tap_row), under(column, tap_column)];
                let tap = [filter, channel, tap_row, tap_column];
                if let Some(value) = x.get(pixel) {
                    want_y[[item, filter, row, column]] += value * w[tap];
                    want_dx[pixel] += g * w[tap];
                    want_dw[tap] += g * value;
                }
            }
        }
        for (got, want) in [(y, want_y), (dx, want_dx), (dw, want_dw)] {
            assert_close(&got, &Tensor::from(want));
        }
    }
}

/// f64 is always summed plainly, as the test above checks.
#[test]
fn wide_convolutions_with_three_taps_equal_the_plain_sums() {
    for (filters, size, padding) in [(48, [15, 14], [1, 1]), (32, [31, 7], [0, 2])] {
        let options = || ConvOptions::new().padding(padding);
        let convolve = |x: &[Tensor]| x[0].conv2d(&x[1], &x[2], options());
        assert_same_function(&[&[2, 32, size[0], size[1]], &[filters, 32, 3, 3], &[filters]], convolve, convolve);
    }
    let transposed = |x: &[Tensor]| x[0].conv_transpose2d(&x[1], &x[2], ConvOptions::new());
    assert_same_function(&[&[1, 32, 19, 18], &[32, 32, 3, 3], &[32]], transposed, transposed);
}

#[test]
fn an_infinity_in_a_wide_convolution_stays_an_infinity_in_its_place() {
    let mut pixels = vec![1.0f32; 32 * 20 * 20];
    pixels[5 * 20 + 8] = f32::INFINITY;
    let inputs = [Tensor::from_vec(pixels, [1, 32, 20, 20]).unwrap(), Tensor::ones([32, 32, 3, 3], DType::F32)];
    let results = |dtype| {
        let ([x, w], tape) = (inputs.each_ref().map(|it| it.cast(dtype)), GradientTape::new());
        tape.watch(&w);
        let y = x.conv2d(&w, None, ConvOptions::new().padding(1));
        [tape.gradient(&y, &w).unwrap(), y].map(|it| it.cast(DType::F32))
    };
    assert_eq!(results(DType::F32), results(DType::F64));
}

#[test]
fn many_small_groups_equal_a_convolution_for_each() {
    let options = || ConvOptions::new().padding(1);
    let grouped = |x: &[Tensor]| x[0].conv2d(&x[1], None, options().groups(6));
    let each = |x: &[Tensor]| {
        let groups = x[0].chunk(6, 1).into_iter().zip(x[1].chunk(6, 0));
        Tensor::concat(&groups.map(|(x, w)| x.conv2d(w, None, options())).collect::<Vec<_>>(), 1)
    };
    assert_same_function(&[&[2, 24, 19, 20], &[24, 4, 3, 3]], grouped, each);
}

#[test]
fn same_padding_puts_the_odd_zero_last() {
    let y =
        Tensor::new([[1.0, 2.0, 3.0]]).conv1d(Tensor::new([[[1.0, 10.0]]]), None, ConvOptions::new().same_padding());
    assert_eq!((y.shape(), y.to_vec::<f64>()), (&[1, 3][..], vec![21.0, 32.0, 3.0]));
}

#[test]
fn attention_in_tiles_equals_a_softmax_of_all_the_scores() {
    let (queries, keys, cached) = (35, 101, 66);
    let visible = (0..queries * keys).map(|index| index % keys <= cached + index / keys);
    let visible = Tensor::from_vec(visible.collect(), [queries, keys]).unwrap();
    assert_same_function(
        &[&[1, 4, queries, 5], &[1, 2, keys, 5], &[1, 2, keys, 17], &[4, 1, keys]],
        |x| x[0].attention(&x[1], &x[2], AttentionOptions::new().mask(&x[3]).causal_offset(cached).scale(2.0)),
        |x| {
            let [key, value] = [&x[1], &x[2]].map(|x| x.take(Tensor::new([0i64, 0, 1, 1]), 1));
            let weights = visible.select((x[0].matmul(key.t()) * 2.0 + &x[3]).exp(), 0.0);
            (&weights / weights.sum(Keep(-1))).matmul(value)
        },
    );
}

#[test]
fn one_query_after_cached_keys_equals_its_row_among_many() {
    for cached in [40, 69] {
        let options = |first| AttentionOptions::new().causal_offset(first).mask(wave(&[4, 1, 70], 5.0).gt(-0.5));
        assert_same_function(
            &[&[1, 4, 2, 3], &[1, 2, 70, 3], &[1, 2, 70, 2]],
            |x| x[0].narrow(2, 1, 1).attention(&x[1], &x[2], options(cached)),
            |x| x[0].attention(&x[1], &x[2], options(cached - 1)).narrow(2, 1, 1),
        );
    }
}

#[test]
fn a_query_that_sees_nothing_has_zero_derivatives() {
    let mask = Tensor::new([[false, false], [true, true]]);
    let attend = |x: &[Tensor]| x[0].attention(&x[1], &x[2], AttentionOptions::new().mask(&mask));
    let all = derivatives(&[0.0, 1.0, 2.0].map(|phase| wave(&[2, 3], phase)), &attend);
    assert!(all.iter().flat_map(Tensor::to_vec::<f64>).all(f64::is_finite));
    for by_query in [&all[0], &all[1], &all[4]] {
        assert_eq!(by_query.to_vec::<f64>()[..3], [0.0; 3]);
    }
}

#[test]
fn a_huge_mask_on_a_whole_row_leaves_its_weights_summing_to_one() {
    let (tape, zeros, value) =
        (GradientTape::new(), Tensor::zeros([4, 1], DType::F32), Tensor::ones([4, 1], DType::F32));
    tape.watch(&value);
    let y = zeros.attention(&zeros, &value, AttentionOptions::new().mask(f32::MIN));
    assert_eq!(tape.gradient(&y, &value).unwrap().to_vec::<f32>(), [1.0; 4]);
}

#[test]
fn a_broadcast_or_reused_factor_sums_its_gradients() {
    let plain = |a: &Tensor, b: &Tensor| (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2);
    assert_same_function(
        &[&[3, 1, 7, 18], &[2, 18, 18]],
        |x| x[0].matmul(&x[1]).matmul(x[1].t()).matmul(&x[1]),
        |x| plain(&plain(&plain(&x[0], &x[1]), &x[1].t()), &x[1]),
    );
}

#[test]
fn a_weight_gets_its_gradient_in_its_own_layout() {
    let (tape, x, w) = (GradientTape::new(), wave(&[2, 3, 4], 0.0), Variable::new(wave(&[5, 4], 1.0)));
    for y in [x.linear(&w, None), x.matmul(w.read().t())] {
        assert!(tape.gradient_retained(&y, &w).unwrap().is_contiguous());
    }
}

#[test]
fn einsum_handles_diagonals_broadcasts_and_lone_letters() {
    assert_same_function(
        &[&[3, 3, 1], &[2, 4, 3], &[4, 5]],
        |x| Tensor::einsum("iij, ...ji, jk -> i...", x),
        |x| {
            ((&x[0] * Tensor::new([[[1.0], [0.0], [0.0]], [[0.0], [1.0], [0.0]], [[0.0], [0.0], [1.0]]])).sum([1, 2])
                * &x[1]
                * x[2].sum(Keep(1)))
            .sum(1)
            .t()
        },
    );
}

#[test]
fn einsum_avoids_an_outer_product_that_would_not_fit_in_memory() {
    let long = Tensor::ones([200_000], DType::F32);
    assert_eq!(Tensor::einsum("i,j,i,j", [&long; 4]).item::<f32>(), 4e10);
}

#[test]
fn integers_and_half_floats_multiply() {
    let big = Tensor::new([[1i64 << 60, 1]]);
    assert_eq!(big.matmul(Tensor::new([2i64, 3])).to_vec::<i64>(), [(1 << 61) + 3]);
    // A running sum in bf16 would stall at 256.
    let ones = Tensor::ones([1024], DType::BF16);
    assert_eq!(ones.matmul(&ones).cast(DType::F32).item::<f32>(), 1024.0);
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let x = |shape: &[usize]| wave(shape, 0.0);
    let conv = |options: ConvOptions| x(&[1, 4, 3, 3]).conv2d(x(&[2, 4, 2, 2]), None, options);
    let attend = |key: &[usize], options| x(&[1, 4, 2, 3]).attention(x(key), x(key), options);
    let cases: [(&str, &dyn Fn() -> Tensor); 16] = [
        ("MatMul(f64[2, 3], f64[4, 5]): the inner sizes differ", &|| x(&[2, 3]).matmul(x(&[4, 5]))),
        ("the batch axes: shapes [2] and [3]", &|| x(&[2, 1, 1]).matmul(x(&[3, 1, 1]))),
        ("the dtypes differ", &|| x(&[2]).matmul(x(&[2]).cast(DType::F32))),
        ("the bias, of shape [3]", &|| x(&[2]).linear(x(&[4, 2]), x(&[3]))),
        ("`j` has size 3, and also size 4", &|| Tensor::einsum("ij,jk", [x(&[2, 3]), x(&[4, 5])])),
        ("`k` is in the output, but in no operand", &|| Tensor::einsum("ij->k", [x(&[2, 3])])),
        ("\"i.j\" holds '.'", &|| Tensor::einsum("i.j", [x(&[2, 3])])),
        ("has 2 operands, but 1", &|| Tensor::einsum("i,i", [x(&[2])])),
        ("the stride [0, 1] must be from 1", &|| conv(ConvOptions::new().stride([0, 1]))),
        ("the padding [-1] must be from 0", &|| conv(ConvOptions::new().padding(-1))),
        ("the kernel spans 4, but the padded input only 3", &|| conv(ConvOptions::new().dilation(3))),
        ("the input has 4 channels, but the weight takes 8", &|| conv(ConvOptions::new().groups(2))),
        ("only a transposed convolution", &|| conv(ConvOptions::new().stride(2).output_padding(1))),
        ("queries have 3 features, but keys have 5", &|| attend(&[1, 4, 2, 5], AttentionOptions::new())),
        ("shapes [1, 4] and [1, 3]", &|| attend(&[1, 3, 2, 3], AttentionOptions::new())),
        ("the mask, of shape [3]", &|| attend(&[1, 4, 2, 3], AttentionOptions::new().mask(x(&[3])))),
    ];
    for (cause, call) in cases {
        let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).expect_err(cause);
        let message = panic.downcast_ref::<String>().unwrap();
        assert!(message.contains(cause), "{message}");
    }
}
