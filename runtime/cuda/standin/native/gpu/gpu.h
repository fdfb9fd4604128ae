// The emulated GPU, as the driver sees it: find a kernel, run a grid, learn of its fault.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "abi.h"

namespace standin {

// The values are the driver's error codes.
enum class FaultKind { NONE = 0, ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };

struct Fault {
    FaultKind kind = FaultKind::NONE;
    std::string message;
};

// The memory that a device may touch.
class AddressSpace {
public:
    virtual bool allows(uintptr_t address, size_t size, bool is_write) const = 0;
    // Differs between any two spaces, and whenever access was taken away, so that answers can be cached.
    uint64_t version = 0;

protected:
    ~AddressSpace() = default;
};

struct Launch {
    const Kernel* kernel;
    unsigned grid[3];
    unsigned block[3];
    Bits arguments[MAX_PARAMETERS];
};

struct Conditions {
    const AddressSpace* memory;
    uint64_t seed;  // Decides the order of blocks, warps and lanes.
    bool has_wrong_mma;
    bool has_wrong_shuffle;
};

// The kernels of a source file, or null if there is no such file.
const Kernel* kernels_of(const std::string& file);

// Runs the whole grid on the calling thread, or up to its first fault.
Fault run_grid(const Launch& launch, const Conditions& conditions);

}  // namespace standin
