//! The matrix exponential. How often it squares depends on the data, so it stands above control flow.

use crate::eager::autocast;
use crate::error::{Result, ensure};
use crate::function::while_loop;
use crate::ops::{Keep, or_refuse};
use crate::tensor::{DType, Tensor};

/// Taylor's series is summed in so many blocks of four terms. With a norm of 1, the next term is below 10⁻¹⁸.
const BLOCKS: usize = 5;

impl Tensor {
    /// The exponential of each square matrix in the last two axes, by scaling and squaring. It is computed in f64.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let shear = Tensor::new([[0.0, 3.0], [0.0, 0.0]]);
    /// assert_eq!(shear.expm(), Tensor::new([[1.0, 3.0], [0.0, 1.0]]));
    /// ```
    #[track_caller]
    pub fn expm(&self) -> Tensor {
        or_refuse("Expm", &[self], exponential(self))
    }
}

#[track_caller]
fn exponential(given: &Tensor) -> Result<Tensor> {
    ensure!(given.dtype().is_differentiable(), "it is not defined for {}: `cast` to a float first", given.dtype());
    ensure!(matches!(given.shape(), [.., m, n] if m == n), "the last two axes must be a square matrix");
    if given.numel() == 0 {
        return Ok(given.clone());
    }
    let _exact = autocast::suspend();
    let a = given.cast(given.dtype().widest());
    let norm = a.stop_gradient().abs().sum(Keep(-2)).max(Keep(-1));
    let halvings = norm.is_finite().select(norm.maximum(1.0), 1.0).log2().ceil();
    let scale = Tensor::scalar(0.5, halvings.dtype()).pow(&halvings).cast(a.dtype());
    let (power, _) = while_loop(
        (taylor(a * scale), halvings.cast(DType::I32)),
        |(_, left)| left.max(..).gt(0),
        |(power, left)| (left.gt(0).select(power.matmul(&power), power), left - 1),
    )?;
    Ok(power.into_dtype(given.dtype()))
}

/// By Paterson and Stockmeyer's rule, which takes seven products.
#[track_caller]
fn taylor(a: Tensor) -> Tensor {
    let (identity, square) = (Tensor::eye(a.shape()[a.rank() - 1], a.dtype()).placed_like(&a), a.matmul(&a));
    let (cube, fourth) = (square.matmul(&a), square.matmul(&square));
    let block = |index: usize| {
        let coefficient = |k: usize| (1..=4 * index + k).map(|factor| factor as f64).product::<f64>().recip();
        &cube * coefficient(3) + &square * coefficient(2) + &a * coefficient(1) + &identity * coefficient(0)
    };
    (0..BLOCKS - 1).rev().fold(block(BLOCKS - 1), |sum, index| sum.matmul(&fourth) + block(index))
}
