//! The back end on real plug-ins, which `.ci/pjrt` installs. `docs/accelerators.md` has the commands.
//!
//! The tests run on the plug-in in `GRADTAPE_PJRT_PLUGIN`, or else on XLA's for the CPU.

mod buffers;
mod cache;
mod cases;
mod clients;
mod h100;
mod header;
mod numerics;
mod programs;
mod training;
mod workloads;

// What the conformance test of the CPU is made of. This one does not use every way of running a case.
#[path = "../conformance/arguments.rs"]
mod arguments;
#[path = "../conformance/bindings/mod.rs"]
mod bindings;
#[path = "../conformance/case.rs"]
mod case;
#[allow(dead_code)]
#[path = "../conformance/derivatives.rs"]
mod derivatives;
#[allow(dead_code)]
#[path = "../conformance/ways.rs"]
mod ways;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use gradtape::device::Device;
use gradtape::pjrt::{Client, Options, Plugin};

/// Why a case fails.
type Outcome<T = ()> = Result<T, String>;

fn plugin() -> Plugin {
    Plugin::from_env().unwrap_or_else(|error| panic!("{error}"))
}

fn is_cuda() -> bool {
    plugin().path().ends_with("xla_cuda_plugin.so")
}

/// For a client that no other test shares, so that its counts are this test's.
fn options(device_type: &str) -> Options {
    let mut options = Options::new().device_type(device_type);
    if env::var_os("GRADTAPE_PJRT_CACHE").is_none() {
        options = options.cache(Path::new(env!("CARGO_TARGET_TMPDIR")).join("pjrt/cache"));
    }
    // The first client would take most of the card for itself.
    if is_cuda() { options.set("preallocate", false) } else { options }
}

/// A client that ends with its last use, and its first device.
fn start(options: &Options) -> (Client, Device) {
    let client = Client::new(&plugin(), options).unwrap();
    Client::reset(client.device_type()).unwrap();
    let device = client.devices()[0].clone();
    (client, device)
}

fn empty_folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pjrt").join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// Runs the body of the calling test in a process of its own, with these variables set.
fn alone(variables: &[(&str, &str)], body: impl FnOnce()) {
    const IS_CHILD: &str = "GRADTAPE_TEST_ALONE";
    if env::var_os(IS_CHILD).is_some() {
        return body();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    let output = child.env(IS_CHILD, "1").envs(variables.iter().copied()).output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains(" 1 passed"), "{out}{errors}");
}
