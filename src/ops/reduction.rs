//! How a loss's terms become its result.

use crate::eager::Attrs;
use crate::error::{Result, error};

/// How a loss's terms become its result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// The terms themselves.
    None,
}

impl Reduction {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Mean => "mean",
            Self::Sum => "sum",
            Self::None => "none",
        }
    }

    pub(crate) fn of(attrs: &Attrs) -> Result<Self> {
        let name = attrs.string("reduction");
        let found = [Self::Mean, Self::Sum, Self::None].into_iter().find(|reduction| reduction.name() == name);
        found.ok_or_else(|| error!(InvalidArgument, "the reduction must be mean, sum or none, but is {name:?}"))
    }
}
