//! Half floats are stored as such, and all that lies between an op's inputs and its result is f32.

use gradtape::prelude::*;

use crate::results::{floats, in_dtype, results, weights};
use crate::table::{Round, for_each_case};

/// Each dtype, and half the gap between its numbers, relative to their size.
const HALVES: [(DType, f64); 2] = [(DType::F16, 1.0 / 2048.0), (DType::BF16, 1.0 / 256.0)];

fn f16(value: f64) -> Tensor {
    Tensor::new(value).cast(DType::F16)
}

/// Each element may be off by `tolerance` of the largest in its tensor, or of 1.
#[track_caller]
fn assert_rounds_to(got: &[Tensor], exact: &[Tensor], dtype: DType, tolerance: f64) {
    assert!(floats(got).iter().all(|y| y.dtype() == dtype), "a result is not {dtype}");
    crate::results::assert_close(got, &in_dtype(exact, dtype), tolerance);
}

/// The seeds are all positive, so that a sum kept in a half float would drift or stall.
#[test]
fn every_row_agrees_with_f32_over_long_sums() {
    for_each_case(&[Round::Long(700)], |_, case, _| {
        for (dtype, rounding) in HALVES {
            let (inputs, seed) = (in_dtype(&case.inputs, dtype), &mut |y: &Tensor| y.full_like(0.4375));
            let exact = results(case, &in_dtype(&inputs, DType::F32), 1, seed);
            assert_rounds_to(&results(case, &inputs, 1, seed), &exact, dtype, 6.0 * rounding);
        }
    });
}

#[test]
fn every_row_adds_up_its_gradient_over_many_uses() {
    const USES: usize = 40;
    for_each_case(&[Round::Lowest], |_, case, _| {
        for (dtype, rounding) in HALVES {
            let inputs = in_dtype(&case.inputs, dtype);
            let gradients = |uses: usize| {
                let (tape, sources) = (GradientTape::new(), floats(&inputs));
                tape.watch(&sources);
                let outputs: Vec<_> = (0..uses).flat_map(|_| floats(&(case.function)(&inputs))).collect();
                let seeds: Vec<_> = outputs[..outputs.len() / uses].iter().map(weights).collect();
                let targets: Vec<_> = outputs.iter().zip(seeds.iter().cycle()).map(|(y, g)| Seeded(y, g)).collect();
                tape.gradient(targets, OrZeros(&sources)).unwrap()
            };
            let exact: Vec<_> = gradients(1).iter().map(|once| once.cast(DType::F32) * USES).collect();
            assert_rounds_to(&gradients(USES), &exact, dtype, 2.0 * rounding);
        }
    });
}

/// Each input in turn is a half float, as if it were the result of a product.
#[test]
fn under_autocast_every_row_takes_halves_beside_f32() {
    for_each_case(&[Round::Lowest], |_, case, _| {
        let wide = in_dtype(&in_dtype(&case.inputs, DType::F16), DType::F32);
        let exact = results(case, &wide, 1, &mut weights);
        for at in (0..wide.len()).filter(|&at| wide[at].dtype().is_float()) {
            let mut inputs = wide.clone();
            inputs[at] = inputs[at].cast(DType::F16);
            crate::results::assert_close(
                &autocast(DType::F16, || results(case, &inputs, 1, &mut weights)),
                &exact,
                0.01,
            );
        }
    });
}

#[test]
fn a_scalar_counts_as_an_f32() {
    type Function = fn(&Tensor) -> Tensor;
    let functions: [(f64, Function); 12] = [
        (0.01, |x| x * 65536.0),
        (0.01, |x| 1e5 * x),
        (600.0, |x| x * 1e-8),
        (600.0, |x| x / 100_000),
        (600.0, |x| 1e6 / x),
        (60_000.0, |x| x - 7e4),
        (1e-3, |x| x.mul(1e5)),
        (-1e-3, |x| x.leaky_relu(1e5)),
        (-1.0, |x| x.pow(2049.0)),
        (6e4, |x| x.atan2(1e5)),
        (6e4, |x| x.huber(65600.0, 1.0)),
        (0.01, |x| {
            let mut x = x.clone();
            x *= 65536.0;
            x
        }),
    ];
    for (index, (at, function)) in functions.into_iter().enumerate() {
        let (x, seed) = (f16(at), f16(0.01));
        let all = |x: &Tensor, seed: &Tensor| {
            let tape = GradientTape::new();
            tape.watch(x);
            let y = function(x);
            [tape.gradient(Seeded(&y, seed), x).unwrap(), jvp(x, seed, function).unwrap().1, y]
        };
        let exact = all(&x.cast(DType::F32), &seed.cast(DType::F32));
        assert_eq!(all(&x, &seed), exact.map(|it| it.cast(DType::F16)), "function {index}");
    }
    assert_eq!(f16(0.01) * 65536.0, f16(655.5));
    assert_eq!(f16(65504.0).mse(65600.0), f16(9216.0));
    assert_eq!(grad(&f16(1.0), |x| x.scale_gradient(1e5) * 0.01).unwrap(), f16(1000.0));
}

#[test]
fn a_bound_is_its_nearest_half_float_unless_none_is_near() {
    let holds = |it: Tensor| it.item::<bool>();
    assert!(holds(f16(0.1).eq(0.1)) && holds(f16(0.1).ge(0.1)));
    assert!(holds(f16(0.0).lt(1e-10)) && holds(f16(f64::INFINITY).gt(1e5)) && holds(f16(1.0).logical_and(1e-10)));
    assert!(f16(f64::INFINITY).check_range(0.0, 1e5, "x").is_err() && f16(0.0).check_range(1e-10, 1.0, "x").is_err());
    assert!(f16(f64::INFINITY).check_close(1e5, 0.1, 0.0, "x").is_err());
    assert!(f16(65504.0).check_close(66000.0, 0.1, 0.0, "x").is_ok());
}

