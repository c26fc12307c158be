//! Devices that compile, by way of one that takes only whole programs of primitives.

mod caching;
mod checks;
mod control;
mod memory;
mod splitting;
mod training;

use gradtape::Result;
use gradtape::device::Device;
use gradtape::prelude::*;
use gradtape::testing::{Activity, ProgramDevice};

fn device() -> (ProgramDevice, Device) {
    let watched = ProgramDevice::new();
    let device = watched.register();
    (watched, device)
}

fn variable(value: impl gradtape::Nested, device: &Device) -> Variable {
    Variable::new(Tensor::new(value).to_device(device))
}

fn on_host(tensor: &Tensor) -> Tensor {
    tensor.to_device(&Device::cpu(0))
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(actual.spec(), expected.spec());
    let [actual, expected] = [actual, expected].map(|x| on_host(x).cast(DType::F64).to_vec::<f64>());
    let is_close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= tolerance * (1.0 + b.abs());
    assert!(actual.iter().zip(&expected).all(is_close), "{actual:?} is not {expected:?}");
}

/// Runs `body` eagerly in main memory, and traced on a device, on an argument and on variables that start at `state`.
/// Both must give the same results or error, and leave the same state. Returns what the device did during the call.
#[track_caller]
fn same_as_eager(
    argument: Tensor,
    state: &[Tensor],
    body: impl Fn(&Tensor, &[Variable]) -> Result<Vec<Tensor>>,
) -> (Result<Vec<Tensor>>, Activity) {
    let (watched, device) = device();
    let on = |device: &Device| Vec::from_iter(state.iter().map(|value| Variable::new(value.to_device(device))));
    let (eager, placed) = (on(&Device::cpu(0)), on(&device));
    let (expected, argument) = (body(&argument, &eager), argument.to_device(&device));
    watched.take_activity();
    let actual = function(|[x]| body(x, &placed)).call([&argument]);
    let activity = watched.take_activity();

    assert_eq!(actual.as_ref().map(Vec::len), expected.as_ref().map(Vec::len));
    actual.iter().flatten().zip(expected.iter().flatten()).for_each(|(a, b)| assert_close(a, b, 1e-12));
    placed.iter().zip(&eager).for_each(|(a, b)| assert_close(&a.read(), &b.read(), 1e-12));
    (actual, activity)
}

#[test]
fn a_traced_step_is_one_program_that_copies_nothing_and_waits_for_nothing() {
    let (watched, device) = device();
    let (w, rate) = (variable([0.0, 0.0], &device), Variable::new(Tensor::new(0.1)).frozen());
    let step = function(|[x, scale]| {
        let tape = GradientTape::new();
        let loss = (x * scale - &w).square().sum(..);
        w.assign_sub(tape.gradient(&loss, &w)? * &rate);
        Ok(loss)
    });
    let x = Tensor::new([1.0, 2.0]).to_device(&device);
    step.call([&x, &Tensor::new(3.0)]).unwrap();
    watched.take_activity();
    for _ in 0..99 {
        assert_eq!(step.call([&x, &Tensor::new(3.0)]).unwrap().device(), device);
    }
    let Activity { compiled, runs, copies_in, copies_out, donations, .. } = watched.take_activity();
    assert_eq!((compiled.len(), runs, copies_in, copies_out, donations), (0, 99, 0, 0, 99));
    assert_close(&w.read(), &Tensor::new([3.0, 6.0]), 1e-8);
}

#[test]
fn a_program_can_be_read_without_a_device() {
    let (total, x) = (Variable::new(Tensor::new([0.0f32, 0.0])), Tensor::new([1.0f32, 2.0]));
    let step = function(|[x]| {
        total.assign_add(x * 2.0);
        x.exp()
    });
    let programs = step.trace([&x]).unwrap().programs(&[x.spec().clone()]).unwrap();
    let expected = "\
program(%0: f32[2], %1: f32[2]) {
  %2: f32[] = constant 2.0
  %3: f32[2] = Mul(%0, %2)
  %4: f32[2] = Add(%1, %3)
  %5: f32[2] = Exp(%0)
  return %5, %4 in place of %1
}";
    assert_eq!(programs.iter().map(ToString::to_string).collect::<Vec<_>>(), [expected]);
    assert_eq!(programs[0].instructions()[2].location().file(), file!());
}

#[test]
fn a_result_that_is_a_constant_is_on_the_device_too() {
    let x = Tensor::new([1.0, 2.0]).to_device(&device().1);
    let zeros = function(|[x]| x.zeros_like()).call([&x]).unwrap();
    assert_eq!((zeros + &x).to_vec::<f64>(), [1.0, 2.0]);
}

#[test]
fn draws_are_those_of_the_cpu_wherever_the_generator_is() {
    let draw = |rng: &Rng, x: &Tensor| {
        let dropped = x.dropout(0.5, rng);
        vec![rng.uniform([5], DType::F32), rng.uniform([3], DType::F64), dropped, rng.normal([4], DType::F64)]
    };
    let (x, device) = (Tensor::ones([9], DType::F64), device().1);
    for home in [Device::cpu(0), device.clone()] {
        let (reference, rng) = (Rng::new(3), Rng::new(3));
        home.place(&rng).unwrap();
        let traced = function(|[x]| draw(&rng, x));
        for _ in 0..3 {
            let (actual, expected) = (traced.call([&x.to_device(&device)]).unwrap(), draw(&reference, &x));
            assert_eq!(actual[..3].iter().map(on_host).collect::<Vec<_>>(), expected[..3]);
            assert_close(&actual[3], &expected[3], 1e-12);
        }
        assert_eq!(rng.named_variables()[0].1.device(), home);
        assert_eq!(on_host(&rng.uniform([4], DType::F32)), reference.uniform([4], DType::F32));
    }
}

#[test]
fn tapes_accumulators_and_guards_work_on_eager_programs() {
    let (watched, device) = device();
    let f = |x: &Tensor| (x.softmax(0) * x.sigmoid()).sum(..);
    let (x, direction) = (Tensor::new([0.5, -1.0, 2.0]), Tensor::new([1.0, 2.0, 3.0]));
    let (placed, along) = (x.to_device(&device), direction.to_device(&device));
    assert_close(&hessian(&placed, f).unwrap(), &hessian(&x, f).unwrap(), 1e-12);
    assert_close(&jvp(&placed, &along, f).unwrap().1, &jvp(&x, &direction, f).unwrap().1, 1e-12);
    let traced = function(|[x]| f(x));
    assert_close(&grad(&placed, |x| traced.call([x])).unwrap(), &grad(&x, f).unwrap(), 1e-12);

    let guard = NumericsGuard::new();
    _ = placed.log();
    assert!(guard.finish().unwrap_err().message().contains("Log"));
    assert_eq!(watched.take_activity().on_host, [""; 0]);
}

#[test]
fn halves_and_integers_keep_their_dtypes() {
    let device = device().1;
    for dtype in [DType::F16, DType::BF16, DType::I32, DType::U8] {
        let x = Tensor::new([[1.0, 2.0], [3.0, 4.0]]).cast(dtype);
        let f = |x: &Tensor| (x * x + x).max(0);
        assert_eq!(on_host(&f(&x.to_device(&device))), f(&x));
        assert_eq!(on_host(&function(|[x]| f(x)).call([&x.to_device(&device)]).unwrap()), f(&x));
    }
}
