//! The workloads on devices that compile them.

use std::hint::black_box;

use gradtape::device::{CustomDevice, Device, Executable, Program, ProgramCall};
use gradtape::pjrt::{Client, Options, Plugin};
use gradtape::{Result, Spec, Tensor};

use crate::data::Data;
use crate::models::{Builder, Workload};

/// On the plug-in in `GRADTAPE_PJRT_PLUGIN`, or else XLA's for the CPU.
pub const PJRT: &str = "gradtape-pjrt";
/// On a device that does no work, which leaves what a compiled step costs us on the host.
pub const HOST_SHARE: &str = "gradtape-host-share";

/// Where an engine runs its steps.
pub struct Target {
    device: Device,
    client: Option<Client>,
}

impl Target {
    pub fn new(engine: &str) -> Result<Self> {
        if engine == HOST_SHARE {
            return Ok(Self { device: Device::register("IDLE:0", Idle)?, client: None });
        }
        // Without the cache the first step compiles, as JAX's does.
        let client = Client::new(&Plugin::from_env()?, &Options::new().no_cache())?;
        Client::reset(client.device_type())?;
        Ok(Self { device: client.devices()[0].clone(), client: Some(client) })
    }

    /// A step that waits for its results.
    pub fn step(&self, build: Builder, data: &Data) -> impl FnMut() -> Result<()> + use<'_> {
        let scope = self.device.scope();
        let Workload { inputs, step, .. } = build(data).loss_only().traced();
        drop(scope);
        let inputs: Vec<_> = inputs.iter().map(|x| x.to_device(&self.device)).collect();
        move || {
            let results = black_box(step(&inputs)?);
            self.client.as_ref().map_or(Ok(()), |client| client.wait(&results[0]))
        }
    }
}

struct Idle;

impl CustomDevice for Idle {
    type Buffer = ();

    fn copy_in(&self, _: &Tensor) -> Result<()> {
        Ok(())
    }

    fn copy_out(&self, (): &(), spec: &Spec) -> Result<Tensor> {
        Ok(Tensor::zeros(spec.shape(), spec.dtype()))
    }

    fn compiles(&self) -> bool {
        true
    }

    fn compile(&self, program: &Program) -> Result<Box<dyn Executable<()>>> {
        Ok(Box::new(Outputs(program.outputs().len())))
    }
}

struct Outputs(usize);

impl Executable<()> for Outputs {
    fn run(&self, _: &ProgramCall<()>) -> Result<Vec<()>> {
        Ok(vec![(); self.0])
    }
}
