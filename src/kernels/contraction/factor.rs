//! Reading vectors straight from an operand, in whichever form it is stored.

use std::mem::transmute_copy;

use fearless_simd::{Simd, SimdBase};

use super::grid::Pointer;
use crate::kernels::halves::Half;
use crate::kernels::simd::{Lane, prefetch};

/// A place in a factor, which is read as `T`.
pub(super) trait Factor<T: Lane>: Copy {
    fn at(self, offset: isize) -> Self;
    fn prefetch(self, len: usize);
    unsafe fn get(self) -> T;
    unsafe fn load<S: Simd>(self, simd: S) -> T::Native<S>;

    /// Two vectors' worth of elements, in an order of this kind's own.
    unsafe fn load_two<S: Simd>(self, simd: S) -> [T::Native<S>; 2];
}

impl<T: Lane> Factor<T> for Pointer<T> {
    #[inline(always)]
    fn at(self, offset: isize) -> Self {
        self.at(offset)
    }

    #[inline(always)]
    fn prefetch(self, len: usize) {
        prefetch(self.0, len * size_of::<T>());
    }

    #[inline(always)]
    unsafe fn get(self) -> T {
        // SAFETY: the caller's promise.
        unsafe { *self.0 }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S) -> T::Native<S> {
        // SAFETY: the caller's promise.
        unsafe { self.load(simd) }
    }

    #[inline(always)]
    unsafe fn load_two<S: Simd>(self, simd: S) -> [T::Native<S>; 2] {
        // SAFETY: the caller's promise.
        unsafe { [self.load(simd), self.at(T::Native::<S>::LEN as isize).load(simd)] }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Halves<const IS_BF16: bool>(pub(super) Pointer<u16>);

impl<T: Lane, const IS_BF16: bool> Factor<T> for Halves<IS_BF16> {
    #[inline(always)]
    fn at(self, offset: isize) -> Self {
        Self(self.0.at(offset))
    }

    #[inline(always)]
    fn prefetch(self, len: usize) {
        prefetch(self.0.0, len * size_of::<u16>());
    }

    #[inline(always)]
    unsafe fn get(self) -> T {
        // SAFETY: the caller's promise.
        if IS_BF16 { Half::BF16 } else { Half::F16 }.widen(unsafe { *self.0.0 })
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S) -> T::Native<S> {
        let mut vector = T::Native::splat(simd, T::zero());
        for (lane, value) in (0..).zip(vector.as_mut_slice()) {
            // SAFETY: the caller's promise.
            *value = unsafe { Self(self.0.at(lane)).get() };
        }
        vector
    }

    /// The odd and the even bf16 are each one instruction from f32.
    #[inline(always)]
    unsafe fn load_two<S: Simd>(self, simd: S) -> [T::Native<S>; 2] {
        if !IS_BF16 {
            let next = Self(self.0.at(T::Native::<S>::LEN as isize));
            // SAFETY: the caller's promise.
            return unsafe { [Factor::<T>::load(self, simd), Factor::<T>::load(next, simd)] };
        }
        // SAFETY: the caller's promise. Half floats are computed on as f32, whose vectors are as long as those of u32.
        unsafe {
            let pairs = self.0.0.cast::<S::u32s>().read_unaligned();
            [transmute_copy(&(pairs << 16)), transmute_copy(&(pairs & 0xffff_0000))]
        }
    }
}
