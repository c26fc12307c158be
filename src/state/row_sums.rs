//! The gradient of a table that was looked up in a few places: a tensor that stores only those rows.
//!
//! Ops that leave the other rows zero keep this form. Any other op is given the whole table, so to all but the clock it
//! is a tensor like any other.

use std::sync::{Arc, LazyLock, OnceLock};

use super::variable::VariableCell;
use crate::eager::backend::{Backend, Remote, Runner};
use crate::eager::{Call, Input, Line, Op, Scope, attrs, autocast, execute, observers, try_run};
use crate::error::Result;
use crate::ops::binary::ADD;
use crate::ops::indexing::TAKE_ADD;
use crate::ops::statistics::NORM;
use crate::ops::validate::CHECK_NUMERICS;
use crate::ops::views::CAST;
use crate::tensor::{DType, Spec, Tensor};

/// Some rows of a table.
#[derive(Clone)]
pub(crate) struct TableRows {
    /// A vector of i64.
    pub(crate) indices: Tensor,
    pub(crate) values: Tensor,
}

impl TableRows {
    fn joined(parts: &[Self]) -> Self {
        let join = |field: fn(&Self) -> &Tensor| Tensor::concat(&Vec::from_iter(parts.iter().map(field)), 0);
        Self { indices: join(|it| &it.indices), values: join(|it| &it.values) }
    }

    /// `count` rows of zeros, with these added in.
    fn spread_over(&self, count: usize) -> Result<Tensor> {
        let zeros = Tensor::repeated(0.0, &with_rows(self.values.spec(), count));
        try_run(&TAKE_ADD, [zeros.into(), (&self.indices).into(), (&self.values).into()], attrs!(axis = 0))
    }
}

fn with_rows(table: &Spec, count: usize) -> Spec {
    table.with_shape([&[count], &table.shape()[1..]].concat())
}

/// A table of zeros to which rows have been added.
pub(crate) struct RowSums {
    /// Each is over twice as long as the next, so that many lookups make few parts and few copies.
    terms: Vec<TableRows>,
    summed: OnceLock<Result<TableRows>>,
}

impl RowSums {
    pub(crate) fn zeros(table: &Spec) -> Tensor {
        let values = Tensor::repeated(0.0, &with_rows(table, 0));
        Self::of_distinct(TableRows { indices: Tensor::from(Vec::<i64>::new()), values }, table)
    }

    pub(crate) fn of(tensor: &Tensor) -> Option<&Self> {
        tensor.handle::<Remote>()?.value.downcast_ref()
    }

    /// Each row once, in order.
    pub(crate) fn rows(&self) -> Result<&TableRows> {
        let sum = || {
            let (_unseen, TableRows { indices, values }) = (out_of_sight(), TableRows::joined(&self.terms));
            let mut distinct = indices.values::<i64>().to_vec();
            distinct.sort_unstable();
            distinct.dedup();
            let place = |index: &i64| distinct.partition_point(|other| other < index) as i64;
            let places = Tensor::from(Vec::from_iter(indices.values().iter().map(place)));
            let values = TableRows { indices: places, values }.spread_over(distinct.len())?;
            Ok(TableRows { indices: Tensor::from(distinct), values })
        };
        self.summed.get_or_init(sum).as_ref().map_err(Clone::clone)
    }

    fn of_distinct(rows: TableRows, table: &Spec) -> Tensor {
        Self { terms: vec![rows.clone()], summed: OnceLock::from(Ok(rows)) }.into_tensor(table)
    }

    fn plus(&self, added: TableRows, table: &Spec) -> Tensor {
        let (mut terms, mut last) = (self.terms.clone(), added);
        while let Some(before) = terms.pop_if(|before| before.indices.numel() <= 2 * last.indices.numel()) {
            last = if before.indices.numel() == 0 { last } else { TableRows::joined(&[before, last]) };
        }
        terms.push(last);
        Self { terms, summed: OnceLock::new() }.into_tensor(table)
    }

    fn into_tensor(self, table: &Spec) -> Tensor {
        static BACKEND: LazyLock<Arc<dyn Backend>> = LazyLock::new(|| Arc::new(ByRows));
        Remote { value: Box::new(self), backend: BACKEND.clone() }.into_tensor(table.clone())
    }
}

