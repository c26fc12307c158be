//! From the path that a user gives to the file that it means, and that file's format.

use super::fs::{Location, Source};
use super::{corrupt, numpy, safetensors, tensorflow, torch, zip};
use crate::error::error;
use crate::{Code, Error, Result};

pub(super) enum Format {
    Safetensors,
    ShardIndex,
    Npy,
    /// NumPy's or PyTorch's.
    Zip,
    TorchStream,
    TensorFlow,
}

const EXTENSIONS: [(&str, Format); 5] = [
    (".safetensors", Format::Safetensors),
    (".json", Format::ShardIndex),
    (".npy", Format::Npy),
    (".npz", Format::Zip),
    (".index", Format::TensorFlow),
];

/// What a folder is searched for, in turn. A published model often comes in several formats, or with its optimizer.
const FOLDER_SUFFIXES: [&[&str]; 3] = [
    &[safetensors::INDEX_SUFFIX, ".safetensors", ".index", ".npz", ".npy"],
    &["pytorch_model.bin", "pytorch_model.bin.index.json"],
    &[".pt", ".pth", ".ckpt"],
];

/// Files that are often taken for tensors that we can read: how they start, and what to do.
const LOOKALIKES: [(&[u8], &str); 3] = [
    (b"version https://git-lfs", "this is a Git LFS pointer; fetch the file itself with `git lfs pull`"),
    (b"\x89HDF", "this is an HDF5 file; save the model with `tf.train.Checkpoint` or `model.export`"),
    (b"././@PaxHeader", "if this is a file from before PyTorch 0.2, load it there and save it again"),
];

/// Opens the file that `path` stands for: itself, the index of a checkpoint or of shards, or the tensors in a folder.
pub(super) fn resolve(path: &Location) -> Result<Source> {
    let meant = || match path.list() {
        // Some file systems list a file as an empty folder.
        Ok(names) if !names.is_empty() || path.open().is_err() => in_folder(path, &names),
        _ => Ok(tensorflow::index_beside(path)?.unwrap_or_else(|| path.clone())),
    };
    let as_prefix = |error| Source::open(&path.with_suffix(".index")).map_err(|_| error);
    let as_sharded = |error: Error| match error.code() {
        Code::NotFound => {
            let indexes = [safetensors::index_of(path), path.with_suffix(".index.json")];
            indexes.iter().find_map(|index| Source::open(index).ok()).ok_or(error)
        }
        _ => Err(error),
    };
    meant().and_then(|file| Source::open(&file)).or_else(as_prefix).or_else(as_sharded)
}

fn in_folder(folder: &Location, names: &[String]) -> Result<Location> {
    if let Some(index) = tensorflow::index_in_folder(folder, names)? {
        return Ok(index);
    }
    // macOS leaves a hidden `._NAME` beside each file that it copies to another system.
    let visible = || names.iter().filter(|name| !name.starts_with('.'));
    let has_index = visible().any(|name| name.ends_with(safetensors::INDEX_SUFFIX));
    let is_shard = |name: &str| has_index && name.contains("-of-") && name.ends_with(".safetensors");
    let ending_in = |suffixes: &[&str]| -> Vec<_> {
        visible().filter(|name| suffixes.iter().any(|suffix| name.ends_with(suffix)) && !is_shard(name)).collect()
    };
    match FOLDER_SUFFIXES.into_iter().map(ending_in).find(|found| !found.is_empty()).unwrap_or_default()[..] {
        [name] => Ok(folder.child(name)),
        [] => Err(folder.blame(error!(
            NotFound,
            "the folder has no file that ends in one of {:?}",
            FOLDER_SUFFIXES.concat()
        ))),
        ref several => Err(folder.blame(error!(InvalidArgument, "name one of the folder's files: {several:?}"))),
    }
}

/// Goes by the contents. The name only decides whose reader gets to explain a damaged file.
pub(super) fn format_of(source: &Source) -> Result<Format> {
    let head = source.read_vec(0, source.len().min(32))?;
    let name = source.location().file_name();
    if head.is_empty() {
        Err(corrupt("the file is empty"))
    } else if head.starts_with(numpy::NPY_MAGIC) {
        Ok(Format::Npy)
    } else if zip::MAGICS.iter().any(|magic| head.starts_with(magic)) {
        Ok(Format::Zip)
    } else if torch::is_stream(&head) {
        Ok(Format::TorchStream)
    } else if head.get(4..9) == Some(b"\0\0\0\0{") {
        Ok(Format::Safetensors)
    } else if tensorflow::is_table(source)? {
        Ok(Format::TensorFlow)
    } else if let Some((_, advice)) = LOOKALIKES.iter().find(|(start, _)| head.starts_with(start)) {
        Err(corrupt(*advice))
    } else {
        let by_name = EXTENSIONS.into_iter().find(|(extension, _)| name.ends_with(extension));
        let unknown =
            || corrupt("not safetensors, .npy, .npz, or a file of PyTorch or TensorFlow, or its start is damaged");
        by_name.map(|(_, format)| format).ok_or_else(unknown)
    }
}
