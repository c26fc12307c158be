//! Clients, and the list of those that exist.

use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::buffer::Buffer;
use super::device::PjrtDevice;
use super::locate::{Known, VARIABLE};
use super::options::Options;
use super::plugin::Plugin;
use super::runtime::Runtime;
use crate::device::{Device, buffer_of, lock};
use crate::error::{Code, Error, Result, ensure, error};
use crate::tensor::Tensor;

/// A plug-in at work, with its devices. There is one for each type of device, and clones are cheap.
///
/// It lasts until it is [reset](Self::reset), and after that for as long as one of its tensors or devices does.
#[derive(Clone)]
pub struct Client {
    runtime: Arc<Runtime>,
    devices: Arc<[Device]>,
}

/// What a [`Client`] holds now, and what it has done since it was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Buffers that it has yet to destroy.
    pub buffers: usize,
    /// Events that it has yet to destroy.
    pub events: usize,
    /// Executables that it has yet to destroy.
    pub executables: usize,
    /// The memory in use on all its devices, if the plug-in keeps count.
    pub bytes_in_use: Option<u64>,
    /// Programs that it compiled.
    pub compilations: usize,
    /// Programs that it found on disk.
    pub cache_hits: usize,
    /// Runs of executables.
    pub executions: usize,
    /// Arguments whose memory an output took.
    pub donations: usize,
    /// Bytes copied from main memory.
    pub bytes_copied_in: usize,
    /// Bytes copied to main memory.
    pub bytes_copied_out: usize,
}

static CLIENTS: Mutex<Vec<Client>> = Mutex::new(Vec::new());

/// The device with a name such as `xla_cpu`, `cuda` or `cuda:1`. If none of that type exists, a client is made for the
/// plug-in that is [so named](Plugin::named), with the default [`Options`].
///
/// # Errors
/// Those of [`Plugin::named`] and [`Client::new`], and `NotFound` if there are not that many devices.
pub fn device(name: &str) -> Result<Device> {
    let mut clients = lock(&CLIENTS);
    match Device::find(name) {
        Err(error) if error.code() == Code::NotFound => {}
        found => return found,
    }
    let device_type = name.split_once(':').map_or(name, |(device_type, _)| device_type);
    if Device::find(device_type).is_err() {
        let client = Client::create(&Plugin::named(device_type)?, &Options::new(), &clients)?;
        let found = client.device_type();
        ensure!(
            client.has_type(device_type),
            "the plug-in in {VARIABLE} has devices of type {found}, not {device_type}"
        );
        clients.push(client);
    }
    Device::find(name)
}

impl Client {
    /// Makes a client, and registers its devices as `TYPE:0`, `TYPE:1` and so on. The type is the platform's name, such
    /// as `CUDA`, or `XLA_CPU` for the CPU.
    ///
    /// # Errors
    /// `AlreadyExists` if there are devices of that type. The plug-in's own, if it refuses an option or finds no
    /// hardware.
    pub fn new(plugin: &Plugin, options: &Options) -> Result<Self> {
        let mut clients = lock(&CLIENTS);
        let client = Self::create(plugin, options, &clients)?;
        clients.push(client.clone());
        Ok(client)
    }

    fn create(plugin: &Plugin, options: &Options, clients: &[Self]) -> Result<Self> {
        // A second client of a GPU would first fight the other for its memory.
        if let Some(expected) = options.device_type.as_deref().or(Known::at(plugin.path()).map(|known| known.name)) {
            check_vacant(expected, clients)?;
        }
        let context = |error: Error| error.context(format_args!("making a client of {}", plugin.path().display()));
        let runtime = Arc::new(Runtime::new(plugin, options).map_err(context)?);
        let platform = if runtime.platform == "cpu" { "xla_cpu" } else { &runtime.platform };
        let device_type = options.device_type.as_deref().unwrap_or(platform);
        check_vacant(device_type, clients)?;
        let register = |at| Device::register(&format!("{device_type}:{at}"), PjrtDevice::new(runtime.clone(), at));
        let devices = (0..runtime.devices.len()).map(register).collect::<Result<_>>()?;
        Ok(Self { runtime, devices })
    }

    /// The client whose devices have this type, in either case.
    ///
    /// # Errors
    /// `NotFound` if none has been made, or it has been reset.
    pub fn get(device_type: &str) -> Result<Self> {
        let clients = lock(&CLIENTS);
        Ok(clients[position(device_type, &clients)?].clone())
    }

    /// Forgets the client whose devices have this type. Its tensors go on working, and it is destroyed with the last of
    /// them and of its devices and clones. Then another can take its place.
    ///
    /// # Errors
    /// As for [`get`](Self::get).
    pub fn reset(device_type: &str) -> Result<()> {
        let mut clients = lock(&CLIENTS);
        let at = position(device_type, &clients)?;
        clients.remove(at);
        Ok(())
    }

    /// Its devices, of which there is at least one.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The type of its devices, in upper case.
    pub fn device_type(&self) -> &str {
        self.devices[0].device_type()
    }

