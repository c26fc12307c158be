//! Programs as StableHLO text. It holds no name, label or line of the user's, so equal programs have equal text.

mod control;
mod elementwise;
mod indexing;
mod lower;
mod products;
mod reductions;
mod syntax;
mod value;
mod writer;

use super::options::Options;
use crate::device::{Operation, Program};
use crate::eager::Primitive;
use crate::error::Result;
use crate::tensor::Spec;
use syntax::list;
use value::Value;
use writer::Writer;

/// The StableHLO module that a client with these options compiles for a program. Its entry point is `main`.
///
/// # Errors
/// `Unimplemented` if the program holds a fused op, or a factorisation that only the host can run.
pub fn stablehlo(program: &Program, options: &Options) -> Result<String> {
    module(program, options.tf32)
}

pub(super) fn module(program: &Program, tf32: bool) -> Result<String> {
    let writer = Writer::new(tf32);
    let parameters = Value::parameters(&writer, program.parameters().iter().map(|&it| program.spec(it).clone()));
    let outputs = lower::inline(&writer, program, &parameters)?;
    Ok(writer.module(&value::ids(&parameters), &value::ids(&outputs), program.donations(), 1))
}

pub(super) fn lowers(operation: &Operation) -> bool {
    use Primitive::*;
    matches!(operation, Operation::Primitive(it) if !matches!(it, Lu | Qr | Eigh { .. } | Svd { .. }))
}

/// A module that gives each of its replicas the sum of their arguments.
pub(super) fn all_reduce(spec: &Spec, replicas: usize) -> String {
    let writer = Writer::new(false);
    let x = Value::parameters(&writer, [spec.clone()])[0];
    let groups = format!("replica_groups = dense<[[{}]]> : tensor<1x{replicas}xi64>", list(0..replicas));
    let wide = x.widened();
    let sum = wide.op("all_reduce", &[], &groups).region(wide.combiner("add")).like(wide).cast(spec.dtype());
    writer.module(&[x.id()], &[sum.id()], &[], replicas)
}
