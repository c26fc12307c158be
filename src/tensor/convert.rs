//! Values into and out of tensors.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use ndarray::{Array, ArrayBase, ArrayD, ArrayRef, ArrayView, ArrayViewD, Axis, Data, Dimension, IxDyn, ShapeBuilder};

use super::buffer::{Address, Buffer, Release};
use super::layout::{self, Strides};
use super::memory::out_of_memory;
use super::node::Storage;
use super::{AnyElement, DType, Spec, Tensor};
use crate::error::{Error, OrPanic, Result, ensure};

thread_local! {
    static READS: Cell<u64> = const { Cell::new(0) };
}

/// How often values have left tensors as Rust numbers, on this thread.
pub(crate) fn read_count() -> u64 {
    READS.get()
}

fn count_read() {
    READS.set(READS.get().wrapping_add(1));
}

/// A scalar, or arrays of scalars nested to any depth: what [`Tensor::new`] takes.
pub trait Nested: Flatten {}

impl<T: Flatten> Nested for T {}

pub trait Flatten: Sized {
    type Element: AnyElement;
    fn push_shape(shape: &mut Vec<usize>);
    fn flatten(items: &[Self]) -> &[Self::Element];
}

impl<T: AnyElement> Flatten for T {
    type Element = T;

    fn push_shape(_: &mut Vec<usize>) {}

    fn flatten(items: &[T]) -> &[T] {
        items
    }
}

impl<T: Flatten, const N: usize> Flatten for [T; N] {
    type Element = T::Element;

    fn push_shape(shape: &mut Vec<usize>) {
        shape.push(N);
        T::push_shape(shape);
    }

    fn flatten(items: &[Self]) -> &[T::Element] {
        T::flatten(items.as_flattened())
    }
}

impl Tensor {
    /// A tensor from a scalar or nested arrays. A bare `1.0` is an f64, and a bare `1` an i32.
    pub fn new<A: Nested>(values: A) -> Self {
        let mut shape = Vec::new();
        A::push_shape(&mut shape);
        Self::build(&shape, |out| out.copy_from_slice(A::flatten(&[values]))).or_panic()
    }

    /// A tensor that takes over `values`, which are in row-major order.
    ///
    /// # Errors
    /// If the shape has another number of elements.
    pub fn from_vec<T: AnyElement>(values: Vec<T>, shape: impl AsRef<[usize]>) -> Result<Self> {
        let spec = Spec::new(shape, T::TYPE);
        spec.byte_size()?;
        ensure!(values.len() == spec.numel(), "{spec} needs {} values, but there are {}", spec.numel(), values.len());
        let strides = layout::row_major(spec.shape());
        Ok(Self::adopt(values, 0, spec, strides))
    }

    fn adopt<T: AnyElement>(mut values: Vec<T>, offset: usize, spec: Spec, strides: Strides) -> Self {
        let start = Address(values.as_mut_ptr().wrapping_add(offset).cast());
        let buffer = Buffer::Adopted { _values: Box::new(values) };
        Self::from_parts(spec, strides, Storage::Memory(Arc::new(buffer), start))
    }

