//! What a program cannot hold runs on the host, between programs.

use gradtape::device::{Device, DeviceCall, Operation, register_kernel};
use gradtape::function::{Primitive, scan};
use gradtape::prelude::*;
use gradtape::testing::{ProgramBuffer, ProgramDevice};
use gradtape::{Attrs, Code, Error, Op, Profiler, Result, Spec, find_op};

use super::{assert_close, device, on_host, same_as_eager};

fn like_input(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    Ok(vec![inputs[0].clone()])
}

static HALVE: Op = Op::new("Halve", 1..=1, like_input, |call| match call.input(0).gt(100.0).any(..).item() {
    true => Err(Error::new(Code::OutOfRange, "it is too large")),
    false => Ok(vec![call.input(0) * 0.5]),
});

static CUBE: Op = Op::new("Cube", 1..=1, like_input, |call| Ok(vec![call.input(0).pow(3.0)]))
    .with_decomposition(|x, _| Ok(vec![&x[0] * &x[0] * &x[0]]));

fn apply(op: &'static Op, x: &Tensor) -> Result<Tensor> {
    Ok(op.run(&[x], &Attrs::new())?.remove(0))
}

fn around_the_host(x: &Tensor, state: &[Variable]) -> Result<Vec<Tensor>> {
    let local = Variable::new(x.exp());
    state[0].assign_add(x.sum(..));
    let half = apply(&HALVE, &x.abs().recip().check_numerics("reciprocal")?)?;
    local.assign_add(&half);
    state[0].assign_add(apply(&CUBE, &half)?.sum(..));
    Ok(vec![local.read(), x.clone()])
}

#[test]
fn only_an_op_with_no_decomposition_splits_a_graph() {
    let (_, activity) = same_as_eager(Tensor::new([1.0, -2.0]), &[Tensor::new(0.0)], around_the_host);
    assert_eq!(activity.on_host, ["Halve"]);

    let x = Tensor::new([1.0]);
    let programs = |op| {
        let traced = function(|[x]| Ok(apply(op, &x.sin())?.cos())).trace([&x]).unwrap();
        traced.programs(&[x.spec().clone()]).unwrap().len()
    };
    assert_eq!((programs(&CUBE), programs(&HALVE)), (1, 2));
}

#[test]
fn a_failure_in_one_piece_stops_the_host_and_the_later_pieces() {
    let (result, activity) = same_as_eager(Tensor::new([0.0, 3.0]), &[Tensor::new(0.0)], around_the_host);
    assert_eq!((result.is_err(), activity.on_host), (true, vec![]));

    let device = device().1;
    let total = [super::variable(0.0, &device)];
    let error = function(|[x]| around_the_host(x, &total)).call([&Tensor::new([1e-3, 3.0]).to_device(&device)]);
    assert_eq!((error.unwrap_err().code(), total[0].read().item()), (Code::OutOfRange, 3.001));
}

#[test]
fn the_host_drives_a_loop_that_needs_it_and_the_body_is_compiled_once() {
    let body = |xs: &Tensor, state: &[Variable]| {
        let (last, all) = scan(xs.sum(..), xs.clone(), |h, x| {
            state[0].assign_add(h.sin().cos());
            let next = apply(&HALVE, &(h * x).tanh())?.exp();
            Ok((next.clone(), next))
        })?;
        Ok(vec![last, all])
    };
    let (_, activity) = same_as_eager(Tensor::new([1.0, 2.0, 3.0]), &[Tensor::new(0.0)], body);
    assert_eq!(activity.on_host, ["Halve"; 3]);
    let with_sine = activity.compiled.iter().map(ToString::to_string).filter(|text| text.contains("Sin("));
    assert!(matches!(&with_sine.collect::<Vec<_>>()[..], [only] if only.contains("Tanh(")));
}

