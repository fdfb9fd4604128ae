// The driver's error codes, and how an entry point fails.
#pragma once

#include <string>

namespace standin {

#define STANDIN_ERRORS(X)                                                                  \
    X(INVALID_VALUE, 1, "invalid argument")                                                \
    X(OUT_OF_MEMORY, 2, "out of memory")                                                   \
    X(NOT_INITIALIZED, 3, "the driver is not initialised")                                 \
    X(NO_DEVICE, 100, "there is no device")                                                \
    X(INVALID_DEVICE, 101, "no such device")                                               \
    X(INVALID_IMAGE, 200, "not a valid kernel image")                                      \
    X(INVALID_CONTEXT, 201, "no valid context")                                            \
    X(NO_BINARY_FOR_GPU, 209, "the image is for another architecture")                     \
    X(INVALID_HANDLE, 400, "not a valid handle")                                           \
    X(ILLEGAL_STATE, 401, "not allowed in this state")                                     \
    X(NOT_FOUND, 500, "no such symbol")                                                    \
    X(ILLEGAL_ADDRESS, 700, "illegal memory access")                                       \
    X(CONTEXT_IS_DESTROYED, 709, "the context is destroyed")                               \
    X(HOST_MEMORY_ALREADY_REGISTERED, 712, "the host memory is registered already")        \
    X(HOST_MEMORY_NOT_REGISTERED, 713, "the host memory is not registered")                \
    X(MISALIGNED_ADDRESS, 716, "misaligned address")                                       \
    X(LAUNCH_FAILED, 719, "a kernel failed")                                               \
    X(NOT_SUPPORTED, 801, "not supported")                                                 \
    X(STREAM_CAPTURE_UNSUPPORTED, 900, "not allowed during a capture")                     \
    X(STREAM_CAPTURE_INVALIDATED, 901, "an earlier error invalidated the capture")         \
    X(CAPTURED_EVENT, 907, "the event was last recorded in a capture")                     \
    X(STREAM_CAPTURE_WRONG_THREAD, 908, "another thread began the capture")

enum Result {
    SUCCESS = 0,
#define X(name, code, text) name = code,
    STANDIN_ERRORS(X)
#undef X
};

// Thrown inside an entry point, and caught at its edge.
struct Failure {
    int code;
    std::string violation;  // Empty if the caller did nothing wrong.
};

[[noreturn, gnu::format(printf, 2, 3)]] void refuse(int code, const char* format, ...);

#define REQUIRE(condition, ...) ((condition) ? void() : standin::refuse(__VA_ARGS__))

}  // namespace standin
