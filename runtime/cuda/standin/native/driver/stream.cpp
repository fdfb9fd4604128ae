// Streams and events. Work runs only when the host waits for it, and no more of it than the wait covers, so code that
// forgets a wait always sees the old data.
#include "device.h"

namespace standin {

constexpr unsigned STREAM_FLAGS = 0x1, EVENT_FLAGS = 0x3;

std::vector<Stream*> Context::all_streams() const {
    std::vector<Stream*> all;
    for (const auto& [handle, stream] : streams) all.push_back(stream.get());
    for (const auto& stream : destroyed_streams) all.push_back(stream.get());
    return all;
}

Stream& find_stream(Device& device, Handle stream) {
    REQUIRE(stream > 2, INVALID_HANDLE, "the default streams are not emulated");
    return *lookup(device.context.streams, stream, "stream");
}

void submit(Stream& stream, Work work) {
    auto shared = std::make_shared<const Work>(std::move(work));
    if (!stream.capture) return stream.queue.push_back(std::move(shared));
    if (stream.capture->is_invalidated) throw Failure{STREAM_CAPTURE_INVALIDATED, ""};
    stream.capture->graph.push_back(std::move(shared));
}

void run_until(Device& device, Stream& stream, uint64_t position) {
    while (stream.completed < position) {
        const auto work = std::move(stream.queue.front());
        stream.queue.pop_front();
        ++stream.completed;
        stream.has_run_kernels |= work->is_kernel;
        work->run(device);
    }
}

void wait_until(Device& device, Stream& stream, uint64_t position) {
    run_until(device, stream, position);
    if (stream.has_run_kernels && stream.queue.empty()) ++device.counters.idle_waits;
}

void require_unused(const Device& device, Span span) {
    for (const Stream* stream : device.context.all_streams()) {
        for (const auto& work : stream->queue) {
            for (Span used : work->uses) {
                REQUIRE(!used.overlaps(span), INVALID_VALUE, "queued work (%s) still uses 0x%zx", work->name.c_str(),
                        used.start);
            }
        }
    }
}

extern "C" {

int cuStreamCreate(Handle* stream, unsigned flags) {
    return call(__func__, 0, [&](Device& device) {
        REQUIRE(!(flags & ~STREAM_FLAGS), INVALID_VALUE, "unknown flags 0x%x", flags);
        device.context.streams[*stream = device.new_handle()] = std::make_shared<Stream>();
    });
}

// It does not wait, so what the queued work uses stays in use.
int cuStreamDestroy_v2(Handle handle) {
    return call(__func__, handle, [&](Device& device) {
        const auto stream = lookup(device.context.streams, handle, "stream");
        device.context.streams.erase(handle);
        if (!stream->queue.empty()) device.context.destroyed_streams.push_back(stream);
        const bool was_capturing = stream->capture.has_value();
        stream->capture.reset();
        REQUIRE(!was_capturing, STREAM_CAPTURE_UNSUPPORTED, "the stream's capture was never ended");
    });
}

int cuStreamSynchronize(Handle handle) {
    return call(__func__, handle, [&](Device& device) {
        Stream& stream = find_stream(device, handle);
        require_not_capturing(stream, "a wait");
        require_capture_modes_allow(device);
        wait_until(device, stream, stream.submitted());
    });
}

int cuEventCreate(Handle* event, unsigned flags) {
    return call(__func__, 0, [&](Device& device) {
        REQUIRE(!(flags & ~EVENT_FLAGS), INVALID_VALUE, "unknown flags 0x%x", flags);
        device.context.events[*event = device.new_handle()] = {};
    });
}

int cuEventRecord(Handle event, Handle handle) {
    return call(__func__, handle, [&](Device& device) {
        const Stream& stream = find_stream(device, handle);
        if (stream.capture && stream.capture->is_invalidated) throw Failure{STREAM_CAPTURE_INVALIDATED, ""};
        lookup(device.context.events, event, "event") =
            Event{device.context.streams.at(handle), stream.submitted(), stream.capture.has_value()};
    });
}

int cuEventSynchronize(Handle handle) {
    return call(__func__, handle, [&](Device& device) {
        const Event& event = lookup(device.context.events, handle, "event");
        if (event.is_captured && event.stream->capture) event.stream->capture->is_invalidated = true;
        REQUIRE(!event.is_captured, CAPTURED_EVENT, "the event was last recorded in a capture");
        require_capture_modes_allow(device);
        if (event.stream) wait_until(device, *event.stream, event.position);
    });
}

int cuEventDestroy_v2(Handle event) {
    return call(__func__, event, [&](Device& device) {
        lookup(device.context.events, event, "event");
        device.context.events.erase(event);
    });
}

}  // extern "C"

}  // namespace standin
