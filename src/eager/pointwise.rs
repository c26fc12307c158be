//! Shape inference and the kernel that all elementwise ops share.

use smallvec::SmallVec;

pub(crate) use super::loops::{Pointwise, Signature};
use super::{Call, Input};
use crate::error::{Result, ensure};
use crate::kernels::loops::Loop;
use crate::kernels::tiles::{self, Strided};
use crate::tensor::{DType, Spec, Tensor, layout};

/// Below this size a pooled buffer is as good as the input's own.
pub(crate) const SMALLEST_WORTH_REUSING: usize = 8 << 10;

impl Pointwise {
    #[inline]
    pub(crate) fn loop_for(&self, dtype: DType) -> Option<Loop> {
        self.loops[dtype as usize]
    }

    pub(super) fn infer(&self, inputs: &[&Spec]) -> Result<Spec> {
        let (conditions, operands) = inputs.split_at(usize::from(self.signature == Signature::Choice));
        ensure!(conditions.iter().all(|spec| spec.dtype() == DType::Bool), "the condition must be bool");
        let dtype = operands[0].dtype();
        ensure!(operands.iter().all(|spec| spec.dtype() == dtype), "the dtypes differ: `cast` one of the operands");
        ensure!(self.loop_for(dtype.widened()).is_some(), "{}", dtype.refusal("`cast` first"));
        let mut spec = inputs[0].with_dtype(match self.signature {
            Signature::Same | Signature::Choice => dtype,
            Signature::Predicate => DType::Bool,
            Signature::Part => dtype.part(),
            Signature::Whole => dtype.complex()?,
        });
        for input in &inputs[1..] {
            if input.rank() > 0 && !input.shape().iter().eq(spec.shape()) {
                spec = spec.with_shape(layout::broadcast_shapes(spec.shape(), input.shape())?);
            }
        }
        Ok(spec)
    }

    /// The whole op, if its inputs are scalars that need no checking: scientific code runs millions of these.
    #[inline(always)]
    pub(super) fn on_scalars(&self, inputs: &[Input]) -> Option<Tensor> {
        let (dtype, mut bits) = (inputs[0].dtype(), 0u64);
        let body = self.loop_for(dtype).filter(|_| self.signature == Signature::Same)?;
        let mut pointers = [std::ptr::from_mut(&mut bits).cast::<u8>(); 4];
        for (pointer, input) in pointers[1..].iter_mut().zip(inputs) {
            *pointer = input.inline_scalar().filter(|_| input.dtype() == dtype)?.cast_mut();
        }
        // SAFETY: each pointer is to one element of the loop's dtype, and only the first is written.
        unsafe { body(&pointers[..=inputs.len()], 1) };
        Some(Tensor::from_bits(bits, dtype))
    }

    pub(super) fn compute(&self, call: &mut Call) -> Result<Vec<Tensor>> {
        let spec = &call.outputs[0];
        let (shape, len, grain) = (spec.shape(), spec.numel(), tiles::GRAIN / self.cost);
        let dtype = call.input(call.inputs.len() - 1).dtype();
        let wide = self.loop_for(dtype.widened()).expect("inference found the loop");
        let is_half = [self.signature != Signature::Predicate, self.signature != Signature::Choice, true, true];
        // SAFETY: it is called only with `len` consecutive elements of each operand, and an output that none overlaps.
        let body = |pointers: &[*mut u8], len| unsafe {
            match dtype.half() {
                Some(half) => half.run(wide, pointers, is_half, len),
                None => wide(pointers, len),
            }
        };
        let is_whole = |x: &Tensor| x.shape().iter().eq(shape) && x.is_contiguous();

        if len < (2 * grain).min(SMALLEST_WORTH_REUSING) && call.inputs().all(is_whole) {
            let mut out = Tensor::allocate(spec)?;
            let mut pointers = [out.as_mut_ptr(); 4];
            pointers[1..].iter_mut().zip(call.inputs()).for_each(|(pointer, x)| *pointer = x.as_ptr().cast_mut());
            body(&pointers[..=call.inputs.len()], len);
            return Ok(vec![out]);
        }

        let mut operands: SmallVec<[Strided; 4]> = call.inputs().map(|x| x.strided(shape)).collect();
        let candidates = if len >= SMALLEST_WORTH_REUSING { 0..operands.len() } else { 0..0 };
        let reused =
            candidates.into_iter().find_map(|i| if call.input(i).spec() == spec { call.reuse(i) } else { None });
        let mut out = reused.map_or_else(|| allocate_like_inputs(spec, call), Ok)?;
        operands.insert(0, Strided { start: out.as_mut_ptr(), ..out.strided(shape) });
        // SAFETY: the operands cover `shape` in the loop's types. The output is new, or exactly one of the inputs.
        unsafe { tiles::for_each_tile(shape, &operands, 1, grain, &body) };
        Ok(vec![out])
    }
}

/// An output laid out like the first input that fills it, so that a channels-last or transposed layout carries on.
pub(crate) fn allocate_like_inputs(spec: &Spec, call: &Call) -> Result<Tensor> {
    let is_unrepeated = |x: &Tensor| x.shape().iter().zip(x.strides()).all(|(&size, &stride)| size == 1 || stride != 0);
    match call.inputs().find(|x| x.shape() == spec.shape() && is_unrepeated(x)) {
        Some(x) if !x.is_contiguous() => Tensor::allocate_in_order(spec, layout::memory_order(x.strides()).into_iter()),
        _ => Tensor::allocate(spec),
    }
}
