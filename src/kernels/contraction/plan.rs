//! Decides how a contraction runs: which loop joins which axis, by which kernel, and in how many parts.

use smallvec::SmallVec;

use super::axis::{A, ADDEND, Axis, AxisLoop, B, OUT};
use crate::kernels::threads::{piece_count, thread_count};

/// A longer sum is cut into parts that are added up afterwards, or its rounding errors would grow with its length.
const LONGEST_SUM: usize = 1 << 14;
/// The same where the items of a batch take turns, so that each part stays in the cache.
const INTERLEAVED_SUM: usize = 320;
/// What it costs to look for a better plan than the first.
const CYCLES_TO_PLAN: f32 = 600.0;
/// The least work that repays waking another thread, in cycles.
const CYCLES_PER_THREAD: usize = 10_000;
/// The least work that repays cutting a thread's share further, so that others can help with it.
const CYCLES_PER_SPARE_TASK: usize = 400_000;
/// An axis this long can be halved for that purpose at next to no cost.
const CHEAP_TO_HALVE: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Method {
    /// Elements of `a` times vectors of `b`'s columns, with a tile of the output in registers.
    #[default]
    Tiles,
    /// One dot product for each row, with vectors along runs of the depth that are dense in both operands.
    Dots,
    /// Vectors of `a` times vectors of `b`, along columns that are dense in both, as in a depthwise convolution.
    Lanes,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub(super) method: Method,
    /// Whether `a` and `b` have changed places.
    pub(super) swapped: bool,
    pub(super) batch: Axis,
    pub(super) rows: Axis,
    pub(super) columns: Axis,
    pub(super) depth: Axis,
    /// A rough estimate, only good for choosing between plans.
    cycles: f32,
}

impl Plan {
    /// The loops are sorted by their stride in the output, largest first. Only tiles take factors that are not
    /// `stored_alike`.
    pub(super) fn new(loops: &[AxisLoop], lanes: usize, stored_alike: bool) -> Self {
        let mut best = Self::tiles(loops, false, lanes);
        let ideal = best.columns.len() >= 2 * lanes && best.columns.is_dense(B) && best.columns.is_dense(OUT);
        if !ideal && best.cycles > CYCLES_TO_PLAN {
            let mut consider = |plan: Option<Self>| {
                if let Some(plan) = plan.filter(|plan| plan.cycles < best.cycles) {
                    best = plan;
                }
            };
            consider(Some(Self::tiles(loops, true, lanes)));
            if stored_alike {
                consider(Self::dots(loops, lanes));
                consider(Self::lanes(loops, lanes));
            }
        }
        best
    }

    fn tiles(loops: &[AxisLoop], swapped: bool, lanes: usize) -> Self {
        let mut plan = Self { swapped, ..Self::default() };
        for each in loops.iter().map(|each| each.swapped_if(swapped)) {
            match each.strides {
                [_, _, 0, _] => plan.depth.push(each),
                [_, 0, _, _] => plan.rows.push(each),
                [0, _, _, _] => plan.columns.push(each),
                _ => plan.batch.push(each),
            }
        }
        // Long dense runs of the output are better written one by one than scattered together.
        let has_long_runs = plan.columns.0.last().is_some_and(|inner| inner.strides[OUT] == 1 && inner.len >= lanes);
        while has_long_runs && !plan.columns.is_dense(OUT) {
            plan.batch.push(plan.columns.0.remove(0));
        }
        plan.depth.follow(B);
        let [batch, m, n, k] = plan.lens();
        if k >= 32 * lanes && !plan.columns.is_dense(OUT) {
            plan.rows.follow(A);
        }

        let vectors = n.div_ceil(lanes);
        // Two multiply-adds fit in a cycle, given enough independent sums.
        let multiplying = (m * vectors) as f32 * k as f32 * if vectors > 1 { 0.5 } else { 0.7 };
        let copying = |across: &Axis, len: usize, operand| {
            let per_line = match (plan.columns.is_dense(operand), across.is_dense(operand) && len.min(n) >= lanes) {
                (true, _) if n % lanes == 0 => vectors,
                (true, _) => vectors + 8,
                (false, true) => 5 * vectors,
                (false, false) => n,
            };
            len as f32 * per_line as f32
        };
        plan.cycles = batch as f32 * (multiplying + copying(&plan.depth, k, B) + copying(&plan.rows, m, OUT) + 200.0);
        plan
    }

    fn dots(loops: &[AxisLoop], lanes: usize) -> Option<Self> {
        // The larger operand becomes `a`. It is read once, in order, while the smaller stays in the cache.
        let longest = loops.iter().filter(|each| !each.is_summed()).max_by_key(|each| each.len);
        let swapped = longest.is_some_and(|each| each.strides[A] == 0);
        let loops = loops.iter().map(|each| each.swapped_if(swapped));
        let mut plan = Self { swapped, ..Self::thin(Method::Dots, loops) };
        let [_, m, _, k] = plan.lens();
        let run = plan.depth.0.last().filter(|inner| inner.strides[A] == 1 && inner.strides[B] == 1)?.len;
        plan.cycles = m as f32 * (k / run * (run / lanes + run % lanes + 1) + 12) as f32;
        plan.rows.follow(A);
        Some(plan)
    }

