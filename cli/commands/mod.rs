//! One file for each command: its arguments, its help, its call and its output.

mod annotate;
mod attest;
mod bisect;
mod blame;
mod branch;
mod cat;
mod checkout;
mod clone;
mod commit;
mod completions;
mod config;
mod cp;
mod diff;
mod doctor;
mod du;
mod exec;
mod export;
mod fork;
mod gateway;
mod gc;
mod gc_remote;
mod holder;
mod hook;
mod import;
mod init;
mod key;
mod log;
mod ls;
mod man;
mod merge;
mod mount;
mod op;
mod prune;
mod pull;
mod purge;
mod push;
mod refs;
mod remote;
mod repair;
mod repo;
mod restore;
mod revert;
mod rewind;
mod rollback;
mod run;
mod serve;
mod shell;
mod show;
mod status;
mod tag;
mod timeline;
mod token;
mod ui;
mod undo;
mod unmount;
mod verify;
mod vm;
mod vm_list;
mod vm_logs;
mod vm_resume;
mod vm_serve_memory;
mod vm_start;
mod vm_stop;
mod vm_suspend;
mod workspace;

pub use self::hook::is_called_by_an_agent;
use crate::context::Context;
use crate::failure::Result;
use crate::mcp;

/// Each command is a module with `Args` and `run`. The order is that of the help.
macro_rules! commands {
    ($($(#[$attribute:meta])* $name:ident($module:ident),)*) => {
        #[derive(clap::Subcommand)]
        #[command(defer = true)]
        pub enum Command {
            $($(#[$attribute])* $name(Box<$module::Args>),)*
        }

        /// The same with every command set up, which help needs and costs a millisecond.
        #[derive(clap::Subcommand)]
        pub enum Described {
            $($(#[$attribute])* $name(Box<$module::Args>),)*
        }

        pub fn run(cx: &Context, command: Command) -> Result {
            match command {
                $(Command::$name(args) => $module::run(cx, *args),)*
            }
        }
    };
}

commands! {
    Run(run),
    Init(init),
    Commit(commit),
    Status(status),
    Log(log),
    Timeline(timeline),
    Show(show),
    Diff(diff),
    Ls(ls),
    Cat(cat),
    Branch(branch),
    Tag(tag),
    Annotate(annotate),
    Checkout(checkout),
    Rollback(rollback),
    Undo(undo),
    Fork(fork),
    Merge(merge),
    Restore(restore),
    Revert(revert),
    Exec(exec),
    Shell(shell),
    Cp(cp),
    Hook(hook),
    Rewind(rewind),
    Mcp(mcp),
    Blame(blame),
    Bisect(bisect),
    Mount(mount),
    #[command(alias = "umount")]
    Unmount(unmount),
    #[command(visible_alias = "vm")]
    Sandbox(vm),
    Doctor(doctor),
    Clone(clone),
    Remote(remote),
    Key(key),
    Push(push),
    Pull(pull),
    Export(export),
    Import(import),
    Op(op),
    Repo(repo),
    Workspace(workspace),
    Config(config),
    Verify(verify),
    Attest(attest),
    Du(du),
    Prune(prune),
    Gc(gc),
    Purge(purge),
    Repair(repair),
    Ui(ui),
    Serve(serve),
    Token(token),
    Completions(completions),
    Man(man),
    Gateway(gateway),
    Holder(holder),
}

impl Command {
    /// Such a command sees to its own limits, so that the program gets the user's.
    pub fn runs_a_program(&self) -> bool {
        matches!(self, Self::Exec(_) | Self::Shell(_))
    }
}
