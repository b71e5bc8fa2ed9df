//! Draws holders and faults against time, as SVG.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use crate::history::{History, HoldId, Mode, Target};

const WIDTH: f64 = 1100.0;
const LEFT: f64 = 100.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 60.0;
const ROW: f64 = 17.0;
const LANE_GAP: f64 = 7.0;
const CHARACTER: f64 = 5.6;
const CLIENTS: [&str; 6] = ["#0072b2", "#e69f00", "#009e73", "#6b4fbb", "#56b4e9", "#8c564b"];

struct Bar {
    span: Range<Duration>,
    style: String,
    label: String,
}

/// The holders of each resource and the faults during `window`, with `culprits` outlined in red.
pub fn draw(
    history: &History,
    window: Range<Duration>,
    title: &str,
    culprits: &[HoldId],
) -> String {
    let mut canvas = Canvas { window, body: String::new(), y: TOP };
    for (name, bars) in holders(history, culprits).chain(faults(history)) {
        canvas.lane(&name, bars);
    }
    let clients = history.holds.iter().map(|hold| hold.id.client).collect();
    let (axis, legend, height) = (canvas.axis(), legend(clients), canvas.y + 24.0);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='12' fill='#222'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='22' font-size='14' font-weight='bold'>{}</text>\n{legend}{axis}{}</svg>\n",
        escape(title),
        canvas.body,
    )
}

fn holders(history: &History, culprits: &[HoldId]) -> impl Iterator<Item = (String, Vec<Bar>)> {
    let resources = history.grants_by_resource().into_iter();
    resources.map(move |(resource, grants)| {
        let bars = grants.into_iter().map(|(hold, grant)| {
            let mut style = format!("fill='{}'", colour(hold.id.client));
            if hold.request.mode == Mode::Read {
                style += " fill-opacity='0.4'";
            }
            if culprits.contains(&hold.id) {
                style += " stroke='red' stroke-width='2.5'";
            }
            Bar { span: grant.from..grant.to, style, label: String::new() }
        });
        (resource.to_owned(), bars.collect())
    })
}

fn faults(history: &History) -> impl Iterator<Item = (String, Vec<Bar>)> {
    let mut lanes = BTreeMap::<_, Vec<_>>::new();
    for fault in &history.faults {
        let (lane, fill, label) = match fault.on {
            Target::Link { client, node } => {
                let label = format!("{} (client {client})", fault.kind);
                (Target::Node(node), "#e4e4e4", label)
            }
            whole => (whole, "#f6c7c0", fault.kind.clone()),
        };
        lanes.entry(lane).or_default().push(Bar {
            span: fault.from..fault.to,
            style: format!("fill='{fill}' stroke='#999' stroke-width='0.5'"),
            label,
        });
    }
    lanes.into_iter().map(|(on, bars)| (on.to_string(), bars))
}

fn legend(clients: BTreeSet<usize>) -> String {
    let mut legend = String::new();
    let mut x = LEFT;
    for client in clients {
        let (fill, text) = (colour(client), x + 16.0);
        legend += &format!(
            "<rect x='{x}' y='35' width='12' height='12' fill='{fill}'/>\
             <text x='{text}' y='45'>client {client}</text>\n"
        );
        x += 80.0;
    }
    let note = "pale: a reader · readers, permits and re-entries may overlap · pink, grey: faults";
    legend + &format!("<text x='{x}' y='45' fill='#666'>{note}</text>\n")
}

struct Canvas {
    window: Range<Duration>,
    body: String,
    y: f64,
}

impl Canvas {
    fn x(&self, at: Duration) -> f64 {
        let Range { start, end } = self.window;
        LEFT + (RIGHT - LEFT) * (at.clamp(start, end) - start).div_duration_f64(end - start)
    }

    /// Puts each bar in the first row where neither it nor its label covers another.
    fn lane(&mut self, name: &str, mut bars: Vec<Bar>) {
        bars.retain(|bar| bar.span.start < self.window.end && bar.span.end > self.window.start);
        if bars.is_empty() {
            return;
        }
        let mut rows: Vec<f64> = Vec::new();
        for Bar { span, style, label } in bars {
            let (from, to) = (self.x(span.start), self.x(span.end));
            let label_width = CHARACTER * label.len() as f64;
            let label_x = from.min(WIDTH - 4.0 - label_width);
            let free = rows.iter().position(|&taken| taken <= label_x);
            let row = free.unwrap_or(rows.len());
            rows.resize(rows.len().max(row + 1), 0.0);
            rows[row] = to.max(label_x + label_width);
            let (y, width, height) = (self.y + ROW * row as f64, (to - from).max(0.6), ROW - 3.0);
            self.body += &format!(
                "<rect x='{from:.1}' y='{y}' width='{width:.1}' height='{height}' {style}/>\n"
            );
            if !label.is_empty() {
                let (x, y, label) = (label_x + 2.0, y + 10.5, escape(&label));
                self.body += &format!("<text x='{x:.1}' y='{y}' font-size='10'>{label}</text>\n");
            }
        }
        let (name, baseline) = (escape(name), self.y + 11.0);
        self.y += ROW * rows.len() as f64 + LANE_GAP;
        let rule = self.y - 5.0;
        self.body += &format!(
            "<text x='10' y='{baseline}'>{name}</text>\
             <path d='M10 {rule}H{RIGHT}' stroke='#ddd'/>\n"
        );
    }

    /// Grid lines at round times, at most a dozen of them.
    fn axis(&self) -> String {
        let Range { start, end } = self.window;
        let (first, last) = (start.as_millis() as u64, end.as_millis() as u64);
        let mut steps = (0..).flat_map(|power| [1, 2, 5].map(|step| step * 10u64.pow(power)));
        let step = steps.find(|step| (last - first) / step < 12).unwrap_or(1);
        let ticks = (first.div_ceil(step)..=last / step).map(|n| Duration::from_millis(n * step));
        let (bottom, baseline) = (self.y, self.y + 14.0);
        let tick = |at: Duration| {
            let (x, seconds) = (self.x(at), at.as_millis() as f64 / 1000.0);
            format!(
                "<path d='M{x:.1} {TOP}V{bottom}' stroke='#eee'/>\
                 <text x='{x:.1}' y='{baseline}' text-anchor='middle'>{seconds} s</text>\n"
            )
        };
        ticks.map(tick).collect()
    }
}

fn colour(client: usize) -> &'static str {
    CLIENTS[client % CLIENTS.len()]
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
