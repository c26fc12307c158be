//! Factorisations of one complex matrix. Reflections and phases bring it to a real band, which the real code finishes.

use num_complex::Complex;

use super::matrix::{Matrix, norm};
use super::reflections::Diagonals;
use super::rising;
use super::rotations::{Basis, eigenvalues, singular_values};
use crate::error::{Result, ensure};
use crate::kernels::math::complex::{direction, modulus, quotient};
use crate::kernels::simd::vectorized;
use crate::kernels::threads::parallel_chunks;

type C = Complex<f64>;

/// The fewest multiplications worth handing to a thread.
const GRAIN: usize = 16 << 10;

/// A matrix that is not empty, row after row.
pub(crate) struct ComplexMatrix {
    pub(crate) values: Vec<C>,
    pub(crate) width: usize,
}

impl ComplexMatrix {
    fn height(&self) -> usize {
        self.values.len() / self.width
    }

    fn row(&self, i: usize) -> &[C] {
        &self.values[i * self.width..][..self.width]
    }

    /// Shows `update` the position of each row from `top` on, counted from there, and its columns from `left` on.
    fn update_rows(&mut self, [top, left]: [usize; 2], update: &(dyn Fn(usize, &mut [C]) + Sync)) {
        let width = self.width;
        parallel_chunks(&mut self.values[top * width..], width, GRAIN.div_ceil(1 + width - left), |first, rows| {
            (first..).zip(rows.chunks_exact_mut(width)).for_each(|(i, row)| update(i, &mut row[left..]));
        });
    }

    fn t(&self) -> Self {
        let column = |j| self.values.iter().skip(j).step_by(self.width).copied();
        Self { values: (0..self.width).flat_map(column).collect(), width: self.height() }
    }

    /// Divides it by a power of two near its largest part, so that no square overflows, and returns that.
    fn scale(&mut self) -> Result<f64> {
        ensure!(self.values.iter().all(|z| z.is_finite()), "the matrix has a NaN or an infinity");
        let largest = self.values.iter().fold(f64::MIN_POSITIVE, |largest, z| z.re.abs().max(z.im.abs()).max(largest));
        let scale = libm::ldexp(1.0, libm::ilogb(largest));
        self.values.iter_mut().for_each(|z| *z /= scale);
        Ok(scale)
    }

    fn into_reals(self) -> Vec<f64> {
        bytemuck::cast_slice(&self.values).to_vec()
    }
}

#[inline(never)]
fn add_multiple(y: &mut [C], factor: C, x: &[C]) {
    vectorized(
        #[inline(always)]
        || y.iter_mut().zip(x).for_each(|(y, x)| *y += factor * x),
    );
}

/// `xᴴ y`.
#[inline(never)]
fn inner(x: &[C], y: &[C]) -> C {
    let ((x, x_rest), (y, y_rest)) = (x.as_chunks::<4>(), y.as_chunks::<4>());
    let mut sums = [C::ZERO; 4];
    for (x, y) in x.iter().zip(y) {
        (0..4).for_each(|lane| sums[lane] += x[lane].conj() * y[lane]);
    }
    x_rest.iter().zip(y_rest).map(|(x, y)| x.conj() * y).chain(sums).sum()
}

fn conjugates(x: &[C]) -> Vec<C> {
    x.iter().map(C::conj).collect()
}

/// As `direction`, but 1 for 0.
fn phase(z: C) -> C {
    if z == C::ZERO { C::ONE } else { direction(z) }
}

/// `I - weight v vᴴ`, on as many of the last elements of a vector as `v` has.
struct Reflection {
    v: Vec<C>,
    weight: f64,
}

impl Reflection {
    /// The one that takes `v` to a multiple of its first axis, and that multiple.
    fn onto_axis(mut v: Vec<C>) -> (Self, C) {
        let first = v[0];
        if v[1..].iter().all(|&z| z == C::ZERO) {
            return (Self { v, weight: 0.0 }, first);
        }
        let length = norm(bytemuck::cast_slice(&v));
        v.iter_mut().for_each(|z| *z /= length);
        // With this sign nothing cancels.
        v[0] += phase(first);
        (Self { weight: 2.0 / inner(&v, &v).re, v }, -phase(first) * length)
    }

    fn apply(&self, x: &mut [C]) {
        if self.weight != 0.0 {
            let skipped = x.len() - self.v.len();
            let x = &mut x[skipped..];
            add_multiple(x, inner(&self.v, x) * -self.weight, &self.v);
        }
    }
}

/// Vectors of `len` elements, as rows: those of the real band, times `phases`, with the reflections undone.
fn restored(vectors: &Matrix, phases: &[C], reflections: &[Reflection], len: usize) -> ComplexMatrix {
    let mut rows = ComplexMatrix { values: vec![C::ZERO; vectors.height * len], width: len };
    rows.update_rows([0, 0], &|i, row| {
        row.iter_mut().zip(vectors.row(i)).zip(phases).for_each(|((z, &value), phase)| *z = phase * value);
        reflections.iter().rev().for_each(|reflection| reflection.apply(row));
    });
    rows
}

fn basis(n: usize, is_wanted: bool) -> Basis {
    if is_wanted { Basis::new(&Matrix::identity(n, n)) } else { Basis::default() }
}

