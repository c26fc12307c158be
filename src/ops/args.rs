//! Axes and lists of integers, in the forms that read best at a call.

use std::ops::RangeFull;

use crate::error::{Result, ensure};

/// One integer or several: an array, slice or `Vec` of `i32`, `i64`, `isize` or `usize`, or a tuple that mixes them.
pub trait Ints: ToInts {}

impl<T: ToInts> Ints for T {}

pub trait ToInts {
    fn to_ints(&self) -> Vec<i64>;
}

pub trait Int: Copy {
    fn to_i64(self) -> i64;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Int for $type {
            fn to_i64(self) -> i64 {
                self.try_into().unwrap_or(i64::MAX)
            }
        }

        impl ToInts for $type {
            fn to_ints(&self) -> Vec<i64> {
                vec![self.to_i64()]
            }
        }
    )+};
}

integers!(i32, i64, isize, usize);

impl<I: Int> ToInts for [I] {
    fn to_ints(&self) -> Vec<i64> {
        self.iter().map(|int| int.to_i64()).collect()
    }
}

impl<I: Int> ToInts for Vec<I> {
    fn to_ints(&self) -> Vec<i64> {
        self[..].to_ints()
    }
}

impl<T: ToInts + ?Sized> ToInts for &T {
    fn to_ints(&self) -> Vec<i64> {
        (**self).to_ints()
    }
}

// One length at a time, so that a bare `[]` has a single meaning and needs no annotation.
impl ToInts for [usize; 0] {
    fn to_ints(&self) -> Vec<i64> {
        Vec::new()
    }
}

macro_rules! arrays_and_tuples {
    ($($len:literal: $($I:ident $field:tt)+;)+) => {$(
        impl<I: Int> ToInts for [I; $len] {
            fn to_ints(&self) -> Vec<i64> {
                self[..].to_ints()
            }
        }

        impl<$($I: Int),+> ToInts for ($($I,)+) {
            fn to_ints(&self) -> Vec<i64> {
                vec![$(self.$field.to_i64()),+]
            }
        }
    )+};
}

arrays_and_tuples! {
    1: A 0;
    2: A 0 B 1;
    3: A 0 B 1 C 2;
    4: A 0 B 1 C 2 D 3;
    5: A 0 B 1 C 2 D 3 E 4;
    6: A 0 B 1 C 2 D 3 E 4 F 5;
    7: A 0 B 1 C 2 D 3 E 4 F 5 G 6;
    8: A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7;
}

/// The axes of a reduction: `..` for all, one as in `-1`, several as in `[0, 2]`, or any of those in a [`Keep`].
pub trait Axes: ToAxes {}

impl<T: ToAxes> Axes for T {}

pub trait ToAxes {
    /// The axes, and whether they are kept.
    fn to_axes(&self, rank: usize) -> (Vec<i64>, bool);
}

/// Keeps the reduced axes, with size 1, so that the result broadcasts against the input: `x.sum(Keep(-1))`.
#[derive(Clone, Copy, Debug)]
pub struct Keep<A>(pub A);

impl ToAxes for RangeFull {
    fn to_axes(&self, rank: usize) -> (Vec<i64>, bool) {
        ((0..rank as i64).collect(), false)
    }
}

impl<T: ToInts> ToAxes for T {
    fn to_axes(&self, _: usize) -> (Vec<i64>, bool) {
        (self.to_ints(), false)
    }
}

impl<A: Axes> ToAxes for Keep<A> {
    fn to_axes(&self, rank: usize) -> (Vec<i64>, bool) {
        (self.0.to_axes(rank).0, true)
    }
}

/// The position of an axis that may count from the end.
pub(crate) fn axis_index(axis: i64, rank: usize) -> Result<usize> {
    ensure!((-(rank as i64)..rank as i64).contains(&axis), "axis {axis} is out of range for rank {rank}");
    Ok(axis.rem_euclid(rank as i64) as usize)
}

/// For each axis, whether it is listed. As in PyTorch, a scalar may be given axis 0 or -1.
pub(crate) fn axis_mask(axes: &[i64], rank: usize) -> Result<Vec<bool>> {
    let mut listed = vec![false; rank.max(1)];
    for &axis in axes {
        let index = if rank == 0 && matches!(axis, 0 | -1) { 0 } else { axis_index(axis, rank)? };
        ensure!(!std::mem::replace(&mut listed[index], true), "axis {index} appears twice in {axes:?}");
    }
    listed.truncate(rank);
    Ok(listed)
}

/// Axes that [`axis_mask`] has accepted, as positions in rising order.
pub(crate) fn listed_axes(axes: &[i64], rank: usize) -> Vec<usize> {
    (0..rank).filter(|&axis| axes.iter().any(|listed| listed.rem_euclid(rank as i64) == axis as i64)).collect()
}

/// The sizes before, at and after an axis, each multiplied out.
pub(crate) fn around_axis(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}

/// [`around_axis`] for an axis as the user gave it. A scalar counts as one line of one element.
pub(crate) fn lines_along(shape: &[usize], axis: i64) -> Result<[usize; 3]> {
    match (shape, axis) {
        ([], 0 | -1) => Ok([1, 1, 1]),
        _ => Ok(around_axis(shape, axis_index(axis, shape.len())?)),
    }
}
