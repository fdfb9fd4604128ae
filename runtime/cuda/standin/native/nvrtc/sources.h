// The kernel files and headers that the build compiled. `build/generate.rs` writes the table.
#pragma once

namespace standin {

struct Source {
    const char* name;  // Null in the entry that ends the table.
    const char* text;
};

extern const Source SOURCES[];

}  // namespace standin
