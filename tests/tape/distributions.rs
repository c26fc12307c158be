//! Distributions against `torch.distributions`, and their samples against their own densities.

use std::collections::BTreeMap;

use gradtape::Result;
use gradtape::distributions::*;
use gradtape::prelude::*;

use crate::{assert_near, assert_says, panic_message};

const INF: f64 = f64::INFINITY;
const DRAWS: usize = 4000;

/// By family and then by method: the result and its gradients, each as a shape and values.
type Reference = BTreeMap<String, BTreeMap<String, Vec<(Vec<usize>, Vec<f64>)>>>;

/// `inputs` are the parameters, those of a second distribution, and a value.
fn evaluate(family: &str, method: &str, inputs: &[Tensor]) -> Result<Tensor> {
    let (own, rest) = inputs.split_at(inputs.len() / 2);
    macro_rules! of {
        (|$x:ident| $make:expr $(, $divergence:ident)?) => {{
            let make = |$x: &[Tensor]| $make;
            let p = make(own)?;
            Ok(match method {
                "log_prob" => p.log_prob(&rest[own.len()]),
                "entropy" => p.entropy(),
                "mean" => p.mean(),
                "variance" => p.variance(),
                "sample" => p.sample([2], &Rng::new(0)),
                $("kl_divergence" => p.$divergence(&make(rest)?),)?
                _ => panic!("{method} is unknown"),
            })
        }};
    }
    match family {
        "normal" => of!(|x| Normal::new(&x[0], &x[1]), kl_divergence),
        "uniform" => of!(|x| Uniform::new(&x[0], &x[1]), kl_divergence),
        "student" => of!(|x| StudentT::new(&x[0], &x[1], &x[2])),
        "gamma" => of!(|x| Gamma::new(&x[0], &x[1]), kl_divergence),
        "beta" => of!(|x| Beta::new(&x[0], &x[1]), kl_divergence),
        "dirichlet" => of!(|x| Dirichlet::new(&x[0]), kl_divergence),
        "poisson" => of!(|x| Poisson::new(&x[0]), kl_divergence),
        "bernoulli logits" => of!(|x| Bernoulli::from_logits(&x[0]), kl_divergence),
        "bernoulli probs" => of!(|x| Bernoulli::from_probs(&x[0]), kl_divergence),
        "categorical logits" => of!(|x| Categorical::from_logits(&x[0]), kl_divergence),
        "categorical probs" => of!(|x| Categorical::from_probs(&x[0]), kl_divergence),
        "covariance" => of!(|x| MultivariateNormal::new(&x[0], &x[1]), kl_divergence),
        "cholesky" => of!(|x| MultivariateNormal::from_cholesky(&x[0], &x[1]), kl_divergence),
        _ => panic!("{family} is unknown"),
    }
}

fn for_each_family(test: impl Fn(&str, Vec<Tensor>, BTreeMap<String, Vec<Tensor>>)) {
    let reference: Reference = serde_json::from_str(include_str!("../fixtures/science/distributions.json")).unwrap();
    for (family, fields) in reference {
        println!("{family}");
        let tensors =
            |list: Vec<_>| Vec::from_iter(list.into_iter().map(|(shape, data)| Tensor::from_vec(data, shape).unwrap()));
        let mut fields = BTreeMap::from_iter(fields.into_iter().map(|(name, list)| (name, tensors(list))));
        test(&family, fields.remove("inputs").unwrap(), fields);
    }
}

#[test]
fn values_and_gradients_are_those_of_pytorch() {
    for_each_family(|family, inputs, methods| {
        for (method, want) in &methods {
            let (y, gradients) = value_and_grad(&inputs, |x| evaluate(family, method, x)).unwrap();
            [y].iter().chain(&gradients).zip(want).for_each(|(got, want)| assert_near(got, want, 1e-9));
        }
    });
}

