// What one thread can do at best: read memory, or multiply and add in registers. See ceilings.py.

#include <stddef.h>

// Enough independent sums to hide the latency of an FMA, and few enough to stay in registers.
#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, SUMS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, SUMS = 24 };
#else
enum { LANES = 4, SUMS = 12 };
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef unsigned Words __attribute__((vector_size(4 * LANES)));
// Vectors in a cache line, and in what is read of one stream before the next.
enum { LINE = 64 / sizeof(Words), RUN = 4 * LINE };

// Adds up `bytes` of aligned memory, as `streams` equal parts that are read side by side.
// Unless `ahead` is 0, it prefetches so many bytes ahead.
unsigned sum(const Words *memory, size_t bytes, size_t streams, size_t ahead) {
    size_t part = bytes / sizeof(Words) / streams;
    Words sums[4] = {0};
    for (size_t at = 0; at < part; at += RUN)
        for (size_t stream = 0; stream < streams; stream++) {
            const Words *run = memory + stream * part + at;
            if (ahead)
                for (int i = 0; i < RUN; i += LINE) __builtin_prefetch((const char *)(run + i) + ahead);
            for (int i = 0; i < RUN; i++) sums[i % 4] += run[i];
        }
    Words all = sums[0] + sums[1] + sums[2] + sums[3];
    unsigned total = 0;
    for (int lane = 0; lane < LANES; lane++) total += all[lane];
    return total;
}

// Does `operations` in float32, of which a multiply-add is two.
float multiply_add(size_t operations, float factor, float term) {
    Vector sums[SUMS];
    for (int i = 0; i < SUMS; i++) sums[i] = (Vector){0} + term * i;
    for (size_t done = 0; done < operations; done += 2 * LANES * SUMS)
#pragma GCC unroll 24
        for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + term;
    for (int i = 1; i < SUMS; i++) sums[0] += sums[i];
    return sums[0][0];
}
