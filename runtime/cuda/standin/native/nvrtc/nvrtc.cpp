// NVRTC. The kernels were compiled with the stand-in, so this checks that a program is the same text, and gives a cubin
// that only names it.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <set>
#include <string>

#include "../driver/cubin.h"
#include "sources.h"

namespace standin {
namespace {

enum Status { SUCCESS = 0, INVALID_INPUT = 3, INVALID_PROGRAM = 4, INVALID_OPTION = 5, COMPILATION = 6 };

constexpr int ARCHITECTURES[] = {50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120};
// The first with BF16 and `cp.async`.
constexpr int MIN_PTX_ARCHITECTURE = 80;
// Those that leave the meaning of the source alone.
const std::set<std::string> HARMLESS_OPTIONS = {
    "--std=c++17", "-std=c++17", "--generate-line-info", "-lineinfo", "--fmad=true", "--fmad=false", "--minimal",
    "-minimal", "--extra-device-vectorization"};

struct Program {
    std::string name, text;
    std::map<std::string, std::string> headers;
    std::string log, cubin;
};

struct Refusal {
    Status status;
    std::string log;
};

int architecture_in(int count, const char* const* options) {
    int architecture = 0;
    for (int index = 0; index < count; ++index) {
        const char* option = options[index];
        char rest;
        const bool names_one = sscanf(option, "--gpu-architecture=sm_%d%c", &architecture, &rest) == 1 ||
                               sscanf(option, "-arch=sm_%d%c", &architecture, &rest) == 1;
        if (!names_one && !HARMLESS_OPTIONS.count(option)) {
            throw Refusal{INVALID_OPTION, std::string("the stand-in does not know the option ") + option};
        }
    }
    if (!std::count(std::begin(ARCHITECTURES), std::end(ARCHITECTURES), architecture)) {
        throw Refusal{INVALID_OPTION, "--gpu-architecture must name a supported sm_NN"};
    }
    return architecture;
}

// Checks a file and all that it includes.
void compare(const Program& program, const std::string& name, const std::string& text, std::set<std::string>& seen) {
    if (!seen.insert(name).second) return;
    const Source* source = SOURCES;
    while (source->name && source->name != name) ++source;
    if (!source->name || source->text != text) {
        throw Refusal{COMPILATION, name + " is not the file that the stand-in was built with"};
    }
    const std::string lines = "\n" + text, directive = "\n#include \"";
    for (size_t at = lines.find(directive); at != std::string::npos; at = lines.find(directive, at)) {
        at += directive.size();
        const std::string header = lines.substr(at, lines.find('"', at) - at);
        if (!program.headers.count(header)) throw Refusal{COMPILATION, name + " includes the missing " + header};
        compare(program, header, program.headers.at(header), seen);
    }
}

int size_of(const Program* program, std::string Program::*part, size_t* size) {
    if (!program) return INVALID_PROGRAM;
    if (!size) return INVALID_INPUT;
    *size = (program->*part).size() + 1;
    return SUCCESS;
}

int copy_of(const Program* program, std::string Program::*part, char* bytes) {
    if (!program) return INVALID_PROGRAM;
    if (!bytes) return INVALID_INPUT;
    memcpy(bytes, (program->*part).c_str(), (program->*part).size() + 1);
    return SUCCESS;
}

}  // namespace

extern "C" int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 8, SUCCESS; }

extern "C" const char* nvrtcGetErrorString(int status) {
    switch (status) {
        case SUCCESS: return "NVRTC_SUCCESS";
        case INVALID_INPUT: return "NVRTC_ERROR_INVALID_INPUT";
        case INVALID_PROGRAM: return "NVRTC_ERROR_INVALID_PROGRAM";
        case INVALID_OPTION: return "NVRTC_ERROR_INVALID_OPTION";
        case COMPILATION: return "NVRTC_ERROR_COMPILATION";
        default: return "NVRTC_ERROR unknown";
    }
}

extern "C" int nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(ARCHITECTURES), SUCCESS; }

extern "C" int nvrtcGetSupportedArchs(int* all) { return memcpy(all, ARCHITECTURES, sizeof ARCHITECTURES), SUCCESS; }

extern "C" int nvrtcCreateProgram(void** out, const char* text, const char* name, int header_count,
                              const char* const* header_texts, const char* const* header_names) {
    if (!out || !text || header_count < 0 || (header_count && (!header_texts || !header_names))) return INVALID_INPUT;
    auto* program = new Program{name ? name : "default_program", text, {}, {}, {}};
    for (int index = 0; index < header_count; ++index) program->headers[header_names[index]] = header_texts[index];
    *out = program;
    return SUCCESS;
}

extern "C" int nvrtcCompileProgram(void* handle, int option_count, const char* const* options) {
    auto* program = static_cast<Program*>(handle);
    if (!program) return INVALID_PROGRAM;
    try {
        const int architecture = architecture_in(option_count, options);
        std::set<std::string> files;
        compare(*program, program->name, program->text, files);
        if (architecture < MIN_PTX_ARCHITECTURE && files.count("ptx.cuh")) {
            throw Refusal{COMPILATION, "the instructions of ptx.cuh need sm_80 or later"};
        }
        program->cubin = STANDIN_CUBIN_MAGIC + std::to_string(architecture) + " " + program->name + "\n";
    } catch (const Refusal& refusal) {
        program->log = refusal.log;
        return refusal.status;
    }
    fprintf(stderr, "stand-in: compiled %s\n", program->name.c_str());
    return SUCCESS;
}

extern "C" int nvrtcGetProgramLogSize(void* program, size_t* size) {
    return size_of(static_cast<Program*>(program), &Program::log, size);
}

extern "C" int nvrtcGetProgramLog(void* program, char* log) {
    return copy_of(static_cast<Program*>(program), &Program::log, log);
}

extern "C" int nvrtcGetCUBINSize(void* program, size_t* size) {
    return size_of(static_cast<Program*>(program), &Program::cubin, size);
}

extern "C" int nvrtcGetCUBIN(void* program, char* cubin) {
    return copy_of(static_cast<Program*>(program), &Program::cubin, cubin);
}

extern "C" int nvrtcDestroyProgram(void** program) {
    if (!program || !*program) return INVALID_PROGRAM;
    delete static_cast<Program*>(*program);
    *program = nullptr;
    return SUCCESS;
}

}  // namespace standin
