//! Shares a kernel's work between the calling thread and a pool of workers.
//!
//! The caller offers its job to each worker and starts on it at once. When no task is left it takes back the offers
//! that nobody accepted, so it never waits for a worker that is asleep or has no core. The pool serves one job at a
//! time, and any other runs inline, so a thread never runs somebody else's job while it waits.
//!
//! How work is cut depends only on its size and on [`thread_count`], never on timing, so results are repeatable.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

const MOST_THREADS: usize = 1024;
/// Several pieces for each thread let the others make up for one that starts late.
const PIECES_PER_THREAD: usize = 4;
/// How long a waiting thread keeps its core to itself, before it lets any other thread have it.
const SPIN: Duration = Duration::from_micros(50);
/// How long a worker stays awake without work. It bridges the serial gaps in a training step.
const STAY_AWAKE: Duration = Duration::from_millis(1);

/// Zero until it is first read or set.
static PROCESS_COUNT: AtomicUsize = AtomicUsize::new(0);
static WORKERS: Mutex<Vec<(Arc<Mailbox>, Thread)>> = Mutex::new(Vec::new());

thread_local! {
    /// Zero outside `with_thread_count`.
    static SCOPED_COUNT: Cell<usize> = const { Cell::new(0) };
}

/// How many threads an op started on this thread may use, itself included.
///
/// The first that applies: [`with_thread_count`], [`set_thread_count`], the environment variable `GRADTAPE_THREADS`,
/// the cores that the process may use under its affinity mask and cgroup limits.
///
/// # Panics
/// If it falls to `GRADTAPE_THREADS`, and that is not a number from 1 to 1024.
pub fn thread_count() -> usize {
    match (SCOPED_COUNT.get(), PROCESS_COUNT.load(Relaxed)) {
        (0, 0) => {
            let count = default_count();
            PROCESS_COUNT.compare_exchange(0, count, Relaxed, Relaxed).err().unwrap_or(count)
        }
        (0, count) | (count, _) => count,
    }
}

/// Sets how many threads each op may use, for the whole process.
///
/// # Panics
/// If `count` is not from 1 to 1024.
#[track_caller]
pub fn set_thread_count(count: usize) {
    PROCESS_COUNT.store(checked(count), Relaxed);
}

/// Runs `body`, in which each op started on this thread may use `count` threads.
///
/// ```
/// assert_eq!(gradtape::with_thread_count(1, gradtape::thread_count), 1);
/// ```
///
/// # Panics
/// If `count` is not from 1 to 1024.
#[track_caller]
pub fn with_thread_count<R>(count: usize, body: impl FnOnce() -> R) -> R {
    struct Restore(usize);
    impl Drop for Restore {
        fn drop(&mut self) {
            SCOPED_COUNT.set(self.0);
        }
    }
    let _restore = Restore(SCOPED_COUNT.replace(checked(count)));
    body()
}

#[track_caller]
fn checked(count: usize) -> usize {
    assert!((1..=MOST_THREADS).contains(&count), "a thread count must be from 1 to {MOST_THREADS}, but is {count}");
    count
}

#[cold]
fn default_count() -> usize {
    let setting = std::env::var_os("GRADTAPE_THREADS").unwrap_or_default();
    match setting.to_string_lossy().trim() {
        "" => thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_THREADS)),
        text => match text.parse() {
            Ok(count @ 1..=MOST_THREADS) => count,
            _ => panic!("GRADTAPE_THREADS must be a number from 1 to {MOST_THREADS}, but is {text:?}"),
        },
    }
}

/// Calls `task` once with each of `0..tasks`.
///
/// Each thread starts on its own run of indices, the same from call to call, so that it finds its data in its cache.
pub(crate) fn parallel_for(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    if tasks > 1
        && let count @ 2.. = thread_count()
        && let Ok(mut workers) = WORKERS.try_lock()
    {
        let helpers = count.min(tasks) - 1;
        while workers.len() < helpers
            && let Some(worker) = spawn(workers.len() + 1)
        {
            workers.push(worker);
        }
        let job = Job::new(tasks, task, count);
        job.run_with(&workers[..helpers.min(workers.len())]);
        drop(workers);
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
    } else {
        (0..tasks).for_each(task);
    }
}

/// Cuts `0..len` into ranges of at least `min_len`, if it is that long, and calls `task` with each. None is empty.
pub(crate) fn parallel_ranges(len: usize, min_len: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    match piece_count(len, min_len) {
        0 => {}
        1 => task(0..len),
        pieces => parallel_for(pieces, &|index| task(piece(len, pieces, index))),
    }
}

