//! Executables on disk.

use std::fs;
use std::path::{Path, PathBuf};

use gradtape::pjrt::Options;
use gradtape::prelude::*;

use crate::{empty_folder, options, start};

/// How many programs a new client compiles, and how many it finds, to square a matrix.
fn compilations_and_hits(options: &Options) -> [usize; 2] {
    let (client, device) = start(options);
    let x = Tensor::new([[1.0f32, 2.0], [3.0, 4.0]]).to_device(&device);
    assert_eq!(x.matmul(&x).to_vec::<f32>(), [7.0, 10.0, 15.0, 22.0]);
    [client.statistics().compilations, client.statistics().cache_hits]
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_damaged_entry_is_compiled_again() {
    let folder = empty_folder("damaged");
    let options = options("damaged").cache(&folder);
    assert_eq!(compilations_and_hits(&options), [1, 0]);
    assert_eq!(compilations_and_hits(&options), [0, 1]);
    let [entry] = &entries(&folder)[..] else { panic!("there should be one entry") };
    let damages: [fn(&mut Vec<u8>); 5] = [
        |bytes| bytes.clear(),
        |bytes| bytes.truncate(bytes.len() - 1),
        |bytes| bytes.push(0),
        |bytes| *bytes.iter_mut().nth_back(100).unwrap() ^= 1,
        // Another version of the format.
        |bytes| bytes["gradtape executable ".len()] += 1,
    ];
    for damage in damages {
        let mut bytes = fs::read(entry).unwrap();
        damage(&mut bytes);
        fs::write(entry, bytes).unwrap();
        assert_eq!(compilations_and_hits(&options), [1, 0]);
        assert_eq!(compilations_and_hits(&options), [0, 1]);
    }
}

#[test]
fn an_entry_serves_only_its_own_program_and_options() {
    let folder = empty_folder("keyed");
    let exact = options("keyed").cache(&folder);
    assert_eq!(compilations_and_hits(&exact), [1, 0]);
    let first = entries(&folder).remove(0);
    assert_eq!(compilations_and_hits(&exact.clone().tf32(true)), [1, 0]);
    // A sound entry under another's name, as if their hashes were equal.
    let second = entries(&folder).into_iter().find(|entry| *entry != first).unwrap();
    fs::copy(second, first).unwrap();
    assert_eq!(compilations_and_hits(&exact), [1, 0]);
}

#[test]
fn work_goes_on_without_a_cache() {
    let file = empty_folder("unwritable").join("file");
    fs::write(&file, "").unwrap();
    for options in [options("uncached").no_cache(), options("uncached").cache(file.join("below"))] {
        assert_eq!([compilations_and_hits(&options), compilations_and_hits(&options)], [[1, 0]; 2]);
    }
}
