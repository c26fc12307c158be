//! Complex numbers: making them, and taking them apart.

pub(crate) mod elementary;
pub(crate) mod reductions;

use super::decomposing::{formula, is};
use super::elementwise::elementwise;
use super::operand::run_binary;
use super::{Operand, or_refuse, same_float};
use crate::eager::facts::{Autocast, Identity, Linearity};
use crate::eager::{Attrs, Op, attrs, run};
use crate::error::Result;
use crate::kernels::math;
use crate::tensor::{DType, Tensor};

elementwise! {
    COMPLEX "Complex" _(re, im) -> whole parts: num_complex::Complex::new(re, im)
        => .linear(Linearity::Joint).with_autocast(Autocast::Full).with_primitive(is!(Complex));
    REAL "Real" _(z) -> part complex: z.re
        => .linear(Linearity::Joint).with_identities(&[Identity::TakesBack(&COMPLEX, 0)]).with_primitive(is!(Real));
    IMAG "Imag" _(z) -> part complex: z.im
        => .linear(Linearity::Joint).with_identities(&[Identity::TakesBack(&COMPLEX, 1)]).with_primitive(is!(Imag));
    CONJ "Conj" _(z) complex: z.conj()
        => .linear(Linearity::Joint).with_identities(&[Identity::Involution])
        .with_decomposition(formula!(|z| Tensor::complex(z.real(), -z.imag())));
    MODULUS "Modulus" _(z) -> part complex_simd: math::complex::modulus(z)
        => .with_decomposition(formula!(|z| z.real().hypot(z.imag())));
}

impl Tensor {
    /// Complex numbers from their real and imaginary parts, which broadcast. f32s give c64, and f64s c128.
    ///
    /// The gradient of a real loss for `z = x + iy` is `∂/∂x + i ∂/∂y`, as in PyTorch, so subtracting it descends.
    ///
    /// ```
    /// use gradtape::{Complex, prelude::*};
    ///
    /// let z = Tensor::complex(Tensor::new(3.0), 4.0);
    /// assert_eq!((&z * Complex::new(0.0, 1.0)).item::<Complex<f64>>(), Complex::new(-4.0, 3.0));
    /// assert_eq!(grad(&z, |z| z.abs())?, Tensor::new(Complex::new(0.6, 0.8)));
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    ///
    /// # Panics
    /// Unless both are f32 or both are f64.
    #[track_caller]
    pub fn complex(real: impl Operand, imag: impl Operand) -> Tensor {
        run_binary(&COMPLEX, real, imag)
    }

    /// Complex numbers from their [`abs`](Self::abs) and [`angle`](Self::angle): `abs · exp(i · angle)`.
    ///
    /// # Panics
    /// Unless both are f32 or both are f64.
    #[track_caller]
    pub fn polar(abs: impl Operand, angle: impl Operand) -> Tensor {
        let (abs_dtype, angle_dtype) = (abs.dtype(), angle.dtype());
        let (abs, angle) = (abs.into_input(angle_dtype), angle.into_input(abs_dtype));
        let [abs, angle] = [&*abs, &*angle].map(|x| x.clone().rounded_to(x.dtype()));
        let checked = same_float(&[abs.spec(), angle.spec()]).and_then(|()| abs.dtype().complex());
        or_refuse("Polar", &[&abs, &angle], checked);
        Tensor::complex(&abs * angle.cos(), abs * angle.sin())
    }

    /// The real parts. A real tensor is its own.
    #[track_caller]
    pub fn real(&self) -> Tensor {
        if self.dtype().is_complex() { run(&REAL, [self.into()], attrs!()) } else { self.clone() }
    }

    /// The imaginary parts. Those of a real tensor are constant zeros.
    #[track_caller]
    pub fn imag(&self) -> Tensor {
        if self.dtype().is_complex() { run(&IMAG, [self.into()], attrs!()) } else { self.zeros_like() }
    }

    /// The complex conjugates. A real tensor is its own.
    #[track_caller]
    pub fn conj(&self) -> Tensor {
        if self.dtype().is_complex() { run(&CONJ, [self.into()], attrs!()) } else { self.clone() }
    }

    /// The conjugate transpose of each matrix in a batch. For real ones it is [`t`](Self::t).
    #[track_caller]
    pub fn adjoint(&self) -> Tensor {
        self.conj().t()
    }

    /// The angle from the positive real axis, from -π to π. Its gradient at 0 is 0.
    #[track_caller]
    pub fn angle(&self) -> Tensor {
        self.imag().atan2(self.real())
    }

    /// The real and imaginary parts.
    #[track_caller]
    pub(crate) fn parts(&self) -> [Tensor; 2] {
        [self.real(), self.imag()]
    }

    /// A complex tensor's parts along a new last axis. A real tensor is left as it is.
    #[track_caller]
    pub(crate) fn as_reals(&self) -> Tensor {
        if self.dtype().is_complex() { Tensor::stack(&self.parts(), -1) } else { self.clone() }
    }

    /// Undoes [`as_reals`](Self::as_reals) for a tensor of `dtype`.
    #[track_caller]
    pub(crate) fn reals_into(self, dtype: DType) -> Tensor {
        let reals = self.into_dtype(dtype.part());
        if !dtype.is_complex() {
            return reals;
        }
        let [re, im] = [0, 1].map(|part| reals.narrow(-1, part, 1).squeeze(-1));
        Tensor::complex(re, im)
    }
}

/// A linear op with real coefficients, on the real parts of its inputs and then on the imaginary ones.
pub(crate) fn on_each_part(op: &'static Op, inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let [re, im] = [Tensor::real, Tensor::imag].map(|part| {
        let parts: Vec<_> = inputs.iter().map(|x| if x.dtype().is_complex() { part(x) } else { x.clone() }).collect();
        op.run(&Vec::from_iter(&parts), attrs)
    });
    Ok(re?.into_iter().zip(im?).map(|(re, im)| Tensor::complex(re, im)).collect())
}

/// The formula for [`Op::on_complex`] of such an op.
macro_rules! each_part {
    ($OP:ident) => {
        |inputs, attrs| $crate::ops::complex::on_each_part(&$OP, inputs, attrs)
    };
}

pub(crate) use each_part;
