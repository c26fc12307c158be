//! What a device makes of a program, and what it is given to run one.

use std::any::Any;

use super::buffers::{AnyBuffer, erased, typed};
use crate::error::Result;

/// A [`Program`](super::Program) that a device whose buffers are `B`s has [compiled](super::CustomDevice::compile).
///
/// It may be run from several threads at once, and is dropped before its device.
pub trait Executable<B>: Send + Sync {
    /// Returns a buffer for each of the program's outputs. The work need only have been started.
    ///
    /// # Errors
    /// Such as `ResourceExhausted`. Every argument must then be intact, donated or not: variables keep them as their
    /// values. A device that cannot promise this should make no use of donations.
    fn run(&self, call: &ProgramCall<B>) -> Result<Vec<B>>;
}

/// The arguments of one run of an [`Executable`].
pub struct ProgramCall<'a, B> {
    pub(super) arguments: &'a [&'a B],
    /// Those past its end are not.
    pub(super) donated: &'a [bool],
}

impl<'a, B> ProgramCall<'a, B> {
    /// A buffer for each of the program's parameters. One that is not donated may be there twice.
    pub fn arguments(&self) -> &'a [&'a B] {
        self.arguments
    }

    /// Whether an argument will be dropped unread if the run succeeds, so that an output may take its memory. Only the
    /// parameters in [`donations`](super::Program::donations) ever are, and only when nothing else holds the buffer.
    pub fn is_donated(&self, argument: usize) -> bool {
        self.donated.get(argument) == Some(&true)
    }
}

/// An [`Executable`] for any type of buffer.
pub(super) trait AnyExecutable: Send + Sync {
    fn run(&self, arguments: &[&dyn Any], donated: &[bool]) -> Result<Vec<AnyBuffer>>;
}

impl<B: Send + Sync + 'static> AnyExecutable for Box<dyn Executable<B>> {
    fn run(&self, arguments: &[&dyn Any], donated: &[bool]) -> Result<Vec<AnyBuffer>> {
        let arguments = arguments.iter().map(|&buffer| typed(buffer)).collect::<Result<Vec<_>>>()?;
        Executable::run(&**self, &ProgramCall { arguments: &arguments, donated }).map(erased)
    }
}
