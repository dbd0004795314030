/* Prints the class of each image that it is given: classify IMAGE...

   An image is a binary PGM (grey) or PPM (colour) file of the model's input size. net.h says how
   other images must be resized. */

#include <stdio.h>

#include "net.h"

#define KIND (NET_INPUT_CHANNELS == 1 ? '5' : '6')

static _Alignas(NET_WORKSPACE_ALIGNMENT) unsigned char workspace[NET_WORKSPACE_BYTES];
static uint8_t pixels[NET_INPUT_SIZE];
static float scores[NET_OUTPUT_SIZE];

/* The header's next number, or -1. Comments may come before it. */
static int read_number(FILE *file) {
    int number;
    char mark[2];
    while (fscanf(file, " %1[#]", mark) == 1)
        if (fscanf(file, "%*[^\n]") == EOF) return -1;
    return fscanf(file, "%9d", &number) == 1 ? number : -1;
}

static int read_pixels(FILE *file) {
    return getc(file) == 'P' && getc(file) == KIND && read_number(file) == NET_INPUT_WIDTH &&
           read_number(file) == NET_INPUT_HEIGHT && read_number(file) == 255 &&
           getc(file) != EOF && fread(pixels, sizeof pixels, 1, file) == 1;
}

static int classify(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) {
        perror(path);
        return 1;
    }
    int is_read = read_pixels(file);
    fclose(file);
    if (!is_read) {
        fprintf(stderr, "%s: not an 8-bit P%c image of %d x %d pixels\n", path, KIND,
                NET_INPUT_WIDTH, NET_INPUT_HEIGHT);
        return 1;
    }

    net_run(pixels, scores, workspace);

    int best = 0;
    for (int i = 1; i < NET_OUTPUT_SIZE; i++)
        if (scores[i] > scores[best]) best = i;
#ifdef NET_LABELS
    static const char *const labels[] = NET_LABELS;
    printf("%s: %s (score %.3f)\n", path, labels[best], scores[best]);
#else
    printf("%s: class %d (score %.3f)\n", path, best, scores[best]);
#endif
    return 0;
}

int main(int count, char **arguments) {
    int failed = count < 2;
    if (failed) fprintf(stderr, "usage: classify IMAGE...\n");
    for (int i = 1; i < count; i++) failed |= classify(arguments[i]);
    return failed;
}
