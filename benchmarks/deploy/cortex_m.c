/* Runs a model once on the host's file `input`, and writes the timer's ticks and then the scores
   to `output`. The timer is that of QEMU's mps2-an386. */

#include "net.h"
#include "semihosting.h"

#define TIMER ((volatile uint32_t *)0x40000000)
enum { CONTROL, VALUE, RELOAD };

__attribute__((section(".stack"), used)) static char stack[NET_STACK_BYTES];
static _Alignas(NET_WORKSPACE_ALIGNMENT) uint8_t workspace[NET_WORKSPACE_BYTES];
static INPUT_TYPE input[NET_INPUT_SIZE];
static OUTPUT_TYPE scores[NET_OUTPUT_SIZE];

int main(void) {
    if (host_read(host_open("input", HOST_FOR_READING), input, sizeof input)) return 1;
    TIMER[RELOAD] = TIMER[VALUE] = UINT32_MAX;
    TIMER[CONTROL] = 1;
    uint32_t ticks = TIMER[VALUE];
    net_run(input, scores, workspace);
    ticks -= TIMER[VALUE];
    int file = host_open("output", HOST_FOR_WRITING);
    return host_write(file, &ticks, sizeof ticks) || host_write(file, scores, sizeof scores);
}
