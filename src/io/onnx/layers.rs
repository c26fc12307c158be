//! The ops that ONNX has whole, so that a runtime can fuse them and choose its best kernel.

use super::model::Attribute::{self, Float, Int, Ints, Text};
use super::model::Attributes;
use super::writer::{Value, ints};
use super::{elementwise, products};
use crate::eager::Primitive;
use crate::function::{self, Graph, Node};
use crate::ops::args::listed_axes;
use crate::{Attrs, DType, Spec, Tensor};

/// The first results of a node, perhaps in a wider dtype. `None` leaves it to its primitive or its decomposition, as
/// for any input or attribute that is not known here.
pub(super) fn lower<'w>(node: &Node, x: &[Value<'w>], specs: &[Spec]) -> Option<Vec<Value<'w>>> {
    let (name, attrs, (&first, spec)) = (node.op.name(), &node.attrs, x.first().zip(specs.first())?);
    let has_only = |known: &[&str]| attrs.iter().all(|(name, _)| known.contains(&name));
    if !node.op.is_built_in() || x.iter().any(|it| it.is_empty()) {
        return None;
    }
    let result = match (name, x.len()) {
        ("Slice", 1) if has_only(&["starts", "stops", "steps"]) => slice(first, attrs),
        ("Take", 2) if has_only(&["axis"]) => Some(take(first, x[1], attrs.int("axis"))),
        _ if !first.dtype().is_float() || first.dtype() != spec.dtype() => None,

        // onnxruntime multiplies a transposed matrix by a vector wrongly, so `MatMul` is given only matrices.
        ("MatMul" | "Linear", 2 | 3) if x[..2].iter().any(|it| it.rank() < 2) => None,
        ("MatMul", 2) if has_only(&[]) => Some(first.factor().op("MatMul", &[x[1].factor()])),
        ("Linear", 2 | 3) if has_only(&[]) => Some(linear(x)),
        ("Conv" | "ConvTranspose", 3)
            if has_only(&["stride", "dilation", "start_padding", "end_padding", "groups"]) =>
        {
            match node.op.primitive(&[&first.spec(), &x[1].spec()], attrs)? {
                Primitive::Convolution { stencils, groups } => Some(products::convolution(x, &stencils, groups)),
                Primitive::ConvolutionTranspose { stencils, groups } => {
                    Some(products::transposed_convolution(x, &stencils, groups))
                }
                _ => None,
            }
        }
        ("Attention", 3 | 4) if has_only(&["scale", "causal", "offset"]) => {
            // The statistics are only a short cut for the gradient's kernel. Its decomposition does not read them.
            return Some(vec![attention(x, attrs), first.writer.full(0.0, &specs[1])]);
        }
        ("Sum" | "Mean", 1) if has_only(&["axes", "keep"]) => {
            let axes = listed_axes(attrs.ints("axes"), first.rank());
            let op = if name == "Sum" { "ReduceSum" } else { "ReduceMean" };
            (!axes.is_empty()).then(|| first.wide().reduce(op, &axes, attrs.bool("keep")))
        }
        ("Softmax" | "LogSoftmax", 1) if has_only(&[]) && first.rank() > 0 => Some(first.wide().op(name, &[])),
        ("Relu" | "Sigmoid", 1) => Some(first.wide().op(name, &[])),
        ("Silu", 1) => Some(first.wide() * first.wide().op("Sigmoid", &[])),

        // Runtimes have the rest for f32 alone, or round their attributes and statistics to it.
        _ if first.dtype() == DType::F64 => None,
        ("Softplus" | "Asin" | "Acos" | "Atan" | "Sinh" | "Cosh" | "Asinh" | "Acosh" | "Atanh" | "Gelu", 1) => {
            Some(first.wide().op(name, &[]))
        }
        ("LogNdtrSlope", 1) => Some(elementwise::log_ndtr_slope(first.wide())),
        ("GeluTanh", 1) => Some(first.wide().with("Gelu", &[], vec![("approximate", Text("tanh"))])),
        ("LeakyRelu" | "Elu", 2) => {
            scalar(x[1]).map(|alpha| first.wide().with(name, &[], vec![("alpha", Float(alpha))]))
        }
        ("Clamp", 3) => scalar(x[1]).zip(scalar(x[2])).map(|_| first.wide().op("Clip", &[x[1].wide(), x[2].wide()])),
        ("LayerNorm", 3) if has_only(&["eps"]) => {
            Some(first.wide().with("LayerNormalization", &[x[1].wide(), x[2].wide()], epsilon(attrs.float("eps"))))
        }
        ("GroupNorm", 3) if has_only(&["groups", "eps"]) => Some(group_norm(x, attrs)),
        ("MaxPool", 1) if has_only(&["window", "stride", "padding", "ceil_mode", "dilation"]) => max_pool(first, attrs),
        ("AvgPool", 1)
            if has_only(&["window", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"]) =>
        {
            average_pool(first, attrs)
        }
        ("Resize", 1) if has_only(&["size", "mode", "align_corners"]) => resize(first.wide(), attrs, spec.shape()),
        _ => None,
    };
    Some(vec![result?])
}

/// The value of a constant scalar, unless that is NaN.
fn scalar(x: Value) -> Option<f32> {
    Some(x.as_repeated().filter(|_| x.rank() == 0)?.to_f64s()[0] as f32).filter(|it| !it.is_nan())
}

fn epsilon(eps: f64) -> Attributes {
    vec![("epsilon", Float(eps as f32))]
}

/// Going backwards, ONNX and Python clamp a start differently.
fn slice<'w>(x: Value<'w>, attrs: &Attrs) -> Option<Value<'w>> {
    let ranges = ["starts", "stops", "steps"].map(|name| attrs.ints(name));
    ranges[2].iter().all(|&step| step > 0).then(|| x.slice(&Vec::from_iter(0..ranges[0].len()), ranges))
}

