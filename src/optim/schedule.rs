//! How the learning rate changes.

use std::f64::consts::PI;

use crate::Tensor;

/// A factor for the learning rate, as a function of the number of steps taken so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Schedule {
    warm_up: usize,
    decay: Decay,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Decay {
    #[default]
    None,
    Cosine {
        steps: usize,
        last: f64,
    },
    Linear {
        steps: usize,
        last: f64,
    },
    OneCycle {
        /// The steps at which it is highest, and at which it ends.
        peak: f64,
        end: f64,
        first: f64,
        last: f64,
    },
    Step {
        every: usize,
        factor: f64,
    },
}

impl Schedule {
    /// Always 1.
    pub fn constant() -> Self {
        Self::default()
    }

    /// Falls from 1 to `last` along half a cosine over `steps` steps, and stays there.
    ///
    /// # Panics
    /// If `steps` is 0.
    #[track_caller]
    pub fn cosine(steps: usize, last: f64) -> Self {
        assert!(steps > 0, "a cosine schedule needs at least one step");
        Self { warm_up: 0, decay: Decay::Cosine { steps, last } }
    }

    /// Goes from 1 to `last` in a line over `steps` steps, and stays there.
    ///
    /// # Panics
    /// If `steps` is 0.
    #[track_caller]
    pub fn linear(steps: usize, last: f64) -> Self {
        assert!(steps > 0, "a linear schedule needs at least one step");
        Self { warm_up: 0, decay: Decay::Linear { steps, last } }
    }

    /// Rises from 1/25 to 1 over the first 30% of `steps`, falls to 1/250,000 by the last, and stays there. It is PyTorch's
    /// `OneCycleLR`, with the optimizer's rate as `max_lr` and with `cycle_momentum=False`.
    ///
    /// # Panics
    /// If `steps` is less than 2.
    #[track_caller]
    pub fn one_cycle(steps: usize) -> Self {
        Self::one_cycle_with(steps, 0.3, 1.0 / 25.0, 1.0 / 25.0 / 1e4)
    }

    /// The same, rising from `first` for this share of the steps, and falling to `last`. Each is half a cosine.
    ///
    /// # Panics
    /// If `steps` is less than 2, or the share is not at least 0 and less than 1.
    #[track_caller]
    pub fn one_cycle_with(steps: usize, share: f64, first: f64, last: f64) -> Self {
        assert!(steps > 1, "a cycle needs at least two steps");
        assert!((0.0..1.0).contains(&share), "the rising share must be at least 0 and less than 1, but is {share}");
        let (peak, end) = (share * steps as f64 - 1.0, steps as f64 - 1.0);
        Self { warm_up: 0, decay: Decay::OneCycle { peak, end, first, last } }
    }

    /// Is multiplied by `factor` after every `every` steps.
    ///
    /// # Panics
    /// If `every` is 0.
    #[track_caller]
    pub fn step(every: usize, factor: f64) -> Self {
        assert!(every > 0, "a step schedule needs at least one step between changes");
        Self { warm_up: 0, decay: Decay::Step { every, factor } }
    }

    /// First rises in a line from `1 / steps` to 1, over `steps` steps, and only then begins.
    pub fn after_warm_up(self, steps: usize) -> Self {
        Self { warm_up: steps, ..self }
    }

    /// The factor for each count of steps in a float tensor. It is made of ops, so that a traced step follows it.
    pub fn factor(&self, steps_taken: &Tensor) -> Tensor {
        let elapsed = (steps_taken - self.warm_up).relu();
        let decay = match self.decay {
            Decay::None => steps_taken.ones_like(),
            Decay::Cosine { steps, last } => {
                ((elapsed.minimum(steps) * (PI / steps as f64)).cos() + 1.0) * ((1.0 - last) / 2.0) + last
            }
            Decay::Linear { steps, last } => elapsed.minimum(steps) / steps * (last - 1.0) + 1.0,
            Decay::OneCycle { peak, end, first, last } => {
                let ease = |from: f64, to: f64, share: Tensor| ((share * PI).cos() + 1.0) * ((from - to) / 2.0) + to;
                let falling = ease(1.0, last, (elapsed.minimum(end) - peak) / (end - peak));
                if peak > 0.0 { elapsed.lt(peak).select(ease(first, 1.0, &elapsed / peak), falling) } else { falling }
            }
            Decay::Step { every, factor } => steps_taken.full_like(factor).pow((elapsed / every).floor()),
        };
        decay * ((steps_taken + 1.0) / self.warm_up.max(1)).minimum(1.0)
    }
}
