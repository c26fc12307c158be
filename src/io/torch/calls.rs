//! What the names in a pickle stand for. Python would import and call them; here a fixed list only arranges data.

use std::rc::Rc;

use super::value::{Callable, Element, Heap, Id, StorageName, Value, View, malformed};
use crate::error::error;
use crate::io::bytes::{check_size, element_count, read_tensor};
use crate::io::numpy::parse_descr;
use crate::io::widen::{Integer, carrier};
use crate::{DType, Error, Result};

/// PyTorch's dtypes that we have: the name, and the start of the name of its class of storage.
const DTYPES: [(&str, &str, DType); 10] = [
    ("float32", "Float", DType::F32),
    ("float64", "Double", DType::F64),
    ("float16", "Half", DType::F16),
    ("bfloat16", "BFloat16", DType::BF16),
    ("int32", "Int", DType::I32),
    ("int64", "Long", DType::I64),
    ("uint8", "Byte", DType::U8),
    ("bool", "Bool", DType::Bool),
    ("complex64", "ComplexFloat", DType::C64),
    ("complex128", "ComplexDouble", DType::C128),
];

/// The same for those that we lack, with their sizes. The newer ones have no class of storage.
const LACKING: [(&str, Option<&str>, usize); 11] = [
    ("int8", Some("Char"), 1),
    ("int16", Some("Short"), 2),
    ("uint16", None, 2),
    ("uint32", None, 4),
    ("uint64", None, 8),
    ("complex32", None, 4),
    ("float8_e4m3fn", None, 1),
    ("float8_e4m3fnuz", None, 1),
    ("float8_e5m2", None, 1),
    ("float8_e5m2fnuz", None, 1),
    ("float8_e8m0fnu", None, 1),
];

fn element(name: &str) -> Option<Element> {
    let class = name.strip_suffix("Storage");
    if let Some(&(_, _, dtype)) = DTYPES.iter().find(|row| row.0 == name || Some(row.1) == class) {
        return Some(Element { dtype: Ok(dtype), size: dtype.size() });
    }
    let &(name, _, size) = LACKING.iter().find(|row| row.0 == name || (class.is_some() && row.1 == class))?;
    Some(Element { dtype: Err(name.into()), size })
}

pub(super) fn global(module: &str, name: &str) -> Result<Value> {
    Ok(Value::Callable(match (module, name) {
        ("collections", "OrderedDict" | "defaultdict") => Callable::Dict,
        ("collections", "Counter") => Callable::Counter,
        ("builtins" | "__builtin__", "set" | "frozenset") | ("torch", "Size") => Callable::Sequence,
        ("_codecs", "encode") => Callable::Bytes,
        ("builtins" | "__builtin__", "dict" | "list" | "int" | "long" | "float" | "bytes" | "bytearray")
        | ("torch", "device" | "Tensor")
        | ("torch.nn.parameter", "Parameter")
        | ("numpy", "ndarray") => Callable::Ignored,
        ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2") => Callable::Tensor,
        ("torch._utils", "_rebuild_tensor_v3") => Callable::TypedTensor,
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => Callable::Parameter,
        ("torch._tensor", "_rebuild_from_type_v2") => Callable::TensorWithAttributes,
        ("numpy", "dtype") => Callable::NumpyType,
        ("numpy.core.multiarray" | "numpy._core.multiarray", "scalar") => Callable::NumpyScalar,
        ("numpy.core.multiarray" | "numpy._core.multiarray", "_reconstruct") => Callable::NumpyArray,
        ("numpy.core.numeric" | "numpy._core.numeric", "_frombuffer") => Callable::NumpyBuffer,
        ("torch.storage", "UntypedStorage") => return global("torch", "ByteStorage"),
        ("torch" | "torch.cuda", _) => return element(name).map(Value::Element).ok_or_else(|| refusal(module, name)),
        _ => return Err(refusal(module, name)),
    }))
}

