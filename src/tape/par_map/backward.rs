//! The backward pass over the items' tapes. It is itself a `par_map`, so it can be differentiated in turn.

use std::sync::{Arc, Mutex};

use hashbrown::HashSet;

use super::{lock, par_map};
use crate::eager::context::Stage;
use crate::eager::observers::{self, Entry, Event, Observer, Pass};
use crate::eager::{Input, Line};
use crate::error::Result;
use crate::gradients::own::{OwnGradient, PAR_MAP};
use crate::gradients::{Backward, Contribution, GradientRegistry};
use crate::tape::backward::BackwardPass;
use crate::tape::graph::Record;
use crate::tensor::Tensor;

/// One call of `par_map`.
pub(super) struct Recorded {
    pub(super) items: Vec<Item>,
    pub(super) inputs: Vec<Tensor>,
    pub(super) registry: Arc<GradientRegistry>,
    pub(super) line: Line,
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

/// An item, and a slot on its tape.
type Place = (usize, u32);

impl Recorded {
    /// Tells tapes of one op from the inputs to these tensors of the items.
    pub(super) fn tell<'a>(
        self: &Arc<Self>,
        tapes: impl Iterator<Item = &'a Entry<dyn Observer>>,
        outputs: &[Tensor],
        places: Vec<Option<Place>>,
    ) {
        let attrs = &<dyn OwnGradient>::attrs(Pullback { recorded: self.clone(), places });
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
        self.tell(tapes.entries(), &values, places);
    }
}

impl Item {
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
}

impl OwnGradient for Pullback {
    fn contributions(&self, b: &mut Backward) -> Result<Vec<Contribution>> {
        let _plain = Stage::FORWARD.enter();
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
        let gradients = par_map(recorded.items.iter().zip(seeds), |(item, seeds)| item.backward(seeds, &job));

        let _adding = Stage::of_rule(&PAR_MAP, Pass::Backward, recorded.line).enter();
        let mut totals = vec![None::<Tensor>; b.input_count()];
        for (item, gradients) in recorded.items.iter().zip(gradients) {
            for (&(position, _), gradient) in item.leaves.iter().zip(gradients?) {
                totals[position] = totals[position].take().into_iter().chain(gradient).reduce(|sum, term| sum + term);
            }
        }
        Ok(totals.into_iter().map(Into::into).collect())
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
