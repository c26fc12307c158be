//! Every case can be exported to ONNX in f32, with its derivatives, unless it needs what ONNX lacks.

#[path = "../interop/exported.rs"]
mod exported;

use gradtape::function::Function;
use gradtape::io::OnnxOptions;
use gradtape::prelude::*;
use gradtape::{Result, Spec};

use crate::arguments::Arguments;
use crate::case::{Case, Tensors, read_all};
use crate::derivatives::pull;
use crate::ways::Way;
use crate::{Outcome, bindings, caught};

/// What a refusal may blame: an orthogonal factorisation, a gamma function or complex numbers.
const LACKING: [&str; 8] = ["Qr", "Eigh", "Svd", "Lgamma", "Digamma", "Polygamma", "on c64", "on c128"];

#[test]
fn cases_export_to_onnx() {
    let cases = read_all().into_iter().map(Result::unwrap).filter(|case| !case.needs_values());
    let failures = Vec::from_iter(cases.filter_map(|case| Some(format!("{}: {}", case.id, export(&case).err()?))));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn export(case: &Case) -> Outcome {
    let binding = bindings::find(&case.function).ok_or("its function is unknown")?;
    let inputs = Vec::from_iter(case.inputs.iter().map(|x| Way::F32.prepare(x)));
    let specs: Vec<Spec> = inputs.iter().map(|x| x.spec().clone()).collect();
    let export = |name: &str, whole: &dyn Fn(&[Tensor]) -> Result<Tensors>| {
        let trace = || Function::trace(&specs, |x| Ok(Vec::from_iter(whole(x)?.into_iter().flatten())));
        // A case that fails only when it runs must do so in a runtime too.
        let function = match caught(|| trace().map_err(|error| error.to_string())).flatten() {
            Err(_) if case.must_fail => return Ok(()),
            function => function?,
        };
        match exported::export(name, &function, &OnnxOptions::new(), std::slice::from_ref(&inputs)) {
            Err(error) if error.code() == Code::Unimplemented && is_lacking(error.message()) => {
                println!("{name}: {error}");
                Ok(())
            }
            exported => exported.map(drop).map_err(|error| error.to_string()),
        }
    };
    let outputs = |x: &[Tensor]| Ok(binding(&Arguments::new(x, &case.attrs))?.into_iter().map(Some).collect());
    export(&case.id, &outputs)?;
    if !case.has("vjp") {
        return Ok(());
    }
    let prepared =
        |name| case.field(name).map(|it| Vec::from_iter(it.iter().map(|x| Some(Way::F32.prepare(x.as_ref()?)))));
    let sources = |x: &[Tensor]| Vec::from_iter(x.iter().map(|x| x.dtype().is_float().then(|| x.clone())));
    let (seeds, tangents) = (prepared("seeds")?, prepared("tangents").ok().filter(|_| case.has("hvp")));
    export(&format!("{}-derivatives", case.id), &|x| {
        let vjp = || pull(&sources(x), &seeds, &|| outputs(x));
        let hvp = tangents.as_ref().map(|tangents| pull(&sources(x), tangents, &vjp)).transpose()?;
        Ok([vjp()?, hvp.unwrap_or_default()].concat())
    })
}

fn is_lacking(message: &str) -> bool {
    let (_, reason) = message.split_once("ONNX: ").unwrap_or_default();
    LACKING.iter().any(|name| reason.contains(name))
}
