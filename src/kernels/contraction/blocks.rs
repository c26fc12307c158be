//! Cuts one task's product into blocks that fit the caches, and brings each into the form that tiles need.

use std::ops::Range;

use super::axis::{A, ADDEND, B, OUT, count};
use super::grid::{Grid, Pointer, copy};
use super::plan::Plan;
use super::tile::{self, Product, TileRows};
use super::{Operands, Task, blocks_of};
use crate::kernels::pool::Scratch;
use crate::kernels::simd::Lane;

/// A block of `b` this deep and wide stays in the second-level cache.
const DEPTH: usize = 320;
const WIDTH_BYTES: usize = 1024;
/// So many rows share one packed block of `b`, if the output is written in place.
const HEIGHT: usize = 4096;
/// An output that tiles cannot write in place goes through a stage of about this size.
const STAGE_BYTES: usize = 256 << 10;
/// So many rows of `a` meet every panel of a block before the next are read.
const BAND: usize = 32 * tile::HEIGHT;
/// For so few rows, packing `b` costs more than it saves.
const FEW_ROWS: usize = 8 * tile::HEIGHT;
/// Steps this long defeat the prefetcher, and often land in the same few sets of the cache.
const FAR_BYTES: usize = 512;
/// Steps of `a` this long overflow even the second-level cache's sets. A thinner band of it is then packed too.
const VERY_FAR_BYTES: usize = 4096;
const PACKED_BAND: usize = 8 * tile::HEIGHT;

/// # Safety
/// The task's offsets must be valid in each operand, and nothing else may touch its part of the output.
pub(super) unsafe fn multiply<T: Lane>(plan: &Plan, task: &Task, operands: Operands<T>) {
    let Range { start, end } = task.columns;
    // Columns that do not fill a vector get a block of their own, so that the others can be written in place.
    let ragged = if plan.columns.is_dense(OUT) { end - task.columns.len() % T::lanes() } else { end };
    let widest = WIDTH_BYTES / size_of::<T>();
    for columns in blocks_of(start..ragged, widest, tile::widest::<T>()).chain(blocks_of(ragged..end, widest, 1)) {
        // SAFETY: these columns are part of the task.
        unsafe { multiply_columns(plan, task, columns, operands) };
    }
}

unsafe fn multiply_columns<T: Lane>(plan: &Plan, task: &Task, columns: Range<usize>, operands: Operands<T>) {
    let width = columns.len().next_multiple_of(T::lanes());
    let has_vectors = |operand| width == columns.len() && plan.columns.is_dense(operand);
    let staged = !has_vectors(OUT);
    let height = task.rows.len().min(if staged { HEIGHT.min(STAGE_BYTES / size_of::<T>() / width) } else { HEIGHT });

    let mut tables = Scratch::new(4 * (height + width) + 2 * task.depth.len() + 2 * DEPTH + PACKED_BAND);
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
    let mut packing = Packing::new(plan, task, columns.len(), evenly);

    for rows in blocks_of(task.rows.clone(), height, 1) {
        let a_rows = plan.rows.offsets(A, rows.clone(), a_rows);
        let out_rows = plan.rows.offsets(OUT, rows.clone(), out_rows);
        let addend_rows = operands.addend.map_or(&[][..], |_| plan.rows.offsets(ADDEND, rows.clone(), addend_rows));
        for item in task.batch.clone() {
            let Operands { a, b, out, addend } = operands.shifted(plan.batch.locate(item));
            let sums = match stage {
                Some(start) => TileRows { start, offsets: &stage_rows[..rows.len()] },
                None => TileRows { start: out.at(out_columns[0]), offsets: out_rows },
            };
            let sums_grid = Grid { start: sums.start, rows: sums.offsets, columns: &packing.dense[..columns.len()] };
            // SAFETY: the tables hold offsets of the task, or of the stage, which was sized for them.
            unsafe {
                let mut addend = addend.map(|start| {
                    if has_vectors(ADDEND) {
                        return TileRows { start: start.at(addend_columns[0]), offsets: addend_rows };
                    }
                    copy(Grid { start, rows: addend_rows, columns: addend_columns }, sums_grid);
                    sums
                });
                for steps in blocks_of(0..task.depth.len(), DEPTH, 1) {
                    let a = Grid { start: a, rows: a_rows, columns: &a_depth[steps.clone()] };
                    let b = Grid { start: b, rows: &b_depth[steps], columns: b_columns };
                    packing.multiply(a, b, addend.replace(sums), sums);
                }
                if staged {
                    copy(sums_grid, Grid { start: out, rows: out_rows, columns: out_columns });
                }
            }
        }
    }
}

