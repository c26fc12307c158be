//! Dynamic loss scaling. Small gradients vanish in f16, so the backward pass starts from a large factor, which is then
//! divided out. The factor follows the largest at which nothing overflows.

use crate::{Code, DType, Error, Gradients, Result, Rollback, Tensor, Variable, module};

const FIRST: f32 = 65536.0;
const LARGEST: f32 = FIRST * FIRST;
/// The factor doubles after this many steps with no overflow.
const PATIENCE: i64 = 200;
/// The `n`th overflow of one step halves the factor `n` times, so this many reach any that could help.
const MOST_RETRIES: i32 = 9;

pub(super) struct LossScale {
    factor: Variable,
    good_steps: Variable,
}

module!(LossScale { factor, good_steps });

impl LossScale {
    pub(super) fn new() -> Self {
        Self { factor: Variable::buffer(Tensor::new(FIRST)), good_steps: Variable::buffer(Tensor::new(0i64)) }
    }

    /// The gradients of a loss, which `differentiate` finds from a multiple of it.
    pub(super) fn gradients(
        &self,
        loss: &Tensor,
        differentiate: impl FnOnce(&Tensor) -> Result<Gradients>,
    ) -> Result<Gradients> {
        let factor = self.factor.read();
        let like = |x: &Tensor| factor.clone().into_dtype(x.dtype().widened());
        let scaled = differentiate(&(loss.widened() * like(loss)))?;
        Ok(scaled.map(|gradient| {
            let (dtype, factor) = (gradient.dtype(), like(&gradient));
            (gradient.into_dtype(factor.dtype()) / factor).into_dtype(dtype)
        }))
    }

    /// Takes a step, and for as long as a gradient overflows, undoes it and takes it again with a smaller factor.
    pub(super) fn until_finite<T>(&self, undo: &Rollback, step: impl Fn() -> Result<T>) -> Result<T> {
        let (before, mut result) = (Rollback::new([&self.factor, &self.good_steps]), step());
        for retry in 1..=MOST_RETRIES {
            if !result.as_ref().is_err_and(is_overflow) {
                break;
            }
            undo.restore();
            self.factor.assign(&self.factor * 0.5f64.powi(retry));
            self.good_steps.assign(0);
            result = step();
        }
        if result.is_ok() {
            let good_steps = &self.good_steps + 1;
            let grows = good_steps.ge(PATIENCE);
            self.factor.assign(&self.factor * (grows.cast(DType::F32) + 1.0));
            self.factor.assign(self.factor.read().clamp(f32::MIN_POSITIVE, LARGEST));
            self.good_steps.assign(grows.select(0, good_steps));
            before.commit();
        }
        result
    }

    /// The factor is 1 until the result is dropped, so that a search for the cause of a failure does not blame it.
    pub(super) fn set_aside(&self) -> Rollback {
        let before = Rollback::new([&self.factor]);
        self.factor.assign(1.0);
        before
    }
}

/// Whether it is the failure of a check of a gradient, in this process or another.
fn is_overflow(error: &Error) -> bool {
    error.code() == Code::InvalidArgument && error.message().contains("`gradient of ")
}
