//! How an op reaches a device: choosing one from the inputs and the scope, then calling its kernel.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::buffers::AnyBuffer;
use super::custom::Request;
use super::guarded::guarded;
use super::parallel::components_of;
use super::registry::Registered;
use super::{Device, plug_in};
use crate::eager::backend::{Backend, Remote, Runner, owner};
use crate::eager::context::Stage;
use crate::eager::{Call, Input, Line, Op, Scope};
use crate::error::{Error, Result, ensure, error};
use crate::state::variable::{ASSIGN, VariableCell};
use crate::tensor::{Spec, Tensor};

impl Backend for Registered {
    fn place(&self, op: &'static Op, inputs: &mut [Input], line: Line) -> Result<Runner> {
        if op.is_portable() {
            return Ok(Runner::Kernel);
        }
        // Derivatives are computed where the tensors are. All that a rule has in main memory is its own constants.
        let differentiating = Stage::current().follows_inputs;
        let scope = Scope::current().filter(|_| !differentiating).and_then(Device::of_backend);
        let homes = inputs.iter().map(|x| home(x)).collect::<Result<Vec<_>>>()?;
        let variable = inputs.iter().position(|x| is_variable(x));
        let target = (variable.map(|at| &homes[at]).or(scope.as_ref()))
            .or_else(|| homes.iter().find(|home| !home.is_main()))
            .map_or_else(|| Device::cpu(0), Device::clone);

        let strays: Vec<_> = (0..inputs.len()).filter(|&at| homes[at] != target).collect();
        for &at in &strays {
            let (input, home) = (&inputs[at], &homes[at]);
            let is_free = home.is_main() && input.rank() == 0;
            let is_invited = (home.is_main() && (differentiating || scope.is_some())) || scope.as_ref() == Some(home);
            if !(is_free || (!is_variable(input) && (is_invited || *op == ASSIGN))) {
                let anchor = variable.or_else(|| homes.iter().position(|home| *home == target));
                let anchor = anchor.map_or("the scope".to_owned(), |at| format!("input {at}"));
                let cure = if is_variable(input) { "`Device::place` moves variables" } else { "copy with `to_device`" };
                return Err(error!(InvalidArgument, "input {at} is on {home}, but {anchor} is on {target}: {cure}"));
            }
        }
        for at in strays {
            match inputs[at].handle::<VariableCell>() {
                // Such as an optimizer's count of steps, which is changed together with a weight.
                Some(cell) => *cell.lock() = target.import(&cell.get())?,
                // Tapes see the copy, so that the gradient comes back.
                None => inputs[at] = Input::Owned(target.copy_of(&inputs[at], line)?),
            }
        }
        Ok(Runner::Other(target.0))
    }

    fn execute(self: Arc<Self>, call: &mut Call) -> Result<Vec<Tensor>> {
        let device = Device(self);

        if plug_in::needs_no_kernel(call.op) || (device.is_main() && !call.op.has_registered_kernel()) {
            return call.run_kernel();
        }

        if call.op.facts.has_data_dependent_shapes {
            let mut inputs = call.inputs().map(Tensor::fetched).collect::<Result<Vec<_>>>()?;
            let outputs = Call { inputs: &mut inputs, audience: None, ..*call }.run_kernel()?;
            return outputs.iter().map(|output| device.import(output)).collect();
        }

        // A device takes and returns values, so a variable is changed only if the whole op succeeds.
        let variables: Vec<_> = (0..call.inputs.len()).filter(|&at| is_variable(call.input(at))).collect();
        let mut inputs: Vec<_> = call.inputs().cloned().collect();
        let mut locking_order = variables.clone();
        locking_order.sort_by_key(|&at| inputs[at].id());
        let distinct = locking_order.windows(2).all(|pair| inputs[pair[0]].id() != inputs[pair[1]].id());
        ensure!(distinct, "a variable is given twice");
        let mut values = Vec::new();
        for at in locking_order {
            let value = VariableCell::of(call.input(at))?.lock();
            inputs[at] = value.clone();
            values.push((at, value));
        }
        values.sort_by_key(|value| value.0);

        let specs = call.outputs.iter().chain(variables.iter().map(|&at| inputs[at].spec())).cloned().collect();
        let (op, attrs, line, signals) = (call.op, call.attrs.clone(), call.line, Arc::default());
        let request = Request { op, attrs, inputs, variables, outputs: specs, line, signals };
        let mut outputs = device.run(&request)?;
        if request.signals.ran_on_host.load(Relaxed) {
            call.audience.into_iter().for_each(|audience| audience.ran_on_host());
        }
        values.iter_mut().zip(outputs.drain(call.outputs.len()..)).for_each(|((_, value), new)| **value = new);
        Ok(outputs)
    }

    fn adopt(self: Arc<Self>, tensor: Tensor, line: Line) -> Result<Tensor> {
        Device(self).copy_of(&tensor, line)
    }

