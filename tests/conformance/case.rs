//! The files of cases, and one line of them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;
use gradtape::{Element, Tensor};
use serde_json::{Map, Value};

use crate::Outcome;

/// A tensor for each input or output, with `None` for one that has no derivative.
pub type Tensors = Vec<Option<Tensor>>;

pub struct Case {
    pub id: String,
    pub function: String,
    pub attrs: Map<String, Value>,
    pub inputs: Vec<Tensor>,
    pub must_fail: bool,
    fields: BTreeMap<String, Tensors>,
}

/// The cases of the file that `GRADTAPE_CASES` names, or else of every file in this folder.
pub fn read_all() -> Vec<Outcome<Case>> {
    if let Some(path) = std::env::var_os("GRADTAPE_CASES") {
        return read(Path::new(&path));
    }
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/conformance");
    let mut paths: Vec<PathBuf> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "gz"));
    paths.sort();
    paths.iter().flat_map(|path| read(path)).collect()
}

fn read(path: &Path) -> Vec<Outcome<Case>> {
    let lines = File::open(path).and_then(|file| BufReader::new(MultiGzDecoder::new(file)).lines().collect());
    let lines: Vec<String> = lines.unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let numbered = (1..).zip(lines).filter(|(_, line)| !line.trim().is_empty());
    let parse = |(number, line): (usize, String)| {
        Case::parse(&line).map_err(|error| format!("{}, line {number}: {error}", path.display()))
    };
    numbered.map(parse).collect()
}

impl Case {
    fn parse(line: &str) -> Outcome<Self> {
        let mut object: Map<String, Value> = serde_json::from_str(line).map_err(|error| error.to_string())?;
        let mut text = |key: &str| Some(object.remove(key)?.as_str()?.to_owned());
        let (id, function) = text("id").zip(text("fn")).ok_or("it needs an id and a fn")?;
        let attrs = object.remove("attrs").and_then(|attrs| attrs.as_object().cloned()).unwrap_or_default();
        let must_fail = object.remove("error") == Some(Value::Bool(true));
        let mut fields = BTreeMap::new();
        for (name, value) in object {
            let is_known = ["inputs", "outputs", "seeds", "vjp", "tangents", "jvp", "hvp"].contains(&&*name);
            let tensors = tensors(&value).filter(|_| is_known);
            fields.insert(name.clone(), tensors.ok_or_else(|| format!("{id}: cannot read the field {name}"))?);
        }
        let inputs = fields.remove("inputs").and_then(|inputs| inputs.into_iter().collect());
        Ok(Self { inputs: inputs.ok_or("it needs inputs")?, id, function, attrs, must_fail, fields })
    }

    /// Whether the shape of its result depends on its data, so that a trace must refuse it.
    pub fn needs_values(&self) -> bool {
        let call = (&self.function[..], self.inputs.len());
        matches!(call, ("masked_select" | "nonzero", _) | ("repeat_interleave", 2)) && !self.must_fail
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields.contains_key(name)
    }

    pub fn field(&self, name: &str) -> Outcome<&Tensors> {
        self.fields.get(name).ok_or_else(|| format!("the field {name} is missing"))
    }
}

fn tensors(list: &Value) -> Option<Tensors> {
    list.as_array()?.iter().map(|value| if value.is_null() { Some(None) } else { tensor(value).map(Some) }).collect()
}

fn tensor(value: &Value) -> Option<Tensor> {
    fn of<T: Element>(value: &Value, element: fn(&Value) -> Option<T>) -> Option<Tensor> {
        let shape: Vec<usize> = serde_json::from_value(value["shape"].clone()).ok()?;
        Tensor::from_vec(value["data"].as_array()?.iter().map(element).collect::<Option<_>>()?, shape).ok()
    }
    match value["dtype"].as_str()? {
        "f64" => of(value, float),
        "i64" => of(value, Value::as_i64),
        "bool" => of(value, Value::as_bool),
        _ => None,
    }
}

/// A number, or one of the strings that stand for those that are not finite.
pub fn float(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

/// Passes if a trace failed for lack of values.
pub fn refused_by_a_trace<T>(outcome: Outcome<T>) -> Outcome {
    match outcome {
        Err(message) if message.contains("cannot be traced") || message.contains("symbolic tensor") => Ok(()),
        other => other.and(Err("a trace must refuse it".into())),
    }
}
