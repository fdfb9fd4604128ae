// Modules and kernel launches.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cubin.h"
#include "device.h"

namespace standin {
namespace {

constexpr unsigned MAX_GRID[3] = {0x7fffffff, 65535, 65535}, MAX_BLOCK[3] = {1024, 1024, 64};
constexpr unsigned MAX_BLOCK_THREADS = 1024;

void require_limits(const Launch& launch) {
    const unsigned *grid = launch.grid, *block = launch.block;
    const char* name = launch.kernel->name;
    for (int axis = 0; axis < 3; ++axis) {
        REQUIRE(grid[axis] && grid[axis] <= MAX_GRID[axis], INVALID_VALUE, "%s has a grid of (%u, %u, %u)", name,
                grid[0], grid[1], grid[2]);
        REQUIRE(block[axis] && block[axis] <= MAX_BLOCK[axis], INVALID_VALUE, "%s has a block of (%u, %u, %u)", name,
                block[0], block[1], block[2]);
    }
    const unsigned threads = block[0] * block[1] * block[2];
    REQUIRE(threads <= MAX_BLOCK_THREADS && threads <= launch.kernel->max_threads, INVALID_VALUE,
            "%s has a block of %u threads, above its launch bounds of %u", name, threads, launch.kernel->max_threads);
}

void execute(Device& device, const Launch& launch) {
    const std::string name = launch.kernel->name;
    ++device.launches[name];
    if (device.sabotage.count("fault:" + name)) device.crash(ILLEGAL_ADDRESS, "");
    const Fault fault = run_grid(launch, {&device.memory, ++device.kernels_run, device.sabotage.count("mma") > 0,
                                          device.sabotage.count("shuffle") > 0});
    if (fault.kind != FaultKind::NONE) device.crash(static_cast<int>(fault.kind), fault.message);
}

}  // namespace

// Of all the processes that try, one removes the file.
void submit_fault_if_asked(Stream& stream) {
    static const char* const path = getenv("STANDIN_FAULT_FILE");
    if (!path || unlink(path) != 0) return;
    submit(stream, {"an injected fault", [](Device& device) { device.crash(ILLEGAL_ADDRESS, ""); }, {}});
}

extern "C" {

// An image that is damaged or for another GPU may come from a cache, so it is an error and no violation.
int cuModuleLoadData(Handle* module, const char* image) {
    return call(__func__, 0, [&](Device& device) {
        require_capture_modes_allow(device);
        REQUIRE(image, INVALID_VALUE, "the image is null");
        unsigned architecture;
        char file[256], end;
        const bool is_cubin = strncmp(image, STANDIN_CUBIN_MAGIC, strlen(STANDIN_CUBIN_MAGIC)) == 0 &&
                              sscanf(image, STANDIN_CUBIN_MAGIC "%u %255s%c", &architecture, file, &end) == 3;
        const Kernel* kernels = is_cubin ? kernels_of(file) : nullptr;
        if (!kernels) throw Failure{INVALID_IMAGE, ""};
        const unsigned capability = device.spec.capability;
        if (architecture / 10 != capability / 10 || architecture > capability) throw Failure{NO_BINARY_FOR_GPU, ""};
        device.context.modules[*module = device.new_handle()] = kernels;
    });
}

int cuModuleUnload(Handle module) {
    return call(__func__, module, [&](Device& device) {
        require_capture_modes_allow(device);
        lookup(device.context.modules, module, "module");
        for (const Stream* stream : device.context.all_streams()) {
            for (const auto& work : stream->queue) {
                REQUIRE(work->module != module, INVALID_VALUE, "queued work (%s) still uses it", work->name.c_str());
            }
        }
        device.context.modules.erase(module);
    });
}

int cuModuleGetFunction(Handle* function, Handle module, const char* name) {
    return call(__func__, module, [&](Device& device) {
        const Kernel* kernel = lookup(device.context.modules, module, "module");
        while (kernel->name && strcmp(kernel->name, name) != 0) ++kernel;
        if (!kernel->name) throw Failure{NOT_FOUND, ""};
        device.context.functions[*function = device.new_handle()] = {module, kernel};
    });
}

int cuLaunchKernel(Handle handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, Handle stream_handle, void** parameters, void** extra) {
    return call(__func__, handle, [&](Device& device) {
        Stream& stream = find_stream(device, stream_handle);
        const auto [module, kernel] = lookup(device.context.functions, handle, "function");
        REQUIRE(device.context.modules.count(module), INVALID_HANDLE, "the module of %s is unloaded", kernel->name);
        REQUIRE(!shared_bytes && !extra, NOT_SUPPORTED, "dynamic shared memory and `extra` are not emulated");
        Launch launch{kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, {}};
        require_limits(launch);
        std::vector<Span> uses;
        for (unsigned index = 0; index < kernel->parameter_count; ++index) {
            REQUIRE(parameters && parameters[index], INVALID_VALUE, "%s lacks parameter %u", kernel->name, index);
            memcpy(&launch.arguments[index], parameters[index], kernel->sizes[index]);
            if (kernel->is_pointer[index]) uses.push_back({launch.arguments[index], 1});
        }
        if (!stream.capture) {
            submit_fault_if_asked(stream);
            ++device.counters.kernel_launches;
        }
        const auto run = [launch](Device& device) { execute(device, launch); };
        submit(stream, {kernel->name, run, std::move(uses), module, true});
    });
}

}  // extern "C"

}  // namespace standin
