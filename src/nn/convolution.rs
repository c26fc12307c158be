//! Convolutions as layers.

use super::init;
use super::layer::layers;
use crate::{ConvOptions, Ints, Rng, Tensor, Variable, module};

macro_rules! convolutions {
    ($($(#[$doc:meta])* $type:ident: $op:ident, $axes:literal, $transposed:literal, $layout:literal;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $type {
            #[doc = concat!("`", $layout, "`.")]
            pub weight: Variable,
            /// `[outputs]`.
            pub bias: Option<Variable>,
            options: ConvOptions,
        }

        module!($type { weight, bias } skip { options });
        layers!($type);

        impl $type {
            /// A layer from `inputs` to `outputs` channels. The kernel's size is one number, or one for each axis.
            ///
            /// # Panics
            /// If the kernel's size is not that, or the groups do not divide both numbers of channels.
            #[track_caller]
            pub fn new(inputs: usize, outputs: usize, kernel: impl Ints, options: ConvOptions, rng: &Rng) -> Self {
                let channels = if $transposed { [inputs, outputs] } else { [outputs, inputs] };
                let shape = weight_shape(channels, options.group_count(), &kernel.to_ints(), $axes);
                let fan_in = shape[1..].iter().product();
                let weight = Variable::new(init::scaled_to(fan_in, shape, rng));
                Self { weight, bias: Some(Variable::new(init::scaled_to(fan_in, [outputs], rng))), options }
            }

            /// Drops the bias.
            #[must_use]
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }

            #[doc = concat!("Applies [`Tensor::", stringify!($op), "`].")]
            ///
            /// # Panics
            /// If the channels or the dtype are not the layer's, or the output would have no positions.
            #[track_caller]
            pub fn forward(&self, x: &Tensor) -> Tensor {
                x.$op(&self.weight, &self.bias, &self.options)
            }
        }
    )+};
}

convolutions! {
    /// A convolution over `[batch, channels, length]`.
    Conv1d: conv1d, 1, false, "[outputs, inputs / groups, kernel]";

    /// A convolution over `[batch, channels, height, width]`.
    ///
    /// ```
    /// use gradtape::{ConvOptions, nn::Conv2d, prelude::*};
    ///
    /// let layer = Conv2d::new(3, 16, 3, ConvOptions::new().stride(2).padding(1), &Rng::new(0));
    /// assert_eq!(layer.forward(&Tensor::zeros([2, 3, 8, 8], DType::F32)).shape(), [2, 16, 4, 4]);
    /// ```
    Conv2d: conv2d, 2, false, "[outputs, inputs / groups, height, width]";

    /// A convolution through `[batch, channels, depth, height, width]`.
    Conv3d: conv3d, 3, false, "[outputs, inputs / groups, depth, height, width]";

    /// A transposed convolution over `[batch, channels, length]`.
    ConvTranspose1d: conv_transpose1d, 1, true, "[inputs, outputs / groups, kernel]";

    /// A transposed convolution over `[batch, channels, height, width]`.
    ConvTranspose2d: conv_transpose2d, 2, true, "[inputs, outputs / groups, height, width]";

    /// A transposed convolution through `[batch, channels, depth, height, width]`.
    ConvTranspose3d: conv_transpose3d, 3, true, "[inputs, outputs / groups, depth, height, width]";
}

#[track_caller]
fn weight_shape([whole, grouped]: [usize; 2], groups: usize, kernel: &[i64], axes: usize) -> Vec<usize> {
    assert!(
        groups > 0 && whole.is_multiple_of(groups) && grouped.is_multiple_of(groups),
        "{groups} groups do not divide both {whole} and {grouped} channels"
    );
    assert!(
        [1, axes].contains(&kernel.len()) && kernel.iter().all(|&size| size > 0),
        "a kernel needs one positive size, or one for each of {axes} axes, but has {kernel:?}"
    );
    [whole, grouped / groups].into_iter().chain(kernel.iter().cycle().take(axes).map(|&size| size as usize)).collect()
}
