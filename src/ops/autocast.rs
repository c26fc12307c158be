//! Mixed precision as users see it.

use super::views::CAST;
use crate::eager::{Narrowed, autocast as mode};
use crate::tensor::DType;

/// Runs `body` in mixed precision: products, convolutions and attention run in `dtype`, f16 or bf16, while weights and
/// their gradients stay as they are.
///
/// | within `body` | |
/// |---|---|
/// | products, convolutions and attention | take their operands as `dtype`, add up in f32, and return `dtype` |
/// | sums, statistics, normalisations, softmax, losses, `exp`, `log`, `pow`, linear algebra, and ops of your own | run in f32 |
/// | all other ops | keep their inputs' dtype. Where a half float meets an f32, the result is f32 |
/// | a value that is assigned | takes its variable's dtype |
/// | the state of a loop, and the result of a branch | are f32 |
/// | f64 and integers | are left alone |
///
/// ```
/// use gradtape::prelude::*;
///
/// let (w, x) = (Variable::new(Tensor::ones([3, 2], DType::F32)), Tensor::ones([4, 3], DType::F32));
/// let tape = GradientTape::new();
/// let loss = autocast(DType::BF16, || {
///     let y = x.matmul(&w);
///     assert_eq!(y.dtype(), DType::BF16);
///     y.sum(..)
/// });
/// assert_eq!(tape.gradient(&loss, &w)?, Tensor::full([3, 2], 4.0, DType::F32));
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// Derivatives follow the dtypes of the forward pass, whether they are taken within `body` or after it. A weight is
/// converted once within the outermost call, and again only if it changes. Calls nest, and with `DType::F32` a part of
/// a model runs wholly in f32.
///
/// # Panics
/// Unless `dtype` is f16, bf16 or f32.
#[track_caller]
pub fn autocast<R>(dtype: DType, body: impl FnOnce() -> R) -> R {
    assert!(mode::converts(dtype), "autocast runs products in f16, bf16 or f32, not {dtype}");
    let _mode = (mode::enter(dtype, &CAST), Narrowed::keep_in(Some(Narrowed::current().unwrap_or_default())));
    body()
}
