//! The factors of complex matrices multiply back to them.

use gradtape::prelude::*;
use gradtape::with_thread_count;

use super::{C, assert_near, noise};

fn eye(n: usize) -> Tensor {
    Tensor::eye(n, DType::C128)
}

fn scaled(vectors: &Tensor, values: &Tensor) -> Tensor {
    vectors * values.cast(DType::C128)
}

/// Full ones, ones with equal values or none at all, and ones near the ends of the range, each with its size.
fn samples([m, n]: [usize; 2]) -> Vec<(Tensor, f64)> {
    let (full, rank_one) = (noise([m, n], 0), noise([m, 1], 1) * noise([1, n], 2));
    let plain = [eye(m.max(n)).at((..m, ..n)) * C::I, full.zeros_like(), rank_one, full.clone()];
    plain.into_iter().map(|a| (a, 1.0)).chain([1e-290, 1e290].map(|size| (&full * size, size))).collect()
}

#[test]
fn eigh_gives_orthonormal_vectors_whose_largest_elements_are_positive() {
    for n in [1, 2, 5, 34] {
        for (a, size) in samples([n, n]) {
            let (values, vectors) = a.eigh().unwrap();
            assert_near(&vectors.adjoint().matmul(&vectors), &eye(n), 1e-13);
            let rebuilt = scaled(&vectors, &(&values / size)).matmul(vectors.adjoint());
            assert_near(&rebuilt, &((&a + a.adjoint()) * 0.5 / size), 1e-13);
            assert_near(&vectors.real().max(0), &vectors.abs().max(0), 1e-14);
            assert_eq!((&values, &values), (&values.sort(0).0, &a.eigvalsh().unwrap()));
        }
    }
}

#[test]
fn svd_gives_orthonormal_vectors() {
    for [m, n] in [[1, 1], [4, 1], [1, 4], [6, 6], [34, 9], [9, 34]] {
        for (a, size) in samples([m, n]) {
            let (u, s, vh) = a.svd().unwrap();
            assert_near(&u.adjoint().matmul(&u), &eye(m.min(n)), 1e-13);
            assert_near(&vh.matmul(vh.adjoint()), &eye(m.min(n)), 1e-13);
            assert_near(&scaled(&u, &(&s / size)).matmul(vh), &(&a / size), 1e-13);
            assert_eq!((&s, &s), (&s.abs().sort_descending(0).0, &a.svdvals().unwrap()));
        }
    }
}

#[test]
fn systems_and_determinants() {
    let (a, b) = (noise([2, 12, 12], 0), noise([12, 12], 1));
    assert_near(&a.matmul(a.solve(&b).unwrap()).at(1), &b, 1e-12);
    assert_near(&a.matmul(a.inverse().unwrap()).at(1), &eye(12), 1e-12);
    let factor = b.matmul(b.adjoint()).cholesky().unwrap();
    assert_near(&factor.matmul(factor.adjoint()), &b.matmul(b.adjoint()), 1e-13);
    assert_eq!((&factor, factor.diagonal(0).imag().any(0)), (&factor.tril(0), Tensor::new(false)));
    assert_near(&a.matmul(&b).det(), &(a.det() * b.det()), 1e-11);
    assert_eq!(Tensor::new([[C::ZERO, C::I], [C::from(2.0), C::ONE]]).det().item::<C>(), C::new(0.0, -2.0));
    let (sign, logarithm) = a.slogdet();
    assert_near(&scaled(&sign, &logarithm.exp()), &a.det(), 1e-13);
}

#[test]
fn threads_share_one_large_elimination() {
    let a = noise([200, 200], 0);
    assert_eq!(with_thread_count(2, || a.slogdet()), with_thread_count(1, || a.slogdet()));
}

#[test]
fn a_singular_matrix_has_no_inverse_but_its_determinant_has_two_derivatives() {
    let singular = Tensor::new([[C::ONE, C::I], [C::I, -C::ONE]]);
    let message = Tensor::stack(&[&eye(2), &singular], 0).inverse().unwrap_err().to_string();
    assert!(message.contains("Inverse(c128[2, 2, 2]): matrix 1 of the batch: the matrix is singular"), "{message}");
    gradcheck([&singular], |[a]| a.det()).unwrap();
    assert!(singular.cholesky().unwrap_err().message().contains("not positive definite"));
    assert!((singular / 0.0).svdvals().unwrap_err().message().contains("a NaN or an infinity"));
}

#[test]
fn a_large_product_agrees_with_its_rows_and_keeps_a_tiny_imaginary_part() {
    let (a, b, bias) = (noise([194, 193], 0), noise([195, 193], 1), noise([195], 2));
    assert_near(&a.linear(&b, &bias).at(..2), &a.at(..2).linear(&b, &bias), 1e-13);
    let [a, b] = [a, b].map(|z| Tensor::complex(z.real(), z.imag() * 1e-30));
    assert_near(&(a.matmul(b.t()).at(..2).imag() * 1e30), &(a.at(..2).matmul(b.t()).imag() * 1e30), 1e-13);
}

#[test]
fn elements_of_equal_size_leave_the_phase_of_a_vector_smooth() -> gradtape::Result<()> {
    let chain = |k: &Tensor| {
        let hopping = Tensor::polar(1.0, k) + 0.5;
        Tensor::stack(&[hopping.zeros_like(), hopping.clone(), hopping.conj(), hopping.zeros_like()], 0).reshape([2, 2])
    };
    let vectors = |k: &Tensor| chain(k).eigh().unwrap().1;
    for step in 0..120 {
        let k = Tensor::new(f64::from(step) / 40.0);
        let difference = (vectors(&(&k + 1e-6)) - vectors(&(&k - 1e-6))) / 2e-6;
        assert_near(&jvp(&k, k.ones_like(), vectors)?.1, &difference, 1e-7);
    }
    Ok(())
}

#[test]
fn a_batch_reports_which_matrices_have_no_cholesky_factor() -> gradtape::Result<()> {
    let hermitian = |corner: f64| {
        let corner = gradtape::Complex::new(0.0, corner);
        Tensor::new([[1.0.into(), corner], [corner.conj(), 1.0.into()]])
    };
    let (factors, failed) = Tensor::stack(&[hermitian(0.5), hermitian(2.0)], 0).cholesky_each();
    assert_eq!((factors.at(0), failed), (hermitian(0.5).cholesky()?, Tensor::new([false, true])));
    Ok(())
}
