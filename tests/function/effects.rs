//! Effects within traced control flow happen once, in order, and where eager code has them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gradtape::function::{cond, scan, while_loop};
use gradtape::prelude::*;
use gradtape::{AttrType, Attrs, Op, Result};

use crate::{assert_close, assert_mentions, panic_of};

/// Gives 2, 3 and so on.
static NOISE: Op = Op::new(
    "CountingNoise",
    1..=1,
    |inputs, _| Ok(vec![inputs[0].clone()]),
    |call| Ok(vec![Tensor::new(2.0 + call.attrs().object::<AtomicU64>("count").unwrap().fetch_add(1, Relaxed) as f64)]),
)
.with_attrs(&[("count", AttrType::Object)])
.stateful();

fn noisy(x: &Tensor, count: &Arc<AtomicU64>) -> Result<Tensor> {
    Ok(x * &NOISE.run(&[&x.stop_gradient()], &Attrs::new().with("count", count.clone()))?[0])
}

#[test]
fn a_stateful_op_runs_once_whatever_is_differentiated() -> Result<()> {
    type Way = fn(&Tensor, &Arc<AtomicU64>) -> Result<Tensor>;
    let ways: [(Way, f64, u64); 3] = [
        (|x, count| cond(&x.gt(0.0), || noisy(x, count), || Ok(x.clone())), 2.0, 1),
        (|x, count| Ok(scan(x.clone(), Tensor::new([0, 0]), |x, _| noisy(&x, count).map(|x| (x, ())))?.0), 6.0, 2),
        (|x, count| while_loop(x.clone(), |x| x.lt(10.0), |x| noisy(&x, count)), 24.0, 3),
    ];
    for (way, factor, runs) in ways {
        let count = Arc::default();
        let f = function(|[x]| {
            let tape = GradientTape::new();
            tape.watch(x);
            let (value, slope) = value_and_grad(x, |x| way(x, &count).map(|y| y.square()))?;
            Ok([tape.gradient(&slope, x)?, slope, value])
        });
        assert_eq!(
            f.call([&Tensor::new(1.0)])?.map(|it| it.item::<f64>()),
            [2.0, 2.0, 1.0].map(|it| it * factor * factor)
        );
        assert_eq!(count.load(Relaxed), runs);
    }
    Ok(())
}

#[test]
fn a_stateful_op_runs_only_in_the_busy_lanes() -> Result<()> {
    let count = Arc::default();
    let ys = vmap(Tensor::new([1.0, -1.0, 1.0]), |x| cond(&x.gt(0.0), || noisy(&x, &count), || Ok(x.clone())))?;
    assert_eq!((ys, count.load(Relaxed)), (Tensor::new([2.0, -1.0, 3.0]), 2));
    Ok(())
}

#[test]
fn idle_lanes_raise_no_errors() -> Result<()> {
    let table = Tensor::new([10.0, 20.0]);
    let looked_up = |i: Tensor| cond(&i.lt(2), || table.take(&i, 0), || Tensor::new(0.0));
    assert_eq!(vmap(Tensor::new([7i64, 1, 0]), looked_up)?, Tensor::new([0.0, 20.0, 10.0]));
    assert_eq!(vmap(Tensor::new([7i64, 8]), looked_up)?, Tensor::new([0.0, 0.0]));
    let logs = |x: Tensor| while_loop(x, |x| x.gt(0.0), |x| x.log().check_numerics("log"));
    assert_eq!(vmap(Tensor::new([-1.0, 1.0, 1f64.exp()]), logs)?, Tensor::new([-1.0, 0.0, 0.0]));
    let never = function(|[c]| cond(c, || table.try_take(9, 0), || Ok(Tensor::new(0.0))));
    assert_eq!(never.call([&Tensor::new(false)])?, Tensor::new(0.0));
    assert_eq!(never.call([&Tensor::new(true)]).unwrap_err().code(), Code::OutOfRange);
    Ok(())
}

#[test]
fn threads_lose_no_update_and_share_no_draw() -> Result<()> {
    let (rng, count) = (Rng::new(0), Variable::new(Tensor::new(0i64)));
    let draw = function(|[c]| {
        let drawn = || {
            count.assign_add(1);
            rng.uniform([], DType::F64)
        };
        cond(c, drawn, || Tensor::new(0.0))
    });
    let many =
        || (0..3000).map(|_| draw.call([&Tensor::new(true)]).unwrap().item::<f64>().to_bits()).collect::<Vec<_>>();
    let mut draws =
        std::thread::scope(|scope| [scope.spawn(many), scope.spawn(many)].map(|it| it.join().unwrap())).concat();
    draws.sort_unstable();
    draws.dedup();
    assert_eq!((draws.len(), count.read().item::<i64>()), (6000, 6000));
    Ok(())
}

