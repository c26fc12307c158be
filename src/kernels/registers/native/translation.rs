//! A register program as a function of Cranelift's.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F64, F64X2, I32, I64};
use cranelift_codegen::ir::{AbiParam, Block, Function, InstBuilder, MemFlags, Signature, Type, Value};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};
use hashbrown::HashMap;

use super::pairs::Pairs;
use crate::kernels::registers::instruction::{Buffers, Instruction, Listing, Register};
use crate::kernels::registers::operations::{self, Format, Kind, Operation};

/// Fills in a function of the type [`Entry`](super::Entry). Every CPU that Cranelift knows has 64-bit addresses.
pub(super) fn translate(listing: &Listing, function: &mut Function) {
    function.signature.params = vec![AbiParam::new(I64); 3];
    function.signature.returns = vec![AbiParam::new(I64)];
    let mut context = FunctionBuilderContext::new();
    let mut code = FunctionBuilder::new(function, &mut context);
    let (entry, given_up) = (code.create_block(), code.create_block());
    code.append_block_params_for_function_params(entry);
    code.switch_to_block(entry);
    let &[arguments, constants, buffers] = code.block_params(entry) else { unreachable!("there are three parameters") };

    let (mut targets, mut writes) = (HashMap::new(), vec![0; listing.kinds.len()]);
    for mut instruction in listing.instructions.iter().copied() {
        if let Some(&mut target) = instruction.target() {
            targets.entry(target as usize).or_insert_with(|| code.create_block());
        }
        let counter = if let Instruction::Count { counter, .. } = instruction { Some(counter) } else { None };
        counter.or(instruction.out()).into_iter().for_each(|register| writes[register.index()] += 1);
    }
    let changes = Vec::from_iter(writes.into_iter().map(|count: usize| count > 1));
    let pairs = Pairs::new(listing, &changes, &|at| targets.contains_key(&at));
    let mut places = vec![Place::Unset; changes.len()];
    for index in (0..changes.len()).filter(|&index| changes[index]) {
        places[index] = Place::Changing(code.declare_var(type_of(listing.kinds[index])));
    }
    for [low, high] in &pairs.states {
        let variable = code.declare_var(F64X2);
        [places[low.index()], places[high.index()]] = [0, 1].map(|lane| Place::ChangingLane(variable, lane));
    }
    for (register, at) in listing.arguments.iter().zip(0..) {
        places[register.index()] = Place::Fixed(code.ins().load(I64, MemFlags::trusted(), arguments, 8 * at));
    }

    let mut it = Translation { listing, code, places, targets, constants, buffers, given_up };
    let (mut falls_through, mut instructions) = (true, listing.instructions.iter().copied().enumerate());
    while let Some((at, instruction)) = instructions.next() {
        if let Some(&block) = it.targets.get(&at) {
            if falls_through {
                it.code.ins().jump(block, &[]);
            }
            it.code.switch_to_block(block);
        }
        match pairs.starts.contains(&at).then(|| instructions.next()).flatten() {
            Some((_, neighbour)) => it.pair(instruction, neighbour),
            None => it.instruction(instruction),
        }
        falls_through = !matches!(instruction, Instruction::Jump { .. });
    }
    it.code.switch_to_block(given_up);
    it.code.set_cold_block(given_up);
    it.finish_with(0);
    it.code.seal_all_blocks();
    it.code.finalize();
}

/// Where the value of a register is.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Unset,
    Fixed(Value),
    Changing(Variable),
    FixedLane(Value, u8),
    ChangingLane(Variable, u8),
}

struct Translation<'a> {
    listing: &'a Listing,
    code: FunctionBuilder<'a>,
    places: Vec<Place>,
    targets: HashMap<usize, Block>,
    constants: Value,
    buffers: Value,
    given_up: Block,
}