#[test]
fn traced_mapped_and_narrow_calls_agree() {
    for_each_family(|family, inputs, _| {
        let specs = Vec::from_iter(inputs.iter().map(|x| x.spec().clone()));
        for method in ["log_prob", "entropy", "sample"] {
            let call = |x: &[Tensor]| evaluate(family, method, x);
            let (want, traced) = (call(&inputs).unwrap(), gradtape::function::Function::trace(&specs, call).unwrap());
            assert_near(&traced.decomposed().unwrap().call(&Vec::from_iter(&inputs)).unwrap()[0], &want, 1e-12);
            let mapped = vmap(Vec::from_iter(inputs.iter().map(|x| Tensor::stack(&[x, x], 0))), |x| call(&x)).unwrap();
            assert_near(&mapped.at(1), &want, 1e-12);
            let narrow = call(&Vec::from_iter(inputs.iter().map(|x| x.cast(DType::BF16)))).unwrap();
            assert_eq!(
                narrow.spec(),
                &want.spec().with_dtype(if want.dtype().is_float() { DType::BF16 } else { want.dtype() })
            );
        }
    });
}

/// Kolmogorov and Smirnov's test, which a right sampler fails once in 1,000 seeds. Each column is a sample.
#[track_caller]
fn assert_uniform(quantiles: &Tensor) {
    let sorted = quantiles.reshape((DRAWS, -1)).sort(0).0;
    let places = (Tensor::arange(0, DRAWS, 1, DType::F64).unsqueeze(1) + 0.5) / DRAWS;
    let statistics = ((sorted - places).abs().max(0) * DRAWS + 0.5) / (DRAWS as f64).sqrt();
    assert!(statistics.lt(1.95).all(..).item::<bool>(), "{statistics}");
}

#[test]
fn continuous_samples_fit_their_distributions() -> Result<()> {
    let (rng, a, b) = (Rng::new(0), Tensor::new([0.02, 1.0, 300.0]), Tensor::new([3.0, 0.5, 40.0]));
    assert_uniform(&((Normal::new(1.0, &b)?.sample([DRAWS], &rng) - 1.0) / &b).log_ndtr().exp());
    assert_uniform(&((Uniform::new(-1.0, &b)?.sample([DRAWS], &rng) + 1.0) / (&b + 1.0)));
    assert_uniform(&a.gammainc(Gamma::new(&a, &b)?.sample([DRAWS], &rng) * &b));
    assert_uniform(&a.betainc(&b, Beta::new(&a, &b)?.sample([DRAWS], &rng)));
    assert_uniform(&b.betainc(b.sum(..) - &b, Dirichlet::new(&b)?.sample([DRAWS], &rng)));
    let t = (StudentT::new(&b, 1.0, 2.0)?.sample([DRAWS], &rng) - 1.0) / 2.0;
    assert_uniform(&((1.0 - (&b * 0.5).betainc(0.5, &b / (t.square() + &b))) * t.sign() * 0.5 + 0.5));
    let (covariance, direction) = (Tensor::new([[4.0, -1.5], [-1.5, 1.0]]), Tensor::new([1.0, 3.0]));
    let along = MultivariateNormal::new(&direction, &covariance)?.sample([DRAWS], &rng).matmul(&direction);
    assert_uniform(&((along - 10.0) / 2.0).log_ndtr().exp());
    Ok(())
}

#[test]
fn discrete_samples_fit_their_distributions() -> Result<()> {
    let rng = Rng::new(1);
    // A count, spread evenly over its own share of the quantiles.
    let check = |counts: Tensor, probs: Tensor| {
        let counts = counts.cast(DType::I64);
        assert_uniform(
            &(probs.cumsum(0).gather(&counts, 0) - probs.gather(&counts, 0) * rng.uniform(counts.shape(), DType::F64)),
        );
    };
    let values = |count: usize| Tensor::arange(0, count, 1, DType::I64).unsqueeze(1);
    let poisson = Poisson::new(Tensor::new([0.0, 0.3, 9.9, 10.0, 700.0]))?;
    check(poisson.sample([DRAWS], &rng), poisson.log_prob(values(1000)).exp());
    let categorical = Categorical::from_logits(Tensor::new([[0.0, -INF, 1.0], [-INF, 2.0, 0.5]]))?;
    check(categorical.sample([DRAWS], &rng), categorical.probs().t());
    assert!(categorical.log_prob(categorical.sample([DRAWS], &rng)).is_finite().all(..).item::<bool>());
    let bernoulli = Bernoulli::from_probs(Tensor::new([0.0, 0.3, 1.0]))?;
    check(bernoulli.sample([DRAWS], &rng), bernoulli.log_prob(values(2)).exp());
    Ok(())
}

