//! Branches and loops. Besides its own state or results, each passes on the variables that it assigns.

use super::arrays::{Array, Place, in_rows};
use super::lowering::Lowering;
use crate::eager::{Attrs, Flow};
use crate::function::access::Access;
use crate::function::bodies::{ScanForm, body};
use crate::function::graph::Node;
use crate::kernels::registers::{Operation, Register};
use crate::tensor::Spec;

/// What the kernels take for one step of a loop, besides its ops, in plain instructions.
const COST_OF_A_STEP: usize = 384;
/// The kernels spread their cost for each op over the lanes of a map, but run every lane as long as the longest.
const GAIN_OF_LANES: usize = 4;

/// The positions that a scan goes through, and where it stacks its results.
pub(super) struct Course {
    /// It is 0 for a scan in reverse.
    pub(super) first: Register,
    pub(super) end: Register,
    pub(super) stacks: Vec<Register>,
}

/// A `Map` is a scan that carries nothing.
pub(super) fn form_of(flow: Flow, attrs: &Attrs) -> Option<ScanForm> {
    match flow {
        Flow::Scan if !attrs.bool("history") => Some(ScanForm::of(attrs)),
        Flow::Map => Some(ScanForm { scanned: attrs.int("scanned") as usize, ..ScanForm::default() }),
        _ => None,
    }
}

impl Lowering {
    pub(super) fn control(&mut self, node: &Node, inputs: &[Array], specs: &[Spec]) -> Option<Vec<Array>> {
        match node.flow()? {
            Flow::Cond => self.cond(node, inputs, specs),
            Flow::While => self.while_loop(node, inputs, specs),
            Flow::Sweeps => self.sweeps(node, inputs),
            flow @ (Flow::Scan | Flow::Map) => {
                let carried = form_of(flow, &node.attrs)?.carried;
                let end = match inputs[carried].place {
                    Place::Steps(count) => count,
                    _ => self.code.integer(inputs[carried].spec.shape()[0] as i64),
                };
                let reserve = |stack| Some(self.code.reserve(end, u32::try_from(row_bytes(stack)).ok()?));
                let stacks = specs[carried..].iter().map(reserve).collect::<Option<Vec<_>>>()?;
                let course = Course { first: self.code.integer(0), end, stacks };
                let mut outputs = self.scan(node, inputs, &course)?;
                outputs.extend(
                    specs[carried..].iter().zip(course.stacks).map(|(it, at)| Array::new(it, Place::Memory(at))),
                );
                Some(outputs)
            }
            Flow::Reenact | Flow::Derivative => None,
        }
    }

    fn cond(&mut self, node: &Node, inputs: &[Array], specs: &[Spec]) -> Option<Vec<Array>> {
        let (condition, assigned) = (inputs[0].element(&mut self.code, 0)?, assigned(node, inputs)?);
        let mut side = |name| {
            let before = self.variables.clone();
            self.code.open();
            let results = self.body(body(&node.attrs, name).ok()?, inputs[1..].to_vec())?;
            let registers = self.flattened(&results, &assigned)?;
            self.variables = before;
            Some((self.code.close(), registers))
        };
        let sides = [side("if_true")?, side("if_false")?];
        let registers = self.code.branch(condition, sides);
        Some(self.regrouped(&registers, specs, &assigned))
    }

    fn while_loop(&mut self, node: &Node, inputs: &[Array], specs: &[Spec]) -> Option<Vec<Array>> {
        let ((start, captured), assigned) = (inputs.split_at(specs.len()), assigned(node, inputs)?);
        let start = self.flattened(start, &assigned)?;
        let (state, cost_before) = (self.code.open_loop(&start), self.cost_of_kernels);
        let arguments = [self.regrouped(&state, specs, &assigned), captured.to_vec()].concat();
        let [holds] = &self.body(body(&node.attrs, "condition").ok()?, arguments.clone())?[..] else { return None };
        // The condition may have changed variables, as a draw does, and its last turn counts too.
        let (holds, at_exit) =
            (holds.element(&mut self.code, 0)?, self.flattened(&arguments[..specs.len()], &assigned)?);
        let exit = self.code.leave_unless(holds);
        let next = self.body(body(&node.attrs, "body").ok()?, arguments)?;
        let next = self.flattened(&next, &assigned)?;
        self.check_that_it_pays(cost_before, 1)?;
        let last = self.code.close_while([&start, &state, &next], exit, &at_exit);
        Some(self.regrouped(&last, specs, &assigned))
    }

    /// Its function's top level has not been through the passes, since its lengths are not those of the trace.
    fn sweeps(&mut self, node: &Node, inputs: &[Array]) -> Option<Vec<Array>> {
        let graph = body(&node.attrs, "body").ok()?.graph();
        let (count, zero) = (inputs[0].element(&mut self.code, 0)?, self.code.integer(0));
        let steps = Array::new(graph.spec_of(graph.parameters[0]), Place::Steps(self.extreme(true, count, zero)));
        self.graph(graph, [&[steps], &inputs[1..]].concat())
    }

