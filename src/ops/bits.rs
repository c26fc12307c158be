//! Ops on the bits of numbers. Only decompositions use them.

use super::Operand;
use super::decomposing::is;
use super::elementwise::elementwise;
use super::operand::run_binary;
use crate::eager::facts::AxisMap;
use crate::eager::{AttrType, Attrs, Call, Op, attrs, run};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Spec, Tensor};

elementwise! {
    BIT_AND "BitAnd" _(x, y) words: x & y => .with_primitive(is!(And));
    SHIFT_RIGHT "ShiftRight" _(x, by) words: (x as u64).wrapping_shr(by as u32) as T => .with_primitive(is!(ShiftRight));
}

pub(crate) static BITCAST: Op = Op::new("Bitcast", 1..=1, infer_bitcast, bitcast)
    .with_attrs(&[("dtype", AttrType::DType)])
    .with_primitive(is!(Bitcast))
    .with_axes(AxisMap::Leading(0))
    .built_in();

impl Tensor {
    /// The bits of f32s as i32s, or those of f64s as i64s.
    pub(crate) fn float_bits(&self) -> Tensor {
        run(&BITCAST, [self.into()], attrs!(dtype = if self.dtype() == DType::F64 { DType::I64 } else { DType::I32 }))
    }

    pub(crate) fn low_bits(&self, count: u32) -> Tensor {
        run_binary(&BIT_AND, self, (1i64 << count) - 1)
    }

    /// Zeros come in at the top.
    pub(crate) fn shifted_right(&self, by: impl Operand) -> Tensor {
        run_binary(&SHIFT_RIGHT, self, by)
    }
}

fn infer_bitcast(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (from, to) = (inputs[0].dtype(), attrs.dtype("dtype"));
    ensure!(
        matches!((from, to), (DType::F32, DType::I32) | (DType::F64, DType::I64)),
        "{to} does not hold the bits of {from}"
    );
    Ok(vec![inputs[0].with_dtype(to)])
}

fn bitcast(call: &mut Call) -> Result<Vec<Tensor>> {
    let (x, spec) = (call.input(0).row_major()?, &call.outputs[0]);
    Ok(vec![Tensor::from_bytes(x.as_bytes(), spec.shape(), spec.dtype())?])
}
