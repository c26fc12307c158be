//! Exact values where an infinity meets a zero weight or a mask, or where a step could overflow.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2};

use gradtape::prelude::*;
use gradtape::{BceOptions, CrossEntropyOptions, Interpolation, Reduction};

use crate::results::{assert_close, weights};

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

/// The value and the gradient of its sum. A trace must agree, though it cannot look at values to choose a formula.
#[track_caller]
fn both(x: &Tensor, function: impl Fn(&Tensor) -> Tensor) -> [Tensor; 2] {
    let run = |x: &Tensor| {
        let tape = GradientTape::new();
        tape.watch(x);
        let y = function(x);
        vec![tape.gradient(&y, x).unwrap(), y]
    };
    let traced = gradtape::function::Function::trace(&[x.spec().clone()], |inputs| run(&inputs[0])).unwrap();
    let eager = run(x);
    assert_close(&traced.call(&[x]).unwrap(), &eager, 1e-6);
    [eager[1].clone(), eager[0].clone()]
}

/// Each element is within a thousandth of its own size.
#[track_caller]
fn assert_is(got: &Tensor, want: &[f64]) {
    let got = got.cast(DType::F64).to_vec::<f64>();
    let is_near = |(got, want): (&f64, &f64)| got == want || (got / want - 1.0).abs() < 1e-3;
    assert!(got.len() == want.len() && got.iter().zip(want).all(is_near), "{got:?} is not {want:?}");
}

#[track_caller]
fn assert_gives(x: Tensor, function: impl Fn(&Tensor) -> Tensor, value: &[f64], gradient: &[f64]) {
    let [y, dx] = both(&x, function);
    assert_is(&y, value);
    assert_is(&dx, gradient);
}

#[test]
fn an_impossible_state_has_no_share_in_a_sum_of_exponentials() {
    let guard = NumericsGuard::new();
    let x = || Tensor::new([[1.0, 2.0], [-INF, -INF]]);
    assert_gives(x(), |x| x.logsumexp(1).logsumexp(0), &[2.3133], &[0.2689, 0.7311, 0.0, 0.0]);
    assert_gives(x(), |x| x.at((.., 0)).logaddexp(x.at((.., 1))).logsumexp(0), &[2.3133], &[0.2689, 0.7311, 0.0, 0.0]);
    guard.finish().unwrap();
    let curvature = hessian(&x(), |x| x.logsumexp(1).logsumexp(0)).unwrap().reshape([4, 4]);
    assert_is(&curvature.at(0), &[0.1966, -0.1966, 0.0, 0.0]);
    assert_eq!(curvature.at(2..), Tensor::zeros([2, 4], DType::F64));
}

#[test]
fn infinities_take_all_the_weight_in_equal_shares() {
    let x = || Tensor::new([INF, f64::MAX, INF]);
    assert_gives(x(), |x| x.logsumexp(0), &[INF], &[0.5, 0.0, 0.5]);
    assert_gives(x(), |x| x.at(0).logaddexp(x.at(2)), &[INF], &[0.5, 0.0, 0.5]);
    assert_gives(x(), |x| x.at(0).hypot(x.at(2)), &[INF], &[FRAC_1_SQRT_2, 0.0, FRAC_1_SQRT_2]);
    assert_gives(x(), |x| x.norm(2.0, 0), &[INF], &[FRAC_1_SQRT_2, 0.0, FRAC_1_SQRT_2]);
    assert_gives(x(), |x| x.cross_entropy(Tensor::new(0)), &[LN_2], &[-0.5, 0.0, 0.5]);
    assert_is(&x().softmax(0), &[0.5, 0.0, 0.5]);
    assert_is(&x().log_softmax(0), &[-LN_2, -INF, -LN_2]);
}

#[test]
fn a_certain_prediction_that_is_right_has_no_loss() {
    let (x, target) = (Tensor::new([-INF, INF, INF]), Tensor::new([0.0, 1.0, 0.0]));
    assert_gives(x, |x| x.bce_with_logits_with(&target, Reduction::None), &[0.0, 0.0, INF], &[0.0, 0.0, 1.0]);
    let x = || Tensor::new([0.0, 0.0, -INF]);
    assert_gives(x(), |x| x.cross_entropy(Tensor::new([1.0, 0.0, 0.0])), &[LN_2], &[-0.5, 0.5, 0.0]);
    let spread = CrossEntropyOptions::new().label_smoothing(1.0);
    assert_is(&x().cross_entropy_with(Tensor::new(2), spread), &[INF]);
}

