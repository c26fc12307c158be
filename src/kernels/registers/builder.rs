//! Builds a register program. As it goes it folds constants, merges what is repeated, and moves what does not change
//! out of loops.

use hashbrown::HashMap;

use super::instruction::{Instruction, Listing, Register};
use super::operations::{Format, Kind, Operation};
use super::program::RegisterProgram;
use crate::kernels::loops::Loop;

/// How many plain instructions take as long as a call.
const COST_OF_A_CALL: usize = 10;
const CALLS: [Operation; 4] = [Operation::ExpF64, Operation::LogF64, Operation::SinF64, Operation::CosF64];

/// What an instruction that has no effect computes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Expression {
    Computed(Operation, [Register; 3]),
    Applied(usize, Kind, [Register; 3]),
    Loaded(Format, Register, u32),
}

/// The whole program, the body of a loop, or one side of a branch.
#[derive(Default)]
pub(crate) struct Block {
    instructions: Vec<Instruction>,
    known: HashMap<Expression, Register>,
    is_loop: bool,
    /// In plain instructions, for one pass through it and the blocks within it.
    cost: usize,
}

pub(crate) struct Builder {
    listing: Listing,
    /// Those that are open, from the outermost.
    blocks: Vec<Block>,
    /// By register, the outermost open block throughout which it has one value.
    depths: Vec<usize>,
    constants: HashMap<(Kind, u64), Register>,
    labels: u32,
}

impl Builder {
    pub(crate) fn new() -> Self {
        let (listing, depths, constants) = Default::default();
        let mut it = Self { listing, blocks: vec![Block::default()], depths, constants, labels: 0 };
        // The first register stands for the inputs that an instruction lacks.
        it.integer(0);
        it
    }

    pub(crate) fn finish(mut self) -> RegisterProgram {
        self.push(Instruction::Return);
        self.listing.instructions = self.close().instructions;
        RegisterProgram::new(self.listing.tidied(self.labels as usize))
    }

    /// How many registers there are so far.
    pub(crate) fn size(&self) -> usize {
        self.depths.len()
    }

    /// What the innermost open block costs so far, in plain instructions.
    pub(crate) fn cost(&self) -> usize {
        self.blocks[self.depth()].cost
    }

    pub(crate) fn kind_of(&self, register: Register) -> Kind {
        self.listing.kinds[register.index()]
    }

    /// The bits of a constant.
    pub(crate) fn bits_of(&self, register: Register) -> Option<u64> {
        self.listing.constants[register.index()]
    }

    /// The next integer that the caller gives.
    pub(crate) fn argument(&mut self) -> Register {
        let register = self.register(Kind::Integer, 0);
        self.listing.arguments.push(register);
        register
    }

    pub(crate) fn constant(&mut self, kind: Kind, bits: u64) -> Register {
        if let Some(&known) = self.constants.get(&(kind, bits)) {
            return known;
        }
        let register = self.register(kind, 0);
        self.listing.constants[register.index()] = Some(bits);
        self.constants.insert((kind, bits), register);
        register
    }

    pub(crate) fn integer(&mut self, value: i64) -> Register {
        self.constant(Kind::Integer, value as u64)
    }

    pub(crate) fn number(&mut self, kind: Kind, value: f64) -> Register {
        self.constant(kind, bits_for(kind, value))
    }

    pub(crate) fn compute(&mut self, operation: Operation, given: &[Register]) -> Register {
        assert_eq!(given.len(), operation.arity());
        let kind = if operation == Operation::Select { self.kind_of(given[2]) } else { operation.kind() };
        if given.iter().all(|&input| self.bits_of(input).is_some()) {
            return self.constant(kind, operation.evaluate(|at| self.bits_of(given[at]).unwrap_or(0)));
        }
        if let Some(same) = self.unchanged(operation, kind, given) {
            return same;
        }
        let inputs = padded(given);
        let is_call = CALLS.contains(&operation);
        let (expression, cost) = (Expression::Computed(operation, inputs), if is_call { COST_OF_A_CALL } else { 1 });
        self.value(expression, kind, given, cost, &|out| Instruction::Compute { operation, out, inputs })
    }

    /// One element by an op's own loop, which takes the types that the inputs hold. An i32 is yet to be wrapped.
    pub(crate) fn apply(&mut self, body: Loop, given: &[Register], kind: Kind) -> Register {
        let (inputs, arity) = (padded(given), given.len() as u8);
        let instruction = |out| Instruction::Apply { body, arity, out, inputs };
        self.value(Expression::Applied(body as usize, kind, inputs), kind, given, COST_OF_A_CALL, &instruction)
    }

    /// It may be done early, or once for all: so the memory must be valid and final by the time that the address is
    /// known and all that has been closed so far has run.
    pub(crate) fn load(&mut self, format: Format, address: Register, offset: u32) -> Register {
        let instruction = |out| Instruction::Load { format, out, address, offset };
        self.value(Expression::Loaded(format, address, offset), format.kind(), &[address], 1, &instruction)
    }

