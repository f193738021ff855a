//! How a command fails: the message, the hint and the exit code.

use std::fmt::Display;
use std::io::{self, Write};

use sbx_server::{Error, ErrorKind};

use crate::text::Lines;

pub type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    Error(Error),
    /// Exit with this code; whatever there is to say has been said.
    Exit(u8),
}

impl Failure {
    /// The arguments make no sense together.
    pub fn usage(message: impl Display, hint: impl Into<String>) -> Self {
        Error::invalid(message).with_hint(hint).into()
    }

    /// Replaces the hint, where the command knows a better one.
    pub fn rehint(self, better: impl FnOnce(&Error) -> Option<&'static str>) -> Self {
        match self {
            Self::Error(error) => match better(&error) {
                Some(hint) => error.with_hint(hint).into(),
                None => error.into(),
            },
            exit => exit,
        }
    }

    /// Returns the exit code.
    pub fn report(self, json: bool) -> u8 {
        let error = match self {
            Self::Error(error) => error,
            Self::Exit(code) => return code,
        };
        let mut text = format!("error: {}\n", Lines(error.message()));
        if json {
            text = format!("{}\n", serde_json::json!({ "error": error }));
        } else if !error.hint().is_empty() {
            text += &format!("hint: {}\n", Lines(error.hint()));
        }
        // With stderr gone there is nobody left to tell.
        let _ = io::stderr().write_all(text.as_bytes());
        exit_code(error.kind())
    }
}

pub fn exit_code(kind: ErrorKind) -> u8 {
    match kind {
        ErrorKind::Invalid => 2,
        ErrorKind::Refused | ErrorKind::Conflict | ErrorKind::Exists | ErrorKind::Denied => 3,
        ErrorKind::NotFound => 4,
        ErrorKind::Damaged => 5,
        _ => 1,
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// For errors in writing results. Any other I/O error should name its file instead.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::Exit(0),
            _ => Error::failed(format!("cannot write the output: {error}")).into(),
        }
    }
}

/// Prints help, the version, or what is wrong with the arguments, and returns the exit code.
pub fn report_usage(error: &clap::Error) -> u8 {
    let json = std::env::args_os().take_while(|arg| arg != "--").any(|arg| arg == "--json");
    if !error.use_stderr() {
        let _ = error.print();
        return 0;
    }
    let text = error.to_string();
    if json {
        let first = text.split("\n\n").next().unwrap_or_default();
        let message = first.trim_start_matches("error: ");
        return Failure::usage(message, "see `sbx --help`").report(true);
    }
    let _ = write!(io::stderr(), "{}", Lines(&text));
    exit_code(ErrorKind::Invalid)
}
