use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use sbx_proto::{ArchiveFormat, ImportRequest};
use sbx_server::Error;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::print::transfer;
use crate::text::{Text, count, short};

/// Commit a tar, an OCI layer or a container image, or take in a bundle
///
/// The format is told from the contents; a tar may be plain, gzip or zstd. An image, as an OCI
/// layout, from `docker save` or from a registry, becomes a commit for each layer. The repo is made
/// if it is new.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx import rootfs.tar.gz --repo box
  sbx import python:3.12 --repo python
  docker save python:3 | sbx import - --repo python
  sbx import layer.tar --base golden
  sbx import history.bundle --repo box")]
pub struct Args {
    /// The file, an image's directory, - for stdin, or NAME:TAG or NAME@DIGEST in a registry
    file: PathBuf,
    /// Take the file as this, whatever it holds
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Lay the file over this commit, as an OCI layer
    #[arg(long, value_name = "REV", value_parser = parse::revision)]
    base: Option<String>,
    /// Which image of several: a name, a digest, or a platform such as linux/arm64
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// Describe the commit
    #[arg(short, long, allow_hyphen_values = true)]
    message: Option<String>,
    /// Attach searchable metadata
    #[arg(long, value_name = "K=V", value_parser = parse::pair)]
    meta: Vec<(String, String)>,
    /// Record this author instead of the user's name
    #[arg(long, value_name = "NAME")]
    author: Option<String>,
    /// The parent of a new branch's first commit
    #[arg(long, value_name = "REV", value_parser = parse::revision)]
    parent: Option<String>,
    /// The key to an encrypted bundle
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Tar,
    /// Laid over --base, or else over the branch
    OciLayer,
    #[value(alias = "oci", alias = "docker")]
    Image,
    Bundle,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let format = match args.format {
        None => ArchiveFormat::Unspecified,
        Some(Format::Tar) => ArchiveFormat::Tar,
        Some(Format::OciLayer) => ArchiveFormat::OciLayer,
        Some(Format::Image) => ArchiveFormat::Image,
        Some(Format::Bundle) => ArchiveFormat::Bundle,
    };
    let copy = Spooled::if_a_stream(cx, &args.file)?;
    let path = cx.absolute(copy.as_ref().map_or(&args.file, |copy| &copy.0))?;
    // A bare name stays a file's, so that a slip in one is not sent to a registry.
    let reference = args.file.to_str().filter(|name| name.contains(':') && !path.exists());
    let reply = cx.call(ImportRequest {
        scope: cx.scope(),
        file: cx.optional_host_path(reference.is_none().then_some(&path))?,
        reference: reference.unwrap_or_default().to_owned(),
        docker_config: cx.optional_host_path(reference.and_then(|_| parse::docker_config()))?,
        format: format.into(),
        key_file: cx.optional_host_path(args.key)?,
        base: args.base.unwrap_or_default(),
        image: args.image.unwrap_or_default(),
        message: args.message.unwrap_or_default(),
        author: args.author.unwrap_or_default(),
        metadata: args.meta.into_iter().collect(),
        parent: args.parent.unwrap_or_default(),
    })?;
    cx.print(&reply, &reply.id, |out| {
        match reply.commits {
            0 => write!(out, "No new commits")?,
            commits => write!(out, "Imported {}", count(commits, "commit"))?,
        }
        let (branch, repo) = (Text(&reply.branch), Text(&reply.repo));
        writeln!(out, "; branch {branch} of repo {repo} is at {}", short(&reply.id))?;
        transfer::note_behind(out, reply.workspace_behind)
    })
}

/// A stream's bytes in a temporary file. The store is not opened until they are all there, so the
/// stream may come from another sbx.
struct Spooled(PathBuf);

impl Spooled {
    fn if_a_stream(cx: &Context, file: &Path) -> Result<Option<Self>> {
        let path = cx.absolute(file)?;
        let copied = if file == Path::new("-") || file == Path::new("/dev/stdin") {
            if io::stdin().is_terminal() {
                return Err(Failure::usage(
                    "stdin is a terminal",
                    "pipe an archive in, or name a file",
                ));
            }
            Self::new(&mut io::stdin().lock())
        } else if path.metadata().is_ok_and(|meta| meta.file_type().is_fifo()) {
            File::open(&path).and_then(|mut file| Self::new(&mut file))
        } else {
            return Ok(None);
        };
        let failed = |error| {
            Error::failed(format!("cannot copy {file:?} to a temporary file: {error}"))
                .with_hint("set TMPDIR to a directory with room")
        };
        Ok(Some(copied.map_err(failed)?))
    }

    fn new(input: &mut impl Read) -> io::Result<Self> {
        let name =
            format!("sbx-import-{}-{}", std::process::id(), jiff::Timestamp::now().as_nanosecond());
        let path = std::path::absolute(std::env::temp_dir().join(name))?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let spooled = Self(path);
        io::copy(input, &mut file).map(|_| spooled)
    }
}

impl Drop for Spooled {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
