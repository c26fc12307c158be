//! Time and memory grow no faster than the job. Memory is counted on the test's own thread, so tests may run together.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gradtape::implicit::{Solver, fixed_point};
use gradtape::prelude::*;
use gradtape::sparse::{self, Pattern};
use gradtape::{Attrs, Op, Saves, register_gradient, run_op};

struct Counting;

thread_local! {
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
    static PEAK_BYTES: Cell<isize> = const { Cell::new(0) };
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

fn count(bytes: isize) {
    LIVE_BYTES.set(LIVE_BYTES.get().wrapping_add(bytes));
    PEAK_BYTES.set(PEAK_BYTES.get().max(LIVE_BYTES.get()));
    ALLOCATIONS.set(ALLOCATIONS.get() + usize::from(bytes > 0));
}

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Checks that the last nine tenths of the steps add less than a few bytes each.
#[track_caller]
fn assert_flat(steps: usize, mut step: impl FnMut()) {
    let mut peak_over = |steps| (0..steps).map(|_| (step(), LIVE_BYTES.get()).1).max().unwrap();
    let (early, late) = (peak_over(steps / 10), peak_over(steps - steps / 10));
    assert!(late - early < 32 << 10, "memory grew from {early} to {late} bytes");
}

/// A tensor, and a count that is above 1 while its memory is held.
fn traced_memory() -> (Tensor, Arc<[f64; 2]>) {
    let values = Arc::new([1.0, 2.0]);
    let held = values.clone();
    // SAFETY: `held` keeps the values until it is released.
    let tensor = unsafe { Tensor::from_raw_parts(values.as_ptr().cast(), &[2], &[1], DType::F64, || drop(held)) };
    (tensor.unwrap(), values)
}

#[test]
fn a_million_ops_need_little_stack() {
    let chain = || {
        for differentiate in [true, false] {
            let (tape, x) = (GradientTape::new(), Tensor::new(1.0));
            tape.watch(&x);
            let y = (0..1_000_000).fold(x.clone(), |y, _| -y);
            if differentiate {
                assert_eq!(tape.gradient(&y, &x).unwrap(), Tensor::new(1.0));
            }
        }
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(chain).unwrap().join().unwrap();
}

#[test]
fn training_steps_and_unused_tapes_leak_nothing() {
    let w = Variable::new(Tensor::new(1.0));
    assert_flat(100_000, || w.assign_sub(GradientTape::new().gradient(&(&w * &w), &w).unwrap() * 1e-6));
    assert_flat(20_000, || drop((GradientTape::new(), &w * &w)));
}

#[test]
fn dropped_metrics_are_freed_under_a_live_tape() {
    for (len, steps) in [(2, 10_000), (4096, 500)] {
        let (w, frozen) = (Variable::new(Tensor::ones([len], DType::F32)), Variable::new(Tensor::new(1f32)).frozen());
        let tape = GradientTape::new();
        let loss = w.read().exp().log().sum(..);
        assert_flat(steps, || {
            let extra = Tensor::new(2f32);
            tape.watch(&extra);
            drop((&w * extra * &frozen).tanh().square().gt(0.0));
        });
        approx::assert_relative_eq!(tape.gradient(&loss, &w).unwrap(), w.read(), max_relative = 1e-6);
    }
}

#[test]
fn a_tape_keeps_only_what_a_gradient_needs() {
    let w = Variable::new(Tensor::new(1.0));
    let is_kept = |function: &dyn Fn(&GradientTape, Tensor) -> Tensor| {
        let (tape, (x, memory)) = (GradientTape::new(), traced_memory());
        let _output = function(&tape, x);
        Arc::strong_count(&memory) > 1
    };
    let sweep = || (0..5000).for_each(|_| drop(&w * 1.0));
    assert!(is_kept(&|_, x| x * &w));
    assert!(is_kept(&|_, x| (x * &w, sweep()).0));
    assert!(!is_kept(&|_, x| x + &w));
    assert!(!is_kept(&|tape, x| (tape.watch(&x), x * 2.0).1));
    assert!(!is_kept(&|tape, x| (x * &w, tape.reset()).0));
    assert!(!is_kept(&|_, x| x * w.read().stop_gradient()));
    assert!(!is_kept(&|_, x| {
        let metric = (x * &w).stop_gradient();
        sweep();
        metric
    }));
}

#[test]
fn the_backward_pass_frees_records_as_it_goes() {
    static PROBE: Op = Op::new("Probe", 1..=1, |x, _| Ok(vec![x[0].clone()]), |call| Ok(vec![call.input(0).clone()]));
    let (factor, memory) = traced_memory();
    let memory = Arc::downgrade(&memory);
    register_gradient(&PROBE, Saves::NOTHING, move |b| [b.upstream(0) * memory.strong_count()]).unwrap();
    let (tape, w) = (GradientTape::new(), Variable::new(Tensor::new(1.0)));
    let y = &PROBE.run(&[&w.read()], &Attrs::new()).unwrap()[0] * factor;
    // Only this test's own reference is left by the time the probe runs.
    assert_eq!(tape.gradient(&y, &w).unwrap(), Tensor::new(3.0));
}

#[test]
fn gradients_accumulate_in_place() {
    let x = Tensor::ones([12_000], DType::F32);
    let tape = GradientTape::new();
    tape.watch(&x);
    let y: Tensor = (0..200).map(|_| (&x * 2.0).sum(..)).sum();
    let before = LIVE_BYTES.get();
    assert_eq!(tape.gradient(&y, &x).unwrap(), x.full_like(400.0));
    assert!(LIVE_BYTES.get() - before < 10 * 48_000);
}

#[test]
fn scalar_ops_allocate_nothing() {
    let round = |x: Tensor| x.sin() * 0.3 + x;
    let x = round(round(Tensor::new(0.5)));
    let before = ALLOCATIONS.get();
    assert!((0..100).fold(x, |x, _| round(x)).item::<f64>().is_finite());
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn the_same_run_gives_the_same_bits() {
    let run = || {
        let rng = Rng::new(3);
        let (x, w) = (rng.normal([300, 200], DType::F32), Variable::new(rng.normal([200, 150], DType::F32)));
        GradientTape::new().gradient(&x.matmul(&w).tanh().softmax(-1).square().mean(..), &w).unwrap()
    };
    let first = run();
    assert!((0..3).all(|_| run() == first));
}

#[test]
fn impossible_sizes_are_refused_with_the_size() {
    let message = |shape: [usize; 2]| {
        *catch_unwind(|| Tensor::zeros(shape, DType::F32)).unwrap_err().downcast::<String>().unwrap()
    };
    assert!(message([1 << 40, 1 << 40]).contains("4.836e24 bytes"));
    assert!(message([1 << 30, 1 << 20]).contains("cannot allocate 4503599627370496 bytes"));
    let vast = Tensor::new(1.0).broadcast_to([1 << 50]);
    assert_eq!(run_op("Exp", &[&vast], &Attrs::new()).unwrap_err().code(), Code::ResourceExhausted);
    assert!(catch_unwind(|| vast.to_vec::<f64>()).is_err());
    assert_eq!(Tensor::from_vec(vec![1.0], [usize::MAX, 2]).unwrap_err().code(), Code::ResourceExhausted);
}

#[test]
fn an_accumulator_keeps_only_the_tangents_of_live_tensors() {
    for shape in [&[][..], &[2000]] {
        let (outer, inner, w) = (ForwardAccumulator::new(), ForwardAccumulator::new(), Variable::new(Tensor::new(0.9)));
        let mut x = Tensor::ones(shape, DType::F64);
        outer.watch(&x, x.ones_like());
        inner.watch(&x, x.ones_like());
        assert_flat(2000, || x = x.sin() * &w + x.stop_gradient() * 0.1);
        assert_eq!(outer.jvp(&inner.jvp(&x).unwrap()).unwrap().shape(), shape);
    }
}

#[test]
fn dropped_results_of_recompute_and_par_map_are_freed_under_a_live_tape() {
    let (tape, x) = (GradientTape::new(), Tensor::ones([2000], DType::F64));
    tape.watch(&x);
    assert_flat(3000, || drop(recompute(|| x.exp().sin().sum(..))));
    gradtape::with_thread_count(1, || assert_flat(3000, || drop(par_map([&x, &x], |x| x.exp().sum(..)))));
}

#[test]
fn a_running_total_of_constants_keeps_no_history() {
    let (tape, w) = (GradientTape::new(), Variable::new(Tensor::new(0.5)));
    let cuts: [fn(Tensor) -> Tensor; 2] = [|loss| loss.stop_gradient(), |loss| loss.gt(0.0).cast(DType::F64)];
    for cut in cuts {
        let mut total = Tensor::new(0.0);
        assert_flat(8000, || total = &total + cut((&w * 2.0).sin()));
        assert!(tape.gradient_retained(&total, &w).unwrap_err().message().contains("is cut by"));
    }
    let far = (0..5000).fold(w.read().stop_gradient(), |x, _| x + 1.0);
    assert!(tape.gradient(&far, &w).unwrap_err().message().contains("as by StopGradient"));
}

#[test]
fn truncated_backpropagation_on_one_tape_does_not_slow_down() {
    let (tape, w) = (GradientTape::new(), Variable::new(Tensor::new(0.5)));
    let mut h = Tensor::new(1.0);
    for _ in 0..1500 {
        let before = h.stop_gradient();
        h = (&before * &w).sin() + 1.0;
        assert_eq!(tape.gradient_retained(&h, &w).unwrap(), (&before * &w).cos() * &before);
    }
    // Each pass looks through the records.
    assert!(tape.records().len() < 2000, "{} records", tape.records().len());
}

#[test]
fn derivatives_of_a_loop_over_rows_cost_only_the_rows() {
    type Row = fn(&Tensor, usize) -> Tensor;
    let rows: [Row; 3] = [
        |x, i| x.at(i),
        |x, i| x.take(Tensor::new([i as i64]), 0),
        |x, i| x.gather(Tensor::full([1, 8], i as i64, DType::I64), 0),
    ];
    for row in rows {
        let bytes = |count: usize| {
            let x = Tensor::ones([count, 8], DType::F64);
            let f = |x: &Tensor| (0..count).map(|i| row(x, i).square().sum(..)).sum::<Tensor>();
            gradtape::testing::bytes_allocated(|| {
                assert_eq!(hvp(&x, &x, f).unwrap(), x.full_like(2.0));
                assert_eq!(jvp(&x, &x, |x| hvp(x, x, f)).unwrap().1, x.full_like(2.0));
            })
        };
        let (few, many) = (bytes(25), bytes(100));
        assert!(many < 5 * few, "{few} bytes became {many}");
    }
}

#[test]
fn a_tape_of_scalars_takes_32_bytes_an_op_and_is_reused() {
    const OPS: usize = 1_000_000;
    let power = || gradtape::scalar::grad(&[1.0], |x| (0..OPS).fold(x[0], |product, _| product * x[0]));
    let before = LIVE_BYTES.get();
    assert_eq!(power(), [OPS as f64 + 1.0]);
    let (kept, allocations) = ((LIVE_BYTES.get() - before) as usize, ALLOCATIONS.get());
    assert!(kept <= 32 * OPS + (128 << 10), "it keeps {kept} bytes");
    power();
    assert_eq!(ALLOCATIONS.get() - allocations, 2, "only the inputs and the gradient are new");
}

#[test]
fn a_traced_loop_on_small_tensors_allocates_nothing_at_a_step_and_is_freed_with_its_function() {
    use gradtape::function::{scan, while_loop};
    let (rng, matrix) = (Rng::new(0), Tensor::new([[2.0, 0.5], [0.5, 1.0]]));
    let step = |x: &Tensor| matrix.solve(x.softmax(0) * x.sum(..)).map(|it| it.tanh() + x.flip(0) * 0.5);
    let scanned = |x: &Tensor, xs: &Tensor| {
        let noisy = |x: Tensor, _| Ok((step(&x)? + rng.normal([2], DType::F64), x.max(..)));
        grad(x, |x| scan(x.clone(), xs.clone(), noisy).map(|(_, ys)| ys.sum(..)))
    };
    let repeated = |x: &Tensor, count: &Tensor| {
        let next = |(at, x): (Tensor, Tensor)| Ok((at + 1.0, step(&x)?));
        grad(x, |x| while_loop((Tensor::new(0.0), x.clone()), |(at, _)| at.lt(count), next).map(|it| it.1.sum(..)))
    };
    let counted = |x: &Tensor, xs: &Tensor| repeated(x, &xs.sum(..));
    let mapped = |x: &Tensor, xs: &Tensor| {
        let count = xs.sum(..);
        vmap(Tensor::stack(&[x, &-x], 0), |x| repeated(&x, &count))
    };

    type Loop<'a> = &'a dyn Fn(&Tensor, &Tensor) -> gradtape::Result<Tensor>;
    for body in [&scanned as Loop, &counted, &mapped] {
        let (x, xs) = (Tensor::new([0.3, 0.7]), Tensor::ones([5000], DType::F64));
        let allocations_of_a_second_call = || {
            let traced = function(|[x, xs]| body(x, xs));
            traced.call([&x, &xs]).unwrap();
            let before = ALLOCATIONS.get();
            traced.call([&x, &xs]).unwrap();
            ALLOCATIONS.get() - before
        };
        let allocations = allocations_of_a_second_call();
        assert!(allocations < 500, "{allocations} allocations");
        let before = LIVE_BYTES.get();
        allocations_of_a_second_call();
        assert!(LIVE_BYTES.get() - before < 2048, "{} bytes were left", LIVE_BYTES.get() - before);
    }
}

#[test]
fn an_implicit_derivative_keeps_no_step_of_either_solver() {
    /// Richardson's iteration, for far longer than it needs.
    fn iterate(b: &Tensor, product: impl Fn(&Tensor) -> Tensor) -> Tensor {
        let mut x = b.zeros_like();
        assert_flat(1000, || x = &x + b - product(&x));
        x
    }
    let solver = Solver::custom(|matrix, b| iterate(b, |x| matrix.apply(x).unwrap()));
    let sum = |a: &Tensor| fixed_point(|| iterate(&a.ones_like(), |x| x - a * x), |x| a * x + 1.0, &solver);
    let a = Tensor::full([16], 0.5, DType::F64);
    assert_eq!(hvp(&a, a.ones_like(), sum).unwrap(), a.full_like(16.0));
}

#[test]
fn a_tridiagonal_jacobian_of_a_million_rows_takes_three_passes_and_little_memory() {
    const ROWS: usize = 1_000_000;
    let (x, passes, before) = (Tensor::full([ROWS], 2.0, DType::F64), Arc::new(AtomicUsize::new(0)), LIVE_BYTES.get());
    PEAK_BYTES.set(before);
    let jacobian = sparse::jacobian(&x, &Pattern::banded([ROWS; 2], 1, 1).unwrap(), |x| {
        let passes = passes.clone();
        let x = x.inspect_gradient(move |_| _ = passes.fetch_add(1, Relaxed));
        x.pad([[1, 1]], 0.0).diff(0).diff(0) + x.square()
    });
    let (values, peak) = (jacobian.unwrap().values().clone(), (PEAK_BYTES.get() - before) as usize);
    println!("{} bytes for each entry", peak / values.numel());
    assert_eq!((passes.load(Relaxed), values.numel()), (3, 3 * ROWS - 2));
    assert_eq!(
        values.narrow(0, 2, 3 * (ROWS - 2)).reshape([-1, 3]),
        Tensor::new([1.0, 2.0, 1.0]).broadcast_to([ROWS - 2, 3])
    );
    assert!(peak < 120 * values.numel());
}
