//! Variables, and the ops that read and assign them.
//!
//! A variable is an opaque tensor, its handle, whose storage is a cell. Its ops take the handle as their first input,
//! so observers and backends see every use of state as an ordinary op.

use std::fmt;
use std::ops::{Add, Div, Mul, Neg, Sub};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use crate::eager::facts::{AxisMap, View, tangent_of_first};
use crate::eager::observers::current_epoch;
use crate::eager::{Attrs, Call, Effect, Input, Op, attrs, define_ops, run, run_all};
use crate::eager::{Narrowed, Scope};
use crate::error::{OrPanic, Result, ensure, error};
use crate::ops::binary::{ADD, DIV, MUL, SUB};
use crate::ops::operand::{IntoInput, IntoOptionalInput, run_binary, try_update};
use crate::ops::operators::operators;
use crate::ops::slicing::{RANGES, SLICE_ASSIGN, infer_slice_update};
use crate::ops::subscripts::{Subscripts, assignment};
use crate::ops::unary::NEG;
use crate::ops::{Operand, like_input, same_dtype};
use crate::tensor::{DType, Handle, Spec, Tensor, TensorId};

define_ops!(
    /// The handle of a variable that lasts for one call of a function, and starts at the first input. The gradients of
    /// its reads go to the second input, if there is one: it then stands in for another variable.
    pub(crate) static NEW_VARIABLE: Op = Op::new("NewVariable", 1..=2, like_input, new_variable)
        .with_effect(Effect::Creates)
        .portable()
        .with_axes(AxisMap::Indivisible);
    pub(crate) static READ_VARIABLE: Op = Op::new("ReadVariable", 1..=1, like_input, read)
        .with_effect(Effect::Reads)
        .portable()
        .with_axes(AxisMap::Indivisible)
        .with_tangent(tangent_of_first)
        .with_view(View::WHOLE);

    pub(crate) static ASSIGN: Op = Op::new("Assign", 2..=2, infer_assign, assign)
        .with_effect(Effect::Assigns)
        .with_axes(AxisMap::Indivisible)
        .needing_no_kernel();

    pub(crate) static ASSIGN_ADD: Op = Op::new("AssignAdd", 2..=2, infer_assign, |call| combine(call, &ADD))
        .with_effect(Effect::Updates { operands: 1 })
        .with_axes(AxisMap::Indivisible)
        .needing_no_kernel()
        .with_decomposition(|x, attrs| decompose_combining(&ADD, x, attrs));

    pub(crate) static ASSIGN_SUB: Op = Op::new("AssignSub", 2..=2, infer_assign, |call| combine(call, &SUB))
        .with_effect(Effect::Updates { operands: 1 })
        .with_axes(AxisMap::Indivisible)
        .needing_no_kernel()
        .with_decomposition(|x, attrs| decompose_combining(&SUB, x, attrs));

    pub(crate) static ASSIGN_SLICE: Op = Op::new(
        "AssignSlice",
        2..=2,
        |inputs, attrs| infer_slice_update(inputs, attrs).map(|_| vec![]),
        |call| combine(call, &SLICE_ASSIGN),
    )
    .with_attrs(RANGES)
    .with_effect(Effect::Updates { operands: 1 })
    .with_axes(AxisMap::Indivisible)
    .with_decomposition(|x, attrs| decompose_combining(&SLICE_ASSIGN, x, attrs));
);

/// A tensor that can be replaced: a weight, a running statistic, an optimizer's state. Clones share it.
///
/// Its shape and dtype are fixed. Tapes watch a trainable variable as soon as it is read, and `&variable` can stand
/// wherever an op takes an [`Operand`].
///
/// ```
/// use gradtape::prelude::*;
///
/// let w = Variable::new(Tensor::new(3.0));
/// let tape = GradientTape::new();
/// let gradient = tape.gradient(&(&w * &w), &w)?;
/// w.assign_sub(gradient * 0.25);
/// assert_eq!(w.read().item::<f64>(), 1.5);
/// # Ok::<(), gradtape::Error>(())
/// ```
#[derive(Clone)]
pub struct Variable {
    handle: Tensor,
}

