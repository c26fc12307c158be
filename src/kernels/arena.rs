//! Memory that the process keeps for tensors of any size. Free ranges are split to fit and joined again, so batches of
//! many lengths take little more than the longest alone.

use std::alloc::{self, Layout};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ptr::NonNull;

/// A cache line, and the widest vector.
pub(super) const ALIGNMENT: usize = 64;
/// A request takes no part of a free range that is more than this many times its size. It might stay there for long.
const WIDEST_SPLIT: usize = 64;

/// Segments from the system, and the holes in them. Ranges are known by their addresses.
pub(super) struct Arena {
    segments: BTreeMap<usize, Segment>,
    holes: BTreeMap<usize, Hole>,
    /// The smallest first, and of equals the newest, which is the likeliest to be in the CPU's caches.
    by_size: BTreeSet<Hole>,
    clock: u64,
    free_bytes: usize,
    most_free_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Hole {
    size: usize,
    time: Reverse<u64>,
    start: usize,
}

impl Hole {
    /// It comes before every hole of this size.
    fn first_of(size: usize) -> Self {
        Self { size, time: Reverse(u64::MAX), start: 0 }
    }
}

impl Arena {
    pub(super) const fn new(most_free_bytes: usize) -> Self {
        Self {
            segments: BTreeMap::new(),
            holes: BTreeMap::new(),
            by_size: BTreeSet::new(),
            clock: 0,
            free_bytes: 0,
            most_free_bytes,
        }
    }

    /// The start of the hole that fits best. `size` is a multiple of the alignment.
    pub(super) fn take(&mut self, size: usize) -> Option<NonNull<u8>> {
        let hole = *self.by_size.range(Hole::first_of(size)..).next().filter(|it| it.size / WIDEST_SPLIT <= size)?;
        self.remove(hole);
        if hole.size > size {
            self.insert(hole.start + size, hole.size - size);
        }
        Some(self.pointer(hole.start))
    }

    /// A new segment, for a request that no hole fits. It replaces as many bytes of smaller ones that are unused, since
    /// it can serve their requests too.
    pub(super) fn grow(&mut self, size: usize) -> Option<NonNull<u8>> {
        self.release(size, size);
        let segment = Segment::new(size).or_else(|| {
            self.release(usize::MAX, usize::MAX);
            Segment::new(size)
        })?;
        let start = segment.start;
        self.segments.insert(start.addr().get(), segment);
        Some(start)
    }

    /// Frees a range that it gave. No two segments touch, so it joins only holes of its own.
    pub(super) fn give_back(&mut self, start: NonNull<u8>, size: usize) {
        let (mut start, mut end) = (start.addr().get(), start.addr().get() + size);
        if let Some((_, &before)) = self.holes.range(..start).next_back().filter(|(at, it)| *at + it.size == start) {
            self.remove(before);
            start = before.start;
        }
        if let Some(&after) = self.holes.get(&end) {
            self.remove(after);
            end += after.size;
        }
        self.insert(start, end - start);
        if self.free_bytes > self.most_free_bytes && self.is_whole(start, end - start) {
            self.remove(self.holes[&start]);
            self.segments.remove(&start);
        }
    }

    /// Gives the system all that is free.
    pub(super) fn empty(&mut self) {
        self.release(usize::MAX, usize::MAX);
        for hole in self.holes.values() {
            // SAFETY: nothing uses a hole.
            unsafe { pages::discard(self.pointer(hole.start), hole.size) };
        }
    }

    /// Frees unused segments that are smaller than `below`, the largest first, until they come to `bytes`.
    fn release(&mut self, mut bytes: usize, below: usize) {
        let mut last = Hole::first_of(below);
        while bytes > 0
            && let Some(&hole) = self.by_size.range(..last).rev().find(|it| self.is_whole(it.start, it.size))
        {
            self.remove(hole);
            self.segments.remove(&hole.start);
            (bytes, last) = (bytes.saturating_sub(hole.size), hole);
        }
    }

    fn is_whole(&self, start: usize, size: usize) -> bool {
        self.segments.get(&start).is_some_and(|segment| segment.size == size)
    }

    fn pointer(&self, address: usize) -> NonNull<u8> {
        let (start, segment) = self.segments.range(..=address).next_back().expect("a hole is within a segment");
        // SAFETY: the address is within the segment.
        unsafe { segment.start.add(address - start) }
    }

    fn insert(&mut self, start: usize, size: usize) {
        self.clock += 1;
        let hole = Hole { size, time: Reverse(self.clock), start };
        self.holes.insert(start, hole);
        self.by_size.insert(hole);
        self.free_bytes += size;
    }

    fn remove(&mut self, hole: Hole) {
        self.holes.remove(&hole.start);
        self.by_size.remove(&hole);
        self.free_bytes -= hole.size;
    }
}

/// Aligned, initialised memory from the allocator. The byte before `start` says how far back the allocator's pointer is.
pub(super) struct Segment {
    pub(super) start: NonNull<u8>,
    pub(super) size: usize,
}

// SAFETY: a segment is plain memory with one owner, like a `Box<[u8]>`.
unsafe impl Send for Segment {}

impl Segment {
    /// Aligning by hand lets the allocator hand out untouched zero pages, where it would otherwise write every byte.
    fn layout(size: usize) -> Option<Layout> {
        Layout::array::<u8>(size.checked_add(ALIGNMENT)?).ok()
    }

