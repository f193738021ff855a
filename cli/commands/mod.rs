//! One file for each command: its arguments, its help, its call and its output.

mod annotate;
mod audit;
mod branch;
mod cat;
mod changes;
mod checkout;
mod commit;
mod completions;
mod config;
mod diff;
mod fork;
mod graph;
mod init;
mod log;
mod ls;
mod maintenance;
mod man;
mod merges;
mod mounts;
mod op;
mod refs;
mod remotes;
mod repo;
mod rollback;
mod serve;
mod show;
mod status;
mod tag;
mod token;
mod undo;
mod verify;
mod vms;
mod workspace;

use crate::context::Context;
use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    Init(init::Args),
    Commit(Box<commit::Args>),
    Status(status::Args),
    Log(log::Args),
    Show(show::Args),
    Diff(diff::Args),
    Ls(ls::Args),
    Cat(cat::Args),
    Branch(branch::Args),
    Tag(tag::Args),
    Annotate(annotate::Args),
    Checkout(checkout::Args),
    Rollback(rollback::Args),
    Undo(undo::Args),
    Fork(fork::Args),
    #[command(flatten)]
    Merges(merges::Command),
    #[command(flatten)]
    Audit(audit::Command),
    #[command(flatten)]
    Mounts(mounts::Command),
    #[command(flatten)]
    Vms(vms::Command),
    #[command(flatten)]
    Remotes(remotes::Command),
    Op(op::Args),
    Repo(repo::Args),
    Workspace(workspace::Args),
    Config(config::Args),
    Verify(verify::Args),
    #[command(flatten)]
    Maintenance(maintenance::Command),
    Serve(serve::Args),
    Token(token::Args),
    Completions(completions::Args),
    Man(man::Args),
}

impl Command {
    /// Such a command sees to its own limits, so that the program gets the user's.
    pub fn runs_a_program(&self) -> bool {
        matches!(self, Self::Merges(merges::Command::Exec(_)))
    }
}

pub fn run(cx: &Context, command: Command) -> Result {
    match command {
        Command::Init(args) => init::run(cx, args),
        Command::Commit(args) => commit::run(cx, *args),
        Command::Status(args) => status::run(cx, args),
        Command::Log(args) => log::run(cx, args),
        Command::Show(args) => show::run(cx, args),
        Command::Diff(args) => diff::run(cx, args),
        Command::Ls(args) => ls::run(cx, args),
        Command::Cat(args) => cat::run(cx, args),
        Command::Branch(args) => branch::run(cx, args),
        Command::Tag(args) => tag::run(cx, args),
        Command::Annotate(args) => annotate::run(cx, args),
        Command::Checkout(args) => checkout::run(cx, args),
        Command::Rollback(args) => rollback::run(cx, args),
        Command::Undo(args) => undo::run(cx, args),
        Command::Fork(args) => fork::run(cx, args),
        Command::Merges(command) => merges::run(cx, command),
        Command::Audit(command) => audit::run(cx, command),
        Command::Mounts(command) => mounts::run(cx, command),
        Command::Vms(command) => vms::run(cx, command),
        Command::Remotes(command) => remotes::run(cx, command),
        Command::Op(args) => op::run(cx, args),
        Command::Repo(args) => repo::run(cx, args),
        Command::Workspace(args) => workspace::run(cx, args),
        Command::Config(args) => config::run(cx, args),
        Command::Verify(args) => verify::run(cx, args),
        Command::Maintenance(command) => maintenance::run(cx, command),
        Command::Serve(args) => serve::run(cx, args),
        Command::Token(args) => token::run(cx, args),
        Command::Completions(args) => completions::run(args),
        Command::Man(args) => man::run(cx, args),
    }
}
