//! From each node of a graph to ONNX's ops: by the op of ONNX's own that it is, by its primitive, or by its decomposition.

use super::model::Attribute::Int;
use super::model::{Origin, data_type};
use super::writer::{Value, Writer, ints};
use super::{control, elementwise, indexing, layers, linalg, products, reductions};
use crate::device::placement::TO_DEVICE;
use crate::eager::{Comparison, Effect, Primitive};
use crate::error::{Result, ensure};
use crate::function::{self, Graph, Node};
use crate::ops::assertion::ASSERT;
use crate::state::notes::NOTE;
use crate::{DType, Spec};

/// Decompositions nest far less deeply than this, unless they never end.
const DEEPEST: usize = 64;

/// Writes a graph's nodes into the current block, and returns its outputs. `depth` counts the decompositions around it.
pub(super) fn inline<'w>(
    writer: &'w Writer,
    graph: &Graph,
    arguments: &[Value<'w>],
    depth: usize,
) -> Result<Vec<Value<'w>>> {
    let mut values = vec![writer.absent(); graph.specs.len()];
    graph.parameters.iter().zip(arguments).for_each(|(parameter, &argument)| values[parameter.index()] = argument);
    graph.constants().for_each(|(value, tensor)| values[value.index()] = writer.constant(tensor));
    for node in &graph.nodes {
        if depth == 0 {
            writer.origin.set(Origin { op: node.op.name(), line: node.line });
        }
        let results = match layers::batch_norm(graph, node, &values) {
            Some(normalised) => vec![normalised],
            None => {
                lower(writer, graph, node, &Vec::from_iter(node.inputs.iter().map(|it| values[it.index()])), depth)?
            }
        };
        for (output, result) in node.outputs().zip(results) {
            values[output.index()] = result.cast(graph.dtype(output)).of_shape(graph.spec_of(output).shape());
        }
    }
    Ok(graph.outputs.iter().map(|output| values[output.index()]).collect())
}

