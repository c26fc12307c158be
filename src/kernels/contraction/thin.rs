//! Products that use each element too few times to fill a tile: matrix times vector, and channel by channel.

use std::ops::Range;

use fearless_simd::{Simd, SimdBase, SimdFloat};
use smallvec::SmallVec;

use super::axis::{A, ADDEND, Axis, B, OUT};
use super::grid::Pointer;
use super::plan::{Method, Plan};
use super::{Operands, Task, blocks_of};
use crate::kernels::pool::Scratch;
use crate::kernels::simd::{Lane, with_simd};

/// So many rows are summed side by side, to hide the latency of each addition.
const GROUP: usize = 4;
const HEIGHT: usize = 64;
/// So many terms are added in one lane before it starts afresh, which bounds the rounding error.
const TERMS: usize = 256;

/// # Safety
/// The task's offsets must be valid in each operand, and nothing else may touch its part of the output.
pub(super) unsafe fn multiply<T: Lane>(plan: &Plan, task: &Task, operands: Operands<T>) {
    let mut tables = Scratch::new(4 * HEIGHT + 2 * TERMS);
    let (row_tables, depth_tables) = tables.split_at_mut(4 * HEIGHT);
    let (a_steps, b_steps) = depth_tables.split_at_mut(TERMS);
    let terms = if plan.method == Method::Dots { TERMS * T::lanes() } else { TERMS };
    for block in blocks_of(task.rows.clone(), HEIGHT, GROUP) {
        let mut tables = row_tables.chunks_mut(HEIGHT);
        let mut rows =
            [A, B, OUT, ADDEND].map(|of| plan.rows.offsets(of, block.clone(), tables.next().unwrap_or_default()));
        let mut strides = [A, B, OUT, ADDEND].map(|of| plan.columns.stride(of).unwrap_or_default());
        let mut operands = operands;
        for steps in blocks_of(task.depth.clone(), terms, 1) {
            if plan.method == Method::Dots {
                let (block, runs) = (RowBand { operands, rows, strides }, dense_runs(&plan.depth, steps));
                // SAFETY: each run is dense in both operands.
                with_simd!(|simd| unsafe { block.dots(simd, &runs) });
            } else {
                let block =
                    RowBand { operands: operands.shifted(plan.columns.locate(task.columns.start)), rows, strides };
                let steps = [plan.depth.offsets(A, steps.clone(), a_steps), plan.depth.offsets(B, steps, b_steps)];
                // SAFETY: the columns are dense in both operands.
                with_simd!(|simd| unsafe { block.lanes(simd, steps, task.columns.len()) });
            }
            (operands.addend, rows[ADDEND], strides[ADDEND]) = (Some(operands.out), rows[OUT], strides[OUT]);
        }
    }
}

/// Cuts `steps` where the innermost loop of `depth` starts again. Returns where each run begins, and its length.
fn dense_runs(depth: &Axis, mut steps: Range<usize>) -> SmallVec<[([isize; 4], isize); 9]> {
    let (period, mut runs) = (depth.0.last().map_or(1, |inner| inner.len), SmallVec::new());
    while !steps.is_empty() {
        let len = steps.len().min(period - steps.start % period);
        runs.push((depth.locate(steps.start), len as isize));
        steps.start += len;
    }
    runs
}

/// Some rows of a task. Its methods rely on the promise made to [`multiply`].
struct RowBand<'a, T> {
    operands: Operands<T>,
    /// Where each row is in each operand.
    rows: [&'a [isize]; 4],
    /// The distance between columns in each operand.
    strides: [isize; 4],
}

