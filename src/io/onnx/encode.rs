//! A model as the protocol buffers of `onnx.proto`, under its field numbers. Weights are streamed, and never copied.

use std::io::Write;

use hashbrown::HashSet;

use super::model::{ABSENT, Attribute, Block, Id, Model, Port, Size, data_type};
use crate::error::{Result, error};
use crate::io::bytes::{byte_count, write_tensor};
use crate::io::fs::{Location, Staged};
use crate::{DType, Tensor, Variable};

const OPSET: i64 = 20;
/// The version of the format that came with that set of ops.
const IR_VERSION: i64 = 9;
/// A protocol buffer holds less than 2 GiB. The margin is for the headers of the tensors.
const LARGEST_FILE: u64 = (2 << 30) - (16 << 20);
/// A smaller tensor always stays in the model, where shape inference can read it.
const SMALLEST_EXTERNAL: u64 = 1024;
/// A tensor this large starts at a multiple of [`PAGE`] in the file of data, so that it can be mapped into memory.
const SMALLEST_MAPPED: u64 = 1 << 20;
/// The largest granularity of mapping, that of Windows.
const PAGE: u64 = 64 << 10;

#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, value: u64) -> Self {
        prost::encoding::encode_varint(value, &mut self.0);
        self
    }

    fn int(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value as u64)
    }

    fn float(self, field: u64, value: f32) -> Self {
        self.varint(field << 3 | 5).append(&value.to_le_bytes())
    }

    /// The start of a field whose `len` bytes are yet to come.
    fn start(self, field: u64, len: u64) -> Self {
        self.varint(field << 3 | 2).varint(len)
    }

    fn append(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn text(self, field: u64, text: &str) -> Self {
        self.start(field, text.len() as u64).append(text.as_bytes())
    }

    fn message(self, field: u64, message: &Self) -> Self {
        self.start(field, message.len()).append(&message.0)
    }

    fn len(&self) -> u64 {
        self.0.len() as u64
    }
}

fn message() -> Message {
    Message::default()
}

/// Writes the model to `path` and, if it is too large or `is_external`, its weights to a file beside that.
pub(super) fn write(
    model: &Model,
    path: &Location,
    [inputs, outputs]: [&[String]; 2],
    is_external: bool,
) -> Result<()> {
    let mut encoder = Encoder::new(model, inputs, outputs);
    let graph = encoder.graph(&model.main, outputs)?;
    let constants =
        Vec::from_iter((0..).zip(&model.slots).filter_map(|(id, slot)| Some((id, slot.constant.as_ref()?))));
    let total = constants.iter().fold(graph.len(), |total, (_, tensor)| total.saturating_add(byte_count(tensor)));
    let data_name = (is_external || total > LARGEST_FILE).then(|| path.file_name() + ".data");

    // Each initializer is its field's start and header, and perhaps the tensor that follows those.
    let (mut initializers, mut external, mut end) = (Vec::new(), Vec::new(), 0u64);
    for (id, tensor) in constants {
        let header = tensor.shape().iter().fold(message(), |header, &size| header.int(1, size as i64));
        let (header, len) = (header.int(2, code(tensor.dtype())?).text(8, &encoder.names[id]), byte_count(tensor));
        let Some(data_name) = data_name.as_ref().filter(|_| len >= SMALLEST_EXTERNAL) else {
            let header = header.start(9, len);
            initializers.push((message().start(5, header.len() + len).append(&header.0), Some(tensor)));
            continue;
        };
        let offset = end.next_multiple_of(if len >= SMALLEST_MAPPED { PAGE } else { 64 });
        let entries = [("location", data_name.clone()), ("offset", offset.to_string()), ("length", len.to_string())];
        let header =
            entries.iter().fold(header, |it, (key, value)| it.message(13, &message().text(1, key).text(2, value)));
        initializers.push((message().message(5, &header.int(14, 1)), None));
        external.push((offset - end, tensor));
        end = offset + len;
    }
    let len =
        graph.len() + initializers.iter().map(|(start, data)| start.len() + data.map_or(0, byte_count)).sum::<u64>();
    let head = message().int(1, IR_VERSION).text(2, env!("CARGO_PKG_NAME")).text(3, env!("CARGO_PKG_VERSION"));
    let head = head.message(8, &message().text(1, "").int(2, OPSET)).start(7, len).append(&graph.0);
    if head.len() - graph.len() + len > i32::MAX as u64 {
        return Err(error!(ResourceExhausted, "the graph takes {len} bytes, and ONNX allows less than 2 GiB"));
    }
    let staged = path.stage(Box::new(|out| {
        out.write_all(&head.0)?;
        initializers.iter().try_for_each(|(start, data)| write_after(out, &start.0, *data))
    }))?;
    let Some(data_name) = data_name else { return staged.commit() };
    let data = path.sibling(&data_name).stage(Box::new(|out| {
        external.iter().try_for_each(|&(gap, tensor)| write_after(out, &vec![0; gap as usize], Some(tensor)))
    }))?;
    Staged::commit_together(vec![data, staged])
}

