/* All that a test program needs of Linux, without a C library. */

int main(void);

#if defined __x86_64__
enum { READ = 0, WRITE = 1, EXIT = 60 };
static long system_call(long number, long a, long b, long c) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}
__attribute__((force_align_arg_pointer)) void _start(void);
#else
#if defined __aarch64__
enum { READ = 63, WRITE = 64, EXIT = 93 };
#define NUMBER "x8"
#else
enum { READ = 3, WRITE = 4, EXIT = 1 };
#define NUMBER "r7"
#endif
static long system_call(long number, long a, long b, long c) {
    register long n __asm__(NUMBER) = number, r0 __asm__("r0") = a;
    register long r1 __asm__("r1") = b, r2 __asm__("r2") = c;
    __asm__ volatile("svc #0" : "+r"(r0) : "r"(n), "r"(r1), "r"(r2) : "memory");
    return r0;
}
#endif

static void transfer(long direction, long file, long start, long size) {
    for (long done; size; start += done, size -= done)
        if ((done = system_call(direction, file, start, size)) <= 0) system_call(EXIT, 2, 0, 0);
}

void receive(void *bytes, unsigned size) { transfer(READ, 0, (long)bytes, size); }
void send(const void *bytes, unsigned size) { transfer(WRITE, 1, (long)bytes, size); }
void _start(void) { system_call(EXIT, main(), 0, 0); }
