use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use approx::assert_relative_eq;
use gradtape::prelude::*;
use gradtape::{Profiler, with_thread_count};

use crate::{assert_says, line_above, panic_message, watched};

/// Shards of `x` that share `x` as a whole, a variable and a constant.
fn objective(parallel: bool, x: &Tensor, w: &Variable) -> Tensor {
    let (shared, constant) = (x.sin().sum(..), Tensor::new(0.7));
    let term = |shard: Tensor| {
        let hidden = (shard * w + &shared).tanh();
        [(&hidden * &constant).exp(), hidden * w]
    };
    let terms = if parallel { par_map(x.unstack(0), term) } else { x.unstack(0).into_iter().map(term).collect() };
    terms.iter().map(|[a, b]| a * b).sum()
}

#[test]
fn derivatives_are_those_of_the_serial_loop() {
    let (x, w) = (Tensor::new([0.3, -0.8, 1.1, 0.5, -0.2]), Variable::new(Tensor::new(0.9)));
    let derivatives = |parallel| {
        let f = |x: &Tensor| objective(parallel, x, &w);
        let (value, (dx, dw)) = value_and_grad((&x, &w), |(x, _)| f(x)).unwrap();
        let ((dxx, dxw), (dwx, dww)) = hessian((&x, &w), |(x, _)| f(x)).unwrap();
        let third = grad(&x, |x| grad(x, |x| grad(x, f).unwrap().square())).unwrap();
        let tall = jacobian(&w, |_| f(&x) * &x).unwrap();
        let nested = grad(&x, |x| par_map([1.0, 2.0], |k| recompute(|| f(&(x * k)))).iter().sum::<Tensor>()).unwrap();
        [value, dx, dw, dxx, dxw, dwx, dww, third, tall, nested, hvp(&x, &x, f).unwrap()]
    };
    for (got, want) in with_thread_count(3, || derivatives(true)).iter().zip(&derivatives(false)) {
        assert_relative_eq!(got, want, epsilon = 1e-12, max_relative = 1e-12);
    }
}

#[test]
fn the_bits_do_not_depend_on_the_threads() {
    let (x, w) = (Rng::new(1).normal([12], DType::F64), Variable::new(Tensor::new(0.9)));
    let on = |threads| with_thread_count(threads, || grad((&x, &w), |(x, w)| objective(true, x, w)).unwrap());
    assert_eq!([on(2), on(4)], [on(1), on(1)]);
}

#[test]
fn both_passes_use_several_threads() {
    // Each item waits a little for the other. The pool runs a job inline while another test has it, so this retries.
    static INSIDE: AtomicUsize = AtomicUsize::new(0);
    static MEETINGS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    fn meet(pass: usize) {
        let (start, _) = (Instant::now(), INSIDE.fetch_add(1, SeqCst));
        while INSIDE.load(SeqCst) < 2 && start.elapsed() < Duration::from_millis(20) {
            std::thread::yield_now();
        }
        MEETINGS[pass].fetch_add(usize::from(INSIDE.fetch_sub(1, SeqCst) == 2), SeqCst);
    }
    let met = (0..500).any(|_| {
        let items = |x: &Tensor| par_map([x, x], |x| (meet(0), x.inspect_gradient(|_| meet(1))).1);
        with_thread_count(2, || grad(&Tensor::new(1.0), |x| items(x).iter().sum::<Tensor>())).unwrap();
        MEETINGS.iter().all(|count| count.load(SeqCst) > 0)
    });
    assert!(met);
}

#[test]
fn a_default_tape_watches_the_variables_that_items_read() {
    let (w, frozen) = (Variable::new(Tensor::new(2.0)), Variable::new(Tensor::new(5.0)).frozen());
    let tape = GradientTape::new();
    let x = watched(&tape, 3.0);
    let results = par_map(0..3, |i| if i == 0 { x.clone() } else { &w * &frozen * f64::from(i) });
    assert_eq!(tape.gradient_retained(&results, (&x, &w)).unwrap(), (Tensor::new(1.0), Tensor::new(15.0)));
    assert_says(tape.gradient_retained(&results, &frozen).unwrap_err(), &["`watch` earlier"]);
    assert_says(tape.gradient(&results[0], &w).unwrap_err(), &["no gradient"]);
}

