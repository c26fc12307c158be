//! What the first-order optimizers share: their parameters, each one's state and group, and the learning rate.

use std::collections::HashMap;

use super::Schedule;
use super::update::Update;
use crate::device::Device;
use crate::{Attrs, DType, Gradients, Module, Op, Rollback, State, Tensor, TensorId, Variable, no_grad};

/// Settings for some of an optimizer's parameters, in place of its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Group {
    rate_factor: Option<f64>,
    weight_decay: Option<f64>,
}

impl Group {
    /// A group that changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the learning rate.
    #[track_caller]
    pub fn rate_factor(self, factor: f64) -> Self {
        Self { rate_factor: Some(non_negative("the rate factor", factor)), ..self }
    }

    /// Replaces the weight decay.
    #[track_caller]
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: Some(non_negative("the weight decay", decay)), ..self }
    }
}

#[track_caller]
pub(super) fn non_negative(what: &str, value: f64) -> f64 {
    assert!(value >= 0.0 && value.is_finite(), "{what} must be finite and not negative, but is {value}");
    value
}

#[track_caller]
pub(super) fn fraction(what: &str, value: f64) -> f64 {
    assert!((0.0..1.0).contains(&value), "{what} must be at least 0 and less than 1, but is {value}");
    value
}

/// Zeros like a weight, wide enough to accumulate in.
pub(super) fn zeros_for(weight: &Variable) -> Variable {
    let dtype = weight.dtype().widened();
    Variable::new(no_grad(|| weight.read().cast(dtype).zeros_like())).frozen()
}

pub(super) fn counter() -> Variable {
    Variable::new(Tensor::new(0i64))
}

/// A compiled step would have to wait for a count that it changed in main memory, so on a device that compiles this one
/// starts beside the weight.
pub(super) fn counter_for(weight: &Variable) -> Variable {
    let (zero, device) = (Tensor::new(0i64), weight.device());
    Variable::new(if device.compiles() { zero.to_device(&device) } else { zero })
}

type Initial = fn(&Variable) -> Variable;

#[derive(Clone, Debug)]
struct Parameter {
    name: String,
    weight: Variable,
    /// In the order in which the update op takes them, under PyTorch's names.
    state: Vec<(&'static str, Variable)>,
    group: Group,
}

#[derive(Clone, Debug)]
pub(super) struct Parameters {
    parameters: Vec<Parameter>,
    /// The model's variables that have no state here, with their places in its order.
    frozen: HashMap<TensorId, (usize, Parameter)>,
    /// The pieces of state that each parameter has, and how each starts.
    kinds: Vec<(&'static str, Initial)>,
    pub(super) learning_rate: Variable,
    steps: Variable,
    pub(super) schedule: Schedule,
    op: &'static Op,
    pub(super) attrs: Attrs,
}

impl Parameters {
    #[track_caller]
    pub(super) fn new(model: &(impl Module + ?Sized), learning_rate: f64, op: &str, attrs: Attrs) -> Self {
        let parameter = |(name, weight)| Parameter { name, weight, state: Vec::new(), group: Group::new() };
        let parameters: Vec<_> = model.trainable_variables().into_iter().map(parameter).collect();
        assert!(!parameters.is_empty(), "the model has no trainable variable to optimize");
        let frozen = model.named_variables().into_iter().enumerate().filter(|(_, named)| !named.1.is_trainable());
        // In reverse, so that a tied variable ends with the first of its names.
        let frozen = frozen.rev().map(|(place, named)| (named.1.id(), (place, parameter(named)))).collect();
        Self {
            steps: counter_for(&parameters[0].weight),
            parameters,
            frozen,
            kinds: Vec::new(),
            learning_rate: Variable::new(Tensor::new(non_negative("the learning rate", learning_rate))).frozen(),
            schedule: Schedule::constant(),
            op: crate::find_op(op).expect("the update ops are built in"),
            attrs,
        }
    }

    /// Gives every parameter a piece of state, unless it has one of that name.
    pub(super) fn keep(&mut self, name: &'static str, initial: Initial) {
        if self.kinds.iter().all(|kind| kind.0 != name) {
            self.kinds.push((name, initial));
            self.parameters.iter_mut().for_each(|parameter| parameter.state.push((name, initial(&parameter.weight))));
        }
    }

