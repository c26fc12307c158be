//! What WebAssembly lacks. The standard library compiles calls to these there, and panics when they run.

use std::ops::Sub;
use std::time::Duration;

const HAS_CLOCK: bool = !cfg!(all(target_family = "wasm", target_os = "unknown"));

/// Whether there are threads and a process id.
#[cfg(feature = "io")]
pub(crate) const IS_PROCESS: bool = !cfg!(target_family = "wasm");

/// A point in time. Where there is no clock, no time passes.
#[derive(Clone, Copy)]
pub(crate) struct Instant(Option<std::time::Instant>);

impl Instant {
    pub(crate) fn now() -> Self {
        Self(HAS_CLOCK.then(std::time::Instant::now))
    }

    pub(crate) fn elapsed(self) -> Duration {
        Self::now() - self
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.zip(earlier.0).map_or(Duration::ZERO, |(later, earlier)| later - earlier)
    }
}

/// The time since 1970, or zero where there is no clock.
#[cfg(feature = "io")]
pub(crate) fn unix_time() -> Duration {
    if HAS_CLOCK { std::time::UNIX_EPOCH.elapsed().unwrap_or_default() } else { Duration::ZERO }
}

#[cfg(feature = "io")]
pub(crate) fn process_id() -> u32 {
    if IS_PROCESS { std::process::id() } else { 0 }
}