    pub(super) fn new(size: usize) -> Option<Self> {
        // SAFETY: the layout is not empty.
        let base = NonNull::new(unsafe { alloc::alloc_zeroed(Self::layout(size)?) })?;
        pages::ask_for_huge(base, size);
        let padding = ALIGNMENT - base.addr().get() % ALIGNMENT;
        // SAFETY: the layout has `ALIGNMENT` bytes to spare, and the padding is at least one of them.
        unsafe {
            base.add(padding - 1).write(padding as u8);
            Some(Self { start: base.add(padding), size })
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if let Some(layout) = Self::layout(self.size) {
            // SAFETY: these are the range, the pointer and the layout of `new`.
            unsafe {
                // The allocator may well keep the memory.
                pages::discard(self.start, self.size);
                alloc::dealloc(self.start.as_ptr().sub(self.start.sub(1).read().into()), layout);
            }
        }
    }
}

/// Advice to the system, which may refuse it.
#[cfg(target_os = "linux")]
mod pages {
    use std::ptr::NonNull;

    /// Streaming through many small pages misses the TLB on each. Many systems give huge ones only to those who ask.
    pub(super) fn ask_for_huge(start: NonNull<u8>, size: usize) {
        // SAFETY: this advice changes no contents.
        unsafe { advise(start, size, 2 << 20, libc::MADV_HUGEPAGE) }
    }

    /// # Safety
    /// Nothing may use the range, which may turn to zeros.
    pub(super) unsafe fn discard(start: NonNull<u8>, size: usize) {
        // SAFETY: asking for the size of a page has no conditions, and the caller has the range.
        unsafe { advise(start, size, libc::sysconf(libc::_SC_PAGESIZE) as usize, libc::MADV_DONTNEED) }
    }

    /// Applies to the whole pages within the range.
    unsafe fn advise(start: NonNull<u8>, size: usize, page: usize, advice: libc::c_int) {
        let skipped = start.addr().get().wrapping_neg() % page;
        if let len @ 1.. = size.saturating_sub(skipped) / page * page {
            // SAFETY: these pages are within the range.
            unsafe { libc::madvise(start.as_ptr().add(skipped).cast(), len, advice) };
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod pages {
    use std::ptr::NonNull;

    pub(super) fn ask_for_huge(_: NonNull<u8>, _: usize) {}

    pub(super) unsafe fn discard(_: NonNull<u8>, _: usize) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Arena {
        pub(crate) fn bytes(&self) -> usize {
            self.segments.values().map(|segment| segment.size).sum()
        }

        fn get(&mut self, size: usize) -> (NonNull<u8>, usize) {
            (self.take(size).or_else(|| self.grow(size)).unwrap(), size)
        }
    }

    fn draw(state: &mut u64, below: usize) -> usize {
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (*state >> 33) as usize % below
    }

    #[test]
    fn ranges_in_use_never_overlap_and_all_come_back() {
        let (mut arena, mut used, state) = (Arena::new(40 << 10), Vec::new(), &mut 0);
        for round in 0..3000 {
            if draw(state, 40) >= used.len() {
                let (start, size) = arena.get(ALIGNMENT * (1 + draw(state, 200)));
                // SAFETY: the range is ours.
                unsafe { start.write_bytes(round as u8, size) };
                used.push((start, size, round as u8));
            } else {
                let (start, size, mark) = used.swap_remove(draw(state, used.len()));
                // SAFETY: as above.
                assert!(unsafe { std::slice::from_raw_parts(start.as_ptr(), size) } == vec![mark; size]);
                arena.give_back(start, size);
            }
            if round % 100 == 0 {
                arena.empty();
            }
        }
        used.into_iter().for_each(|(start, size, _)| arena.give_back(start, size));
        assert!((1..=40 << 10).contains(&arena.bytes()));
        arena.empty();
        assert_eq!((arena.bytes(), arena.free_bytes), (0, 0));
    }

    #[test]
    fn steps_of_many_lengths_take_little_more_than_the_longest() {
        let most_bytes = |lengths: Vec<usize>| {
            let mut arena = Arena::new(usize::MAX);
            let step = |length: usize| {
                let widths = [1, 3, 1, 4, 4, length.div_ceil(64)].repeat(4).into_iter().chain([20]);
                let saved = Vec::from_iter(widths.map(|width| arena.get(width * length * ALIGNMENT)));
                for (start, size) in saved.into_iter().rev() {
                    let (gradient, _) = arena.get(size);
                    [gradient, start].into_iter().for_each(|it| arena.give_back(it, size));
                }
                arena.bytes()
            };
            lengths.into_iter().map(step).max().unwrap()
        };
        let (state, longest) = (&mut 0, most_bytes(vec![256; 3]));
        assert!(most_bytes((0..200).map(|_| 1 + draw(state, 256)).collect()) * 10 <= longest * 12);
    }
}
