//! Standard output: buffered, and safe for a terminal.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};

use serde::Serialize;

use crate::text::Lines;

#[derive(Clone, Copy)]
pub enum Color {
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

pub struct Output {
    stdout: BufWriter<Stdout>,
    terminal: bool,
    colored: bool,
}

impl Output {
    pub fn new() -> Self {
        let terminal = io::stdout().is_terminal();
        let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_none_or(|term| term == "dumb");
        Self {
            stdout: BufWriter::with_capacity(64 << 10, io::stdout()),
            terminal,
            colored: terminal && !plain,
        }
    }

    pub fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        // JSON escapes the C0 controls by itself, but lets DEL and the C1 controls through.
        let text = serde_json::to_string(value)?;
        let mut rest = text.as_str();
        while let Some((at, c)) = rest.char_indices().find(|(_, c)| c.is_control()) {
            write!(self, "{}\\u{:04x}", &rest[..at], u32::from(c))?;
            rest = &rest[at + c.len_utf8()..];
        }
        writeln!(self, "{rest}")
    }

    /// Writes stored content: exactly to a file or a pipe, with controls escaped to a terminal.
    pub fn content(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.terminal { write!(self, "{}", Lines(bytes)) } else { self.write_all(bytes) }
    }

    /// Writes a patch as [`Self::content`] does, in colour on a terminal.
    pub fn patch(&mut self, patch: &[u8]) -> io::Result<()> {
        if !self.colored {
            return self.content(patch);
        }
        for line in patch.split_inclusive(|&byte| byte == b'\n') {
            let text = match line.first() {
                Some(b'+') => self.paint(Color::Green, Lines(line)),
                Some(b'-') => self.paint(Color::Red, Lines(line)),
                Some(b'@') => self.paint(Color::Cyan, Lines(line)),
                _ => Lines(line).to_string(),
            };
            self.write_all(text.as_bytes())?;
        }
        Ok(())
    }

    pub fn paint(&self, color: Color, text: impl Display) -> String {
        if self.colored { format!("\x1b[{}m{text}\x1b[0m", color as u8) } else { text.to_string() }
    }

    /// Writes rows with their columns aligned. The cells must already be escaped.
    pub fn table<const N: usize>(
        &mut self,
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> io::Result<()> {
        let rows: Vec<_> = rows.into_iter().collect();
        let widths: [usize; N] = std::array::from_fn(|column| {
            let widths = rows.iter().map(|row| row[column].chars().count());
            widths.max().unwrap_or(0)
        });
        for row in rows {
            let mut line = String::new();
            for (cell, width) in row.iter().zip(widths).filter(|(_, width)| *width > 0) {
                line += cell;
                line += &" ".repeat(width - cell.chars().count() + 2);
            }
            writeln!(self, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stdout.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stdout.flush()
    }
}
