use super::{Backward, Contribution, Rules, Saves};
use crate::eager::context::Stage;
use crate::eager::observers::no_grad;
use crate::eager::{attrs, try_run};
use crate::error::{Error, Result};
use crate::ops::Keep;
use crate::ops::linalg::Triangle::{Lower, Upper};
use crate::ops::linalg::determinants::{COFACTORS, COFACTORS_GRAD, DET, SLOGDET};
use crate::ops::linalg::factors::{CHOLESKY, CHOLESKY_FAILS, EIGH, EIGVALSH, QR, SVD, SVDVALS, last_near_largest};
use crate::ops::linalg::pseudoinverse::PINV;
use crate::ops::linalg::systems::{INVERSE, SOLVE, SOLVE_TRIANGULAR};
use crate::tensor::{DType, Tensor};

pub(super) fn register(rules: &mut Rules) {
    let matrix_and_solution = Saves::input(0) | Saves::OUTPUTS;
    rules.add(&INVERSE, Saves::OUTPUTS, |b| {
        let transposed = b.output(0).widened().adjoint();
        [like_input(b, -transposed.matmul(b.upstream(0).widened()).matmul(&transposed))]
    });
    rules.add(&PINV, matrix_and_solution, |b| {
        let [a, p, g] = [b.input(0), b.output(0), b.upstream(0)].map(Tensor::widened);
        // Turned to be tall, so that no product has the longer side twice.
        let is_tall = matches!(a.shape(), [.., m, n] if m > n);
        let [a, p, g] = [a, p, g].map(|it| if is_tall { it } else { it.t() });
        let (tilt, turn) = (g.t().matmul(p.matmul(p.t())), p.matmul(g.t()));
        let of_columns = &tilt - a.matmul(p.matmul(&tilt));
        let of_rows = p.t().matmul(&turn - turn.matmul(p.matmul(&a)) - turn.t());
        [like_input(b, if is_tall { of_columns + of_rows } else { (of_columns + of_rows).t() })]
    });
    rules.add(&SOLVE, matrix_and_solution, |b| {
        Ok(of_system(b, b.input(0).widened().adjoint().solve(b.upstream(0).widened())?, |da| da))
    });
    rules.add(&SOLVE_TRIANGULAR, matrix_and_solution, |b| {
        let (upper, g) = (b.attrs().bool("upper"), b.upstream(0).widened());
        let db = b.input(0).widened().adjoint().solve_triangular(g, if upper { Lower } else { Upper })?;
        Ok(of_system(b, db, |da| if upper { da.triu(0) } else { da.tril(0) }))
    });
    rules.add(&DET, Saves::INPUTS, |b| {
        Ok([like_input(
            b,
            per_matrix(b.upstream(0)) * try_run(&COFACTORS, [b.input(0).widened().conj().into()], attrs!())?,
        )])
    });
    rules.add(&COFACTORS, Saves::INPUTS, |b| Ok([cofactors_gradient(&b.input(0).conj(), b.upstream(0))?]));
    rules.add(&COFACTORS_GRAD, Saves::INPUTS, |b| {
        let (h, a, g) = (b.upstream(0), &b.input(0).conj(), b.input(1).conj());
        let da = b.if_wanted(0, || third_derivative_of_det(&a.widened(), &g.widened(), &h.widened()));
        Ok([da.transpose()?.map(|da| like_input(b, da)), b.if_wanted(1, || cofactors_gradient(a, h)).transpose()?])
    });
    rules.add(&SLOGDET, Saves::INPUTS | Saves::output(0), |b| {
        let g = match b.try_upstream(1) {
            // The sign turns with the imaginary part of the logarithm.
            _ if b.input(0).dtype().is_complex() => {
                Tensor::complex(b.upstream(1), (b.upstream(0) * b.output(0).conj()).imag())
            }
            Some(g) => g.clone(),
            None => return Ok([Contribution::ZERO]),
        };
        let inverse = b.input(0).widened().inverse().map_err(needs_full_rank("the gradient of SLogDet"))?;
        Ok([like_input(b, per_matrix(&g) * inverse.adjoint()).into()])
    });
    rules.none(&[&CHOLESKY_FAILS], "its result is true or false");
    rules.add(&CHOLESKY, Saves::OUTPUTS, |b| {
        let upper = b.output(0).widened().adjoint();
        let inner = mirrored_lower(&upper.matmul(b.upstream(0).widened().tril(0))) * 0.5;
        Ok([like_input(b, upper.solve_triangular(upper.solve_triangular(inner, Upper)?.adjoint(), Upper)?)])
    });
    rules.add(&EIGVALSH, Saves::INPUTS, |b| {
        let (w, v) = b.input(0).widened().eigh()?;
        Ok([like_input(b, scaled_columns(&v, &(b.upstream(0).widened() * steep_at_ties(&w))).matmul(v.adjoint()))])
    });
    rules.add(&EIGH, Saves::OUTPUTS, |b| {
        let [w, v, gw] = [b.output(0), b.output(1), b.upstream(0)].map(Tensor::widened);
        let mut inner = gw.diag_embed(0).into_dtype(v.dtype());
        if let Some(gv) = b.try_upstream(1) {
            let is_used = no_grad(|| gw.ne(0.0).logical_or(gv.any(-2)));
            let gv = if v.dtype().is_complex() { gv - fixed_phases(&v, spin(&v, gv)) } else { gv.widened() };
            inner += skew(v.adjoint().matmul(gv)) * 0.5 / gaps(&w, w.ones_like(), &is_used).into_dtype(v.dtype());
        }
        [like_input(b, scaled_columns(&v, &steep_at_ties(&w)).matmul(inner).matmul(v.adjoint()))]
    });
    rules.add(&SVDVALS, Saves::INPUTS, |b| {
        let (u, s, vt) = b.input(0).widened().svd()?;
        let g = b.upstream(0).widened() * steep_at_ties(&with_null_space(b, &s));
        Ok([like_input(b, scaled_columns(&u, &g).matmul(vt))])
    });
    rules.add(&SVD, Saves::OUTPUTS, |b| {
        let [u, s, vt, gs] = [b.output(0), b.output(1), b.output(2), b.upstream(1)].map(Tensor::widened);
        let (mut gu, gv) =
            (b.try_upstream(0).map(Tensor::widened), b.try_upstream(2).map(|gvt| gvt.widened().adjoint()));
        let is_used = no_grad(|| gu.iter().chain(&gv).fold(gs.ne(0.0), |is_used, g| is_used.logical_or(g.any(-2))));
        if u.dtype().is_complex() && (gu.is_some() || gv.is_some()) {
            let spins = spin(&u, b.upstream(0)) + spin(&vt.adjoint(), &b.upstream(2).adjoint());
            gu = Some(b.upstream(0) - fixed_phases(&u, spins));
        }
        let mut da = scaled_columns(&u, &gs).matmul(&vt);
        if let Some(gu) = gu {
            da += through_singular_vectors(&gu, [&u, &s, &vt], &is_used);
        }
        if let Some(gv) = gv {
            da += through_singular_vectors(&gv, [&vt.adjoint(), &s, &u.adjoint()], &is_used).adjoint();
        }
        [like_input(b, da * steep_at_ties(&with_null_space(b, &s)).unsqueeze(-1).into_dtype(u.dtype()))]
    });
    rules.add(&QR, Saves::OUTPUTS, |b| -> Result<_> {
        let [q, r, gq, gr] = [b.output(0), b.output(1), b.upstream(0), b.upstream(1)].map(Tensor::widened);
        let times_r_transposed = &gq + q.matmul(mirrored_lower(&(r.matmul(gr.t()) - gq.t().matmul(&q))));
        let da = r.solve_triangular(times_r_transposed.t(), Upper).map_err(needs_full_rank("the gradient of Qr"))?;
        Ok([like_input(b, da.t())])
    });
}

