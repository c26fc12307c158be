//! The trait that a device implements, and what it is given.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::buffers::{AnyBuffer, buffer_of, erased};
use super::executable::{AnyExecutable, Executable};
use super::program::{Operation, Program};
use crate::eager::{Attrs, Call, Input, Line, Op};
use crate::error::{Result, ensure, error};
use crate::state::Variable;
use crate::tensor::{DType, Spec, Tensor};

/// Hardware, or anything else that keeps tensors and runs ops. [`Device::register`](super::Device::register) puts one
/// to work, and tapes, gradient functions, optimizers and traced functions then run on it unchanged.
///
/// The methods may be called from several threads at once. An error or a panic in one fails the op that called it.
///
/// ```
/// use gradtape::device::{CustomDevice, Device, DeviceCall};
/// use gradtape::{Result, Spec, prelude::*};
///
/// /// Keeps every value as an f64, negates by itself, and leaves other ops to the CPU.
/// struct Wide;
///
/// impl CustomDevice for Wide {
///     type Buffer = Vec<f64>;
///
///     fn copy_in(&self, tensor: &Tensor) -> Result<Vec<f64>> {
///         Ok(tensor.cast(DType::F64).to_vec())
///     }
///
///     fn copy_out(&self, buffer: &Vec<f64>, spec: &Spec) -> Result<Tensor> {
///         Ok(Tensor::from_vec(buffer.clone(), spec.shape())?.cast(spec.dtype()))
///     }
///
///     fn execute(&self, call: &DeviceCall<Vec<f64>>) -> Result<Vec<Vec<f64>>> {
///         match call.op().name() {
///             "Neg" => Ok(vec![call.input(0).iter().map(|x| -x).collect()]),
///             _ => call.run_on_cpu(self),
///         }
///     }
/// }
///
/// let wide = Device::register("WIDE:0", Wide)?;
/// let (tape, x) = (GradientTape::new(), Tensor::new([1.0, 2.0]).to_device(&wide));
/// tape.watch(&x);
/// assert_eq!(tape.gradient(&-x.square(), &x)?.to_vec::<f64>(), [-2.0, -4.0]);
/// # Ok::<(), gradtape::Error>(())
/// ```
pub trait CustomDevice: Send + Sync + 'static {
    /// What holds the elements of one tensor, which never change. Every buffer is dropped before its device.
    type Buffer: Send + Sync + 'static;

    /// A buffer with the values of a tensor in main memory, which may have any strides.
    fn copy_in(&self, tensor: &Tensor) -> Result<Self::Buffer>;

    /// The values in a buffer, as a tensor in main memory that has this spec.
    fn copy_out(&self, buffer: &Self::Buffer, spec: &Spec) -> Result<Tensor>;

    /// Runs an op for which no kernel is [registered](super::register_kernel), and returns a buffer for each of
    /// [`call.output_specs()`](DeviceCall::output_specs). A device that [compiles](Self::compiles) is given only
    /// the ops that no program can hold. By default it is [`run_on_cpu`](DeviceCall::run_on_cpu).
    fn execute(&self, call: &DeviceCall<Self::Buffer>) -> Result<Vec<Self::Buffer>> {
        call.run_on_cpu(self)
    }

    /// Whether [`execute`](Self::execute) takes this op for this [dtype](DeviceCall::dtype). By default it takes all.
    fn supports(&self, _op: &Op, _dtype: DType) -> bool {
        true
    }

    /// What to print for a tensor. By default its values are copied out and printed.
    fn summarize(&self, _buffer: &Self::Buffer, _spec: &Spec) -> Option<String> {
        None
    }

    /// A copy of a buffer of another device of this type that does not pass through main memory, if one can be made.
    fn copy_from(&self, _peer: &Self, _buffer: &Self::Buffer, _spec: &Spec) -> Result<Option<Self::Buffer>>
    where
        Self: Sized,
    {
        Ok(None)
    }

    /// For the components of a parallel device, when all are of this type and compile: the sum of their buffers on each of them,
    /// if it can be made without passing through main memory. Half floats are added in f32.
    fn all_reduce(_devices: &[&Self], _buffers: &[&Self::Buffer], _spec: &Spec) -> Result<Option<Vec<Self::Buffer>>>
    where
        Self: Sized,
    {
        Ok(None)
    }

    /// Whether ops and traced functions should come as programs, to [`compile`](Self::compile). By default they do not.
    /// The answer must never change.
    fn compiles(&self) -> bool {
        false
    }

    /// Whether a program may hold this operation on such operands. By default every primitive may, and no fused op.
    ///
    /// A fused op that is declined is decomposed. A primitive that is declined goes to [`execute`](Self::execute), as the
    /// op that it stands for, and the program is split around it.
    fn lowers(&self, operation: &Operation, _operands: &[&Spec], _results: &[Spec]) -> bool {
        matches!(operation, Operation::Primitive(_))
    }

    /// Makes a program ready to run. The result is kept, and used again for equal programs.
    fn compile(&self, _program: &Program) -> Result<Box<dyn Executable<Self::Buffer>>> {
        Err(error!(Unimplemented, "the device says that it `compiles`, but has no `compile`"))
    }
}

