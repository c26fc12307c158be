//! Scalars as the elements of nalgebra's matrices, against the linear algebra of tensors.

use gradtape::Tensor;
use gradtape::nalgebra::{ComplexField, Matrix3, RealField, Rotation3, Vector3, convert, try_convert};
use gradtape::scalar::{Dual, Reverse, derivative, jacobian};

use super::assert_close;

const ENTRIES: [f64; 9] = [2.0, 0.3, -0.5, 0.1, 1.5, 0.7, -0.4, 0.2, 3.0];

/// One number from each decomposition.
fn decomposed<T: RealField + Copy>(entries: &[T]) -> [T; 6] {
    let a = Matrix3::from_row_slice(entries);
    let (gram, ones) = (a * a.transpose(), Vector3::repeat(T::one()));
    let eigen = gram.symmetric_eigen();
    [
        a.determinant(),
        a.lu().solve(&ones).unwrap().sum(),
        gram.cholesky().unwrap().l().sum(),
        a.qr().r().sum(),
        eigen.eigenvectors[(0, eigen.eigenvalues.imax())].abs() * eigen.eigenvalues.max(),
        a.singular_values().sum(),
    ]
}

fn in_tensors(entries: &Tensor) -> gradtape::Result<Tensor> {
    let a = entries.reshape([3, 3]);
    let gram = a.matmul(a.t());
    let (values, vectors) = gram.eigh()?;
    let results = [
        a.det(),
        a.solve(Tensor::new([[1.0]; 3]))?.sum(..),
        gram.cholesky()?.sum(..),
        a.qr()?.1.sum(..),
        vectors.at((0, 2)).abs() * values.at(2),
        a.svdvals()?.sum(..),
    ];
    Ok(Tensor::stack(&results, 0))
}

#[test]
fn decompositions_have_the_derivatives_that_tensors_give() {
    let expected = gradtape::jacobian(&Tensor::new(ENTRIES), in_tensors).unwrap().to_vec();
    assert_close(&jacobian(&ENTRIES, decomposed), &expected);
    assert_close(&Dual::<3>::jacobian(&ENTRIES, decomposed), &expected);
}

#[test]
fn geometry_and_conversions_keep_derivatives() {
    let turned = |angle: Dual| (Rotation3::from_axis_angle(&Vector3::z_axis(), angle) * Vector3::x()).y;
    assert_close(&[derivative(0.5, turned)], &[0.5f64.cos()]);
    assert_close(&[derivative(0.0, |x| derivative(x, ComplexField::sinc))], &[-1.0 / 3.0]);
    jacobian(&[2.0], |x| {
        assert_eq!((try_convert::<_, f64>(x[0]), try_convert::<Reverse, f64>(convert(3.0))), (None, Some(3.0)));
        []
    });
}
