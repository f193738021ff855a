//! Wildcards as git reads them, over bytes.
//!
//! The glob crates each differ from git somewhere (braces, an unclosed `[`, escapes and named
//! classes in a set), and a difference decides which files are left out of a commit.

use bstr::ByteSlice;

#[derive(Clone, Debug)]
pub struct Glob {
    tokens: Vec<Token>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Byte(u8),
    OneOf(Box<ByteSet>),
    /// Any bytes but `/`.
    InName,
    Anything,
    /// Any number of whole names, each with its `/`.
    Directories,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadGlob {
    #[error("a `[` is never closed")]
    Unclosed,
    #[error("it names an unknown [:class:]")]
    UnknownClass,
    #[error("it ends in a lone `\\`")]
    LoneEscape,
    #[error("it holds a NUL byte")]
    Nul,
}

impl Glob {
    /// As in `.gitignore`: only a `**` that is a whole name reaches into directories.
    pub fn by_names(pattern: &[u8]) -> Result<Self, BadGlob> {
        Self::new(pattern, false)
    }

    /// As after `git log --`: every wildcard also matches `/`.
    pub fn pathspec(pattern: &[u8]) -> Result<Self, BadGlob> {
        Self::new(pattern, true)
    }

    fn new(mut rest: &[u8], across_names: bool) -> Result<Self, BadGlob> {
        if rest.contains(&0) {
            return Err(BadGlob::Nul);
        }
        let one_of = |set: ByteSet| {
            let allowed = |byte| set.has(byte) && (across_names || byte != b'/');
            Token::OneOf(Box::new(ByteSet::of(allowed)))
        };
        let mut tokens = Vec::new();
        while let Some(byte) = rest.split_off_first() {
            let token = match byte {
                b'\\' => Token::Byte(*rest.split_off_first().ok_or(BadGlob::LoneEscape)?),
                b'?' => one_of(ByteSet::of(|_| true)),
                b'[' => one_of(ByteSet::parse(&mut rest)?),
                b'*' => {
                    let more = rest.iter().take_while(|byte| **byte == b'*').count();
                    rest = &rest[more..];
                    let starts_name = matches!(
                        tokens.last(),
                        None | Some(Token::Byte(b'/') | Token::Directories)
                    );
                    match rest {
                        _ if across_names => Token::Anything,
                        _ if more == 0 || !starts_name => Token::InName,
                        [b'/', after @ ..] => {
                            rest = after;
                            Token::Directories
                        }
                        [] | [b'\\', b'/', ..] => Token::Anything,
                        _ => Token::InName,
                    }
                }
                _ => Token::Byte(*byte),
            };
            if token != Token::Directories || tokens.last() != Some(&token) {
                tokens.push(token);
            }
        }
        Ok(Self { tokens })
    }

    /// Up to `max` bytes with which every match ends.
    pub(super) fn ending(&self, max: usize) -> Vec<u8> {
        let literal =
            |token: &Token| if let Token::Byte(byte) = token { Some(*byte) } else { None };
        let mut ending = Vec::from_iter(self.tokens.iter().rev().map_while(literal).take(max));
        ending.reverse();
        ending
    }

    /// Only the latest wildcard of each reach is ever widened, so no pattern takes exponential time.
    pub fn matches(&self, text: &[u8]) -> bool {
        // Each is the token after a wildcard, and the place in `text` where the wildcard ends.
        let (mut narrow, mut wide) = (None::<(usize, usize)>, None::<(usize, usize)>);
        let (mut token, mut at) = (0, 0);
        loop {
            let taken = match (self.tokens.get(token), text.get(at)) {
                (None, None) => return true,
                (Some(Token::Byte(wanted)), Some(byte)) if wanted == byte => Some(1),
                (Some(Token::OneOf(set)), Some(byte)) if set.has(*byte) => Some(1),
                (Some(Token::InName), _) => {
                    narrow = Some((token + 1, at));
                    Some(0)
                }
                (Some(Token::Anything | Token::Directories), _) => {
                    (narrow, wide) = (None, Some((token + 1, at)));
                    Some(0)
                }
                _ => None,
            };
            (token, at) = match (taken, &mut narrow, &mut wide) {
                (Some(taken), ..) => (token + 1, at + taken),
                (_, Some((next, end)), _) if text.get(*end).is_some_and(|byte| *byte != b'/') => {
                    *end += 1;
                    (*next, *end)
                }
                (_, narrow, Some((next, end))) if *end < text.len() => {
                    *end += match (&self.tokens[*next - 1], text[*end..].find_byte(b'/')) {
                        (Token::Directories, Some(slash)) => slash + 1,
                        (Token::Directories, None) => return false,
                        _ => 1,
                    };
                    *narrow = None;
                    (*next, *end)
                }
                _ => return false,
            };
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct ByteSet([u64; 4]);

impl ByteSet {
    fn of(wanted: impl Fn(u8) -> bool) -> Self {
        let mut set = Self::default();
        set.add((0..=u8::MAX).filter(|byte| wanted(*byte)));
        set
    }

    fn add(&mut self, bytes: impl IntoIterator<Item = u8>) {
        bytes.into_iter().for_each(|byte| self.0[usize::from(byte / 64)] |= 1 << (byte % 64));
    }

    fn has(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 64)] & (1 << (byte % 64)) != 0
    }

    /// Takes what follows a `[` off `rest`, up to and with its `]`.
    fn parse(rest: &mut &[u8]) -> Result<Self, BadGlob> {
        let is_negated = matches!(rest.first(), Some(b'!' | b'^'));
        *rest = &rest[usize::from(is_negated)..];
        let member = |rest: &mut &[u8]| {
            *rest = rest.strip_prefix(b"\\").unwrap_or(*rest);
            rest.split_off_first().copied().ok_or(BadGlob::Unclosed)
        };
        let mut set = Self::default();
        // A `]` that comes first is a member.
        loop {
            if let Some((name, after)) = split_class(rest) {
                let class = class(name).ok_or(BadGlob::UnknownClass)?;
                set.add((0..=u8::MAX).filter(class));
                *rest = after;
            } else {
                let first = member(rest)?;
                set.add([first]);
                if matches!(**rest, [b'-', last, ..] if last != b']') {
                    *rest = &rest[1..];
                    set.add(first..=member(rest)?);
                }
            }
            if let Some(after) = rest.strip_prefix(b"]") {
                *rest = after;
                return Ok(Self::of(|byte| set.has(byte) != is_negated));
            }
        }
    }
}

/// The name in a leading `[:name:]`, and what follows.
fn split_class(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (inside, after) = text.strip_prefix(b"[:")?.split_once_str("]")?;
    Some((inside.strip_suffix(b":")?, after))
}

fn class(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| b" \t".contains(byte),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| (b' '..=b'~').contains(byte),
        b"punct" => u8::is_ascii_punctuation,
        b"space" => |byte| b" \t\n\r".contains(byte),
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_wildcards_that_almost_match_end_at_once() {
        let name = "a".repeat(200);
        let path = [&name[..]; 20].join("/");
        for (pattern, text) in [("*a".repeat(100), &name), ("**/*a*a/".repeat(15), &path)] {
            assert!(
                !Glob::by_names(format!("{pattern}b").as_bytes()).unwrap().matches(text.as_bytes())
            );
            assert!(
                Glob::by_names(format!("{pattern}*").as_bytes()).unwrap().matches(text.as_bytes())
            );
        }
    }
}
