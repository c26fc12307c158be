//! Sparse Jacobians and Hessians, against dense ones.

use gradtape::Result;
use gradtape::prelude::*;
use gradtape::sparse::{self, Pattern};

use crate::{assert_near, assert_says};

fn entries(mask: &Tensor) -> Vec<(usize, usize)> {
    let [_, width] = mask.dims();
    mask.to_vec::<bool>().into_iter().enumerate().filter(|it| it.1).map(|(at, _)| (at / width, at % width)).collect()
}

#[test]
fn any_pattern_gives_the_dense_jacobian() -> Result<()> {
    let rng = Rng::new(0);
    for (round, shape) in [[9, 7], [4, 12], [12, 12], [0, 3], [3, 0]].repeat(4).into_iter().enumerate() {
        // Some have full rows, some full columns, and some both.
        let full = |axis: usize| rng.bernoulli([shape[axis]], 0.2 * ((round / 5) >> axis & 1) as f64);
        let mask = rng.bernoulli(shape, 0.15).logical_or(full(0).unsqueeze(1)).logical_or(full(1));
        let (weights, x) = (mask.select(rng.normal(shape, DType::F64), 0.0), rng.normal([shape[1]], DType::F64));
        let (pattern, f) =
            (Pattern::new(shape, entries(&mask))?.verified(), |x: &Tensor| weights.matmul(x.sin()).tanh());
        let want = (1.0 - f(&x).square()).unsqueeze(1) * &weights * x.cos();
        assert_near(&sparse::jacobian(&x, &pattern, f)?.to_dense(), &want, 1e-14);
    }
    Ok(())
}

#[test]
fn an_arrowhead_takes_three_passes() -> Result<()> {
    let (x, f) = (Tensor::linspace(0.1, 1.0, 30, DType::F64), |x: &Tensor| (x * x.at(0)).exp().sum(..));
    let pattern = Pattern::symmetric(30, (0..30).flat_map(|at| [[at, at], [at, 0]]))?;
    assert_eq!(pattern.passes(), 3);
    assert_near(&sparse::hessian(&x, &pattern, f)?.to_dense(), &hessian(&x, f)?, 1e-14);
    assert_near(&sparse::jacobian(&x, &pattern, |x| grad(x, f))?.to_dense(), &hessian(&x, f)?, 1e-14);
    Ok(())
}

#[test]
fn the_values_can_be_differentiated_traced_and_mapped() -> Result<()> {
    let (x, pattern) = (Tensor::new([0.3, -0.8, 1.1, 0.5]), Pattern::banded([4, 4], 1, 1)?);
    let values = |x: &Tensor| sparse::hessian(x, &pattern, |x| x.diff(0).sin()).map(|it| it.values().clone());
    gradcheck([&x], |[x]| values(x))?;
    assert_near(&function(|[x]| values(x)).call([&x])?, &values(&x)?, 1e-15);
    assert_near(&vmap(Tensor::stack(&[&-&x, &x], 0), |x| values(&x))?.at(1), &values(&x)?, 1e-15);
    Ok(())
}

#[test]
fn a_wrong_pattern_is_an_error() -> Result<()> {
    let (x, diagonal) = (Tensor::linspace(1.0, 2.0, 6, DType::F64), Pattern::banded([6, 6], 0, 0)?);
    let shifted = |x: &Tensor| x * x.roll(2, 0);
    assert_says(sparse::jacobian(&x, &Pattern::banded([6, 6], 1, 1)?, shifted).unwrap_err(), &["lacks an entry"]);
    assert_says(sparse::jacobian(&x, &diagonal.clone().verified(), shifted).unwrap_err(), &["lacks an entry"]);
    assert_says(sparse::jacobian(&x, &diagonal, |x| x.diff(0)).unwrap_err(), &["6 rows", "f64[5]"]);
    assert_says(sparse::jacobian(&x.at(1..), &diagonal, shifted).unwrap_err(), &["6 columns"]);
    assert_says(sparse::hessian(&x, &Pattern::banded([6, 6], 1, 0)?, shifted).unwrap_err(), &["both triangles"]);
    assert_says(Pattern::new([2, 2], [(0, 2)]).unwrap_err(), &["(0, 2) is outside"]);
    assert_eq!(Pattern::banded([usize::MAX; 2], 1, 1).unwrap_err().code(), Code::ResourceExhausted);
    Ok(())
}
