//! Calling a device's own code.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::eager::{Scope, observers};
use crate::error::{Error, Result, error};

/// Runs code of the user's, out of sight of observers and scopes. A panic must not unwind through an update in place.
pub(super) fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let (_muted, _unscoped) = (observers::mute(), Scope::enter(None));
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(panicked(&*payload)))
}

fn panicked(payload: &(dyn Any + Send)) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str).or_else(|| payload.downcast_ref::<&str>().copied());
    error!(Internal, "it panicked: {}", text.unwrap_or("with no message"))
}
