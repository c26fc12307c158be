//! A kernel's access to tensors: allocating, viewing, reading and writing them, unseen by any observer.

use std::borrow::Cow;
use std::sync::Arc;

use num_complex::Complex;
use smallvec::smallvec;

use super::buffer::{Address, Buffer};
use super::layout::{self, Strides};
use super::node::Storage;
use super::{AnyElement, Convert, DType, Element, Spec, Tensor, with_element};
use crate::error::{OrPanic, Result, error};
use crate::kernels::contraction::{self, Source};
use crate::kernels::loops::{self, Loop};
use crate::kernels::pool::Block;
use crate::kernels::stored::{Stored, Target};
use crate::kernels::threads::SharedMut;
use crate::kernels::tiles::{self, Strided};

impl Tensor {
    /// A real scalar whose element is the first bytes of `bits`.
    #[inline(always)]
    pub(crate) fn from_bits(bits: u64, dtype: DType) -> Self {
        debug_assert!(dtype.is_real());
        Self::in_new_node(|| (Spec::scalar(dtype), Strides::new_const(), Storage::Inline(bits)))
    }

    /// `value`, converted to `dtype`, as a scalar.
    pub(crate) fn scalar(value: impl Element, dtype: DType) -> Self {
        if dtype.is_complex() {
            return Self::complex_scalar(value.convert(), dtype);
        }
        let mut bytes = [0; 8];
        with_element!(dtype, T => bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value.convert::<T>())));
        Self::from_bits(u64::from_ne_bytes(bytes), dtype)
    }

    /// The same for a complex dtype, whose elements are never kept inline.
    #[inline(never)]
    pub(crate) fn complex_scalar(value: Complex<f64>, dtype: DType) -> Self {
        match dtype {
            DType::C64 => Self::build::<Complex<f32>>(&[], |out| out[0] = value.convert()),
            _ => Self::build(&[], |out| out[0] = value),
        }
        .or_panic()
    }

    /// `value` in every place, as a view that takes no memory.
    pub(crate) fn repeated(value: f64, spec: &Spec) -> Self {
        Self::scalar(value, spec.dtype()).view(spec.shape(), smallvec![0; spec.rank()], 0)
    }

    /// The address of the element of a scalar that keeps it inline.
    #[inline(always)]
    pub(crate) fn inline_scalar(&self) -> Option<*const u8> {
        match &self.body().storage {
            Storage::Inline(bits) if self.rank() == 0 => Some(std::ptr::from_ref(bits).cast()),
            _ => None,
        }
    }

    /// A contiguous tensor with arbitrary contents, to be filled through [`Self::values_mut`].
    pub(crate) fn allocate(spec: &Spec) -> Result<Self> {
        Self::allocate_in_order(spec, 0..spec.rank())
    }

    /// The same, with the axes in memory in this order, outermost first.
    pub(crate) fn allocate_in_order(spec: &Spec, order: impl DoubleEndedIterator<Item = usize>) -> Result<Self> {
        let bytes = spec.byte_size()?;
        let storage = if bytes <= spec.dtype().part().size() {
            Storage::Inline(0)
        } else {
            let block = Block::new(bytes).ok_or_else(|| out_of_memory(spec, bytes))?;
            let address = Address(block.as_ptr());
            if spec.dtype() == DType::Bool {
                // SAFETY: the block has `bytes` bytes. A `bool` may not hold just any of them.
                unsafe { address.0.write_bytes(0, bytes) };
            }
            Storage::Memory(Arc::new(Buffer::Pooled { _block: block }), address)
        };
        Ok(Self::in_new_node(|| (spec.clone(), layout::strides_in_order(spec.shape(), order), storage)))
    }

    /// A contiguous tensor, all of whose elements `fill` writes.
    pub(crate) fn build<T: AnyElement>(shape: &[usize], fill: impl FnOnce(&mut [T])) -> Result<Self> {
        let mut tensor = Self::allocate(&Spec::new(shape, T::TYPE))?;
        fill(tensor.values_mut());
        Ok(tensor)
    }

    /// Other strides over the same memory, starting `offset` elements on.
    ///
    /// # Panics
    /// If the view reaches outside the span of this tensor.
    pub(crate) fn view(&self, shape: &[usize], strides: Strides, offset: isize) -> Self {
        let spec = self.spec().with_shape(shape);
        if shape.contains(&0) {
            return Self::from_parts(spec, layout::row_major(shape), Storage::Inline(0));
        }
        let ([low, high], [first, last]) = (span(self.shape(), self.strides()), span(shape, &strides));
        let inside = self.numel() > 0 && low <= offset + first && offset + last <= high;
        assert!(inside && shape.len() == strides.len(), "a view reaches outside its tensor");
        let storage = match &self.body().storage {
            Storage::Memory(buffer, start) => {
                let start = start.0.wrapping_offset(offset * self.dtype().size() as isize);
                Storage::Memory(buffer.clone(), Address(start))
            }
            Storage::Inline(bits) => Storage::Inline(*bits),
            Storage::Opaque(_) | Storage::Gone => unreadable(self),
        };
        Self::from_parts(spec, strides, storage)
    }

    /// A view with the axes in this order.
    pub(crate) fn permuted(&self, order: &[usize]) -> Self {
        let shape: super::Shape = order.iter().map(|&axis| self.shape()[axis]).collect();
        self.view(&shape, order.iter().map(|&axis| self.strides()[axis]).collect(), 0)
    }

    /// The address of the element at index zero, valid for reading while this tensor lives.
    ///
    /// # Panics
    /// If the tensor is not in main memory.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        match &self.body().storage {
            Storage::Inline(bits) => std::ptr::from_ref(bits).cast(),
            Storage::Memory(_, start) => start.0,
            Storage::Opaque(_) | Storage::Gone => unreadable(self),
        }
    }

    /// The address through which a tensor that [`is_writable`](Self::is_writable) is written.
    pub(crate) fn as_mut_ptr(&mut self) -> *mut u8 {
        assert!(self.is_writable(), "a kernel may write only to a dense tensor that it alone holds");
        match self.body_mut().map(|body| &mut body.storage) {
            Some(Storage::Inline(bits)) => std::ptr::from_mut(bits).cast(),
            _ => self.as_ptr().cast_mut(),
        }
    }

    /// Whether its memory belongs to another library.
    #[cfg(feature = "io")]
    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(&self.body().storage, Storage::Memory(buffer, _) if matches!(**buffer, Buffer::Foreign { .. }))
    }

    /// Whether the tensor is dense, and nothing else can see its memory.
    pub(crate) fn is_writable(&mut self) -> bool {
        self.body_mut().is_some_and(|body| body.storage.is_exclusive()) && self.is_dense()
    }

    /// Moves the memory of a writable tensor to a new one. This one keeps its id and shape, for observers.
    pub(crate) fn surrender(&mut self) -> Self {
        let (spec, strides) = (self.spec().clone(), Strides::from_slice(self.strides()));
        let body = self.body_mut().expect("a writable tensor has no clones");
        Self::from_parts(spec, strides, std::mem::replace(&mut body.storage, Storage::Gone))
    }

    /// The elements of a dense tensor, in memory order.
    pub(crate) fn values<T: AnyElement>(&self) -> &[T] {
        assert!(self.dtype() == T::TYPE && self.is_dense(), "expected a dense {} tensor", T::TYPE);
        // SAFETY: a dense tensor's elements are consecutive and aligned, and live as long as it does.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.numel()) }
    }

    /// The elements of a writable tensor, in memory order.
    pub(crate) fn values_mut<T: AnyElement>(&mut self) -> &mut [T] {
        assert_eq!(self.dtype(), T::TYPE);
        // SAFETY: as in `values`, and `as_mut_ptr` checks that nothing else sees them.
        unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr().cast(), self.numel()) }
    }

    /// [`values`](Self::values), in which a complex element is its two parts.
    pub(crate) fn reals<T: Element>(&self) -> &[T] {
        assert!(self.dtype().part() == T::DTYPE && self.is_dense(), "expected a dense tensor of {}s", T::DTYPE);
        // SAFETY: as in `values`, and a `Complex` is laid out as an array of its parts.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.spec().real_count()) }
    }

    /// The same for a writable tensor.
    pub(crate) fn reals_mut<T: Element>(&mut self) -> &mut [T] {
        assert_eq!(self.dtype().part(), T::DTYPE);
        // SAFETY: as in `values_mut` and `reals`.
        unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr().cast(), self.spec().real_count()) }
    }

    /// The same for a kernel that rounds its results to half floats itself.
    pub(crate) fn target<T: Element>(&mut self) -> Target<'_, T> {
        match self.dtype().half() {
            Some(half) if T::DTYPE == DType::F32 => {
                // SAFETY: as in `values_mut`.
                let bits = unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr().cast(), self.numel()) };
                Target::Half(half, SharedMut::new(bits))
            }
            _ => self.values_mut().into(),
        }
    }

    /// All the memory that the tensor spans, whatever its strides. A float `T` may also read integers' bits, and f32
    /// half floats.
    pub(crate) fn source<T: Element>(&self) -> Source<'_, T> {
        let half = self.dtype().half().filter(|_| T::DTYPE == DType::F32);
        assert!(
            half.is_some() || self.dtype() == T::DTYPE || T::DTYPE.is_float() && self.dtype().size() == size_of::<T>()
        );
        if self.numel() == 0 {
            return [].as_slice().into();
        }
        let [low, high] = span(self.shape(), self.strides());
        let (start, len) = (self.as_ptr().wrapping_offset(low * self.dtype().size() as isize), high.abs_diff(low) + 1);
        // SAFETY: the span lies within one buffer of such elements, which lives as long as the tensor does.
        let data = unsafe {
            match half {
                Some(half) => Stored::Half(half, std::slice::from_raw_parts(start.cast(), len)),
                None => Stored::Wide(std::slice::from_raw_parts(start.cast(), len)),
            }
        };
        Source { data, offset: low.unsigned_abs() }
    }

    /// The same with the shape and strides, for a tensor with `N` axes.
    pub(crate) fn array<T: Element, const N: usize>(&self) -> contraction::StridedArray<'_, T, N> {
        let strides = std::array::from_fn(|axis| self.strides()[axis]);
        contraction::StridedArray { source: self.source(), shape: self.dims(), strides }
    }

    /// The bytes of a contiguous tensor.
    pub(crate) fn as_bytes(&self) -> &[u8] {
        assert!(self.is_contiguous(), "expected a contiguous tensor");
        with_element!(self.dtype(), any T => bytemuck::cast_slice(self.values::<T>()))
    }

    /// The tensor if it is contiguous, or else a contiguous copy.
    pub(crate) fn row_major(&self) -> Result<Cow<'_, Self>> {
        Ok(if self.is_contiguous() { Cow::Borrowed(self) } else { Cow::Owned(self.copied()?) })
    }

    /// A contiguous, writable copy.
    pub(crate) fn copied(&self) -> Result<Self> {
        self.converted(self.dtype())
    }

    /// A contiguous, writable copy in another dtype.
    pub(crate) fn converted(&self, dtype: DType) -> Result<Self> {
        self.dtype().check_conversion(dtype)?;
        let mut copy = Self::allocate(&self.spec().with_dtype(dtype))?;
        copy.copy_from(self);
        Ok(copy)
    }

    /// The tensor, or its values in another dtype.
    pub(crate) fn in_dtype(&self, dtype: DType) -> Result<Cow<'_, Self>> {
        Ok(if self.dtype() == dtype { Cow::Borrowed(self) } else { Cow::Owned(self.converted(dtype)?) })
    }

    /// Fills a writable tensor from `source`, which is converted and broadcast to fit.
    pub(crate) fn copy_from(&mut self, source: &Self) {
        let strides = Strides::from_slice(self.strides());
        self.write_view(&super::Shape::from_slice(self.shape()), strides, 0, source, None);
    }

    /// Writes `source` over a [view](Self::view) of a writable tensor, in which no element appears twice.
    /// With `combine`, a binary loop for this dtype, each element becomes `combine(old, new)`.
    pub(crate) fn write_view(
        &mut self,
        shape: &[usize],
        strides: Strides,
        offset: isize,
        source: &Self,
        combine: Option<Loop>,
    ) {
        drop(self.view(shape, strides.clone(), offset)); // Checks the bounds.
        let size = self.dtype().size();
        let target = Strided { start: self.as_mut_ptr().wrapping_offset(offset * size as isize), strides, size };
        let values = source.strided(shape);
        // SAFETY: both are in bounds, they do not overlap, and the loops are those for their dtypes.
        unsafe {
            match combine {
                Some(combine) => {
                    assert_eq!(self.dtype(), source.dtype());
                    tiles::map(shape, &[target.clone(), target, values], combine)
                }
                None => tiles::map(shape, &[target, values], Self::conversion(source.dtype(), self.dtype())),
            }
        }
    }

    /// The tensor as an operand of a tiled loop over `shape`, to which it broadcasts.
    pub(crate) fn strided(&self, shape: &[usize]) -> Strided {
        let fits = self.shape().iter().rev().zip(shape.iter().rev()).all(|(size, to)| size == to || *size == 1);
        assert!(fits && self.rank() <= shape.len(), "{} does not broadcast to {shape:?}", self.spec());
        let strides = layout::broadcast_strides(self.shape(), self.strides(), shape);
        Strided { start: self.as_ptr().cast_mut(), strides, size: self.dtype().size() }
    }

    /// The unary loop that turns one dtype into another.
    pub(crate) fn conversion(from: DType, to: DType) -> Loop {
        match (from.half(), to.half()) {
            (Some(half), None) if to == DType::F32 => return half.widening(),
            (None, Some(half)) if from == DType::F32 => return half.narrowing(),
            _ => {}
        }
        match (from == to).then_some(to.size()) {
            Some(1) => loops::copy::<1>(),
            Some(2) => loops::copy::<2>(),
            Some(4) => loops::copy::<4>(),
            Some(8) => loops::copy::<8>(),
            Some(_) => loops::copy::<16>(),
            None if (from, to) == (DType::C64, DType::C128) => {
                loops::scalar_loop!(|z: Complex<f32>| -> Complex<f64> { z.convert() })
            }
            None if (from, to) == (DType::C128, DType::C64) => {
                loops::scalar_loop!(|z: Complex<f64>| -> Complex<f32> { z.convert() })
            }
            None => {
                with_element!(from, A => with_element!(to, any B => loops::scalar_loop!(|x: A| -> B { x.convert() })))
            }
        }
    }
}

/// The lowest and highest offsets that a layout reaches.
fn span(shape: &[usize], strides: &[isize]) -> [isize; 2] {
    let reaches = shape.iter().zip(strides).map(|(&size, &stride)| (size as isize - 1) * stride);
    reaches.fold([0, 0], |[low, high], reach| [low + reach.min(0), high + reach.max(0)])
}

pub(super) fn out_of_memory(spec: &Spec, bytes: usize) -> crate::Error {
    error!(ResourceExhausted, "cannot allocate {bytes} bytes for {spec}")
}

#[cold]
fn unreadable(tensor: &Tensor) -> ! {
    match tensor.body().storage {
        Storage::Gone => panic!("the values of this tensor were not kept"),
        _ => panic!("the values of this tensor are on {}, not in main memory", tensor.device_name()),
    }
}
