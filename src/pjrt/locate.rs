//! Where pip puts the plug-ins that have a name.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::error::{Result, error};

/// The variable that holds a plug-in's path.
pub(super) const VARIABLE: &str = "GRADTAPE_PJRT_PLUGIN";

pub(super) struct Known {
    /// Also the type of its devices.
    pub(super) name: &'static str,
    /// What pip must install for it to run.
    pub(super) package: &'static str,
    /// Within a folder of packages, the best first. All have one file name.
    libraries: &'static [&'static str],
}

const KNOWN: [Known; 4] = [
    Known { name: "xla_cpu", package: "xla-cpu-pjrt", libraries: &["xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"] },
    Known {
        name: "cuda",
        package: "'jax[cuda13]'",
        libraries: &["jax_plugins/xla_cuda13/xla_cuda_plugin.so", "jax_plugins/xla_cuda12/xla_cuda_plugin.so"],
    },
    Known { name: "rocm", package: "jax-rocm7-pjrt", libraries: &["jax_plugins/xla_rocm7/xla_rocm_plugin.so"] },
    Known { name: "tpu", package: "libtpu", libraries: &["libtpu/libtpu.so"] },
];

impl Known {
    pub(super) fn named(name: &str) -> Option<&'static Self> {
        KNOWN.iter().find(|known| known.name.eq_ignore_ascii_case(name))
    }

    /// The one that a library is, going by its file name.
    pub(super) fn at(path: &Path) -> Option<&'static Self> {
        KNOWN.iter().find(|known| Path::new(known.libraries[0]).file_name() == path.file_name())
    }
}

/// The value of [`VARIABLE`], unless it is empty.
pub(super) fn chosen() -> Option<PathBuf> {
    env::var_os(VARIABLE).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The library for a name: the one in [`VARIABLE`], unless that is plainly another's, or else pip's.
pub(super) fn library(name: &str) -> Result<PathBuf> {
    let could_be = |path: &PathBuf| {
        let is_a_name = path.to_str().and_then(Known::named).is_some();
        !is_a_name && Known::at(path).is_none_or(|known| known.name.eq_ignore_ascii_case(name))
    };
    if let Some(path) = chosen().filter(could_be) {
        return Ok(path);
    }
    let Some(known) = Known::named(name) else {
        let names = KNOWN.map(|known| known.name).join(", ");
        return Err(error!(NotFound, "no PJRT plug-in is called {name:?}: use one of {names}, or set {VARIABLE}"));
    };
    let folders = package_folders();
    let mut paths = folders.iter().flat_map(|folder| known.libraries.iter().map(|library| folder.join(library)));
    paths.find(|path| path.is_file()).ok_or_else(|| {
        let cure = format!("run `pip install {}`, or set {VARIABLE} to its library's path", known.package);
        error!(NotFound, "the PJRT plug-in {} is not among the packages of `python3`: {cure}", known.name)
    })
}

/// Where `python3` imports from, which follows `PYTHONPATH` and an active virtual environment.
fn package_folders() -> Vec<PathBuf> {
    let script = "import sys; print(*sys.path, sep='\\n')";
    let Ok(output) = Command::new("python3").args(["-c", script]).stdin(Stdio::null()).output() else {
        return Vec::new();
    };
    // An empty entry is the current folder, from which no library should be loaded unasked.
    String::from_utf8_lossy(&output.stdout).lines().filter(|line| !line.is_empty()).map(PathBuf::from).collect()
}
