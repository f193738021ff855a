use fastrand::Rng;

const MAX_BYTES: usize = 1 << 14;
/// Counts and lengths at their limits, as fixed-width numbers, varints and MessagePack.
const EDGES: [&[u8]; 9] = [
    &[0],
    &[0x7f],
    &[0x80, 0x01],
    &[0xff; 4],
    &[0xff, 0xff, 0xff, 0xff, 0x0f],
    &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f],
    &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
    &[0xdd, 0xff, 0xff, 0xff, 0xff],
    &[0x91; 2000],
];

/// `input` with a few edits, some of which take bytes from `others`.
pub fn mutate(input: &[u8], others: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for _ in 0..1 << rng.u8(0..3) {
        let start = rng.usize(..=bytes.len());
        let end = bytes.len().min(start + (1 << rng.u8(0..6)));
        let next = bytes.len().min(start + 1);
        match rng.u8(0..9) {
            0 | 1 => bytes[start..next].iter_mut().for_each(|byte| *byte ^= 1 << rng.u8(0..8)),
            2 => bytes[start..next]
                .iter_mut()
                .for_each(|byte| *byte = byte.wrapping_add_signed(rng.i8(-2..=2))),
            3 => rng.fill(&mut bytes[start..end]),
            4 => bytes[start..end].fill(0),
            5 => drop(bytes.drain(start..end)),
            6 => drop(bytes.splice(start..next, EDGES[rng.usize(..EDGES.len())].iter().copied())),
            7 => bytes.truncate(start),
            _ => {
                let other = &others[rng.usize(..others.len())];
                let piece = other.iter().skip(rng.usize(..=other.len())).take(rng.usize(1..200));
                drop(bytes.splice(start..start, piece.copied()));
            }
        }
    }
    bytes.truncate(MAX_BYTES);
    bytes
}
