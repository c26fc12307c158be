//! A derivative passes through control flow as two tensors, its value and its level. This is what is known of them
//! while tracing. Whichever turns out to be needless is pruned.

use crate::error::{Error, Result};
use crate::function::tracer::is_symbolic;
use crate::gradients::{Flag, Level, OnlyIf, Partial, Presence};
use crate::tensor::{Spec, Tensor};

#[derive(Clone, PartialEq)]
pub(in crate::function) struct Knowledge {
    has_value: bool,
    /// `None` if it depends on data.
    level: Option<Level>,
    failure: Option<Error>,
}

impl Knowledge {
    pub(in crate::function) fn of(partial: &Partial) -> Self {
        let (level, failure) = match &partial.presence {
            Presence::Known(level) => (Some(*level), None),
            Presence::Flagged(_) | Presence::ByRow { .. } => (None, None),
            Presence::Failed(error) => (None, Some(error.clone())),
        };
        Self { has_value: partial.value.is_some(), level, failure }
    }

    /// What holds whichever of the two is the case.
    pub(super) fn or(&self, other: &Self) -> Self {
        Self {
            has_value: self.has_value || other.has_value,
            level: self.level.filter(|_| self.level == other.level),
            failure: self.failure.clone().or_else(|| other.failure.clone()),
        }
    }

    pub(in crate::function) fn unpack(&self, value: Tensor, level: Tensor, only_if: OnlyIf) -> Result<Partial> {
        let presence = match (&self.failure, self.level) {
            (Some(error), _) => Presence::Failed(error.clone()),
            (None, Some(level)) => Presence::Known(level),
            (None, None) if is_symbolic(&level) => Presence::Flagged(Flag { level, only_if }),
            (None, None) => Presence::Known(match level.try_item::<u8>()? {
                0 => Level::Absent,
                1 => Level::Zero,
                _ => Level::Value,
            }),
        };
        Ok(Partial { value: self.has_value.then_some(value), presence })
    }

    pub(in crate::function) fn depends_on_data(&self) -> bool {
        self.level.is_none()
    }
}

/// What a step or an example adds to a stack of levels.
pub(in crate::function) fn row_of(partial: &Partial) -> Tensor {
    let within = partial.presence.rows().filter(|levels| levels.numel() > 0);
    within.cloned().unwrap_or_else(|| partial.presence.level())
}

/// The inverse of [`row_of`].
pub(super) fn presence_of(row: Tensor, only_if: OnlyIf) -> Presence {
    match row.rank() {
        0 => Presence::Flagged(Flag { level: row, only_if }),
        _ => Presence::Flagged(Flag { level: row.max(..), only_if }).with_rows(Some(row)),
    }
}

/// The value and the level of each, in turn.
pub(in crate::function) fn pack(partials: &[Partial], specs: &[Spec]) -> Vec<Tensor> {
    partials.iter().zip(specs).flat_map(|(partial, spec)| [partial.dense(spec), partial.presence.level()]).collect()
}

/// The inverse of [`pack`], on the next tensors.
pub(super) fn unpack(
    known: &[Knowledge],
    tensors: &mut dyn Iterator<Item = Tensor>,
    only_if: OnlyIf,
) -> Result<Vec<Partial>> {
    let mut next = || tensors.next().expect("each was packed as two tensors");
    known.iter().map(|known| known.unpack(next(), next(), only_if)).collect()
}

pub(in crate::function) fn known_of(partials: &[Partial]) -> Vec<Knowledge> {
    partials.iter().map(Knowledge::of).collect()
}

/// The spec in which the derivatives of such a tensor are added up.
pub(in crate::function) fn sum_spec(tensor: &Tensor) -> Spec {
    tensor.spec().with_dtype(tensor.dtype().widened())
}
