//! `Export`, `Import` and `ImportStream`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use sbx_proto::import_stream_request::Part;
use sbx_proto::{
    ArchiveCompression, ArchiveFormat, ExportReply, ExportRequest, ImportReply, ImportRequest,
    ImportStreamRequest,
};
use sbx_store::IoContext;
use sbx_store::history::Context;
use sbx_sync::archive::{Compression, Export, Format, ImportOptions, Imported};
use sbx_sync::{archive, registry};
use sbx_work::verbs::CommitOptions;

use super::{is_behind, read_key};
use crate::call::Call;
use crate::error::Relay;
use crate::grant::Need;
use crate::handlers::place::{self, given};
use crate::paging::PIECE_BYTES;
use crate::rpc::{Sink, Source};
use crate::service::Service;
use crate::{Error, Result};

const MAX_STREAMED_BYTES: u64 = 1 << 40;

const FORMATS: [(ArchiveFormat, Format); 4] = [
    (ArchiveFormat::Tar, Format::Tar),
    (ArchiveFormat::OciLayer, Format::OciLayer),
    (ArchiveFormat::Image, Format::Image),
    (ArchiveFormat::Bundle, Format::Bundle),
];

fn format(number: i32) -> Result<Option<Format>> {
    let named = ArchiveFormat::try_from(number)
        .map_err(|_| Error::invalid(format!("unknown format {number}")))?;
    Ok(FORMATS.iter().find(|(name, _)| *name == named).map(|(_, format)| *format))
}

pub(super) fn export(
    service: &Service,
    call: &Call,
    request: ExportRequest,
    sink: Sink<ExportReply>,
) -> Result<()> {
    let (context, output) =
        (place::context(service, call, &request.scope)?, call.optional_host_path(&request.output)?);
    let compression = match request.compression.try_into() {
        Ok(ArchiveCompression::Unspecified) => {
            output.as_deref().map(Compression::of_name).unwrap_or_default()
        }
        Ok(ArchiveCompression::None) => Compression::None,
        Ok(ArchiveCompression::Gzip) => Compression::Gzip,
        Ok(ArchiveCompression::Zstd) => Compression::Zstd,
        Err(_) => {
            return Err(Error::invalid(format!("unknown compression {}", request.compression)));
        }
    };
    let format = format(request.format)?.unwrap_or(Format::Tar);
    let key = read_key(call, &request.key_file)?;
    let export = Export {
        key: key.as_ref(),
        revision: &request.rev,
        path: &request.path,
        base: given(&request.base),
        format,
        compression,
    };
    let exported = match output {
        Some(output) => {
            call.require(Need::Write)?;
            archive::export_to_file(&service.store, &call.task, &context, export, &output)?
        }
        None => {
            let mut out =
                BufWriter::with_capacity(PIECE_BYTES, Pieces { sink, relay: Relay::default() });
            let exported = archive::export(&service.store, &call.task, &context, export, &mut out);
            out.into_parts().0.relay.finish(exported)?
        }
    };
    sink(ExportReply {
        commit: exported.commit.to_string(),
        commits: exported.commits,
        size: exported.bytes,
        ..ExportReply::default()
    })
}

struct Pieces<'a> {
    sink: Sink<'a, ExportReply>,
    relay: Relay,
}

impl Write for Pieces<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        let sent = (self.sink)(ExportReply { data: piece.to_vec(), ..ExportReply::default() });
        self.relay.pass(sent).map(|()| piece.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn import(
    service: &Service,
    call: &Call,
    request: ImportRequest,
) -> Result<ImportReply> {
    if let Some(reference) = given(&request.reference) {
        // It reaches any host that it is told to, and runs the login helpers that a file names.
        call.require(Need::Owner)?;
        if !request.file.is_empty() {
            return Err(Error::invalid("give either a file or a reference"));
        }
        let source =
            registry::Source::new(reference, call.optional_host_path(&request.docker_config)?)?;
        return import_with(service, call, request, |context, options| {
            Ok(registry::pull(&service.store, &call.task, context, &source, options)?)
        });
    }
    let path = call.host_path(&request.file)?;
    import_file(service, call, request, || open(&path))
}

/// Never waits for a pipe's writer.
fn open(path: &Path) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).context("open", path)?);
    let meta = file.metadata().context("open", path)?;
    if meta.is_file() || meta.is_dir() {
        Ok(file)
    } else {
        Err(Error::invalid(format!("{path:?} is not a regular file or a directory")))
    }
}

pub(super) fn import_stream(
    service: &Service,
    call: &Call,
    source: Source<ImportStreamRequest>,
) -> Result<ImportReply> {
    let mut next = || source.next().transpose().map(|message| message?.part);
    let Some(Part::Header(request)) = next()? else {
        return Err(Error::invalid("the stream must start with a header"));
    };
    import_file(service, call, request, || {
        let (mut file, mut bytes) = (service.store.spool()?, 0);
        loop {
            match next()? {
                Some(Part::Data(data)) if bytes < MAX_STREAMED_BYTES => {
                    bytes += data.len() as u64;
                    call.task.check()?;
                    file.write_all(&data).context("write to", service.store.path())?;
                }
                Some(Part::Data(_)) => {
                    return Err(Error::invalid(format!(
                        "a stream may have at most {MAX_STREAMED_BYTES} bytes"
                    )));
                }
                Some(Part::Finish(true)) => return Ok(file),
                _ => {
                    return Err(Error::invalid(
                        "the stream must go on with data, and end with finish",
                    ));
                }
            }
        }
    })
}

fn import_file(
    service: &Service,
    call: &Call,
    request: ImportRequest,
    file: impl FnOnce() -> Result<File>,
) -> Result<ImportReply> {
    import_with(service, call, request, |context, options| {
        Ok(archive::import(&service.store, &call.task, context, file()?, options)?)
    })
}

fn import_with(
    service: &Service,
    call: &Call,
    request: ImportRequest,
    import: impl FnOnce(&Context, ImportOptions) -> Result<Imported>,
) -> Result<ImportReply> {
    let context = place::context(service, call, &request.scope)?;
    let repo = context.repo()?.to_owned();
    let hold = |rev| given(rev).map(|rev| place::hold(service, call, &context, rev)).transpose();
    let (base, parent) = (hold(&request.base)?, hold(&request.parent)?);
    let options = ImportOptions {
        format: format(request.format)?,
        key: read_key(call, &request.key_file)?,
        base,
        image: given(&request.image).map(str::to_owned),
        branch_is_named: request.scope.as_ref().is_some_and(|scope| !scope.branch.is_empty()),
        commit: CommitOptions {
            message: request.message,
            author: given(&request.author).map(str::to_owned),
            metadata: request.metadata,
            parent: parent.as_ref().map(|parent| parent.id),
            ..CommitOptions::default()
        },
        ..ImportOptions::default()
    };
    let imported = import(&context, options)?;
    let format = FORMATS.iter().find(|(_, format)| *format == imported.format);
    Ok(ImportReply {
        id: imported.id.to_string(),
        repo,
        branch: imported.branch,
        format: format.map_or(0, |(name, _)| *name as i32),
        commits: imported.commits,
        workspace_behind: is_behind(&service.store, &context)?,
        ..ImportReply::default()
    })
}