fn refusal(module: &str, name: &str) -> Error {
    let cure = match module {
        "torch" | "torch._utils" => "save plain tensors, as `to_dense()` or `dequantize()` give them",
        _ if module.starts_with("__torch__") => "save `torch.jit.load(path).state_dict()` instead",
        _ => "save `model.state_dict()`, with only numbers, text, lists and dictionaries beside it",
    };
    let name: String = format!("{module}.{name}").escape_debug().take(200).collect();
    error!(Unimplemented, "it holds a pickled `{name}`, and gradtape runs no Python: {cure}")
}

/// The storage that a persistent id names: `("storage", class, key, device, count of elements)`.
pub(super) fn storage(heap: &Heap, id: Id) -> Result<Value> {
    let &[_, class, key, _, len, ref view @ ..] = heap.items(id)? else { return Err(malformed("a storage")) };
    let (Value::Element(element), Value::Text(key)) = (&heap[class], &heap[key]) else {
        return Err(malformed("a storage"));
    };
    if view.first().is_some_and(|&view| !matches!(heap[view], Value::Nothing)) {
        return Err(error!(Unimplemented, "it has a view of a storage, as before PyTorch 0.4: load and save it again"));
    }
    Ok(Value::Storage(Rc::new(StorageName { key: key.clone(), element: element.clone(), len: heap.size(len)? })))
}

pub(super) fn call(heap: &Heap, callable: Id, arguments: Id) -> Result<Value> {
    let Value::Callable(callable) = heap[callable] else { return Err(malformed("a function")) };
    let arguments = heap.items(arguments)?;
    let argument = |index: usize| arguments.get(index).map(|&id| &heap[id]);
    match (callable, argument(0), argument(1)) {
        // Python 2 gave an ordered dictionary its items as a list of pairs. Python 3 adds them afterwards.
        (Callable::Dict, Some(Value::Sequence(pairs)), _) => {
            let pair = |&id: &Id| <[Id; 2]>::try_from(heap.items(id)?).map_err(|_| malformed("a pair"));
            Ok(Value::Dict(pairs.iter().map(pair).collect::<Result<Vec<_>>>()?.concat()))
        }
        (Callable::Counter, Some(Value::Dict(items)), _) => Ok(Value::Dict(items.clone())),
        (Callable::Dict, ..) => Ok(Value::Dict(Vec::new())),
        (Callable::Sequence, Some(Value::Sequence(items)), _) => Ok(Value::Sequence(items.clone())),
        // Protocol 2 has no bytes, so each is a character of Latin-1.
        (Callable::Bytes, Some(Value::Text(text)), _) => Ok(Value::Bytes(text.chars().map(|c| c as u8).collect())),
        (Callable::Ignored, ..) => Ok(Value::Nothing),
        // Its contents follow, as its state.
        (Callable::NumpyArray, ..) => Ok(Value::Callable(callable)),
        (Callable::Tensor, ..) => view(heap, arguments, None, argument(6)),
        (Callable::TypedTensor, ..) => match argument(6) {
            Some(Value::Element(element)) => view(heap, arguments, Some(element), argument(7)),
            _ => Err(malformed("a dtype")),
        },
        (Callable::Parameter, Some(Value::View(view)), _) => Ok(Value::View(view.clone())),
        (Callable::TensorWithAttributes, Some(Value::Callable(Callable::Tensor | Callable::TypedTensor)), _) => {
            call(heap, arguments[0], *arguments.get(2).ok_or_else(|| malformed("a tensor"))?)
        }
        (Callable::NumpyType, Some(Value::Text(code)), _) => Ok(Value::NumpyType(code.to_string())),
        (Callable::NumpyScalar, Some(Value::NumpyType(descr)), Some(data)) => array(descr, &[], data),
        (Callable::NumpyBuffer, Some(data), Some(Value::NumpyType(descr))) => match (argument(2), argument(3)) {
            (Some(Value::Sequence(shape)), Some(Value::Text(order))) if matches!(&order[..], "C" | "F") => {
                ordered_array(heap, descr, shape, &order[..] == "F", data)
            }
            _ => Err(error!(Unimplemented, "a NumPy array has its axes in another order: save its `copy()`")),
        },
        _ => Err(malformed("an argument")),
    }
}

