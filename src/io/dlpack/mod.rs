//! DLPack: lending tensors to, and borrowing them from, other libraries in this process, with no copy.
//!
//! ```
//! use gradtape::Tensor;
//! use gradtape::io::dlpack;
//!
//! let x = Tensor::new([[1.0f32, 2.0], [3.0, 4.0]]).transpose(0, 1);
//! let managed = dlpack::export(&x)?;
//! // SAFETY: `managed` is valid, and is given away once.
//! let y = unsafe { dlpack::import(managed) }?;
//! assert_eq!((y.as_ptr(), y.strides()), (x.as_ptr(), x.strides()));
//! # Ok::<(), gradtape::Error>(())
//! ```

mod abi;

use std::borrow::Cow;
use std::ffi::c_void;

use smallvec::smallvec;

pub use abi::{DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor};

use crate::error::{ensure, error};
use crate::tensor::layout;
use crate::{DType, Result, Spec, Tensor};

/// Later minor versions add only dtypes and devices that we lack.
const VERSION: DLPackVersion = DLPackVersion { major: 1, minor: 0 };

/// The CPU, and the main memory that CUDA and ROCm have pinned.
const MAIN_MEMORY: [i32; 3] = [1, 3, 11];

/// TensorFlow ends the process when it computes on memory that does not start on a multiple of this.
const ALIGNMENT: usize = 64;

/// The tensor in a layout that every library takes: row-major, and aligned to 64 bytes. It is a copy only if need be.
///
/// TensorFlow needs both, and JAX refuses gaps between elements. Results of ops are aligned; slices, imports and tensors
/// made from a `Vec` may not be.
///
/// # Errors
/// If the tensor's values cannot be fetched from its device, or there is no room for a copy.
pub fn portable(tensor: &Tensor) -> Result<Tensor> {
    let tensor = tensor.fetched()?;
    let strides = layout::row_major(tensor.shape());
    if tensor.numel() == 0 || (tensor.is_contiguous() && tensor.as_ptr().addr().is_multiple_of(ALIGNMENT)) {
        return Ok(tensor.view(tensor.shape(), strides, 0));
    }
    // A tensor of one element keeps it in its own header, so that is cut from a tensor of two.
    let room = if tensor.numel() == 1 { Cow::Owned(tensor.view(&[2], smallvec![0], 0)) } else { tensor.clone() };
    Ok(room.copied()?.view(tensor.shape(), strides, 0))
}

/// Lends a tensor, marked read-only. Its memory lives until the borrower calls the deleter, once, from any thread.
///
/// Only a single element may be copied, to align it. For TensorFlow and JAX, pass other tensors through [`portable`].
///
/// # Errors
/// If the tensor is not in main memory.
pub fn export(tensor: &Tensor) -> Result<*mut DLManagedTensorVersioned> {
    unsafe extern "C" fn delete(managed: *mut DLManagedTensorVersioned) {
        // SAFETY: the borrower gives back, once, the two boxes that were made below.
        drop(unsafe { Box::from_raw(Box::from_raw(managed).manager_ctx.cast::<Lent>()) });
    }
    let (dl_tensor, manager_ctx) = lend(tensor)?;
    let flags = DLManagedTensorVersioned::READ_ONLY;
    let managed = DLManagedTensorVersioned { version: VERSION, manager_ctx, deleter: Some(delete), flags, dl_tensor };
    Ok(Box::into_raw(Box::new(managed)))
}

/// [`export`], for borrowers older than DLPack 1.0. They must not write either, though no flag tells them so.
///
/// # Errors
/// As [`export`].
pub fn export_legacy(tensor: &Tensor) -> Result<*mut DLManagedTensor> {
    unsafe extern "C" fn delete(managed: *mut DLManagedTensor) {
        // SAFETY: the borrower gives back, once, the two boxes that were made below.
        drop(unsafe { Box::from_raw(Box::from_raw(managed).manager_ctx.cast::<Lent>()) });
    }
    let (dl_tensor, manager_ctx) = lend(tensor)?;
    Ok(Box::into_raw(Box::new(DLManagedTensor { dl_tensor, manager_ctx, deleter: Some(delete) })))
}