#[test]
fn a_loops_gradient_has_the_draws_of_its_own_call_on_any_thread() {
    let rng = Rng::new(0);
    let step = |(i, x): (Tensor, Tensor)| (i + 1, x * (rng.uniform([], DType::F64) + 0.5));
    let f =
        function(|[x]| value_and_grad(x, |x| Ok(while_loop((Tensor::new(0), x.clone()), |(i, _)| i.lt(20), step)?.1)));
    let many = || {
        for _ in 0..60 {
            let (value, slope) = f.call([&Tensor::new(1.0)]).unwrap();
            assert_close(&slope, &value);
        }
    };
    std::thread::scope(|scope| [scope.spawn(many), scope.spawn(many)].map(|it| it.join().unwrap()));
}

#[test]
fn what_a_loop_did_before_a_check_failed_stands() {
    let steps = Variable::new(Tensor::new(0));
    let counted = |xs: &Tensor| {
        scan((), xs.clone(), |(), x| {
            steps.assign_add(1);
            x.log().check_numerics("step").map(|y| ((), y))
        })
    };
    let xs = Tensor::new([1.0, 2.0, -1.0, 3.0]);
    let traced = function(|[xs]| counted(xs)).call([&xs]).unwrap_err();
    assert_eq!(steps.read().item::<i32>(), 3);
    assert_eq!(traced, counted(&xs).unwrap_err());
}

#[test]
fn a_model_made_within_a_function_is_new_at_each_call() -> Result<()> {
    struct Model {
        w: Variable,
    }
    module!(Model { w });
    let stepped = function(|[]| {
        let model = Model { w: Variable::new(Tensor::new(0.5)) };
        let gradients = GradientTape::new().gradient(&model.w.read().square(), &model)?;
        model.w.assign_sub(&gradients["w"] * 0.25);
        Ok(gradients)
    });
    for _ in 0..3 {
        assert_eq!(stepped.call([])?["w"], Tensor::new(1.0));
    }
    let (_, variable, _) = stepped.call([])?.into_iter().next().unwrap();
    assert_mentions(panic_of(|| variable.read()), &["after the end of its trace"]);
    Ok(())
}

#[test]
fn a_variable_that_is_made_only_once_lasts() -> Result<()> {
    let total = std::cell::OnceCell::new();
    let add = function(|[x]| {
        let total = total.get_or_init(|| Variable::new(Tensor::new(0.0)));
        total.assign_add(x);
        total.read()
    });
    add.call([&Tensor::new(1.0)])?;
    assert_eq!(add.call([&Tensor::new(2.0)])?, Tensor::new(3.0));
    Ok(())
}

#[test]
fn an_argument_that_is_also_captured_is_one_source() -> Result<()> {
    let (captured, other) = (Tensor::new(3.0), Tensor::new(5.0));
    let product = function(|[x]| {
        let tape = GradientTape::new();
        tape.watch(x);
        tape.gradient(&(x * &captured), x)
    });
    let watched = function(|[x]| {
        let tape = GradientTape::new();
        tape.watch(&captured);
        tape.gradient(&x.square(), OrZeros(&captured))
    });
    for _ in 0..2 {
        assert_eq!([product.call([&other])?, product.call([&captured])?], [Tensor::new(3.0), Tensor::new(6.0)]);
        assert_eq!([watched.call([&other])?, watched.call([&captured])?], [Tensor::new(0.0), Tensor::new(6.0)]);
    }
    Ok(())
}

#[test]
fn a_long_recurrence_of_halves_adds_its_gradient_up_in_f32() -> Result<()> {
    let xs = Tensor::full([1000], 0.001, DType::BF16);
    let scanned = |w: &Tensor| Ok(scan(w.zeros_like(), xs.clone(), |h, x| (h * 0.0 + &x * w, x * w))?.1);
    let carried = |w: &Tensor| Ok(scan(w.clone(), xs.clone(), |w, x| (w.clone(), x * w))?.1);
    let looped = |w: &Tensor| {
        let step = |(i, sum): (Tensor, Tensor)| (i + 1, sum + (xs.at(0) * w).cast(DType::F32));
        Ok(while_loop((Tensor::new(0), Tensor::new(0f32)), |(i, _)| i.lt(1000), step)?.1)
    };
    let summed = |w: &Tensor| Ok(scan(w.zeros_like(), xs.clone(), |sum, x| (sum + x * w, ()))?.0);
    let half = Tensor::full([0usize; 0], 0.5, DType::BF16);
    let tangent = function(|[w]| Ok(jvp(w, w.ones_like(), summed)?.1)).call([&half])?;
    approx::assert_relative_eq!(tangent.cast(DType::F64).item::<f64>(), 1.0, max_relative = 0.01);
    for way in [&scanned as &dyn Fn(&Tensor) -> Result<Tensor>, &carried, &looped] {
        let slope = function(|[w]| grad(w, way)).call([&half])?;
        approx::assert_relative_eq!(slope.cast(DType::F64).item::<f64>(), 1.0, max_relative = 0.01);
    }
    Ok(())
}
