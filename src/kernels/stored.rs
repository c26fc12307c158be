//! Slices that a kernel computes on as `T`, whether they hold that or half floats.
//!
//! Which it is, is known only when the program runs, so each kernel is compiled once for f32 and both half floats.

use std::ops::Range;

use super::halves::Half;
use super::math::Real;
use super::threads::SharedMut;

#[derive(Clone, Copy)]
pub(crate) enum Stored<'a, T> {
    Wide(&'a [T]),
    Half(Half, &'a [u16]),
}

impl<T> Stored<'_, T> {
    pub(crate) fn half(&self) -> Option<Half> {
        match *self {
            Self::Wide(_) => None,
            Self::Half(half, _) => Some(half),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Wide(values) => values.len(),
            Self::Half(_, bits) => bits.len(),
        }
    }
}

impl<'a, T: Real> Stored<'a, T> {
    #[inline(always)]
    pub(crate) fn get(self, index: usize) -> T {
        match self {
            Self::Wide(values) => values[index],
            Self::Half(half, bits) => half.widen(bits[index]),
        }
    }

    /// Fills `to` with the elements from `start` on.
    #[inline(always)]
    pub(crate) fn copy_to(self, start: usize, to: &mut [T]) {
        let range = start..start + to.len();
        match self {
            Self::Wide(values) => to.copy_from_slice(&values[range]),
            Self::Half(half, bits) => half.widen_all(&bits[range], to),
        }
    }

    /// Some elements where they lie, or else widened into the start of `spare`.
    #[inline(always)]
    pub(crate) fn read<'s>(self, range: Range<usize>, spare: &'s mut [T]) -> &'s [T]
    where
        'a: 's,
    {
        match self {
            Self::Wide(values) => &values[range],
            Self::Half(half, bits) => {
                let wide = &mut spare[..range.len()];
                half.widen_all(&bits[range], wide);
                wide
            }
        }
    }
}

/// A kernel's output, which its tasks share.
pub(crate) enum Target<'a, T> {
    Wide(SharedMut<'a, T>),
    Half(Half, SharedMut<'a, u16>),
}

impl<'a, T> From<&'a mut [T]> for Target<'a, T> {
    fn from(values: &'a mut [T]) -> Self {
        Self::Wide(SharedMut::new(values))
    }
}

impl<T> Target<'_, T> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Wide(values) => values.len(),
            Self::Half(_, bits) => bits.len(),
        }
    }

    /// The elements from `start` on.
    pub(crate) fn tail(&mut self, start: usize) -> Target<'_, T> {
        let range = start..self.len();
        // SAFETY: the result borrows all of this target.
        unsafe {
            match self {
                Self::Wide(values) => values.slice(range).into(),
                Self::Half(half, bits) => Target::Half(*half, SharedMut::new(bits.slice(range))),
            }
        }
    }
}

impl<T: Real> Target<'_, T> {
    /// Has `fill` write some elements where they lie, or else in `spare`, from which they are then rounded.
    ///
    /// # Safety
    /// No other thread may use this range meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn fill(&self, range: Range<usize>, spare: &mut [T], fill: impl FnOnce(&mut [T])) {
        let wide = match self {
            // SAFETY: the caller's promise.
            Self::Wide(values) => unsafe { values.slice(range.clone()) },
            Self::Half(..) => &mut spare[..range.len()],
        };
        fill(wide);
        if let Self::Half(half, bits) = self {
            // SAFETY: the caller's promise.
            half.narrow_all(wide, unsafe { bits.slice(range) });
        }
    }

    /// # Safety
    /// No other thread may use these elements meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn write(&self, start: usize, from: &[T]) {
        let range = start..start + from.len();
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Wide(values) => values.slice(range).copy_from_slice(from),
                Self::Half(half, bits) => half.narrow_all(from, bits.slice(range)),
            }
        }
    }
}
