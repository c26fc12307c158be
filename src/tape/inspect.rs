//! Looking inside a tape.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::panic::Location;

use hashbrown::HashSet;

use super::GradientTape;
use super::history::{Kind, Record};
use super::slots::NO_SLOT;
use crate::eager::Op;
use crate::gradients::Edge;
use crate::gradients::own::OwnGradient;
use crate::tensor::{DType, Spec, Tensor, TensorId};

/// One op on a tape. See [`GradientTape::records`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TapeRecord {
    /// The op's type.
    pub op: &'static Op,
    /// The id of each input, tracked or not.
    pub inputs: Vec<TensorId>,
    /// Each output.
    pub outputs: Vec<TapeTensor>,
    /// The line that called it.
    pub location: &'static Location<'static>,
}

/// What a tape knows of a tensor without keeping its values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TapeTensor {
    id: TensorId,
    spec: Spec,
}

impl TapeTensor {
    /// The [`Tensor::id`].
    pub fn id(&self) -> TensorId {
        self.id
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.spec.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.spec.shape()
    }
}

impl GradientTape {
    /// The ops that a gradient can pass through, oldest first. One whose results were dropped may be gone already.
    ///
    /// ```
    /// use gradtape::prelude::*;
    ///
    /// let (tape, x) = (GradientTape::new(), Tensor::new([1.0, 2.0]));
    /// tape.watch(&x);
    /// let y = x.exp().sum(..);
    /// let ops: Vec<_> = tape.records().iter().map(|record| record.op.name()).collect();
    /// assert_eq!(ops, ["Exp", "Sum"]);
    /// assert_eq!(tape.saved_bytes()["Exp"], 16);
    /// ```
    pub fn records(&self) -> Vec<TapeRecord> {
        let id = |edge: &Edge| edge.held.header().id;
        let describe = |edge: &Edge| TapeTensor { id: id(edge), spec: edge.held.header().spec.clone() };
        let public = |record: &Record| {
            let Kind::Op(op) = record.kind else { return None };
            let (inputs, outputs) = (record.inputs().iter().map(id), record.outputs().iter().map(describe));
            Some(TapeRecord { op, inputs: inputs.collect(), outputs: outputs.collect(), location: record.line })
        };
        self.history().borrow().records.iter().filter_map(public).collect()
    }

    /// The bytes of the tensors that the tape keeps for gradient functions, by op type.
    ///
    /// Values that several ops saved, in whatever shape, count for the first of them.
    pub fn saved_bytes(&self) -> BTreeMap<&'static str, usize> {
        let (mut bytes, mut seen) = (BTreeMap::new(), HashSet::new());
        for record in &self.history().borrow().records {
            let Kind::Op(op) = record.kind else { continue };
            let total = bytes.entry(op.name()).or_default();
            record.visit_saved(&mut |tensor| {
                let (place, size) = extent(tensor);
                *total += if seen.insert((place, size)) { size } else { 0 };
            });
        }
        bytes
    }

    /// The tape in Graphviz's language, for `dot -Tsvg`. Ops that no gradient passes through are dashed.
    pub fn to_dot(&self) -> String {
        let history = self.history().borrow();
        let (mut dot, mut makers) = ("digraph tape {\n  node [shape=box];\n".to_owned(), vec![0; history.slots.len()]);
        for (index, record) in history.records.iter().enumerate() {
            let (name, style) = match record.kind {
                Kind::Op(op) => (op.name(), ""),
                Kind::Note(op) => (op.name(), ", style=dashed"),
                Kind::Watch => ("watched", ", shape=ellipse"),
                Kind::Foreign => ("from another thread", ", color=red"),
            };
            let specs: Vec<_> = record.outputs().iter().map(|output| output.held.header().spec.to_string()).collect();
            let label = [name, &specs.join(", "), &format!("{}:{}", record.line.file(), record.line.line())];
            let label = label.map(|text| text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;"));
            let _ = writeln!(dot, "  n{index} [label=\"{}\"{style}];", label.join("\\n"));
            for input in record.inputs().iter().filter(|input| input.slot != NO_SLOT) {
                let style = if input.tracked { "" } else { " [style=dashed]" };
                let _ = writeln!(dot, "  n{} -> n{index}{style};", makers[input.slot as usize]);
            }
            record.outputs().iter().for_each(|output| makers[output.slot as usize] = index);
        }
        dot + "}\n"
    }
}

impl Record {
    pub(super) fn visit_saved(&self, visit: &mut dyn FnMut(&Tensor)) {
        self.edges.iter().filter_map(|edge| edge.held.value()).for_each(&mut *visit);
        <dyn OwnGradient>::of(&self.attrs).into_iter().for_each(|own| own.visit_saved(visit));
    }
}

/// Where a tensor's values start, and their bytes. A repeated element counts once.
fn extent(tensor: &Tensor) -> (Result<*const u8, TensorId>, usize) {
    let sizes = tensor.shape().iter().zip(tensor.strides());
    let elements: usize = sizes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size }).product();
    (if tensor.is_opaque() { Err(tensor.id()) } else { Ok(tensor.as_ptr()) }, elements * tensor.dtype().size())
}
