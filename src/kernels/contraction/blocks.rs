//! Cuts one task's product into blocks that fit the caches.

use std::ops::Range;

use super::axis::{A, ADDEND, B, OUT, count};
use super::grid::{Grid, Pointer};
use super::operand::{Block, Operand};
use super::packing::{DEPTH, Packing, TABLES_LEN};
use super::plan::Plan;
use super::tile::{self, TileRows};
use super::{Operands, Task, blocks_of};
use crate::kernels::pool::Scratch;
use crate::kernels::simd::Lane;

/// A block of `b` this wide stays in the second-level cache.
const WIDTH_BYTES: usize = 1024;
/// So many rows share one packed block of `b`, if the output is written in place.
const HEIGHT: usize = 4096;
/// So many rows stay in the cache while the items of a batch take turns on them.
const INTERLEAVED_HEIGHT: usize = 96;
/// An output that tiles cannot write in place goes through a stage of about this size.
const STAGE_BYTES: usize = 256 << 10;

/// # Safety
/// The task's offsets must be valid in each operand, and nothing else may touch its part of the output.
pub(super) unsafe fn multiply<T: Lane>(plan: &Plan, task: &Task, operands: Operands<T>) {
    let Range { start, end } = task.columns;
    // Columns that do not fill a vector get a block of their own, so that the others can be written in place.
    let in_place = plan.columns.is_dense(OUT) && operands.out.wide().is_some();
    let ragged = if in_place { end - task.columns.len() % T::lanes() } else { end };
    let widest = WIDTH_BYTES / size_of::<T>();
    for columns in blocks_of(start..ragged, widest, tile::widest::<T>()).chain(blocks_of(ragged..end, widest, 1)) {
        // SAFETY: these columns are part of the task.
        unsafe { multiply_columns(plan, task, columns, operands) };
    }
}

unsafe fn multiply_columns<T: Lane>(plan: &Plan, task: &Task, columns: Range<usize>, operands: Operands<T>) {
    let width = columns.len().next_multiple_of(T::lanes());
    let has_vectors = |operand| width == columns.len() && plan.columns.is_dense(operand);
    let staged = !has_vectors(OUT) || operands.out.wide().is_none();
    let most = if task.batch.len() > 1 && plan.interleaves_batch() { INTERLEAVED_HEIGHT } else { HEIGHT };
    let height = task.rows.len().min(if staged { most.min(STAGE_BYTES / size_of::<T>() / width) } else { most });

    let mut tables = Scratch::new(4 * (height + width) + 2 * task.depth.len() + TABLES_LEN);
    let mut rest = &mut tables[..];
    let mut table = |len| rest.split_off_mut(..len).unwrap_or_default();
    let [a_depth, b_depth] = [A, B].map(|of| plan.depth.offsets(of, task.depth.clone(), table(task.depth.len())));
    let [b_columns, out_columns, addend_columns] =
        [B, OUT, ADDEND].map(|of| plan.columns.offsets(of, columns.clone(), table(width)));
    let [a_rows, out_rows, addend_rows] = [(); 3].map(|()| table(height));
    let mut evenly = |len, stride: usize| {
        let table = table(len);
        count(table, 0, stride as isize);
        &*table
    };
    let stage_rows = evenly(if staged { height } else { 0 }, width);
    let mut stage = staged.then(|| Scratch::<T>::new(height * width));
    let stage = stage.as_mut().map(|stage| Pointer(stage.as_mut_ptr()));
    let mut packing = Packing::new(plan, task, operands, columns.len(), evenly);

    for rows in blocks_of(task.rows.clone(), height, 1) {
        let a_rows = plan.rows.offsets(A, rows.clone(), a_rows);
        let out_rows = plan.rows.offsets(OUT, rows.clone(), out_rows);
        let addend_rows = operands.addend.map_or(&[][..], |_| plan.rows.offsets(ADDEND, rows.clone(), addend_rows));
        for item in task.batch.clone() {
            let Operands { a, b, out, addend } = operands.shifted(plan.batch.locate(item));
            let sums = match (stage, out) {
                (Some(start), _) => TileRows { start, offsets: &stage_rows[..rows.len()] },
                (None, Operand::Wide(out)) => TileRows { start: out.at(out_columns[0]), offsets: out_rows },
                (None, Operand::Half(..)) => unreachable!("half floats are staged"),
            };
            let sums_grid = Grid { start: sums.start, rows: sums.offsets, columns: &packing.dense[..columns.len()] };
            // SAFETY: the tables hold offsets of the task, or of the stage, which was sized for them.
            unsafe {
                let mut addend = addend.map(|start| {
                    if let Some(start) = start.wide().filter(|_| has_vectors(ADDEND)) {
                        return TileRows { start: start.at(addend_columns[0]), offsets: addend_rows };
                    }
                    Block { start, rows: addend_rows, columns: addend_columns }.read(sums_grid);
                    sums
                });
                for steps in blocks_of(0..task.depth.len(), DEPTH, 1) {
                    let a = Block { start: a, rows: a_rows, columns: &a_depth[steps.clone()] };
                    let b = Block { start: b, rows: &b_depth[steps], columns: b_columns };
                    packing.multiply(a, b, addend.replace(sums), sums);
                }
                if staged {
                    Block { start: out, rows: out_rows, columns: out_columns }.write(sums_grid);
                }
            }
        }
    }
}
