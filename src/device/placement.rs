//! Putting tensors, variables and ops on a device.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;

use super::Device;
use super::parallel::surviving;
use crate::eager::backend::{Backend, owner};
use crate::eager::facts::{AxisMap, Crossing};
use crate::eager::{AttrType, Attrs, Call, Line, Op, Scope, attrs, define_ops, execute};
use crate::error::{OrPanic, Result, ensure, error};
use crate::ops::like_input;
use crate::state::{Module, Variable};
use crate::tensor::Tensor;

define_ops!(
    /// The gradient goes back to `from`.
    pub(crate) static TO_DEVICE: Op = Op::new("ToDevice", 1..=1, like_input, to_device)
        .with_attrs(&[("from", AttrType::Object), ("to", AttrType::Object)])
        .portable()
        .with_axes(AxisMap::Leading(0))
        .crossing_devices(Crossing::To("to"))
        .on_host();
);

impl Tensor {
    /// The device that holds this tensor.
    pub fn device(&self) -> Device {
        owner(self)
            .map(|it| it.destination(self).unwrap_or(it))
            .and_then(Device::of_backend)
            .unwrap_or_else(|| Device::cpu(0))
    }

    /// A copy on `device`, through which gradients pass, or this same tensor if it is there already.
    ///
    /// # Panics
    /// If either device fails to copy.
    #[track_caller]
    pub fn to_device(&self, device: &Device) -> Tensor {
        self.try_to_device(device).or_panic()
    }

    /// [`to_device`](Self::to_device), with an error in place of the panic.
    #[track_caller]
    pub fn try_to_device(&self, device: &Device) -> Result<Tensor> {
        device.copy_of(self, Location::caller())
    }
}

impl Variable {
    /// The device that holds the value, and runs the ops that change it. A variable starts on that of its first
    /// value, or of the [scope](Device::scope) in which it is made, and [`Device::place`] moves it.
    pub fn device(&self) -> Device {
        self.handle().device()
    }
}

/// Runs this thread's ops on a device until it is dropped. See [`Device::scope`].
#[must_use = "the scope ends as soon as this is dropped"]
pub struct DeviceScope {
    _scope: Scope,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl fmt::Debug for DeviceScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DeviceScope")
    }
}

impl Device {
    /// Runs this thread's ops here until the guard is dropped, and puts new variables here. The newest scope counts.
    ///
    /// Inputs in main memory are copied in, and their gradients back. A variable is still changed where it lives, and
    /// a backward pass runs where its forward pass did.
    ///
    /// # Panics
    /// Within a function that is being traced.
    #[track_caller]
    pub fn scope(&self) -> DeviceScope {
        let tracing = Scope::current().is_some_and(|backend| Self::of_backend(backend).is_none());
        assert!(!tracing, "a traced function cannot enter the scope of {self}: enter it around the call");
        DeviceScope { _scope: Scope::enter(Some(self.0.clone())), _stays_on_its_thread: PhantomData }
    }

    /// Moves every variable of a model, an optimizer or a generator here. Their clones move with them.
    ///
    /// If a component of a parallel device has failed, they take the values of the others.
    ///
    /// # Errors
    /// If a copy fails. Then none has moved.
    pub fn place(&self, module: &(impl Module + ?Sized)) -> Result<()> {
        let variables = module.named_variables();
        let copy = |(name, variable): &(String, Variable)| {
            let value = variable.cell().get();
            self.import(&value)
                .or_else(|error| self.import(&surviving(&value).ok_or(error)?))
                .map_err(|error| error.context(format_args!("`{name}`")))
        };
        let values = variables.iter().map(copy).collect::<Result<Vec<_>>>()?;
        variables.iter().zip(values).for_each(|((_, variable), value)| *variable.cell().lock() = value);
        Ok(())
    }

    pub(super) fn copy_of(&self, tensor: &Tensor, line: Line) -> Result<Tensor> {
        let from = tensor.device();
        if from == *self {
            return Ok(tensor.clone());
        }
        let attrs = attrs!(from = Arc::new(from), to = Arc::new(self.clone()));
        Ok(execute(&TO_DEVICE, &mut [tensor.into()], &attrs, line)?.remove(0))
    }

    /// Where an output of a call will be, as far as a tracer can tell.
    pub(crate) fn of_output(call: &Call, index: usize) -> Option<Arc<dyn Backend>> {
        let device = match call.op.facts.crossing {
            Some(Crossing::To(name)) => Self::in_attrs(call.attrs, name).ok()?.clone(),
            Some(Crossing::ToComponentsOf(name)) => Self::in_attrs(call.attrs, name).ok()?.components()?[index].clone(),
            Some(Crossing::AndBack) | None => {
                return call
                    .inputs()
                    .find_map(|x| owner(x).and_then(|it| it.destination(x).or_else(|| Some(Self::of_backend(it)?.0))));
            }
        };
        (!device.is_main()).then_some(device.0)
    }

    pub(crate) fn in_attrs<'a>(attrs: &'a Attrs, name: &str) -> Result<&'a Self> {
        attrs.object(name).ok_or_else(|| error!(InvalidArgument, "the attribute `{name}` must be a `Device`"))
    }
}

fn to_device(call: &mut Call) -> Result<Vec<Tensor>> {
    let (x, from, to) = (call.input(0), Device::in_attrs(call.attrs, "from")?, Device::in_attrs(call.attrs, "to")?);
    // A traced tensor passes for one in main memory. That matters only where the gradient depends on it.
    let is_as_declared = x.device() == *from || (x.device().components().is_none() && from.components().is_none());
    ensure!(is_as_declared, "the copy is from {from}, but the tensor is on {}", x.device());
    Ok(vec![to.import(x)?])
}
