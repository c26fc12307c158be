//! Walks strided operands of one shape in tiles, each presented as consecutive elements.
//!
//! An operand that is not consecutive within a tile passes through a small buffer that stays in cache. So the loops
//! themselves know nothing of strides or broadcasting, and this file knows nothing of dtypes.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::loops::Loop;
use super::pool::Scratch;
use super::threads::parallel_ranges;

pub(crate) type Strides = SmallVec<[isize; 4]>;

/// The most elements in a tile.
pub(crate) const TILE: usize = 2048;
/// Shorter rows share a tile.
const LONG_ROW: usize = 128;
type WidestElement = u64;
/// The fewest elements worth handing to a thread, for a loop that does about one addition on each.
pub(crate) const GRAIN: usize = 16 << 10;

/// An array in memory. Strides count elements of `size` bytes.
#[derive(Clone)]
pub(crate) struct Strided {
    pub(crate) start: *mut u8,
    pub(crate) strides: Strides,
    pub(crate) size: usize,
}

// SAFETY: threads read inputs, and write different tiles of outputs.
unsafe impl Sync for Strided {}

/// Runs a cheap loop over an output and its inputs.
///
/// # Safety
/// As for [`for_each_tile`], and the loop's types must be the operands'.
pub(crate) unsafe fn map(shape: &[usize], operands: &[Strided], body: Loop) {
    // SAFETY: passed on to the caller.
    unsafe { for_each_tile(shape, operands, 1, GRAIN, &|pointers, len| body(pointers, len)) }
}

/// Calls `body` with a pointer for each operand and a length, until all of `shape` is covered. The first `outputs`
/// operands are written, and the rest read. A thread is given at least `grain` elements.
///
/// # Safety
/// Every operand must be valid over `shape`, and no element may appear twice in the outputs. An input either overlaps
/// no output, or is exactly the same array as one.
pub(crate) unsafe fn for_each_tile(
    shape: &[usize],
    operands: &[Strided],
    outputs: usize,
    grain: usize,
    body: &(dyn Fn(&[*mut u8], usize) + Sync),
) {
    if !shape.contains(&0) {
        let walk = TileWalk::new(shape, operands, outputs);
        let grain = grain.div_ceil(walk.tile_len());
        // SAFETY: passed on to the caller; threads get different tiles.
        parallel_ranges(walk.tile_count(), grain, &|tiles| unsafe { walk.run(tiles, body) });
    }
}

/// The operands as matrices: the innermost axis gives the columns, and all the others the rows.
struct TileWalk {
    outer: SmallVec<[usize; 4]>,
    rows: usize,
    columns: usize,
    rows_in_tile: usize,
    /// `strides` are those of the outer axes, and then the columns'.
    operands: SmallVec<[(Strided, Access); 4]>,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Direct,
    /// Every tile is the same, so its buffer is filled once.
    Repeated,
    Gathered,
    Scattered,
}

struct Tile {
    rows: Range<usize>,
    columns: Range<usize>,
}

impl TileWalk {
    fn new(shape: &[usize], operands: &[Strided], outputs: usize) -> Self {
        let (mut outer, axes) = merged_axes(shape, operands);
        let columns = outer.pop().unwrap_or(1);
        let rows = outer.iter().product();
        let rows_in_tile = if columns < LONG_ROW { (TILE / columns).min(rows) } else { 1 };
        let operands = operands.iter().enumerate().map(|(index, operand)| {
            let mut strides: Strides = axes.iter().map(|&axis| operand.strides[axis]).collect();
            strides.resize(outer.len() + 1, 1);
            let (step, outer_strides) = (strides[outer.len()], &strides[..outer.len()]);
            let rows_abut = || {
                let sizes = outer.iter().skip(1).chain([&columns]);
                strides.windows(2).zip(sizes).all(|(pair, &size)| pair[0] == pair[1] * size as isize)
            };
            let is_output = index < outputs;
            // Buffering the output, and not the input, lets the loop read all its inputs from memory side by side.
            let overwrites = is_output && operands[outputs..].iter().any(|input| input.start == operand.start);
            let access = if step == 1 && !overwrites && (rows_in_tile == 1 || rows_abut()) {
                Access::Direct
            } else if is_output {
                Access::Scattered
            } else if outer_strides.iter().all(|&stride| stride == 0) && (columns <= TILE || step == 0) {
                Access::Repeated
            } else {
                Access::Gathered
            };
            (Strided { start: operand.start, strides, size: operand.size }, access)
        });
        Self { operands: operands.collect(), outer, rows, columns, rows_in_tile }
    }

    fn tile_len(&self) -> usize {
        self.rows_in_tile * self.columns.min(TILE)
    }

    fn tile_count(&self) -> usize {
        self.rows.div_ceil(self.rows_in_tile) * self.columns.div_ceil(TILE)
    }

    fn tile(&self, index: usize) -> Tile {
        let across = self.columns.div_ceil(TILE);
        let (row, column) = (index / across * self.rows_in_tile, index % across * TILE);
        Tile { rows: row..self.rows.min(row + self.rows_in_tile), columns: column..self.columns.min(column + TILE) }
    }

