//! Tables and quantities for people to read.

use comfy_table::Table;
use comfy_table::presets::NOTHING;

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).add_rows(rows);
    if !header.is_empty() {
        table.set_header(header);
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..0.9995 => format!("{:.0} ms", seconds * 1e3),
        ..9.995 => format!("{seconds:.2} s"),
        _ => format!("{seconds:.1} s"),
    }
}

pub fn size(bytes: u64) -> String {
    match bytes {
        ..0x4000_0000 => bytesize::ByteSize(bytes).to_string(),
        _ => format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

/// Bytes per second.
pub fn speed(speed: f64) -> String {
    format!("{} GB/s", (speed / 1e9) as f32)
}
