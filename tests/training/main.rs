//! The training library: layers, optimizers, data, the loop and checkpoints.

mod autocast;
mod checkpoints;
mod csv;
mod data;
mod files;
mod generating;
mod halves;
mod job;
mod killed;
mod layers;
mod lazy_rows;
mod memory;
#[path = "../io/mock.rs"]
mod mock;
mod models;
mod optim;
mod ranges;
mod resuming;
mod trainer;

use gradtape::prelude::*;

/// Every variable's name and value.
fn values(module: &dyn Module) -> Vec<(String, Tensor)> {
    module.named_variables().into_iter().map(|(name, variable)| (name, variable.read())).collect()
}

/// Writes a file, and returns its path.
fn put<'a>(path: &'a str, bytes: &[u8]) -> &'a str {
    gradtape::io::fs::write_atomic(path, |file| Ok(file.write_all(bytes)?)).unwrap();
    path
}

#[track_caller]
fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "expected all of {parts:?} in: {message}");
}

#[track_caller]
fn panic_message<T>(body: impl FnOnce() -> T) -> String {
    let Err(panic) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)) else { panic!("it did not panic") };
    panic.downcast_ref::<String>().cloned().unwrap_or_else(|| panic.downcast_ref::<&str>().unwrap().to_string())
}