/// L and U in one matrix, where each of their rows came from, and the sign of that reordering.
pub(crate) fn lu(mut a: ComplexMatrix) -> Vec<Vec<f64>> {
    let n = a.width;
    let (mut order, mut sign) = (Vec::from_iter((0..n).map(|row| row as f64)), 1.0);
    for k in 0..n {
        // A NaN counts as the largest, so that it reaches the result.
        let best = (k..n).rev().max_by_key(|&i| modulus(a.row(i)[k]).abs().to_bits()).unwrap_or(k);
        if best != k {
            (0..n).for_each(|j| a.values.swap(k * n + j, best * n + j));
            order.swap(k, best);
            sign = -sign;
        }
        let pivot_row = a.row(k)[k..].to_vec();
        if pivot_row[0] != C::ZERO {
            a.update_rows([k + 1, k], &|_, row| {
                let factor = quotient(row[0], pivot_row[0]);
                row[0] = factor;
                add_multiple(&mut row[1..], -factor, &pivot_row[1..]);
            });
        }
    }
    vec![a.into_reals(), order, vec![sign]]
}

/// The eigenvalues of a Hermitian matrix in rising order, and perhaps its eigenvectors as columns.
pub(crate) fn eigh(mut a: ComplexMatrix, with_vectors: bool) -> Result<Vec<Vec<f64>>> {
    let (n, scale) = (a.width, a.scale()?);
    let (mut reflections, mut phases, mut above) = (Vec::new(), vec![C::ONE], Vec::new());
    for k in 0..n - 1 {
        let (reflection, below) = Reflection::onto_axis(conjugates(&a.row(k)[k + 1..]));
        let Reflection { v, weight } = &reflection;
        // Reflecting both sides adds v wᴴ + w vᴴ.
        let v_conj = conjugates(v);
        let mut w: Vec<_> = (k + 1..n).map(|i| inner(&v_conj, &a.row(i)[k + 1..]) * -weight).collect();
        let along = inner(v, &w);
        add_multiple(&mut w, along * -0.5 * weight, v);
        let w_conj = conjugates(&w);
        a.update_rows([k + 1, k + 1], &|i, row| {
            add_multiple(row, v[i], &w_conj);
            add_multiple(row, w[i], &v_conj);
        });
        above.push(modulus(below));
        phases.push(direction(phases[k] * phase(below)));
        reflections.push(reflection);
    }
    let mut basis = basis(n, with_vectors);
    let values = eigenvalues(Diagonals { main: (0..n).map(|k| a.row(k)[k].re).collect(), above }, &mut basis)?;
    let order = rising(&values);
    let mut results = vec![order.iter().map(|&k| values[k] * scale).collect()];
    if with_vectors {
        results.push(restored(&basis.into_rows(&order), &phases, &reflections, n).t().into_reals());
    }
    Ok(results)
}

/// The singular values in falling order, or else the thin U, S and Vᴴ.
pub(crate) fn svd(a: ComplexMatrix, with_vectors: bool) -> Result<Vec<Vec<f64>>> {
    let is_wide = a.height() < a.width;
    let (values, vectors) = singular_triples(if is_wide { a.t() } else { a }, with_vectors)?;
    Ok(match vectors {
        None => vec![values],
        Some([left, right]) if is_wide => vec![right.t().into_reals(), values, left.into_reals()],
        Some([left, right]) => vec![left.t().into_reals(), values, right.into_reals()],
    })
}

/// For a matrix that is not wide: the values, and Uᵀ and Vᴴ.
fn singular_triples(mut a: ComplexMatrix, with_vectors: bool) -> Result<(Vec<f64>, Option<[ComplexMatrix; 2]>)> {
    let (m, n, scale) = (a.height(), a.width, a.scale()?);
    let (mut band, mut reflections) = (Diagonals { main: Vec::new(), above: Vec::new() }, [Vec::new(), Vec::new()]);
    let (mut left_phases, mut right_phases) = (Vec::new(), vec![C::ONE]);
    for k in 0..n {
        let (left, diagonal) = Reflection::onto_axis((k..m).map(|i| a.row(i)[k]).collect());
        band.main.push(modulus(diagonal));
        left_phases.push(direction(phase(diagonal) * right_phases[k].conj()));
        if k + 1 < n {
            // Reflecting the columns adds v wᵀ. Each row gets that and its own reflection while it is in the cache.
            let mut w = vec![C::ZERO; n - k - 1];
            (k..m).for_each(|i| add_multiple(&mut w, left.v[i - k].conj() * -left.weight, &a.row(i)[k + 1..]));
            let mut top = a.row(k)[k + 1..].to_vec();
            add_multiple(&mut top, left.v[0], &w);
            let (right, above) = Reflection::onto_axis(top);
            a.update_rows([k + 1, k + 1], &|i, row| {
                add_multiple(row, left.v[i + 1], &w);
                right.apply(row);
            });
            band.above.push(modulus(above));
            right_phases.push(direction(phase(above) * left_phases[k].conj()));
            reflections[1].push(right);
        }
        reflections[0].push(left);
    }
    let (mut left, mut right) = (basis(n, with_vectors), basis(n, with_vectors));
    let values = singular_values(band, &mut left, &mut right)?;
    let order = rising(&values.iter().map(|value| -value.abs()).collect::<Vec<_>>());
    let vectors = with_vectors.then(|| {
        let left = left.into_rows(&order);
        let left = Matrix::from_fn(n, n, |i, j| left[(i, j)] * values[order[i]].signum());
        let right = restored(&right.into_rows(&order), &right_phases, &reflections[1], n);
        [restored(&left, &left_phases, &reflections[0], m), right]
    });
    Ok((order.iter().map(|&k| values[k].abs() * scale).collect(), vectors))
}
