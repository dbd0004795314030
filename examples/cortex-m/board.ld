/* A Cortex-M4 with 1 MB of flash and 128 kB of RAM, at the addresses of QEMU's mps2-an386.
   A linker flag such as --defsym=ram_bytes=256K changes a size. */
MEMORY
{
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = DEFINED(flash_bytes) ? flash_bytes : 1M
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = DEFINED(ram_bytes) ? ram_bytes : 128K
}

ENTRY(reset)

SECTIONS
{
    .text : { KEEP(*(.vectors)) *(.text*) } > FLASH
    .rodata : { *(.rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH

    /* The stack lies lowest, away from the data. It has 512 bytes and what the program adds. */
    .stack (NOLOAD) : { . += 512; KEEP(*(.stack)) . = ALIGN(8); stack_end = .; } > RAM
    .data : { data_start = .; *(.data*) data_end = .; } > RAM AT > FLASH
    .bss (NOLOAD) : { bss_start = .; *(.bss*) *(COMMON) bss_end = .; } > RAM
    data_in_flash = LOADADDR(.data);
}