#[test]
fn the_profiler_shows_a_declined_primitive_on_the_host() {
    let watched =
        ProgramDevice::new().lowering(|it, by_default| by_default && *it != Operation::Primitive(Primitive::Sin));
    let x = Tensor::new([[2.0, 1.0], [1.0, 3.0]]);
    let (placed, f) = (x.to_device(&watched.register()), function(|[x]| x.exp().sin().det()));
    assert_close(&f.call([&placed]).unwrap(), &x.exp().sin().det(), 1e-12);
    assert_eq!(watched.take_activity().on_host[0], "Sin");

    let profiler = Profiler::new();
    f.call([&placed]).unwrap();
    let profile = profiler.finish();
    let mut rows: Vec<_> = profile.rows().iter().map(|row| (row.op, row.on_host)).collect();
    rows.sort();
    assert_eq!(rows, [("Det", 1), ("Exp", 0), ("Sin", 1)]);
    assert_eq!(profile.to_string().matches("1 on the host").count(), 2);
}

#[test]
fn a_fused_op_stays_whole_for_a_device_that_takes_it() {
    let watched = ProgramDevice::new()
        .lowering(|it, by_default| by_default || matches!(it, Operation::Fused(op, _) if op.name() == "Softmax"));
    let (x, f) = (Tensor::new([1.0, 2.0]), function(|[x]| x.softmax(0).sigmoid()));
    assert_close(&f.call([&x.to_device(&watched.register())]).unwrap(), &x.softmax(0).sigmoid(), 1e-12);
    let text = watched.take_activity().compiled[0].to_string();
    assert!(text.contains("fused Softmax") && !text.contains("Sigmoid"), "{text}");
}

#[test]
fn a_registered_kernel_runs_in_place_of_a_program() {
    let device = Device::register("KERNELS:0", ProgramDevice::new()).unwrap();
    let refuse = |_: &(), _: &DeviceCall<ProgramBuffer>| -> Result<Vec<ProgramBuffer>> {
        Err(Error::new(Code::Aborted, "the kernel ran"))
    };
    register_kernel(find_op("Softplus").unwrap(), "KERNELS", DType::F32, |_| Ok(()), refuse).unwrap();
    let f = function(|[x]| x.exp().softplus().exp());
    assert_eq!(f.call([&Tensor::new([1.0f32]).to_device(&device)]).unwrap_err().code(), Code::Aborted);
    f.call([&Tensor::new([1.0f64]).to_device(&device)]).unwrap();
}

#[test]
fn what_is_sent_to_another_device_is_worked_on_there() {
    let ((watched, first), second) = (device(), device().1);
    let f = function(|[x]| {
        let (at_home, abroad) = (on_host(&x.exp().to_device(&second)).sin(), x.to_device(&second).cos());
        (x.to_device(&first).tanh() + abroad.to_device(&first), at_home, abroad)
    });
    let x = Tensor::new([1.0, 2.0]);
    let (sum, at_home, abroad) = f.call([&x.to_device(&first)]).unwrap();
    assert_eq!([sum.device(), at_home.device(), abroad.device()], [first, Device::cpu(0), second]);
    assert_eq!(watched.take_activity().copies_out, 0, "devices of one type copy from each other");
    assert_close(&sum, &(x.tanh() + x.cos()), 1e-12);
    assert_close(&at_home, &x.exp().sin(), 1e-12);
}

#[test]
fn arguments_on_two_devices_are_an_error_only_where_they_meet() {
    let (x, y) = (Tensor::new([1.0]).to_device(&device().1), Tensor::new([2.0]).to_device(&device().1));
    let (a, b) = function(|[x, y]| (x * 2.0, y * 2.0)).call([&x, &y]).unwrap();
    assert_eq!((a.device(), b.device(), b.to_vec()), (x.device(), y.device(), vec![4.0]));
    assert!(function(|[x, y]| x + y).call([&x, &y]).unwrap_err().message().contains("copy with `to_device`"));
}
