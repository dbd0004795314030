/* Arm's semihosting: a debugger or QEMU does these for the program. Without one, they fault. */

#ifndef SEMIHOSTING_H
#define SEMIHOSTING_H

#include <stdint.h>

enum { HOST_FOR_READING = 1, HOST_FOR_WRITING = 5 };

static inline int host_call(int operation, const void *arguments) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static inline int host_call3(int operation, uintptr_t first, uintptr_t second, uintptr_t third) {
    uintptr_t arguments[] = {first, second, third};
    return host_call(operation, arguments);
}

/* It gives a file, or -1. */
#define host_open(literal, mode) host_call3(0x01, (uintptr_t)(literal), mode, sizeof(literal) - 1)

/* These two give the number of bytes that were left over. */
static inline int host_write(int file, const void *bytes, unsigned size) {
    return host_call3(0x05, file, (uintptr_t)bytes, size);
}

static inline int host_read(int file, void *bytes, unsigned size) {
    return host_call3(0x06, file, (uintptr_t)bytes, size);
}

static inline int host_length(int file) { return host_call(0x0C, &file); }

static inline void host_print(const char *text) { host_call(0x04, text); }

static inline void host_exit(int status) {
    host_call3(0x20, 0x20026 /* the application has ended */, status, 0);
}

#endif
