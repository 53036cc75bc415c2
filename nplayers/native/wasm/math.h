/* What the exported kernels take from <math.h>, for WebAssembly with no C library. A function
 * that is not an instruction is imported from JavaScript's `Math`, if the model uses it. */

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite

#define INSTRUCTION(name)                                               \
    static inline double name(double x) { return __builtin_##name(x); } \
    static inline float name##f(float x) { return __builtin_##name##f(x); }

INSTRUCTION(fabs)
INSTRUCTION(sqrt)
INSTRUCTION(floor)
INSTRUCTION(ceil)
INSTRUCTION(rint)

#define FROM_MATH(name) __attribute__((import_module("Math"), import_name(#name)))
#define IMPORTED(name)                   \
    FROM_MATH(name) double name(double); \
    static inline float name##f(float x) { return (float)name(x); }

IMPORTED(exp)
IMPORTED(expm1)
IMPORTED(log)
IMPORTED(log1p)
IMPORTED(tanh)
IMPORTED(sin)
IMPORTED(cos)

FROM_MATH(pow) double pow(double, double);

/* JavaScript's gives NaN for 1 to the power of NaN or of infinity. */
static inline float powf(float x, float y) { return x == 1 ? 1 : (float)pow(x, y); }

/* JavaScript has none. This is the series 7.1.6 of Abramowitz and Stegun. */
static inline float erff(float x)
{
    if (fabsf(x) > 4) return x < 0 ? -1 : 1;
    double term = x, sum = x;
    for (int n = 3; fabs(term) > 1e-9 * fabs(sum); n += 2) sum += term *= 2.0 * x * x / n;
    return (float)(1.1283791670955126 * exp(-(double)x * x) * sum);
}