/// The results may be in a wider dtype than the node's.
fn lower<'w>(writer: &'w Writer, graph: &Graph, node: &Node, x: &[Value<'w>], depth: usize) -> Result<Vec<Value<'w>>> {
    let (specs, origin) = (graph.output_specs_of(node), writer.origin.get());
    let refuse = |reason: String| match node.has_effects() {
        true => Err(origin.refusal(&reason)),
        false => Ok(writer.refuse(x, specs, reason)),
    };
    let mut dtypes = x.iter().map(|it| it.dtype()).chain(specs.iter().map(Spec::dtype));
    if let Some(dtype) = dtypes.find(|&dtype| data_type(dtype).is_none()) {
        return refuse(format!("runtimes do not compute on {dtype}"));
    }
    match node.op.effect() {
        // Nothing changes a variable, so its handle stands for its value.
        Effect::Reads | Effect::Creates => return Ok(vec![x[0]]),
        Effect::Assigns | Effect::Updates { .. } => {
            let cure = "Return the new value, or export what the model does in `Mode::Eval`";
            return refuse(format!("it changes a variable or draws from a generator, and ONNX has no state. {cure}"));
        }
        Effect::Unknown => return refuse("it has effects that only Rust code can have".into()),
        Effect::None | Effect::Checks => {}
    }
    if *node.op == ASSERT {
        writer.check(x[0], format!("the check of the {} at {} has failed", origin.op, origin.line));
        return Ok(Vec::new());
    }
    // A journal is kept only against other threads, and a runtime places tensors as it sees fit.
    if *node.op == NOTE || *node.op == TO_DEVICE {
        return Ok(vec![x[0]]);
    }
    if node.is_pure() && specs.iter().all(|spec| writer.is_empty(spec.shape())) {
        return Ok(specs.iter().map(|spec| writer.full(0.0, spec)).collect());
    }
    let mut results = layers::lower(node, x, specs).unwrap_or_default();
    let is_used = |value: function::Value| graph.last_uses[value.index()] > graph.producer_index(value).unwrap_or(0);
    if !results.is_empty() && !node.outputs().skip(results.len()).any(is_used) {
        return Ok(results);
    }
    if let Some(primitive) = graph.primitive(node) {
        return match control::lower(writer, &primitive, node, x, specs)? {
            Some(results) => Ok(results),
            None if primitive == Primitive::Lu => Ok(linalg::lu(x[0])),
            None => match lower_primitive(writer, &primitive, x, specs.first()) {
                Some(result) => Ok(vec![result]),
                None => refuse(format!("it needs the primitive {primitive:?}, which ONNX lacks")),
            },
        };
    }
    ensure!(depth < DEEPEST, "the decomposition of {:?} never ends", node.op);
    let Some(steps) = graph.steps_of(node)? else {
        let cure = if node.op.is_built_in() { "" } else { ". Give it a decomposition with `Op::with_decomposition`" };
        return refuse(format!("only the host can run {:?}{cure}", node.op));
    };
    // What an op that holds functions becomes is mostly the user's own nodes, with their lines.
    let decomposed = inline(writer, &steps, x, if node.flow().is_some() { 0 } else { depth + 1 })?;
    results.extend_from_slice(&decomposed[results.len()..]);
    Ok(results)
}

fn lower_primitive<'w>(
    writer: &'w Writer,
    primitive: &Primitive,
    x: &[Value<'w>],
    spec: Option<&Spec>,
) -> Option<Value<'w>> {
    use Primitive::*;
    let (spec, shape) = (spec?, spec?.shape());
    let map = |op| x[0].wide().op(op, &Vec::from_iter(x[1..].iter().map(|it| it.wide())));
    let compare = |op| x[0].wide().compare(op, x[1].wide());
    Some(match primitive {
        Identity => x[0],

        Neg => map("Neg"),
        Abs => map("Abs"),
        Sign => elementwise::sign(x[0].wide()),
        Floor => map("Floor"),
        Ceil => map("Ceil"),
        Round => map("Round"),
        Sqrt => map("Sqrt"),
        Rsqrt => map("Sqrt").op("Reciprocal", &[]),
        Exp => map("Exp"),
        Expm1 => elementwise::expm1(x[0].wide()),
        Log => map("Log"),
        Log1p => elementwise::log1p(x[0].wide()),
        Sin => map("Sin"),
        Cos => map("Cos"),
        Tan if spec.dtype() == DType::F64 => map("Sin") / map("Cos"),
        Tan => map("Tan"),
        Tanh => map("Tanh"),
        Erf => map("Erf"),
        Erfc => elementwise::erfc(x[0].wide()),

        Add => map("Add"),
        Sub => map("Sub"),
        Mul => map("Mul"),
        Div => map("Div"),
        Rem => x[0].wide().with("Mod", &[x[1].wide()], vec![("fmod", Int(1))]),
        Pow => map("Pow"),
        Atan2 => elementwise::atan2(x[0].wide(), x[1].wide()),
        Maximum => map("Max"),
        Minimum => map("Min"),

        And => x[0].op(if spec.dtype() == DType::Bool { "And" } else { "BitwiseAnd" }, &x[1..]),
        Or => x[0].op("Or", &x[1..]),
        Not => x[0].op("Not", &[]),
        ShiftRight => elementwise::shift_right(x[0], x[1]),
        Compare(Comparison::Equal) => compare("Equal"),
        Compare(Comparison::NotEqual) => compare("Equal").op("Not", &[]),
        Compare(Comparison::Less) => compare("Less"),
        Compare(Comparison::LessEqual) => compare("LessOrEqual"),
        Compare(Comparison::Greater) => compare("Greater"),
        Compare(Comparison::GreaterEqual) => compare("GreaterOrEqual"),
        Select => x[0].select(x[1].wide(), x[2].wide()),
        Cast => elementwise::cast(x[0], spec.dtype()),

        Iota => writer.iota(shape[0]),
        Reshape => x[0].reshape(shape),
        Broadcast if spec.dtype() == DType::BF16 => x[0].wide().expand(shape),
        Broadcast => x[0].expand(shape),
        Permute { axes } => x[0].permute(axes),
        Reverse { axes } => {
            x[0].slice(axes, [-1, i64::MIN, -1].map(|it| vec![it; axes.len()]).each_ref().map(|it| &it[..]))
        }
        Slice { starts, steps } => {
            let stops = Vec::from_iter((0..shape.len()).map(|axis| starts[axis] + shape[axis] * steps[axis]));
            x[0].slice(&Vec::from_iter(0..shape.len()), [&ints(starts), &ints(&stops), &ints(steps)])
        }
        UpdateSlice { starts } => indexing::update_slice(x[0], x[1], starts),
        Pad { before, after, between } => indexing::spread_out(x[0], x[1], [before, after, between], shape),
        Concat { axis } => x[0].with("Concat", &x[1..], vec![("axis", Int(*axis as i64))]),

        Take { axis } => x[0].with("Gather", &x[1..], vec![("axis", Int(*axis as i64))]),
        Gather { axis } => x[0].with("GatherElements", &x[1..], vec![("axis", Int(*axis as i64))]),
        TakeAdd { .. } | ScatterAdd { .. } if x[2].is_empty() => x[0],
        TakeAdd { axis } => indexing::take_add(x[0], x[1], x[2], *axis),
        ScatterAdd { axis } => indexing::scatter_add(x[0], x[1], x[2], *axis),

        Reduce { reducer, axes } => reductions::reduce(x[0].wide(), *reducer, axes),
        Cumulate { reducer, axis } => reductions::cumulate(x[0].wide(), *reducer, *axis),
        ReduceWindows { reducer, stencils } => reductions::windows(x[0].wide(), *reducer, stencils, shape),
        ArgMax { axis } => reductions::position_of_extreme("ArgMax", x[0].wide(), *axis),
        ArgMin { axis } => reductions::position_of_extreme("ArgMin", x[0].wide(), *axis),
        ArgSort { axis, descending } => reductions::sorting_positions(x[0].wide(), *axis, *descending, shape[*axis]),

        Contract { .. } | Convolution { .. } | ConvolutionTranspose { .. } | ConvolutionWeightGradient { .. }
            if x.iter().any(|operand| operand.is_empty()) =>
        {
            writer.full(0.0, spec)
        }
        Contract { batch, summed } => products::contract([x[0], x[1]], batch, summed, shape),
        Convolution { stencils, groups } => products::convolution(x, stencils, *groups),
        ConvolutionTranspose { stencils, groups } => products::transposed_convolution(x, stencils, *groups),
        ConvolutionWeightGradient { stencils, groups } => products::weight_gradient(x[0], x[1], stencils, *groups),
        SolveTriangular { upper } => linalg::solve_triangular(x[0], x[1], *upper),
        Cholesky => linalg::cholesky(x[0]),

        _ => return None,
    })
}
