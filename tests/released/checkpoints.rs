//! A run that the released version began ends as it would have there.

use crate::jobs::{JOBS, Leg, run};
use crate::outcome::difference;
use crate::{bundle, fixture, put};

#[test]
fn every_job_resumes_to_the_same_weights_and_losses() {
    let reached = bundle("reached.safetensors.gz");
    for job in JOBS {
        let path = put(job, &std::fs::read(fixture(&format!("checkpoints/{job}.safetensors"))).unwrap());
        let mut got = run(job, &path, Leg::Rest).unwrap_or_else(|error| panic!("{job}: {error}"));
        // The released version kept running statistics in the dtype of the weights.
        for (name, statistic) in got.iter_mut().filter(|(name, _)| name.contains(".running_")) {
            *statistic = statistic.cast(reached[job][name].dtype());
        }
        // An update of a bf16 weight may round either way, and does so at each of six steps.
        let tolerance = if job == "bf16" { 0.03 } else { 1e-4 };
        assert_eq!(difference(&got, &reached[job], tolerance), None, "{job}");
    }
}
