//! A function as a safetensors file: its graph is JSON in a tensor of bytes, so that it has a checksum like the rest.

use std::collections::BTreeMap;
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::{Metadata, TensorFile, corrupt, open_sizes, write_safetensors};
use crate::catalog::{built_in_op, registered_op, released_op};
use crate::eager::{Line, Op};
use crate::error::{Result, error};
use crate::function::{Function, Graph, Node, Value};
use crate::ops::gradient_only::DECOMPOSED;
use crate::state::variable::Kind;
use crate::{Attr, AttrType, Attrs, Code, DType, Tensor, Variable};

const VERSION_KEY: &str = "gradtape.function";
const VERSION: &str = "3";
/// It has no open axes, and is still written for a function that has none.
const FIXED_VERSION: &str = "2";
/// It named every op by `op`, whoever had defined it.
const FIRST_VERSION: &str = "1";
const GRAPH: &str = "graph";
const KINDS: [(Kind, &str); 3] =
    [(Kind::Parameter, "parameter"), (Kind::Buffer, "buffer"), (Kind::Generator, "generator")];

impl Function {
    /// Writes the graph, its constants and the present values of its variables to one file, atomically.
    ///
    /// # Errors
    /// `Unimplemented`, naming the node, if one holds Rust code or a device, as `custom_gradient` does. Those of writing.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut tensors = Vec::new();
        let (mut json, mut version) = (encode(self.graph(), &mut tensors)?, FIXED_VERSION);
        if let Some(opening) = self.opening() {
            (json["open"], version) = (open_sizes::encode(opening, &mut tensors), VERSION);
        }
        let text = json.to_string();
        serde_json::from_str::<Json>(&text)
            .map_err(|_| error!(ResourceExhausted, "its loops nest too deep to save"))?;
        let graph = Tensor::from(text.into_bytes());
        let named = tensors.iter().enumerate().map(|(index, tensor)| (index.to_string(), tensor));
        let metadata = Metadata::from([(VERSION_KEY.into(), version.into())]);
        write_safetensors(path, named.chain([(GRAPH.into(), &graph)]), &metadata)
    }

    /// Reads a function that [`save`](Self::save) wrote, with [variables](Self::variables) of its own. Its errors give
    /// this line as the place of every op.
    ///
    /// # Errors
    /// `DataLoss` if the file is damaged, `InvalidArgument` if it holds no function, `Unimplemented` if it is of a later
    /// version, and `NotFound` for an op of your own that has not been [registered](crate::register_op).
    #[track_caller]
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (line, file) = (Location::caller(), TensorFile::open(&path)?);
        let in_file = |error: crate::Error| error.context(path.as_ref().display());
        let is_first_version = match file.metadata().get(VERSION_KEY).map(String::as_str) {
            Some(VERSION | FIXED_VERSION) => false,
            Some(FIRST_VERSION) => true,
            Some(other) => return Err(in_file(error!(Unimplemented, "it is of version {other}, past {VERSION}"))),
            None => return Err(in_file(error!(InvalidArgument, "it holds tensors, but no function"))),
        };
        let tensors: BTreeMap<_, _> = file.read_all()?.into_iter().collect();
        let text = tensors.get(GRAPH).and_then(Tensor::as_slice::<u8>);
        let graph = text.and_then(|text| serde_json::from_slice(text).ok()).unwrap_or(Json::Null);
        Decoder { tensors, line, is_first_version }.whole(&graph).map_err(|error| match error.code() {
            Code::NotFound => in_file(error),
            _ => in_file(corrupt(error.message())),
        })
    }
}

