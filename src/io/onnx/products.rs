//! Contractions and convolutions.

use super::model::Attribute::{Int, Ints};
use super::model::Attributes;
use super::writer::{Value, ints};
use crate::eager::Stencil;

pub(super) fn contract<'w>(
    operands: [Value<'w>; 2],
    batch: &[Vec<usize>; 2],
    summed: &[Vec<usize>; 2],
    result: &[usize],
) -> Value<'w> {
    let [left, right] = [0, 1].map(|side| {
        let (x, batch, summed) = (operands[side].factor(), &batch[side], &summed[side]);
        let own = Vec::from_iter((0..x.rank()).filter(|axis| !batch.contains(axis) && !summed.contains(axis)));
        let (shape, matrix) = (x.shape(), if side == 0 { [&own, summed] } else { [summed, &own] });
        let lens = matrix.map(|axes| axes.iter().map(|&axis| shape[axis]).product());
        let matrices = Vec::from_iter(batch.iter().map(|&axis| shape[axis]).chain(lens));
        x.permute(&[&batch[..], matrix[0], matrix[1]].concat()).reshape(&matrices)
    });
    left.op("MatMul", &[right]).reshape(result)
}

fn each(stencils: &[Stencil], field: impl Fn(&Stencil) -> isize) -> Vec<i64> {
    stencils.iter().map(|stencil| field(stencil) as i64).collect()
}

fn sliding(stencils: &[Stencil], groups: usize) -> Attributes {
    let [strides, dilations] = [each(stencils, |it| it.stride as isize), each(stencils, |it| it.dilation as isize)];
    vec![("strides", Ints(strides)), ("dilations", Ints(dilations)), ("group", Int(groups as i64))]
}

/// Images with the padding of the stencils, times `sign`.
fn padded<'w>(x: Value<'w>, stencils: &[Stencil], sign: isize) -> Value<'w> {
    let [before, after] = [0, 1].map(|end| [vec![0, 0], each(stencils, |it| sign * it.padding[end])].concat());
    x.pad([&before, &after], x.number(0.0))
}

/// Of an image, a weight and perhaps a bias.
pub(super) fn convolution<'w>(operands: &[Value<'w>], stencils: &[Stencil], groups: usize) -> Value<'w> {
    let (operands, mut attributes) = (Vec::from_iter(operands.iter().map(|it| it.factor())), sliding(stencils, groups));
    let x = operands[0];
    attributes.push(("kernel_shape", Ints(each(stencils, |it| it.size as isize))));
    // The padding of a gradient may be negative, and may depend on the size.
    if stencils.iter().any(|it| it.padding[1] < 0 || x.writer.style.is_general && it.stride > 1) {
        return padded(x, stencils, 1).with("Conv", &operands[1..], attributes);
    }
    attributes.push(("pads", Ints([0, 1].map(|end| each(stencils, |it| it.padding[end])).concat())));
    x.with("Conv", &operands[1..], attributes)
}

/// Likewise.
pub(super) fn transposed_convolution<'w>(operands: &[Value<'w>], stencils: &[Stencil], groups: usize) -> Value<'w> {
    let (operands, mut attributes) = (Vec::from_iter(operands.iter().map(|it| it.factor())), sliding(stencils, groups));
    let x = operands[0];
    attributes.push(("kernel_shape", Ints(each(stencils, |it| it.size as isize))));
    if stencils.iter().any(|it| -it.padding[1] >= it.stride as isize || x.writer.style.is_general && it.stride > 1) {
        let image = padded(x.with("ConvTranspose", &operands[1..2], attributes), stencils, -1);
        let by_channel = |bias: &Value<'w>| bias.reshape(&[bias.shape(), vec![1; stencils.len()]].concat());
        return operands.get(2).map_or(image, |bias| image + by_channel(bias));
    }
    let pads = [each(stencils, |it| it.padding[0]), each(stencils, |it| it.padding[1].max(0))].concat();
    attributes.extend([("pads", Ints(pads)), ("output_padding", Ints(each(stencils, |it| -it.padding[1].min(0))))]);
    x.with("ConvTranspose", &operands[1..], attributes)
}

/// Slides the gradient over the input, with the batch as the channels that are summed over.
pub(super) fn weight_gradient<'w>(x: Value<'w>, g: Value<'w>, stencils: &[Stencil], groups: usize) -> Value<'w> {
    let (shape, spatial) = (x.shape(), Vec::from_iter(2..x.rank()));
    let (batch, channels, size) = (shape[0], shape[1] / groups, &shape[2..]);
    let grouped = x.factor().reshape(&[batch, groups, channels, size.iter().product()]).permute(&[2, 1, 0, 3]);
    let images = padded(grouped.reshape(&[&[channels, groups * batch], size].concat()), stencils, 1);
    let swapped = |it: Value<'w>| it.permute(&[&[1, 0], &spatial[..]].concat());
    let exchanged =
        Vec::from_iter(stencils.iter().map(|it| Stencil { stride: it.dilation, dilation: it.stride, ..*it }));
    let sums = images.with("Conv", &[swapped(g.factor())], sliding(&exchanged, groups));
    let taps = Vec::from_iter(stencils.iter().map(|it| it.size));
    swapped(sums.slice(&spatial, [&vec![0; taps.len()], &ints(&taps), &vec![1; taps.len()]]))
}
