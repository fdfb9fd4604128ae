//! Writes the C++ that ties the kernel files to the stand-in.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

const DECLARATION: &str = "extern \"C\" __global__ void";
const EXPORT: &str = "extern \"C\" __attribute__((visibility(\"default\")))";

/// A translation unit that includes a kernel file as it is, and exports a table of its kernels.
pub fn wrapper(out: &Path, file: &Path) -> PathBuf {
    let stem = file.file_stem().unwrap().to_str().unwrap();
    let text = format!("\n{}", fs::read_to_string(file).unwrap());
    // The namespace keeps the files apart, as NVRTC's separate programs do.
    let mut code = format!("#include \"gpu/ptx.h\"\n#include \"gpu/describe.h\"\nnamespace {stem}_cu {{\n");
    writeln!(code, "#include {file:?}\n{EXPORT} constexpr standin::Kernel standin_kernels_of_{stem}[] = {{").unwrap();
    for rest in text.split(&format!("\n{DECLARATION}")).skip(1) {
        let (name, bounds) = parse_declaration(rest).unwrap_or_else(|| panic!("cannot read a kernel of {file:?}"));
        let bounds = bounds.map(|bounds| format!(", {bounds}")).unwrap_or_default();
        writeln!(code, "    standin::describe<{name}>({name}, \"{name}\"{bounds}),").unwrap();
    }
    code.push_str("    {},\n};\n}\n");
    write(out, &format!("{stem}_cu.cpp"), &code)
}

/// The name and the arguments of `__launch_bounds__`, from what follows `DECLARATION`.
fn parse_declaration(text: &str) -> Option<(&str, Option<&str>)> {
    let (bounds, rest) = match text.trim_start().strip_prefix("__launch_bounds__(") {
        Some(inside) => {
            let mut depth = 1;
            let end = inside.find(|letter| {
                depth += i32::from(letter == '(') - i32::from(letter == ')');
                depth == 0
            })?;
            (Some(&inside[..end]), &inside[end + 1..])
        }
        None => (None, text),
    };
    Some((rest.split_once('(')?.0.trim(), bounds))
}

/// A thread-local variable that `dlsym` can find, from which the emulator locates the shared arrays.
pub fn anchor(out: &Path) -> PathBuf {
    let code = "#include \"gpu/abi.h\"\nalignas(standin::SHARED_SPACING) __thread char standin_shared_anchor;\n";
    write(out, "anchor.cpp", code)
}

/// The text of every file, for NVRTC to compare programs with.
pub fn source_table<'a>(out: &Path, files: impl Iterator<Item = &'a PathBuf>) -> PathBuf {
    let mut code = String::from("#include \"nvrtc/sources.h\"\nconst standin::Source standin::SOURCES[] = {\n");
    for file in files {
        let (name, text) = (file.file_name().unwrap(), fs::read_to_string(file).unwrap());
        writeln!(code, "    {{{name:?}, R\"standin({text})standin\"}},").unwrap();
    }
    code.push_str("    {},\n};\n");
    write(out, "sources.cpp", &code)
}

fn write(out: &Path, name: &str, code: &str) -> PathBuf {
    let path = out.join(name);
    fs::write(&path, code).unwrap();
    path
}