#[test]
fn a_sum_of_many_tensors_does_not_stall() {
    for (dtype, _) in HALVES {
        let one = Tensor::ones([2], dtype);
        assert_eq!(std::iter::repeat_n(&one, 4096).sum::<Tensor>(), Tensor::full([2], 4096, dtype));
    }
}

#[test]
fn composed_functions_round_once() {
    let x = Tensor::new([[-300.0, 0.0, 0.0, 0.0, 300.0]]).cast(DType::F16);
    let [large, small] = [5e4, -3e4].map(|value| x.full_like(value));
    let functions: [&dyn Fn(&Tensor) -> Tensor; 5] = [
        &|x| x.layer_norm(large.cast(x.dtype()), small.cast(x.dtype()), 0.0).at((0, -1)),
        &|x| x.layer_norm(1e5, -1e5, 0.0).at((0, -1)),
        &|x| (x * 0.0 + 1e-3).rms_norm(1e5, 1.0),
        &|x| x.reshape([5, 1]).batch_norm(1e5, -1e5, 0.0).0.at(-1),
        &|x| x.unsqueeze(0).group_norm(1, 1e5, -1e5, 0.0).at((0, 0, -1)),
    ];
    for function in functions {
        assert_rounds_to(&[function(&x)], &[function(&x.cast(DType::F32))], DType::F16, 1e-3);
    }
    // The weight's terms overflow, and their sum does not.
    let terms = |w: &Tensor| (&x + 1.0) * w * 400.0;
    assert_eq!(grad(&f16(0.25), terms).unwrap(), f16(2000.0));
}

/// These are large enough to be widened in slabs, tiles or packed blocks, on several threads, and to be fused.
#[test]
fn large_inputs_give_the_rounded_f32_result() {
    type Case = (&'static [&'static [usize]], fn(&[Tensor]) -> Tensor);
    const ROWS: &[usize] = &[301, 515];
    const IMAGE: &[usize] = &[5, 19, 40, 37];
    let cases: [Case; 13] = [
        (&[ROWS, &[515]], |x| &x[0] * &x[1]),
        (&[ROWS, &[515, 301]], |x| x[0].gt(0.0).select(x[1].t(), &x[0])),
        (&[ROWS], |x| x[0].gelu()),
        (&[ROWS], |x| x[0].log_softmax(-1)),
        (&[ROWS], |x| x[0].t().softmax(-1)),
        (&[ROWS], |x| x[0].sum(0)),
        (&[ROWS, &[515], &[515]], |x| x[0].layer_norm(&x[1], &x[2], 1e-5)),
        (&[ROWS], |x| x[0].cross_entropy(Tensor::arange(0, 301, 1, DType::I64))),
        (&[IMAGE, &[19], &[19]], |x| x[0].batch_norm(&x[1], &x[2], 1e-5).0),
        (&[IMAGE, &[3, 19, 3, 3], &[3]], |x| x[0].conv2d(&x[1], &x[2], ConvOptions::new().padding(1).stride(2))),
        (&[IMAGE], |x| x[0].avg_pool2d(2)),
        (&[&[1, 515], ROWS, &[301]], |x| x[0].linear(&x[1], &x[2])),
        (&[&[1, 4, 70, 24], &[1, 2, 150, 24], &[1, 2, 150, 9]], |x| {
            x[0].attention(&x[1], &x[2], AttentionOptions::new().causal_offset(80))
        }),
    ];
    for (index, (shapes, function)) in cases.into_iter().enumerate() {
        let (dtype, rounding) = HALVES[index % 2];
        let inputs: Vec<_> = (0..).zip(shapes).map(|(seed, shape)| Rng::new(seed).normal(shape, dtype)).collect();
        let all = |inputs: &[Tensor]| {
            let tape = GradientTape::new();
            tape.watch(inputs);
            let y = function(inputs);
            let seed = Rng::new(9).normal(y.shape(), dtype).cast(y.dtype());
            [tape.gradient(Seeded(&y, &seed), inputs).unwrap(), vec![y]].concat()
        };
        assert_rounds_to(&all(&inputs), &all(&in_dtype(&inputs, DType::F32)), dtype, 3.0 * rounding);
    }
}

#[test]
fn a_scalar_beside_a_large_tensor_gives_the_same_with_and_without_a_tape() {
    for (dtype, _) in HALVES {
        let x = Rng::new(0).normal([301, 515], dtype).t();
        let results = || [&x * 0.1, 1e-3 / &x, x.lt(1e-45)];
        let (unobserved, tape) = (results(), GradientTape::new());
        tape.watch(&x);
        assert_eq!(unobserved, results());
    }
}

#[test]
fn a_traced_chain_of_half_floats_is_fused_and_rounds_as_eager_code_does() {
    for (dtype, _) in HALVES {
        let inputs = [0, 1].map(|seed| Rng::new(seed).normal([3000], dtype));
        let chain = |x: &[Tensor]| Ok(vec![x[0].gt(0.0).select((&x[0] * &x[1] + 0.5).tanh(), x[1].exp()) * &x[0]]);
        let specs = inputs.each_ref().map(|x| x.spec().clone());
        let traced = gradtape::function::Function::trace(&specs, chain).unwrap();
        assert_eq!(traced.call(&inputs.each_ref()).unwrap(), chain(&inputs).unwrap());
        let printed = traced.optimized(&specs).unwrap().to_string();
        assert!(printed.contains("Fused"), "{printed}");
    }
}