    pub(crate) fn store(&mut self, format: Format, address: Register, offset: u32, value: Register) {
        self.push(Instruction::Store { format, value, address, offset });
    }

    /// The address of room for `count` items of `size` bytes, which lasts until this place is reached again.
    pub(crate) fn reserve(&mut self, count: Register, size: u32) -> Register {
        let (out, buffer) = (self.register(Kind::Integer, self.depth()), self.listing.buffers as u32);
        self.listing.buffers += 1;
        self.push(Instruction::Reserve { buffer, out, count, size });
        self.require(out);
        out
    }

    /// The run is given up if the condition is 0.
    pub(crate) fn require(&mut self, condition: Register) {
        if self.bits_of(condition).is_none_or(|bits| bits == 0) {
            self.push(Instruction::Require(condition));
        }
    }

    /// Opens the body of a loop, and gives the registers of its state, which begins as `start`.
    pub(crate) fn open_loop(&mut self, start: &[Register]) -> Vec<Register> {
        let state = self.copies(start, self.depth() + 1);
        self.blocks.push(Block { is_loop: true, ..Block::default() });
        state
    }

    /// Leaves the open loop unless the condition holds. The label is for [`close_while`](Self::close_while).
    pub(crate) fn leave_unless(&mut self, condition: Register) -> u32 {
        let exit = self.label();
        self.push(Instruction::JumpIf { condition, is: false, target: exit });
        exit
    }

    /// Gives what the registers `at_exit`, which were computed before the exit, hold once the loop is left.
    pub(crate) fn close_while(
        &mut self,
        [start, state, next]: [&[Register]; 3],
        exit: u32,
        at_exit: &[Register],
    ) -> Vec<Register> {
        let (kept, renewed) = self.carry_calls_over(start, state, next);
        let (body, top) = (self.close_loop(&[state, &kept].concat(), &[next, &renewed].concat()), self.label());
        self.push(Instruction::Label(top));
        self.append(body);
        self.push(Instruction::Jump { target: top });
        self.push(Instruction::Label(exit));
        self.copies(at_exit, self.depth())
    }

    /// The last of the state counts up to `end`, and has no place in `next`. Neither is ever negative.
    pub(crate) fn close_counted(&mut self, state: &[Register], next: &[Register], end: Register) {
        let (body, counter, [top, exit]) =
            (self.close_loop(state, next), state[next.len()], [(); 2].map(|()| self.label()));
        // Not by `compute`, which would remember this of a counter that is about to change.
        let has_steps = self.register(Kind::Integer, self.depth());
        self.push(Instruction::Compute { operation: Operation::Less, out: has_steps, inputs: padded(&[counter, end]) });
        self.push(Instruction::JumpIf { condition: has_steps, is: false, target: exit });
        self.push(Instruction::Label(top));
        self.append(body);
        self.push(Instruction::Count { counter, end, target: top });
        self.push(Instruction::Label(exit));
    }

    /// Opens one side of a branch.
    pub(crate) fn open(&mut self) {
        self.blocks.push(Block::default());
    }

    pub(crate) fn close(&mut self) -> Block {
        self.blocks.pop().expect("a block is open")
    }

    /// Runs the first side if the condition holds, and otherwise the second. It gives the results of that side.
    pub(crate) fn branch(&mut self, condition: Register, sides: [(Block, Vec<Register>); 2]) -> Vec<Register> {
        let results: Vec<_> = sides[0].1.iter().map(|&it| self.register(self.kind_of(it), self.depth())).collect();
        let [second, end] = [(); 2].map(|()| self.label());
        self.push(Instruction::JumpIf { condition, is: false, target: second });
        for ((side, values), after) in sides.into_iter().zip([second, end]) {
            self.append(side);
            results.iter().zip(values).for_each(|(&result, value)| self.copy(result, value));
            if after == second {
                self.push(Instruction::Jump { target: end });
            }
            self.push(Instruction::Label(after));
        }
        results
    }

    /// Runs a block unless the condition holds, which it nearly always does.
    pub(crate) fn rarely_unless(&mut self, condition: Register, block: Block) {
        let end = self.label();
        self.push(Instruction::JumpIf { condition, is: true, target: end });
        self.append(Block { cost: 0, ..block });
        self.push(Instruction::Label(end));
    }

