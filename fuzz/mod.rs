//! Fuzzing the store's decoders. They are private, so this is built into the store's own tests.
//!
//! ```text
//! cargo test --lib fuzz::                          # a fixed number of inputs each
//! SBX_FUZZ_SECONDS=300 SBX_FUZZ_SEED=7 cargo test --lib fuzz::
//! ```

mod mutate;
mod targets;

use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use fastrand::Rng;

const MAX_CORPUS: usize = 2000;

/// Feeds `target` mutations of `corpus`. It must not panic, and says whether the input was valid,
/// in which case that is mutated further.
fn run(target: fn(&[u8]) -> bool, mut corpus: Vec<Vec<u8>>, brief_inputs: u64) {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let mut rng = Rng::with_seed(setting("SBX_FUZZ_SEED").unwrap_or(0));
    let end =
        setting("SBX_FUZZ_SECONDS").map(|seconds| Instant::now() + Duration::from_secs(seconds));
    assert!(corpus.iter().all(|sample| target(sample)), "a sample is not valid");
    let samples = corpus.len();
    let (mut inputs, mut valid) = (0, 0);
    while end.map_or(inputs < brief_inputs, |end| Instant::now() < end) {
        let among = if rng.bool() { samples } else { corpus.len() };
        let input = mutate::mutate(&corpus[rng.usize(..among)], &corpus, &mut rng);
        let is_valid = catch_unwind(|| target(&input))
            .unwrap_or_else(|_| panic!("the input was {}", hex::encode(&input)));
        inputs += 1;
        if is_valid {
            valid += 1;
            match corpus.len() {
                MAX_CORPUS => corpus[rng.usize(samples..MAX_CORPUS)] = input,
                _ => corpus.push(input),
            }
        }
    }
    println!("{inputs} inputs, of which {valid} were valid");
    assert!(0 < valid && valid < inputs, "the mutations reach only one side of the decoder");
}

macro_rules! targets {
    ($($name:ident: $inputs:expr,)*) => {$(
        #[test]
        fn $name() {
            run(targets::$name, targets::samples::$name(), $inputs);
        }
    )*};
}

targets! {
    commit: 20_000,
    directory: 20_000,
    file_node: 20_000,
    image_node: 2_000,
    hard_links: 20_000,
    delta: 20_000,
    frame: 5_000,
    pack: 500,
    operation: 10_000,
    log: 300,
    sealed_segment: 300,
}

/// An unknown field is skipped by recursion, which once overflowed the stack.
#[test]
fn a_deeply_nested_operation_is_refused() {
    assert!(!targets::operation(&[&b"\x81\xa1x"[..], &[0x91; 2000]].concat()));
}
