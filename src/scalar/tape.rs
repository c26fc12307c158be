//! The storage of reverse mode: a list of ops, each with two slopes and the positions of its two operands.
//!
//! A number on a tape has an *id*: the tape's base plus its position. No id is ever given out twice, so one comparison
//! both finds the position and proves that the number belongs to the tape.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::mem::{self, MaybeUninit};
use std::num::NonZeroU64;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::Real;
use super::active::HOW_TO_NEST;

/// A tape grows by so many nodes at a time. It never copies them, and wastes little.
const CHUNK: usize = 4096;
/// A thread keeps this much memory for its next tape of the same type.
const KEPT_BYTES: usize = 512 << 20;
/// Positions are below this, which stands for the second operand of an op that has only one.
const ABSENT: u32 = u32::MAX;
/// Tapes that are nested up to this deep each have a cursor at hand. Deeper ones take turns.
const LEVELS: usize = 4;

thread_local! {
    /// The newest tape of each level.
    static CURSORS: [Cursor; LEVELS] = const { [const { Cursor::new() }; LEVELS] };
    /// Those that a newer tape of their level has displaced.
    static DISPLACED: RefCell<Vec<Cursor>> = const { RefCell::new(Vec::new()) };
    /// The `Storage` of tapes that have ended.
    static SPARE: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

struct Node<T> {
    slopes: [T; 2],
    operands: [u32; 2],
}

/// Where a tape writes next. Its type is known only to the numbers whose ids it owns.
struct Cursor {
    base: Cell<u64>,
    /// The inputs and nodes so far.
    len: Cell<u64>,
    /// The length at which the current chunk is full.
    limit: Cell<u64>,
    /// Where the node of position 0 would be, if the current chunk reached back so far.
    origin: Cell<*mut ()>,
    storage: Cell<*mut ()>,
}

impl Cursor {
    const fn new() -> Self {
        let (base, len, limit) = (Cell::new(0), Cell::new(0), Cell::new(0));
        Self { base, len, limit, origin: Cell::new(ptr::null_mut()), storage: Cell::new(ptr::null_mut()) }
    }

    fn replace(&self, other: Self) -> Self {
        self.base.swap(&other.base);
        self.len.swap(&other.len);
        self.limit.swap(&other.limit);
        self.origin.swap(&other.origin);
        self.storage.swap(&other.storage);
        other
    }

    #[inline(always)]
    fn position(&self, id: NonZeroU64) -> Option<u32> {
        let position = id.get().wrapping_sub(self.base.get());
        (position < self.len.get()).then_some(position as u32)
    }

    /// Adds a node, if this tape owns its operands and the current chunk has room.
    #[inline(always)]
    fn push<T>(&self, first: Term<T>, second: Term<T>, has_second: bool) -> Option<Id<T>> {
        let operands = [self.position(first.0.0)?, if has_second { self.position(second.0.0)? } else { ABSENT }];
        let (base, len) = (self.base.get(), self.len.get());
        if len >= self.limit.get() {
            return None;
        }
        let place = self.origin.get().cast::<Node<T>>().wrapping_add(len as usize);
        // SAFETY: a tape that owns an `Id<T>` holds `Node<T>`s, and below the limit the place is in its current chunk.
        unsafe { place.write(Node { slopes: [first.1, second.1], operands }) };
        self.len.set(len + 1);
        // SAFETY: no base is 0, and a block of ids ends before the sum could wrap.
        Some(Id::new(unsafe { NonZeroU64::new_unchecked(base + len) }))
    }

    /// Moves on to the next chunk if the current one is full.
    fn make_room<T>(&self, owned: Id<T>) {
        let len = self.len.get();
        assert!(self.position(owned.0).is_some());
        if len < self.limit.get() {
            return;
        }
        assert!(len + CHUNK as u64 <= ABSENT.into(), "a tape of scalars is full: it holds about 2³² ops");
        // SAFETY: a tape that owns an `Id<T>` is recording into a `Storage<T>`, which nothing else borrows meanwhile.
        let storage = unsafe { &mut *self.storage.get().cast::<Storage<T>>() };
        let index = (len as usize - storage.inputs) / CHUNK;
        if index == storage.chunks.len() {
            storage.chunks.push(Vec::new());
            storage.chunks[index].resize_with(CHUNK, MaybeUninit::uninit);
        }
        self.origin.set(storage.chunks[index].as_mut_ptr().wrapping_sub(len as usize).cast());
        self.limit.set(len + CHUNK as u64);
    }
}

/// The id of a number on a tape of `T`s.
pub(super) struct Id<T>(NonZeroU64, std::marker::PhantomData<T>);

/// An operand and its slope.
type Term<T> = (Id<T>, T);

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> Id<T> {
    #[inline(always)]
    fn new(id: NonZeroU64) -> Self {
        Self(id, std::marker::PhantomData)
    }
}

#[inline(always)]
fn with_cursor<T: Real, R>(body: impl FnOnce(&Cursor) -> R) -> R {
    // The closure is this small so that `with` is always inlined.
    let cursors = CURSORS.with(ptr::from_ref);
    // SAFETY: a thread-local with no destructor lasts as long as its thread.
    body(unsafe { &(*cursors)[T::TAPES % LEVELS] })
}

impl<T: Real> Id<T> {
    /// Panics unless its tape is recording on this thread.
    #[inline(always)]
    pub(super) fn check(self) {
        if with_cursor::<T, _>(|cursor| cursor.position(self.0)).is_none() {
            self.with_owner(|_| ());
        }
    }

    /// Records an op of one operand.
    #[inline(always)]
    pub(super) fn unary(self, slope: T) -> Self {
        let term = (self, slope);
        let pushed = with_cursor::<T, _>(
            #[inline(always)]
            |cursor| cursor.push(term, term, false),
        );
        pushed.unwrap_or_else(|| self.record_slowly(slope, None, slope))
    }

    /// Records an op of two operands.
    #[inline(always)]
    pub(super) fn binary(self, slope: T, other: Self, other_slope: T) -> Self {
        let pushed = with_cursor::<T, _>(
            #[inline(always)]
            |cursor| cursor.push((self, slope), (other, other_slope), true),
        );
        pushed.unwrap_or_else(|| self.record_slowly(slope, Some(other), other_slope))
    }

    #[cold]
    #[inline(never)]
    fn record_slowly(self, slope: T, other: Option<Self>, other_slope: T) -> Self {
        let pushed = self.with_owner(|cursor| {
            cursor.make_room(self);
            cursor.push((self, slope), (other.unwrap_or(self), other_slope), other.is_some())
        });
        pushed.unwrap_or_else(|| {
            other.inspect(|other| other.check());
            panic!("an op has `Reverse` scalars of two different tapes. {HOW_TO_NEST}")
        })
    }

    #[cold]
    #[inline(never)]
    fn with_owner<R>(self, body: impl FnOnce(&Cursor) -> R) -> R {
        with_cursor::<T, _>(|newest| {
            if newest.position(self.0).is_some() {
                return body(newest);
            }
            let found = DISPLACED.with_borrow(|all| all.iter().find(|it| it.position(self.0).is_some()).map(body));
            found.unwrap_or_else(|| {
                panic!(
                    "a `Reverse` scalar is used after its tape has ended, or on another thread than its tape's. To keep \
                     or send a number, take its `value()`"
                )
            })
        })
    }
}

/// What one tape hands on to the next.
struct Storage<T> {
    chunks: Vec<Vec<MaybeUninit<Node<T>>>>,
    /// They have the first positions, and no nodes.
    inputs: usize,
    /// Between sweeps, all are [`unreached`].
    adjoints: Vec<T>,
    /// Ids that no number has had.
    free_ids: std::ops::Range<u64>,
}

impl<T: Real> Storage<T> {
    fn take() -> Box<Self> {
        let spare = SPARE.try_with(|spare| {
            let spare = &mut *spare.borrow_mut();
            spare.remove(spare.iter().rposition(|it| it.is::<Self>())?).downcast().ok()
        });
        let new = || Box::new(Self { chunks: Vec::new(), inputs: 0, adjoints: Vec::new(), free_ids: 0..0 });
        let mut storage = spare.ok().flatten().unwrap_or_else(new);
        if storage.free_ids.end - storage.free_ids.start < ABSENT.into() {
            static NEXT_BLOCK: AtomicU32 = AtomicU32::new(1);
            let block = NEXT_BLOCK.fetch_update(Relaxed, Relaxed, |block| (block < 1 << 30).then_some(block + 1));
            let start = u64::from(block.expect("the ids of scalars have run out")) << 33;
            storage.free_ids = start..start + (1 << 33);
        }
        storage
    }

    fn give_back(mut self: Box<Self>) {
        let most = KEPT_BYTES / (size_of::<Node<T>>() + size_of::<T>());
        self.chunks.truncate(most / CHUNK);
        self.adjoints.truncate(most);
        self.adjoints.shrink_to(most);
        // A thread that is ending has no use for it.
        let _ = SPARE.try_with(|spare| spare.borrow_mut().push(self));
    }
}

/// The adjoint of a number that does not lead to the output. Its slopes are skipped, since one may be infinite. An
/// adjoint that merely came to zero is +0, so that, as for tensors, zero times infinity shows as NaN.
#[inline(always)]
fn unreached<T: Real>() -> T {
    T::of(-0.0)
}

#[inline(always)]
fn accumulate<T: Real>(adjoint: &mut T, term: T) {
    // Adding +0 turns -0 into +0, and from then on no sum is -0.
    *adjoint = (*adjoint + 0.0) + term;
}

/// A tape. It records for the length of [`Tape::record`], and can then be swept any number of times.
pub(super) struct Tape<T: Real> {
    /// From a `Box`. While the tape records, its cursor has this pointer too.
    storage: NonNull<Storage<T>>,
    base: u64,
    len: usize,
}

impl<T: Real> Tape<T> {
    /// Runs `body` on the ids of so many inputs, and records what is done with them.
    #[inline]
    pub(super) fn record<R>(inputs: usize, body: impl FnOnce(&dyn Fn(usize) -> Id<T>) -> R) -> (Self, R) {
        struct Recording<'a, T: Real>(&'a mut Tape<T>, bool);

        impl<T: Real> Drop for Recording<'_, T> {
            fn drop(&mut self) {
                let previous = if self.1 { DISPLACED.with_borrow_mut(Vec::pop) } else { None };
                let ours = with_cursor::<T, _>(|cursor| cursor.replace(previous.unwrap_or(Cursor::new())));
                self.0.len = ours.len.get() as usize;
            }
        }

        let mut tape = Self::new(inputs);
        let (base, displaces) = (tape.base, tape.start());
        let recording = Recording(&mut tape, displaces);
        let result = body(&|input| {
            assert!(input < inputs);
            Id::new(NonZeroU64::new(base + input as u64).expect("no base is 0"))
        });
        drop(recording);
        (tape, result)
    }

    fn new(inputs: usize) -> Self {
        assert!(inputs < ABSENT as usize, "a tape of scalars holds about 2³² numbers, but is given {inputs}");
        let mut storage = Storage::take();
        storage.inputs = inputs;
        Self { base: storage.free_ids.start, len: inputs, storage: NonNull::from(Box::leak(storage)) }
    }

    /// Makes this the newest tape of its level, and says whether it displaced another.
    fn start(&self) -> bool {
        let ours = Cursor::new();
        ours.base.set(self.base);
        ours.len.set(self.len as u64);
        ours.storage.set(self.storage.as_ptr().cast());
        let previous = with_cursor::<T, _>(|cursor| cursor.replace(ours));
        let displaces = !previous.storage.get().is_null();
        if displaces {
            DISPLACED.with_borrow_mut(|all| all.push(previous));
        }
        displaces
    }

    /// Appends to `gradient` the adjoint of each input, given those of some outputs.
    pub(super) fn sweep(&mut self, seeds: impl Iterator<Item = Term<T>>, gradient: &mut Vec<T>) {
        // SAFETY: the recording has ended, so the cursor no longer has the pointer.
        let storage = unsafe { self.storage.as_mut() };
        // After a panic on the way, the next sweep must not find them half done.
        let mut adjoints = mem::take(&mut storage.adjoints);
        if adjoints.len() < self.len {
            drop(adjoints);
            adjoints = vec![unreached(); self.len];
        }
        let mut end = storage.inputs;
        for (id, seed) in seeds {
            let position = id.0.get().wrapping_sub(self.base);
            assert!(
                position < self.len as u64,
                "the closure returns a `Reverse` scalar of another tape. {HOW_TO_NEST}"
            );
            accumulate(&mut adjoints[position as usize], seed);
            end = end.max(position as usize + 1);
        }
        storage.propagate(&mut adjoints[..end]);
        gradient.extend(adjoints[..storage.inputs].iter_mut().map(|adjoint| mem::replace(adjoint, unreached()) + 0.0));
        storage.adjoints = adjoints;
    }
}

impl<T: Real> Storage<T> {
    /// Passes the adjoints of the first positions back to the inputs. All those positions must have been recorded.
    fn propagate(&self, adjoints: &mut [T]) {
        let mut position = adjoints.len();
        while position > self.inputs {
            let last = position - self.inputs - 1;
            for node in self.chunks[last / CHUNK][..=last % CHUNK].iter().rev() {
                position -= 1;
                let adjoint = mem::replace(&mut adjoints[position], unreached());
                if adjoint.value().to_bits() == unreached::<f64>().to_bits() {
                    continue;
                }
                // SAFETY: `push` has written every node up to the tape's length.
                let Node { slopes, operands } = unsafe { node.assume_init_ref() };
                accumulate(&mut adjoints[operands[0] as usize], adjoint * slopes[0]);
                // `ABSENT` is past the end.
                if let Some(second) = adjoints.get_mut(operands[1] as usize) {
                    accumulate(second, adjoint * slopes[1]);
                }
            }
        }
    }
}

impl<T: Real> Drop for Tape<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a `Box`, and the cursor no longer has it.
        let mut storage = unsafe { Box::from_raw(self.storage.as_ptr()) };
        storage.free_ids.start += self.len as u64;
        storage.give_back();
    }
}
