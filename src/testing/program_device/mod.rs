//! A device that takes only whole programs. It uses nothing that a device of yours could not.

mod interpret;
mod windows;

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::device::{CustomDevice, Device, DeviceCall, Executable, Operation, Program, ProgramCall};
use crate::function::Primitive;
use crate::{Code, Error, Result, Spec, Tensor};

/// A device that [compiles](CustomDevice::compiles), for testing decompositions and code that is meant for an
/// accelerator. It interprets each program, primitive by primitive, and leaves factorisations to the host.
///
/// It is strict where hardware would be silent: a buffer that was donated can never be read again. Clones share their
/// [`Activity`].
///
/// ```
/// use gradtape::{prelude::*, testing::ProgramDevice};
///
/// let watched = ProgramDevice::new();
/// let x = Tensor::new([1.0, 2.0]).to_device(&watched.register());
/// let y = function(|[x]| x.softmax(0).sum(..)).call([&x])?;
/// assert!((y.item::<f64>() - 1.0).abs() < 1e-12);
/// assert_eq!(watched.take_activity().runs, 1);
/// # Ok::<(), gradtape::Error>(())
/// ```
#[derive(Clone)]
pub struct ProgramDevice {
    lowers: fn(&Operation, bool) -> bool,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    activity: Activity,
    runs_until_failure: Option<usize>,
}

/// What a [`ProgramDevice`] has been asked to do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Activity {
    /// The programs that it compiled.
    pub compiled: Vec<Program>,
    /// How many times it ran one.
    pub runs: usize,
    /// How many arguments were donated.
    pub donations: usize,
    /// How many tensors were copied from main memory.
    pub copies_in: usize,
    /// How many were copied to main memory. For hardware, each is a wait.
    pub copies_out: usize,
    /// The ops that no program could hold, in the order in which they ran.
    pub on_host: Vec<&'static str>,
}

/// The buffer of a [`ProgramDevice`]. It is empty once it has been donated.
pub struct ProgramBuffer(Mutex<Option<Tensor>>);

impl ProgramDevice {
    /// A device that lowers every primitive but the factorisations, and no fused op.
    pub fn new() -> Self {
        Self { lowers: |_, by_default| by_default, state: Arc::default() }
    }

    /// Lets `lowers` decide which operations it takes, given what it would say by default. It runs a fused op by its
    /// kernel, and cannot run a factorisation as a primitive.
    pub fn lowering(self, lowers: fn(&Operation, bool) -> bool) -> Self {
        Self { lowers, ..self }
    }

    /// Registers a clone as `PROGRAM:N`, with a new `N`.
    pub fn register(&self) -> Device {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        loop {
            if let Ok(device) = Device::register(&format!("PROGRAM:{}", NEXT.fetch_add(1, Relaxed)), self.clone()) {
                return device;
            }
        }
    }

    /// What it has done since this was last called.
    pub fn take_activity(&self) -> Activity {
        std::mem::take(&mut lock(&self.state).activity)
    }

    /// Makes one run fail with `ResourceExhausted`, after so many more have succeeded.
    pub fn fail_after(&self, runs: usize) {
        lock(&self.state).runs_until_failure = Some(runs);
    }
}

impl Default for ProgramDevice {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ProgramDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProgramDevice").finish_non_exhaustive()
    }
}

impl CustomDevice for ProgramDevice {
    type Buffer = ProgramBuffer;

    fn copy_in(&self, tensor: &Tensor) -> Result<ProgramBuffer> {
        lock(&self.state).activity.copies_in += 1;
        Ok(ProgramBuffer::new(tensor.stop_gradient()))
    }

    fn copy_out(&self, buffer: &ProgramBuffer, _: &Spec) -> Result<Tensor> {
        lock(&self.state).activity.copies_out += 1;
        buffer.read()
    }

    fn copy_from(&self, _: &Self, buffer: &ProgramBuffer, _: &Spec) -> Result<Option<ProgramBuffer>> {
        Ok(Some(ProgramBuffer::new(buffer.read()?)))
    }

    fn execute(&self, call: &DeviceCall<ProgramBuffer>) -> Result<Vec<ProgramBuffer>> {
        lock(&self.state).activity.on_host.push(call.op().name());
        call.run_on_cpu(self)
    }

    fn compiles(&self) -> bool {
        true
    }

    fn lowers(&self, operation: &Operation, _: &[&Spec], _: &[Spec]) -> bool {
        use Primitive::{Cholesky, Eigh, Lu, Qr, SolveTriangular, Svd};
        let by_default = match operation {
            Operation::Primitive(Cholesky | SolveTriangular { .. } | Lu | Qr | Eigh { .. } | Svd { .. }) => false,
            Operation::Primitive(_) => true,
            Operation::Fused(..) => false,
        };
        (self.lowers)(operation, by_default)
    }

    fn compile(&self, program: &Program) -> Result<Box<dyn Executable<ProgramBuffer>>> {
        lock(&self.state).activity.compiled.push(program.clone());
        Ok(Box::new(Interpreted { program: program.clone(), state: self.state.clone() }))
    }
}

struct Interpreted {
    program: Program,
    state: Arc<Mutex<State>>,
}

impl Executable<ProgramBuffer> for Interpreted {
    fn run(&self, call: &ProgramCall<ProgramBuffer>) -> Result<Vec<ProgramBuffer>> {
        let mut state = lock(&self.state);
        let runs_left = state.runs_until_failure;
        state.runs_until_failure = runs_left.and_then(|runs| runs.checked_sub(1));
        if runs_left == Some(0) {
            return Err(Error::new(Code::ResourceExhausted, "the device was told to fail this run"));
        }
        drop(state);

        let arguments = call.arguments().iter().map(|buffer| buffer.read()).collect::<Result<_>>()?;
        let outputs = interpret::run(&self.program, arguments)?;
        let activity = &mut lock(&self.state).activity;
        activity.runs += 1;
        for &(parameter, _) in self.program.donations().iter().filter(|donation| call.is_donated(donation.0)) {
            *lock(&call.arguments()[parameter].0) = None;
            activity.donations += 1;
        }
        Ok(outputs.into_iter().map(ProgramBuffer::new).collect())
    }
}

impl ProgramBuffer {
    fn new(values: Tensor) -> Self {
        Self(Mutex::new(Some(values)))
    }

    fn read(&self) -> Result<Tensor> {
        lock(&self.0).clone().ok_or_else(|| Error::new(Code::Internal, "a buffer is read after it was donated"))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
