//! The benchmark's training steps.

#[path = "../../benches/workloads/data.rs"]
mod data;
#[allow(dead_code)]
#[path = "../../benches/workloads/models.rs"]
mod models;

use gradtape::device::Device;
use gradtape::prelude::*;

use crate::{options, start};

/// Those that train, or the ones of them that `GRADTAPE_WORKLOADS` lists.
pub fn names() -> Vec<String> {
    let names = std::env::var("GRADTAPE_WORKLOADS").unwrap_or_else(|_| "mlp,cnn,lstm,gpt,pinn".into());
    names.split(',').map(str::to_owned).collect()
}

pub fn build(name: &str, scale: f64) -> models::Workload {
    models::WORKLOADS.iter().find(|(known, _)| *known == name).unwrap().1(&data::Data::new(scale))
}

#[test]
fn each_step_has_the_cpus_loss_and_gradients() {
    let (client, device) = start(&options("workloads"));
    for name in names() {
        let here = build(&name, 0.06);
        let there = {
            let _scope = device.scope();
            build(&name, 0.06).traced()
        };
        let (inputs, before) = (Vec::from_iter(there.inputs.iter().map(|x| x.to_device(&device))), client.statistics());
        let results = (there.step)(&inputs).unwrap();
        assert_eq!(client.statistics().executions, before.executions + 1, "{name}");
        for (got, want) in results.iter().zip((here.step)(&here.inputs).unwrap()) {
            let norm = |x: Tensor| x.square().sum(..).sqrt().item::<f32>();
            let (error, size) = (norm(got.to_device(&Device::cpu(0)) - &want), norm(want));
            assert!(error <= 1e-4 * size + 1e-7, "{name}: a result of size {size} is off by {error}");
        }
    }
}
