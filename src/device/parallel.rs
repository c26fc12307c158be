//! The parallel device: each tensor has a component on each of several devices, and each op runs on all at once.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use super::buffers::buffer_of;
use super::custom::Request;
use super::replicated::Replicated;
use super::{CustomDevice, Device, DeviceCall, Executable, Operation, Program};
use crate::eager::autocast::are_alike;
use crate::eager::facts::{AxisMap, Crossing};
use crate::eager::{AttrType, Attrs, Call, Op, attrs, define_ops};
use crate::error::{Code, Result, ensure, error};
use crate::kernels::threads::{thread_count, with_thread_count};
use crate::tensor::{Spec, Tensor};

const DEVICE: &[(&str, AttrType)] = &[("device", AttrType::Object)];

define_ops!(
    pub(crate) static PACK: Op = Op::new("Pack", 1..=usize::MAX, infer_pack, pack)
        .with_attrs(DEVICE)
        .portable()
        .with_axes(AxisMap::Leading(0))
        .crossing_devices(Crossing::To("device"))
        .on_host();

    pub(crate) static UNPACK: Op = Op::new("Unpack", 1..=1, infer_unpack, unpack)
        .with_attrs(DEVICE)
        .portable()
        .with_axes(AxisMap::Leading(0))
        .crossing_devices(Crossing::ToComponentsOf("device"))
        .on_host();
);

/// A component may wait on hardware, so each has a thread of its own, not a turn in the kernels' pool. The caller
/// serves the first.
struct Parallel {
    components: Vec<Device>,
    workers: Vec<Sender<Job>>,
}

struct Job {
    device: Device,
    request: Request,
    threads: usize,
    reply: Sender<Result<Vec<Tensor>>>,
}

impl Job {
    fn run(self) {
        let Self { device, request, threads, reply } = self;
        let outputs = match request.signals.cancelled.load(Relaxed) {
            true => Err(error!(Cancelled, "another component failed")),
            false => with_thread_count(threads, || device.run(&request)),
        };
        if outputs.is_err() {
            request.signals.cancelled.store(true, Relaxed);
        }
        // Once the caller has its answer, this thread must keep nothing alive.
        drop((request, device));
        let _ = reply.send(outputs);
    }
}

impl Device {
    pub(super) fn parallel(components: &[Self]) -> Result<Self> {
        ensure!(!components.is_empty(), "a parallel device needs at least one component");
        for (at, component) in components.iter().enumerate() {
            ensure!(!components[..at].contains(component), "{component} is given twice");
            ensure!(component.components().is_none(), "{component} is parallel itself, so it cannot be a component");
        }
        let spawn = |component: &Self| {
            let (worker, jobs) = channel();
            thread::Builder::new().name(component.0.name.short()).spawn(|| jobs.into_iter().for_each(Job::run))?;
            Ok(worker)
        };
        let workers = components[1..].iter().map(spawn).collect::<Result<_>>()?;
        Ok(Self::register_next("PARALLEL", Parallel { components: components.to_vec(), workers }))
    }

    /// The devices of a parallel device.
    pub(crate) fn components(&self) -> Option<&[Self]> {
        self.driver::<Parallel>().map(|parallel| &*parallel.components)
    }

    #[track_caller]
    pub(crate) fn pack(&self, components: &[impl AsRef<Tensor>]) -> Result<Tensor> {
        let attrs = attrs!(device = Arc::new(self.clone()));
        let specs: Vec<_> = components.iter().map(|x| x.as_ref().spec()).collect();
        infer_pack(&specs, &attrs).map_err(|error| error.context("Pack"))?;
        let mut placed = Vec::new();
        for (component, device) in components.iter().zip(components_in(&attrs)?) {
            placed.push(component.as_ref().try_to_device(device)?);
        }
        Ok(PACK.run(&placed.iter().collect::<Vec<_>>(), &attrs)?.remove(0))
    }

    #[track_caller]
    pub(crate) fn unpack(&self, tensor: &Tensor) -> Result<Vec<Tensor>> {
        UNPACK.run(&[&tensor.try_to_device(self)?], &attrs!(device = Arc::new(self.clone())))
    }
}

impl CustomDevice for Parallel {
    /// A tensor on each component.
    type Buffer = Vec<Tensor>;

    fn copy_in(&self, tensor: &Tensor) -> Result<Vec<Tensor>> {
        self.components.iter().map(|device| device.import(tensor)).collect()
    }

    fn copy_out(&self, buffer: &Vec<Tensor>, _: &Spec) -> Result<Tensor> {
        let first = buffer[0].fetched()?;
        for (at, other) in buffer.iter().enumerate().skip(1) {
            if first.row_major()?.as_bytes() != other.fetched()?.row_major()?.as_bytes() {
                return Err(error!(FailedPrecondition, "components 0 and {at} differ: `unpack` or reduce the tensor"));
            }
        }
        Ok(first.alias())
    }

