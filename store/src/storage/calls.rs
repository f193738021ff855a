//! Makes x86 code compress better. Calls and loads name their target by its distance, so the same
//! target looks different each time; as a position in the frame it repeats.
//!
//! Any bytes come back unchanged: no opcode is ever rewritten, and a near operand stays near.

use bstr::ByteSlice;

const CALL: u8 = 0xe8;
const LOAD: u8 = 0x8b;
const LOAD_ADDRESS: u8 = 0x8d;

/// Returns whether anything changed.
pub(super) fn to_positions(bytes: &mut [u8]) -> bool {
    rewrite(bytes, i32::wrapping_add)
}

pub(super) fn to_distances(bytes: &mut [u8]) {
    rewrite(bytes, i32::wrapping_sub);
}

fn rewrite(bytes: &mut [u8], shift: impl Fn(i32, i32) -> i32) -> bool {
    let (mut at, mut changed) = (0, false);
    while let Some(skipped) = bytes[at..].find_byteset([CALL, LOAD, LOAD_ADDRESS]) {
        at += skipped + 1;
        if bytes[at - 1] != CALL {
            let is_relative = bytes.get(at).is_some_and(|mode| mode & 0xc7 == 0x05);
            if !is_relative {
                continue;
            }
            at += 1;
        }
        let Some(operand) = bytes[at..].first_chunk_mut::<4>() else { break };
        if matches!(operand[3], 0x00 | 0xff) {
            // Wrapping at 25 bits keeps the top byte all zeros or all ones.
            *operand = (shift(i32::from_le_bytes(*operand), at as i32) << 7 >> 7).to_le_bytes();
            changed = true;
        }
        at += operand.len();
    }
    changed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back() {
        let mut random = fastrand::Rng::with_seed(3);
        let alphabet = [CALL, LOAD, LOAD_ADDRESS, 0x05, 0x3d, 0x00, 0xff, 0xfe, 0x01];
        for _ in 0..5000 {
            let original: Vec<u8> =
                (0..random.usize(0..300)).filter_map(|_| random.choice(alphabet)).collect();
            let mut bytes = original.clone();
            assert_eq!(to_positions(&mut bytes), bytes != original);
            to_distances(&mut bytes);
            assert_eq!(bytes, original);
        }
    }

    #[test]
    fn two_uses_of_one_target_become_equal() {
        let mut code = [CALL, 0x10, 0, 0, 0, LOAD_ADDRESS, 0x3d, 0x0a, 0, 0, 0];
        to_positions(&mut code);
        assert_eq!(code, [CALL, 0x11, 0, 0, 0, LOAD_ADDRESS, 0x3d, 0x11, 0, 0, 0]);
    }
}
