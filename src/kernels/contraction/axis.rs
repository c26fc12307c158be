//! Loops, and the axes that they combine into.

use std::ops::Range;

use smallvec::SmallVec;

use crate::kernels::simd::vectorized;

/// Which of a loop's strides is meant.
pub(super) const A: usize = 0;
pub(super) const B: usize = 1;
pub(super) const OUT: usize = 2;
pub(super) const ADDEND: usize = 3;

/// One index of a contraction: how many values it takes, and how far each step moves in each operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AxisLoop {
    pub(super) len: usize,
    pub(super) strides: [isize; 4],
}

impl AxisLoop {
    pub(crate) fn new(len: usize, [a, b, out]: [isize; 3]) -> Self {
        Self { len, strides: [a, b, out, 0] }
    }

    pub(crate) fn with_addend(self, stride: isize) -> Self {
        self.with_stride(ADDEND, stride)
    }

    pub(super) fn with_stride(mut self, operand: usize, stride: isize) -> Self {
        self.strides[operand] = stride;
        self
    }

    pub(super) fn swapped_if(mut self, swapped: bool) -> Self {
        if swapped {
            self.strides.swap(A, B);
        }
        self
    }

    pub(super) fn is_summed(&self) -> bool {
        self.strides[OUT] == 0
    }
}

/// Nested loops, outermost first, seen as one index.
#[derive(Clone, Debug, Default)]
pub(super) struct Axis(pub(super) SmallVec<[AxisLoop; 3]>);

impl Axis {
    /// Nests a loop inside the others. One that carries on evenly from the last is merged with it.
    pub(super) fn push(&mut self, inner: AxisLoop) {
        match self.0.last_mut() {
            Some(last) if last.strides == inner.strides.map(|stride| stride.wrapping_mul(inner.len as isize)) => {
                *last = AxisLoop { len: last.len * inner.len, ..inner };
            }
            _ => self.0.push(inner),
        }
    }

    /// Orders the loops so that the innermost takes the shortest steps in `operand`.
    pub(super) fn follow(&mut self, operand: usize) {
        if self.0.len() > 1 {
            let mut loops = std::mem::take(&mut self.0);
            loops.sort_by_key(|each| std::cmp::Reverse(each.strides[operand].unsigned_abs()));
            loops.into_iter().for_each(|each| self.push(each));
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|each| each.len).product()
    }

    /// The distance between neighbours in `operand`, if it is always the same.
    pub(super) fn stride(&self, operand: usize) -> Option<isize> {
        let continues = |pair: &[AxisLoop]| pair[0].strides[operand] == pair[1].strides[operand] * pair[1].len as isize;
        self.0.windows(2).all(continues).then(|| self.0.last().map_or(1, |inner| inner.strides[operand]))
    }

    pub(super) fn is_dense(&self, operand: usize) -> bool {
        self.stride(operand) == Some(1)
    }

    /// Where `index` is in each operand.
    pub(super) fn locate(&self, mut index: usize) -> [isize; 4] {
        let mut offsets = [0; 4];
        for AxisLoop { len, strides } in self.0.iter().rev() {
            offsets = std::array::from_fn(|operand| offsets[operand] + (index % len) as isize * strides[operand]);
            index /= len;
        }
        offsets
    }

    /// Writes where each index in `range` is in `operand` to the start of `space`.
    pub(super) fn offsets<'a>(&self, operand: usize, range: Range<usize>, space: &'a mut [isize]) -> &'a [isize] {
        let table = &mut space[..range.len()];
        match self.stride(operand) {
            Some(stride) => count(table, range.start as isize * stride, stride),
            None => fill(&self.0, operand, range.start, 0, table),
        }
        table
    }
}

/// Fills `table` with `base` plus the offsets of the indices from `first` on.
fn fill(loops: &[AxisLoop], operand: usize, first: usize, base: isize, mut table: &mut [isize]) {
    let (stride, inner) = (loops[0].strides[operand], &loops[1..]);
    if inner.is_empty() {
        return count(table, base + first as isize * stride, stride);
    }
    let period: usize = inner.iter().map(|each| each.len).product();
    let (mut base, mut first) = (base + (first / period) as isize * stride, first % period);
    while !table.is_empty() {
        let run;
        (run, table) = table.split_at_mut(table.len().min(period - first));
        fill(inner, operand, first, base, run);
        (base, first) = (base + stride, 0);
    }
}

/// Fills `table` with `first`, `first + step` and so on.
pub(super) fn count(table: &mut [isize], first: isize, step: isize) {
    #[inline(always)]
    fn plainly(table: &mut [isize], mut next: isize, step: isize) {
        for offset in table {
            *offset = next;
            next += step;
        }
    }
    if table.len() < 32 {
        return plainly(table, first, step);
    }
    vectorized(
        #[inline(always)]
        || plainly(table, first, step),
    );
}
