//! With strong zeros, a derivative that is exactly zero stays zero.

use approx::assert_relative_eq;
use gradtape::device::Device;
use gradtape::function::{cond, scan};
use gradtape::prelude::*;
use gradtape::{Result, with_thread_count};

use crate::{assert_says, line_above};

const INF: f64 = f64::INFINITY;

fn root(x: &Tensor) -> Tensor {
    x.gt(0.0).select(x.sqrt(), 0.0)
}

fn has_nan(x: &Tensor) -> bool {
    x.cast(DType::F64).to_vec::<f64>().iter().any(|value| value.is_nan())
}

#[test]
fn it_is_an_option_of_the_tape_and_off_by_default() {
    let x = Tensor::new([-1.0, 0.0, 4.0]);
    let on = |tape: GradientTape| {
        tape.watch(&x);
        tape.gradient(&root(&x), &x).unwrap()
    };
    let wanted = Tensor::new([0.0, 0.0, 0.25]);
    assert!(has_nan(&on(GradientTape::new())));
    assert_eq!(on(GradientTape::options().strong_zeros(true).start()), wanted);
    assert_eq!(on(with_strong_zeros(GradientTape::new)), wanted);
    assert!(has_nan(&with_strong_zeros(|| on(GradientTape::options().strong_zeros(false).start()))));
    assert_eq!(with_strong_zeros(|| vjp(&x, root)).unwrap().1.apply(x.ones_like()).unwrap(), wanted);

    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let (x, clamped) = (Tensor::new(100.0).cast(dtype), |x: &Tensor| x.exp().clamp(0.0, 1.0));
        assert!(has_nan(&grad(&x, clamped).unwrap()));
        assert_eq!(with_strong_zeros(|| grad(&x, clamped)).unwrap(), x.zeros_like());
    }
}

#[test]
fn only_a_zero_derivative_is_strong() {
    with_strong_zeros(|| {
        assert_eq!(grad(&Tensor::new(0.0), Tensor::sqrt).unwrap(), Tensor::new(INF));
        assert!(has_nan(&grad(&Tensor::new(-1.0), Tensor::sqrt).unwrap()));
        assert!(has_nan(&grad(&Tensor::new(0.0), |x| x.square().sqrt()).unwrap()));
        assert_eq!(grad(&Tensor::new(0.0), |x| x.sqrt().square()).unwrap(), Tensor::new(0.0));
    });
}

type Function<'a> = &'a (dyn Fn(&Tensor) -> Tensor + Sync);

/// Derivatives up to the second, in each mode.
fn derivatives(x: &Tensor, f: Function) -> Result<Vec<Tensor>> {
    let (direction, total) = (x.ones_like(), |x: &Tensor| f(x).sin().sum(..));
    let slope = |x: &Tensor| Ok(jvp(x, &direction, total)?.1);
    let second = grad(x, |x| Ok(grad(x, total)?.square()))?;
    Ok(vec![grad(x, total)?, slope(x)?, hvp(x, &direction, total)?, second, grad(x, slope)?])
}

#[track_caller]
fn assert_all_close(got: &[Tensor], wanted: &[Tensor]) {
    assert_eq!(got.len(), wanted.len());
    for (got, wanted) in got.iter().zip(wanted) {
        assert_relative_eq!(got, wanted, epsilon = 1e-10, max_relative = 1e-10);
    }
}

#[test]
fn it_equals_the_double_select_in_every_mode() {
    let x = Tensor::new([-1.0, 0.0, 4.0]);
    let all = |f: Function| {
        let tall = jacobian(&x, |x| Tensor::concat(&[f(x), x * 2.0], 0)).unwrap();
        let third = grad(&x, |x| grad(x, |x| grad(x, f))).unwrap();
        [derivatives(&x, f).unwrap(), vec![jacobian(&x, f).unwrap(), tall, hessian(&x, f).unwrap(), third]].concat()
    };
    let slopes: [Function; 4] = [&Tensor::sqrt, &Tensor::log, &|x| x.pow(x), &|x| 1.0 / x];
    for op in slopes {
        let wanted = all(&|x| x.gt(0.0).select(op(&x.gt(0.0).select(x, 1.0)), 0.0));
        assert_all_close(&with_strong_zeros(|| all(&|x| x.gt(0.0).select(op(x), 0.0))), &wanted);
    }
}

