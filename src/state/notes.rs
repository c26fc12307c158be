//! Journals: lists of tensors that last until the outermost call of a graph on this thread returns. A cursor holds the
//! number of one, and a position in it.

use std::cell::RefCell;

use crate::eager::facts::AxisMap;
use crate::eager::{Attrs, Call, Op, define_ops};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, Spec, Tensor};

define_ops!(
    /// Writes its further inputs at the cursor, and gives the cursor after them. Number 0 starts a new journal.
    pub(crate) static NOTE: Op = Op::new("Note", 1..=usize::MAX, |inputs, _| Ok(vec![cursor_spec(inputs[0])?]), note)
        .portable()
        .on_host()
        .with_axes(AxisMap::Indivisible);
    /// What was noted at the cursor. Unless another thread has used the same variable, that is its second input.
    pub(crate) static RECALL: Op = Op::new("Recall", 2..=2, infer_recall, recall)
        .portable()
        .with_decomposition(|inputs, _| Ok(vec![inputs[1].clone()]))
        .with_axes(AxisMap::Indivisible);
);

#[derive(Default)]
struct Shelf {
    calls: usize,
    /// How many journals have been thrown away. The numbers of the others follow.
    dropped: i64,
    journals: Vec<Vec<Tensor>>,
}

thread_local! {
    static SHELF: RefCell<Shelf> = RefCell::default();
}

/// Keeps the journals until it is dropped.
pub(crate) struct Keeping(());

impl Keeping {
    pub(crate) fn start() -> Self {
        SHELF.with_borrow_mut(|shelf| shelf.calls += 1);
        Self(())
    }
}

impl Drop for Keeping {
    fn drop(&mut self) {
        let _ended = SHELF.with_borrow_mut(|shelf| {
            shelf.calls -= 1;
            let ended = if shelf.calls == 0 { std::mem::take(&mut shelf.journals) } else { Vec::new() };
            shelf.dropped += ended.len() as i64;
            ended
        });
    }
}

impl Shelf {
    fn find(&mut self, [number, position]: [i64; 2]) -> Result<(&mut Vec<Tensor>, usize)> {
        let index = usize::try_from(number.saturating_sub(self.dropped + 1)).ok();
        let found = index.and_then(|index| self.journals.get_mut(index)).zip(usize::try_from(position).ok());
        found.filter(|(journal, position)| *position <= journal.len()).ok_or_else(lost)
    }
}

fn lost() -> Error {
    error!(FailedPrecondition, "nothing is noted at this cursor: a journal lasts for one call of a function")
}

pub(crate) fn cursor_spec(spec: &Spec) -> Result<Spec> {
    ensure!(*spec == Spec::new([2], DType::I64), "a cursor must be i64[2], but is {spec}");
    Ok(spec.clone())
}

fn infer_recall(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    cursor_spec(inputs[0]).map(|_| vec![inputs[1].clone()])
}

fn cursor_of(call: &Call) -> Result<[i64; 2]> {
    let words = call.input(0).fetched()?.to_vec::<i64>();
    Ok([words[0], words[1]])
}

fn note(call: &mut Call) -> Result<Vec<Tensor>> {
    let ([mut number, position], values) = (cursor_of(call)?, Vec::from_iter(call.inputs().skip(1).map(Tensor::alias)));
    SHELF.with_borrow_mut(|shelf| {
        if number == 0 {
            shelf.journals.push(Vec::new());
            number = shelf.dropped + shelf.journals.len() as i64;
        }
        let (journal, start) = shelf.find([number, position])?;
        let end = start + values.len();
        // A loop that is run again writes the same values again.
        journal.splice(start..end.min(journal.len()), values);
        Ok(vec![Tensor::new([number, end as i64])])
    })
}

/// The kernel of an op whose outputs were noted at the cursor that is its first input.
pub(crate) fn recall(call: &mut Call) -> Result<Vec<Tensor>> {
    let cursor = cursor_of(call)?;
    SHELF.with_borrow_mut(|shelf| {
        let (journal, start) = shelf.find(cursor)?;
        Ok(journal.get(start..start + call.outputs.len()).ok_or_else(lost)?.iter().map(Tensor::alias).collect())
    })
}