/// From `(storage, offset, shape, strides, ..)`.
fn view(heap: &Heap, arguments: &[Id], element: Option<&Element>, flags: Option<&Value>) -> Result<Value> {
    let &[storage, offset, shape, strides, ..] = arguments else { return Err(malformed("a tensor")) };
    let Value::Storage(storage) = &heap[storage] else { return Err(malformed("a storage")) };
    let element = element.unwrap_or(&storage.element).clone();
    if matches!(flags, Some(Value::Dict(flags)) if !flags.is_empty()) && carrier(&element.dtype).is_some() {
        return Err(error!(
            Unimplemented,
            "a tensor's negation or conjugation is pending: save `resolve_neg()` or `resolve_conj()` of it"
        ));
    }
    let sizes = |id| heap.items(id)?.iter().map(|&size| heap.size(size)).collect::<Result<Vec<_>>>();
    let (offset, shape, strides) = (heap.size(offset)?, sizes(shape)?, sizes(strides)?);
    element_count(&shape)?;
    if strides.len() != shape.len() {
        return Err(malformed("a stride"));
    }
    Ok(Value::View(Rc::new(View { storage: storage.clone(), element, offset, shape, strides })))
}

/// Gives a value its state. That of a dictionary, such as the versions of a model's layers, is of no use here.
pub(super) fn build(heap: &mut Heap, target: Id, state: Id) -> Result<()> {
    let parts: Vec<_> = heap.items(state).unwrap_or_default().iter().map(|&id| &heap[id]).collect();
    heap[target] = match (&heap[target], &parts[..]) {
        (Value::Dict(_), _) => return Ok(()),
        (Value::NumpyType(code), [_, Value::Text(order), ..]) if code.len() + order.len() < 32 => {
            Value::NumpyType(format!("{order}{code}"))
        }
        (
            Value::Callable(Callable::NumpyArray),
            [_, Value::Sequence(shape), Value::NumpyType(descr), Value::Bool(fortran_order), data],
        ) => ordered_array(heap, descr, shape, *fortran_order, data)?,
        _ => return Err(malformed("a state")),
    };
    Ok(())
}

fn ordered_array(heap: &Heap, descr: &str, shape: &[Id], fortran_order: bool, data: &Value) -> Result<Value> {
    let mut shape = shape.iter().map(|&size| heap.size(size)).collect::<Result<Vec<_>>>()?;
    let mut axes = Vec::from_iter(0..shape.len());
    if fortran_order {
        shape.reverse();
        axes.reverse();
    }
    Ok(match array(descr, &shape, data)? {
        Value::Array(tensor) => Value::Array(tensor.permuted(&axes)),
        other => other,
    })
}

/// NumPy's data. It is only ever beside the tensors, so its integers are always widened, and other dtypes passed over.
fn array(descr: &str, shape: &[usize], data: &Value) -> Result<Value> {
    let (stored, endian) = parse_descr(descr).ok_or_else(|| malformed("a NumPy dtype"))?;
    let (dtype, bytes) = match (carrier(&stored), data) {
        (Some(dtype), Value::Bytes(bytes)) => (dtype, &bytes[..]),
        (Some(dtype), Value::Text(text)) => (dtype, text.as_bytes()),
        _ => return Ok(Value::Nothing),
    };
    check_size(shape, dtype, bytes.len() as u64)?;
    let tensor = read_tensor(shape, dtype, endian, &mut |out| {
        out.copy_from_slice(bytes);
        Ok(())
    })?;
    Ok(match stored.err().and_then(|name| Integer::named(&name)) {
        Some(integer) => integer.widen(&tensor).map_or(Value::HugeInt, Value::Array),
        None => Value::Array(tensor),
    })
}
