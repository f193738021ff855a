//! What every command works with: the global flags, the client and the output.

use std::env;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use sbx_proto::{PagedRequest, Reply, Scope};
use sbx_server::{Client, Error, StreamOut, Unary};
use serde::Serialize;

use crate::failure::{Failure, Result};
use crate::output::Output;
use crate::parse;
use crate::progress::Bar;
use crate::text::Lines;

const FIRST_PAGE: u32 = 1000;
const LATER_PAGES: u32 = 10_000;

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalArgs {
    /// The store [default: $SBX_STORE, else sbx in the XDG data directory]
    #[arg(long, global = true, value_name = "DIR")]
    store: Option<PathBuf>,
    /// Use the server at HOST:PORT with $SBX_TOKEN, and no local store [default: $SBX_SERVER]
    #[arg(long, global = true, value_name = "ADDR", value_parser = parse::non_empty, conflicts_with = "store")]
    server: Option<String>,
    /// Act as if started in DIR
    #[arg(short = 'C', global = true, value_name = "DIR")]
    directory: Option<PathBuf>,
    /// The repo [default: the workspace's, else $SBX_REPO]
    #[arg(long, global = true, value_name = "NAME", value_parser = parse::non_empty)]
    repo: Option<String>,
    /// The branch [default: the workspace's, else main]
    #[arg(long, global = true, value_name = "NAME", value_parser = parse::non_empty)]
    branch: Option<String>,
    /// Print the reply, or the error, as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Print only the essential value
    #[arg(short, long, global = true)]
    quiet: bool,
}

pub struct Context {
    pub client: Client,
    pub json: bool,
    pub quiet: bool,
    scope: Scope,
    /// What relative paths start from. `None` if the current directory has been deleted.
    base: Option<PathBuf>,
    bar: Option<Bar>,
}

impl Context {
    pub fn new(args: GlobalArgs) -> Result<Self> {
        let current = current_dir();
        let text = |name| variable(name).map(|it| it.to_string_lossy().trim().to_owned());
        let server = args.server.or_else(|| text("SBX_SERVER").filter(|_| args.store.is_none()));
        let mut client = match (server, args.store) {
            (Some(address), _) => {
                let scratch = xdg_dir("XDG_CACHE_HOME", ".cache")?.join("client");
                Client::remote(address, variable("SBX_TLS_CA"), scratch)
                    .with_token(text("SBX_TOKEN"))
            }
            (None, store) => {
                let store = store.or_else(|| variable("SBX_STORE"));
                let store = store.map_or_else(|| xdg_dir("XDG_DATA_HOME", ".local/share"), Ok)?;
                Client::new(absolute(current.as_deref(), &store)?)
            }
        };
        let base = match &args.directory {
            Some(directory) => Some(absolute(current.as_deref(), directory)?),
            None => current,
        };
        let stands_there = !client.is_remote() || args.directory.is_some();
        let bar = (io::stderr().is_terminal() && !args.quiet).then(Bar::default);
        if let Some(bar) = bar.clone() {
            client.on_progress(move |progress| bar.show(progress));
        }
        Ok(Self {
            client,
            json: args.json,
            quiet: args.quiet,
            scope: Scope {
                repo: args.repo.unwrap_or_default(),
                branch: args.branch.unwrap_or_default(),
                dir: base.clone().filter(|_| stands_there).map(bytes).unwrap_or_default(),
                default_repo: env::var("SBX_REPO").unwrap_or_default(),
            },
            base,
            bar,
        })
    }

    /// For a request's `scope` field.
    pub fn scope(&self) -> Option<Scope> {
        Some(self.scope.clone())
    }

    /// The value of `--repo`, or empty.
    pub fn repo_flag(&self) -> String {
        self.scope.repo.clone()
    }

    /// A path that the user typed, as seen from `-C`.
    pub fn absolute(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        absolute(self.base.as_deref(), path.as_ref())
    }

    /// A host path as requests take it: absolute, since the server has its own directory.
    pub fn host_path(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        if self.client.is_remote() && path.as_ref().is_relative() {
            let message =
                format!("{:?} is a path here, and the server is on another host", path.as_ref());
            return Err(Failure::usage(message, "give an absolute path on the server's host"));
        }
        self.absolute(path).map(bytes)
    }

    /// For what acts on this host alone.
    pub fn require_local(&self, what: &str) -> Result {
        match self.client.is_remote() {
            true => Err(Failure::usage(
                format!("{what} works only on the store's own host"),
                "run it there, without --server or SBX_SERVER",
            )),
            false => Ok(()),
        }
    }

    /// The same, and empty for a flag that was not given.
    pub fn optional_host_path(&self, path: Option<impl AsRef<Path>>) -> Result<Vec<u8>> {
        path.map_or(Ok(Vec::new()), |path| self.host_path(path))
    }

    /// Makes one call, and prints its warnings.
    pub fn call<R: Unary>(&self, request: R) -> Result<R::Reply> {
        let reply = self.client.call(request);
        self.hide_progress();
        let mut reply = reply.map_err(|error| self.explain(error.into()))?;
        warn(&mut reply);
        Ok(reply)
    }