    /// A solver's test of its next state often makes a call that the following step repeats. Such a result becomes part
    /// of the state. This gives the further state, and its next values.
    fn carry_calls_over(
        &mut self,
        start: &[Register],
        state: &[Register],
        next: &[Register],
    ) -> (Vec<Register>, Vec<Register>) {
        let (mut body, mut kept, mut renewed) = (self.close(), Vec::new(), Vec::new());
        for (at, operation) in (0..state.len()).flat_map(|at| CALLS.map(|operation| (at, operation))) {
            let call = |inputs: &[Register]| Expression::Computed(operation, padded(&[inputs[at]]));
            if let (Some(&now), Some(&later)) = (body.known.get(&call(state)), body.known.get(&call(next)))
                && let Some(&first) = self.blocks.iter().find_map(|block| block.known.get(&call(start)))
            {
                self.copy(now, first);
                kept.push(now);
                renewed.push(later);
            }
        }
        body.instructions.retain(|instruction| instruction.out().is_none_or(|out| !kept.contains(&out)));
        self.blocks.push(body);
        (kept, renewed)
    }

    fn close_loop(&mut self, state: &[Register], next: &[Register]) -> Block {
        let changed = state.iter().zip(next).filter(|(state, next)| state != next);
        let (targets, mut sources): (Vec<Register>, Vec<Register>) = changed.unzip();
        // A part of the state that moves to another place must be saved before it is replaced.
        for source in sources.iter_mut().filter(|source| targets.contains(source)) {
            *source = self.copies(&[*source], self.depth())[0];
        }
        targets.into_iter().zip(sources).for_each(|(target, source)| self.copy(target, source));
        state.iter().for_each(|register| self.depths[register.index()] -= 1);
        self.close()
    }

    /// The input that an operation gives back, whatever its value.
    fn unchanged(&self, operation: Operation, kind: Kind, inputs: &[Register]) -> Option<Register> {
        use Operation::*;
        let beside =
            |at: usize, value| (self.bits_of(inputs[at]) == Some(bits_for(kind, value))).then(|| inputs[1 - at]);
        match operation {
            Select if inputs[1] == inputs[2] => Some(inputs[1]),
            Select => self.bits_of(inputs[0]).map(|condition| inputs[if condition != 0 { 1 } else { 2 }]),
            AddF64 | AddF32 | Add | Or => beside(0, -0.0).or(beside(1, -0.0)),
            SubF64 | SubF32 | Sub => beside(1, 0.0),
            MulF64 | MulF32 | Mul => beside(0, 1.0).or(beside(1, 1.0)),
            DivF64 | DivF32 => beside(1, 1.0),
            _ => None,
        }
    }

    /// The register that holds an expression. If none does yet, it is computed outside every loop that changes no input.
    fn value(
        &mut self,
        expression: Expression,
        kind: Kind,
        inputs: &[Register],
        cost: usize,
        instruction: &dyn Fn(Register) -> Instruction,
    ) -> Register {
        let earliest = inputs.iter().map(|input| self.depths[input.index()]).max().unwrap_or(0);
        if let Some(&known) = self.blocks[earliest..].iter().find_map(|block| block.known.get(&expression)) {
            return known;
        }
        let depth = (earliest..self.depth()).find(|&depth| self.blocks[depth + 1].is_loop).unwrap_or(self.depth());
        let out = self.register(kind, depth);
        let block = &mut self.blocks[depth];
        block.instructions.push(instruction(out));
        block.known.insert(expression, out);
        block.cost += cost;
        out
    }

    fn copies(&mut self, values: &[Register], depth: usize) -> Vec<Register> {
        let copies: Vec<_> = values.iter().map(|&value| self.register(self.kind_of(value), depth)).collect();
        copies.iter().zip(values).for_each(|(&copy, &value)| self.copy(copy, value));
        copies
    }

    fn copy(&mut self, out: Register, value: Register) {
        self.push(Instruction::Compute { operation: Operation::Copy, out, inputs: padded(&[value]) });
    }

    fn register(&mut self, kind: Kind, depth: usize) -> Register {
        self.listing.kinds.push(kind);
        self.listing.constants.push(None);
        self.depths.push(depth);
        Register(self.depths.len() as u32 - 1)
    }

    fn label(&mut self) -> u32 {
        self.labels += 1;
        self.labels - 1
    }

    fn depth(&self) -> usize {
        self.blocks.len() - 1
    }

    fn push(&mut self, instruction: Instruction) {
        let block = self.blocks.last_mut().expect("a block is open");
        block.instructions.push(instruction);
        block.cost += 1;
    }

    fn append(&mut self, inner: Block) {
        let block = self.blocks.last_mut().expect("a block is open");
        block.instructions.extend(inner.instructions);
        block.cost += inner.cost;
    }
}

fn padded(inputs: &[Register]) -> [Register; 3] {
    let mut all = [Register::default(); 3];
    all[..inputs.len()].copy_from_slice(inputs);
    all
}

fn bits_for(kind: Kind, value: f64) -> u64 {
    match kind {
        Kind::F64 => value.to_bits(),
        Kind::F32 => (value as f32).to_bits().into(),
        Kind::Integer => value as i64 as u64,
    }
}