/// One call of an op on a device whose buffers are `B`s. It has passed the op's shape inference.
///
/// A device never changes a buffer. An op that changes variables, such as `AdamUpdate`, is given their values, and
/// has one more output for each: its new value.
pub struct DeviceCall<'a, B> {
    pub(super) request: &'a Request,
    buffers: Vec<&'a B>,
}

/// The same, for any type of buffer.
#[derive(Clone)]
pub(super) struct Request {
    pub(super) op: &'static Op,
    pub(super) attrs: Attrs,
    pub(super) inputs: Vec<Tensor>,
    /// Which inputs are the values of variables.
    pub(super) variables: Vec<usize>,
    pub(super) outputs: Vec<Spec>,
    pub(super) line: Line,
    pub(super) signals: Arc<Signals>,
}

/// What the devices that work on one request tell each other, and their caller.
#[derive(Default)]
pub(super) struct Signals {
    pub(super) cancelled: AtomicBool,
    /// Whether a device has left the op to the built-in kernel.
    pub(super) ran_on_host: AtomicBool,
}

impl<'a, B: 'static> DeviceCall<'a, B> {
    pub(super) fn new(request: &'a Request) -> Result<Self> {
        Ok(Self { request, buffers: request.inputs.iter().map(buffer_of).collect::<Result<_>>()? })
    }

    /// The op that is called.
    pub fn op(&self) -> &'static Op {
        self.request.op
    }

    /// The attributes.
    pub fn attrs(&self) -> &'a Attrs {
        &self.request.attrs
    }

    /// The buffer of one input.
    pub fn input(&self, index: usize) -> &'a B {
        self.buffers[index]
    }

    /// The dtype and shape of one input.
    pub fn input_spec(&self, index: usize) -> &'a Spec {
        self.request.inputs[index].spec()
    }

    /// The buffer and spec of each input.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = (&'a B, &'a Spec)> {
        self.buffers.iter().copied().zip(self.request.inputs.iter().map(Tensor::spec))
    }

    /// The dtype and shape of each buffer that must be returned.
    pub fn output_specs(&self) -> &'a [Spec] {
        &self.request.outputs
    }

    /// Which inputs are variables. The last outputs are their new values, in this order.
    pub fn variables(&self) -> &'a [usize] {
        &self.request.variables
    }

    /// The dtype by which a kernel is chosen: that of the first input, or failing that of the first output. A bool,
    /// such as the condition of `Select`, is passed over if another input follows that is not one.
    pub fn dtype(&self) -> DType {
        self.request.dtype()
    }

    /// Whether another component of a parallel device has failed, so that a long kernel may as well return.
    pub fn is_cancelled(&self) -> bool {
        self.request.signals.cancelled.load(Relaxed)
    }

    /// Copies the inputs out of `device`, runs the op's built-in kernel, and copies the outputs in.
    ///
    /// # Errors
    /// Those of the copies and of the kernel.
    pub fn run_on_cpu(&self, device: &(impl CustomDevice<Buffer = B> + ?Sized)) -> Result<Vec<B>> {
        self.request.signals.ran_on_host.store(true, Relaxed);
        let inputs = self.inputs().map(|(buffer, spec)| checked_copy(device.copy_out(buffer, spec)?, spec));
        let outputs = self.request.run_built_in(inputs.collect::<Result<_>>()?)?;
        outputs.iter().map(|output| device.copy_in(output)).collect()
    }
}

impl Request {
    pub(super) fn dtype(&self) -> DType {
        kernel_dtype(&self.inputs.iter().map(Tensor::spec).collect::<Vec<_>>(), &self.outputs)
    }

    /// The built-in kernel changes variables in place, so it is given some of its own.
    fn run_built_in(&self, mut inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let variables: Vec<_> = self.variables.iter().map(|&at| Variable::new(inputs[at].clone())).collect();
        self.variables.iter().zip(&variables).for_each(|(&at, variable)| inputs[at] = variable.handle().clone());
        let specs = &self.outputs[..self.outputs.len() - variables.len()];
        let mut inputs: Vec<_> = inputs.into_iter().map(Input::Owned).collect();
        let (op, attrs, line) = (self.op, &self.attrs, self.line);
        let mut outputs = Call { op, inputs: &mut inputs, attrs, outputs: specs, line, audience: None }.run_kernel()?;
        outputs.extend(variables.iter().map(|variable| variable.cell().get()));
        Ok(outputs)
    }
}

