//! What cargo has built for one directory. It takes a `target` that was moved for fresh, even where
//! a test has the old directory compiled in.

use bstr::{BString, ByteSlice};
use sbx_store::content::{dir, path, read};
use sbx_store::objects::Tree;
use sbx_store::storage::Objects;
use sbx_store::{Result, unless_lost};

use super::role::MAX_BYTES;

fn text(objects: &dyn Objects, tree: &Tree, at: &[u8]) -> Result<Option<Vec<u8>>> {
    let content = dir::lookup(objects, tree, at)?.and_then(|entry| entry.content());
    let read = content.map_or(Ok(None), |content| read::to_vec(objects, content, MAX_BYTES));
    unless_lost(read, true).map(Option::flatten)
}

/// The directory that is compiled into one of the project's own crates, if any is. `record` is
/// `PROFILE/.fingerprint/PACKAGE-HASH/dep-KIND-NAME`.
pub(super) fn compiled_in(
    objects: &dyn Objects,
    tree: &Tree,
    record: &[u8],
) -> Result<Option<BString>> {
    let (dir, name) = path::split(record);
    let (fingerprints, unit) = path::split(dir);
    let Some((_, hash)) = unit.rsplit_once_str("-") else { return Ok(None) };
    let folder = match name {
        _ if name.starts_with(b"dep-build-script-") => path::join(b"build", unit),
        _ if name.starts_with(b"dep-example-") || name.starts_with(b"dep-test-example-") => {
            "examples".into()
        }
        _ => "deps".into(),
    };
    let folder = path::join(path::split(fingerprints).0, &folder);
    // Both the kind and the name may have hyphens.
    for hyphen in name.find_iter("-") {
        let file = [&name[hyphen + 1..].replace("-", "_"), &b"-"[..], hash, b".d"].concat();
        let at = path::join(&folder, &file);
        if let Some(rules) = text(objects, tree, &at)? {
            return Ok(named_by(&rules, &at));
        }
    }
    Ok(None)
}

/// `rules` is what rustc wrote at `at`: the sources in make's syntax, and each `env!` as a comment.
fn named_by(rules: &[u8], at: &[u8]) -> Option<BString> {
    let (own_path, sources) = rules.lines().next()?.split_once_str(": ")?;
    let own_path = own_path.replace("\\ ", " ");
    let root = own_path.strip_suffix(at)?.strip_suffix(b"/")?;
    let variables = rules.lines().filter_map(|line| line.strip_prefix(b"# env-dep:"));
    let mut values = variables.filter_map(|variable| Some(variable.split_once_str("=")?.1));
    // Dependencies have absolute paths, and name the directory only to include what they generated.
    (!sources.starts_with(b"/") && values.any(|value| path::below(root, value).is_some()))
        .then(|| root.into())
}

/// Whether what a build script printed names anything in `home` but its own directory, which is
/// the one path that cargo corrects.
pub(super) fn names_sources(
    objects: &dyn Objects,
    tree: &Tree,
    home: &[u8],
    printed: &[u8],
) -> Result<bool> {
    let text = text(objects, tree, printed)?.unwrap_or_default();
    let own = path::join(home, path::split(printed).0);
    Ok(text.find_iter(home).any(|start| !text[start..].starts_with(&own)))
}
