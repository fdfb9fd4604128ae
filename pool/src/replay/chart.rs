//! The trade-off between device time and waiting, as an SVG.

const WIDTH: f64 = 820.0;
const HEIGHT: f64 = 480.0;
const LEFT: f64 = 80.0;
const RIGHT: f64 = WIDTH - 50.0;
const TOP: f64 = 70.0;
const BOTTOM: f64 = HEIGHT - 60.0;
/// The axis of waits is logarithmic. Anything shorter than this is drawn on its floor.
const FLOOR_SECONDS: f64 = 0.01;
/// These stay apart for readers who are colour-blind.
const COLOURS: [&str; 3] = ["#0072b2", "#d55e00", "#555555"];

pub struct Point {
    pub label: String,
    pub gpu_hours: f64,
    pub wait_seconds: f64,
}

fn text(x: f64, y: f64, attributes: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{content}</text>"#)
}

fn grid_line([x1, y1, x2, y2]: [f64; 4]) -> String {
    format!(r##"<line x1="{x1:.1}" y1="{y1:.1}" x2="{x2:.1}" y2="{y2:.1}" stroke="#ddd"/>"##)
}

/// Draws each named series as a line through its labelled points.
pub fn chart(title: &str, series: &[(&str, Vec<Point>)]) -> String {
    let points = || series.iter().flat_map(|(_, points)| points);
    let most_hours = points().map(|point| point.gpu_hours).fold(1e-3, f64::max);
    let power = 10f64.powf((most_hours / 8.0).log10().floor());
    let step =
        [1.0, 2.0, 5.0].into_iter().map(|it| it * power).find(|it| it * 8.0 >= most_hours).unwrap_or(10.0 * power);
    let steps = (most_hours / step).ceil();
    let decades = (points().map(|point| point.wait_seconds).fold(1.0, f64::max) / FLOOR_SECONDS).log10().ceil();
    let x = |hours: f64| LEFT + (RIGHT - LEFT) * hours / (steps * step);
    let y = |seconds: f64| BOTTOM - (BOTTOM - TOP) * (seconds / FLOOR_SECONDS).max(1.0).log10() / decades;

    let middle = r#"text-anchor="middle""#;
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        text(LEFT, 24.0, r#"font-size="16""#, title),
        text(LEFT.midpoint(RIGHT), HEIGHT - 16.0, middle, "GPU-hours"),
        text(-TOP.midpoint(BOTTOM), 18.0, r#"text-anchor="middle" transform="rotate(-90)""#, "p99 wait"),
    ];
    for hours in (0..=steps as u32).map(|index| f64::from(index) * step) {
        parts.push(grid_line([x(hours), TOP, x(hours), BOTTOM]));
        parts.push(text(x(hours), BOTTOM + 18.0, middle, &(hours as f32).to_string()));
    }
    for decade in 0..=decades as i32 {
        let seconds = FLOOR_SECONDS * 10f64.powi(decade);
        let label = format!("{}{} s", if decade == 0 { "≤ " } else { "" }, seconds as f32);
        parts.push(grid_line([LEFT, y(seconds), RIGHT, y(seconds)]));
        parts.push(text(LEFT - 8.0, y(seconds) + 4.0, r#"text-anchor="end""#, &label));
    }
    for (index, ((name, points), colour)) in series.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let fill = format!(r#"fill="{colour}""#);
        parts.push(text(LEFT + 250.0 * index as f64, 48.0, &fill, &format!("● {name}")));
        let places: Vec<(f64, f64)> = points.iter().map(|point| (x(point.gpu_hours), y(point.wait_seconds))).collect();
        let path: Vec<String> = places.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        parts
            .push(format!(r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2"/>"#, path.join(" ")));
        parts.extend(places.iter().map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" {fill}/>"#)));
        // Points that nearly coincide share one label.
        let labelled: Vec<_> = places.into_iter().zip(points).collect();
        for group in labelled.chunk_by(|(a, _), (b, _)| (a.0 - b.0).abs() < 28.0 && (a.1 - b.1).abs() < 12.0) {
            let ((x, y), labels) = (group[0].0, group.iter().map(|(_, point)| point.label.as_str()));
            parts.push(text(x + 5.0, y - 7.0, &fill, &labels.collect::<Vec<_>>().join(", ")));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}
