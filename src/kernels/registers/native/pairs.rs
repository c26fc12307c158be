//! Finds neighbouring instructions that one vector instruction can do. Cranelift's vectors hold two f64s.
//!
//! An elementwise op leaves a run of like instructions, so it is enough to look at neighbours.

use hashbrown::{HashMap, HashSet};

use crate::kernels::registers::instruction::{Instruction, Listing, Register};
use crate::kernels::registers::operations::Operation::{AbsF64, AddF64, DivF64, MulF64, NegF64, SqrtF64, SubF64};

#[derive(Default)]
pub(super) struct Pairs {
    /// The position of the first instruction of each pair.
    pub(super) starts: HashSet<usize>,
    /// Registers that change, and are kept two to a vector.
    pub(super) states: Vec<[Register; 2]>,
}

impl Pairs {
    pub(super) fn new(listing: &Listing, changes: &[bool], is_target: &dyn Fn(usize) -> bool) -> Self {
        let (mut pairs, mut partners) = (Self::default(), HashMap::new());
        let mut is_free = changes.to_vec();
        for (at, neighbours) in listing.instructions.windows(2).enumerate() {
            let [
                Instruction::Compute { operation, out: low, .. },
                Instruction::Compute { operation: other, out: high, .. },
            ] = *neighbours
            else {
                continue;
            };
            let operands = Vec::from_iter(neighbours[0].inputs().zip(neighbours[1].inputs()));
            let is_taken = at > 0 && pairs.starts.contains(&(at - 1));
            if operation != other || is_taken || is_target(at + 1) || operands.iter().any(|it| it.1 == low) {
                continue;
            }
            let is_constant = |register: Register| listing.constants[register.index()].is_some();
            let is_at_hand = |&(x, y): &(Register, Register)| {
                x == y
                    || partners.get(&x) == Some(&y)
                    || is_constant(x) && is_constant(y)
                    || is_free[x.index()] && is_free[y.index()]
            };
            let pays = match operation {
                // The divider takes two numbers as fast as one, which is worth putting them together for.
                DivF64 | SqrtF64 => true,
                AddF64 | SubF64 | MulF64 | NegF64 | AbsF64 => operands.iter().all(is_at_hand),
                _ => false,
            };
            if !pays {
                continue;
            }
            pairs.starts.insert(at);
            for (x, y) in operands.into_iter().chain([(low, high)]) {
                if x != y && is_free[x.index()] && is_free[y.index()] {
                    (is_free[x.index()], is_free[y.index()]) = (false, false);
                    pairs.states.push([x, y]);
                    partners.insert(x, y);
                }
            }
            if !(changes[low.index()] || changes[high.index()]) {
                partners.insert(low, high);
            }
        }
        pairs
    }
}