pub(crate) struct VariableCell {
    value: RwLock<Tensor>,
    name: RwLock<Option<String>>,
    trainable: AtomicBool,
    kind: Kind,
    is_statistic: AtomicBool,
    has_lazy_rows: AtomicBool,
    /// How many of its values have been rounded at random. It is a variable so that a trace counts too.
    #[cfg(feature = "train")]
    roundings: std::sync::OnceLock<Variable>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Parameter,
    Buffer,
    /// The state of an `Rng`.
    Generator,
}

impl Variable {
    /// A variable that starts at `value`. It is trainable if it holds floats.
    #[track_caller]
    pub fn new(value: Tensor) -> Self {
        Self::of_kind(if value.dtype().is_differentiable() { Kind::Parameter } else { Kind::Buffer }, value)
    }

    /// A variable that is state and not a parameter, such as a running statistic. It is not trainable, and thawing a
    /// model leaves it so.
    #[track_caller]
    pub fn buffer(value: Tensor) -> Self {
        Self::of_kind(Kind::Buffer, value)
    }

    #[track_caller]
    pub(crate) fn of_kind(kind: Kind, value: Tensor) -> Self {
        let value = value.placed_on(Scope::current());
        let trainable = AtomicBool::new(kind == Kind::Parameter);
        let cell = VariableCell {
            value: RwLock::new(value.alias()),
            name: RwLock::new(None),
            trainable,
            kind,
            is_statistic: AtomicBool::new(false),
            has_lazy_rows: AtomicBool::new(false),
            #[cfg(feature = "train")]
            roundings: Default::default(),
        };
        Self { handle: Tensor::opaque(value.spec().clone(), Arc::new(cell)) }
    }

    /// Marks a running statistic, which half floats have neither the range nor the precision for. It stays in f32
    /// when its model becomes half, and may be assigned or loaded from halves.
    pub fn statistic(self, is_statistic: bool) -> Self {
        self.cell().is_statistic.store(is_statistic, Relaxed);
        self
    }

    /// Whether it is marked as a [`statistic`](Self::statistic).
    pub fn is_statistic(&self) -> bool {
        self.cell().is_statistic.load(Relaxed)
    }

    /// The dtype in which it would keep values of another.
    #[cfg(feature = "io")]
    pub(crate) fn dtype_for(&self, dtype: DType) -> DType {
        if self.is_statistic() { dtype.widened() } else { dtype }
    }

    /// Whether it is a table whose gradient holds, and whose updates change, only the rows that were used.
    pub(crate) fn has_lazy_rows(&self) -> bool {
        self.cell().has_lazy_rows.load(Relaxed)
    }

    /// Gives it a name, which errors will use.
    pub fn named(self, name: impl Into<String>) -> Self {
        *self.cell().name.write().unwrap_or_else(PoisonError::into_inner) = Some(name.into());
        self
    }

    /// Makes it not trainable: state that tapes do not watch by themselves and that optimizers leave alone.
    pub fn frozen(self) -> Self {
        self.set_trainable(false);
        self
    }

