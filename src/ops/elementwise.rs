//! Defines a family of elementwise ops from a table of formulas.

/// Each row is `STATIC "TypeName" method(arguments) kind: formula, ...;`, with `_` for an op that has no method.
/// After `=>` come any calls of the op's builder.
/// The table also defines the family's `OPS`. In a formula, `T` is the element type. The kinds are:
///
/// | kind | dtypes | loop |
/// |---|---|---|
/// | `cheap`, `costly` | floats | vectorised; a costly one is shared among threads sooner |
/// | `slow` | floats | one element at a time, for formulas that call a library |
/// | `integers`, `words`, `bools` | i32, i64 and u8; i64 alone; bool, seen as u8 | plain |
/// | `complex`, `complex_simd`, `parts` | c64 and c128; the same; f32 and f64 | plain; vectorised; plain |
macro_rules! elementwise {
    ($($(#[$doc:meta])* $OP:ident $name:literal $method:tt $args:tt $(-> $result:ident)?
        $($kind:ident: $formula:expr),+ $(=> $(.$rule:ident $given:tt)+)?;)+
    ) => {
        pub(crate) static OPS: &[&$crate::Op] = &[$(&$OP),+];

        $(pub(crate) static $OP: $crate::Op = {
            let signature = elementwise!(@signature $($result)?);
            let mut it = $crate::eager::pointwise::Pointwise { loops: [None; $crate::DType::ALL.len()], signature, cost: 1 };
            elementwise!(@kinds it $args [$($result)?] $($kind $formula),+);
            $crate::Op::pointwise($name, elementwise!(@count $args), it).built_in()$($(.$rule $given)+)?
        };)+

        impl $crate::Tensor {
            $(elementwise!(@method $(#[$doc])* $OP $method $args);)+
        }
    };

    (@signature) => { $crate::eager::pointwise::Signature::Same };
    (@signature bool) => { $crate::eager::pointwise::Signature::Predicate };
    (@signature part) => { $crate::eager::pointwise::Signature::Part };
    (@signature whole) => { $crate::eager::pointwise::Signature::Whole };
    (@count ($($x:ident),+)) => { [$(stringify!($x)),+].len() };

    (@kinds $it:ident $args:tt $result:tt $($kind:ident $formula:expr),+) => {
        $(elementwise!(@kind $kind $it $args $result $formula);)+
    };
    (@kind cheap $($rest:tt)+) => { elementwise!(@loops vector_loop 1 [F32 f32, F64 f64] $($rest)+) };
    (@kind costly $($rest:tt)+) => { elementwise!(@loops vector_loop 4 [F32 f32, F64 f64] $($rest)+) };
    (@kind slow $($rest:tt)+) => { elementwise!(@loops scalar_loop 32 [F32 f32, F64 f64] $($rest)+) };
    (@kind integers $($rest:tt)+) => { elementwise!(@loops scalar_loop 1 [I32 i32, I64 i64, U8 u8] $($rest)+) };
    (@kind words $($rest:tt)+) => { elementwise!(@loops scalar_loop 1 [I64 i64] $($rest)+) };
    (@kind bools $($rest:tt)+) => { elementwise!(@loops scalar_loop 1 [Bool u8] $($rest)+) };
    (@kind parts $($rest:tt)+) => { elementwise!(@loops scalar_loop 1 [F32 f32, F64 f64] $($rest)+) };
    (@kind complex $($rest:tt)+) => { elementwise!(@complex scalar_loop $($rest)+) };
    (@kind complex_simd $($rest:tt)+) => { elementwise!(@complex vector_loop $($rest)+) };
    (@complex $maker:ident $($rest:tt)+) => {
        elementwise!(@loops $maker 1 [C64 $crate::Complex<f32>, C128 $crate::Complex<f64>] $($rest)+)
    };

    (@loops $maker:ident $cost:literal [$($dtype:ident $type:ty),+] $it:ident $args:tt $result:tt $formula:expr) => {{
        if $cost > $it.cost {
            $it.cost = $cost;
        }
        $($it.loops[$crate::DType::$dtype as usize] = Some({
            type T = $type;
            elementwise!(@loop $maker $args $result $formula)
        });)+
    }};
    (@loop $maker:ident ($($x:ident),+) [] $formula:expr) => {
        $crate::kernels::loops::$maker!(|$($x: T),+| -> T { $formula })
    };
    (@loop $maker:ident ($($x:ident),+) [bool] $formula:expr) => {
        $crate::kernels::loops::$maker!(|$($x: T),+| -> u8 { u8::from($formula) })
    };
    (@loop $maker:ident ($x:ident) [part] $formula:expr) => {
        $crate::kernels::loops::$maker!(|$x: T| -> <T as num_complex::ComplexFloat>::Real { $formula })
    };
    (@loop $maker:ident ($($x:ident),+) [whole] $formula:expr) => {
        $crate::kernels::loops::$maker!(|$($x: T),+| -> $crate::Complex<T> { $formula })
    };

    (@method $(#[$doc:meta])* $OP:ident _ $args:tt) => {};
    (@method $(#[$doc:meta])* $OP:ident $method:ident ($x:ident $(, $other:ident)*)) => {
        $(#[$doc])*
        #[track_caller]
        #[inline]
        pub fn $method(&self $(, $other: impl $crate::Operand)*) -> $crate::Tensor {
            let scalars = [None $(, $other.beside_halves(self.dtype()))*];
            $crate::ops::operand::run_with_scalars(&$OP, [self.into() $(, $other.into_input(self.dtype()))*], scalars)
        }
    };
}

pub(super) use elementwise;

/// Lets one formula serve signed and unsigned integers.
#[inline(always)]
pub(super) fn wide(x: impl Into<i64>) -> i64 {
    x.into()
}
