//! What the released version stored still opens whole, and gives what it gave then.
//!
//! The files in `tests/fixtures/released` were written by that version, through `make/run`. Never write them with a
//! later one.

mod checkpoints;
mod functions;
mod jobs;
mod outcome;
mod own_ops;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use gradtape::io::{TensorFile, fs};
use gradtape::prelude::*;

use outcome::Named;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/released").join(name)
}

/// Makes a file in memory, and gives its path.
fn put(name: &str, bytes: &[u8]) -> String {
    let path = format!("mem://{name}");
    fs::write_atomic(&path, |file| Ok(file.write_all(bytes)?)).unwrap();
    path
}

/// The tensors of a bundle, which are named `case/what`, by case.
fn bundle(name: &str) -> BTreeMap<String, Named> {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(std::fs::File::open(fixture(name)).unwrap()).read_to_end(&mut bytes).unwrap();
    let mut cases = BTreeMap::<_, Named>::new();
    for (key, tensor) in TensorFile::open(put(name, &bytes)).unwrap().read_all().unwrap() {
        let (case, what) = key.split_once('/').unwrap();
        cases.entry(case.to_owned()).or_default().insert(what.to_owned(), tensor);
    }
    cases
}

/// Those whose names start with the prefix, without it.
fn under(prefix: &str, tensors: &Named) -> Named {
    tensors
        .iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?.to_owned(), Tensor::clone(tensor))))
        .collect()
}
