//! Carries a thread's context to work that may run on another.

use std::sync::Arc;

use super::backend::Backend;
use super::context::{Differentiated, Modes, Stage};
use super::narrowed::Narrowed;
use super::observer::{Fork, Observer};
use super::observers::{self, Audience};
use super::scope::Scope;

/// A thread's checkers, scope, stage and modes. Tapes and accumulators stay on their own thread.
pub(crate) struct Snapshot {
    checkers: Vec<Fork>,
    scope: Option<Arc<dyn Backend>>,
    stage: Stage,
    resumed: Option<Differentiated>,
    modes: Modes,
    narrowed: Option<Narrowed>,
}

impl Snapshot {
    pub(crate) fn take() -> Self {
        Self {
            checkers: Audience::current().iter().flat_map(Audience::checkers).filter_map(Observer::fork).collect(),
            scope: Scope::current(),
            stage: Stage::current(),
            resumed: Differentiated::resumed(),
            modes: Modes::current(),
            narrowed: Narrowed::current(),
        }
    }

    /// Runs `body` in this context, alike on the thread that took it and on any other.
    pub(crate) fn within<R>(&self, body: impl FnOnce() -> R) -> R {
        let _observers = (observers::mute(), self.checkers.iter().map(|fork| fork()).collect::<Vec<_>>());
        let _scope = Scope::enter(self.scope.clone());
        let _pass = (self.stage.enter(), Differentiated::resume(self.resumed), self.modes.enter());
        let _copies = Narrowed::keep_in(self.narrowed.clone());
        body()
    }
}