    fn execute(&self, call: &DeviceCall<Vec<Tensor>>) -> Result<Vec<Vec<Tensor>>> {
        let threads = (thread_count() / self.components.len()).max(1);
        let mut replies = Vec::new();
        for (at, device) in self.components.iter().enumerate().rev() {
            let inputs = call.inputs().map(|(buffer, _)| buffer[at].clone()).collect();
            let (request, (reply, replied)) = (Request { inputs, ..call.request.clone() }, channel());
            let job = Job { device: device.clone(), request, threads, reply };
            match at.checked_sub(1) {
                Some(worker) => drop(self.workers[worker].send(job)),
                None => job.run(),
            }
            replies.push(replied);
        }

        let lost = || Err(error!(Unavailable, "its thread has ended"));
        let (mut outputs, mut failures) = (vec![Vec::new(); call.output_specs().len()], Vec::new());
        for (at, replied) in replies.iter().rev().enumerate() {
            match replied.recv().unwrap_or_else(|_| lost()) {
                Ok(parts) => outputs.iter_mut().zip(parts).for_each(|(output, part)| output.push(part)),
                Err(error) => failures.push(error.context(format_args!("component {at}"))),
            }
        }
        // The cause, rather than a cancellation that followed from it.
        failures.into_iter().min_by_key(|error| error.code() == Code::Cancelled).map_or(Ok(outputs), Err)
    }

    fn compiles(&self) -> bool {
        self.components.iter().all(Device::compiles)
    }

    fn lowers(&self, operation: &Operation, operands: &[&Spec], results: &[Spec]) -> bool {
        self.components.iter().all(|device| device.0.driver.takes_operation(operation, operands, results))
    }

    fn compile(&self, program: &Program) -> Result<Box<dyn Executable<Vec<Tensor>>>> {
        Ok(Box::new(Replicated::new(program, &self.components)?))
    }

    fn summarize(&self, buffer: &Vec<Tensor>, _: &Spec) -> Option<String> {
        let parts = self.components.iter().zip(buffer).map(|(on, x)| format!("{}: {x}", on.0.name.short()));
        Some(format!("{{{}}}", parts.collect::<Vec<_>>().join(", ")))
    }
}

fn components_in(attrs: &Attrs) -> Result<&[Device]> {
    let device = Device::in_attrs(attrs, "device")?;
    device.components().ok_or_else(|| error!(InvalidArgument, "{device} is not a parallel device"))
}

fn infer_pack(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let devices = components_in(attrs)?;
    ensure!(inputs.len() == devices.len(), "there are {} components for {} devices", inputs.len(), devices.len());
    if inputs.iter().any(|spec| spec.shape() != inputs[0].shape() || !are_alike(spec.dtype(), inputs[0].dtype())) {
        let each = inputs.iter().zip(devices).enumerate();
        let each: Vec<_> = each.map(|(at, (spec, on))| format!("{at}, for {}, is {spec}", on.0.name.short())).collect();
        return Err(error!(InvalidArgument, "the components must be alike, but component {}", each.join("; ")));
    }
    Ok(vec![inputs[0].clone()])
}

fn pack(call: &mut Call) -> Result<Vec<Tensor>> {
    let components = components_in(call.attrs)?.iter().zip(call.inputs()).map(|(device, x)| device.import(x));
    let components = components.collect::<Result<Vec<_>>>()?;
    Ok(vec![Device::in_attrs(call.attrs, "device")?.wrap(Box::new(components), &call.outputs[0])?])
}

fn infer_unpack(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    Ok(vec![inputs[0].clone(); components_in(attrs)?.len()])
}

fn unpack(call: &mut Call) -> Result<Vec<Tensor>> {
    Ok(components_of(&Device::in_attrs(call.attrs, "device")?.import(call.input(0))?))
}

/// A tensor's components, unseen by observers. One that is not on a parallel device is its own only component.
pub(crate) fn components_of(tensor: &Tensor) -> Vec<Tensor> {
    let packed = tensor.device().components().and_then(|_| buffer_of::<Vec<Tensor>>(tensor).ok());
    packed.cloned().unwrap_or_else(|| vec![tensor.clone()])
}

/// The values of a parallel tensor of which some components can no longer be read, if the others agree.
pub(super) fn surviving(tensor: &Tensor) -> Option<Tensor> {
    let components = components_of(tensor);
    let read = |component: &Tensor| Some(component.fetched().ok()?.row_major().ok()?.into_owned());
    let alive: Vec<_> = components.iter().filter_map(read).collect();
    let first = alive.first().filter(|_| alive.len() < components.len())?;
    alive.iter().all(|other| other.as_bytes() == first.as_bytes()).then(|| first.clone())
}