#[test]
fn items_are_constants_where_the_loop_would_be() {
    let tape = GradientTape::new();
    let x = watched(&tape, 3.0);
    let square = || par_map([&x, &x], |x| x.square()).remove(1);
    let paused = (tape.pause(), square()).1;
    let inside = par_map([&x, &x], |x| no_grad(|| x.square())).remove(1);
    assert_eq!(tape.gradient(&((no_grad(square) + paused + inside) * &x), &x).unwrap(), Tensor::new(27.0));
}

#[test]
fn a_value_that_leaves_by_a_side_door_is_noticed() {
    let (tape, side) = (GradientTape::new(), Mutex::new(Vec::new()));
    let x = watched(&tape, 3.0);
    with_thread_count(1, || par_map([&x, &x], |x| (side.lock().unwrap().push(x.square()), x.exp()).1));
    let total = &side.lock().unwrap()[0] + &x;
    assert_says(tape.gradient(&total, &x).unwrap_err(), &["not recorded"]);
}

#[test]
fn errors_and_panics_of_items_reach_the_caller() {
    let x = Tensor::new([1.0, 0.0]);
    let roots = |x: &Tensor| par_map(x.unstack(0), |x| Ok(x.check_numerics("radicand")?.sqrt()));
    let gradient = grad(&x, |x| roots(x).into_iter().sum::<gradtape::Result<Tensor>>());
    assert_says(gradient.unwrap_err(), &["gradient of radicand"]);
    assert_says(panic_message(|| par_map([1, 2], |size| x.reshape([size]))), &["Reshape"]);
    assert!(par_map(&[] as &[Tensor], |x| x.exp()).is_empty());
}

#[test]
fn the_guard_and_the_profiler_follow_the_items() {
    let (guard, profiler) = (NumericsGuard::new(), Profiler::new());
    let roots = |x: &Tensor| par_map(x.unstack(0), |x| x.sqrt()).iter().sum::<Tensor>();
    with_thread_count(2, || grad(&Tensor::new([1.0, 4.0, 0.0]), roots)).unwrap();
    assert_says(guard.finish().unwrap_err(), &["Sqrt made", "backward pass", &line_above(2)]);
    let rows = profiler.finish().rows();
    assert_eq!(rows.iter().find(|row| (row.op, row.pass) == ("Sqrt", "forward")).unwrap().kernels, 3);
}

#[test]
fn a_result_that_its_item_also_used_is_refused_as_a_source() {
    let pair = |w: &Tensor| {
        let h = w * 2.0;
        [&h * 3.0, h]
    };
    type Item<'a> = &'a (dyn Fn(&Tensor) -> [Tensor; 2] + Sync);
    let nested: [Item; 3] = [&pair, &|w| recompute(|| pair(w)), &|w| par_map([w, w], pair).remove(1)];
    for item in nested {
        let tape = GradientTape::new();
        let w = watched(&tape, 1.0);
        let [y, h] = par_map([&w, &w], item).remove(0);
        assert_says(tape.gradient_retained(&(&h + &y), &h).unwrap_err(), &["within `par_map`", &line_above(1)]);
        // What does not pass through that use is whole.
        assert_eq!(tape.gradient_retained(&(&h * 5.0), &h).unwrap(), Tensor::new(5.0));
        assert_eq!(tape.gradient(&(&h + &y), [&y, &w]).unwrap(), [Tensor::new(1.0), Tensor::new(8.0)]);
    }
}

#[test]
fn a_result_that_its_gradient_used_is_refused_at_second_order() {
    let tape = GradientTape::new();
    let w = watched(&tape, 1.0);
    let h = par_map([&w, &w], Tensor::exp).remove(0);
    let slope = tape.gradient_retained(&h, &w).unwrap();
    assert_says(tape.gradient(&slope, OrZeros(&h)).unwrap_err(), &["within `par_map`"]);
}

#[test]
fn a_tensor_that_is_returned_twice_or_as_it_came_is_still_one_tensor() {
    let tape = GradientTape::new();
    let w = watched(&tape, 1.0);
    let [h, again, same] = par_map([&w, &w], |w| {
        let h = w * 2.0;
        [h.clone(), h, w.clone()]
    })
    .remove(0);
    let gradients = tape.gradient(&(&h + again + &same + &w), [&h, &same]).unwrap();
    assert_eq!(gradients, [Tensor::new(2.0), Tensor::new(6.0)]);
}
