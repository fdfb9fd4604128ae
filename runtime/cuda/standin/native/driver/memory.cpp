// Virtual memory management: reservations, allocations, and the mappings that join them.
#include <algorithm>
#include <atomic>

#include "device.h"
#include "pages.h"

namespace standin {
namespace {

constexpr int ALLOCATION_PINNED = 1, LOCATION_DEVICE = 1;
constexpr int ACCESS_NONE = 0, ACCESS_READ = 1, ACCESS_READ_WRITE = 3;

struct Location {
    int type, id;
};

struct AllocationProperties {
    int type, handle_types;
    Location location;
    void* windows_metadata;
    uint64_t flags;
};

struct AccessDescription {
    Location location;
    int flags;
};

void require_location(const Device& device, Location location) {
    REQUIRE(location.type == LOCATION_DEVICE, INVALID_VALUE, "location type %d is not a device", location.type);
    REQUIRE(location.id == device.ordinal, INVALID_DEVICE, "names device %d, but %d is current", location.id,
            device.ordinal);
}

void require_properties(const Device& device, const AllocationProperties* properties) {
    REQUIRE(properties && properties->type == ALLOCATION_PINNED, INVALID_VALUE, "the allocation type must be PINNED");
    REQUIRE(!properties->handle_types && !properties->windows_metadata && !properties->flags, INVALID_VALUE,
            "the handle types, metadata and flags of the properties must be 0");
    require_location(device, properties->location);
}

void require_granular(const Device& device, uintptr_t start, size_t size) {
    REQUIRE(size && (start | size) % device.spec.granularity == 0, INVALID_VALUE,
            "%zu bytes at 0x%zx do not fit the granularity of %zu", size, start, device.spec.granularity);
}

// The starts of the whole mappings that make up the range.
std::vector<uintptr_t> mappings_of(const Memory& memory, Span span) {
    std::vector<uintptr_t> starts;
    uintptr_t next = span.start;
    for (; next < span.end() && memory.mappings.count(next); next += memory.mappings.at(next).size) {
        starts.push_back(next);
    }
    REQUIRE(span.size && next == span.end(), INVALID_VALUE, "%zu bytes at 0x%zx are not a run of whole mappings",
            span.size, span.start);
    return starts;
}

bool has_mapping_in(const Memory& memory, Span span) {
    auto after = memory.mappings.lower_bound(span.end());
    if (after == memory.mappings.begin()) return false;
    --after;
    return span.overlaps({after->first, after->second.size});
}

void free_if_unused(Device& device, Handle handle) {
    const Allocation& allocation = device.memory.allocations.at(handle);
    if (!allocation.is_released || allocation.is_mapped) return;
    device.counters.device_bytes -= allocation.size;
    device.memory.allocations.erase(handle);
}

Allocation& find_allocation(Device& device, Handle handle) {
    const auto found = device.memory.allocations.find(handle);
    REQUIRE(found != device.memory.allocations.end() && !found->second.is_released, INVALID_VALUE,
            "0x%zx is no allocation of the current device", handle);
    return found->second;
}

// A queued kernel that points elsewhere into the reservation may reach the unmapped range too. Running it now shows
// whether it does, before another mapping can hide that.
void run_users_of(Device& device, Span reservation) {
    for (Stream* stream : device.context.all_streams()) {
        uint64_t position = stream->completed, last_user = 0;
        for (const auto& work : stream->queue) {
            ++position;
            for (Span used : work->uses) {
                if (work->module && used.overlaps(reservation)) last_user = position;
            }
        }
        run_until(device, *stream, last_user);
    }
}

}  // namespace

std::optional<Span> span_around(const std::map<uintptr_t, size_t>& spans, uintptr_t address) {
    auto after = spans.upper_bound(address);
    if (after == spans.begin()) return {};
    const auto [start, size] = *--after;
    return address - start < size ? std::optional(Span{start, size}) : std::nullopt;
}

bool Memory::allows(uintptr_t address, size_t size, bool is_write) const {
    if (const auto host = span_around(of_host, address)) return size <= host->end() - address;
    auto entry = mappings.upper_bound(address);
    if (entry == mappings.begin() || address + size < address) return false;
    uintptr_t next = address;
    for (--entry; next < address + size; ++entry) {
        if (entry == mappings.end() || next - entry->first >= entry->second.size) return false;
        if (!(is_write ? entry->second.is_writable : entry->second.is_readable)) return false;
        next = entry->first + entry->second.size;
    }
    return true;
}

void Memory::renew_version() {
    static std::atomic<uint64_t> last;
    version = ++last;
}

extern "C" {

int cuMemGetAllocationGranularity(size_t* granularity, const AllocationProperties* properties, unsigned option) {
    return call(__func__, 0, [&](Device& device) {
        require_properties(device, properties);
        REQUIRE(option <= 1, INVALID_VALUE, "option %u is neither MINIMUM nor RECOMMENDED", option);
        *granularity = device.spec.granularity;
    });
}

int cuMemAddressReserve(uintptr_t* start, size_t size, size_t alignment, uintptr_t hint, uint64_t flags) {
    return call(__func__, 0, [&](Device& device) {
        require_capture_modes_allow(device);
        require_granular(device, hint, size);
        REQUIRE(!flags && !(alignment & (alignment - 1)), INVALID_VALUE, "bad flags, or alignment %zu", alignment);
        const uintptr_t reserved = pages::reserve(size, std::max<size_t>(alignment, device.spec.granularity));
        if (!reserved) throw Failure{OUT_OF_MEMORY, ""};
        device.memory.reservations[*start = reserved] = size;
    });
}

int cuMemAddressFree(uintptr_t start, size_t size) {
    return call(__func__, start, [&](Device& device) {
        require_capture_modes_allow(device);
        const auto whole = span_around(device.memory.reservations, start);
        REQUIRE(whole && whole->start == start && whole->size == size, INVALID_VALUE,
                "%zu bytes at 0x%zx are not a whole reservation", size, start);
        REQUIRE(!has_mapping_in(device.memory, *whole), INVALID_VALUE, "0x%zx still has mappings", start);
        device.memory.reservations.erase(start);
        pages::unreserve(start, size);
    });
}

int cuMemCreate(Handle* handle, size_t size, const AllocationProperties* properties, uint64_t flags) {
    return call(__func__, 0, [&](Device& device) {
        require_capture_modes_allow(device);
        require_properties(device, properties);
        require_granular(device, 0, size);
        REQUIRE(!flags, INVALID_VALUE, "the flags must be 0");
        if (size > device.free_bytes()) throw Failure{OUT_OF_MEMORY, ""};
        device.memory.allocations[*handle = device.new_handle()] = {size};
        Counters& counters = device.counters;
        counters.peak_device_bytes = std::max(counters.peak_device_bytes, counters.device_bytes += size);
    });
}

int cuMemRelease(Handle handle) {
    return call(__func__, handle, [&](Device& device) {
        require_capture_modes_allow(device);
        find_allocation(device, handle).is_released = true;
        free_if_unused(device, handle);
    });
}

int cuMemMap(uintptr_t start, size_t size, size_t offset, Handle handle, uint64_t flags) {
    return call(__func__, handle, [&](Device& device) {
        require_capture_modes_allow(device);
        Allocation& allocation = find_allocation(device, handle);
        require_granular(device, start, size);
        REQUIRE(!offset && !flags, INVALID_VALUE, "the offset and the flags must be 0");
        REQUIRE(size == allocation.size, NOT_SUPPORTED, "maps %zu of an allocation's %zu bytes", size, allocation.size);
        REQUIRE(!allocation.was_mapped, NOT_SUPPORTED, "mapping an allocation twice is not emulated");
        const auto reservation = span_around(device.memory.reservations, start);
        REQUIRE(reservation && start + size <= reservation->end(), INVALID_VALUE,
                "%zu bytes at 0x%zx are not inside one reservation", size, start);
        REQUIRE(!has_mapping_in(device.memory, {start, size}), INVALID_VALUE, "0x%zx is mapped already", start);
        pages::commit(start, size);
        allocation.is_mapped = allocation.was_mapped = true;
        device.memory.mappings[start] = {size, handle};
    });
}

int cuMemUnmap(uintptr_t start, size_t size) {
    return call(__func__, start, [&](Device& device) {
        require_capture_modes_allow(device);
        const std::vector<uintptr_t> starts = mappings_of(device.memory, {start, size});
        require_unused(device, {start, size});
        for (uintptr_t each : starts) {
            const Handle handle = device.memory.mappings.at(each).allocation;
            device.memory.mappings.erase(each);
            device.memory.allocations.at(handle).is_mapped = false;
            free_if_unused(device, handle);
        }
        device.memory.renew_version();
        pages::decommit(start, size);
        run_users_of(device, *span_around(device.memory.reservations, start));
    });
}

int cuMemSetAccess(uintptr_t start, size_t size, const AccessDescription* access, size_t count) {
    return call(__func__, start, [&](Device& device) {
        require_capture_modes_allow(device);
        REQUIRE(access && count == 1, INVALID_VALUE, "only one description is emulated, not %zu", count);
        require_location(device, access->location);
        const int flags = access->flags;
        REQUIRE(flags == ACCESS_NONE || flags == ACCESS_READ || flags == ACCESS_READ_WRITE, INVALID_VALUE,
                "%d is no kind of access", flags);
        for (uintptr_t each : mappings_of(device.memory, {start, size})) {
            Mapping& mapping = device.memory.mappings.at(each);
            mapping.is_readable = flags != ACCESS_NONE;
            mapping.is_writable = flags == ACCESS_READ_WRITE;
        }
        device.memory.renew_version();
    });
}

}  // extern "C"

}  // namespace standin
