//! Householder reflections, which bring a matrix to a triangle or to two or three diagonals.
//!
//! The matrices are scaled, so that no sum of squares overflows.

use std::ops::Range;

use super::matrix::{BOOST, Matrix, SMALL_SQUARE, add_multiple, add_product, blocks, dot};

/// An orthogonal matrix Q, as a product of reflections `I - weight v vᵀ`.
pub(super) struct Reflections {
    /// Each `v`. That of row `k` is zero before element `k + offset`.
    vectors: Matrix,
    weights: Vec<f64>,
    offset: usize,
}

impl Reflections {
    fn new(count: usize, len: usize, offset: usize) -> Self {
        Self { vectors: Matrix::zeros(count, len), weights: Vec::with_capacity(count), offset }
    }

    /// Adds the reflection that takes `x` to a multiple of its first axis, and returns that multiple.
    fn push(&mut self, x: &[f64]) -> f64 {
        let k = self.weights.len();
        let v = &mut self.vectors.row_mut(k)[k + self.offset..];
        if x[1..].iter().all(|&value| value == 0.0) {
            self.weights.push(0.0);
            return x[0];
        }
        let boost = if dot(x, x) < SMALL_SQUARE { BOOST } else { 1.0 };
        v.iter_mut().zip(x).for_each(|(v, x)| *v = x * boost);
        // With this sign nothing cancels.
        let image = -dot(v, v).sqrt().copysign(v[0]);
        let first = v[0] - image;
        v.iter_mut().for_each(|value| *value /= first);
        v[0] = 1.0;
        self.weights.push(-first / image);
        image / boost
    }

    /// The weight of reflection `k`, and its vector without the leading zeros.
    fn get(&self, k: usize) -> (f64, &[f64]) {
        (self.weights[k], &self.vectors.row(k)[k + self.offset..])
    }

    /// Applies reflection `k` to the end of a row.
    fn reflect(&self, k: usize, x: &mut [f64]) {
        let (weight, v) = self.get(k);
        add_multiple(x, -weight * dot(x, v), v);
    }

    /// Applies a block of reflections, in order or `backwards`, to each row of `a` from `first_row` on.
    fn reflect_rows(&self, block: Range<usize>, backwards: bool, a: &mut Matrix, first_row: usize) {
        let (rows, columns, count) = (first_row..a.height, block.start + self.offset..a.width, block.len());
        if rows.is_empty() {
            return;
        }
        let v = self.vectors.view().part(block.clone(), columns.clone());
        let overlaps = Matrix::product(v, v.t());
        // How much of each vector each row loses: its dot product, less what the earlier reflections took from that.
        let mut shares = Matrix::product(v, a.view().part(rows.clone(), columns.clone()).t());
        for step in 0..count {
            let (k, earlier) = if backwards { (count - 1 - step, count - step..count) } else { (step, 0..step) };
            earlier.for_each(|j| shares.add_row(k, -overlaps[(k, j)], j, 0..rows.len()));
            shares.row_mut(k).iter_mut().for_each(|share| *share *= self.weights[block.start + k]);
        }
        add_product(&mut a.values[first_row * a.width + columns.start..], a.width, shares.negated().view().t(), v);
    }

    /// The first `count` columns of Q, as rows.
    pub(super) fn basis(&self, count: usize) -> Matrix {
        let mut basis = Matrix::identity(count, self.vectors.width);
        for block in blocks(self.weights.len()).rev() {
            self.reflect_rows(block.clone(), true, &mut basis, block.start + self.offset);
        }
        basis
    }
}

/// Q and R of the matrix, not wide, that has these rows as its columns.
pub(super) fn triangularize(mut columns: Matrix) -> (Reflections, Matrix) {
    let n = columns.height;
    let mut q = Reflections::new(n, columns.width, 0);
    for block in blocks(n) {
        for k in block.clone() {
            columns[(k, k)] = q.push(&columns.row(k)[k..]);
            (k + 1..block.end).for_each(|j| q.reflect(k, &mut columns.row_mut(j)[k..]));
        }
        q.reflect_rows(block.clone(), false, &mut columns, block.end);
    }
    (q, Matrix::from_fn(n, n, |i, j| if i <= j { columns[(j, i)] } else { 0.0 }))
}

/// The diagonal of a matrix, and the one above it.
pub(super) struct Diagonals {
    pub(super) main: Vec<f64>,
    pub(super) above: Vec<f64>,
}

/// Q and the tridiagonal Qᵀ A Q, for a symmetric A. It reads and updates only the upper triangle.
pub(super) fn tridiagonalize(mut a: Matrix) -> (Reflections, Diagonals) {
    let (n, steps) = (a.height, a.height.saturating_sub(1));
    let (mut q, mut above) = (Reflections::new(steps, n, 1), Vec::with_capacity(steps));
    for k in 0..steps {
        above.push(q.push(&a.row(k)[k + 1..]));
        let (weight, v) = q.get(k);
        // Reflecting both sides adds v wᵀ + w vᵀ.
        let mut w = vec![0.0; v.len()];
        for i in 0..v.len() {
            let row = &a.row(k + 1 + i)[k + 1 + i..];
            w[i] -= weight * dot(row, &v[i..]);
            add_multiple(&mut w[i + 1..], -weight * v[i], &row[1..]);
        }
        let along = dot(&w, v);
        add_multiple(&mut w, -0.5 * weight * along, v);
        for i in 0..v.len() {
            let row = &mut a.row_mut(k + 1 + i)[k + 1 + i..];
            add_multiple(row, v[i], &w[i..]);
            add_multiple(row, w[i], &v[i..]);
        }
    }
    (q, Diagonals { main: (0..n).map(|k| a[(k, k)]).collect(), above })
}

/// U, V and the upper bidiagonal Uᵀ A V, for a square A.
pub(super) fn bidiagonalize(mut a: Matrix) -> ([Reflections; 2], Diagonals) {
    let (n, steps) = (a.height, a.height.saturating_sub(1));
    let (mut left, mut right) = (Reflections::new(n, n, 0), Reflections::new(steps, n, 1));
    let (mut main, mut above) = (Vec::with_capacity(n), Vec::with_capacity(steps));
    for k in 0..n {
        main.push(left.push(&(k..n).map(|i| a[(i, k)]).collect::<Vec<_>>()));
        if k == steps {
            break;
        }
        // Reflecting the columns adds v wᵀ. Each row gets that and its own reflection while it is in the cache.
        let ((weight, v), mut w) = (left.get(k), vec![0.0; steps - k]);
        (k..n).for_each(|i| add_multiple(&mut w, -weight * v[i - k], &a.row(i)[k + 1..]));
        for i in k..n {
            let row = &mut a.row_mut(i)[k + 1..];
            add_multiple(row, v[i - k], &w);
            if i == k { above.push(right.push(row)) } else { right.reflect(k, row) }
        }
    }
    ([left, right], Diagonals { main, above })
}
