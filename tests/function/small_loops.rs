//! Loops on small tensors, which run as register programs, against the same loops in eager code. `tests/resources.rs`
//! shows that they do run so.

use gradtape::function::{cond, scan, while_loop};
use gradtape::prelude::*;
use gradtape::{Attrs, Op, Result, with_thread_count};

use crate::{assert_all_close, assert_close, assert_mentions, normal, op_names};

/// With the feature `jit`, a program that has taken so many steps has become native code.
const MANY: usize = 5000;

fn steps(count: usize) -> Tensor {
    Tensor::arange(0, count as i64, 1, DType::I64)
}

/// Runs the body eagerly and traced, and gives its results.
#[track_caller]
fn agreed(x: &Tensor, body: impl Fn(&Tensor) -> Result<Vec<Tensor>>) -> Vec<Tensor> {
    let got = function(|[x]| body(x)).call([x]).unwrap();
    assert_all_close(&got, &body(x).unwrap());
    got
}

fn root_of_kepler(mean: &Tensor) -> Result<Tensor> {
    let miss = |e: &Tensor| e - e.sin() * 0.5 - mean;
    while_loop(mean.clone(), |e| miss(e).abs().gt(1e-12), |e| &e - miss(&e) / (1.0 - e.cos() * 0.5))
}

#[test]
fn parts_of_the_state_may_change_places_or_stay() {
    agreed(&normal(0, [3]), |x| {
        let start = [x.clone(), x.sin(), x.cos(), x.exp(), x.zeros_like()];
        let (state, ys) = scan(start, steps(7), |[a, b, c, same, _], _| {
            let sum = &a + b.flip(0);
            ([sum.clone(), c, a.clone(), same, sum], a)
        })?;
        Ok([&state[..], &[ys]].concat())
    });
}

#[test]
fn inputs_may_have_any_strides() {
    let run = |xs: &Tensor, w: &Tensor| scan(w.at(0), xs.clone(), |h, x| ((w.matmul(&h) + &x).tanh(), h * x));
    let (traced, w) = (function(|[xs, w]| run(xs, w)), normal(1, [3, 3]).t());
    let every_other = normal(2, [8, 3]).at(Step(.., 2));
    for xs in [normal(2, [3, 4]).t(), normal(2, [4, 3]).flip(0), normal(2, [3]).broadcast_to([4, 3]), every_other] {
        let (got, want) = (traced.call([&xs, &w]).unwrap(), run(&xs, &w).unwrap());
        assert_all_close(&[got.0, got.1], &[want.0, want.1]);
    }
}

#[test]
fn nested_loops_and_branches_have_two_orders_of_derivatives() {
    let energy = |x: &Tensor| {
        let (state, ys) = scan(x.clone(), normal(3, [3, 2]), |state, row| {
            let (inner, stacked) = scan(state.at(0), &row * &state, |sum, it| ((&sum + &it).sin(), sum * it))?;
            let root = cond(&inner.gt(0.0), || root_of_kepler(&inner), || Ok(inner.exp()))?;
            Ok((stacked.flip(0) + &root, root))
        })?;
        Result::<_>::Ok(state.sum(..) + ys.square().sum(..))
    };
    agreed(&normal(4, [2]), |x| Ok(vec![grad(x, energy)?, hvp(x, x.cos(), energy)?]));
}

#[test]
fn an_index_that_depends_on_data_reads_a_table_of_any_size_or_fails_as_in_eager_code() {
    let walk = |table: &Tensor, indices: &Tensor| {
        scan(Tensor::zeros([2], DType::F64), indices.clone(), |sum, index| (sum * 0.5 + table.take(&index, 0), ()))
    };
    let traced = function(|[table, indices]| walk(table, indices));
    for table in [normal(5, [3, 2]), normal(5, [2, 1000]).t()] {
        let indices = Tensor::new([2, 0, 1, 2]) * (table.shape()[0] / 3);
        assert_close(&traced.call([&table, &indices]).unwrap().0, &walk(&table, &indices).unwrap().0);
        let error = traced.call([&table, &Tensor::new([0, 1, 1 << 30, 2])]).unwrap_err();
        assert_mentions(crate::panic_of(|| walk(&table, &Tensor::new([1 << 30]))), &[error.message()]);
    }
}

