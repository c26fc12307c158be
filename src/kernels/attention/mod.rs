//! Scaled dot-product attention in tiles, so that the scores are never stored and masked tiles never computed.
//!
//! Inputs are `[batch, heads, positions, features]` with any strides. Outputs are laid out as
//! `[batch, positions, heads, features]`, in which a model can join its heads without a copy.
//!
//! A tile holds scores transposed: a row for each key, a vector lane for each query. The softmax then runs down the
//! lanes with no shuffle, and keys and values are multiplied where they lie. A tile multiplies hidden keys too, by zero,
//! so whatever it does not give as finite is done again by `single.rs`.

mod inputs;
mod single;
mod softmax;

use std::ops::Range;

pub(crate) use self::inputs::{Attention, Heads};
use self::single::{Place, Single};
use self::softmax::{Line, QUERIES, Running};
use super::contraction::{Matrix, Tiler};
use super::fold::all_finite;
use super::pool::Scratch;
use super::simd::{Lane, vectorized};
use super::stored::Target;
use super::threads::parallel_ranges;

const KEYS: usize = 96;
/// The least work that repays waking another thread, in multiply-adds.
const WORK_PER_TASK: usize = 1 << 18;

/// The queries of one tile.
#[derive(Clone)]
struct Block {
    item: usize,
    head: usize,
    queries: Range<usize>,
}

impl Block {
    fn of<'a, T>(&self, heads: Heads<'a, T>) -> Matrix<'a, T> {
        heads.matrix(self.item, self.head).narrowed(0, self.queries.clone())
    }

    /// The matrix with a row for each query, of values that have a lane for each.
    fn in_lanes<'a, T>(&self, lanes: &'a [T], width: usize) -> Matrix<'a, T> {
        Matrix::row_major(lanes, [width, self.queries.len()], QUERIES).t()
    }

    fn places(&self) -> impl Iterator<Item = Place> + use<> {
        let Self { item, head, queries } = self.clone();
        queries.map(move |position| [item, head, position])
    }
}

/// One thread's working space.
struct Workspace<T> {
    tiler: Tiler,
    /// A block's queries, transposed and scaled.
    queries: Scratch<T>,
    scores: Scratch<T>,
    /// A tile of the mask, or a result on its way out.
    spare: Scratch<T>,
}

