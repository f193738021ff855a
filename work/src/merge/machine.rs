//! A VM's memory, device state, disks and record, which only ever move together.

use bstr::BString;
use sbx_store::content::{dir, path};
use sbx_store::objects::{Body, Content, DISKS, MEMORY, Tree, VMSTATE};
use sbx_store::storage::Objects;
use sbx_store::{Error, Result};

use super::graft::Grafter;
use super::tree::Merger;
use super::{Conflict, ConflictKind, Resolution, Three, Version, agreed, try_each};
use crate::capture::Captured;

pub(super) const PARTS: [&str; 3] = [MEMORY, VMSTATE, DISKS];

/// What tells one instant of a machine from another: its parts, with `disks` opened.
#[derive(PartialEq)]
pub(super) struct Machine(Vec<(BString, Body)>);

impl Machine {
    pub fn of(objects: &dyn Objects, tree: &Tree) -> Result<Self> {
        let mut parts = Vec::new();
        for name in PARTS.map(str::as_bytes) {
            let Some(part) = dir::find(objects, tree.root, name)? else { continue };
            match part.dir().filter(|_| name == DISKS.as_bytes()) {
                Some(disks) => {
                    let disks = dir::load(objects, disks)?.into_iter();
                    parts.extend(disks.map(|disk| (path::join(name, &disk.name), disk.body)));
                }
                None => parts.push((part.name, part.body)),
            }
        }
        Ok(Self(parts))
    }

    /// Ordinary files that happen to have these names are not images, so they are no machine.
    pub fn exists(&self) -> bool {
        self.0.iter().any(|(_, body)| matches!(body, Body::File(Content::Image(_))))
    }
}

pub(super) fn is_part(path: &[u8]) -> bool {
    PARTS.iter().any(|part| path::below(part.as_bytes(), path).is_some())
}

impl Merger<'_> {
    /// Gives all three trees the machine of one side, and returns that side's record.
    pub(super) fn machine(
        &mut self,
        sides: Three<&Captured>,
        trees: &mut Three<Tree>,
    ) -> Result<Option<String>> {
        let machines =
            try_each(sides, |side| Ok((Machine::of(self.writer, &side.tree)?, &side.machine)))?;
        if !machines.iter().any(|(machine, record)| machine.exists() || record.is_some()) {
            return Ok(None);
        }
        let winner = match agreed(machines.each_ref()) {
            Some(machine) => sides[if *machine == machines[1] { 1 } else { 2 }],
            None => self.pick_machine(sides, machines.each_ref().map(|(machine, _)| machine))?,
        };
        for tree in trees {
            let mut grafter = Grafter::new(self.writer, tree)?;
            PARTS.iter().try_for_each(|part| grafter.copy(part.as_bytes(), &winner.tree))?;
            *tree = grafter.finish()?;
        }
        Ok(winner.machine.clone())
    }

    fn pick_machine<'s>(
        &mut self,
        sides: Three<&'s Captured>,
        machines: Three<&Machine>,
    ) -> Result<&'s Captured> {
        let versions = try_each(sides, |side| {
            let mut parts =
                PARTS.iter().map(|part| dir::find(self.writer, side.tree.root, part.as_bytes()));
            let first = parts.find_map(Result::transpose).transpose()?;
            Ok(first.map(|entry| Version { path: entry.name.clone(), entry }))
        })?;
        let conflict = Conflict::new(MEMORY.as_bytes(), ConflictKind::Machine, versions);
        let parts =
            machines.iter().flat_map(|machine| machine.0.iter().map(|(path, _)| path.clone()));
        let resolution = self.choose(&Vec::from_iter([MEMORY.into()].into_iter().chain(parts)));
        self.record(conflict, resolution.is_some());
        match resolution {
            None => Ok(sides[1]),
            Some(Resolution::Base) => Ok(sides[0]),
            Some(Resolution::Side(side)) => Ok(sides[side as usize]),
            Some(_) => {
                Err(Error::invalid("resolution", MEMORY, "a machine comes whole from one side"))
            }
        }
    }
}
