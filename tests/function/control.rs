//! Branches and loops in a trace give the values and derivatives of the same closures run eagerly.

use gradtape::function::{cond, scan, while_loop};
use gradtape::prelude::*;
use gradtape::{GradientRegistry, Result, Saves, find_op};

use crate::{assert_all_close, assert_close, assert_mentions, normal, op_names};

type Subject<'a> = &'a dyn Fn(&Tensor, &Tensor) -> Result<Tensor>;

/// The value, three orders of gradient for both arguments, and tangents of the value and of the first gradient.
fn derivatives(f: Subject, x: &Tensor, y: &Tensor) -> Result<Vec<Tensor>> {
    let (tape, forward) = (GradientTape::new(), ForwardAccumulator::new());
    tape.watch([x, y]);
    forward.watch([x, y], [&x.stop_gradient().cos(), &y.ones_like()]);
    let mut all = vec![f(x, y)?];
    let mut target = all[0].sin().sum(..);
    let [dx, _] = tape.gradient_retained(&target, OrZeros([x, y]))?;
    all.extend(forward.jvp(OrZeros([&target, &dx]))?);
    drop(forward);
    for _ in 0..3 {
        let gradients = tape.gradient_retained(&target, OrZeros([x, y]))?;
        target = gradients[0].sin().sum(..) + gradients[1].sin().sum(..);
        all.extend(gradients);
    }
    Ok(all)
}

/// With the tape outside the trace, and within it.
fn agrees_with_eager(f: Subject, points: &[[Tensor; 2]]) -> Result<()> {
    let (alone, whole) = (function(|[x, y]| f(x, y)), function(|[x, y]| derivatives(f, x, y)));
    for [x, y] in points {
        let want = derivatives(f, x, y)?;
        assert_close(&alone.call([x, y])?, &want[0]);
        assert_all_close(&derivatives(&|x, y| alone.call([x, y]), x, y)?, &want);
        assert_all_close(&whole.call([x, y])?, &want);
    }
    Ok(())
}

#[test]
fn a_branch_has_every_derivative_and_the_other_one_none() -> Result<()> {
    let points = [[2.0, 0.5], [-2.0, 0.5]].map(|point| point.map(Tensor::new));
    agrees_with_eager(&|x, y| cond(&x.gt(0.0), || x.sqrt() * y, || x.square()), &points)?;
    agrees_with_eager(
        &|x, y| cond(&y.gt(0.0), || cond(&x.gt(0.0), || x * x * y, || y.clone()), || Ok(x.exp())),
        &points,
    )
}

#[test]
fn a_while_loop_has_every_derivative() -> Result<()> {
    let grow = |x: &Tensor, y: &Tensor| {
        let (x, count) =
            while_loop((x.clone(), Tensor::new(0)), |(x, _)| x.lt(2.0), |(x, n)| (x.square() * 0.1 + x + y, n + 1))?;
        Ok(x * count.cast(DType::F64) * 0.1)
    };
    agrees_with_eager(&grow, &[[0.1, 0.4], [1.0, 0.7], [3.0, 0.5]].map(|point| point.map(Tensor::new)))
}

#[test]
fn a_scan_has_every_derivative() -> Result<()> {
    let network = |xs: &Tensor, w: &Tensor| {
        let start = (w.sum(0).tanh(), w.sum(1).tanh());
        let ((h, _), ys) = scan(start, xs.clone(), |(h, old), x| ((((h.matmul(w) + &x) * 0.5).tanh(), h), old * x))?;
        Ok((ys.sum(0) + h) * 0.3)
    };
    agrees_with_eager(&network, &[4, 1, 0].map(|steps| [normal(0, [steps, 2]), normal(1, [2, 2])]))
}

#[test]
fn a_scan_of_scalars_has_every_derivative() -> Result<()> {
    let swapping = |xs: &Tensor, a: &Tensor| {
        let body =
            |(p, q): (Tensor, Tensor), x: Tensor| ((q, x.gt(0.0).select(p.sin() * a, &p * &x)), (p, x, a.ones_like()));
        let ((p, q), (ps, xs, ones)) = scan((a.clone(), a.cos()), xs.flip(0), body)?;
        Ok(p * q + (ps * xs * ones).mean(..))
    };
    agrees_with_eager(&swapping, &[[normal(0, [7]), Tensor::new(0.6)]])?;
    let sums = function(|[xs]| scan(Tensor::new(0f32), xs.clone(), |sum, x| (&sum + x.cast(DType::F32), sum.gt(1.0))));
    assert_eq!(sums.call([&Tensor::new([1u8, 2, 3])])?, (Tensor::new(6f32), Tensor::new([false, false, true])));
    Ok(())
}

#[test]
fn loops_nest() -> Result<()> {
    let nested = |xs: &Tensor, a: &Tensor| {
        let step = |h: Tensor, x: Tensor| Result::Ok((cond(&x.gt(0.0), || (&h * &x).sin(), || &h * a)?, ()));
        Ok(scan(a.clone(), xs.clone(), |h, row| scan(h, row, step))?.0)
    };
    agrees_with_eager(&nested, &[[normal(3, [2, 3]), Tensor::new(0.8)]])
}

