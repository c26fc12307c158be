//! Complex numbers in each format.

use gradtape::function::Function;
use gradtape::io::{Metadata, cast_in_range, dlpack, fs, read_npy, write_npy, write_safetensors};
use gradtape::{Code, Complex, DType, Tensor, Variable};

use crate::{assert_fails, put, ramp, read_all, safetensors};

fn samples() -> [Tensor; 3] {
    let z = Tensor::complex(ramp(&[2, 3], DType::F64), ramp(&[3], DType::F64) * -0.5);
    [z.t(), z.cast(DType::C64), z.at((1, 1))]
}

#[test]
fn they_come_back_from_npy_safetensors_and_dlpack() {
    for z in samples() {
        write_npy("mem://complex/z.npy", &z).unwrap();
        assert_eq!(read_npy("mem://complex/z.npy").unwrap(), z);
        write_safetensors("mem://complex/z.safetensors", [("z", &z)], &Metadata::new()).unwrap();
        assert_eq!(read_all("mem://complex/z.safetensors").unwrap()["z"], z);
        // SAFETY: it has just been exported.
        assert_eq!(unsafe { dlpack::import(dlpack::export(&z).unwrap()) }.unwrap(), z);
    }
}

#[test]
fn each_part_has_its_own_byte_order() {
    let header = b"{'descr': '>c8', 'fortran_order': False, 'shape': (1,), }\n";
    let data = [1.5f32, -2.0].map(f32::to_be_bytes).concat();
    put("mem://complex/big.npy", &[b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header, &data].concat());
    assert_eq!(read_npy("mem://complex/big.npy").unwrap(), Tensor::new([Complex::new(1.5f32, -2.0)]));
}

#[test]
fn other_readers_of_safetensors_see_c128_as_pairs() {
    let path = "mem://complex/pairs.safetensors";
    write_safetensors(path, [("z", &samples()[0])], &Metadata::new()).unwrap();
    let text = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
    assert!(text.contains(r#""dtype":"F64""#) && text.contains(r#""shape":[3,2,2]"#), "{text}");
    let header = r#"{"z":{"dtype":"F64","shape":[2,1],"data_offsets":[0,16],"gradtape_complex":true}}"#;
    put(path, &safetensors(header, &[0; 16]));
    assert_fails(read_all(path), Code::DataLoss, &["gradtape_complex"]);
}

#[test]
fn a_conversion_loses_neither_a_part_nor_the_range() {
    let z = Tensor::new([Complex::ONE, Complex::new(0.0, 1e300)]);
    assert_fails(cast_in_range(&z, DType::F64), Code::InvalidArgument, &["f64 cannot hold c128"]);
    assert_fails(cast_in_range(&z, DType::C64), Code::OutOfRange, &["1e300, at index [1]"]);
}

#[test]
fn a_function_of_them_is_saved() {
    let ([z, ..], path) = (samples(), "mem://complex/function.safetensors");
    let filter = Variable::new(z.exp());
    let body = |x: &[Tensor]| (x[0].fft(0) * &filter * Complex::new(0.0, 1.0)).irfft(0, 4).rfft([0, 1]);
    Function::trace(&[z.spec().clone()], body).unwrap().save(path).unwrap();
    assert_eq!(Function::load(path).unwrap().call(&[&z]).unwrap(), [body(&[z])]);
}
