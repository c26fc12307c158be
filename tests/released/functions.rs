//! Functions that the released version saved.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use gradtape::function::Function;
use gradtape::io::TensorFile;
use gradtape::prelude::*;
use gradtape::{Result, list_ops};
use serde_json::Value as Json;

use crate::outcome::{Named, PROBES, difference};
use crate::{bundle, fixture, own_ops, put, under};

struct Case {
    path: String,
    calls: Vec<Vec<Tensor>>,
    tolerance: f64,
    stored: Named,
}

static CASES: LazyLock<BTreeMap<String, Case>> = LazyLock::new(|| {
    own_ops::register();
    let case = |(name, stored): (String, Named)| {
        let arguments =
            |call| (0..).map_while(|index| stored.get(&format!("call {call}, argument {index}")).cloned()).collect();
        let calls = (0..stored["calls"].item::<i64>()).map(arguments).collect();
        let (path, tolerance) = (put(&name, &stored["file"].to_vec()), stored["tolerance"].item());
        (name, Case { path, calls, tolerance, stored })
    };
    bundle("functions.safetensors.gz").into_iter().map(case).collect()
});

/// Holds every function that has such results to them, and reports all that fail.
fn check(probe_name: &str, load: impl Fn(&str) -> Result<Function>) {
    let (_, probe) = PROBES.into_iter().find(|probe| probe.0 == probe_name).unwrap();
    let (mut checked, mut failures) = (0, Vec::new());
    for (name, case) in CASES.iter() {
        let want = under(&format!("{probe_name}: "), &case.stored);
        if want.is_empty() {
            continue;
        }
        checked += 1;
        match load(&case.path).and_then(|function| probe(&function.into(), &case.calls)) {
            Ok(got) => failures.extend(difference(&got, &want, case.tolerance).map(|it| format!("{name}: {it}"))),
            Err(error) => failures.push(format!("{name}: {error}")),
        }
    }
    assert!(checked > 100, "only {checked} functions have {probe_name}");
    assert!(failures.is_empty(), "{} of {checked} functions fail:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn they_give_the_same_results_and_leave_the_same_variables() {
    check("values", |path| Function::load(path));
}

#[test]
fn they_have_the_same_gradients() {
    check("gradients", |path| Function::load(path));
}

#[test]
fn they_have_the_same_tangents() {
    check("tangents", |path| Function::load(path));
}

#[test]
fn they_can_be_saved_again() {
    check("values", |path| Function::load(path)?.save("mem://again").and_then(|()| Function::load("mem://again")));
}

/// The ops of a stored graph and of its bodies, each with its flags, as in `Scan` and `Scan history=true`.
fn collect_ops(graph: &Json, found: &mut BTreeSet<String>) {
    for step in graph["steps"].as_array().into_iter().flatten() {
        let Some(op) = step["op"].as_str() else { continue };
        found.insert(op.to_owned());
        for (name, attr) in step["attrs"].as_object().unwrap() {
            found.extend(attr.as_bool().map(|flag| format!("{op} {name}={flag}")));
            collect_ops(attr, found);
        }
    }
}

fn stored_ops(case: &Case) -> BTreeSet<String> {
    let text = TensorFile::open(&case.path).unwrap().read("graph").unwrap().to_vec::<u8>();
    let mut found = BTreeSet::new();
    collect_ops(&serde_json::from_slice(&text).unwrap(), &mut found);
    found
}

/// The released ops of one kind: `listed` by `list_ops`, `unsaved` if they hold Rust values too, or `graph` only.
fn released_ops(kinds: &[&str]) -> Vec<String> {
    let text = std::fs::read_to_string(fixture("ops.txt")).unwrap();
    let ops = text.lines().map(|line| line.split_once(' ').unwrap());
    ops.filter(|(_, kind)| kinds.contains(kind)).map(|(name, _)| name.to_owned()).collect()
}

#[test]
fn between_them_they_hold_every_released_op_that_can_be_saved() {
    let held: BTreeSet<_> = CASES.values().flat_map(stored_ops).collect();
    let mut missing = released_ops(&["listed", "graph"]);
    for form in ["Scan history", "Scan reverse", "Derivative forward"] {
        missing.extend([true, false].map(|flag| format!("{form}={flag}")));
    }
    missing.retain(|name| !held.contains(name));
    assert!(missing.is_empty(), "no function holds {missing:?}");
}

#[test]
fn every_released_op_is_still_listed() {
    let mut missing = released_ops(&["listed", "unsaved"]);
    missing.retain(|name| list_ops().iter().all(|op| op.name() != name));
    assert!(missing.is_empty(), "{missing:?} are gone");
}

#[test]
fn their_graphs_show_only_the_ops_that_were_saved() {
    for (name, case) in CASES.iter() {
        let (function, stored) = (Function::load(&case.path).unwrap(), stored_ops(case));
        for node in function.graph().nodes() {
            assert!(stored.contains(node.op().name()), "{name} shows {:?}", node.op());
        }
    }
}
