//! A sequence of elementwise loops, run on a little of the data at a time, so that what lies between them stays in the
//! first-level cache.

use smallvec::{SmallVec, smallvec};

use super::halves::Half;
use super::loops::Loop;
use super::pool::Scratch;
use super::simd::prefetch;

/// The elements in a register.
const RUN: usize = 512;
const MOST_OPERANDS: usize = 4;
type WidestElement = u64;

pub(crate) struct Instruction {
    pub(crate) body: Loop,
    /// The register that it writes, which it does not read, and then those that it reads.
    pub(crate) registers: SmallVec<[usize; MOST_OPERANDS]>,
}

#[derive(Default)]
pub(crate) struct Program {
    pub(crate) instructions: Vec<Instruction>,
    /// The first registers are the caller's arrays, with elements of these sizes.
    pub(crate) sizes: Vec<usize>,
    /// How many more there are.
    pub(crate) temporaries: usize,
}

impl Instruction {
    #[inline(always)]
    fn pointers(&self, table: &[*mut u8]) -> [*mut u8; MOST_OPERANDS] {
        let mut pointers = [std::ptr::null_mut(); MOST_OPERANDS];
        pointers.iter_mut().zip(&self.registers).for_each(|(pointer, &register)| *pointer = table[register]);
        pointers
    }
}

impl Program {
    /// One of the `free` registers, or else a new one.
    pub(crate) fn temporary(&mut self, free: &mut Vec<usize>) -> usize {
        free.pop().unwrap_or_else(|| {
            self.temporaries += 1;
            self.sizes.len() + self.temporaries - 1
        })
    }

    /// Adds an instruction whose loop takes f32 where its registers hold `halves`.
    pub(crate) fn push_widened(
        &mut self,
        mut instruction: Instruction,
        halves: impl Iterator<Item = Option<Half>>,
        free: &mut Vec<usize>,
    ) {
        let (mut rounding, mut used) = (None, Vec::new());
        for (index, half) in halves.enumerate().filter_map(|(index, half)| Some((index, half?))) {
            let wide = self.temporary(free);
            let narrow = std::mem::replace(&mut instruction.registers[index], wide);
            match index {
                0 => rounding = Some(Instruction { body: half.narrowing(), registers: smallvec![narrow, wide] }),
                _ => self.instructions.push(Instruction { body: half.widening(), registers: smallvec![wide, narrow] }),
            }
            used.push(wide);
        }
        self.instructions.push(instruction);
        self.instructions.extend(rounding);
        free.extend(used);
    }

    /// `is_streaming` says that the arrays are parts of ones too large for the cache.
    ///
    /// # Safety
    /// There must be an array of `len` elements for each of `sizes`, of the types that the loops expect, and those that
    /// are written may overlap no other.
    pub(crate) unsafe fn run<'a>(&self, arrays: impl Iterator<Item = &'a *mut u8>, len: usize, is_streaming: bool) {
        let run = RUN.min(len.next_multiple_of(8).max(1));
        let mut scratch = Scratch::<WidestElement>::new(self.temporaries * run);
        let mut table: SmallVec<[*mut u8; 32]> = arrays.copied().collect();
        table.extend(scratch.chunks_exact_mut(run).map(|register| register.as_mut_ptr().cast()));
        let share = run.div_ceil(self.instructions.len()).next_multiple_of(16);
        for start in (0..len).step_by(run) {
            for (index, it) in self.instructions.iter().enumerate() {
                // Each loop fetches a share of the next run, or memory and arithmetic would wait for each other.
                if is_streaming && index * share < run {
                    for (pointer, size) in table.iter().zip(&self.sizes) {
                        prefetch(pointer.wrapping_add((run + index * share) * size), share * size);
                    }
                }
                // SAFETY: each register has `run` elements, or as many as remain.
                unsafe { (it.body)(&it.pointers(&table)[..it.registers.len()], run.min(len - start)) };
            }
            table.iter_mut().zip(&self.sizes).for_each(|(pointer, size)| *pointer = pointer.wrapping_add(run * size));
        }
    }
}
