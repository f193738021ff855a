//! Putting one directory's path in place of another's, in the bytes of one file.

use bstr::ByteSlice;
use sbx_store::Result;
use sbx_store::content::{blob, patch, path};
use sbx_store::objects::{Body, Content, Entry};
use sbx_store::storage::Writer;

use super::role::Role;

/// Older kernels cut a `#!` line here.
const MAX_SHEBANG_BYTES: usize = 127;
const MAX_PATH_BYTES: usize = 4096;

/// How a file spells paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Syntax {
    Plain,
    /// Shell scripts, and the launchers of other languages.
    Shell,
    Python,
    Url,
}

#[derive(Clone, Copy)]
pub(super) struct Move<'a> {
    pub from: &'a [u8],
    pub to: &'a [u8],
}

impl Move<'_> {
    /// The body of `entry` at the new place. `read` gives its bytes, if they can be had.
    pub fn body(
        self,
        writer: &Writer,
        entry: &Entry,
        role: Role,
        read: impl FnOnce(Content) -> Result<Option<Vec<u8>>>,
    ) -> Result<Body> {
        let rewrite: &dyn Fn(&[u8]) -> Vec<u8> = match (role, &entry.body) {
            (Role::Link, Body::Symlink(target)) => {
                let rest = target.strip_prefix(self.from);
                return Ok(Body::Symlink(
                    rest.map_or(target.clone(), |rest| [self.to, rest].concat().into()),
                ));
            }
            (Role::Text(syntax), _) => &move |bytes| self.text(bytes, syntax),
            (Role::GitLink | Role::ScriptOutput, _) => &|bytes| self.text(bytes, Syntax::Plain),
            (Role::Bytecode, _) => &|bytes| self.bytecode(bytes),
            _ => return Ok(entry.body.clone()),
        };
        let old = entry.content().map(read).transpose()?.flatten().unwrap_or_default();
        Ok(match rewrite(&old) {
            new if new == old => entry.body.clone(),
            new => Body::File(Content::Blob(blob::write_bytes(writer, &new)?)),
        })
    }

    pub fn text(self, text: &[u8], syntax: Syntax) -> Vec<u8> {
        if !patch::is_text(text) {
            return text.into();
        }
        let from = if syntax == Syntax::Url { url(self.from) } else { self.from.into() };
        let (mut out, mut done) = match self.launcher(text).filter(|_| syntax == Syntax::Shell) {
            Some(launcher) => (launcher, text.find_byte(b'\n').unwrap_or(text.len())),
            None => (Vec::new(), 0),
        };
        for start in text.find_iter(&from) {
            let (before, rest) = (text[..start].last(), &text[start + from.len()..]);
            let is_whole = !before.into_iter().chain(rest.first()).any(|byte| is_in_name(*byte));
            let below =
                rest.iter().take(MAX_PATH_BYTES).take_while(|it| **it == b'/' || is_in_name(**it));
            if start >= done && is_whole && stays_inside(&rest[..below.count()]) {
                out.extend(&text[done..start]);
                out.extend(spelled(self.to, syntax, before.copied()));
                done = start + from.len();
            }
        }
        out.extend(&text[done..]);
        out
    }

    /// What replaces the first line if the kernel could not run it from the new place: lines that
    /// make the shell start Python, and that are only a string to Python.
    fn launcher(self, text: &[u8]) -> Option<Vec<u8>> {
        let rest = text.lines().next()?.strip_prefix(b"#!")?.strip_prefix(self.from)?;
        let fits = 2 + self.to.len() + rest.len() <= MAX_SHEBANG_BYTES
            && !self.to.iter().any(u8::is_ascii_whitespace);
        (!fits && rest.starts_with(b"/") && path::split(rest).1.starts_with(b"python")).then(|| {
            let dir = spelled(self.to, Syntax::Shell, None);
            [b"#!/bin/sh\n'''exec' ", &dir[..], rest, b" \"$0\" \"$@\"\n' '''"].concat()
        })
    }

    /// Marshal writes a string as a type, a length of one or four bytes, and the bytes.
    pub fn bytecode(self, code: &[u8]) -> Vec<u8> {
        const SHARED: u8 = 0x80;
        let renamed = |start: usize| {
            let (head, len) = match code[..start] {
                [.., kind, len] if matches!(kind & !SHARED, b'z' | b'Z') => (start - 2, len.into()),
                [.., kind, a, b, c, d] if matches!(kind & !SHARED, b'a' | b'A' | b'u' | b't') => {
                    (start - 5, u32::from_le_bytes([a, b, c, d]) as usize)
                }
                _ => return None,
            };
            let rest = code[start..].get(..len)?.strip_prefix(self.from)?;
            let name = [self.to, rest].concat();
            let is_interned = matches!(code[head] & !SHARED, b'Z' | b'A' | b't');
            let kind = if is_interned { b't' } else { b'u' } | (code[head] & SHARED);
            let header = [&[kind][..], &u32::try_from(name.len()).ok()?.to_le_bytes()].concat();
            (rest.starts_with(b"/") && rest.ends_with(b".py"))
                .then(|| [&code[..head], &header, &name, &code[start + len..]].concat())
        };
        // Every function refers to the first mention.
        code.find_iter(self.from).find_map(renamed).unwrap_or_else(|| code.into())
    }
}

/// A path such as `$PWD/../data` means what lies beside the original, and goes on meaning that.
pub(super) fn stays_inside(below: &[u8]) -> bool {
    path::normalize(below).is_ok()
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"._-+~@%".contains(&byte) || !byte.is_ascii()
}

fn url(dir: &[u8]) -> Vec<u8> {
    let spell = |byte: &u8| match byte.is_ascii_alphanumeric() || b"/._-~".contains(byte) {
        true => vec![*byte],
        false => format!("%{byte:02X}").into_bytes(),
    };
    dir.iter().flat_map(spell).collect()
}

/// `dir` as it has to be written after the byte `before`.
fn spelled(dir: &[u8], syntax: Syntax, before: Option<u8>) -> Vec<u8> {
    let escaped = |special: &[u8]| {
        let spell = |byte: &u8| special.contains(byte).then_some(b'\\').into_iter().chain([*byte]);
        dir.iter().flat_map(spell).collect()
    };
    match (syntax, before) {
        (Syntax::Url, _) => url(dir),
        (Syntax::Python, _) => escaped(b"\\'\""),
        (Syntax::Plain, _) | (Syntax::Shell, Some(b'!')) => dir.into(),
        (Syntax::Shell, Some(b'"')) => escaped(b"\\\"$`"),
        (Syntax::Shell, Some(b'\'')) => dir.replace("'", r"'\''"),
        (Syntax::Shell, _) if dir.iter().all(|byte| *byte == b'/' || is_in_name(*byte)) => {
            dir.into()
        }
        (Syntax::Shell, _) => [b"'", &dir.replace("'", r"'\''")[..], b"'"].concat(),
    }
}
