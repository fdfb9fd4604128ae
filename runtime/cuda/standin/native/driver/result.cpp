#include "result.h"

#include <cstdarg>
#include <cstdio>

namespace standin {

void refuse(int code, const char* format, ...) {
    char text[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    throw Failure{code, text};
}

extern "C" int cuGetErrorName(int error, const char** out) {
    switch (error) {
        case SUCCESS: return *out = "CUDA_SUCCESS", SUCCESS;
#define X(name, code, text) case name: return *out = "CUDA_ERROR_" #name, SUCCESS;
        STANDIN_ERRORS(X)
#undef X
        default: return *out = nullptr, INVALID_VALUE;
    }
}

extern "C" int cuGetErrorString(int error, const char** out) {
    switch (error) {
        case SUCCESS: return *out = "no error", SUCCESS;
#define X(name, code, text) case name: return *out = text, SUCCESS;
        STANDIN_ERRORS(X)
#undef X
        default: return *out = nullptr, INVALID_VALUE;
    }
}

}  // namespace standin
