//! The check by which a composed function refuses a value, eagerly or in a graph.

use super::assertion::assert_none;
use super::validate::unravel;
use super::{identity, like_input};
use crate::eager::facts::{AxisMap, View, tangent_of_first};
use crate::eager::{AttrType, Attrs, Call, Effect, Line, Op, attrs, define_ops, try_run};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, Spec, Tensor};

define_ops!(
    /// Passes on its first input, if the second is true for every element.
    pub(crate) static REQUIRE: Op = Op::new("Require", 2..=2, infer, check)
        .with_attrs(&[("rule", AttrType::String)])
        .with_effect(Effect::Checks)
        .with_axes(AxisMap::Leading(0))
        .with_tangent(tangent_of_first)
        .with_view(View::WHOLE)
        .with_decomposition(decompose);
);

impl Tensor {
    /// The same values, if each is as `holds` says that it should be. A `rule` reads like "the rate must be positive".
    #[track_caller]
    pub(crate) fn require(&self, holds: Tensor, rule: &str) -> Result<Tensor> {
        try_run(&REQUIRE, [self.into(), holds.into()], attrs!(rule = rule))
    }
}

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ensure!(*inputs[1] == inputs[0].with_dtype(DType::Bool), "there must be a bool for each value");
    like_input(inputs, attrs)
}

fn check(call: &mut Call) -> Result<Vec<Tensor>> {
    let (x, holds) = (call.input(0), call.input(1).row_major()?);
    match holds.values::<bool>().iter().position(|&holds| !holds) {
        Some(at) => Err(refusal(call.attrs, &x.reshape(-1).at(at), &unravel(at, x.shape()), call.line)),
        None => identity(call),
    }
}

fn decompose(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (attrs, shape) = (attrs.clone(), inputs[0].shape().to_vec());
    assert_none(&inputs[1].logical_not(), &[&inputs[0]], move |witnesses, line| {
        refusal(&attrs, &witnesses[1], &unravel(witnesses[0].item::<i64>() as usize, &shape), line)
    })?;
    Ok(vec![inputs[0].clone()])
}

fn refusal(attrs: &Attrs, value: &Tensor, index: &[usize], line: Line) -> Error {
    let place = if index.is_empty() { String::new() } else { format!(" at index {index:?}") };
    let value = match value.dtype() {
        DType::F32 => format!("{:?}", value.item::<f32>()),
        dtype if dtype.is_integer() => value.to_f64s()[0].to_string(),
        _ => format!("{:?}", value.to_f64s()[0]),
    };
    error!(InvalidArgument, "{}, but is {value}{place}, at {line}", attrs.string("rule"))
}
