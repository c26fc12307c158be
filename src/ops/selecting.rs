//! Choosing and repeating slices, composed from `take`.

use super::args::axis_index;
use super::decomposing::repeat_each;
use super::{Ints, Operand, or_refuse};
use crate::eager::backend::owner;
use crate::error::{Result, ensure, error};
use crate::kernels::pool::ensure_room;
use crate::tensor::{DType, Tensor};

impl Tensor {
    /// The elements where a `bool` mask is true, in row-major order, as `x[mask]` in NumPy. A mask with only the leading
    /// axes picks slices.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let x = Tensor::new([[1, 0], [3, 4]]);
    /// assert_eq!(x.masked_select(x.gt(2))?, Tensor::new([3, 4]));
    /// assert_eq!(x.masked_select(Tensor::new([true, false]))?, Tensor::new([[1, 0]]));
    /// assert_eq!(x.nonzero()?, Tensor::new([[0i64, 0], [1, 0], [1, 1]]));
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    ///
    /// # Errors
    /// `FailedPrecondition` under a trace or `vmap`, since the result's shape depends on the mask's values.
    ///
    /// # Panics
    /// If the mask is not `bool`, or does not have this tensor's leading axes.
    #[track_caller]
    pub fn masked_select(&self, mask: impl Operand) -> Result<Tensor> {
        let mask = mask.into_input(DType::Bool);
        or_refuse("MaskedSelect", &[self, &mask], check_mask(self, &mask));
        let chosen = Tensor::from(true_places("MaskedSelect", &mask)?).placed_like(self);
        Ok(self.reshape([&[mask.numel()], &self.shape()[mask.rank()..]].concat()).take(chosen, 0))
    }

    /// The position of each element that is not zero, as the rows of an i64 `[count, rank]`, in row-major order.
    ///
    /// # Errors
    /// As for [`masked_select`](Self::masked_select).
    #[track_caller]
    pub fn nonzero(&self) -> Result<Tensor> {
        let places =
            true_places("Nonzero", &if self.dtype().is_complex() { self.ne(0.0) } else { self.cast(DType::Bool) })?;
        let positions = Tensor::build(&[places.len(), self.rank()], |out: &mut [i64]| {
            for (row, mut place) in out.chunks_exact_mut(self.rank().max(1)).zip(places.iter().copied()) {
                for (position, &size) in row.iter_mut().zip(self.shape()).rev() {
                    (*position, place) = (place % size as i64, place / size as i64);
                }
            }
        });
        Ok(positions?.placed_like(self))
    }

    /// Repeats each slice along an axis, one after another: all as often, or each by its own count. For counts that
    /// are in a tensor, pass `counts.to_vec::<i64>()`, which a trace refuses.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// assert_eq!(Tensor::new([1, 2]).repeat_interleave(2, 0), Tensor::new([1, 1, 2, 2]));
    /// assert_eq!(Tensor::new([1, 2, 3]).repeat_interleave([2, 0, 1], 0), Tensor::new([1, 1, 3]));
    /// ```
    ///
    /// # Panics
    /// If a count is negative, or there is neither one nor one for each slice.
    #[track_caller]
    pub fn repeat_interleave(&self, repeats: impl Ints, axis: isize) -> Tensor {
        or_refuse("RepeatInterleave", &[self], repeated(self, &repeats.to_ints(), axis))
    }

    /// The windows of `size` elements that start `step` apart along an axis. That axis then counts the windows, and a
    /// new last one runs through each. It is a copy.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// assert_eq!(Tensor::new([1, 2, 3, 4, 5, 6]).unfold(0, 3, 2), Tensor::new([[1, 2, 3], [3, 4, 5]]));
    /// ```
    ///
    /// # Panics
    /// If the window is longer than the axis, or `step` is 0.
    #[track_caller]
    pub fn unfold(&self, axis: isize, size: usize, step: usize) -> Tensor {
        let axis = self.axis_for("Unfold", axis);
        let places = or_refuse("Unfold", &[self], window_count(self.shape()[axis], size, step));
        let starts = self.positions(places).unsqueeze(1) * step.min(i32::MAX as usize);
        let order: Vec<_> = (0..=self.rank()).filter(|&other| other != axis + 1).chain([axis + 1]).collect();
        self.take(starts + self.positions(size), axis as isize).permute(order)
    }

