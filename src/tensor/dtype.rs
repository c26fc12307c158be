//! Element types.

use std::fmt;

use half::{bf16, f16};
use num_complex::Complex;

use crate::error::{Result, ensure};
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
    /// Complex number of 64 bits in all: a [`Complex<f32>`].
    C64,
    /// Complex number of 128 bits in all: a [`Complex<f64>`].
    C128,
}

/// What a dtype's elements are. Code that treats kinds differently matches on this, so that a new kind must be heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NumberKind {
    Float,
    Integer,
    Bool,
    Complex,
}

// A lone real element is kept in a u64, as is each register of a fused loop.
const _: () = {
    let mut index = 0;
    while index < DType::ALL.len() {
        assert!(DType::ALL[index].part().size() <= size_of::<u64>());
        index += 1;
    }
};

impl DType {
    pub(crate) const ALL: [Self; 10] = [
        Self::F32,
        Self::F64,
        Self::F16,
        Self::BF16,
        Self::I32,
        Self::I64,
        Self::U8,
        Self::Bool,
        Self::C64,
        Self::C128,
    ];

    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::Bool => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 | Self::C64 => 8,
            Self::C128 => 16,
        }
    }

    pub(crate) const fn kind(self) -> NumberKind {
        match self {
            Self::F32 | Self::F64 | Self::F16 | Self::BF16 => NumberKind::Float,
            Self::I32 | Self::I64 | Self::U8 => NumberKind::Integer,
            Self::Bool => NumberKind::Bool,
            Self::C64 | Self::C128 => NumberKind::Complex,
        }
    }

    /// Whether tensors of it have derivatives.
    pub(crate) const fn is_differentiable(self) -> bool {
        match self.kind() {
            NumberKind::Float | NumberKind::Complex => true,
            NumberKind::Integer | NumberKind::Bool => false,
        }
    }

    /// Whether each element is its own conjugate.
    pub(crate) const fn is_real(self) -> bool {
        !self.is_complex()
    }

    /// Whether this is c64 or c128.
    #[inline]
    pub const fn is_complex(self) -> bool {
        matches!(self.kind(), NumberKind::Complex)
    }

    /// The dtype of a complex number's parts. A real dtype is its own.
    pub(crate) const fn part(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            _ => self,
        }
    }

    /// How many real numbers make one element.
    pub(crate) const fn part_count(self) -> usize {
        1 + self.is_complex() as usize
    }

    /// f64, or c128 for complex numbers.
    pub(crate) const fn widest(self) -> Self {
        if self.is_complex() { Self::C128 } else { Self::F64 }
    }

    /// Whether this is one of the four real float types. Only they and the complex ones have gradients.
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

    /// The complex dtype that has such parts, or itself if it is complex.
    pub(crate) fn complex(self) -> Result<Self> {
        ensure!(matches!(self.part(), Self::F32 | Self::F64), "no complex dtype has parts of {self}: `cast` first");
        Ok(if self.part() == Self::F32 { Self::C64 } else { Self::C128 })
    }

    /// Why an op does not take it, with advice for a real dtype.
    #[cold]
    pub(crate) fn refusal(self, advice: &str) -> String {
        let advice = if self.is_complex() { "take `real`, `imag` or `abs` first" } else { advice };
        format!("it is not defined for {self}: {advice}")
    }

    /// Refuses to drop imaginary parts.
    pub(crate) fn check_conversion(self, to: Self) -> Result<()> {
        ensure!(self.is_real() || to.is_complex(), "{to} cannot hold {self}: take `real`, `imag` or `abs` first");
        Ok(())
    }

    /// The gap between 1 and the next float.
    pub(crate) fn epsilon(self) -> f64 {
        match self.part() {
            Self::F16 => half::f16::EPSILON.into(),
            Self::BF16 => half::bf16::EPSILON.into(),
            Self::F32 => f32::EPSILON.into(),
            _ => f64::EPSILON,
        }
    }

    /// The largest finite number that arithmetic on this float dtype can reach.
    pub(crate) const fn largest(self) -> f64 {
        if matches!(self.part(), Self::F64) { f64::MAX } else { f32::MAX as f64 }
    }

    /// The dtype in which arithmetic on this one is carried out.
    pub(crate) const fn widened(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            Self::F32 | Self::F64 | Self::I32 | Self::I64 | Self::U8 | Self::Bool | Self::C64 | Self::C128 => self,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["f32", "f64", "f16", "bf16", "i32", "i64", "u8", "bool", "c64", "c128"][*self as usize])
    }
}

