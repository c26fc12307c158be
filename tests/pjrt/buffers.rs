//! Tensors on a device: their copies, their raw buffers, and their end.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gradtape::device::Device;
use gradtape::pjrt::Client;
use gradtape::prelude::*;

use crate::header::abi::{self, Arguments};
use crate::numerics::DTYPES;
use crate::{options, plugin, start};

#[test]
fn every_dtype_and_layout_goes_there_and_back() {
    let (client, device) = start(&options("copies"));
    for dtype in DTYPES {
        let x = Tensor::arange(0, 60, 1, DType::I64).reshape([3, 4, 5]).cast(dtype);
        let views = [x.permute([2, 0, 1]).flip(1), x.at((0, 1, 2)), x.narrow(1, 0, 0), x.at(0).broadcast_to([2, 4, 5])];
        for x in views.into_iter().chain([x]) {
            let there = x.to_device(&device);
            client.wait(&there).unwrap();
            assert_eq!((there.device(), there.to_device(&Device::cpu(0))), (device.clone(), x));
        }
    }
}

#[test]
fn results_stay_on_the_device_and_are_destroyed_once() {
    let (client, device) = start(&options("counted"));
    let x = Rng::new(0).normal([50, 50], DType::F32).to_device(&device);
    let work = || grad(&x, |x| x.matmul(x).tanh().sum(..)).unwrap();
    drop(work());
    let before = client.statistics();
    let results: Vec<_> = (0..20).map(|_| work()).collect();
    assert_eq!(client.statistics().buffers, before.buffers + 20);
    drop(results);
    let after = client.statistics();
    assert_eq!((after.buffers, after.events, after.executables), (before.buffers, 0, before.executables));
    assert_eq!((after.compilations, after.cache_hits), (before.compilations, before.cache_hits));
    assert_eq!((after.bytes_copied_in, after.bytes_copied_out), (before.bytes_copied_in, 0));
}

/// What other code would do: a new buffer of three f32s, through the plug-in's own table.
fn foreign_buffer(client: &Client, values: &[f32; 3]) -> *mut c_void {
    let listed = call(abi::Client_AddressableDevices { client: client.as_raw(), ..Default::default() });
    let made = call(abi::Client_BufferFromHostBuffer {
        client: client.as_raw(),
        data: values.as_ptr().cast(),
        r#type: 11,
        dims: &3,
        num_dims: 1,
        // SAFETY: a client has a device.
        device: unsafe { *listed.addressable_devices },
        ..Default::default()
    });
    call(abi::Event_Destroy { event: made.done_with_host_buffer, ..Default::default() });
    made.buffer
}

fn call<A: Arguments>(mut arguments: A) -> A {
    // SAFETY: the functions follow the table's start, and each caller gives live handles.
    let error = unsafe {
        let function = *plugin().as_raw().cast::<abi::Api>().add(1).cast::<abi::Function>().add(A::SLOT);
        function((&raw mut arguments).cast())
    };
    assert!(error.is_null(), "{}", A::NAME);
    arguments
}

#[test]
fn a_tensor_takes_over_a_raw_buffer() {
    let (client, device) = start(&options("taken"));
    let raw = foreign_buffer(&client, &[1.0, 2.0, 3.0]);
    // SAFETY: it is new, and of this client.
    let x = unsafe { client.tensor_from_raw(raw) }.unwrap();
    assert_eq!((x.device(), client.raw_buffer(&x).unwrap(), client.statistics().buffers), (device, raw, 1));
    assert_eq!((&x * &x).to_vec::<f32>(), [1.0, 4.0, 9.0]);
    drop(x);
    assert_eq!(client.statistics().buffers, 0);
    assert_eq!(client.raw_buffer(&Tensor::new(1.0)).unwrap_err().code(), Code::InvalidArgument);
    // SAFETY: null is refused.
    assert!(unsafe { client.tensor_from_raw(std::ptr::null_mut()) }.is_err());
}

#[test]
fn a_shared_buffer_is_released_once_and_never_donated() {
    let (client, _) = start(&options("shared"));
    let (raw, releases) = (foreign_buffer(&client, &[1.0, 2.0, 3.0]), Arc::new(AtomicUsize::new(0)));
    let share = || {
        let releases = releases.clone();
        // SAFETY: the buffer outlives the tensor.
        unsafe { client.tensor_sharing_raw(raw, move || _ = releases.fetch_add(1, Relaxed)) }.unwrap()
    };
    let w = Variable::new(share());
    let double = function(|[]| w.assign(w.read() * 2.0));
    for round in 1..=3 {
        double.call([]).unwrap();
        assert_eq!((w.read().to_vec::<f32>(), releases.load(Relaxed)), (vec![2.0, 4.0, 6.0], round));
        w.assign(share());
    }
    drop((double, releases));
    drop(w);
    call(abi::Buffer_Destroy { buffer: raw, ..Default::default() });
}

#[test]
fn two_devices_copy_and_add_without_the_host() {
    let (client, _) = start(&options("pair"));
    // Not in the client's order, and not from its first.
    let devices = [client.devices()[2].clone(), client.devices()[1].clone()];
    let group = gradtape::device::ReplicaGroup::parallel(&devices).unwrap();
    for dtype in [DType::F32, DType::BF16, DType::I64] {
        let parts = [1, 100].map(|first| Tensor::arange(first, first + 40, 1, DType::I64).cast(dtype));
        let packed = group.pack(&parts.each_ref().map(|part| part.to_device(&client.devices()[0]))).unwrap();
        let before = client.statistics();
        let sums = group.unpack(&group.all_reduce(&packed).unwrap()).unwrap();
        let after = client.statistics();
        assert_eq!((after.bytes_copied_in, after.bytes_copied_out), (before.bytes_copied_in, before.bytes_copied_out));
        for (sum, device) in sums.iter().zip(&devices) {
            assert_eq!((&sum.device(), sum.to_device(&Device::cpu(0))), (device, &parts[0] + &parts[1]));
        }
    }
}
