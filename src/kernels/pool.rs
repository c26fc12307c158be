//! Recycles memory, because the page faults of a fresh allocation cost more than most kernels.
//!
//! Small blocks return to a cache on the thread that drops them, which takes no lock. Large ones return to one cache
//! for the process, as do those that a thread's cache has no room for. Both are bounded.

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;

use crate::error::{Result, error};

/// A cache line, and the widest vector.
const ALIGNMENT: usize = 64;
const LARGEST_SMALL_BLOCK: usize = 128 << 10;
const THREAD_CACHE_BYTES: usize = 32 << 20;
const SHARED_CACHE_BYTES: usize = 1 << 30;

thread_local! {
    static THREAD_CACHE: RefCell<Cache> = const { RefCell::new(Cache::new(THREAD_CACHE_BYTES)) };
}
static SHARED_CACHE: Mutex<Cache> = Mutex::new(Cache::new(SHARED_CACHE_BYTES));

/// Aligned memory whose bytes are initialised but arbitrary. It returns to the pool when dropped.
pub(crate) struct Block(Option<Allocation>);

#[cfg(feature = "testing")]
thread_local! {
    /// The bytes in all the blocks that this thread has asked for.
    pub(crate) static REQUESTED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

impl Block {
    /// A block of at least `bytes`, or `None` if the system has no room for it.
    #[inline]
    pub(crate) fn new(bytes: usize) -> Option<Self> {
        #[cfg(feature = "testing")]
        REQUESTED.set(REQUESTED.get().wrapping_add(bytes));
        let size = rounded_up(bytes)?;
        let cached = THREAD_CACHE.try_with(|cache| cache.borrow_mut().take(size)).ok().flatten();
        cached.or_else(|| shared_or_new(size)).map(|allocation| Self(Some(allocation)))
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.0.as_ref().map_or(std::ptr::null_mut(), |allocation| allocation.start.as_ptr())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        match self.0.take() {
            // While the thread shuts down its cache may be gone, and the block is freed.
            Some(small) if small.size <= LARGEST_SMALL_BLOCK => {
                let _ = THREAD_CACHE.try_with(|cache| cache.borrow_mut().put(small, share));
            }
            large => large.into_iter().for_each(share),
        }
    }
}

/// Checks that a list of `count` things, each of about `bytes`, could be made. A `Vec` that cannot grow aborts the
/// process, and a shape may count far more than memory holds, since a broadcast or an empty tensor takes none.
pub(crate) fn ensure_room(count: usize, bytes: usize, things: &str) -> Result<()> {
    // Hidden from the optimiser, which may assume that an unused allocation succeeds.
    let fits = |total| total <= THREAD_CACHE_BYTES || std::hint::black_box(Allocation::new(total)).is_some();
    match count.checked_mul(bytes).is_some_and(fits) {
        true => Ok(()),
        false => Err(error!(ResourceExhausted, "cannot allocate room for {count} {things}")),
    }
}

/// A kernel's working space: a pooled slice with arbitrary contents.
pub(crate) struct Scratch<T> {
    block: Block,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Scratch<T> {
    pub(crate) fn new(len: usize) -> Self {
        let block = len.checked_mul(size_of::<T>()).and_then(Block::new);
        let block = block.unwrap_or_else(|| panic!("cannot allocate {} bytes", len as u128 * size_of::<T>() as u128));
        Self { block, len, element: PhantomData }
    }

    pub(crate) fn zeroed(len: usize) -> Self {
        let mut scratch = Self::new(len);
        scratch.fill(T::zeroed());
        scratch
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block holds `len` aligned, initialised elements, and any bytes are a valid `Pod`.
        unsafe { std::slice::from_raw_parts(self.block.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the block is ours alone.
        unsafe { std::slice::from_raw_parts_mut(self.block.as_ptr().cast(), self.len) }
    }
}

fn shared_or_new(size: usize) -> Option<Allocation> {
    let cached = SHARED_CACHE.lock().unwrap_or_else(PoisonError::into_inner).take(size);
    cached.or_else(|| Allocation::new(size))
}

fn share(allocation: Allocation) {
    SHARED_CACHE.lock().unwrap_or_else(PoisonError::into_inner).put(allocation, drop);
}

/// There are four sizes to each power of two, so that nearby requests share blocks.
#[inline]
fn rounded_up(bytes: usize) -> Option<usize> {
    let bytes = bytes.max(ALIGNMENT);
    let spare = (1 << (bytes.ilog2() - 2)) - 1;
    Some(bytes.checked_add(spare)? & !spare)
}

#[inline]
fn size_class(size: usize) -> usize {
    let octave = size.ilog2() as usize;
    4 * octave + (size >> (octave - 2) & 3)
}

struct Cache {
    /// Free blocks by size class, oldest first, each with the time at which it came back.
    classes: Vec<VecDeque<(u64, Allocation)>>,
    clock: u64,
    bytes: usize,
    limit: usize,
}

impl Cache {
    const fn new(limit: usize) -> Self {
        Self { classes: Vec::new(), clock: 0, bytes: 0, limit }
    }

    /// The newest block is the likeliest to be in the CPU's caches.
    #[inline]
    fn take(&mut self, size: usize) -> Option<Allocation> {
        let (_, allocation) = self.classes.get_mut(size_class(size))?.pop_back()?;
        self.bytes -= size;
        Some(allocation)
    }

    /// Whatever then exceeds the limit, oldest first, goes to `evict`.
    #[inline]
    fn put(&mut self, allocation: Allocation, evict: fn(Allocation)) {
        if allocation.size > self.limit {
            return evict(allocation);
        }
        let class = size_class(allocation.size);
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, VecDeque::new);
        }
        self.clock += 1;
        self.bytes += allocation.size;
        self.classes[class].push_back((self.clock, allocation));
        while self.bytes > self.limit {
            let oldest = self.classes.iter_mut().min_by_key(|class| class.front().map_or(u64::MAX, |(time, _)| *time));
            let (_, oldest) = oldest.and_then(VecDeque::pop_front).expect("the bytes are those of blocks");
            self.bytes -= oldest.size;
            evict(oldest);
        }
    }
}

/// Two words, so that it travels in registers. The byte before `start` says how far back the allocator's pointer is.
struct Allocation {
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: an allocation is plain memory with one owner, like a `Box<[u8]>`.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Aligning by hand lets the allocator hand out untouched zero pages, where it would otherwise write every byte.
    fn layout(size: usize) -> Option<Layout> {
        Layout::array::<u8>(size.checked_add(ALIGNMENT)?).ok()
    }

    fn new(size: usize) -> Option<Self> {
        // SAFETY: the layout is not empty.
        let base = NonNull::new(unsafe { alloc::alloc_zeroed(Self::layout(size)?) })?;
        #[cfg(target_os = "linux")]
        ask_for_huge_pages(base, size);
        let padding = ALIGNMENT - base.addr().get() % ALIGNMENT;
        // SAFETY: the layout has `ALIGNMENT` bytes to spare, and the padding is at least one of them.
        unsafe {
            base.add(padding - 1).write(padding as u8);
            Some(Self { start: base.add(padding), size })
        }
    }
}

/// Streaming through many small pages misses the TLB on each. Many systems give huge ones only to those who ask.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(start: NonNull<u8>, size: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.addr().get().wrapping_neg() % HUGE_PAGE;
    if let len @ 1.. = size.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE {
        // SAFETY: the range is within the allocation, and the advice changes no contents. It may be refused.
        unsafe { libc::madvise(start.as_ptr().add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(layout) = Self::layout(self.size) {
            // SAFETY: these are the pointer and layout of `new`.
            unsafe { alloc::dealloc(self.start.as_ptr().sub(self.start.sub(1).read().into()), layout) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_block_is_reused() {
        let first = Block::new(5000).unwrap().as_ptr();
        assert_eq!(Block::new(4999).unwrap().as_ptr(), first);
        assert_eq!(first.addr() % ALIGNMENT, 0);
    }

    #[test]
    fn a_full_cache_gives_up_its_oldest_blocks() {
        let mut cache = Cache::new(1000);
        for size in [256, 512, 320] {
            cache.put(Allocation::new(size).unwrap(), drop);
        }
        assert_eq!(cache.bytes, 832);
        assert!(cache.take(256).is_none() && cache.take(512).is_some() && cache.take(320).is_some());
    }

    #[test]
    fn what_a_thread_cannot_keep_is_kept_for_the_process() {
        // No other test asks for this size.
        let (size, count) = (112 << 10, THREAD_CACHE_BYTES / (112 << 10) + 2);
        let blocks = || Vec::from_iter((0..count).map(|_| Block::new(size).unwrap()));
        // SAFETY: each block has this many bytes.
        blocks().iter().for_each(|block| unsafe { block.as_ptr().add(size - 1).write(7) });
        // SAFETY: as above.
        assert!(blocks().iter().all(|block| unsafe { block.as_ptr().add(size - 1).read() } == 7));
    }

    #[test]
    fn an_impossible_size_is_refused() {
        assert!(Block::new(usize::MAX).is_none() && Block::new(1 << 60).is_none());
    }
}
