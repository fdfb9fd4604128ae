// What a device says about itself.
#include <cstdio>

#include "device.h"

namespace standin {

enum Attribute {
    MULTIPROCESSOR_COUNT = 16,
    COMPUTE_CAPABILITY_MAJOR = 75,
    COMPUTE_CAPABILITY_MINOR = 76,
    VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102,
};

uint64_t Device::free_bytes() const {
    const uint64_t used = counters.device_bytes + taken_bytes;
    return used < spec.memory_bytes ? spec.memory_bytes - used : 0;
}

extern "C" {

int cuDeviceGetName(char* name, int size, int ordinal) {
    return call_on(ordinal, __func__, [&](Device&) {
        REQUIRE(name && size > 0, INVALID_VALUE, "no room for the name");
        snprintf(name, size, "Stand-in GPU");
    });
}

int cuDeviceTotalMem_v2(size_t* bytes, int ordinal) {
    return call_on(ordinal, __func__, [&](Device& device) { *bytes = device.spec.memory_bytes; });
}

int cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
    return call_on(ordinal, __func__, [&](Device& device) {
        switch (attribute) {
            case MULTIPROCESSOR_COUNT: *value = device.spec.multiprocessors; break;
            case COMPUTE_CAPABILITY_MAJOR: *value = device.spec.capability / 10; break;
            case COMPUTE_CAPABILITY_MINOR: *value = device.spec.capability % 10; break;
            case VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: *value = 1; break;
            default: refuse(INVALID_VALUE, "attribute %d is not emulated", attribute);
        }
    });
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    return call(__func__, 0, [&](Device& device) {
        *free = device.free_bytes();
        *total = device.spec.memory_bytes;
    });
}

}  // extern "C"

}  // namespace standin
