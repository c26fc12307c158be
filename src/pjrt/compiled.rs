//! A `PJRT_Executable`: a compiled program, apart from any device.

use super::abi::{self, Handle, with};
use super::api::{Api, lent};
use super::compile_options::{self, Placement};
use super::options::Options;
use super::plugin::Plugin;
use super::stablehlo::stablehlo;
use crate::device::Program;
use crate::error::Result;

pub(super) struct Compiled {
    api: Api,
    raw: Handle,
}

/// StableHLO text as a `PJRT_Program`, which points into it.
pub(super) fn mlir(text: &str) -> abi::Program {
    const FORMAT: &str = "mlir";
    with!(Program { code: text.as_ptr(), code_size: text.len(), format: FORMAT.as_ptr(), format_size: FORMAT.len() })
}

impl Compiled {
    /// # Safety
    /// `loaded_executable` is alive, and of this plug-in.
    pub(super) unsafe fn of_loaded(api: Api, loaded_executable: Handle) -> Result<Self> {
        // SAFETY: the caller vouches for it, and the result is ours.
        let got = unsafe { api.call(with!(LoadedExecutable_GetExecutable { loaded_executable })) }?;
        Ok(Self { api, raw: got.executable })
    }

    pub(super) fn serialize(&self) -> Result<Vec<u8>> {
        // SAFETY: the bytes are copied before their owner is deleted.
        unsafe {
            let got = self.api.call(with!(Executable_Serialize { executable: self.raw }))?;
            let bytes = lent(got.serialized_bytes, got.serialized_bytes_size).to_vec();
            if let Some(delete) = got.serialized_executable_deleter {
                delete(got.serialized_executable);
            }
            Ok(bytes)
        }
    }

    /// The memory that a run takes beyond its arguments', if they are donated.
    pub(super) fn working_bytes(&self) -> Result<u64> {
        // SAFETY: the executable is alive.
        let got = unsafe { self.api.call(with!(Executable_GetCompiledMemoryStats { executable: self.raw })) }?;
        Ok((got.temp_size_in_bytes + got.output_size_in_bytes - got.alias_size_in_bytes).max(0) as u64)
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        let _ = unsafe { self.api.call(with!(Executable_Destroy { executable: self.raw })) };
    }
}

impl Plugin {
    /// Compiles a program for hardware that this machine need not have, and returns the serialised executable.
    ///
    /// `topology` and the [named options](Options::set) describe the hardware to the plug-in. `docs/accelerators.md`
    /// has those of an H100.
    ///
    /// # Errors
    /// Those of [`stablehlo`], and the plug-in's if it does not know the hardware or cannot compile the program.
    pub fn compile_for(&self, topology: &str, options: &Options, program: &Program) -> Result<Vec<u8>> {
        let (api, text, named) = (self.api, stablehlo(program, options)?, options.named_values());
        let (program, compile_options) = (mlir(&text), compile_options::encoded(Placement::Replicas(&[0])));
        // SAFETY: all that is pointed to outlives the calls, and the topology is destroyed after the executable.
        unsafe {
            let created = api.call(with!(TopologyDescription_Create {
                topology_name: topology.as_ptr(),
                topology_name_size: topology.len(),
                create_options: named.as_ptr(),
                num_options: named.len(),
            }))?;
            let compiled = api.call(with!(Compile {
                topology: created.topology,
                program: &raw const program,
                compile_options: compile_options.as_ptr(),
                compile_options_size: compile_options.len(),
            }));
            let bytes = compiled.and_then(|got| Compiled { api, raw: got.executable }.serialize());
            api.call(with!(TopologyDescription_Destroy { topology: created.topology }))?;
            bytes
        }
    }
}
