//! The calls by which an op's definition states its [facts](super::facts).

use super::attrs::{Attr, Attrs};
use super::facts::{
    Autocast, AxisMap, BatchingRule, CallSpec, Crossing, Identity, Linearity, Rewriting, TangentRule, View,
};
use super::op::{Line, Op};
use crate::error::{Result, error};
use crate::kernels::loops::Loop;
use crate::tensor::DType;

impl Op {
    /// Tells [`vmap`](crate::function::vmap) how to run the op on a whole batch, in place of once for each example.
    ///
    /// The rule returns the outputs, each with the batch as its first axis, or `None` to leave this call to the loop.
    /// It may be traced, and derivatives pass through the ops that it runs.
    ///
    /// ```
    /// use gradtape::{Op, prelude::*};
    ///
    /// static HALVE: Op = Op::new("Halve", 1..=1, |x, _| Ok(vec![x[0].clone()]), |call| Ok(vec![call.input(0) * 0.5]))
    ///     .with_batching(|batch| HALVE.run(&[&batch.inputs()[0]], batch.attrs()).map(Some));
    ///
    /// let halves = vmap(Tensor::new([2.0, 6.0]), |x| HALVE.run(&[&x], &Default::default()))?;
    /// assert_eq!(halves, [Tensor::new([1.0, 3.0])]);
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    pub const fn with_batching(mut self, rule: BatchingRule) -> Self {
        self.facts.batching = Some(rule);
        self
    }

    /// Gives forward mode the tangents of the outputs, which it would otherwise find by transposing the gradient
    /// function. The rule returns one for each output, where `None` is zero. Written in ops, it has derivatives too.
    ///
    /// ```
    /// use gradtape::{Op, prelude::*};
    ///
    /// static GROW: Op = Op::new("Grow", 1..=1, |x, _| Ok(vec![x[0].clone()]), |call| Ok(vec![call.input(0).exp()]))
    ///     .with_tangent(|call| Ok(vec![call.tangents()[0].as_ref().map(|t| t * call.output(0))]));
    ///
    /// let (forward, x) = (ForwardAccumulator::new(), Tensor::new(0.0));
    /// forward.watch(&x, &Tensor::new(3.0));
    /// let y = GROW.run(&[&x], &Default::default())?;
    /// assert_eq!(forward.jvp(&y[0])?, Tensor::new(3.0));
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    pub const fn with_tangent(mut self, rule: TangentRule) -> Self {
        self.facts.tangent = Some(rule);
        self
    }

    /// Declares that the sizes of the outputs depend on the values of the inputs, as those of a list of the nonzero
    /// elements do. Inference then fixes only their dtypes and ranks. The kernel always runs in main memory, and the op
    /// is refused in a trace and in a graph, where every shape must be known.
    pub const fn with_data_dependent_shapes(mut self) -> Self {
        self.facts.has_data_dependent_shapes = true;
        self
    }

    /// Whether a call can be a node of a graph.
    pub(crate) fn check_traceable(&self, line: Line) -> Result<()> {
        if !self.facts.has_data_dependent_shapes {
            return Ok(());
        }
        Err(error!(
            FailedPrecondition,
            "the shape of {self:?}'s result, at {line}, depends on values, which a graph does not have until it runs. \
             Call it outside the trace, or keep the shape and mask with `select`"
        ))
    }

    pub(crate) const fn built_in(mut self) -> Self {
        self.facts.is_built_in = true;
        self
    }

    pub(crate) fn is_built_in(&self) -> bool {
        self.facts.is_built_in
    }

    /// `vmap` follows the map wherever the op has no batching rule, or that declines.
    pub(crate) const fn with_axes(mut self, axes: AxisMap) -> Self {
        self.facts.axes = Some(axes);
        self
    }

    pub(crate) const fn with_shape_in(mut self, attr: &'static str) -> Self {
        self.facts.shape_attr = Some(attr);
        self
    }

    pub(crate) const fn with_mean_as_sum(mut self, as_sum: fn(&Attrs) -> Option<Rewriting>) -> Self {
        self.facts.as_sum = Some(as_sum);
        self
    }

    pub(crate) const fn linear(mut self, linearity: Linearity) -> Self {
        self.facts.linearity = linearity;
        self
    }

    pub(crate) const fn with_symmetric_jacobian(mut self) -> Self {
        self.facts.has_symmetric_jacobian = true;
        self
    }

    pub(crate) const fn with_view(mut self, view: View) -> Self {
        self.facts.view = view;
        self
    }

    pub(crate) const fn with_flops(mut self, flops: fn(&CallSpec) -> u128) -> Self {
        self.facts.flops = flops;
        self
    }

    /// Declares that the op does no arithmetic.
    pub(crate) const fn only_copying(self) -> Self {
        self.with_flops(|_| 0)
    }

    pub(crate) const fn with_identities(mut self, identities: &'static [Identity]) -> Self {
        self.facts.identities = identities;
        self
    }

    pub(crate) const fn with_autocast(mut self, class: Autocast) -> Self {
        self.facts.autocast = class;
        self
    }

    pub(crate) const fn with_element_loop(mut self, element_loop: fn(DType, DType) -> Loop) -> Self {
        self.facts.element_loop = Some(element_loop);
        self
    }

    pub(crate) const fn crossing_devices(mut self, crossing: Crossing) -> Self {
        self.facts.crossing = Some(crossing);
        self
    }

    pub(crate) const fn needing_no_kernel(mut self) -> Self {
        self.facts.needs_no_kernel = true;
        self
    }

    /// The attributes of a call whose output has come to have another shape.
    pub(crate) fn attrs_for_shape(&self, attrs: &Attrs, shape: &[usize]) -> Attrs {
        match self.facts.shape_attr.map(|name| (name, attrs.get(name))) {
            None => attrs.clone(),
            Some((name, Some(Attr::Shape(_)))) => attrs.clone().with(name, shape),
            Some((name, _)) => attrs.clone().with(name, Vec::from_iter(shape.iter().map(|&size| size as i64))),
        }
    }

    /// Whether a call in main memory is just the op's own kernel, so that it may be fused.
    #[inline]
    pub(crate) fn runs_as_a_plain_kernel(&self) -> bool {
        !self.has_registered_kernel() && self.facts.crossing.is_none()
    }
}
