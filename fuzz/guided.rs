//! libFuzzer's entry. `SBX_FUZZ_TARGET` names the decoder, whose samples go into `./corpus`.
#![no_main]

use std::sync::LazyLock;
use std::{env, fs, process};

use sbx_store::storage::fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("SBX_FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(0)
    };
    Target::named(&name).unwrap_or_else(|| {
        eprintln!("error: there is no target named {name:?}");
        process::exit(2)
    })
});

fn write_samples() {
    for (number, sample) in (TARGET.samples)().iter().enumerate() {
        fs::create_dir_all("corpus")
            .and_then(|()| fs::write(format!("corpus/sample-{number}"), sample))
            .expect("cannot write a sample");
    }
}

libfuzzer_sys::fuzz_target!(init: write_samples(), |bytes: &[u8]| {
    (TARGET.decode)(bytes);
});
