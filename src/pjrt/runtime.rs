//! A `PJRT_Client`, which every buffer and executable keeps alive.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs};

use super::abi::{Handle, with};
use super::api::{Api, lent, text};
use super::cache::Cache;
use super::options::Options;
use super::plugin::Plugin;
use crate::error::{Error, Result, error};

/// A handle that threads may share.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Raw(pub(super) Handle);

// SAFETY: PJRT's clients, devices, buffers and executables may be used from any thread, and from several at once.
unsafe impl Send for Raw {}
// SAFETY: as above.
unsafe impl Sync for Raw {}

pub(super) struct Runtime {
    pub(super) api: Api,
    pub(super) client: Raw,
    pub(super) platform: String,
    pub(super) devices: Vec<RawDevice>,
    pub(super) tf32: bool,
    pub(super) cache: Option<Cache>,
    pub(super) counts: Counts,
    /// The names of the ops that it has left to the host.
    pub(super) host_ops: Mutex<BTreeSet<&'static str>>,
    /// Held while a collective is launched, so that every device sees them in one order.
    pub(super) launching: Mutex<()>,
}

pub(super) struct RawDevice {
    pub(super) handle: Raw,
    pub(super) id: i64,
    pub(super) kind: String,
}

/// What [`Statistics`](super::Statistics) reports.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) buffers: AtomicUsize,
    pub(super) events: AtomicUsize,
    pub(super) executables: AtomicUsize,
    pub(super) compilations: AtomicUsize,
    pub(super) cache_hits: AtomicUsize,
    pub(super) executions: AtomicUsize,
    pub(super) donations: AtomicUsize,
    pub(super) bytes_copied_in: AtomicUsize,
    pub(super) bytes_copied_out: AtomicUsize,
}

impl Runtime {
    pub(super) fn new(plugin: &Plugin, options: &Options) -> Result<Self> {
        options.check()?;
        let (api, named) = (plugin.api, options.named_values());
        // SAFETY: the options outlive the call.
        let created =
            unsafe { api.call(with!(Client_Create { create_options: named.as_ptr(), num_options: named.len() })) };
        let explain = |error: Error| match plugin.needs() {
            Some(needs) => Error::new(error.code(), format!("{error}; {needs}")),
            None => error,
        };
        let mut runtime = Self {
            api,
            client: Raw(created.map_err(explain)?.client),
            platform: String::new(),
            devices: Vec::new(),
            tf32: options.tf32,
            cache: None,
            counts: Counts::default(),
            host_ops: Mutex::default(),
            launching: Mutex::default(),
        };
        let version = runtime.describe()?;
        if runtime.devices.is_empty() {
            return Err(explain(error!(Unavailable, "it found no device")));
        }
        if let Some(folder) = &options.cache {
            runtime.cache = Some(Cache::new(folder.clone(), runtime.cache_context(plugin, options, &version)?));
        }
        Ok(runtime)
    }

    /// Fills in the platform and the devices, and returns the platform's version.
    fn describe(&mut self) -> Result<String> {
        let (api, client) = (self.api, self.client.0);
        // SAFETY: the client is alive, and owns the devices, descriptions and texts.
        unsafe {
            let got = api.call(with!(Client_PlatformName { client }))?;
            self.platform = text(got.platform_name, got.platform_name_size);
            let got = api.call(with!(Client_AddressableDevices { client }))?;
            for &device in lent(got.addressable_devices, got.num_addressable_devices) {
                let device_description = api.call(with!(Device_GetDescription { device }))?.device_description;
                let id = api.call(with!(DeviceDescription_Id { device_description }))?.id.into();
                let got = api.call(with!(DeviceDescription_Kind { device_description }))?;
                self.devices.push(RawDevice {
                    handle: Raw(device),
                    id,
                    kind: text(got.device_kind, got.device_kind_size),
                });
            }
            let got = api.call(with!(Client_PlatformVersion { client }))?;
            Ok(text(got.platform_version, got.platform_version_size))
        }
    }

    fn cache_context(&self, plugin: &Plugin, options: &Options, version: &str) -> Result<String> {
        let library = plugin.path().metadata()?;
        let library = (plugin.path(), library.len(), library.modified().ok(), plugin.api_version());
        let kinds: Vec<_> = self.devices.iter().map(|device| &device.kind).collect();
        // XLA compiles for this very processor, and machines may share a home folder.
        let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let features = processor.lines().find(|line| line.starts_with("flags") || line.starts_with("Features"));
        let flags = ["XLA_FLAGS", "LIBTPU_INIT_ARGS"].map(env::var_os);
        Ok(format!("{:?}", (library, &self.platform, version, kinds, features, flags, &options.named)))
    }

    /// Waits for an event, and destroys it.
    ///
    /// # Safety
    /// The event is of this client, and is not used again.
    pub(super) unsafe fn finish(&self, event: Handle) -> Result<()> {
        self.counts.events.fetch_add(1, Relaxed);
        // SAFETY: the caller vouches for it.
        let (outcome, destroyed) =
            unsafe { (self.api.call(with!(Event_Await { event })), self.api.call(with!(Event_Destroy { event }))) };
        self.counts.events.fetch_sub(destroyed.is_ok().into(), Relaxed);
        outcome.map(drop)
    }

    /// The bytes in use on a device and the most that it allows, if the plug-in keeps count.
    pub(super) fn memory(&self, device: usize) -> Option<(u64, u64)> {
        // SAFETY: the client owns the device.
        let got = unsafe { self.api.call(with!(Device_MemoryStats { device: self.devices[device].handle.0 })) }.ok()?;
        got.bytes_limit_is_set.then_some((got.bytes_in_use as u64, got.bytes_limit as u64))
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // SAFETY: its buffers and executables each held it, so they are gone.
        let _ = unsafe { self.api.call(with!(Client_Destroy { client: self.client.0 })) };
    }
}
