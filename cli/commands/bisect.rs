use std::ffi::OsString;
use std::io::{self, Write};

use sbx_proto::{BisectReply, BisectRequest, ResolveRequest};
use sbx_server::Error;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::text::{count, short, subject};
use crate::trial::{Scratch, Verdict};

/// Find the first commit at which a command fails
///
/// CMD runs in a scratch workspace under $TMPDIR that holds exactly the commit under test, with
/// its id in $SBX_COMMIT. Your own workspace and all branches are left alone. Exit code 0 means
/// good, 125 cannot be tested, and anything else bad. CMD's output goes to stderr.
/// For a sandbox's commits it runs inside a scratch fork of the sandbox.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx bisect HEAD~40 HEAD -- make test
  sbx rollback \"$(sbx bisect -q start main -- sh -c 'grep -q ok status.txt')~1\"")]
pub struct Args {
    /// A commit at which CMD succeeds
    #[arg(value_parser = parse::revision)]
    good: String,
    /// A later commit at which it fails
    #[arg(value_parser = parse::revision)]
    bad: String,
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    cx.require_local("bisect")?;
    // Branches may move while the search runs.
    let resolve = |rev| cx.call(ResolveRequest { scope: cx.scope(), rev }).map(|reply| reply.id);
    let request = BisectRequest {
        scope: cx.scope(),
        good: vec![resolve(args.good)?],
        bad: resolve(args.bad)?,
        skipped: Vec::new(),
    };
    let first = cx.call(request.clone())?;
    let reply = search(cx, &mut Scratch::new(cx, &first, &args.command)?, request, first)?;
    let Some(commit) = &reply.first_bad else {
        cx.print(&reply, "", |out| {
            writeln!(
                out,
                "The first bad commit is one of {}, as some cannot be tested:",
                reply.remaining
            )?;
            reply.suspects.iter().try_for_each(|id| writeln!(out, "  {id}"))
        })?;
        return Err(Failure::Exit(1));
    };
    cx.print(&reply, &commit.id, |out| {
        writeln!(out, "{} is the first bad commit", commit.id)?;
        writeln!(out, "    {}", subject(&commit.message))
    })
}

fn search(
    cx: &Context,
    scratch: &mut Scratch,
    mut request: BisectRequest,
    mut reply: BisectReply,
) -> Result<BisectReply> {
    let mut test = |id: &str, remaining: u32| -> Result<Verdict> {
        let verdict = scratch.test(id)?;
        if !cx.quiet && !cx.json {
            let suspects = count(remaining.into(), "suspect");
            let _ = writeln!(io::stderr(), "{} is {verdict} ({suspects})", short(id));
        }
        Ok(verdict)
    };
    // A mistyped command fails everywhere, and would otherwise blame the first commit after GOOD.
    for (id, wrong, problem) in [
        (&request.good[0], Verdict::Bad, "fails at the good"),
        (&request.bad, Verdict::Good, "succeeds at the bad"),
    ] {
        if test(id, reply.remaining)? == wrong {
            return Err(Error::refused(format!("the command {problem} commit {}", short(id)))
                .with_hint("it must exit 0 at GOOD and fail at BAD, in a fresh checkout of each")
                .into());
        }
    }
    while !reply.next.is_empty() {
        match test(&reply.next, reply.remaining)? {
            Verdict::Good => request.good.push(reply.next),
            Verdict::Bad => request.bad = reply.next,
            Verdict::Skipped => request.skipped.push(reply.next),
        }
        reply = cx.call(request.clone())?;
    }
    Ok(reply)
}
