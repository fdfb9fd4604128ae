#include "objects.h"

#include <cstring>
#include <variant>

namespace standin::lt {
namespace {

constexpr int COMPUTE_32F = 68;
constexpr int TRANSA = 3, TRANSB = 4;
constexpr int MAX_WORKSPACE_BYTES = 1, REDUCTION_SCHEME_MASK = 3, MIN_ALIGNMENT_A = 5, MIN_ALIGNMENT_D = 8;
constexpr uint32_t ALL_REDUCTION_SCHEMES = 7;

std::mutex lock;
Handle last_handle = 0;
// Never destroyed: other threads may still call while the process exits.
auto& objects = *new std::map<Handle, std::variant<Library, Operation, Layout, Preference>>;

template <class Object>
Object& find(Handle handle) {
    const auto found = objects.find(handle);
    REQUIRE(found != objects.end() && std::holds_alternative<Object>(found->second), INVALID_VALUE,
            "0x%zx is not a live object of the right kind", handle);
    return std::get<Object>(found->second);
}

template <class Object>
Object copy_of(Handle handle) {
    const std::lock_guard guard(lock);
    return find<Object>(handle);
}

template <class Object>
void create(Handle* handle, Object object) {
    REQUIRE(handle, INVALID_VALUE, "nowhere to put the handle");
    objects[*handle = last_handle += 16] = object;
}

int on_host(const char* name, const std::function<void()>& body) {
    const int code = call_anywhere(name, [&] {
        const std::lock_guard guard(lock);
        body();
    });
    return status_of(code, NOT_INITIALIZED);
}

template <class Object>
int destroy(const char* name, Handle handle) {
    return on_host(name, [&] {
        find<Object>(handle);
        objects.erase(handle);
    });
}

template <class Value>
Value read_attribute(int attribute, const void* bytes, size_t size) {
    REQUIRE(bytes && size == sizeof(Value), INVALID_VALUE, "attribute %d takes %zu bytes, not %zu", attribute,
            sizeof(Value), size);
    Value value;
    memcpy(&value, bytes, size);
    return value;
}

}  // namespace

Library library_of(Handle handle) { return copy_of<Library>(handle); }
Operation operation_of(Handle handle) { return copy_of<Operation>(handle); }
Layout layout_of(Handle handle) { return copy_of<Layout>(handle); }
Preference preference_of(Handle handle) { return copy_of<Preference>(handle); }

extern "C" {

size_t cublasLtGetVersion() { return 120804; }

const char* cublasLtGetStatusString(int status) {
    switch (status + STATUS_OFFSET) {
        case STATUS_OFFSET: return "success";
        case NOT_INITIALIZED: return "the library is not initialised";
        case INVALID_VALUE: return "invalid argument";
        case ARCH_MISMATCH: return "the device lacks a feature";
        case EXECUTION_FAILED: return "the device failed to run it";
        case NOT_SUPPORTED: return "not supported";
        default: return "unknown status";
    }
}

int cublasLtCreate(Handle* handle) {
    const int code = call(__func__, 0, [&](Device& device) {
        require_capture_modes_allow(device);
        const std::lock_guard guard(lock);
        create(handle, Library{device.ordinal});
    });
    return status_of(code, NOT_INITIALIZED);
}

int cublasLtDestroy(Handle handle) { return destroy<Library>(__func__, handle); }

int cublasLtMatmulDescCreate(Handle* handle, int compute_type, int scale_type) {
    return on_host(__func__, [&] {
        REQUIRE(compute_type == COMPUTE_32F && scale_type == F32, NOT_SUPPORTED,
                "compute type %d with scale type %d is not emulated", compute_type, scale_type);
        create(handle, Operation{});
    });
}

int cublasLtMatmulDescDestroy(Handle handle) { return destroy<Operation>(__func__, handle); }

int cublasLtMatmulDescSetAttribute(Handle handle, int attribute, const void* bytes, size_t size) {
    return on_host(__func__, [&] {
        Operation& operation = find<Operation>(handle);
        REQUIRE(attribute == TRANSA || attribute == TRANSB, NOT_SUPPORTED, "attribute %d is not emulated", attribute);
        const auto value = read_attribute<int32_t>(attribute, bytes, size);
        REQUIRE(value == 0 || value == 1, INVALID_VALUE, "%d is neither N nor T", value);
        (attribute == TRANSA ? operation.transposes_a : operation.transposes_b) = value;
    });
}

int cublasLtMatrixLayoutCreate(Handle* handle, int type, uint64_t rows, uint64_t columns, int64_t stride) {
    return on_host(__func__, [&] {
        REQUIRE(type == F32 || type == BF16, NOT_SUPPORTED, "data type %d is not emulated", type);
        REQUIRE(rows && columns && stride > 0 && rows <= uint64_t(stride) && (columns | stride) <= INT32_MAX,
                INVALID_VALUE, "%zu rows and %zu columns with a leading dimension of %zd", rows, columns, stride);
        create(handle, Layout{type, rows, columns, uint64_t(stride)});
    });
}

int cublasLtMatrixLayoutDestroy(Handle handle) { return destroy<Layout>(__func__, handle); }

int cublasLtMatmulPreferenceCreate(Handle* handle) {
    return on_host(__func__, [&] { create(handle, Preference{}); });
}

int cublasLtMatmulPreferenceDestroy(Handle handle) { return destroy<Preference>(__func__, handle); }

int cublasLtMatmulPreferenceSetAttribute(Handle handle, int attribute, const void* bytes, size_t size) {
    return on_host(__func__, [&] {
        Preference& preference = find<Preference>(handle);
        if (attribute == MAX_WORKSPACE_BYTES) {
            preference.max_workspace_bytes = read_attribute<uint64_t>(attribute, bytes, size);
        } else if (attribute == REDUCTION_SCHEME_MASK) {
            const auto mask = read_attribute<uint32_t>(attribute, bytes, size);
            REQUIRE(mask <= ALL_REDUCTION_SCHEMES, INVALID_VALUE, "0x%x is no mask of reduction schemes", mask);
        } else {
            REQUIRE(MIN_ALIGNMENT_A <= attribute && attribute <= MIN_ALIGNMENT_D, NOT_SUPPORTED,
                    "attribute %d is not emulated", attribute);
            const auto alignment = read_attribute<uint32_t>(attribute, bytes, size);
            REQUIRE(alignment && !(alignment & (alignment - 1)), INVALID_VALUE, "%u is no alignment", alignment);
            preference.alignments[attribute - MIN_ALIGNMENT_A] = alignment;
        }
    });
}

}  // extern "C"

}  // namespace standin::lt
