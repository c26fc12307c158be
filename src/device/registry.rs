//! `Device`, and the list of those that exist.

use std::any::Any;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use super::custom::{Cpu, CustomDevice, Driver};
use super::loaded::{Compiled, OpCall};
use super::lock;
use super::name::Name;
use super::routine::Routine;
use crate::eager::Line;
use crate::error::{Result, ensure, error};

/// A place where tensors live and ops run. Clones are cheap, and equal to each other.
///
/// A device exists as long as a `Device`, a tensor or a function that was compiled for it refers to it. Then it is
/// dropped, and its name is free again.
///
/// ```
/// use gradtape::{device::Device, prelude::*};
///
/// let second = Device::cpu(1);
/// let y = Tensor::new([1.0, 2.0]).to_device(&second) * 2.0;
/// assert_eq!(y.device().name(), "/job:localhost/replica:0/task:0/device:CPU:1");
/// assert_eq!(Device::find("cpu:1")?, second);
/// # Ok::<(), gradtape::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "a device exists only while something refers to it"]
pub struct Device(pub(super) Arc<Registered>);

pub(super) struct Registered {
    pub(super) name: Name,
    /// For a device of the user's that compiles.
    pub(super) lower_op: Option<LowerOp>,
    /// It is dropped before the driver.
    pub(super) compiled: Compiled,
    pub(super) driver: Box<dyn Driver>,
}

/// Makes a routine of one call of an op, if a program can hold all of it. Those of its arguments that are variables
/// have their new values as its last results.
pub(crate) type LowerOp = fn(&Device, &OpCall, Line) -> Result<Option<Routine>>;

/// The names are kept beside the devices, so that none is dropped while the list is locked.
type Listing = Vec<(Name, Weak<Registered>)>;

static MAIN: LazyLock<Device> = LazyLock::new(|| Device::new(Name::local("CPU", 0), Box::new(Cpu)));
static DEVICES: LazyLock<Mutex<Listing>> =
    LazyLock::new(|| Mutex::new(vec![(MAIN.0.name.clone(), Arc::downgrade(&MAIN.0))]));

impl Device {
    /// `CPU:0` is main memory, where every tensor starts. The others, made when first asked for, share its memory and
    /// cores but count as separate devices: they are the usual parts of a parallel device.
    pub fn cpu(index: usize) -> Self {
        if index == 0 {
            return MAIN.clone();
        }
        let (name, mut devices) = (Name::local("CPU", index), lock(&DEVICES));
        let existing = devices.iter().filter(|entry| entry.0 == name).find_map(|entry| entry.1.upgrade());
        existing.map_or_else(|| Self::new(name, Box::new(Cpu)).listed(&mut devices), Self)
    }

    /// The work of [`register`](Self::register), which lies above, beside what it passes as `lower_op`.
    pub(crate) fn register_with(name: &str, device: impl CustomDevice, lower_op: LowerOp) -> Result<Self> {
        let lower_op = device.compiles().then_some(lower_op);
        let (text, name) = (name, Name::parse(name)?);
        ensure!(name.index.is_some(), "the device name {text:?} must end with a type and an index, as `GPU:0` does");
        let mut devices = lock(&DEVICES);
        if is_taken(&devices, &name) {
            return Err(error!(AlreadyExists, "there is already a device called {name}"));
        }
        let built_in = matches!(name.device_type.as_deref(), Some("CPU" | "PARALLEL"));
        ensure!(!built_in, "the type of {text:?} is built in: choose another");
        let registered = Registered { name, lower_op, compiled: Compiled::default(), driver: Box::new(device) };
        Ok(Self(Arc::new(registered)).listed(&mut devices))
    }

    /// Makes a built-in device, with the lowest index that is free.
    pub(super) fn register_next(device_type: &str, device: impl CustomDevice) -> Self {
        let mut devices = lock(&DEVICES);
        let name = (0..).map(|index| Name::local(device_type, index)).find(|name| !is_taken(&devices, name));
        Self::new(name.expect("some index is free"), Box::new(device)).listed(&mut devices)
    }

    fn new(name: Name, driver: Box<dyn Driver>) -> Self {
        Self(Arc::new(Registered { name, lower_op: None, compiled: Compiled::default(), driver }))
    }

    fn listed(self, devices: &mut Listing) -> Self {
        devices.retain(|entry| entry.1.strong_count() > 0);
        devices.push((self.0.name.clone(), Arc::downgrade(&self.0)));
        self
    }

    /// Every device in this process, oldest first, starting with `CPU:0`.
    pub fn list() -> Vec<Self> {
        lock(&DEVICES).iter().filter_map(|entry| entry.1.upgrade()).map(Self).collect()
    }

    /// The oldest device whose name has these parts: a full name, `GPU:1`, or a type alone. Types ignore case.
    ///
    /// # Errors
    /// `InvalidArgument` if the name is malformed; `NotFound`, with the devices that exist, if none has it.
    pub fn find(name: &str) -> Result<Self> {
        let (pattern, devices) = (Name::parse(name)?, Self::list());
        let found = devices.iter().find(|device| device.0.name.fits(&pattern)).cloned();
        found.ok_or_else(|| error!(NotFound, "there is no device {name:?}, only {devices:?}"))
    }

    /// The full name, such as `/job:localhost/replica:0/task:0/device:CPU:0`.
    pub fn name(&self) -> String {
        self.0.name.to_string()
    }

    /// The type in its name, such as `CPU`, in upper case.
    pub fn device_type(&self) -> &str {
        self.0.name.device_type.as_deref().unwrap_or_default()
    }

    pub(crate) fn is_main(&self) -> bool {
        *self == *MAIN
    }

    pub(super) fn driver<D: CustomDevice>(&self) -> Option<&D> {
        (&*self.0.driver as &dyn Any).downcast_ref()
    }
}

fn is_taken(devices: &Listing, name: &Name) -> bool {
    devices.iter().any(|(other, device)| device.strong_count() > 0 && other.in_full() == name.in_full())
}

// A device's own panics are caught where they happen, and no other can interrupt it.
impl RefUnwindSafe for Registered {}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.name)
    }
}
