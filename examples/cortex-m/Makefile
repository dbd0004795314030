# With net.o, net.h and image.raw in the current folder:
#
#     make -f path/to/this/Makefile run
#     make -f path/to/this/Makefile run CC="clang --target=arm-none-eabi -fuse-ld=lld"

HERE := $(dir $(lastword $(MAKEFILE_LIST)))
CC = arm-none-eabi-gcc
CFLAGS = -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -Os -Wall -ffreestanding

program.elf: $(HERE)main.c $(HERE)startup.c net.o net.h $(HERE)semihosting.h $(HERE)board.ld
	$(CC) $(CFLAGS) -I. -nostdlib $(LDFLAGS) -T $(HERE)board.ld $(filter %.c %.o,$^) -o $@

.PHONY: run
run: program.elf
	qemu-system-arm -machine mps2-an386 -nographic -semihosting -kernel $<