impl<T: Lane> RowBand<'_, T> {
    /// Where `a` and `b` are at each of the rows from `first` on. If those run out, the last is repeated.
    #[inline(always)]
    fn group(&self, first: usize) -> [(Pointer<T>, Pointer<T>); GROUP] {
        let (Operands { a, b, .. }, last) = (self.operands, self.rows[A].len() - 1);
        let mut group = [(a, b); GROUP];
        for (row, at) in (first..).zip(&mut group) {
            *at = (a.at(self.rows[A][last.min(row)]), b.at(self.rows[B][last.min(row)]));
        }
        group
    }

    /// Where an element's addend, if there is one, and its output are.
    #[inline(always)]
    fn targets(&self, row: usize, column: isize) -> (Option<Pointer<T>>, Pointer<T>) {
        let offset = |operand: usize| self.rows[operand][row] + column * self.strides[operand];
        (self.operands.addend.map(|addend| addend.at(offset(ADDEND))), self.operands.out.at(offset(OUT)))
    }

    #[inline(always)]
    unsafe fn finish(&self, row: usize, column: isize, sum: T) {
        let (addend, out) = self.targets(row, column);
        // SAFETY: the row and column are the task's.
        unsafe { *out.0 = addend.map_or(sum, |addend| *addend.0 + sum) };
    }

    #[inline(always)]
    unsafe fn dots<S: Simd>(&self, simd: S, runs: &[([isize; 4], isize)]) {
        let (lanes, height) = (T::Native::<S>::LEN as isize, self.rows[A].len());
        let mut totals = [[T::zero(); GROUP]; HEIGHT / GROUP];
        // SAFETY: no step leaves its run.
        unsafe {
            for (index, totals) in totals[..height.div_ceil(GROUP)].iter_mut().enumerate() {
                let (group, mut sums) = (self.group(index * GROUP), [T::Native::splat(simd, T::zero()); GROUP]);
                for &([a_start, b_start, ..], len) in runs {
                    for step in (0..len / lanes).map(|vector| vector * lanes) {
                        for (sum, (a, b)) in sums.iter_mut().zip(&group) {
                            *sum = a.at(a_start + step).load(simd).mul_add(b.at(b_start + step).load(simd), *sum);
                        }
                    }
                }
                for (total, sum) in totals.iter_mut().zip(sums) {
                    *total = sum.reduce_sum();
                }
            }
            let totals = &mut totals.as_flattened_mut()[..height];
            for &([a_start, b_start, ..], len) in runs {
                for step in len / lanes * lanes..len {
                    let (a, b) = (self.operands.a.at(a_start + step), self.operands.b.at(b_start + step));
                    for ((total, &a_row), &b_row) in totals.iter_mut().zip(self.rows[A]).zip(self.rows[B]) {
                        *total += *a.at(a_row).0 * *b.at(b_row).0;
                    }
                }
            }
            for (row, &total) in totals.iter().enumerate() {
                self.finish(row, 0, total);
            }
        }
    }

    #[inline(always)]
    unsafe fn lanes<S: Simd>(&self, simd: S, [a_steps, b_steps]: [&[isize]; 2], width: usize) {
        let (lanes, width, height) = (T::Native::<S>::LEN as isize, width as isize, self.rows[A].len());
        let stores_vectors = self.strides[OUT] == 1 && (self.operands.addend.is_none() || self.strides[ADDEND] == 1);
        for first in (0..height).step_by(GROUP) {
            let group = self.group(first);
            // SAFETY: no column reaches `width`.
            unsafe {
                for column in (0..width / lanes).map(|vector| vector * lanes) {
                    let mut sums = [T::Native::splat(simd, T::zero()); GROUP];
                    for (a_step, b_step) in a_steps.iter().zip(b_steps) {
                        for (sum, (a, b)) in sums.iter_mut().zip(&group) {
                            *sum = a.at(a_step + column).load(simd).mul_add(b.at(b_step + column).load(simd), *sum);
                        }
                    }
                    for (row, &sum) in (first..height).zip(&sums) {
                        match self.targets(row, column) {
                            (None, out) if stores_vectors => out.store(sum),
                            (Some(addend), out) if stores_vectors => out.store(sum + addend.load(simd)),
                            _ => {
                                (column..).zip(sum.as_slice()).for_each(|(column, &sum)| self.finish(row, column, sum))
                            }
                        }
                    }
                }
                for column in width / lanes * lanes..width {
                    for (row, (a, b)) in (first..height).zip(&group) {
                        let terms = a_steps.iter().zip(b_steps).map(|(i, j)| *a.at(i + column).0 * *b.at(j + column).0);
                        self.finish(row, column, terms.sum());
                    }
                }
            }
        }
    }
}
