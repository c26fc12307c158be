//! Calls a control-flow op again with other code in place of its bodies, and passes a state through them.

use std::cell::RefCell;

use super::closure::{Closed, specs};
use super::rehearsal::as_body;
use super::scan::run::slices_of;
use crate::eager::{Attrs, Flow};
use crate::error::Result;
use crate::function::bodies::{ScanForm, body};
use crate::function::graph::{Graph, Node};
use crate::function::tracer::Body;
use crate::tensor::{Spec, Tensor};

/// Some results, and the state after them.
pub(in crate::function) type WithState = (Vec<Tensor>, Vec<Tensor>);

/// Stands in for a body, given its arguments and the state.
pub(in crate::function) type RunBody<'a> = &'a mut dyn FnMut(&Graph, Vec<Tensor>, Vec<Tensor>) -> Result<WithState>;

/// Traces `node`, whose op holds functions, on `inputs`. The state goes through the bodies in the order that they run.
/// What the op only captures reaches `run` as it is, so it may be a mere token.
pub(in crate::function) fn rebuild(
    node: &Node,
    inputs: &[Tensor],
    state: Vec<Tensor>,
    run: RunBody,
) -> Result<WithState> {
    let (attrs, held, run) = (&node.attrs, state.len(), RefCell::new(run));
    // The state comes first, among both the parameters and the results.
    let traced = |names: &[&str], own: Vec<Spec>, state_in: &[Tensor], captured: &[Tensor]| {
        let closure = |name| {
            let run = &run;
            move |mut parameters: Vec<Tensor>| {
                let arguments = [&parameters.split_off(held - state_in.len()), captured].concat();
                let (results, state) =
                    run.borrow_mut()(body(attrs, name)?.graph(), arguments, [state_in, &parameters].concat())?;
                Ok([state, results].concat())
            }
        };
        let mut closures: Vec<_> = names.iter().copied().map(closure).collect();
        let closed = Closed::new(&own, &mut Vec::from_iter(closures.iter_mut().map(|it| it as Body)), node.line)?;
        let with_body = |attrs: Attrs, (name, function): (&&str, _)| attrs.with(name.to_string(), function);
        Result::<_>::Ok((names.iter().zip(closed.functions).fold(attrs.clone(), with_body), closed.captured))
    };
    let (leading, (attrs, captured)) = match node.flow() {
        Some(Flow::Cond) => (inputs[..1].to_vec(), traced(&["if_true", "if_false"], Vec::new(), &state, &inputs[1..])?),
        Some(Flow::Sweeps) => {
            let steps = body(attrs, "body")?.graph().parameter_specs()[..1].to_vec();
            (inputs[..1].to_vec(), traced(&["body"], steps, &state, &inputs[1..])?)
        }
        Some(Flow::While) => {
            let (carried, captured) = inputs.split_at(node.outputs.len());
            let leading = [&state, carried].concat();
            let (attrs, captured) = traced(&["condition", "body"], specs(&leading), &[], captured)?;
            (leading, (with_least_condition(attrs)?, captured))
        }
        Some(Flow::Scan) if !attrs.bool("history") => {
            let ScanForm { carried, scanned, .. } = ScanForm::of(attrs);
            let (own, captured) = inputs.split_at(carried + scanned);
            let parameters = [specs(&state), specs(&own[..carried]), slices_of(&specs(&own[carried..]))?.1].concat();
            let (attrs, captured) = traced(&["body"], parameters, &[], captured)?;
            ([&state, own].concat(), (attrs.with("carried", held + carried), captured))
        }
        Some(Flow::Map) if held == 0 => {
            let (own, captured) = inputs.split_at(attrs.int("scanned") as usize);
            (own.to_vec(), traced(&["body"], slices_of(&specs(own))?.1, &[], captured)?)
        }
        _ => return run.borrow_mut()(node.expansion(specs(inputs))?.graph(), inputs.to_vec(), state),
    };
    let mut state = Node { attrs, ..node.with_inputs(&[]) }.replay_on([leading, captured].concat())?;
    Ok((state.split_off(held), state))
}

/// A condition that changes nothing returns only its bool.
fn with_least_condition(attrs: Attrs) -> Result<Attrs> {
    let graph = body(&attrs, "condition")?.graph().clone();
    let (changed, holds) = graph.outputs.split_at(graph.outputs.len() - 1);
    if !graph.parameters.starts_with(changed) {
        return Ok(attrs);
    }
    let holds = holds.to_vec();
    Ok(attrs.with("condition", as_body(graph.returning(holds))))
}
