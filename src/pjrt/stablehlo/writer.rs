//! The text of a module as it grows, in MLIR's generic form, which every version of StableHLO reads.

use std::cell::RefCell;
use std::fmt::{self, Write};

use super::syntax::{list, tensor_type};
use crate::tensor::Spec;

/// The name of a value.
#[derive(Clone, Copy)]
pub(super) struct Id(usize);

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

pub(super) struct Writer {
    /// Whether f32 products may round their operands.
    pub(super) tf32: bool,
    /// By [`Id`]: its spec, and the half float of which it is an exact copy.
    values: RefCell<Vec<(Spec, Option<Id>)>>,
    /// The lines so far of the innermost block.
    block: RefCell<String>,
}

/// A block with arguments, as an op's body. It may use the values of the blocks around it.
pub(super) struct Region(String);

impl Writer {
    pub(super) fn new(tf32: bool) -> Self {
        Self { tf32, values: RefCell::default(), block: RefCell::default() }
    }

    pub(super) fn declare(&self, spec: Spec) -> Id {
        let mut values = self.values.borrow_mut();
        values.push((spec, None));
        Id(values.len() - 1)
    }

    pub(super) fn spec(&self, id: Id) -> Spec {
        self.values.borrow()[id.0].0.clone()
    }

    pub(super) fn note_widening(&self, half: Id, wide: Id) {
        self.values.borrow_mut()[wide.0].1 = Some(half);
    }

    pub(super) fn half_behind(&self, wide: Id) -> Option<Id> {
        self.values.borrow()[wide.0].1
    }

    /// Writes an op of StableHLO's, or of the dialect with which `name` begins.
    pub(super) fn write(&self, name: &str, operands: &[Id], regions: &[Region], attributes: &str, results: &[Id]) {
        let dialect = if name.contains('.') { "" } else { "stablehlo." };
        let assigned = if results.is_empty() { String::new() } else { format!("{} = ", list(results)) };
        let regions =
            if regions.is_empty() { String::new() } else { format!(" ({})", list(regions.iter().map(|it| &it.0))) };
        let attributes = if attributes.is_empty() { String::new() } else { format!(" {{{attributes}}}") };
        let (from, to) = (self.types(operands), self.types(results));
        let to = if results.len() == 1 { to } else { format!("({to})") };
        let call = format!("\"{dialect}{name}\"({})", list(operands));
        writeln!(self.block.borrow_mut(), "{assigned}{call}{regions}{attributes} : ({from}) -> {to}")
            .expect("a string takes any text");
    }

    /// Gathers what `body` writes into a region, which gives the values that `body` returns.
    pub(super) fn region<E>(&self, arguments: &[Id], body: impl FnOnce() -> Result<Vec<Id>, E>) -> Result<Region, E> {
        let outer = self.block.take();
        self.write("return", &body()?, &[], "", &[]);
        let lines = indented(&self.block.replace(outer));
        let label = list(arguments.iter().map(|&id| format!("{id}: {}", self.types(&[id]))));
        Ok(Region(if arguments.is_empty() {
            format!("{{\n{lines}}}")
        } else {
            format!("{{\n^bb0({label}):\n{lines}}}")
        }))
    }

    /// The module whose `main` is all that has been written. `donations` pairs places of parameters and of outputs.
    pub(super) fn module(
        &self,
        parameters: &[Id],
        outputs: &[Id],
        donations: &[(usize, usize)],
        replicas: usize,
    ) -> String {
        self.write("func.return", outputs, &[], "", &[]);
        let mut declared: Vec<_> = parameters.iter().map(|&id| format!("{id}: {}", self.types(&[id]))).collect();
        for &(parameter, output) in donations {
            declared[parameter] += &format!(" {{tf.aliasing_output = {output} : i32}}");
        }
        let signature = format!("func.func public @main({}) -> ({})", list(declared), self.types(outputs));
        let main = indented(&format!("{signature} {{\n{}}}", indented(&self.block.take())));
        format!("module @gradtape attributes {{mhlo.num_replicas = {replicas} : i32}} {{\n{main}}}\n")
    }

    fn types(&self, ids: &[Id]) -> String {
        let values = self.values.borrow();
        list(ids.iter().map(|id| tensor_type(&values[id.0].0)))
    }
}

fn indented(text: &str) -> String {
    text.lines().flat_map(|line| ["  ", line, "\n"]).collect()
}
