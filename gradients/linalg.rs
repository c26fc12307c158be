use super::{Backward, Contribution, Rules, Saves};
use crate::eager::context::Stage;
use crate::eager::{attrs, try_run};
use crate::error::{Error, Result};
use crate::ops::linalg::Triangle::{Lower, Upper};
use crate::ops::linalg::determinants::{COFACTORS, DET, SLOGDET};
use crate::ops::linalg::factors::{CHOLESKY, EIGH, EIGVALSH, QR, SVD, SVDVALS};
use crate::ops::linalg::systems::{INVERSE, SOLVE, SOLVE_TRIANGULAR};
use crate::tensor::Tensor;

pub(super) fn register(rules: &mut Rules) {
    let matrix_and_solution = Saves::input(0) | Saves::OUTPUTS;
    rules.add(&INVERSE, Saves::OUTPUTS, |b| [-b.output(0).t().matmul(b.upstream(0)).matmul(b.output(0).t())]);
    rules.add(&SOLVE, matrix_and_solution, |b| Ok(of_system(b, b.input(0).t().solve(b.upstream(0))?, |da| da)));
    rules.add(&SOLVE_TRIANGULAR, matrix_and_solution, |b| {
        let upper = b.attrs().bool("upper");
        let db = b.input(0).t().solve_triangular(b.upstream(0), if upper { Lower } else { Upper })?;
        Ok(of_system(b, db, |da| if upper { da.triu(0) } else { da.tril(0) }))
    });
    rules.add(&DET, Saves::INPUTS, |b| {
        Ok([per_matrix(b.upstream(0)) * try_run(&COFACTORS, [b.input(0).into()], attrs!())?])
    });
    rules.add(&COFACTORS, Saves::INPUTS | Saves::OUTPUTS, |b| {
        let inverse = b.input(0).inverse().map_err(needs_full_rank("the second derivative of Det"))?.t();
        let (g, cofactors) = (b.upstream(0), b.output(0));
        Ok([per_matrix(&(g * cofactors).sum([-2, -1])) * &inverse - inverse.matmul(g.t()).matmul(cofactors)])
    });
    rules.add(&SLOGDET, Saves::INPUTS, |b| match b.try_upstream(1) {
        Some(g) => {
            let inverse = b.input(0).inverse().map_err(needs_full_rank("the gradient of SLogDet"))?;
            Ok([(per_matrix(g) * inverse.t()).into()])
        }
        None => Ok([Contribution::ZERO]),
    });
    rules.add(&CHOLESKY, Saves::OUTPUTS, |b| {
        let upper = b.output(0).t();
        let inner = mirrored_lower(&upper.matmul(b.upstream(0).tril(0))) * 0.5;
        Ok([upper.solve_triangular(upper.solve_triangular(inner, Upper)?.t(), Upper)?])
    });
    rules.add(&EIGVALSH, Saves::INPUTS, |b| {
        let (_, v) = b.input(0).eigh()?;
        Ok([scaled_columns(&v, b.upstream(0)).matmul(v.t())])
    });
    rules.add(&EIGH, Saves::OUTPUTS, |b| {
        let (w, v, mut inner) = (b.output(0), b.output(1), b.upstream(0).diag_embed(0));
        if let Some(gv) = b.try_upstream(1) {
            inner += over_gaps(skew(v.t().matmul(gv)), w) * 0.5;
        }
        [v.matmul(inner).matmul(v.t())]
    });
    rules.add(&SVDVALS, Saves::INPUTS, |b| {
        let (u, _, vt) = b.input(0).svd()?;
        Ok([scaled_columns(&u, b.upstream(0)).matmul(vt)])
    });
    rules.add(&SVD, Saves::OUTPUTS, |b| {
        let (u, s, vt) = (b.output(0), b.output(1), b.output(2));
        let mut da = scaled_columns(u, b.upstream(1)).matmul(vt);
        if let Some(gu) = b.try_upstream(0) {
            da += through_singular_vectors(gu, u, s, vt);
        }
        if let Some(gvt) = b.try_upstream(2) {
            da += through_singular_vectors(&gvt.t(), &vt.t(), s, &u.t()).t();
        }
        [da]
    });
    rules.add(&QR, Saves::OUTPUTS, |b| -> Result<_> {
        let (q, r, gq, gr) = (b.output(0), b.output(1), b.upstream(0), b.upstream(1));
        let times_r_transposed = gq + q.matmul(mirrored_lower(&(r.matmul(gr.t()) - gq.t().matmul(q))));
        Ok([r.solve_triangular(times_r_transposed.t(), Upper).map_err(needs_full_rank("the gradient of Qr"))?.t()])
    });
}

/// The op that failed is one that the user never called, so this names the one that they did.
fn needs_full_rank(derivative: &str) -> impl FnOnce(Error) -> Error {
    move |error| match Stage::current().line {
        Some(line) => error.context(format_args!("{derivative}, at {line}, needs a matrix of full rank")),
        None => error,
    }
}

/// The gradients of `a` and `b` in `a x = b`, from that of `b`. `mask` zeroes what the op does not read of `a`.
fn of_system(b: &Backward, db: Tensor, mask: impl FnOnce(Tensor) -> Tensor) -> [Option<Tensor>; 2] {
    let da = b.if_wanted(0, || mask(-db.matmul(b.output(0).t())).into_sum_to(b.input_spec(0).shape()));
    [da, b.if_wanted(1, || db.into_sum_to(b.input_spec(1).shape()))]
}

/// What the gradient of U adds to that of `U S Vᵀ`: a turn within U's span, and a tilt out of it.
fn through_singular_vectors(gu: &Tensor, u: &Tensor, s: &Tensor, vt: &Tensor) -> Tensor {
    let within = u.t().matmul(gu);
    let mut left = scaled_columns(&u.matmul(over_gaps(skew(within.clone()), &s.square())), s);
    if u.shape()[u.rank() - 2] > u.shape()[u.rank() - 1] {
        left += (gu - u.matmul(within)) / s.unsqueeze(-2);
    }
    left.matmul(vt)
}

fn per_matrix(scalars: &Tensor) -> Tensor {
    scalars.unsqueeze(-1).unsqueeze(-1)
}

fn scaled_columns(matrix: &Tensor, factors: &Tensor) -> Tensor {
    matrix * factors.unsqueeze(-2)
}

fn skew(matrix: Tensor) -> Tensor {
    &matrix - matrix.t()
}

fn mirrored_lower(matrix: &Tensor) -> Tensor {
    matrix.tril(0) + matrix.tril(-1).t()
}

/// Divides element (i, j) of a matrix whose diagonal is zero by `values[j] - values[i]`.
fn over_gaps(matrix: Tensor, values: &Tensor) -> Tensor {
    matrix / (values.unsqueeze(-2) - values.unsqueeze(-1) + values.ones_like().diag_embed(0))
}
