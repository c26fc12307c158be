//! What a register program can compute in one instruction. The interpreter and the folding of constants share it.

use crate::kernels::loops::Loop;
use crate::kernels::math;

/// What a register holds. Every integer is widened to an i64, and a bool is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    F64,
    F32,
    Integer,
}

/// How a number lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    F64,
    F32,
    I64,
    I32,
    U8,
}

impl Format {
    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::F64 => Kind::F64,
            Self::F32 => Kind::F32,
            Self::I64 | Self::I32 | Self::U8 => Kind::Integer,
        }
    }

    /// # Safety
    /// There must be such a number at the address.
    #[inline(always)]
    pub(crate) unsafe fn load(self, address: *const u8) -> u64 {
        // SAFETY: the caller's.
        unsafe {
            match self {
                Self::F64 | Self::I64 => address.cast::<u64>().read(),
                Self::F32 => address.cast::<u32>().read().into(),
                Self::I32 => i64::from(address.cast::<i32>().read()) as u64,
                Self::U8 => address.read().into(),
            }
        }
    }

    /// # Safety
    /// There must be room for such a number at the address.
    #[inline(always)]
    pub(super) unsafe fn store(self, address: *mut u8, bits: u64) {
        // SAFETY: the caller's.
        unsafe {
            match self {
                Self::F64 | Self::I64 => address.cast::<u64>().write(bits),
                Self::F32 | Self::I32 => address.cast::<u32>().write(bits as u32),
                Self::U8 => address.write(bits as u8),
            }
        }
    }
}

/// A number as the bits of a register.
trait Word {
    const KIND: Kind;
    fn of(bits: u64) -> Self;
    fn bits(self) -> u64;
}

macro_rules! words {
    ($($type:ty: $kind:ident, $of:expr, $bits:expr;)+) => {$(
        impl Word for $type {
            const KIND: Kind = Kind::$kind;

            #[inline(always)]
            fn of(bits: u64) -> Self {
                $of(bits)
            }

            #[inline(always)]
            fn bits(self) -> u64 {
                $bits(self)
            }
        }
    )+};
}

words! {
    f64: F64, f64::from_bits, f64::to_bits;
    f32: F32, |bits| f32::from_bits(bits as u32), |x: f32| u64::from(x.to_bits());
    i64: Integer, u64::cast_signed, i64::cast_unsigned;
    bool: Integer, |bits| bits != 0, u64::from;
}

