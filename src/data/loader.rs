//! Batches, shuffled by a seed and read ahead.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use super::Dataset;
use super::dataset::shuffled;
use crate::error::OrPanic;
use crate::kernels::pool::ensure_room;
use crate::platform::IS_PROCESS;
use crate::{Fallible, Result, Rng, Tensor, no_grad, with_thread_count};

type Transform<const N: usize> = Arc<dyn Fn([Tensor; N], &Rng) -> Result<[Tensor; N]> + Send + Sync>;

/// Cuts a [`Dataset`] into batches.
///
/// A batch depends only on the seed, the epoch and its number, so a run can resume anywhere without reading what came
/// before. See the [module](super) for an example.
#[derive(Clone)]
#[must_use]
pub struct Loader<const N: usize> {
    dataset: Arc<dyn Dataset<N>>,
    batch_size: usize,
    seed: Option<u64>,
    drop_last: bool,
    prefetch: usize,
    threads: usize,
    transforms: Vec<Transform<N>>,
}

impl<const N: usize> Loader<N> {
    /// Batches of `batch_size` examples, in the dataset's order. The last may be smaller.
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn new(dataset: impl Dataset<N> + 'static, batch_size: usize) -> Self {
        assert!(batch_size > 0, "the batch size must be at least 1");
        let dataset = Arc::new(dataset);
        Self { dataset, batch_size, seed: None, drop_last: false, prefetch: 2, threads: 1, transforms: vec![] }
    }

    /// Gives each epoch an order of its own, which follows from `seed`.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Whether to leave out a last batch that is not full.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// How many batches another thread keeps ready: 2 by default. With 0, and on WebAssembly, each is read when it is asked
    /// for.
    pub fn prefetch(self, batches: usize) -> Self {
        Self { prefetch: batches, ..self }
    }

    /// How many threads read ahead: 1 by default. The batches and their order are the same with any number. Each thread
    /// keeps its share of the [`prefetch`](Self::prefetch) ready, and at least one batch.
    ///
    /// # Panics
    /// If it is 0.
    #[track_caller]
    pub fn threads(self, threads: usize) -> Self {
        assert!(threads > 0, "a loader needs at least one thread; to read on the caller's, set `prefetch(0)`");
        Self { threads, ..self }
    }

    /// Passes each batch through `transform` as it is read, to scale or augment it. Calls add up.
    ///
    /// The generator is the batch's own, so random changes are the same in a resumed run.
    pub fn map<R: Fallible<[Tensor; N]>>(
        mut self,
        transform: impl Fn([Tensor; N], &Rng) -> R + Send + Sync + 'static,
    ) -> Self {
        self.transforms.push(Arc::new(move |batch, rng| transform(batch, rng).into_result()));
        self
    }

    /// How many batches an epoch has.
    pub fn len(&self) -> usize {
        if self.drop_last { self.dataset.len() / self.batch_size } else { self.dataset.len().div_ceil(self.batch_size) }
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The batches of an epoch.
    #[track_caller]
    pub fn epoch(&self, epoch: usize) -> Batches<N> {
        self.epoch_from(epoch, 0)
    }

    /// The batches of an epoch, from number `first` on. The earlier ones are not read.
    ///
    /// # Panics
    /// If memory cannot hold a number for each example.
    #[track_caller]
    pub fn epoch_from(&self, epoch: usize, first: usize) -> Batches<N> {
        let count = self.dataset.len();
        ensure_room(count, size_of::<usize>(), "examples in the order of an epoch").or_panic();
        let order = if self.seed.is_some() { shuffled(count, &self.rng(epoch, 0)) } else { (0..count).collect() };
        let (order, remaining) = (Arc::new(order), first.min(self.len())..self.len());
        let every = |stride: usize, offset: usize| {
            let (loader, order) = (self.clone(), Arc::clone(&order));
            remaining.clone().skip(offset).step_by(stride).map(move |number| loader.read(&order, epoch, number))
        };
        if self.prefetch == 0 || !IS_PROCESS {
            return Batches { source: Source::Here(Box::new(every(1, 0))), remaining };
        }
        let threads = self.threads.min(remaining.len());
        let start = |offset| {
            // The reader holds one more while it waits to send.
            let (sender, receiver) = sync_channel(self.prefetch.min(self.len()).div_ceil(threads) - 1);
            let mut batches = every(threads, offset);
            (receiver, thread::spawn(move || _ = batches.try_for_each(|batch| sender.send(batch))))
        };
        Batches { source: Source::Threads((0..threads).map(start).collect()), remaining }
    }

    fn read(&self, order: &[usize], epoch: usize, number: usize) -> Result<[Tensor; N]> {
        let rest = &order[number * self.batch_size..];
        let rng = self.rng(epoch, number + 1);
        let read = || {
            let batch = self.dataset.batch(&rest[..self.batch_size.min(rest.len())])?;
            self.transforms.iter().try_fold(batch, |batch, transform| transform(batch, &rng))
        };
        // On one thread, so that reading never takes the pool away from training.
        with_thread_count(1, || no_grad(read))
    }

    /// Any two keys give independent generators, so it is enough to keep the keys apart.
    fn rng(&self, epoch: usize, purpose: usize) -> Rng {
        let place = ((epoch as u64) << 32 | purpose as u64).wrapping_add(1);
        Rng::new(self.seed.unwrap_or(0) ^ place.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }
}

/// Says all that decides which examples a batch holds.
impl<const N: usize> fmt::Display for Loader<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} examples in {} batches of {}", self.dataset.len(), self.len(), self.batch_size)?;
        self.seed.map_or(Ok(()), |seed| write!(f, ", shuffled by seed {seed}"))
    }
}

impl<const N: usize> fmt::Debug for Loader<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loader({self})")
    }
}

/// The batches of one epoch. If the dataset panics, so does [`next`](Iterator::next).
pub struct Batches<const N: usize> {
    remaining: Range<usize>,
    source: Source<Result<[Tensor; N]>>,
}

enum Source<T> {
    Here(Box<dyn Iterator<Item = T> + Send>),
    /// They take turns, and the first has the next batch.
    Threads(VecDeque<(Receiver<T>, JoinHandle<()>)>),
}

impl<T: 'static> Source<T> {
    /// Ends the readers, and tells whether the one whose turn it is panicked.
    fn close(&mut self) -> thread::Result<()> {
        let Self::Threads(readers) = self else { return Ok(()) };
        // All the receivers go first, so that the threads end together.
        let threads: Vec<_> = readers.drain(..).map(|(_, thread)| thread).collect();
        threads.into_iter().map(JoinHandle::join).reduce(|first, _| first).unwrap_or(Ok(()))
    }
}

impl<const N: usize> Iterator for Batches<N> {
    type Item = Result<[Tensor; N]>;

    fn next(&mut self) -> Option<Self::Item> {
        self.remaining.next()?;
        let batch = match &mut self.source {
            Source::Here(batches) => batches.next(),
            Source::Threads(readers) => readers.front()?.0.recv().ok().inspect(|_| readers.rotate_left(1)),
        };
        batch.or_else(|| self.source.close().map_or_else(|panic| resume_unwind(panic), |()| None))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.remaining.size_hint()
    }
}

impl<const N: usize> ExactSizeIterator for Batches<N> {}

impl<const N: usize> Drop for Batches<N> {
    fn drop(&mut self) {
        // A panic here was over a batch that nobody asked for.
        _ = self.source.close();
    }
}

impl<const N: usize> fmt::Debug for Batches<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").field("remaining", &self.remaining).finish_non_exhaustive()
    }
}
