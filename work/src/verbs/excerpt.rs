//! A bounded copy of a stream: its beginning and its end.

const HEAD_BYTES: usize = 32 << 10;
const TAIL_BYTES: usize = 96 << 10;

#[derive(Debug, Default)]
pub struct Excerpt {
    bytes: Vec<u8>,
    left_out: u64,
}

impl Excerpt {
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        // Trimming at every push would move the whole tail each time.
        if self.bytes.len() > HEAD_BYTES + 4 * TAIL_BYTES {
            self.trim();
        }
    }

    fn trim(&mut self) {
        let extra = self.bytes.len().saturating_sub(HEAD_BYTES + TAIL_BYTES);
        if extra > 0 {
            self.bytes.drain(HEAD_BYTES..HEAD_BYTES + extra);
            self.left_out += extra as u64;
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.trim();
        if self.left_out > 0 {
            let gap = format!("\n[{} bytes are left out]\n", self.left_out);
            self.bytes.splice(HEAD_BYTES..HEAD_BYTES, gap.into_bytes());
        }
        self.bytes
    }
}
