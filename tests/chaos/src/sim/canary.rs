//! Planted bugs, which show that the simulation would notice.
//!
//! Each file in `tests/canaries/` has a line that describes the bug, a line
//! `breaks <rule> [under <premise>] [with <fault>]...`, and edits. An edit replaces one expression of
//! Rust or Lua with another: `? <path>`, the old text on `-` lines and the new text on `+` lines. The
//! old text must occur exactly once; where it does not, a line that begins with a space gives what
//! comes before it. White space is ignored, so a patch outlives reformatting and changes nearby.
//!
//! All bugs share one build, which has both expressions and in which [`SWITCH`] picks the bug.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::{Kind, Premise};
use crate::check::Rule;

/// The environment variable that names the bug to show.
pub const SWITCH: &str = "PLANTED_BUG";

/// Sets up the simulated node's Lua. Scripts cannot read the environment, so this does it for them.
const SANDBOX: &str = "src/testing/node/sandbox.lua";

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
    before: String,
    old: String,
    new: String,
}

impl Edit {
    /// An expression that is the new one if [`SWITCH`] names `bug`, and otherwise the old one.
    fn either(&self, bug: &str) -> String {
        let Self { path, old, new, .. } = self;
        if path.extension().is_some_and(|ending| ending == "lua") {
            // The tables let either value be false.
            format!("({SWITCH} == {bug:?} and {{ {new} }} or {{ {old} }})[1]")
        } else {
            let is_chosen = format!("std::env::var({SWITCH:?}).is_ok_and(|bug| bug == {bug:?})");
            format!("(if {is_chosen} {{ {new} }} else {{ {old} }})")
        }
    }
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
                (Some(("?", path)), _) => {
                    edits.push(Edit { path: path.trim().into(), ..Edit::default() })
                }
                (Some((" ", before)), Some(edit)) => edit.before.push_str(before),
                (Some(("-", old)), Some(edit)) => edit.old.push_str(old),
                (Some(("+", new)), Some(edit)) => edit.new.extend([new, "\n"]),
                _ => return Err(format!("cannot read the line {line:?}")),
            }
        }
        Ok(Self { name: name.into(), breaks, premise, faults, edits })
    }
}

/// The text of each file that `canaries` change, by its path in the repository.
pub fn patched_files(canaries: &[Canary]) -> Result<BTreeMap<PathBuf, String>, String> {
    let sandbox = read(&repository().join(SANDBOX))?;
    let sandbox = format!("{SWITCH} = os.getenv({SWITCH:?}) or ''\n{sandbox}");
    let mut files = BTreeMap::from([(PathBuf::from(SANDBOX), sandbox)]);
    for Canary { name, edits, .. } in canaries {
        for edit @ Edit { path, before, old, .. } in edits {
            let text = files.remove(path).map_or_else(|| read(&repository().join(path)), Ok)?;
            let patched =
                replace_once(&text, before, old, &edit.either(name)).map_err(|times| {
                    let (path, old) = (path.display(), old.trim());
                    format!("the canary {name} no longer applies: {path} has `{old}` {times} times")
                })?;
            files.insert(path.clone(), patched);
        }
    }
    Ok(files)
}

fn read(path: &Path) -> Result<String, String> {
    fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()))
}

/// Replaces `old` where it follows `before`, ignoring white space. Fails with how often it does,
/// unless that is once.
fn replace_once(text: &str, before: &str, old: &str, new: &str) -> Result<String, usize> {
    let visible = |text: &str| -> (Vec<usize>, Vec<u8>) {
        text.bytes().enumerate().filter(|(_, byte)| !byte.is_ascii_whitespace()).unzip()
    };
    let ((positions, haystack), (_, before), (_, old)) =
        (visible(text), visible(before), visible(old));
    let is_at = |&at: &usize| haystack[..at].ends_with(&before) && haystack[at..].starts_with(&old);
    let found: Vec<_> = (0..haystack.len()).filter(is_at).collect();
    let [at] = found[..] else {
        return Err(found.len());
    };
    Ok([&text[..positions[at]], new, &text[positions[at + old.len() - 1] + 1..]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_outlives_reformatting() {
        let patched = replace_once("a; f(x,\n    y); b", "", " f(x, y)", "g()");
        assert_eq!(patched.as_deref(), Ok("a; g(); b"));
    }

    #[test]
    fn an_edit_is_refused_unless_its_text_occurs_exactly_once() {
        assert_eq!(replace_once("f(x)", "", "f(y)", ""), Err(0));
        assert_eq!(replace_once("f(x) f( x )", "", "f(x)", ""), Err(2));
    }

    #[test]
    fn what_comes_before_tells_two_places_apart() {
        let patched = replace_once("a = f(x); b = f(x);", " b =", " f(x)", "g()");
        assert_eq!(patched.as_deref(), Ok("a = f(x); b = g();"));
    }

    #[test]
    fn every_planted_bug_still_applies() {
        let canaries = Canary::all().unwrap();
        assert!(!canaries.is_empty());
        for canary in &canaries {
            assert!(!canary.edits.is_empty(), "{} changes nothing", canary.name);
        }
        patched_files(&canaries).unwrap();
    }
}
