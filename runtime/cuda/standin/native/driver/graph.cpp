// Capturing a stream, and the graphs that come of it.
#include "device.h"

namespace standin {

void require_not_capturing(Stream& stream, const char* what) {
    if (!stream.capture) return;
    stream.capture->is_invalidated = true;
    refuse(STREAM_CAPTURE_UNSUPPORTED, "%s on a capturing stream", what);
}

// The documentation does not list the "potentially unsafe" calls. Here they are all that wait, or that allocate or free
// on the device. A GLOBAL capture binds only the threads on its device, as tests on other devices must not notice it.
void require_capture_modes_allow(Device& device) {
    for (const auto& [handle, stream] : device.context.streams) {
        std::optional<Capture>& capture = stream->capture;
        if (!capture || capture->mode == CaptureMode::RELAXED) continue;
        const bool is_own = pthread_equal(capture->thread, pthread_self());
        if (!is_own && capture->mode != CaptureMode::GLOBAL) continue;
        capture->is_invalidated = true;
        refuse(STREAM_CAPTURE_UNSUPPORTED, "not allowed during %s capture", is_own ? "this thread's" : "a GLOBAL");
    }
}

static void require_modules(const Device& device, const Graph& graph) {
    for (const auto& work : graph) {
        REQUIRE(!work->module || device.context.modules.count(work->module), INVALID_HANDLE,
                "the module of %s has been unloaded", work->name.c_str());
    }
}

extern "C" {

int cuStreamBeginCapture_v2(Handle handle, unsigned mode) {
    return call(__func__, handle, [&](Device& device) {
        Stream& stream = find_stream(device, handle);
        REQUIRE(mode <= static_cast<unsigned>(CaptureMode::RELAXED), INVALID_VALUE, "%u is no mode", mode);
        REQUIRE(!stream.capture, ILLEGAL_STATE, "the stream is capturing already");
        stream.capture = Capture{static_cast<CaptureMode>(mode), pthread_self(), {}};
    });
}

int cuStreamEndCapture(Handle handle, Handle* graph) {
    return call(__func__, handle, [&](Device& device) {
        Stream& stream = find_stream(device, handle);
        *graph = 0;
        REQUIRE(stream.capture, ILLEGAL_STATE, "the stream is not capturing");
        Capture capture = std::move(*stream.capture);
        stream.capture.reset();
        REQUIRE(capture.mode == CaptureMode::RELAXED || pthread_equal(capture.thread, pthread_self()),
                STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
        if (capture.is_invalidated) throw Failure{STREAM_CAPTURE_INVALIDATED, ""};
        device.context.graphs[*graph = device.new_handle()] = std::move(capture.graph);
    });
}

int cuGraphGetNodes(Handle graph, Handle* nodes, size_t* count) {
    return call(__func__, graph, [&](Device& device) {
        const size_t size = lookup(device.context.graphs, graph, "graph").size();
        for (size_t index = 0; nodes && index < *count; ++index) nodes[index] = index < size ? device.new_handle() : 0;
        if (!nodes || size < *count) *count = size;
    });
}

int cuGraphInstantiateWithFlags(Handle* executable, Handle handle, uint64_t flags) {
    return call(__func__, handle, [&](Device& device) {
        require_capture_modes_allow(device);
        const Graph& graph = lookup(device.context.graphs, handle, "graph");
        REQUIRE(flags <= 1, INVALID_VALUE, "flags 0x%zx are not emulated", flags);
        require_modules(device, graph);
        if (device.sabotage.count("capture")) throw Failure{OUT_OF_MEMORY, ""};
        device.context.executables[*executable = device.new_handle()] = graph;
        ++device.counters.graphs_instantiated;
        ++device.counters.live_graphs;
    });
}

int cuGraphDestroy(Handle graph) {
    return call(__func__, graph, [&](Device& device) {
        lookup(device.context.graphs, graph, "graph");
        device.context.graphs.erase(graph);
    });
}

int cuGraphLaunch(Handle executable, Handle handle) {
    return call(__func__, handle, [&](Device& device) {
        Stream& stream = find_stream(device, handle);
        const Graph& graph = lookup(device.context.executables, executable, "executable graph");
        require_not_capturing(stream, "a graph launch");
        require_modules(device, graph);
        submit_fault_if_asked(stream);
        stream.queue.insert(stream.queue.end(), graph.begin(), graph.end());
        ++device.counters.graph_launches;
    });
}

// Launches that are queued still run.
int cuGraphExecDestroy(Handle executable) {
    return call(__func__, executable, [&](Device& device) {
        lookup(device.context.executables, executable, "executable graph");
        device.context.executables.erase(executable);
        --device.counters.live_graphs;
    });
}

}  // extern "C"

}  // namespace standin
