/* A test program's bytes go through the two functions that wasm.mjs gives it. */

int main(void);
__attribute__((import_name("read"))) void host_read(void *bytes, unsigned size);
__attribute__((import_name("write"))) void host_write(const void *bytes, unsigned size);

void receive(void *bytes, unsigned size) { host_read(bytes, size); }
void send(const void *bytes, unsigned size) { host_write(bytes, size); }
int _start(void) { return main(); }
