//! Attributes: the arguments of an op that are not tensors.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::tensor::DType;

macro_rules! attribute_types {
    ($($(#[$doc:meta])* $name:ident($type:ty), $getter:ident -> $borrowed:ty, |$value:ident| $borrow:expr;)+) => {
        /// The value of an attribute.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Attr {
            $($(#[$doc])* $name($type),)+
            /// Any Rust value, such as a closure. It cannot be saved to a file.
            Object(Object),
        }

        /// The type of an attribute, as an op declares it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum AttrType {
            $($(#[$doc])* $name,)+
            /// Any Rust value.
            Object,
        }

        impl Attr {
            /// The type of this value.
            pub fn attr_type(&self) -> AttrType {
                match self {
                    $(Self::$name(_) => AttrType::$name,)+
                    Self::Object(_) => AttrType::Object,
                }
            }
        }

        $(impl From<$type> for Attr {
            fn from(value: $type) -> Self {
                Self::$name(value)
            }
        })+

        impl Attrs {
            $(
                #[doc = concat!("The value of a [`", stringify!($name), "`](AttrType::", stringify!($name), ") attribute.")]
                #[track_caller]
                pub fn $getter(&self, name: &str) -> $borrowed {
                    match self.get(name) {
                        Some(Attr::$name($value)) => $borrow,
                        _ => undeclared(name, AttrType::$name),
                    }
                }
            )+
        }
    };
}

attribute_types! {
    /// An integer.
    Int(i64), int -> i64, |value| *value;
    /// A float.
    Float(f64), float -> f64, |value| *value;
    /// A flag.
    Bool(bool), bool -> bool, |value| *value;
    /// Text.
    String(String), string -> &str, |value| value;
    /// A dtype.
    DType(DType), dtype -> DType, |value| *value;
    /// A shape.
    Shape(Vec<usize>), shape -> &[usize], |value| value;
    /// A list of integers.
    Ints(Vec<i64>), ints -> &[i64], |value| value;
    /// A list of floats.
    Floats(Vec<f64>), floats -> &[f64], |value| value;
    /// A list of flags.
    Bools(Vec<bool>), bools -> &[bool], |value| value;
    /// A list of texts.
    Strings(Vec<String>), strings -> &[String], |value| value;
    /// A list of dtypes.
    DTypes(Vec<DType>), dtypes -> &[DType], |value| value;
    /// A list of shapes.
    Shapes(Vec<Vec<usize>>), shapes -> &[Vec<usize>], |value| value;
}

#[track_caller]
fn undeclared(name: &str, wanted: AttrType) -> ! {
    panic!("there is no attribute `{name}` of type {wanted:?}: an op can read only those that it declares")
}

/// A shared Rust value, equal only to its clones.
#[derive(Clone, Debug)]
pub struct Object(Arc<dyn Any + Send + Sync>);

impl Object {
    /// The same for equal objects, and for no others.
    pub(crate) fn address(&self) -> *const () {
        Arc::as_ptr(&self.0).cast()
    }
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T: Any + Send + Sync> From<Arc<T>> for Attr {
    fn from(value: Arc<T>) -> Self {
        Self::Object(Object(value))
    }
}

impl From<i32> for Attr {
    fn from(value: i32) -> Self {
        Self::Int(value.into())
    }
}

impl From<isize> for Attr {
    fn from(value: isize) -> Self {
        Self::Int(value as i64)
    }
}

impl From<usize> for Attr {
    fn from(value: usize) -> Self {
        Self::Int(value.try_into().unwrap_or(i64::MAX))
    }
}

impl From<&str> for Attr {
    fn from(value: &str) -> Self {
        Self::String(value.to_owned())
    }
}

impl From<&[usize]> for Attr {
    fn from(shape: &[usize]) -> Self {
        Self::Shape(shape.to_vec())
    }
}

impl From<&[i64]> for Attr {
    fn from(values: &[i64]) -> Self {
        Self::Ints(values.to_vec())
    }
}

impl<const N: usize> From<[i64; N]> for Attr {
    fn from(values: [i64; N]) -> Self {
        Self::Ints(values.to_vec())
    }
}

/// Attributes by name: `Attrs::new().with("axis", 1).with("keep", true)`. Clones are cheap.
///
/// An op's attributes are checked against its declaration before it runs, so its inference, kernel and gradient can
/// use the typed getters, which panic for a name or type that was not declared.
#[derive(Clone, Default, PartialEq)]
pub struct Attrs(Option<Arc<[Named]>>);

type Named = (Cow<'static, str>, Attr);

impl Attrs {
    /// No attributes.
    pub const fn new() -> Self {
        Self(None)
    }

    pub(crate) fn of<const N: usize>(entries: [(&'static str, Attr); N]) -> Self {
        Self(Some(Arc::new(entries.map(|(name, value)| (name.into(), value)))))
    }

    /// Whether a clone of these attributes exists.
    pub(crate) fn is_shared(&self) -> bool {
        self.0.as_ref().is_some_and(|entries| Arc::strong_count(entries) > 1)
    }

    /// Equality in which floats count by their bits, since `==` takes 0 and -0 for the same, and NaN for unlike itself.
    pub(crate) fn is_identical(&self, other: &Self) -> bool {
        let identical = |(a, b): ((&str, &Attr), (&str, &Attr))| {
            a.0 == b.0
                && match (a.1, b.1) {
                    (Attr::Float(a), Attr::Float(b)) => a.to_bits() == b.to_bits(),
                    (Attr::Floats(a), Attr::Floats(b)) => {
                        a.iter().map(|a| a.to_bits()).eq(b.iter().map(|b| b.to_bits()))
                    }
                    (a, b) => a == b,
                }
        };
        self.iter().count() == other.iter().count() && self.iter().zip(other.iter()).all(identical)
    }

    /// Attributes that are [identical](Self::is_identical) hash alike.
    pub(crate) fn hash_into(&self, state: &mut impl Hasher) {
        for (_, attr) in self.iter() {
            match attr {
                Attr::Int(int) => int.hash(state),
                Attr::Ints(ints) => ints.hash(state),
                Attr::Shape(shape) => shape.hash(state),
                Attr::Bool(flag) => flag.hash(state),
                Attr::DType(dtype) => dtype.hash(state),
                Attr::String(text) => text.hash(state),
                Attr::Float(float) => float.to_bits().hash(state),
                Attr::Floats(floats) => floats.iter().for_each(|float| float.to_bits().hash(state)),
                _ => {}
            }
        }
    }

    pub(crate) fn has_objects(&self) -> bool {
        self.iter().any(|(_, attr)| matches!(attr, Attr::Object(_)))
    }

    /// These attributes with one added or replaced.
    pub fn with(self, name: impl Into<Cow<'static, str>>, value: impl Into<Attr>) -> Self {
        let (name, value) = (name.into(), value.into());
        let mut entries = self.0.as_deref().unwrap_or_default().to_vec();
        match entries.iter_mut().find(|entry| entry.0 == name) {
            Some(entry) => entry.1 = value,
            None => entries.push((name, value)),
        }
        Self(Some(entries.into()))
    }

    /// The attribute of this name, if there is one.
    pub fn get(&self, name: &str) -> Option<&Attr> {
        self.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    /// Each name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Attr)> {
        self.0.as_deref().unwrap_or_default().iter().map(|(name, value)| (&**name, value))
    }

    /// The value of an [`Object`](AttrType::Object) attribute, if it is a `T`.
    pub fn object<T: Any>(&self, name: &str) -> Option<&T> {
        match self.get(name)? {
            Attr::Object(object) => object.0.downcast_ref(),
            _ => None,
        }
    }
}

impl fmt::Debug for Attrs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// [`Attrs`] in one allocation: `attrs!(axis = 1, keep = true)`.
macro_rules! attrs {
    () => {
        $crate::Attrs::new()
    };
    ($($name:ident = $value:expr),+ $(,)?) => {
        $crate::Attrs::of([$((stringify!($name), $crate::Attr::from($value))),+])
    };
}

pub(crate) use attrs;
