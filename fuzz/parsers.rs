//! Cuts its input into the files that `FILES` names, and reads all of the first. See `fuzz/run`.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use gradtape::data::read_idx;
use gradtape::function::Function;
use gradtape::io::fs::{self, FileSystem, MemoryFileSystem};
use gradtape::io::{Metadata, TensorFile, write_safetensors};
use gradtape::{Code, DType, Tensor};

const SEPARATOR: &[u8] = b"@@@@";

static FILES: LazyLock<String> = LazyLock::new(|| std::env::var("FILES").expect("FILES names the files"));

static MEMORY: LazyLock<MemoryFileSystem> = LazyLock::new(|| {
    let memory = MemoryFileSystem::new();
    fs::register("fuzz", memory.clone()).unwrap();
    memory
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rest = input;
    for name in FILES.split(' ') {
        let len = rest.windows(SEPARATOR.len()).position(|window| window == SEPARATOR).unwrap_or(rest.len());
        MEMORY.create(Path::new(name)).unwrap().write_all(&rest[..len]).unwrap();
        rest = rest.get(len + SEPARATOR.len()..).unwrap_or_default();
    }
    match FILES.split(' ').next().unwrap() {
        "graph.json" => load_function(fs::read("fuzz://graph.json").unwrap()),
        "x.idx" => assert!(read_idx("fuzz://x.idx").err().is_none_or(|error| error.code() != Code::Internal)),
        first => read_tensors(first),
    }
});

/// The graph is wrapped here, since a checksum would stop nearly every input before the parser.
fn load_function(graph: Vec<u8>) {
    let tensors = [("graph", Tensor::from(graph)), ("0", Tensor::new([[1.0, 2.0], [3.0, 4.0]])), ("1", Tensor::new(1))];
    write_safetensors("fuzz://function", tensors, &Metadata::from([("gradtape.function".into(), "1".into())])).unwrap();
    match Function::load("fuzz://function") {
        Ok(function) => assert!(!function.to_string().is_empty()),
        Err(error) => assert!(matches!(error.code(), Code::DataLoss | Code::NotFound), "{error}"),
    }
}

fn read_tensors(first: &str) {
    match TensorFile::open(format!("fuzz://{first}")) {
        Ok(file) => {
            for entry in file.widen_integers(true).entries() {
                match entry.read() {
                    Ok(tensor) => assert_eq!((tensor.shape(), Some(tensor.dtype())), (entry.shape(), entry.dtype())),
                    Err(error) if error.code() == Code::OutOfRange => assert_eq!(entry.dtype(), Some(DType::I64)),
                    Err(error) if entry.dtype().is_some() => assert_eq!(error.code(), Code::DataLoss, "{error}"),
                    Err(error) => assert_eq!(error.code(), Code::Unimplemented, "{error}"),
                }
            }
        }
        Err(error) => {
            // A note of the latest checkpoint may name one that is not there.
            let dangling = first == "checkpoint" && error.code() == Code::NotFound;
            assert!(dangling || matches!(error.code(), Code::DataLoss | Code::Unimplemented), "{error}");
        }
    }
}
