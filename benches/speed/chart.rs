//! Draws the headline figures as `docs/speed.svg`.

use std::fmt::Write;

const SERIES: [(&str, &str); 3] =
    [("redlock", "#c0392b"), ("rslock 0.10", "#5d6d7e"), ("raw sockets, no lock", "#ccd1d1")];
const LABELS: f64 = 150.0;
const LONGEST: f64 = 440.0;

/// The rate of each series at one number of tasks.
pub struct Group {
    pub tasks: usize,
    pub rates: [f64; 3],
}

pub fn draw(groups: &[Group]) {
    let most = groups.iter().flat_map(|group| group.rates).fold(0.0, f64::max);
    let mut body = String::from(
        r#"<text x="12" y="24" font-weight="bold" font-size="15">Lock and release, cycles a second, on five nodes</text>"#,
    );
    let mut y = 28;
    for Group { tasks, rates } in groups {
        y += 28;
        let plural = if *tasks == 1 { "" } else { "s" };
        write!(body, "\n<text x=\"12\" y=\"{y}\" font-weight=\"bold\">{tasks} task{plural}</text>")
            .unwrap();
        for ((name, colour), rate) in SERIES.iter().zip(rates) {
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
