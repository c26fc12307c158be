//! A tensor within a module, whose methods write the ops that make others from it.

use std::convert::Infallible;

use super::syntax::{array, complex, nested, number, tensor_type};
use super::writer::{Id, Region, Writer};
use crate::eager::Comparison;
use crate::tensor::{DType, Spec, Tensor};

#[derive(Clone, Copy)]
pub(super) struct Value<'w> {
    pub(super) writer: &'w Writer,
    id: Id,
}

/// An op that is written once its results are known.
#[must_use]
pub(super) struct Pending<'w, 'a> {
    writer: &'w Writer,
    name: &'a str,
    operands: Vec<Id>,
    regions: Vec<Region>,
    attributes: &'a str,
}

pub(super) fn ids(values: &[Value]) -> Vec<Id> {
    values.iter().map(|value| value.id).collect()
}

pub(super) fn op<'w, 'a>(
    writer: &'w Writer,
    name: &'a str,
    operands: &[Value],
    attributes: &'a str,
) -> Pending<'w, 'a> {
    Pending { writer, name, operands: ids(operands), regions: Vec::new(), attributes }
}

impl<'w> Pending<'w, '_> {
    pub(super) fn region(mut self, region: Region) -> Self {
        self.regions.push(region);
        self
    }

    pub(super) fn results(self, specs: impl IntoIterator<Item = Spec>) -> Vec<Value<'w>> {
        let results = Value::parameters(self.writer, specs);
        self.writer.write(self.name, &self.operands, &self.regions, self.attributes, &ids(&results));
        results
    }

    pub(super) fn result(self, spec: Spec) -> Value<'w> {
        self.results([spec])[0]
    }

    pub(super) fn like(self, other: Value) -> Value<'w> {
        self.result(other.spec())
    }
}

