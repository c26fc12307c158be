//! Ways to join, part, repeat and extend tensors, composed from views and slices.

use std::ops::{Bound, RangeBounds};

use super::args::{Int, axis_index, lines_along};
use super::slicing::{SLICE_ASSIGN, range_attrs};
use super::{Ints, Scalar, or_refuse};
use crate::eager::{refuse, run};
use crate::error::{Result, ensure, error};
use crate::kernels::pool::ensure_room;
use crate::tensor::{Spec, Tensor};

/// About what a view costs, with its spec and its size in the list.
const BYTES_PER_PART: usize = 256;

impl Tensor {
    /// Joins tensors of one shape along a new axis, at position `axis` of the result.
    #[track_caller]
    pub fn stack(parts: &[impl AsRef<Tensor>], axis: isize) -> Tensor {
        let parts: Vec<&Tensor> = parts.iter().map(AsRef::as_ref).collect();
        let Some(first) = parts.first() else { refuse("Stack", &[], error!(InvalidArgument, "there are no parts")) };
        if let Some(odd) = parts.iter().position(|part| part.spec() != first.spec()) {
            refuse("Stack", &[first, parts[odd]], error!(InvalidArgument, "parts 0 and {odd} differ"));
        }
        let position = or_refuse("Stack", &[first], axis_index(axis as i64, first.rank() + 1));
        if position < first.rank() {
            // One view of the result does the work of one for each part.
            let (before, after) = first.shape().split_at(position);
            return Tensor::concat(&parts, position as isize).reshape([before, &[parts.len()], after].concat());
        }
        let mut slabs = Vec::with_capacity(parts.len());
        for part in parts {
            slabs.push(part.unsqueeze(axis));
        }
        Tensor::concat(&slabs, axis)
    }

    /// A view of each position along an axis, without that axis.
    #[track_caller]
    pub fn unstack(&self, axis: isize) -> Vec<Tensor> {
        let count = self.shape()[self.axis_for("Unstack", axis)];
        or_refuse("Unstack", &[self], ensure_room(count, BYTES_PER_PART, "parts"));
        let mut parts = self.split(vec![1usize; count], axis);
        for part in &mut parts {
            *part = part.squeeze(axis);
        }
        parts
    }

    /// Views of `count` parts along an axis, whose sizes differ by at most 1, with the larger ones first.
    ///
    /// # Panics
    /// If `count` is 0, or more than the axis has elements, unless it has none.
    #[track_caller]
    pub fn chunk(&self, count: usize, axis: isize) -> Vec<Tensor> {
        let size = self.shape()[self.axis_for("Chunk", axis)];
        if count == 0 || size != 0 && count > size {
            refuse("Chunk", &[self], error!(InvalidArgument, "axis {axis} cannot be cut into {count} parts"));
        }
        or_refuse("Chunk", &[self], ensure_room(count, BYTES_PER_PART, "parts"));
        self.split((0..count).map(|part| size / count + usize::from(part < size % count)).collect::<Vec<_>>(), axis)
    }

    /// Merges a range of axes into one: all of them with `..`, or all but the batch's with `1..`.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let x = Tensor::zeros([2, 3, 4], DType::F32);
    /// assert_eq!(x.flatten(1..).shape(), [2, 12]);
    /// assert_eq!(x.flatten(..-1).shape(), [6, 4]);
    /// ```
    #[track_caller]
    pub fn flatten(&self, axes: impl RangeBounds<isize>) -> Tensor {
        let bounds = [axes.start_bound().cloned(), axes.end_bound().cloned()];
        self.reshape(or_refuse("Flatten", &[self], flattened(self.shape(), bounds)))
    }

    /// Moves the elements `shift` places up an axis. Those that leave at one end come back at the other.
    #[track_caller]
    pub fn roll(&self, shift: isize, axis: isize) -> Tensor {
        let [_, size, _] = or_refuse("Roll", &[self], lines_along(self.shape(), axis as i64));
        match shift.rem_euclid(size.max(1) as isize) as usize {
            0 => self.reshape(self.shape()),
            wrapped => {
                let parts = self.split([size - wrapped, wrapped], axis);
                Tensor::concat(&[&parts[1], &parts[0]], axis)
            }
        }
    }

    /// Repeats the whole tensor along each axis. The shorter of `repeats` and the shape is padded with leading 1s.
    #[track_caller]
    pub fn tile(&self, repeats: impl Ints) -> Tensor {
        let pairs = or_refuse("Tile", &[self], tiling(self.spec(), &repeats.to_ints()));
        let spaced: Vec<_> = pairs.iter().flat_map(|&[_, size]| [1, size]).collect();
        let merged: Vec<_> = pairs.iter().map(|[times, size]| times * size).collect();
        self.reshape(spaced).broadcast_to(pairs.as_flattened()).reshape(merged)
    }

    /// Extends each axis by `[before, after]` elements that hold `value`. A negative width cuts elements off.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let x = Tensor::new([1, 2, 3]);
    /// assert_eq!(x.pad([[2, 1]], 0), Tensor::new([0, 0, 1, 2, 3, 0]));
    /// assert_eq!(x.pad_edge([[2, 1]]), Tensor::new([1, 1, 1, 2, 3, 3]));
    /// assert_eq!(x.pad_reflect([[2, 1]]), Tensor::new([3, 2, 1, 2, 3, 2]));
    /// ```
    #[track_caller]
    pub fn pad<I: Int>(&self, widths: impl AsRef<[[I; 2]]>, value: impl Scalar) -> Tensor {
        let (widths, padded) = self.padding(widths.as_ref());
        let inset = |sign: isize, sizes: &[usize]| -> Vec<[isize; 3]> {
            let margins = widths.iter().map(|pair| pair.map(|width| (sign * width).max(0)));
            margins.zip(sizes).map(|([low, high], &size)| [low, (size as isize - high).max(low), 1]).collect()
        };
        let (kept, background) = (
            self.slice(inset(-1, self.shape())),
            value.into_input(self.dtype()).into_owned().placed_like(self).broadcast_to(&padded),
        );
        run(&SLICE_ASSIGN, [background.into(), kept.into()], range_attrs(&inset(1, &padded)))
    }

