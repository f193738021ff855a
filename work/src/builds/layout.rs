//! Which of a project's files are sources, and where its builds put their output.

use std::rc::Rc;

use bstr::{BString, ByteSlice};
use foldhash::HashMap;
use sbx_store::content::diff::Change;
use sbx_store::content::{dir, path, read};
use sbx_store::objects::{Entry, Tree};
use sbx_store::storage::Objects;
use sbx_store::{Result, unless_lost};

use super::makefile::Targets;
use crate::generated::{Generated, Made, is_data};

const MAKEFILES: [&str; 3] = ["GNUmakefile", "makefile", "Makefile"];
const MAX_BUILD_FILE_BYTES: usize = 4 << 20;
/// Their tools build wherever the command line says.
const OUT_OF_TREE: [&str; 5] =
    ["CMakeLists.txt", "meson.build", "build.ninja", "configure", "SConstruct"];
const COMPILED: [&str; 4] = ["o", "obj", "lo", "class"];
/// A build reads these even if git ignores them, as it does a `config.h`.
const WRITTEN: [&str; 10] = ["h", "hh", "hpp", "c", "cc", "cpp", "rs", "mk", "toml", "proto"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Source,
    Output,
    /// No build looks at its time, or its own tools need the stored one.
    Apart,
}

/// One directory, as either tree has it.
#[derive(Default)]
struct Dir {
    above: Option<Rc<Dir>>,
    path: BString,
    sides: [Vec<Entry>; 2],
    /// What holds for all beneath it.
    role: Option<Role>,
    targets: Option<Targets>,
    is_built: bool,
    may_build_elsewhere: bool,
}

impl Dir {
    fn find(&self, name: impl AsRef<[u8]>) -> impl Iterator<Item = &Entry> {
        self.sides.iter().filter_map(move |side| dir::named(side, name.as_ref()))
    }

    fn has(&self, name: &str) -> bool {
        self.find(name).next().is_some()
    }

    fn and_above(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |dir| dir.above.as_deref())
    }
}

