//! Numbers that depend on a shape, for composed functions and gradients.
//!
//! In a trace they are computed from shapes by ops, so that graphs traced at two sizes differ only in shapes. The
//! passes fold them into constants again.

use std::panic::Location;

use super::or_refuse;
use crate::eager::Scope;
use crate::error::OrPanic;
use crate::tensor::{DType, Tensor};

impl Tensor {
    /// The product of some sizes, as a scalar to be used with this tensor.
    #[track_caller]
    pub(crate) fn count_of(&self, sizes: &[usize], dtype: DType) -> Tensor {
        let Some(one) = self.traced_one() else {
            return Tensor::scalar(sizes.iter().product::<usize>() as i64, dtype);
        };
        let mut count = one;
        for &size in sizes {
            count = count.broadcast_to([size]).sum(0);
        }
        count.into_dtype(dtype)
    }

    /// The i64s `0..len`, to be used with this tensor.
    #[track_caller]
    pub(crate) fn positions(&self, len: usize) -> Tensor {
        if let Some(one) = self.traced_one() {
            return one.broadcast_to([len]).cumsum(0) - 1;
        }
        let positions = Tensor::build(&[len], |out| out.iter_mut().zip(0i64..).for_each(|(out, at)| *out = at));
        or_refuse("Positions", &[self], positions).placed_like(self)
    }

    /// If ops on this tensor are being traced, an i64 1 on which they are too.
    #[track_caller]
    fn traced_one(&self) -> Option<Tensor> {
        let backend = Scope::current().filter(|_| self.is_opaque())?;
        backend.symbol_for(&Tensor::new(1i64), Location::caller()).or_panic()
    }
}
