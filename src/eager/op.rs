//! The definition of an op.

use std::borrow::Cow;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::facts::{AxisMap, Facts};
use super::loops::Pointwise;
use super::{AttrType, Attrs, Primitive};
use crate::error::{Result, ensure};
use crate::tensor::{Spec, Tensor};

type CompositeCall = fn(&'static Op, Vec<Tensor>, &Attrs, Line) -> Result<Vec<Tensor>>;

/// A place in the user's program.
pub(crate) type Line = &'static std::panic::Location<'static>;

type Infer = fn(&[&Spec], &Attrs) -> Result<Vec<Spec>>;
type Compute = fn(&mut Call) -> Result<Vec<Tensor>>;
type AsPrimitive = fn(&[&Spec], &Attrs) -> Option<Primitive>;
pub(crate) type Decomposition = fn(&[Tensor], &Attrs) -> Result<Vec<Tensor>>;

/// What an op does besides compute its outputs from its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    None,
    /// It gives the value of the variable that is its input.
    Reads,
    /// It gives the handle of a new variable.
    Creates,
    /// It replaces the value of the variable that is its first input.
    Assigns,
    /// It changes some of the variables among its inputs, and decomposes into reads and assignments.
    Updates {
        /// How many of its last inputs are plain tensors.
        operands: usize,
    },
    /// It fails for some values, and otherwise does nothing.
    Checks,
    /// Anything: it is code of the user's.
    Unknown,
}

/// The ways in which an op may use the functions that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Cond,
    Scan,
    While,
    Sweeps,
    Map,
    /// It never runs its function, but has that function's derivatives.
    Reenact,
    Derivative,
}

/// What an op that holds functions says of itself.
pub(crate) struct Composite {
    pub(crate) flow: Flow,
    /// The way to call it. Outside a trace its functions run op by op, in full view; within one it may have to keep
    /// values for its derivatives.
    pub(crate) call: CompositeCall,
    /// Its rules, in a type that tapes define.
    pub(crate) derivatives: &'static (dyn std::any::Any + Sync),
}

/// One kind of operation: its type name, attributes, shape inference and kernel. Define it as a `static`.
///
/// ```
/// use gradtape::{Op, Saves, prelude::*, register_gradient};
///
/// static CUBE: Op = Op::new(
///     "Cube",
///     1..=1,
///     |inputs, _| Ok(vec![inputs[0].clone()]),
///     |call| {
///         let x = call.input(0);
///         Ok(vec![Tensor::from_vec(x.to_vec::<f64>().iter().map(|v| v.powi(3)).collect(), x.shape())?])
///     },
/// );
/// register_gradient(&CUBE, Saves::INPUTS, |b| [b.upstream(0) * b.input(0).square() * 3.0])?;
///
/// let (tape, x) = (GradientTape::new(), Tensor::new(2.0));
/// tape.watch(&x);
/// let y = CUBE.run(&[&x], &Default::default())?;
/// assert_eq!(tape.gradient(&y[0], &x)?.item::<f64>(), 12.0);
/// # Ok::<(), gradtape::Error>(())
/// ```
pub struct Op {
    name: &'static str,
    arity: RangeInclusive<usize>,
    attrs: &'static [(&'static str, AttrType)],
    defaults: fn() -> Attrs,
    effect: Effect,
    composite: Option<&'static Composite>,
    pub(crate) facts: Facts,
    primitive: Option<AsPrimitive>,
    decomposition: Option<Decomposition>,
    on_host: bool,
    names_its_errors: bool,
    makes_constants: bool,
    portable: bool,
    has_registered_kernel: AtomicBool,
    pub(super) kernel: Kernel,
    /// Counts from 1; 0 until first asked for.
    index: AtomicUsize,
}

pub(super) enum Kernel {
    General { infer: Infer, compute: Compute },
    Pointwise(Pointwise),
}

/// An input that came by value may give up its memory to an output.
pub(crate) type Input<'a> = Cow<'a, Tensor>;

/// One call of an op, whose inputs and attributes have passed its shape inference.
pub struct Call<'a, 'inputs> {
    pub(crate) op: &'static Op,
    pub(crate) inputs: &'a mut [Input<'inputs>],
    pub(crate) attrs: &'a Attrs,
    pub(crate) outputs: &'a [Spec],
    pub(crate) line: Line,
    /// The observers that will hear of this call, and may want its inputs intact.
    pub(crate) audience: Option<&'a dyn Listeners>,
}