impl<T: Lane> Attention<'_, T> {
    /// Writes the result, and two `statistics` for each query: its largest score, and the reciprocal of its softmax's
    /// denominator. They are kept apart because their sum in logarithms would lose the second beside a huge mask.
    pub(crate) fn forward(&self, out: Target<T>, statistics: &mut [T]) {
        let ([batch, heads, queries, _], width) = (self.query.shape, self.value.shape[3]);
        let out = Output { data: out, heads, positions: queries, width };
        let statistics = Output { data: statistics.into(), heads, positions: queries, width: 2 };
        let blocks = queries.div_ceil(QUERIES);
        parallel_ranges(batch * heads * blocks, WORK_PER_TASK.div_ceil(self.work_per_block()), &|tasks| {
            let (mut tiles, mut single) = (None, None);
            let (mut rows, mut pairs) = (Scratch::new(queries.min(QUERIES) * width), [[T::zero(); 2]; QUERIES]);
            for task in tasks {
                let block = self.block(task / blocks / heads, task / blocks % heads, task % blocks);
                let (rows, mut is_finite) = (&mut rows[..block.queries.len() * width], false);
                if queries > 1 {
                    let (space, mixed) = tiles.get_or_insert_with(|| (self.workspace(), Scratch::new(width * QUERIES)));
                    let [peaks, shares] = self.mix(&block, space, mixed);
                    pairs = std::array::from_fn(|query| [peaks[query], shares[query]]);
                    space.tiler.pack(block.in_lanes(mixed, width), rows, width);
                    is_finite = all_finite(rows);
                }
                for ((index, place), pair) in block.places().enumerate().zip(&mut pairs) {
                    let row = &mut rows[index * width..][..width];
                    // A query may also seem to see nothing because its scores overflowed.
                    if queries == 1 || pair[1] == T::zero() || !(is_finite || all_finite(row)) {
                        let [peak, share] = single.get_or_insert_with(|| Single::new(self)).forward(place, row);
                        // A NaN sends the backward pass the same way, since the scores of its tiles would not fit.
                        let is_redone = queries > 1 && share != T::zero();
                        *pair = [peak, if is_redone { T::nan() } else { share }];
                    }
                }
                // SAFETY: each task has its own block.
                unsafe {
                    out.write(&block, rows, width);
                    statistics.write(&block, pairs.as_flattened(), 2);
                }
            }
        });
    }

    /// Writes a block's result, transposed, to `mixed`, and returns its statistics.
    fn mix(&self, block: &Block, space: &mut Workspace<T>, mixed: &mut [T]) -> [Line<T>; 2] {
        let mut running = Running::new();
        mixed.fill(T::zero());
        self.load_queries(block, space);
        for keys in self.visible_keys(block) {
            self.score(block, keys.clone(), space);
            running.absorb(&mut space.scores[..keys.len() * QUERIES], mixed);
            space.tiler.multiply(self.shared(self.value, block, keys).t(), &space.scores, QUERIES, mixed, true);
        }
        let statistics = running.finish();
        softmax::scale(mixed, &statistics[1]);
        statistics
    }

    /// Writes the gradients for the query, key and value, given what `forward` wrote and the result's gradient.
    pub(crate) fn backward(&self, [result, statistics, upstream]: [Heads<T>; 3], gradients: [Target<T>; 3]) {
        let ([batch, heads, queries, features], [_, key_heads, keys, width]) = (self.query.shape, self.value.shape);
        let [for_query, for_key, for_value] = gradients;
        let for_query = Output { data: for_query, heads, positions: queries, width: features };
        let for_key = Output { data: for_key, heads: key_heads, positions: keys, width: features };
        let for_value = Output { data: for_value, heads: key_heads, positions: keys, width };
        let (blocks, group) = (queries.div_ceil(QUERIES), heads / key_heads.max(1));
        let work = (2 * self.work_per_block() * blocks * group).max(1);
        parallel_ranges(batch * key_heads, WORK_PER_TASK.div_ceil(work), &|tasks| {
            let (mut space, mut sums) = (self.workspace(), Gradients::new(keys, features, width));
            for task in tasks {
                let (item, key_head) = (task / key_heads, task % key_heads);
                let blocks =
                    (0..group * blocks).map(|at| self.block(item, key_head * group + at / blocks, at % blocks));
                sums.clear();
                let mut is_done = queries > 1;
                for block in blocks.clone() {
                    is_done = is_done && {
                        let given = [result, statistics, upstream].map(|heads| block.of(heads));
                        self.pull_back(&block, given, &mut space, &mut sums);
                        space.tiler.pack(block.in_lanes(&sums.query, features), &mut space.spare, features);
                        // SAFETY: each task has its own key head, and the query heads that share it.
                        unsafe { for_query.write(&block, &space.spare, features) };
                        all_finite(&space.spare[..block.queries.len() * features])
                    };
                }
                if !(is_done && all_finite(&sums.key) && all_finite(&sums.value)) {
                    let mut single = Single::new(self);
                    sums.clear();
                    for block in blocks {
                        for (index, place) in block.places().enumerate() {
                            let shared =
                                [(&mut *sums.key, padded::<T>(features)), (&mut *sums.value, padded::<T>(width))];
                            let row = &mut space.spare[index * features..][..features];
                            single.backward(place, upstream.matrix(item, place[1]), row, shared);
                        }
                        // SAFETY: as above.
                        unsafe { for_query.write(&block, &space.spare, features) };
                    }
                }
                let all_keys = Block { item, head: key_head, queries: 0..keys };
                // SAFETY: as above.
                unsafe {
                    for_key.write(&all_keys, &sums.key, padded::<T>(features));
                    for_value.write(&all_keys, &sums.value, padded::<T>(width));
                }
            }
        });
    }

    /// Sets `sums.query` to a block's gradient, and adds the block's share to the sums for the keys and values.
    fn pull_back(&self, block: &Block, given: [Matrix<T>; 3], space: &mut Workspace<T>, sums: &mut Gradients<T>) {
        let ([result, statistics, upstream], count) = (given, block.queries.len());
        let [key_width, value_width] = [self.key, self.value].map(|heads| padded::<T>(heads.shape[3]));
        let mut summary = [[T::zero(); QUERIES]; 2];
        self.load_queries(block, space);
        space.tiler.pack(statistics.t(), summary.as_flattened_mut(), QUERIES);
        space.tiler.pack(block.of(self.query), &mut sums.query_rows, key_width);
        space.tiler.pack(upstream, &mut sums.upstream_rows, value_width);
        space.tiler.pack(upstream.t(), &mut sums.upstream_lanes, QUERIES);
        space.tiler.pack(result.t(), &mut space.spare, QUERIES);
        let mean = softmax::dots(&mut sums.upstream_lanes, &mut space.spare);
        sums.query.fill(T::zero());
        for keys in self.visible_keys(block) {
            self.score(block, keys.clone(), space);
            let Workspace { tiler, scores: weights, spare: slopes, .. } = space;
            tiler.multiply(self.shared(self.value, block, keys.clone()), &sums.upstream_lanes, QUERIES, slopes, false);
            softmax::pull_back(&mut weights[..keys.len() * QUERIES], slopes, &summary, &mean, self.scale);
            let tile = |data| Matrix::row_major(data, [keys.len(), count], QUERIES);
            tiler.multiply(
                tile(weights),
                &sums.upstream_rows,
                value_width,
                &mut sums.value[keys.start * value_width..],
                true,
            );
            tiler.multiply(tile(slopes), &sums.query_rows, key_width, &mut sums.key[keys.start * key_width..], true);
            tiler.multiply(self.shared(self.key, block, keys).t(), slopes, QUERIES, &mut sums.query, true);
        }
    }

    fn load_queries(&self, block: &Block, space: &mut Workspace<T>) {
        if block.queries.len() < QUERIES {
            space.queries.fill(T::zero());
        }
        space.tiler.pack(block.of(self.query).t(), &mut space.queries, QUERIES);
        softmax::scale(&mut space.queries, &[self.scale; QUERIES]);
    }

    /// Fills `space.scores` with a tile's masked scores.
    fn score(&self, block: &Block, keys: Range<usize>, space: &mut Workspace<T>) {
        let Workspace { tiler, queries, scores, .. } = space;
        if let Some(mask) = self.mask {
            tiler.pack(block.of(mask).narrowed(1, keys.clone()).t(), scores, QUERIES);
        }
        tiler.multiply(self.shared(self.key, block, keys.clone()), queries, QUERIES, scores, self.mask.is_some());
        let diagonal = block.queries.start.saturating_add(self.causal_offset.unwrap_or(usize::MAX));
        if diagonal < keys.end {
            let first = diagonal.max(keys.start);
            softmax::hide_triangle(&mut scores[(first - keys.start) * QUERIES..keys.len() * QUERIES], first - diagonal);
        }
    }

    /// The keys that any query of the block sees, tile by tile.
    fn visible_keys(&self, block: &Block) -> impl Iterator<Item = Range<usize>> + use<T> {
        let end = self.keys_before(block.queries.end);
        (0..end).step_by(KEYS).map(move |start| start..end.min(start + KEYS))
    }

    /// Some of the keys or values that a block's head uses.
    fn shared<'a>(&self, heads: Heads<'a, T>, block: &Block, keys: Range<usize>) -> Matrix<'a, T> {
        self.shared_by(heads, block.item, block.head).narrowed(0, keys)
    }

    fn block(&self, item: usize, head: usize, index: usize) -> Block {
        Block { item, head, queries: index * QUERIES..self.query.shape[2].min((index + 1) * QUERIES) }
    }

    fn work_per_block(&self) -> usize {
        QUERIES * (self.key.shape[2] + 1) * (self.key.shape[3] + self.value.shape[3] + 1)
    }

    fn workspace(&self) -> Workspace<T> {
        let (features, width) = (self.key.shape[3], self.value.shape[3]);
        let [queries, scores, spare] =
            [features, KEYS, KEYS.max(features).max(width)].map(|rows| Scratch::zeroed(rows * QUERIES));
        Workspace { tiler: Tiler::default(), queries, scores, spare }
    }
}

