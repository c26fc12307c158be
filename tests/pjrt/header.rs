//! Our hand-written structs against the header that the CPU's wheel carries, as a C compiler reads it.

#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../../src/pjrt/abi.rs"]
pub mod abi;

use std::process::Command;

use gradtape::pjrt::Plugin;

#[test]
fn every_offset_and_slot_is_the_headers() {
    let mut checks = Vec::new();
    for &((name, size, fields), slot) in abi::LAYOUTS {
        let suffix = if slot.is_empty() { "" } else { "_Args" };
        let theirs = format!("PJRT_{name}{suffix}");
        // Of the table itself we declare only the start.
        let end = if name == "Api" { "offsetof(PJRT_Api, PJRT_Error_Destroy)" } else { &format!("sizeof({theirs})") };
        checks.push(format!("{end} == {size}"));
        for (field, offset, size) in fields {
            let field = field.trim_start_matches("r#");
            checks
                .push(format!("offsetof({theirs}, {field}) == {offset} && sizeof((({theirs}*)0)->{field}) == {size}"));
        }
        for slot in slot {
            checks.push(format!(
                "offsetof(PJRT_Api, PJRT_{name}) == {}",
                size_of::<abi::Api>() + slot * size_of::<usize>()
            ));
        }
    }
    let source = crate::empty_folder("header").join("check.c");
    let assertions: String = checks.iter().map(|check| format!("_Static_assert({check}, \"{check}\");\n")).collect();
    std::fs::write(&source, format!("#include \"pjrt_c_api.h\"\n{assertions}")).unwrap();

    let include = Plugin::named("xla_cpu").unwrap().path().with_file_name("include");
    let output = Command::new("cc").arg("-fsyntax-only").arg("-I").args([include, source]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
