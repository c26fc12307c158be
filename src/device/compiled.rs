//! How a routine is loaded and run on a device that compiles.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::buffers::{Shared, any_buffer_of};
use super::custom::{Request, kernel_dtype};
use super::executable::AnyExecutable;
use super::guarded::guarded;
use super::loaded::{Loaded, OpCall};
use super::parallel::components_of;
use super::routine::{Routine, Source};
use super::{Device, Operation, Program, lock, plug_in};
use crate::eager::backend::Remote;
use crate::eager::{Line, Op};
use crate::error::{Error, Result, error};
use crate::tensor::{Spec, Tensor};

/// The most elements of a tensor whose copy on the device is kept for the next time.
const TINY: usize = 16;
/// How many times the functions of one line may be compiled before the user is told.
const MANY_COMPILATIONS: usize = 16;

/// What a run of a routine came to.
pub(crate) struct Outcome {
    pub(crate) results: Vec<Tensor>,
    /// The first check that failed, if the status could be read. The results hold the variables as they were then.
    pub(crate) status: Result<Option<Error>>,
}

impl Device {
    /// Whether it runs ops and traced functions as [compiled programs](super::CustomDevice::compiles).
    pub fn compiles(&self) -> bool {
        self.0.driver.takes_programs()
    }

    /// Whether a tensor is a buffer of this device.
    pub(crate) fn holds(&self, tensor: &Tensor) -> bool {
        tensor.handle::<Remote>().is_some_and(|it| std::ptr::addr_eq(Arc::as_ptr(&it.backend), Arc::as_ptr(&self.0)))
    }

    pub(crate) fn lowers(&self, operation: &Operation, operands: &[&Spec], results: &[Spec]) -> Result<bool> {
        guarded(|| Ok(self.0.driver.takes_operation(operation, operands, results)))
    }

    /// Whether the user has registered a kernel that must run such a call here.
    pub(crate) fn has_registered_kernel(&self, op: &Op, operands: &[&Spec], results: &[Spec]) -> bool {
        let dtype = kernel_dtype(operands, results);
        let devices = self.components().unwrap_or(std::slice::from_ref(self));
        devices.iter().any(|device| plug_in::find(op, device.device_type(), dtype).is_some())
    }

    pub(crate) fn load(&self, routine: Routine) -> Result<Loaded> {
        let mut is_new = false;
        let program = Some(&routine.program).filter(|program| !program.outputs().is_empty());
        let executable = program.map(|program| self.executable(program, &mut is_new)).transpose()?;
        let constants = routine.constants.iter().map(|constant| self.shared_copy(&*constant.fetched()?));
        Ok(Loaded { constants: constants.collect::<Result<_>>()?, routine, executable, is_new })
    }

    pub(super) fn executable(&self, program: &Program, is_new: &mut bool) -> Result<Arc<dyn AnyExecutable>> {
        let compile = || {
            *is_new = true;
            let executable = guarded(|| self.0.driver.compiled(program));
            Ok((program.clone(), executable.map_err(|error| error.context(format_args!("compiling for {self}")))?))
        };
        self.0.compiled.executables.get_or_make(program, |known| known == program, compile)
    }

    /// Counts a compilation of the function that was traced at `line`, and says once if there have been many.
    pub(crate) fn note_compilation(&self, line: Line) {
        let mut counts = lock(&self.0.compiled.compilations);
        let count = counts.entry(line).or_default();
        *count += 1;
        if *count == MANY_COMPILATIONS {
            eprintln!(
                "gradtape: the function at {line} has been compiled {count} times for {self}. Each new shape or dtype \
                 of an argument, and each new value that it captures, is a new program: pad arguments to a few shapes, \
                 and pass what changes as an argument or a variable"
            );
        }
    }

