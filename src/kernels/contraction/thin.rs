//! Products that use each element too few times to fill a tile: matrix times vector, and channel by channel.

use std::ops::Range;

use fearless_simd::{Simd, SimdBase, SimdFloat};
use smallvec::SmallVec;

use super::axis::{A, ADDEND, Axis, B, OUT, count};
use super::factor::{Factor, Halves};
use super::grid::{Grid, Pointer};
use super::operand::{Block, Operand};
use super::plan::{Method, Plan};
use super::{Operands, Task, blocks_of};
use crate::kernels::halves::Half;
use crate::kernels::pool::Scratch;
use crate::kernels::simd::{Lane, with_simd};

/// So many rows are summed side by side, to hide the latency of each addition.
const GROUP: usize = 4;
const HEIGHT: usize = 256;
/// So many elements ahead of a dot product are fetched.
const AHEAD: isize = 512;
/// So many terms are added in one lane before it starts afresh, which bounds the rounding error.
const TERMS: usize = 256;
/// The columns of an output of half floats whose sums are kept at a time.
const STAGE_WIDTH: usize = 512;

/// # Safety
/// The task's offsets must be valid in each operand, and nothing else may touch its part of the output.
pub(super) unsafe fn multiply<T: Lane>(plan: &Plan, task: &Task, operands: Operands<T>) {
    let mut tables = Scratch::new(4 * HEIGHT + 2 * TERMS);
    let (row_tables, steps) = tables.split_at_mut(4 * HEIGHT);
    let strides = [A, B, OUT, ADDEND].map(|of| plan.columns.stride(of).unwrap_or_default());
    let mut stage = operands.out.wide().is_none().then(|| Stage::new(task.columns.len().min(STAGE_WIDTH), strides));
    for block in blocks_of(task.rows.clone(), HEIGHT, GROUP) {
        let mut tables = row_tables.chunks_mut(HEIGHT);
        let rows =
            [A, B, OUT, ADDEND].map(|of| plan.rows.offsets(of, block.clone(), tables.next().unwrap_or_default()));
        for columns in blocks_of(task.columns.clone(), if stage.is_some() { STAGE_WIDTH } else { usize::MAX }, 64) {
            let (Operands { a, b, out, addend }, width) =
                (operands.shifted(plan.columns.locate(columns.start)), columns.len());
            // SAFETY: the tables hold offsets of the task, or of the stage, which was sized for them.
            unsafe {
                let Some(Stage { space, tables }) = &mut stage else {
                    let [out, addend] = [Some(out), addend].map(|it| it.and_then(Operand::wide));
                    let out = out.expect("half floats are staged");
                    add_up(plan, task, [a, b], RowBand { out, addend, rows, strides, width }, steps);
                    continue;
                };
                let (stage_rows, columns) = tables.split_at(HEIGHT);
                let [dense, out_columns, addend_columns] = [0, 1, 2].map(|at| &columns[at * STAGE_WIDTH..][..width]);
                let sums =
                    Grid { start: Pointer(space.as_mut_ptr()), rows: &stage_rows[..block.len()], columns: dense };
                if let Some(start) = addend {
                    Block { start, rows: rows[ADDEND], columns: addend_columns }.read(sums);
                }
                let (staged, strides) = ([rows[A], rows[B], sums.rows, sums.rows], [strides[A], strides[B], 1, 1]);
                let band =
                    RowBand { out: sums.start, addend: addend.map(|_| sums.start), rows: staged, strides, width };
                add_up(plan, task, [a, b], band, steps);
                Block { start: out, rows: rows[OUT], columns: out_columns }.write(sums);
            }
        }
    }
}

/// Where sums wait to be rounded to half floats.
struct Stage<T> {
    space: Scratch<T>,
    /// Where its rows start, and then where each column is in it, the output and the addend.
    tables: Scratch<isize>,
}

impl<T: Lane> Stage<T> {
    fn new(width: usize, strides: [isize; 4]) -> Self {
        let mut tables = Scratch::new(HEIGHT + 3 * STAGE_WIDTH);
        let (rows, columns) = tables.split_at_mut(HEIGHT);
        count(rows, 0, width as isize);
        for (table, stride) in columns.chunks_mut(STAGE_WIDTH).zip([1, strides[OUT], strides[ADDEND]]) {
            count(&mut table[..width], 0, stride);
        }
        Self { space: Scratch::new(HEIGHT * width), tables }
    }
}