#[test]
fn a_scan_is_traced_once_whatever_its_length() -> Result<()> {
    let slope = function(|[x, steps]| grad(x, |x| Result::Ok(scan(x.clone(), steps.clone(), |x, _| (x.sin(), ()))?.0)));
    let graph = |len| slope.trace([&Tensor::new(1.0), &Tensor::zeros([len], DType::U8)]).unwrap().graph().clone();
    assert_eq!(op_names(&graph(3)), op_names(&graph(100_000)));
    Ok(())
}

#[test]
fn bodies_change_variables_and_draw_as_they_do_eagerly() -> Result<()> {
    let run = |traced: bool, tape_inside: bool| {
        let (rng, w, count) = (Rng::new(5), Variable::new(normal(0, [3])), Variable::new(Tensor::new(0)));
        let loss = |xs: &Tensor| {
            let (h, ()) = scan(w.read(), xs.clone(), |h, x| {
                cond(&x.sum(..).gt(0.0), || count.assign_add(1), || w.assign(&w * 0.5))?;
                Result::Ok((((h + x) * &w).dropout(0.3, &rng).tanh() + Rng::new(1).uniform([3], DType::F64), ()))
            })?;
            while_loop(h, |_| rng.uniform([], DType::F64).lt(0.7), |h| (h * &w).sin())
        };
        let step = |loss: &dyn Fn(&Tensor) -> Result<Tensor>, xs: &Tensor| {
            let tape = GradientTape::new();
            let loss = loss(xs)?;
            Result::Ok(vec![tape.gradient(&loss, &w)?, loss, w.read(), count.read().cast(DType::F64)])
        };
        let (inner, whole) = (function(|[xs]| loss(xs)), function(|[xs]| step(&loss, xs)));
        let each = |seed| match (traced, tape_inside) {
            (false, _) => step(&loss, &normal(seed, [5, 3])),
            (true, false) => step(&|xs| inner.call([xs]), &normal(seed, [5, 3])),
            (true, true) => whole.call([&normal(seed, [5, 3])]),
        };
        (0..3).map(each).collect::<Result<Vec<_>>>().map(|all| all.concat())
    };
    assert_all_close(&run(true, false)?, &run(false, false)?);
    assert_all_close(&run(true, true)?, &run(false, false)?);
    Ok(())
}

#[test]
fn a_check_in_a_branch_runs_only_when_that_is_taken() -> Result<()> {
    let f = function(|[x]| cond(&x.lt(0.0), || x.log().check_numerics("branch").map(drop), || Ok(())));
    f.call([&Tensor::new(0.0)])?;
    assert_mentions(f.call([&Tensor::new(-1.0)]).unwrap_err(), &["`branch` has 1 NaN"]);
    Ok(())
}

#[test]
fn a_cut_within_a_body_is_an_error_and_not_a_zero() {
    let w = Variable::new(Tensor::new(2.0));
    let looped = |xs: &Tensor| Ok(scan(Tensor::new(1.0), xs.clone(), |h, x| (h * x * w.read().stop_gradient(), ()))?.0);
    let slope = |f: &dyn Fn(&Tensor) -> Result<Tensor>| GradientTape::new().gradient(&f(&normal(0, [3]))?, &w);
    let traced = function(|[xs]| looped(xs));
    assert_mentions(slope(&|xs| traced.call([xs])).unwrap_err(), &["no gradient", "StopGradient"]);
    assert_mentions(function(|[]| slope(&looped)).call([]).unwrap_err(), &["no gradient", "Scan"]);
}

#[test]
fn a_rule_of_the_tapes_own_holds_within_a_body() -> Result<()> {
    let mut own = GradientRegistry::new();
    own.register(find_op("Round")?, Saves::NOTHING, |b| [b.upstream(0).clone()])?;
    let slope = function(|[x]| {
        let tape = GradientTape::options().overriding(&own).start();
        tape.watch(x);
        tape.gradient(&cond(&x.gt(0.0), || x.round(), || x.clone())?, x)
    });
    assert_eq!(slope.call([&Tensor::new(0.7)])?, Tensor::new(1.0));
    Ok(())
}

#[test]
fn ill_formed_control_flow_is_refused() {
    let x = normal(0, [2]);
    let refusal = |f: &dyn Fn(&Tensor) -> Result<Tensor>| function(|[x]| f(x)).call([&x]).unwrap_err();
    assert_mentions(refusal(&|x| cond(&x.gt(0.0), || x.clone(), || x.clone())), &["one bool", "bool[2]"]);
    assert_mentions(refusal(&|x| cond(&x.sum(..).gt(0.0), || x.clone(), || x.sum(..))), &["[f64[2]]", "[f64[]]"]);
    assert_mentions(
        refusal(&|x| while_loop(x.clone(), |x| x.sum(..).gt(0.0), |x| x.sum(..))),
        &["must keep its shapes"],
    );
    assert_mentions(
        refusal(&|x| Ok(scan((), (x.clone(), normal(0, [3])), |(), (x, _)| ((), x))?.1)),
        &["one first axis"],
    );
}
