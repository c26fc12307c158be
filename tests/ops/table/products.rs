use gradtape::prelude::*;

use super::{Draw, Row, case, row};

/// Options for a kernel of up to 2 taps, and the number of groups.
fn conv(d: &mut Draw) -> (ConvOptions, usize) {
    let groups = d.pick(1..=2usize);
    let options = ConvOptions::new().stride(d.size()).dilation(d.pick(1..=2)).padding(d.pick(0..=1)).groups(groups);
    (options, groups)
}

pub fn rows() -> Vec<Row> {
    vec![
        row("matmul", |d| {
            let (rows, inner, columns) = (d.batch(), d.length(), d.size());
            case([d.floats([2, 1, rows, inner]), d.floats([2, inner, columns])], |[a, b]| a.matmul(b))
        }),
        row("matmul of vectors", |d| {
            let (inner, outer) = (d.batch(), d.length());
            case([d.floats([inner]), d.floats([inner, outer])], |[v, m]| [v.matmul(m), m.t().matmul(v), v.matmul(v)])
        }),
        row("linear", |d| {
            let (batch, inputs, outputs) = (d.batch(), d.size(), d.length());
            let tensors = [d.floats([batch, 2, inputs]), d.floats([outputs, inputs]), d.floats([outputs])];
            case(tensors, |[x, weight, bias]| [x.linear(weight, bias), x.linear(weight, None)])
        }),
        row("einsum", |d| {
            let (batch, i, j) = (d.batch(), d.size(), d.length());
            let tensors = [d.floats([batch, i, i]), d.floats([i, j, 2]), d.floats([1, j])];
            case(tensors, |tensors| Tensor::einsum("...ii,ijk,...j->i...", tensors))
        }),
        row("conv1d", |d| {
            let ((options, groups), batch, length) = (conv(d), d.batch(), d.length());
            let tensors = [d.floats([batch, groups, length + 1]), d.floats([groups, 1, 2]), d.floats([groups])];
            case(tensors, move |[x, weight, bias]| x.conv1d(weight, bias, &options))
        }),
        row("conv2d", |d| {
            let ((options, groups), batch, width) = (conv(d), d.batch(), d.length());
            let tensors = [d.floats([batch, 2 * groups, 3, width]), d.floats([2, 2, 2, 1]), d.floats([2])];
            case(tensors, move |[x, weight, bias]| x.conv2d(weight, bias, &options))
        }),
        row("conv_transpose1d", |d| {
            let ((options, _), length) = (conv(d), d.length());
            let options = options.stride(3).output_padding(d.pick(0..3));
            case([d.floats([2, length]), d.floats([2, 2, 2])], move |[x, weight]| {
                x.conv_transpose1d(weight, None, &options)
            })
        }),
        row("conv_transpose2d", |d| {
            let ((options, groups), batch, width) = (conv(d), d.batch(), d.length());
            let tensors = [d.floats([batch, 2, 2, width]), d.floats([2, 1, 2, 2]), d.floats([groups])];
            case(tensors, move |[x, weight, bias]| x.conv_transpose2d(weight, bias, &options))
        }),
        row("conv3d", |d| {
            let ((options, groups), batch, depth) = (conv(d), d.batch(), d.length());
            let tensors = [d.floats([batch, groups, depth + 1, 1, 3]), d.floats([2, 1, 2, 1, 2]), d.floats([2])];
            case(tensors, move |[x, weight, bias]| x.conv3d(weight, bias, &options))
        }),
        row("conv_transpose3d", |d| {
            let (groups, batch, depth) = (d.pick(1..=2usize), d.batch(), d.length());
            let options = ConvOptions::new().stride([d.size(), 1, 1]).padding([1, 0, 0]).groups(groups);
            let tensors = [d.floats([batch, 2, depth, 1, 2]), d.floats([2, 1, 2, 2, 1]), d.floats([groups])];
            case(tensors, move |[x, weight, bias]| x.conv_transpose3d(weight, bias, &options))
        }),
        row("attention", |d| {
            let (queries, keys, key_heads, cached) = (d.batch(), d.length(), d.pick(1..=2usize), d.pick(0..3usize));
            let tensors =
                [[1, 2, queries, 3], [1, key_heads, keys, 3], [1, key_heads, keys, 2]].map(|shape| d.floats(shape));
            case(tensors, move |[q, k, v]| q.attention(k, v, AttentionOptions::new().causal_offset(cached)))
        }),
        row("attention with masks", |d| {
            let (queries, keys) = (d.length(), d.batch());
            let [q, k, v, added] = [[queries, 2], [keys, 2], [keys, 1], [1, keys]].map(|shape| d.floats(shape));
            case([q, k, v, added, d.bools([queries, keys])], |[q, k, v, added, visible]| {
                let options = |mask| AttentionOptions::new().mask(mask).scale(0.7);
                [
                    q.attention(k, v, options(added)),
                    q.attention(k, v, options(visible)),
                    q.attention_weights(k, options(visible)),
                ]
            })
        }),
    ]
}
