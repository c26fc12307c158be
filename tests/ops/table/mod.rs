//! The op table. Each row draws calls of one function, and every property runs over every row.

mod draw;

mod arranging;
mod complex;
mod devices;
mod elementwise;
mod layers;
mod linalg;
mod products;
mod reductions;
mod science;
mod state;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use draw::{Draw, Round};
use gradtape::TensorOutputs;
use gradtape::prelude::*;

pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    rows.extend(arranging::rows());
    rows.extend(complex::rows());
    rows.extend(devices::rows());
    rows.extend(elementwise::rows());
    rows.extend(linalg::rows());
    rows.extend(products::rows());
    rows.extend(layers::rows());
    rows.extend(reductions::rows());
    rows.extend(science::rows());
    rows.extend(state::rows());
    rows
}

pub struct Row {
    pub name: &'static str,
    /// Whether its gradient differs on purpose from its derivative, so that differences cannot check it.
    pub alters_gradients: bool,
    /// Whether it makes and changes a variable or a random generator.
    pub uses_state: bool,
    /// Whether the number of its results depends on a size.
    pub counts_results_by_size: bool,
    draw: Box<dyn Fn(&mut Draw) -> Case>,
}

pub fn row(name: &'static str, draw: impl Fn(&mut Draw) -> Case + 'static) -> Row {
    Row { name, alters_gradients: false, uses_state: false, counts_results_by_size: false, draw: Box::new(draw) }
}

impl Row {
    pub fn altering_gradients(self) -> Self {
        Self { alters_gradients: true, ..self }
    }

    pub fn counting_results_by_size(self) -> Self {
        Self { counts_results_by_size: true, ..self }
    }

    pub fn using_state(self) -> Self {
        Self { uses_state: true, ..self }
    }
}

pub type Function = Arc<dyn Fn(&[Tensor]) -> Vec<Tensor> + Send + Sync>;

/// A function and its inputs. The float ones are f64, but the function must take any float dtype.
#[derive(Clone)]
pub struct Case {
    pub inputs: Vec<Tensor>,
    pub function: Function,
}

pub fn case<const N: usize, R: TensorOutputs>(
    inputs: [Tensor; N],
    function: impl Fn([&Tensor; N]) -> R + Send + Sync + 'static,
) -> Case {
    let function = move |inputs: &[Tensor]| function(std::array::from_fn(|i| &inputs[i])).into_tensors().unwrap();
    Case { inputs: inputs.into(), function: Arc::new(function) }
}

/// Whether [`for_each_case`] runs its usual cases of every row.
pub fn is_whole_table() -> bool {
    ["GRADTAPE_ROW", "GRADTAPE_SEED"].iter().all(|name| std::env::var_os(name).is_none())
}

/// Runs a property, which panics if it fails, on a case of each row in each round, and reports every row that fails.
/// `GRADTAPE_ROW=name` picks the rows whose names start so, and `GRADTAPE_SEED=number` draws other cases.
pub fn for_each_case(rounds: &[Round], property: impl Fn(&Row, &Case, &mut Draw)) {
    let prefix = std::env::var("GRADTAPE_ROW").unwrap_or_default();
    let seed = std::env::var("GRADTAPE_SEED").map_or(0, |seed| seed.parse().expect("GRADTAPE_SEED is a number"));
    let chosen: Vec<_> = rows().into_iter().filter(|row| row.name.starts_with(&prefix)).collect();
    assert!(!chosen.is_empty(), "no row's name starts with {prefix}");
    let mut failures = Vec::new();
    for row in &chosen {
        for (number, &round) in rounds.iter().enumerate() {
            let mut draw = Draw::new(round, (row.name, number, seed));
            let case = (row.draw)(&mut draw);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| property(row, &case, &mut draw))) {
                let specs: Vec<_> = case.inputs.iter().map(Tensor::spec).collect();
                let message = panic.downcast_ref::<String>().map_or("it panicked", String::as_str);
                failures.push(format!("{} on {specs:?}: {message}", row.name));
                break;
            }
        }
    }
    assert!(failures.is_empty(), "{} rows fail:\n{}", failures.len(), failures.join("\n"));
}
