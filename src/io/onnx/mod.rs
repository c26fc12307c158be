//! Functions as ONNX models. `docs/onnx.md` is the guide.
//!
//! `lower.rs` turns a graph of known sizes into a model. A function with open sizes is lowered at many, and `sizes.rs`
//! makes one model of them, so no lowering needs to know of open sizes.

mod control;
mod elementwise;
mod encode;
mod indexing;
mod layers;
mod linalg;
mod lower;
mod model;
mod products;
mod reductions;
mod sizes;
mod writer;

use std::path::Path;

use hashbrown::HashSet;

use self::model::Model;
use self::writer::{Style, Writer};
use super::fs::Location;
use crate::eager::context::Stage;
use crate::eager::{Scope, autocast, observers};
use crate::error::{Result, ensure};
use crate::function::open::{axes, pattern};
use crate::function::{Function, Graph, OpenAxis};

#[cfg(all(doctest, feature = "train"))]
#[doc = include_str!("../../../docs/onnx.md")]
struct Manual;

/// How [`write_onnx`] names and stores a model.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OnnxOptions {
    inputs: Option<Vec<String>>,
    outputs: Option<Vec<String>>,
    external_data: bool,
    skips_checks: bool,
}

impl OnnxOptions {
    /// The names `input_0`, `output_0` and so on, every check, and one file unless the model is too large for that.
    pub fn new() -> Self {
        Self::default()
    }

    /// A name for each of the function's arguments.
    pub fn inputs(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { inputs: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// A name for each of its results.
    pub fn outputs(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { outputs: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Whether the weights go to a file of their own even if they would fit in the model's.
    pub fn external_data(self, external_data: bool) -> Self {
        Self { external_data, ..self }
    }

    /// Whether the model fails where the function would: for a size or an index out of range, or in `check_numerics`.
    /// It does by default. Without the checks, such inputs may give any results.
    pub fn checks(self, checks: bool) -> Self {
        Self { skips_checks: !checks, ..self }
    }
}

/// Writes a function as an ONNX model of opset 20, [atomically](crate::io::fs::write_atomic). Its variables become
/// weights, with their present values, and its [open axes](crate::function::Traced::trace_open) stay open.
///
/// Past 2 GiB, the weights go to a second file, whose name is that of the first with `.data` added.
///
/// ```
/// use gradtape::io::{OnnxOptions, write_onnx};
/// use gradtape::{function::OpenAxis, prelude::*};
///
/// let weight = Variable::new(Tensor::ones([10, 4], DType::F32));
/// let predict = function(|[x]| x.linear(&weight, None).softmax(-1));
/// let predict = predict.trace_open([&Tensor::zeros([1, 4], DType::F32)], &[OpenAxis::new("batch", 1..=256).at(0, 0)])?;
/// write_onnx("mem://model.onnx", &predict, &OnnxOptions::new().inputs(["x"]).outputs(["probabilities"]))?;
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// - `Unimplemented`, with the op and its line, for what ONNX cannot say, such as an assignment or an `svd`.
/// - `InvalidArgument` unless there is one name for each input and output, and all of them differ.
/// - Those of the file system.
pub fn write_onnx(path: impl AsRef<Path>, function: &Function, options: &OnnxOptions) -> Result<()> {
    write(&Location::new(path.as_ref())?, function, options)
}

fn write(path: &Location, function: &Function, options: &OnnxOptions) -> Result<()> {
    let graph = function.graph();
    ensure!(!graph.outputs.is_empty(), "the function returns nothing, and an ONNX model needs an output");
    let has_ranges = graph.parameters.iter().all(|&parameter| !graph.shape(parameter).contains(&None));
    ensure!(has_ranges, "to be exported, the open sizes of a graph need ranges: call it within `Function::trace_open`");
    let inputs = names("input", options.inputs.as_deref(), graph.parameters.len())?;
    let outputs = names("output", options.outputs.as_deref(), graph.outputs.len())?;
    let mut seen = HashSet::new();
    for name in inputs.iter().chain(&outputs) {
        ensure!(
            !name.is_empty() && seen.insert(name),
            "each input and output needs a name of its own, and {name:?} is not one"
        );
    }

    let _unseen = (observers::mute(), Scope::enter(None), Stage::FORWARD.enter(), autocast::suspend());
    let style = Style { has_checks: !options.skips_checks, is_general: false };
    let model = match model_of(function, style) {
        Err(_) if function.opening().is_some() => model_of(function, Style { is_general: true, ..style })?,
        model => model?,
    };
    encode::write(&model, path, [&inputs, &outputs], options.external_data)
}

fn names(kind: &str, given: Option<&[String]>, count: usize) -> Result<Vec<String>> {
    let names = given.map_or_else(|| (0..count).map(|index| format!("{kind}_{index}")).collect(), <[_]>::to_vec);
    ensure!(names.len() == count, "the function has {count} {kind}s, but the names are {names:?}");
    Ok(names)
}

/// A model at one size.
struct Sample {
    sizes: Vec<usize>,
    model: Model,
    is_degenerate: bool,
}

fn model_of(function: &Function, style: Style) -> Result<Model> {
    let (opening, mut largest) = (function.opening(), None);
    let (open_axes, mut samples) = (opening.map_or(&[][..], |it| &it.axes), Vec::<Sample>::new());
    let mut left_out = None;
    for sizes in axes::samples(open_axes) {
        let graph = opening.map_or_else(|| Ok(function.graph().clone()), |it| it.graph_at(function.graph(), &sizes))?;
        let is_degenerate = pattern::is_degenerate(&graph, largest.get_or_insert_with(|| graph.clone()));
        let model = lowered(graph, style)?;
        match samples.first().and_then(|first| sizes::difference(&first.model, &model)) {
            None => samples.push(Sample { sizes, model, is_degenerate }),
            // A decomposition has taken a short cut there, and what it does at other sizes holds too.
            Some(origin) if is_degenerate => left_out = left_out.or(Some(origin)),
            Some(origin) => return Err(origin.refusal(sizes::UNFITTED)),
        }
    }
    let has_token = samples[0].model.main.outputs.len() > function.graph().outputs.len();
    let merge = |samples: Vec<&Sample>| {
        let (models, sizes): (Vec<_>, Vec<_>) = samples.iter().map(|it| (&it.model, &it.sizes[..])).unzip();
        are_enough(open_axes, &sizes).then(|| sizes::merged(&models, &sizes, open_axes, has_token, style))
    };
    match merge(samples.iter().collect()) {
        Some(Err(error)) => merge(samples.iter().filter(|it| !it.is_degenerate).collect()).unwrap_or(Err(error)),
        merged => {
            merged.unwrap_or_else(|| Err(left_out.unwrap_or_else(model::Origin::of_function).refusal(sizes::UNFITTED)))
        }
    }
}

/// Whether these sizes show how a number depends on each axis.
fn are_enough(axes: &[OpenAxis], samples: &[&[usize]]) -> bool {
    let distinct = |index: usize| samples.iter().map(|sizes| sizes[index]).collect::<HashSet<_>>().len();
    axes.iter().enumerate().all(|(index, axis)| distinct(index) >= axis.count().min(3))
}

fn lowered(graph: Graph, style: Style) -> Result<Model> {
    let (graph, writer) = (graph.without_local_variables(!style.is_general)?, Writer::new(style));
    let (main, _) = writer.block(&graph.parameter_specs(), &mut |inputs| lower::inline(&writer, &graph, inputs, 0))?;
    writer.finish(main).pruned()
}
