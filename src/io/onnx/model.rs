//! An ONNX graph in memory. Its values are numbers, which get their names when it is written.

use hashbrown::HashMap;

use crate::eager::Line;
use crate::error::{Error, Result, error};
use crate::function::open::constants::FEW;
use crate::{DType, Tensor};

pub(super) type Id = usize;

/// Stands for an optional input that is left out.
pub(super) const ABSENT: Id = 0;
/// The op of a step that ONNX cannot say. It is an error only if a result needs it.
pub(super) const REFUSED: &str = "";

/// `TensorProto.DataType`.
const DATA_TYPES: [(DType, i64); 8] = [
    (DType::F32, 1),
    (DType::U8, 2),
    (DType::I32, 6),
    (DType::I64, 7),
    (DType::Bool, 9),
    (DType::F16, 10),
    (DType::F64, 11),
    (DType::BF16, 16),
];

pub(super) fn data_type(dtype: DType) -> Option<i64> {
    DATA_TYPES.iter().find(|it| it.0 == dtype).map(|it| it.1)
}

pub(super) struct Model {
    /// By [`Id`].
    pub slots: Vec<Slot>,
    pub main: Block,
}

#[derive(Clone)]
pub(super) struct Slot {
    pub dtype: DType,
    /// It is known for the values of the function's own graph, and not for those in between.
    pub shape: Option<Vec<usize>>,
    /// A tensor, or the handle of a variable.
    pub constant: Option<Tensor>,
}

/// The main graph or a body, which may use the values of the blocks around it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Block {
    pub inputs: Vec<Port>,
    pub steps: Vec<Step>,
    pub outputs: Vec<Port>,
}

/// An input or output of a block. Its sizes are declared once it is known which of them vary.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Port {
    pub id: Id,
    pub sizes: Vec<Size>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Size {
    Fixed(usize),
    Named(String),
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Step {
    pub op: &'static str,
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
    pub attributes: Attributes,
    pub origin: Origin,
    /// Why it is refused, or what has gone wrong if it fails.
    pub note: Option<String>,
}

pub(super) type Attributes = Vec<(&'static str, Attribute)>;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Text(&'static str),
    Body(Block),
}

/// The op that the user called, and where.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Origin {
    pub op: &'static str,
    pub line: Line,
}

impl Origin {
    /// For what belongs to no op.
    pub fn of_function() -> Self {
        Self { op: "function", line: std::panic::Location::caller() }
    }

    pub fn refusal(self, reason: &str) -> Error {
        error!(Unimplemented, "the {} at {} cannot be exported to ONNX: {reason}", self.op, self.line)
    }
}

impl Step {
    pub fn bodies(&self) -> impl Iterator<Item = &Block> {
        self.attributes.iter().filter_map(|it| if let Attribute::Body(body) = &it.1 { Some(body) } else { None })
    }

    fn bodies_mut(&mut self) -> impl Iterator<Item = &mut Block> {
        self.attributes
            .iter_mut()
            .filter_map(|it| if let Attribute::Body(body) = &mut it.1 { Some(body) } else { None })
    }
}

impl Model {
    /// Without what no output needs, and with its values numbered in order, so that like models are equal.
    pub fn pruned(mut self) -> Result<Self> {
        self.main.prune(&mut vec![false; self.slots.len()]);
        self.main.check()?;
        let (mut numbers, mut slots) = (HashMap::<Id, Id>::from([(ABSENT, ABSENT)]), vec![self.slots[ABSENT].clone()]);
        self.main.renumber(&mut |id| {
            *numbers.entry(id).or_insert_with(|| {
                slots.push(self.slots[id].clone());
                slots.len() - 1
            })
        });
        Ok(Self { slots, main: self.main })
    }

    /// With each constant and each step once.
    pub fn shared(mut self) -> Result<Self> {
        let (mut firsts, mut known) = (Vec::from_iter(0..self.slots.len()), HashMap::new());
        for (id, tensor) in self.slots.iter().enumerate().filter_map(|(id, it)| Some((id, it.constant.as_ref()?))) {
            let contents = match tensor.numel() {
                _ if tensor.is_opaque() => format!("{:?}", tensor.id()),
                ..=FEW => format!("{:?}", tensor.row_major()?.as_bytes()),
                _ => format!("{:?} {:?}", tensor.as_ptr(), tensor.strides()),
            };
            firsts[id] = *known.entry((tensor.spec(), contents)).or_insert(id);
        }
        drop(known);
        self.main.share(&mut firsts, &mut HashMap::new());
        self.pruned()
    }
}

impl Block {
    fn prune(&mut self, is_needed: &mut [bool]) {
        self.outputs.iter().for_each(|port| is_needed[port.id] = true);
        for step in self.steps.iter_mut().rev() {
            if step.outputs.iter().any(|&id| is_needed[id]) {
                step.inputs.iter().for_each(|&id| is_needed[id] = true);
                step.bodies_mut().for_each(|body| body.prune(is_needed));
            }
        }
        self.steps.retain(|step| step.outputs.iter().any(|&id| is_needed[id]));
    }

    fn check(&self) -> Result<()> {
        self.steps.iter().try_for_each(|step| match step.op {
            REFUSED => Err(step.origin.refusal(step.note.as_deref().unwrap_or_default())),
            _ => step.bodies().try_for_each(Self::check),
        })
    }

    fn renumber(&mut self, number: &mut dyn FnMut(Id) -> Id) {
        self.inputs.iter_mut().for_each(|port| port.id = number(port.id));
        for step in &mut self.steps {
            step.inputs.iter_mut().chain(&mut step.outputs).for_each(|id| *id = number(*id));
            step.bodies_mut().for_each(|body| body.renumber(number));
        }
        self.outputs.iter_mut().for_each(|port| port.id = number(port.id));
    }

    /// `known` has the first output of each step so far that is in scope.
    fn share(&mut self, firsts: &mut [Id], known: &mut HashMap<String, Id>) {
        let mut own = Vec::new();
        for step in &mut self.steps {
            step.inputs.iter_mut().for_each(|id| *id = firsts[*id]);
            step.bodies_mut().for_each(|body| body.share(firsts, known));
            if let (&[output], None) = (&step.outputs[..], step.bodies().next()) {
                let call = format!("{} {:?} {:?}", step.op, step.inputs, step.attributes);
                firsts[output] = *known.entry(call.clone()).or_insert(output);
                own.extend((firsts[output] == output).then_some(call));
            }
        }
        self.outputs.iter_mut().for_each(|port| port.id = firsts[port.id]);
        own.iter().for_each(|call| _ = known.remove(call));
    }
}
