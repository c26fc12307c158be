//! The instructions of a register program, and the memory that they reserve.

use super::operations::{Format, Kind, Operation};
use crate::kernels::loops::Loop;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Register(pub(super) u32);

impl Register {
    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// On every path, a register is written before it is read. A target is the position of an instruction; while a program
/// is being built, it is the number of a label.
#[derive(Clone, Copy, Debug)]
pub(super) enum Instruction {
    Compute {
        operation: Operation,
        out: Register,
        inputs: [Register; 3],
    },
    Apply {
        body: Loop,
        arity: u8,
        out: Register,
        inputs: [Register; 3],
    },
    Load {
        format: Format,
        out: Register,
        address: Register,
        offset: u32,
    },
    Store {
        format: Format,
        value: Register,
        address: Register,
        offset: u32,
    },
    /// See [`Buffers::reserve`].
    Reserve {
        buffer: u32,
        out: Register,
        count: Register,
        size: u32,
    },
    /// Gives up on the run if the register is 0.
    Require(Register),
    Jump {
        target: u32,
    },
    JumpIf {
        condition: Register,
        is: bool,
        target: u32,
    },
    /// Adds 1 to the counter, and jumps if it is then less than `end`.
    Count {
        counter: Register,
        end: Register,
        target: u32,
    },
    /// Only while a program is being built.
    Label(u32),
    Return,
}

impl Instruction {
    pub(super) fn inputs(&self) -> impl Iterator<Item = Register> + use<> {
        let (registers, count) = match *self {
            Self::Compute { operation, inputs, .. } => (inputs, operation.arity()),
            Self::Apply { arity, inputs, .. } => (inputs, arity.into()),
            Self::Store { value: x, address: y, .. } | Self::Count { counter: x, end: y, .. } => ([x, y, y], 2),
            Self::Load { address: x, .. }
            | Self::Reserve { count: x, .. }
            | Self::Require(x)
            | Self::JumpIf { condition: x, .. } => ([x; 3], 1),
            Self::Jump { .. } | Self::Label(_) | Self::Return => (Default::default(), 0),
        };
        registers.into_iter().take(count)
    }

    /// The register that it writes, if that is all that it does.
    pub(super) fn out(&self) -> Option<Register> {
        match *self {
            Self::Compute { out, .. }
            | Self::Apply { out, .. }
            | Self::Load { out, .. }
            | Self::Reserve { out, .. } => Some(out),
            _ => None,
        }
    }

    pub(super) fn rename(&mut self, old: Register, new: Register) {
        let registers = match self {
            Self::Compute { out, inputs: [x, y, z], .. } | Self::Apply { out, inputs: [x, y, z], .. } => {
                vec![out, x, y, z]
            }
            Self::Load { out: x, address: y, .. }
            | Self::Store { value: x, address: y, .. }
            | Self::Reserve { out: x, count: y, .. }
            | Self::Count { counter: x, end: y, .. } => vec![x, y],
            Self::Require(x) | Self::JumpIf { condition: x, .. } => vec![x],
            Self::Jump { .. } | Self::Label(_) | Self::Return => vec![],
        };
        registers.into_iter().filter(|register| **register == old).for_each(|register| *register = new);
    }

    pub(super) fn target(&mut self) -> Option<&mut u32> {
        match self {
            Self::Jump { target } | Self::JumpIf { target, .. } | Self::Count { target, .. } => Some(target),
            _ => None,
        }
    }
}

/// All that there is to a program.
#[derive(Debug, Default)]
pub(super) struct Listing {
    pub(super) instructions: Vec<Instruction>,
    /// By register.
    pub(super) kinds: Vec<Kind>,
    /// By register, its bits if it is a constant.
    pub(super) constants: Vec<Option<u64>>,
    /// The integers that the caller gives.
    pub(super) arguments: Vec<Register>,
    pub(super) buffers: usize,
}

/// The memory of one run: a buffer for each `Reserve`.
pub(super) struct Buffers(pub(super) Vec<Vec<u64>>);

impl Buffers {
    /// The address of room for `count` items of `size` bytes, or 0 if there is none. What the buffer held is lost.
    pub(super) extern "C" fn reserve(&mut self, buffer: usize, count: u64, size: usize) -> u64 {
        let (buffer, bytes) = (&mut self.0[buffer], usize::try_from(count).ok().and_then(|it| it.checked_mul(size)));
        match bytes.map(|bytes| buffer.try_reserve(bytes.div_ceil(size_of::<u64>()))) {
            Some(Ok(())) => buffer.as_mut_ptr().expose_provenance() as u64,
            Some(Err(_)) | None => 0,
        }
    }
}
