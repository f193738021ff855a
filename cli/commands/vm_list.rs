use std::io::Write;

use sbx_proto::{ListVmsRequest, Vm};

use crate::context::Context;
use crate::failure::Result;
use crate::text::{Text, short};

/// List sandboxes and VMs, running or not
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx sandbox list
  sbx sandbox list --repo agent --json")]
pub struct Args {}

pub fn run(cx: &Context, _: Args) -> Result {
    let request = ListVmsRequest { repo: cx.repo_flag(), ..Default::default() };
    cx.print_pages(request, |out, page| {
        let mut rows = page.vms.iter().map(row);
        if cx.quiet {
            return rows.try_for_each(|[dir, ..]| writeln!(out, "{dir}"));
        }
        out.table(rows)
    })
}

fn row(vm: &Vm) -> [String; 7] {
    let workspace = vm.workspace.clone().unwrap_or_default();
    let detail = match (vm.pid, vm.saved.as_str()) {
        (0, "") => String::new(),
        (0, saved) => format!("saved as {}", short(saved)),
        (pid, _) => format!("pid {pid}"),
    };
    let details = [&vm.image].into_iter().chain(&vm.ports).map(|text| Text(text).to_string());
    let details = Vec::from_iter(details.chain([detail]).filter(|text| !text.is_empty()));
    [
        Text(&workspace.dir).to_string(),
        Text(&workspace.repo).to_string(),
        Text(&workspace.branch).to_string(),
        short(&workspace.head).to_owned(),
        Text(&vm.state).to_string(),
        Text(&workspace.kind).to_string(),
        details.join(", "),
    ]
}
