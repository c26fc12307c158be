//! A `PJRT_LoadedExecutable`: compiling or loading one, and launching it.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::{Handle, with};
use super::buffer::Buffer;
use super::compile_options::{self, Placement};
use super::compiled::{Compiled, mlir};
use super::runtime::{Raw, Runtime};
use crate::error::Result;

pub(super) struct Loaded {
    raw: Raw,
    runtime: Arc<Runtime>,
    output_count: usize,
}

/// One run of an executable.
pub(super) struct Launch<'a> {
    /// For a portable executable, the place of the device among its client's.
    pub(super) device: Option<usize>,
    /// A list for each replica, all of one length.
    pub(super) arguments: &'a [&'a [&'a Buffer]],
    /// The arguments that stay intact, although the program lets an output take their memory.
    pub(super) kept: &'a [i64],
    /// Whether to wait for the end, and so learn of a failure now.
    pub(super) wait: bool,
}

impl Loaded {
    /// From the cache if it is there, or else compiled. `text` is a module whose `main` has `output_count` results.
    pub(super) fn new(runtime: &Arc<Runtime>, text: &str, output_count: usize, placement: Placement) -> Result<Self> {
        let (api, client, options) = (runtime.api, runtime.client.0, compile_options::encoded(placement));
        let own = |raw| {
            runtime.counts.executables.fetch_add(1, Relaxed);
            Self { raw: Raw(raw), runtime: runtime.clone(), output_count }
        };
        let entry = runtime.cache.as_ref().map(|cache| cache.entry(text, &options));
        if let Some(bytes) = entry.as_ref().and_then(|entry| entry.read()) {
            let (serialized_executable, serialized_executable_size) = (bytes.as_ptr(), bytes.len());
            let load =
                with!(Executable_DeserializeAndLoad { client, serialized_executable, serialized_executable_size });
            // SAFETY: the bytes outlive the call, and their checksum and key show that this plug-in wrote them.
            if let Ok(got) = unsafe { api.call(load) } {
                runtime.counts.cache_hits.fetch_add(1, Relaxed);
                return Ok(own(got.loaded_executable));
            }
        }

        let (program, compile_options, compile_options_size) = (mlir(text), options.as_ptr(), options.len());
        let compile =
            with!(Client_Compile { client, program: &raw const program, compile_options, compile_options_size });
        // SAFETY: the text and the options outlive the call.
        let loaded = own(unsafe { api.call(compile) }?.executable);
        runtime.counts.compilations.fetch_add(1, Relaxed);
        // A full disk, or a plug-in that cannot serialise, only means compiling again next time.
        if let Some(entry) = entry
            && let Ok(bytes) = loaded.compiled().and_then(|compiled| compiled.serialize())
        {
            let _ = entry.write(&bytes);
        }
        Ok(loaded)
    }

    pub(super) fn compiled(&self) -> Result<Compiled> {
        // SAFETY: it is alive.
        unsafe { Compiled::of_loaded(self.runtime.api, self.raw.0) }
    }

    /// Returns the outputs of each replica, one replica after another.
    pub(super) fn launch(&self, launch: Launch) -> Result<Vec<Buffer>> {
        let (runtime, replicas, num_args) = (&self.runtime, launch.arguments.len(), launch.arguments[0].len());
        let arguments: Vec<Handle> = launch.arguments.iter().copied().flatten().map(|it| it.as_raw()).collect();
        let mut outputs: Vec<Handle> = vec![null_mut(); replicas * self.output_count];
        let mut events: Vec<Handle> = vec![null_mut(); if launch.wait { replicas } else { 0 }];
        let (first_argument, first_output) = (arguments.as_ptr(), outputs.as_mut_ptr());
        let argument_lists: Vec<_> = (0..replicas).map(|at| first_argument.wrapping_add(at * num_args)).collect();
        let output_lists: Vec<_> = (0..replicas).map(|at| first_output.wrapping_add(at * self.output_count)).collect();
        let mut options = with!(ExecuteOptions {
            non_donatable_input_indices: launch.kept.as_ptr(),
            num_non_donatable_input_indices: launch.kept.len(),
        });
        // SAFETY: the buffers are alive, there is room for every output and event, and those become ours.
        unsafe {
            runtime.api.call(with!(LoadedExecutable_Execute {
                executable: self.raw.0,
                options: &raw mut options,
                argument_lists: argument_lists.as_ptr(),
                num_devices: replicas,
                num_args,
                output_lists: output_lists.as_ptr(),
                device_complete_events: if launch.wait { events.as_mut_ptr() } else { null_mut() },
                execute_device: launch.device.map_or(null_mut(), |device| runtime.devices[device].handle.0),
            }))?;
            runtime.counts.executions.fetch_add(1, Relaxed);
            let outputs = outputs.into_iter().map(|raw| Buffer::owning(runtime, raw)).collect();
            // Every event is finished, even after one has failed.
            let outcomes: Vec<_> = events.into_iter().map(|event| runtime.finish(event)).collect();
            outcomes.into_iter().collect::<Result<()>>().map(|()| outputs)
        }
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: it is ours. The plug-in keeps what runs that are still under way need.
        let destroyed = unsafe { self.runtime.api.call(with!(LoadedExecutable_Destroy { executable: self.raw.0 })) };
        self.runtime.counts.executables.fetch_sub(destroyed.is_ok().into(), Relaxed);
    }
}
