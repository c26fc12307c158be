//! Factorisations of one f64 matrix, with the checks and sign conventions that make them safe to build on.

pub(crate) mod complex;
mod elimination;
mod matrix;
mod reflections;
mod rotations;

use self::elimination::{Lu, Part, substitute};
use self::matrix::norm;
pub(crate) use self::matrix::{Matrix, View};
use self::reflections::{bidiagonalize, triangularize, tridiagonalize};
use self::rotations::{Basis, eigenvalues, singular_values};
use crate::error::{Result, ensure, error};

fn symmetric_part(a: View) -> Matrix {
    // Halving first would lose the last bit of a subnormal, and adding first could overflow.
    Matrix::from_fn(a.height, a.width, |i, j| a[(i, j)].midpoint(a[(j, i)]))
}

fn is_finite(a: &Matrix) -> bool {
    a.values.iter().all(|value| value.is_finite())
}

/// The matrix divided by a power of two near its largest element, so that no square overflows; and that divisor.
fn scaled(mut a: Matrix) -> Result<(Matrix, f64)> {
    ensure!(is_finite(&a), "the matrix has a NaN or an infinity");
    let largest = a.values.iter().fold(f64::MIN_POSITIVE, |largest, value| value.abs().max(largest));
    let scale = libm::ldexp(1.0, libm::ilogb(largest));
    a.values.iter_mut().for_each(|value| *value /= scale);
    Ok((a, scale))
}

pub(crate) fn solve(a: View, b: View) -> Result<Matrix> {
    let lu = Lu::new(a);
    match lu.vanishing_pivot() {
        Some(k) => Err(error!(InvalidArgument, "the matrix is singular: pivot {k} is {:e}", lu.factors[(k, k)])),
        None => Ok(lu.solve(b)),
    }
}

pub(crate) fn inverse(a: View) -> Result<Matrix> {
    solve(a, Matrix::identity(a.height, a.height).view())
}

pub(crate) fn solve_triangular(a: View, b: View, upper: bool) -> Result<Matrix> {
    if let Some(k) = (0..a.height).find(|&k| a[(k, k)] == 0.0) {
        return Err(error!(InvalidArgument, "the matrix is singular: element {k} of its diagonal is 0"));
    }
    Ok(substituted(a, b, upper))
}

/// [`solve_triangular`], which divides by a zero if it meets one.
pub(crate) fn substituted(a: View, b: View, upper: bool) -> Matrix {
    let mut x = b.to_matrix();
    substitute(a, if upper { Part::Upper } else { Part::Lower }, &mut x);
    x
}

/// L and U in one matrix, where each of their rows came from, and the sign of that reordering.
pub(crate) fn lu(a: View) -> [Matrix; 3] {
    let Lu { factors, order, sign } = Lu::new(a);
    [factors, Matrix::column(order.into_iter().map(|row| row as f64).collect()), Matrix::column(vec![sign])]
}

/// Factors whose product is the determinant.
fn determinant_factors(a: View) -> Vec<f64> {
    let lu = Lu::new(a);
    let factors: Vec<_> = (0..a.height).map(|k| lu.factors[(k, k)]).chain([lu.sign]).collect();
    match factors.contains(&0.0) {
        true => vec![if is_finite(&a.to_matrix()) { 0.0 } else { f64::NAN }],
        false => factors,
    }
}

pub(crate) fn determinant(a: View) -> f64 {
    // The exponent is kept apart, so that only the result can overflow.
    let (fraction, exponent) = determinant_factors(a).into_iter().fold((1.0, 0), |(fraction, exponent), factor| {
        let (factor, its_exponent) = libm::frexp(factor);
        let (fraction, carried) = libm::frexp(fraction * factor);
        (fraction, exponent + its_exponent + carried)
    });
    libm::ldexp(fraction, exponent)
}

/// The determinant's sign, and the logarithm of its size.
pub(crate) fn log_determinant(a: View) -> [f64; 2] {
    let factors = determinant_factors(a);
    let sign = factors.iter().map(|&factor| if factor == 0.0 { 0.0 } else { factor.signum() }).product();
    [sign, factors.iter().map(|factor| factor.abs().ln()).sum()]
}

/// The derivative of the determinant, which exists for singular matrices too.
pub(crate) fn cofactors(a: View) -> Result<Matrix> {
    let n = a.height;
    if let Ok(inverse) = inverse(a) {
        let determinant = determinant(a);
        return Ok(Matrix::from_fn(n, n, |i, j| determinant * inverse[(j, i)]));
    }
    let [u, s, vt] = svd(a)?;
    let sign = (determinant(u.view()) * determinant(vt.view())).signum();
    let others: Vec<f64> = (0..n).map(|k| (0..n).filter(|&j| j != k).map(|j| s.values[j]).product()).collect();
    Ok(Matrix::product(Matrix::from_fn(n, n, |i, k| sign * u[(i, k)] * others[k]).view(), vt.view()))
}

pub(crate) fn cholesky(a: View) -> Result<Matrix> {
    let a = symmetric_part(a);
    ensure!(is_finite(&a), "the matrix has a NaN or an infinity");
    elimination::cholesky(a)
        .map_err(|k| error!(InvalidArgument, "the matrix is not positive definite: pivot {k} is not positive"))
}

