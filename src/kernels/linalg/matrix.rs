//! Dense f64 matrices, and the few loops that the factorisations spend their time in.

use std::ops::{Index, IndexMut, Range};

use crate::kernels::contraction::{Addend, AxisLoop, contract};
use crate::kernels::simd::vectorized;

/// How many rows a factorisation finishes one by one, before a product brings the others up to date.
const BLOCK: usize = 32;

/// Cuts `0..len` into blocks.
pub(super) fn blocks(len: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    (0..len).step_by(BLOCK).map(move |start| start..len.min(start + BLOCK))
}

/// A matrix, row after row.
#[derive(Clone, Debug)]
pub(crate) struct Matrix {
    pub(crate) values: Vec<f64>,
    pub(super) height: usize,
    pub(super) width: usize,
}

/// Part of a matrix, perhaps transposed.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    values: &'a [f64],
    pub(super) height: usize,
    pub(super) width: usize,
    strides: [usize; 2],
}

impl Matrix {
    pub(crate) fn column(values: Vec<f64>) -> Self {
        Self { height: values.len(), width: 1, values }
    }

    pub(super) fn zeros(height: usize, width: usize) -> Self {
        Self { values: vec![0.0; height * width], height, width }
    }

    pub(super) fn identity(height: usize, width: usize) -> Self {
        let mut identity = Self::zeros(height, width);
        (0..height.min(width)).for_each(|k| identity[(k, k)] = 1.0);
        identity
    }

    pub(super) fn from_fn(height: usize, width: usize, element: impl Fn(usize, usize) -> f64) -> Self {
        let mut values = Vec::with_capacity(height * width);
        for i in 0..height {
            values.extend((0..width).map(|j| element(i, j)));
        }
        Self { values, height, width }
    }

    pub(super) fn product(a: View, b: View) -> Self {
        let mut product = Self::zeros(a.height, b.width);
        add_product(&mut product.values, b.width, a, b);
        product
    }

    pub(super) fn view(&self) -> View<'_> {
        View::new(&self.values, self.height, self.width)
    }

    pub(super) fn row(&self, i: usize) -> &[f64] {
        &self.values[i * self.width..][..self.width]
    }

    pub(super) fn row_mut(&mut self, i: usize) -> &mut [f64] {
        &mut self.values[i * self.width..][..self.width]
    }

    /// Two different rows.
    pub(super) fn rows_mut(&mut self, first: usize, second: usize) -> [&mut [f64]; 2] {
        let rows = [first, second].map(|i| i * self.width..(i + 1) * self.width);
        self.values.get_disjoint_mut(rows).expect("the rows differ")
    }

    /// Adds a multiple of one row to another, in some columns.
    pub(super) fn add_row(&mut self, to: usize, factor: f64, from: usize, columns: Range<usize>) {
        let [to, from] = self.rows_mut(to, from);
        add_multiple(&mut to[columns.clone()], factor, &from[columns]);
    }

    /// Subtracts `factors` times the rows `from` from the rows `to`, in the columns from `first_column` on.
    pub(super) fn subtract_rows(&mut self, to: Range<usize>, factors: Matrix, from: Range<usize>, first_column: usize) {
        if to.is_empty() || from.is_empty() {
            return;
        }
        let (width, rows) = (self.width, [&to, &from].map(|rows| rows.start * self.width..rows.end * self.width));
        let [targets, sources] = self.values.get_disjoint_mut(rows).expect("the rows differ");
        let sources = View::new(sources, from.len(), width).part(0..from.len(), first_column..width);
        add_product(&mut targets[first_column..], width, factors.negated().view(), sources);
    }

    pub(super) fn negated(mut self) -> Self {
        self.values.iter_mut().for_each(|value| *value = -*value);
        self
    }
}

impl<'a> View<'a> {
    /// The matrix whose rows follow one another in `values`.
    pub(crate) fn new(values: &'a [f64], height: usize, width: usize) -> Self {
        Self { values: &values[..height * width], height, width, strides: [width, 1] }
    }