    /// [`pad`](Self::pad), with copies of the nearest element.
    #[track_caller]
    pub fn pad_edge<I: Int>(&self, widths: impl AsRef<[[I; 2]]>) -> Tensor {
        self.pad_from_within(self.padding(widths.as_ref()).0, false)
    }

    /// [`pad`](Self::pad), with the mirror image in the outermost element, which is not repeated.
    ///
    /// # Panics
    /// Unless each width is less than the size of its axis.
    #[track_caller]
    pub fn pad_reflect<I: Int>(&self, widths: impl AsRef<[[I; 2]]>) -> Tensor {
        self.pad_from_within(self.padding(widths.as_ref()).0, true)
    }

    /// The checked widths, and the shape that they give.
    #[track_caller]
    fn padding<I: Int>(&self, widths: &[[I; 2]]) -> (Vec<[isize; 2]>, Vec<usize>) {
        let widths: Vec<_> = widths.iter().map(|pair| pair.map(|width| width.to_i64() as isize)).collect();
        let padded = or_refuse("Pad", &[self], padded_shape(self.spec(), &widths));
        (widths, padded)
    }

    #[track_caller]
    fn pad_from_within(&self, widths: Vec<[isize; 2]>, reflect: bool) -> Tensor {
        let mut padded = self.reshape(self.shape());
        // The last axis goes first, while there is least to copy one element at a time.
        for (axis, &[before, after]) in widths.iter().enumerate().rev().filter(|(_, pair)| **pair != [0, 0]) {
            let last = self.shape()[axis] as isize - 1;
            if last < 0 || reflect && before.max(after) > last {
                let error = error!(InvalidArgument, "axis {axis} is too short to fill widths of [{before}, {after}]");
                refuse("Pad", &[self], error);
            }
            let (along, size) = (axis as isize, self.shape()[axis]);
            let [added_before, added_after] = [before, after].map(|width| width.max(0) as usize);
            let margin = |mirrored: usize, edge: usize, width: usize| match reflect {
                true => padded.narrow(along, mirrored, width).flip(along),
                false => {
                    let shape = [&padded.shape()[..axis], &[width], &padded.shape()[axis + 1..]].concat();
                    padded.narrow(along, edge, 1).broadcast_to(shape)
                }
            };
            let (start, end) =
                (margin(1, 0, added_before), margin((size - 1).saturating_sub(added_after), size - 1, added_after));
            let len = (before + last + 1 + after) as usize;
            padded = Tensor::concat(&[&start, &padded, &end], along).narrow(along, (-before).max(0) as usize, len);
        }
        padded
    }
}

fn flattened(shape: &[usize], [start, end]: [Bound<isize>; 2]) -> Result<Vec<usize>> {
    let rank = shape.len();
    let gap = |axis: isize| if axis == rank as isize { Ok(rank) } else { axis_index(axis as i64, rank) };
    let start = match start {
        Bound::Included(axis) => gap(axis)?,
        Bound::Excluded(axis) => axis_index(axis as i64, rank)? + 1,
        Bound::Unbounded => 0,
    };
    let end = match end {
        Bound::Included(axis) => axis_index(axis as i64, rank)? + 1,
        Bound::Excluded(axis) => gap(axis)?,
        Bound::Unbounded => rank,
    };
    ensure!(start <= end, "the axes {start}..{end} run backwards");
    Ok([&shape[..start], &[shape[start..end].iter().product()], &shape[end..]].concat())
}

/// `[repeats, size]` for each axis of a tiled tensor.
fn tiling(spec: &Spec, repeats: &[i64]) -> Result<Vec<[usize; 2]>> {
    ensure!(repeats.iter().all(|&times| times >= 0), "the repeats {repeats:?} may not be negative");
    let mut pairs = vec![[1, 1]; spec.rank().max(repeats.len())];
    pairs.iter_mut().rev().zip(repeats.iter().rev()).for_each(|(pair, &times)| pair[0] = times as usize);
    pairs.iter_mut().rev().zip(spec.shape().iter().rev()).for_each(|(pair, &size)| pair[1] = size);
    spec.with_shape(pairs.as_flattened()).byte_size()?;
    Ok(pairs)
}

fn padded_shape(spec: &Spec, widths: &[[isize; 2]]) -> Result<Vec<usize>> {
    ensure!(widths.len() == spec.rank(), "it needs [before, after] for each axis, but got {widths:?}");
    let mut shape = Vec::new();
    for (axis, (&size, &[before, after])) in spec.shape().iter().zip(widths).enumerate() {
        let cut = before.min(0).unsigned_abs().saturating_add(after.min(0).unsigned_abs());
        ensure!(cut <= size, "the widths [{before}, {after}] cut off more than axis {axis} has");
        shape.push((size - cut).saturating_add(before.max(0) as usize + after.max(0) as usize));
    }
    spec.with_shape(&shape).byte_size()?;
    Ok(shape)
}
