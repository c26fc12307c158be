//! Each op's definition and typed method, one file to a family.

pub(crate) mod args;
pub(crate) mod arranging;
pub(crate) mod assertion;
pub(crate) mod attention;
mod autocast;
pub(crate) mod batching;
pub(crate) mod binary;
pub(crate) mod bits;
mod channels;
pub(crate) mod compare;
pub(crate) mod complex;
pub(crate) mod convolution;
pub(crate) mod create;
pub(crate) mod cross_entropy;
mod ctc;
pub(crate) mod decomposing;
pub(crate) mod diagonals;
pub(crate) mod division;
mod einsum;
mod elementwise;
mod folds;
pub(crate) mod fourier;
pub(crate) mod gradient_only;
pub(crate) mod grid_sample;
pub(crate) mod incomplete;
pub(crate) mod indexing;
mod limits;
pub(crate) mod linalg;
pub(crate) mod loss;
pub(crate) mod matmul;
pub(crate) mod normalization;
pub(crate) mod operand;
pub(crate) mod operators;
pub(crate) mod pooling;
pub(crate) mod reduce;
mod reduction;
pub(crate) mod require;
pub(crate) mod resize;
pub(crate) mod scans;
pub(crate) mod scatter;
mod searching;
mod selecting;
pub(crate) mod shard;
mod sizes;
pub(crate) mod slicing;
pub(crate) mod softmax;
pub(crate) mod sorting;
pub(crate) mod special;
pub(crate) mod statistics;
pub(crate) mod subscripts;
pub(crate) mod unary;
pub(crate) mod validate;
mod vectors;
pub(crate) mod views;
mod volumes;
pub(crate) mod windows;

pub use args::{Axes, Ints, Keep};
pub use attention::AttentionOptions;
pub use autocast::autocast;
pub use convolution::ConvOptions;
pub use operand::{MaybeOperand, Operand, Scalar};
pub use subscripts::{Step, Subscripts};

use crate::eager::autocast::are_alike;
use crate::eager::{AttrType, Attrs, Call, refuse};
use crate::error::{Result, ensure};
use crate::tensor::{Spec, Tensor};

/// The attributes of an op that works along one axis.
pub(crate) const AXIS: &[(&str, AttrType)] = &[("axis", AttrType::Int)];

/// The result of a check made by the composed function `name`, which panics as an op would if it failed.
#[track_caller]
pub(crate) fn or_refuse<T>(name: &str, inputs: &[&Tensor], checked: Result<T>) -> T {
    match checked {
        Ok(value) => value,
        Err(error) => refuse(name, inputs, error),
    }
}

/// Shape inference for an op whose output is like its first input.
pub(crate) fn like_input(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    Ok(vec![inputs[0].clone()])
}

/// The kernel of an op that returns its first input, with no copy.
pub(crate) fn identity(call: &mut Call) -> Result<Vec<Tensor>> {
    Ok(vec![call.input(0).alias()])
}

/// Checks that the specs have one dtype, or for a composed function in mixed precision, that its ops will give them one.
pub(crate) fn same_dtype(specs: &[&Spec]) -> Result<()> {
    let is_one = specs.iter().all(|spec| are_alike(spec.dtype(), specs[0].dtype()));
    ensure!(is_one, "the dtypes differ: `cast` one of the operands");
    Ok(())
}

/// Checks that the specs have one dtype, a float.
pub(crate) fn same_float(specs: &[&Spec]) -> Result<()> {
    ensure!(specs[0].dtype().is_float(), "{}", specs[0].dtype().refusal("`cast` to a float first"));
    same_dtype(specs)
}

/// Checks that the specs have one dtype, a float or a complex one.
pub(crate) fn same_differentiable(specs: &[&Spec]) -> Result<()> {
    if specs[0].dtype().is_complex() { same_dtype(specs) } else { same_float(specs) }
}

/// Checks that the elements have an order.
pub(crate) fn ordered(spec: &Spec) -> Result<()> {
    ensure!(spec.dtype().is_real(), "{}", spec.dtype().refusal(""));
    Ok(())
}
