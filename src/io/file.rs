//! One reader for every format.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::detect::{Format, format_of, resolve};
use super::fs::{Location, Source};
use super::{Entry, corrupt, numpy, safetensors, tensorflow, torch, zip};
use crate::error::error;
use crate::{Code, Result, Tensor};

/// The text that a safetensors file holds beside its tensors, or the strings in a file of `torch.save`.
pub type Metadata = BTreeMap<String, String>;

/// Named tensors in safetensors (sharded or not), `.npy`, `.npz`, a file of `torch.save` or a TensorFlow checkpoint.
///
/// In a file of `torch.save`, nested dictionaries and lists give names such as `optimizer.state.0.exp_avg`, and numbers
/// are scalars. No code in it is run.
///
/// Opening reads only the headers; each tensor is read when it is asked for.
///
/// ```
/// use gradtape::io::{TensorFile, write_npz};
/// use gradtape::{DType, Tensor};
///
/// write_npz("mem://weights.npz", [("dense/kernel", Tensor::ones([3, 4], DType::F32))])?;
///
/// let file = TensorFile::open("mem://weights.npz")?;
/// assert_eq!(file.entries()[0].to_string(), "dense/kernel f32 [3, 4]");
/// assert_eq!(file.read("dense/kernel")?.to_vec::<f32>(), [1.0; 12]);
/// # Ok::<(), gradtape::Error>(())
/// ```
pub struct TensorFile {
    pub(super) location: Location,
    entries: Vec<Entry>,
    metadata: Metadata,
}

impl TensorFile {
    /// Opens a file, whose contents tell its format.
    ///
    /// `path` may also be the prefix of a TensorFlow checkpoint, or a folder: a SavedModel, a folder of checkpoints
    /// (the latest is taken), or any that holds just one set of tensors.
    ///
    /// # Errors
    /// [`Code::NotFound`] if there is nothing to open, and [`Code::DataLoss`] if a header is truncated or corrupt.
    /// [`Code::Unimplemented`] for a pickled class.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let source = Arc::new(resolve(&Location::new(path.as_ref())?)?);
        Self::list(&source).map_err(|error| source.location().blame(error))
    }

    fn list(source: &Arc<Source>) -> Result<Self> {
        let (mut entries, metadata) = match format_of(source)? {
            Format::ShardIndex => safetensors::list_shards(source, list_shard)?,
            format => list_one(source, format)?,
        };
        entries.sort_by(|a, b| a.name().cmp(b.name()));
        if let Some(pair) = entries.windows(2).find(|pair| pair[0].name() == pair[1].name()) {
            return Err(corrupt(format!("two tensors are named {:?}", pair[0].name())));
        }
        Ok(Self { location: source.location().clone(), entries, metadata })
    }

    /// Whether to read the integers that gradtape lacks in a wider dtype: int8, int16 and uint16 as i32, and uint32 and
    /// uint64 as i64. Values are kept exactly, and a uint64 that does not fit is [`Code::OutOfRange`].
    #[must_use]
    pub fn widen_integers(mut self, widen: bool) -> Self {
        self.entries.iter_mut().for_each(|entry| entry.widens = widen);
        self
    }

    /// Every tensor, sorted by name. The one array of `x.npy` is named `x`.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The tensor of this name, if there is one.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.binary_search_by(|entry| entry.name().cmp(name)).ok().map(|index| &self.entries[index])
    }

    /// The metadata of a safetensors file, or the strings in a file of `torch.save`. The other formats have none.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Reads one tensor.
    ///
    /// # Errors
    /// [`Code::NotFound`] if none has this name, and those of [`Entry::read`].
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let entry = self.entry(name).ok_or_else(|| {
            let similar: Vec<_> = self.entries.iter().map(Entry::name).filter(|n| n.contains(name)).take(5).collect();
            let hint = if similar.is_empty() { String::new() } else { format!("; similar names are {similar:?}") };
            self.location.blame(error!(NotFound, "no tensor is named {name:?}{hint}"))
        })?;
        entry.read()
    }

    /// Reads every tensor whose dtype gradtape has. [`entries`](Self::entries) lists the others too.
    ///
    /// # Errors
    /// [`Code::DataLoss`] if the data of one is damaged or gone.
    pub fn read_all(&self) -> Result<BTreeMap<String, Tensor>> {
        let readable = self.entries.iter().filter(|entry| entry.dtype().is_some());
        readable.map(|entry| Ok((entry.name().to_owned(), entry.read()?))).collect()
    }
}

fn list_shard(source: &Arc<Source>) -> Result<(Vec<Entry>, Metadata)> {
    list_one(source, format_of(source)?)
}

fn list_one(source: &Arc<Source>, format: Format) -> Result<(Vec<Entry>, Metadata)> {
    let plain = |entries| (entries, Metadata::new());
    match format {
        Format::Safetensors => safetensors::list(source),
        Format::ShardIndex => Err(corrupt("a shard cannot be an index itself")),
        Format::Npy => numpy::list_npy(source).map(|entry| plain(vec![entry])),
        Format::TensorFlow => tensorflow::list(source).map(plain),
        Format::TorchStream => torch::list_stream(source),
        Format::Zip => {
            let members = zip::list(source)?;
            match torch::folder_in(&members) {
                Some(folder) => torch::list_archive(source, &members, folder),
                None => numpy::list_npz(source.location(), &members).map(plain),
            }
        }
    }
}

impl std::fmt::Debug for TensorFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "TensorFile({}, {:?})", self.location, self.entries)
    }
}

/// Opens a shard. Its index says that it exists, so if it does not, data is lost.
pub(super) fn open_shard(shard: &Location) -> Result<Source> {
    Source::open(shard).map_err(|error| match error.code() {
        Code::NotFound => corrupt(format!("the shard {shard} is missing")),
        _ => error,
    })
}
