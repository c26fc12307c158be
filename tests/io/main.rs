//! File formats, file systems and DLPack. `.ci/interop` adds the tests that need the real programs.
#![cfg(feature = "io")]

mod complex;
mod damage;
mod dlpack;
mod file_systems;
mod foreign_files;
#[cfg(feature = "train")]
mod keras;
mod load;
mod mock;
mod mounts;
#[cfg(feature = "train")]
mod onnx;
mod tensorboard;
mod torch;
mod writing;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::{Path, PathBuf};

use gradtape::io::{TensorFile, fs};
use gradtape::{Code, DType, Result, Tensor};

const DTYPES: [DType; 8] =
    [DType::F32, DType::F64, DType::F16, DType::BF16, DType::I32, DType::I64, DType::U8, DType::Bool];

/// A file made by `tests/interop/make_fixtures.py`. `.ci/interop` points the tests at fresh ones.
fn fixture(name: &str) -> PathBuf {
    let kept = || Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/interop");
    std::env::var_os("INTEROP_FIXTURES").map_or_else(kept, PathBuf::from).join(name)
}

/// An empty folder on the local disk.
fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("io").join(name);
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

fn put(path: impl AsRef<Path>, bytes: &[u8]) {
    fs::write_atomic(path, |file| Ok(file.write_all(bytes)?)).unwrap();
}

fn copy_folder(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    for name in fs::list(&from).unwrap() {
        put(to.as_ref().join(&name), &fs::read(from.as_ref().join(&name)).unwrap());
    }
}

fn read_all(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    TensorFile::open(path)?.read_all()
}

/// The values that the fixtures hold.
fn ramp(shape: &[usize], dtype: DType) -> Tensor {
    let value = |i: usize| if dtype == DType::Bool { i.is_multiple_of(3) as i32 } else { ((i + 1) % 251) as i32 };
    Tensor::from_vec((0..shape.iter().product()).map(value).collect(), shape).unwrap().cast(dtype)
}

/// A tensor of each dtype, a scalar and an empty one.
fn samples() -> BTreeMap<String, Tensor> {
    let odd_shapes = [("scalar".into(), ramp(&[], DType::F32)), ("empty".into(), ramp(&[0, 3], DType::F32))];
    DTYPES.iter().map(|&dtype| (dtype.to_string(), ramp(&[2, 3], dtype))).chain(odd_shapes).collect()
}

fn numpy_samples() -> BTreeMap<String, Tensor> {
    samples().into_iter().filter(|(name, _)| name != "bf16").collect()
}

/// A safetensors file with any header.
fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, code: Code, fragments: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.code(), code, "{error}");
    for fragment in fragments {
        assert!(error.message().contains(fragment), "{fragment:?} is not in: {error}");
    }
}
