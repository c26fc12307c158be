//! What the factorisations promise beyond their derivatives: identities, conventions and refusals.

use approx::{assert_abs_diff_eq, assert_relative_eq};
use gradtape::Triangle;
use gradtape::prelude::*;

fn random(shape: &[usize]) -> Tensor {
    Rng::new(shape.iter().sum::<usize>() as u64).normal(shape, DType::F64)
}

#[track_caller]
fn assert_close(a: Tensor, b: &Tensor) {
    assert_abs_diff_eq!(a, b, epsilon = 1e-10);
}

#[test]
fn factors_multiply_back() {
    for shape in [&[5, 3][..], &[2, 3, 5], &[40, 40], &[3, 1, 1], &[0, 2, 2], &[0, 3], &[3, 0]] {
        let a = random(shape);
        let (q, r) = a.qr().unwrap();
        assert_close(q.matmul(r.triu(0)), &a);
        assert_close(q.t().matmul(&q), &r.diagonal(0).ones_like().diag_embed(0));

        let (u, s, vt) = a.svd().unwrap();
        assert_close((u * s.unsqueeze(-2)).matmul(vt), &a);
        assert_close(a.svdvals().unwrap(), &s);

        let gram = a.matmul(a.t());
        let (w, v) = gram.eigh().unwrap();
        assert_close((&v * w.unsqueeze(-2)).matmul(v.t()), &gram);
        assert_close(gram.eigvalsh().unwrap(), &w);
    }
}

/// Within a few roundings for each row, relative to the largest element of `want`.
#[track_caller]
fn assert_rounds_to(got: Tensor, want: &Tensor, what: &str) {
    let largest = |x: &Tensor| x.abs().max(..).item::<f64>();
    let (error, rows) = (largest(&(got - want)), want.shape()[0] as f64);
    assert!(error <= 4.0 * (rows + 4.0) * f64::EPSILON * largest(want), "{what} is off by {error:e}");
}

fn identity(n: usize) -> Tensor {
    Tensor::ones([n], DType::F64).diag_embed(0)
}

/// Matrices with equal, close and vanishing values, zeros on their diagonals, and elements of very different sizes.
fn hard_matrices(n: usize) -> Vec<(&'static str, Tensor)> {
    let (dense, i) = (random(&[n, n]), Tensor::arange(0, n as i64, 1, DType::F64));
    let falling = |decades: f64| (&i * (-decades / n as f64 * 10f64.ln())).exp();
    let (shift, q) = (identity(n).roll(1, 1).triu(1), dense.qr().unwrap().0);
    let graded = &dense * falling(150.0) * falling(150.0).unsqueeze(1);
    vec![
        ("zeros", dense.zeros_like()),
        ("ones", dense.ones_like()),
        ("a shift", shift.clone()),
        ("a cycle", identity(n).roll(1, 1)),
        ("Wilkinson's", (&i - (n / 2) as f64).abs().diag_embed(0) + &shift + shift.t()),
        ("Hilbert's", (&i + i.unsqueeze(1) + 1.0).recip()),
        ("a cluster", identity(n) + &dense * 1e-15),
        ("two values", (&q * i.lt(2.0).select(Tensor::new(3.0), 1.0)).matmul(q.t())),
        ("rank two", random(&[n, 2]).matmul(random(&[2, n]))),
        ("sparse", dense.gt(1.0).cast(DType::F64)),
        ("a graded band", (identity(n) + &shift) * falling(300.0).flip(0)),
        ("graded upwards", graded.flip([0, 1])),
        ("graded", graded),
        ("huge", &dense * 1e300),
        ("tiny", &dense * 1e-290),
        ("dense", dense),
    ]
}

#[test]
fn orthogonal_factors_of_hard_matrices_are_exact_to_rounding() {
    for (name, square) in [2, 3, 9, 35].into_iter().flat_map(hard_matrices) {
        let n = square.shape()[0];
        let assert_orthonormal = |q: &Tensor| assert_rounds_to(q.t().matmul(q), &identity(q.shape()[1]), name);
        for a in [square.clone(), square.at((.., 1..)), square.at(1..)] {
            let (q, r) = a.qr().unwrap();
            assert_orthonormal(&q);
            assert_rounds_to(q.matmul(r), &a, name);

            let (u, s, vt) = a.svd().unwrap();
            assert_orthonormal(&u);
            assert_orthonormal(&vt.t());
            assert_eq!((s.abs().sort(0).0.flip(0), a.svdvals().unwrap()), (s.clone(), s.clone()), "{name}");
            assert_rounds_to((u * s).matmul(vt), &a, name);
        }
        let (w, v) = square.eigh().unwrap();
        assert_orthonormal(&v);
        assert_eq!((w.sort(0).0, square.eigvalsh().unwrap()), (w.clone(), w.clone()), "{name} of {n}");
        assert_rounds_to((&v * w).matmul(v.t()), &((&square + square.t()) * 0.5), name);
    }
}

