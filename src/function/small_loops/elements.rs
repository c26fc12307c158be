//! Arithmetic on single elements, and the elementwise ops.

use super::arrays::{Array, broadcast_positions, format_of};
use super::lowering::Lowering;
use crate::eager::{Comparison, Op, Primitive};
use crate::kernels::loops::{Loop, scalar_loop};
use crate::kernels::random::word_at;
use crate::kernels::registers::Operation::{self, *};
use crate::kernels::registers::{Kind, Register};
use crate::tensor::{DType, Spec, Tensor};

impl Lowering {
    /// `None` for an op that is not elementwise.
    pub(super) fn elementwise(
        &mut self,
        op: &Op,
        primitive: Option<&Primitive>,
        inputs: &[Array],
        spec: &Spec,
    ) -> Option<Vec<Register>> {
        let (from, to) = (inputs.last()?.spec.dtype(), spec.dtype());
        let body = match (primitive, op.facts.element_loop) {
            (Some(Primitive::Bitcast), _) => Tensor::conversion(to, to),
            (_, Some(element_loop)) => element_loop(from, to),
            (_, None) => op.as_pointwise()?.loop_for(from)?,
        };
        let columns =
            inputs.iter().map(|x| x.elements_at(&mut self.code, &broadcast_positions(x.spec.shape(), spec.shape())));
        let (columns, kind) = (columns.collect::<Option<Vec<_>>>()?, format_of(to)?.kind());
        let element = |at| {
            let operands = Vec::from_iter(columns.iter().map(|column: &Vec<Register>| column[at]));
            let plain = primitive.and_then(|primitive| self.without_a_call(primitive, &operands, [from, to]));
            let result = plain.unwrap_or_else(|| self.code.apply(body, &operands, kind));
            self.wrapped(result, to)
        };
        Some((0..spec.numel()).map(element).collect())
    }

    fn without_a_call(&mut self, primitive: &Primitive, operands: &[Register], dtypes: [DType; 2]) -> Option<Register> {
        let (x, y) = (operands[0], operands[operands.len() - 1]);
        let operation = match (primitive, self.code.kind_of(y)) {
            (Primitive::Add, _) => return Some(self.add(x, y)),
            (Primitive::Sub, _) => return Some(self.sub(x, y)),
            (Primitive::Mul, _) => return Some(self.mul(x, y)),
            (Primitive::Maximum, _) => return Some(self.extreme(true, x, y)),
            (Primitive::Minimum, _) => return Some(self.extreme(false, x, y)),
            (Primitive::Compare(comparison), _) => return Some(self.compare(*comparison, x, y)),
            (Primitive::Not, _) => return Some(self.compare_to(Comparison::Equal, x, 0.0)),
            (Primitive::Cast, _) => return self.cast(x, dtypes),
            (Primitive::Select, _) => Select,
            (Primitive::And, _) => And,
            (Primitive::Or, _) => Or,
            (Primitive::ShiftRight, _) => ShiftRight,
            (Primitive::Div, Kind::F64) => DivF64,
            (Primitive::Div, Kind::F32) => DivF32,
            (Primitive::Neg, Kind::F64) => NegF64,
            (Primitive::Neg, Kind::F32) => NegF32,
            (Primitive::Abs, Kind::F64) => AbsF64,
            (Primitive::Abs, Kind::F32) => AbsF32,
            (Primitive::Sqrt, Kind::F64) => SqrtF64,
            (Primitive::Sqrt, Kind::F32) => SqrtF32,
            (Primitive::Exp, Kind::F64) => ExpF64,
            (Primitive::Log, Kind::F64) => LogF64,
            (Primitive::Sin, Kind::F64) => SinF64,
            (Primitive::Cos, Kind::F64) => CosF64,
            _ => return None,
        };
        Some(self.code.compute(operation, operands))
    }

    fn cast(&mut self, x: Register, [from, to]: [DType; 2]) -> Option<Register> {
        match (self.code.kind_of(x), format_of(to)?.kind()) {
            _ if from == to => Some(x),
            _ if to == DType::Bool => Some(self.compare_to(Comparison::NotEqual, x, 0.0)),
            (Kind::Integer, Kind::Integer) => Some(x),
            (Kind::Integer, Kind::F64) => Some(self.code.compute(IntegerToF64, &[x])),
            (Kind::F32, Kind::F64) => Some(self.code.compute(F32ToF64, &[x])),
            (Kind::F64, Kind::F32) => Some(self.code.compute(F64ToF32, &[x])),
            _ => None,
        }
    }