#[test]
fn what_overflows_only_on_the_way_is_as_in_eager_code() {
    let rows = [[1e308, 1e308, -1e308, -1e308], [1e200, 1e200, 1e-200, 1e-200], [1e-200, 1e-200, 1e200, 1e200]];
    let reductions: [fn(&Tensor) -> Tensor; 4] = [
        |x| x.sum(..),
        |x| x.narrow(0, 0, 2).mean(..),
        |x| x.prod(..),
        |x| x.layer_norm(x.ones_like(), x.zeros_like(), 1e-5),
    ];
    for (row, reduce) in rows.iter().flat_map(|row| reductions.map(|reduce| (row, reduce))) {
        agreed(&Tensor::new([*row]), |xs| Ok(vec![scan((), xs.clone(), |(), x| ((), reduce(&x)))?.1]));
    }
}

#[test]
fn variables_and_draws_are_as_in_eager_code_up_to_a_failed_check() {
    let world = || (Variable::new(Tensor::new([1.0, 2.0])), Variable::new(Tensor::new(0i64)), Rng::new(6));
    let run = |(total, count, rng): &(Variable, Variable, Rng), xs: &Tensor| {
        scan((), xs.clone(), |(), x| {
            total.assign_add(rng.normal([2], DType::F64));
            let is_lucky = |_: &()| rng.uniform([], DType::F32).lt(0.6);
            while_loop((), is_lucky, |()| count.assign_add(1))?;
            cond(&x.gt(1.0), || total.assign(total.read() * &x), || ())?;
            Ok(((), x.log().check_numerics("logarithm")? + total))
        })
    };
    let (eager, own) = (world(), world());
    let traced = function(|[xs]| run(&own, xs));
    for xs in [[0.5, 2.0, 3.0], [2.0, -1.0, 3.0], [4.0, 0.1, 0.2]].map(Tensor::new) {
        match (traced.call([&xs]), run(&eager, &xs)) {
            (Ok(got), Ok(want)) => assert_close(&got.1, &want.1),
            (got, want) => assert_eq!(got.unwrap_err().message(), want.unwrap_err().message()),
        }
        assert_close(&own.0.read(), &eager.0.read());
        assert_eq!(own.1.read(), eager.1.read());
    }
}

#[test]
fn threads_that_share_variables_lose_no_update() {
    let (a, b) = (Variable::new(Tensor::new(0i64)), Variable::new(Tensor::new(0i64)));
    std::thread::scope(|scope| {
        for order in [[&a, &b], [&b, &a]] {
            scope.spawn(move || {
                let count =
                    function(|[xs]| scan((), xs.clone(), |(), _| (order.iter().for_each(|it| it.assign_add(1)), ())));
                (0..50).try_for_each(|_| count.call([&steps(10)]).map(drop)).unwrap();
            });
        }
    });
    assert_eq!([a.read(), b.read()], [Tensor::new(1000i64), Tensor::new(1000i64)]);
}

#[test]
fn each_lane_of_a_map_runs_its_own_loop_on_any_number_of_threads() {
    let means = Tensor::linspace(-2.0, 2.0, 300, DType::F64);
    let slopes = function(|[means]| vmap(means.clone(), |mean| grad(&mean, root_of_kepler)));
    let graph = slopes.trace([&means]).unwrap().optimized(&[means.spec().clone()]).unwrap();
    assert_eq!(op_names(&graph), ["Map"]);
    let roots = vmap(means.clone(), |mean| root_of_kepler(&mean)).unwrap();
    assert_close(&(&roots - roots.sin() * 0.5), &means);
    let in_turn = Vec::from_iter(means.unstack(0).iter().map(|mean| grad(mean, root_of_kepler).unwrap()));
    for threads in [1, 3] {
        assert_close(&with_thread_count(threads, || slopes.call([&means])).unwrap(), &Tensor::stack(&in_turn, 0));
    }

    let checked = function(|[means]| vmap(means.clone(), |mean| root_of_kepler(&mean)?.sqrt().check_numerics("root")));
    assert_mentions(checked.call([&means]).unwrap_err(), &["`root`"]);
}

