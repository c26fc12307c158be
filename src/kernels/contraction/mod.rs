//! Sums of products over strided operands: matrix products, their batches, `einsum` and convolutions.
//!
//! A contraction is a nest of loops around `out[..] += a[..] * b[..]`, each with its own stride in each operand.
//! `plan` sorts the loops into the axes of a batch of matrix products. An axis may be made of several loops, and the
//! inner kernels walk it through a table of offsets, so `a` is never copied, whatever its layout. So a convolution is a
//! contraction over a padded image with no matrix of patches, and the gradient of a broadcast operand is summed as it is
//! computed. Attention and the factorisations' blocked updates run on the same tile.
//!
//! | file | its step |
//! |---|---|
//! | `plan.rs` | picks a kernel by estimated cost, and cuts the work for threads |
//! | `blocks.rs` | cuts a task to fit the caches |
//! | `packing.rs` | copies blocks where that pays. Half floats are widened as they are copied |
//! | `tile.rs` | keeps 6 rows of the output in vector registers, and adds the bias or the running total as it stores them |
//! | `thin.rs` | matrix times vector, and channel by channel |
//!
//! Half floats are added up in f32, and rounded once. A sum of more than 16,384 terms is cut into parts, which bounds
//! its rounding error.

mod axis;
mod blocks;
mod factor;
mod grid;
mod matrix;
mod operand;
mod packing;
mod plain;
mod plan;
#[cfg(test)]
mod tests;
mod thin;
mod tile;

use std::ops::Range;

use smallvec::SmallVec;

pub(crate) use self::axis::AxisLoop;
use self::axis::{A, ADDEND, B, OUT};
use self::grid::Pointer;
pub(crate) use self::matrix::{Matrix, StridedArray, Tiler};
use self::operand::Operand;
pub(crate) use self::plain::contract_integers;
use self::plan::{Method, Plan};
pub(crate) use self::tile::widest as widest_tile;
use super::pool::Scratch;
use super::simd::Lane;
use super::stored::{Stored, Target};
use super::threads::{parallel_for, piece};

/// A slice, and where in it the element with all indices zero is.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a, T> {
    pub(crate) data: Stored<'a, T>,
    pub(crate) offset: usize,
}

impl<'a, T> From<&'a [T]> for Source<'a, T> {
    fn from(data: &'a [T]) -> Self {
        Self { data: Stored::Wide(data), offset: 0 }
    }
}

/// What the products are added to.
#[derive(Clone, Copy)]
pub(crate) enum Addend<'a, T> {
    Zero,
    /// What the output already holds.
    Output,
    /// A bias, read with the strides of [`AxisLoop::with_addend`].
    Bias(Source<'a, T>),
}

/// Sets each element of `out` that the loops reach to its addend plus its sum of `a * b`.
///
/// The loops whose stride in `out` is zero are summed over. Their order does not matter. The product of a row-major
/// `m × k` and `k × n` is `[AxisLoop::new(m, [k, 0, n]), AxisLoop::new(k, [1, n, 0]), AxisLoop::new(n, [0, 1, 1])]`.
///
/// # Panics
/// If the loops leave an operand's slice, or reach an element of `out` twice without summing.
pub(crate) fn contract<T: Lane>(loops: &[AxisLoop], a: Source<T>, b: Source<T>, addend: Addend<T>, out: Target<T>) {
    if out.len() == 0 || loops.iter().any(|each| each.len == 0 && !each.is_summed()) {
        return;
    }
    if loops.iter().any(|each| each.len == 0) {
        let kept = loops.iter().filter(|each| !each.is_summed());
        let kept: Vec<_> = kept.map(|each| each.with_stride(A, 0).with_stride(B, 0)).collect();
        let zero = [T::zero()];
        return contract(&kept, zero[..].into(), zero[..].into(), addend, out);
    }
    let mut loops: SmallVec<[AxisLoop; 8]> = loops.iter().filter(|each| each.len > 1).copied().collect();
    for each in &mut loops {
        each.strides[ADDEND] = match addend {
            Addend::Bias(_) if !each.is_summed() => each.strides[ADDEND],
            Addend::Output => each.strides[OUT],
            _ => 0,
        };
    }
    loops.sort_unstable_by_key(|each| std::cmp::Reverse(each.strides[OUT]));
    check_output(&loops, out.len());
    let out = Operand::from(out);
    let addend = match addend {
        Addend::Zero => None,
        Addend::Output => Some(out),
        Addend::Bias(bias) => Some(checked(&loops, ADDEND, bias)),
    };
    let operands = Operands { a: checked(&loops, A, a), b: checked(&loops, B, b), out, addend };
    let plan = Plan::new(&loops, T::lanes(), a.data.half() == b.data.half());
    // SAFETY: every offset of the loops was checked, and those of the output are distinct.
    unsafe { run(plan, operands) }
}

