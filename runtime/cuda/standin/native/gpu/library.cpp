#include "library.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "gpu.h"

namespace standin {
namespace {

constexpr char ANCHOR[] = "standin_shared_anchor";

[[noreturn]] void give_up(const char* why) {
    fprintf(stderr, "stand-in: cannot load its kernels: %s\n", why);
    abort();
}

std::vector<char> read_file(const std::string& path) {
    FILE* file = fopen(path.c_str(), "rbe");
    if (!file || fseek(file, 0, SEEK_END)) give_up(path.c_str());
    std::vector<char> bytes(ftell(file));
    rewind(file);
    if (fread(bytes.data(), 1, bytes.size(), file) != bytes.size()) give_up(path.c_str());
    fclose(file);
    return bytes;
}

// The variable's own name, without the function's.
std::string short_name(const char* symbol) {
    char* demangled = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
    const std::string name = demangled ? demangled : symbol;
    free(demangled);
    return name.substr(name.rfind(':') + 1);
}

void read_symbols(KernelLibrary& library) {
    const std::vector<char> file = read_file(library.path);
    const auto* header = reinterpret_cast<const Elf64_Ehdr*>(file.data());
    const auto* sections = reinterpret_cast<const Elf64_Shdr*>(&file[header->e_shoff]);
    for (const Elf64_Shdr* section = sections; section < sections + header->e_shnum; ++section) {
        if ((section->sh_flags & (SHF_ALLOC | SHF_TLS)) == SHF_ALLOC) {
            library.image_size = std::max<size_t>(library.image_size, section->sh_addr + section->sh_size);
        }
        if (section->sh_type != SHT_SYMTAB) continue;
        const auto* symbols = reinterpret_cast<const Elf64_Sym*>(&file[section->sh_offset]);
        for (const Elf64_Sym* symbol = symbols; symbol < symbols + section->sh_size / sizeof *symbol; ++symbol) {
            if (ELF64_ST_TYPE(symbol->st_info) != STT_TLS || symbol->st_size == 0) continue;
            const char* name = &file[sections[section->sh_link].sh_offset + symbol->st_name];
            if (strcmp(name, ANCHOR) == 0) {
                library.anchor_offset = symbol->st_value;
                continue;
            }
            if (symbol->st_value % SHARED_SPACING) give_up("a shared array is not aligned to its slot");
            const size_t slot = symbol->st_value / SHARED_SPACING;
            library.arrays.resize(std::max(library.arrays.size(), slot + 1));
            library.arrays[slot] = {short_name(name), symbol->st_size};
        }
    }
}

KernelLibrary* load() {
    auto* library = new KernelLibrary;
    library->handle = dlopen("libstandin_kernels.so", RTLD_NOW | RTLD_LOCAL);
    link_map* map;
    if (!library->handle || dlinfo(library->handle, RTLD_DI_LINKMAP, &map)) give_up(dlerror());
    library->path = map->l_name;
    library->image = map->l_addr;
    read_symbols(*library);
    return library;
}

}  // namespace

const KernelLibrary& KernelLibrary::get() {
    // Never destroyed: other threads may still run kernels while the process exits.
    static const KernelLibrary* library = load();
    return *library;
}

uintptr_t KernelLibrary::shared_base() const {
    return reinterpret_cast<uintptr_t>(dlsym(handle, ANCHOR)) - anchor_offset;
}

const Kernel* kernels_of(const std::string& file) {
    const std::string table = "standin_kernels_of_" + file.substr(0, file.rfind('.'));
    return static_cast<const Kernel*>(dlsym(KernelLibrary::get().handle, table.c_str()));
}

}  // namespace standin