    /// Gives the last state.
    pub(super) fn scan(&mut self, node: &Node, inputs: &[Array], course: &Course) -> Option<Vec<Array>> {
        let ScanForm { carried, scanned, reverse } = form_of(node.flow()?, &node.attrs)?;
        let ((start, rest), assigned) = (inputs.split_at(carried), assigned(node, inputs)?);
        let ((xs, captured), specs) = (rest.split_at(scanned), Vec::from_iter(start.iter().map(|it| it.spec.clone())));
        let xs = xs.iter().map(|x| self.in_rows(x)).collect::<Option<Vec<_>>>()?;
        let start = [self.flattened(start, &assigned)?, vec![course.first]].concat();
        let (state, cost_before) = (self.code.open_loop(&start), self.cost_of_kernels);
        let mut position = state[state.len() - 1];
        if reverse {
            let one = self.code.integer(1);
            let last = self.sub(course.end, one);
            position = self.sub(last, position);
        }

        let mut arguments = self.regrouped(&state, &specs, &assigned);
        for x in xs {
            let place = match x.place {
                Place::Rows { start, stride } => {
                    Place::Memory(self.code.compute(Operation::MulAdd, &[position, stride, start]))
                }
                _ => Place::Registers([position].into()),
            };
            arguments.push(Array::new(&x.spec.with_shape(&x.spec.shape()[1..]), place));
        }
        let results = self.body(body(&node.attrs, "body").ok()?, [&arguments, captured].concat())?;
        for (result, &stack) in results[carried..].iter().zip(&course.stacks) {
            let stride = self.code.integer(result.spec.byte_size().ok()? as i64);
            let row = self.code.compute(Operation::MulAdd, &[position, stride, stack]);
            result.store(&mut self.code, row)?;
        }
        let next = self.flattened(&results[..carried], &assigned)?;
        self.check_that_it_pays(cost_before, if node.flow() == Some(Flow::Map) { GAIN_OF_LANES } else { 1 })?;
        self.code.close_counted(&state, &next, course.end);
        Some(self.regrouped(&state, &specs, &assigned))
    }

    /// The same array as `Rows` or `Steps`.
    fn in_rows(&mut self, x: &Array) -> Option<Array> {
        let (start, stride) = match &x.place {
            Place::Rows { .. } | Place::Steps(_) => return Some(x.clone()),
            Place::Constant(tensor) if tensor.shape() == x.spec.shape() => {
                let (tensor, stride) = in_rows(tensor)?;
                (self.table(tensor), stride)
            }
            _ => (self.in_memory(x)?, row_bytes(&x.spec) as i64),
        };
        Some(Array::new(&x.spec, Place::Rows { start, stride: self.code.integer(stride) }))
    }

    /// Whether a step of the open loop is quicker in the interpreter than on the kernels. Native code is held to the
    /// same test, so that the results do not depend on whether there is any.
    fn check_that_it_pays(&mut self, cost_before: usize, gain_of_kernels: usize) -> Option<()> {
        self.cost_of_kernels += COST_OF_A_STEP;
        (self.code.cost() * gain_of_kernels <= self.cost_of_kernels - cost_before).then_some(())
    }

    /// The elements of some arrays, and then those of some variables.
    fn flattened(&mut self, arrays: &[Array], variables: &[usize]) -> Option<Vec<Register>> {
        let all = arrays.iter().chain(variables.iter().map(|&number| &self.variables[number]));
        Some(all.map(|array| array.elements(&mut self.code)).collect::<Option<Vec<_>>>()?.concat())
    }

    /// Undoes [`flattened`](Self::flattened): gives the arrays, and sets the variables.
    fn regrouped(&mut self, mut registers: &[Register], specs: &[Spec], variables: &[usize]) -> Vec<Array> {
        let mut next = |spec: &Spec| {
            Array::of_registers(spec, registers.split_off(..spec.numel()).expect("there is one for each element"))
        };
        let arrays = specs.iter().map(&mut next).collect();
        variables.iter().for_each(|&number| self.variables[number] = next(&self.variables[number].spec));
        arrays
    }
}

/// The numbers of the variables that a node may assign, each once.
fn assigned(node: &Node, inputs: &[Array]) -> Option<Vec<usize>> {
    let handles = inputs.iter().zip(node.accesses()).filter(|(_, access)| *access == Access::Write);
    let number =
        |(handle, _): (&Array, _)| if let Place::Variable(number) = handle.place { Some(number) } else { None };
    let mut numbers = handles.map(number).collect::<Option<Vec<_>>>()?;
    numbers.sort_unstable();
    numbers.dedup();
    Some(numbers)
}

fn row_bytes(stack: &Spec) -> usize {
    stack.shape()[1..].iter().fold(stack.dtype().size(), |bytes, &len| bytes.saturating_mul(len))
}
