//! Calls that some mounts, such as SMB, FAT and those through FUSE, do not offer. A save goes on without them.

use std::io::{self, ErrorKind};

use super::WritableFile;
use super::retry::retry;

/// `ENOTSUP` and its like, for which not every version of Rust has a kind.
const UNSUPPORTED: &[i32] = if cfg!(windows) {
    &[1, 50]
} else if cfg!(target_vendor = "apple") {
    &[45, 102]
} else if cfg!(target_os = "linux") {
    &[95]
} else {
    &[]
};

/// Makes a file durable, where that can be asked for. A failure to write is still an error.
pub(in crate::io) fn sync(file: &mut dyn WritableFile) -> io::Result<()> {
    if_offered(retry(|| file.sync()))
}

fn if_offered(outcome: io::Result<()>) -> io::Result<()> {
    let Err(error) = &outcome else { return outcome };
    let is_refusal = matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput);
    if is_refusal || error.raw_os_error().is_some_and(|code| UNSUPPORTED.contains(&code)) { Ok(()) } else { outcome }
}

/// The same for a call that only touches a file's mode or its folder, which a mount may also forbid.
pub(super) fn if_allowed(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        outcome => if_offered(outcome),
    }
}