    /// The name that it was given, if any.
    pub fn name(&self) -> Option<String> {
        self.cell().name.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Whether tapes watch it by themselves.
    pub fn is_trainable(&self) -> bool {
        self.cell().is_trainable()
    }

    /// Whether it was made by [`buffer`](Self::buffer), or does not hold floats.
    pub fn is_buffer(&self) -> bool {
        self.kind() != Kind::Parameter
    }

    /// Whether it is the state of an [`Rng`](crate::Rng): an i64 key, and a count of draws.
    pub fn is_generator(&self) -> bool {
        self.kind() == Kind::Generator
    }

    pub(crate) fn kind(&self) -> Kind {
        self.cell().kind
    }

    /// Freezes or thaws it, for all its clones.
    ///
    /// # Panics
    /// If a variable that does not hold floats is made trainable.
    #[track_caller]
    pub fn set_trainable(&self, trainable: bool) {
        assert!(!trainable || self.dtype().is_differentiable(), "a variable of {} cannot be trainable", self.dtype());
        self.cell().trainable.store(trainable, Relaxed);
    }

    /// An id that its clones share, and that assignments do not change.
    pub fn id(&self) -> TensorId {
        self.handle.id()
    }

    /// The dtype and shape together.
    pub fn spec(&self) -> &Spec {
        self.handle.spec()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.handle.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.handle.dtype()
    }

    /// The value now, with no copy. Later assignments do not change the tensor.
    #[track_caller]
    pub fn read(&self) -> Tensor {
        run(&READ_VARIABLE, [self.handle().into()], attrs!())
    }

    /// Replaces the value. No gradient passes through an assignment.
    ///
    /// # Panics
    /// Unless `value` has the variable's dtype, and is of its shape or a scalar.
    #[track_caller]
    pub fn assign(&self, value: impl Operand) {
        self.update(&ASSIGN, value.into_input(self.dtype()));
    }

    /// Adds to the value, as one step that other threads cannot interrupt, and in place unless a read of it is alive.
    #[track_caller]
    pub fn assign_add(&self, delta: impl Operand) {
        self.update(&ASSIGN_ADD, delta.into_input(self.dtype()));
    }

    /// Subtracts from the value, in the manner of [`assign_add`](Self::assign_add).
    #[track_caller]
    pub fn assign_sub(&self, delta: impl Operand) {
        self.update(&ASSIGN_SUB, delta.into_input(self.dtype()));
    }

    /// Replaces the part that [`Tensor::at`] would give by `values`, broadcast to fit. It works in place unless a read
    /// of the variable is alive, so filling a cache row by row costs only the rows.
    #[track_caller]
    pub fn assign_slice(&self, subscripts: impl Subscripts, values: impl Operand) {
        let values = values.into_input(self.dtype());
        let (values, ranges) = assignment("AssignSlice", self.handle(), &subscripts.to_subscripts(), values);
        run_all(&ASSIGN_SLICE, vec![self.handle().into(), values.into()], ranges).or_panic();
    }

    #[track_caller]
    fn update(&self, op: &'static Op, value: Input) {
        let value = if value.dtype().is_half() && self.is_statistic() { value.widened().into() } else { value };
        run_all(op, vec![self.handle().into(), value], attrs!()).or_panic();
    }

    /// The tensor that stands for this variable as the input of an op that is [run by name](crate::run_op).
    pub fn handle(&self) -> &Tensor {
        &self.handle
    }

    /// The variable of a [`handle`](Self::handle).
    pub(crate) fn from_handle(handle: &Tensor) -> Option<Self> {
        handle.handle::<VariableCell>().map(|_| Self { handle: handle.clone() })
    }

    pub(crate) fn cell(&self) -> &VariableCell {
        self.handle.handle().expect("a variable's handle holds its cell")
    }
}

#[cfg(feature = "train")]
impl Variable {
    pub(crate) fn set_lazy_rows(&self, has_lazy_rows: bool) {
        self.cell().has_lazy_rows.store(has_lazy_rows, Relaxed);
    }

    /// Assigns a value in the dtype of its arithmetic. A half float is rounded at random, and differently each time.
    #[track_caller]
    pub(crate) fn assign_rounded(&self, value: Tensor, label: &str) {
        if !self.dtype().is_half() {
            return self.assign(value);
        }
        self.assign(value.rounded_randomly(self.dtype(), label, &self.roundings().read()));
        self.roundings().assign_add(1);
    }

    pub(crate) fn rounding_count(&self) -> Result<i64> {
        self.cell().roundings.get().map_or(Ok(0), |count| count.cell().get().try_item())
    }

    pub(crate) fn set_rounding_count(&self, count: i64) {
        *self.roundings().cell().lock() = Tensor::new(count);
    }

    fn roundings(&self) -> &Variable {
        let _in_main_memory = Scope::enter(None);
        self.cell().roundings.get_or_init(|| Self::buffer(Tensor::new(0i64)))
    }
}

impl VariableCell {
    /// The cell behind an input of an op on variables.
    pub(crate) fn of(handle: &Tensor) -> Result<&Self> {
        handle.handle().ok_or_else(|| error!(InvalidArgument, "expected a variable's handle, but got a plain tensor"))
    }