    /// Runs a routine on arguments that are here. It waits for the device only if the routine has checks. A check that
    /// fails is blamed on `line`, if that is given.
    pub(crate) fn launch(
        &self,
        loaded: &Loaded,
        arguments: &[&Tensor],
        donated: &[bool],
        line: Option<Line>,
    ) -> Result<Outcome> {
        let Routine { program, results, checks, .. } = &loaded.routine;
        let mut outputs = Vec::new();
        if let Some(executable) = &loaded.executable {
            let constants = loaded.constants.iter().map(|constant| &*constant.0 as &dyn Any);
            let buffers: Vec<_> = arguments.iter().map(|x| any_buffer_of(x)).chain(constants).collect();
            let specs = program.outputs().iter().map(|&output| program.spec(output));
            outputs = self.wrap_all(guarded(|| executable.run(&buffers, donated))?, specs)?;
        }
        let result = |source: &Source| match *source {
            Source::Argument(at) => arguments[at].alias(),
            Source::Output(at) => Tensor::clone(&outputs[at]),
        };
        let mut results: Vec<_> = results.iter().map(result).collect();
        let status = results.pop_if(|_| !checks.is_empty()).map_or(Ok(None), |it| loaded.first_failure(&it, line));
        Ok(Outcome { results, status })
    }

    /// Runs an op as a program, unless the device takes none or no program can hold the op.
    pub(super) fn run_compiled(&self, request: &Request) -> Result<Option<Vec<Tensor>>> {
        let Some(lower) = self.0.lower_op else { return Ok(None) };
        let (op, attrs, variables) = (request.op, &request.attrs, &request.variables);
        let specs = || request.inputs.iter().map(Tensor::spec);
        // Such an op is for the host, and its attributes, as a key, would keep whatever they hold alive.
        if op.decomposition().is_none() && attrs.has_objects() {
            return Ok(None);
        }
        let fits = |known: &OpCall| {
            known.op == op
                && specs().eq(&known.inputs)
                && known.variables == *variables
                && known.attrs.is_identical(attrs)
        };
        let make = || {
            let (attrs, inputs, variables) = (attrs.clone(), specs().cloned().collect(), variables.clone());
            let call = OpCall { op, attrs, inputs, variables };
            let loaded = lower(self, &call, request.line)?.map(|routine| self.load(routine)).transpose()?;
            Ok((call, loaded.map(Arc::new)))
        };
        let Some(loaded) = self.0.compiled.ops.get_or_make(Digest(request), fits, make)? else { return Ok(None) };
        let outcome = self.launch(&loaded, &request.inputs.iter().collect::<Vec<_>>(), &[], Some(request.line))?;
        outcome.status?.map_or(Ok(Some(outcome.results)), Err)
    }

    /// The buffer for a scalar or the like from main memory, which is copied only the first time that it is seen.
    pub(super) fn tiny_copy(&self, tensor: &Tensor) -> Result<Option<Shared>> {
        if tensor.numel() > TINY || !self.compiles() {
            return Ok(None);
        }
        let tensor = tensor.row_major()?;
        let (spec, bytes) = (tensor.spec(), tensor.as_bytes());
        let fits = |known: &(Spec, Vec<u8>)| known.0 == *spec && known.1 == bytes;
        let make = || Ok(((spec.clone(), bytes.to_vec()), self.shared_copy(&tensor.copied()?)?));
        self.0.compiled.tiny_copies.get_or_make((spec, bytes), fits, make).map(Some)
    }

    fn shared_copy(&self, tensor: &Tensor) -> Result<Shared> {
        let buffer = guarded(|| self.0.driver.receive(tensor));
        Ok(Shared(buffer.map_err(|error| error.context(format_args!("copying to {self}")))?.into()))
    }
}

impl Loaded {
    fn first_failure(&self, status: &Tensor, line: Option<Line>) -> Result<Option<Error>> {
        for status in components_of(status) {
            let status = status.fetched()?.to_vec::<i64>();
            if status[0] != 0 {
                let check = self.routine.checks.get((status[0] as usize).wrapping_sub(1));
                let check = check.ok_or_else(|| error!(Internal, "a program returned the status {status:?}"))?;
                return check.error(&status[1..], line.unwrap_or(check.line)).map(Some);
            }
        }
        Ok(None)
    }
}

struct Digest<'a>(&'a Request);

impl Hash for Digest<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.op.index().hash(state);
        self.0.inputs.iter().for_each(|input| input.spec().hash(state));
        self.0.attrs.hash_into(state);
    }
}
