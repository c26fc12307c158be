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
        (hessian(&a, |a| a.det()), "the second derivative of Det", line!()),
        (grad(&a, |a| a.slogdet().1), "the gradient of SLogDet", line!()),
        (grad(&a, |a| Ok(a.qr()?.0)), "the gradient of Qr", line!()),
    ];
    for (result, derivative, line) in failures {
        let error = result.unwrap_err();
        assert!(error.message().starts_with(&format!("{derivative}, at {}:{line}:", file!())), "{error}");
    }
}
