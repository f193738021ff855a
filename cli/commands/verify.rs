use std::io::Write;
use std::path::PathBuf;

use sbx_proto::VerifyRequest;
use sbx_server::{Error, ErrorKind};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::text::{Text, count, short, size};

/// Check everything in the store against its hash
///
/// Names each commit and path that damage affects, and then exits with code 5. Data that is only
/// on a remote is downloaded and checked too.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx verify
  sbx verify --local
  sbx verify --attestation release.txt --signers allowed_signers
  sbx verify --op \"$(cat yesterday.hash)\"")]
pub struct Args {
    /// Also check that the operation log still holds the operation with this hash
    #[arg(long, value_name = "HASH", value_parser = parse::non_empty)]
    op: Option<String>,
    /// Download nothing, and only count the data that is on a remote
    #[arg(long)]
    local: bool,
    /// Check only who vouched for a commit with `sbx attest`, and that the store matches
    #[arg(long, value_name = "FILE", requires = "signers", conflicts_with_all = ["op", "local"])]
    attestation: Option<PathBuf>,
    /// The keys to trust, in the allowed_signers format of ssh-keygen
    #[arg(long, value_name = "FILE", requires = "attestation")]
    signers: Option<PathBuf>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    if let Some((attestation, signers)) = args.attestation.zip(args.signers) {
        return super::attest::verify(cx, &attestation, &signers);
    }
    let operation_hash = args.op.unwrap_or_default();
    let reply = cx.call(VerifyRequest { operation_hash, local: args.local })?;
    let printed = cx.print_with(&reply, |out| {
        for damage in &reply.damage {
            let mut place = format!("{} {}", Text(&damage.repo), short(&damage.commit));
            if !damage.path.is_empty() {
                place += &format!(":{}", Text(&damage.path));
            }
            match place.trim() {
                "" => writeln!(out, "{}", Text(&damage.problem))?,
                place => writeln!(out, "{place}: {}", Text(&damage.problem))?,
            }
        }
        if cx.quiet {
            return Ok(());
        }
        for (objects, state) in
            [(reply.remote_objects, "whole there"), (reply.unchecked_objects, "not checked")]
        {
            if objects > 0 {
                writeln!(out, "Only on a remote, and {state}: {}", count(objects, "object"))?;
            }
        }
        writeln!(
            out,
            "Checked {}, {} and {} in {} ({}){}",
            count(reply.operations, "operation"),
            count(reply.commits, "commit"),
            count(reply.objects, "object"),
            count(reply.packs, "pack"),
            size(reply.bytes),
            if reply.ok { ": ok" } else { "" }
        )
    });
    // Damage outranks a closed pipe, which would otherwise pass for success.
    if !reply.damage.is_empty() {
        let problems = count(reply.damage.len() as u64, "problem");
        let error = Error::new(ErrorKind::Damaged, format!("the store is damaged: {problems}"));
        return Err(Failure::from(error.with_hint("`sbx repair` salvages what is whole")));
    }
    if !reply.ok {
        return Err(unreached(reply.unchecked_objects));
    }
    printed
}

pub fn unreached(objects: u64) -> Failure {
    let message = format!("a remote gave no answer, and only it has {}", count(objects, "object"));
    let hint = "run it again when the remote can be read; `sbx verify --local` checks the rest";
    Error::new(ErrorKind::Failed, message).with_hint(hint).into()
}
