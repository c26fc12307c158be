//! Replica groups whose replicas are the processes of an MPI job.

use std::panic::AssertUnwindSafe;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use mpi::collective::SystemOperation;
use mpi::environment::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};

use super::collectives::{Collective, Transport};
use super::{Device, ReplicaGroup, lock};
use crate::error::{Result, error};
use crate::tensor::{DType, Element, Spec, TASK, Tensor};

/// MPI counts in C `int`s, so a larger tensor goes in several messages.
const MOST_IN_A_MESSAGE: usize = 1 << 28;
/// The most bytes that one gather receives from all ranks together, since MPI libraries count those in an `int` too.
const MOST_IN_A_GATHER: usize = 1 << 26;
/// The bytes in which a rank says what it is about to do.
const INTENT: usize = 256;
const LEAVING: &str = "leaving";

static JOB: Mutex<Weak<Job>> = Mutex::new(Weak::new());

struct Job {
    /// The first rank to have left. Its lock keeps MPI to one thread at a time.
    departed: Mutex<Option<usize>>,
    rank: usize,
    size: usize,
    _library: Library,
}

/// MPI must be finalised by the thread that started it, and the last group may be dropped on any. So it gets its own.
struct Library {
    finalise: Sender<()>,
    /// Only `drop` touches it.
    owner: AssertUnwindSafe<Option<JoinHandle<()>>>,
}

impl Library {
    fn start() -> Result<(Self, Threading)> {
        let ((report, started), (finalise, wait)) = (channel(), channel());
        let owner = thread::Builder::new().name("mpi".into()).spawn(move || {
            if let Some((_universe, threading)) = mpi::initialize_with_threading(Threading::Serialized) {
                _ = report.send(threading);
                _ = wait.recv();
            }
        })?;
        let threading = started.recv().map_err(|_| {
            error!(FailedPrecondition, "MPI starts only once in a process, and has: keep the first `ReplicaGroup`")
        })?;
        Ok((Self { finalise, owner: AssertUnwindSafe(Some(owner)) }, threading))
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        _ = self.finalise.send(());
        _ = self.owner.take().map(JoinHandle::join);
    }
}

impl ReplicaGroup {
    /// A replica in each process that `mpirun` started, or a group of one without it. Every process must call this,
    /// and then make the same collective calls in the same order. It needs the feature `mpi`.
    ///
    /// From now on this process's devices are called `/job:worker/replica:0/task:RANK/...`. It leaves the job when its
    /// last group is dropped, which must happen before it exits; a rank that still waits for it then gets an error.
    ///
    /// # Errors
    /// `FailedPrecondition` if this process has left the job, or other code has started MPI. `Unavailable` if the MPI
    /// library cannot be called from several threads in turn.
    pub fn mpi() -> Result<Self> {
        let mut current = lock(&JOB);
        let job = current.upgrade().map_or_else(|| Job::join().map(Arc::new), Ok)?;
        *current = Arc::downgrade(&job);
        Ok(Self { device: Device::cpu(0), size: job.size, local: job.rank..job.rank + 1, transport: job })
    }
}

impl Job {
    fn join() -> Result<Self> {
        let (library, threading) = Library::start()?;
        if threading < Threading::Serialized {
            return Err(error!(
                Unavailable,
                "the MPI library allows {threading:?} threading, but Serialized is needed"
            ));
        }
        let world = SimpleCommunicator::world();
        let (rank, size) = (world.rank() as usize, world.size() as usize);
        TASK.get_or_init(|| rank);
        Ok(Self { departed: Mutex::new(None), rank, size, _library: library })
    }

    /// Compares what the ranks are about to do. Left to itself, MPI would hang or mix up their data if they differed.
    fn agree(&self, intent: &str, departed: &mut Option<usize>) -> Result<()> {
        let mut intents = vec![[0u8; INTENT]; self.size];
        if departed.is_none() {
            let mut ours = [b' '; INTENT];
            ours.iter_mut().zip(intent.bytes()).for_each(|(to, byte)| *to = byte);
            SimpleCommunicator::world().all_gather_into(&ours[..], intents.as_flattened_mut());
            *departed = intents.iter().position(|intent| intent.starts_with(LEAVING.as_bytes()));
        }
        let text = |rank: usize| String::from_utf8_lossy(intents[rank].trim_ascii_end());
        match (*departed, intents.iter().position(|intent| *intent != intents[0])) {
            (Some(rank), _) => Err(error!(Aborted, "rank {rank} has left the job")),
            (_, Some(rank)) => {
                Err(error!(FailedPrecondition, "rank 0 called {}, but rank {rank} {}", text(0), text(rank)))
            }
            (None, None) => Ok(()),
        }
    }
}

impl Transport for Job {
    fn exchange(&self, collective: Collective, local: Vec<Tensor>, result: &Spec) -> Result<Tensor> {
        let (world, mut departed) = (SimpleCommunicator::world(), lock(&self.departed));
        let ours = local[0].row_major()?;
        self.agree(&format!("{collective:?} on {}", ours.spec()), &mut departed)?;
        match collective {
            Collective::AllReduce => {
                let sum = match ours.dtype().widened().part() {
                    DType::F32 => all_reduce::<f32>(&ours),
                    DType::F64 => all_reduce::<f64>(&ours),
                    _ => all_reduce::<i64>(&ours),
                };
                Ok(sum?.in_dtype(ours.dtype())?.into_owned())
            }
            Collective::AllGather => Tensor::from_reader(result.shape(), result.dtype(), |all| {
                let (bytes, mut received) = (ours.as_bytes(), Vec::new());
                let most = (MOST_IN_A_GATHER / self.size).max(1);
                for (index, message) in bytes.chunks(most).enumerate() {
                    received.resize(message.len() * self.size, 0u8);
                    world.all_gather_into(message, &mut received[..]);
                    for (row, part) in all.chunks_mut(bytes.len()).zip(received.chunks(message.len())) {
                        row[index * most..][..part.len()].copy_from_slice(part);
                    }
                }
                Ok(())
            }),
            Collective::Broadcast { root } => Tensor::from_reader(result.shape(), result.dtype(), |bytes| {
                bytes.copy_from_slice(ours.as_bytes());
                let root = world.process_at_rank(root as i32);
                bytes.chunks_mut(MOST_IN_A_MESSAGE).for_each(|message| root.broadcast_into(message));
                Ok(())
            }),
        }
    }
}

fn all_reduce<T: Element + Equivalence>(tensor: &Tensor) -> Result<Tensor> {
    let terms = tensor.in_dtype(if tensor.dtype().is_complex() { tensor.dtype() } else { T::DTYPE })?;
    let mut sums = Tensor::allocate(terms.spec())?;
    let messages = terms.reals::<T>().chunks(MOST_IN_A_MESSAGE);
    for (terms, sums) in messages.zip(sums.reals_mut::<T>().chunks_mut(MOST_IN_A_MESSAGE)) {
        SimpleCommunicator::world().all_reduce_into(terms, sums, SystemOperation::sum());
    }
    Ok(sums)
}

/// Finalising waits for every rank, so one that fails must first stop the others from waiting for it.
impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.agree(LEAVING, &mut lock(&self.departed));
    }
}
