//! Products of small matrices on one thread, with no planning, for kernels that do their own tiling.

use std::ops::Range;

use super::axis::count;
use super::grid::{Grid, Pointer};
use super::operand::{Block, Operand};
use super::tile::{Product, TileRows};
use super::{A, AxisLoop, Source, checked};
use crate::kernels::pool::Scratch;
use crate::kernels::simd::Lane;

/// An array with `N` axes and any strides.
#[derive(Clone, Copy)]
pub(crate) struct StridedArray<'a, T, const N: usize> {
    pub(crate) source: Source<'a, T>,
    pub(crate) shape: [usize; N],
    pub(crate) strides: [isize; N],
}

pub(crate) type Matrix<'a, T> = StridedArray<'a, T, 2>;

impl<T, const N: usize> StridedArray<'_, T, N> {
    /// Keeps only `range` of one axis.
    pub(crate) fn narrowed(mut self, axis: usize, range: Range<usize>) -> Self {
        self.source.offset = self.source.offset.wrapping_add_signed(range.start as isize * self.strides[axis]);
        self.shape[axis] = range.len();
        self
    }

    pub(crate) fn reversed(self, axis: usize) -> Self {
        let len = self.shape[axis];
        let mut last = self.narrowed(axis, len.saturating_sub(1)..len);
        (last.shape[axis], last.strides[axis]) = (len, -last.strides[axis]);
        last
    }

    /// Where an element is in the source's slice.
    #[inline(always)]
    pub(crate) fn offset_of(&self, index: [usize; N]) -> usize {
        self.source.offset.wrapping_add_signed((0..N).map(|axis| index[axis] as isize * self.strides[axis]).sum())
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: [usize; N]) -> T
    where
        T: Lane,
    {
        self.source.data.get(self.offset_of(index))
    }

    pub(crate) fn transposed(mut self, first: usize, second: usize) -> Self {
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        self
    }
}

impl<'a, T> StridedArray<'a, T, 4> {
    /// The last two axes, at one index of the first two.
    pub(crate) fn matrix(self, outer: usize, inner: usize) -> Matrix<'a, T> {
        let Self { source, shape, strides } = self.narrowed(0, outer..outer + 1).narrowed(1, inner..inner + 1);
        Matrix { source, shape: [shape[2], shape[3]], strides: [strides[2], strides[3]] }
    }
}

impl<'a, T> Matrix<'a, T> {
    /// Rows that begin `row_stride` elements apart.
    pub(crate) fn row_major(data: &'a [T], shape: [usize; 2], row_stride: usize) -> Self {
        Self { source: data.into(), shape, strides: [row_stride as isize, 1] }
    }

    pub(crate) fn t(self) -> Self {
        self.transposed(0, 1)
    }
}

/// Keeps its tables of offsets from one call to the next.
#[derive(Default)]
pub(crate) struct Tiler {
    tables: [Vec<isize>; 5],
}

impl Tiler {
    /// Copies `from` to the start of each row of `to`. Those rows are `width` long.
    pub(crate) fn pack<T: Lane>(&mut self, from: Matrix<T>, to: &mut [T], width: usize) {
        let [height, columns] = from.shape;
        assert!(columns <= width && height * width <= to.len());
        let [from_rows, from_columns, to_rows, to_columns, _] = &mut self.tables;
        let (rows, columns) = (table(to_rows, height, width as isize), table(to_columns, columns, 1));
        let to = Grid { start: Pointer(to.as_mut_ptr()), rows, columns };
        // SAFETY: `block` checks the source, and the assertion the target.
        unsafe { block(from, from_rows, from_columns).read(to) }
    }

    /// Writes `a × b` to `out`, or adds it. The rows of `b` and `out` are dense and `width` long, in whole vectors.
    pub(crate) fn multiply<T: Lane>(&mut self, a: Matrix<T>, b: &[T], width: usize, out: &mut [T], add: bool) {
        let [height, depth] = a.shape;
        assert!(width.is_multiple_of(T::lanes()) && depth * width <= b.len() && height * width <= out.len());
        let [a_rows, a_columns, out_rows, wide_rows, wide_columns] = &mut self.tables;
        let out = TileRows { start: Pointer(out.as_mut_ptr()), offsets: table(out_rows, height, width as isize) };
        let (a, b) = (block(a, a_rows, a_columns), Pointer(b.as_ptr().cast_mut()));
        let mut widened;
        let a = match a.start {
            Operand::Wide(start) => a.grid(start),
            Operand::Half(..) => {
                widened = Scratch::new(height * depth);
                let [row, column] = if a.runs_along_rows() { [depth, 1] } else { [1, height] };
                let (rows, columns) =
                    (table(wide_rows, height, row as isize), table(wide_columns, depth, column as isize));
                let wide = Grid { start: Pointer(widened.as_mut_ptr()), rows, columns };
                // SAFETY: `block` checks `a`, and the copy was sized for it.
                unsafe { a.read(wide) };
                wide
            }
        };
        // SAFETY: `block` checks `a`, and the assertion the others.
        unsafe { Product { a, b, b_stride: width as isize, width, addend: add.then_some(out), out }.run() }
    }
}

fn table(space: &mut Vec<isize>, len: usize, stride: isize) -> &[isize] {
    space.resize(space.len().max(len), 0);
    count(&mut space[..len], 0, stride);
    &space[..len]
}

fn block<'a, T>(matrix: Matrix<T>, rows: &'a mut Vec<isize>, columns: &'a mut Vec<isize>) -> Block<'a, T> {
    let Matrix { source, shape, strides } = matrix;
    let loops = [0, 1].map(|axis| AxisLoop::new(shape[axis], [strides[axis], 0, 0]));
    let start =
        if shape.contains(&0) { Operand::Wide(Pointer(std::ptr::null_mut())) } else { checked(&loops, A, source) };
    Block { start, rows: table(rows, shape[0], strides[0]), columns: table(columns, shape[1], strides[1]) }
}
