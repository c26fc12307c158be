//! What an accumulator knows of each tensor that is still alive.

use std::rc::Rc;

use hashbrown::HashMap;

use crate::eager::observers::current_epoch;
use crate::eager::{Line, Op};
use crate::error::Error;
use crate::tensor::{Identity, Tensor, TensorId};

/// Sweeping one entry costs about as much as computing this many bytes of a tangent.
const BYTES_PER_ENTRY: usize = 256;
const LEAST_SWEEP: usize = 64;

#[derive(Clone)]
pub(super) enum Tangent {
    Value(Value),
    /// Connected to a watched tensor, with derivative zero.
    Zero,
    /// Descends from a watched tensor, but only through this op, which has no derivative.
    PastCut(&'static Op, Line),
    /// There is one, but it could not be computed.
    Unknown(Rc<Error>),
    /// Not watched. It is listed so that watching it too late is noticed.
    Constant,
    /// Read from this variable while it was not watched.
    ReadOf(Tensor),
}

#[derive(Clone)]
pub(super) struct Value {
    pub(super) tensor: Tensor,
    /// For a half float, the same before it was rounded.
    pub(super) unrounded: Option<Tensor>,
    /// Whether it was made in the memory of an earlier tangent.
    pub(super) is_reused: bool,
}

impl Value {
    pub(super) fn new(tensor: Tensor) -> Self {
        Self { tensor, unrounded: None, is_reused: false }
    }
}

/// An op that took a tensor and gave tangents.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub(super) op: &'static Op,
    pub(super) line: Line,
    pub(super) step: u64,
}

pub(super) struct Entry {
    identity: Identity,
    pub(super) tangent: Tangent,
    pub(super) first_use: Option<Use>,
    /// Counts the op that gave the tangent; 0 for one that the user gave.
    pub(super) step: u64,
    /// The epoch of the newest observer at that time.
    pub(super) epoch: u64,
}

#[derive(Default)]
pub(super) struct Table {
    entries: HashMap<TensorId, Entry>,
    /// The entries that outlived the last sweep, and the weight of all that has been added since.
    survivors: usize,
    added: usize,
}

impl Table {
    pub(super) fn get(&self, tensor: &Tensor) -> Option<&Entry> {
        self.entries.get(&tensor.id())
    }

    pub(super) fn unrounded(&self, tensor: &Tensor) -> Option<Tensor> {
        match &self.get(tensor)?.tangent {
            Tangent::Value(value) => value.unrounded.clone(),
            _ => None,
        }
    }

    pub(super) fn remove(&mut self, tensor: &Tensor) {
        self.entries.remove(&tensor.id());
    }

    pub(super) fn has_tangent(&self, id: TensorId) -> bool {
        let tangent = self.entries.get(&id).map(|entry| &entry.tangent);
        matches!(tangent, Some(Tangent::Value(_) | Tangent::Zero | Tangent::Unknown(_)))
    }

    pub(super) fn set(&mut self, tensor: &Tensor, tangent: Tangent, step: u64) {
        let bytes = match &tangent {
            Tangent::Value(Value { tensor, is_reused: false, .. }) => tensor.numel() * tensor.dtype().size(),
            _ => 0,
        };
        self.added = self.added.saturating_add(1 + bytes / BYTES_PER_ENTRY);
        let entry = Entry { identity: tensor.identity(), tangent, first_use: None, step, epoch: current_epoch() };
        self.entries.insert(tensor.id(), entry);
    }

    /// Notes that tangents now rest on what is known of `tensor`, and of the variable that it was read from.
    pub(super) fn note_use(&mut self, tensor: &Tensor, by: Use) {
        let entry = self.entries.entry(tensor.id()).or_insert_with(|| {
            self.added += 1;
            Entry { identity: tensor.identity(), tangent: Tangent::Constant, first_use: None, step: 0, epoch: 0 }
        });
        entry.first_use.get_or_insert(by);
        if let Tangent::ReadOf(variable) = &entry.tangent {
            let variable = variable.clone();
            self.note_use(&variable, by);
        }
    }

    /// Withdraws the tangents that were computed from `step` on.
    pub(super) fn spoil_since(&mut self, step: u64, why: Error) {
        let why = Rc::new(why);
        for entry in self.entries.values_mut().filter(|entry| entry.step >= step) {
            if matches!(entry.tangent, Tangent::Value(_) | Tangent::Zero) {
                entry.tangent = Tangent::Unknown(why.clone());
            }
        }
    }

    /// Drops the tangents of dropped tensors, as often as can be done at a small share of the cost of making them.
    pub(super) fn sweep_if_due(&mut self) {
        if self.added > self.survivors.max(LEAST_SWEEP) {
            self.entries.retain(|_, entry| entry.identity.is_alive());
            (self.survivors, self.added) = (self.entries.len(), 0);
            self.entries.shrink_to(4 * self.survivors.max(LEAST_SWEEP));
        }
    }
}
