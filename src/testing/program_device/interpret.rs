//! Runs a program on tensors in main memory, by one `match` over the primitives.

use super::windows::Windows;
use crate::device::{Instruction, Operation, Program, Register};
use crate::function::{Comparison, Primitive, Reducer};
use crate::{Attrs, Code, DType, Error, Result, Spec, Tensor, run_op};

pub(super) fn run(program: &Program, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let mut registers = Registers { program, values: vec![None; program.register_count()] };
    registers.set(program.parameters(), arguments, &"the caller")?;
    for (register, constant) in program.constants() {
        registers.set(&[*register], vec![constant.clone()], &"a constant")?;
    }
    for instruction in program.instructions() {
        let specs: Vec<_> = instruction.results().iter().map(|&result| program.spec(result)).collect();
        let results = compute(instruction, registers.get(instruction.operands()), &specs)?;
        registers.set(instruction.results(), results, instruction)?;
    }
    Ok(registers.get(program.outputs()))
}

struct Registers<'a> {
    program: &'a Program,
    values: Vec<Option<Tensor>>,
}

impl Registers<'_> {
    fn get(&self, registers: &[Register]) -> Vec<Tensor> {
        registers.iter().map(|it| self.values[it.index()].clone().expect("a register is set before its use")).collect()
    }

    fn set(&mut self, registers: &[Register], values: Vec<Tensor>, giver: &dyn std::fmt::Debug) -> Result<()> {
        let (given, wanted) = (values.iter().map(Tensor::spec), registers.iter().map(|&it| self.program.spec(it)));
        if !given.clone().eq(wanted.clone()) {
            let (given, wanted) = (Vec::from_iter(given), Vec::from_iter(wanted));
            return Err(Error::new(Code::Internal, format!("{giver:?} gives {given:?} for {wanted:?}")));
        }
        registers.iter().zip(values).for_each(|(register, value)| self.values[register.index()] = Some(value));
        Ok(())
    }
}

fn compute(instruction: &Instruction, mut operands: Vec<Tensor>, results: &[&Spec]) -> Result<Vec<Tensor>> {
    let bodies = instruction.bodies();
    match instruction.operation() {
        Operation::Fused(op, attrs) => op.run(&operands.iter().collect::<Vec<_>>(), attrs),
        Operation::Primitive(Primitive::Cond) => {
            let holds = operands.remove(0).try_item::<bool>()?;
            run(&bodies[usize::from(!holds)], operands)
        }
        Operation::Primitive(Primitive::While) => {
            while run(&bodies[0], operands.clone())?[0].try_item()? {
                let carried = run(&bodies[1], operands.clone())?;
                operands.splice(..results.len(), carried);
            }
            operands.truncate(results.len());
            Ok(operands)
        }
        &Operation::Primitive(Primitive::Scan { carried, scanned, reverse }) => {
            scan(&bodies[0], operands, [carried, scanned], reverse, results)
        }
        Operation::Primitive(_) if results[0].numel() == 0 => Ok(vec![zeros(results[0])]),
        Operation::Primitive(primitive) => Ok(vec![plain(primitive, &operands, results[0])?]),
    }
}

fn scan(
    body: &Program,
    mut operands: Vec<Tensor>,
    [carried, scanned]: [usize; 2],
    reverse: bool,
    results: &[&Spec],
) -> Result<Vec<Tensor>> {
    let length = operands[carried].shape()[0];
    let mut stacks = vec![Vec::new(); results.len() - carried];
    for step in 0..length {
        let position = if reverse { length - 1 - step } else { step };
        let mut arguments = operands.clone();
        arguments[carried..carried + scanned].iter_mut().for_each(|x| *x = x.narrow(0, position, 1).squeeze(0));
        let mut outputs = run(body, arguments)?;
        stacks.iter_mut().zip(outputs.drain(carried..)).for_each(|(stack, output)| stack.push(output));
        operands.splice(..carried, outputs);
    }
    operands.truncate(carried);
    for (mut stack, spec) in stacks.into_iter().zip(&results[carried..]) {
        if reverse {
            stack.reverse();
        }
        operands.push(if length == 0 { zeros(spec) } else { Tensor::stack(&stack, 0) });
    }
    Ok(operands)
}

