//! Exports a function beside what it gives for some arguments. `test_onnx.py` runs all that it finds in `ONNX_MODELS`.

use std::path::PathBuf;

use gradtape::function::Function;
use gradtape::io::{Metadata, OnnxOptions, write_onnx, write_safetensors};
use gradtape::{Result, Tensor};

/// Writes `NAME.onnx`, and for each call `NAME.N.safetensors`, which has no outputs if the call fails.
pub fn export(name: &str, function: &Function, options: &OnnxOptions, calls: &[Vec<Tensor>]) -> Result<PathBuf> {
    let folder = PathBuf::from(std::env::var_os("ONNX_MODELS").unwrap_or("mem://onnx".into()));
    let (name, named) = (name.replace(['/', '.'], "-"), |kind, at, x: &Tensor| (format!("{kind}_{at}"), x.clone()));
    let path = folder.join(format!("{name}.onnx"));
    write_onnx(&path, function, options)?;
    for (number, inputs) in calls.iter().enumerate() {
        let outputs = function.call(&Vec::from_iter(inputs)).unwrap_or_default();
        let inputs = inputs.iter().enumerate().map(|(at, x)| named("input", at, x));
        let tensors = inputs.chain(outputs.iter().enumerate().map(|(at, y)| named("output", at, y)));
        write_safetensors(folder.join(format!("{name}.{number}.safetensors")), tensors, &Metadata::new())?;
    }
    Ok(path)
}
