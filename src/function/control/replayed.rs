//! The derivatives of a loop whose length depends on data.
//!
//! A graph cannot hold stacks of unknown length. So the loop only counts its steps and keeps a journal, and its body
//! has a [`replay`](Function::replay): the same work as scans over that many steps, with no effect. Derivatives are
//! those of the replay, whose scans save their values as any do.

use super::closure::{record, specs};
use super::cond::only_if;
use super::journal::rewound;
use super::knowledge::{known_of, pack, sum_spec, unpack};
use super::rehearsal::{Rehearsal, Rerun};
use super::sweeps::{over_steps, steps_spec};
use super::threading::{Gradients, threaded};
use crate::eager::observers::Event;
use crate::eager::{Attrs, Line, Op};
use crate::error::{Result, error};
use crate::function::Function;
use crate::function::bodies::body;
use crate::gradients::Partial;
use crate::state::variable::NEW_VARIABLE;
use crate::tape::{Demand, Pull};
use crate::tensor::{Spec, Tensor};

/// Gives a call's results once more, from the steps, the start of its journal and its inputs.
pub(super) type Again<'a> = &'a dyn Fn(Tensor, Tensor, Vec<Tensor>) -> Result<Vec<Tensor>>;

/// The replay of a call on `inputs`. It takes the steps, the cursor, those inputs, and then what the `variables` among
/// them held before the call, to which their gradients go.
pub(super) fn replay_of(
    inputs: &[Tensor],
    variables: &[(usize, Tensor)],
    line: Line,
    again: Again,
) -> Result<Function> {
    let before: Vec<_> = variables.iter().map(|(_, value)| value.clone()).collect();
    let parameters =
        [vec![steps_spec(), super::journal::blank().spec().clone()], specs(inputs), specs(&before)].concat();
    let with_variables = Function::of_body(parameters.clone(), line, &mut |mut arguments| {
        let (before, mut inputs) = (arguments.split_off(2 + inputs.len()), arguments.split_off(2));
        for ((at, _), value) in variables.iter().zip(before) {
            let start = if value.dtype().is_differentiable() { vec![value.clone(), value] } else { vec![value] };
            inputs[*at] = record(&NEW_VARIABLE, start, &Attrs::new(), line)?.remove(0);
        }
        again(arguments[0].clone(), arguments[1].clone(), inputs)
    })?;
    Function::of_body(parameters, line, &mut |arguments| {
        Ok(threaded(with_variables.graph(), arguments, &[], Gradients::Kept)?.0)
    })
}

/// One recorded call, whose last output is its cursor.
struct Replayed<'a> {
    sweeps: &'static Op,
    count: &'a Tensor,
    attrs: &'a Attrs,
    inputs: &'a [Tensor],
    outputs: &'a [Tensor],
    line: Line,
}

impl Replayed<'_> {
    fn derivatives(&self, specs: &[Spec], of: &dyn Fn(Rehearsal) -> Result<Vec<Partial>>) -> Result<Vec<Partial>> {
        let replay = body(self.attrs, "body")?.replay().ok_or_else(|| error!(Internal, "the loop has no replay"))?;
        let (cursor, mut known) = (rewound(&self.outputs[self.outputs.len() - 1]), Vec::new());
        let packed = over_steps(self.sweeps, self.count, self.line, &mut |steps| {
            let arguments = [&steps[..], std::slice::from_ref(&cursor), self.inputs].concat();
            let partials =
                of(Rehearsal { graph: replay.graph(), arguments, saved: Default::default(), rerun: Rerun::All })?;
            known = known_of(&partials);
            Ok(pack(&partials, specs))
        })?;
        unpack(&known, &mut packed.into_iter(), only_if)
    }
}

pub(super) fn gradients(sweeps: &'static Op, count: Tensor, pull: Pull) -> Result<Vec<Partial>> {
    let Pull { attrs, line, inputs, outputs, seeds, demands, sources, registry, .. } = &pull;
    let specs: Vec<_> = inputs.iter().chain(sources.iter().map(|&at| &outputs[at])).map(sum_spec).collect();
    Replayed { sweeps, count: &count, attrs, inputs, outputs, line }.derivatives(&specs, &|rehearsal| {
        let demands = [&[Demand::Untracked, Demand::Untracked], &demands[..]].concat();
        Ok(rehearsal.gradients(seeds, demands, sources, registry)?.split_off(2))
    })
}

pub(super) fn tangents(
    sweeps: &'static Op,
    count: &Tensor,
    event: &Event,
    tangents: Vec<Partial>,
) -> Result<Vec<Partial>> {
    let Event { attrs, outputs, line, .. } = *event;
    let inputs = &Vec::from_iter(event.inputs.iter().map(|input| Tensor::clone(input)));
    let given = [vec![Partial::ABSENT; 2], tangents].concat();
    let replayed = Replayed { sweeps, count, attrs, inputs, outputs, line };
    let mut tangents = replayed
        .derivatives(&Vec::from_iter(outputs.iter().map(sum_spec)), &|rehearsal| Ok(rehearsal.tangents(&given)?.1))?;
    tangents.resize(outputs.len(), Partial::ABSENT);
    Ok(tangents)
}