/// Borrows a tensor. gradtape never writes to it, whether or not it is marked read-only. Bools are copied if one is
/// stored as neither 0 nor 1.
///
/// The deleter runs exactly once: when the last tensor over the memory is dropped, or before an error is returned.
///
/// # Errors
/// [`Code::Unimplemented`](crate::Code::Unimplemented) for another device, a dtype that gradtape lacks, or another
/// major version, and [`Code::InvalidArgument`](crate::Code::InvalidArgument) for a null or misaligned pointer, or an
/// impossible shape.
///
/// # Safety
/// `managed` must be null, or valid and not used again by the caller. Its deleter must be callable from any thread.
/// Until then the elements must stay valid, and unwritten while gradtape may be reading them.
pub unsafe fn import(managed: *mut DLManagedTensorVersioned) -> Result<Tensor> {
    ensure!(!managed.is_null(), "the DLPack tensor is a null pointer");
    // SAFETY: these two fields are in the same place in every version.
    let (DLPackVersion { major, minor }, deleter) = unsafe { ((*managed).version, (*managed).deleter) };
    let loan = Loan { managed, deleter };
    if major != VERSION.major {
        return Err(error!(Unimplemented, "the tensor follows DLPack {major}.{minor}, and gradtape reads version 1"));
    }
    // SAFETY: the version has this layout, and the caller vouches for the contents.
    unsafe { borrow(&raw const (*managed).dl_tensor, Box::new(loan)) }
}

/// [`import`], from lenders older than DLPack 1.0.
///
/// # Errors
/// As [`import`].
///
/// # Safety
/// As [`import`].
pub unsafe fn import_legacy(managed: *mut DLManagedTensor) -> Result<Tensor> {
    ensure!(!managed.is_null(), "the DLPack tensor is a null pointer");
    // SAFETY: the caller vouches for it.
    unsafe { borrow(&raw const (*managed).dl_tensor, Box::new(Loan { managed, deleter: (*managed).deleter })) }
}

fn data_type(dtype: DType) -> DLDataType {
    let code = match dtype {
        DType::I32 | DType::I64 => 0,
        DType::U8 => 1,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::BF16 => 4,
        DType::C64 | DType::C128 => 5,
        DType::Bool => 6,
    };
    DLDataType { code, bits: 8 * dtype.size() as u8, lanes: 1 }
}

/// What an exported [`DLTensor`] points into. While it holds the tensor, no kernel can reuse the memory.
struct Lent {
    tensor: Tensor,
    shape: Vec<i64>,
    strides: Vec<i64>,
}

/// A view of `tensor`, and the boxed [`Lent`] that keeps it valid.
fn lend(tensor: &Tensor) -> Result<(DLTensor, *mut c_void)> {
    ensure!(!tensor.is_opaque(), "DLPack lends main memory, but the tensor is on {}", tensor.device_name());
    let tensor = if tensor.numel() == 1 && !tensor.is_borrowed() { &portable(tensor)? } else { tensor };
    let mut lent = Box::new(Lent {
        tensor: tensor.clone(),
        shape: tensor.shape().iter().map(|&size| size as i64).collect(),
        strides: tensor.strides().iter().map(|&stride| stride as i64).collect(),
    });
    let view = DLTensor {
        data: if tensor.numel() == 0 { std::ptr::null_mut() } else { lent.tensor.as_ptr().cast_mut().cast() },
        device: DLDevice::CPU,
        ndim: tensor.rank() as i32,
        dtype: data_type(tensor.dtype()),
        shape: lent.shape.as_mut_ptr(),
        strides: lent.strides.as_mut_ptr(),
        byte_offset: 0,
    };
    Ok((view, Box::into_raw(lent).cast()))
}

/// Calls an imported tensor's deleter when dropped.
struct Loan<M> {
    managed: *mut M,
    deleter: Option<unsafe extern "C" fn(*mut M)>,
}

// SAFETY: whoever imports a tensor promises that its deleter can be called from any thread.
unsafe impl<M> Send for Loan<M> {}

impl<M> Drop for Loan<M> {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter {
            // SAFETY: the import took over the one call that is due.
            unsafe { deleter(self.managed) }
        }
    }
}

