//! Derivatives that may be absent.
//!
//! Eager code skips the rules of all that a branch not taken would have used, where a trace could only run them on
//! zeros, and zero times an infinite slope is NaN. So a derivative that leaves traced control flow says how present it is.

use std::sync::OnceLock;

use crate::eager::backend::owner;
use crate::error::{Error, Result};
use crate::tensor::{Spec, Tensor};

/// How much of a derivative there is. A sum has the greater of its terms' levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Absent,
    /// Connected, but only through slopes that are zero everywhere.
    Zero,
    Value,
}

/// Runs a closure if a bool tensor holds, and otherwise gives zeros like its results.
pub(crate) type OnlyIf = fn(&Tensor, &mut dyn FnMut() -> Result<Vec<Tensor>>) -> Result<Vec<Tensor>>;

/// A [`Level`] that is known only when a graph runs.
#[derive(Clone)]
pub(crate) struct Flag {
    /// A symbolic u8 scalar.
    pub(crate) level: Tensor,
    pub(crate) only_if: OnlyIf,
}

impl Flag {
    pub(crate) fn reaches(&self, level: Level) -> Tensor {
        self.level.ge(level as u8)
    }

    fn with_level(&self, level: Tensor) -> Presence {
        Presence::Flagged(Self { level, only_if: self.only_if })
    }
}

#[derive(Clone)]
pub(crate) enum Presence {
    Known(Level),
    Flagged(Flag),
    /// For a stack of the steps of a loop or the examples of a map. What these save is many tensors in eager code, of
    /// which only some may have a derivative.
    ByRow {
        /// u8s, in the shape of the stack's first axes.
        levels: Tensor,
        /// The greatest of them, which is all that an ordinary op can tell.
        whole: Box<Presence>,
    },
    /// There is a tangent, but it could not be computed. That is an error only if it is asked for.
    Failed(Error),
}

impl Presence {
    /// That of a sum.
    pub(crate) fn or(self, other: Self) -> Self {
        match (self, other) {
            (failed @ Self::Failed(_), _) | (_, failed @ Self::Failed(_)) => failed,
            (Self::ByRow { levels, whole }, other) | (other, Self::ByRow { levels, whole }) => {
                let levels = match &other {
                    Self::Known(Level::Absent) => Some(levels),
                    Self::Known(Level::Value) => None,
                    Self::ByRow { levels: more, .. } => (more.shape() == levels.shape()).then(|| levels.maximum(more)),
                    _ => Some(levels.maximum(other.level())),
                };
                whole.or(other.whole().clone()).with_rows(levels)
            }
            (Self::Known(a), Self::Known(b)) => Self::Known(a.max(b)),
            (Self::Flagged(a), Self::Flagged(b)) if a.level.id() == b.level.id() => Self::Flagged(a),
            (Self::Flagged(a), Self::Flagged(b)) => a.with_level(a.level.maximum(&b.level)),
            (Self::Flagged(flag), Self::Known(level)) | (Self::Known(level), Self::Flagged(flag)) => match level {
                Level::Absent => Self::Flagged(flag),
                Level::Zero => flag.with_level(flag.level.maximum(level as u8)),
                Level::Value => Self::Known(level),
            },
        }
    }

    /// That of a rule's result of this `level`, where the rule was given a derivative with `flag`.
    pub(crate) fn after(flag: &Flag, level: Level) -> Self {
        match level {
            Level::Absent => Self::Known(level),
            Level::Zero => flag.with_level(flag.level.minimum(level as u8)),
            Level::Value => Self::Flagged(flag.clone()),
        }
    }

    /// The level as a u8 scalar.
    pub(crate) fn level(&self) -> Tensor {
        match self {
            Self::Known(level) => Tensor::new(*level as u8),
            Self::Flagged(flag) => flag.level.clone(),
            Self::ByRow { whole, .. } => whole.level(),
            Self::Failed(_) => Tensor::new(Level::Absent as u8),
        }
    }

    pub(crate) fn whole(&self) -> &Self {
        if let Self::ByRow { whole, .. } = self { whole } else { self }
    }

    pub(crate) fn rows(&self) -> Option<&Tensor> {
        if let Self::ByRow { levels, .. } = self { Some(levels) } else { None }
    }

    /// The same with a level for each row, unless that is known to tell nothing more.
    pub(crate) fn with_rows(self, levels: Option<Tensor>) -> Self {
        let may_differ = |levels: &Tensor| {
            levels.is_opaque() || levels.numel() == 0 || levels.to_vec::<u8>().iter().any(|&it| it < Level::Value as u8)
        };
        match (&self, levels.filter(may_differ)) {
            (Self::Known(Level::Value) | Self::Flagged(_), Some(levels)) => Self::ByRow { levels, whole: self.into() },
            _ => self,
        }
    }
}

/// A gradient or a tangent on its way into or out of control flow.
#[derive(Clone)]
pub(crate) struct Partial {
    /// `None` is zero. For a half float it may be in f32.
    pub(crate) value: Option<Tensor>,
    /// Of the terms that were added last, if the value started from a total so far.
    pub(crate) presence: Presence,
}

impl Partial {
    pub(crate) const ABSENT: Self = Self { value: None, presence: Presence::Known(Level::Absent) };

    pub(crate) fn of(value: Tensor) -> Self {
        Self { value: Some(value), presence: Presence::Known(Level::Value) }
    }

    pub(crate) fn is_absent(&self) -> bool {
        matches!(self.presence, Presence::Known(Level::Absent))
    }

    pub(crate) fn with_rows(self, levels: Option<Tensor>) -> Self {
        Self { presence: self.presence.with_rows(levels), ..self }
    }

    /// The value in this spec, with zeros that take no memory for none.
    pub(crate) fn dense(&self, spec: &Spec) -> Tensor {
        match &self.value {
            Some(value) => value.clone().into_dtype(spec.dtype()),
            None => Tensor::repeated(0.0, spec),
        }
    }

    /// Adds a total so far, which has no say in the presence. Half floats add up in f32.
    pub(crate) fn plus(self, total: Option<Tensor>) -> Self {
        let value = match (total, self.value) {
            (Some(total), Some(value)) => Some(total.widened() + value.widened()),
            (total, value) => total.or(value),
        };
        Self { value, presence: self.presence }
    }
}

impl Tensor {
    /// For a symbolic gradient that eager code might not have given, whether it would have: a bool scalar.
    pub(crate) fn presence_flag(&self) -> Option<Tensor> {
        self.flag_cell()?.get().cloned()
    }

    /// These values where the symbolic `flag` holds, and otherwise zeros that stand for no gradient at all.
    pub(crate) fn present_if(&self, flag: &Tensor) -> Tensor {
        let flagged = flag.select(self, 0);
        if let Some(cell) = flagged.flag_cell() {
            cell.get_or_init(|| flag.clone());
        }
        flagged
    }

    fn flag_cell(&self) -> Option<&OnceLock<Tensor>> {
        owner(self)?.flag_cell(self)
    }
}
