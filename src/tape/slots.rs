//! Numbers the tensors that a tape knows, so that the backward pass works on arrays rather than maps.

use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;

use crate::tensor::{Header, TensorId};

pub(super) const NO_SLOT: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// Watched, or the output of a recorded op.
    Tracked,
    /// Descends from a tracked tensor, but only through an op that has no gradient.
    PastCut,
    /// Read from a variable that was not watched, or made by a `par_map` that took nothing tracked.
    Unwatched,
}

#[derive(Default)]
pub(super) struct Slots {
    occupants: Vec<Option<(TensorId, Standing)>>,
    /// The tensors whose own hint does not point here: those that were watched, or that another tape recorded first.
    unhinted: HashMap<TensorId, u32>,
    free: Vec<u32>,
}

impl Slots {
    /// One more than the highest slot.
    pub(super) fn len(&self) -> usize {
        self.occupants.len()
    }

    #[inline]
    pub(super) fn find(&self, tensor: &Header) -> Option<(u32, Standing)> {
        let occupant = |slot: u32| match self.occupants.get(slot as usize) {
            Some(&Some((id, standing))) if id == tensor.id => Some((slot, standing)),
            _ => None,
        };
        occupant(tensor.slot_hint.load(Relaxed)).or_else(|| occupant(*self.unhinted.get(&tensor.id)?))
    }

    /// Only a `fresh` tensor, which no other thread can have seen, takes a hint.
    #[inline]
    pub(super) fn insert(&mut self, tensor: &Header, standing: Standing, fresh: bool) -> u32 {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.occupants.push(None);
            u32::try_from(self.occupants.len()).expect("a tape holds fewer than 2³² tensors") - 1
        });
        self.occupants[slot as usize] = Some((tensor.id, standing));
        if fresh && tensor.slot_hint.load(Relaxed) == NO_SLOT {
            tensor.slot_hint.store(slot, Relaxed);
        } else {
            self.unhinted.insert(tensor.id, slot);
        }
        slot
    }

    pub(super) fn is_free(&self, slot: u32) -> bool {
        self.occupants[slot as usize].is_none()
    }

    pub(super) fn track(&mut self, slot: u32) {
        if let Some((_, standing)) = &mut self.occupants[slot as usize] {
            *standing = Standing::Tracked;
        }
    }

    pub(super) fn remove(&mut self, slot: u32) {
        if let Some(Some((id, _))) = self.occupants.get_mut(slot as usize).map(Option::take) {
            self.unhinted.remove(&id);
            self.free.push(slot);
        }
    }
}
