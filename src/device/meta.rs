//! A device with shapes and no values, which counts what a computation would cost.

use std::sync::{Arc, Mutex};

use super::{CustomDevice, DeviceCall, lock};
use crate::eager::facts::CallSpec;
use crate::error::{Result, error};
use crate::tensor::{Spec, Tensor};

/// Sizes a model without running it: its tensors have a shape and a dtype, but no values and no memory. Clones share
/// their counts, so keep one when you register it. The [module's example](super) shows how.
///
/// Bytes are those of dense tensors. Views take none, variables change in place, and a kernel's scratch space and its
/// reuse of an input's memory are not counted. A product, convolution or attention counts two FLOPs for each
/// multiply-add, masked or not; views and copies count none; any other op counts one for each element of its largest
/// input or output.
#[derive(Clone, Debug, Default)]
pub struct MetaDevice {
    counts: Arc<Mutex<Counts>>,
}

/// Wide enough that no sum of tensors overflows.
#[derive(Debug, Default)]
struct Counts {
    bytes: u128,
    peak_bytes: u128,
    flops: u128,
}

impl MetaDevice {
    /// A device that has counted nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The memory that its tensors would take now.
    pub fn bytes(&self) -> u128 {
        lock(&self.counts).bytes
    }

    /// The most that they would have taken at once.
    pub fn peak_bytes(&self) -> u128 {
        lock(&self.counts).peak_bytes
    }

    /// The floating-point operations so far.
    pub fn flops(&self) -> u128 {
        lock(&self.counts).flops
    }

    /// Starts the FLOPs again from zero, and the peak from the memory that is in use.
    pub fn reset(&self) {
        let mut counts = lock(&self.counts);
        (counts.flops, counts.peak_bytes) = (0, counts.bytes);
    }

    fn allocate(&self, spec: &Spec) -> MetaBuffer {
        let (bytes, mut counts) = ((spec.numel() * spec.dtype().size()) as u128, lock(&self.counts));
        counts.bytes += bytes;
        counts.peak_bytes = counts.peak_bytes.max(counts.bytes);
        MetaBuffer { memory: Arc::new(Memory { bytes, device: self.clone() }), is_contiguous: true }
    }
}

#[derive(Clone)]
pub struct MetaBuffer {
    memory: Arc<Memory>,
    is_contiguous: bool,
}

struct Memory {
    bytes: u128,
    device: MetaDevice,
}

impl Drop for Memory {
    fn drop(&mut self) {
        lock(&self.device.counts).bytes -= self.bytes;
    }
}

impl CustomDevice for MetaDevice {
    type Buffer = MetaBuffer;

    fn copy_in(&self, tensor: &Tensor) -> Result<MetaBuffer> {
        let is_repeated = tensor.numel() > 1 && tensor.strides().iter().all(|&stride| stride == 0);
        let stored = if is_repeated { &Spec::scalar(tensor.dtype()) } else { tensor.spec() };
        Ok(MetaBuffer { is_contiguous: !is_repeated, ..self.allocate(stored) })
    }

    fn copy_out(&self, _: &MetaBuffer, spec: &Spec) -> Result<Tensor> {
        Err(error!(FailedPrecondition, "this {spec} has no values, since a meta device computes only shapes"))
    }

    fn execute(&self, call: &DeviceCall<MetaBuffer>) -> Result<Vec<MetaBuffer>> {
        let (specs, facts) = (call.output_specs(), &call.op().facts);
        let inputs: Vec<_> = call.inputs().map(|(_, spec)| spec).collect();
        let call_spec = CallSpec { inputs: &inputs, outputs: specs, attrs: call.attrs() };
        let first = call.inputs().next().filter(|_| !specs.is_empty());
        if let Some(is_contiguous) = first.and_then(|(first, _)| facts.view.layout(&call_spec, first.is_contiguous)) {
            return Ok(vec![MetaBuffer { memory: call.input(0).memory.clone(), is_contiguous }; specs.len()]);
        }
        lock(&self.counts).flops += (facts.flops)(&call_spec);
        let results = specs[..specs.len() - call.variables().len()].iter().map(|spec| self.allocate(spec));
        Ok(results.chain(call.variables().iter().map(|&at| call.input(at).clone())).collect())
    }

    fn summarize(&self, _: &MetaBuffer, spec: &Spec) -> Option<String> {
        Some(format!("<{spec} with no values>"))
    }
}
