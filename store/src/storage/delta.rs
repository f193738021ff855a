//! An object as its differences from another: a shared ending, and patches in place before it.
//!
//! That covers pages and nodes, which change in place, and a directory or text with one edit.

use crate::objects::codec::{Decoded, Decoder, Encode, Malformed, ensure};

const WORD: usize = 8;

/// `None` when the delta would pass `budget` bytes.
pub(crate) fn encode(base: &[u8], new: &[u8], budget: usize) -> Option<Vec<u8>> {
    let shared_end = if base.len() == new.len() {
        0
    } else {
        base.iter().rev().zip(new.iter().rev()).take_while(|(a, b)| a == b).count()
    };
    let body = &new[..new.len() - shared_end];
    let word_is_equal = |at: usize| {
        let end = body.len().min(at + WORD);
        base.get(at..end) == Some(&body[at..end])
    };
    let mut delta = Vec::new();
    delta.put_number(shared_end as u64);
    let (mut done, mut at) = (0, 0);
    while done < body.len() {
        while at < body.len() && word_is_equal(at) {
            at += WORD;
        }
        let mut start = at.min(body.len());
        while at < body.len() && !word_is_equal(at) {
            at += WORD;
        }
        let mut end = at.min(body.len());
        while start < end && base.get(start) == Some(&body[start]) {
            start += 1;
        }
        while start < end && base.get(end - 1) == Some(&body[end - 1]) {
            end -= 1;
        }
        if delta.len() + (end - start) > budget {
            return None;
        }
        delta.put_number((start - done) as u64);
        delta.put_bytes(&body[start..end]);
        done = end;
    }
    Some(delta)
}

pub fn apply(base: &[u8], delta: &[u8]) -> Decoded<Vec<u8>> {
    let mut input = Decoder(delta);
    let shared_end: usize = input.number()?;
    ensure(shared_end <= base.len(), "a delta reaches outside its base")?;
    let mut new = Vec::with_capacity(base.len());
    while !input.is_empty() {
        let keep: usize = input.number()?;
        let kept = base.get(new.len()..).unwrap_or_default().get(..keep);
        new.extend_from_slice(kept.ok_or(Malformed("a delta reaches outside its base"))?);
        new.extend_from_slice(input.bytes()?);
    }
    new.extend_from_slice(&base[base.len() - shared_end..]);
    Ok(new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_edits_round_trip() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let base: Vec<u8> = (0..random.usize(0..200)).map(|_| random.u8(0..3)).collect();
            let mut new = base.clone();
            for _ in 0..random.usize(0..4) {
                let start = random.usize(0..=new.len());
                let end = random.usize(start..=new.len().min(start + 20));
                let len = if random.bool() { end - start } else { random.usize(0..20) };
                new.splice(start..end, (0..len).map(|_| random.u8(0..3)));
            }
            assert_eq!(apply(&base, &encode(&base, &new, usize::MAX).unwrap()).unwrap(), new);
        }
    }

    #[test]
    fn a_small_edit_gives_a_small_delta() {
        let base: Vec<u8> = (0..4096).map(|at| (at * 7 % 251) as u8).collect();
        let mut patched = base.clone();
        patched[100] ^= 1;
        let inserted = [&base[..2000], b"new", &base[2000..]].concat();
        assert!(encode(&base, &patched, 12).is_some());
        assert!(encode(&base, &inserted, 12).is_some());
        assert!(encode(&base, &[9; 4096], 2048).is_none());
    }
}
