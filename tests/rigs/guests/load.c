/* usage: load DISK
 *
 * Load a disk as the lines on standard input say. Each ends the flood before
 * it, and is answered with a line from "LOAD" to "END".
 *
 *   fill               write the whole area once
 *   write BYTES DEPTH  flood it with writes
 *   discard BYTES DEPTH
 *   sync RATE SECONDS  write 8 KiB and flush, so often a second, or flat out
 *                      if RATE is 0; answer with the microseconds of each
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/fs.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MIB = 1 << 20, AREA = 16 * MIB, SMALL = 8192, MOST = 100000 };

static int disk, depth;
static pid_t children[64];
static char buffer[MIB] __attribute__((aligned(4096)));
static long took[MOST];

static void require(int good)
{
    if (!good) {
        printf("LOAD FAILED: %m END\n");
        exit(1);
    }
}

static long now(void)
{
    struct timespec at;
    clock_gettime(CLOCK_MONOTONIC, &at);
    return at.tv_sec * 1000000 + at.tv_nsec / 1000;
}

/* The gaps keep the guest's kernel from merging requests. */
static void flood(int discards, int bytes)
{
    srand(getpid());
    for (;;) {
        uint64_t span[] = {rand() % (AREA / bytes / 2) * bytes * 2, bytes};
        require(discards ? !ioctl(disk, BLKDISCARD, span)
                         : pwrite(disk, buffer, bytes, span[0]) == bytes);
    }
}

static int write_and_flush(int rate, int seconds)
{
    long end = now() + seconds * 1000000L;
    int count = 0;

    for (long began; (began = now()) < end && count < MOST; count++) {
        require(pwrite(disk, buffer, SMALL, count * SMALL % AREA) == SMALL);
        require(!fdatasync(disk));
        took[count] = now() - began;
        if (rate && took[count] < 1000000 / rate)
            usleep(1000000 / rate - took[count]);
    }
    return count;
}

int main(int argc, char **argv)
{
    char line[80] = "", verb[80];

    require(argc == 2 && (disk = open(argv[1], O_RDWR | O_DIRECT)) >= 0);
    memset(buffer, 'x', MIB);
    do {
        int a = 0, b = 0, count = 0;

        for (int i = 0; i < depth; i++)
            kill(children[i], SIGKILL);
        for (; depth; depth--)
            wait(NULL);
        *verb = 0;
        sscanf(line, "%s %d %d", verb, &a, &b);
        if (!strcmp(verb, "fill")) {
            for (int at = 0; at < AREA; at += MIB)
                require(pwrite(disk, buffer, MIB, at) == MIB);
            require(!fdatasync(disk));
        } else if (!strcmp(verb, "sync")) {
            count = write_and_flush(a, b);
        } else {
            for (; depth < b; depth++)
                if (!(children[depth] = fork()))
                    flood(!strcmp(verb, "discard"), a);
        }
        printf("LOAD");
        for (int i = 0; i < count; i++)
            printf(" %ld", took[i]);
        puts(" END");
        fflush(stdout);
    } while (fgets(line, sizeof line, stdin));
}