    /// Makes a call with a stream of replies, and prints their warnings.
    pub fn stream<R: StreamOut>(
        &self,
        request: R,
        mut each: impl FnMut(R::Reply) -> Result,
    ) -> Result {
        let result = self.client.stream(request, |mut reply| {
            self.hide_progress();
            warn(&mut reply);
            each(reply)
        });
        self.hide_progress();
        result.map_err(|failure| self.explain(failure))
    }

    /// Git takes a path in many places where sbx wants a revision.
    fn explain(&self, failure: Failure) -> Failure {
        failure.rehint(|error| {
            let name = error.detail("name").filter(|_| error.detail("what") == Some("revision"))?;
            if parse::rev_and_path(name.as_ref()).1.is_some() {
                return Some("this takes no path; `sbx cat REV:PATH` prints a file");
            }
            self.absolute(name).ok()?.symlink_metadata().ok().map(|_| {
                "that is a path, which goes after `--` or in REV:PATH; `sbx branch` lists revisions"
            })
        })
    }

    /// Prints a reply: as JSON, or `essential` alone for `-q`, or as `describe` writes it.
    pub fn print(
        &self,
        reply: &impl Serialize,
        essential: &str,
        describe: impl FnOnce(&mut Output) -> io::Result<()>,
    ) -> Result {
        if !self.quiet {
            return self.print_with(reply, describe);
        }
        self.print_with(reply, |out| match essential {
            "" => Ok(()),
            _ => writeln!(out, "{}", Lines(essential)),
        })
    }

    /// Prints a reply as JSON, or as `describe` writes it, which sees to `-q` itself.
    pub fn print_with(
        &self,
        reply: &impl Serialize,
        describe: impl FnOnce(&mut Output) -> io::Result<()>,
    ) -> Result {
        let mut out = Output::new();
        if self.json {
            out.json(reply)?;
        } else {
            describe(&mut out)?;
        }
        Ok(out.flush()?)
    }

    /// Prints every page of a list: as one JSON value, or each as `describe` writes it.
    pub fn print_pages<R: Unary + PagedRequest>(
        &self,
        request: R,
        describe: impl FnMut(&mut Output, &R::Reply) -> io::Result<()>,
    ) -> Result {
        self.print_first(None, request, describe)
    }

    /// The same, stopping after `limit` items.
    pub fn print_first<R: Unary + PagedRequest>(
        &self,
        limit: Option<u32>,
        mut request: R,
        mut describe: impl FnMut(&mut Output, &R::Reply) -> io::Result<()>,
    ) -> Result {
        let (mut whole, mut token) = (R::Reply::default(), String::new());
        let mut wanted = limit.unwrap_or(u32::MAX);
        // The first page is small, so that the start of a long list shows at once.
        let mut page_size = FIRST_PAGE;
        while wanted > 0 {
            request.set_page(token, wanted.min(page_size));
            let mut page = self.call(request.clone())?;
            (token, page_size) = (page.take_next_page(), LATER_PAGES);
            wanted = wanted.saturating_sub(page.listed() as u32);
            if self.json {
                whole.absorb(&page);
            } else {
                self.print_with(&page, |out| describe(out, &page))?;
            }
            if token.is_empty() {
                break;
            }
        }
        self.print_with(&whole, |_| Ok(()))
    }

    /// Tells where unsaved work went. With `-q` it goes to stderr, since it must not be missed.
    pub fn note_saved(&self, saved: &str) -> Result {
        if saved.is_empty() || self.json {
            return Ok(());
        }
        let note = format!("Saved unsaved work as {saved}\n");
        if self.quiet {
            let _ = io::stderr().write_all(note.as_bytes());
            return Ok(());
        }
        Ok(io::stdout().write_all(note.as_bytes())?)
    }

    fn hide_progress(&self) {
        if let Some(bar) = &self.bar {
            bar.hide();
        }
    }
}

fn warn(reply: &mut impl Reply) {
    for warning in reply.warnings_mut().map_or(&[][..], |warnings| warnings) {
        let _ = writeln!(io::stderr(), "warning: {}", Lines(warning));
    }
}

/// A path or a name, as a request's `bytes` field.
pub fn bytes(path: impl Into<OsString>) -> Vec<u8> {
    path.into().into_vec()
}

/// A shell that stood in a workspace while it was mounted again has only `$PWD` to say where it is.
fn current_dir() -> Option<PathBuf> {
    let remembered =
        || env::var_os("PWD").map(PathBuf::from).filter(|dir| dir.is_absolute() && dir.is_dir());
    env::current_dir().ok().or_else(remembered)
}

fn absolute(base: Option<&Path>, path: &Path) -> Result<PathBuf> {
    match base {
        _ if path.is_absolute() => Ok(path.to_owned()),
        Some(base) => Ok(base.join(path).components().collect()),
        None => Err(Error::not_found("the current directory no longer exists")
            .with_hint("change to another directory, or give absolute paths")
            .into()),
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// sbx's folder in one of the user's base directories.
fn xdg_dir(name: &str, in_home: &str) -> Result<PathBuf> {
    // The XDG specification says to disregard a relative path.
    let base = variable(name).filter(|base| base.is_absolute());
    let base = base.or_else(|| Some(env::home_dir()?.join(in_home)));
    base.map(|base| base.join("sbx")).ok_or_else(|| {
        Failure::usage("there is no home directory to keep the store in", "give --store DIR")
    })
}
