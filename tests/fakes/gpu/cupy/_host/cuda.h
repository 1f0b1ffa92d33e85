// What NVRTC gives a kernel without any header. It includes none itself, to compile quickly.
#include "grid.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

typedef decltype(sizeof 0) size_t;
const int warpSize = 32;

#define UNARY(op) \
    inline double op(double x) { return __builtin_##op(x); } \
    inline float op(float x) { return __builtin_##op##f(x); } \
    inline float op##f(float x) { return __builtin_##op##f(x); }
#define BINARY(op) \
    inline double op(double x, double y) { return __builtin_##op(x, y); } \
    inline float op(float x, float y) { return __builtin_##op##f(x, y); } \
    inline float op##f(float x, float y) { return __builtin_##op##f(x, y); }
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cbrt) UNARY(ceil)
UNARY(cos) UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(fabs)
UNARY(floor) UNARY(lgamma) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(nearbyint)
UNARY(rint) UNARY(round) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(trunc)
BINARY(atan2) BINARY(copysign) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(hypot)
BINARY(nextafter) BINARY(pow) BINARY(remainder)
#undef UNARY
#undef BINARY

#define FOR_FLOAT(T) \
    inline bool isnan(T x) { return __builtin_isnan(x); } \
    inline bool isinf(T x) { return __builtin_isinf(x); } \
    inline bool isfinite(T x) { return __builtin_isfinite(x); } \
    inline bool signbit(T x) { return __builtin_signbit(x); } \
    inline T abs(T x) { return fabs(x); } \
    inline T min(T x, T y) { return fmin(x, y); } \
    inline T max(T x, T y) { return fmax(x, y); } \
    inline T rsqrt(T x) { return 1 / sqrt(x); }
#define FOR_INTEGER(T) \
    inline T abs(T x) { return x < 0 ? -x : x; } \
    inline T min(T x, T y) { return x < y ? x : y; } \
    inline T max(T x, T y) { return x < y ? y : x; }
FOR_FLOAT(float) FOR_FLOAT(double)
FOR_INTEGER(int) FOR_INTEGER(unsigned) FOR_INTEGER(long long) FOR_INTEGER(unsigned long long)
#undef FOR_FLOAT
#undef FOR_INTEGER

inline float rsqrtf(float x) { return rsqrt(x); }
inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

// Threads take turns, and only at barriers.
template <class T> T atomicAdd(T* to, T x) { T old = *to; *to = old + x; return old; }
template <class T> T atomicExch(T* to, T x) { T old = *to; *to = x; return old; }
inline void __threadfence() {}
inline void __syncthreads() { host::wait_for_block(); }
inline void __syncwarp(unsigned = ~0u) { host::wait_for_warp(); }

template <class T> T __shfl_sync(unsigned, T value, int lane) {
    host::Word word = 0;
    __builtin_memcpy(&word, &value, sizeof value);
    word = host::exchange(word, lane);
    __builtin_memcpy(&value, &word, sizeof value);
    return value;
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned by) {
    return __shfl_sync(mask, value, host::lane() + by < 32 ? host::lane() + by : host::lane());
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, host::lane() ^ bits);
}

namespace host {

// Inline PTX becomes a call to one of these.
inline float cvt_f32_f16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
inline unsigned short cvt_rn_f16_f64(double x) {
    return __builtin_bit_cast(unsigned short, (_Float16)x);
}
inline unsigned short cvt_rn_f16_f32(float x) { return cvt_rn_f16_f64(x); }

template <class T> constexpr char kind = __is_class(T) ? 'V' : 'i';
template <> constexpr char kind<float> = 'f';
template <> constexpr char kind<double> = 'f';

template <class T> constexpr Parameter parameter = {'v', kind<T>, sizeof(T)};
template <class T> constexpr Parameter parameter<T*> = {'w', kind<T>, sizeof(T)};
template <class T> constexpr Parameter parameter<const T*> = {'r', kind<T>, sizeof(T)};

template <class T> T take(const Word*& next) {
    T value;
    __builtin_memcpy(&value, next++, sizeof value);
    return value;
}

template <auto kernel> struct Entry;
template <class... P, void (*kernel)(P...)> struct Entry<kernel> {
    static constexpr Parameter parameters[] = {parameter<P>..., {}};
    Entry(P... values) { kernel(values...); }
    static void run(const Word* next) { Entry{take<P>(next)...}; }  // braces keep the order
};

}  // namespace host

#define HOST_ENTRY(name) \
    void host::run_thread(const Word* arguments) { Entry<name>::run(arguments); } \
    EXPORTED const host::Parameter* host_parameters() { return host::Entry<name>::parameters; }
