use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sbx_proto::{AttestRequest, CheckAttestationReply, CheckAttestationRequest};
use sbx_server::{Error, ErrorKind};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::text::{Text, short};

const NAMESPACE: &str = "sbx";
/// Far more than a statement takes, and less than a pipe holds.
const MAX_STATEMENT_BYTES: u64 = 4096;

/// Sign a commit, and the operation log up to it, with an SSH key
///
/// Writes a statement to FILE, and its signature to FILE.sig. Any host that has the commit can check
/// them with `sbx verify --attestation`, and anyone with `ssh-keygen -Y verify -n sbx`.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx attest --ssh-key ~/.ssh/id_ed25519 -o release.txt
  sbx verify --attestation release.txt --signers allowed_signers")]
pub struct Args {
    /// The commit [default: HEAD]
    #[arg(value_parser = parse::revision)]
    rev: Option<String>,
    /// A private key, or a public one that ssh-agent can sign for
    #[arg(long, value_name = "FILE")]
    ssh_key: PathBuf,
    /// The statement to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

#[derive(serde::Serialize)]
struct Verified {
    signers: Vec<String>,
    #[serde(flatten)]
    checked: CheckAttestationReply,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let (key, output) = (cx.absolute(args.ssh_key)?, cx.absolute(&args.output)?);
    open(&key)?;
    if fs::canonicalize(&output)
        .is_ok_and(|output| fs::canonicalize(&key).is_ok_and(|key| key == output))
    {
        return Err(Failure::usage("the output is the key's own file", "name another with -o"));
    }
    let reply = cx.call(AttestRequest { scope: cx.scope(), rev: args.rev.unwrap_or_default() })?;
    let sign = ["sign".as_ref(), "-n".as_ref(), NAMESPACE.as_ref(), "-f".as_ref(), key.as_os_str()];
    let signature = keygen(&sign, reply.statement.as_bytes())?.map_err(|reason| {
        Error::failed(format!("ssh-keygen cannot sign with {key:?}: {reason}"))
    })?;
    for (path, text) in [(signature_of(&output), &signature), (output, &reply.statement)] {
        fs::write(&path, text)
            .map_err(|error| Error::failed(format!("cannot write {path:?}: {error}")))?;
    }
    cx.print(&reply, &reply.commit, |out| {
        let (commit, file) =
            (short(&reply.commit), Text(args.output.as_os_str().as_encoded_bytes()));
        writeln!(
            out,
            "Signed {commit} and the log up to operation {} in {file} and {file}.sig",
            reply.operation
        )
    })
}

/// `verify --attestation`.
pub(super) fn verify(cx: &Context, attestation: &Path, signers: &Path) -> Result {
    let (path, allowed) = (cx.absolute(attestation)?, cx.absolute(signers)?);
    let (signature, mut saved) = (signature_of(&path), Vec::new());
    let read = open(&path)?.take(MAX_STATEMENT_BYTES).read_to_end(&mut saved);
    read.map_err(|error| Error::failed(format!("cannot read {path:?}: {error}")))?;
    open(&signature).and(open(&allowed))?;
    // It was signed with plain line ends, whatever has carried it since.
    let statement =
        String::from_utf8_lossy(&saved).trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let run = |verb: &str, more: &[&str], input: &str| {
        let mut args = vec![verb.as_ref(), "-s".as_ref(), signature.as_os_str()];
        args.extend(
            ["-f".as_ref(), allowed.as_os_str()].into_iter().filter(|_| verb != "check-novalidate"),
        );
        args.extend(more.iter().map(OsStr::new));
        keygen(&args, input.as_bytes())
    };
    run("check-novalidate", &["-n", NAMESPACE], &statement)?.map_err(|reason| {
        Error::new(ErrorKind::Damaged, format!("{path:?} does not match its signature: {reason}"))
    })?;
    let mut signers = Vec::new();
    for name in run("find-principals", &[], "")?.unwrap_or_default().lines() {
        if run("verify", &["-n", NAMESPACE, "-I", name], &statement)?.is_ok() {
            signers.push(name.to_owned());
        }
    }
    if signers.is_empty() {
        return Err(Error::refused(format!(
            "{allowed:?} does not allow the key that signed {path:?}"
        ))
        .into());
    }
    let verified = Verified { signers, checked: cx.call(CheckAttestationRequest { statement })? };
    let Verified { signers, checked } = &verified;
    cx.print(&verified, &signers.join("\n"), |out| {
        let (commit, repo) = (short(&checked.commit), Text(&checked.repo));
        writeln!(
            out,
            "{} vouched for commit {commit} of repo {repo} at {}",
            Text(&signers.join(", ")),
            checked.time
        )?;
        match checked.thinned {
            true => writeln!(
                out,
                "It has been thinned here, so only its description and its parents were checked"
            )?,
            false => writeln!(out, "Its contents are whole")?,
        }
        match checked.log_checked {
            true => writeln!(out, "The log up to operation {} is as it was", checked.operation),
            false => {
                writeln!(out, "The operation log is another store's, and can be checked only there")
            }
        }
    })
}

fn signature_of(statement: &Path) -> PathBuf {
    statement.with_added_extension("sig")
}

fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| {
        let is_missing = error.kind() == std::io::ErrorKind::NotFound;
        let kind = if is_missing { ErrorKind::NotFound } else { ErrorKind::Failed };
        Error::new(kind, format!("cannot open {path:?}: {error}")).into()
    })
}

/// Runs `ssh-keygen -Y`, and returns what it printed, or else its complaint.
fn keygen(args: &[&OsStr], input: &[u8]) -> Result<std::result::Result<String, String>> {
    let run = || {
        let (reader, mut writer) = std::io::pipe()?;
        writer.write_all(input)?;
        drop(writer);
        Command::new("ssh-keygen").arg("-Y").args(args).stdin(Stdio::from(reader)).output()
    };
    let output = run().map_err(|error| {
        Error::failed(format!("cannot run ssh-keygen: {error}"))
            .with_hint("install OpenSSH's client, 8.2 or later")
    })?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok(output
        .status
        .success()
        .then(|| text(&output.stdout))
        .ok_or_else(|| text(&output.stderr).trim().into()))
}