    fn fetch(&self, tensor: &Tensor) -> Result<Tensor> {
        guarded(|| self.driver.send(tensor)).map_err(|error| error.context(format_args!("copying from {}", self.name)))
    }

    fn inspect(&self, tensor: &Tensor) -> Option<Tensor> {
        let values = guarded(|| {
            let parts = components_of(tensor).iter().map(|x| Device::cpu(0).import(x)).collect::<Result<Vec<_>>>()?;
            Ok(if let [only] = &*parts { only.clone() } else { Tensor::stack(&parts, 0) })
        });
        values.ok()
    }

    fn device(&self) -> String {
        self.name.to_string()
    }

    fn summary(&self, tensor: &Tensor) -> Option<String> {
        guarded(|| Ok(self.driver.describe(tensor))).unwrap_or_else(|error| Some(format!("<{error}>")))
    }
}

impl Device {
    /// `None` for a tracer.
    pub(crate) fn of_backend(backend: Arc<dyn Backend>) -> Option<Self> {
        (backend as Arc<dyn Any + Send + Sync>).downcast().ok().map(Self)
    }

    /// A tensor's values on this device, unseen by observers.
    pub(crate) fn import(&self, tensor: &Tensor) -> Result<Tensor> {
        let home = tensor.device();
        if home == *self {
            return Ok(tensor.alias());
        }
        // Such components may be able to copy from each other.
        if let Some(components) = self.components().filter(|_| self.compiles() && home.components().is_none()) {
            let parts = components.iter().map(|device| device.import(tensor)).collect::<Result<Vec<_>>>()?;
            return self.wrap(Box::new(parts), tensor.spec());
        }
        let in_context = |error: Error| error.context(format_args!("copying to {self}"));
        if !home.is_main()
            && let Some(buffer) = guarded(|| self.0.driver.receive_from(&*home.0.driver, tensor)).map_err(in_context)?
        {
            return self.wrap(buffer, tensor.spec());
        }
        let values = tensor.fetched()?;
        let buffer = match self.tiny_copy(&values)? {
            Some(shared) => Box::new(shared),
            None => guarded(|| self.0.driver.receive(&values)).map_err(in_context)?,
        };
        self.wrap(buffer, tensor.spec())
    }

    /// Runs an op whose inputs are all on this device.
    pub(super) fn run(&self, request: &Request) -> Result<Vec<Tensor>> {
        let (op, dtype, specs) = (request.op, request.dtype(), &request.outputs);
        let outputs = guarded(|| {
            let buffers = match plug_in::find(op, self.device_type(), dtype) {
                Some(kernel) => kernel.run(request)?,
                None => match self.run_compiled(request)? {
                    Some(outputs) => return Ok(outputs),
                    None if self.0.driver.takes(op, dtype) => self.0.driver.run(request)?,
                    None => return Err(self.no_kernel(op, dtype)),
                },
            };
            self.wrap_all(buffers, specs.iter())
        });
        outputs.map_err(|error| error.context(format_args!("on {self}")))
    }

    pub(super) fn wrap_all<'a>(
        &self,
        buffers: Vec<AnyBuffer>,
        specs: impl ExactSizeIterator<Item = &'a Spec>,
    ) -> Result<Vec<Tensor>> {
        if buffers.len() != specs.len() {
            let specs: Vec<_> = specs.collect();
            return Err(error!(Internal, "the kernel returned {} buffers for outputs {specs:?}", buffers.len()));
        }
        buffers.into_iter().zip(specs).map(|(buffer, spec)| self.wrap(buffer, spec)).collect()
    }

    pub(crate) fn wrap(&self, buffer: AnyBuffer, spec: &Spec) -> Result<Tensor> {
        let tensor = buffer.downcast_ref::<Tensor>();
        if self.device_type() == "CPU" {
            let tensor = tensor.ok_or_else(|| error!(Internal, "a kernel for the CPU must return `Tensor`s"))?;
            if tensor.spec() != spec || tensor.is_opaque() {
                let (returned, home) = (tensor.spec(), tensor.device());
                return Err(error!(Internal, "the kernel returned {returned} on {home} for an output of {spec}"));
            }
        }
        Ok(match tensor.filter(|_| self.is_main()) {
            Some(tensor) => tensor.alias(),
            None => Remote { value: buffer, backend: self.0.clone() }.into_tensor(spec.clone()),
        })
    }
}

fn is_variable(tensor: &Tensor) -> bool {
    tensor.handle::<VariableCell>().is_some()
}

fn home(tensor: &Tensor) -> Result<Device> {
    let traced = || error!(FailedPrecondition, "a traced tensor cannot join an op on a device: place the whole call");
    owner(tensor).map_or_else(|| Ok(Device::cpu(0)), |backend| Device::of_backend(backend).ok_or_else(traced))
}