/// The rules see half floats as f32, and round once.
fn like_input(b: &Backward, gradient: Tensor) -> Tensor {
    gradient.into_dtype(b.input_spec(0).dtype())
}

fn cofactors_gradient(a: &Tensor, g: &Tensor) -> Result<Tensor> {
    try_run(&COFACTORS_GRAD, [a.into(), g.into()], attrs!())
}

/// With X = A⁻¹G and Y = A⁻¹H, the second derivative along G and H is det A (tr X tr Y - tr XY). This is its gradient.
fn third_derivative_of_det(a: &Tensor, g: &Tensor, h: &Tensor) -> Result<Tensor> {
    let inverse = a.inverse().map_err(needs_full_rank("the third derivative of Det"))?;
    let (x, y, trace) = (inverse.matmul(g), inverse.matmul(h), |it: &Tensor| per_matrix(&it.diagonal(0).sum(-1)));
    let (xy, both) = (x.matmul(&y), trace(&x) * trace(&y));
    let turned = (&xy + y.matmul(&x) - &x * trace(&y) - &y * trace(&x)).matmul(&inverse);
    Ok((turned + inverse * (both - trace(&xy))).t() * per_matrix(&a.det()))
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
    let da = b.if_wanted(0, || mask(-db.matmul(b.output(0).widened().adjoint())).into_sum_to(b.input_spec(0).shape()));
    [da, b.if_wanted(1, || db.into_sum_to(b.input_spec(1).shape()))].map(|it| Some(like_input(b, it?)))
}

