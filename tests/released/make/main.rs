//! Writes the fixtures to the folder that is its argument. Only the released version builds this: see `run`.

#![allow(dead_code)]

mod graphs;
#[path = "../jobs.rs"]
mod jobs;
#[path = "../outcome.rs"]
mod outcome;
#[path = "../own_ops.rs"]
mod own_ops;
mod programs;
#[path = "../../ops/table/mod.rs"]
mod table;

use std::cell::RefCell;
use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::{Compression, write::GzEncoder};
use gradtape::function::Function;
use gradtape::io::{Metadata, fs, write_safetensors};
use gradtape::prelude::*;
use gradtape::{AttrType, Result, list_ops};

use jobs::{JOBS, Leg};
use outcome::{Body, Named, PROBES, Subject, difference, floats, gradient, numbered, seed};
use table::{Round, for_each_case};

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).expect("the folder to write to"));
    std::fs::create_dir_all(folder.join("checkpoints"))?;
    write_op_names(&folder)?;
    write_checkpoints(&folder)?;
    own_ops::register();
    let mut bundle = Named::new();
    add_rows(&mut bundle);
    for (name, make, calls) in programs::all() {
        add_program(&mut bundle, name, &make, &calls, 2)?;
    }
    for (name, function, calls) in graphs::all()? {
        add(&mut bundle, name, &function, &calls, &["values", "gradients", "tangents"], None)?;
    }
    write_bundle(&folder.join("functions.safetensors.gz"), bundle)
}

fn write_op_names(folder: &Path) -> Result<()> {
    let mut text = String::new();
    for op in list_ops() {
        let holds_rust = op.attrs().iter().any(|attr| attr.1 == AttrType::Object);
        text += &format!("{} {}\n", op.name(), if holds_rust { "unsaved" } else { "listed" });
    }
    for name in ["Cond", "Derivative", "NewVariable", "Scan", "While"] {
        text += &format!("{name} graph\n");
    }
    Ok(std::fs::write(folder.join("ops.txt"), text)?)
}

fn write_checkpoints(folder: &Path) -> Result<()> {
    let mut bundle = Named::new();
    for job in JOBS {
        let path = format!("mem://{job}");
        jobs::run(job, &path, Leg::First)?;
        std::fs::write(folder.join(format!("checkpoints/{job}.safetensors")), fs::read(&path)?)?;
        let reached = jobs::run(job, &format!("mem://whole/{job}"), Leg::Whole)?;
        assert_eq!(difference(&jobs::run(job, &path, Leg::Rest)?, &reached, 0.0), None, "{job}");
        bundle.extend(reached.into_iter().map(|(name, tensor)| (format!("{job}/{name}"), tensor)));
    }
    write_bundle(&folder.join("reached.safetensors.gz"), bundle)
}

fn write_bundle(path: &Path, bundle: Named) -> Result<()> {
    write_safetensors("mem://bundle", bundle, &Metadata::new())?;
    let mut file = GzEncoder::new(std::fs::File::create(path)?, Compression::best());
    file.write_all(&fs::read("mem://bundle")?)?;
    Ok(file.finish().map(drop)?)
}

/// A case of each row of the op table.
fn add_rows(bundle: &mut Named) {
    let bundle = RefCell::new(bundle);
    for_each_case(&[Round::Small], |row, case, _| {
        // These hold devices.
        if row.name.starts_with("device_") {
            return;
        }
        let make = || -> Body {
            let function = case.function.clone();
            Box::new(move |arguments| Ok(function(arguments)))
        };
        let mut bundle = bundle.borrow_mut();
        let name = (1..).map(|n| format!("{} {n}", row.name.replace('/', " or ")));
        let name = name.into_iter().find(|name| !bundle.contains_key(&format!("{name}/file"))).unwrap();
        add_program(&mut bundle, &name, &make, std::slice::from_ref(&case.inputs), 1).unwrap();
    });
}

