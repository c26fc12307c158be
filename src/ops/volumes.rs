//! Convolution and pooling along three axes, composed from those along two.

use super::convolution::{CONV, CONV_TRANSPOSE};
use super::indexing::TAKE_ADD;
use super::pooling::{AVG_POOL, MAX_POOL, Pool};
use super::{ConvOptions, MaybeOperand, Operand, or_refuse};
use crate::eager::{Attr, Attrs, Op, attrs, run, run_all, run_with_optional};
use crate::error::{Result, ensure};
use crate::tensor::Tensor;

impl Tensor {
    /// Slides a weight `[outputs, channels / groups, layers, rows, columns]` through
    /// `[batch, channels, depth, height, width]`, without flipping it. The batch axis may be left out, and the bias may
    /// be `None`. It copies the input once for each layer of the weight.
    ///
    /// # Panics
    /// As [`conv2d`](Self::conv2d) does.
    #[track_caller]
    pub fn conv3d(&self, weight: impl Operand, bias: impl MaybeOperand, options: impl AsRef<ConvOptions>) -> Tensor {
        let (weight, bias) = (weight.into_input(self.dtype()), bias.into_optional_input(self.dtype()));
        self.through_volume(&CONV, &weight, bias.as_deref(), options.as_ref())
    }

    /// The transpose of [`conv3d`](Self::conv3d), with a weight `[channels, outputs / groups, layers, rows, columns]`.
    ///
    /// # Panics
    /// As [`conv_transpose2d`](Self::conv_transpose2d) does.
    #[track_caller]
    pub fn conv_transpose3d(
        &self,
        weight: impl Operand,
        bias: impl MaybeOperand,
        options: impl AsRef<ConvOptions>,
    ) -> Tensor {
        let (weight, bias) = (weight.into_input(self.dtype()), bias.into_optional_input(self.dtype()));
        self.through_volume(&CONV_TRANSPOSE, &weight, bias.as_deref(), options.as_ref())
    }

    /// The maximum under each window through `[batch, channels, depth, height, width]`, where the batch axis is optional.
    ///
    /// # Panics
    /// As [`max_pool2d`](Self::max_pool2d) does.
    #[track_caller]
    pub fn max_pool3d(&self, pool: impl Into<Pool>) -> Tensor {
        self.pooled_volume("MaxPool3d", &MAX_POOL, pool.into().max_attrs(3))
    }

    /// The mean under each window through `[batch, channels, depth, height, width]`, where the batch axis is optional.
    ///
    /// # Panics
    /// As [`max_pool2d`](Self::max_pool2d) does.
    #[track_caller]
    pub fn avg_pool3d(&self, pool: impl Into<Pool>) -> Tensor {
        self.widened().pooled_volume("AvgPool3d", &AVG_POOL, pool.into().average_attrs(3)).into_dtype(self.dtype())
    }

    #[track_caller]
    fn through_volume(&self, op: &Op, weight: &Tensor, bias: Option<&Tensor>, options: &ConvOptions) -> Tensor {
        if self.rank() == 4 {
            return self.unsqueeze(0).through_volume(op, weight, bias, options).squeeze(0);
        }
        let name = if *op == CONV { "Conv3d" } else { "ConvTranspose3d" };
        let attrs = or_refuse(name, &[self, weight], checked(self, weight, bias, options, *op == CONV_TRANSPOSE));
        let convolve = if *op == CONV { convolve } else { convolve_transposed };
        or_refuse(name, &[self, weight], convolve(self, weight, bias, &attrs))
    }

    /// Each layer is pooled, and then each column of the results.
    #[track_caller]
    fn pooled_volume(&self, name: &str, op: &'static Op, attrs: Result<Attrs>) -> Tensor {
        let pooled = attrs.and_then(|attrs| {
            ensure!(matches!(self.rank(), 4 | 5), "the input must have 5 axes, or one fewer with no batch");
            let (leading, &[channels, depth, height, width]) = self.shape().split_last_chunk().expect("it has four");
            let layers = self.reshape([leading, &[channels * depth, height, width]].concat());
            let layers = run_all(op, vec![layers.into()], across(&attrs))?.swap_remove(0);
            let (_, &[height, width]) = layers.shape().split_last_chunk().expect("it is an image");
            let columns = layers.reshape([leading, &[channels, depth, height * width]].concat());
            let pooled = run_all(op, vec![columns.into()], downwards(&attrs))?.swap_remove(0);
            Ok(pooled.reshape([&pooled.shape()[..pooled.rank() - 1], &[height, width]].concat()))
        });
        or_refuse(name, &[self], pooled)
    }
}