/// An index past the end is an error in ONNX too, but a negative one would count from there.
fn take<'w>(x: Value<'w>, indices: Value<'w>, axis: i64) -> Value<'w> {
    let mut indices = indices.wide();
    if x.writer.style.has_checks {
        indices = indices.is("Less", 0.0).select(indices.number(f64::MAX), indices);
    }
    x.with("Gather", &[indices], vec![("axis", Int(axis))])
}

fn linear<'w>(operands: &[Value<'w>]) -> Value<'w> {
    let operands = Vec::from_iter(operands.iter().map(|it| it.factor()));
    let (x, weight) = (operands[0], operands[1]);
    if x.rank() == 2 {
        return x.with("Gemm", &operands[1..], vec![("transB", Int(1))]);
    }
    operands[2..].iter().fold(x.op("MatMul", &[weight.permute(&[1, 0])]), |sum, &bias| sum + bias)
}

/// In the form that runtimes know as attention.
fn attention<'w>(x: &[Value<'w>], attrs: &Attrs) -> Value<'w> {
    let (writer, heads, queries, keys) = (x[0].writer, x[0].shape()[1], x[0].shape()[2], x[1].shape()[2]);
    let [key, value] = [x[1].wide(), x[2].wide()].map(|it| match it.shape()[..] {
        [batch, shared, len, width] if shared != heads => {
            it.unsqueeze(2).expand(&[batch, shared, heads / shared, len, width]).reshape(&[batch, heads, len, width])
        }
        _ => it,
    });
    let mut scores = x[0].wide().op("MatMul", &[key.permute(&[0, 1, 3, 2])]) * attrs.float("scale");
    let (hidden, mask) = (scores.number(f64::NEG_INFINITY), x.get(3).map(|mask| mask.wide()));
    if let Some(mask) = mask {
        scores = mask.compare("Equal", hidden).select(hidden, scores + mask);
    }
    if attrs.bool("causal") {
        let last_seen = writer.iota(queries).unsqueeze(1) + writer.int(attrs.int("offset").min(i64::MAX / 2));
        scores = writer.iota(keys).compare("LessOrEqual", last_seen).select(scores, hidden);
    }
    let mixed = scores.op("Softmax", &[]).op("MatMul", &[value]);
    if mask.is_none() {
        return mixed;
    }
    let sees_nothing = scores.compare("Equal", hidden).cast(DType::I32).reduce("ReduceMin", &[3], true);
    sees_nothing.cast(DType::Bool).select(mixed.number(0.0), mixed)
}

