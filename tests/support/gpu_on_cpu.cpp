// Runs a generated GPU source, which is `kernels.h` in the build folder, one thread after another.
// `launch` takes what a driver takes. With -DPROGRAM it is a command, to build with sanitizers:
//     program KERNEL BLOCKS THREADS ARGUMENT...
// There an argument is a number, or @FILE for a buffer of exactly that file's bytes.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool before_barrier, reached_barrier;

#if defined(__METAL_VERSION__)

#define kernel
#define device
#define thread
#define constant
typedef _Float16 half;
template <typename To, typename From> To as_type(From x) { return __builtin_bit_cast(To, x); }

#else

static struct { unsigned x; } threadIdx, blockIdx;
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
// All threads run up to the one barrier. Then all run again, this time through it.
#define __syncthreads() if (before_barrier) { reached_barrier = true; return; }

#endif

#include "kernels.h"

#define ARGUMENT(type, i) (*(type *)arguments[i])

static void run_thread(bool is_matmul, u32 block, u32 threads, u32 number, void **arguments) {
#if defined(__METAL_VERSION__)
    dequantize(ARGUMENT(u8 *, 0), ARGUMENT(Words4 *, 1), block * threads + number);
#else
    blockIdx.x = block, threadIdx.x = number;
    if (is_matmul)
        matmul(ARGUMENT(u8 *, 0), ARGUMENT(Words4 *, 1), ARGUMENT(void *, 2), ARGUMENT(u64, 3),
               ARGUMENT(u64, 4), ARGUMENT(u64, 5));
    else
        dequantize(ARGUMENT(u8 *, 0), ARGUMENT(Words4 *, 1), ARGUMENT(u64, 2));
#endif
}

extern "C" void launch(const char *name, u32 first_block, u32 blocks, u32 threads,
                       void **arguments) {
    const bool is_matmul = !strcmp(name, "matmul");
    for (u32 block = first_block; block < blocks; block++) {
        before_barrier = true, reached_barrier = false;
        for (u32 i = 0; i < threads; i++) run_thread(is_matmul, block, threads, i, arguments);
        before_barrier = false;
        if (reached_barrier)
            for (u32 i = 0; i < threads; i++) run_thread(is_matmul, block, threads, i, arguments);
    }
}

#if defined(PROGRAM)
int main(int count, char **words) {
    u64 values[8], sizes[8] = {};
    void *arguments[8];
    char **given = words + 4;
    for (int i = 0; i < count - 4; i++) {
        arguments[i] = &values[i];
        if (given[i][0] != '@') {
            values[i] = strtoull(given[i], 0, 10);
            continue;
        }
        FILE *file = fopen(given[i] + 1, "rb");
        fseek(file, 0, SEEK_END), sizes[i] = ftell(file), rewind(file);
        values[i] = (u64)malloc(sizes[i]);
        if (fread((void *)values[i], 1, sizes[i], file) != sizes[i]) return 2;
        fclose(file);
    }
    launch(words[1], 0, atoi(words[2]), atoi(words[3]), arguments);
    for (int i = 0; i < count - 4; i++) {
        if (!sizes[i]) continue;
        FILE *file = fopen(given[i] + 1, "wb");
        fwrite((void *)values[i], 1, sizes[i], file);
        fclose(file), free((void *)values[i]);
    }
}
#endif
