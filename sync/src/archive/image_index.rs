//! Which image of an OCI index is meant.

use std::collections::BTreeMap;

use sbx_store::{Error, Result};
use serde::Deserialize;

use super::ArchiveError;
use super::image::{Blobs, Digest, Document, malformed};

const MAX_NESTING: usize = 8;
const MAX_ENTRIES: usize = 10_000;
const MAX_LISTED_NAMES: usize = 50;
const NAME_ANNOTATIONS: [&str; 2] =
    ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub(crate) const INDEX_TYPES: [&str; 2] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
];
pub(crate) const MANIFEST_TYPES: [&str; 2] = [
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    pub digest: String,
    pub media_type: Option<String>,
    pub size: Option<u64>,
    pub artifact_type: Option<String>,
    pub annotations: Option<BTreeMap<String, String>>,
    pub platform: Option<Platform>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// An index, which has `manifests`, or an image's manifest.
#[derive(Deserialize)]
pub(super) struct Listing {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

impl Platform {
    /// What is not stated is taken to fit.
    pub fn runs_here(&self) -> bool {
        let here = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        ["", "linux"].contains(&&*self.os) && ["", here].contains(&&*self.architecture)
    }

    /// Whether every processor of the architecture runs it, wherever a sandbox moves to.
    fn is_baseline(&self) -> bool {
        matches!(self.variant.as_deref(), None | Some("" | "v1" | "v8"))
    }

    pub fn name(&self) -> String {
        let variant = self.variant.iter().filter(|variant| !variant.is_empty());
        let parts = [&self.os, &self.architecture].into_iter().chain(variant);
        Vec::from_iter(parts.map(String::as_str)).join("/")
    }

    /// `linux/arm/v7` is also `linux/arm`, `arm/v7` and `arm`.
    fn is_called(&self, wanted: &str) -> bool {
        let wanted = format!("{wanted}/");
        let name = format!("{}/", self.name());
        name.starts_with(&wanted)
            || name.split_once('/').is_some_and(|it| it.1.starts_with(&wanted))
    }
}

/// An image's manifest, with what the indexes on the way to it say.
#[derive(Clone, Default)]
struct Candidate {
    digest: String,
    /// Outermost first. Candidates that share the first are one image, for several platforms.
    tags: Vec<String>,
    digests: Vec<String>,
    platform: Option<Platform>,
}

impl Candidate {
    fn image(&self) -> Option<&String> {
        self.tags.first().or(self.digests.first().filter(|_| self.platform.is_none()))
    }

    fn names(&self) -> impl Iterator<Item = String> {
        let platform = self.platform.as_ref().map(Platform::name);
        self.tags.iter().cloned().chain(platform).chain([self.digest.clone()])
    }
}

pub(super) fn is_called(name: &str, wanted: &str) -> bool {
    name == wanted || name.strip_suffix(":latest") == Some(wanted)
}

/// The error for a choice that fits no image, or more than one.
pub(super) fn which_image(wanted: Option<&str>, all: impl Iterator<Item = String>) -> Error {
    let mut names = Vec::new();
    for name in all {
        if names.len() < MAX_LISTED_NAMES && !names.contains(&name) {
            names.push(name);
        }
    }
    match names.is_empty() {
        true => malformed("it lists no image"),
        false => ArchiveError::WhichImage { wanted: wanted.map(str::to_owned), names }.into(),
    }
}

/// The digest of the manifest that `wanted`, a name, a digest or a platform, leads to. Of one
/// image's platforms it takes the first that runs here.
pub(super) fn choose(
    blobs: &dyn Blobs,
    entries: Vec<Descriptor>,
    wanted: Option<&str>,
) -> Result<Digest> {
    let mut search = Search { blobs, found: Vec::new(), entries: 0 };
    search.add(entries, &Candidate::default())?;
    let all = &search.found;
    let those = |fits: &dyn Fn(&Candidate) -> bool| {
        Some(Vec::from_iter(all.iter().filter(|it| fits(it)))).filter(|found| !found.is_empty())
    };
    let refusal = |unmet| which_image(unmet, all.iter().flat_map(Candidate::names));
    let mut left = match wanted {
        None => Vec::from_iter(all),
        Some(wanted) => {
            those(&|it| it.tags.iter().chain(&it.digests).any(|name| is_called(name, wanted)))
                .or_else(|| {
                    those(&|it| it.platform.as_ref().is_some_and(|it| it.is_called(wanted)))
                })
                .ok_or_else(|| refusal(Some(wanted)))?
        }
    };
    let runs_here = |it: &&Candidate| it.platform.as_ref().is_none_or(Platform::runs_here);
    if left.iter().any(runs_here) {
        left.retain(runs_here);
    }
    left.sort_by_key(|it| !it.platform.as_ref().is_none_or(Platform::is_baseline));
    let mut firsts = BTreeMap::new();
    for candidate in left {
        let foreign = candidate.platform.as_ref().filter(|platform| !platform.runs_here());
        let foreign = foreign.map(|platform| (&platform.os, &platform.architecture));
        firsts.entry((candidate.image(), foreign)).or_insert(&candidate.digest);
    }
    match firsts.pop_first() {
        Some((_, digest)) if firsts.values().all(|other| *other == digest) => digest.parse(),
        _ => Err(refusal(None)),
    }
}

struct Search<'a> {
    blobs: &'a dyn Blobs,
    found: Vec<Candidate>,
    entries: usize,
}

impl Search<'_> {
    /// Passes over signatures, attestations and entries of unknown types, as the specification asks.
    fn add(&mut self, entries: Vec<Descriptor>, outer: &Candidate) -> Result<()> {
        self.entries += entries.len();
        if self.entries > MAX_ENTRIES {
            return Err(Error::limit("the number of entries in an image's indexes", MAX_ENTRIES));
        }
        if outer.digests.len() == MAX_NESTING {
            return Err(Error::limit("the nesting of an image's indexes", MAX_NESTING));
        }
        for entry in entries {
            let is_one_of =
                |types: &[&str]| entry.media_type.as_deref().map(|it| types.contains(&it));
            let (is_index, is_manifest) = (is_one_of(&INDEX_TYPES), is_one_of(&MANIFEST_TYPES));
            if (is_index, is_manifest) == (Some(false), Some(false))
                || entry.artifact_type.is_some_and(|kind| !is_image_config(&kind))
                || entry.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
            {
                continue;
            }
            let mut candidate = Candidate { digest: entry.digest.clone(), ..outer.clone() };
            let mut annotations = entry.annotations.unwrap_or_default();
            candidate
                .tags
                .extend(NAME_ANNOTATIONS.iter().filter_map(|key| annotations.remove(*key)));
            candidate.digests.push(entry.digest);
            candidate.platform = entry.platform.or(candidate.platform);
            let inner = match is_manifest {
                Some(true) => None,
                _ => {
                    let digest: Digest = candidate.digest.parse()?;
                    digest.json::<Listing>(self.blobs, Document::Manifest)?.manifests
                }
            };
            match inner {
                Some(entries) => self.add(entries, &candidate)?,
                None => self.found.push(candidate),
            }
        }
        Ok(())
    }
}

