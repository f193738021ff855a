//! The paths after `--`, with wildcards as git reads them there.

use bstr::{BString, ByteSlice};

use super::{Glob, path};
use crate::{Error, Result};

const MAX_PATHS: usize = 100_000;
const MAX_GLOB_BYTES: usize = 4096;

/// With no paths, it selects everything.
#[derive(Clone, Debug, Default)]
pub struct PathFilter {
    paths: Vec<BString>,
    /// Each is for what lies below a directory.
    globs: Vec<(BString, Glob)>,
    roots: Vec<BString>,
}

impl PathFilter {
    /// `paths` start at the root, and were typed in the directory `here`, whose names are no
    /// patterns. A path with wildcards also selects what is spelled just so.
    pub fn new(here: &[u8], paths: Vec<BString>) -> Result<Self> {
        if paths.len() > MAX_PATHS {
            return Err(Error::limit("the number of paths", MAX_PATHS));
        }
        let (mut globs, mut roots) = (Vec::new(), Vec::new());
        for whole in &paths {
            let names = Vec::from_iter(path::names(whole));
            let untyped = path::names(here).zip(&names).take_while(|(a, b)| a == *b).count();
            check_syntax(&names[untyped..].join(&b'/'))?;
            let is_plain = |name: &&&[u8]| name.find_byteset(r"*?[\").is_none();
            let plain = untyped + names[untyped..].iter().take_while(is_plain).count();
            let (root, pattern) = (names[..plain].join(&b'/'), names[plain..].join(&b'/'));
            if pattern.len() > MAX_GLOB_BYTES {
                return Err(Error::limit("the size in bytes of a glob", MAX_GLOB_BYTES));
            }
            match Glob::pathspec(&pattern) {
                Ok(glob) if !pattern.is_empty() => {
                    globs.push((root.clone().into(), glob));
                    roots.push(root.into());
                }
                Err(reason) if pattern.contains(&b'*') => {
                    return Err(Error::invalid("pattern", pattern, reason));
                }
                _ => roots.push(whole.clone()),
            }
        }
        Ok(Self { paths, globs, roots })
    }

    /// Selects just these paths, whatever is in their names.
    pub fn literal(paths: Vec<BString>) -> Self {
        Self { roots: paths.clone(), paths, globs: Vec::new() }
    }

    /// Paths without wildcards, at or under which lies all that it selects.
    pub fn roots(&self) -> &[BString] {
        &self.roots
    }

    pub fn has_wildcards(&self) -> bool {
        !self.globs.is_empty()
    }

    pub fn selects(&self, path: &[u8]) -> bool {
        let matches = |(dir, glob): &(BString, Glob)| {
            path::below(dir, path).is_some_and(|rest| !rest.is_empty() && glob.matches(rest))
        };
        self.paths.is_empty()
            || self.paths.iter().any(|wanted| path::below(wanted, path).is_some())
            || self.globs.iter().any(matches)
    }
}

/// Refuses what means something to git or a shell, and here would quietly select nothing.
fn check_syntax(typed: &[u8]) -> Result<()> {
    let mut braced = typed.split_str("{").skip(1).filter_map(|rest| rest.split_once_str("}"));
    let reason = if matches!(typed, [b':'] | [b':', b'(' | b'!' | b'^' | b'/', ..]) {
        r"git's magic after `:` is not supported; write `\:` for a name that starts so"
    } else if braced.any(|(inside, _)| inside.contains(&b',')) && !typed.contains_str(r"\{") {
        r"braces are not expanded; give each choice as a path, or write `\{` for a name with one"
    } else {
        return Ok(());
    };
    Err(Error::invalid("path", typed, reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_count_only_where_they_were_typed() {
        let all = ["a.py", "app/[id]/b.py", "app/[id]/c.rs", "app/i/b.py", "x[", "y{1,2}"];
        for (here, typed, expected) in [
            ("", "*.py", &["a.py", "app/[id]/b.py", "app/i/b.py"][..]),
            ("app/[id]", "app/[id]/*.py", &["app/[id]/b.py"]),
            ("", "app/[id]/b.py", &["app/[id]/b.py", "app/i/b.py"]),
            ("", "app/[id]", &["app/[id]/b.py", "app/[id]/c.rs"]),
            ("", "x[", &["x["]),
            ("", r"y\{1,2}", &["y{1,2}"]),
        ] {
            let filter = PathFilter::new(here.as_bytes(), vec![typed.into()]).unwrap();
            let selected = all.into_iter().filter(|path| filter.selects(path.as_bytes()));
            assert_eq!(Vec::from_iter(selected), expected, "{typed}");
        }
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        for typed in [":!a", ":(exclude)a", ":", "*.{py,rs}", "*.[ch"] {
            assert!(
                PathFilter::new(b"sub", vec![format!("sub/{typed}").into()]).is_err(),
                "{typed}"
            );
        }
    }
}
