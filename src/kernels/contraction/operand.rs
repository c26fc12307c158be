//! Operands that may hold half floats, which are converted as blocks of them are copied to and from the form of tiles.

use std::iter::zip;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use smallvec::SmallVec;

use super::axis::count;
use super::grid::{Grid, Pointer, copy};
use crate::kernels::halves::Half;
use crate::kernels::pool::Scratch;
use crate::kernels::simd::{Lane, vectorized};
use crate::kernels::stored::{Stored, Target};

/// Where an element is, and how it is stored.
#[derive(Clone, Copy)]
pub(super) enum Operand<T> {
    Wide(Pointer<T>),
    Half(Half, Pointer<u16>),
}

impl<T> Operand<T> {
    pub(super) fn at(self, offset: isize) -> Self {
        match self {
            Self::Wide(start) => Self::Wide(start.at(offset)),
            Self::Half(half, start) => Self::Half(half, start.at(offset)),
        }
    }

    pub(super) fn wide(self) -> Option<Pointer<T>> {
        match self {
            Self::Wide(start) => Some(start),
            Self::Half(..) => None,
        }
    }
}

impl<T> From<Stored<'_, T>> for Operand<T> {
    fn from(stored: Stored<T>) -> Self {
        match stored {
            Stored::Wide(values) => Self::Wide(Pointer(values.as_ptr().cast_mut())),
            Stored::Half(half, bits) => Self::Half(half, Pointer(bits.as_ptr().cast_mut())),
        }
    }
}

impl<T> From<Target<'_, T>> for Operand<T> {
    fn from(target: Target<T>) -> Self {
        match target {
            Target::Wide(values) => Self::Wide(Pointer(values.as_ptr())),
            Target::Half(half, bits) => Self::Half(half, Pointer(bits.as_ptr())),
        }
    }
}

/// The matrix of an operand whose element `(i, j)` is at `start + rows[i] + columns[j]`.
#[derive(Clone, Copy)]
pub(super) struct Block<'a, T> {
    pub(super) start: Operand<T>,
    pub(super) rows: &'a [isize],
    pub(super) columns: &'a [isize],
}

impl<'a, T: Lane> Block<'a, T> {
    pub(super) fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    pub(super) fn grid<E>(self, start: Pointer<E>) -> Grid<'a, E> {
        Grid { start, rows: self.rows, columns: self.columns }
    }

    /// Whether neighbours in memory lie along a row, rather than down a column.
    pub(super) fn runs_along_rows(self) -> bool {
        let first_run = |offsets: &[isize]| offsets.windows(2).take(32).take_while(|it| it[1] - it[0] == 1).count();
        first_run(self.columns) >= first_run(self.rows)
    }

    /// # Safety
    /// As for [`copy`].
    pub(super) unsafe fn read(self, to: Grid<T>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.start {
                Operand::Wide(start) => copy(self.grid(start), to),
                Operand::Half(..) if !self.runs_along_rows() => self.transposed().read(to.transposed()),
                Operand::Half(half, start) if to.has_dense_rows() => widen(half, self.grid(start), to),
                Operand::Half(half, start) => with_dense_rows(to, &|dense| {
                    widen(half, self.grid(start), dense);
                    copy(dense, to);
                }),
            }
        }
    }

    /// # Safety
    /// As for [`copy`].
    pub(super) unsafe fn write(self, from: Grid<T>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.start {
                Operand::Wide(start) => copy(from, self.grid(start)),
                Operand::Half(..) if !self.runs_along_rows() => self.transposed().write(from.transposed()),
                Operand::Half(half, start) if from.has_dense_rows() => narrow(half, from, self.grid(start)),
                Operand::Half(half, start) => with_dense_rows(from, &|dense| {
                    copy(from, dense);
                    narrow(half, dense, self.grid(start));
                }),
            }
        }
    }
}

/// Lends `body` a grid of the size of `like`.
fn with_dense_rows<T: Lane>(like: Grid<T>, body: &dyn Fn(Grid<T>)) {
    let (height, width) = (like.rows.len(), like.columns.len());
    // An odd number of vectors keeps the rows apart in the cache's sets.
    let pitch = (width.div_ceil(T::lanes()) | 1) * T::lanes();
    let (mut space, mut tables) = (Scratch::<T>::new(height * pitch), Scratch::new(height + width));
    let (rows, columns) = tables.split_at_mut(height);
    count(rows, 0, pitch as isize);
    count(columns, 0, 1);
    body(Grid { start: Pointer(space.as_mut_ptr()), rows, columns });
}

/// A stretch of a row's elements that are neighbours in memory.
#[derive(Clone, Copy)]
struct Run {
    column: isize,
    offset: isize,
    len: usize,
}

fn runs(columns: &[isize]) -> SmallVec<[Run; 16]> {
    let mut column = 0;
    let run = |offsets: &[isize]| {
        column += offsets.len() as isize;
        Run { column: column - offsets.len() as isize, offset: offsets[0], len: offsets.len() }
    };
    columns.chunk_by(|this, next| next - this == 1).map(run).collect()
}

/// Calls `convert` with each run of `halves`, and the same elements of `wide`, whose rows are dense.
#[inline(always)]
fn for_each_run<T: Copy>(halves: Grid<u16>, wide: Grid<T>, convert: impl Fn(*mut u16, *mut T, usize)) {
    let runs = runs(halves.columns);
    vectorized(
        #[inline(always)]
        || {
            for (&half_row, &wide_row) in zip(halves.rows, wide.rows) {
                for &Run { column, offset, len } in &runs {
                    convert(
                        halves.start.at(half_row + offset).0,
                        wide.start.at(wide_row + wide.columns[0] + column).0,
                        len,
                    );
                }
            }
        },
    );
}

unsafe fn widen<T: Lane>(half: Half, from: Grid<u16>, to: Grid<T>) {
    for_each_run(
        from,
        to,
        // SAFETY: each run lies within both grids.
        #[inline(always)]
        |from, to, len| unsafe { half.widen_all(from_raw_parts(from, len), from_raw_parts_mut(to, len)) },
    );
}

unsafe fn narrow<T: Lane>(half: Half, from: Grid<T>, to: Grid<u16>) {
    for_each_run(
        to,
        from,
        // SAFETY: each run lies within both grids.
        #[inline(always)]
        |to, from, len| unsafe { half.narrow_all(from_raw_parts(from, len), from_raw_parts_mut(to, len)) },
    );
}