fn out_of_sight() -> impl Sized {
    (observers::mute(), Scope::enter(None), autocast::suspend())
}

/// The tensor with all its rows stored.
fn whole(tensor: &Tensor) -> Result<Tensor> {
    let Some(sums) = RowSums::of(tensor) else { return Ok(tensor.clone()) };
    let _unseen = out_of_sight();
    sums.rows()?.spread_over(tensor.shape()[0])
}

struct ByRows;

impl Backend for ByRows {
    fn place(&self, op: &'static Op, _: &mut [Input], _: Line) -> Result<Runner> {
        Ok(if op.is_portable() { Runner::Kernel } else { Runner::This })
    }

    fn execute(self: Arc<Self>, call: &mut Call) -> Result<Vec<Tensor>> {
        if let Some(result) = on_rows(call)? {
            return Ok(vec![result]);
        }
        for cell in call.inputs().filter_map(Tensor::handle::<VariableCell>) {
            let mut value = cell.lock();
            *value = whole(&value)?;
        }
        let mut inputs = call.inputs().map(|input| whole(input).map(Input::Owned)).collect::<Result<Vec<_>>>()?;
        match inputs.iter().any(|input| input.is_opaque()) {
            true => execute(call.op, &mut inputs, call.attrs, call.line),
            false => Call { inputs: &mut inputs, audience: None, ..*call }.run_kernel(),
        }
    }

    fn fetch(&self, tensor: &Tensor) -> Result<Tensor> {
        whole(tensor)
    }

    fn inspect(&self, tensor: &Tensor) -> Option<Tensor> {
        whole(tensor).ok()
    }

    fn device(&self) -> String {
        Tensor::new(false).device_name()
    }

    fn summary(&self, _: &Tensor) -> Option<String> {
        None
    }
}

/// The result of the ops that gradients meet on their way to an optimizer, if it needs only the stored rows.
fn on_rows(call: &Call) -> Result<Option<Tensor>> {
    let Some(sums) = call.inputs().next().and_then(RowSums::of) else { return Ok(None) };
    let (op, table) = (call.op, call.input(0).spec());
    let are_others = |fit: fn(&Tensor) -> bool| call.inputs().skip(1).all(|it| !it.is_opaque() && fit(it));
    let run_on = |first: &Tensor| {
        let mut inputs = Vec::from_iter([first].into_iter().chain(call.inputs().skip(1)).map(Input::Borrowed));
        execute(op, &mut inputs, call.attrs, call.line).map(|mut outputs| outputs.remove(0))
    };

    if *op == TAKE_ADD && call.attrs.int("axis") == 0 && are_others(|_| true) {
        let indices = call.input(1).converted(DType::I64)?.flatten(..);
        if !indices.values().iter().all(|index| (0..table.shape()[0] as i64).contains(index)) {
            return Ok(None);
        }
        let values = call.input(2).reshape(with_rows(table, indices.numel()).shape());
        return Ok(Some(sums.plus(TableRows { indices, values }, table)));
    }
    if *op == ADD
        && let Some(other) = RowSums::of(call.input(1)).filter(|_| call.input(1).spec() == table)
    {
        return Ok(Some(sums.plus(other.rows()?.clone(), table)));
    }
    if *op == CHECK_NUMERICS {
        // A failure must name its place in the whole table.
        return Ok(run_on(&sums.rows()?.values).ok().map(|_| call.input(0).alias()));
    }
    if *op == NORM && call.outputs[0].rank() == 0 && call.attrs.float("p") == 2.0 {
        return run_on(&sums.rows()?.values).map(Some);
    }
    let is_elementwise = (op.as_pointwise().is_some() || *op == CAST) && are_others(|it| it.rank() == 0);
    if is_elementwise
        && call.outputs[0].dtype().is_float()
        && run_on(&Tensor::scalar(0.0, table.dtype()))?.to_f64s() == [0.0]
    {
        let TableRows { indices, values } = sums.rows()?;
        return Ok(Some(RowSums::of_distinct(
            TableRows { indices: indices.clone(), values: run_on(values)? },
            &call.outputs[0],
        )));
    }
    Ok(None)
}
