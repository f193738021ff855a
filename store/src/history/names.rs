//! What users may call things.

use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 1024;

fn check_name(what: &'static str, name: &str) -> Result<()> {
    check_text(&format!("a {what}"), name, MAX_NAME_BYTES)?;
    let reason = if name.split('/').any(|part| matches!(part, "" | "." | "..")) {
        "it is empty, or has a part that is empty, `.` or `..`"
    } else if name.starts_with('-') {
        "it starts with `-`"
    } else if name.chars().any(char::is_control) {
        "it holds a control character"
    } else {
        return Ok(());
    };
    Err(Error::invalid(what, name, reason))
}

pub fn check_repo_name(name: &str) -> Result<()> {
    check_name("repo name", name)
}

/// Leaves out whatever would make a revision ambiguous.
pub fn check_ref_name(name: &str) -> Result<()> {
    const WHAT: &str = "branch or tag name";
    check_name(WHAT, name)?;
    if name == "HEAD" || name.parse::<crate::objects::CommitId>().is_ok() {
        return Err(Error::invalid(WHAT, name, "it would be taken for a revision"));
    }
    if name.contains(['~', '^', ':'])
        || name.contains("@{")
        || name.contains("..")
        || name.contains(char::is_whitespace)
    {
        return Err(Error::invalid(WHAT, name, "it holds a space, `~`, `^`, `:`, `..` or `@{`"));
    }
    Ok(())
}

pub fn check_text(what: &str, text: &str, max_bytes: usize) -> Result<()> {
    if text.len() > max_bytes {
        return Err(Error::limit(format!("the length in bytes of {what}"), max_bytes));
    }
    Ok(())
}
