//! A model as it grows, and its values, which can be computed with.

use std::cell::{Cell, RefCell};
use std::ops::{Add, Div, Mul, Sub};

use super::model::Attribute::{Int, Ints};
use super::model::{ABSENT, Attributes, Block, Id, Model, Origin, Port, REFUSED, Slot, Step, data_type};
use crate::{DType, Result, Spec, Tensor};

/// How a graph is lowered.
#[derive(Clone, Copy)]
pub(super) struct Style {
    pub has_checks: bool,
    /// Whether it must do without the forms that hold only at some sizes.
    pub is_general: bool,
}

pub(super) struct Writer {
    pub style: Style,
    pub origin: Cell<Origin>,
    slots: RefCell<Vec<Slot>>,
    /// Those of the innermost block.
    steps: RefCell<Vec<Step>>,
    /// An i64 zero that needs every check so far in the innermost block, if there is one.
    token: Cell<Option<Id>>,
}

#[derive(Clone, Copy)]
pub(super) struct Value<'w> {
    pub writer: &'w Writer,
    pub id: Id,
}

/// Writes into the current block, given some arguments, and returns the results.
pub(super) type Body<'a, 'w> = &'a mut dyn FnMut(&[Value<'w>]) -> Result<Vec<Value<'w>>>;

pub(super) fn ints(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

impl Writer {
    pub fn new(style: Style) -> Self {
        let origin = Cell::new(Origin::of_function());
        let slots = RefCell::new(vec![Slot { dtype: DType::Bool, shape: None, constant: None }]);
        Self { style, origin, slots, steps: RefCell::default(), token: Cell::default() }
    }

    pub fn finish(&self, main: Block) -> Model {
        Model { slots: self.slots.take(), main }
    }

    pub fn value(&self, id: Id) -> Value<'_> {
        Value { writer: self, id }
    }

    pub fn absent(&self) -> Value<'_> {
        self.value(ABSENT)
    }

    pub fn declare(&self, dtype: DType) -> Value<'_> {
        let mut slots = self.slots.borrow_mut();
        slots.push(Slot { dtype, shape: None, constant: None });
        self.value(slots.len() - 1)
    }

    pub fn constant(&self, tensor: &Tensor) -> Value<'_> {
        let value = self.declare(tensor.dtype()).of_shape(tensor.shape());
        self.slots.borrow_mut()[value.id].constant = Some(tensor.clone());
        value
    }

    pub fn int(&self, value: i64) -> Value<'_> {
        self.constant(&Tensor::scalar(value, DType::I64))
    }

    pub fn ints(&self, values: &[i64]) -> Value<'_> {
        self.constant(&Tensor::from(values.to_vec()))
    }

    /// The i64s `0..len`.
    pub fn iota(&self, len: usize) -> Value<'_> {
        self.int(0).op("Range", &[self.int(len as i64), self.int(1)])
    }

    pub fn full(&self, value: f64, spec: &Spec) -> Value<'_> {
        match self.is_empty(spec.shape()) {
            true => self.constant(&Tensor::repeated(value, spec)),
            false => self.constant(&Tensor::scalar(value, spec.dtype())).wide().expand(spec.shape()).cast(spec.dtype()),
        }
    }

    /// Whether a tensor is to be treated as one with no elements, which few ops of a runtime take in every shape.
    pub fn is_empty(&self, shape: &[usize]) -> bool {
        !self.style.is_general && shape.contains(&0)
    }

    pub fn push(&self, step: Step) {
        self.steps.borrow_mut().push(step);
    }

    /// Adds a step with outputs of these dtypes.
    pub fn step(&self, op: &'static str, inputs: &[Value], attributes: Attributes, dtypes: &[DType]) -> Vec<Value<'_>> {
        let outputs = Vec::from_iter(dtypes.iter().map(|&dtype| self.declare(dtype)));
        let [inputs, ids] = [inputs, &outputs].map(|values| values.iter().map(|it| it.id).collect());
        self.push(Step { op, inputs, outputs: ids, attributes, origin: self.origin.get(), note: None });
        outputs
    }

    fn note(&self, note: String) {
        self.steps.borrow_mut().last_mut().expect("a step has been added").note = Some(note);
    }

    /// Values that it is an error to need.
    pub fn refuse(&self, inputs: &[Value], specs: &[Spec], reason: String) -> Vec<Value<'_>> {
        let outputs = self.step(REFUSED, inputs, vec![], &Vec::from_iter(specs.iter().map(Spec::dtype)));
        self.note(reason);
        outputs
    }

    /// Makes a run fail unless one bool holds. ONNX has no assertion, but it is an error to gather past the end, and a
    /// runtime then names the node.
    pub fn check(&self, holds: Value, failure: String) {
        if self.style.has_checks {
            let position = holds.op("Not", &[]).cast(DType::I64).reshape(&[]);
            let zero = self.ints(&[0]).op("Gather", &[position]);
            self.note(failure);
            self.require(zero);
        }
    }

    /// Keeps the checks that a token stands for from being dropped as unused.
    pub fn require(&self, token: Value) {
        self.token
            .set(Some(self.token.get().map_or(token.id, |earlier| (self.value(earlier) + self.value(token.id)).id)));
    }

    /// The token of the checks so far in this block, which it is then for the caller to use.
    pub fn take_token(&self) -> Option<Value<'_>> {
        self.token.take().map(|id| self.value(id).of_shape(&[]))
    }

    /// Gathers what `body` writes into a block. If it has checks, their token is one more output, and the flag is set.
    pub fn block<'w>(&'w self, parameters: &[Spec], body: Body<'_, 'w>) -> Result<(Block, bool)> {
        let (outer, outer_token, origin) = (self.steps.take(), self.token.take(), self.origin.get());
        let inputs = Vec::from_iter(parameters.iter().map(|spec| self.declare(spec.dtype()).of_shape(spec.shape())));
        let mut outputs = body(&inputs)?;
        let token = self.take_token();
        outputs.extend(token);
        self.token.set(outer_token);
        self.origin.set(origin);
        let [inputs, outputs] = [inputs, outputs].map(|values| values.into_iter().map(Value::port).collect());
        Ok((Block { inputs, steps: self.steps.replace(outer), outputs }, token.is_some()))
    }
}

