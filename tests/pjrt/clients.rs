//! Finding plug-ins, and making clients of them.

use std::path::PathBuf;
use std::process::Command;

use gradtape::device::Device;
use gradtape::pjrt::{self, Client, Options, Plugin};
use gradtape::prelude::*;
use gradtape::{Code, Result};

use crate::{alone, empty_folder, options, plugin};

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, code: Code, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.code() == code && error.message().contains(words), "{error:?}");
}

#[test]
fn a_client_is_found_by_its_type_and_can_be_reset() {
    let (plugin, options) = (plugin(), options("again"));
    assert_eq!(plugin.api_version().0, 0);
    assert_eq!(Plugin::load(plugin.path()).unwrap().as_raw(), plugin.as_raw());
    assert_fails(Client::get("again"), Code::NotFound, "again");

    let first = Client::new(&plugin, &options).unwrap().as_raw();
    assert_eq!(Client::get("Again").unwrap().as_raw(), first);
    assert_fails(Client::new(&plugin, &options), Code::AlreadyExists, "Client::reset");
    let x = Tensor::new([1.0, 2.0]).to_device(&pjrt::device("again:0").unwrap());
    assert_eq!(x.device().name(), "/job:localhost/replica:0/task:0/device:AGAIN:0");

    Client::reset("again").unwrap();
    assert_fails(Client::get("again"), Code::NotFound, "again");
    assert_eq!((&x + &x).to_vec::<f64>(), [2.0, 4.0]);
    assert_fails(Client::new(&plugin, &options), Code::AlreadyExists, "drop them");
    drop(x);
    assert_fails(Device::find("again"), Code::NotFound, "again");
    Client::new(&plugin, &options).unwrap();
}

#[test]
fn named_options_reach_the_plug_in() {
    let cpu = Plugin::named("xla_cpu").unwrap();
    let client = Client::new(&cpu, &Options::new().device_type("three").set("cpu_device_count", 3)).unwrap();
    assert_eq!(client.devices().len(), 3);
    assert_eq!(pjrt::device("three:2").unwrap(), client.devices()[2]);
    assert_fails(pjrt::device("three:3"), Code::NotFound, "three:3");
    let mistyped = Options::new().device_type("mistyped").set("cpu_device_count", "three");
    assert_fails(Client::new(&cpu, &mistyped), Code::InvalidArgument, "cpu_device_count");
}

#[test]
fn a_device_is_found_by_its_name_alone() {
    let device = pjrt::device("xla_cpu").unwrap();
    assert_eq!((device.device_type(), &pjrt::device("XLA_CPU:0").unwrap()), ("XLA_CPU", &device));
    assert_eq!(pjrt::device("cpu").unwrap(), Device::cpu(0));
}

#[test]
fn what_is_missing_is_named_with_its_cure() {
    assert_fails(Plugin::load("nowhere/xla_cuda_plugin.so"), Code::NotFound, "pip install 'jax[cuda13]'");
    let folder = empty_folder("missing");
    assert_fails(Plugin::load(&folder), Code::InvalidArgument, "not a file");
    std::fs::write(folder.join("text.so"), "no library").unwrap();
    assert_fails(Plugin::load(folder.join("text.so")), Code::FailedPrecondition, "pip install");
    // No Python, and so no packages.
    alone(&[("PATH", ""), ("GRADTAPE_PJRT_PLUGIN", "")], || {
        assert_fails(pjrt::device("xla_cpu"), Code::NotFound, "pip install xla-cpu-pjrt");
        assert_fails(pjrt::device("abacus"), Code::NotFound, "xla_cpu, cuda");
    });
}

#[test]
fn the_variable_serves_only_the_name_that_it_can_be() {
    let path = Plugin::named("xla_cpu").unwrap().path().to_str().unwrap().to_owned();
    alone(&[("PATH", ""), ("GRADTAPE_PJRT_PLUGIN", &path)], || {
        assert_eq!(Plugin::from_env().unwrap().path(), &path);
        assert_fails(pjrt::device("cuda"), Code::NotFound, "pip install 'jax[cuda13]'");
        assert_eq!(pjrt::device("xla_cpu").unwrap().device_type(), "XLA_CPU");
    });
}

#[test]
fn cuda_without_a_gpu_says_what_it_needs() {
    alone(&[("CUDA_VISIBLE_DEVICES", "")], || {
        let error = Client::new(&Plugin::named("cuda").unwrap(), &Options::new()).unwrap_err();
        assert!(error.message().contains("a driver") && error.message().contains("pip install"), "{error}");
    });
}

/// A library built from C source.
fn library(name: &str, source: &str) -> PathBuf {
    let folder = empty_folder(name);
    std::fs::write(folder.join("it.c"), source).unwrap();
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-oit.so", "it.c"])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    folder.join("it.so")
}

#[test]
fn a_library_with_the_wrong_table_is_refused() {
    let table = |bytes: usize, major: u64, minor: u64| {
        let words = format!("{bytes}, 0, 24, 0, {}", major | minor << 32);
        format!("static const unsigned long table[400] = {{{words}}}; const void *GetPjrtApi(void) {{ return table; }}")
    };
    assert_fails(Plugin::load(library("other", "int other;")), Code::InvalidArgument, "GetPjrtApi");
    assert_fails(Plugin::load(library("future", &table(3200, 1, 2))), Code::FailedPrecondition, "version 1.2");
    assert_fails(Plugin::load(library("old", &table(440, 0, 9))), Code::FailedPrecondition, "0.9 has 50 functions");
    assert_fails(Plugin::load(library("stub", &table(8, 0, 81))), Code::FailedPrecondition, "too short");
    assert_fails(Plugin::load(library("hollow", &table(3200, 0, 81))), Code::Unimplemented, "Plugin_Initialize");
}
