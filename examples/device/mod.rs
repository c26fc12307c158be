//! The option `--device`, which `classify` and `char_gpt` share.

use gradtape::Result;
use gradtape::device::Device;

/// `cpu` is main memory. Any other name is that of a PJRT plug-in's device.
pub fn named(name: &str) -> Result<Device> {
    match Device::find(name) {
        Ok(device) => Ok(device),
        #[cfg(feature = "pjrt")]
        Err(_) => gradtape::pjrt::device(name),
        #[cfg(not(feature = "pjrt"))]
        Err(_) => Err(gradtape::Error::new(
            gradtape::Code::NotFound,
            format!("for the device {name:?}, build with `--features pjrt`"),
        )),
    }
}