    pub(crate) fn is_trainable(&self) -> bool {
        self.trainable.load(Relaxed)
    }

    /// The value, unseen by observers.
    pub(crate) fn get(&self) -> Tensor {
        self.value.read().unwrap_or_else(PoisonError::into_inner).alias()
    }

    /// The value, to be replaced by one of the same spec.
    pub(crate) fn lock(&self) -> RwLockWriteGuard<'_, Tensor> {
        let value = self.value.write().unwrap_or_else(PoisonError::into_inner);
        Narrowed::forget(&value);
        value
    }

    /// The value as a contiguous tensor to be changed in place. It is copied first if a read of it is alive.
    pub(crate) fn lock_writable(&self) -> Result<RwLockWriteGuard<'_, Tensor>> {
        let mut value = self.lock();
        if !(value.is_contiguous() && value.is_writable()) {
            *value = value.copied()?;
        }
        Ok(value)
    }
}

impl Handle for VariableCell {
    fn fetch(&self, _: &Tensor) -> Result<Tensor> {
        Ok(self.get().fetched()?.into_owned())
    }

    fn device(&self) -> String {
        self.get().device_name()
    }

    fn opaque_contents(&self) -> Option<Tensor> {
        let value = self.value.read().unwrap_or_else(PoisonError::into_inner);
        value.is_opaque().then(|| value.clone())
    }
}

impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Variable");
        fields.field("name", &self.name()).field("trainable", &self.is_trainable());
        fields.field("value", &self.cell().get()).finish()
    }
}

impl IntoInput for &Variable {
    fn dtype(&self) -> DType {
        self.handle.dtype()
    }

    fn into_input<'a>(self, _: DType) -> Input<'a> {
        Input::Owned(self.read())
    }
}

operators!(&Variable);

impl IntoOptionalInput for &Option<Variable> {
    fn into_optional_input<'a>(self, _: DType) -> Option<Input<'a>> {
        Some(Input::Owned(self.as_ref()?.read()))
    }
}

fn new_variable(call: &mut Call) -> Result<Vec<Tensor>> {
    Ok(vec![Variable::new(call.input(0).clone()).frozen().handle().clone()])
}

fn read(call: &mut Call) -> Result<Vec<Tensor>> {
    let cell = VariableCell::of(call.input(0))?;
    let mut value = cell.get();
    if cell.is_trainable() {
        // Any tape that is live, on any thread, would have watched this read.
        value.header_mut().expect("an alias is fresh").inherited_epoch = current_epoch();
    }
    Ok(vec![value])
}

fn infer_assign(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    same_dtype(inputs)?;
    let (variable, value) = (inputs[0].shape(), inputs[1].shape());
    ensure!(value == variable || value.is_empty(), "the variable has shape {variable:?}, but the value {value:?}");
    Ok(vec![])
}

fn assign(call: &mut Call) -> Result<Vec<Tensor>> {
    let (shape, value) = (call.input(0).shape(), call.input(1));
    let value = if value.shape() == shape { value.alias() } else { value.broadcast_to(shape) };
    *VariableCell::of(call.input(0))?.lock() = value;
    Ok(vec![])
}

fn combine(call: &mut Call, op: &'static Op) -> Result<Vec<Tensor>> {
    try_update(op, &mut VariableCell::of(call.input(0))?.lock(), call.input(1).into(), call.attrs)?;
    Ok(vec![])
}

fn decompose_combining(op: &'static Op, inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let value = op.run(&[&read_through(&inputs[0]), &inputs[1]], attrs)?.remove(0);
    assign_through(&inputs[0], value).map(|()| vec![])
}

/// For a decomposition, in which a handle may be symbolic.
pub(crate) fn read_through(handle: &Tensor) -> Tensor {
    run(&READ_VARIABLE, [handle.into()], attrs!())
}

pub(crate) fn assign_through(handle: &Tensor, value: Tensor) -> Result<()> {
    run_all(&ASSIGN, vec![handle.into(), value.into()], attrs!()).map(drop)
}
