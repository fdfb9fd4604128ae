// Switching between stacks. `swapcontext` makes a system call each time, so x86-64 has its own.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && !defined(STANDIN_UCONTEXT)

extern "C" [[gnu::visibility("hidden")]] void standin_switch(void*** save, void** resume);

namespace standin {

class Fiber {
public:
    // `entry` must never return.
    void prepare(char* stack, size_t size, void (*entry)()) {
        // Six saved registers, the entry, and the return address that a call would have pushed.
        top = reinterpret_cast<void**>(stack + size) - 8;
        top[6] = reinterpret_cast<void*>(entry);
        top[7] = nullptr;
    }
    void switch_to(Fiber& next) { standin_switch(&top, next.top); }

private:
    void** top;
};

}  // namespace standin

#else

#include <ucontext.h>

namespace standin {

class Fiber {
public:
    void prepare(char* stack, size_t size, void (*entry)()) {
        getcontext(&context);
        context.uc_stack = {};
        context.uc_stack.ss_sp = stack;
        context.uc_stack.ss_size = size;
        context.uc_link = nullptr;
        makecontext(&context, entry, 0);
    }
    void switch_to(Fiber& next) { swapcontext(&context, &next.context); }

private:
    ucontext_t context;
};

}  // namespace standin

#endif
