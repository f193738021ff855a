mod arguments;
mod bounded;
mod session;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use rmcp::handler::server::router::tool::ToolRouter;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::CallToolResult;
use rmcp::{ServerHandler, ServiceExt, tool, tool_handler, tool_router};
use sbx_proto::StatusRequest;
use sbx_server::{Error, is_sandbox};
use serde_json::{Value, json};

use self::session::Session;
use crate::context::Context;
use crate::failure::{self, Failure};

/// Offer one repo to an agent, as an MCP server on stdio
///
/// The tools are status, commit, log, diff, fork, forks, remove_fork, merge, rollback and undo, and
/// in a sandbox exec. They reach this workspace and the forks in the forks directory, and every
/// result is bounded.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx -C /srv/sandbox mcp
  sbx -C /srv/sandbox mcp --forks /srv/tries")]
pub struct Args {
    /// Where the fork tool makes workspaces [default: WORKSPACE.forks, beside the workspace]
    #[arg(long, value_name = "DIR")]
    forks: Option<PathBuf>,
}

pub fn run(cx: &Context, args: Args) -> failure::Result {
    cx.require_local("mcp")?;
    let mut scope = cx.scope().unwrap_or_default();
    let mut forks = cx.optional_host_path(args.forks)?;
    let mut has_sandbox = false;
    match cx.call(StatusRequest { scope: cx.scope(), max_changes: 1 }) {
        Ok(status) => {
            let workspace = status.workspace.unwrap_or_default();
            has_sandbox = is_sandbox(&workspace.kind);
            if forks.is_empty() {
                forks = [&workspace.dir[..], b".forks"].concat();
            }
            // The workspace may come to follow another branch.
            (scope.repo, scope.dir, scope.branch) = (workspace.repo, workspace.dir, String::new());
        }
        Err(failure) if scope.repo.is_empty() && scope.default_repo.is_empty() => {
            return Err(failure);
        }
        Err(_) if scope.repo.is_empty() => scope.repo = scope.default_repo.clone(),
        Err(_) => {}
    }
    let forks = (!forks.is_empty()).then(|| OsString::from_vec(forks).into());
    let session = Arc::new(Session::new(cx.client.unobserved(), scope, forks));
    let mut server = Server { session, tools: Server::tool_router() };
    if !has_sandbox {
        server.tools.remove_route("exec");
    }
    let failed =
        |error: &dyn std::fmt::Display| Error::failed(format!("the MCP session failed: {error}"));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| failed(&error))?;
    let outcome = runtime.block_on(async {
        match server.serve(rmcp::transport::stdio()).await {
            Ok(running) => running.waiting().await.map(drop).map_err(|error| failed(&error)),
            Err(rmcp::service::ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => Err(failed(&error)),
        }
    });
    // A read of stdin cannot be cancelled, so only work under way is waited for, and not for ever.
    runtime.shutdown_timeout(std::time::Duration::from_secs(if outcome.is_ok() { 600 } else { 0 }));
    Ok(outcome?)
}

struct Server {
    session: Arc<Session>,
    tools: ToolRouter<Self>,
}

impl Server {
    async fn call<A: Send + 'static>(
        &self,
        tool: fn(&Session, A) -> failure::Result<Value>,
        arguments: A,
    ) -> CallToolResult {
        let session = Arc::clone(&self.session);
        let error = match tokio::task::spawn_blocking(move || tool(&session, arguments)).await {
            Ok(Ok(value)) => return CallToolResult::structured(bounded::fit(value)),
            Ok(Err(Failure::Error(error))) => error,
            Ok(Err(_)) | Err(_) => Error::failed("the call was cut short"),
        };
        CallToolResult::structured_error(bounded::fit(
            json!({ "error": error.message(), "hint": error.hint() }),
        ))
    }
}

#[tool_router]
impl Server {
    /// Show the workspace's branch and commit, its unsaved changes, and any open merge conflicts.
    #[tool(annotations(read_only_hint = true))]
    async fn status(&self, Parameters(arguments): Parameters<arguments::Place>) -> CallToolResult {
        self.call(Session::status, arguments).await
    }

    /// Checkpoint every file in the workspace. With nothing changed, returns the current commit.
    #[tool(annotations(destructive_hint = false))]
    async fn commit(&self, Parameters(arguments): Parameters<arguments::Commit>) -> CallToolResult {
        self.call(Session::commit, arguments).await
    }

    /// Run a shell command inside the sandbox, and commit what it did.
    #[tool]
    async fn exec(&self, Parameters(arguments): Parameters<arguments::Exec>) -> CallToolResult {
        self.call(Session::exec, arguments).await
    }

    /// List commits, newest first.
    #[tool(annotations(read_only_hint = true))]
    async fn log(&self, Parameters(arguments): Parameters<arguments::Log>) -> CallToolResult {
        self.call(Session::log, arguments).await
    }

    /// Show changed paths and a patch: by default, from HEAD to the workspace as it is now.
    #[tool(annotations(read_only_hint = true))]
    async fn diff(&self, Parameters(arguments): Parameters<arguments::Diff>) -> CallToolResult {
        self.call(Session::diff, arguments).await
    }

    /// Make copies of the workspace, unsaved work included, each with its own directory and branch.
    #[tool(annotations(destructive_hint = false))]
    async fn fork(&self, Parameters(arguments): Parameters<arguments::Fork>) -> CallToolResult {
        self.call(Session::fork, arguments).await
    }

    /// List the forks, and say which have unsaved work.
    #[tool(annotations(read_only_hint = true))]
    async fn forks(&self, Parameters(arguments): Parameters<arguments::Forks>) -> CallToolResult {
        self.call(Session::forks, arguments).await
    }

    /// Remove a fork's directory and branch. Unsaved work is saved first.
    #[tool]
    async fn remove_fork(
        &self,
        Parameters(arguments): Parameters<arguments::RemoveFork>,
    ) -> CallToolResult {
        self.call(Session::remove_fork, arguments).await
    }

    /// Merge a branch's commits into the workspace. After conflicts, edit the marked files and call
    /// again with the action "continue", or "abort".
    #[tool]
    async fn merge(&self, Parameters(arguments): Parameters<arguments::Merge>) -> CallToolResult {
        self.call(Session::merge, arguments).await
    }

    /// Put the workspace and its branch back at a commit. Unsaved work is saved first.
    #[tool]
    async fn rollback(
        &self,
        Parameters(arguments): Parameters<arguments::Rollback>,
    ) -> CallToolResult {
        self.call(Session::rollback, arguments).await
    }

    /// Reverse the workspace's last commit, merge or rollback. Repeat to go further back.
    #[tool]
    async fn undo(&self, Parameters(arguments): Parameters<arguments::Undo>) -> CallToolResult {
        self.call(Session::undo, arguments).await
    }
}

#[tool_handler(
    router = self.tools,
    name = "sbx",
    instructions = "Version control for a whole sandbox. Commit before and after risky steps; fork to try \
    several things, commit in each fork, and merge the best. A revision is a branch, a tag, HEAD or a commit id, \
    optionally followed by ~N. A result with \"truncated\" left something out: ask for less. \
    Changes to paths that .gitignore covers are only counted, as \"generated\"."
)]
impl ServerHandler for Server {}