/// Copies of the operands in the order in which tiles read them, where those are worth making.
struct Packing<'a, T> {
    /// 0, 1, 2 and so on.
    dense: &'a [isize],
    /// A block in panels as wide as a tile, and where each row starts in a panel.
    panels: Option<(Scratch<T>, &'a [isize])>,
    /// A band of `a`, and where its rows and its steps start.
    band: Option<(Scratch<T>, [&'a [isize]; 2])>,
    panel_width: usize,
    width: usize,
    b_stride: isize,
}

impl<'a, T: Lane> Packing<'a, T> {
    fn new(plan: &Plan, task: &Task, columns: usize, mut evenly: impl FnMut(usize, usize) -> &'a [isize]) -> Self {
        let (width, depth) = (columns.next_multiple_of(T::lanes()), task.depth.len().min(DEPTH));
        let panel_width = width.min(tile::widest::<T>());
        let is_far = |stride: isize| stride.unsigned_abs() * size_of::<T>() >= FAR_BYTES;
        let b_in_place = plan.depth.stride(B).filter(|&stride| {
            width == columns && plan.columns.is_dense(B) && (task.rows.len() <= FEW_ROWS || !is_far(stride))
        });
        let panels = b_in_place.is_none().then(|| {
            let len = depth * width.next_multiple_of(panel_width);
            // Spare lanes are thrown away, but subnormal leftovers in them would be slow.
            (if width == columns { Scratch::new(len) } else { Scratch::zeroed(len) }, evenly(depth, panel_width))
        });
        let b_stride = b_in_place.unwrap_or(panel_width as isize);
        let is_very_far = |stride: isize| stride.unsigned_abs() * size_of::<T>() >= VERY_FAR_BYTES;
        let packs_a =
            width >= 4 * panel_width && plan.rows.is_dense(A) && plan.depth.stride(A).is_some_and(is_very_far);
        let band =
            packs_a.then(|| (Scratch::new(PACKED_BAND * depth), [evenly(PACKED_BAND, 1), evenly(depth, PACKED_BAND)]));
        Self { dense: evenly(columns, 1), panels, band, panel_width, width, b_stride }
    }

    /// # Safety
    /// The grids must be readable and `out` writable, and they must be a block of the task that `new` was given.
    unsafe fn multiply(&mut self, a: Grid<T>, b: Grid<T>, addend: Option<TileRows<T>>, out: TileRows<T>) {
        let (&Self { dense, panel_width, b_stride, .. }, depth) = (&*self, b.rows.len());
        let panels = self.panels.as_mut().map(|(panels, rows)| (Pointer(panels.as_mut_ptr()), &rows[..depth]));
        for band in blocks_of(0..a.rows.len(), if self.band.is_some() { PACKED_BAND } else { BAND }, tile::HEIGHT) {
            let mut a = Grid { rows: &a.rows[band.clone()], ..a };
            if let Some((space, [rows, steps])) = &mut self.band {
                let (start, rows, columns) = (Pointer(space.as_mut_ptr()), &rows[..band.len()], &steps[..depth]);
                // SAFETY: the buffer has room for any band.
                unsafe { copy(std::mem::replace(&mut a, Grid { start, rows, columns }), a) };
            }
            for (index, columns) in b.columns.chunks(panel_width).enumerate() {
                let column = index * panel_width;
                let panel = panels.map_or(b.start.at(b.rows[0] + columns[0]), |(start, rows)| {
                    let start = start.at((column * depth) as isize);
                    if band.start == 0 {
                        // SAFETY: the buffer has room for every panel.
                        unsafe { copy(Grid { columns, ..b }, Grid { start, rows, columns: &dense[..columns.len()] }) };
                    }
                    start
                });
                let (out, addend) = (out.part(&band, column), addend.map(|addend| addend.part(&band, column)));
                let width = panel_width.min(self.width - column);
                // SAFETY: these are parts of the caller's grids, or their copies.
                unsafe { Product { a, b: panel, b_stride, width, addend, out }.run() };
            }
        }
    }
}

impl<T> TileRows<'_, T> {
    fn part(self, rows: &Range<usize>, first_column: usize) -> Self {
        Self { start: self.start.at(first_column as isize), offsets: &self.offsets[rows.clone()] }
    }
}
