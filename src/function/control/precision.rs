//! Control flow in mixed precision. Which values are half floats there depends on the ops that made them, so all that
//! a branch returns or a loop carries is f32.

use crate::eager::autocast::Suspended;
use crate::error::Result;
use crate::function::tensors::{Returned, Tensors};

impl Suspended {
    #[track_caller]
    pub(super) fn widened<T: Tensors>(&self, mut tensors: T) -> T {
        if self.was_on() {
            tensors.visit_tensors(&mut |x| {
                if x.dtype().is_half() {
                    *x = x.presence_flag().map_or_else(|| x.widened(), |flag| x.widened().present_if(&flag));
                }
            });
        }
        tensors
    }

    /// Runs a branch, or a step of a loop, of the user's.
    pub(super) fn carried<R: Returned>(&self, body: impl FnOnce() -> R) -> Result<R::Value> {
        Ok(self.widened(self.resume(body).into_value()?))
    }
}
