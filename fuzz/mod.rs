//! Fuzzing the store's decoders. They are private, so this is built into the store: briefly in its
//! tests, and under libFuzzer by `scripts/fuzz`.

#[cfg(test)]
mod brief;
#[cfg(test)]
mod mutate;
mod targets;

/// A decoder, and valid inputs to start from.
pub struct Target {
    pub name: &'static str,
    /// Takes any bytes without a panic, and says whether they were valid.
    pub decode: fn(&[u8]) -> bool,
    pub samples: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($name:ident: $brief_inputs:expr,)*) => {
        pub const TARGETS: &[Target] = &[$(Target {
            name: stringify!($name),
            decode: targets::$name,
            samples: targets::samples::$name,
        },)*];

        $(#[test]
        fn $name() {
            brief::run(Target::named(stringify!($name)).unwrap(), $brief_inputs);
        })*
    };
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

impl Target {
    pub fn named(name: &str) -> Option<&'static Self> {
        TARGETS.iter().find(|target| target.name == name)
    }
}

/// An unknown field is skipped by recursion, which once overflowed the stack.
#[test]
fn a_deeply_nested_operation_is_refused() {
    assert!(!targets::operation(&[&b"\x81\xa1x"[..], &[0x91; 2000]].concat()));
}
