//! Compiles the C++ half of the bridge against XGrammar's headers.

use std::env;

fn main() {
    let includes = env::var_os("DEP_ROUSE_XGRAMMAR_INCLUDE").expect("the upstream crate names its headers");
    cxx_build::bridge("src/bridge.rs")
        .files(["src/bridge.cc", "src/any_order.cc", "src/compiler.cc"])
        .define("XGRAMMAR_LOG_CUSTOMIZE", "1")
        .flags(["-include", "prelude.h"])
        .include("src")
        .includes(env::split_paths(&includes))
        .std("c++17")
        .opt_level(2)
        .warnings(false)
        .compile("rouse-xgrammar-bridge");
    for file in ["bridge.rs", "bridge.cc", "bridge.h", "any_order.cc", "any_order.h", "compiler.cc", "compiler.h"] {
        println!("cargo::rerun-if-changed=src/{file}");
    }
}