impl<'w> Value<'w> {
    pub fn port(self) -> Port {
        Port { id: self.id, sizes: Vec::new() }
    }

    pub fn dtype(self) -> DType {
        self.writer.slots.borrow()[self.id].dtype
    }

    fn known_shape(self) -> Option<Vec<usize>> {
        self.writer.slots.borrow()[self.id].shape.clone()
    }

    pub fn shape(self) -> Vec<usize> {
        self.known_shape().expect("an operand has a shape")
    }

    pub fn rank(self) -> usize {
        self.shape().len()
    }

    pub fn spec(self) -> Spec {
        Spec::new(self.shape(), self.dtype())
    }

    pub fn is_empty(self) -> bool {
        self.writer.is_empty(&self.shape())
    }

    /// Says what its shape is.
    pub fn of_shape(self, shape: &[usize]) -> Self {
        self.writer.slots.borrow_mut()[self.id].shape = Some(shape.to_vec());
        self
    }

    /// The one number that it holds, if it is a constant whose strides show so.
    pub fn as_repeated(self) -> Option<Tensor> {
        let tensor = self.writer.slots.borrow()[self.id].constant.clone()?;
        let repeats = tensor.shape().iter().zip(tensor.strides()).all(|(&size, &stride)| size == 1 || stride == 0);
        (repeats && tensor.numel() > 0 && !tensor.is_opaque()).then(|| tensor.view(&[], Default::default(), 0))
    }

    /// A scalar of its dtype.
    pub fn number(self, value: f64) -> Self {
        self.writer.constant(&Tensor::scalar(value, self.dtype()))
    }

