//! The macro that implements `Module`.

/// Implements [`Module`](crate::Module) for a struct, from the names of its fields. Those that hold no variables go
/// under `skip`.
///
/// ```
/// use gradtape::prelude::*;
///
/// struct Dense {
///     weight: Variable,
///     bias: Option<Variable>,
///     gain: f64,
/// }
/// module!(Dense { weight, bias } skip { gain });
///
/// struct Stack<Layer> {
///     layers: Vec<Layer>,
/// }
/// module!(Stack<Layer> { layers });
///
/// let dense = Dense { weight: Variable::new(Tensor::new(1.0)), bias: None, gain: 2.0 };
/// assert_eq!(Stack { layers: vec![dense] }.named_variables()[0].0, "layers.0.weight");
/// ```
///
/// Generics are written as after `impl`, and a `where` clause may follow. Without one, a type parameter with no bound is
/// taken to be [`State`](crate::State). The fields of a tuple struct are named by number.
///
/// ```
/// use std::collections::BTreeMap;
/// use std::sync::Arc;
///
/// use gradtape::prelude::*;
///
/// struct Pair(Variable, Variable);
/// module!(Pair { 0, 1 });
///
/// struct Heads<M: Module + Clone, F: Fn(&Tensor) -> Tensor, const N: usize> {
///     trunk: Arc<[M; N]>,
///     by_task: BTreeMap<String, (M, Pair)>,
///     activation: F,
/// }
/// module!(Heads<M: Module + Clone, F: Fn(&Tensor) -> Tensor, const N: usize> { trunk, by_task } skip { activation });
/// ```
///
/// Every field must be named, so a new one cannot go untrained and unsaved. Here the compiler says that `bias` is
/// missing:
///
/// ```compile_fail,E0063
/// use gradtape::prelude::*;
///
/// struct Dense {
///     weight: Variable,
///     bias: Variable,
/// }
/// module!(Dense { weight });
/// ```
#[macro_export]
macro_rules! module {
    ($type:ident { $($fields:tt)* } $($rest:tt)*) => {
        $crate::__module!(@clause $type [] [[] []] { $($fields)* } $($rest)*);
    };
    ($type:ident < $($rest:tt)+) => {
        $crate::__module!(@parameter $type [] [[] []] $($rest)+);
    };
}

/// Takes generics apart into their declarations, their names and the names with no bound, one token at a time.
#[doc(hidden)]
#[macro_export]
macro_rules! __module {
    (@parameter $type:ident $declared:tt $names:tt > $($rest:tt)+) => {
        $crate::__module!(@clause $type $declared $names $($rest)+);
    };
    (@parameter $type:ident $declared:tt $names:tt , $($rest:tt)+) => {
        $crate::__module!(@parameter $type $declared $names $($rest)+);
    };
    (@parameter $type:ident [$($declared:tt)*] [[$($names:tt)*] $bare:tt] const $name:ident $($rest:tt)+) => {
        $crate::__module!(@bounds $type [$($declared)* const $name] [[$($names)* $name,] $bare] [] $($rest)+);
    };
    (@parameter $type:ident [$($declared:tt)*] [[$($names:tt)*] $bare:tt] $name:lifetime $($rest:tt)+) => {
        $crate::__module!(@bounds $type [$($declared)* $name] [[$($names)* $name,] $bare] [] $($rest)+);
    };
    (@parameter $type:ident [$($declared:tt)*] [[$($names:tt)*] $bare:tt] $name:ident : $($rest:tt)+) => {
        $crate::__module!(@bounds $type [$($declared)* $name:] [[$($names)* $name,] $bare] [] $($rest)+);
    };
    (@parameter $type:ident [$($declared:tt)*] [[$($names:tt)*] [$($bare:tt)*]] $name:ident $($rest:tt)+) => {
        $crate::__module!(@parameter $type [$($declared)* $name,] [[$($names)* $name,] [$($bare)* $name]] $($rest)+);
    };

    // The last brackets hold a token for each `<` that is open within the bounds.
    (@bounds $type:ident [$($declared:tt)*] $names:tt [] , $($rest:tt)+) => {
        $crate::__module!(@parameter $type [$($declared)*,] $names $($rest)+);
    };
    (@bounds $type:ident $declared:tt $names:tt [] > $($rest:tt)+) => {
        $crate::__module!(@clause $type $declared $names $($rest)+);
    };
    (@bounds $type:ident [$($declared:tt)*] $names:tt [$($open:tt)*] < $($rest:tt)+) => {
        $crate::__module!(@bounds $type [$($declared)* <] $names [$($open)* #] $($rest)+);
    };
    (@bounds $type:ident [$($declared:tt)*] $names:tt [# $($open:tt)*] > $($rest:tt)+) => {
        $crate::__module!(@bounds $type [$($declared)* >] $names [$($open)*] $($rest)+);
    };
    (@bounds $type:ident $declared:tt $names:tt $open:tt >> $($rest:tt)+) => {
        $crate::__module!(@bounds $type $declared $names $open > > $($rest)+);
    };
    (@bounds $type:ident [$($declared:tt)*] $names:tt $open:tt $next:tt $($rest:tt)+) => {
        $crate::__module!(@bounds $type [$($declared)* $next] $names $open $($rest)+);
    };

    (@clause $type:ident $declared:tt [$names:tt $bare:tt] where $($rest:tt)+) => {
        $crate::__module!(@where $type $declared $names [] $($rest)+);
    };
    (@clause $type:ident $declared:tt [$names:tt [$($bare:tt)*]] $($rest:tt)+) => {
        $crate::__module!(@implement $type $declared $names [$($bare: $crate::State,)*] $($rest)+);
    };
    (@where $type:ident $declared:tt $names:tt $clause:tt { $($fields:tt)* } $($rest:tt)*) => {
        $crate::__module!(@implement $type $declared $names $clause { $($fields)* } $($rest)*);
    };
    (@where $type:ident $declared:tt $names:tt [$($clause:tt)*] $next:tt $($rest:tt)+) => {
        $crate::__module!(@where $type $declared $names [$($clause)* $next] $($rest)+);
    };

    (
        @implement $type:ident [$($declared:tt)*] [$($names:tt)*] [$($clause:tt)*]
        { $($field:tt),* $(,)? } $(skip { $($skipped:tt),* $(,)? })?
    ) => {
        #[allow(unused_variables, unreachable_code, clippy::diverging_sub_expression, clippy::init_numbered_fields)]
        impl<$($declared)*> $crate::Module for $type<$($names)*> where $($clause)* {
            fn visit(&self, prefix: &str, visitor: &mut dyn FnMut(&str, &$crate::Variable)) {
                // Never run. Unlike a pattern, it makes the compiler name a field that was forgotten.
                let _ = || Self { $($field: ::core::unreachable!(),)* $($($skipped: ::core::unreachable!(),)*)? };
                $($crate::State::visit_as(&self.$field, prefix, stringify!($field), visitor);)*
            }

            fn visit_mut(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut $crate::Variable)) {
                $($crate::State::visit_mut_as(&mut self.$field, prefix, stringify!($field), visitor);)*
            }
        }
    };
}