#[test]
fn what_a_register_program_cannot_do_is_left_to_the_kernels() {
    static HALVED: Op = Op::new("Halved", 1..=1, |x, _| Ok(vec![x[0].clone()]), |call| Ok(vec![call.input(0) * 0.5]))
        .with_decomposition(|_, _| panic!("only a device decomposes it"));
    let bodies: [fn(&Tensor) -> Tensor; 4] = [
        |x| HALVED.run(&[x], &Attrs::new()).unwrap().remove(0),
        |x| (x.cast(DType::BF16) * 0.7).cast(DType::F64),
        |x| x.sort(0).0 * 0.9,
        |x| (x.broadcast_to([1000, 3]) * 0.3).sin().mean(0),
    ];
    for body in bodies {
        agreed(&normal(7, [3]), |x| {
            let inner = |x: Tensor| scan(x, steps(2), |x, _| (x.cos(), ())).map(|it| it.0);
            Ok(vec![scan(x.clone(), steps(3), |x, _| Ok((inner(body(&x))?, ())))?.0])
        });
    }
}

/// The first call is interpreted. With the feature `jit`, the last is native code.
#[test]
fn elementwise_ops_have_the_bits_of_their_kernels_at_every_call() {
    let everything = |x: &Tensor, y: &Tensor| {
        let mut results = vec![x + y, x * y, x.maximum(y), x.minimum(y), x.lt(y), x.le(y), x.eq(y), x.ne(y)];
        results.extend([x.gt(y).select(x, y), x.logical_and(y), x.logical_or(y), x.logical_not(), x - y, -x, x.abs()]);
        results.extend([DType::F64, DType::F32, DType::I64, DType::I32, DType::U8].map(|dtype| x.cast(dtype)));
        if x.dtype().is_float() {
            results.extend([x / y, x.sqrt(), x.exp(), x.log(), x.sin(), x.cos(), x.tanh(), x.pow(y), x.floor()]);
        }
        results
    };
    let bits = |x: &Tensor| match x.dtype().is_float() {
        true => Vec::from_iter(
            x.is_nan().select(7.0, x).cast(DType::F64).to_vec::<f64>().iter().map(|x| x.to_bits() as i64),
        ),
        false => x.cast(DType::I64).to_vec::<i64>(),
    };
    let notable = Tensor::new([0.0, -0.0, 1.0, -2.5, 200.0, 3e9, -1e19, 1e300, f64::INFINITY, f64::NAN]);
    for dtype in [DType::F64, DType::F32, DType::I64, DType::I32, DType::U8] {
        let grid = notable.cast(dtype).broadcast_to([10, 10]);
        let (xs, ys) = (grid.reshape(-1), grid.t().reshape(-1));
        let traced = function(|[xs, ys]| scan((), (xs.clone(), ys.clone()), |(), (x, y)| ((), everything(&x, &y))));
        let want = Vec::from_iter(everything(&xs, &ys).iter().map(bits));
        for call in 0..=MANY / 100 {
            let got = traced.call([&xs, &ys]).unwrap().1;
            assert!(call % (MANY / 100) > 0 || got.iter().map(bits).eq(want.clone()), "{dtype}, call {call}");
        }
    }
}

#[test]
fn a_loop_that_becomes_native_code_on_the_way_has_its_effects_once() {
    let (rng, total) = (Rng::new(8), Variable::new(Tensor::new(0.0)));
    let add_up = function(|[xs]| scan((), xs.clone(), |(), _| (total.assign_add(rng.uniform([], DType::F64)), ())));
    add_up.call([&steps(MANY)]).unwrap();
    let again = Rng::new(8);
    assert_eq!(total.read(), (0..MANY).fold(Tensor::new(0.0), |sum, _| sum + again.uniform([], DType::F64)));
    assert_eq!(rng.uniform([2], DType::F64), again.uniform([2], DType::F64));
}
