// The GPU kernels, in the C++ that NVRTC, hipRTC and Metal all take. They need no toolkit headers.
// c_source.py puts the sizes before this text, and the format's `dequantize_piece` after it.

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
struct alignas(8) Words2 { u32 word[2]; };
struct alignas(16) Words4 { u32 word[4]; };

#if defined(__METAL_VERSION__)

typedef unsigned long u64;
#define FUNCTION static inline
#define CODEBOOK constant
#define GLOBAL device
#define CONSTANT constant
#define LOCAL thread
FUNCTION float as_float(u32 bits) { return as_type<float>(bits); }
FUNCTION u32 bits_of(float x) { return as_type<u32>(x); }
FUNCTION float from_float16(u32 bits) { return (float)as_type<half>((u16)bits); }
FUNCTION u32 to_float16(float x) { return as_type<u16>((half)x); }

#else

typedef unsigned long long u64;
#define FUNCTION static __device__ __forceinline__
#define CODEBOOK static __device__ const
#define GLOBAL
#define CONSTANT
#define LOCAL
FUNCTION float as_float(u32 bits) { return __uint_as_float(bits); }
FUNCTION u32 bits_of(float x) { return __float_as_uint(x); }

#if defined(__CUDA_ARCH__)
FUNCTION float from_float16(u32 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)bits));
    return x;
}
FUNCTION u32 to_float16(float x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#else
FUNCTION float from_float16(u32 bits) { return __builtin_bit_cast(_Float16, (u16)bits); }
FUNCTION u32 to_float16(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
#endif

#endif

FUNCTION float from_bfloat16(u32 bits) { return as_float(bits << 16); }

// To the nearest, and ties to even, as torch rounds.
FUNCTION u32 to_bfloat16(float x) {
    const u32 bits = bits_of(x);
    const bool is_nan = (bits & 0x7FFFFFFFu) > 0x7F800000u;
    return is_nan ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
}

// `to_word` makes word `i` of the dense type from floats, and `from_words` gives float `i` back.
#if defined(FLOAT32)

FUNCTION u32 to_word(const LOCAL float *w, u32 i) { return bits_of(w[i]); }
FUNCTION float from_words(Words4 words, u32 i) { return as_float(words.word[i]); }

#else

#if defined(FLOAT16)
#define NARROW to_float16
#define WIDEN from_float16
#define NARROW_PAIR "cvt.rn.f16x2.f32 %0, %1, %2;"
#else
#define NARROW to_bfloat16
#define WIDEN from_bfloat16
#define NARROW_PAIR "cvt.rn.bf16x2.f32 %0, %1, %2;"
#endif

FUNCTION u32 to_word(const LOCAL float *w, u32 i) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    u32 word;  // PTX takes the high half first.
    asm(NARROW_PAIR : "=r"(word) : "f"(w[2 * i + 1]), "f"(w[2 * i]));
    return word;
#else
    return NARROW(w[2 * i]) | NARROW(w[2 * i + 1]) << 16;
#endif
}
FUNCTION float from_words(Words4 words, u32 i) { return WIDEN(words.word[i / 2] >> i % 2 * 16); }

#endif

// A piece is the 16 weights that one thread makes: this gives piece `t` of the block at `p`.
FUNCTION void dequantize_piece(const GLOBAL u8 *p, u32 t, LOCAL float *w);

// Dense values move in runs of 16 bytes. The runs of two neighbouring pieces alternate, so each
// store of a pair of threads fills a whole 32-byte sector of the GPU's cache.
#define RUNS (16 / RUN)
FUNCTION u64 first_run(u64 piece) { return piece / 2 * (2 * RUNS) + piece % 2; }

FUNCTION void store_piece(const GLOBAL u8 *packed, GLOBAL Words4 *out, u64 piece) {
    float w[16];
    dequantize_piece(packed + piece / BLOCK_PIECES * BLOCK_BYTES, (u32)piece % BLOCK_PIECES, w);
    out += first_run(piece);
#pragma unroll
    for (u32 run = 0; run < RUNS; run++) {
        Words4 words;
#pragma unroll
        for (u32 i = 0; i < 4; i++) words.word[i] = to_word(w, 4 * run + i);
        out[2 * run] = words;
    }
}

#if defined(__METAL_VERSION__)

// torch starts exactly one thread for each piece.
kernel void dequantize(const device u8 *packed [[buffer(0)]], device Words4 *out [[buffer(1)]],
                   u32 piece [[thread_position_in_grid]]) {
    store_piece(packed, out, piece);
}

#else

extern "C" __global__ void __launch_bounds__(THREADS)
dequantize(const u8 *__restrict__ packed, Words4 *__restrict__ out, u64 pieces) {
    const u64 piece = (u64)blockIdx.x * THREADS + threadIdx.x;
    if (piece < pieces) store_piece(packed, out, piece);
}

// out[tokens, rows] = x[tokens, width] @ weight[rows, width].T, summed in float32.
// LANES threads share a row, and each weight is dequantized once for all the tokens. The lanes' sums
// meet in shared memory, which works alike for warps of 32 and of 64.
extern "C" __global__ void __launch_bounds__(THREADS)
matmul(const u8 *__restrict__ packed, const Words4 *__restrict__ x, void *__restrict__ out,
       u64 rows, u64 width, u64 tokens) {
    __shared__ float lane_sums[THREADS / LANES][MAX_TOKENS][LANES + 1];  // One more spreads banks.
    const u32 lane = threadIdx.x % LANES, local_row = threadIdx.x / LANES, pieces = width / 16;
    const u64 row = (u64)blockIdx.x * (THREADS / LANES) + local_row;

    float sums[MAX_TOKENS] = {};
    if (row < rows) {
        const u8 *p = packed + (row * (pieces / BLOCK_PIECES) + lane / BLOCK_PIECES) * BLOCK_BYTES;
        for (u32 piece = lane; piece < pieces; piece += LANES) {
            float w[16];
            dequantize_piece(p, lane % BLOCK_PIECES, w);
            p += LANES / BLOCK_PIECES * BLOCK_BYTES;
            const Words4 *runs = x + first_run(piece);
#pragma unroll
            for (u32 token = 0; token < MAX_TOKENS; token++, runs += pieces * RUNS) {
                if (token >= (u32)tokens) break;
#pragma unroll
                for (u32 run = 0; run < RUNS; run++) {
                    const Words4 words = runs[2 * run];
#pragma unroll
                    for (u32 i = 0; i < RUN; i++)
                        sums[token] += w[RUN * run + i] * from_words(words, i);
                }
            }
        }
    }
#pragma unroll
    for (u32 token = 0; token < MAX_TOKENS; token++) lane_sums[local_row][token][lane] = sums[token];
    __syncthreads();

    const u32 token = lane;
    if (row >= rows || token >= tokens) return;
    float total = 0;
#pragma unroll
    for (u32 i = 0; i < LANES; i++) total += lane_sums[local_row][token][i];
#if defined(FLOAT32)
    ((float *)out)[token * rows + row] = total;
#else
    ((u16 *)out)[token * rows + row] = NARROW(total);
#endif
}

#endif
