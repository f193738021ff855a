//! What the tools take. The comments on fields are what an agent reads.

use std::collections::BTreeMap;

use rmcp::schemars::transform::RecursiveTransform;
use rmcp::schemars::{self, JsonSchema, Schema};
use serde::Deserialize;
use serde_json::Value;

/// Some models' APIs refuse a list of types, or a null in an enum. An argument can be left out anyway.
fn without_null(schema: &mut Schema) {
    if let Some(Value::Array(types)) = schema.get("type")
        && let Some(only) = types.iter().find(|name| *name != "null").cloned()
    {
        schema.insert("type".into(), only);
    }
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
}

/// A misspelt argument must not be taken for a default, least of all in a rollback.
macro_rules! arguments {
    ($($name:ident { $($fields:tt)* })*) => {$(
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[schemars(transform = RecursiveTransform(without_null))]
        pub struct $name {
            /// Act in this fork, such as "try/2", instead of the main workspace.
            pub fork: Option<String>,
            $($fields)*
        }
    )*};
}

arguments! {
    Place {}
    Commit {
        /// What was done.
        #[serde(default)]
        pub message: String,
        /// Pairs that `log` can search for.
        #[serde(default)]
        pub metadata: Pairs,
    }
    Exec {
        /// For `sh -c`, inside the sandbox.
        pub command: String,
        /// What it reads on stdin.
        #[serde(default)]
        pub input: String,
        /// Where it runs; the sandbox's working directory by default.
        #[serde(default)]
        pub workdir: String,
        /// Kill it after this long: "10m" by default.
        pub timeout: Option<String>,
        /// If it fails, return to the state before it.
        #[serde(default)]
        pub rollback_on_failure: bool,
    }
    Log {
        /// Where to start; HEAD by default.
        pub rev: Option<String>,
        /// How many commits: 20 by default, and at most 100.
        pub limit: Option<u32>,
        /// Only commits that changed one of these.
        #[serde(default)]
        pub paths: Vec<String>,
        /// Only commits whose metadata has all of these pairs.
        #[serde(default)]
        pub r#where: Pairs,
        /// The `next_page_token` of the previous result.
        pub page_token: Option<String>,
    }
    Diff {
        /// A revision; HEAD by default.
        pub old: Option<String>,
        /// A revision; the workspace by default.
        pub new: Option<String>,
        /// Only these files and directories. Name a generated one to see it.
        #[serde(default)]
        pub paths: Vec<String>,
        /// Leave out the patch.
        #[serde(default)]
        pub names_only: bool,
    }
    Fork {
        /// The forks are called NAME/1, NAME/2 and so on. By default one that is free.
        pub name: Option<String>,
        /// How many: 1 by default, and at most 64.
        pub count: Option<u32>,
        /// Start from this revision instead of the workspace as it is.
        pub rev: Option<String>,
        /// Mount the copies, which takes no time and no room however large the workspace is.
        #[serde(default)]
        pub lazy: bool,
    }
    Merge {
        /// What to merge, such as "try/2".
        pub rev: Option<String>,
        /// Ends a merge that stopped at conflicts; give it instead of `rev`.
        pub action: Option<Ending>,
        /// Settles every conflict for this side.
        pub prefer: Option<Side>,
        /// For the merge commit.
        pub message: Option<String>,
        /// Merge only these files and directories.
        #[serde(default)]
        pub paths: Vec<String>,
        /// Only report what would change or conflict.
        #[serde(default)]
        pub dry_run: bool,
        /// End the processes that are in the way, such as one that has a database open.
        #[serde(default)]
        pub kill: bool,
    }
    Rollback {
        /// By default HEAD, which only sets unsaved work aside.
        pub rev: Option<String>,
        /// Only report what would change.
        #[serde(default)]
        pub dry_run: bool,
        /// End the processes that are in the way, such as one that has a database open.
        #[serde(default)]
        pub kill: bool,
    }
    Undo {
        /// End the processes that are in the way, such as one that has a database open.
        #[serde(default)]
        pub kill: bool,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = RecursiveTransform(without_null))]
pub struct Forks {
    /// Only the forks NAME/1, NAME/2 and so on.
    pub name: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveFork {
    /// Such as "try/2".
    pub fork: String,
    /// End the processes that are still at work in it.
    #[serde(default)]
    pub kill: bool,
}

#[derive(Default, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct Pairs(BTreeMap<String, Scalar>);

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "text, a number, true or false")]
#[schemars(inline)]
enum Scalar {
    Text(String),
    Number(serde_json::Number),
    Switch(bool),
}

impl Pairs {
    pub fn into_text<T: FromIterator<(String, String)>>(self) -> T {
        let text = |value| match value {
            Scalar::Text(text) => text,
            Scalar::Number(number) => number.to_string(),
            Scalar::Switch(switch) => switch.to_string(),
        };
        self.0.into_iter().map(|(key, value)| (key, text(value))).collect()
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Ending {
    Continue,
    Abort,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Side {
    Ours,
    Theirs,
}
