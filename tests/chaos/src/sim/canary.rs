//! Planted bugs, which show that the simulation would notice.
//!
//! Each file in `tests/canaries/` has a line that describes the bug, a line
//! `breaks <rule> [under <premise>] [with <fault>]...`, and edits: `@ <path>`, the old text on `-`
//! lines and the new text on `+` lines. The old text must
//! occur exactly once. It has no context and white space in it is ignored, so a patch outlives
//! reformatting and changes nearby.
//!
//! An edit that begins with `? <path>` replaces one Rust expression with another. Bugs that have only
//! such edits share one build, in which [`SWITCH`] picks the bug.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::{Kind, Premise};
use crate::check::Rule;

/// The environment variable that names the bug to show, in a build that has several.
pub const SWITCH: &str = "PLANTED_BUG";

/// One planted bug.
#[derive(Debug, Clone)]
pub struct Canary {
    /// The name of its file, less `.patch`.
    pub name: String,
    /// The rule that must catch it.
    pub breaks: Rule,
    /// The kind of run in which it must.
    pub premise: Premise,
    /// The kinds of fault that it needs, by their names on the command line.
    pub faults: Vec<String>,
    edits: Vec<Edit>,
}

#[derive(Debug, Clone, Default)]
struct Edit {
    path: PathBuf,
    old: String,
    new: String,
    is_expression: bool,
}

/// The root of the repository that this was built from.
pub fn repository() -> &'static Path {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    root.expect("this crate is two levels down")
}

impl Canary {
    /// Every planted bug, by name.
    pub fn all() -> Result<Vec<Self>, String> {
        let files = fs::read_dir(repository().join("tests/canaries"));
        let mut canaries = Vec::new();
        for file in files.map_err(|error| error.to_string())? {
            let path = file.map_err(|error| error.to_string())?.path();
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            let canary = Self::parse(&name, &read(&path)?);
            canaries.push(canary.map_err(|error| format!("{}: {error}", path.display()))?);
        }
        canaries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(canaries)
    }

    fn parse(name: &str, text: &str) -> Result<Self, String> {
        let mut lines = text.lines().skip(1);
        let rule = lines.next().and_then(|line| line.strip_prefix("breaks "));
        let rule = rule.ok_or("the second line must be `breaks <rule>`")?;
        let mut parts = rule.split(" with ");
        let (rule, faults) =
            (parts.next().unwrap_or_default(), Vec::from_iter(parts.map(String::from)));
        faults.iter().try_for_each(|fault| Kind::from_str(fault, false).map(drop))?;
        let (rule, premise) = rule.split_once(" under ").unwrap_or((rule, "kept"));
        let (breaks, premise) = (Rule::from_str(rule, false)?, Premise::from_str(premise, false)?);
        let mut edits: Vec<Edit> = Vec::new();
        for line in lines.filter(|line| !line.is_empty()) {
            match (line.split_at_checked(1), edits.last_mut()) {
                (Some((sign @ ("@" | "?"), path)), _) => edits.push(Edit {
                    path: path.trim().into(),
                    is_expression: sign == "?",
                    ..Edit::default()
                }),
                (Some(("-", old)), Some(edit)) => edit.old.push_str(old),
                (Some(("+", new)), Some(edit)) => edit.new.extend([new, "\n"]),
                _ => return Err(format!("cannot read the line {line:?}")),
            }
        }
        Ok(Self { name: name.into(), breaks, premise, faults, edits })
    }

    /// Whether it can be in one build with others.
    fn is_switched(&self) -> bool {
        self.edits.iter().all(|edit| edit.is_expression)
    }
}

/// The text of each file that `canaries` change, by its path in the repository.
pub fn patched_files(canaries: &[Canary]) -> Result<BTreeMap<PathBuf, String>, String> {
    let mut files = BTreeMap::new();
    for Canary { name, edits, .. } in canaries {
        for Edit { path, old, new, is_expression } in edits {
            let is_chosen = format!("std::env::var({SWITCH:?}).is_ok_and(|bug| bug == {name:?})");
            let either = format!("(if {is_chosen} {{ {new} }} else {{ {old} }})");
            let text = files.remove(path).map_or_else(|| read(&repository().join(path)), Ok)?;
            let new = if *is_expression { &either } else { new };
            let patched = replace_once(&text, old, new).map_err(|times| {
                let (path, old) = (path.display(), old.trim());
                format!("the canary {name} no longer applies: {path} has `{old}` {times} times")
            })?;
            files.insert(path.clone(), patched);
        }
    }
    Ok(files)
}

/// Puts `canaries` into groups, each of which takes one build.
pub fn builds(canaries: Vec<Canary>) -> Vec<Vec<Canary>> {
    let (shared, others): (Vec<_>, Vec<_>) = canaries.into_iter().partition(Canary::is_switched);
    let builds = [shared].into_iter().chain(others.into_iter().map(|canary| vec![canary]));
    builds.filter(|build| !build.is_empty()).collect()
}

fn read(path: &Path) -> Result<String, String> {
    fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()))
}

/// Replaces `old`, ignoring white space. Fails with how often it occurs, unless that is once.
fn replace_once(text: &str, old: &str, new: &str) -> Result<String, usize> {
    let visible = |text: &str| -> (Vec<usize>, Vec<u8>) {
        text.bytes().enumerate().filter(|(_, byte)| !byte.is_ascii_whitespace()).unzip()
    };
    let ((positions, haystack), (_, needle)) = (visible(text), visible(old));
    let found: Vec<_> =
        (0..haystack.len()).filter(|&at| haystack[at..].starts_with(&needle)).collect();
    let [at] = found[..] else {
        return Err(found.len());
    };
    Ok([&text[..positions[at]], new, &text[positions[at + needle.len() - 1] + 1..]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_outlives_reformatting() {
        let patched = replace_once("a; f(x,\n    y); b", " f(x, y)", "g()");
        assert_eq!(patched.as_deref(), Ok("a; g(); b"));
    }

    #[test]
    fn an_edit_is_refused_unless_its_text_occurs_exactly_once() {
        assert_eq!(replace_once("f(x)", "f(y)", ""), Err(0));
        assert_eq!(replace_once("f(x) f( x )", "f(x)", ""), Err(2));
    }

    #[test]
    fn every_planted_bug_still_applies() {
        let canaries = Canary::all().unwrap();
        assert!(!canaries.is_empty());
        for canary in &canaries {
            assert!(!canary.edits.is_empty(), "{} changes nothing", canary.name);
        }
        for build in builds(canaries) {
            patched_files(&build).unwrap();
        }
    }
}