/// What a kernel needs of the observers.
pub(crate) trait Listeners {
    /// Whether one will read or keep the values of an input.
    fn needs_input(&self, op: &'static Op, inputs: &[Input], index: usize) -> bool;

    /// Tells the checkers that a device has left the op to the built-in kernel.
    fn ran_on_host(&self);
}

impl Op {
    /// An op that takes a number of inputs within `arity`.
    ///
    /// `infer` checks the inputs' shapes and dtypes and the attributes, and returns the outputs' specs. `kernel` runs
    /// only if that succeeds, and must return outputs to match. Ops that it runs are not recorded.
    pub const fn new(name: &'static str, arity: RangeInclusive<usize>, infer: Infer, kernel: Compute) -> Self {
        Self::with_kernel(name, arity, Kernel::General { infer, compute: kernel })
    }

    /// An op that applies one formula to each element of its broadcast inputs.
    pub(crate) const fn pointwise(name: &'static str, arity: usize, pointwise: Pointwise) -> Self {
        let mut op = Self::with_kernel(name, arity..=arity, Kernel::Pointwise(pointwise));
        (op.facts.axes, op.facts.has_symmetric_jacobian) = (Some(AxisMap::Broadcasting(0)), true);
        op
    }

    const fn with_kernel(name: &'static str, arity: RangeInclusive<usize>, kernel: Kernel) -> Self {
        Self {
            name,
            arity,
            attrs: &[],
            defaults: Attrs::new,
            effect: Effect::None,
            composite: None,
            facts: Facts::UNKNOWN,
            primitive: None,
            decomposition: None,
            on_host: false,
            names_its_errors: false,
            makes_constants: false,
            portable: false,
            has_registered_kernel: AtomicBool::new(false),
            kernel,
            index: AtomicUsize::new(0),
        }
    }