    pub(super) fn random_bits(&mut self, streams: &Array, spec: &Spec) -> Option<Vec<Register>> {
        let body: Loop = scalar_loop!(|key: u64, draw: u64, position: u64| -> u64 { word_at([key, draw], position) });
        let (streams, mut bits) = (streams.elements(&mut self.code)?, Vec::new());
        for stream in streams.chunks(2) {
            for position in 0..spec.numel() / (streams.len() / 2) {
                let position = self.code.integer(position as i64);
                bits.push(self.code.apply(body, &[stream[0], stream[1], position], Kind::Integer));
            }
        }
        Some(bits)
    }

    /// An integer of 64 bits, brought back into the range of its dtype.
    pub(super) fn wrapped(&mut self, x: Register, dtype: DType) -> Register {
        match dtype {
            DType::I32 => self.code.compute(WrapToI32, &[x]),
            DType::U8 => {
                let mask = self.code.integer(u8::MAX.into());
                self.code.compute(And, &[x, mask])
            }
            _ => x,
        }
    }

    pub(super) fn add(&mut self, x: Register, y: Register) -> Register {
        self.by_kind([AddF64, AddF32, Add], x, y)
    }

    pub(super) fn sub(&mut self, x: Register, y: Register) -> Register {
        self.by_kind([SubF64, SubF32, Sub], x, y)
    }

    pub(super) fn mul(&mut self, x: Register, y: Register) -> Register {
        self.by_kind([MulF64, MulF32, Mul], x, y)
    }

    pub(super) fn or(&mut self, x: Register, y: Register) -> Register {
        self.code.compute(Or, &[x, y])
    }

    pub(super) fn select(&mut self, condition: Register, x: Register, y: Register) -> Register {
        self.code.compute(Select, &[condition, x, y])
    }

    pub(super) fn compare(&mut self, comparison: Comparison, x: Register, y: Register) -> Register {
        match comparison {
            Comparison::Equal => self.by_kind([EqualF64, EqualF32, Equal], x, y),
            Comparison::NotEqual => self.by_kind([NotEqualF64, NotEqualF32, NotEqual], x, y),
            Comparison::Less => self.by_kind([LessF64, LessF32, Less], x, y),
            Comparison::LessEqual => self.by_kind([LessEqualF64, LessEqualF32, LessEqual], x, y),
            Comparison::Greater => self.compare(Comparison::Less, y, x),
            Comparison::GreaterEqual => self.compare(Comparison::LessEqual, y, x),
        }
    }

    pub(super) fn compare_to(&mut self, comparison: Comparison, x: Register, value: f64) -> Register {
        let value = self.code.number(self.code.kind_of(x), value);
        self.compare(comparison, x, value)
    }

    pub(super) fn is_nan(&mut self, x: Register) -> Register {
        match self.code.kind_of(x) {
            Kind::F64 | Kind::F32 => self.compare(Comparison::NotEqual, x, x),
            Kind::Integer => self.code.integer(0),
        }
    }

    /// Of a float.
    pub(super) fn abs(&mut self, x: Register) -> Register {
        self.code.compute(if self.code.kind_of(x) == Kind::F64 { AbsF64 } else { AbsF32 }, &[x])
    }

    /// The larger or the smaller, or NaN if either is.
    pub(super) fn extreme(&mut self, is_larger: bool, x: Register, y: Register) -> Register {
        let is_beyond = self.compare(if is_larger { Comparison::Greater } else { Comparison::Less }, x, y);
        let is_nan = self.is_nan(x);
        let wins = self.or(is_beyond, is_nan);
        self.select(wins, x, y)
    }

    fn by_kind(&mut self, [of_f64s, of_f32s, of_integers]: [Operation; 3], x: Register, y: Register) -> Register {
        let operation = match self.code.kind_of(x) {
            Kind::F64 => of_f64s,
            Kind::F32 => of_f32s,
            Kind::Integer => of_integers,
        };
        self.code.compute(operation, &[x, y])
    }
}
