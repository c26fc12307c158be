//! A `PJRT_Buffer`, and copies to and from main memory.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use super::abi::{Handle, with};
use super::api::lent;
use super::runtime::{Raw, Runtime};
use crate::error::{Result, error};
use crate::tensor::{DType, Spec, Tensor};

/// What runs in place of destroying a buffer that is someone else's.
pub(super) type Release = Box<dyn FnOnce() + Send>;

pub(super) struct Buffer {
    raw: Raw,
    runtime: Arc<Runtime>,
    release: Option<Mutex<Release>>,
}

/// A `PJRT_Buffer_Type`.
fn element_type(dtype: DType) -> c_int {
    match dtype {
        DType::Bool => 1,
        DType::I32 => 4,
        DType::I64 => 5,
        DType::U8 => 6,
        DType::F16 => 10,
        DType::F32 => 11,
        DType::F64 => 12,
        DType::BF16 => 13,
        DType::C64 => 14,
        DType::C128 => 15,
    }
}

impl Buffer {
    /// # Safety
    /// `raw` is a live buffer of this client, which nothing else will destroy.
    pub(super) unsafe fn owning(runtime: &Arc<Runtime>, raw: Handle) -> Self {
        runtime.counts.buffers.fetch_add(1, Relaxed);
        Self { raw: Raw(raw), runtime: runtime.clone(), release: None }
    }

    /// # Safety
    /// `raw` is a buffer of this client, which stays alive until `release` runs.
    pub(super) unsafe fn borrowing(runtime: &Arc<Runtime>, raw: Handle, release: Release) -> Self {
        Self { raw: Raw(raw), runtime: runtime.clone(), release: Some(Mutex::new(release)) }
    }

    pub(super) fn from_host(runtime: &Arc<Runtime>, device: usize, tensor: &Tensor) -> Result<Self> {
        let (tensor, dims) = (tensor.row_major()?, Vec::from_iter(tensor.shape().iter().map(|&size| size as i64)));
        let bytes = tensor.as_bytes();
        runtime.counts.bytes_copied_in.fetch_add(bytes.len(), Relaxed);
        // SAFETY: the bytes are a dense array of this type and shape, and by default are read only during the call.
        unsafe {
            let made = runtime.api.call(with!(Client_BufferFromHostBuffer {
                client: runtime.client.0,
                data: bytes.as_ptr(),
                r#type: element_type(tensor.dtype()),
                dims: dims.as_ptr(),
                num_dims: dims.len(),
                device: runtime.devices[device].handle.0,
            }))?;
            let buffer = Self::owning(runtime, made.buffer);
            runtime.finish(made.done_with_host_buffer)?;
            Ok(buffer)
        }
    }

    /// Takes this many bytes of a device's memory.
    pub(super) fn reserve(runtime: &Arc<Runtime>, device: usize, bytes: u64) -> Result<Self> {
        let size = bytes as i64;
        // SAFETY: the size outlives the call, and the new buffer is ours.
        let buffer = unsafe {
            let made = runtime.api.call(with!(Client_CreateUninitializedBuffer {
                client: runtime.client.0,
                shape_dims: &raw const size,
                shape_num_dims: 1,
                shape_element_type: element_type(DType::U8),
                device: runtime.devices[device].handle.0,
            }))?;
            Self::owning(runtime, made.buffer)
        };
        buffer.wait().map(|()| buffer)
    }

    /// Waits for the values, and reports the failure of whatever was to compute them.
    pub(super) fn to_host(&self, spec: &Spec) -> Result<Tensor> {
        Tensor::from_reader(spec.shape(), spec.dtype(), |bytes| {
            if bytes.is_empty() {
                return self.wait();
            }
            self.runtime.counts.bytes_copied_out.fetch_add(bytes.len(), Relaxed);
            // A device may keep another layout.
            let order: Vec<_> = (0..spec.rank() as i64).rev().collect();
            let tiled =
                with!(Buffer_MemoryLayout_Tiled { minor_to_major: order.as_ptr(), minor_to_major_size: order.len() });
            let mut layout = with!(Buffer_MemoryLayout { tiled });
            let (src, dst, dst_size) = (self.raw.0, bytes.as_mut_ptr(), bytes.len());
            // SAFETY: the plug-in checks the size, and the bytes stay borrowed until the copy is done.
            unsafe {
                let copy = with!(Buffer_ToHostBuffer { src, host_layout: &raw mut layout, dst, dst_size });
                self.runtime.finish(self.runtime.api.call(copy)?.event)
            }
        })
    }

    /// A copy on another device of its client, which does not pass through main memory.
    pub(super) fn to_device(&self, device: usize) -> Result<Self> {
        let dst_device = self.runtime.devices[device].handle.0;
        // SAFETY: both are alive, and the new buffer is ours.
        unsafe {
            let copy = self.runtime.api.call(with!(Buffer_CopyToDevice { buffer: self.raw.0, dst_device }))?;
            Ok(Self::owning(&self.runtime, copy.dst_buffer))
        }
    }

    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the buffer is alive, and the event is ours.
        unsafe { self.runtime.finish(self.runtime.api.call(with!(Buffer_ReadyEvent { buffer: self.raw.0 }))?.event) }
    }

    /// The place among its client's devices of the one that holds it, and its spec.
    pub(super) fn describe(&self) -> Result<(usize, Spec)> {
        let (api, buffer) = (self.runtime.api, self.raw.0);
        // SAFETY: the buffer is alive, and owns its sizes.
        let (device, number, shape) = unsafe {
            let got = api.call(with!(Buffer_Dimensions { buffer }))?;
            let shape: Vec<_> = lent(got.dims, got.num_dims).iter().map(|&size| size as usize).collect();
            (
                api.call(with!(Buffer_Device { buffer }))?.device,
                api.call(with!(Buffer_ElementType { buffer }))?.r#type,
                shape,
            )
        };
        let device = self.runtime.devices.iter().position(|known| known.handle.0 == device);
        let device = device.ok_or_else(|| error!(InvalidArgument, "the buffer is on a device of another client"))?;
        let dtype = DType::ALL.into_iter().find(|&dtype| element_type(dtype) == number);
        let dtype = dtype.ok_or_else(|| error!(Unimplemented, "no dtype is `PJRT_Buffer_Type` number {number}"))?;
        Ok((device, Spec::new(shape, dtype)))
    }

    pub(super) fn as_raw(&self) -> Handle {
        self.raw.0
    }

    pub(super) fn belongs_to(&self, runtime: &Arc<Runtime>) -> bool {
        Arc::ptr_eq(&self.runtime, runtime)
    }

    /// Whether someone else owns it, who would lose it if it were donated.
    pub(super) fn is_borrowed(&self) -> bool {
        self.release.is_some()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(release) = self.release.take() {
            return release.into_inner().unwrap_or_else(PoisonError::into_inner)();
        }
        // SAFETY: it is ours. The plug-in keeps the memory for work that is still under way.
        let destroyed = unsafe { self.runtime.api.call(with!(Buffer_Destroy { buffer: self.raw.0 })) };
        self.runtime.counts.buffers.fetch_sub(destroyed.is_ok().into(), Relaxed);
    }
}
