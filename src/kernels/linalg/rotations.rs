//! Implicit QR iteration with Wilkinson's shift, which brings two or three diagonals to one by plane rotations.

use std::ops::Range;

use super::matrix::{BOOST, Matrix, SMALL_SQUARE};
use super::reflections::Diagonals;
use crate::error::{Result, ensure};
use crate::kernels::simd::vectorized;
use crate::kernels::threads::parallel_chunks;

#[derive(Clone, Copy)]
struct Rotation {
    cos: f64,
    sin: f64,
}

impl Rotation {
    /// The one that takes `(x, y)` to the first axis, and where on that axis.
    fn onto_axis(x: f64, y: f64) -> (Self, f64) {
        if y == 0.0 {
            return (Self { cos: 1.0, sin: 0.0 }, x);
        }
        let boost = if x * x + y * y < SMALL_SQUARE { BOOST } else { 1.0 };
        let (x, y) = (x * boost, y * boost);
        let length = (x * x + y * y).sqrt();
        (Self { cos: x / length, sin: y / length }, length / boost)
    }

    #[inline(always)]
    fn apply(self, x: f64, y: f64) -> (f64, f64) {
        (self.cos * x + self.sin * y, self.cos * y - self.sin * x)
    }
}

/// The columns in one strip of a [`Basis`].
const STRIP: usize = 32;
/// How many rotations wait before they are applied.
const BACKLOG: usize = 16 << 10;
/// The fewest rotations of a strip worth handing to a thread.
const GRAIN: usize = 4 << 10;

/// Rows that follow the rotations. These are applied many at a time to a strip of columns, which stays in the cache.
/// The default has no columns, for when only the values are wanted.
#[derive(Default)]
pub(super) struct Basis {
    len: usize,
    /// Every row of the first strip, then every row of the second, and so on.
    strips: Vec<[f64; STRIP]>,
    waiting: Vec<([usize; 2], Rotation)>,
}

impl Basis {
    pub(super) fn new(square: &Matrix) -> Self {
        let len = square.height;
        let mut strips = vec![[0.0; STRIP]; len * len.div_ceil(STRIP)];
        for i in 0..len {
            for (strip, part) in square.row(i).chunks(STRIP).enumerate() {
                strips[strip * len + i][..part.len()].copy_from_slice(part);
            }
        }
        Self { len, strips, waiting: Vec::new() }
    }

    /// Short rows are rotated at once, since most of their strip is padding.
    fn rotate(&mut self, rows: [usize; 2], rotation: Rotation) {
        if self.len <= STRIP / 4 {
            let [first, second] = rows;
            for j in 0..self.len {
                let (x, y) = (self.strips[first][j], self.strips[second][j]);
                (self.strips[first][j], self.strips[second][j]) = rotation.apply(x, y);
            }
            return;
        }
        self.waiting.push((rows, rotation));
        if self.waiting.len() == BACKLOG {
            self.catch_up();
        }
    }

    fn catch_up(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        parallel_chunks(&mut self.strips, self.len, GRAIN.div_ceil(self.waiting.len()), |_, strips| {
            for strip in strips.chunks_mut(self.len) {
                vectorized(
                    #[inline(always)]
                    || {
                        for &([first, second], rotation) in &self.waiting {
                            let (mut x, mut y) = (strip[first], strip[second]);
                            for j in 0..STRIP {
                                (x[j], y[j]) = rotation.apply(x[j], y[j]);
                            }
                            (strip[first], strip[second]) = (x, y);
                        }
                    },
                );
            }
        });
        self.waiting.clear();
    }

    /// The rows, in this order.
    pub(super) fn into_rows(mut self, order: &[usize]) -> Matrix {
        self.catch_up();
        Matrix::from_fn(self.len, self.len, |i, j| self.strips[j / STRIP * self.len + order[i]][j % STRIP])
    }
}

/// What is this small, beside a matrix of size 1, counts as zero. The product of two such does not underflow.
const NEGLIGIBLE: f64 = 1e-150;
/// A value takes two or three sweeps. After this many, what is small beside the whole matrix counts as zero too.
const PATIENCE: usize = 30;

/// Calls `sweep` with the last run of elements above the diagonal that are not negligible, until there are none.
fn converge(band: &mut Diagonals, sweep: &mut dyn FnMut(&mut Diagonals, Range<usize>)) -> Result<()> {
    for end in (1..band.main.len()).rev() {
        for sweeps in 0.. {
            let floor = if sweeps < PATIENCE { NEGLIGIBLE } else { f64::EPSILON };
            let is_negligible = |&k: &usize| {
                let neighbours = band.main[k].abs() + band.main[k + 1].abs();
                band.above[k].abs() <= (0.5 * f64::EPSILON * neighbours).max(floor)
            };
            let split = (0..end).rev().find(is_negligible);
            if let Some(k) = split {
                band.above[k] = 0.0;
            }
            let start = split.map_or(0, |k| k + 1);
            if start == end {
                break;
            }
            ensure!(sweeps < PATIENCE * (band.main.len() + 10), "the iteration did not converge");
            sweep(band, start..end);
        }
    }
    Ok(())
}