/// # Safety
/// `view`, and all that it points to, must be valid until `loan` is dropped.
unsafe fn borrow(view: *const DLTensor, loan: Box<dyn Send>) -> Result<Tensor> {
    // SAFETY: it is a copy, because an error below frees the original.
    let DLTensor { data, device, ndim, dtype, shape, strides, byte_offset } = unsafe { view.read() };
    if !MAIN_MEMORY.contains(&device.device_type) {
        let name = if device.device_type == 2 { "CUDA".into() } else { format!("of type {}", device.device_type) };
        return Err(error!(Unimplemented, "the DLPack tensor is on a device, {name}; move it to the CPU first"));
    }
    let Some(dtype) = DType::ALL.into_iter().find(|&ours| data_type(ours) == dtype) else {
        return Err(error!(Unimplemented, "gradtape has no dtype for DLPack's {}", describe(dtype)));
    };
    ensure!(ndim == 0 || (ndim > 0 && !shape.is_null()), "the DLPack tensor has rank {ndim}, and no shape to match");
    // SAFETY: `shape`, and `strides` unless it is null, have `ndim` numbers.
    let numbers = |start: *mut i64| (0..ndim as usize).map(|axis| unsafe { *start.add(axis) }).collect::<Vec<_>>();

    let sizes = numbers(shape);
    let shape: Option<Vec<usize>> = sizes.iter().map(|&size| size.try_into().ok()).collect();
    let shape = shape.ok_or_else(|| error!(InvalidArgument, "the DLPack tensor has the shape {sizes:?}"))?;
    Spec::new(&shape, dtype).byte_size()?;
    let strides = if strides.is_null() || shape.contains(&0) {
        layout::row_major(&shape)
    } else {
        let strides = numbers(strides);
        let reaches =
            sizes.iter().zip(&strides).map(|(&size, stride)| (size as u128 - 1) * stride.unsigned_abs() as u128);
        let span = reaches.sum::<u128>().saturating_mul(dtype.size() as u128);
        ensure!(span <= isize::MAX as u128, "the DLPack strides {strides:?} reach beyond any memory");
        strides.iter().map(|&stride| stride as isize).collect()
    };
    let start = if data.is_null() { data } else { data.wrapping_byte_add(byte_offset as usize) };
    let stored = if dtype == DType::Bool { DType::U8 } else { dtype };
    // SAFETY: the elements are valid until the loan ends.
    let tensor = unsafe { Tensor::from_raw_parts(start.cast(), &shape, &strides, stored, move || drop(loan)) };
    let tensor = tensor.map_err(|error| error.context("the DLPack tensor"))?;
    if dtype == DType::Bool { bools(tensor) } else { Ok(tensor) }
}

/// NumPy takes any byte but 0 as true, and Pillow's masks hold 255. In Rust that is no `bool`.
fn bools(bytes: Tensor) -> Result<Tensor> {
    let (shape, strides) = (bytes.shape().to_vec(), layout::Strides::from_slice(bytes.strides()));
    let unrepeated: Vec<_> =
        shape.iter().zip(&strides).map(|(&n, &step)| if step == 0 { n.min(1) } else { n }).collect();
    let distinct = bytes.view(&unrepeated, strides.clone(), 0);
    if distinct.row_major()?.values::<u8>().iter().any(|&byte| byte > 1) {
        let copy = distinct.converted(DType::Bool)?;
        return Ok(copy.view(&shape, layout::broadcast_strides(&unrepeated, copy.strides(), &shape), 0));
    }
    // SAFETY: each byte is 0 or 1, and they stay as they are while `bytes` holds the loan.
    unsafe { Tensor::from_raw_parts(bytes.as_ptr(), &shape, &strides, DType::Bool, move || drop(bytes)) }
}

fn describe(DLDataType { code, bits, lanes }: DLDataType) -> String {
    let kinds = ["int", "uint", "float", "handle", "bfloat", "complex", "bool"];
    let name =
        kinds.get(code as usize).map_or_else(|| format!("type {code} of {bits} bits"), |kind| format!("{kind}{bits}"));
    if lanes == 1 { name } else { format!("{name} in {lanes} lanes") }
}