/// A list of steps, each of which defines the next values, and the numbers of those that are returned.
fn encode(graph: &Graph, tensors: &mut Vec<Tensor>) -> Result<Json> {
    let (mut steps, mut numbers, mut count) = (Vec::new(), vec![0; graph.origins.len()], 0..);
    let mut define = |numbers: &mut [usize], value: Value| numbers[value.index()] = count.next().unwrap_or_default();
    for &value in &graph.parameters {
        define(&mut numbers, value);
        steps.push(json!({"parameter": graph.shape(value), "dtype": graph.dtype(value).to_string()}));
    }
    // A graph built by hand may hold one variable several times, and it must still be one when it is loaded.
    let mut firsts = BTreeMap::new();
    for (value, tensor) in graph.constants() {
        let first = *firsts.entry(tensor.id()).or_insert(value);
        if first != value {
            numbers[value.index()] = numbers[first.index()];
            continue;
        }
        define(&mut numbers, value);
        let (name, variable) = (tensors.len().to_string(), Variable::from_handle(tensor));
        tensors.push(tensor.fetched()?.into_owned());
        steps.push(match variable {
            Some(it) => {
                let kind = KINDS.iter().find(|kind| kind.0 == it.kind()).map(|kind| kind.1);
                json!({"variable": name, "name": it.name(), "kind": kind, "trainable": it.is_trainable()})
            }
            None => json!({"constant": name}),
        });
    }
    let numbered =
        |numbers: &[usize], values: &[Value]| values.iter().map(|it| numbers[it.index()]).collect::<Vec<_>>();
    for node in &graph.nodes {
        if *node.op == DECOMPOSED {
            return Err(error!(Unimplemented, "a decomposed function cannot be saved: save the one that it came from"));
        }
        let mut attrs = serde_json::Map::new();
        for (name, attr) in node.attrs.iter() {
            let encoded = match node.attrs.object::<Function>(name) {
                Some(body) => Some(encode(body.graph(), tensors)?),
                None => encode_attr(attr),
            };
            let refusal = || error!(Unimplemented, "{} holds a Rust value, which cannot be saved", graph.name_of(node));
            attrs.insert(name.into(), encoded.ok_or_else(refusal)?);
        }
        let inputs = numbered(&numbers, &node.inputs);
        let key = if node.op.is_built_in() { "op" } else { "own_op" };
        steps.push(json!({key: node.op.name(), "inputs": inputs, "attrs": attrs, "no_grad": node.hidden}));
        node.outputs().for_each(|value| define(&mut numbers, value));
    }
    Ok(json!({"steps": steps, "outputs": numbered(&numbers, &graph.outputs)}))
}

/// Floats are text, since JSON has no infinity.
fn encode_attr(attr: &Attr) -> Option<Json> {
    Some(match attr {
        Attr::Int(it) => json!(it),
        Attr::Float(it) => json!(it.to_string()),
        Attr::Bool(it) => json!(it),
        Attr::String(it) => json!(it),
        Attr::DType(it) => json!(it.to_string()),
        Attr::Shape(it) => json!(it),
        Attr::Ints(it) => json!(it),
        Attr::Floats(it) => it.iter().map(f64::to_string).collect(),
        Attr::Bools(it) => json!(it),
        Attr::Strings(it) => json!(it),
        Attr::DTypes(it) => it.iter().map(DType::to_string).collect(),
        Attr::Shapes(it) => json!(it),
        Attr::Object(_) => return None,
    })
}

fn decode_attr(json: &Json, attr_type: AttrType) -> Option<Attr> {
    let float = |json: &Json| json.as_str()?.parse::<f64>().ok();
    let string = |json: &Json| json.as_str().map(str::to_owned);
    let shape = |json: &Json| list(json, size);
    Some(match attr_type {
        AttrType::Int => json.as_i64()?.into(),
        AttrType::Float => float(json)?.into(),
        AttrType::Bool => json.as_bool()?.into(),
        AttrType::String => string(json)?.into(),
        AttrType::DType => dtype(json)?.into(),
        AttrType::Shape => shape(json)?.into(),
        AttrType::Ints => list(json, Json::as_i64)?.into(),
        AttrType::Floats => list(json, float)?.into(),
        AttrType::Bools => list(json, Json::as_bool)?.into(),
        AttrType::Strings => list(json, string)?.into(),
        AttrType::DTypes => list(json, dtype)?.into(),
        AttrType::Shapes => list(json, shape)?.into(),
        AttrType::Object => return None,
    })
}

fn list<T>(json: &Json, each: impl Fn(&Json) -> Option<T>) -> Option<Vec<T>> {
    json.as_array()?.iter().map(each).collect()
}

