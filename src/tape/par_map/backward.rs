//! The backward pass over the items' tapes. It is itself a `par_map`, so it can be differentiated in turn.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hashbrown::HashSet;

use crate::eager::context::Stage;
use crate::eager::observers::{self, Entry, Event, Observer, Pass};
use crate::eager::{Input, Line};
use crate::error::Result;
use crate::gradients::own::{OwnGradient, PAR_MAP};
use crate::gradients::{Backward, Contribution, GradientRegistry};
use crate::tape::backward::BackwardPass;
use crate::tape::history::Record;
use crate::tensor::{Tensor, TensorId};

type ForEachItem = fn(usize, Task) -> Vec<Result<Vec<Option<Tensor>>>>;

/// One call of `par_map`.
pub(super) struct Recorded {
    pub(super) items: Vec<Item>,
    pub(super) inputs: Vec<Tensor>,
    /// Where each result that an item recorded came from.
    pub(super) returned: Vec<(TensorId, Place)>,
    pub(super) registry: Arc<GradientRegistry>,
    pub(super) line: Line,
    /// How to run a task for each item.
    pub(super) par_map: ForEachItem,
    /// The epochs of the tapes that recorded the call, and know only its results.
    pub(super) unaware: Mutex<Vec<u64>>,
}

pub(super) struct Item {
    pub(super) records: Mutex<Vec<Record>>,
    pub(super) slot_count: usize,
    pub(super) weight: usize,
    /// The position of each input that it tracked, and its slot.
    pub(super) leaves: Vec<(usize, u32)>,
}

type Task<'a> = &'a (dyn Fn(usize) -> Result<Vec<Option<Tensor>>> + Sync);

/// An item, and a slot on its tape.
type Place = (usize, u32);

impl Recorded {
    /// Tells tapes of one op from the inputs to these tensors of the items.
    pub(super) fn tell<'a>(
        self: &Arc<Self>,
        tapes: impl Iterator<Item = &'a Entry<dyn Observer>>,
        outputs: &[Tensor],
        places: Vec<Option<Place>>,
        reveals: bool,
    ) {
        let attrs = &<dyn OwnGradient>::attrs(Pullback { recorded: self.clone(), places, reveals });
        let inputs: Vec<_> = self.inputs.iter().map(Input::from).collect();
        let event = Event { op: &PAR_MAP, inputs: &inputs, attrs, outputs, line: self.line };
        tapes.for_each(|tape| tape.observer.observe(&event).expect("recording does not fail"));
    }

    /// A tape that is about to record the backward pass must know where the values that it reads came from.
    fn reveal_saved_values(self: &Arc<Self>) {
        let tapes = observers::hide(|tape| lock(&self.unaware).contains(&tape.epoch));
        if tapes.entries().len() == 0 {
            return;
        }
        lock(&self.unaware).retain(|&epoch| tapes.entries().all(|tape| tape.epoch != epoch));
        let (mut values, mut places, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for (index, item) in self.items.iter().enumerate() {
            for edge in lock(&item.records).iter().flat_map(|record| &record.edges).filter(|edge| edge.tracked) {
                if let Some(value) = edge.held.value().filter(|value| seen.insert(value.id())) {
                    values.push(value.clone());
                    places.push(Some((index, edge.slot)));
                }
            }
        }
        self.tell(tapes.entries(), &values, places, true);
    }
}

impl Item {
    /// Whether a gradient could pass from any of `outputs` to `slot`.
    fn leads_to(&self, slot: u32, outputs: impl Iterator<Item = u32>) -> bool {
        let (mut reached, records) = (vec![false; self.slot_count], lock(&self.records));
        outputs.for_each(|output| reached[output as usize] = true);
        for record in records.iter().rev() {
            if let Some(made) = record.outputs().iter().find(|output| output.slot == slot) {
                let made = made.held.header().id;
                return reached[slot as usize] || record.concealed(&|id| id == made, &reached).is_some();
            }
            if record.is_on_the_way(&reached) {
                record.inputs().iter().filter(|it| it.tracked).for_each(|input| reached[input.slot as usize] = true);
            }
        }
        false
    }