fn checked<T>(loops: &[AxisLoop], operand: usize, source: Source<T>) -> Operand<T> {
    let reaches = loops.iter().map(|each| (each.len - 1) as i128 * each.strides[operand] as i128);
    let start = source.offset as i128;
    let (first, last) = reaches.fold((start, start), |(first, last), by| (first + by.min(0), last + by.max(0)));
    assert!(first >= 0 && last < source.data.len() as i128, "a contraction reads outside its operand");
    Operand::from(source.data).at(source.offset as isize)
}

/// The loops are sorted by their stride in the output, largest first.
fn check_output(loops: &[AxisLoop], len: usize) {
    let mut last = 0;
    for each in loops.iter().rev().filter(|each| !each.is_summed()) {
        assert!(each.strides[OUT] as i128 > last, "a contraction's output overlaps itself");
        last += (each.len - 1) as i128 * each.strides[OUT] as i128;
    }
    assert!(last < len as i128, "a contraction writes outside its output");
}

#[derive(Clone, Copy)]
struct Operands<T> {
    a: Operand<T>,
    b: Operand<T>,
    out: Operand<T>,
    addend: Option<Operand<T>>,
}

impl<T: Copy> Operands<T> {
    fn shifted(self, by: [isize; 4]) -> Self {
        let addend = self.addend.map(|addend| addend.at(by[ADDEND]));
        Self { a: self.a.at(by[A]), b: self.b.at(by[B]), out: self.out.at(by[OUT]), addend }
    }
}

/// One thread's part of each of a plan's axes.
struct Task {
    batch: Range<usize>,
    rows: Range<usize>,
    columns: Range<usize>,
    depth: Range<usize>,
}

/// # Safety
/// The plan's offsets must be valid in each operand, and distinct in the output, which nothing else may touch.
unsafe fn run<T: Lane>(mut plan: Plan, mut operands: Operands<T>) {
    if plan.swapped {
        std::mem::swap(&mut operands.a, &mut operands.b);
    }
    let parts @ [.., depth_parts] = plan.parts();
    if depth_parts == 1 {
        // SAFETY: the caller's promise.
        return unsafe { run_parts(&plan, parts, operands, 0) };
    }
    // Each part of the depth gets an output of its own. Adding those up is a contraction too, with a vector of ones.
    let (mut loops, size) = plan.redirect_output();
    let mut partial = Scratch::<T>::new(size * depth_parts);
    let partial = Operand::Wide(Pointer(partial.as_mut_ptr()));
    loops.push(AxisLoop::new(depth_parts, [size as isize, 0, 0]));
    loops.sort_unstable_by_key(|each| std::cmp::Reverse(each.strides[OUT]));
    let mut one = T::one();
    // SAFETY: the plan now writes `size` dense elements for each part, and `loops` maps those to the caller's output.
    unsafe {
        run_parts(&plan, parts, Operands { out: partial, addend: None, ..operands }, size);
        run(
            Plan::new(&loops, T::lanes(), true),
            Operands { a: partial, b: Operand::Wide(Pointer(&raw mut one)), ..operands },
        );
    }
}

/// # Safety
/// As for [`run`], with one output for each part of the depth, `output_spacing` apart.
unsafe fn run_parts<T: Lane>(plan: &Plan, parts: [usize; 4], operands: Operands<T>, output_spacing: usize) {
    let [batches, rows, columns, depths] = parts;
    parallel_for(batches * rows * columns * depths, &|index| {
        let (index, column) = (index / columns, index % columns);
        let (index, row) = (index / rows, index % rows);
        let (depth, batch) = (index / batches, index % batches);
        let width = 2 * T::lanes();
        let strips = piece(plan.columns.len().div_ceil(width), columns, column);
        let task = Task {
            batch: piece(plan.batch.len(), batches, batch),
            rows: piece(plan.rows.len(), rows, row),
            columns: strips.start * width..plan.columns.len().min(strips.end * width),
            depth: piece(plan.depth.len(), depths, depth),
        };
        let operands = Operands { out: operands.out.at((depth * output_spacing) as isize), ..operands };
        // SAFETY: tasks differ in their batch, rows, columns or output, so they write to different elements.
        unsafe {
            match plan.method {
                Method::Tiles => blocks::multiply(plan, &task, operands),
                Method::Dots | Method::Lanes => thin::multiply(plan, &task, operands),
            }
        }
    });
}

/// Cuts `range` into as few nearly equal blocks as `longest` allows, all but the last a multiple of `granule`.
fn blocks_of(range: Range<usize>, longest: usize, granule: usize) -> impl Iterator<Item = Range<usize>> {
    let len = match range.len() {
        len if len <= longest => len.max(1),
        len => len.div_ceil(len.div_ceil(longest)).next_multiple_of(granule),
    };
    let from = move |start: usize| (start < range.end).then(|| start..range.end.min(start + len));
    std::iter::successors(from(range.start), move |last| from(last.end))
}
