//! The integer dtypes that we lack, and the wider ones that hold them.

use super::entry::StoredType;
use crate::error::error;
use crate::{DType, Element, Result, Tensor};

#[derive(Clone, Copy)]
pub(super) enum Integer {
    I8,
    I16,
    U16,
    U32,
    U64,
}

impl Integer {
    /// By the name that NumPy or safetensors gives it.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "int8" | "i8" => Some(Self::I8),
            "int16" | "i16" => Some(Self::I16),
            "uint16" | "u16" => Some(Self::U16),
            "uint32" | "u32" => Some(Self::U32),
            "uint64" | "u64" => Some(Self::U64),
            _ => None,
        }
    }

    pub fn widened(self) -> DType {
        match self {
            Self::I8 | Self::I16 | Self::U16 => DType::I32,
            Self::U32 | Self::U64 => DType::I64,
        }
    }

    /// A dtype of the same size, in which the formats' readers bring its bits.
    pub fn carrier(self) -> DType {
        match self {
            Self::I8 => DType::U8,
            Self::I16 | Self::U16 => DType::F16,
            Self::U32 => DType::I32,
            Self::U64 => DType::I64,
        }
    }

    /// The values whose bits a tensor of the carrier's dtype holds.
    pub fn widen(self, bits: &Tensor) -> Result<Tensor> {
        let bits = bits.row_major()?;
        match self {
            Self::I8 => convert::<i8, i32>(&bits),
            Self::I16 => convert::<i16, i32>(&bits),
            Self::U16 => convert::<u16, i32>(&bits),
            Self::U32 => convert::<u32, i64>(&bits),
            Self::U64 => match bits.values::<i64>().iter().find(|&&value| value < 0) {
                Some(&value) => Err(error!(OutOfRange, "{} does not fit in i64, the widest integer", value as u64)),
                None => Ok(bits.into_owned()),
            },
        }
    }
}

fn convert<Narrow: bytemuck::Pod, Wide: Element + From<Narrow>>(bits: &Tensor) -> Result<Tensor> {
    let narrow = bits.as_bytes().chunks_exact(size_of::<Narrow>()).map(bytemuck::pod_read_unaligned::<Narrow>);
    Tensor::build(bits.shape(), |wide: &mut [Wide]| {
        wide.iter_mut().zip(narrow).for_each(|(to, from)| *to = from.into())
    })
}

/// The dtype in which a stored tensor's bytes are read, if they can be.
pub(super) fn carrier(stored: &StoredType) -> Option<DType> {
    match stored {
        Ok(dtype) => Some(*dtype),
        Err(name) => Integer::named(name).map(Integer::carrier),
    }
}