/// How far from `z` the nearer eigenvalue of `[[z + gap, coupling], [coupling, z]]` is.
fn shift(gap: f64, coupling: f64) -> f64 {
    let half = 0.5 * gap;
    if coupling == 0.0 { 0.0 } else { -coupling * (coupling / (half + half.hypot(coupling).copysign(half))) }
}

/// The eigenvalues of a symmetric tridiagonal matrix, in no order. Row `k` of `basis` becomes the vector of value `k`.
pub(super) fn eigenvalues(mut band: Diagonals, basis: &mut Basis) -> Result<Vec<f64>> {
    converge(&mut band, &mut |Diagonals { main, above }, Range { start, end }| {
        let mut x = main[start] - main[end] - shift(main[end - 1] - main[end], above[end - 1]);
        let mut bulge = above[start];
        for k in start..end {
            let (rotation @ Rotation { cos, sin }, length) = Rotation::onto_axis(x, bulge);
            if k > start {
                above[k - 1] = length;
            }
            let mixed = sin * (main[k + 1] - main[k]) + 2.0 * cos * above[k];
            (main[k], main[k + 1]) = (main[k] + sin * mixed, main[k + 1] - sin * mixed);
            above[k] = cos * mixed - above[k];
            x = above[k];
            if k + 1 < end {
                (bulge, above[k + 1]) = rotation.apply(0.0, above[k + 1]);
            }
            basis.rotate([k, k + 1], rotation);
        }
    })?;
    Ok(band.main)
}

/// The singular values of a bidiagonal matrix, in no order and with either sign. The bases become their vectors.
pub(super) fn singular_values(mut band: Diagonals, left: &mut Basis, right: &mut Basis) -> Result<Vec<f64>> {
    converge(&mut band, &mut |band, run| {
        let is_negligible = |&k: &usize| {
            let neighbours = &band.above[k.max(run.start + 1) - 1..run.end.min(k + 1)];
            band.main[k].abs() <= 0.5 * f64::EPSILON * neighbours.iter().map(|it| it.abs()).sum::<f64>()
        };
        match (run.start..run.end + 1).rev().find(is_negligible) {
            Some(k) if k == run.end => clear_last_column(band, run, right),
            Some(k) => clear_first_row(band, k..run.end, left),
            None => sweep_bidiagonal(band, run, left, right),
        }
    })?;
    Ok(band.main)
}

/// A QR step on BᵀB, which is never formed.
fn sweep_bidiagonal(Diagonals { main, above }: &mut Diagonals, run: Range<usize>, left: &mut Basis, right: &mut Basis) {
    let Range { start, end } = run;
    let corners = [main[start], above[start], main[end - 1], above[end - 1], main[end]];
    let scale = corners.iter().fold(0.0, |largest, it| it.abs().max(largest));
    let [first, beside_first, before_last, coupling, last] = corners.map(|it| it / scale);
    let gap = (before_last - last) * (before_last + last) + coupling * coupling;
    let mut x = (first - last) * (first + last) - shift(gap, coupling * last);
    let mut bulge = first * beside_first;
    for k in run {
        let (rotation, length) = Rotation::onto_axis(x, bulge);
        if k > start {
            above[k - 1] = length;
        }
        (x, above[k]) = rotation.apply(main[k], above[k]);
        (bulge, main[k + 1]) = rotation.apply(0.0, main[k + 1]);
        right.rotate([k, k + 1], rotation);

        let (rotation, length) = Rotation::onto_axis(x, bulge);
        main[k] = length;
        (above[k], main[k + 1]) = rotation.apply(above[k], main[k + 1]);
        x = above[k];
        if k + 1 < end {
            (bulge, above[k + 1]) = rotation.apply(0.0, above[k + 1]);
        }
        left.rotate([k, k + 1], rotation);
    }
}

/// A sweep cannot pass a zero on the diagonal, so this splits the matrix at one that starts the run.
fn clear_first_row(Diagonals { main, above }: &mut Diagonals, run: Range<usize>, left: &mut Basis) {
    main[run.start] = 0.0;
    let mut bulge = std::mem::take(&mut above[run.start]);
    for k in run.start + 1..=run.end {
        let (rotation, length) = Rotation::onto_axis(main[k], bulge);
        main[k] = length;
        if k < run.end {
            (above[k], bulge) = rotation.apply(above[k], 0.0);
        }
        left.rotate([k, run.start], rotation);
    }
}

/// The same for a zero that ends the run.
fn clear_last_column(Diagonals { main, above }: &mut Diagonals, run: Range<usize>, right: &mut Basis) {
    main[run.end] = 0.0;
    let mut bulge = std::mem::take(&mut above[run.end - 1]);
    for k in run.clone().rev() {
        let (rotation, length) = Rotation::onto_axis(main[k], bulge);
        main[k] = length;
        if k > run.start {
            (above[k - 1], bulge) = rotation.apply(above[k - 1], 0.0);
        }
        right.rotate([k, run.end], rotation);
    }
}
