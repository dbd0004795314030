/* Classifies the host's file image.raw, which holds the pixels that net.h describes. */

#include "net.h"
#include "semihosting.h"

__attribute__((section(".stack"), used)) static char stack[NET_STACK_BYTES];
static _Alignas(NET_WORKSPACE_ALIGNMENT) uint8_t workspace[NET_WORKSPACE_BYTES];
static uint8_t pixels[NET_INPUT_SIZE];
static float scores[NET_OUTPUT_SIZE];

static void print_number(unsigned number) {
    char digit[] = {(char)('0' + number % 10), 0};
    if (number >= 10) print_number(number / 10);
    host_print(digit);
}

int main(void) {
    int file = host_open("image.raw", HOST_FOR_READING);
    if (file < 0 || host_length(file) != NET_INPUT_SIZE || host_read(file, pixels, sizeof pixels)) {
        host_print("image.raw must hold ");
        print_number(NET_INPUT_SIZE);
        host_print(" bytes of pixels\n");
        return 1;
    }

    net_run(pixels, scores, workspace);

    unsigned best = 0;
    for (unsigned i = 1; i < NET_OUTPUT_SIZE; i++)
        if (scores[i] > scores[best]) best = i;
    host_print("class ");
    print_number(best);
#ifdef NET_LABELS
    static const char *const labels[] = NET_LABELS;
    host_print(": ");
    host_print(labels[best]);
#endif
    host_print("\n");
    return 0;
}
