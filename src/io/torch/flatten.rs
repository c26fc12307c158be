//! Names each tensor and number in nested dictionaries and lists by its path, such as `optimizer.state.0.exp_avg`.

use super::pickle::Pickle;
use super::storage::{self, Storages};
use super::value::{Heap, Id, MAX_VALUES, Value};
use crate::io::bytes::{MAX_HEADER_BYTES, about_tensor, check_limit};
use crate::io::fs::Location;
use crate::io::{Entry, Metadata, corrupt};
use crate::{Result, Tensor};

/// It also ends a list that holds itself.
const MAX_DEPTH: usize = 64;

/// Tensors and numbers become entries, and text becomes metadata.
pub(super) fn list(pickle: &Pickle, storages: &Storages, file: &Location) -> Result<(Vec<Entry>, Metadata)> {
    // Shared lists within shared lists could unfold a small file without bound.
    let visits_left = (pickle.len as usize).saturating_mul(16).min(MAX_VALUES);
    let (entries, metadata) = (Vec::new(), Metadata::new());
    let mut walk = Walk { heap: &pickle.heap, storages, file, entries, metadata, visits_left, text_len: 0 };
    match pickle.heap[pickle.root] {
        Value::Dict(_) | Value::Sequence(_) => walk.visit(pickle.root, "", 0)?,
        _ => walk.visit(pickle.root, &file.without_extension().file_name(), 0)?,
    }
    Ok((walk.entries, walk.metadata))
}

struct Walk<'a> {
    heap: &'a Heap,
    storages: &'a Storages,
    file: &'a Location,
    entries: Vec<Entry>,
    metadata: Metadata,
    visits_left: usize,
    text_len: u64,
}

impl Walk<'_> {
    fn visit(&mut self, id: Id, name: &str, depth: usize) -> Result<()> {
        self.charge(name, depth)?;
        let within = |key: &str| if depth == 0 { key.to_owned() } else { format!("{name}.{key}") };
        let heap = self.heap;
        let entry = match &heap[id] {
            Value::Sequence(items) => {
                let mut items = items.iter().enumerate();
                return items.try_for_each(|(index, &item)| self.visit(item, &within(&index.to_string()), depth + 1));
            }
            Value::Dict(items) => {
                return items.as_chunks().0.iter().try_for_each(|&[key, value]| {
                    let key = self.key(key, depth)?;
                    self.visit(value, &within(&key), depth + 1)
                });
            }
            Value::Text(text) => {
                self.charge(text, depth)?;
                self.metadata.insert(name.to_owned(), text.to_string());
                return Ok(());
            }
            Value::View(view) => storage::entry(self.file, name, view, self.storages),
            Value::Bool(value) => self.in_memory(name, Tensor::new(*value)),
            Value::Int(value) => self.in_memory(name, Tensor::new(*value)),
            Value::Float(value) => self.in_memory(name, Tensor::new(*value)),
            Value::Array(tensor) => self.in_memory(name, tensor.clone()),
            Value::HugeInt => self.unreadable(name, "int of over 64 bits"),
            Value::Storage(_) => self.unreadable(name, "storage"),
            Value::Nothing | Value::Bytes(_) | Value::Callable(_) | Value::Element(_) | Value::NumpyType(_) => {
                return Ok(());
            }
        };
        self.entries.push(entry.map_err(|error| about_tensor(name, error))?);
        Ok(())
    }

    fn key(&mut self, id: Id, depth: usize) -> Result<String> {
        let heap = self.heap;
        let key = match &heap[id] {
            Value::Text(text) => text.to_string(),
            Value::Bytes(bytes) => String::from_utf8_lossy(bytes).into_owned(),
            Value::Int(number) => number.to_string(),
            Value::Float(number) => format!("{number:?}"),
            Value::Bool(value) => if *value { "True" } else { "False" }.into(),
            Value::Nothing => "None".into(),
            Value::Array(tensor) if tensor.numel() == 1 => tensor.to_f64s()[0].to_string(),
            Value::Sequence(parts) => {
                self.charge("", depth)?;
                parts.iter().map(|&part| self.key(part, depth + 1)).collect::<Result<Vec<_>>>()?.join(".")
            }
            _ => return Err(corrupt("a dictionary has a key that is neither text nor a number")),
        };
        self.charge(&key, depth).map(|()| key)
    }

    fn charge(&mut self, text: &str, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(corrupt(format!(
                "its lists and dictionaries nest deeper than {MAX_DEPTH}, which is the limit"
            )));
        }
        let unfolds = || corrupt("its shared lists and dictionaries unfold to too many values");
        self.visits_left = self.visits_left.checked_sub(1).ok_or_else(unfolds)?;
        self.text_len += text.len() as u64;
        check_limit("the text of its names", self.text_len, MAX_HEADER_BYTES)
    }

    fn in_memory(&self, name: &str, tensor: Tensor) -> Result<Entry> {
        let (shape, dtype) = (tensor.shape().to_vec(), tensor.dtype());
        Entry::new(self.file, name, shape, Ok(dtype), Box::new(move |_, _| Ok(tensor.alias())))
    }

    fn unreadable(&self, name: &str, kind: &str) -> Result<Entry> {
        Entry::new(self.file, name, Vec::new(), Err(kind.into()), Box::new(|_, _| unreachable!("it has no dtype")))
    }
}
