use gradtape::prelude::*;
use gradtape::{BceOptions, CrossEntropyOptions, GridOptions, Interpolation, Pool, Reduction};

use super::{Case, Draw, Row, case, row};

/// Large enough that a set of nearly equal values is well conditioned.
const EPS: f64 = 0.25;
const REDUCTIONS: [Reduction; 3] = [Reduction::Mean, Reduction::Sum, Reduction::None];

/// An input, and a weight and a bias along one of its axes.
fn with_parameters(d: &mut Draw, shape: &[usize], axis: usize) -> [Tensor; 3] {
    [d.floats(shape), d.floats([shape[axis]]), d.floats([shape[axis]])]
}

fn image(d: &mut Draw) -> Tensor {
    let shape = [d.batch(), d.length(), d.size() + 2, d.size() + 2];
    d.floats(shape)
}

fn pool(d: &mut Draw) -> Pool {
    Pool::new(d.pick(2..=3)).stride(d.size()).padding(d.pick(0..=1)).ceil_mode(d.size() > 1)
}

fn resizing(d: &mut Draw, interpolation: Interpolation) -> Case {
    let size = [d.pick(1..=7), d.pick(1..=7)];
    case([image(d)], move |[x]| x.resize(size, interpolation))
}

/// Logits, and labels of which the first is 0.
fn labelled(d: &mut Draw) -> [Tensor; 2] {
    let shape = [d.size() + 1, d.length(), d.size()];
    let labels = d.indices([shape[0], shape[2]], shape[1]);
    [d.floats(shape), labels.with_slice(0, 0)]
}

fn pair(d: &mut Draw) -> [Tensor; 2] {
    let x = d.filled(0..=2);
    [d.within(x.shape(), 0.0..1.0), x]
}

pub fn rows() -> Vec<Row> {
    vec![
        row("softmax", |d| {
            let x = d.tensor(0..=3);
            let axis = d.axis(&x);
            case([x], move |[x]| [x.softmax(axis), x.log_softmax(axis)])
        }),
        row("layer_norm", |d| {
            let shape = [d.batch(), d.size(), d.length()];
            case(with_parameters(d, &shape, 2), |[x, w, b]| [x.layer_norm(w, b, EPS), x.rms_norm(w, EPS)])
        }),
        row("group_norm", |d| {
            let groups = d.size();
            let shape = [2 * d.batch(), groups * d.size(), d.length()];
            case(with_parameters(d, &shape, 1), move |[x, w, b]| x.group_norm(groups, w, b, EPS))
        }),
        row("batch_norm", |d| {
            let shape = [d.size() + 1, d.length(), d.size()];
            case(with_parameters(d, &shape, 1), |[x, w, b]| x.batch_norm(w, b, EPS))
        }),
        row("max_pool", |d| {
            let pool = pool(d);
            case([image(d)], move |[x]| {
                [x.max_pool2d(pool.clone()), x.flatten(2..).max_pool1d(pool.clone().dilation(2))]
            })
        }),
        // The first derivative of this runs the op that is the second of `max_pool2d`.
        row("max_pool's gradient", |d| {
            case([image(d)], |[x]| {
                let tape = GradientTape::new();
                tape.watch(x);
                tape.gradient(&x.max_pool2d(2).square(), x)
            })
        }),
        row("avg_pool2d", |d| {
            let pool = pool(d).count_include_pad(d.size() > 1);
            case([image(d)], move |[x]| x.avg_pool2d(pool.clone()))
        }),
        row("max_pool3d", |d| {
            let shape = [d.batch(), 1, d.length(), 2, 3];
            case([d.floats(shape)], |[x]| x.max_pool3d(Pool::new(2).stride(1)))
        }),
        row("avg_pool3d", |d| {
            let (shape, pool) = ([d.batch(), 1, d.length() + 1, 3, 3], pool(d).count_include_pad(d.size() > 1));
            case([d.floats(shape)], move |[x]| x.avg_pool3d(pool.clone()))
        }),
        row("grid_sample", |d| {
            let (batch, width) = (d.batch(), d.length());
            let options = GridOptions::new().border(d.size() > 2).align_corners(d.size() > 1);
            let inputs = [d.floats([batch, 1, 2, width]), d.within([batch, 1, 2, 2], -1.2..1.2)];
            case(inputs, move |[x, grid]| x.grid_sample(grid, options))
        }),
        row("resize, nearest", |d| resizing(d, Interpolation::Nearest)),
        row("resize, linear", |d| resizing(d, Interpolation::Linear)),
        row("resize, cubic", |d| resizing(d, Interpolation::CubicAligned)),
        row("resize, area", |d| resizing(d, Interpolation::Area)),
        row("cross_entropy", |d| {
            let options = |reduction| CrossEntropyOptions::from(reduction).ignore_index(1).label_smoothing(0.2);
            case(labelled(d), move |[x, labels]| REDUCTIONS.map(|it| x.cross_entropy_with(labels, options(it))))
        }),
        row("cross_entropy, weighted", |d| {
            let [x, labels] = labelled(d);
            let [weight, probabilities] = [&x.shape()[1..2], x.shape()].map(|shape| d.within(shape, 0.5..1.0));
            case([x, labels, probabilities, weight], |[x, labels, probabilities, weight]| {
                [labels, probabilities].map(|it| x.cross_entropy_with(it, CrossEntropyOptions::new().weight(weight)))
            })
        }),
        row("bce_with_logits", |d| case(pair(d), |[y, x]| x.bce_with_logits_with(y, BceOptions::new().pos_weight(y)))),
        row("mse", |d| case(pair(d), |[y, x]| REDUCTIONS.map(|it| x.mse_with(y, it)))),
        row("l1", |d| case(pair(d), |[y, x]| x.l1(y))),
        row("kl_div", |d| {
            let x = d.filled(0..=2);
            case([x.clone(), d.within(x.shape(), 0.2..1.0)], |[log_q, p]| log_q.kl_div(p))
        }),
        row("cosine_similarity", |d| {
            let (batch, length) = (d.batch(), d.length());
            case([d.within([batch, length], 0.5..2.0), d.floats([length])], |[a, b]| a.cosine_similarity(b, -1))
        }),
        row("ctc_loss", |d| {
            let inputs = [d.floats([2, 3, 3]), d.indices([2, 1], 2) + 1, d.indices([2], 2) + 2, d.indices([2], 2)];
            case(inputs, |[x, labels, lengths, counts]| x.ctc_loss(labels, lengths, counts))
        }),
        row("huber", |d| case(pair(d), |[y, x]| x.huber(y, 0.7))),
    ]
}
