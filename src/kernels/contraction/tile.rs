//! The innermost kernel of every large product: a tile of the output, held in vector registers.

// Indexed loops over arrays of constant size unroll into registers, which iterator chains do not always do.
#![allow(clippy::needless_range_loop)]

use fearless_simd::{Simd, SimdBase, SimdFloat};

use super::grid::{Grid, Pointer};
use crate::kernels::simd::{Lane, prefetch, with_simd};

/// Dense rows, each at its own offset.
#[derive(Clone, Copy)]
pub(super) struct TileRows<'a, T> {
    pub(super) start: Pointer<T>,
    pub(super) offsets: &'a [isize],
}

/// `out = addend + a × b`, where `width`, the length of the rows of `b`, `addend` and `out`, is whole vectors.
#[derive(Clone, Copy)]
pub(super) struct Product<'a, T> {
    pub(super) a: Grid<'a, T>,
    pub(super) b: Pointer<T>,
    pub(super) b_stride: isize,
    pub(super) width: usize,
    pub(super) addend: Option<TileRows<'a, T>>,
    pub(super) out: TileRows<'a, T>,
}

/// The rows of a full tile. With 4 vectors to a row the sums take 24 of 32 registers, and with 2 they take 12 of 16.
pub(super) const HEIGHT: usize = 6;
const UNROLL: usize = 4;

const fn has_32_registers<S: Simd>() -> bool {
    size_of::<S::u8s>() == 64 || cfg!(target_arch = "aarch64")
}

/// The columns of a full tile.
pub(crate) fn widest<T: Lane>() -> usize {
    fn vectors<S: Simd>(_: S) -> usize {
        if has_32_registers::<S>() { 4 } else { 2 }
    }
    with_simd!(|simd| vectors(simd)) * T::lanes()
}

impl<T: Lane> Product<'_, T> {
    /// # Safety
    /// Every element described must be readable, and those of `out` writable. Only `addend` may overlap `out`, and
    /// then exactly.
    pub(super) unsafe fn run(&self) {
        // SAFETY: the caller's promise.
        with_simd!(|simd| unsafe { self.run_with(simd) })
    }

    #[inline(always)]
    unsafe fn run_with<S: Simd>(&self, simd: S) {
        let (lanes, mut column) = (T::Native::<S>::LEN, 0);
        while column < self.width {
            // SAFETY: each strip fits in what is left of the width.
            let vectors = unsafe {
                match (self.width - column) / lanes {
                    4.. if const { has_32_registers::<S>() } => self.strip::<S, 4>(simd, column),
                    2.. => self.strip::<S, 2>(simd, column),
                    _ => self.strip::<S, 1>(simd, column),
                }
            };
            column += vectors * lanes;
        }
    }

    /// Computes every row of `VECTORS` vectors of columns, and returns `VECTORS`.
    #[inline(always)]
    unsafe fn strip<S: Simd, const VECTORS: usize>(&self, simd: S, column: usize) -> usize {
        let mut row = 0;
        loop {
            // SAFETY: each tile fits in the rows that are left.
            row += unsafe {
                match self.a.rows.len() - row {
                    0 => return VECTORS,
                    1 => self.tile::<S, 1, VECTORS>(simd, row, column),
                    2 => self.tile::<S, 2, VECTORS>(simd, row, column),
                    3 | 5 => self.tile::<S, 3, VECTORS>(simd, row, column),
                    4 | 7 | 8 => self.tile::<S, 4, VECTORS>(simd, row, column),
                    _ => self.tile::<S, HEIGHT, VECTORS>(simd, row, column),
                }
            };
        }
    }

    /// Computes one tile and returns `ROWS`.
    #[inline(always)]
    unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        row: usize,
        column: usize,
    ) -> usize {
        let (Self { a, b, b_stride, addend, out, .. }, lanes) = (*self, T::Native::<S>::LEN);
        let zero = T::Native::splat(simd, T::zero());
        let mut a_rows = [a.start; ROWS];
        for i in 0..ROWS {
            a_rows[i] = a.start.at(a.rows[row..][..ROWS][i]);
        }
        for i in 0..ROWS {
            prefetch(
                out.start.at(out.offsets[row..][..ROWS][i] + column as isize).0,
                size_of::<[T::Native<S>; VECTORS]>(),
            );
        }
        let mut b = b.at(column as isize);
        let mut sums = [[zero; VECTORS]; ROWS];
        // SAFETY: every element reached is one that `run` was promised.
        unsafe {
            // Unrolled, the loop is a fifth faster when another thread shares the core's front end.
            let (groups, rest) = if ROWS >= 4 { a.columns.as_chunks::<UNROLL>() } else { (&[][..], a.columns) };
            for group in groups {
                for index in 0..UNROLL {
                    add_outer_product(simd, &mut sums, &a_rows, group[index], b);
                    b = b.at(b_stride);
                }
            }
            for &step in rest {
                add_outer_product(simd, &mut sums, &a_rows, step, b);
                b = b.at(b_stride);
            }
            if let Some(addend) = addend {
                for i in 0..ROWS {
                    let start = addend.start.at(addend.offsets[row..][..ROWS][i] + column as isize);
                    for j in 0..VECTORS {
                        sums[i][j] += start.at((j * lanes) as isize).load(simd);
                    }
                }
            }
            for i in 0..ROWS {
                let start = out.start.at(out.offsets[row..][..ROWS][i] + column as isize);
                for j in 0..VECTORS {
                    start.at((j * lanes) as isize).store(sums[i][j]);
                }
            }
        }
        ROWS
    }
}

/// Adds the product of one column of `a` and one row of `b`.
#[inline(always)]
unsafe fn add_outer_product<S: Simd, T: Lane, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[T::Native<S>; VECTORS]; ROWS],
    a_rows: &[Pointer<T>; ROWS],
    step: isize,
    b: Pointer<T>,
) {
    let mut b_row = [T::Native::splat(simd, T::zero()); VECTORS];
    for j in 0..VECTORS {
        // SAFETY: the caller's promise.
        b_row[j] = unsafe { b.at((j * T::Native::<S>::LEN) as isize).load(simd) };
    }
    for i in 0..ROWS {
        // SAFETY: as above.
        let factor = T::Native::splat(simd, unsafe { *a_rows[i].at(step).0 });
        for j in 0..VECTORS {
            sums[i][j] = factor.mul_add(b_row[j], sums[i][j]);
        }
    }
}