/// Cuts `out` into chunks of at least `min_units` units, each of `unit` elements, and calls `task` with the index of
/// each chunk's first unit and the chunk. The last unit may be short.
pub(crate) fn parallel_chunks<T: Send>(
    out: &mut [T],
    unit: usize,
    min_units: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    let (len, out) = (out.len(), SharedMut::new(out));
    parallel_ranges(len.div_ceil(unit.max(1)), min_units, &|units| {
        // SAFETY: the ranges of units are disjoint.
        task(units.start, unsafe { out.slice(units.start * unit..len.min(units.end * unit)) });
    });
}

/// How many ranges `parallel_ranges` makes: a multiple of the thread count where there is enough work.
pub(crate) fn piece_count(len: usize, min_len: usize) -> usize {
    if len / 2 < min_len.max(1) {
        return len.min(1);
    }
    match (len / min_len.max(1), thread_count()) {
        (_, 1) => 1,
        (most, threads) if most < threads => most,
        (most, threads) => threads * (most / threads).min(PIECES_PER_THREAD),
    }
}

/// The `index`th of `pieces` nearly equal parts of `0..len`.
pub(crate) fn piece(len: usize, pieces: usize, index: usize) -> Range<usize> {
    let start = |index: usize| len / pieces * index + len % pieces * index / pieces;
    start(index)..start(index + 1)
}

/// A mutable slice that tasks share, each writing to a part of its own.
#[derive(Clone, Copy)]
pub(crate) struct SharedMut<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only ever hands each element to one thread at a time, as sending a `&mut [T]` would.
unsafe impl<T: Send> Send for SharedMut<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for SharedMut<'_, T> {}

impl<'a, T> SharedMut<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.start
    }

    /// # Safety
    /// Nothing else may touch these elements while the result lives. The bounds are checked.
    #[inline(always)]
    pub(crate) unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr().add(range.start), range.len()) }
    }
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    /// One for each thread that takes part.
    shares: SmallVec<[WorkerShare; 8]>,
    /// The caller's, which nested kernels must see whichever thread runs them.
    thread_count: usize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// The tasks that a thread does before it helps the others. Each has a cache line to itself.
#[repr(align(64))]
struct WorkerShare {
    next: AtomicUsize,
    end: usize,
}

impl<'a> Job<'a> {
    fn new(tasks: usize, task: &'a (dyn Fn(usize) + Sync), thread_count: usize) -> Self {
        let threads = thread_count.min(tasks);
        let shares = (0..threads).map(|seat| piece(tasks, threads, seat));
        let shares = shares.map(|tasks| WorkerShare { next: tasks.start.into(), end: tasks.end }).collect();
        Self { task, shares, thread_count, panic: Mutex::new(None) }
    }

    /// Returns once every task is done and no worker refers to the job. It does not unwind.
    fn run_with(&self, workers: &[(Arc<Mailbox>, Thread)]) {
        let offer = ptr::from_ref(self).cast_mut().cast();
        for (mailbox, thread) in workers {
            mailbox.job.store(offer, SeqCst);
            if mailbox.asleep.load(SeqCst) && mailbox.asleep.swap(false, SeqCst) {
                thread.unpark();
            }
        }
        self.work(0);
        for (mailbox, _) in workers {
            if mailbox.job.compare_exchange(offer, EMPTY, Acquire, Acquire) == Err(ACCEPTED) {
                wait_until(Duration::MAX, || mailbox.job.load(Acquire) == EMPTY);
            }
        }
    }

    fn work(&self, seat: usize) {
        let (before, after) = self.shares.split_at(seat);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            for WorkerShare { next, end } in after.iter().chain(before) {
                while next.load(Relaxed) < *end
                    && let index = next.fetch_add(1, Relaxed)
                    && index < *end
                {
                    (self.task)(index);
                }
            }
        }));
        if let Err(payload) = outcome {
            self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
        }
    }
}

const EMPTY: *mut () = ptr::null_mut();
const ACCEPTED: *mut () = ptr::dangling_mut();

#[derive(Default)]
#[repr(align(64))]
struct Mailbox {
    /// `EMPTY`, a `Job` on offer, or `ACCEPTED` while the worker is on it.
    job: AtomicPtr<()>,
    asleep: AtomicBool,
}

