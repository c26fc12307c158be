//! Every row gives the same results on a device as in main memory.

use gradtape::device::{Device, MetaDevice, ReplicaGroup};
use gradtape::prelude::*;
use gradtape::testing::ProgramDevice;

use crate::results::{assert_close, floats, results, weights};
use crate::table::{Case, Round, for_each_case};

/// The outputs, two orders of gradients, and the tangents.
fn all_results(case: &Case, device: &Device) -> Vec<Tensor> {
    let inputs: Vec<_> = case.inputs.iter().map(|x| x.to_device(device)).collect();
    let mut seed = |like: &Tensor| weights(like).to_device(device);
    let mut all = results(case, &inputs, 2, &mut seed);
    let forward = ForwardAccumulator::new();
    floats(&inputs).iter().for_each(|x| forward.watch(x, seed(x)));
    all.extend(forward.jvp(OrZeros(&floats(&(case.function)(&inputs)))).unwrap());
    all
}

fn on_each_row(device: &Device, compare: impl Fn(&[Tensor], &[Tensor])) {
    for_each_case(&[Round::Small, Round::Empty], |row, case, _| {
        // Those rows choose their own devices.
        if !row.name.starts_with("device_") {
            // A generator that a row makes for itself draws in main memory, unless a scope says otherwise.
            let scope = row.uses_state.then(|| device.scope());
            let got = all_results(case, device);
            drop(scope);
            assert!(case.inputs.is_empty() || got.iter().all(|y| y.device() == *device), "a result is elsewhere");
            compare(&got, &all_results(case, &Device::cpu(0)));
        }
    });
}

#[test]
fn a_parallel_device_agrees_with_main_memory() {
    let group = ReplicaGroup::parallel(&[Device::cpu(0), Device::cpu(1)]).unwrap();
    on_each_row(group.device(), |got, want| assert_close(got, want, 1e-12));
}

#[test]
fn a_meta_device_needs_no_values() {
    let device = Device::register("META:0", MetaDevice::new()).unwrap();
    on_each_row(&device, |got, want| assert!(got.iter().map(Tensor::spec).eq(want.iter().map(Tensor::spec))));
}

#[test]
fn a_device_that_takes_only_programs_agrees_with_main_memory() {
    on_each_row(&ProgramDevice::new().register(), |got, want| assert_close(got, want, 1e-9));
}
