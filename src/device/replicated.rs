//! A program on a parallel device: each component compiles it, and runs it on its own part of each tensor.

use std::sync::Arc;

use super::buffers::any_buffer_of;
use super::executable::{AnyExecutable, Executable, ProgramCall};
use super::{Device, Program};
use crate::error::Result;
use crate::tensor::{Spec, Tensor};

pub(super) struct Replicated {
    /// Each executable is dropped before its device.
    components: Vec<(Arc<dyn AnyExecutable>, Device)>,
    outputs: Vec<Spec>,
}

impl Replicated {
    pub(super) fn new(program: &Program, components: &[Device]) -> Result<Self> {
        let compiled = |device: &Device| Ok((device.executable(program, &mut false)?, device.clone()));
        let outputs = program.outputs().iter().map(|&output| program.spec(output).clone()).collect();
        Ok(Self { components: components.iter().map(compiled).collect::<Result<_>>()?, outputs })
    }
}

/// A run need only be started, so the components work side by side without a thread for each. Nothing is donated: if
/// one component failed, those before it would already have given up their buffers.
impl Executable<Vec<Tensor>> for Replicated {
    fn run(&self, call: &ProgramCall<Vec<Tensor>>) -> Result<Vec<Vec<Tensor>>> {
        let mut outputs = vec![Vec::with_capacity(self.components.len()); self.outputs.len()];
        for (at, (executable, device)) in self.components.iter().enumerate() {
            let arguments: Vec<_> = call.arguments().iter().map(|parts| any_buffer_of(&parts[at])).collect();
            let parts =
                executable.run(&arguments, &[]).and_then(|buffers| device.wrap_all(buffers, self.outputs.iter()));
            let parts = parts.map_err(|error| error.context(format_args!("component {at}")))?;
            outputs.iter_mut().zip(parts).for_each(|(output, part)| output.push(part));
        }
        Ok(outputs)
    }
}
