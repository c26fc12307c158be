//! What is known of a tensor without its values.

use std::fmt;

use smallvec::SmallVec;

use super::DType;
use crate::error::{Error, Result, error};

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// A dtype and a shape. It prints as `f32[2, 3]`.
#[derive(PartialEq, Eq, Hash)]
pub struct Spec {
    dtype: DType,
    shape: Shape,
}

impl Spec {
    /// The spec of tensors with this shape and dtype.
    #[inline]
    pub fn new(shape: impl AsRef<[usize]>, dtype: DType) -> Self {
        Self { dtype, shape: Shape::from_slice(shape.as_ref()) }
    }

    #[inline]
    pub(crate) const fn scalar(dtype: DType) -> Self {
        Self { dtype, shape: Shape::new_const() }
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number of real numbers, of which a complex element has two.
    pub(crate) fn real_count(&self) -> usize {
        self.numel() * self.dtype.part_count()
    }

    /// The same dtype with another shape.
    pub fn with_shape(&self, shape: impl AsRef<[usize]>) -> Self {
        Self::new(shape, self.dtype)
    }

    /// The same shape with another dtype.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self::new(&self.shape, dtype)
    }

    /// Same as `==`, and quick for scalars.
    #[inline(always)]
    pub(crate) fn matches(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape.iter().eq(&other.shape)
    }

    /// The bytes in a dense tensor. Empty axes excuse no overflow, since strides multiply the other sizes.
    #[inline]
    pub(crate) fn byte_size(&self) -> Result<usize> {
        let extent = self.shape.iter().try_fold(self.dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
        if extent.is_some_and(|bytes| isize::try_from(bytes).is_ok()) {
            return Ok(self.numel() * self.dtype.size());
        }
        Err(self.too_large())
    }

    #[cold]
    fn too_large(&self) -> Error {
        let bytes = self.shape.iter().map(|&size| size.max(1) as f64).product::<f64>() * self.dtype.size() as f64;
        error!(ResourceExhausted, "the size of {self}, {bytes:.3e} bytes, overflows the address space")
    }
}

/// A derived clone would push the sizes one by one.
impl Clone for Spec {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(&self.shape, self.dtype)
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

impl fmt::Debug for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
