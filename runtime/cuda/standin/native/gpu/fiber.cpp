#include "fiber.h"

#if defined(__x86_64__) && !defined(STANDIN_UCONTEXT)
// The System V ABI has a callee preserve only these. Nothing here changes the floating-point control words.
asm(R"(
    .pushsection .text
    .globl standin_switch
    .hidden standin_switch
    .type standin_switch, @function
standin_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .size standin_switch, . - standin_switch
    .popsection
)");
#endif
