//! Coding agents: a commit at each of their tool calls, and the way back with the conversation.

mod checkpoint;
mod event;
mod failures;
mod keep;
mod memory;
mod rewind;
mod settings;
mod transcript;

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use sbx_store::{Error, IoContext, Result, Store};

pub use self::checkpoint::checkpoint;
pub use self::event::{Event, MAX_EVENT_BYTES, shrink_event};
pub use self::failures::{hook_failure, note_hook_failure};
pub(crate) use self::keep::keeping_hooks;
pub use self::memory::forget_prompts;
pub use self::rewind::{Conversation, Rewound, rewind};
pub use self::settings::{Installation, uninstall};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agent {
    Claude,
    Codex,
    Gemini,
    Cursor,
}

impl Agent {
    const ALL: [Self; 4] = [Self::Claude, Self::Codex, Self::Gemini, Self::Cursor];

    pub fn name(self) -> &'static str {
        &self.folder()[1..]
    }

    fn folder(self) -> &'static str {
        match self {
            Self::Claude => ".claude",
            Self::Codex => ".codex",
            Self::Gemini => ".gemini",
            Self::Cursor => ".cursor",
        }
    }

    /// Its names for a prompt, the end of a turn, and then the ends of a tool call.
    fn events(self) -> &'static [&'static str] {
        match self {
            Self::Claude => &["UserPromptSubmit", "Stop", "PostToolUse", "PostToolUseFailure"],
            Self::Codex => &["UserPromptSubmit", "Stop", "PostToolUse"],
            Self::Gemini => &["BeforeAgent", "AfterAgent", "AfterTool"],
            Self::Cursor => &["beforeSubmitPrompt", "stop", "postToolUse", "postToolUseFailure"],
        }
    }

    /// From a project's directory.
    pub fn project_settings(self) -> &'static str {
        match self {
            Self::Claude => ".claude/settings.local.json",
            Self::Codex => ".codex/hooks.json",
            Self::Gemini => ".gemini/settings.json",
            Self::Cursor => ".cursor/hooks.json",
        }
    }

    pub fn user_settings(self, homes: &Homes) -> Result<PathBuf> {
        Ok(homes.of(self)?.join(match self {
            Self::Claude | Self::Gemini => "settings.json",
            Self::Codex | Self::Cursor => "hooks.json",
        }))
    }

    /// What it asks of its user before it runs a new hook.
    pub fn notice(self) -> &'static str {
        match self {
            Self::Codex => "Codex runs a new hook once you have approved it under /hooks",
            Self::Gemini => "Gemini CLI runs hooks only in a folder that you trust",
            Self::Claude | Self::Cursor => "",
        }
    }
}

impl FromStr for Agent {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|agent| agent.name() == name);
        found.ok_or_else(|| Error::invalid("agent", name, "give claude, codex, gemini or cursor"))
    }
}

/// The variables by which agents find their own directories, which hold their logins.
pub struct Homes(pub BTreeMap<String, String>);

impl Homes {
    pub const VARIABLES: [&str; 4] = ["HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"];

    fn variable(&self, name: &str) -> Option<PathBuf> {
        self.0.get(name).map(PathBuf::from).filter(|dir| dir.is_absolute())
    }

    fn of(&self, agent: Agent) -> Result<PathBuf> {
        let below = |name| Some(self.variable(name)?.join(agent.folder()));
        let own = match agent {
            Agent::Claude => self.variable("CLAUDE_CONFIG_DIR"),
            Agent::Codex => self.variable("CODEX_HOME"),
            Agent::Gemini => below("GEMINI_CLI_HOME"),
            Agent::Cursor => None,
        };
        let dir = own.or_else(|| below("HOME"));
        dir.ok_or_else(|| Error::invalid("variable", "HOME", "it must be an absolute path"))
    }

    /// Whether the user's home is `dir`, or lies under it.
    pub fn lie_under(&self, dir: &Path) -> bool {
        let home = self.variable("HOME").and_then(|home| Store::canonical(&home).ok());
        home.is_some_and(|home| home.starts_with(dir))
    }

    /// Has commits leave out each agent's login that lies in `workspace`.
    pub fn keep_out_of(&self, workspace: &Path) -> Result<()> {
        let inside =
            |dir: PathBuf| dir.canonicalize().ok().filter(|dir| dir.starts_with(workspace));
        for home in Agent::ALL.into_iter().filter_map(|it| inside(self.of(it).ok()?)) {
            if home == workspace {
                let reason = "it holds an agent's login; work in another directory";
                return Err(Error::invalid(
                    "workspace",
                    home.as_os_str().as_encoded_bytes(),
                    reason,
                ));
            }
            ignore(&home, "*")?;
        }
        let home = self.variable("HOME").and_then(inside);
        home.map_or(Ok(()), |home| ignore(&home, "/.claude.json*\n/.config/cursor/"))
    }
}

/// Makes `patterns` the last word in `dir`.
fn ignore(dir: &Path, patterns: &str) -> Result<()> {
    let (path, end) = (dir.join(".sbxignore"), format!("\n# Agents' logins.\n{patterns}\n"));
    if fs::read(&path).unwrap_or_default().ends_with(end.as_bytes()) {
        return Ok(());
    }
    let file = fs::File::options().create(true).append(true).open(&path);
    file.and_then(|mut file| file.write_all(end.as_bytes())).context("write", &path)
}

/// The words as a shell would take them.
fn shell_line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c);
    let quoted = |word: &str| match !word.is_empty() && word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    Vec::from_iter(words.into_iter().map(quoted)).join(" ")
}

/// Puts `bytes` at `path` all at once, and makes its directory. A new file is its owner's alone.
fn replace_file(path: &Path, bytes: &[u8], is_durable: bool) -> Result<()> {
    // People keep settings elsewhere, behind links.
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let write = || {
        let dir = path.parent().unwrap_or(&path);
        fs::create_dir_all(dir)?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(bytes)?;
        if let Ok(old) = path.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        if is_durable {
            file.as_file().sync_all()?;
        }
        file.persist(&path).map(drop).map_err(std::io::Error::from)
    };
    write().context("write", &path)
}

/// A file of the store's that belongs to `name`.
fn own_file(store_dir: &Path, folder: &str, name: &[u8]) -> PathBuf {
    own_folder(store_dir, folder).join(&blake3::hash(name).to_hex()[..32])
}

fn own_folder(store_dir: &Path, folder: &str) -> PathBuf {
    store_dir.join("hooks").join(folder)
}

fn own_files(store_dir: &Path, folder: &str) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(own_folder(store_dir, folder)).into_iter().flatten().flatten().map(|it| it.path())
}
