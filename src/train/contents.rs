//! What a checkpoint says of itself, in the metadata of its file.

use std::collections::BTreeMap;

use serde_json::json;

use super::base::Base;
use super::roundings::Roundings;
use crate::io::{Metadata, TensorFile};
use crate::{Code, Error, Result};

const VERSION: &str = "2";
/// It had neither checksums of the metadata nor a base.
const FIRST_VERSION: &str = "1";

const VERSION_KEY: &str = "gradtape.checkpoint.version";
const PARTS_KEY: &str = "gradtape.checkpoint.parts";
const BASE_KEY: &str = "gradtape.checkpoint.base";
const ROUNDINGS_KEY: &str = "gradtape.checkpoint.roundings";
const CHECKSUMS_KEY: &str = "gradtape.checkpoint.checksums";
/// Hugging Face's transformers refuses a file whose metadata does not name the framework of its layouts.
const FORMAT: (&str, &str) = ("format", "pt");

/// One for each key, so that a tool may add keys of its own.
type Checksums = BTreeMap<String, u32>;

#[derive(Default)]
pub(super) struct Contents {
    /// The names of the parts beside the model.
    pub(super) parts: Vec<String>,
    /// The variables that were left out.
    pub(super) base: Base,
    pub(super) roundings: Roundings,
    pub(super) notes: Metadata,
}

impl Contents {
    pub(super) fn into_metadata(self) -> Metadata {
        let mut own = Metadata::new();
        own.insert(VERSION_KEY.into(), VERSION.into());
        own.insert(PARTS_KEY.into(), json!(self.parts).to_string());
        own.insert(BASE_KEY.into(), json!(self.base.0).to_string());
        if !self.roundings.is_empty() {
            own.insert(ROUNDINGS_KEY.into(), json!(self.roundings).to_string());
        }
        let mut notes = self.notes;
        notes.retain(|key, _| !own.contains_key(key) && key != CHECKSUMS_KEY && key != ROUNDINGS_KEY);
        if !notes.contains_key(FORMAT.0) {
            own.insert(FORMAT.0.into(), FORMAT.1.into());
        }
        let checksums = |metadata: &Metadata| -> Checksums {
            metadata.iter().map(|(key, value)| (key.clone(), checksum(value))).collect()
        };
        own.insert(CHECKSUMS_KEY.into(), json!([checksums(&own), checksums(&notes)]).to_string());
        notes.append(&mut own);
        notes
    }

    /// Plain weights have no parts and no base, and all their metadata is notes.
    pub(super) fn of(file: &TensorFile) -> Result<Self> {
        let corrupt = |what: &str| Error::new(Code::DataLoss, format!("its metadata is corrupt, at {what:?}"));
        let metadata = file.metadata();
        let checksums = metadata.get(CHECKSUMS_KEY).map(|text| serde_json::from_str::<[Checksums; 2]>(text));
        let checksums = checksums.transpose().map_err(|_| corrupt(CHECKSUMS_KEY))?;
        for (key, stored) in checksums.iter().flatten().flatten() {
            if metadata.get(key).is_none_or(|value| checksum(value) != *stored) {
                return Err(corrupt(key));
            }
        }

        let mut notes = metadata.clone();
        match notes.remove(VERSION_KEY).as_deref() {
            Some(VERSION) if checksums.is_none() => return Err(corrupt(CHECKSUMS_KEY)),
            None | Some(FIRST_VERSION | VERSION) => {}
            Some(version) => {
                let known = format!("this gradtape reads version {FIRST_VERSION} and version {VERSION}");
                let message = format!("it is a checkpoint of version {version:?}, and {known}");
                return Err(Error::new(Code::Unimplemented, message));
            }
        }
        let parts = notes.remove(PARTS_KEY).unwrap_or("[]".into());
        let parts = serde_json::from_str(&parts).map_err(|_| corrupt(PARTS_KEY))?;
        let base = notes.remove(BASE_KEY).unwrap_or("{}".into());
        let base = Base(serde_json::from_str(&base).map_err(|_| corrupt(BASE_KEY))?);
        let roundings = notes.remove(ROUNDINGS_KEY).unwrap_or("{}".into());
        let roundings = serde_json::from_str(&roundings).map_err(|_| corrupt(ROUNDINGS_KEY))?;
        if let Some([own, _]) = checksums {
            notes.retain(|key, _| !own.contains_key(key) && key != CHECKSUMS_KEY);
        }
        Ok(Self { parts, base, roundings, notes })
    }
}

pub(super) fn is_checkpoint(file: &TensorFile) -> bool {
    file.metadata().contains_key(VERSION_KEY)
}

fn checksum(text: &str) -> u32 {
    crc32c::crc32c(text.as_bytes())
}