/// What the gradient of U adds to that of `U S Vᵀ`: a turn within U's span, and a tilt out of it.
fn through_singular_vectors(gu: &Tensor, [u, s, vt]: [&Tensor; 3], is_used: &Tensor) -> Tensor {
    let (within, own) = (u.adjoint().matmul(gu), s.unsqueeze(-2));
    // sⱼ / (sⱼ² - sᵢ²), with no square to overflow.
    let sums = &own + s.unsqueeze(-1);
    let shares = (&own / sums.eq(0.0).select(1.0, sums)).into_dtype(u.dtype());
    // A complex vector also turns in phase, against its partner.
    let diagonal = if u.dtype().is_complex() { s * 2.0 } else { s.ones_like() };
    let mut left = u.matmul(skew(within.clone()) * shares / gaps(s, diagonal, is_used).into_dtype(u.dtype()));
    if u.shape()[u.rank() - 2] > u.shape()[u.rank() - 1] {
        let divisors = is_used.logical_or(s.ne(0.0)).select(s, 1.0).unsqueeze(-2).into_dtype(u.dtype());
        left += (gu - u.matmul(within)) / divisors;
    }
    left.matmul(vt)
}

/// The gradient for the phase of each complex column, from that for its elements.
fn spin(vectors: &Tensor, g: &Tensor) -> Tensor {
    (vectors.conj() * g).imag().sum(Keep(-2))
}

/// A column turns so that its largest element stays real. So the gradient for its phase comes off that element's.
fn fixed_phases(vectors: &Tensor, spins: Tensor) -> Tensor {
    if vectors.numel() == 0 {
        return vectors.zeros_like();
    }
    let real = vectors.real();
    let is_largest = last_near_largest(&real.stop_gradient()).one_hot(real.shape()[real.rank() - 2], DType::Bool).t();
    Tensor::complex(0.0, is_largest.select(spins / is_largest.select(real, 0.0).sum(Keep(-2)), 0.0))
}

fn per_matrix(scalars: &Tensor) -> Tensor {
    scalars.widened().unsqueeze(-1).unsqueeze(-1)
}

fn scaled_columns(matrix: &Tensor, factors: &Tensor) -> Tensor {
    matrix * factors.unsqueeze(-2).into_dtype(matrix.dtype())
}

fn skew(matrix: Tensor) -> Tensor {
    &matrix - matrix.adjoint()
}

fn mirrored_lower(matrix: &Tensor) -> Tensor {
    let mirrored = matrix.tril(0) + matrix.tril(-1).adjoint();
    // This makes the diagonal real.
    if matrix.dtype().is_complex() { (mirrored.adjoint() + mirrored) * 0.5 } else { mirrored }
}

/// `values[j] - values[i]` at (i, j), to divide by. It has this `diagonal`, and is 1 between equal values of which
/// nothing is used: neither the vectors nor the values, whose gradients would depend on how the vectors were chosen.
fn gaps(values: &Tensor, diagonal: Tensor, is_used: &Tensor) -> Tensor {
    let gaps = values.unsqueeze(-2) - values.unsqueeze(-1) + diagonal.diag_embed(0);
    is_used.unsqueeze(-2).logical_or(is_used.unsqueeze(-1)).logical_or(gaps.ne(0.0)).select(gaps, 1.0)
}

/// Exactly 1 for each matrix, with a slope that is not finite where two of its sorted values are equal. There a second
/// derivative needs the very terms that `gaps` leaves out, and must not seem to be known.
fn steep_at_ties(values: &Tensor) -> Tensor {
    let count = values.shape()[values.rank() - 1];
    let steps =
        values.narrow(-1, count.min(1), count.saturating_sub(1)) - values.narrow(-1, 0, count.saturating_sub(1));
    let is_tied = steps.eq(0.0);
    is_tied.select(is_tied.select(steps, 1.0).sqrt(), 0.0).sum(Keep(-1)) + 1.0
}

/// The singular values and, for a matrix that is not square, the zero that belongs to its null space.
fn with_null_space(b: &Backward, s: &Tensor) -> Tensor {
    match b.input_spec(0).shape() {
        [.., m, n] if m != n => Tensor::concat(&[s, &s.sum(Keep(-1)).zeros_like()], -1),
        _ => s.clone(),
    }
}