    /// What it holds, and what it has done.
    pub fn statistics(&self) -> Statistics {
        let counts = &self.runtime.counts;
        Statistics {
            buffers: counts.buffers.load(Relaxed),
            events: counts.events.load(Relaxed),
            executables: counts.executables.load(Relaxed),
            bytes_in_use: (0..self.devices.len()).map(|device| Some(self.runtime.memory(device)?.0)).sum(),
            compilations: counts.compilations.load(Relaxed),
            cache_hits: counts.cache_hits.load(Relaxed),
            executions: counts.executions.load(Relaxed),
            donations: counts.donations.load(Relaxed),
            bytes_copied_in: counts.bytes_copied_in.load(Relaxed),
            bytes_copied_out: counts.bytes_copied_out.load(Relaxed),
        }
    }

    /// The names of the ops that it has left to the host so far, in order.
    pub fn host_ops(&self) -> Vec<&'static str> {
        lock(&self.runtime.host_ops).iter().copied().collect()
    }

    /// Waits until one of its tensors has been computed, without copying it.
    ///
    /// # Errors
    /// `InvalidArgument` if the tensor is elsewhere, and the plug-in's own if computing it failed.
    pub fn wait(&self, tensor: &Tensor) -> Result<()> {
        self.buffer(tensor)?.wait()
    }

    /// Its `PJRT_Client`.
    pub fn as_raw(&self) -> *mut c_void {
        self.runtime.client.0
    }

    /// The `PJRT_Buffer` of one of its tensors, which is valid for as long as the tensor or a clone is held. Do not
    /// write to, donate or destroy it.
    ///
    /// # Errors
    /// `InvalidArgument` if the tensor is elsewhere.
    pub fn raw_buffer(&self, tensor: &Tensor) -> Result<*mut c_void> {
        Ok(self.buffer(tensor)?.as_raw())
    }

    /// A tensor that takes over a `PJRT_Buffer`, and destroys it once: when it is done with it, or before an error is
    /// returned.
    ///
    /// # Errors
    /// `Unimplemented` if its elements are of no [`DType`](crate::DType).
    ///
    /// # Safety
    /// `buffer` is a live buffer of [this client](Self::as_raw), which nothing else uses from now on.
    pub unsafe fn tensor_from_raw(&self, buffer: *mut c_void) -> Result<Tensor> {
        ensure!(!buffer.is_null(), "the `PJRT_Buffer` is null");
        // SAFETY: the caller vouches for it.
        self.tensor(unsafe { Buffer::owning(&self.runtime, buffer) })
    }

    /// A tensor that shares a `PJRT_Buffer`, and never donates or destroys it. `release` runs exactly once: when the
    /// tensor is done with the buffer, or before an error is returned.
    ///
    /// # Errors
    /// As for [`tensor_from_raw`](Self::tensor_from_raw).
    ///
    /// # Safety
    /// `buffer` is a buffer of [this client](Self::as_raw), which stays alive and unchanged until `release` runs.
    pub unsafe fn tensor_sharing_raw(
        &self,
        buffer: *mut c_void,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<Tensor> {
        // SAFETY: the caller vouches for it, and a null one is dropped unused.
        let shared = unsafe { Buffer::borrowing(&self.runtime, buffer, Box::new(release)) };
        ensure!(!buffer.is_null(), "the `PJRT_Buffer` is null");
        self.tensor(shared)
    }

    fn tensor(&self, buffer: Buffer) -> Result<Tensor> {
        let (device, spec) = buffer.describe()?;
        self.devices[device].wrap(Box::new(buffer), &spec)
    }

    fn buffer<'a>(&self, tensor: &'a Tensor) -> Result<&'a Buffer> {
        let buffer = buffer_of::<Buffer>(tensor).ok().filter(|buffer| buffer.belongs_to(&self.runtime));
        let (home, wanted) = (|| tensor.device(), self.device_type());
        buffer.ok_or_else(|| error!(InvalidArgument, "the tensor has no buffer of {wanted}: it is on {}", home()))
    }

    fn has_type(&self, device_type: &str) -> bool {
        self.device_type().eq_ignore_ascii_case(device_type)
    }
}

fn position(device_type: &str, clients: &[Client]) -> Result<usize> {
    clients.iter().position(|client| client.has_type(device_type)).ok_or_else(|| {
        let types: Vec<_> = clients.iter().map(Client::device_type).collect();
        error!(NotFound, "no PJRT client has devices of type {device_type:?}; there are clients for {types:?}")
    })
}

fn check_vacant(device_type: &str, clients: &[Client]) -> Result<()> {
    let cure = match Device::find(device_type) {
        Err(_) => return Ok(()),
        Ok(_) if position(device_type, clients).is_ok() => "use `Client::get`, or `Client::reset` first",
        Ok(_) => "drop them, and the tensors, variables and functions that use them",
    };
    Err(error!(AlreadyExists, "there are already devices of type {}: {cure}", device_type.to_ascii_uppercase()))
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("platform", &self.runtime.platform).field("devices", &self.devices).finish()
    }
}
