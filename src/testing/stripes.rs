//! Checks the ways in which ops say that their work divides.

use std::cell::RefCell;

use crate::eager::facts::{CallSpec, Share, Way};
use crate::eager::observers::{self, Event, Observer, Registration, Role};
use crate::eager::{Input, Op};
use crate::error::Result;
use crate::function::stripe_ways;
use crate::tensor::{Spec, Tensor};

/// One call of an op, computed in two parts that are then put together.
#[derive(Debug)]
pub struct DividedCall {
    /// The op that ran.
    pub op: &'static Op,
    /// How it was divided.
    pub way: String,
    /// Its outputs.
    pub whole: Vec<Tensor>,
    /// What the parts give for them.
    pub from_parts: Vec<Tensor>,
}

/// Runs `body`, and each of its calls again in every way in which stripes could divide it.
pub fn divide_calls(body: impl FnOnce()) -> Vec<DividedCall> {
    let divider = Registration::new(Role::Checker, |_| Divider(RefCell::default()));
    body();
    divider.observer.0.take()
}

struct Divider(RefCell<Vec<DividedCall>>);

impl Observer for Divider {
    fn needs_input(&self, _: &'static Op, _: &[Input], _: usize) -> bool {
        true
    }

    fn observe(&self, event: &Event) -> Result<()> {
        let _unseen = observers::mute();
        let inputs: Vec<&Spec> = event.inputs.iter().map(|input| input.spec()).collect();
        let outputs: Vec<Spec> = event.outputs.iter().map(|output| output.spec().clone()).collect();
        let is_plain = event.inputs.iter().all(|input| !input.is_opaque()) && !event.op.is_stateful();
        if !is_plain || inputs.iter().copied().chain(&outputs).any(|spec| spec.numel() == 0) {
            return Ok(());
        }
        for way in stripe_ways(event.op, &CallSpec { inputs: &inputs, outputs: &outputs, attrs: event.attrs }) {
            if let Some(from_parts) = in_two_parts(event, &way)? {
                let whole = event.outputs.iter().map(Tensor::alias).collect();
                self.0.borrow_mut().push(DividedCall { op: event.op, way: format!("{way:?}"), whole, from_parts });
            }
        }
        Ok(())
    }
}

/// `None` if the axes that are cut have no divisor in common, or the terms are not floats.
fn in_two_parts(event: &Event, way: &Way) -> Result<Option<Vec<Tensor>>> {
    let values = || event.inputs.iter().map(|x| &**x).zip(&way.inputs).chain(event.outputs.iter().zip(&way.outputs));
    let divides = |units: &usize| {
        values().all(|(value, &share)| match share {
            Share::Whole => true,
            Share::Cut(axis) => value.shape()[axis].is_multiple_of(*units),
            Share::Term => value.dtype().is_float(),
        })
    };
    let Some(units) = [2, 3, 5, 7].into_iter().find(divides) else { return Ok(None) };
    let run = |start: usize, len: usize| {
        let part = |(whole, &share): (&Tensor, &Share)| match share {
            Share::Whole => whole.clone(),
            Share::Cut(axis) => {
                let unit = whole.shape()[axis] / units;
                whole.narrow(axis as isize, start * unit, len * unit)
            }
            Share::Term => whole * if start == 0 { 0.25 } else { 0.75 },
        };
        let parts: Vec<_> = values().map(part).collect();
        let (inputs, outputs) = parts.split_at(event.inputs.len());
        event.op.run(&Vec::from_iter(inputs), &event.op.attrs_for_shape(event.attrs, outputs[0].shape()))
    };
    let joined = |(pair, share): ((Tensor, Tensor), &Share)| match *share {
        Share::Whole => pair.0,
        Share::Cut(axis) => Tensor::concat(&[pair.0, pair.1], axis as isize),
        Share::Term => pair.0 + pair.1,
    };
    Ok(Some(run(0, 1)?.into_iter().zip(run(1, units - 1)?).zip(&way.outputs).map(joined).collect()))
}
