// The devices of the process, their primary contexts, and the checks that every call begins with.
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "device.h"

namespace standin {
namespace {

// A handle carries its device above the bits that any address uses.
constexpr int ORDINAL_SHIFT = 48;

struct Registry {
    std::mutex lock;
    std::vector<Device*> devices;
    std::deque<std::string> stray_violations;
};

std::atomic<bool> is_initialised;
thread_local Device* current;

uint64_t setting(const char* name, uint64_t fallback) {
    const char* text = getenv(name);
    return text && *text ? strtoull(text, nullptr, 10) : fallback;
}

Device& append(Registry& registry, const Spec& spec) {
    auto* device = new Device;
    device->ordinal = registry.devices.size();
    device->spec = spec;
    registry.devices.push_back(device);
    return *device;
}

Registry* registry_from_environment() {
    auto* registry = new Registry;
    const Spec spec{setting("STANDIN_MEMORY", uint64_t{8} << 30), setting("STANDIN_GRANULARITY", 2 << 20),
                    static_cast<uint32_t>(setting("STANDIN_CAPABILITY", 90)), 4};
    for (uint64_t count = setting("STANDIN_GPUS", 0); count; --count) {
        Device& device = append(*registry, spec);
        if (const char* what = getenv("STANDIN_SABOTAGE")) device.sabotage.insert(what);
    }
    return registry;
}

Registry& registry() {
    // Never destroyed: other threads may still call while the process exits.
    static Registry* registry = registry_from_environment();
    return *registry;
}

int device_count() {
    const std::lock_guard guard(registry().lock);
    return registry().devices.size();
}

Device* owner_of(uintptr_t subject) {
    if (subject >> ORDINAL_SHIFT) return find_device((subject >> ORDINAL_SHIFT) - 1);
    for (int ordinal = 0; Device* device = find_device(ordinal); ++ordinal) {
        const std::lock_guard guard(device->lock);
        if (span_around(device->memory.reservations, subject) || span_around(device->context.pinned, subject)) {
            return device;
        }
    }
    return nullptr;
}

int guarded(Device* device, const char* name, const std::function<void()>& body) {
    std::unique_lock<std::mutex> guard;
    if (device) guard = std::unique_lock(device->lock);
    try {
        REQUIRE(is_initialised, NOT_INITIALIZED, "cuInit has not succeeded");
        body();
        return SUCCESS;
    } catch (const Failure& failure) {
        if (!failure.violation.empty()) record_violation(device, std::string(name) + ": " + failure.violation);
        return failure.code;
    }
}

Handle context_of(const Device& device) { return Handle(device.ordinal + 1) << ORDINAL_SHIFT; }

}  // namespace

Device* find_device(int ordinal) {
    const std::lock_guard guard(registry().lock);
    return static_cast<size_t>(ordinal) < registry().devices.size() ? registry().devices[ordinal] : nullptr;
}

Device& add_device(const Spec& spec) {
    const std::lock_guard guard(registry().lock);
    return append(registry(), spec);
}

void record_violation(Device* device, const std::string& message) {
    fprintf(stderr, "stand-in violation: %s\n", message.c_str());
    if (device) return device->violations.push_back(message);
    const std::lock_guard guard(registry().lock);
    registry().stray_violations.push_back(message + " (on a thread with no device, perhaps another test's)");
}

bool take_stray_violation(std::string& message) {
    const std::lock_guard guard(registry().lock);
    if (registry().stray_violations.empty()) return false;
    message = registry().stray_violations.front();
    registry().stray_violations.pop_front();
    return true;
}

int call_anywhere(const char* name, const std::function<void()>& body) { return guarded(current, name, body); }

int call_on(int ordinal, const char* name, const std::function<void(Device&)>& body) {
    Device* device = find_device(ordinal);
    return guarded(device ? device : current, name, [&] {
        REQUIRE(device, INVALID_DEVICE, "there is no device %d", ordinal);
        body(*device);
    });
}

int call(const char* name, uintptr_t subject, const std::function<void(Device&)>& body) {
    return guarded(current ? current : owner_of(subject), name, [&] {
        REQUIRE(current, INVALID_CONTEXT, "this thread has no current context");
        if (current->sticky_error) throw Failure{current->sticky_error, ""};
        REQUIRE(current->retains, CONTEXT_IS_DESTROYED, "the current context has been released");
        body(*current);
    });
}

Handle Device::new_handle() { return context_of(*this) | ++handles_made << 4; }

void Device::crash(int code, const std::string& message) {
    sticky_error = code;
    for (Stream* stream : context.all_streams()) stream->queue.clear();
    throw Failure{code, message};
}

extern "C" {

int cuInit(unsigned flags) {
    if (flags) return record_violation(nullptr, "cuInit: the flags must be 0"), INVALID_VALUE;
    if (!device_count()) return NO_DEVICE;
    is_initialised = true;
    return SUCCESS;
}

int cuDriverGetVersion(int* version) { return *version = setting("STANDIN_DRIVER", 12080), SUCCESS; }

int cuDeviceGetCount(int* count) {
    return call_anywhere(__func__, [&] { *count = device_count(); });
}

// Asking for a device that is not there is a fair way to find out.
int cuDeviceGet(int* device, int ordinal) {
    return call_anywhere(__func__, [&] {
        if (!find_device(ordinal)) throw Failure{INVALID_DEVICE, ""};
        *device = ordinal;
    });
}

int cuDevicePrimaryCtxRetain(Handle* context, int ordinal) {
    return call_on(ordinal, __func__, [&](Device& device) {
        if (device.sticky_error) throw Failure{device.sticky_error, ""};
        ++device.retains;
        *context = context_of(device);
    });
}

// The counters keep what the context still held, so that a test sees a leak.
int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    return call_on(ordinal, __func__, [&](Device& device) {
        REQUIRE(device.retains, INVALID_CONTEXT, "released more often than retained");
        if (--device.retains == 0) device.context = {};
    });
}

int cuCtxSetCurrent(Handle context) {
    if (!context) return call_anywhere(__func__, [] { current = nullptr; });
    return call_on((context >> ORDINAL_SHIFT) - 1, __func__, [&](Device& device) {
        REQUIRE(context == context_of(device) && device.retains, INVALID_CONTEXT, "0x%zx is no live context", context);
        current = &device;
    });
}

}  // extern "C"

}  // namespace standin