#[test]
fn a_matrix_of_many_blocks_is_factored_and_solved() {
    let (n, a) = (131, random(&[131, 131]));
    let (q, r) = a.qr().unwrap();
    assert_rounds_to(q.matmul(&r), &a, "QR");
    assert_close(a.slogdet().1, &r.diagonal(0).log().sum(..));
    assert_close(a.slogdet().0, &q.det());

    let symmetric = &a + a.t() + identity(n) * 50.0;
    let ((w, v), root) = (symmetric.eigh().unwrap(), symmetric.cholesky().unwrap());
    assert_rounds_to((&v * w).matmul(v.t()), &symmetric, "the eigenvectors");
    assert_rounds_to(root.matmul(root.t()), &symmetric, "the Cholesky factor");
    // The half that is not read may hold anything.
    let lower = root.ones_like().triu(1).gt(0.0).select(f64::NAN, &root);
    for b in [random(&[n]), random(&[n, 5])] {
        assert_close(a.matmul(a.solve(&b).unwrap()), &b);
        assert_rounds_to(root.matmul(lower.solve_triangular(&b, Triangle::Lower).unwrap()), &b, "lower");
        assert_rounds_to(root.t().matmul(lower.t().solve_triangular(&b, Triangle::Upper).unwrap()), &b, "upper");
    }
    let error = symmetric.with_slice((70, 70), -1.0).cholesky().unwrap_err();
    assert!(error.message().contains("pivot 70 is not positive"), "{error}");
}

#[test]
fn small_values_of_a_diagonal_matrix_are_kept() {
    let values = Tensor::new([1.0, 1e-30, 1e-250]);
    assert_eq!(values.diag_embed(0).svdvals().unwrap(), values);
    assert_eq!(values.diag_embed(0).eigvalsh().unwrap(), values.flip(0));
}

#[test]
fn solvers_agree_and_broadcast() {
    let root = random(&[2, 1, 4, 4]);
    let a = root.matmul(root.t()) + Tensor::ones([4], DType::F64).diag_embed(0);
    for b in [random(&[4]), random(&[3, 4, 2])] {
        let expected = a.inverse().unwrap().matmul(&b);
        assert_close(a.solve(&b).unwrap(), &expected);
        assert_close(a.lstsq(&b).unwrap(), &expected);
        assert_close(a.cholesky().unwrap().cholesky_solve(&b).unwrap(), &expected);
    }
}

#[test]
fn least_squares_is_nearest_or_shortest() {
    let (tall, b) = (random(&[6, 3]), random(&[6]));
    assert_close(tall.t().matmul(tall.matmul(tall.lstsq(&b).unwrap())), &tall.t().matmul(&b));
    assert_close(Tensor::new([[3.0, 4.0]]).lstsq(Tensor::new([25.0])).unwrap(), &Tensor::new([3.0, 4.0]));
}

#[test]
fn a_matrix_that_is_singular_to_rounding_is_refused() {
    let a = Tensor::new([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]]);
    let batch = Tensor::stack(&[random(&[3, 3]), a.clone()], 0);
    assert!(batch.inverse().unwrap_err().message().contains("matrix 1 of the batch: the matrix is singular"));
    assert!(a.lstsq(random(&[3])).unwrap_err().message().contains("not of full rank"));
    assert!(a.triu(1).solve_triangular(random(&[3]), Triangle::Upper).is_err());
    assert!((a.square() - 1.0).sqrt().svd().unwrap_err().message().contains("NaN"));
}

#[test]
fn extreme_scales_are_not_mistaken_for_singular() {
    let diagonal = Tensor::new([1e200, 1e200, 1e-200, 1e-200]);
    let a = diagonal.diag_embed(0);
    assert_relative_eq!(a.inverse().unwrap().diagonal(0), diagonal.recip(), epsilon = 0.0, max_relative = 1e-14);
    assert_close(a.det(), &Tensor::new(1.0));
    let b = random(&[4, 3]);
    assert_close((&b * 1e200).svdvals().unwrap() / 1e200, &b.svdvals().unwrap());
}

#[test]
fn the_determinant_has_a_gradient_at_a_singular_matrix() {
    let (tape, a) = (GradientTape::new(), Tensor::new([[1.0, 2.0], [3.0, 6.0]]));
    tape.watch(&a);
    assert_close(tape.gradient(&a.det(), &a).unwrap(), &Tensor::new([[6.0, -3.0], [-2.0, 1.0]]));
    assert_eq!(Tensor::zeros([3, 3], DType::F64).slogdet(), (Tensor::new(0.0), Tensor::new(f64::NEG_INFINITY)));
    assert_eq!(Tensor::zeros([0, 0], DType::F64).det(), Tensor::new(1.0));
}

#[test]
fn a_derivative_that_needs_full_rank_names_the_users_op_and_line() {
    let a = Tensor::new([[1.0, 2.0], [0.0, 0.0]]);
    let failures = [
        (grad(&a, |a| hessian(a, |a| a.det())), "the third derivative of Det", line!()),
        (grad(&a, |a| a.slogdet().1), "the gradient of SLogDet", line!()),
        (grad(&a, |a| Ok(a.qr()?.0)), "the gradient of Qr", line!()),
    ];
    for (result, derivative, line) in failures {
        let error = result.unwrap_err();
        assert!(error.message().starts_with(&format!("{derivative}, at {}:{line}:", file!())), "{error}");
    }
}