#[test]
fn a_gamma_sample_moves_so_as_to_keep_its_quantile() -> Result<()> {
    let a = Tensor::new([0.01, 0.7, 3.0, 500.0]);
    let quantiles = |a: &Tensor| -> Result<Tensor> { Ok(a.gammainc(Gamma::new(a, 1.0)?.sample([5], &Rng::new(3)))) };
    let scaled = |a: &Tensor| -> Result<Tensor> { Ok(grad(a, quantiles)? * a) };
    let (first, second) = jvp(&a, &a, scaled)?;
    assert_near(&Tensor::stack(&[first, second], 0), &Tensor::zeros([2, 4], DType::F64), 1e-8);
    Ok(())
}

#[test]
fn the_gradients_of_samples_average_to_those_of_the_mean() -> Result<()> {
    let (rng, a) = (Rng::new(0), Tensor::new([0.5, 2.0]));
    type Means = fn(&Tensor, &Rng) -> Result<[Tensor; 2]>;
    let both: [Means; 3] = [
        |a, rng| Beta::new(a.at(0), a.at(1)).map(|p| [p.sample([DRAWS], rng).mean(0), p.mean()]),
        |a, rng| Dirichlet::new(a).map(|p| [p.sample([DRAWS], rng).mean(0).at(1), p.mean().at(1)]),
        |a, rng| {
            StudentT::new(a.at(1) + 8.0, 0.0, a.at(0)).map(|p| [p.sample([DRAWS], rng).square().mean(0), p.variance()])
        },
    ];
    for pair in both {
        let (_, pullback) = vjp(&a, |a| pair(a, &rng))?;
        assert_near(&pullback.apply(&[Tensor::new(1.0), Tensor::new(-1.0)])?, &a.zeros_like(), 0.06);
    }
    Ok(())
}

#[test]
fn each_mapped_example_draws_for_itself() -> Result<()> {
    let (rng, a) = (Rng::new(0), Tensor::new([2.0; 3]));
    let (draws, slopes) = value_and_grad(&a, |a| vmap(a.clone(), |a| Ok(Gamma::new(a, 1.0)?.sample([], &rng))))?;
    assert!(draws.diff(0).ne(0.0).all(..).item::<bool>());
    let [by_a, by_x] = grad([&a, &draws], |[a, x]| a.gammainc(x))?;
    assert_near(&slopes, &(-by_a / by_x), 1e-10);
    Ok(())
}

#[test]
fn masked_logits_have_finite_derivatives() -> Result<()> {
    let objective = |logits: &Tensor| -> Result<Tensor> {
        let (p, q) = (Categorical::from_logits(logits)?, Categorical::from_logits(logits * 2.0)?);
        Ok(p.entropy() + p.kl_divergence(&q) + p.log_prob(0))
    };
    let (masked, plain) = (Tensor::new([0.3, 1.0, -INF]), Tensor::new([0.3, 1.0]));
    assert_near(&grad(&masked, objective)?, &grad(&plain, objective)?.pad([[0, 1]], 0.0), 1e-14);
    assert_near(&hessian(&masked, objective)?, &hessian(&plain, objective)?.pad([[0, 1]; 2], 0.0), 1e-14);
    let covering = Categorical::from_probs(Tensor::new([1.0; 3]))?;
    assert_eq!(covering.kl_divergence(&Categorical::from_logits(&masked)?), Tensor::new(INF));

    let (certain, outcomes) = (Tensor::new([-INF, INF]), Tensor::new([false, true]));
    let of_logits =
        value_and_grad(&certain, |x| Bernoulli::from_logits(x).map(|p| p.log_prob(&outcomes) + p.entropy()))?;
    assert_eq!(of_logits, (certain.zeros_like(), certain.zeros_like()));
    assert_eq!(
        grad(&certain.sigmoid(), |p| Bernoulli::from_probs(p).map(|p| p.log_prob(&outcomes)))?,
        Tensor::new([-1.0, 1.0])
    );
    Ok(())
}