pub(super) fn kernel_dtype(inputs: &[&Spec], outputs: &[Spec]) -> DType {
    let spec = inputs.iter().find(|spec| spec.dtype() != DType::Bool).or(inputs.first());
    spec.copied().or(outputs.first()).map_or(DType::Bool, Spec::dtype)
}

fn checked_copy(copy: Tensor, spec: &Spec) -> Result<Tensor> {
    ensure!(copy.spec() == spec, "`copy_out` returned {} for a tensor of {spec}", copy.spec());
    ensure!(!copy.is_opaque(), "`copy_out` returned a tensor on {}, not in main memory", copy.device_name());
    Ok(copy)
}

/// A [`CustomDevice`] with any type of buffer.
pub(super) trait Driver: Any + Send + Sync {
    fn receive(&self, tensor: &Tensor) -> Result<AnyBuffer>;
    fn send(&self, tensor: &Tensor) -> Result<Tensor>;
    fn run(&self, request: &Request) -> Result<Vec<AnyBuffer>>;
    fn takes(&self, op: &Op, dtype: DType) -> bool;
    fn describe(&self, tensor: &Tensor) -> Option<String>;
    fn receive_from(&self, peer: &dyn Driver, tensor: &Tensor) -> Result<Option<AnyBuffer>>;
    /// This is the first of the `drivers`, each of which holds one of the `parts`.
    fn sum_among(&self, drivers: &[&dyn Driver], parts: &[Tensor]) -> Result<Option<Vec<AnyBuffer>>>;
    fn takes_programs(&self) -> bool;
    fn takes_operation(&self, operation: &Operation, operands: &[&Spec], results: &[Spec]) -> bool;
    fn compiled(&self, program: &Program) -> Result<Arc<dyn AnyExecutable>>;
}

impl<D: CustomDevice> Driver for D {
    fn receive(&self, tensor: &Tensor) -> Result<AnyBuffer> {
        Ok(Box::new(self.copy_in(tensor)?))
    }

    fn send(&self, tensor: &Tensor) -> Result<Tensor> {
        checked_copy(self.copy_out(buffer_of(tensor)?, tensor.spec())?, tensor.spec())
    }

    fn run(&self, request: &Request) -> Result<Vec<AnyBuffer>> {
        self.execute(&DeviceCall::new(request)?).map(erased)
    }

    fn takes(&self, op: &Op, dtype: DType) -> bool {
        self.supports(op, dtype)
    }

    fn describe(&self, tensor: &Tensor) -> Option<String> {
        self.summarize(buffer_of(tensor).ok()?, tensor.spec())
    }

    fn receive_from(&self, peer: &dyn Driver, tensor: &Tensor) -> Result<Option<AnyBuffer>> {
        let Some(peer) = (peer as &dyn Any).downcast_ref() else { return Ok(None) };
        // A variable's handle has no buffer of its own.
        let Ok(buffer) = buffer_of(tensor) else { return Ok(None) };
        Ok(self.copy_from(peer, buffer, tensor.spec())?.map(|copy| Box::new(copy) as AnyBuffer))
    }

    fn sum_among(&self, drivers: &[&dyn Driver], parts: &[Tensor]) -> Result<Option<Vec<AnyBuffer>>> {
        let devices: Option<Vec<_>> = drivers.iter().map(|&driver| (driver as &dyn Any).downcast_ref()).collect();
        let Some(devices) = devices else { return Ok(None) };
        let buffers = parts.iter().map(buffer_of).collect::<Result<Vec<_>>>()?;
        Ok(Self::all_reduce(&devices, &buffers, parts[0].spec())?.map(erased))
    }

    fn takes_programs(&self) -> bool {
        self.compiles()
    }

    fn takes_operation(&self, operation: &Operation, operands: &[&Spec], results: &[Spec]) -> bool {
        self.lowers(operation, operands, results)
    }

    fn compiled(&self, program: &Program) -> Result<Arc<dyn AnyExecutable>> {
        Ok(Arc::new(self.compile(program)?))
    }
}

/// Every device of type `CPU`.
pub(super) struct Cpu;

impl CustomDevice for Cpu {
    type Buffer = Tensor;

    fn copy_in(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.alias())
    }

    fn copy_out(&self, buffer: &Tensor, _: &Spec) -> Result<Tensor> {
        Ok(buffer.alias())
    }

    fn execute(&self, call: &DeviceCall<Tensor>) -> Result<Vec<Tensor>> {
        call.request.run_built_in(call.buffers.iter().map(|buffer| buffer.alias()).collect())
    }

    /// Only an elementwise op lists its dtypes. Inference refuses those that the others do not take.
    fn supports(&self, op: &Op, dtype: DType) -> bool {
        op.complex_formula(Some(dtype)).is_some()
            || op.as_pointwise().is_none_or(|pointwise| pointwise.loop_for(dtype.widened()).is_some())
    }
}
