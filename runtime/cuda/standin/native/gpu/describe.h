// Derives a kernel's table entry from its signature. The entry is a constant: code that ran at load time would be
// instrumented like the kernels, with no thread to answer for it.
#pragma once

#include "abi.h"

namespace standin {

template <class T> constexpr bool IS_POINTER = false;
template <class T> constexpr bool IS_POINTER<T*> = true;

template <class T>
T argument_as(unsigned position) {
    static_assert(sizeof(T) <= sizeof(Bits), "a kernel's parameters must be pointers or scalars");
    const Bits bits = argument(position);
    T value;
    __builtin_memcpy(&value, &bits, sizeof(T));
    return value;
}

template <auto KERNEL, unsigned... POSITIONS, class... Parameters>
void unpack(void (*)(Parameters...)) {
    if constexpr (sizeof...(POSITIONS) < sizeof...(Parameters)) {
        unpack<KERNEL, POSITIONS..., sizeof...(POSITIONS)>(KERNEL);
    } else {
        KERNEL(argument_as<Parameters>(POSITIONS)...);
    }
}

template <auto KERNEL>
void run_kernel() {
    unpack<KERNEL>(KERNEL);
}

// The last two parameters are those of `__launch_bounds__`.
template <auto KERNEL, class... Parameters>
constexpr Kernel describe(void (*)(Parameters...), const char* name, unsigned max_threads = 1024, unsigned = 0) {
    return {name, run_kernel<KERNEL>, max_threads, sizeof...(Parameters), {sizeof(Parameters)...},
            {IS_POINTER<Parameters>...}};
}

}  // namespace standin