#[test]
fn a_value_that_cannot_occur_has_no_probability_and_no_gradient() -> Result<()> {
    let densities: [fn(&Tensor) -> Result<Tensor>; 6] = [
        |a| Ok(Gamma::new(a, a)?.log_prob(Tensor::new([-1.0, 0.0, INF]))),
        |a| Ok(Beta::new(a, a)?.log_prob(Tensor::new([-1.0, 1.0, 2.0]))),
        |a| Ok(Uniform::new(0.0, a)?.log_prob(Tensor::new([-1.0, 2.0, 3.0]))),
        |a| Ok(Poisson::new(a)?.log_prob(Tensor::new([-1.0, 0.5, INF]))),
        |a| Ok(Categorical::from_logits(Tensor::stack(&[a, &-a], 0))?.log_prob(Tensor::new([-1, 2, 9]))),
        |a| Ok(Dirichlet::new(a.broadcast_to([2]))?.log_prob(Tensor::new([[0.5, 0.6], [-1.0, 2.0], [0.0, 1.0]]))),
    ];
    for density in densities {
        assert_eq!(value_and_grad(&Tensor::new(2.0), density)?, (Tensor::new([-INF; 3]), Tensor::new(0.0)));
    }
    assert!(Normal::new(0.0, 1.0)?.log_prob(f64::NAN).item::<f64>().is_nan());
    Ok(())
}

#[test]
fn a_parameter_out_of_its_range_is_an_error() {
    let refusals = [
        (
            Normal::new(0.0, Tensor::new([1.0, 0.0])).err(),
            "the scale must be positive and finite, but is 0.0 at index [1]",
        ),
        (Normal::new(f64::NAN, 1.0).err(), "the mean must be finite"),
        (Normal::new(Tensor::new(0), 1.0).err(), "cast"),
        (Uniform::new(1.0, 1.0).err(), "high - low"),
        (StudentT::new(0.0, 0.0, 1.0).err(), "degrees"),
        (Gamma::new(Tensor::new([1.0; 2]), Tensor::new([1.0; 3])).err(), "broadcast"),
        (Beta::new(1.0, -1.0).err(), "`b`"),
        (Dirichlet::new(1.0).err(), "axes"),
        (Poisson::new(-0.1).err(), "the rate"),
        (Bernoulli::from_probs(1.5).err(), "from 0 to 1"),
        (Categorical::from_logits(Tensor::new([-INF; 2])).err(), "largest logit"),
        (Categorical::from_probs(Tensor::new([2.0, -1.0])).err(), "a weight"),
        (MultivariateNormal::new(Tensor::new([0.0; 2]), Tensor::new([[1.0, 0.0], [0.5, 1.0]])).err(), "transpose"),
        (MultivariateNormal::new(Tensor::new([0.0]), Tensor::new([[-1.0]])).err(), "positive definite"),
    ];
    refusals.into_iter().for_each(|(error, why)| assert_says(error.expect(why), &[why]));
    let traced = function(|[a]| Gamma::new(a, 1.0).map(|p| p.sample([], &Rng::new(0))));
    assert_says(traced.call([&Tensor::new(-1.0)]).unwrap_err(), &["concentration", file!()]);
    assert_says(panic_message(|| Normal::new(Tensor::new(0f32), 1.0).unwrap().log_prob(Tensor::new(0.0))), &["dtypes"]);
}

#[test]
fn extreme_parameters_keep_their_digits() -> Result<()> {
    let (x, normal) = (Tensor::new([0.5f32, -3.0]), Normal::new(0.0, 1.0)?);
    assert_near(&StudentT::new(1e14, 0.0, 1.0)?.log_prob(&x), &normal.log_prob(&x), 1e-6);
    assert_near(&StudentT::new(1e14, 0.0, 1.0)?.entropy(), &normal.entropy(), 1e-12);
    let sparse = Dirichlet::new(Tensor::new([1e-5; 3]))?.sample([50], &Rng::new(0));
    assert!(sparse.max(-1).gt(0.99).all(..).item::<bool>());

    let poisson = Poisson::new(Tensor::new([0.1, 99.0, 100.0, 400.0]))?;
    let logs = poisson.log_prob(Tensor::arange(0, 900, 1, DType::F64).unsqueeze(1));
    assert_near(&poisson.entropy(), &-(logs.exp() * logs).sum(0), 1e-11);
    Ok(())
}
