//! From op to gradient function.

use std::fmt;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use super::users::UsersRule;
use super::{Backward, Contribution, ContributionList, Contributions, Saves};
use crate::eager::Op;
use crate::error::{OrPanic, Result, error};

type Function = Box<dyn Fn(&mut Backward, &mut ContributionList) -> Result<()> + Send + Sync>;

pub(crate) enum Rule {
    Gradient {
        /// For the gradient of each input; the last also serves the rest.
        saves: Vec<Saves>,
        function: Function,
    },
    /// The outputs are constants, for this reason.
    Cut(&'static str),
}

impl Rule {
    fn new<R: Contributions>(saves: &[Saves], function: impl Fn(&mut Backward) -> R + Send + Sync + 'static) -> Self {
        Self::Gradient { saves: saves.to_vec(), function: Box::new(move |b, list| function(b).deliver(list)) }
    }

    /// What must be kept for the gradient of one input.
    #[inline]
    pub(crate) fn saves_for(&self, input: usize) -> Saves {
        match self {
            Self::Gradient { saves, .. } => saves.get(input).or(saves.last()).copied().unwrap_or(Saves::NOTHING),
            Self::Cut(_) => Saves::NOTHING,
        }
    }
}

impl<'a> Backward<'a> {
    pub(crate) fn registry(&self) -> &'a GradientRegistry {
        self.registry.downcast_ref().expect("a pass has a registry")
    }
}

/// A table of gradient functions. Give one to a [`TapeOptions`](crate::TapeOptions) to override rules for one tape.
///
/// ```
/// use gradtape::{GradientRegistry, Saves, find_op, prelude::*};
///
/// let mut straight_through = GradientRegistry::new();
/// straight_through.register(find_op("Round")?, Saves::NOTHING, |b| [b.upstream(0).clone()])?;
///
/// let (tape, x) = (GradientTape::options().overriding(&straight_through).start(), Tensor::new(0.7));
/// tape.watch(&x);
/// assert_eq!(tape.gradient(&x.round(), &x)?.item::<f64>(), 1.0);
/// # Ok::<(), gradtape::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct GradientRegistry {
    /// By [`Op::index`].
    rules: Vec<Option<Arc<Rule>>>,
}

static GLOBAL: LazyLock<RwLock<Arc<GradientRegistry>>> = LazyLock::new(|| {
    let mut rules = Rules(GradientRegistry::new());
    super::built_in(&mut rules);
    RwLock::new(Arc::new(rules.0))
});

impl GradientRegistry {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// The rules that tapes use by default, as they stand now.
    pub fn global() -> Arc<Self> {
        GLOBAL.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Adds the gradient function of an op, which reads what `saves` names and returns a contribution for each input.
    ///
    /// # Errors
    /// `AlreadyExists` if this table has a rule for the op.
    pub fn register<R: Contributions>(
        &mut self,
        op: &'static Op,
        saves: impl AsRef<[Saves]>,
        function: impl Fn(&Backward) -> R + Send + Sync + 'static,
    ) -> Result<()> {
        let rule = UsersRule::new(function);
        self.insert(
            op,
            Rule::Gradient { saves: saves.as_ref().to_vec(), function: Box::new(move |b, list| rule.run(b, list)) },
        )
    }

    /// States that an op's outputs are constants. The error for a source that it cuts off gives `reason`.
    ///
    /// # Errors
    /// `AlreadyExists` if this table has a rule for the op.
    pub fn register_none(&mut self, op: &'static Op, reason: &'static str) -> Result<()> {
        self.insert(op, Rule::Cut(reason))
    }

    /// Whether the op has a gradient function.
    pub fn has_gradient(&self, op: &Op) -> bool {
        matches!(self.rule(op), Some(Rule::Gradient { .. }))
    }

    /// The stated reason for which the op has no gradient.
    pub fn reason_for_none(&self, op: &Op) -> Option<&'static str> {
        match self.rule(op)? {
            Rule::Cut(reason) => Some(reason),
            Rule::Gradient { .. } => None,
        }
    }

    #[inline]
    pub(crate) fn rule(&self, op: &Op) -> Option<&Rule> {
        /// The backward pass finds the function itself, in the op.
        static COMPOSITE: LazyLock<Rule> =
            LazyLock::new(|| Rule::new(&[Saves::INPUTS | Saves::OUTPUTS], |_| Vec::<Contribution>::new()));
        match self.rules.get(op.index()) {
            Some(Some(rule)) => Some(rule),
            _ => op.composite().map(|_| &*COMPOSITE),
        }
    }

    /// Takes every rule that `other` has.
    pub(crate) fn override_with(&mut self, other: &Self) {
        self.rules.resize(self.rules.len().max(other.rules.len()), None);
        let given = self.rules.iter_mut().zip(&other.rules).filter(|(_, theirs)| theirs.is_some());
        given.for_each(|(ours, theirs)| ours.clone_from(theirs));
    }

    fn insert(&mut self, op: &Op, rule: Rule) -> Result<()> {
        if self.rule(op).is_some() {
            return Err(error!(
                AlreadyExists,
                "{op:?} has a gradient rule already; a tape's own registry can override it"
            ));
        }
        self.rules.resize(self.rules.len().max(op.index() + 1), None);
        self.rules[op.index()] = Some(Arc::new(rule));
        Ok(())
    }
}

impl fmt::Debug for GradientRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GradientRegistry").field("rules", &self.rules.iter().flatten().count()).finish()
    }
}

/// Gives an op its gradient function, for all tapes that start from now on. See [`Op`] for an example.
///
/// # Errors
/// `AlreadyExists` if it has a rule.
pub fn register_gradient<R: Contributions>(
    op: &'static Op,
    saves: impl AsRef<[Saves]>,
    function: impl Fn(&Backward) -> R + Send + Sync + 'static,
) -> Result<()> {
    Arc::make_mut(&mut GLOBAL.write().unwrap_or_else(PoisonError::into_inner)).register(op, saves, function)
}

/// States that an op's outputs are constants, for all tapes that start from now on.
///
/// # Errors
/// `AlreadyExists` if it has a rule.
pub fn register_no_gradient(op: &'static Op, reason: &'static str) -> Result<()> {
    Arc::make_mut(&mut GLOBAL.write().unwrap_or_else(PoisonError::into_inner)).register_none(op, reason)
}

/// The built-in rules while they are gathered.
pub(crate) struct Rules(GradientRegistry);

impl Rules {
    pub(crate) fn add<R: Contributions>(
        &mut self,
        op: &'static Op,
        saves: impl AsRef<[Saves]>,
        function: impl Fn(&mut Backward) -> R + Send + Sync + 'static,
    ) {
        self.0.insert(op, Rule::new(saves.as_ref(), function)).or_panic();
    }

    /// Ops that have no gradient, and why.
    pub(crate) fn none(&mut self, ops: &[&'static Op], reason: &'static str) {
        ops.iter().for_each(|op| self.0.register_none(op, reason).or_panic());
    }
}
