//! A seeded run that needs no instrumented build.

use std::panic::catch_unwind;

use fastrand::Rng;

use super::{Target, mutate};

const MAX_CORPUS: usize = 2000;

/// Feeds `target` mutations of its samples, and of those mutations that were valid.
pub fn run(target: &Target, inputs: u64) {
    let (mut rng, mut corpus) = (Rng::with_seed(0), (target.samples)());
    assert!(corpus.iter().all(|sample| (target.decode)(sample)), "a sample is not valid");
    let (samples, mut valid) = (corpus.len(), 0);
    for _ in 0..inputs {
        let among = if rng.bool() { samples } else { corpus.len() };
        let input = mutate::mutate(&corpus[rng.usize(..among)], &corpus, &mut rng);
        let is_valid = catch_unwind(|| (target.decode)(&input))
            .unwrap_or_else(|_| panic!("the input was {}", hex::encode(&input)));
        if is_valid {
            valid += 1;
            match corpus.len() {
                MAX_CORPUS => corpus[rng.usize(samples..MAX_CORPUS)] = input,
                _ => corpus.push(input),
            }
        }
    }
    assert!(0 < valid && valid < inputs, "the mutations reach only one side of the decoder");
}