/// A primitive that has no body, and one result, which is not empty.
fn plain(primitive: &Primitive, x: &[Tensor], result: &Spec) -> Result<Tensor> {
    use Primitive::*;
    let (shape, dtype) = (result.shape(), result.dtype());
    let by_name = |op, attrs| Ok::<_, Error>(run_op(op, &x.iter().collect::<Vec<_>>(), &attrs)?.remove(0));
    Ok(match primitive {
        Identity => x[0].clone(),
        Neg => -&x[0],
        Abs => x[0].abs(),
        Sign => x[0].sign(),
        Floor => x[0].floor(),
        Ceil => x[0].ceil(),
        Round => x[0].round(),
        Sqrt => x[0].sqrt(),
        Rsqrt => x[0].rsqrt(),
        Exp => x[0].exp(),
        Expm1 => x[0].expm1(),
        Log => x[0].log(),
        Log1p => x[0].log1p(),
        Sin => x[0].sin(),
        Cos => x[0].cos(),
        Tan => x[0].tan(),
        Tanh => x[0].tanh(),
        Erf => x[0].erf(),
        Erfc => x[0].erfc(),
        Lgamma => x[0].lgamma(),
        Digamma => x[0].digamma(),
        Polygamma => by_name("Polygamma", Attrs::new())?,

        Add => &x[0] + &x[1],
        Sub => &x[0] - &x[1],
        Mul => &x[0] * &x[1],
        Div => &x[0] / &x[1],
        Pow => by_name("Pow", Attrs::new())?,
        Rem => crate::ops::operand::run_binary(&crate::ops::division::REM, &x[0], &x[1]),
        Atan2 => x[0].atan2(&x[1]),
        Maximum => x[0].maximum(&x[1]),
        Minimum => x[0].minimum(&x[1]),

        And if dtype == DType::Bool => x[0].logical_and(&x[1]),
        And => on_bits(x, shape, |a, b| a & b)?,
        Or => x[0].logical_or(&x[1]),
        Not => x[0].logical_not(),
        ShiftRight => on_bits(x, shape, |bits, places| bits.wrapping_shr(places as u32))?,
        Compare(Comparison::Equal) => x[0].eq(&x[1]),
        Compare(Comparison::NotEqual) => x[0].ne(&x[1]),
        Compare(Comparison::Less) => x[0].lt(&x[1]),
        Compare(Comparison::LessEqual) => x[0].le(&x[1]),
        Compare(Comparison::Greater) => x[0].gt(&x[1]),
        Compare(Comparison::GreaterEqual) => x[0].ge(&x[1]),
        Select => x[0].select(&x[1], &x[2]),
        Cast => x[0].cast(dtype),
        Bitcast => match x[0].dtype() {
            DType::F32 => Tensor::from_bytes(bytemuck::cast_slice(&x[0].to_vec::<f32>()), shape, dtype)?,
            DType::F64 => Tensor::from_bytes(bytemuck::cast_slice(&x[0].to_vec::<f64>()), shape, dtype)?,
            DType::I32 => Tensor::from_bytes(bytemuck::cast_slice(&x[0].to_vec::<i32>()), shape, dtype)?,
            _ => Tensor::from_bytes(bytemuck::cast_slice(&x[0].to_vec::<i64>()), shape, dtype)?,
        },

        Complex => Tensor::complex(&x[0], &x[1]),
        Real => x[0].real(),
        Imag => x[0].imag(),

        Iota => Tensor::arange(0, shape[0] as i64, 1, dtype),
        RandomBits => by_name("RandomBits", Attrs::new().with("shape", shape))?,

        Reshape => x[0].reshape(shape),
        Broadcast => x[0].broadcast_to(shape),
        Permute { axes } => x[0].permute(&axes[..]),
        Reverse { axes } => x[0].flip(&axes[..]),
        Slice { starts, steps } => (0..shape.len()).fold(x[0].clone(), |x, axis| {
            let positions = Vec::from_iter((0..shape[axis]).map(|at| (starts[axis] + at * steps[axis]) as i64));
            x.take(Tensor::from(positions), axis as isize)
        }),
        UpdateSlice { starts } => {
            let spread = |block: &Tensor| spread(block, &zeros(&block.spec().with_shape([])), starts, &[], shape);
            spread(&Tensor::ones(x[1].shape(), DType::Bool)).select(spread(&x[1]), &x[0])
        }
        Pad { before, between, .. } => spread(&x[0], &x[1], before, between, shape),
        Concat { axis } => Tensor::concat(x, *axis as isize),

        Take { axis } => x[0].take(in_range(x, *axis), *axis as isize),
        TakeAdd { axis } => {
            let sizes = [shape[..*axis].iter().product(), x[1].numel(), shape[axis + 1..].iter().product()];
            let indices = in_range(x, *axis).reshape([1, sizes[1], 1]).broadcast_to(sizes);
            let flat = x[0].reshape([sizes[0], shape[*axis], sizes[2]]);
            flat.scatter_add(indices, x[2].reshape(sizes), 1).reshape(shape)
        }
        Gather { axis } => x[0].gather(in_range(x, *axis), *axis as isize),
        ScatterAdd { axis } => x[0].scatter_add(in_range(x, *axis), &x[2], *axis as isize),

        Reduce { reducer, axes } => reduce(&x[0], *reducer, axes),
        Cumulate { reducer: Reducer::Sum, axis } => x[0].cumsum(*axis as isize).cast(dtype),
        Cumulate { axis, .. } => x[0].cumprod(*axis as isize).cast(dtype),
        ReduceWindows { reducer, stencils } => {
            let padding = if *reducer == Reducer::Max { f64::NEG_INFINITY } else { 0.0 };
            let taps = Windows::new(stencils, x[0].shape(), shape).taps(&x[0], padding);
            reduce(&taps, *reducer, &[taps.rank() - 1]).reshape(shape).cast(dtype)
        }
        ArgMax { axis } => x[0].argmax(*axis as isize),
        ArgMin { axis } => x[0].argmin(*axis as isize),
        ArgSort { axis, descending } => {
            let sort = if *descending { Tensor::sort_descending } else { Tensor::sort };
            sort(&x[0], *axis as isize).1.narrow(*axis as isize, 0, shape[*axis])
        }

        Contract { batch, summed } => {
            let [left, right] = [0, 1].map(|side| as_matrices(&x[side], &batch[side], &summed[side]));
            left.matmul(right.transpose(1, 2)).reshape(shape)
        }
        Convolution { stencils, groups } => {
            Windows::new(stencils, x[0].shape(), shape).convolve(&x[0], &x[1], *groups).reshape(shape).cast(dtype)
        }
        ConvolutionTranspose { stencils, groups } => {
            Windows::new(stencils, shape, x[0].shape()).transpose(&x[0], &x[1], *groups).reshape(shape).cast(dtype)
        }
        ConvolutionWeightGradient { stencils, groups } => {
            let windows = Windows::new(stencils, x[0].shape(), x[1].shape());
            windows.weight_gradient(&x[0], &x[1], *groups).reshape(shape).cast(dtype)
        }

        Fft { axes } => x[0].fft(&axes[..]),

        Cholesky | SolveTriangular { .. } | Lu | Qr | Eigh { .. } | Svd { .. } | Cond | Scan { .. } | While => {
            return Err(Error::new(Code::Unimplemented, format!("a `ProgramDevice` cannot run {primitive:?}")));
        }
    })
}

