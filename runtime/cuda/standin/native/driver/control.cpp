// What `src/lib.rs` calls to set a device up and look into it. Ordinals come from `standin_add_device`.
#include <cstdio>

#include "device.h"

namespace standin {

template <class Body>
static auto with_device(int ordinal, Body body) {
    Device& device = *find_device(ordinal);
    const std::lock_guard guard(device.lock);
    return body(device);
}

extern "C" {

int standin_add_device(const Spec* spec) { return add_device(*spec).ordinal; }

void standin_counters(int ordinal, Counters* counters) {
    with_device(ordinal, [&](Device& device) { *counters = device.counters; });
}

uint64_t standin_launches_of(int ordinal, const char* kernel) {
    return with_device(ordinal, [&](Device& device) { return device.launches[kernel]; });
}

bool standin_take_violation(int ordinal, char* text, size_t size) {
    return with_device(ordinal, [&](Device& device) {
        std::string message;
        if (!device.violations.empty()) {
            message = device.violations.front();
            device.violations.erase(device.violations.begin());
        } else if (!take_stray_violation(message)) {
            return false;
        }
        snprintf(text, size, "%s", message.c_str());
        return true;
    });
}

void standin_take_memory(int ordinal, uint64_t bytes) {
    with_device(ordinal, [&](Device& device) { device.taken_bytes = bytes; });
}

void standin_sabotage(int ordinal, const char* what) {
    with_device(ordinal, [&](Device& device) { device.sabotage.insert(what); });
}

}  // extern "C"

}  // namespace standin
