//! Kernels that are registered for an op, a type of device and a dtype.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock, Mutex};

use hashbrown::HashMap;

use super::buffers::{AnyBuffer, erased};
use super::custom::{Request, kernel_dtype};
use super::{Device, DeviceCall, lock, name};
use crate::eager::{Attrs, Op};
use crate::eager::{context, route_through};
use crate::error::{Error, Fallible, Result, ensure, error};
use crate::tensor::{DType, Spec};

/// For how many different sets of attributes a kernel keeps what it has constructed.
const MOST_CONSTRUCTED: usize = 256;

pub(super) struct PlugIn {
    device_type: String,
    dtype: DType,
    compute: Compute,
}

type Compute = Box<dyn Fn(&Request) -> Result<Vec<AnyBuffer>> + Send + Sync>;

/// By [`Op::index`].
static PLUG_INS: LazyLock<Mutex<HashMap<usize, Vec<Arc<PlugIn>>>>> = LazyLock::new(Mutex::default);

/// Gives an op a kernel for one type of device and one [dtype](DeviceCall::dtype), for the rest of the process. It
/// takes the place of the built-in kernel, or of the device's [`execute`](super::CustomDevice::execute).
///
/// `construct` reads the attributes. It runs once for each set of them, of which the latest 256 are remembered.
/// `compute` is given what it made, and returns a buffer for each output. `B` is the device's type of buffer, which for
/// `CPU` is `Tensor`. An error or a panic in either fails that one call of the op.
///
/// ```
/// use gradtape::device::{DeviceCall, register_kernel};
/// use gradtape::{find_op, prelude::*};
///
/// register_kernel(
///     find_op("Flip")?,
///     "CPU",
///     DType::U8,
///     |attrs| Ok(attrs.ints("axes").to_vec()),
///     |axes, call: &DeviceCall<Tensor>| vec![call.input(0).flip(axes.as_slice()).contiguous()],
/// )?;
/// assert!(Tensor::new([1u8, 2, 3]).flip([0]).is_contiguous());
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// `AlreadyExists` if one is registered for these three. `InvalidArgument` if `device_type` is malformed, or the op is
/// one that no device runs, such as `ToDevice` or `Assign`.
pub fn register_kernel<K, B, R>(
    op: &'static Op,
    device_type: &str,
    dtype: DType,
    construct: impl Fn(&Attrs) -> Result<K> + Send + Sync + 'static,
    compute: impl Fn(&K, &DeviceCall<B>) -> R + Send + Sync + 'static,
) -> Result<()>
where
    K: Send + Sync + 'static,
    B: Send + Sync + 'static,
    R: Fallible<Vec<B>>,
{
    let constructed = Mutex::new(VecDeque::<(Attrs, Arc<K>)>::new());
    let kernel_for = move |attrs: &Attrs| -> Result<Arc<K>> {
        let mut constructed = lock(&constructed);
        let known = constructed.iter().position(|entry| entry.0 == *attrs).and_then(|at| constructed.remove(at));
        let kernel = known.map_or_else(|| construct(attrs).map(Arc::new), |entry| Ok(entry.1))?;
        constructed.push_front((attrs.clone(), kernel.clone()));
        constructed.truncate(MOST_CONSTRUCTED);
        Ok(kernel)
    };
    let compute = Box::new(move |request: &Request| {
        compute(&*kernel_for(&request.attrs)?, &DeviceCall::new(request)?).into_result().map(erased)
    });
    let device_type = name::device_type(device_type).map_err(|why| error!(InvalidArgument, "the device type {why}"))?;
    insert(op, PlugIn { device_type, dtype, compute })
}

fn insert(op: &'static Op, plug_in: PlugIn) -> Result<()> {
    ensure!(!needs_no_kernel(op), "{op:?} is the same on every device, and takes no kernel");
    ensure!(!op.facts.has_data_dependent_shapes, "{op:?} takes no kernel, since its shapes depend on data");
    let (PlugIn { device_type, dtype, .. }, mut all) = (&plug_in, lock(&PLUG_INS));
    let of_op = all.entry(op.index()).or_default();
    if of_op.iter().any(|other| other.device_type == *device_type && other.dtype == *dtype) {
        return Err(error!(AlreadyExists, "{op:?} already has a kernel registered for {device_type} and {dtype}"));
    }
    if device_type == "CPU" {
        route_through(Device::cpu(0).0, op);
    }
    of_op.push(Arc::new(plug_in));
    Ok(())
}

/// These only move tensors or run other ops.
pub(super) fn needs_no_kernel(op: &Op) -> bool {
    op.is_portable() || op.facts.needs_no_kernel
}

pub(super) fn find(op: &Op, device_type: &str, dtype: DType) -> Option<Arc<PlugIn>> {
    let all = lock(&PLUG_INS);
    let found = all.get(&op.index())?.iter().find(|it| it.device_type == device_type && it.dtype == dtype)?;
    (!context::is_in_kernel(Arc::as_ptr(found).addr())).then(|| found.clone())
}

impl PlugIn {
    pub(super) fn run(&self, request: &Request) -> Result<Vec<AnyBuffer>> {
        let _running = context::enter_kernel(std::ptr::from_ref(self).addr());
        (self.compute)(request)
    }
}

impl Device {
    /// Checks that an op would run here with such inputs, without running it.
    ///
    /// # Errors
    /// `NotFound`, listing the op's kernels, if none is for this device and the inputs' [dtype](DeviceCall::dtype).
    /// `InvalidArgument` if the op takes no such inputs or attributes on any device.
    pub fn can_run(&self, op: &Op, inputs: &[&Spec], attrs: &Attrs) -> Result<()> {
        let outputs = op.infer(inputs, attrs).map_err(|error| error.context(op.name()));
        let dtype = kernel_dtype(inputs, outputs.as_deref().unwrap_or_default());
        if outputs.is_ok() || !inputs.is_empty() {
            self.has_kernel(op, dtype)?;
        }
        outputs.map(drop)
    }

    pub(super) fn has_kernel(&self, op: &Op, dtype: DType) -> Result<()> {
        if let Some(components) = self.components() {
            return components.iter().try_for_each(|component| component.has_kernel(op, dtype));
        }
        let has = needs_no_kernel(op)
            || self.compiles()
            || op.facts.has_data_dependent_shapes
            || find(op, self.device_type(), dtype).is_some()
            || self.0.driver.takes(op, dtype);
        if has { Ok(()) } else { Err(self.no_kernel(op, dtype)) }
    }

    pub(super) fn no_kernel(&self, op: &Op, dtype: DType) -> Error {
        let registered = lock(&PLUG_INS).get(&op.index()).cloned().unwrap_or_default();
        let mut kernels: Vec<_> = registered.iter().map(|it| format!("{} {}", it.device_type, it.dtype)).collect();
        for device in Self::list().iter().filter(|device| device.is_main() || *device == self) {
            let dtypes = DType::ALL.into_iter().filter(|&dtype| device.0.driver.takes(op, dtype));
            let dtypes: Vec<_> = dtypes.map(|dtype| dtype.to_string()).collect();
            match dtypes.len() {
                0 => {}
                count if count == DType::ALL.len() => kernels.push(format!("{} (built in)", device.device_type())),
                _ => kernels.push(format!("{} {} (built in)", device.device_type(), dtypes.join(" "))),
            }
        }
        let (device_type, kernels) = (self.device_type(), kernels.join(", "));
        error!(NotFound, "{op:?} has no kernel for {device_type} and {dtype}; it has these: {kernels}")
    }
}
