//! Gaussian elimination: triangular systems, and the LU and Cholesky factorisations.

use super::matrix::{Matrix, View, blocks};

/// Which part of a square matrix is read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Upper,
    Lower,
    /// What is below the diagonal, with ones on it.
    UnitLower,
}

/// Replaces `x` by the solution of the triangular system that has it on the right.
pub(super) fn substitute(a: View, part: Part, x: &mut Matrix) {
    let (n, is_upper) = (a.height, part == Part::Upper);
    for steps in blocks(n) {
        let (rows, solved) = match is_upper {
            true => (n - steps.end..n - steps.start, n - steps.start..n),
            false => (steps.clone(), 0..steps.start),
        };
        x.subtract_rows(rows.clone(), a.part(rows.clone(), solved.clone()).to_matrix(), solved, 0);
        for i in steps.map(|step| if is_upper { n - 1 - step } else { step }) {
            for j in if is_upper { i + 1..rows.end } else { rows.start..i } {
                x.add_row(i, -a[(i, j)], j, 0..x.width);
            }
            if part != Part::UnitLower {
                x.row_mut(i).iter_mut().for_each(|value| *value /= a[(i, i)]);
            }
        }
    }
}

/// A square matrix with its rows reordered, as the product of a lower triangle and an upper one.
pub(super) struct Lu {
    /// U, and below the diagonal L, whose own diagonal is ones.
    pub(super) factors: Matrix,
    /// Where each row was in the matrix.
    pub(super) order: Vec<usize>,
    /// The determinant of the reordering.
    pub(super) sign: f64,
}

impl Lu {
    pub(super) fn new(a: View) -> Self {
        let n = a.height;
        let mut lu = Self { factors: a.to_matrix(), order: (0..n).collect(), sign: 1.0 };
        for block in blocks(n) {
            block.clone().for_each(|k| lu.eliminate(k, block.end));
            let (a, rest) = (&mut lu.factors, block.end..n);
            if rest.is_empty() {
                break;
            }
            for i in block.clone() {
                (block.start..i).for_each(|j| a.add_row(i, -a[(i, j)], j, rest.clone()));
            }
            a.subtract_rows(rest.clone(), a.view().part(rest, block.clone()).to_matrix(), block.clone(), block.end);
        }
        lu
    }

    /// Clears column `k` with its largest element, and updates the columns before `end`.
    fn eliminate(&mut self, k: usize, end: usize) {
        let a = &mut self.factors;
        // A NaN counts as the largest, so that it reaches the result.
        let best = (k..a.height).rev().max_by_key(|&i| a[(i, k)].abs().to_bits()).unwrap_or(k);
        if best != k {
            let [first, second] = a.rows_mut(k, best);
            first.swap_with_slice(second);
            self.order.swap(k, best);
            self.sign = -self.sign;
        }
        let pivot = a[(k, k)];
        if pivot != 0.0 {
            for i in k + 1..a.height {
                a[(i, k)] /= pivot;
                a.add_row(i, -a[(i, k)], k, k + 1..end);
            }
        }
    }

    /// The first pivot that is zero but for rounding. Each is compared with the terms that cancelled to leave it, so
    /// neither the scale of a row nor that of a column matters.
    pub(super) fn vanishing_pivot(&self) -> Option<usize> {
        let a = &self.factors;
        (0..a.height).find(|&k| {
            let cancelled: f64 = (0..k).map(|j| (a[(k, j)] * a[(j, k)]).abs()).sum();
            a[(k, k)].abs() <= (2.0 * (k as f64).sqrt() * f64::EPSILON * cancelled).min(f64::MAX)
        })
    }

    pub(super) fn solve(&self, b: View) -> Matrix {
        let mut x = Matrix::from_fn(b.height, b.width, |i, j| b[(self.order[i], j)]);
        substitute(self.factors.view(), Part::UnitLower, &mut x);
        substitute(self.factors.view(), Part::Upper, &mut x);
        x
    }
}

/// The lower triangle whose product with its transpose is the symmetric `a`, or the first pivot that is not positive.
pub(super) fn cholesky(mut a: Matrix) -> Result<Matrix, usize> {
    // It works on the transpose, whose rows are what each step updates.
    let n = a.height;
    for block in blocks(n) {
        let factors = a.view().part(0..block.start, block.clone()).t().to_matrix();
        a.subtract_rows(block.clone(), factors, 0..block.start, block.start);
        for k in block.clone() {
            if a[(k, k)] <= 0.0 || a[(k, k)].is_nan() {
                return Err(k);
            }
            let root = a[(k, k)].sqrt();
            a[(k, k)] = root;
            a.row_mut(k)[k + 1..].iter_mut().for_each(|value| *value /= root);
            (k + 1..block.end).for_each(|i| a.add_row(i, -a[(k, i)], k, i..n));
        }
    }
    Ok(Matrix::from_fn(n, n, |i, j| if j <= i { a[(j, i)] } else { 0.0 }))
}
