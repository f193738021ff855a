use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use sbx_proto::{ArchiveCompression, ArchiveFormat, ExportRequest};
use sbx_server::Error;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::text::{Text, count, short, size};

/// Write a commit as a tar or an OCI layer, or its history as a bundle
///
/// A tar keeps owners, xattrs, hard links and holes. A layer holds the differences from --base, with
/// whiteouts. A bundle holds the history, less that of --base.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx export main -o rootfs.tar.zst
  sbx export main:disks/root/etc -o - | tar -t
  sbx export main --format oci-layer --base golden -o layer.tar.gz
  sbx export main --format bundle --base main~10 -o last-ten.bundle")]
pub struct Args {
    /// The commit and, for a tar, a path in it
    #[arg(value_name = "REV[:PATH]", default_value = "HEAD")]
    target: OsString,
    /// The file to write, or - for stdout
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// [default: bundle for a FILE that ends in .bundle, else tar]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// What a layer or a bundle builds on
    #[arg(long, value_name = "REV", value_parser = parse::revision)]
    base: Option<String>,
    /// [default: by the ending of FILE: .gz, .tgz, .zst, .tzst]
    #[arg(long, value_enum)]
    compress: Option<Compression>,
    /// Encrypt a bundle with the key in this file
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Tar,
    OciLayer,
    Bundle,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Compression {
    None,
    Gzip,
    Zstd,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let (rev, path) = parse::rev_and_path(&args.target);
    let is_bundle =
        args.output.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("bundle"));
    let format = match args.format.unwrap_or(if is_bundle { Format::Bundle } else { Format::Tar }) {
        Format::Tar => ArchiveFormat::Tar,
        Format::OciLayer => ArchiveFormat::OciLayer,
        Format::Bundle => ArchiveFormat::Bundle,
    };
    let compression = match args.compress {
        None => ArchiveCompression::Unspecified,
        Some(Compression::None) => ArchiveCompression::None,
        Some(Compression::Gzip) => ArchiveCompression::Gzip,
        Some(Compression::Zstd) => ArchiveCompression::Zstd,
    };
    let mut stream = stream_for(cx, &args.output)?;
    let request = ExportRequest {
        scope: cx.scope(),
        rev,
        path: path.unwrap_or_default(),
        format: format.into(),
        base: args.base.unwrap_or_default(),
        compression: compression.into(),
        key_file: cx.optional_host_path(args.key)?,
        output: if stream.is_some() { Vec::new() } else { cx.host_path(&args.output)? },
    };
    cx.stream(request, |reply| match &mut stream {
        Some(stream) => Ok(stream.write_all(&reply.data).and_then(|()| stream.flush())?),
        None => cx.print(&reply, &reply.commit, |out| {
            let what = match format {
                ArchiveFormat::Bundle => {
                    format!("{} up to {}", count(reply.commits, "commit"), short(&reply.commit))
                }
                _ => short(&reply.commit).to_owned(),
            };
            writeln!(
                out,
                "Exported {what} to {} ({})",
                Text(args.output.as_os_str().as_encoded_bytes()),
                size(reply.size)
            )
        }),
    })
}

/// Where to write when the output is stdout, a pipe or a device, which a server cannot reach.
fn stream_for(cx: &Context, output: &Path) -> Result<Option<Box<dyn Write + Send>>> {
    if output == Path::new("-") || output == Path::new("/dev/stdout") {
        if cx.json || io::stdout().is_terminal() {
            return Err(Failure::usage(
                "an archive cannot go to a terminal or into JSON",
                "give -o FILE, or pipe it",
            ));
        }
        return Ok(Some(Box::new(io::stdout())));
    }
    let path = cx.absolute(output)?;
    if !path.metadata().is_ok_and(|meta| !meta.is_file() && !meta.is_dir()) {
        return Ok(None);
    }
    let file = File::options()
        .write(true)
        .open(&path)
        .map_err(|error| Error::failed(format!("cannot open {path:?}: {error}")))?;
    Ok(Some(Box::new(file)))
}