/// Adds up the whole depth of a task for some of its rows.
unsafe fn add_up<T: Lane>(plan: &Plan, task: &Task, factors: [Operand<T>; 2], band: RowBand<T>, steps: &mut [isize]) {
    // SAFETY: the promise made to `multiply`.
    unsafe {
        match factors {
            [Operand::Wide(a), Operand::Wide(b)] => band.add_up(plan, task, [a, b], steps),
            [Operand::Half(half, a), Operand::Half(_, b)] if const { size_of::<T>() == 4 } => match half {
                Half::F16 => band.add_up(plan, task, [a, b].map(Halves::<false>), steps),
                Half::BF16 => band.add_up(plan, task, [a, b].map(Halves::<true>), steps),
            },
            _ => unreachable!("the factors are stored alike"),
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
    out: Pointer<T>,
    addend: Option<Pointer<T>>,
    width: usize,
    /// Where each row is in each operand.
    rows: [&'a [isize]; 4],
    /// The distance between columns in each operand.
    strides: [isize; 4],
}

impl<T: Lane> RowBand<'_, T> {
    unsafe fn add_up<F: Factor<T>>(mut self, plan: &Plan, task: &Task, factors: [F; 2], tables: &mut [isize]) {
        let (a_steps, b_steps) = tables.split_at_mut(TERMS);
        let terms = if plan.method == Method::Dots { TERMS * T::lanes() } else { TERMS };
        for steps in blocks_of(task.depth.clone(), terms, 1) {
            if plan.method == Method::Dots {
                let runs = dense_runs(&plan.depth, steps);
                // SAFETY: each run is dense in both operands.
                with_simd!(|simd| unsafe { self.dots(simd, factors, &runs) });
            } else {
                let steps = [plan.depth.offsets(A, steps.clone(), a_steps), plan.depth.offsets(B, steps, b_steps)];
                // SAFETY: the columns are dense in both operands.
                with_simd!(|simd| unsafe { self.lanes(simd, factors, steps) });
            }
            (self.addend, self.rows[ADDEND], self.strides[ADDEND]) =
                (Some(self.out), self.rows[OUT], self.strides[OUT]);
        }
    }

    /// Where `a` and `b` are at rows `spacing` apart, from `first` on. If those run out, the last is repeated.
    #[inline(always)]
    fn group<F: Factor<T>>(&self, [a, b]: [F; 2], first: usize, spacing: usize) -> [(F, F); GROUP] {
        let last = self.rows[A].len() - 1;
        let mut group = [(a, b); GROUP];
        for (index, at) in group.iter_mut().enumerate() {
            let row = last.min(first + index * spacing);
            *at = (a.at(self.rows[A][row]), b.at(self.rows[B][row]));
        }
        group
    }

    /// Where an element's addend, if there is one, and its output are.
    #[inline(always)]
    fn targets(&self, row: usize, column: isize) -> (Option<Pointer<T>>, Pointer<T>) {
        let offset = |operand: usize| self.rows[operand][row] + column * self.strides[operand];
        (self.addend.map(|addend| addend.at(offset(ADDEND))), self.out.at(offset(OUT)))
    }

    #[inline(always)]
    unsafe fn finish(&self, row: usize, column: isize, sum: T) {
        let (addend, out) = self.targets(row, column);
        // SAFETY: the row and column are the task's.
        unsafe { *out.0 = addend.map_or(sum, |addend| *addend.0 + sum) };
    }

    #[inline(always)]
    unsafe fn dots<S: Simd, F: Factor<T>>(&self, simd: S, factors: [F; 2], runs: &[([isize; 4], isize)]) {
        let (lanes, height) = (T::Native::<S>::LEN as isize, self.rows[A].len());
        // Each member of a group goes on to the row after its last, and so reads one long stream.
        let (spacing, mut totals) = (height.div_ceil(GROUP), [T::zero(); HEIGHT]);
        // SAFETY: no step leaves its run.
        unsafe {
            for first in 0..spacing {
                let (group, mut sums) =
                    (self.group(factors, first, spacing), [T::Native::splat(simd, T::zero()); GROUP]);
                for &([a_start, b_start, ..], len) in runs {
                    for step in (0..len / lanes / 2).map(|pair| 2 * pair * lanes) {
                        for (sum, (a, b)) in sums.iter_mut().zip(&group) {
                            a.at(a_start + step + AHEAD).prefetch(2 * lanes as usize);
                            let ([a0, a1], [b0, b1]) =
                                (a.at(a_start + step).load_two(simd), b.at(b_start + step).load_two(simd));
                            *sum += a0.mul_add(b0, a1 * b1);
                        }
                    }
                    if len / lanes % 2 == 1 {
                        let step = (len / lanes - 1) * lanes;
                        add_products(simd, &mut sums, &group, [a_start + step, b_start + step]);
                    }
                }
                for (index, sum) in sums.into_iter().enumerate() {
                    totals[first + index * spacing] = sum.reduce_sum();
                }
            }
            let totals = &mut totals[..height];
            for &([a_start, b_start, ..], len) in runs {
                for step in len / lanes * lanes..len {
                    let (a, b) = (factors[A].at(a_start + step), factors[B].at(b_start + step));
                    for ((total, &a_row), &b_row) in totals.iter_mut().zip(self.rows[A]).zip(self.rows[B]) {
                        *total += a.at(a_row).get() * b.at(b_row).get();
                    }
                }
            }
            for (row, &total) in totals.iter().enumerate() {
                self.finish(row, 0, total);
            }
        }
    }

    #[inline(always)]
    unsafe fn lanes<S: Simd, F: Factor<T>>(&self, simd: S, factors: [F; 2], [a_steps, b_steps]: [&[isize]; 2]) {
        let (lanes, width, height) = (T::Native::<S>::LEN as isize, self.width as isize, self.rows[A].len());
        let stores_vectors = self.strides[OUT] == 1 && (self.addend.is_none() || self.strides[ADDEND] == 1);
        for first in (0..height).step_by(GROUP) {
            let group = self.group(factors, first, 1);
            // SAFETY: no column reaches `width`.
            unsafe {
                for column in (0..width / lanes).map(|vector| vector * lanes) {
                    let mut sums = [T::Native::splat(simd, T::zero()); GROUP];
                    for (a_step, b_step) in a_steps.iter().zip(b_steps) {
                        add_products(simd, &mut sums, &group, [a_step + column, b_step + column]);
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
                        let terms =
                            a_steps.iter().zip(b_steps).map(|(i, j)| a.at(i + column).get() * b.at(j + column).get());
                        self.finish(row, column, terms.sum());
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn add_products<S: Simd, T: Lane, F: Factor<T>>(
    simd: S,
    sums: &mut [T::Native<S>; GROUP],
    group: &[(F, F); GROUP],
    offsets: [isize; 2],
) {
    for (sum, (a, b)) in sums.iter_mut().zip(group) {
        // SAFETY: the caller's promise.
        *sum = unsafe { a.at(offsets[A]).load(simd).mul_add(b.at(offsets[B]).load(simd), *sum) };
    }
}
