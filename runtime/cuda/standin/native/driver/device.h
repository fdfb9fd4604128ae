// One device with its primary context. A call holds the device's lock throughout, also while it runs queued work, and
// devices share nothing.
#pragma once

#include <pthread.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "../gpu/gpu.h"
#include "result.h"

namespace standin {

// Never a pointer and never reused, so that a stale one is recognised.
using Handle = uintptr_t;

// These two are mirrored in `src/lib.rs`.
struct Spec {
    uint64_t memory_bytes, granularity;
    uint32_t capability, multiprocessors;
};

struct Counters {
    uint64_t device_bytes, peak_device_bytes, pinned_bytes;
    uint64_t pinned_upload_bytes, pageable_upload_bytes, download_bytes;
    uint64_t kernel_launches, graph_launches, graphs_instantiated, live_graphs, idle_waits;
};

struct Span {
    uintptr_t start;
    size_t size;

    uintptr_t end() const { return start + size; }
    bool overlaps(Span other) const { return start < other.end() && other.start < end(); }
};

struct Device;

// A kernel, copy or matrix product.
struct Work {
    std::string name;
    std::function<void(Device&)> run;
    std::vector<Span> uses;  // Of a kernel, only the first byte behind each pointer is known.
    Handle module = 0;
    bool is_kernel = false;
};

using Graph = std::vector<std::shared_ptr<const Work>>;

enum class CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Capture {
    CaptureMode mode;
    pthread_t thread;
    Graph graph;
    bool is_invalidated = false;
};

struct Stream {
    std::deque<std::shared_ptr<const Work>> queue;
    uint64_t completed = 0;
    bool has_run_kernels = false;
    std::optional<Capture> capture;

    uint64_t submitted() const { return completed + queue.size(); }
};

struct Event {
    std::shared_ptr<Stream> stream;  // Null until it is recorded.
    uint64_t position = 0;
    bool is_captured = false;
};

struct Function {
    Handle module;
    const Kernel* kernel;
};

// What dies with the context.
struct Context {
    std::map<Handle, std::shared_ptr<Stream>> streams;
    std::vector<std::shared_ptr<Stream>> destroyed_streams;  // Those that still had work.
    std::map<Handle, Event> events;
    std::map<Handle, const Kernel*> modules;
    std::map<Handle, Function> functions;
    std::map<Handle, Graph> graphs, executables;
    std::map<uintptr_t, size_t> pinned;
    std::set<uintptr_t> mappable;  // The pinned ranges that were registered with DEVICEMAP.

    std::vector<Stream*> all_streams() const;
};

struct Allocation {
    size_t size;
    bool is_released = false, is_mapped = false, was_mapped = false;
};

struct Mapping {
    size_t size;
    Handle allocation;
    bool is_readable = false, is_writable = false;
};

struct Memory final : AddressSpace {
    std::map<uintptr_t, size_t> reservations;
    std::map<Handle, Allocation> allocations;
    std::map<uintptr_t, Mapping> mappings;
    std::map<uintptr_t, size_t> of_host;  // Pinned memory whose device pointer has been asked for.

    Memory() { renew_version(); }
    bool allows(uintptr_t address, size_t size, bool is_write) const override;
    void renew_version();
};

struct Device {
    int ordinal;
    Spec spec;
    std::mutex lock;
    unsigned retains = 0;
    int sticky_error = SUCCESS;
    Context context;
    Memory memory;
    uint64_t taken_bytes = 0;
    uint64_t handles_made = 0, kernels_run = 0;
    Counters counters = {};
    std::map<std::string, uint64_t> launches;
    std::set<std::string> sabotage;
    std::vector<std::string> violations;

    Handle new_handle();
    uint64_t free_bytes() const;
    // Fails every later call. An empty message means that the fault was injected.
    [[noreturn]] void crash(int code, const std::string& message);
};

// The devices of the process, and the edge of an entry point: `registry.cpp`.

Device* find_device(int ordinal);
Device& add_device(const Spec& spec);
void record_violation(Device* device, const std::string& message);
// The violations that could not be traced to a device.
bool take_stray_violation(std::string& message);
// For calls that need no context.
int call_anywhere(const char* name, const std::function<void()>& body);
int call_on(int ordinal, const char* name, const std::function<void(Device&)>& body);
// For calls that need one. `subject`, a handle or an address, finds the device to blame if there is no context.
int call(const char* name, uintptr_t subject, const std::function<void(Device&)>& body);

template <class Objects>
auto& lookup(Objects& objects, Handle handle, const char* kind) {
    const auto found = objects.find(handle);
    REQUIRE(found != objects.end(), INVALID_HANDLE, "0x%zx is no %s of the current context", handle, kind);
    return found->second;
}

// The entry of a map from starts to sizes that holds the address.
std::optional<Span> span_around(const std::map<uintptr_t, size_t>& spans, uintptr_t address);

// Queues: `stream.cpp`.

Stream& find_stream(Device& device, Handle stream);
void submit(Stream& stream, Work work);
void run_until(Device& device, Stream& stream, uint64_t position);
void wait_until(Device& device, Stream& stream, uint64_t position);
void require_unused(const Device& device, Span span);

// Captures: `graph.cpp`.

// Both invalidate the capture that forbids the call.
void require_not_capturing(Stream& stream, const char* what);
void require_capture_modes_allow(Device& device);

// `launch.cpp`.
void submit_fault_if_asked(Stream& stream);

}  // namespace standin