    /// From `[.., channels · factor², height, width]` to `[.., channels, height · factor, width · factor]`: each run of
    /// channels becomes a square of pixels.
    ///
    /// # Panics
    /// If there are fewer than three axes, or the square of `factor` does not divide the channels.
    #[track_caller]
    pub fn pixel_shuffle(&self, factor: usize) -> Tensor {
        let (leading, [channels, height, width]) = or_refuse("PixelShuffle", &[self], squares(self.shape(), factor));
        let spread = self.reshape([leading.iter().product::<usize>() * channels, factor, factor, height, width]);
        spread.permute([0, 3, 1, 4, 2]).reshape([leading, &[channels, height * factor, width * factor]].concat())
    }
}

fn check_mask(x: &Tensor, mask: &Tensor) -> Result<()> {
    ensure!(mask.dtype() == DType::Bool, "the mask must be bool");
    ensure!(x.shape().starts_with(mask.shape()), "the mask must have the tensor's shape, or its leading axes");
    Ok(())
}

/// The row-major number of each true element.
#[track_caller]
fn true_places(name: &str, mask: &Tensor) -> Result<Vec<i64>> {
    if owner(mask).is_some_and(|backend| backend.is_tracer()) {
        return Err(error!(
            FailedPrecondition,
            "{name}({}): the shape of the result depends on the data, so it cannot be traced, at {}. \
             Keep the shape, and mask with `select`",
            mask.spec(),
            std::panic::Location::caller()
        ));
    }
    let flags = mask.fetched()?.to_vec::<bool>();
    Ok((0..).zip(flags).filter_map(|(place, flag)| flag.then_some(place)).collect())
}

#[track_caller]
fn repeated(x: &Tensor, repeats: &[i64], axis: isize) -> Result<Tensor> {
    let axis = axis_index(axis as i64, x.rank())?;
    let len = x.shape()[axis];
    ensure!(repeats.iter().all(|&times| times >= 0), "the repeats may not be negative");
    if let &[times] = repeats {
        ensure!(len.checked_mul(times as usize).is_some(), "{times} repeats are too many");
        return Ok(repeat_each(x, axis, times as usize));
    }
    ensure!(repeats.len() == len, "there must be one count, or one for each of {len} slices, not {}", repeats.len());
    ensure_room(repeats.iter().fold(0, |total: usize, &times| total.saturating_add(times as usize)), 8, "repeats")?;
    let slices = (0i64..).zip(repeats).flat_map(|(slice, &times)| std::iter::repeat_n(slice, times as usize));
    Ok(x.take(Tensor::from(Vec::from_iter(slices)).placed_like(x), axis as isize))
}

fn window_count(len: usize, size: usize, step: usize) -> Result<usize> {
    ensure!(step > 0, "the step must be at least 1");
    ensure!(size <= len, "a window of {size} does not fit in an axis of {len}");
    Ok((len - size) / step + 1)
}

/// The leading axes, and the channels after a shuffle with the height and width before it.
fn squares(shape: &[usize], factor: usize) -> Result<(&[usize], [usize; 3])> {
    let Some((leading, &[channels, height, width])) = shape.split_last_chunk() else {
        return Err(error!(InvalidArgument, "the input must be [.., channels, height, width]"));
    };
    let square = factor.saturating_mul(factor);
    ensure!(square > 0 && channels.is_multiple_of(square), "{channels} channels do not fill squares of side {factor}");
    Ok((leading, [channels / square, height, width]))
}