pub(super) fn is_image_config(media_type: &str) -> bool {
    matches!(
        media_type,
        "application/vnd.oci.image.config.v1+json"
            | "application/vnd.docker.container.image.v1+json"
            | "application/octet-stream"
            | ""
    )
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::io::Read;

    use serde_json::{Value, json};

    use super::*;
    use crate::archive::image::Layer;

    /// Holds one nested index.
    struct Nested(String);

    impl Blobs for Nested {
        fn document(&self, _: &Digest, _: Document) -> Result<Vec<u8>> {
            Ok(self.0.clone().into_bytes())
        }

        fn layer(&self, _: &Layer) -> Result<Box<dyn Read + Send + '_>> {
            unreachable!()
        }
    }

    fn digest(number: u8) -> String {
        Digest::of(&[number]).to_string()
    }

    /// `[OS/ARCHITECTURE[/VARIANT]][=NAME]`
    fn entry(number: u8, said: &str) -> Value {
        let mut entry = json!({"mediaType": MANIFEST_TYPES[0], "digest": digest(number)});
        let (platform, name) = said.split_once('=').unwrap_or((said, ""));
        for (key, part) in
            ["os", "architecture", "variant"].iter().zip(platform.split_terminator('/'))
        {
            entry["platform"][key] = part.into();
        }
        if !name.is_empty() {
            entry["annotations"][NAME_ANNOTATIONS[0]] = name.into();
        }
        entry
    }

    /// What is chosen from `entries`, at the top and nested under a name.
    fn chosen(entries: Vec<Value>, wanted: Option<&str>) -> [Result<String>; 2] {
        let nested = Nested(json!({"manifests": entries}).to_string());
        let mut outer = entry(0, "=outer");
        outer["mediaType"] = INDEX_TYPES[0].into();
        outer["digest"] = Digest::of(nested.0.as_bytes()).to_string().into();
        [entries, vec![outer]].map(|entries| {
            let entries = serde_json::from_value(entries.into()).unwrap();
            choose(&nested, entries, wanted).map(|digest| digest.to_string())
        })
    }

    #[test]
    fn names_digests_and_platforms_choose_at_any_depth() {
        let said = [
            "linux/arm/v7=small",
            "linux/amd64/v3",
            "linux/amd64",
            "linux/amd64",
            "unknown/unknown",
        ];
        let mut entries = Vec::from_iter((0..).zip(said).map(|(number, said)| entry(number, said)));
        entries.insert(0, json!({"mediaType": "application/x-new", "digest": "other:1"}));
        for (wanted, expected) in [
            (None, 2),
            (Some("small"), 0),
            (Some("arm"), 0),
            (Some("linux/amd64"), 2),
            (Some("linux/amd64/v3"), 1),
            (Some(&digest(1)), 1),
            (Some(&digest(3)), 3),
        ] {
            for found in chosen(entries.clone(), wanted) {
                assert_eq!(found.unwrap(), digest(expected), "{wanted:?}");
            }
        }
    }

    #[test]
    fn every_name_that_a_refusal_lists_can_be_chosen() {
        for said in
            [["=a", "=b"], ["", ""], ["linux/arm64", "linux/s390x"], ["linux/amd64=a", "=b"]]
        {
            let entries = vec![entry(0, said[0]), entry(1, said[1])];
            let [refusal, _] = chosen(entries.clone(), None);
            let refusal = refusal.unwrap_err();
            let Some(ArchiveError::WhichImage { names, .. }) = refusal.fault() else { panic!() };
            assert!(names.contains(&digest(1)));
            for name in names {
                assert!(chosen(entries.clone(), Some(name)).iter().all(Result::is_ok), "{name}");
            }
        }
    }
}
