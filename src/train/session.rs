//! The state of one call of `fit`.

use super::base::Base;
use super::best::Best;
use super::health::Health;
use super::position::Ledger;
use super::stopping::Standing;
use super::{Run, Trainer};
use crate::data::Loader;

pub(super) struct Session<'s, 'a, const N: usize> {
    pub(super) trainer: &'s mut Trainer<'a, N>,
    pub(super) data: &'s Loader<N>,
    pub(super) run: Run,
    pub(super) standing: Standing,
    pub(super) best: Option<Best>,
    pub(super) health: Health,
    pub(super) saves: Saves,
    pub(super) progress: Option<Box<dyn super::Callback>>,
}

/// What a session remembers from one save to the next.
#[derive(Default)]
pub(super) struct Saves {
    pub(super) ledger: Ledger,
    /// What may be left out, as long as it does not change.
    pub(super) base: Base,
    /// The step of the checkpoint that is now on disk.
    pub(super) last_step: Option<usize>,
}