    fn lanes(loops: &[AxisLoop], lanes: usize) -> Option<Self> {
        let is_lane = |each: &AxisLoop| each.strides[A] == 1 && each.strides[B] == 1 && !each.is_summed();
        let lane = loops.iter().rposition(is_lane)?;
        let mut plan = Self::thin(Method::Lanes, loops[..lane].iter().chain(&loops[lane + 1..]).copied());
        plan.columns.push(loops[lane]);
        let [_, m, n, k] = plan.lens();
        plan.cycles = m as f32 * (k + 4) as f32 * (n / lanes + n % lanes) as f32;
        Some(plan)
    }

    fn thin(method: Method, loops: impl Iterator<Item = AxisLoop>) -> Self {
        let mut plan = Self { method, ..Self::default() };
        loops.for_each(|each| if each.is_summed() { plan.depth.push(each) } else { plan.rows.push(each) });
        plan.depth.follow(B);
        plan
    }

    /// Whether the batch's items share the cache lines of `a`, as the groups of a convolution do. They then take turns
    /// on a little of the rest at a time.
    pub(super) fn interleaves_batch(&self) -> bool {
        let reach = |axis: &Axis| axis.0.iter().map(|each| each.len * each.strides[A].unsigned_abs()).max();
        let is_short = |each: &AxisLoop| (1..=32).contains(&each.strides[A].unsigned_abs());
        self.batch.0.last().is_some_and(is_short) && reach(&self.batch) < reach(&self.rows).max(reach(&self.depth))
    }

    fn lens(&self) -> [usize; 4] {
        [&self.batch, &self.rows, &self.columns, &self.depth].map(Axis::len)
    }

    /// Into how many parts the batch, rows, columns and depth are cut.
    pub(super) fn parts(&self) -> [usize; 4] {
        // What dots read seldom comes from the cache.
        let (lens, cycles) = (self.lens(), self.cycles as usize * if self.method == Method::Dots { 2 } else { 1 });
        let interleaves = cycles >= 2 * CYCLES_PER_THREAD && self.interleaves_batch();
        let mut parts = [1, 1, 1, lens[3].div_ceil(if interleaves { INTERLEAVED_SUM } else { LONGEST_SUM })];
        if cycles < 2 * CYCLES_PER_THREAD {
            return parts;
        }
        let threads = thread_count().min(cycles / CYCLES_PER_THREAD);
        if parts[3] > 1 {
            parts[3] = parts[3].next_multiple_of(threads).min(2 * parts[3]);
        }
        // Cutting the longest axis repeats the least reading. A cut of the batch repeats none, and one of the depth
        // adds a pass over the output.
        let best_cut = |parts: [usize; 4], factor: usize| {
            let [batch, m, n, k] = std::array::from_fn(|axis| lens[axis] / parts[axis]);
            let batch_divides = !interleaves && (batch.is_multiple_of(factor) || batch >= 4 * factor);
            let scores = [if batch_divides { usize::MAX } else { batch }, m, n / 64 * 64, k / 512 * 64];
            scores.into_iter().enumerate().rev().max_by_key(|&(_, score)| score).unwrap_or_default()
        };
        let mut left = threads.div_ceil(parts[3]);
        while let Some(factor) = (2..=left).find(|&factor| left.is_multiple_of(factor)) {
            parts[best_cut(parts, factor).0] *= factor;
            left /= factor;
        }
        while 2 * parts.iter().product::<usize>() <= piece_count(cycles, CYCLES_PER_SPARE_TASK)
            && let (axis @ 0..3, CHEAP_TO_HALVE..) = best_cut(parts, 2)
        {
            parts[axis] *= 2;
        }
        std::array::from_fn(|axis| parts[axis].min(lens[axis]))
    }

    /// Makes the plan write a dense buffer with no addend. Returns loops that take such a buffer, as `a`, to the
    /// former output, and the buffer's size.
    pub(super) fn redirect_output(&mut self) -> (SmallVec<[AxisLoop; 8]>, usize) {
        let (mut loops, mut size) = (SmallVec::new(), 1);
        for each in self.batch.0.iter_mut().chain(&mut self.rows.0).chain(&mut self.columns.0).rev() {
            loops.push(each.with_stride(A, size as isize).with_stride(B, 0));
            *each = each.with_stride(OUT, size as isize).with_stride(ADDEND, 0);
            size *= each.len;
        }
        (loops, size)
    }
}
