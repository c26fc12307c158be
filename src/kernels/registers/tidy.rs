//! The last steps in building a register program.

use super::instruction::{Instruction, Listing};
use super::operations::Operation;

impl Listing {
    pub(super) fn tidied(mut self, labels: usize) -> Self {
        self.drop_dead_code();
        self.drop_copies();
        self.resolve_labels(labels);
        self
    }

    fn drop_dead_code(&mut self) {
        let (mut writers, mut pending) = (vec![Vec::new(); self.kinds.len()], Vec::new());
        for instruction in &self.instructions {
            match instruction.out() {
                Some(out) => writers[out.index()].push(instruction),
                None => pending.extend(instruction.inputs()),
            }
        }
        let mut is_live = vec![false; self.kinds.len()];
        while let Some(register) = pending.pop() {
            if !std::mem::replace(&mut is_live[register.index()], true) {
                pending.extend(writers[register.index()].iter().flat_map(|writer| writer.inputs()));
            }
        }
        self.instructions.retain(|instruction| instruction.out().is_none_or(|out| is_live[out.index()]));
    }

    /// Computes a loop's next state in place, where nothing reads the old one afterwards.
    fn drop_copies(&mut self) {
        let mut readers = vec![Vec::new(); self.kinds.len()];
        for (at, instruction) in self.instructions.iter().enumerate() {
            instruction.inputs().for_each(|input| readers[input.index()].push(at));
        }
        // By register: the last instruction so far that computes it, and that touches it at all.
        let (mut computed, mut touched) = (vec![None::<usize>; self.kinds.len()], vec![0; self.kinds.len()]);
        let (mut straight_from, mut is_kept) = (0, Vec::new());
        for at in 0..self.instructions.len() {
            let instruction = self.instructions[at];
            if let Instruction::Compute { operation: Operation::Copy, out: state, inputs: [next, ..] } = instruction
                && let Some(writer) = computed[next.index()]
                && writer >= straight_from
                && touched[state.index()] <= writer
                && readers[next.index()].iter().all(|reader| (writer + 1..=at).contains(reader))
            {
                for &reader in &readers[next.index()] {
                    self.instructions[reader].rename(next, state);
                }
                self.instructions[writer].rename(next, state);
                (computed[next.index()], touched[state.index()]) = (None, at);
                is_kept.push(false);
                continue;
            }
            is_kept.push(true);
            instruction.inputs().chain(instruction.out()).for_each(|register| touched[register.index()] = at);
            match instruction {
                Instruction::Compute { operation, out, .. } if operation != Operation::Copy => {
                    computed[out.index()] = Some(at);
                }
                Instruction::Label(_)
                | Instruction::Jump { .. }
                | Instruction::JumpIf { .. }
                | Instruction::Count { .. } => {
                    straight_from = at;
                }
                _ => {}
            }
        }
        let mut is_kept = is_kept.into_iter();
        self.instructions.retain(|_| is_kept.next() == Some(true));
    }

    fn resolve_labels(&mut self, labels: usize) {
        let (mut positions, mut kept) = (vec![0; labels], 0);
        self.instructions.retain(|instruction| {
            match *instruction {
                Instruction::Label(label) => positions[label as usize] = kept,
                _ => kept += 1,
            }
            !matches!(instruction, Instruction::Label(_))
        });
        for target in self.instructions.iter_mut().filter_map(Instruction::target) {
            *target = positions[*target as usize];
        }
    }
}
