//! Lets an op on floats take complex numbers too, by a formula in other ops that comes down to their real parts.

use super::Attrs;
use super::context::Stage;
use super::op::{Call, Decomposition, Op};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Spec, Tensor};

impl Op {
    /// Gives the outputs of a call whose first input is complex. That is its decomposition, and also its kernel unless
    /// it has an elementwise loop for the dtype. The shapes are those of the same call on floats.
    pub(crate) const fn on_complex(mut self, formula: Decomposition) -> Self {
        self.facts.on_complex = Some(formula);
        self
    }

    /// The same, for an op whose decomposition, given before, holds of complex numbers too.
    pub(crate) const fn also_on_complex(self) -> Self {
        let decomposition = self.decomposition().expect("it has a decomposition");
        self.on_complex(decomposition)
    }

    /// Names an output that is real even then, as eigenvalues are.
    pub(crate) const fn with_real_output(mut self, output: usize) -> Self {
        self.facts.real_output = Some(output);
        self
    }

    /// The formula that serves a call, given the dtype of its first input.
    #[inline]
    pub(crate) fn complex_formula(&self, first: Option<DType>) -> Option<Decomposition> {
        self.facts.on_complex.filter(|_| first.is_some_and(DType::is_complex))
    }

    /// The same, if it stands in for the kernel.
    #[inline]
    pub(super) fn complex_kernel(&self, first: Option<DType>) -> Option<Decomposition> {
        self.complex_formula(first)
            .filter(|_| self.as_pointwise().is_none_or(|it| first.and_then(|dtype| it.loop_for(dtype)).is_none()))
    }

    #[inline(never)]
    pub(super) fn complex_output_specs(&self, inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
        let dtype = inputs[0].dtype();
        ensure!(inputs.iter().all(|spec| spec.dtype() == dtype), "the dtypes differ: `cast` one of the operands");
        let parts: Vec<_> = inputs.iter().map(|spec| spec.with_dtype(dtype.part())).collect();
        let outputs = self.output_specs(&Vec::from_iter(&parts), attrs)?.into_iter().enumerate();
        let is_complex = |index, spec: &Spec| spec.dtype().is_float() && self.facts.real_output != Some(index);
        Ok(outputs.map(|(index, spec)| if is_complex(index, &spec) { spec.with_dtype(dtype) } else { spec }).collect())
    }
}

impl Call<'_, '_> {
    #[inline(never)]
    pub(super) fn run_formula(&self, formula: Decomposition) -> Result<Vec<Tensor>> {
        let _users_line = Stage { line: Some(self.line), ..Stage::current() }.enter();
        formula(&self.inputs().cloned().collect::<Vec<_>>(), self.attrs)
    }
}
