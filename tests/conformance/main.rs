//! Runs a file of cases whose values and derivatives PyTorch computed. `README.md` describes the format.

mod arguments;
mod bindings;
mod case;
mod derivatives;
#[cfg(feature = "io")]
mod onnx;
mod ways;

use std::panic::{AssertUnwindSafe, catch_unwind};

use gradtape::Tensor;

use crate::arguments::Arguments;
use crate::case::Case;
use crate::ways::Way;

/// Why a case fails.
type Outcome<T = ()> = Result<T, String>;

#[test]
fn conformance() {
    let cases = case::read_all();

    // Panics are expected of some cases, and are reported with the id for the rest.
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let (mut passed, total) = (0, cases.len());
    for case in cases {
        match case.and_then(|case| run(&case)) {
            Ok(()) => passed += 1,
            Err(failure) => println!("{failure}"),
        }
    }
    std::panic::set_hook(hook);
    println!("conformance: {passed} of {total} cases pass");
    assert!(total > 0 && passed == total);
}

fn run(case: &Case) -> Outcome {
    for way in Way::ALL {
        let outcome = caught(|| check(case, way)).flatten();
        outcome.map_err(|failure| format!("{}, {way:?}: {failure}", case.id))?;
    }
    Ok(())
}

fn caught<T>(body: impl FnOnce() -> T) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(panic) => panic.downcast_ref::<&str>().copied().unwrap_or_default().to_owned(),
    })
}

fn check(case: &Case, way: Way) -> Outcome {
    let binding = bindings::find(&case.function).ok_or_else(|| format!("unknown function {}", case.function))?;
    let inputs: Vec<Tensor> = case.inputs.iter().map(|x| way.prepare(x)).collect();
    let function = |inputs: &[Tensor]| way.call(|inputs| binding(&Arguments::new(inputs, &case.attrs)), inputs);

    let arguments = Arguments::new(&inputs, &case.attrs);
    let outputs = caught(|| binding(&arguments).map_err(|error| error.to_string())).flatten();
    arguments.understood(outputs.is_ok())?;
    let outputs = if matches!(way, Way::Traced | Way::Decomposed) {
        let whole = |inputs: &[Tensor]| Ok(function(inputs)?.into_iter().map(Some).collect());
        caught(|| way.evaluate(&whole, &inputs).map_err(|error| error.to_string())).flatten()
    } else {
        outputs.map(|outputs| outputs.into_iter().map(Some).collect())
    };
    if case.needs_values() && matches!(way, Way::Traced | Way::Decomposed) {
        return case::refused_by_a_trace(outputs);
    }
    match (outputs, case.must_fail) {
        (Ok(_), true) => Err("error: the call succeeded".into()),
        // Our own messages begin with the op and its inputs. Any other panic is a bug rather than a refusal.
        (Err(message), true) if message.contains("): ") => Ok(()),
        (Err(message), _) => Err(format!("outputs: {message}")),
        (Ok(outputs), false) => {
            way.compare("outputs", &outputs, case.field("outputs")?)?;
            derivatives::check(case, way, &inputs, &function)
        }
    }
}