/// `None` if the system has no more threads to give. The others then do this one's share.
fn spawn(seat: usize) -> Option<(Arc<Mailbox>, Thread)> {
    let mailbox = Arc::new(Mailbox::default());
    let theirs = Arc::clone(&mailbox);
    let handle = thread::Builder::new().name(format!("gradtape-{seat}")).spawn(move || serve(&theirs, seat)).ok()?;
    Some((mailbox, handle.thread().clone()))
}

fn serve(mailbox: &Mailbox, seat: usize) {
    loop {
        if !wait_until(STAY_AWAKE, || mailbox.job.load(Relaxed) != EMPTY) {
            // The caller stores its job and then reads this flag, so one of the two sees the other.
            mailbox.asleep.store(true, SeqCst);
            if mailbox.job.load(SeqCst) == EMPTY {
                thread::park();
            }
            mailbox.asleep.store(false, SeqCst);
        }
        let offer = mailbox.job.load(Relaxed);
        if offer != EMPTY
            && let Ok(job) = mailbox.job.compare_exchange(offer, ACCEPTED, Acquire, Relaxed)
        {
            // SAFETY: `run_with` keeps the job alive until the mailbox is empty again.
            let job = unsafe { &*job.cast::<Job>() };
            SCOPED_COUNT.set(job.thread_count);
            job.work(seat);
            mailbox.job.store(EMPTY, Release);
        }
    }
}

/// Polls `ready` for at most `limit`, and says whether it came true.
fn wait_until(limit: Duration, ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..32 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > limit => return false,
            waited if waited > SPIN => thread::yield_now(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges_of(len: usize, min_len: usize) -> Vec<Range<usize>> {
        let ranges = Mutex::new(Vec::new());
        parallel_ranges(len, min_len, &|range| ranges.lock().unwrap().push(range));
        let mut ranges = ranges.into_inner().unwrap();
        ranges.sort_by_key(|range| range.start);
        ranges
    }

    /// Runs `task` on a worker, trying again while other tests hold the pool.
    fn on_a_worker(task: &(dyn Fn() + Sync)) {
        let (caller, reached, start) = (thread::current().id(), AtomicBool::new(false), Instant::now());
        while !reached.load(SeqCst) {
            assert!(start.elapsed().as_secs() < 600, "no worker took a task");
            parallel_for(2, &|_| {
                if thread::current().id() == caller {
                    wait_until(Duration::from_millis(20), || reached.load(SeqCst));
                } else {
                    reached.store(true, SeqCst);
                    task();
                }
            });
        }
    }

    #[test]
    fn ranges_cover_everything_once_and_are_long_enough() {
        for threads in [1, 2, 3, 9] {
            for (len, min_len) in [(0, 0), (1, 5), (9, 5), (10, 5), (7, 0), (1000, 1), (1001, 77)] {
                let ranges = with_thread_count(threads, || ranges_of(len, min_len));
                assert!(ranges.iter().cloned().flatten().eq(0..len));
                assert!(ranges.iter().all(|range| range.len() >= min_len.min(len).max(1)));
            }
        }
    }

    #[test]
    fn callers_on_many_threads_each_get_their_own_chunks() {
        let fill = |_| {
            let mut out = [0; 100];
            parallel_chunks(&mut out, 3, 2, |first, chunk| (first * 3..).zip(chunk).for_each(|(i, x)| *x += i));
            assert!(out.into_iter().eq(0..100));
        };
        thread::scope(|scope| {
            for threads in 2..5 {
                scope.spawn(move || with_thread_count(threads, || (0..500).for_each(fill)));
            }
        });
    }

    #[test]
    fn nested_work_is_cut_as_the_caller_would_cut_it() {
        with_thread_count(3, || {
            let expected = ranges_of(100, 1);
            on_a_worker(&|| assert_eq!(ranges_of(100, 1), expected));
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_worker_lives_on() {
        for _ in 0..2 {
            let payload = panic::catch_unwind(|| with_thread_count(2, || on_a_worker(&|| panic!("in a task"))));
            assert_eq!(payload.unwrap_err().downcast_ref(), Some(&"in a task"));
            assert_eq!(SCOPED_COUNT.get(), 0);
            thread::sleep(STAY_AWAKE * 3);
        }
    }

    #[test]
    #[should_panic(expected = "must be from 1 to 1024, but is 0")]
    fn zero_threads_are_refused() {
        with_thread_count(0, || ());
    }
}