macro_rules! operations {
    ($($name:ident($($input:ident $at:literal: $type:ty),+) -> $result:ty = $formula:expr;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Operation {
            $($name),+
        }

        impl Operation {
            pub(super) fn arity(self) -> usize {
                match self {
                    $(Self::$name => [$($at),+].len()),+
                }
            }

            /// That of its result. `Copy` and `Select` pass on any bits, and have the kind of their last input.
            pub(super) fn kind(self) -> Kind {
                match self {
                    $(Self::$name => <$result>::KIND),+
                }
            }

            #[inline(always)]
            pub(super) fn evaluate(self, input: impl Fn(usize) -> u64) -> u64 {
                match self {
                    $(Self::$name => {
                        $(let $input = <$type>::of(input($at));)+
                        <$result>::bits($formula)
                    })+
                }
            }

            /// Calls `step` with this operation until it gives false. Each operation has a copy of that loop, in which
            /// it is known, so a run of them needs no jump through a table.
            #[inline(always)]
            pub(super) fn repeat(self, mut step: impl FnMut(Self) -> bool) {
                match self {
                    $(Self::$name => while step(Self::$name) {})+
                }
            }
        }
    };
}

operations! {
    Copy(x 0: i64) -> i64 = x;
    Select(condition 0: bool, x 1: i64, y 2: i64) -> i64 = if condition { x } else { y };

    AddF64(x 0: f64, y 1: f64) -> f64 = x + y;
    SubF64(x 0: f64, y 1: f64) -> f64 = x - y;
    MulF64(x 0: f64, y 1: f64) -> f64 = x * y;
    DivF64(x 0: f64, y 1: f64) -> f64 = x / y;
    NegF64(x 0: f64) -> f64 = -x;
    AbsF64(x 0: f64) -> f64 = x.abs();
    SqrtF64(x 0: f64) -> f64 = x.sqrt();
    EqualF64(x 0: f64, y 1: f64) -> bool = x == y;
    NotEqualF64(x 0: f64, y 1: f64) -> bool = x != y;
    LessF64(x 0: f64, y 1: f64) -> bool = x < y;
    LessEqualF64(x 0: f64, y 1: f64) -> bool = x <= y;
    ExpF64(x 0: f64) -> f64 = exp(x);
    LogF64(x 0: f64) -> f64 = log(x);
    SinF64(x 0: f64) -> f64 = sin(x);
    CosF64(x 0: f64) -> f64 = cos(x);

    AddF32(x 0: f32, y 1: f32) -> f32 = x + y;
    SubF32(x 0: f32, y 1: f32) -> f32 = x - y;
    MulF32(x 0: f32, y 1: f32) -> f32 = x * y;
    DivF32(x 0: f32, y 1: f32) -> f32 = x / y;
    NegF32(x 0: f32) -> f32 = -x;
    AbsF32(x 0: f32) -> f32 = x.abs();
    SqrtF32(x 0: f32) -> f32 = x.sqrt();
    EqualF32(x 0: f32, y 1: f32) -> bool = x == y;
    NotEqualF32(x 0: f32, y 1: f32) -> bool = x != y;
    LessF32(x 0: f32, y 1: f32) -> bool = x < y;
    LessEqualF32(x 0: f32, y 1: f32) -> bool = x <= y;

    Add(x 0: i64, y 1: i64) -> i64 = x.wrapping_add(y);
    Sub(x 0: i64, y 1: i64) -> i64 = x.wrapping_sub(y);
    Mul(x 0: i64, y 1: i64) -> i64 = x.wrapping_mul(y);
    MulAdd(x 0: i64, y 1: i64, z 2: i64) -> i64 = x.wrapping_mul(y).wrapping_add(z);
    And(x 0: i64, y 1: i64) -> i64 = x & y;
    Or(x 0: i64, y 1: i64) -> i64 = x | y;
    ShiftRight(x 0: i64, by 1: i64) -> i64 = (x as u64).wrapping_shr(by as u32) as i64;
    Equal(x 0: i64, y 1: i64) -> bool = x == y;
    NotEqual(x 0: i64, y 1: i64) -> bool = x != y;
    Less(x 0: i64, y 1: i64) -> bool = x < y;
    LessEqual(x 0: i64, y 1: i64) -> bool = x <= y;

    WrapToI32(x 0: i64) -> i64 = i64::from(x as i32);
    IntegerToF64(x 0: i64) -> f64 = x as f64;
    F32ToF64(x 0: f32) -> f64 = f64::from(x);
    F64ToF32(x 0: f64) -> f32 = x as f32;
}

macro_rules! callable_from_native_code {
    ($($name:ident = $function:path),+) => {$(
        #[inline(never)]
        pub(super) extern "C" fn $name(x: f64) -> f64 {
            $function(x)
        }
    )+};
}

callable_from_native_code!(exp = math::exp, log = math::ln, sin = math::sin, cos = math::cos);

/// Runs an op's own loop on one element, so that it gives the bits that its kernel does. A narrow number is the first
/// bytes of its register, which holds on little-endian machines only.
///
/// # Safety
/// The loop must take `arity` inputs, of the types that these hold, and no type may be wider than a register.
#[allow(improper_ctypes_definitions, reason = "native code only passes the loop through")]
pub(super) unsafe extern "C" fn apply(body: Loop, arity: usize, mut x: u64, mut y: u64, mut z: u64) -> u64 {
    let mut result = 0;
    let pointers = [&mut result, &mut x, &mut y, &mut z].map(|word| std::ptr::from_mut(word).cast());
    // SAFETY: the caller's.
    unsafe { body(&pointers[..=arity], 1) };
    result
}