pub(super) struct Layout<'a> {
    objects: &'a dyn Objects,
    /// The new one first.
    trees: [&'a Tree; 2],
    generated: [Generated<'a>; 2],
    dirs: HashMap<BString, Rc<Dir>>,
}

impl<'a> Layout<'a> {
    pub fn new(objects: &'a dyn Objects, from: &'a Tree, to: &'a Tree) -> Self {
        let generated = [to, from].map(|tree| Generated::new(objects, tree));
        Self { objects, trees: [to, from], generated, dirs: HashMap::default() }
    }

    pub fn role(&mut self, Change { path, old, new, .. }: &Change) -> Result<Role> {
        let is_dir = new.as_ref().or(old.as_ref()).is_some_and(|entry| entry.dir().is_some());
        let dir = self.dir(if is_dir { path } else { path::split(path).0 })?;
        let rules = || {
            dir.and_above()
                .filter_map(|dir| Some((dir, dir.targets.as_ref()?, path::below(&dir.path, path)?)))
        };
        let is_made = |(dir, targets, inner): (&Dir, &Targets, &[u8])| {
            let has = |tree, at: &[u8]| {
                // What lies outside the tree may well be there.
                at.starts_with(b"/")
                    || at.starts_with(b".")
                    || !matches!(
                        dir::lookup(self.objects, tree, &path::join(&dir.path, at)),
                        Ok(None)
                    )
            };
            targets.make(inner, &|at| self.trees.into_iter().any(|tree| has(tree, at)))
        };
        let is_program = new.as_ref().is_some_and(|new| new.meta.mode & 0o111 != 0);
        let is_input = || !is_program && rules().any(|(_, targets, inner)| targets.need(inner));
        let extension =
            path::as_host(path).extension().and_then(|it| it.to_str()).unwrap_or_default();
        if let Some(role) = dir.role {
            return Ok(role);
        }
        // Were it to look old, its rule would make it afresh.
        let is_data = is_data(path::split(path).1);
        if !is_dir && !is_data && (COMPILED.contains(&extension) || rules().any(is_made)) {
            return Ok(Role::Output);
        }
        Ok(match self.generated[usize::from(new.is_none())].kind(path, is_dir)? {
            Some(Made::Installed) => Role::Apart,
            Some(Made::Unknown) if WRITTEN.contains(&extension) || is_input() => Role::Source,
            Some(Made::Output | Made::Unknown) => Role::Output,
            None => Role::Source,
        })
    }

    /// Whether a build tool that goes by mtimes rules `path`.
    pub fn is_built(&mut self, path: &[u8]) -> Result<bool> {
        Ok(self.dir(path::split(path).0)?.is_built)
    }

    /// Whether one does whose output is not plainly inside the tree.
    pub fn may_build_elsewhere(&mut self, path: &[u8]) -> Result<bool> {
        Ok(self.dir(path::split(path).0)?.may_build_elsewhere)
    }

    fn dir(&mut self, path: &[u8]) -> Result<Rc<Dir>> {
        if let Some(dir) = self.dirs.get(path.as_bstr()) {
            return Ok(Rc::clone(dir));
        }
        let (parent, name) = path::split(path);
        let above = (!path.is_empty()).then(|| self.dir(parent)).transpose()?;
        let role = above.as_ref().and_then(|above| above.role);
        let mut dir = Dir { path: path.into(), role, above, ..Dir::default() };
        if dir.role.is_none() {
            for (at, tree) in self.trees.into_iter().enumerate() {
                let id = match &dir.above {
                    Some(above) => dir::named(&above.sides[at], name).and_then(Entry::dir),
                    None => Some(tree.root),
                };
                dir.sides[at] = dir::load(self.objects, id)?;
            }
            self.inspect(&mut dir, name)?;
        }
        if let Some(above) = &dir.above {
            dir.is_built |= above.is_built;
            dir.may_build_elsewhere |= above.may_build_elsewhere;
        }
        Ok(Rc::clone(self.dirs.entry(path.into()).or_insert(Rc::new(dir))))
    }

    fn text(&self, entry: Option<&Entry>) -> Result<Option<Vec<u8>>> {
        let Some(content) = entry.and_then(Entry::content) else { return Ok(None) };
        let text = unless_lost(read::to_vec(self.objects, content, MAX_BUILD_FILE_BYTES), true)?;
        Ok(Some(text.flatten().unwrap_or_default()))
    }

    /// Whether cargo's settings in `dir` say where it builds.
    fn names_a_target_dir(&self, dir: &Dir) -> Result<bool> {
        for settings in dir.find(".cargo").filter_map(Entry::dir) {
            let files = dir::load(self.objects, settings)?;
            for name in ["config.toml", "config"] {
                let text = self.text(dir::named(&files, name.as_bytes()))?.unwrap_or_default();
                if text.contains_str("target-dir") || text.contains_str("build-dir") {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn inspect(&self, dir: &mut Dir, name: &[u8]) -> Result<()> {
        if matches!(name, b".git" | b"node_modules" | b"__pycache__") || dir.has("pyvenv.cfg") {
            dir.role = Some(Role::Apart);
            return Ok(());
        }
        if dir.has("CACHEDIR.TAG") || (dir.has("CMakeCache.txt") && !dir.has("CMakeLists.txt")) {
            dir.role = Some(Role::Output);
            return Ok(());
        }
        let makefile =
            MAKEFILES.iter().flat_map(|name| dir.find(name)).find(|it| it.content().is_some());
        dir.targets = self.text(makefile)?.map(|text| Targets::parse(&text));
        let (is_cargo, is_other) =
            (dir.has("Cargo.toml"), OUT_OF_TREE.iter().any(|it| dir.has(it)));
        let makes_here = |targets: &Targets| {
            targets.are_inside() && targets.tops().any(|top| dir.find(top).next().is_some())
        };
        dir.may_build_elsewhere = is_other
            || self.names_a_target_dir(dir)?
            || (is_cargo && !dir.and_above().any(|dir| dir.has("target")))
            || dir.targets.as_ref().is_some_and(|targets| !makes_here(targets));
        dir.is_built = is_cargo || is_other || dir.targets.is_some();
        Ok(())
    }
}
