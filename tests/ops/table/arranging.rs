use gradtape::prelude::*;

use super::{Case, Draw, Row, case, row};

fn along_axis<R: gradtape::TensorOutputs + 'static>(name: &'static str, function: fn(&Tensor, isize) -> R) -> Row {
    row(name, move |d| {
        let x = d.tensor(1..=3);
        let axis = d.axis(&x);
        case([x], move |[x]| function(x, axis))
    })
}

fn on_diagonal(name: &'static str, function: fn(&Tensor, isize) -> Tensor) -> Row {
    row(name, move |d| {
        let offset = d.pick(-2..=2isize);
        case([d.tensor(2..=3)], move |[x]| function(x, offset))
    })
}

fn size(x: &Tensor, axis: isize) -> usize {
    x.shape()[axis.rem_euclid(x.rank() as isize) as usize]
}

/// A tensor, an axis, and indices that `gather` accepts.
fn gathering(d: &mut Draw) -> (Tensor, isize, Tensor) {
    let x = d.filled(1..=3);
    let axis = d.axis(&x);
    let mut shape: Vec<_> = x.shape().iter().map(|&size| d.pick(size.div_ceil(2)..=size)).collect();
    shape[axis.rem_euclid(x.rank() as isize) as usize] = d.batch();
    let indices = d.indices(shape, size(&x, axis));
    (x, axis, indices)
}

fn padding(d: &mut Draw, function: fn(&Tensor, &[[isize; 2]]) -> Tensor) -> Case {
    let x = d.filled(0..=2);
    let reach = |size: usize| (size as isize).min(3);
    let widths: Vec<_> = x.shape().iter().map(|&size| [d.pick(0..reach(size)), d.pick(-1..reach(size))]).collect();
    case([x], move |[x]| function(x, &widths))
}

pub fn rows() -> Vec<Row> {
    vec![
        row("reshape", |d| case([d.tensor(0..=3)], |[x]| [x.reshape([1, x.numel()]), x.flatten(..)])),
        row("permute", |d| case([d.tensor(3..=3)], |[x]| x.permute([2, 0, -2]))),
        row("contiguous", |d| case([d.tensor(2..=3)], |[x]| x.t().contiguous())),
        row("broadcast_to", |d| case([d.tensor(0..=1)], |[x]| x.unsqueeze(-1).broadcast_to([2, x.numel(), 3]))),
        row("sum_to", |d| case([d.tensor(2..=3)], |[x]| x.sum_to([size(x, -2), 1]))),
        row("tile", |d| case([d.tensor(0..=2)], |[x]| x.tile([2, 1]))),
        row("slice", |d| case([d.tensor(2..=3)], |[x]| [x.slice([[0, 9, 2], [-1, -9, -1]]), x.slice([[1, 9, 1]])])),
        row("at", |d| case([d.filled(2..=3)], |[x]| [x.at((.., -1)), x.at((0, Step(.., 2)))])),
        row("with_slice", |d| {
            let x = d.filled(2..=2);
            let column = d.floats([size(&x, 0)]);
            case([x, column, d.floats([])], |[x, column, one]| x.with_slice((.., 0), column).with_slice(1..2, one))
        }),
        along_axis("transpose", |x, axis| x.transpose(0, axis)),
        along_axis("squeeze", |x, axis| x.unsqueeze(axis).squeeze(axis)),
        along_axis("flip", |x, axis| x.flip(axis)),
        along_axis("roll", |x, axis| x.roll(-4, axis)),
        along_axis("narrow", |x, axis| x.narrow(axis, size(x, axis) / 2, size(x, axis).min(1))),
        along_axis("split", |x, axis| x.split([size(x, axis) / 2, 0, size(x, axis).div_ceil(2)], axis)),
        along_axis("chunk", |x, axis| x.chunk(size(x, axis).clamp(1, 2), axis)),
        along_axis("unstack", |x, axis| x.unstack(axis)).counting_results_by_size(),
        along_axis("concat", |x, axis| Tensor::concat(&[x, &x.sin(), x], axis)),
        along_axis("stack", |x, axis| Tensor::stack(&[x, &x.sin()], axis)),
        row("pad", |d| padding(d, |x, widths| x.pad(widths, 1.5))),
        row("pad_edge", |d| padding(d, |x, widths| x.pad_edge(widths))),
        row("pad_reflect", |d| padding(d, |x, widths| x.pad_reflect(widths))),
        on_diagonal("tril", Tensor::tril),
        on_diagonal("triu", Tensor::triu),
        on_diagonal("diagonal", Tensor::diagonal),
        row("diag_embed", |d| case([d.tensor(1..=2)], |[x]| x.diag_embed(-1))),
        row("take", |d| {
            let (x, count) = (d.filled(1..=3), d.batch());
            let axis = d.axis(&x);
            let indices = d.indices([2, count], size(&x, axis));
            case([x, indices], move |[x, indices]| x.take(indices, axis))
        }),
        row("gather", |d| {
            let (x, axis, indices) = gathering(d);
            case([x, indices], move |[x, indices]| x.gather(indices, axis))
        }),
        row("scatter_add", |d| {
            let (x, axis, indices) = gathering(d);
            case([x, d.floats(indices.shape()), indices], move |[x, values, at]| x.scatter_add(at, values, axis))
        }),
        row("scatter_max", |d| {
            let (x, axis, indices) = gathering(d);
            case([x, d.floats(indices.shape()), indices], move |[x, values, at]| x.scatter_max(at, values, axis))
        }),
        row("scatter", |d| {
            let (x, axis, indices) = gathering(d);
            case([x, d.floats(indices.shape()), indices], move |[x, values, at]| x.scatter(at, values, axis))
        }),
        row("repeat_interleave and unfold", |d| {
            let (shape, step) = ([d.batch(), d.length(), 2], d.size());
            case([d.floats(shape)], move |[x]| {
                [x.repeat_interleave(step, 1), x.repeat_interleave([0, 2], -1), x.unfold(1, 2, step)]
            })
        }),
        row("pixel_shuffle", |d| {
            let shape = [d.batch(), 8, d.size(), d.length()];
            case([d.floats(shape)], |[x]| x.pixel_shuffle(2))
        }),
        row("one_hot", |d| {
            let shape = d.shape(0..=2);
            case([d.indices(shape, 3), d.floats([3])], |[classes, x]| classes.one_hot(3, x.dtype()) * x)
        }),
    ]
}