    pub(super) fn include_thawed(&mut self) {
        let thawed = self.frozen.extract_if(|_, (_, parameter)| parameter.weight.is_trainable());
        let mut thawed: Vec<_> = thawed.map(|(_, placed)| placed).collect();
        thawed.sort_by_key(|(place, _)| *place);
        for (_, mut parameter) in thawed {
            parameter.state = self.kinds.iter().map(|(name, initial)| (*name, initial(&parameter.weight))).collect();
            self.parameters.push(parameter);
        }
    }

    pub(super) fn set(&mut self, name: &'static str, value: impl Into<crate::Attr>) {
        self.attrs = self.attrs.clone().with(name, value);
    }

    #[track_caller]
    pub(super) fn group(&mut self, select: &dyn Fn(&str, &Variable) -> bool, group: Group) {
        let frozen = self.frozen.values_mut().map(|(_, parameter)| parameter).filter(|it| !it.weight.is_buffer());
        let mut members = self.parameters.iter_mut().chain(frozen).filter(|it| select(&it.name, &it.weight)).peekable();
        assert!(members.peek().is_some(), "the group selects none of the optimizer's parameters");
        for Parameter { group: own, .. } in members {
            own.rate_factor = group.rate_factor.or(own.rate_factor);
            own.weight_decay = group.weight_decay.or(own.weight_decay);
        }
    }

    pub(super) fn current_rate(&self) -> Tensor {
        let base = self.learning_rate.read();
        if self.schedule == Schedule::constant() {
            base
        } else {
            base * self.schedule.factor(&self.steps.read().cast(DType::F64))
        }
    }

    #[track_caller]
    pub(super) fn step(&self, gradients: &Gradients) {
        if let Some((_, Parameter { name, .. })) =
            gradients.iter().find_map(|(_, variable, _)| self.frozen.get(&variable.id()))
        {
            panic!("`{name}` has a gradient, but was frozen when the optimizer was made: call `include_thawed`");
        }
        let any_ours = self.parameters.iter().any(|parameter| gradients.get(&parameter.weight).is_some());
        assert!(
            any_ours || gradients.is_empty(),
            "the gradients are for another model than the optimizer was made for"
        );
        let rate = self.current_rate();
        // A device may fail between two updates. In main memory, to keep the old values would make each update a copy.
        let is_main = |device: Device| device == Device::cpu(0);
        let may_fail = !(is_main(rate.device()) && self.parameters.iter().all(|it| is_main(it.weight.device())));
        let changed = self.parameters.iter().flat_map(|it| it.state.iter().map(|state| &state.1).chain([&it.weight]));
        let rollback = may_fail.then(|| Rollback::new(changed));
        for Parameter { name, weight, state, group } in &self.parameters {
            let rate = group.rate_factor.map_or_else(|| rate.clone(), |factor| &rate * factor);
            let attrs = group.weight_decay.into_iter().fold(self.attrs.clone(), |all, it| all.with("weight_decay", it));
            let variables = Vec::from_iter([weight].into_iter().chain(state.iter().map(|it| &it.1)));
            let update = Update { op: self.op, attrs, rate, name, steps: &self.steps };
            if let Err(error) = gradients.if_present(weight, |gradient| update.apply(&variables, gradient)) {
                panic!("cannot update `{name}`: {error}");
            }
        }
        self.steps.assign_add(1);
        rollback.into_iter().for_each(Rollback::commit);
    }
}

/// The weights are the model's to save, so only the state is visited.
impl Module for Parameters {
    fn visit(&self, prefix: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
        self.learning_rate.visit_as(prefix, "learning_rate", visitor);
        self.steps.visit_as(prefix, "steps", visitor);
        for Parameter { name, state, .. } in &self.parameters {
            state.iter().for_each(|(kind, it)| it.visit_as(prefix, &format!("state.{name}.{kind}"), visitor));
        }
    }

    fn visit_mut(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
        self.learning_rate.visit_mut_as(prefix, "learning_rate", visitor);
        self.steps.visit_mut_as(prefix, "steps", visitor);
        for Parameter { name, state, .. } in &mut self.parameters {
            state.iter_mut().for_each(|(kind, it)| it.visit_mut_as(prefix, &format!("state.{name}.{kind}"), visitor));
        }
    }
}
