//! A parallel loop that tapes can differentiate. Each item is recorded on a small tape of its own, and the caller's
//! tapes get one record that stands for them all.

mod backward;
mod record;

use std::any::Any;
use std::panic::Location;
use std::sync::{Arc, Mutex, PoisonError};

use hashbrown::{HashMap, HashSet};

use self::backward::{Item, Recorded, lock};
use self::record::{Finished, lineage, local_alias, run_item};
use super::Outputs;
use super::gradient_tape::Recorder;
use crate::eager::context::Stage;
use crate::eager::observers::{self, Audience, Entry, Observer, Role};
use crate::eager::{Line, Scope, Snapshot};
use crate::gradients::GradientRegistry;
use crate::kernels::threads::{parallel_for, with_thread_count};
use crate::state::Variable;
use crate::tensor::{Tensor, as_another_thread};

/// Calls `function` with each item on the worker threads, and returns the results in order.
///
/// The caller's tapes can differentiate the results, to any order, by whatever the items hold and the closure captures.
/// The backward pass runs the items in parallel too, and adds them up in order.
///
/// ```
/// use gradtape::prelude::*;
///
/// let (tape, w) = (GradientTape::new(), Variable::new(Tensor::new(2.0)));
/// let shards = [Tensor::new([1.0, 2.0]), Tensor::new([3.0])];
/// let loss: Tensor = par_map(&shards, |shard| (shard * &w).square().sum(..)).iter().sum();
/// assert_eq!(tape.gradient(&loss, &w)?.item::<f64>(), 56.0);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// Items that share an [`Rng`](crate::Rng) or assign to one variable do so in no fixed order; for repeatable results
/// give each its own. The items run one after another on this thread under a
/// [`ForwardAccumulator`](crate::ForwardAccumulator), within [`recompute`](crate::recompute) or a device's scope, and
/// while a function is traced.
#[track_caller]
pub fn par_map<T: Send, R: Outputs + Send>(
    items: impl IntoIterator<Item = T>,
    function: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let items: Vec<_> = items.into_iter().collect();
    let Some(caller) = Caller::here().filter(|_| items.len() > 1) else {
        return items.into_iter().map(function).collect();
    };
    let cells: Vec<_> = items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
    let outputs = caller.run(cells.len(), Location::caller(), &|index| {
        let mut cell = lock(&cells[index]);
        let result = function(cell.0.take().expect("each item runs once"));
        cell.1.insert(result).places().into_iter().map(|output| output.clone()).collect()
    });
    let mut results: Vec<R> = cells.iter().filter_map(|cell| lock(cell).1.take()).collect();
    results.iter_mut().flat_map(|result| result.places()).zip(outputs).for_each(|(place, output)| *place = output);
    results
}

/// Who is listening on the calling thread.
struct Caller {
    audience: Option<Audience>,
    /// That of all its tapes, if it has any.
    registry: Option<Arc<GradientRegistry>>,
}

impl Caller {
    /// `None` if something here must see each op for itself.
    fn here() -> Option<Self> {
        let (audience, mut registry) = (Audience::current(), None);
        for entry in audience.iter().flat_map(Audience::listening).filter(|entry| entry.role != Role::Checker) {
            let theirs = &(&entry.observer as &dyn Any).downcast_ref::<Recorder>()?.registry;
            if !Arc::ptr_eq(registry.get_or_insert_with(|| theirs.clone()), theirs) {
                return None;
            }
        }
        (!Scope::is_active()).then_some(Self { audience, registry })
    }

    fn tapes(&self) -> impl Iterator<Item = &Entry<dyn Observer>> {
        self.audience.iter().flat_map(Audience::listening).filter(|entry| entry.role == Role::Tape)
    }

    /// Runs the items, and returns all their outputs in order, as tensors that the caller's tapes know.
    fn run(&self, count: usize, line: Line, task: &(dyn Fn(usize) -> Vec<Tensor> + Sync)) -> Vec<Tensor> {
        let epochs: Vec<_> = self.tapes().map(|tape| tape.epoch).collect();
        let recording = self.registry.as_ref().zip(epochs.iter().copied().min());
        let (context, finished) = (Snapshot::take(), Mutex::new(Vec::new()));
        parallel_for(count, &|index| {
            let run = || run_item(recording, line, &|| task(index));
            let item = context.within(|| with_thread_count(1, || as_another_thread(run)));
            lock(&finished).push((index, item));
        });
        let mut finished = finished.into_inner().unwrap_or_else(PoisonError::into_inner);
        finished.sort_by_key(|item| item.0);

        let (mut outputs, mut places, mut items) = (Vec::new(), Vec::new(), Vec::new());
        let (mut inputs, mut positions) = (Vec::new(), HashMap::new());
        let (mut made, mut aliases) = (Vec::new(), HashMap::new());
        for (index, Finished { results, captured, records, slot_count, weight }) in finished {
            let taken: HashSet<_> = captured.iter().map(|(tensor, _)| tensor.id()).collect();
            for (result, slot) in results {
                // What was returned as it came, or twice, is still one tensor.
                if taken.contains(&result.id()) {
                    outputs.push(result);
                    continue;
                }
                let alias = aliases.entry(result.id()).or_insert_with(|| {
                    let alias = local_alias(&result, if observers::in_no_grad() { 0 } else { lineage(&result) });
                    made.push(alias.clone());
                    places.push(slot.map(|slot| (index, slot)));
                    alias
                });
                outputs.push(alias.clone());
            }
            let mut leaves = Vec::new();
            for (tensor, slot) in captured {
                let position = *positions.entry(tensor.id()).or_insert_with(|| {
                    // A tape starts to watch a variable when it sees it read.
                    inputs.push(Variable::from_handle(&tensor).map_or(tensor, |variable| read_at(&variable, line)));
                    inputs.len() - 1
                });
                leaves.extend(slot.map(|slot| (position, slot)));
            }
            items.push(Item { records: Mutex::new(records), slot_count, weight, leaves });
        }
        if let Some(registry) = self.registry.clone() {
            let returned =
                made.iter().zip(&places).filter_map(|(result, &place)| Some((result.id(), place?))).collect();
            let recorded = Arc::new(Recorded {
                items,
                inputs,
                returned,
                registry,
                line,
                par_map: |count, task| par_map(0..count, task),
                unaware: Mutex::new(epochs),
            });
            recorded.tell(self.tapes(), &made, places, false);
        }
        outputs
    }
}

fn read_at(variable: &Variable, line: Line) -> Tensor {
    let _at_line = Stage { line: Some(line), ..Stage::current().following_inputs() }.enter();
    variable.read()
}
