//! Draws the headline figures as `docs/speed.svg`. Sections have processes of their own, so each leaves
//! its bars in a file.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The sections that the chart shows, in order.
const SECTIONS: [&str; 4] = ["cycles", "hot", "contended", "sale"];
const COLOURS: [&str; 3] = ["#c0392b", "#5d6d7e", "#ccd1d1"];
const LABELS: f64 = 150.0;
const LONGEST: f64 = 440.0;

/// Rates that are drawn to one scale.
#[derive(Serialize, Deserialize)]
pub struct Group {
    title: String,
    bars: Vec<(String, f64)>,
}

impl Group {
    pub fn new(title: String, ours: f64, peer: f64, limit: Option<(&str, f64)>) -> Self {
        let bars = [("redlock", ours), ("rslock 0.10", peer)].into_iter().chain(limit);
        Self { title, bars: bars.map(|(name, rate)| (name.into(), rate)).collect() }
    }
}

fn file(section: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("chart-{section}.json"))
}

pub fn save(section: &str, groups: &[Group]) {
    std::fs::write(file(section), serde_json::to_vec(groups).unwrap()).unwrap();
}

/// Draws what the sections last saved.
pub fn draw() {
    let read = |section| std::fs::read(file(section)).expect("a section of the chart has not run");
    let groups = SECTIONS.map(|section| serde_json::from_slice::<Vec<Group>>(&read(section)));
    let mut body = String::from(
        r#"<text x="12" y="24" font-weight="bold" font-size="15">Locks a second on five nodes; each group has its own scale</text>"#,
    );
    let mut y = 28;
    for Group { title, bars } in groups.into_iter().flat_map(Result::unwrap) {
        y += 28;
        write!(body, "\n<text x=\"12\" y=\"{y}\" font-weight=\"bold\">{title}</text>").unwrap();
        let most = bars.iter().map(|(_, rate)| *rate).fold(0.0, f64::max);
        for ((name, rate), colour) in bars.iter().zip(COLOURS) {
            y += 20;
            let (width, top) = (LONGEST * rate / most, y - 12);
            let end = LABELS + width + 6.0;
            write!(
                body,
                "\n<text x=\"12\" y=\"{y}\">{name}</text>\
                 <rect x=\"{LABELS}\" y=\"{top}\" width=\"{width:.0}\" height=\"15\" fill=\"{colour}\"/>\
                 <text x=\"{end:.0}\" y=\"{y}\">{rate:.0}</text>"
            )
            .unwrap();
        }
    }
    let svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"660\" height=\"{}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}\n</svg>\n",
        y + 16
    );
    std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/speed.svg"), svg).unwrap();
}
