// The objects behind cuBLASLt's handles. They live on the host and belong to no context.
#pragma once

#include "../driver/device.h"
#include "product.h"

namespace standin::lt {

// Offset, so that a failure of the driver's that passes through is told from these.
enum Status {
    STATUS_OFFSET = 10000,
    NOT_INITIALIZED = STATUS_OFFSET + 1,
    INVALID_VALUE = STATUS_OFFSET + 7,
    ARCH_MISMATCH = STATUS_OFFSET + 8,
    EXECUTION_FAILED = STATUS_OFFSET + 13,
    NOT_SUPPORTED = STATUS_OFFSET + 15,
};

struct Library {
    int ordinal;
};

struct Operation {
    bool transposes_a = false, transposes_b = false;
};

struct Preference {
    uint64_t max_workspace_bytes = 0;
    uint32_t alignments[4] = {256, 256, 256, 256};  // Of A, B, C and D.
};

// Each gives a copy, and refuses a handle that is stale or of another kind.
Library library_of(Handle handle);
Operation operation_of(Handle handle);
Layout layout_of(Handle handle);
Preference preference_of(Handle handle);

// Turns what `call` returns into a status of cuBLAS. The driver's errors become `otherwise`.
inline int status_of(int code, Status otherwise) {
    return code == SUCCESS ? 0 : (code > STATUS_OFFSET ? code : otherwise) - STATUS_OFFSET;
}

}  // namespace standin::lt