    unsafe fn run(&self, tiles: Range<usize>, body: &dyn Fn(&[*mut u8], usize)) {
        let buffered = || self.operands.iter().filter(|(_, access)| *access != Access::Direct);
        let widest = buffered().map(|(operand, _)| operand.size).max();
        // Whole cache lines keep each buffer aligned.
        let room = (self.tile_len() * widest.unwrap_or(1)).next_multiple_of(64) / size_of::<WidestElement>();
        let mut scratch = widest.map(|_| Scratch::<WidestElement>::new(buffered().count() * room));
        let mut buffers = scratch.as_deref_mut().unwrap_or_default().chunks_exact_mut(room);
        let mut pointers: SmallVec<[*mut u8; 8]> = smallvec![std::ptr::null_mut(); self.operands.len()];
        for ((operand, access), pointer) in self.operands.iter().zip(&mut pointers) {
            if *access != Access::Direct {
                *pointer = buffers.next().expect("one buffer for each").as_mut_ptr().cast();
            }
            if *access == Access::Repeated {
                // SAFETY: the first tile is the largest, and a buffer holds any tile.
                unsafe { self.transfer(operand, &self.tile(0), *pointer, false) };
            }
        }
        for tile in tiles.map(|index| self.tile(index)) {
            for ((operand, access), pointer) in self.operands.iter().zip(&mut pointers) {
                match access {
                    Access::Direct => *pointer = self.address(operand, tile.rows.start, tile.columns.start),
                    // SAFETY: the tile is within the operand, and fits the buffer.
                    Access::Gathered => unsafe { self.transfer(operand, &tile, *pointer, false) },
                    Access::Repeated | Access::Scattered => {}
                }
            }
            body(&pointers, tile.rows.len() * tile.columns.len());
            for ((operand, access), pointer) in self.operands.iter().zip(&pointers) {
                if *access == Access::Scattered {
                    // SAFETY: as for gathering.
                    unsafe { self.transfer(operand, &tile, *pointer, true) };
                }
            }
        }
    }

    #[inline]
    fn address(&self, operand: &Strided, mut row: usize, column: usize) -> *mut u8 {
        let strides = &operand.strides[..];
        let mut offset = column as isize * strides[self.outer.len()];
        for axis in (1..self.outer.len()).rev() {
            offset += (row % self.outer[axis]) as isize * strides[axis];
            row /= self.outer[axis];
        }
        operand.start.wrapping_offset((offset + row as isize * strides[0]) * operand.size as isize)
    }

    /// Copies a tile from the operand to its buffer, or back.
    unsafe fn transfer(&self, operand: &Strided, tile: &Tile, mut buffer: *mut u8, back: bool) {
        let copy = match operand.size {
            1 => copy_matrix::<u8>,
            2 => copy_matrix::<u16>,
            4 => copy_matrix::<u32>,
            // A complex number is aligned only as its parts are.
            8 => copy_matrix::<[u32; 2]>,
            _ => copy_matrix::<[u64; 2]>,
        };
        let rank = self.outer.len();
        let (strides, columns) = ([operand.strides[rank.saturating_sub(1)], operand.strides[rank]], tile.columns.len());
        let evenly_spaced = self.outer.last().copied().unwrap_or(1);
        let mut row = tile.rows.start;
        while row < tile.rows.end {
            let rows = (evenly_spaced - row % evenly_spaced).min(tile.rows.end - row);
            let ends = [(buffer, [columns as isize, 1]), (self.address(operand, row, tile.columns.start), strides)];
            // SAFETY: both matrices are parts of the tile.
            unsafe { copy([rows, columns], ends[usize::from(back)], ends[usize::from(!back)]) };
            buffer = buffer.wrapping_add(rows * columns * operand.size);
            row += rows;
        }
    }
}

/// The axes in the first operand's memory order, with neighbours merged where every operand allows it.
/// Returns their sizes, and for each the original axis whose stride it has.
fn merged_axes(shape: &[usize], operands: &[Strided]) -> (SmallVec<[usize; 4]>, SmallVec<[usize; 4]>) {
    let mut order: SmallVec<[usize; 4]> = (0..shape.len()).filter(|&axis| shape[axis] > 1).collect();
    order.sort_by_key(|&axis| Reverse(operands[0].strides[axis].abs()));
    let (mut sizes, mut axes) = (SmallVec::<[usize; 4]>::new(), SmallVec::<[usize; 4]>::new());
    for axis in order {
        let follows =
            |outer: usize| operands.iter().all(|x| x.strides[outer] == x.strides[axis] * shape[axis] as isize);
        match (sizes.last_mut(), axes.last_mut()) {
            (Some(size), Some(outer)) if follows(*outer) => (*size, *outer) = (*size * shape[axis], axis),
            _ => {
                sizes.push(shape[axis]);
                axes.push(axis);
            }
        }
    }
    (sizes, axes)
}

type Plane = (*mut u8, [isize; 2]);

unsafe fn copy_matrix<T: Copy>([rows, columns]: [usize; 2], (to, to_step): Plane, (from, from_step): Plane) {
    let (to, from) = (to.cast::<T>(), from.cast::<T>());
    // SAFETY: the caller's matrices are valid and apart.
    unsafe {
        if columns < 8 && columns < rows {
            // Long loops beat many short ones.
            for column in 0..columns as isize {
                let (to, from) = (to.offset(column * to_step[1]), from.offset(column * from_step[1]));
                (0..rows as isize).for_each(|row| *to.offset(row * to_step[0]) = *from.offset(row * from_step[0]));
            }
            return;
        }
        for row in 0..rows as isize {
            let (to, from) = (to.offset(row * to_step[0]), from.offset(row * from_step[0]));
            match (to_step[1], from_step[1]) {
                (1, 1) => to.copy_from_nonoverlapping(from, columns),
                (1, 0) => std::slice::from_raw_parts_mut(to, columns).fill(*from),
                (a, b) => (0..columns as isize).for_each(|i| *to.offset(i * a) = *from.offset(i * b)),
            }
        }
    }
}
