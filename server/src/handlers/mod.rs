//! The handlers of the `Sbx` service. Each turns a request into a call of the store, and back.

pub(crate) mod admin;
pub(crate) mod commit;
pub(crate) mod convert;
pub(crate) mod diff;
mod files;
pub(crate) mod history;
mod info;
mod operations;
pub(crate) mod place;
mod refs;
pub(crate) mod switch;
pub(crate) mod tokens;
mod upload;
pub(crate) mod workspaces;

rpcs! { "Sbx";
    unary Info(InfoRequest) -> InfoReply, Read, info::info;
    stream_out WatchProgress(WatchProgressRequest) -> Progress, Read, info::watch_progress;

    unary Commit(CommitRequest) -> CommitReply, Write, commit::commit;
    stream_in Upload(UploadRequest) -> CommitReply, Write, upload::upload;

    unary Log(LogRequest) -> LogReply, Read, history::log;
    unary Show(ShowRequest) -> ShowReply, Read, history::show;
    unary Resolve(ResolveRequest) -> ResolveReply, Read, history::resolve;
    unary Annotate(AnnotateRequest) -> AnnotateReply, Write, history::annotate;
    stream_out Diff(DiffRequest) -> DiffReply, Read, diff::diff;
    unary ListFiles(ListFilesRequest) -> ListFilesReply, Read, files::list;
    stream_out ReadFile(ReadFileRequest) -> ReadFileReply, Read, files::read;
    stream_out ReadTar(ReadTarRequest) -> ReadTarReply, Read, files::read_tar;

    unary ListRefs(ListRefsRequest) -> ListRefsReply, Read, refs::list;
    unary CreateRef(CreateRefRequest) -> CreateRefReply, Write, refs::create;
    unary DeleteRef(DeleteRefRequest) -> DeleteRefReply, Write, refs::delete;

    unary Init(InitRequest) -> InitReply, Write, workspaces::init;
    unary Status(StatusRequest) -> StatusReply, Read, workspaces::status;
    unary Checkout(CheckoutRequest) -> CheckoutReply, Write, switch::checkout;
    unary Rollback(RollbackRequest) -> RollbackReply, Write, switch::rollback;
    unary Undo(UndoRequest) -> UndoReply, Write, switch::undo;
    unary Fork(ForkRequest) -> ForkReply, Write, workspaces::fork;
    unary ListWorkspaces(ListWorkspacesRequest) -> ListWorkspacesReply, Read, workspaces::list;
    unary AttachWorkspace(AttachWorkspaceRequest) -> AttachWorkspaceReply, Write, workspaces::attach;
    unary RemoveWorkspace(RemoveWorkspaceRequest) -> RemoveWorkspaceReply, Write, workspaces::remove;

    unary ListOperations(ListOperationsRequest) -> ListOperationsReply, Read, operations::list;
    stream_out Watch(WatchRequest) -> WatchReply, Read, operations::watch;

    unary ListRepos(ListReposRequest) -> ListReposReply, Read, admin::list_repos;
    unary RemoveRepo(RemoveRepoRequest) -> RemoveRepoReply, Admin, admin::remove_repo;
    unary GetConfig(GetConfigRequest) -> GetConfigReply, Read, admin::get_config;
    unary SetConfig(SetConfigRequest) -> SetConfigReply, Admin, admin::set_config;
    unary Verify(VerifyRequest) -> VerifyReply, Store, admin::verify;

    unary CreateToken(CreateTokenRequest) -> CreateTokenReply, Store, tokens::create;
    unary ListTokens(ListTokensRequest) -> ListTokensReply, Store, tokens::list;
    unary RevokeToken(RevokeTokenRequest) -> RevokeTokenReply, Store, tokens::revoke;
}
