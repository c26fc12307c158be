//! Runs a register program, an instruction at a time.

use std::hint::unreachable_unchecked;

use super::instruction::{Buffers, Instruction, Listing, Register};
use super::operations::apply;

/// Whether the program ran to its end, or `None` if it jumped back more often than `steps_left` allows.
///
/// # Safety
/// As for [`RegisterProgram::run`](super::RegisterProgram::run).
pub(super) unsafe fn interpret(
    listing: &Listing,
    arguments: &[u64],
    buffers: &mut Buffers,
    steps_left: &mut u64,
) -> Option<bool> {
    let mut registers: Vec<u64> = listing.constants.iter().map(|bits| bits.unwrap_or(0)).collect();
    listing.arguments.iter().zip(arguments).for_each(|(register, &bits)| registers[register.index()] = bits);
    let (registers, first) = (registers.as_mut_ptr(), listing.instructions.as_ptr());
    // SAFETY: the builder made every register and target, and ended the program with `Return`. The addresses and the
    // loops' types are the caller's.
    unsafe {
        let get = |register: Register| registers.add(register.index()).read();
        let set = |register: Register, bits: u64| registers.add(register.index()).write(bits);
        let at =
            |address, offset| std::ptr::with_exposed_provenance_mut::<u8>(get(address) as usize).add(offset as usize);
        let mut next = first;
        loop {
            // In a loop of their own, most instructions take one indirect jump and not two.
            while let Instruction::Compute { operation, .. } = *next {
                operation.repeat(
                    #[inline(always)]
                    |operation| {
                        let Instruction::Compute { out, inputs, .. } = &*next else { unreachable_unchecked() };
                        set(*out, operation.evaluate(|input| get(inputs[input])));
                        next = next.add(1);
                        matches!(*next, Instruction::Compute { operation: following, .. } if following == operation)
                    },
                );
            }
            let instruction = &*next;
            next = next.add(1);
            match *instruction {
                Instruction::Apply { body, arity, out, inputs: [x, y, z] } => {
                    set(out, apply(body, arity.into(), get(x), get(y), get(z)));
                }
                Instruction::Load { format, out, address, offset } => set(out, format.load(at(address, offset))),
                Instruction::Store { format, value, address, offset } => format.store(at(address, offset), get(value)),
                Instruction::Reserve { buffer, out, count, size } => {
                    set(out, buffers.reserve(buffer as usize, get(count), size as usize));
                }
                Instruction::Require(condition) if get(condition) == 0 => return Some(false),
                Instruction::Jump { target } => {
                    let target = first.add(target as usize);
                    *steps_left = steps_left.checked_sub(u64::from(target < next))?;
                    next = target;
                }
                Instruction::JumpIf { condition, is, target } if (get(condition) != 0) == is => {
                    next = first.add(target as usize);
                }
                Instruction::Count { counter, end, target } => {
                    set(counter, get(counter) + 1);
                    if get(counter) < get(end) {
                        *steps_left = steps_left.checked_sub(1)?;
                        next = first.add(target as usize);
                    }
                }
                Instruction::Return => return Some(true),
                Instruction::Require(_)
                | Instruction::JumpIf { .. }
                | Instruction::Compute { .. }
                | Instruction::Label(_) => {}
            }
        }
    }
}
