/* What runs from reset to main, with no C library. */

#include <stdint.h>

#include "semihosting.h"

int main(void);

/* From board.ld. The loops over them are volatile, or a compiler might call memcpy and memset. */
extern volatile char stack_end[], data_in_flash[], data_start[], data_end[], bss_start[], bss_end[];

#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xE000ED88)

void reset(void) {
    COPROCESSOR_ACCESS |= 0xFu << 20; /* the FPU is off after reset */
    __asm__ volatile("dsb; isb" ::: "memory");
    for (volatile char *to = data_start, *from = data_in_flash; to != data_end;) *to++ = *from++;
    for (volatile char *to = bss_start; to != bss_end;) *to++ = 0;
    host_exit(main());
}

static void fault(void) {
    host_print("fault\n");
    host_exit(1);
}

__attribute__((section(".vectors"), used)) static const struct {
    volatile char *stack;
    void (*reset)(void), (*non_maskable)(void), (*hard_fault)(void);
} vectors = {stack_end, reset, fault, fault};
