//! From each primitive to StableHLO's ops.

use super::syntax::array;
use super::value::{Value, op};
use super::writer::Writer;
use super::{control, elementwise, indexing, products, reductions};
use crate::device::{Instruction, Operation, Program, Register};
use crate::eager::{Comparison, Primitive};
use crate::error::{Result, error};
use crate::tensor::{DType, Spec};

/// Writes a program's instructions into the current block, and returns its outputs.
pub(super) fn inline<'w>(writer: &'w Writer, program: &Program, arguments: &[Value<'w>]) -> Result<Vec<Value<'w>>> {
    let mut values = vec![None; program.register_count()];
    for (register, &argument) in program.parameters().iter().zip(arguments) {
        values[register.index()] = Some(argument);
    }
    for (register, tensor) in program.constants() {
        values[register.index()] = Some(Value::constant(writer, tensor));
    }
    let read = |values: &[Option<Value<'w>>], registers: &[Register]| -> Vec<_> {
        registers.iter().map(|it| values[it.index()].expect("a register is set before it is used")).collect()
    };
    for instruction in program.instructions() {
        let specs: Vec<_> = instruction.results().iter().map(|&it| program.spec(it).clone()).collect();
        // Few of StableHLO's ops take every empty shape, and there is nothing to compute.
        let results = match specs.iter().all(|spec| spec.numel() == 0) {
            true => specs.iter().map(|spec| Value::full(writer, 0.0, spec)).collect(),
            false => lower(writer, instruction, &read(&values, instruction.operands()), &specs)?,
        };
        for (register, result) in instruction.results().iter().zip(results) {
            values[register.index()] = Some(result);
        }
    }
    Ok(read(&values, program.outputs()))
}

fn lower<'w>(writer: &'w Writer, instruction: &Instruction, x: &[Value<'w>], specs: &[Spec]) -> Result<Vec<Value<'w>>> {
    use Primitive::*;
    let refusal = || {
        let (operation, line) = (instruction.operation(), instruction.location());
        Err(error!(Unimplemented, "StableHLO has no {operation}, which is used at {line}"))
    };
    let Operation::Primitive(primitive) = instruction.operation() else { return refusal() };
    let (spec, shape, dtype) = (&specs[0], specs[0].shape(), specs[0].dtype());
    let spread = |at: usize| x[at].broadcast(shape);
    let wide = |at: usize| x[at].widened().broadcast(shape);
    let exact = |at: usize| x[at].cast(DType::F64).broadcast(shape);
    let map = |name| wide(0).map(name, &Vec::from_iter((1..x.len()).map(wide))).cast(dtype);
    let bodies = instruction.bodies();
    let body = |at: usize| move |arguments: &[Value<'w>]| inline(writer, &bodies[at], arguments);

    let result = match primitive {
        Identity => x[0],

        Neg => map("negate"),
        Abs => map("abs"),
        Sign => map("sign"),
        Floor => map("floor"),
        Ceil => map("ceil"),
        Round => map("round_nearest_even"),
        Sqrt => map("sqrt"),
        Rsqrt => map("rsqrt"),
        Exp => map("exponential"),
        Expm1 => map("exponential_minus_one"),
        Log => map("log"),
        Log1p => map("log_plus_one"),
        Sin => map("sine"),
        Cos => map("cosine"),
        Tan => map("tan"),
        Tanh => map("tanh"),
        Erf => map("chlo.erf"),
        Erfc => map("chlo.erfc"),
        // In f32 these lose most of their digits near their zeros and poles.
        Lgamma => exact(0).map("chlo.lgamma", &[]).cast(dtype),
        Digamma => elementwise::digamma(exact(0)).cast(dtype),
        Polygamma => elementwise::polygamma(exact(0), exact(1)).cast(dtype),

        Add => map("add"),
        Sub => map("subtract"),
        Mul => map("multiply"),
        Div => map("divide"),
        Pow => map("power"),
        Rem => map("remainder"),
        Atan2 => map("atan2"),
        Maximum => map("maximum"),
        Minimum => map("minimum"),

        And => map("and"),
        Or => map("or"),
        Not => map("not"),
        ShiftRight => map("shift_right_logical"),
        Compare(comparison) => spread(0).compare(*comparison, spread(1)),
        Select => spread(0).select(spread(1), spread(2)),
        Cast => x[0].cast(dtype),
        Bitcast => x[0].op("bitcast_convert", &[], "").result(spec.clone()),
        Complex => spread(0).op("complex", &[spread(1)], "").result(spec.clone()),
        Real => x[0].op("real", &[], "").result(spec.clone()),
        Imag => x[0].op("imag", &[], "").result(spec.clone()),

        Iota => Value::iota(writer, spec.clone(), 0),
        RandomBits => elementwise::random_bits(x[0], spec),

        Reshape => x[0].reshape(shape),
        Broadcast => spread(0),
        Permute { axes } => x[0].permute(axes),
        Reverse { axes } => x[0].reverse(axes.iter().copied()),
        Slice { starts, steps } => x[0].slice(starts, steps, shape),
        UpdateSlice { starts } => {
            let starts = starts.iter().map(|&start| Value::full(writer, start as f64, &Spec::scalar(DType::I64)));
            x[0].op("dynamic_update_slice", &Vec::from_iter([x[1]].into_iter().chain(starts)), "").like(x[0])
        }
        Pad { before, after, between } => {
            let [low, high, interior] = [before, after, between].map(array);
            let attributes =
                format!("edge_padding_low = {low}, edge_padding_high = {high}, interior_padding = {interior}");
            x[0].op("pad", &x[1..], &attributes).result(spec.clone())
        }
        Concat { axis } => op(writer, "concatenate", x, &format!("dimension = {axis} : i64")).result(spec.clone()),

        Take { axis } => indexing::Lookup::of_slices(x[0], x[1], *axis).read(spec),
        TakeAdd { axis } => indexing::Lookup::of_slices(x[0], x[1], *axis).add(x[2]),
        Gather { axis } => indexing::Lookup::of_elements(x[0], x[1], *axis).read(spec),
        ScatterAdd { axis } => indexing::Lookup::of_elements(x[0], x[1], *axis).add(x[2]),

        Reduce { reducer, axes } => reductions::reduce(x[0], *reducer, axes, shape),
        Cumulate { reducer, axis } => reductions::cumulate(x[0], *reducer, *axis),
        ReduceWindows { reducer, stencils } => {
            reductions::windows(x[0].widened(), *reducer, stencils, shape).cast(dtype)
        }
        ArgMax { axis } => reductions::position_of_extreme(x[0], *axis, Comparison::Greater, shape),
        ArgMin { axis } => reductions::position_of_extreme(x[0], *axis, Comparison::Less, shape),
        ArgSort { axis, descending } => reductions::sorting_positions(x[0], *axis, *descending, shape),

        Contract { .. } | Convolution { .. } | ConvolutionTranspose { .. } | ConvolutionWeightGradient { .. }
            if x.iter().any(|operand| operand.spec().numel() == 0) =>
        {
            Value::full(writer, 0.0, spec)
        }
        Contract { batch, summed } => products::contract(x[0], x[1], batch, summed, spec),
        Convolution { stencils, groups } => products::convolution(x[0], x[1], stencils, *groups, spec),
        ConvolutionTranspose { stencils, groups } => products::input_gradient(x[0], x[1], stencils, *groups, spec),
        ConvolutionWeightGradient { stencils, groups } => {
            products::weight_gradient(x[0], x[1], stencils, *groups, spec)
        }

        Fft { axes } => products::fourier(x[0], axes),

        Cholesky => products::cholesky(x[0]),
        SolveTriangular { upper } => products::solve_triangular(x[0], x[1], *upper),
        Lu | Qr | Eigh { .. } | Svd { .. } => return refusal(),

        Cond => return control::cond(x[0], &x[1..], [&body(0), &body(1)], specs),
        Scan { carried, scanned, reverse } => return control::scan(x, *carried, *scanned, *reverse, &body(0), specs),
        While => return control::while_loop(&x[..specs.len()], &x[specs.len()..], &body(0), &body(1)),
    };
    Ok(vec![result])
}
