//! XLA's `CompileOptionsProto`, whose field numbers are those of `compile_options.proto` and `xla_data.proto`.

use prost::Message;

#[derive(Clone, PartialEq, Message)]
struct CompileOptions {
    #[prost(message, tag = "3")]
    executable_build_options: Option<BuildOptions>,
    #[prost(bool, tag = "4")]
    compile_portable_executable: bool,
    #[prost(message, repeated, tag = "7")]
    env_option_overrides: Vec<Override>,
}

#[derive(Clone, PartialEq, Message)]
struct BuildOptions {
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(int64, tag = "4")]
    num_replicas: i64,
    #[prost(int64, tag = "5")]
    num_partitions: i64,
    #[prost(message, tag = "9")]
    device_assignment: Option<DeviceAssignment>,
}

#[derive(Clone, PartialEq, Message)]
struct DeviceAssignment {
    #[prost(int32, tag = "1")]
    replica_count: i32,
    #[prost(int32, tag = "2")]
    computation_count: i32,
    #[prost(message, repeated, tag = "3")]
    computation_devices: Vec<ComputationDevice>,
}

#[derive(Clone, PartialEq, Message)]
struct ComputationDevice {
    #[prost(int64, repeated, tag = "1")]
    replica_device_ids: Vec<i64>,
}

/// An entry of a map.
#[derive(Clone, PartialEq, Message)]
struct Override {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, tag = "2")]
    value: Option<OverrideValue>,
}

#[derive(Clone, PartialEq, Message)]
struct OverrideValue {
    #[prost(bool, optional, tag = "2")]
    bool_field: Option<bool>,
}

/// The defaults that would change results: `maximum` would drop NaNs, and a cast to a half and back would not round.
const TURNED_OFF: [&str; 2] = ["xla_cpu_enable_fast_min_max", "xla_allow_excess_precision"];

/// Where an executable may run.
#[derive(Clone, Copy)]
pub(super) enum Placement<'a> {
    /// On any one device of its client.
    Portable,
    /// On the devices with these ids together, as replicas.
    Replicas(&'a [i64]),
}

pub(super) fn encoded(placement: Placement) -> Vec<u8> {
    let (num_replicas, device_assignment) = match placement {
        Placement::Portable => (1, None),
        Placement::Replicas(ids) => {
            let computation_devices = vec![ComputationDevice { replica_device_ids: ids.to_vec() }];
            let replica_count = ids.len() as i32;
            (ids.len() as i64, Some(DeviceAssignment { replica_count, computation_count: 1, computation_devices }))
        }
    };
    let off = |key: &str| Override { key: key.to_owned(), value: Some(OverrideValue { bool_field: Some(false) }) };
    // An ordinal of -1 leaves the choice of the device that compiles to the plug-in.
    let build_options = BuildOptions { device_ordinal: -1, num_replicas, num_partitions: 1, device_assignment };
    let options = CompileOptions {
        executable_build_options: Some(build_options),
        compile_portable_executable: matches!(placement, Placement::Portable),
        env_option_overrides: TURNED_OFF.map(off).into(),
    };
    options.encode_to_vec()
}