/// A Rust type that tensors can hold: an [`Element`], a [`Complex<f32>`] or a [`Complex<f64>`].
pub trait AnyElement: Convert + bytemuck::NoUninit + PartialEq + fmt::Debug + Default + Send + Sync {
    /// The dtype of a tensor of this type.
    const TYPE: DType;
}

/// A Rust type that tensors can hold, and that has an order: one for each [`DType`] that is not complex.
pub trait Element: AnyElement + PartialOrd {
    /// The dtype of a tensor of this type.
    const DTYPE: DType;
}

/// Conversions by the rules of Rust's `as`. It also seals [`AnyElement`].
pub trait Convert: Copy {
    #[doc(hidden)]
    fn from_float(value: f64) -> Self;
    #[doc(hidden)]
    fn from_integer(value: i64) -> Self;
    #[doc(hidden)]
    fn convert<T: Convert>(self) -> T;
    #[doc(hidden)]
    fn from_complex(value: Complex<f64>) -> Self {
        Self::from_float(value.re)
    }
}

macro_rules! elements {
    ($($type:ty, $dtype:ident, $from_float:expr, $from_integer:expr, $via:ident;)+) => {$(
        impl AnyElement for $type {
            const TYPE: DType = DType::$dtype;
        }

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

macro_rules! complex_elements {
    ($($part:ty, $dtype:ident;)+) => {$(
        impl AnyElement for Complex<$part> {
            const TYPE: DType = DType::$dtype;
        }

        impl Convert for Complex<$part> {
            #[inline(always)]
            fn from_float(value: f64) -> Self {
                Self::new(value as $part, 0.0)
            }

            #[inline(always)]
            fn from_integer(value: i64) -> Self {
                Self::new(value as $part, 0.0)
            }

            #[inline(always)]
            fn convert<T: Convert>(self) -> T {
                T::from_complex(Complex::new(self.re.into(), self.im.into()))
            }

            #[inline(always)]
            fn from_complex(value: Complex<f64>) -> Self {
                Self::new(value.re as $part, value.im as $part)
            }
        }
    )+};
}

complex_elements! {
    f32, C64;
    f64, C128;
}

/// Evaluates the body with `$T` as the Rust type of a dtype. That must be real, unless `any` comes before `$T`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::tensor::with_element!(
            $dtype, $T, $body, F32 f32, F64 f64, F16 half::f16, BF16 half::bf16, I32 i32, I64 i64, U8 u8, Bool bool;
            $crate::DType::C64 | $crate::DType::C128 => unreachable!("complex numbers were to be refused")
        )
    };
    ($dtype:expr, any $T:ident => $body:expr) => {
        $crate::tensor::with_element!(
            $dtype, $T, $body, F32 f32, F64 f64, F16 half::f16, BF16 half::bf16, I32 i32, I64 i64, U8 u8, Bool bool,
            C64 num_complex::Complex<f32>, C128 num_complex::Complex<f64>;
        )
    };
    ($dtype:expr, $T:ident, $body:expr, $($name:ident $type:ty),+; $($others:tt)*) => {
        match $dtype {
            $($crate::DType::$name => {
                type $T = $type;
                $body
            })+
            $($others)*
        }
    };
}

pub(crate) use with_element;