#[test]
fn a_zero_gradient_keeps_its_own_derivative_where_the_slope_is_finite() {
    // At x = 1 the gradient that reaches `sqrt` is 0, beside an element whose slope is NaN.
    let (x, f) = (Tensor::new([-1.0, 1.0]), |x: &Tensor| (root(x) - 1.0).square());
    let wanted = Tensor::new([[0.0, 0.0], [0.0, 0.5]]);
    with_strong_zeros(|| {
        assert_eq!(hessian(&x, f).unwrap(), wanted);
        assert_eq!(function(|[x]| hessian(x, f)).call([&x]).unwrap(), wanted);
        assert_eq!(hvp(&x, x.ones_like(), f).unwrap(), wanted.at(1));
    });
}

#[test]
fn forward_mode_keeps_a_zero_tangent() {
    let (x, direction) = (Tensor::new([0.0, 4.0]), Tensor::new([0.0, 1.0]));
    assert!(has_nan(&jvp(&x, &direction, Tensor::sqrt).unwrap().1));
    let forward = with_strong_zeros(ForwardAccumulator::new);
    forward.watch(&x, &direction);
    assert_eq!(forward.jvp(&x.sqrt()).unwrap(), Tensor::new([0.0, 0.25]));
    assert_eq!(forward.jvp(&Tensor::new([[INF, 2.0]]).matmul(&x)).unwrap(), Tensor::new([2.0]));
    assert_eq!(forward.jvp(&x.log().cumsum(0).exp().prod(..).is_finite().select(&x, 0.0)).unwrap(), direction);
}

#[test]
fn it_holds_traced_mapped_and_within_other_passes() {
    let (x, wanted) = (Tensor::new([-1.0, 0.0, 4.0]), Tensor::new([0.0, 0.0, 0.25]));
    let traced = function(|[x]| grad(x, root));
    assert!(has_nan(&traced.call([&x]).unwrap()));
    let own = |x: &Tensor| custom_gradient([x], |[x]| x.sqrt(), |b| [0.5 / b.output(0) * b.upstream(0)]);
    let branch = function(|[x]| grad(x, |x| cond(&x.sum(..).gt(0.0), || root(x), || x.clone())));
    let looped =
        function(|[x]| grad(x, |x| Ok(scan(x.at(0).zeros_like(), x.clone(), |sum, x| (sum + root(&x), ()))?.0)));
    let results = with_strong_zeros(|| {
        [
            traced.call([&x]),
            grad(&x, |x| function(|[x]| root(x)).call([x])),
            vmap(x.clone(), |x| grad(&x, root)),
            grad(&x, |x| vmap(x.clone(), |x| root(&x))),
            branch.call([&x]),
            looped.call([&x]),
            grad(&x, |x| recompute(|| root(x))),
            with_thread_count(2, || grad(&x, |x| Tensor::stack(&par_map(x.unstack(0), |x| root(&x)), 0))),
            Ok(Tensor::stack(&with_thread_count(2, || par_map(x.unstack(0), |x| grad(&x, root).unwrap())), 0)),
            grad(&x, |x| x.gt(0.0).select(own(x), 0.0)),
            grad(&x, |x| root(&x.to_device(&Device::cpu(1)))),
        ]
    });
    for (index, result) in results.into_iter().enumerate() {
        assert_eq!(result.unwrap(), wanted, "case {index}");
    }
    assert!(has_nan(&traced.call([&x]).unwrap()));
}

#[test]
fn a_product_leaves_out_only_the_terms_with_a_zero() {
    let (x, w) =
        (Tensor::ones([1, 4], DType::F64), Tensor::new([[2.0, INF], [-INF, INF], [f64::NAN, 1.0], [3.0, f64::NAN]]));
    let first_column = |x: &Tensor| x.matmul(&w).at((.., 0));
    let both = || [grad(&x, first_column).unwrap(), function(|[x]| grad(x, first_column)).call([&x]).unwrap()];
    for gradient in with_strong_zeros(both) {
        assert_eq!(format!("{:?}", gradient.to_vec::<f64>()), "[2.0, -inf, NaN, 3.0]");
    }
}

