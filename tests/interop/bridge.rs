//! A shared library through which the Python tests call gradtape. Tensors cross by DLPack.
//!
//! A tensor's handle is a box that the caller frees. On failure a function returns null or false, and
//! [`last_error`] says why.
#![allow(clippy::missing_safety_doc, reason = "all take valid handles, C strings and DLPack tensors")]

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;

use gradtape::data::{self, CsvOptions, Loader, TensorDataset};
use gradtape::io::{self, EventWriter, Metadata, TensorFile, dlpack};
use gradtape::nn::{BatchNorm, Linear};
use gradtape::optim::Sgd;
use gradtape::prelude::*;
use gradtape::train::{Checkpoint, TensorBoard, Trainer};
use gradtape::{Error, State};

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

fn note<T>(result: gradtape::Result<T>) -> Option<T> {
    result.map_err(|error| LAST_ERROR.set(CString::new(format!("{error:?}")).unwrap())).ok()
}

/// A C string that outlives the call.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    fn get(&self) -> &str {
        // SAFETY: only the caller makes these.
        unsafe { CStr::from_ptr(self.0) }.to_str().unwrap()
    }
}

/// Why the last call on this thread failed.
#[unsafe(no_mangle)]
pub extern "C" fn last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|error| error.as_ptr())
}

/// Takes over a DLPack tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensor_import(managed: *mut c_void, versioned: bool) -> Option<Box<Tensor>> {
    // SAFETY: the caller says which of the two it is.
    let tensor =
        unsafe { if versioned { dlpack::import(managed.cast()) } else { dlpack::import_legacy(managed.cast()) } };
    note(tensor).map(Box::new)
}

/// Lends a tensor.
#[unsafe(no_mangle)]
pub extern "C" fn tensor_export(tensor: &Tensor, versioned: bool) -> *mut c_void {
    let managed = if versioned {
        dlpack::export(tensor).map(<*mut _>::cast)
    } else {
        dlpack::export_legacy(tensor).map(<*mut _>::cast)
    };
    note(managed).unwrap_or(null_mut())
}

/// The tensor in a layout that every library takes.
#[unsafe(no_mangle)]
pub extern "C" fn tensor_portable(tensor: &Tensor) -> Option<Box<Tensor>> {
    note(dlpack::portable(tensor)).map(Box::new)
}

/// Where gradtape finds the first element.
#[unsafe(no_mangle)]
pub extern "C" fn tensor_address(tensor: &Tensor) -> *const u8 {
    tensor.as_ptr()
}

/// The sum of the elements, as gradtape sees them.
#[unsafe(no_mangle)]
pub extern "C" fn tensor_sum(tensor: &Tensor) -> f64 {
    tensor.cast(DType::F64).sum(..).item()
}

/// Frees a handle.
#[unsafe(no_mangle)]
pub extern "C" fn tensor_free(_: Box<Tensor>) {}

/// The gradient of `mean((2 tanh(x w) + 1)²)` with respect to `x`.
#[unsafe(no_mangle)]
pub extern "C" fn gradient(x: &Tensor, w: &Tensor) -> Option<Box<Tensor>> {
    let tape = GradientTape::new();
    tape.watch(x);
    let loss = (x.matmul(w).tanh() * 2.0 + 1.0).pow(2.0).mean(..);
    note(tape.gradient(&loss, x)).map(Box::new)
}

/// Reads one tensor of a file.
#[unsafe(no_mangle)]
pub extern "C" fn read_tensor(path: Text, name: Text) -> Option<Box<Tensor>> {
    note(TensorFile::open(path.get()).and_then(|file| file.widen_integers(true).read(name.get()))).map(Box::new)
}

/// Writes `count` named tensors in the format that `kind` names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn write_tensors(
    kind: Text,
    path: Text,
    names: *const Text,
    tensors: *const &Tensor,
    count: usize,
) -> bool {
    // SAFETY: both arrays have `count` items.
    let (names, tensors) =
        unsafe { (std::slice::from_raw_parts(names, count), std::slice::from_raw_parts(tensors, count)) };
    let (path, named) = (path.get(), names.iter().map(Text::get).zip(tensors));
    let metadata = Metadata::from([("format".into(), "pt".into())]);
    let written = match kind.get() {
        "npy" => io::write_npy(path, tensors[0]),
        "npz" => io::write_npz(path, named),
        "npz_compressed" => io::write_npz_compressed(path, named),
        "checkpoint" => {
            Checkpoint::new(&Named(named.map(|(name, &t)| (name, Variable::new(t.clone()))).collect())).save(path)
        }
        "sharded" => io::write_sharded_safetensors(path, named, &metadata, 64),
        _ => io::write_safetensors(path, named, &metadata),
    };
    note(written).is_some()
}

/// Logs a scalar, a vector's histogram or an image, in a new event file.
#[unsafe(no_mangle)]
pub extern "C" fn log_event(folder: Text, tag: Text, value: &Tensor, step: u64) -> bool {
    let logged = EventWriter::create(folder.get()).and_then(|mut log| match value.rank() {
        0 => log.scalar(tag.get(), value.item(), step),
        1 => log.histogram(tag.get(), value, step),
        _ => log.image(tag.get(), value, step),
    });
    note(logged).is_some()
}

/// A model with any names.
struct Named<'a>(Vec<(&'a str, Variable)>);

impl Module for Named<'_> {
    fn visit(&self, prefix: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
        self.0.iter().for_each(|(name, variable)| variable.visit_as(prefix, name, visitor));
    }

    fn visit_mut(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
        self.0.iter_mut().for_each(|(name, variable)| variable.visit_mut_as(prefix, name, visitor));
    }
}

/// The values of a CSV file, with NaN for those that are missing.
#[unsafe(no_mangle)]
pub extern "C" fn read_csv(path: Text) -> Option<Box<Tensor>> {
    note(data::read_csv(path.get(), &CsvOptions::new().missing(f64::NAN))).map(|table| Box::new(table.values().clone()))
}

/// Applies the batch norm whose weights are in a file.
#[unsafe(no_mangle)]
pub extern "C" fn batch_norm(path: Text, x: &Tensor) -> Option<Box<Tensor>> {
    let layer = BatchNorm::new(x.shape()[1]);
    note(Checkpoint::new(&layer).load(path.get())).map(|_| Box::new(layer.forward(x, Mode::Eval)))
}

/// Trains or resumes three epochs of four steps, with a log and a checkpoint in `folder`, and fails at one step.
#[unsafe(no_mangle)]
pub extern "C" fn train(folder: Text, fails_at: usize) -> bool {
    let (folder, model) = (folder.get(), Linear::new(1, 1, &Rng::new(0)));
    let optimizer = Sgd::new(&model, 0.1);
    let fit = || {
        Trainer::new(&model, &optimizer, |[x], _| model.forward(x).mean(..))
            .epochs(3)
            .progress(false)
            .checkpoint(format!("{folder}/run.safetensors"))
            .callback(TensorBoard::create(format!("{folder}/log"))?)
            .on_step(|run, _| if run.steps() == fails_at { Err(Error::new(Code::Aborted, "as asked")) } else { Ok(()) })
            .fit(&Loader::new(TensorDataset::new([Tensor::ones([4, 1], DType::F32)])?, 1))
    };
    note(fit()).is_some()
}