    /// A tensor from a copy of its elements' bytes, in row-major and native byte order.
    ///
    /// # Errors
    /// If the length does not fit the shape, or a bool is neither 0 nor 1.
    pub fn from_bytes(bytes: &[u8], shape: impl AsRef<[usize]>, dtype: DType) -> Result<Self> {
        let spec = Spec::new(shape, dtype);
        let needed = spec.byte_size()?;
        ensure!(bytes.len() == needed, "{spec} needs {needed} bytes, but there are {}", bytes.len());
        Self::from_reader(spec.shape(), dtype, |out| {
            out.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// A contiguous tensor whose bytes `read` writes.
    pub(crate) fn from_reader(
        shape: &[usize],
        dtype: DType,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let mut tensor = Self::allocate(&Spec::new(shape, dtype))?;
        // SAFETY: these are the new tensor's bytes. It is dropped unread if they are not valid elements.
        let bytes = unsafe { std::slice::from_raw_parts_mut(tensor.as_mut_ptr(), tensor.numel() * dtype.size()) };
        read(bytes)?;
        ensure!(dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1), "a bool is neither 0 nor 1");
        Ok(tensor)
    }

    /// A tensor over the caller's memory, with no copy. gradtape never writes to it.
    ///
    /// `start` is the address of the element at index zero, and `strides` count elements. `release` runs exactly once:
    /// when the last tensor over the memory is dropped, or before an error is returned.
    ///
    /// # Errors
    /// If `start` is null or misaligned, there is not one stride for each axis, or the size overflows.
    ///
    /// # Safety
    /// Until `release` runs, every element that `shape` and `strides` reach must be a valid `dtype` within one
    /// allocation, and must not be written while gradtape may be reading it.
    pub unsafe fn from_raw_parts(
        start: *const u8,
        shape: &[usize],
        strides: &[isize],
        dtype: DType,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let buffer = Arc::new(Buffer::Foreign { _release: Release(Some(Box::new(release))) });
        let spec = Spec::new(shape, dtype);
        ensure!(strides.len() == shape.len(), "{spec} needs {} strides, but got {strides:?}", shape.len());
        if spec.byte_size()? == 0 {
            let nowhere = Address(std::ptr::dangling_mut::<u64>().cast());
            return Ok(Self::from_parts(spec, layout::row_major(shape), Storage::Memory(buffer, nowhere)));
        }
        ensure!(
            !start.is_null() && start.addr().is_multiple_of(dtype.part().size()),
            "{start:?} is no address for {dtype}"
        );
        Ok(Self::from_parts(spec, Strides::from_slice(strides), Storage::Memory(buffer, Address(start.cast_mut()))))
    }

    /// The tensor if it is in main memory, or else its values fetched from where they are.
    #[track_caller]
    pub(crate) fn fetched(&self) -> Result<Cow<'_, Self>> {
        match &self.body().storage {
            Storage::Opaque(handle) => Ok(Cow::Owned(handle.fetch(self)?)),
            _ => Ok(Cow::Borrowed(self)),
        }
    }

    #[track_caller]
    fn fetched_as<T: AnyElement>(&self) -> Result<Cow<'_, Self>> {
        let (spec, wanted) = (self.spec(), T::TYPE);
        ensure!(spec.dtype() == wanted, "cannot read {spec} as {wanted}: ask for {}, or `cast` first", spec.dtype());
        count_read();
        self.fetched()
    }

    /// The value of a tensor with one element.
    ///
    /// # Panics
    /// If it has any other number, or `T` is not its dtype.
    #[track_caller]
    pub fn item<T: AnyElement>(&self) -> T {
        self.try_item().or_panic()
    }

    /// [`item`](Self::item), with an error in place of the panic.
    #[track_caller]
    pub fn try_item<T: AnyElement>(&self) -> Result<T> {
        ensure!(self.numel() == 1, "`item` needs one element, but the tensor is {}", self.spec());
        Ok(self.fetched_as::<T>()?.values()[0])
    }

    /// A copy of the elements in row-major order.
    ///
    /// # Panics
    /// If `T` is not the tensor's dtype.
    #[track_caller]
    pub fn to_vec<T: AnyElement>(&self) -> Vec<T> {
        self.copied_values().or_panic()
    }

    #[track_caller]
    fn copied_values<T: AnyElement>(&self) -> Result<Vec<T>> {
        let tensor = self.fetched_as::<T>()?;
        let mut values = Vec::new();
        let room = values.try_reserve_exact(self.numel());
        room.map_err(|_| out_of_memory(self.spec(), self.numel() * size_of::<T>()))?;
        values.extend_from_slice(tensor.row_major()?.values());
        Ok(values)
    }

    /// The elements with no copy, if the tensor is contiguous, in main memory, and of dtype `T`.
    pub fn as_slice<T: AnyElement>(&self) -> Option<&[T]> {
        count_read();
        (self.dtype() == T::TYPE && !self.is_opaque() && self.is_contiguous()).then(|| self.values())
    }

    /// A copy as an ndarray. For one of a fixed rank, use `Array2::try_from(&x)` or the like.
    ///
    /// # Panics
    /// If `T` is not the tensor's dtype.
    #[track_caller]
    pub fn to_array<T: AnyElement>(&self) -> ArrayD<T> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()).expect("a tensor's shape fits its elements")
    }

    /// An ndarray view with no copy, if the tensor is in main memory and of dtype `T`.
    pub fn as_array<T: AnyElement>(&self) -> Option<ArrayViewD<'_, T>> {
        count_read();
        if self.dtype() != T::TYPE || self.is_opaque() {
            return None;
        }
        if self.numel() == 0 {
            return ArrayView::from_shape(self.shape(), &[]).ok();
        }
        // ndarray takes a pointer only with forward strides, so backward axes are turned round afterwards.
        let backward = || (0..self.rank()).filter(|&axis| self.strides()[axis] < 0);
        let lowest: isize = backward().map(|axis| (self.shape()[axis] as isize - 1) * self.strides()[axis]).sum();
        let strides: Vec<usize> = self.strides().iter().map(|stride| stride.unsigned_abs()).collect();
        let layout = IxDyn(self.shape()).strides(IxDyn(&strides));
        // SAFETY: these are the tensor's own elements, which do not change while it is borrowed.
        let mut view = unsafe { ArrayView::from_shape_ptr(layout, self.as_ptr().cast::<T>().offset(lowest)) };
        backward().for_each(|axis| view.invert_axis(Axis(axis)));
        Some(view)
    }
}