fn zeros(spec: &Spec) -> Tensor {
    Tensor::zeros(spec.shape(), spec.dtype())
}

fn on_bits(x: &[Tensor], shape: &[usize], combine: fn(u64, u64) -> u64) -> Result<Tensor> {
    let [left, right] = [0, 1].map(|side| x[side].broadcast_to(shape).to_vec::<i64>());
    Tensor::from_vec(left.iter().zip(right).map(|(&a, b)| combine(a as u64, b as u64) as i64).collect(), shape)
}

/// The second operand, as indices into an axis of the first.
fn in_range(x: &[Tensor], axis: usize) -> Tensor {
    x[1].cast(DType::I64).maximum(0).minimum(x[0].shape()[axis] as i64 - 1)
}

/// A tensor of this shape that is `filler` but for the elements of `x`, which are `gaps` apart if any are given.
fn spread(x: &Tensor, filler: &Tensor, starts: &[usize], gaps: &[usize], shape: &[usize]) -> Tensor {
    (0..shape.len()).fold(x.clone(), |x, axis| {
        let (size, step) = (x.shape()[axis], gaps.get(axis).map_or(1, |gap| gap + 1));
        let mut sources = vec![size as i64; shape[axis]];
        (0..size).for_each(|at| sources[starts[axis] + at * step] = at as i64);
        let mut slice = x.shape().to_vec();
        slice[axis] = 1;
        Tensor::concat(&[x, filler.broadcast_to(slice)], axis as isize).take(Tensor::from(sources), axis as isize)
    })
}

fn reduce(x: &Tensor, reducer: Reducer, axes: &[usize]) -> Tensor {
    let reduced = match (reducer, x.dtype()) {
        (Reducer::Sum, _) => x.sum(axes),
        (Reducer::Product, _) => x.prod(axes),
        (Reducer::Max, DType::Bool) => x.any(axes),
        (Reducer::Min, DType::Bool) => x.all(axes),
        (Reducer::Max, _) => x.max(axes),
        (Reducer::Min, _) => x.min(axes),
    };
    reduced.cast(x.dtype())
}

/// As `[batch, other axes, summed]`.
fn as_matrices(x: &Tensor, batch: &[usize], summed: &[usize]) -> Tensor {
    let others: Vec<_> = (0..x.rank()).filter(|axis| !batch.contains(axis) && !summed.contains(axis)).collect();
    let groups = [batch, &others, summed];
    x.permute(groups.concat()).reshape(groups.map(|axes| axes.iter().map(|&axis| x.shape()[axis]).product::<usize>()))
}
