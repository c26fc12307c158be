//! How a client is made.

use std::env;
use std::path::PathBuf;

use super::abi::{NamedValue, Payload, with};
use crate::error::{Result, ensure};

/// Each has threads of its own.
const MOST_CPU_DEVICES: i64 = 1024;

/// The value of one of a plug-in's own options.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum OptionValue {
    /// Text.
    String(String),
    /// An integer.
    Int(i64),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A float.
    Float(f32),
    /// A flag.
    Bool(bool),
}

macro_rules! conversions {
    ($($type:ty => $variant:ident),+) => {$(
        impl From<$type> for OptionValue {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )+};
}

conversions!(&str => String, String => String, i32 => Int, i64 => Int, Vec<i64> => Ints, f32 => Float, bool => Bool);

/// Options for a [`Client`](super::Client): `Options::new().set("cpu_device_count", 2).tf32(true)`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) named: Vec<(String, OptionValue)>,
    pub(super) device_type: Option<String>,
    pub(super) tf32: bool,
    pub(super) cache: Option<PathBuf>,
}

impl Options {
    /// The plug-in's defaults, exact f32, and the cache where `GRADTAPE_PJRT_CACHE` says, or else in the user's folder
    /// for caches. An empty `GRADTAPE_PJRT_CACHE` turns the cache off.
    pub fn new() -> Self {
        let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let cache = match env::var_os("GRADTAPE_PJRT_CACHE") {
            Some(folder) => (!folder.is_empty()).then(|| folder.into()),
            None => caches.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|it| it.join("gradtape/pjrt")),
        };
        Self { named: Vec::new(), device_type: None, tf32: false, cache }
    }

    /// Sets one of the plug-in's own options, such as the CPU's `cpu_device_count` or CUDA's `memory_fraction`.
    pub fn set(mut self, name: &str, value: impl Into<OptionValue>) -> Self {
        self.named.retain(|(other, _)| other != name);
        self.named.push((name.to_owned(), value.into()));
        self
    }

    /// Gives the devices this type in place of the platform's, so that two clients of a plug-in can stand side by side.
    pub fn device_type(self, device_type: &str) -> Self {
        Self { device_type: Some(device_type.to_ascii_uppercase()), ..self }
    }

    /// Lets products and convolutions round f32 operands: to TF32's 10 bits on NVIDIA's cards, and to bf16 on a TPU.
    pub fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Keeps executables in this folder.
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// Keeps no executables on disk.
    pub fn no_cache(self) -> Self {
        Self { cache: None, ..self }
    }

    /// XLA's CPU plug-in does not check its one option, and ends the process over a wrong value.
    pub(super) fn check(&self) -> Result<()> {
        for (name, value) in self.named.iter().filter(|(name, _)| name == "cpu_device_count") {
            let is_sound = matches!(value, OptionValue::Int(1..=MOST_CPU_DEVICES));
            ensure!(is_sound, "`{name}` must be an integer from 1 to {MOST_CPU_DEVICES}, but is {value:?}");
        }
        Ok(())
    }

    /// The plug-in's own options, which point into `self`.
    pub(super) fn named_values(&self) -> Vec<NamedValue> {
        let convert = |(name, value): &(String, OptionValue)| {
            let (r#type, int64_value, value_size) = match value {
                OptionValue::String(text) => (0, Payload { string: text.as_ptr() }, text.len()),
                OptionValue::Int(int) => (1, Payload { int: *int }, 1),
                OptionValue::Ints(ints) => (2, Payload { ints: ints.as_ptr() }, ints.len()),
                OptionValue::Float(float) => (3, Payload { float: *float }, 1),
                OptionValue::Bool(bool) => (4, Payload { bool: *bool }, 1),
            };
            with!(NamedValue { name: name.as_ptr(), name_size: name.len(), r#type, int64_value, value_size })
        };
        self.named.iter().map(convert).collect()
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