/// Takes over the array's memory, whatever its layout.
impl<T: AnyElement, D: Dimension> From<Array<T, D>> for Tensor {
    fn from(array: Array<T, D>) -> Self {
        let (spec, strides) = (Spec::new(array.shape(), T::TYPE), Strides::from_slice(array.strides()));
        let (values, offset) = array.into_raw_vec_and_offset();
        Self::adopt(values, offset.unwrap_or(0), spec, strides)
    }
}

/// Copies the view.
impl<T: AnyElement, D: Dimension> From<ArrayView<'_, T, D>> for Tensor {
    fn from(view: ArrayView<'_, T, D>) -> Self {
        view.to_owned().into()
    }
}

/// A tensor with one axis, which takes over the vector.
impl<T: AnyElement> From<Vec<T>> for Tensor {
    fn from(values: Vec<T>) -> Self {
        Array::from_vec(values).into()
    }
}

/// Copies the array.
impl<T: AnyElement, S: Data<Elem = T>, D: Dimension> From<&ArrayBase<S, D>> for Tensor {
    fn from(array: &ArrayBase<S, D>) -> Self {
        array.view().into()
    }
}

/// Copies the array.
impl<T: AnyElement, D: Dimension> From<&ArrayRef<T, D>> for Tensor {
    fn from(array: &ArrayRef<T, D>) -> Self {
        array.view().into()
    }
}

/// A copy with one axis.
impl<T: AnyElement> From<&[T]> for Tensor {
    fn from(values: &[T]) -> Self {
        Self::build(&[values.len()], |out| out.copy_from_slice(values)).or_panic()
    }
}

/// A copy with one axis.
impl<T: AnyElement, const N: usize> From<&[T; N]> for Tensor {
    fn from(values: &[T; N]) -> Self {
        values.as_slice().into()
    }
}

/// A copy with one axis.
impl<T: AnyElement> From<&Vec<T>> for Tensor {
    fn from(values: &Vec<T>) -> Self {
        values.as_slice().into()
    }
}

/// A tensor with one axis. To join tensors, use [`stack`](Tensor::stack).
impl<T: AnyElement> FromIterator<T> for Tensor {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Vec::from_iter(values).into()
    }
}

/// A copy. It is an error if the tensor has another dtype or rank.
///
/// ```
/// use gradtape::{Tensor, ndarray::Array2};
///
/// let squares: Tensor = (0..6).map(|n| f64::from(n * n)).collect();
/// let table = Array2::<f64>::try_from(squares.reshape([2, 3]))?;
/// assert_eq!(table[[1, 2]], 25.0);
/// assert_eq!(Tensor::from(&table).sum(0), Tensor::from(&[9.0, 17.0, 29.0]));
/// # Ok::<(), gradtape::Error>(())
/// ```
impl<T: AnyElement, D: Dimension> TryFrom<&Tensor> for Array<T, D> {
    type Error = Error;

    #[track_caller]
    fn try_from(tensor: &Tensor) -> Result<Self> {
        let rank = D::NDIM.unwrap_or(tensor.rank());
        ensure!(rank == tensor.rank(), "cannot read {} as an array of rank {rank}", tensor.spec());
        let array = ArrayD::from_shape_vec(tensor.shape(), tensor.copied_values()?);
        Ok(array.and_then(ArrayD::into_dimensionality).expect("the shape fits the elements and the rank"))
    }
}

/// The same as from a reference.
impl<T: AnyElement, D: Dimension> TryFrom<Tensor> for Array<T, D> {
    type Error = Error;

    #[track_caller]
    fn try_from(tensor: Tensor) -> Result<Self> {
        Self::try_from(&tensor)
    }
}
