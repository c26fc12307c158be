//! Rotary position embeddings.

use crate::{DType, Tensor};

/// Turns pairs of a query's or key's features by angles that grow with its position, so that attention depends on how
/// far apart two positions are. Feature `i` is paired with `i + features / 2`, as in Hugging Face's Llama.
///
/// Make one for each forward pass, and apply it in every layer.
///
/// ```
/// use gradtape::nn::Rotary;
/// use gradtape::prelude::*;
///
/// let rotary = Rotary::new(&Tensor::new([0, 1]), 2, 10_000.0);
/// let turned = rotary.apply(&Tensor::new([[1.0, 0.0], [1.0, 0.0]]));
/// approx::assert_abs_diff_eq!(turned, Tensor::new([[1.0, 0.0], [1f64.cos(), 1f64.sin()]]), epsilon = 1e-12);
/// ```
#[derive(Clone, Debug)]
pub struct Rotary {
    /// The cosines, and the sines with their first half negated.
    in_f64: [Tensor; 2],
    in_f32: [Tensor; 2],
}

impl Rotary {
    /// Pair `i` turns by `position / base^(2i / features)`. For inputs of `[batch, heads, time, features]`, `positions`
    /// is `[time]`, or `[batch, 1, time]` if each sequence has its own.
    ///
    /// # Panics
    /// If `features` is odd, or `base` is not positive.
    #[track_caller]
    pub fn new(positions: &Tensor, features: usize, base: f64) -> Self {
        assert!(features.is_multiple_of(2), "features turn in pairs, but there are {features}");
        assert!(base > 0.0, "the base must be positive, but is {base}");
        let rates = (0..features / 2).map(|pair| base.powf(-2.0 * pair as f64 / features as f64)).collect();
        let rates = Tensor::from_vec(rates, [features / 2]).expect("there is a rate for each pair");
        // In f32, an angle at position 100,000 would be off by a hundredth.
        let angles = positions.cast(DType::F64).unsqueeze(-1) * rates.to_device(&positions.device());
        let (cos, sin) = (angles.cos(), angles.sin());
        let in_f64 = [Tensor::concat(&[&cos, &cos], -1), Tensor::concat(&[-&sin, sin], -1)];
        Self { in_f32: in_f64.each_ref().map(|table| table.cast(DType::F32)), in_f64 }
    }

    /// `x`, turned. Half floats are turned in f32 and rounded once.
    ///
    /// # Panics
    /// If `x` is not of floats, or its last axes are not the positions and the features.
    #[track_caller]
    pub fn apply(&self, x: &Tensor) -> Tensor {
        let [cos, sin] = if x.dtype() == DType::F64 { &self.in_f64 } else { &self.in_f32 };
        let last_axes = &cos.shape()[cos.rank().saturating_sub(2)..];
        assert!(
            x.dtype().is_float() && x.shape().ends_with(last_axes),
            "this rotation takes floats whose last axes are {last_axes:?}, but got {}",
            x.spec()
        );
        let (wide, half) = (x.cast(cos.dtype()), cos.shape()[cos.rank() - 1] / 2);
        let partners = Tensor::concat(&[wide.narrow(-1, half, half), wide.narrow(-1, 0, half)], -1);
        (wide * cos + partners * sin).cast(x.dtype())
    }
}
