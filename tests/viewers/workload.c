// Gives every viewer something of each kind to show: running, waiting, inlined and truncated
// stacks, hostile names, growing memory and marks. Usage: workload MARKS_FILE
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define FRAME __attribute__((noipa))
#define STAY() __asm__ volatile("" ::: "memory")

static volatile unsigned sink;
char *volatile memory;

static long long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static inline __attribute__((always_inline)) void mix(void) {
    for (int i = 0; i < 1000000; i++) sink += i;
}

FRAME void compute(int ms) {
    for (long long end = now_ns() + ms * 1000000LL; now_ns() < end;) mix();
}

FRAME void await_input(int ms) { poll(NULL, 0, ms); STAY(); }

FRAME void descend(int depth) {
    if (depth) descend(depth - 1); else poll(NULL, 0, 200);
    STAY();
}

// The script renames this function's symbol.
FRAME void *hostile(void *unused) {
    pthread_setname_np(pthread_self(), "<b>&\"';\x1b[2J\n]]>");
    poll(NULL, 0, 500);
    return unused;
}

int main(int argc, char **argv) {
    FILE *marks = argc > 1 ? fopen(argv[1], "a") : NULL;
    pthread_t thread;
    if (!marks || pthread_create(&thread, NULL, hostile, NULL)) return 1;
    long long start = now_ns();
    compute(800);
    fprintf(marks, "%lld %lld warm-up\nready\n", start, now_ns());
    fclose(marks);
    memset(memory = malloc(32 << 20), 1, 32 << 20);
    await_input(1200);
    descend(100);
    return pthread_join(thread, NULL);
}