fn write_after(out: &mut dyn Write, bytes: &[u8], tensor: Option<&Tensor>) -> Result<()> {
    out.write_all(bytes)?;
    tensor.map_or(Ok(()), |tensor| write_tensor(out, tensor))
}

fn code(dtype: DType) -> Result<i64> {
    data_type(dtype).ok_or_else(|| error!(Unimplemented, "an input or output of {dtype} cannot be exported to ONNX"))
}

struct Encoder<'a> {
    model: &'a Model,
    /// By [`Id`].
    names: Vec<String>,
    taken: HashSet<String>,
    /// How many nodes and graphs there are so far.
    count: usize,
}

impl<'a> Encoder<'a> {
    fn new(model: &'a Model, inputs: &[String], outputs: &[String]) -> Self {
        let mut it =
            Self { model, names: Vec::new(), taken: inputs.iter().chain(outputs).cloned().collect(), count: 0 };
        for (id, slot) in model.slots.iter().enumerate() {
            let own = slot.constant.as_ref().and_then(Variable::from_handle).and_then(|variable| variable.name());
            let name = it.unique(own.filter(|name| !name.is_empty()).unwrap_or_else(|| format!("v{id}")));
            it.names.push(name);
        }
        it.names[ABSENT].clear();
        model.main.inputs.iter().zip(inputs).for_each(|(port, name)| it.names[port.id].clone_from(name));
        it
    }

    fn unique(&mut self, name: String) -> String {
        let mut unique = name.clone();
        while !self.taken.insert(unique.clone()) {
            unique = format!("{name}_{}", self.next());
        }
        unique
    }

    fn next(&mut self) -> usize {
        self.count += 1;
        self.count
    }

    /// A `GraphProto` without initializers.
    fn graph(&mut self, block: &Block, outputs: &[String]) -> Result<Message> {
        // An output must be made by a node of its own, within the graph.
        let mut made: HashSet<Id> = block.steps.iter().flat_map(|step| &step.outputs).copied().collect();
        let (own, copied): (Vec<_>, Vec<_>) =
            block.outputs.iter().zip(outputs).partition(|(port, _)| made.remove(&port.id));
        own.iter().for_each(|(port, name)| self.names[port.id].clone_from(name));
        let mut graph = message().text(2, &format!("graph_{}", self.next()));
        for step in &block.steps {
            let mut node = step.inputs.iter().fold(message(), |node, &id| node.text(1, &self.names[id]));
            node = step.outputs.iter().fold(node, |node, &id| node.text(2, &self.names[id]));
            let name = match &step.note {
                Some(failure) => format!("{failure} ({})", self.next()),
                None => format!("{}_{}", step.origin.op, self.next()),
            };
            node = node.text(3, &name).text(4, step.op);
            for (name, attribute) in &step.attributes {
                node = node.message(5, &self.attribute(name, attribute)?);
            }
            graph = graph.message(1, &node);
        }
        for (port, name) in copied {
            let node = message().text(1, &self.names[port.id]).text(2, name);
            graph = graph.message(1, &node.text(3, &format!("Identity_{}", self.next())).text(4, "Identity"));
        }
        for port in &block.inputs {
            graph = graph.message(11, &self.value_info(port, &self.names[port.id])?);
        }
        for (port, name) in block.outputs.iter().zip(outputs) {
            graph = graph.message(12, &self.value_info(port, name)?);
        }
        Ok(graph)
    }

    fn attribute(&mut self, name: &str, attribute: &Attribute) -> Result<Message> {
        let named = message().text(1, name);
        let (value, kind) = match attribute {
            Attribute::Float(float) => (named.float(2, *float), 1),
            Attribute::Int(int) => (named.int(3, *int), 2),
            Attribute::Text(text) => (named.text(4, text), 3),
            Attribute::Body(body) => {
                let outputs = Vec::from_iter(body.outputs.iter().map(|_| self.unique("result".into())));
                (named.message(6, &self.graph(body, &outputs)?), 5)
            }
            Attribute::Ints(ints) => (ints.iter().fold(named, |it, &int| it.int(8, int)), 7),
        };
        Ok(value.int(20, kind))
    }

    fn value_info(&self, port: &Port, name: &str) -> Result<Message> {
        let dimension = |size: &Size| match size {
            Size::Fixed(size) => message().int(1, *size as i64),
            Size::Named(name) => message().text(2, name),
            Size::Unknown => message(),
        };
        let shape = port.sizes.iter().fold(message(), |shape, size| shape.message(1, &dimension(size)));
        let tensor = message().int(1, code(self.model.slots[port.id].dtype)?).message(2, &shape);
        Ok(message().text(1, name).message(2, &message().message(1, &tensor)))
    }
}
