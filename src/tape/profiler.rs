//! Where the time goes, by op and pass.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use hashbrown::HashMap;

use crate::eager::context::{Differentiated, Stage};
use crate::eager::observers::{Event, Fork, Observer, Registration, Role};
use crate::eager::{Input, Line, Op};
use crate::error::{Error, Result};
use crate::platform::Instant;

/// Later kernels are left out of the trace, which viewers could not open, but still count in the totals.
const MOST_SPANS: usize = 500_000;

/// Times the kernel of every op on this thread and in its [`par_map`](crate::par_map)s.
///
/// ```
/// use gradtape::{Profiler, prelude::*};
///
/// let profiler = Profiler::new();
/// grad(&Tensor::ones([64, 64], DType::F32), |x| x.matmul(x).tanh())?;
/// let profile = profiler.finish();
/// println!("{profile}");
/// assert!(profile.rows().iter().any(|row| (row.op, row.pass) == ("MatMul", "backward")));
/// # Ok::<(), gradtape::Error>(())
/// ```
#[must_use = "call `finish` for the profile"]
pub struct Profiler(Registration<Timer>);

impl Profiler {
    /// Starts timing.
    pub fn new() -> Self {
        Self(Timer::start(Arc::default(), Instant::now()))
    }

    /// Stops, and returns what was measured.
    pub fn finish(self) -> Profile {
        let Timer { profile, origin, .. } = &self.0.observer;
        Profile {
            elapsed: origin.elapsed(),
            ..std::mem::take(&mut profile.lock().unwrap_or_else(PoisonError::into_inner))
        }
    }
}

impl Default for Profiler {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profiler").finish_non_exhaustive()
    }
}

/// What a [`Profiler`] measured. It prints as a table, longest first.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    rows: BTreeMap<(&'static str, &'static str), ProfileRow>,
    spans: Vec<Span>,
    elapsed: Duration,
}

/// One op type in one pass. The kernels that an op's derivative runs count for that op.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProfileRow {
    /// The op's type.
    pub op: &'static str,
    /// `forward`, `backward` or `tangent`.
    pub pass: &'static str,
    /// How many kernels ran.
    pub kernels: usize,
    /// Their time together. Elementwise ops on scalars are quicker than the clock, and add none.
    pub time: Duration,
    /// How many of the kernels a device left to the host, with copies both ways.
    pub on_host: usize,
}

#[derive(Clone, Debug)]
struct Span {
    kernel: &'static Op,
    row: (&'static str, &'static str),
    line: Line,
    thread: ThreadId,
    start: Duration,
    time: Duration,
}

impl Profile {
    /// Each op type and pass, longest first.
    pub fn rows(&self) -> Vec<ProfileRow> {
        let mut rows: Vec<_> = self.rows.values().cloned().collect();
        rows.sort_by_key(|row| Reverse(row.time));
        rows
    }

    /// Writes the first 500,000 timed kernels in the Trace Event format, which Perfetto and `chrome://tracing` open.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn write_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let (mut json, mut threads) = (String::from("{\"traceEvents\":["), HashMap::new());
        for (index, span) in self.spans.iter().enumerate() {
            let Span { kernel, row: (op, pass), line, .. } = *span;
            let [name, op, line] = [kernel.name(), op, &line.to_string()].map(quoted);
            let [ts, dur] = [span.start, span.time].map(|time| time.as_secs_f64() * 1e6);
            let (separator, next) = (if index == 0 { "\n" } else { ",\n" }, threads.len());
            let tid = threads.entry(span.thread).or_insert(next);
            let _ = write!(json, r#"{separator}{{"name":{name},"cat":"{pass}","ph":"X","ts":{ts:.3},"dur":{dur:.3},"#);
            let _ = write!(json, r#""pid":0,"tid":{tid},"args":{{"op":{op},"line":{line}}}}}"#);
        }
        std::fs::write(&path, json + "\n]}\n").map_err(|error| Error::from(error).context(path.as_ref().display()))
    }
}

/// A JSON string.
fn quoted(text: &str) -> String {
    let escaped = |c| if matches!(c, '"' | '\\' | ..' ') { format!("\\u{:04x}", c as u32) } else { c.to_string() };
    format!("\"{}\"", text.chars().map(escaped).collect::<String>())
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rows, milliseconds) = (self.rows(), |time: Duration| time.as_secs_f64() * 1e3);
        let total = milliseconds(rows.iter().map(|row| row.time).sum());
        let width = rows.iter().map(|row| row.op.len()).fold(2, usize::max);
        writeln!(f, "{:width$}  {:8}  {:>8}  {:>10}  {:>6}", "op", "pass", "kernels", "ms", "share")?;
        for ProfileRow { op, pass, kernels, time, on_host } in rows {
            let (time, share) = (milliseconds(time), 100.0 * milliseconds(time) / total.max(f64::MIN_POSITIVE));
            let note = if on_host > 0 { format!("  {on_host} on the host") } else { String::new() };
            writeln!(f, "{op:width$}  {pass:8}  {kernels:8}  {time:10.3}  {share:5.1}%{note}")?;
        }
        write!(f, "{total:.3} ms in kernels, of {:.3} ms elapsed", milliseconds(self.elapsed))
    }
}

struct Timer {
    profile: Arc<Mutex<Profile>>,
    origin: Instant,
    /// The kernel that is running, and since when.
    running: Cell<Option<(&'static Op, Instant)>>,
    is_on_host: Cell<bool>,
}

impl Timer {
    fn start(profile: Arc<Mutex<Profile>>, origin: Instant) -> Registration<Self> {
        Registration::new(Role::Checker, |_| Self {
            profile,
            origin,
            running: Cell::new(None),
            is_on_host: Cell::new(false),
        })
    }
}

impl Observer for Timer {
    fn needs_input(&self, _: &'static Op, _: &[Input], _: usize) -> bool {
        false
    }

    fn starting(&self, op: &'static Op, _: &[Input]) {
        self.running.set(Some((op, Instant::now())));
    }

    fn ran_on_host(&self) {
        self.is_on_host.set(true);
    }

    fn observe(&self, event: &Event) -> Result<()> {
        let timed = self.running.take().filter(|running| running.0 == event.op).map(|(_, at)| (at, at.elapsed()));
        let row @ (op, pass) = match Stage::current().rule {
            Some(Differentiated { op, pass, .. }) => (op.name(), pass.name()),
            None => (event.op.name(), "forward"),
        };
        let profile = &mut *self.profile.lock().unwrap_or_else(PoisonError::into_inner);
        let total =
            profile.rows.entry(row).or_insert(ProfileRow { op, pass, kernels: 0, time: Duration::ZERO, on_host: 0 });
        total.kernels += 1;
        total.on_host += usize::from(self.is_on_host.take());
        if let Some((at, time)) = timed {
            total.time += time;
            if profile.spans.len() < MOST_SPANS {
                let (thread, start) = (thread::current().id(), at - self.origin);
                profile.spans.push(Span { kernel: event.op, row, line: event.line, thread, start, time });
            }
        }
        Ok(())
    }

    fn fork(&self) -> Option<Fork> {
        let (profile, origin) = (self.profile.clone(), self.origin);
        Some(Box::new(move || Box::new(Self::start(profile.clone(), origin))))
    }
}