    pub(super) fn t(self) -> Self {
        Self { height: self.width, width: self.height, strides: [self.strides[1], self.strides[0]], ..self }
    }

    pub(super) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        // An empty part may start past the end.
        let start = (rows.start * self.strides[0] + columns.start * self.strides[1]).min(self.values.len());
        Self { values: &self.values[start..], height: rows.len(), width: columns.len(), ..self }
    }

    pub(super) fn to_matrix(self) -> Matrix {
        Matrix::from_fn(self.height, self.width, |i, j| self[(i, j)])
    }
}

impl Index<(usize, usize)> for View<'_> {
    type Output = f64;

    fn index(&self, (i, j): (usize, usize)) -> &f64 {
        &self.values[i * self.strides[0] + j * self.strides[1]]
    }
}

impl Index<(usize, usize)> for Matrix {
    type Output = f64;

    fn index(&self, (i, j): (usize, usize)) -> &f64 {
        &self.values[i * self.width + j]
    }
}

impl IndexMut<(usize, usize)> for Matrix {
    fn index_mut(&mut self, (i, j): (usize, usize)) -> &mut f64 {
        &mut self.values[i * self.width + j]
    }
}

/// Adds `a × b` to the rows of `out`, which begin `spacing` apart.
pub(super) fn add_product(out: &mut [f64], spacing: usize, a: View, b: View) {
    // Planning a product costs more than this many multiplications.
    if a.height * a.width * b.width <= 128 {
        for i in 0..a.height {
            for j in 0..b.width {
                out[i * spacing + j] += (0..a.width).map(|k| a[(i, k)] * b[(k, j)]).sum::<f64>();
            }
        }
        return;
    }
    let each = |len, strides: [usize; 3]| AxisLoop::new(len, strides.map(|stride| stride as isize));
    let loops = [
        each(a.height, [a.strides[0], 0, spacing]),
        each(a.width, [a.strides[1], b.strides[0], 0]),
        each(b.width, [0, b.strides[1], 1]),
    ];
    contract(&loops, a.values.into(), b.values.into(), Addend::Output, out.into());
}

/// Shorter loops than this are not worth choosing an instruction set for.
const LANES: usize = 16;

#[inline(never)]
pub(super) fn add_multiple(y: &mut [f64], factor: f64, x: &[f64]) {
    #[inline(always)]
    fn plainly(y: &mut [f64], factor: f64, x: &[f64]) {
        for (y, x) in y.iter_mut().zip(x) {
            *y += factor * x;
        }
    }
    if y.len() < LANES {
        return plainly(y, factor, x);
    }
    vectorized(
        #[inline(always)]
        || plainly(y, factor, x),
    );
}

#[inline(never)]
pub(super) fn dot(x: &[f64], y: &[f64]) -> f64 {
    let ((x, x_rest), (y, y_rest)) = (x.as_chunks::<LANES>(), y.as_chunks::<LANES>());
    let rest = x_rest.iter().zip(y_rest).fold(0.0, |sum, (x, y)| sum + x * y);
    if x.is_empty() {
        return rest;
    }
    let sums = vectorized(
        #[inline(always)]
        || {
            let mut sums = [0.0; LANES];
            for (x, y) in x.iter().zip(y) {
                for lane in 0..LANES {
                    sums[lane] += x[lane] * y[lane];
                }
            }
            sums
        },
    );
    sums.iter().sum::<f64>() + rest
}

/// A sum of squares below this may have lost digits to underflow. No matrix is so large that one overflows.
pub(super) const SMALL_SQUARE: f64 = 1e-200;
/// 2⁶⁰⁰, which brings the terms of such a sum into range, exactly.
pub(super) const BOOST: f64 = f64::from_bits((1023 + 600) << 52);

pub(super) fn norm(x: &[f64]) -> f64 {
    match dot(x, x) {
        squares if squares < SMALL_SQUARE => x.iter().map(|x| (x * BOOST).powi(2)).sum::<f64>().sqrt() / BOOST,
        squares => squares.sqrt(),
    }
}
