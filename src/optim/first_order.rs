//! SGD, Adam, AdamW and RMSprop, with PyTorch's formulas and defaults.

use super::parameters::{Parameters, counter_for, fraction, non_negative, zeros_for};
use super::{Group, Optimizer, Schedule};
use crate::{Attrs, Gradients, Module, Tensor, Variable};

macro_rules! optimizers {
    ($($(#[$doc:meta])* $Name:ident;)+) => {$(
        $(#[$doc])*
        ///
        /// It optimizes the variables that are trainable when it is made. Clones share its state.
        ///
        /// # Panics
        /// `new` panics if there are none, and each setting if its value is out of range.
        #[derive(Clone, Debug)]
        pub struct $Name(Parameters);

        impl $Name {
            /// Sets the weight decay of all parameters whose group has none.
            #[track_caller]
            pub fn weight_decay(mut self, decay: f64) -> Self {
                self.0.set("weight_decay", non_negative("the weight decay", decay));
                self
            }

            /// Makes the learning rate follow a schedule.
            pub fn schedule(mut self, schedule: Schedule) -> Self {
                self.0.schedule = schedule;
                self
            }

            /// Gives other settings to the parameters that `select` picks by name and variable. Later groups win.
            ///
            /// # Panics
            /// If it picks none.
            #[track_caller]
            pub fn group(mut self, select: impl Fn(&str, &Variable) -> bool, group: Group) -> Self {
                self.0.group(&select, group);
                self
            }

            /// Takes in the model's parameters that have been thawed since it was made, with fresh state and with the
            /// groups that pick them. The others keep their state, and the schedule its place.
            #[must_use]
            pub fn include_thawed(mut self) -> Self {
                self.0.include_thawed();
                self
            }

            /// The learning rate of the next step, with the schedule applied, as an f64 scalar.
            pub fn current_rate(&self) -> Tensor {
                self.0.current_rate()
            }
        }

        impl Optimizer for $Name {
            fn step(&self, gradients: &Gradients) {
                self.0.step(gradients);
            }

            fn learning_rate(&self) -> &Variable {
                &self.0.learning_rate
            }
        }

        impl Module for $Name {
            fn visit(&self, prefix: &str, visitor: &mut dyn FnMut(&str, &Variable)) {
                self.0.visit(prefix, visitor);
            }

            fn visit_mut(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut Variable)) {
                self.0.visit_mut(prefix, visitor);
            }
        }
    )+};
}

optimizers! {
    /// Stochastic gradient descent, with optional momentum.
    Sgd;
    /// Adam. Its weight decay, none by default, is added to the gradient.
    Adam;
    /// Adam whose weight decay, 0.01 by default, shrinks the weights directly.
    AdamW;
    /// RMSprop, with optional momentum.
    RmsProp;
}

impl Sgd {
    /// Plain gradient descent on a model's trainable variables.
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized), learning_rate: f64) -> Self {
        let attrs = Attrs::new().with("weight_decay", 0.0).with("momentum", 0.0).with("nesterov", false);
        Self(Parameters::new(model, learning_rate, "SgdUpdate", attrs))
    }

    /// Steps along a velocity that decays by this factor.
    #[track_caller]
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.0.set("momentum", fraction("the momentum", momentum));
        self.0.keep("momentum_buffer", zeros_for);
        self
    }

    /// Nesterov's form of [`momentum`](Self::momentum).
    #[track_caller]
    pub fn nesterov(mut self, momentum: f64) -> Self {
        self.0.set("nesterov", true);
        self.momentum(momentum)
    }
}

macro_rules! adam {
    ($Name:ident, decay: $decay:literal, decoupled: $decoupled:literal) => {
        impl $Name {
            /// An optimizer for a model's trainable variables.
            #[track_caller]
            pub fn new(model: &(impl Module + ?Sized), learning_rate: f64) -> Self {
                let attrs = Attrs::new().with("decoupled", $decoupled);
                let mut parameters = Parameters::new(model, learning_rate, "AdamUpdate", attrs);
                parameters.keep("exp_avg", zeros_for);
                parameters.keep("exp_avg_sq", zeros_for);
                parameters.keep("step", counter_for);
                Self(parameters).weight_decay($decay).betas(0.9, 0.999).eps(1e-8)
            }

            /// How slowly the means of the gradient and of its square change: 0.9 and 0.999 by default.
            #[track_caller]
            pub fn betas(mut self, beta1: f64, beta2: f64) -> Self {
                self.0.set("beta1", fraction("beta1", beta1));
                self.0.set("beta2", fraction("beta2", beta2));
                self
            }

            /// What is added to the denominator: 1e-8 by default.
            #[track_caller]
            pub fn eps(mut self, eps: f64) -> Self {
                self.0.set("eps", non_negative("eps", eps));
                self
            }
        }
    };
}

adam!(Adam, decay: 0.0, decoupled: false);
adam!(AdamW, decay: 0.01, decoupled: true);

impl RmsProp {
    /// An optimizer for a model's trainable variables.
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized), learning_rate: f64) -> Self {
        let mut parameters = Parameters::new(model, learning_rate, "RmsPropUpdate", Attrs::new().with("momentum", 0.0));
        parameters.keep("square_avg", zeros_for);
        Self(parameters).weight_decay(0.0).alpha(0.99).eps(1e-8)
    }

    /// How slowly the mean of the gradient's square changes: 0.99 by default.
    #[track_caller]
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.0.set("alpha", fraction("alpha", alpha));
        self
    }

    /// What is added to the denominator: 1e-8 by default.
    #[track_caller]
    pub fn eps(mut self, eps: f64) -> Self {
        self.0.set("eps", non_negative("eps", eps));
        self
    }

    /// Steps along a velocity that decays by this factor.
    #[track_caller]
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.0.set("momentum", fraction("the momentum", momentum));
        self.0.keep("momentum_buffer", zeros_for);
        self
    }
}
