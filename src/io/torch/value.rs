//! The data that a pickle may hold. Values refer to each other by number, since they can be shared or form a circle.

use std::ops::{Index, IndexMut};
use std::rc::Rc;

use crate::io::corrupt;
use crate::io::entry::StoredType;
use crate::{Error, Result, Tensor};

/// A tensor takes some thirty.
pub(super) const MAX_VALUES: usize = 1 << 23;

#[derive(Clone, Copy)]
pub(super) struct Id(u32);

pub(super) enum Value {
    /// `None`, and what else holds no number or text.
    Nothing,
    Bool(bool),
    Int(i64),
    /// An integer that does not fit in an i64.
    HugeInt,
    Float(f64),
    Text(Rc<str>),
    Bytes(Rc<[u8]>),
    /// A list, a tuple or a set.
    Sequence(Vec<Id>),
    /// Keys and values, in turn.
    Dict(Vec<Id>),
    Callable(Callable),
    /// One of PyTorch's dtypes, or its class of storage.
    Element(Element),
    /// A NumPy dtype, such as `<f8`.
    NumpyType(String),
    Storage(Rc<StorageName>),
    View(Rc<View>),
    /// A NumPy scalar or array, whose data is in the pickle.
    Array(Tensor),
}

/// The functions and classes that a file may name. None is run: each stands for a way to arrange data.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Callable {
    Dict,
    Counter,
    Sequence,
    Bytes,
    Ignored,
    Tensor,
    TypedTensor,
    Parameter,
    TensorWithAttributes,
    NumpyType,
    NumpyScalar,
    NumpyArray,
    NumpyBuffer,
}

#[derive(Clone, PartialEq)]
pub(super) struct Element {
    pub dtype: StoredType,
    pub size: usize,
}

pub(super) struct StorageName {
    pub key: Rc<str>,
    pub element: Element,
    /// How many elements it has.
    pub len: usize,
}

/// A tensor. Its offset and strides count elements.
pub(super) struct View {
    pub storage: Rc<StorageName>,
    pub element: Element,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Heap(Vec<Value>);

impl Heap {
    pub fn add(&mut self, value: Value) -> Result<Id> {
        if self.0.len() == MAX_VALUES {
            return Err(too_many());
        }
        self.0.push(value);
        Ok(Id(self.0.len() as u32 - 1))
    }

    pub fn items(&self, id: Id) -> Result<&[Id]> {
        match &self[id] {
            Value::Sequence(items) => Ok(items),
            _ => Err(malformed("a tuple or a list")),
        }
    }

    pub fn size(&self, id: Id) -> Result<usize> {
        match self[id] {
            Value::Int(size) => size.try_into().map_err(|_| malformed("a size")),
            _ => Err(malformed("a size")),
        }
    }

    pub fn storages(&self) -> impl Iterator<Item = &StorageName> {
        self.0.iter().filter_map(|value| if let Value::Storage(name) = value { Some(&**name) } else { None })
    }
}

impl Index<Id> for Heap {
    type Output = Value;

    fn index(&self, id: Id) -> &Value {
        &self.0[id.0 as usize]
    }
}

impl IndexMut<Id> for Heap {
    fn index_mut(&mut self, id: Id) -> &mut Value {
        &mut self.0[id.0 as usize]
    }
}

pub(super) fn malformed(expected: &str) -> Error {
    corrupt(format!("the pickle is malformed: it lacks {expected} where one is due"))
}

pub(super) fn too_many() -> Error {
    corrupt(format!("the pickle holds more than {MAX_VALUES} values, which is the limit"))
}
