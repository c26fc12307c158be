//! Calls through a plug-in's table of functions, and its errors.

use std::ptr;

use super::abi::{self, Arguments, Function, Handle, with};
use crate::error::{Code, Error, Result, error};

/// The API's major version changes when it breaks callers.
const MAJOR_VERSION: i32 = 0;
/// Up to the last function that we call.
const SLOTS_NEEDED: usize = abi::Client_CreateUninitializedBuffer::SLOT + 1;

/// A plug-in's table, which lasts as long as the process.
#[derive(Clone, Copy)]
pub(super) struct Api(*const abi::Api);

// SAFETY: the table never changes, and PJRT's functions may be called from any thread.
unsafe impl Send for Api {}
// SAFETY: as above.
unsafe impl Sync for Api {}

impl Api {
    /// # Safety
    /// `table` is what a library that is never unloaded returned from `GetPjrtApi`.
    pub(super) unsafe fn new(table: *const abi::Api) -> Result<Self> {
        let too_old = |what: String| error!(FailedPrecondition, "{what}: install a newer plug-in");
        // SAFETY: every version of the table begins with its size.
        let size = if table.is_null() { 0 } else { unsafe { (*table).struct_size } };
        let Some(bytes) = size.checked_sub(size_of::<abi::Api>()) else {
            return Err(too_old(format!("its table of {size} bytes is too short to hold a version")));
        };
        let (api, slots) = (Self(table), bytes / size_of::<Function>());
        let (major, minor) = api.version();
        if major != MAJOR_VERSION {
            let ours = format!("gradtape speaks {MAJOR_VERSION}.x: install a plug-in that does");
            return Err(error!(FailedPrecondition, "it speaks version {major}.{minor} of the PJRT API, but {ours}"));
        }
        if slots < SLOTS_NEEDED {
            return Err(too_old(format!("its API {major}.{minor} has {slots} functions, of {SLOTS_NEEDED} needed")));
        }
        Ok(api)
    }

    pub(super) fn as_raw(self) -> *const abi::Api {
        self.0
    }

    pub(super) fn version(self) -> (i32, i32) {
        // SAFETY: `new` saw that the table holds a version.
        let version = unsafe { &(*self.0).pjrt_api_version };
        (version.major_version, version.minor_version)
    }

    fn function<A: Arguments>(self) -> Option<Function> {
        const { assert!(A::SLOT < SLOTS_NEEDED) };
        // SAFETY: the functions follow the version, and `new` saw that there are enough.
        unsafe { self.0.add(1).cast::<Option<Function>>().add(A::SLOT).read() }
    }

    /// Calls the function that takes these arguments, and gives them back with their results filled in.
    ///
    /// # Safety
    /// Every pointer among them must be what the header asks for, and every handle alive and of this plug-in.
    pub(super) unsafe fn call<A: Arguments>(self, mut arguments: A) -> Result<A> {
        let function = self.function::<A>().ok_or_else(|| error!(Unimplemented, "the plug-in has no {}", A::NAME))?;
        // SAFETY: the caller vouches for the arguments, and an error is ours to destroy.
        unsafe {
            let failure = function(ptr::from_mut(&mut arguments).cast());
            if failure.is_null() { Ok(arguments) } else { Err(self.take_error(failure)) }
        }
    }

    /// As [`call`](Self::call), for the two functions that return nothing.
    unsafe fn call_void<A: Arguments>(self, mut arguments: A) -> A {
        if let Some(function) = self.function::<A>() {
            // SAFETY: this is the type that the header gives them, and the caller vouches for the arguments.
            unsafe {
                let function = std::mem::transmute::<Function, unsafe extern "C" fn(Handle)>(function);
                function(ptr::from_mut(&mut arguments).cast());
            }
        }
        arguments
    }

    /// # Safety
    /// `error` is one of this plug-in's, and is not used again.
    #[cold]
    unsafe fn take_error(self, error: Handle) -> Error {
        use Code::*;
        /// By their numbers, from 1.
        #[rustfmt::skip]
        const CODES: [Code; 16] = [
            Cancelled, Unknown, InvalidArgument, DeadlineExceeded, NotFound, AlreadyExists, PermissionDenied,
            ResourceExhausted, FailedPrecondition, Aborted, OutOfRange, Unimplemented, Internal, Unavailable, DataLoss,
            Unauthenticated,
        ];
        // SAFETY: the message is copied before the error, which owns it, is destroyed.
        let (number, message) = unsafe {
            let number = self.call(with!(Error_GetCode { error })).map_or(0, |got| got.code);
            let got = self.call_void(with!(Error_Message { error }));
            let message = text(got.message, got.message_size);
            self.call_void(with!(Error_Destroy { error }));
            (number, message)
        };
        let code = CODES.get((number as usize).wrapping_sub(1)).copied().unwrap_or(Unknown);
        // XLA's CPU client passes a failed allocation on under another code.
        Error::new(if message.contains("Out of memory") { ResourceExhausted } else { code }, message)
    }
}

/// An array that the plug-in lends, which may be null if it is empty.
///
/// # Safety
/// As for [`std::slice::from_raw_parts`].
pub(super) unsafe fn lent<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for it.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

/// # Safety
/// As for [`lent`].
pub(super) unsafe fn text(start: *const u8, len: usize) -> String {
    // SAFETY: the caller vouches for it.
    String::from_utf8_lossy(unsafe { lent(start, len) }).into_owned()
}