/// What the op along two axes cannot see, or would report in its own sizes.
fn checked(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: &ConvOptions,
    transposed: bool,
) -> Result<Attrs> {
    ensure!(weight.rank() == 5, "the weight must have 5 axes");
    ensure!(x.rank() == 5, "the input must have 5 axes, or one fewer with no batch");
    let ([first, second, layers, _, _], channels, groups) = (weight.dims(), x.shape()[1], options.groups);
    ensure!(layers > 0, "the kernel, of size {:?}, is empty", &weight.shape()[2..]);
    ensure!(groups > 0 && first.is_multiple_of(groups), "{first} channels do not divide into {groups} groups");
    let all = second.saturating_mul(groups);
    let [taken, outputs] = if transposed { [first, all] } else { [all, first] };
    ensure!(channels == taken, "the input has {channels} channels, but the weight takes {taken} in {groups} group(s)");
    let fits = bias.is_none_or(|bias| bias.shape() == [outputs]);
    ensure!(fits, "the bias must have the shape [{outputs}], a value for each output channel");
    options.to_attrs(&weight.shape()[2..], transposed)
}

/// The same attributes, with each list of one for each axis changed.
fn relisted(attrs: &Attrs, change: impl Fn(&str, &[i64]) -> [i64; 2]) -> Attrs {
    attrs.iter().fold(attrs.clone(), |changed, (name, attr)| match attr {
        Attr::Ints(list) => changed.with(name.to_owned(), change(name, list)),
        _ => changed,
    })
}

/// The attributes for height and width.
fn across(attrs: &Attrs) -> Attrs {
    relisted(attrs, |_, list| [list[1], list[2]])
}

/// The attributes for pooling along depth alone, after [`across`] has applied any fixed divisor.
fn downwards(attrs: &Attrs) -> Attrs {
    let attrs = relisted(attrs, |name, list| [list[0], i64::from(name != "padding")]);
    match attrs.get("divisor_override") {
        Some(Attr::Int(1..)) => attrs.with("divisor_override", 1),
        _ => attrs,
    }
}

/// How a convolution's window moves along depth.
struct Depth {
    layers: usize,
    stride: usize,
    dilation: usize,
    padding: [i64; 2],
}

impl Depth {
    fn new(weight: &Tensor, attrs: &Attrs) -> Self {
        let [stride, dilation, start, end] =
            ["stride", "dilation", "start_padding", "end_padding"].map(|name| attrs.ints(name)[0]);
        Self { layers: weight.shape()[2], stride: stride as usize, dilation: dilation as usize, padding: [start, end] }
    }

    fn span(&self) -> usize {
        (self.layers - 1) * self.dilation + 1
    }

    /// `[places, layers]`: the depth under each layer of the window, at each of its places.
    #[track_caller]
    fn reached(&self, x: &Tensor, places: usize) -> Tensor {
        x.positions(places).unsqueeze(1) * self.stride + x.positions(self.layers) * self.dilation
    }

    /// With a `sign` of -1, it crops.
    #[track_caller]
    fn padded(&self, x: &Tensor, sign: i64) -> Tensor {
        if self.padding == [0, 0] {
            return x.clone();
        }
        x.pad([[0; 2], [0; 2], self.padding.map(|width| sign * width), [0; 2], [0; 2]], 0)
    }
}

/// The layers under a window become further channels of one image.
#[track_caller]
fn convolve(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, attrs: &Attrs) -> Result<Tensor> {
    let depth = Depth::new(weight, attrs);
    let (x, span) = (depth.padded(x, 1), depth.span());
    let [batch, channels, padded, height, width] = x.dims();
    ensure!(padded >= span, "along the depth the kernel spans {span}, but the padded input only {padded}");
    let places = (padded - span) / depth.stride + 1;
    let images = x.take(depth.reached(&x, places), 2).transpose(1, 2);
    let images = images.reshape([batch * places, channels * depth.layers, height, width]);
    let y =
        run_with_optional(&CONV, [images.into(), weight.flatten(1..3).into()], bias.map(Into::into), across(attrs))?;
    Ok(y.reshape([&[batch, places], &y.shape()[1..]].concat()).transpose(1, 2))
}

/// Each layer of the input gives an image for each layer of the weight, and those that meet add up.
#[track_caller]
fn convolve_transposed(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, attrs: &Attrs) -> Result<Tensor> {
    let (depth, [batch, channels, places, height, width]) = (Depth::new(weight, attrs), x.dims());
    ensure!(places > 0, "the input has no positions");
    let images = x.widened().transpose(1, 2).reshape([batch * places, channels, height, width]);
    let inputs = [images.into(), weight.widened().flatten(1..3).into()];
    let images = run_with_optional(&CONV_TRANSPOSE, inputs, None, across(attrs))?.widened();

    let ([_, stacked, height, width], covered) = (images.dims(), (places - 1) * depth.stride + depth.span());
    let is_empty = height * width == 0 || covered as i64 <= depth.padding[0] + depth.padding[1];
    ensure!(!is_empty, "the padding leaves an empty output");
    let outputs = stacked / depth.layers;
    let terms = images.reshape([batch, places, outputs, depth.layers, height, width]).transpose(1, 2);
    let zeros =
        Tensor::scalar(0.0, terms.dtype()).placed_like(x).broadcast_to([batch, outputs, covered, height, width]);
    let sums = run(&TAKE_ADD, [zeros.into(), depth.reached(x, places).into(), terms.into()], attrs!(axis = 2));
    let y = depth.padded(&sums, -1);
    Ok(match bias {
        Some(bias) => y + bias.widened().reshape([outputs, 1, 1, 1]),
        None => y,
    }
    .into_dtype(x.dtype()))
}