    /// Declares the attributes. A call must give each, unless it has a [default](Self::with_defaults).
    pub const fn with_attrs(mut self, attrs: &'static [(&'static str, AttrType)]) -> Self {
        self.attrs = attrs;
        self
    }

    /// Gives some attributes values for the calls that leave them out. So an op can gain an attribute, and older code
    /// and saved functions still run. Its inference, kernel and rules always see every attribute.
    pub const fn with_defaults(mut self, defaults: fn() -> Attrs) -> Self {
        self.defaults = defaults;
        self
    }

    /// These attributes, and the defaults of those that they lack.
    pub(crate) fn completed<'a>(&self, attrs: &'a Attrs) -> Cow<'a, Attrs> {
        if self.attrs.iter().all(|(name, _)| attrs.get(name).is_some()) {
            return Cow::Borrowed(attrs);
        }
        let mut completed = attrs.clone();
        for (name, value) in (self.defaults)().iter().filter(|(name, _)| attrs.get(name).is_none()) {
            completed = completed.with(name.to_owned(), value.clone());
        }
        Cow::Owned(completed)
    }

    pub(crate) fn holds_rust_values(&self) -> bool {
        self.attrs.iter().any(|attr| attr.1 == AttrType::Object)
    }

    /// Declares that the op reads or changes something besides its inputs, or checks them, so that its calls may not
    /// be dropped, merged or reordered.
    pub const fn stateful(self) -> Self {
        self.with_effect(Effect::Unknown)
    }

    pub(crate) const fn with_effect(mut self, effect: Effect) -> Self {
        self.effect = effect;
        self
    }

    #[inline]
    pub(crate) fn effect(&self) -> Effect {
        self.effect
    }

    pub(crate) const fn holding_functions(mut self, composite: &'static Composite) -> Self {
        self.composite = Some(composite);
        self
    }

    #[inline]
    pub(crate) fn composite(&self) -> Option<&'static Composite> {
        self.composite
    }

    /// Says which primitive a call is. A call that is none, such as a sum of halves, goes by the decomposition.
    pub(crate) const fn with_primitive(mut self, primitive: AsPrimitive) -> Self {
        self.primitive = Some(primitive);
        self
    }

    /// The primitive that a call is, given that inference accepts it.
    pub(crate) fn primitive(&self, inputs: &[&Spec], attrs: &Attrs) -> Option<Primitive> {
        let has_formula = self.complex_formula(inputs.first().map(|spec| spec.dtype())).is_some();
        self.primitive.filter(|_| !has_formula)?(inputs, attrs)
    }

    /// Gives the same outputs and effects by other ops, for a device that compiles whole programs. Without this, the op
    /// runs on the host. The function is traced, so it may read the inputs' shapes and dtypes but not their values.
    pub const fn with_decomposition(mut self, decomposition: Decomposition) -> Self {
        self.decomposition = Some(decomposition);
        self
    }

    pub(crate) const fn decomposition(&self) -> Option<Decomposition> {
        self.decomposition
    }

    /// Declares that a built-in op is meant to have neither a primitive nor a decomposition.
    pub(crate) const fn on_host(mut self) -> Self {
        self.on_host = true;
        self
    }

    pub(crate) fn is_on_host(&self) -> bool {
        self.on_host
    }

    /// Declares that the kernel's errors already begin with the call that they are about.
    pub(crate) const fn naming_its_errors(mut self) -> Self {
        self.names_its_errors = true;
        self
    }

    pub(super) fn names_its_errors(&self) -> bool {
        self.names_its_errors
    }

    /// Declares that the outputs are meant as constants, on whatever thread they are used.
    pub(crate) const fn making_constants(mut self) -> Self {
        self.makes_constants = true;
        self
    }

    #[inline]
    pub(crate) fn makes_constants(&self) -> bool {
        self.makes_constants
    }

    /// Declares that the kernel touches no memory, so that it takes any device's tensors as they are.
    pub(crate) const fn portable(mut self) -> Self {
        self.portable = true;
        self
    }

    pub(crate) fn is_portable(&self) -> bool {
        self.portable
    }

    pub(super) fn note_registered_kernel(&self) {
        self.has_registered_kernel.store(true, Release);
    }

    /// Whether a kernel is registered for it in main memory.
    #[inline]
    pub(crate) fn has_registered_kernel(&self) -> bool {
        self.has_registered_kernel.load(Acquire)
    }

    /// The type name, such as `MatMul`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// How many inputs it takes.
    pub fn arity(&self) -> RangeInclusive<usize> {
        self.arity.clone()
    }

    /// The name and type of each attribute.
    pub fn attrs(&self) -> &'static [(&'static str, AttrType)] {
        self.attrs
    }

    /// Whether it was declared [`stateful`](Self::stateful).
    pub fn is_stateful(&self) -> bool {
        self.effect != Effect::None
    }

    /// The specs of the outputs for such inputs, without running anything.
    ///
    /// # Errors
    /// `InvalidArgument` if the op does not accept these inputs or attributes.
    pub fn infer(&self, inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
        let (attrs, _as_given) = (&*self.completed(attrs), super::autocast::suspend());
        self.check_call(inputs.len(), attrs)?;
        self.output_specs(inputs, attrs)
    }

    /// Inference for a call that is known to fit the declaration.
    pub(super) fn output_specs(&self, inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
        let specs = match &self.kernel {
            _ if self.complex_kernel(inputs.first().map(|spec| spec.dtype())).is_some() => {
                self.complex_output_specs(inputs, attrs)?
            }
            Kernel::General { infer, .. } => infer(inputs, attrs)?,
            Kernel::Pointwise(pointwise) => vec![pointwise.infer(inputs)?],
        };
        specs.iter().try_for_each(|spec| spec.byte_size().map(drop))?;
        Ok(specs)
    }

    pub(super) fn check_call(&self, inputs: usize, attrs: &Attrs) -> Result<()> {
        let (&least, &most) = (self.arity.start(), self.arity.end());
        ensure!(inputs >= least, "too few inputs: it needs {least}, but got {inputs}");
        ensure!(inputs <= most, "too many inputs: it takes {most}, but got {inputs}");
        for &(name, wanted) in self.attrs {
            let given = attrs.get(name).map(|value| (value, value.attr_type()));
            ensure!(given.is_some(), "the attribute `{name}`, of type {wanted:?}, is missing");
            if let Some((value, given)) = given {
                ensure!(given == wanted, "the attribute `{name}` must be of type {wanted:?}, but is {value:?}");
            }
        }
        for (name, _) in attrs.iter() {
            ensure!(self.attrs.iter().any(|it| it.0 == name), "there is no attribute `{name}`, only {:?}", self.attrs);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn as_pointwise(&self) -> Option<&Pointwise> {
        match &self.kernel {
            Kernel::Pointwise(pointwise) => Some(pointwise),
            Kernel::General { .. } => None,
        }
    }

    /// A small number unique to this op, for tables on the hot path.
    #[inline]
    pub(crate) fn index(&self) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        if self.index.load(Relaxed) == 0 {
            // If two threads race, the first one's number stands.
            let _ = self.index.compare_exchange(0, NEXT.fetch_add(1, Relaxed), Relaxed, Relaxed);
        }
        self.index.load(Relaxed)
    }
}

// Its only state is atomic.
impl std::panic::RefUnwindSafe for Op {}

/// Ops are equal only to themselves.
impl PartialEq for Op {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Op {}

impl fmt::Debug for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
