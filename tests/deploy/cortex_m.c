/* A test program's two files on the host. The start-up code is the example's. */

#include "semihosting.h"

__attribute__((section(".stack"), used)) static char stack[1 << 16];

void receive(void *bytes, unsigned size) {
    static int file;
    if (!file) file = host_open("given", HOST_FOR_READING);
    if (host_read(file, bytes, size)) host_exit(2);
}

void send(const void *bytes, unsigned size) {
    static int file;
    if (!file) file = host_open("sent", HOST_FOR_WRITING);
    if (host_write(file, bytes, size)) host_exit(2);
}
