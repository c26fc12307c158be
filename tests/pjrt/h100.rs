//! Compiling for a GPU with NVIDIA's real plug-in, on a machine that need not have one.

use gradtape::function::Function;
use gradtape::pjrt::{Options, Plugin};

use crate::workloads;

#[test]
fn the_training_steps_compile_for_an_h100() {
    let plugin = Plugin::named("cuda").unwrap_or_else(|error| panic!("{error}"));
    let h100 = Options::new().set("topology", "1x1x1").set("target_config", include_str!("h100.txtpb"));
    for name in workloads::names() {
        let workload = workloads::build(&name, 1.0);
        let specs: Vec<_> = workload.inputs.iter().map(|x| x.spec().clone()).collect();
        let programs = Function::trace(&specs, &workload.step).unwrap().programs(&specs).unwrap();
        let [program] = &programs[..] else { panic!("{name} is {} programs", programs.len()) };
        let executable = plugin.compile_for("cuda", &h100, program).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(executable.windows(5).any(|bytes| bytes == b"sm_90"), "{name} has no code for an H100");
        println!("{name} compiles for an H100, to {} bytes", executable.len());
    }
}
