// The shared library that holds the compiled kernels and nothing else. Its thread-local variables are therefore the
// `__shared__` arrays, and its symbol table says where each begins and ends.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace standin {

struct KernelLibrary {
    struct Array {
        std::string name;
        size_t size = 0;  // Zero where a slot holds no array.
    };

    static const KernelLibrary& get();

    // Where the calling host thread's copy of the arrays starts.
    uintptr_t shared_base() const;
    // Whether the address is in the library's image, where constant tables are.
    bool holds(uintptr_t address) const { return address - image < image_size; }

    void* handle;
    std::string path;
    uintptr_t image;
    size_t image_size = 0;
    size_t anchor_offset = 0;
    std::vector<Array> arrays;  // One for every `SHARED_SPACING` bytes.
};

}  // namespace standin
