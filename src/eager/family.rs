//! Defines a file's ops together with their list, so that none can be left out of the catalog.

/// The statics as they are written, and `OPS`, which lists them. Call it with parentheses, within which rustfmt works.
macro_rules! define_ops {
    ($($(#[$doc:meta])* $visibility:vis static $OP:ident: $type:ty = $definition:expr;)+) => {
        pub(crate) static OPS: &[&$crate::Op] = &[$(&$OP),+];

        $($(#[$doc])* $visibility static $OP: $type = $crate::Op::built_in($definition);)+
    };
}

pub(crate) use define_ops;
