//! The header of a `.npy` file, in versions 1.0 to 3.0.

use std::io::{Read, Write};

use super::literal::{self, Literal};
use crate::error::error;
use crate::io::bytes::{Endian, check_limit, check_rank, check_size};
use crate::io::corrupt;
use crate::io::entry::StoredType;
use crate::io::fs::read_error;
use crate::io::widen::carrier;
use crate::{DType, Result, Tensor};

pub(in crate::io) const NPY_MAGIC: &[u8] = b"\x93NUMPY";

/// A hundred times what NumPy accepts by default.
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// NumPy starts the data on a multiple of this.
const ALIGNMENT: usize = 64;

const DTYPES: [(&str, DType); 9] = [
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("f2", DType::F16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("b1", DType::Bool),
    ("c8", DType::C64),
    ("c16", DType::C128),
];

/// How the name of a dtype that NumPy itself lacks begins.
pub(super) const UNKNOWN: &str = "unknown";

#[derive(Clone)]
pub(super) struct Header {
    pub shape: Vec<usize>,
    pub dtype: StoredType,
    pub endian: Endian,
    pub fortran_order: bool,
    /// Where the data starts.
    pub len: u64,
}

impl Header {
    /// Reads the header of a `.npy` stream of `total_len` bytes, and checks that its data is the rest.
    pub fn read(stream: &mut dyn Read, total_len: u64) -> Result<Self> {
        let mut start = [0; 8];
        stream.read_exact(&mut start).map_err(read_error)?;
        let width = match start.strip_prefix(NPY_MAGIC) {
            Some([1, 0]) => 2,
            Some([2 | 3, 0]) => 4,
            Some([major, minor]) => return Err(corrupt(format!("unknown .npy version {major}.{minor}"))),
            _ => return Err(corrupt("it does not start as a .npy file does")),
        };
        let mut text_len = [0; 8];
        stream.read_exact(&mut text_len[..width]).map_err(read_error)?;
        let text_len = u64::from_le_bytes(text_len);
        check_limit("the header", text_len, MAX_TEXT_BYTES)?;
        let len = (start.len() + width) as u64 + text_len;
        let data_len = total_len.checked_sub(len).ok_or_else(|| corrupt("truncated: it ends within the header"))?;
        let mut text = vec![0; text_len as usize];
        stream.read_exact(&mut text).map_err(read_error)?;

        let header = Self::parse(&text, len).ok_or_else(|| {
            corrupt(format!("malformed header: {}", text[..text.len().min(200)].trim_ascii().escape_ascii()))
        })?;
        if let Some(dtype) = carrier(&header.dtype) {
            check_size(&header.shape, dtype, data_len)?;
        }
        Ok(header)
    }

    fn parse(text: &[u8], len: u64) -> Option<Self> {
        let Literal::Dict(fields) = literal::parse(text)? else { return None };
        let field = |name: &str| {
            let field = fields.iter().find(|(key, _)| matches!(key, Literal::Text(key) if *key == name.as_bytes()));
            field.map(|(_, value)| value)
        };
        let (dtype, endian) = match field("descr")? {
            Literal::Text(descr) => parse_descr(str::from_utf8(descr).ok()?)?,
            Literal::Sequence(_) => (Err("record".into()), Endian::NATIVE),
            _ => return None,
        };
        let fortran_order = match field("fortran_order")? {
            Literal::Word(b"True") => true,
            Literal::Word(b"False") => false,
            _ => return None,
        };
        let Literal::Sequence(sizes) = field("shape")? else { return None };
        let size = |size: &Literal| match size {
            // Python 2 wrote long integers as `3L`.
            Literal::Word(word) => str::from_utf8(word).ok()?.trim_end_matches('L').parse().ok(),
            _ => None,
        };
        Some(Self { shape: sizes.iter().map(size).collect::<Option<_>>()?, dtype, endian, fortran_order, len })
    }

    /// Writes the version 1.0 header of a little-endian, row-major tensor.
    pub fn write(out: &mut dyn Write, tensor: &Tensor) -> Result<()> {
        let Some((code, dtype)) = DTYPES.iter().find(|row| row.1 == tensor.dtype()) else {
            return Err(error!(InvalidArgument, "NumPy has no {}; cast to f32, or write safetensors", tensor.dtype()));
        };
        check_rank(tensor)?;
        let order = if dtype.size() == 1 { '|' } else { '<' };
        let sizes: Vec<_> = tensor.shape().iter().map(usize::to_string).collect();
        let shape = sizes.join(", ") + if sizes.len() == 1 { "," } else { "" };
        let text = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
        let prelude = NPY_MAGIC.len() + 4;
        let text_len = (prelude + text.len() + 1).next_multiple_of(ALIGNMENT) - prelude;
        out.write_all(&[NPY_MAGIC, &[1, 0], &(text_len as u16).to_le_bytes()].concat())?;
        Ok(writeln!(out, "{text:0$}", text_len - 1)?)
    }
}

/// Parses a dtype such as `<f4`: byte order, kind, size. Libraries add kinds, which are listed as they are written.
pub(in crate::io) fn parse_descr(descr: &str) -> Option<(StoredType, Endian)> {
    let (endian, code) = match descr.split_at_checked(1)? {
        ("<", code) => (Endian::Little, code),
        (">", code) => (Endian::Big, code),
        ("|" | "=", code) => (Endian::NATIVE, code),
        _ => (Endian::NATIVE, descr),
    };
    if let Some((_, dtype)) = DTYPES.iter().find(|row| row.0 == code) {
        return Some((Ok(*dtype), endian));
    }
    let (kind, size) = code.split_at_checked(1).filter(|(kind, _)| kind.bytes().all(|it| it.is_ascii_alphabetic()))?;
    let bits = size.parse::<u8>().ok().map(|bytes| u32::from(bytes) * 8);
    let name = match (kind, bits) {
        ("i", Some(bits @ (8 | 16))) => format!("int{bits}"),
        ("u", Some(bits @ (16 | 32 | 64))) => format!("uint{bits}"),
        ("c", Some(bits @ (192 | 256))) => format!("complex{bits}"),
        ("f", Some(8)) => "float8".into(),
        ("f", Some(96 | 128)) => "longdouble".into(),
        ("U" | "S", _) => "string".into(),
        ("O", _) => "object".into(),
        ("V", _) => "void".into(),
        ("M", _) => "datetime64".into(),
        ("m", _) => "timedelta64".into(),
        _ => format!("{UNKNOWN} {descr}"),
    };
    Some((Err(name), endian))
}
