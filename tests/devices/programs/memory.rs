//! Donated buffers, failures to run, threads, and the end of a device.

use gradtape::device::Device;
use gradtape::function::Graph;
use gradtape::prelude::*;
use gradtape::testing::ProgramDevice;
use gradtape::{Attrs, Code};

use super::{device, same_as_eager, variable};

#[test]
fn a_buffer_is_donated_only_if_nothing_else_can_read_it() {
    let (watched, device) = device();
    let w = variable([1.0; 20], &device);
    let double = function(|[]| w.assign(&w * 2.0));
    let donations = || {
        double.call([]).unwrap();
        watched.take_activity().donations
    };
    assert_eq!(donations(), 1);
    let (read, twin) = (w.read(), Variable::new(w.read()));
    assert_eq!((donations(), donations()), (0, 1));
    assert_eq!([read, twin.read(), w.read()].map(|x| x.to_vec::<f64>()[0]), [2.0, 2.0, 8.0]);

    let add = function(|[x]| w.assign_add(x));
    add.call([&w.read()]).unwrap();
    assert_eq!((watched.take_activity().donations, w.read().to_vec::<f64>()[0]), (0, 16.0));
}

#[test]
fn a_scalar_that_the_device_keeps_is_never_donated() {
    let device = device().1;
    let count = variable(1.0, &device);
    function(|[]| count.assign_add(5.0)).call([]).unwrap();
    assert_eq!((count.read() + 1.0).item::<f64>(), 7.0);
}

#[test]
fn variables_may_swap_share_and_return_their_values() {
    let state = [1.0, 2.0, 3.0].map(|value| Tensor::full([20], value, DType::F64));
    let device = device().1;
    let variables = state.clone().map(|value| Variable::new(value.to_device(&device)));
    let shuffle = |x: &Tensor, state: &[Variable]| {
        let (first, sum) = (state[0].read(), &state[1] + x);
        state[0].assign(&state[2]);
        state[1].assign(&sum);
        state[2].assign(&sum);
        Ok(vec![first, sum.clone(), sum])
    };
    same_as_eager(Tensor::new(0.5), &state, shuffle).0.unwrap();

    let (step, half) = (function(|[x]| shuffle(x, &variables)), Tensor::new(0.5));
    let results: Vec<_> = (0..3).flat_map(|_| step.call([&half]).unwrap()).collect();
    let firsts: Vec<f64> = results.iter().map(|result| result.to_vec()[0]).collect();
    assert_eq!(firsts, [1.0, 2.5, 2.5, 3.0, 3.0, 3.0, 2.5, 3.5, 3.5]);
}

#[test]
fn a_variable_that_a_graph_names_twice_is_one_variable() {
    let w = variable([1.0], &device().1);
    let mut graph = Graph::new();
    let (given, none) = (graph.parameter([1], DType::F64), Attrs::new());
    for handle in [graph.variable(&w), graph.variable(&w), given] {
        let value = graph.add("ReadVariable", &[handle], &none).unwrap()[0];
        graph.add("AssignAdd", &[handle, value], &none).unwrap();
    }
    graph.finish(&[]).unwrap().call(&[w.handle()]).unwrap();
    assert_eq!(w.read().to_vec::<f64>(), [8.0]);
}

#[test]
fn running_out_of_memory_changes_nothing_and_the_next_call_works() {
    let (watched, device) = device();
    let (w, count) = (variable([1.0; 20], &device), Variable::new(Tensor::new(0i64)));
    let step = function(|[]| {
        count.assign_add(1);
        w.assign(&w * 2.0);
    });
    let state = || (w.read().to_vec::<f64>()[0], count.read().item::<i64>());
    watched.fail_after(1);
    step.call([]).unwrap();
    assert_eq!((step.call([]).unwrap_err().code(), state()), (Code::ResourceExhausted, (2.0, 1)));
    step.call([]).unwrap();
    assert_eq!((state(), count.device()), ((4.0, 2), Device::cpu(0)));
}

#[test]
fn steps_on_several_threads_lose_no_update() {
    let device = device().1;
    let [a, b] = [(); 2].map(|()| variable([0.0; 20], &device));
    let bump = |first: &Variable, second: &Variable| {
        first.assign(first + 1.0);
        second.assign(second + 1.0);
    };
    let (forwards, backwards) = (function(|[]| bump(&a, &b)), function(|[]| bump(&b, &a)));
    std::thread::scope(|threads| {
        threads.spawn(|| (0..200).for_each(|_| forwards.call([]).unwrap()));
        threads.spawn(|| (0..200).for_each(|_| backwards.call([]).unwrap()));
        (0..200).for_each(|_| assert!(a.read().to_vec::<f64>()[0] <= 400.0));
    });
    assert_eq!([a, b].map(|it| it.read().to_vec::<f64>()[0]), [400.0; 2]);
}

#[test]
fn what_is_cached_does_not_keep_a_device_alive() {
    for _ in 0..2 {
        let device = Device::register("PASSING:0", ProgramDevice::new()).unwrap();
        let (x, table) = (Tensor::new([1.0]).to_device(&device), Tensor::linspace(0.0, 1.0, 100, DType::F64));
        let y = function(|[x]| x * &table).call([&(&x * 2.0)]).unwrap();
        y.try_take(Tensor::new(100i64), 0).unwrap_err();
    }
}
