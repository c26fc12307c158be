//! Copies of the operands in the order in which tiles read them, where those are needed or worth making.

use std::ops::Range;

use super::axis::{A, B};
use super::grid::{Grid, Pointer};
use super::operand::{Block, Operand};
use super::plan::Plan;
use super::tile::{self, Product, TileRows};
use super::{Operands, Task, blocks_of};
use crate::kernels::pool::Scratch;
use crate::kernels::simd::Lane;

/// The steps in a block.
pub(super) const DEPTH: usize = 320;
/// So many rows of `a` meet every panel of a block before the next are read.
const BAND: usize = 32 * tile::HEIGHT;
const PACKED_BAND: usize = 8 * tile::HEIGHT;
/// A band whose steps are dense has rows so far apart, which spreads them over the cache's sets.
const BAND_PITCH: usize = DEPTH + 16;
/// How many offsets a `Packing` asks for, besides one for each column.
pub(super) const TABLES_LEN: usize = 3 * DEPTH + 2 * PACKED_BAND;
/// For so few rows, packing `b` costs more than it saves.
const FEW_ROWS: usize = 8 * tile::HEIGHT;
/// Steps this long defeat the prefetcher, and often land in the same few sets of the cache.
const FAR_BYTES: usize = 512;
/// Steps of `a` this long overflow even the second-level cache's sets.
const VERY_FAR_BYTES: usize = 4096;

pub(super) struct Packing<'a, T> {
    /// 0, 1, 2 and so on.
    pub(super) dense: &'a [isize],
    /// A block of `b` in panels as wide as a tile, and where each row starts in a panel.
    panels: Option<(Scratch<T>, &'a [isize])>,
    band: Option<Band<'a, T>>,
    panel_width: usize,
    width: usize,
    b_stride: isize,
}

/// Room for some rows of `a`, and where its rows and its steps start.
struct Band<'a, T> {
    space: Scratch<T>,
    with_dense_steps: [&'a [isize]; 2],
    with_dense_rows: [&'a [isize]; 2],
}

impl<'a, T: Lane> Packing<'a, T> {
    /// `evenly` makes a table of so many offsets, so far apart.
    pub(super) fn new(
        plan: &Plan,
        task: &Task,
        Operands { a, b, .. }: Operands<T>,
        columns: usize,
        mut evenly: impl FnMut(usize, usize) -> &'a [isize],
    ) -> Self {
        let (width, depth) = (columns.next_multiple_of(T::lanes()), task.depth.len().min(DEPTH));
        let panel_width = width.min(tile::widest::<T>());
        let is_far = |stride: isize| stride.unsigned_abs() * size_of::<T>() >= FAR_BYTES;
        let has_vectors = b.wide().is_some() && width == columns && plan.columns.is_dense(B);
        let b_in_place =
            plan.depth.stride(B).filter(|&stride| has_vectors && (task.rows.len() <= FEW_ROWS || !is_far(stride)));
        let panels = b_in_place.is_none().then(|| {
            let len = depth * width.next_multiple_of(panel_width);
            // Spare lanes are thrown away, but subnormal leftovers in them would be slow.
            (if width == columns { Scratch::new(len) } else { Scratch::zeroed(len) }, evenly(depth, panel_width))
        });
        let is_very_far = |stride: isize| stride.unsigned_abs() * size_of::<T>() >= VERY_FAR_BYTES;
        let a_is_far =
            width >= 4 * panel_width && plan.rows.is_dense(A) && plan.depth.stride(A).is_some_and(is_very_far);
        let band = (a_is_far || a.wide().is_none()).then(|| Band {
            space: Scratch::new(PACKED_BAND * BAND_PITCH),
            with_dense_steps: [evenly(PACKED_BAND, BAND_PITCH), evenly(depth, 1)],
            with_dense_rows: [evenly(PACKED_BAND, 1), evenly(depth, PACKED_BAND)],
        });
        let b_stride = b_in_place.unwrap_or(panel_width as isize);
        Self { dense: evenly(columns, 1), panels, band, panel_width, width, b_stride }
    }

    /// # Safety
    /// The blocks must be readable and `out` writable, and they must be parts of the task that `new` was given.
    pub(super) unsafe fn multiply(&mut self, a: Block<T>, b: Block<T>, addend: Option<TileRows<T>>, out: TileRows<T>) {
        let &Self { dense, panel_width, b_stride, .. } = &*self;
        let depth = b.rows.len();
        let panels = self.panels.as_mut().map(|(panels, rows)| (Pointer(panels.as_mut_ptr()), &rows[..depth]));
        // SAFETY: the buffers have room for every panel and any band.
        let pack = |from: Block<T>, to: Grid<T>| unsafe { from.read(to) };
        let in_place = |operand: Operand<T>| operand.wide().expect("half floats are packed");
        for band in blocks_of(0..a.rows.len(), if self.band.is_some() { PACKED_BAND } else { BAND }, tile::HEIGHT) {
            let a = Block { rows: &a.rows[band.clone()], ..a };
            let a = match &mut self.band {
                Some(Band { space, with_dense_steps, with_dense_rows }) => {
                    let [rows, steps] = if a.runs_along_rows() { with_dense_steps } else { with_dense_rows };
                    let start = Pointer(space.as_mut_ptr());
                    let packed = Grid { start, rows: &rows[..band.len()], columns: &steps[..depth] };
                    pack(a, packed);
                    packed
                }
                None => a.grid(in_place(a.start)),
            };
            for (index, columns) in b.columns.chunks(panel_width).enumerate() {
                let column = index * panel_width;
                let panel = match panels {
                    Some((start, rows)) => {
                        let start = start.at((column * depth) as isize);
                        if band.start == 0 {
                            let panel = Grid { start, rows, columns: &dense[..columns.len()] };
                            pack(Block { columns, ..b }, panel);
                        }
                        start
                    }
                    None => in_place(b.start).at(b.rows[0] + columns[0]),
                };
                let (out, addend) = (out.part(&band, column), addend.map(|addend| addend.part(&band, column)));
                let product =
                    Product { a, b: panel, b_stride, width: panel_width.min(self.width - column), addend, out };
                // SAFETY: these are parts of the caller's blocks, or their copies.
                unsafe { product.run() };
            }
        }
    }
}

impl<T> TileRows<'_, T> {
    fn part(self, rows: &Range<usize>, first_column: usize) -> Self {
        Self { start: self.start.at(first_column as isize), offsets: &self.offsets[rows.clone()] }
    }
}