    /// The gradient of each leaf, or `None` where there is no path or it is not wanted.
    fn backward(&self, seeds: Vec<(u32, Tensor)>, job: &Job) -> Result<Vec<Option<Tensor>>> {
        if seeds.is_empty() {
            return Ok(Vec::new());
        }
        let mut records =
            if job.is_last { std::mem::take(&mut *lock(&self.records)) } else { lock(&self.records).clone() };
        let sources = self.leaves.iter().filter(|leaf| job.wanted[leaf.0]).map(|leaf| leaf.1);
        let mut pass = BackwardPass::new(&mut records, self.slot_count, sources, &job.recorded.registry);
        seeds.into_iter().try_for_each(|(slot, seed)| pass.seed(slot, seed))?;
        pass.run(&mut records)?;
        let gradient = |&(position, slot): &(usize, u32)| {
            let total = Some(pass.total(slot)).filter(|total| total.connected)?;
            Some(total.value.clone().unwrap_or_else(|| job.recorded.inputs[position].zeros_like()))
        };
        Ok(self.leaves.iter().map(gradient).collect())
    }
}

/// One backward pass over the items.
struct Job<'a> {
    recorded: &'a Recorded,
    /// By input.
    wanted: Vec<bool>,
    /// Whether nothing can ask again, so that the records may be freed as they are passed.
    is_last: bool,
}

struct Pullback {
    recorded: Arc<Recorded>,
    /// By output.
    places: Vec<Option<Place>>,
    /// Whether the outputs are values that the items saved, and not their results.
    reveals: bool,
}

impl OwnGradient for Pullback {
    fn contributions(&self, b: &mut Backward) -> Result<Vec<Contribution>> {
        let _plain = Stage::REPLAY.enter();
        let recorded = &self.recorded;
        recorded.reveal_saved_values();
        let is_last = !b.attrs().is_shared() && Arc::strong_count(recorded) == 1;
        let job = Job { recorded, wanted: (0..b.input_count()).map(|index| b.wants(index)).collect(), is_last };
        let mut seeds = vec![Vec::new(); recorded.items.len()];
        for (output, place) in self.places.iter().enumerate() {
            if let Some(((item, slot), seed)) = place.zip(b.try_upstream(output)) {
                seeds[item].push((slot, seed.clone()));
            }
        }
        let gradients =
            (recorded.par_map)(seeds.len(), &|item| recorded.items[item].backward(seeds[item].clone(), &job));

        let _adding = Stage::of_rule(&PAR_MAP, Pass::Backward, recorded.line).enter();
        let mut totals = vec![None::<Tensor>; b.input_count()];
        for (item, gradients) in recorded.items.iter().zip(gradients) {
            for (&(position, _), gradient) in item.leaves.iter().zip(gradients?) {
                totals[position] = match (totals[position].take(), gradient) {
                    (Some(sum), Some(term)) => Some(sum.into_dtype(term.dtype().widened()) + term.widened()),
                    (sum, term) => sum.or(term),
                };
            }
        }
        let narrowed = |(sum, input): (Option<Tensor>, &Tensor)| sum.map(|sum| sum.into_dtype(input.dtype())).into();
        Ok(totals.into_iter().zip(&recorded.inputs).map(narrowed).collect())
    }

    fn concealed(&self, is_source: &dyn Fn(TensorId) -> bool, reached: &[bool]) -> Option<TensorId> {
        let mut sources = self.recorded.returned.iter().filter(|result| is_source(result.0)).peekable();
        sources.peek()?;
        let mut ends = vec![Vec::new(); self.recorded.items.len()];
        let places = self.places.iter().zip(reached).filter_map(|(place, &reached)| place.filter(|_| reached));
        places.for_each(|(item, slot)| ends[item].push(slot));
        let is_used = |&&(_, (item, slot)): &&(TensorId, Place)| {
            // A value that was revealed is the item's own, so a gradient that reaches it has passed the result by.
            let others = ends[item].iter().copied().filter(|&end| end != slot || self.reveals);
            self.recorded.items[item].leads_to(slot, others)
        };
        sources.find(is_used).map(|result| result.0)
    }

    fn visit_saved(&self, visit: &mut dyn FnMut(&Tensor)) {
        for item in &self.recorded.items {
            lock(&item.records).iter().for_each(|record| record.visit_saved(visit));
        }
    }

    fn weight(&self) -> usize {
        self.recorded.items.iter().map(|item| item.weight).sum()
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