/// A region that takes scalars of these dtypes.
pub(super) fn scalar_region<'w>(
    writer: &'w Writer,
    dtypes: &[DType],
    body: impl FnOnce(&[Value<'w>]) -> Vec<Value<'w>>,
) -> Region {
    let arguments = Value::parameters(writer, dtypes.iter().map(|&dtype| Spec::scalar(dtype)));
    let Ok(region) = writer.region::<Infallible>(&ids(&arguments), || Ok(ids(&body(&arguments))));
    region
}

impl<'w> Value<'w> {
    /// Names for values that no op has made yet.
    pub(super) fn parameters(writer: &'w Writer, specs: impl IntoIterator<Item = Spec>) -> Vec<Self> {
        specs.into_iter().map(|spec| Self { writer, id: writer.declare(spec) }).collect()
    }

    pub(super) fn constant(writer: &'w Writer, tensor: &Tensor) -> Self {
        let elements: Vec<_> = match tensor.dtype() {
            _ if tensor.numel() == 0 => return Self::full(writer, 0.0, tensor.spec()),
            DType::I64 => tensor.to_vec::<i64>().iter().map(i64::to_string).collect(),
            dtype if dtype.is_complex() => tensor.to_f64s().chunks(2).map(|parts| complex(parts, dtype)).collect(),
            dtype => {
                let values = tensor.converted(DType::F64).expect("a constant is small");
                values.values::<f64>().iter().map(|&value| number(value, dtype)).collect()
            }
        };
        Self::literal(writer, &nested(&elements, tensor.shape()), tensor.spec())
    }

    /// A tensor that is this text, or that repeats it.
    pub(super) fn literal(writer: &'w Writer, text: &str, spec: &Spec) -> Self {
        op(writer, "constant", &[], &format!("value = dense<{text}> : {}", tensor_type(spec))).result(spec.clone())
    }

    pub(super) fn full(writer: &'w Writer, value: f64, spec: &Spec) -> Self {
        Self::literal(writer, &number(value, spec.dtype()), &Spec::scalar(spec.dtype())).broadcast(spec.shape())
    }

    /// Each element's position along an axis.
    pub(super) fn iota(writer: &'w Writer, spec: Spec, axis: usize) -> Self {
        op(writer, "iota", &[], &format!("iota_dimension = {axis} : i64")).result(spec)
    }

    pub(super) fn id(self) -> Id {
        self.id
    }

    pub(super) fn spec(self) -> Spec {
        self.writer.spec(self.id)
    }

    pub(super) fn dtype(self) -> DType {
        self.spec().dtype()
    }

    pub(super) fn shape(self) -> Vec<usize> {
        self.spec().shape().to_vec()
    }

    /// An op whose first operand is this.
    pub(super) fn op<'a>(self, name: &'a str, others: &[Self], attributes: &'a str) -> Pending<'w, 'a> {
        op(self.writer, name, &[&[self], others].concat(), attributes)
    }

    /// An elementwise op, on operands of one spec.
    pub(super) fn map(self, name: &str, others: &[Self]) -> Self {
        self.op(name, others, "").like(self)
    }

    /// A tensor of its spec that is full of one value.
    pub(super) fn filled(self, value: f64) -> Self {
        Self::full(self.writer, value, &self.spec())
    }

    /// A region that applies an elementwise op to two scalars of its dtype.
    pub(super) fn combiner(self, name: &str) -> Region {
        scalar_region(self.writer, &[self.dtype(); 2], |pair| vec![pair[0].map(name, &[pair[1]])])
    }

    pub(super) fn compare(self, comparison: Comparison, other: Self) -> Self {
        let direction = match comparison {
            Comparison::Equal => "EQ",
            Comparison::NotEqual => "NE",
            Comparison::Less => "LT",
            Comparison::LessEqual => "LE",
            Comparison::Greater => "GT",
            Comparison::GreaterEqual => "GE",
        };
        let attributes = format!("comparison_direction = #stablehlo<comparison_direction {direction}>");
        self.op("compare", &[other], &attributes).result(self.spec().with_dtype(DType::Bool))
    }

    pub(super) fn equals(self, value: f64) -> Self {
        self.compare(Comparison::Equal, self.filled(value))
    }

    pub(super) fn is_nan(self) -> Self {
        self.compare(Comparison::NotEqual, self)
    }

    pub(super) fn select(self, if_true: Self, if_false: Self) -> Self {
        self.op("select", &[if_true, if_false], "").like(if_true)
    }

    /// XLA's conversions of floats to integers saturate, as Rust's do.
    pub(super) fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self;
        }
        if dtype == DType::Bool {
            return self.compare(Comparison::NotEqual, self.filled(0.0));
        }
        let converted = self.op("convert", &[], "").result(self.spec().with_dtype(dtype));
        if self.dtype().widened() == dtype {
            self.writer.note_widening(self.id, converted.id);
        }
        converted
    }

    pub(super) fn widened(self) -> Self {
        self.cast(self.dtype().widened())
    }

    /// The half float that it was widened from, if it was.
    pub(super) fn half_behind(self) -> Option<Self> {
        self.writer.half_behind(self.id).map(|id| Self { id, ..self })
    }

    pub(super) fn reshape(self, shape: &[usize]) -> Self {
        if self.shape() == shape { self } else { self.op("reshape", &[], "").result(self.spec().with_shape(shape)) }
    }

    /// By NumPy's rule.
    pub(super) fn broadcast(self, shape: &[usize]) -> Self {
        if self.shape() == shape {
            return self;
        }
        let attributes = format!("broadcast_dimensions = {}", array(shape.len() - self.spec().rank()..shape.len()));
        self.op("broadcast_in_dim", &[], &attributes).result(self.spec().with_shape(shape))
    }

    pub(super) fn permute(self, axes: &[usize]) -> Self {
        let shape: Vec<_> = axes.iter().map(|&axis| self.shape()[axis]).collect();
        self.op("transpose", &[], &format!("permutation = {}", array(axes))).result(self.spec().with_shape(shape))
    }

    pub(super) fn reverse(self, axes: impl IntoIterator<Item = usize>) -> Self {
        self.op("reverse", &[], &format!("dimensions = {}", array(axes))).like(self)
    }

    /// The result has `shape`, which is not empty.
    pub(super) fn slice(self, starts: &[usize], steps: &[usize], shape: &[usize]) -> Self {
        let limits = array((0..shape.len()).map(|axis| starts[axis] + (shape[axis] - 1) * steps[axis] + 1));
        // A step that is never taken may be too large for XLA's arithmetic.
        let steps = array((0..shape.len()).map(|axis| if shape[axis] == 1 { 1 } else { steps[axis] }));
        let attributes = format!("start_indices = {}, limit_indices = {limits}, strides = {steps}", array(starts));
        self.op("slice", &[], &attributes).result(self.spec().with_shape(shape))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $name:literal),+) => {$(
        impl std::ops::$trait for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.map($name, &[other])
            }
        }

        impl std::ops::$trait<f64> for Value<'_> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.map($name, &[self.filled(other)])
            }
        }
    )+};
}

operators!(
    Add add "add", Sub sub "subtract", Mul mul "multiply", Div div "divide",
    BitAnd bitand "and", BitOr bitor "or", BitXor bitxor "xor", Shl shl "shift_left", Shr shr "shift_right_logical"
);