/// An example that the result does not use changes no derivative, whatever it holds.
#[test]
fn an_unused_example_may_hold_anything() {
    type Layer = fn(&Tensor, &Tensor) -> Tensor;
    let layers: [(&str, Layer); 16] = [
        ("product", |x, w| x * w),
        ("matmul", |x, w| x.matmul(w.diag_embed(0) + 1.0)),
        ("conv", |x, w| x.conv1d(w.reshape([1, 2, 1]), None, ConvOptions::default())),
        ("activations", |x, w| (x * w).gelu().tanh().sigmoid().silu()),
        ("softmax", |x, w| (x * w).softmax(-1)),
        ("log_softmax", |x, w| (x * w).log_softmax(-1)),
        ("logsumexp", |x, w| (x * w).logsumexp(-1)),
        ("max", |x, w| (x * w).max(-1)),
        ("prod", |x, w| (x * w).prod(-1)),
        ("cumprod", |x, w| (x * w).cumprod(-1)),
        ("norm", |x, w| (x * w).norm(2.0, -1)),
        ("layer_norm", |x, w| (x * w).layer_norm(w, w, 0.5)),
        ("rms_norm", |x, w| (x * w).rms_norm(w, 0.5)),
        ("cross_entropy", |x, w| {
            let options = gradtape::CrossEntropyOptions::default().reduction(gradtape::Reduction::None);
            (x * w).reshape([2, 4]).cross_entropy_with(Tensor::new([1i64, 2]), options)
        }),
        ("attention", |x, w| {
            let x = (x * w).unsqueeze(1);
            x.attention(&x, &x, AttentionOptions::default())
        }),
        ("solve", |x, w| (x * w).solve_triangular(x, gradtape::Triangle::Lower).unwrap()),
    ];
    let (good, w) = (Tensor::new([[0.5, -1.0], [2.0, 0.25]]), Tensor::new([0.7, 1.3]));
    for (name, layer) in layers {
        println!("through {name}");
        let with = |unused: &Tensor| {
            let batch = Tensor::stack(&[&good, unused], 0);
            move |w: &Tensor| layer(&batch, w).at(0)
        };
        let wanted = derivatives(&w, &with(&good)).unwrap();
        let f = with(&Tensor::new([[INF, 1.0], [f64::NAN, 3.0]]));
        with_strong_zeros(|| {
            assert_all_close(&derivatives(&w, &f).unwrap(), &wanted);
            assert_all_close(&[function(|[w]| grad(w, |w| f(w).sin())).call([&w]).unwrap()], &wanted[..1]);
        });
    }
}

#[test]
fn the_guard_names_it_only_where_it_would_help() {
    let found = |body: &dyn Fn() -> Result<Tensor>| {
        let guard = NumericsGuard::new();
        body().unwrap();
        guard.finish().err().map(|error| error.message().to_owned()).unwrap_or_default()
    };
    let (zero, masked) = (Tensor::new([0.0, 4.0]), |x: &Tensor| x.gt(0.0).select(x.sqrt(), 0.0));
    let parts = ["a slope of Sqrt", "`with_strong_zeros`", &line_above(1)];
    assert_says(found(&|| grad(&zero, masked)), &parts);
    assert_says(found(&|| grad(&(&zero - 1.0), masked)), &parts);
    assert_says(found(&|| function(|[x]| grad(x, masked)).call([&zero])), &parts);
    assert_says(found(&|| Ok(jvp(&zero, &zero, Tensor::sqrt)?.1)), &["a tangent of zero"]);

    for hopeless in [found(&|| grad(&zero, Tensor::sqrt)), found(&|| grad(&zero, |x| x.square().sqrt()))] {
        assert!(hopeless.contains("Sqrt made") && !hopeless.contains("with_strong_zeros"), "{hopeless}");
    }
    assert_eq!(with_strong_zeros(|| found(&|| grad(&zero, masked))), "");
    assert_eq!(with_strong_zeros(|| found(&|| function(|[x]| grad(x, masked)).call([&zero]))), "");
}
