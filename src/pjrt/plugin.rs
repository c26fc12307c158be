//! Loading a plug-in's library.

use std::ffi::c_void;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use libloading::Library;

use super::abi::{self, with};
use super::api::Api;
use super::locate::{self, Known, VARIABLE};
use crate::device::lock;
use crate::error::{Error, Result, error};

/// A library that speaks PJRT's C API. It is loaded and initialised once, and stays for the rest of the process.
///
/// Loading a library runs its code, so load only those that you trust.
#[derive(Clone)]
pub struct Plugin {
    pub(super) api: Api,
    path: PathBuf,
}

static LOADED: Mutex<Vec<Plugin>> = Mutex::new(Vec::new());

impl Plugin {
    /// The plug-in at a path.
    ///
    /// # Errors
    /// `NotFound` if there is no such file, `InvalidArgument` if it is no plug-in, and `FailedPrecondition` if it
    /// needs a library that is missing or speaks a version of the API that we do not.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::open(path).map_err(|error| error.context(format_args!("loading the PJRT plug-in {}", path.display())))
    }

    /// The plug-in called `xla_cpu`, `cuda`, `rocm` or `tpu`, from among the packages of `python3`. A path in
    /// `GRADTAPE_PJRT_PLUGIN` comes first, unless its file name is that of another of these.
    ///
    /// # Errors
    /// `NotFound`, with what to install, and those of [`load`](Self::load).
    pub fn named(name: &str) -> Result<Self> {
        Self::load(locate::library(name)?)
    }

    /// The plug-in whose path or [name](Self::named) is in `GRADTAPE_PJRT_PLUGIN`, or `xla_cpu` if that is not set.
    ///
    /// # Errors
    /// Those of [`load`](Self::load) and [`named`](Self::named).
    pub fn from_env() -> Result<Self> {
        let Some(value) = locate::chosen() else { return Self::named("xla_cpu") };
        match value.to_str().and_then(Known::named) {
            Some(known) => Self::named(known.name),
            None => Self::load(value),
        }
    }

    /// The library's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The major and minor version of the API that it speaks.
    pub fn api_version(&self) -> (i32, i32) {
        self.api.version()
    }

    /// Its `PJRT_Api`.
    pub fn as_raw(&self) -> *const c_void {
        self.api.as_raw().cast()
    }

    fn open(path: &Path) -> Result<Self> {
        let package = Known::at(path).map_or("xla-cpu-pjrt", |known| known.package);
        let cure = format!("`pip install {package}` installs one, and {VARIABLE} can give its library's path");
        let with_cure = |error: Error| Error::new(error.code(), format!("{error}; {cure}"));
        // A bare file name would be looked for among the system's libraries.
        let path = std::path::absolute(path)?;
        if !path.metadata().map_err(|error| with_cure(error.into()))?.is_file() {
            return Err(with_cure(error!(InvalidArgument, "it is not a file")));
        }
        let mut loaded = lock(&LOADED);
        // SAFETY: the library is the user's choice, and the symbol has this type in every plug-in.
        let table = unsafe {
            let library = Library::new(&path).map_err(|why| with_cure(error!(FailedPrecondition, "{why}")))?;
            // Its threads and thread-locals outlive any client, so it is never unloaded.
            let library: &Library = Box::leak(Box::new(library));
            let get = library.get::<unsafe extern "C" fn() -> *const abi::Api>(b"GetPjrtApi\0");
            get.map_err(|_| with_cure(error!(InvalidArgument, "the library has no `GetPjrtApi`")))?()
        };
        if let Some(plugin) = loaded.iter().find(|plugin| plugin.api.as_raw() == table) {
            return Ok(plugin.clone());
        }
        // SAFETY: that is where the table came from, and initialising takes no arguments.
        let api = unsafe {
            let api = Api::new(table)?;
            api.call(with!(Plugin_Initialize {}))?;
            api
        };
        loaded.push(Self { api, path: path.clone() });
        Ok(Self { api, path })
    }

    /// What a failure to make a client most likely lacks.
    pub(super) fn needs(&self) -> Option<String> {
        let known = Known::at(&self.path).filter(|known| known.name != "xla_cpu")?;
        Some(format!(
            "{} needs its hardware, a driver, and the libraries of `pip install {}`",
            known.name, known.package
        ))
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plugin").field("path", &self.path).field("api_version", &self.api_version()).finish()
    }
}