/// ONNX's own op of that name changed its meaning between versions.
fn group_norm<'w>(x: &[Value<'w>], attrs: &Attrs) -> Value<'w> {
    let (writer, shape, groups) = (x[0].writer, x[0].shape(), attrs.int("groups") as usize);
    let grouped = x[0].wide().reshape(&[shape[0], groups, shape[1..].iter().product::<usize>() / groups]);
    let neutral = [1.0, 0.0].map(|it| writer.constant(&Tensor::repeated(it, &Spec::new([groups], DType::F32))));
    let [weight, bias] = [x[1], x[2]].map(|it| it.wide().reshape(&[&shape[1..2], &vec![1; shape.len() - 2]].concat()));
    grouped.with("InstanceNormalization", &neutral, epsilon(attrs.float("eps"))).reshape(&shape) * weight + bias
}

/// The last node of what `BatchNorm` computes in `Mode::Eval`, `(x - mean) · (rsqrt(variance + eps) · weight) + bias`.
pub(super) fn batch_norm<'w>(graph: &Graph, node: &Node, values: &[Value<'w>]) -> Option<Value<'w>> {
    let is = |node: &&Node, name: &str| node.op.is_built_in() && node.op.name() == name;
    let from = |value: function::Value, name: &str| graph.producer(value).filter(|it| is(it, name)).map(Node::inputs);
    let &[scaled, bias] = is(&node, "Add").then(|| node.inputs())? else { return None };
    let &[centred, scale] = from(scaled, "Mul")? else { return None };
    let &[x, mean] = from(centred, "Sub")? else { return None };
    let (x, channels) = (values[x.index()], *graph.spec_of(x).shape().get(1)?);
    let vector = |value| Some(value).filter(|&it| graph.spec_of(it).shape() == [channels]);
    let per_channel = [vec![channels], vec![1; x.rank() - 2]].concat();
    let by_channel = |value| vector(from(value, "Reshape").filter(|_| graph.spec_of(value).shape() == per_channel)?[0]);
    let &[root, weight] = from(by_channel(scale)?, "Mul")? else { return None };
    let &[variance, eps] = from(from(root, "Rsqrt")?[0], "Add")? else { return None };
    let parameters =
        [vector(weight)?, by_channel(bias)?, by_channel(mean)?, vector(variance)?].map(|it| values[it.index()]);
    let eps = (x.dtype() == DType::F32 && !x.is_empty()).then(|| scalar(values[eps.index()]))??;
    Some(x.with("BatchNormalization", &parameters, epsilon(eps.into())))
}

fn max_pool<'w>(x: Value<'w>, attrs: &Attrs) -> Option<Value<'w>> {
    let dilations = attrs.ints("dilation");
    pool("MaxPool", x, attrs, dilations, ("dilations", Ints(dilations.to_vec())))
}

fn average_pool<'w>(x: Value<'w>, attrs: &Attrs) -> Option<Value<'w>> {
    let counts_padding = attrs.bool("count_include_pad") && attrs.ints("padding").iter().any(|&it| it > 0);
    // Runtimes differ on whether what overhangs the padding counts too.
    if attrs.int("divisor_override") != 0 || counts_padding && attrs.bool("ceil_mode") {
        return None;
    }
    let dilations = vec![1; attrs.ints("window").len()];
    pool("AveragePool", x, attrs, &dilations, ("count_include_pad", Int(counts_padding.into())))
}

