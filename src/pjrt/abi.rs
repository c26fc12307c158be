//! The parts of `pjrt_c_api.h` that we use, under the header's names without `PJRT_`. `tests/pjrt/header.rs` checks
//! every offset and slot here against the header itself.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};

/// A pointer to something that only the plug-in looks into.
pub type Handle = *mut c_void;

/// An entry of the table. It returns an error, or null.
pub type Function = unsafe extern "C" fn(arguments: *mut c_void) -> Handle;

/// The arguments of the function in one slot of the table.
pub trait Arguments {
    const SLOT: usize;
    const NAME: &str;
}

/// A struct's name, its size, and each field's name, offset and size.
#[cfg(test)]
pub type Layout = (&'static str, usize, &'static [(&'static str, usize, usize)]);

/// Every struct begins with its size and a list of extensions. `Default` sets the size, and zeroes the rest.
macro_rules! structs {
    ($($name:ident $(@ $slot:literal)? { $($field:ident: $type:ty),* $(,)? })+) => {
        $(
            #[repr(C)]
            pub struct $name {
                pub struct_size: usize,
                pub extension_start: Handle,
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: zero is a value of every field's type.
                    Self { struct_size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
                }
            }

            $(impl Arguments for $name {
                const SLOT: usize = $slot;
                const NAME: &str = stringify!($name);
            })?
        )+

        /// Each struct, with its slot if it is a function's arguments.
        #[cfg(test)]
        #[allow(dead_code)]
        pub const LAYOUTS: &[(Layout, &[usize])] = &[$((
            (
                stringify!($name),
                size_of::<$name>(),
                &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
            ),
            &[$($slot)?],
        )),+];
    };
}

structs! {
    Api_Version { major_version: c_int, minor_version: c_int }
    Api { pjrt_api_version: Api_Version }
    NamedValue { name: *const u8, name_size: usize, r#type: c_int, int64_value: Payload, value_size: usize }
    Program { code: *const u8, code_size: usize, format: *const u8, format_size: usize }
    Buffer_MemoryLayout_Tiled {
        minor_to_major: *const i64, minor_to_major_size: usize, tile_dims: *const i64, tile_dim_sizes: *const usize,
        num_tiles: usize,
    }
    Buffer_MemoryLayout { tiled: Buffer_MemoryLayout_Tiled, r#type: c_int }
    ExecuteOptions {
        send_callbacks: Handle, recv_callbacks: Handle, num_send_ops: usize, num_recv_ops: usize, launch_id: c_int,
        non_donatable_input_indices: *const i64, num_non_donatable_input_indices: usize, context: Handle,
        call_location: *const u8, num_tasks: usize, task_ids: *mut c_int, incarnation_ids: *mut i64,
    }

    Error_Destroy @ 0 { error: Handle }
    Error_Message @ 1 { error: Handle, message: *const u8, message_size: usize }
    Error_GetCode @ 2 { error: Handle, code: c_int }
    Plugin_Initialize @ 3 {}
    Event_Destroy @ 5 { event: Handle }
    Event_Await @ 8 { event: Handle }
    Client_Create @ 10 {
        create_options: *const NamedValue, num_options: usize, kv_get_callback: Handle, kv_get_user_arg: Handle,
        kv_put_callback: Handle, kv_put_user_arg: Handle, client: Handle, kv_try_get_callback: Handle,
        kv_try_get_user_arg: Handle,
    }
    Client_Destroy @ 11 { client: Handle }
    Client_PlatformName @ 12 { client: Handle, platform_name: *const u8, platform_name_size: usize }
    Client_PlatformVersion @ 14 { client: Handle, platform_version: *const u8, platform_version_size: usize }
    Client_AddressableDevices @ 16 {
        client: Handle, addressable_devices: *const Handle, num_addressable_devices: usize,
    }
    Client_Compile @ 20 {
        client: Handle, program: *const Program, compile_options: *const u8, compile_options_size: usize,
        executable: Handle,
    }
    Client_BufferFromHostBuffer @ 22 {
        client: Handle, data: *const u8, r#type: c_int, dims: *const i64, num_dims: usize, byte_strides: *const i64,
        num_byte_strides: usize, host_buffer_semantics: c_int, device: Handle, memory: Handle, device_layout: Handle,
        done_with_host_buffer: Handle, buffer: Handle,
    }
    DeviceDescription_Id @ 23 { device_description: Handle, id: c_int }
    DeviceDescription_Kind @ 26 { device_description: Handle, device_kind: *const u8, device_kind_size: usize }
    Device_GetDescription @ 29 { device: Handle, device_description: Handle }
    Device_MemoryStats @ 34 {
        device: Handle, bytes_in_use: i64, peak_bytes_in_use: i64, peak_bytes_in_use_is_set: bool, num_allocs: i64,
        num_allocs_is_set: bool, largest_alloc_size: i64, largest_alloc_size_is_set: bool, bytes_limit: i64,
        bytes_limit_is_set: bool, bytes_reserved: i64, bytes_reserved_is_set: bool, peak_bytes_reserved: i64,
        peak_bytes_reserved_is_set: bool, bytes_reservable_limit: i64, bytes_reservable_limit_is_set: bool,
        largest_free_block_bytes: i64, largest_free_block_bytes_is_set: bool, pool_bytes: i64, pool_bytes_is_set: bool,
        peak_pool_bytes: i64, peak_pool_bytes_is_set: bool,
    }
    Executable_Destroy @ 40 { executable: Handle }
    Executable_Serialize @ 49 {
        executable: Handle, serialized_bytes: *const u8, serialized_bytes_size: usize, serialized_executable: Handle,
        serialized_executable_deleter: Option<unsafe extern "C" fn(Handle)>,
    }
    LoadedExecutable_Destroy @ 50 { executable: Handle }
    LoadedExecutable_GetExecutable @ 51 { loaded_executable: Handle, executable: Handle }
    LoadedExecutable_Execute @ 55 {
        executable: Handle, options: *mut ExecuteOptions, argument_lists: *const *const Handle, num_devices: usize,
        num_args: usize, output_lists: *const *mut Handle, device_complete_events: *mut Handle, execute_device: Handle,
    }
    Executable_DeserializeAndLoad @ 56 {
        client: Handle, serialized_executable: *const u8, serialized_executable_size: usize, loaded_executable: Handle,
        overridden_serialized_compile_options: *const u8, overridden_serialized_compile_options_size: usize,
    }
    Buffer_Destroy @ 58 { buffer: Handle }
    Buffer_ElementType @ 59 { buffer: Handle, r#type: c_int }
    Buffer_Dimensions @ 60 { buffer: Handle, dims: *const i64, num_dims: usize }
    Buffer_Device @ 65 { buffer: Handle, device: Handle }
    Buffer_CopyToDevice @ 69 { buffer: Handle, dst_device: Handle, dst_buffer: Handle }
    Buffer_ToHostBuffer @ 70 {
        src: Handle, host_layout: *mut Buffer_MemoryLayout, dst: *mut u8, dst_size: usize, event: Handle,
    }
    Buffer_ReadyEvent @ 72 { buffer: Handle, event: Handle }
    TopologyDescription_Create @ 82 {
        topology_name: *const u8, topology_name_size: usize, create_options: *const NamedValue, num_options: usize,
        topology: Handle,
    }
    TopologyDescription_Destroy @ 83 { topology: Handle }
    Compile @ 89 {
        topology: Handle, program: *const Program, compile_options: *const u8, compile_options_size: usize,
        client: Handle, executable: Handle,
    }
    Executable_GetCompiledMemoryStats @ 96 {
        executable: Handle, generated_code_size_in_bytes: i64, argument_size_in_bytes: i64, output_size_in_bytes: i64,
        alias_size_in_bytes: i64, temp_size_in_bytes: i64, host_generated_code_size_in_bytes: i64,
        host_argument_size_in_bytes: i64, host_output_size_in_bytes: i64, host_alias_size_in_bytes: i64,
        host_temp_size_in_bytes: i64, peak_memory_in_bytes: i64,
    }
    Client_CreateUninitializedBuffer @ 112 {
        client: Handle, shape_dims: *const i64, shape_num_dims: usize, shape_element_type: c_int, shape_layout: Handle,
        device: Handle, memory: Handle, buffer: Handle,
    }
}

/// The union in a [`NamedValue`].
#[repr(C)]
pub union Payload {
    pub string: *const u8,
    pub int: i64,
    pub ints: *const i64,
    pub float: f32,
    pub bool: bool,
}

/// Builds a struct from some of its fields.
macro_rules! with {
    ($name:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let arguments = $crate::pjrt::abi::$name { $($field $(: $value)?,)* ..Default::default() };
        arguments
    }};
}

pub(super) use with;