impl Translation<'_> {
    fn instruction(&mut self, instruction: Instruction) {
        let (inputs, flags) = (Vec::from_iter(instruction.inputs().map(|input| self.get(input))), MemFlags::trusted());
        match instruction {
            Instruction::Compute { operation, out, .. } => {
                let value = self.compute(operation, &inputs);
                self.set(out, value);
            }
            Instruction::Apply { body, arity, out, .. } => {
                let mut arguments = [body as usize, arity.into(), 0, 0, 0].map(|it| self.integer(it as i64));
                arguments[2..].iter_mut().zip(inputs).for_each(|(argument, input)| *argument = self.bits(input));
                let bits = self.call(operations::apply as *const (), &arguments, I64);
                let value = self.of_bits(bits, self.listing.kinds[out.index()]);
                self.set(out, value);
            }
            Instruction::Load { format, out, offset, .. } => {
                let (address, offset) = (inputs[0], offset as i32);
                let value = match format {
                    Format::I32 => self.code.ins().sload32(flags, address, offset),
                    Format::U8 => self.code.ins().uload8(I64, flags, address, offset),
                    Format::F64 | Format::F32 | Format::I64 => {
                        self.code.ins().load(type_of(format.kind()), flags, address, offset)
                    }
                };
                self.set(out, value);
            }
            Instruction::Store { format, offset, .. } => {
                let (value, address, offset) = (inputs[0], inputs[1], offset as i32);
                match format {
                    Format::I32 => self.code.ins().istore32(flags, value, address, offset),
                    Format::U8 => self.code.ins().istore8(flags, value, address, offset),
                    Format::F64 | Format::F32 | Format::I64 => self.code.ins().store(flags, value, address, offset),
                };
            }
            Instruction::Reserve { buffer, out, size, .. } => {
                let arguments = [self.buffers, self.integer(buffer.into()), inputs[0], self.integer(size.into())];
                let address = self.call(Buffers::reserve as *const (), &arguments, I64);
                self.set(out, address);
            }
            Instruction::Require(_) => self.jump_if(inputs[0], false, self.given_up),
            Instruction::Jump { target } => {
                self.code.ins().jump(self.targets[&(target as usize)], &[]);
            }
            Instruction::JumpIf { is, target, .. } => self.jump_if(inputs[0], is, self.targets[&(target as usize)]),
            Instruction::Count { counter, target, .. } => {
                let next = self.code.ins().iadd_imm(inputs[0], 1);
                self.set(counter, next);
                let goes_on = self.code.ins().icmp(IntCC::SignedLessThan, next, inputs[1]);
                self.jump_if(goes_on, true, self.targets[&(target as usize)]);
            }
            Instruction::Label(_) => {}
            Instruction::Return => self.finish_with(1),
        }
    }

    /// Two instructions that [`Pairs`] has chosen.
    fn pair(&mut self, first: Instruction, second: Instruction) {
        let (Instruction::Compute { operation, out: low, .. }, Some(high)) = (first, second.out()) else {
            unreachable!("only computations are paired")
        };
        let inputs = Vec::from_iter(first.inputs().zip(second.inputs()).map(|(x, y)| self.vector(x, y)));
        let vector = self.compute(operation, &inputs);
        if let Some(variable) = self.shared_variable(low, high) {
            return self.code.def_var(variable, vector);
        }
        for (out, lane) in [(low, 0), (high, 1)] {
            if self.places[out.index()] == Place::Unset {
                self.places[out.index()] = Place::FixedLane(vector, lane);
            } else {
                let value = self.code.ins().extractlane(vector, lane);
                self.set(out, value);
            }
        }
    }

    fn vector(&mut self, low: Register, high: Register) -> Value {
        if let Some(variable) = self.shared_variable(low, high) {
            return self.code.use_var(variable);
        }
        match [low, high].map(|it| (self.places[it.index()], self.listing.constants[it.index()])) {
            [(Place::FixedLane(vector, 0), _), (Place::FixedLane(same, 1), _)] if vector == same => vector,
            [(_, Some(low)), (_, Some(high))] => {
                let bytes = [low.to_le_bytes(), high.to_le_bytes()].concat();
                let constant = self.code.func.dfg.constants.insert(bytes.into());
                self.code.ins().vconst(F64X2, constant)
            }
            _ => {
                let (x, y) = (self.get(low), self.get(high));
                let both = self.code.ins().splat(F64X2, x);
                if low == high { both } else { self.code.ins().insertlane(both, y, 1) }
            }
        }
    }

    fn shared_variable(&self, low: Register, high: Register) -> Option<Variable> {
        let Place::ChangingLane(variable, 0) = self.places[low.index()] else { return None };
        (self.places[high.index()] == Place::ChangingLane(variable, 1)).then_some(variable)
    }

    fn compute(&mut self, operation: Operation, inputs: &[Value]) -> Value {
        use Operation::*;
        let (x, y, z) = (inputs[0], inputs[inputs.len().min(2) - 1], inputs[inputs.len() - 1]);
        let add = self.code.ins();
        let value = match operation {
            Copy => x,
            Select => add.select(x, y, z),
            AddF64 | AddF32 => add.fadd(x, y),
            SubF64 | SubF32 => add.fsub(x, y),
            MulF64 | MulF32 => add.fmul(x, y),
            DivF64 | DivF32 => add.fdiv(x, y),
            NegF64 | NegF32 => add.fneg(x),
            AbsF64 | AbsF32 => add.fabs(x),
            SqrtF64 | SqrtF32 => add.sqrt(x),
            EqualF64 | EqualF32 => add.fcmp(FloatCC::Equal, x, y),
            NotEqualF64 | NotEqualF32 => add.fcmp(FloatCC::NotEqual, x, y),
            LessF64 | LessF32 => add.fcmp(FloatCC::LessThan, x, y),
            LessEqualF64 | LessEqualF32 => add.fcmp(FloatCC::LessThanOrEqual, x, y),
            ExpF64 => self.call(operations::exp as *const (), inputs, F64),
            LogF64 => self.call(operations::log as *const (), inputs, F64),
            SinF64 => self.call(operations::sin as *const (), inputs, F64),
            CosF64 => self.call(operations::cos as *const (), inputs, F64),
            Add => add.iadd(x, y),
            Sub => add.isub(x, y),
            Mul => add.imul(x, y),
            MulAdd => {
                let product = add.imul(x, y);
                self.code.ins().iadd(product, z)
            }
            And => add.band(x, y),
            Or => add.bor(x, y),
            ShiftRight => add.ushr(x, y),
            Equal => add.icmp(IntCC::Equal, x, y),
            NotEqual => add.icmp(IntCC::NotEqual, x, y),
            Less => add.icmp(IntCC::SignedLessThan, x, y),
            LessEqual => add.icmp(IntCC::SignedLessThanOrEqual, x, y),
            WrapToI32 => {
                let low = add.ireduce(I32, x);
                self.code.ins().sextend(I64, low)
            }
            IntegerToF64 => add.fcvt_from_sint(F64, x),
            F32ToF64 => add.fpromote(F64, x),
            F64ToF32 => add.fdemote(F32, x),
        };
        // A comparison gives a byte.
        if self.type_of(value).bytes() == 1 { self.code.ins().uextend(I64, value) } else { value }
    }

    /// A constant is made afresh at each use, so that it holds no register. A float is then an operand in memory.
    fn get(&mut self, register: Register) -> Value {
        let (index, kind) = (register.index(), self.listing.kinds[register.index()]);
        match (self.listing.constants[index], self.places[index]) {
            (Some(bits), _) if kind == Kind::Integer => self.integer(bits as i64),
            (Some(_), _) => self.code.ins().load(type_of(kind), MemFlags::trusted(), self.constants, 8 * index as i32),
            (None, Place::Fixed(value)) => value,
            (None, Place::Changing(variable)) => self.code.use_var(variable),
            (None, Place::FixedLane(vector, lane)) => self.code.ins().extractlane(vector, lane),
            (None, Place::ChangingLane(variable, lane)) => {
                let vector = self.code.use_var(variable);
                self.code.ins().extractlane(vector, lane)
            }
            (None, Place::Unset) => unreachable!("a register is written before it is read"),
        }
    }

    fn set(&mut self, register: Register, value: Value) {
        match self.places[register.index()] {
            Place::Changing(variable) => self.code.def_var(variable, value),
            Place::ChangingLane(variable, lane) => {
                let old = self.code.use_var(variable);
                let new = self.code.ins().insertlane(old, value, lane);
                self.code.def_var(variable, new);
            }
            Place::Unset | Place::Fixed(_) | Place::FixedLane(..) => {
                self.places[register.index()] = Place::Fixed(value)
            }
        }
    }

    fn jump_if(&mut self, condition: Value, is: bool, target: Block) {
        let next = self.code.create_block();
        let [if_true, if_false] = if is { [target, next] } else { [next, target] };
        self.code.ins().brif(condition, if_true, &[], if_false, &[]);
        self.code.seal_block(next);
        self.code.switch_to_block(next);
    }

    fn call(&mut self, function: *const (), arguments: &[Value], result: Type) -> Value {
        let signature = Signature {
            params: arguments.iter().map(|&argument| AbiParam::new(self.type_of(argument))).collect(),
            returns: vec![AbiParam::new(result)],
            call_conv: self.code.func.signature.call_conv,
        };
        let (signature, address) =
            (self.code.import_signature(signature), self.integer(function.expose_provenance() as i64));
        let call = self.code.ins().call_indirect(signature, address, arguments);
        self.code.inst_results(call)[0]
    }

    fn finish_with(&mut self, status: i64) {
        let status = self.integer(status);
        self.code.ins().return_(&[status]);
    }

    fn bits(&mut self, value: Value) -> Value {
        match self.type_of(value) {
            F64 => self.code.ins().bitcast(I64, MemFlags::new(), value),
            F32 => {
                let low = self.code.ins().bitcast(I32, MemFlags::new(), value);
                self.code.ins().uextend(I64, low)
            }
            _ => value,
        }
    }

    fn of_bits(&mut self, bits: Value, kind: Kind) -> Value {
        match kind {
            Kind::F64 => self.code.ins().bitcast(F64, MemFlags::new(), bits),
            Kind::F32 => {
                let low = self.code.ins().ireduce(I32, bits);
                self.code.ins().bitcast(F32, MemFlags::new(), low)
            }
            Kind::Integer => bits,
        }
    }

    fn integer(&mut self, value: i64) -> Value {
        self.code.ins().iconst(I64, value)
    }

    fn type_of(&self, value: Value) -> Type {
        self.code.func.dfg.value_type(value)
    }
}

fn type_of(kind: Kind) -> Type {
    match kind {
        Kind::F64 => F64,
        Kind::F32 => F32,
        Kind::Integer => I64,
    }
}