fn pool<'w>(
    op: &'static str,
    x: Value<'w>,
    attrs: &Attrs,
    dilations: &[i64],
    own: (&'static str, Attribute),
) -> Option<Value<'w>> {
    let [window, stride, padding] = ["window", "stride", "padding"].map(|name| attrs.ints(name));
    // ONNX would keep a last window that starts in the padding.
    let starts_within = |axis: usize| padding[axis] + stride[axis] <= (window[axis] - 1) * dilations[axis] + 1;
    if attrs.bool("ceil_mode") && !(0..window.len()).all(starts_within) {
        return None;
    }
    let lists = [("kernel_shape", window.to_vec()), ("strides", stride.to_vec()), ("pads", padding.repeat(2))];
    let mut attributes = Vec::from(lists.map(|(name, list)| (name, Ints(list))));
    attributes.extend([("ceil_mode", Int(attrs.bool("ceil_mode").into())), own]);
    match x.rank() - window.len() {
        1 => Some(x.wide().unsqueeze(0).with(op, &[], attributes).op("Squeeze", &[x.writer.ints(&[0])])),
        2 => Some(x.wide().with(op, &[], attributes)),
        _ => None,
    }
}

fn resize<'w>(x: Value<'w>, attrs: &Attrs, result: &[usize]) -> Option<Value<'w>> {
    let (writer, size, shape) = (x.writer, attrs.shape("size"), x.shape());
    let (first, is_image) = (shape.len() - size.len(), shape.len() == 4 && size.len() == 2);
    let resized = |mode, coordinates, mut attributes: Attributes| {
        attributes.extend([("mode", Text(mode)), ("coordinate_transformation_mode", Text(coordinates))]);
        x.with("Resize", &[writer.absent(), writer.absent(), writer.ints(&ints(result))], attributes)
    };
    let coordinates = if attrs.bool("align_corners") { "align_corners" } else { "half_pixel" };
    // At other ratios, rounding decides which pixel is the nearest.
    let doubles = |(&to, &from): (&usize, &usize)| to.is_multiple_of(from) && (to / from).is_power_of_two();
    Some(match attrs.string("mode") {
        "area" if first == 2 && size.iter().all(|&len| len == 1) => x.op("GlobalAveragePool", &[]),
        "linear" if is_image => resized("linear", coordinates, vec![]),
        "cubic" if is_image => resized("cubic", coordinates, vec![("cubic_coeff_a", Float(-0.75))]),
        "nearest" | "nearest-exact" if !writer.style.is_general && size.iter().zip(&shape[first..]).all(doubles) => {
            resized("nearest", "asymmetric", vec![("nearest_mode", Text("floor"))])
        }
        "nearest" => (first..shape.len()).fold(x, |x, axis| nearest(x, axis, [shape[axis], result[axis]], 0.0)),
        "nearest-exact" => (first..shape.len()).fold(x, |x, axis| nearest(x, axis, [shape[axis], result[axis]], 0.5)),
        _ => return None,
    })
}

/// The positions are computed as the kernel does, in f32 unless the axis is very long.
fn nearest(x: Value, axis: usize, [from, to]: [usize; 2], offset: f64) -> Value {
    let (writer, dtype) = (x.writer, if from.max(to) < 1 << 20 { DType::F32 } else { DType::F64 });
    let ratio = writer.int(from as i64).cast(dtype) / writer.int(to as i64).cast(dtype);
    let positions = ((writer.iota(to).cast(dtype) + offset) * ratio).cast(DType::I64);
    x.with("Gather", &[positions.op("Min", &[writer.int(from as i64 - 1)])], vec![("axis", Int(axis as i64))])
}
