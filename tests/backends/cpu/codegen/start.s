// The whole of a Linux AArch64 program: maps standard input at ARENA, and calls run(CALL, BATCH).
    .global _start
_start:
    ldr x0, =ARENA
    ldr x1, =SIZE
    mov x2, #3          // PROT_READ | PROT_WRITE
    mov x3, #0x11       // MAP_SHARED | MAP_FIXED
    mov x4, #0
    mov x5, #0
    mov x8, #222        // mmap
    svc #0
    ldr x0, =CALL
    ldr x1, =BATCH
    bl run
    mov x0, #0
    mov x8, #93         // exit
    svc #0
