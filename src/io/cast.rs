//! Converting stored values to another dtype.

use crate::error::error;
use crate::ops::validate::unravel;
use crate::{DType, Result, Tensor};

/// The values in `dtype`, in main memory, to be stored. They may be rounded, and no gradient passes.
///
/// # Errors
/// `OutOfRange` if one would overflow.
pub fn cast_in_range(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let tensor = tensor.fetched()?;
    if tensor.dtype() == dtype || dtype == DType::Bool {
        return Ok(tensor.in_dtype(dtype)?.into_owned());
    }
    let (tensor, result) = (tensor.row_major()?, tensor.converted(dtype)?);
    // In pieces, as a copy of a large tensor in f64 might not fit in memory.
    const PIECE: usize = 1 << 16;
    for start in (0..tensor.numel()).step_by(PIECE) {
        let len = PIECE.min(tensor.numel() - start);
        let piece =
            |whole: &Tensor| whole.view(&[len], [1].into_iter().collect(), start as isize).converted(dtype.widest());
        let (before, after) = (piece(&tensor)?, piece(&result)?);
        let is_lost = |(before, after): (&f64, &f64)| match dtype.is_differentiable() {
            true => before.is_finite() && !after.is_finite(),
            false => before.trunc() != *after,
        };
        if let Some(at) = before.reals().iter().zip(after.reals()).position(is_lost) {
            let (value, index) = (before.reals::<f64>()[at], unravel(start + at / dtype.part_count(), tensor.shape()));
            return Err(error!(
                OutOfRange,
                "{value:e}, at index {index:?}, does not fit in {dtype}: use a wider dtype"
            ));
        }
    }
    Ok(result)
}
