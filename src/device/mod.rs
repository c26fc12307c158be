//! Devices beyond the CPU, kernels that others write, and groups of replicas. `docs/devices.md` is the guide.
//!
//! ```
//! use gradtape::device::{Device, MetaDevice};
//! use gradtape::prelude::*;
//!
//! let meta = MetaDevice::new();
//! let device = Device::register("META:0", meta.clone())?;
//! let _scope = device.scope();
//! let huge = Tensor::zeros([1 << 20, 1 << 18], DType::F32).exp();
//! assert_eq!((huge.device(), meta.bytes()), (device, 1 << 40));
//! # Ok::<(), gradtape::Error>(())
//! ```

mod buffers;
pub(crate) mod collectives;
pub(crate) mod compiled;
mod custom;
mod dispatch;
mod executable;
mod guarded;
pub(crate) mod loaded;
mod logging;
mod meta;
#[cfg(feature = "mpi")]
mod mpi;
mod name;
pub(crate) mod parallel;
pub(crate) mod placement;
mod plug_in;
mod program;
mod recent;
mod registry;
mod replicated;
pub(crate) mod routine;

#[cfg(feature = "pjrt")]
pub(crate) use buffers::buffer_of;
pub(crate) use buffers::owns_its_buffer;
pub use collectives::ReplicaGroup;
pub use custom::{CustomDevice, DeviceCall};
pub use executable::{Executable, ProgramCall};
pub use logging::LoggingDevice;
pub use meta::MetaDevice;
pub use placement::DeviceScope;
pub use plug_in::register_kernel;
pub use program::{Instruction, Operation, Program, Register};
pub use registry::Device;

pub use crate::ops::shard::{Shard, Tally};

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(all(doctest, feature = "train"))]
#[doc = include_str!("../../docs/devices.md")]
struct Guide;

/// Nothing here leaves its data half changed, so a panic elsewhere does not spoil it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
