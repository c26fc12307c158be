use gradtape::prelude::*;
use gradtape::{TensorOutputs, Triangle};

use super::{Draw, Row, case, row};

/// Matrices near diag(1, 2, 3): far from singular, and with no two eigenvalues close.
fn matrices(d: &mut Draw, [m, n]: [usize; 2]) -> Tensor {
    let diagonal = Tensor::arange(1, 4, 1, DType::F64).diag_embed(0).at((..m, ..n));
    let batch = d.batch();
    (d.within([batch, m, n], -0.25..0.25) + diagonal).cast(DType::F32).cast(DType::F64)
}

fn square<R: TensorOutputs + 'static>(name: &'static str, function: fn(&Tensor) -> R) -> Row {
    row(name, move |d| {
        let n = d.size();
        case([matrices(d, [n, n])], move |[a]| function(a))
    })
}

fn oblong<R: TensorOutputs + 'static>(name: &'static str, sizes: [usize; 2], function: fn(&Tensor) -> R) -> Row {
    row(name, move |d| case([matrices(d, sizes)], move |[a]| function(a)))
}

fn system(name: &'static str, sizes: [usize; 2], solve: fn(&Tensor, &Tensor) -> gradtape::Result<Tensor>) -> Row {
    row(name, move |d| {
        let shape = [vec![sizes[0]], vec![2, 1, sizes[0], d.size()]][d.pick(0..2usize)].clone();
        case([matrices(d, sizes), d.floats(shape)], move |[a, b]| solve(a, b))
    })
}

pub fn rows() -> Vec<Row> {
    let mut rows = vec![
        square("inverse", Tensor::inverse),
        square("det", Tensor::det),
        // The first derivative of this runs the op that is the second of `det`.
        square("det's gradient", |a| {
            let tape = GradientTape::new();
            tape.watch(a);
            tape.gradient(&a.det(), a)
        }),
        square("slogdet", Tensor::slogdet),
        square("cholesky", Tensor::cholesky),
        square("cholesky_each", |a| Tensor::stack(&[a, &-a], 0).cholesky_each()),
        square("trace", Tensor::trace),
        square("eigh", Tensor::eigh),
        square("eigvalsh", Tensor::eigvalsh),
        system("solve", [3, 3], |a, b| a.solve(b)),
        system("solve_triangular, lower", [3, 3], |a, b| a.solve_triangular(b, Triangle::Lower)),
        system("solve_triangular, upper", [3, 3], |a, b| a.solve_triangular(b, Triangle::Upper)),
        system("cholesky_solve", [2, 2], |a, b| a.cholesky_solve(b)),
    ];
    for sizes in [[3, 2], [2, 3]] {
        rows.push(oblong("svd", sizes, Tensor::svd));
        rows.push(oblong("svdvals", sizes, Tensor::svdvals));
        rows.push(oblong("pinv", sizes, Tensor::pinv));
        rows.push(oblong("qr", sizes, Tensor::qr));
        rows.push(system("lstsq", sizes, |a, b| a.lstsq(b)));
    }
    rows
}