#[test]
fn a_weight_of_zero_hides_its_term_of_a_loss() {
    let (target, weight) = (Tensor::new([0.0, NAN, 1.0, 1.0]), Tensor::new([0.0, 0.0, 0.0, 4.0]));
    let loss = |x: &Tensor| x.bce_with_logits_with(&target, BceOptions::new().weight(&weight));
    assert_gives(Tensor::new([INF, 0.0, NAN, 0.0]), loss, &[LN_2], &[0.0, 0.0, 0.0, -0.5]);
    let no_positives = BceOptions::new().pos_weight(&Tensor::new(0.0));
    assert_gives(Tensor::new(-INF), |x| x.bce_with_logits_with(1.0, no_positives.clone()), &[0.0], &[0.0]);

    let logits = || Tensor::new([[0.0, 0.0, -INF], [0.0, 0.0, -INF], [-INF; 3]]);
    let options = || CrossEntropyOptions::new().weight(&Tensor::new([1.0, 1.0, 0.0]));
    let (labels, gradient) = (Tensor::new([0, 2, -100]), [-0.5, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    assert_gives(logits(), |x| x.cross_entropy_with(&labels, options()), &[LN_2], &gradient);
    let smoothed = |x: &Tensor| x.cross_entropy_with(&labels, options().label_smoothing(0.3));
    assert_gives(logits(), smoothed, &[1.1 * LN_2], &gradient.map(|it| 0.7 * it));
    let shares = Tensor::new([[3.0, 0.0, 0.0], [0.0, 0.0, 1.0], [0.0; 3]]);
    assert_gives(logits(), |x| x.cross_entropy_with(&shares, options()), &[LN_2], &gradient);
    assert!(hessian(&logits(), |x| x.cross_entropy(&labels)).unwrap().is_finite().all(..).item::<bool>());
}

#[test]
fn a_key_that_is_hidden_changes_nothing() {
    let (query, key, value) = (Tensor::new([[1.0]]), Tensor::new([[0.0], [NAN]]), Tensor::new([[5.0], [7.0]]));
    assert_is(&query.attention(key, value, AttentionOptions::new().mask(Tensor::new([true, false]))), &[5.0]);

    // One query, and several tiles of them. Four query heads share two key heads, whose padding differs.
    for (queries, keys) in [(1, 70), (3, 4), (40, 100)] {
        let rng = Rng::new(0);
        let clean = [[1, 4, queries, 3], [1, 2, keys, 3], [1, 2, keys, 2]].map(|shape| rng.normal(shape, DType::F64));
        let positions = Tensor::arange(0, keys, 1, DType::I64);
        let [by_query_head, by_key_head] = [Tensor::new([2i64, 2, 3, 3]), Tensor::new([2i64, 3])];
        let visible = positions.lt(by_query_head.reshape([4, 1, 1]));
        let is_real = positions.unsqueeze(-1).lt(by_key_head.reshape([2, 1, 1]));
        for mask in [visible.clone(), visible.select(0.0, -INF)] {
            let attend = |[q, k, v]: &[Tensor; 3]| q.attention(k, v, AttentionOptions::new().mask(&mask));
            let all = |inputs: &[Tensor; 3]| {
                let (tape, forward) = (GradientTape::new(), ForwardAccumulator::new());
                tape.watch(inputs);
                forward.watch(inputs, &clean);
                let y = attend(inputs);
                let gradients = tape.gradient(Seeded(&y, &weights(&y)), inputs).unwrap();
                let curvatures = forward.jvp(&gradients).unwrap();
                [vec![forward.jvp(&y).unwrap(), y], gradients.to_vec(), curvatures.to_vec()].concat()
            };
            for garbage in [NAN, INF] {
                let [key, value] = [&clean[1], &clean[2]].map(|it| is_real.select(it, garbage));
                assert_close(&all(&[clean[0].clone(), key, value]), &all(&clean), 1e-12);
            }
        }
    }
}

#[test]
fn a_query_is_untouched_by_the_keys_after_it() {
    let (key, value) = (Tensor::new([[0.0], [0.0], [NAN]]), Tensor::new([[2.0], [4.0], [INF]]));
    let causal = || AttentionOptions::new().causal(true);
    let (y, dq) = value_and_grad(&Tensor::ones([3, 1], DType::F64), |q| q.attention(&key, &value, causal())).unwrap();
    assert_eq!([y.at(..2), dq.at(..2)], [Tensor::new([[2.0], [3.0]]), Tensor::new([[0.0], [0.0]])]);
    assert!(y.at(2).item::<f64>().is_nan());
    let first_weight = |q: &Tensor| q.attention_weights(&key, causal()).at((.., 0));
    assert_gives(Tensor::ones([2, 1], DType::F64), first_weight, &[1.0, 0.5], &[0.0, 0.0]);
}

#[test]
fn scores_that_overflow_still_pick_the_best_key() {
    let (query, value) = (Tensor::new([[1e30f32], [-1e30]]), Tensor::new([[5f32], [7.0]]));
    let attend = |v: &Tensor| query.attention(Tensor::new([[1e30f32], [2e30]]), v, AttentionOptions::new());
    assert_gives(value.clone(), attend, &[7.0, 5.0], &[1.0, 1.0]);
    let (query, key) = (Tensor::new([[1e300], [-1e300], [INF], [-INF]]), Tensor::new([[1e300], [2e300]]));
    assert_is(&query.attention(key, value.cast(DType::F64), AttentionOptions::new()), &[7.0, 5.0, 7.0, 5.0]);
}

#[test]
fn a_neighbour_of_no_weight_is_not_interpolated() {
    for interpolation in [Interpolation::LinearAligned, Interpolation::CubicAligned] {
        let stretched = Tensor::new([[1.0, INF, 3.0]]).resize([5], interpolation);
        assert_is(&stretched.at((0, Step(.., 2))), &[1.0, INF, 3.0]);
    }
}

#[test]
fn a_steep_slope_does_not_overflow_before_it_meets_a_small_factor() {
    let functions: [fn(&Tensor) -> Tensor; 3] = [|x| 1.0 / x, Tensor::recip, |x| x.pow(-1.0)];
    for reciprocal in functions {
        let function = |x: &Tensor| reciprocal(&x.maximum(1e-20)).log();
        assert_is(&jvp(&Tensor::new(0f32), Tensor::new(1f32), function).unwrap().1, &[0.0]);
        assert_gives(Tensor::new(2e-20f32), function, &[45.359], &[-5e19]);
    }
    assert_gives(Tensor::new([0.0, -1.0]), |x| x.max(0).sqrt(), &[0.0], &[INF, 0.0]);
}

#[test]
fn reductions_do_not_overflow_on_the_way() {
    assert_gives(Tensor::new([3e38f32; 3]), |x| x.mean(0), &[3e38], &[1.0 / 3.0; 3]);
    assert_gives(Tensor::new([3e38f32, 3e38, -3e38]), |x| x.sum(0), &[3e38], &[1.0; 3]);
    assert_gives(
        Tensor::new([1e30f32, 1e30, 1e-30, 1e-30, 2.0]),
        |x| x.prod(0),
        &[2.0],
        &[2e-30, 2e-30, 2e30, 2e30, 1.0],
    );
    assert_is(&Tensor::new([[1e200, 1e200, 0.0], [1e-200, -1e-200, 1e300]]).prod(1), &[0.0, -1e-100]);
    assert_gives(Tensor::new([1.5e19f32, -1.5e19]), |x| x.var(0, 0), &[2.25e38], &[1.5e19, -1.5e19]);
    assert_is(&Tensor::new([3e38f32, 3e38, -3e38]).std(0, 0), &[2.828e38]);
}

#[test]
fn a_normalisation_is_the_same_at_any_scale() {
    let functions: [fn(&Tensor) -> Tensor; 4] = [
        |x| x.layer_norm(1, 0, 0.0),
        |x| x.rms_norm(1, 0.0),
        |x| x.group_norm(2, 1, 0, 0.0),
        |x| x.batch_norm(1, 0, 0.0).0,
    ];
    for (dtype, scale) in [(DType::F32, 1e30), (DType::F32, 1e-30), (DType::F64, 1e200), (DType::F64, 1e-200)] {
        let x = Rng::new(0).normal([2, 2, 5], dtype);
        // One channel alone is scaled, so that each set must find a unit of its own.
        let scales = Tensor::new([[1.0], [scale]]).cast(dtype);
        for function in functions {
            let weighted = |x: &Tensor| function(x) * weights(x);
            let tangent = |x: &Tensor, along: &Tensor| jvp(x, along, function).unwrap().1;
            let [y, dx] = both(&x, weighted);
            assert_close(&both(&x, |x| weighted(&(x * &scales))), &[y, dx], 1e-4);
            assert_close(&[tangent(&(&x * &scales), &(weights(&x) * &scales))], &[tangent(&x, &weights(&x))], 1e-4);
        }
    }
}

#[test]
fn equal_values_do_no_harm_to_the_gradient_of_other_vectors() {
    let a = || Tensor::new([2.0, 0.0, 0.0]).diag_embed(0);
    let by_svd = |a: &Tensor| {
        let (u, s, vt) = a.svd().unwrap();
        (u.at((.., ..1)) * s.at(0) * vt.at(..1)).sum(..)
    };
    let by_eigh = |a: &Tensor| {
        let (w, v) = a.eigh().unwrap();
        w.at(2) * v.at((.., 2)).sum(0).square()
    };
    let edge = [1.0, 1.0, 1.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0];
    assert_gives(a(), by_svd, &[2.0], &edge);
    assert_gives(a(), by_eigh, &[2.0], &edge);
    assert_gives(a().at((.., ..2)), by_svd, &[2.0], &[1.0, 1.0, 1.0, 0.0, 1.0, 0.0]);
    assert_gives(a().at(..2), by_svd, &[2.0], &[1.0, 1.0, 1.0, 1.0, 0.0, 0.0]);
    assert_is(&jvp(&a(), a().ones_like(), by_svd).unwrap().1, &[5.0]);
}

/// These derivatives exist, but need the vectors of the equal values. Leaving those out would give a wrong number.
#[test]
fn a_derivative_that_needs_the_vectors_of_equal_values_is_nan() {
    let a = Tensor::new([2.0, 0.0, 0.0]).diag_embed(0);
    let rebuilt = |a: &Tensor| a.svd().map(|(u, s, vt)| (u * s).matmul(vt).sum(..));
    assert!(!grad(&a, rebuilt).unwrap().is_finite().all(..).item::<bool>());
    let values: [fn(&Tensor) -> Tensor; 4] =
        [|a| a.eigvalsh().unwrap(), |a| a.eigh().unwrap().0, |a| a.svdvals().unwrap(), |a| a.svd().unwrap().1];
    for values in values {
        let curvature = hessian(&a, |a| values(a).square().sum(0)).unwrap();
        assert!(!curvature.at((1, 2, 1, 2)).is_finite().item::<bool>());
    }
}

#[test]
fn the_determinant_has_a_hessian_at_any_rank() {
    let want = Tensor::new([[0.0, 0.0, 0.0, 1.0], [0.0, 0.0, -1.0, 0.0], [0.0, -1.0, 0.0, 0.0], [1.0, 0.0, 0.0, 0.0]]);
    for a in [[[1.0, 2.0], [2.0, 4.0]], [[0.0; 2]; 2], [[1.0, 2.0], [2.0, 4.0 + 1e-13]]] {
        assert_close(
            &[hessian(&Tensor::new(a), Tensor::det).unwrap().reshape([4, 4])],
            std::slice::from_ref(&want),
            1e-12,
        );
    }
    let rng = Rng::new(0);
    for rank in 1..4 {
        let a = rng.normal([4, rank], DType::F64).matmul(rng.normal([rank, 4], DType::F64));
        // A cofactor is linear in each element, so a difference of any size is exact.
        let step = Tensor::zeros([4, 4], DType::F64).with_slice((1, 2), 1.0);
        let difference = grad(&(&a + step), Tensor::det).unwrap() - grad(&a, Tensor::det).unwrap();
        assert_close(&[hessian(&a, Tensor::det).unwrap().at((1, 2))], &[difference], 1e-12);
    }
}
