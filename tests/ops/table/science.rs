use gradtape::prelude::*;

use super::elementwise::{binary, unary};
use super::{Row, case, row};

pub fn rows() -> Vec<Row> {
    vec![
        unary("log10", 0.2..3.0, Tensor::log10),
        unary("log_ndtr", -12.0..4.0, Tensor::log_ndtr),
        unary("ndtri", 0.1..0.9, Tensor::ndtri),
        unary("erfinv", -0.8..0.8, Tensor::erfinv),
        unary("i0e", -25.0..25.0, Tensor::i0e),
        unary("i1e", -2.0..2.0, Tensor::i1e),
        unary("polygamma", 0.7..3.0, |x| x.polygamma(2)),
        unary("powi", 0.5..2.0, |x| Tensor::stack(&[x.powi(5), x.powi(-2), x.powi(0)], 0)),
        binary("floor_divide", [-3.0..3.0, 0.5..2.0], |x, y| x.floor_divide(y)),
        binary("remainder", [-3.0..3.0, 0.5..2.0], |x, y| x.remainder(y)),
        row("remainder of integers", |d| {
            let [first, second] = d.shape_pair();
            case([d.indices(first, 40) - 20, d.indices(second, 4) * 2 - 3], |[x, y]| {
                [x.floor_divide(y), x.remainder(y)]
            })
        }),
        // Each element is an integral, so these have few.
        row("gammainc", |d| {
            let len = d.batch().min(2);
            case([d.within([len], 0.5..4.0), d.within([1], 0.5..4.0)], |[a, x]| a.gammainc(x))
        }),
        row("gammaincc", |d| case([d.within([], 9.0..20.0), d.within([], 9.0..20.0)], |[a, x]| a.gammaincc(x))),
        row("betainc", |d| {
            let inputs = [d.within([], 0.5..4.0), d.within([], 0.5..4.0), d.within([2], 0.1..0.9)];
            case(inputs, |[a, b, x]| a.betainc(b, x))
        }),
        row("logcumsumexp", |d| {
            let x = d.tensor(0..=3);
            let axis = d.axis(&x);
            case([x], move |[x]| x.logcumsumexp(axis))
        }),
        row("diff", |d| {
            let x = d.tensor(1..=3);
            let axis = d.axis(&x);
            case([x], move |[x]| x.diff(axis))
        }),
        row("searchsorted", |d| {
            let [batch, len] = [d.batch(), d.length()];
            case([d.floats([batch, len]), d.floats([batch, 2])], |[edges, x]| {
                let edges = edges.sort(-1).0;
                [edges.searchsorted(x), edges.reshape(-1).sort(0).0.searchsorted_right(x)]
            })
        })
        .counting_results_by_size(),
        row("dot", |d| {
            let len = d.length();
            case([d.floats([len]), d.floats([len])], |[a, b]| a.dot(b))
        }),
        row("outer", |d| {
            let len = d.size();
            case([d.tensor(1..=2), d.floats([len])], |[a, b]| a.outer(b))
        }),
        row("cross", |d| {
            let batch = d.batch();
            case([d.floats([batch, 3]), d.floats([3])], |[a, b]| a.cross(b))
        }),
        row("kron", |d| {
            let len = d.size();
            case([d.tensor(0..=2), d.floats([len])], |[a, b]| a.kron(b))
        }),
    ]
}
