//! Pure programs: what a device compiles, and what an exporter or a code generator reads.

mod display;

use std::hash::{Hash, Hasher};
use std::panic::Location;

use crate::eager::{Attrs, Line, Op, Primitive};

use crate::tensor::{Spec, Tensor};

/// A computation with no state and no errors, on tensors whose shapes are all known. See `docs/programs.md`.
///
/// Variables have become parameters and outputs, and checks have become an output that the caller reads. Each
/// [`Register`] is set once, before it is used. Programs that compute the same by the same instructions are equal,
/// wherever they were traced.
#[derive(Clone, Default)]
pub struct Program {
    /// By register.
    specs: Vec<Spec>,
    parameters: Vec<Register>,
    constants: Vec<(Register, Tensor)>,
    instructions: Vec<Instruction>,
    outputs: Vec<Register>,
    donations: Vec<(usize, usize)>,
}

/// A tensor within one [`Program`]: a parameter, a constant or the result of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Register(u32);

impl Register {
    /// Its number, which is below [`Program::register_count`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What an [`Instruction`] computes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Operation {
    /// One of the core.
    Primitive(Primitive),
    /// An op that was not decomposed, since the device [lowers](super::CustomDevice::lowers) it whole.
    Fused(&'static Op, Attrs),
}

/// One step of a [`Program`].
#[derive(Clone)]
pub struct Instruction {
    operation: Operation,
    operands: Vec<Register>,
    results: Vec<Register>,
    bodies: Vec<Program>,
    line: Line,
}

impl Instruction {
    /// What it computes.
    pub fn operation(&self) -> &Operation {
        &self.operation
    }

    /// The registers that it reads.
    pub fn operands(&self) -> &[Register] {
        &self.operands
    }

    /// The registers that it sets.
    pub fn results(&self) -> &[Register] {
        &self.results
    }

    /// The programs that control flow runs. Each has registers of its own, and sees only its parameters.
    ///
    /// | primitive | operands | bodies |
    /// |---|---|---|
    /// | `Cond` | a bool scalar, then arguments | for true and for false, which take the arguments and give the results |
    /// | `While` | carried, then captured | a condition that gives a bool scalar, and a body that gives the carried; both take all the operands |
    /// | `Scan` | carried, scanned, then captured | one, which takes a slice of each scanned operand and the others whole. It gives the carried, then results to be stacked |
    pub fn bodies(&self) -> &[Program] {
        &self.bodies
    }

    /// The line of the user's program that it comes from.
    pub fn location(&self) -> &'static Location<'static> {
        self.line
    }
}

impl Program {
    /// The parameters, in order.
    pub fn parameters(&self) -> &[Register] {
        &self.parameters
    }

    /// The constants, which are contiguous, in main memory, and of at most 64 elements. Larger ones are parameters.
    pub fn constants(&self) -> &[(Register, Tensor)] {
        &self.constants
    }

    /// The instructions, in an order in which they can run.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// What it returns. A register may be there twice, and may be a parameter or a constant.
    pub fn outputs(&self) -> &[Register] {
        &self.outputs
    }

    /// The place of each parameter whose memory a call may [give up](super::ProgramCall::is_donated), and of the output
    /// that can use it. The two have one spec, and neither is in another pair.
    pub fn donations(&self) -> &[(usize, usize)] {
        &self.donations
    }

    /// The dtype and shape of a register.
    ///
    /// # Panics
    /// It may, for a register of another program.
    pub fn spec(&self, register: Register) -> &Spec {
        &self.specs[register.index()]
    }

    /// How many registers there are, besides those of bodies.
    pub fn register_count(&self) -> usize {
        self.specs.len()
    }
}

impl Program {
    /// The most elements of a constant.
    pub(crate) const SMALL: usize = 64;

    fn push_register(&mut self, spec: Spec) -> Register {
        self.specs.push(spec);
        Register((self.specs.len() - 1).try_into().expect("a program has fewer than 2³² registers"))
    }

    pub(crate) fn push_parameter(&mut self, spec: Spec) -> Register {
        let register = self.push_register(spec);
        self.parameters.push(register);
        register
    }

    pub(crate) fn push_constant(&mut self, tensor: Tensor) -> Register {
        let register = self.push_register(tensor.spec().clone());
        self.constants.push((register, tensor));
        register
    }

    pub(crate) fn push(
        &mut self,
        operation: Operation,
        operands: Vec<Register>,
        bodies: Vec<Program>,
        results: &[Spec],
        line: Line,
    ) -> Vec<Register> {
        let results: Vec<_> = results.iter().map(|spec| self.push_register(spec.clone())).collect();
        self.instructions.push(Instruction { operation, operands, results: results.clone(), bodies, line });
        results
    }

    pub(crate) fn returning(self, outputs: Vec<Register>, donations: Vec<(usize, usize)>) -> Self {
        Self { outputs, donations, ..self }
    }
}

/// Numbers count by their bits, and lines do not count.
impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        let same_constant =
            |(a, b): (&(Register, Tensor), &(Register, Tensor))| a.0 == b.0 && a.1.as_bytes() == b.1.as_bytes();
        let same_instruction = |(a, b): (&Instruction, &Instruction)| {
            (&a.operands, &a.results, &a.bodies) == (&b.operands, &b.results, &b.bodies)
                && a.operation.is_identical(&b.operation)
        };
        (&self.specs, &self.parameters, &self.outputs) == (&other.specs, &other.parameters, &other.outputs)
            && self.donations == other.donations
            && (self.constants.len(), self.instructions.len()) == (other.constants.len(), other.instructions.len())
            && self.constants.iter().zip(&other.constants).all(same_constant)
            && self.instructions.iter().zip(&other.instructions).all(same_instruction)
    }
}

impl Eq for Program {}

impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.specs, &self.outputs).hash(state);
        self.constants.iter().for_each(|(_, tensor)| tensor.as_bytes().hash(state));
        for instruction in &self.instructions {
            (instruction.operation.to_string(), &instruction.operands, &instruction.bodies).hash(state);
        }
    }
}

impl Operation {
    fn is_identical(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Fused(op, attrs), Self::Fused(other, others)) => op == other && attrs.is_identical(others),
            _ => self == other,
        }
    }
}
