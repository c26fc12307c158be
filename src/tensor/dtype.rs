//! Element types.

use std::fmt;

use half::{bf16, f16};

use crate::kernels::halves::{Half, rounded_to_odd};

/// The type of a tensor's elements. Ops never convert between dtypes by themselves: see [`cast`](crate::Tensor::cast).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// 64-bit float.
    F64,
    /// IEEE 16-bit float. Ops compute on it in f32.
    F16,
    /// 16-bit float with the range of f32. Ops compute on it in f32.
    BF16,
    /// 32-bit signed integer. Arithmetic wraps.
    I32,
    /// 64-bit signed integer. Arithmetic wraps.
    I64,
    /// Byte. Arithmetic wraps.
    U8,
    /// Truth value, stored as one byte.
    Bool,
}

/// What a dtype's elements are. Code that treats kinds differently matches on this, so that a new kind must be heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NumberKind {
    Float,
    Integer,
    Bool,
}

// A lone element is kept in a u64, as is each register of a fused loop.
const _: () = {
    let mut index = 0;
    while index < DType::ALL.len() {
        assert!(DType::ALL[index].size() <= size_of::<u64>());
        index += 1;
    }
};

impl DType {
    pub(crate) const ALL: [Self; 8] =
        [Self::F32, Self::F64, Self::F16, Self::BF16, Self::I32, Self::I64, Self::U8, Self::Bool];

    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::Bool => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    pub(crate) const fn kind(self) -> NumberKind {
        match self {
            Self::F32 | Self::F64 | Self::F16 | Self::BF16 => NumberKind::Float,
            Self::I32 | Self::I64 | Self::U8 => NumberKind::Integer,
            Self::Bool => NumberKind::Bool,
        }
    }

    /// Whether tensors of it have derivatives.
    pub(crate) const fn is_differentiable(self) -> bool {
        match self.kind() {
            NumberKind::Float => true,
            NumberKind::Integer | NumberKind::Bool => false,
        }
    }

    /// Whether each element is its own conjugate.
    pub(crate) const fn is_real(self) -> bool {
        match self.kind() {
            NumberKind::Float | NumberKind::Integer | NumberKind::Bool => true,
        }
    }

    /// Whether this is one of the four float types, which alone have gradients.
    pub const fn is_float(self) -> bool {
        matches!(self.kind(), NumberKind::Float)
    }

    /// Whether this is i32, i64 or u8.
    pub const fn is_integer(self) -> bool {
        matches!(self.kind(), NumberKind::Integer)
    }

    #[inline]
    pub(crate) const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Its encoding, if it is a half float.
    #[inline]
    pub(crate) const fn half(self) -> Option<Half> {
        match self {
            Self::F16 => Some(Half::F16),
            Self::BF16 => Some(Half::BF16),
            _ => None,
        }
    }

    /// The largest finite number that arithmetic on this float dtype can reach.
    pub(crate) const fn largest(self) -> f64 {
        if matches!(self, Self::F64) { f64::MAX } else { f32::MAX as f64 }
    }

    /// The dtype in which arithmetic on this one is carried out.
    pub(crate) const fn widened(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            Self::F32 | Self::F64 | Self::I32 | Self::I64 | Self::U8 | Self::Bool => self,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["f32", "f64", "f16", "bf16", "i32", "i64", "u8", "bool"][*self as usize])
    }
}

/// A Rust type that tensors can hold: one for each [`DType`].
pub trait Element: Convert + bytemuck::NoUninit + PartialOrd + fmt::Debug + Default + Send + Sync {
    /// The dtype of a tensor of this type.
    const DTYPE: DType;
}

/// Conversions by the rules of Rust's `as`. It also seals [`Element`].
pub trait Convert: Copy {
    #[doc(hidden)]
    fn from_float(value: f64) -> Self;
    #[doc(hidden)]
    fn from_integer(value: i64) -> Self;
    #[doc(hidden)]
    fn convert<T: Convert>(self) -> T;
}

macro_rules! elements {
    ($($type:ty, $dtype:ident, $from_float:expr, $from_integer:expr, $via:ident;)+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl Convert for $type {
            #[inline(always)]
            fn from_float(value: f64) -> Self {
                $from_float(value)
            }

            #[inline(always)]
            fn from_integer(value: i64) -> Self {
                $from_integer(value)
            }

            #[inline(always)]
            fn convert<T: Convert>(self) -> T {
                T::$via(self.into())
            }
        }
    )+};
}

fn nearest_f16(value: f64) -> f16 {
    f16::from_bits(Half::F16.narrow(rounded_to_odd(value)))
}

fn nearest_bf16(value: f64) -> bf16 {
    bf16::from_bits(Half::BF16.narrow(rounded_to_odd(value)))
}

elements! {
    f32,  F32,  |x| x as f32,   |n| n as f32,                 from_float;
    f64,  F64,  |x| x,          |n| n as f64,                 from_float;
    f16,  F16,  nearest_f16,    |n| nearest_f16(n as f64),    from_float;
    bf16, BF16, nearest_bf16,   |n| nearest_bf16(n as f64),   from_float;
    i32,  I32,  |x| x as i32,   |n| n as i32,                 from_integer;
    i64,  I64,  |x| x as i64,   |n| n,                        from_integer;
    u8,   U8,   |x| x as u8,    |n| n as u8,                  from_integer;
    bool, Bool, |x| x != 0.0,   |n| n != 0,                   from_integer;
}

/// Evaluates the body with `$T` as the Rust type of a dtype.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::tensor::with_element!(
            $dtype, $T, $body, F32 f32, F64 f64, F16 half::f16, BF16 half::bf16, I32 i32, I64 i64, U8 u8, Bool bool
        )
    };
    ($dtype:expr, $T:ident, $body:expr, $($name:ident $type:ty),+) => {
        match $dtype {
            $($crate::DType::$name => {
                type $T = $type;
                $body
            })+
        }
    };
}

pub(crate) use with_element;
