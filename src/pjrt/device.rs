//! One device of a client, as a `CustomDevice`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;

use super::buffer::Buffer;
use super::compile_options::Placement;
use super::loaded::{Launch, Loaded};
use super::runtime::Runtime;
use super::stablehlo;
use crate::device::{CustomDevice, DeviceCall, Executable, Operation, Program, ProgramCall, lock};
use crate::error::Result;
use crate::tensor::{Spec, Tensor};

type GroupAndSpec = (Vec<i64>, Spec);

/// With this many times the memory that a run needs free, we trust that it is not all in small pieces.
const AMPLE: u64 = 4;

pub(super) struct PjrtDevice {
    runtime: Arc<Runtime>,
    /// Its place among the client's devices.
    index: usize,
    /// The sums over groups whose first device this is, by the devices' ids and the spec.
    sums: Mutex<HashMap<GroupAndSpec, Arc<Loaded>>>,
}

impl PjrtDevice {
    pub(super) fn new(runtime: Arc<Runtime>, index: usize) -> Self {
        Self { runtime, index, sums: Mutex::default() }
    }

    fn sum_over(&self, ids: Vec<i64>, spec: &Spec) -> Result<Arc<Loaded>> {
        let (key, mut sums) = ((ids, spec.clone()), lock(&self.sums));
        if let Some(sum) = sums.get(&key) {
            return Ok(sum.clone());
        }
        let text = stablehlo::all_reduce(spec, key.0.len());
        let sum = Arc::new(Loaded::new(&self.runtime, &text, 1, Placement::Replicas(&key.0))?);
        sums.insert(key, sum.clone());
        Ok(sum)
    }
}

impl CustomDevice for PjrtDevice {
    type Buffer = Buffer;

    fn copy_in(&self, tensor: &Tensor) -> Result<Buffer> {
        Buffer::from_host(&self.runtime, self.index, tensor)
    }

    fn copy_out(&self, buffer: &Buffer, spec: &Spec) -> Result<Tensor> {
        buffer.to_host(spec)
    }

    fn execute(&self, call: &DeviceCall<Buffer>) -> Result<Vec<Buffer>> {
        lock(&self.runtime.host_ops).insert(call.op().name());
        call.run_on_cpu(self)
    }

    fn copy_from(&self, peer: &Self, buffer: &Buffer, _: &Spec) -> Result<Option<Buffer>> {
        Arc::ptr_eq(&self.runtime, &peer.runtime).then(|| buffer.to_device(self.index)).transpose()
    }

    fn all_reduce(devices: &[&Self], buffers: &[&Buffer], spec: &Spec) -> Result<Option<Vec<Buffer>>> {
        let runtime = &devices[0].runtime;
        if !devices.iter().all(|device| Arc::ptr_eq(&device.runtime, runtime)) {
            return Ok(None);
        }
        let sum = devices[0].sum_over(devices.iter().map(|device| runtime.devices[device.index].id).collect(), spec)?;
        // XLA ends the process if a replica fails to join a collective in time, so all must be ready first.
        buffers.iter().try_for_each(|buffer| buffer.wait())?;
        let arguments: Vec<_> = buffers.iter().map(std::slice::from_ref).collect();
        let _launching = lock(&runtime.launching);
        sum.launch(Launch { device: None, arguments: &arguments, kept: &[], wait: true }).map(Some)
    }

    fn compiles(&self) -> bool {
        true
    }

    fn lowers(&self, operation: &Operation, _: &[&Spec], _: &[Spec]) -> bool {
        stablehlo::lowers(operation)
    }

    fn compile(&self, program: &Program) -> Result<Box<dyn Executable<Buffer>>> {
        let text = stablehlo::module(program, self.runtime.tf32)?;
        let loaded = Loaded::new(&self.runtime, &text, program.outputs().len(), Placement::Portable)?;
        let donors: Vec<_> = program.donations().iter().map(|&(parameter, _)| parameter).collect();
        let is_measurable = !donors.is_empty() && self.runtime.memory(self.index).is_some();
        let working_bytes = is_measurable.then(|| loaded.compiled()?.working_bytes()).and_then(Result::ok);
        let (runtime, has_run) = (self.runtime.clone(), AtomicBool::new(false));
        Ok(Box::new(PjrtExecutable { loaded, runtime, device: self.index, donors, working_bytes, has_run }))
    }
}

struct PjrtExecutable {
    loaded: Loaded,
    runtime: Arc<Runtime>,
    device: usize,
    /// The parameters whose memory an output may take.
    donors: Vec<usize>,
    /// What a run needs beyond its arguments, on a device that tells how much is free.
    working_bytes: Option<u64>,
    has_run: AtomicBool,
}

impl PjrtExecutable {
    /// A plug-in may take a donated buffer and only then run out of memory, which would lose the weights. So nothing is
    /// donated until the run is known to fit.
    fn is_known_to_fit(&self, has_run: bool) -> Result<bool> {
        let Some(needed) = self.working_bytes else { return Ok(has_run) };
        let is_ample = |(used, limit): (u64, u64)| limit.saturating_sub(used) / AMPLE >= needed;
        if !(has_run && self.runtime.memory(self.device).is_some_and(is_ample)) {
            drop(Buffer::reserve(&self.runtime, self.device, needed)?);
        }
        Ok(true)
    }
}

impl Executable<Buffer> for PjrtExecutable {
    fn run(&self, call: &ProgramCall<Buffer>) -> Result<Vec<Buffer>> {
        let (arguments, has_run) = (call.arguments(), self.has_run.load(Relaxed));
        let is_spare = |at: usize| call.is_donated(at) && !arguments[at].is_borrowed();
        let donates = self.donors.iter().any(|&at| is_spare(at)) && self.is_known_to_fit(has_run)?;
        let kept: Vec<_> = self.donors.iter().filter(|&&at| !(donates && is_spare(at))).map(|&at| at as i64).collect();
        // Waiting once is cheap beside compiling, and a program that cannot run then fails at its own line.
        let launch = Launch { device: Some(self.device), arguments: &[arguments], kept: &kept, wait: !has_run };
        let outputs = self.loaded.launch(launch)?;
        self.has_run.store(true, Relaxed);
        self.runtime.counts.donations.fetch_add(self.donors.len() - kept.len(), Relaxed);
        Ok(outputs)
    }
}
