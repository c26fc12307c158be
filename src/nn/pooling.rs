//! Layers without variables, which shrink or reshape their input.

use super::layer::layers;
use crate::{Ints, Pool, Tensor, module};

macro_rules! pools {
    ($($type:ident $op:ident),+) => {$(
        #[doc = concat!("[`Tensor::", stringify!($op), "`] as a layer.")]
        #[derive(Clone, Debug)]
        pub struct $type {
            pool: Pool,
        }

        module!($type {} skip { pool });
        layers!($type);

        impl $type {
            /// A layer with this window: a size, or a [`Pool`] with its options.
            pub fn new(pool: impl Into<Pool>) -> Self {
                Self { pool: pool.into() }
            }

            /// Pools `x`.
            #[track_caller]
            pub fn forward(&self, x: &Tensor) -> Tensor {
                x.$op(self.pool.clone())
            }
        }
    )+};
}

pools!(MaxPool1d max_pool1d, MaxPool2d max_pool2d, MaxPool3d max_pool3d, AvgPool2d avg_pool2d, AvgPool3d avg_pool3d);

/// [`Tensor::adaptive_avg_pool2d`] as a layer.
#[derive(Clone, Debug)]
pub struct AdaptiveAvgPool2d {
    size: Vec<i64>,
}

module!(AdaptiveAvgPool2d {} skip { size });

impl AdaptiveAvgPool2d {
    /// A layer whose output has this height and width, given as one number or two.
    pub fn new(size: impl Ints) -> Self {
        Self { size: size.to_ints() }
    }

    /// Pools `x`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.adaptive_avg_pool2d(&self.size)
    }
}

/// Joins every axis but the first, the batch, into one.
#[derive(Clone, Copy, Debug)]
pub struct Flatten;

module!(Flatten {});

impl Flatten {
    /// From `[batch, ..]` to `[batch, features]`.
    ///
    /// # Panics
    /// If `x` is a scalar.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let (&batch, rest) = x.shape().split_first().expect("Flatten needs a batch axis, but got a scalar");
        x.reshape([batch, rest.iter().product()])
    }
}

layers!(AdaptiveAvgPool2d, Flatten);