fn size(json: &Json) -> Option<usize> {
    json.as_u64()?.try_into().ok()
}

fn dtype(json: &Json) -> Option<DType> {
    DType::ALL.into_iter().find(|dtype| *json == dtype.to_string())
}

fn valid<T>(value: Option<T>, what: &str) -> Result<T> {
    value.ok_or_else(|| corrupt(format!("the graph has no valid `{what}`")))
}

struct Decoder {
    tensors: BTreeMap<String, Tensor>,
    line: Line,
    is_first_version: bool,
}

impl Decoder {
    fn whole(&self, json: &Json) -> Result<Function> {
        let function = self.function(json)?;
        match json.get("open") {
            Some(open) => function.opened(valid(open_sizes::decode(open, &self.tensors), "open")?),
            None => Ok(function),
        }
    }

    /// Every node is inferred afresh, so nothing in the file is trusted.
    fn function(&self, json: &Json) -> Result<Function> {
        let mut graph = Graph::new();
        let values = |json: &Json| list(json, |it| Some(Value(it.as_u64()?.try_into().ok()?)));
        for step in valid(json["steps"].as_array(), "steps")? {
            let tensor = |key| valid(step[key].as_str().and_then(|name| self.tensors.get(name)), key);
            if let Some(shape) = step.get("parameter") {
                let shape = list(shape, |it| if it.is_null() { Some(None) } else { size(it).map(Some) });
                graph.parameter(valid(shape, "parameter")?, valid(dtype(&step["dtype"]), "dtype")?);
            } else if step.get("constant").is_some() {
                graph.constant(tensor("constant")?);
            } else if step.get("variable").is_some() {
                let (kind, _) = valid(KINDS.into_iter().find(|kind| step["kind"] == kind.1), "kind")?;
                let variable = Variable::of_kind(kind, tensor("variable")?.clone());
                variable.set_trainable(step["trainable"] == true && variable.dtype().is_differentiable());
                graph.variable(&step["name"].as_str().into_iter().fold(variable, Variable::named));
            } else {
                let op = self.op(step)?;
                let attrs = self.attrs(op, &step["attrs"])?;
                let node = Node::new(op, &valid(values(&step["inputs"]), "inputs")?, attrs, self.line);
                graph.push(Node { hidden: step["no_grad"] == true, ..node })?;
            }
        }
        graph.finish(&valid(values(&json["outputs"]), "outputs")?)
    }

    fn op(&self, step: &Json) -> Result<&'static Op> {
        let unregistered =
            |name| error!(NotFound, "there is no op `{name}`: pass yours to `register_op` before loading");
        if let Some(name) = step["own_op"].as_str() {
            return registered_op(name).ok_or_else(|| unregistered(name));
        }
        let name = valid(step["op"].as_str(), "op")?;
        if self.is_first_version {
            let built_in = released_op(name, |attr| step["attrs"].get(attr).is_some());
            return built_in.or_else(|| registered_op(name)).ok_or_else(|| unregistered(name));
        }
        built_in_op(name).ok_or_else(|| error!(NotFound, "there is no op `{name}`: a later gradtape may have it"))
    }

    /// Those that the op has gained since the file was written take their defaults.
    fn attrs(&self, op: &Op, json: &Json) -> Result<Attrs> {
        let mut attrs = Attrs::new();
        for &(name, attr_type) in op.attrs() {
            let attr = match (json.get(name), attr_type) {
                (None, _) => continue,
                (Some(json), AttrType::Object) => Arc::new(self.function(json)?).into(),
                (Some(json), _) => valid(decode_attr(json, attr_type), name)?,
            };
            attrs = attrs.with(name, attr);
        }
        // To drop one that a later version wrote would be to compute something else.
        let mut stored = json.as_object().into_iter().flatten().filter(|_| !self.is_first_version);
        match stored.find(|(name, _)| attrs.get(name).is_none()) {
            Some((name, _)) => Err(error!(NotFound, "{op:?} has no attribute `{name}`: a later version of it may")),
            None => Ok(op.completed(&attrs).into_owned()),
        }
    }
}