/// A program as it is, and with its derivatives inside. `make` gives it with fresh variables.
fn add_program(
    bundle: &mut Named,
    name: &str,
    make: &dyn Fn() -> Body,
    calls: &[Vec<Tensor>],
    order: usize,
) -> Result<()> {
    let specs: Vec<_> = calls[0].iter().map(|x| x.spec().clone()).collect();
    let mut add_traced = |name: &str, make: &dyn Fn() -> Body, probes: &[&str]| {
        let trace = |body: &Body| Function::trace(&specs, |arguments| body(arguments)).unwrap();
        let eager = || {
            let body = make();
            Subject { variables: trace(&body).variables().to_vec(), body }
        };
        add(bundle, name, &trace(&make()), calls, probes, Some(&eager))
    };
    if floats(&calls[0]).is_empty() || floats(&make()(&calls[0])?).is_empty() {
        return add_traced(name, make, &["values"]);
    }
    add_traced(name, make, &["values", "gradients", "tangents"])?;
    if order == 1 {
        return add_traced(&format!("{name}, with its gradient"), &|| with_gradients(make(), 1), &["values"]);
    }
    add_traced(
        &format!("{name}, with its gradient"),
        &|| with_gradients(make(), 1),
        &["values", "gradients", "tangents"],
    )?;
    add_traced(&format!("{name}, with two gradients"), &|| with_gradients(make(), 2), &["values"])?;
    add_traced(&format!("{name}, with its tangent"), &|| with_tangent(make()), &["values", "gradients"])?;
    add_traced(
        &format!("{name}, with its gradient's tangent"),
        &|| with_tangent(with_gradients(make(), 1)),
        &["values"],
    )
}

fn with_gradients(body: Body, order: usize) -> Body {
    Box::new(move |arguments| {
        let (tape, sources) = (GradientTape::new(), floats(arguments));
        tape.watch(&sources);
        let mut latest = body(arguments)?;
        for _ in 0..order {
            // The gradient of a linear op would otherwise be a constant, and leave no op in the graph.
            let targets: Vec<_> = floats(&latest).iter().map(Tensor::tanh).collect();
            latest = gradient(&tape, &targets, OrZeros(&sources))?;
        }
        Ok(latest)
    })
}

fn with_tangent(body: Body) -> Body {
    Box::new(move |arguments| {
        let (forward, sources) = (ForwardAccumulator::new(), floats(arguments));
        forward.watch(&sources, &sources.iter().map(seed).collect::<Vec<_>>());
        forward.jvp(OrZeros(&floats(&body(arguments)?)))
    })
}

/// Saves a function with what each probe finds. That must be what eager code gives, so that no fault is preserved.
fn add(
    bundle: &mut Named,
    name: &str,
    function: &Function,
    calls: &[Vec<Tensor>],
    probes: &[&str],
    eager: Option<&dyn Fn() -> Subject>,
) -> Result<()> {
    function.save("mem://function")?;
    let tolerance = if function.graph().to_string().contains("f32") { 1e-4 } else { 1e-9 };
    let mut stored = Named::from([
        ("file".into(), Tensor::from(fs::read("mem://function")?)),
        ("tolerance".into(), Tensor::new(tolerance)),
        ("calls".into(), Tensor::new(calls.len() as i64)),
    ]);
    for (call, arguments) in calls.iter().enumerate() {
        stored.extend(numbered(&format!("call {call}, argument"), arguments.clone()));
    }
    for (probe_name, probe) in PROBES.into_iter().filter(|probe| probes.contains(&probe.0)) {
        let found = match probe(&Function::load("mem://function")?.into(), calls) {
            Ok(found) => found,
            Err(error) if probe_name == "values" => return Err(error),
            Err(error) => {
                println!("{name} has no {probe_name}: {error}");
                continue;
            }
        };
        if let Some(eager) = eager {
            assert_eq!(difference(&found, &probe(&eager(), calls)?, tolerance / 100.0), None, "{probe_name} of {name}");
        }
        stored.extend(found.into_iter().map(|(what, tensor)| (format!("{probe_name}: {what}"), tensor)));
    }
    bundle.extend(stored.into_iter().map(|(what, tensor)| (format!("{name}/{what}"), tensor)));
    Ok(())
}
