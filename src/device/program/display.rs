//! A program as text.

use std::fmt;

use super::{Instruction, Operation, Program, Register};

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Primitive(primitive) => write!(f, "{primitive:?}"),
            Self::Fused(op, attrs) if attrs.iter().next().is_none() => write!(f, "fused {op:?}"),
            Self::Fused(op, attrs) => write!(f, "fused {op:?} {attrs:?}"),
        }
    }
}

impl fmt::Debug for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.operation, list(&self.operands))
    }
}

/// One line for each constant and instruction, with the bodies of control flow indented below theirs.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "program({}) {{", self.typed(&self.parameters))?;
        for (register, tensor) in &self.constants {
            let values = tensor.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
            writeln!(f, "  {} = constant {values}", self.typed(&[*register]))?;
        }
        for instruction in &self.instructions {
            writeln!(f, "  {} = {instruction:?}", self.typed(&instruction.results))?;
            for body in &instruction.bodies {
                body.to_string().lines().try_for_each(|line| writeln!(f, "    {line}"))?;
            }
        }
        let outputs = self.outputs.iter().enumerate().map(|(place, register)| {
            match self.donations.iter().find(|&&(_, output)| output == place) {
                Some(&(parameter, _)) => format!("{register} in place of {}", self.parameters[parameter]),
                None => register.to_string(),
            }
        });
        write!(f, "  return {}\n}}", list(outputs))
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Program {
    fn typed(&self, registers: &[Register]) -> String {
        list(registers.iter().map(|&register| format!("{register}: {}", self.spec(register))))
    }
}

fn list(items: impl IntoIterator<Item: fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
