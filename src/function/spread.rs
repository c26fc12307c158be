//! Which values of a graph depend on some of its parameters.

use super::graph::{Graph, Node, Value};

/// Whether a node's outputs are marked, given whether any of its inputs is.
pub(super) type Passes<'a> = &'a dyn Fn(&Node, bool) -> bool;

impl Graph {
    /// By value, from a mark for each parameter.
    pub(super) fn spread(&self, parameters: &[bool], passes: Passes) -> Vec<bool> {
        let mut marks = vec![false; self.specs.len()];
        self.parameters.iter().zip(parameters).for_each(|(value, &mark)| marks[value.index()] = mark);
        for node in &self.nodes {
            let mark = passes(node, node.inputs.iter().any(|value| marks[value.index()]));
            node.outputs().for_each(|value| marks[value.index()] = mark);
        }
        marks
    }

    /// For the body of a loop, whose first outputs are its first parameters at the next step: the parameters that are
    /// marked at some step.
    pub(super) fn settled(&self, parameters: &[bool], carried: usize, passes: Passes) -> Vec<bool> {
        let mut parameters = parameters.to_vec();
        loop {
            let (marks, before) = (self.spread(&parameters, passes), parameters.clone());
            parameters.iter_mut().zip(&self.outputs[..carried]).for_each(|(mark, value)| *mark |= marks[value.index()]);
            if parameters == before {
                return parameters;
            }
        }
    }
}

pub(super) fn marks_of(values: &[Value], marks: &[bool]) -> Vec<bool> {
    values.iter().map(|value| marks[value.index()]).collect()
}