    /// An op on this value and others, with one output of `dtype`.
    pub fn giving(self, dtype: DType, op: &'static str, others: &[Value], attributes: Attributes) -> Self {
        self.writer.step(op, &[&[self], others].concat(), attributes, &[dtype])[0]
    }

    /// The same, with an output of this value's dtype.
    pub fn with(self, op: &'static str, others: &[Value], attributes: Attributes) -> Self {
        self.giving(self.dtype(), op, others, attributes)
    }

    pub fn op(self, op: &'static str, others: &[Value]) -> Self {
        self.with(op, others, vec![])
    }

    pub fn compare(self, op: &'static str, other: Value) -> Self {
        self.giving(DType::Bool, op, &[other], vec![])
    }

    pub fn is(self, op: &'static str, number: f64) -> Self {
        self.compare(op, self.number(number))
    }

    pub fn is_nan(self) -> Self {
        self.giving(DType::Bool, "IsNaN", &[], vec![])
    }

    pub fn select(self, if_true: Value, if_false: Value) -> Self {
        self.giving(if_true.dtype(), "Where", &[if_true, if_false], vec![])
    }

    /// ONNX's cast, which leaves open what becomes of a float that an integer cannot hold.
    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            return self;
        }
        let cast = self.giving(dtype, "Cast", &[], vec![("to", Int(data_type(dtype).unwrap_or_default()))]);
        self.known_shape().map_or(cast, |shape| cast.of_shape(&shape))
    }

    /// In a dtype of at least 32 bits, which is all that many ops take.
    pub fn wide(self) -> Self {
        self.cast(if matches!(self.dtype(), DType::U8 | DType::Bool) { DType::I32 } else { self.dtype().widened() })
    }

    /// The same for a product, where f16 is worth keeping.
    pub fn factor(self) -> Self {
        if self.dtype() == DType::F16 { self } else { self.wide() }
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        self.with("Reshape", &[self.writer.ints(&ints(shape))], vec![("allowzero", Int(1))]).of_shape(shape)
    }

    pub fn expand(self, shape: &[usize]) -> Self {
        self.op("Expand", &[self.writer.ints(&ints(shape))]).of_shape(shape)
    }

    pub fn unsqueeze(self, axis: usize) -> Self {
        self.op("Unsqueeze", &[self.writer.ints(&[axis as i64])])
    }

    pub fn permute(self, axes: &[usize]) -> Self {
        if axes.is_sorted() {
            return self;
        }
        let permuted = self.with("Transpose", &[], vec![("perm", Ints(ints(axes)))]);
        self.known_shape()
            .map_or(permuted, |shape| permuted.of_shape(&Vec::from_iter(axes.iter().map(|&it| shape[it]))))
    }

    /// Python's `start:stop:step` along each of the axes.
    pub fn slice(self, axes: &[usize], [starts, stops, steps]: [&[i64]; 3]) -> Self {
        if axes.is_empty() {
            return self;
        }
        self.op("Slice", &[starts, stops, &ints(axes), steps].map(|list| self.writer.ints(list)))
    }

    /// So many copies of `fill` before and after each axis. A negative number cuts elements off.
    pub fn pad(self, [before, after]: [&[i64]; 2], fill: Value) -> Self {
        if before.is_empty() {
            return self;
        }
        self.wide().op("Pad", &[self.writer.ints(&[before, after].concat()), fill.wide()]).cast(self.dtype())
    }

    pub fn reduce(self, op: &'static str, axes: &[usize], keeps_axes: bool) -> Self {
        self.with(op, &[self.writer.ints(&ints(axes))], vec![("keepdims", Int(keeps_axes.into()))])
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),+) => {$(
        impl $trait for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.op(stringify!($trait), &[other])
            }
        }

        impl $trait<f64> for Value<'_> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.$method(self.number(other))
            }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div);