pub(crate) fn cholesky_or_nans(a: View) -> Matrix {
    cholesky(a).unwrap_or_else(|_| Matrix::from_fn(a.height, a.width, |_, _| f64::NAN))
}

/// The sign of the largest element of each row. Making that positive gives nearby matrices nearby vectors.
fn row_signs(vectors: &Matrix) -> Vec<f64> {
    let largest = |i| vectors.row(i).iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs()));
    (0..vectors.height).map(|i| largest(i).map_or(1.0, f64::signum)).collect()
}

/// The rows as columns, each times its sign.
fn signed_columns(rows: &Matrix, signs: &[f64]) -> Matrix {
    Matrix::from_fn(rows.width, rows.height, |i, j| rows[(j, i)] * signs[j])
}

/// The indices of the keys, from the least to the greatest.
fn rising(keys: &[f64]) -> Vec<usize> {
    let mut order: Vec<_> = (0..keys.len()).collect();
    order.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
    order
}

/// The eigenvalues in rising order, and the eigenvectors as columns.
pub(crate) fn eigh(a: View) -> Result<[Matrix; 2]> {
    let (values, vectors) = eigenpairs(a, true)?;
    Ok([values, signed_columns(&vectors, &row_signs(&vectors))])
}

pub(crate) fn eigvalsh(a: View) -> Result<Matrix> {
    Ok(eigenpairs(a, false)?.0)
}

/// The vectors are rows, or empty if they are not wanted.
fn eigenpairs(a: View, with_vectors: bool) -> Result<(Matrix, Matrix)> {
    let (symmetric, scale) = scaled(symmetric_part(a))?;
    let (q, band) = tridiagonalize(symmetric);
    let mut basis = if with_vectors { Basis::new(&q.basis(a.height)) } else { Basis::default() };
    let values = eigenvalues(band, &mut basis)?;
    let order = rising(&values);
    Ok((Matrix::column(order.iter().map(|&k| values[k] * scale).collect()), basis.into_rows(&order)))
}

/// The thin factors U, S and Vᵀ, with S in falling order.
pub(crate) fn svd(a: View) -> Result<[Matrix; 3]> {
    let [left, values, right] = singular_triples(a, true)?;
    let signs = row_signs(&left);
    Ok([
        signed_columns(&left, &signs),
        values,
        Matrix::from_fn(right.height, right.width, |i, j| right[(i, j)] * signs[i]),
    ])
}

pub(crate) fn svdvals(a: View) -> Result<Matrix> {
    let [_, values, _] = singular_triples(a, false)?;
    Ok(values)
}

/// The left vectors, the values and the right vectors. The vectors are rows, or empty if they are not wanted.
fn singular_triples(a: View, with_vectors: bool) -> Result<[Matrix; 3]> {
    let n = a.width;
    if a.height < n {
        let [right, values, left] = singular_triples(a.t(), with_vectors)?;
        return Ok([left, values, right]);
    }
    // A tall matrix has the values and the right vectors of its R.
    let (square, scale, q) = if a.height == n {
        let (square, scale) = scaled(a.to_matrix())?;
        (square, scale, None)
    } else {
        let (columns, scale) = scaled(a.t().to_matrix())?;
        let (q, r) = triangularize(columns);
        (r, scale, Some(q))
    };
    let (sides, band) = bidiagonalize(square);
    let [mut left, mut right] =
        sides.map(|side| if with_vectors { Basis::new(&side.basis(n)) } else { Basis::default() });
    let values = singular_values(band, &mut left, &mut right)?;

    let order = rising(&values.iter().map(|value| -value.abs()).collect::<Vec<_>>());
    let (mut left, right) = (left.into_rows(&order), right.into_rows(&order));
    left = Matrix::from_fn(left.height, left.width, |i, j| left[(i, j)] * values[order[i]].signum());
    if let Some(q) = q.filter(|_| with_vectors) {
        left = Matrix::product(left.view(), q.basis(n).view());
    }
    Ok([left, Matrix::column(order.iter().map(|&k| values[k].abs() * scale).collect()), right])
}

/// The thin factors of a matrix that is not wide, with no negative element on the diagonal of R.
pub(crate) fn qr(a: View, full_rank: bool) -> Result<[Matrix; 2]> {
    let (columns, scale) = scaled(a.t().to_matrix())?;
    let (n, tolerance) = (a.width, 4.0 * a.height as f64 * f64::EPSILON);
    let lengths: Vec<_> = (0..n).map(|k| norm(columns.row(k))).collect();
    let (q, r) = triangularize(columns);
    if let Some(k) = (0..n).find(|&k| full_rank && r[(k, k)].abs() <= tolerance * lengths[k]) {
        return Err(error!(InvalidArgument, "the matrix is not of full rank: column {k} depends on those before it"));
    }
    let signs: Vec<_> = (0..n).map(|k| r[(k, k)].signum()).collect();
    let r = Matrix::from_fn(n, n, |i, j| if i <= j { r[(i, j)] * signs[i] * scale } else { 0.0 });
    Ok([signed_columns(&q.basis(n), &signs), r])
}
