//! Matrices that are addressed through tables of offsets, and copying between them.

use fearless_simd::{Simd, SimdBase};

use crate::kernels::simd::{Lane, with_simd};

/// A pointer that the tasks of one contraction share.
#[derive(Clone, Copy)]
pub(super) struct Pointer<T>(pub(super) *mut T);

// SAFETY: each use is unsafe in itself, and must show that no other thread writes to the same element.
unsafe impl<T: Sync> Sync for Pointer<T> {}

impl<T> Pointer<T> {
    #[inline(always)]
    pub(super) fn at(self, offset: isize) -> Self {
        Self(self.0.wrapping_offset(offset))
    }
}

impl<T: Lane> Pointer<T> {
    /// # Safety
    /// A vector's worth of elements must be readable here.
    #[inline(always)]
    pub(super) unsafe fn load<S: Simd>(self, simd: S) -> T::Native<S> {
        // SAFETY: the caller's promise.
        T::Native::from_slice(simd, unsafe { std::slice::from_raw_parts(self.0, T::Native::<S>::LEN) })
    }

    /// # Safety
    /// A vector's worth of elements must be writable here.
    #[inline(always)]
    pub(super) unsafe fn store<S: Simd>(self, vector: T::Native<S>) {
        // SAFETY: the caller's promise.
        vector.store_slice(unsafe { std::slice::from_raw_parts_mut(self.0, T::Native::<S>::LEN) });
    }
}

/// A matrix whose element `(i, j)` is at `start + rows[i] + columns[j]`.
#[derive(Clone, Copy)]
pub(super) struct Grid<'a, T> {
    pub(super) start: Pointer<T>,
    pub(super) rows: &'a [isize],
    pub(super) columns: &'a [isize],
}

impl<T: Copy> Grid<'_, T> {
    pub(super) fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    pub(super) fn has_dense_rows(self) -> bool {
        self.columns.len() == 1 || is_dense(self.columns)
    }

    #[inline(always)]
    fn at(self, row: usize, column: usize) -> Pointer<T> {
        self.start.at(self.rows[row] + self.columns[column])
    }

    /// What is left without the first `rows` and `columns`.
    fn skipping(self, rows: usize, columns: usize) -> Self {
        Self { rows: &self.rows[rows..], columns: &self.columns[columns..], ..self }
    }
}

#[inline(always)]
fn is_dense(offsets: &[isize]) -> bool {
    offsets.len() > 1 && offsets.iter().zip(&offsets[1..]).fold(true, |dense, (this, next)| dense & (next - this == 1))
}

/// # Safety
/// The grids must have one size and no element in common, `from` must be readable and `to` writable.
pub(super) unsafe fn copy<T: Lane>(from: Grid<T>, to: Grid<T>) {
    // SAFETY: the caller's promise.
    with_simd!(|simd| unsafe { copy_with(simd, from, to) })
}

#[inline(always)]
unsafe fn copy_with<S: Simd, T: Lane>(simd: S, from: Grid<T>, to: Grid<T>) {
    let (from, to) = if is_dense(to.columns) { (from, to) } else { (from.transposed(), to.transposed()) };
    let (height, width, lanes) = (to.rows.len(), to.columns.len(), T::Native::<S>::LEN);
    let vectors_fit = width >= lanes && is_dense(to.columns);
    // The last vector of a line steps back over its neighbour, so that no elements are left over.
    let starts = |len: usize| (0..len.div_ceil(lanes)).map(move |index| (index * lanes).min(len - lanes));
    // SAFETY: each vector covers elements of one line of a grid, along which that grid is dense.
    unsafe {
        if vectors_fit && is_dense(from.columns) {
            for row in 0..height {
                let (from, to) = (from.at(row, 0), to.at(row, 0));
                for column in starts(width) {
                    to.at(column as isize).store(from.at(column as isize).load(simd));
                }
            }
        } else if vectors_fit && height >= lanes && is_dense(from.rows) {
            for column in starts(width) {
                for row in starts(height) {
                    transpose_square(simd, from.skipping(row, column), to.skipping(row, column));
                }
            }
        } else if width < lanes && is_dense(from.columns) && is_dense(to.columns) {
            match width {
                8.. => copy_short_rows::<T, 8>(from, to),
                4.. => copy_short_rows::<T, 4>(from, to),
                _ => copy_short_rows::<T, 2>(from, to),
            }
        } else {
            let (from, to) = if width < height.min(8) { (from.transposed(), to.transposed()) } else { (from, to) };
            for (&from_row, &to_row) in from.rows.iter().zip(to.rows) {
                for (&from_column, &to_column) in from.columns.iter().zip(to.columns) {
                    *to.start.at(to_row + to_column).0 = *from.start.at(from_row + from_column).0;
                }
            }
        }
    }
}

/// Copies dense rows of `N` to `2 * N` elements as two pieces that may overlap.
#[inline(always)]
unsafe fn copy_short_rows<T: Lane, const N: usize>(from: Grid<T>, to: Grid<T>) {
    let last = (to.columns.len() - N) as isize;
    for row in 0..to.rows.len() {
        for column in [0, last] {
            // SAFETY: the caller's promise.
            unsafe { from.at(row, 0).at(column).0.copy_to_nonoverlapping(to.at(row, 0).at(column).0, N) };
        }
    }
}

/// Copies the first square of a vector's side, from a grid with dense columns to one with dense rows.
#[inline(always)]
unsafe fn transpose_square<S: Simd, T: Lane>(simd: S, from: Grid<T>, to: Grid<T>) {
    const MOST_LANES: usize = 16;
    let lanes = T::Native::<S>::LEN;
    let (columns, rows) = (&from.columns[..lanes], &to.rows[..lanes]);
    let mut lines = [T::Native::splat(simd, T::zero()); MOST_LANES];
    for index in 0..lanes {
        // SAFETY: the caller's promise.
        lines[index] = unsafe { from.start.at(from.rows[0] + columns[index]).load(simd) };
    }
    // Each perfect shuffle moves one bit of an element's line number into its lane number.
    for _ in 0..lanes.ilog2() {
        let before = lines;
        for index in 0..lanes / 2 {
            (lines[2 * index], lines[2 * index + 1]) = before[index].interleave(before[index + lanes / 2]);
        }
    }
    for index in 0..lanes {
        // SAFETY: the caller's promise.
        unsafe { to.start.at(rows[index] + to.columns[0]).store(lines[index]) };
    }
}