/// The backward pass's sums, and the operands that it packs for each block.
struct Gradients<T> {
    /// One block's, transposed.
    query: Scratch<T>,
    /// One head's, in rows padded to whole vectors.
    key: Scratch<T>,
    value: Scratch<T>,
    query_rows: Scratch<T>,
    upstream_rows: Scratch<T>,
    upstream_lanes: Scratch<T>,
}

impl<T: Lane> Gradients<T> {
    fn new(keys: usize, features: usize, width: usize) -> Self {
        Self {
            query: Scratch::new(features * QUERIES),
            key: Scratch::new(keys * padded::<T>(features)),
            value: Scratch::new(keys * padded::<T>(width)),
            query_rows: Scratch::zeroed(QUERIES * padded::<T>(features)),
            upstream_rows: Scratch::zeroed(QUERIES * padded::<T>(width)),
            upstream_lanes: Scratch::zeroed(width * QUERIES),
        }
    }

    /// Starts on another head's keys and values.
    fn clear(&mut self) {
        self.key.fill(T::zero());
        self.value.fill(T::zero());
    }
}

/// A dense `[batch, positions, heads, width]` that tasks share.
struct Output<'a, T> {
    data: Target<'a, T>,
    positions: usize,
    heads: usize,
    width: usize,
}

impl<T: Lane> Output<'_, T> {
    /// # Safety
    /// No other thread may write this block.
    unsafe fn write(&self, block: &Block, rows: &[T], row_stride: usize) {
        vectorized(
            #[inline(always)]
            || {
                for (index, [item, head, position]) in block.places().enumerate() {
                    let start = ((item * self.positions + position) * self.heads + head) * self.width;
                    // SAFETY: the row is part of the block.
                    unsafe { self.data.write(start, &rows[index * row_stride..][..self.width]) };
                }
            },
        );
    }
}

fn padded<T: Lane>(width: usize) -> usize {
    width.next_multiple_of(T::lanes())
}
