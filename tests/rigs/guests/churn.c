/* usage: churn DISK SEED
 *
 * Write, zero and discard at random, round after round. Each round begins by
 * scattering the disk's clusters, and ends by checking every block.
 */
#define _GNU_SOURCE
#include <endian.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <scsi/sg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { BLOCK = 4096, CLUSTER = 16, MOST = 256, UNKNOWN = -1 };
enum { WRITE, ZERO, UNMAP, DISCARD, KINDS };

static int disk, is_scsi, blocks, writes;
static int *expected;
static int buffer[MOST][BLOCK / sizeof(int)] __attribute__((aligned(BLOCK)));

static void require(int good, const char *what, int block)
{
    if (!good) {
        printf("CHURN FAILED: %s at block %d: %m\n", what, block);
        exit(1);
    }
}

/* Linux does not send WRITE SAME with the UNMAP bit to this disk by itself. */
static int unmap_scsi(uint64_t sector, uint32_t sectors)
{
    static char zeros[512];
    unsigned char command[16] = {0x93, 0x08};
    sg_io_hdr_t request = {
        .interface_id = 'S', .dxfer_direction = SG_DXFER_TO_DEV,
        .cmd_len = sizeof command, .cmdp = command,
        .dxfer_len = sizeof zeros, .dxferp = zeros,
    };
    sector = htobe64(sector);
    sectors = htobe32(sectors);
    memcpy(command + 2, &sector, sizeof sector);
    memcpy(command + 10, &sectors, sizeof sectors);
    return !ioctl(disk, SG_IO, &request) && !request.status;
}

static void act(int kind, int first, int count)
{
    uint64_t span[] = {(uint64_t)first * BLOCK, (uint64_t)count * BLOCK};
    int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, now = 0;

    if (kind == WRITE) {
        now = ++writes;
        for (int i = 0; i < count; i++)
            buffer[i][0] = now;
        require(pwrite(disk, buffer, span[1], span[0]) == (ssize_t)span[1],
                "write", first);
    } else if (kind == DISCARD) {
        now = UNKNOWN;
        require(!ioctl(disk, BLKDISCARD, span), "discard", first);
    } else if (kind == UNMAP && is_scsi) {
        require(unmap_scsi(span[0] / 512, span[1] / 512), "unmap", first);
    } else if (kind == ZERO || fallocate(disk, punch, span[0], span[1])) {
        require(!ioctl(disk, BLKZEROOUT, span), "zero", first);
    }
    for (int i = 0; i < count; i++)
        expected[first + i] = now;
}

static void one_round(void)
{
    int clusters = blocks / CLUSTER, start = rand();

    act(UNMAP, 0, blocks);
    /* The stride is a prime, so every cluster has its turn. */
    for (int i = 0; i < clusters; i++)
        act(WRITE, (start % clusters + i * 389) % clusters * CLUSTER, CLUSTER);
    act(UNMAP, rand() % (blocks / 2), blocks / 2);
    for (int first = 0; first < blocks; first += MOST)
        act(WRITE, first, MOST);
    for (int i = 0; i < 200; i++) {
        int kind = rand() % KINDS, count = 1 + rand() % MOST;
        act(kind, rand() % (blocks - count), count);
    }
    require(!fsync(disk), "flush", 0);
    for (int block = 0; block < blocks; block++) {
        if (block % MOST == 0)
            require(pread(disk, buffer, sizeof buffer, (off_t)block * BLOCK)
                    == sizeof buffer, "read", block);
        require(expected[block] == UNKNOWN
                || expected[block] == buffer[block % MOST][0], "data", block);
    }
}

int main(int argc, char **argv)
{
    require(argc == 3, "usage", 0);
    disk = open(argv[1], O_RDWR | O_DIRECT);
    require(disk >= 0, "open", 0);
    is_scsi = !strncmp(argv[1], "/dev/sd", 7);
    blocks = lseek(disk, 0, SEEK_END) / BLOCK;
    expected = calloc(blocks, sizeof *expected);
    srand(atoi(argv[2]));
    for (;;) {
        one_round();
        puts("CHURN ROUND");
        fflush(stdout);
    }
}
