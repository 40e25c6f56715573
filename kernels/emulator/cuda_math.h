// CUDA's scalar functions. The fast, approximate ones are exact here.
#pragma once

#define WB_UNARY(name)                      \
  extern "C" float name##f(float) noexcept; \
  extern "C" double name(double) noexcept;
#define WB_BINARY(name)                            \
  extern "C" float name##f(float, float) noexcept; \
  extern "C" double name(double, double) noexcept;
WB_UNARY(sqrt)
WB_UNARY(exp)
WB_UNARY(exp2)
WB_UNARY(expm1)
WB_UNARY(log)
WB_UNARY(log2)
WB_UNARY(log1p)
WB_UNARY(sin)
WB_UNARY(cos)
WB_UNARY(tan)
WB_UNARY(tanh)
WB_UNARY(erf)
WB_UNARY(fabs)
WB_UNARY(floor)
WB_UNARY(ceil)
WB_UNARY(trunc)
WB_UNARY(rint)
WB_UNARY(round)
WB_BINARY(pow)
WB_BINARY(fmin)
WB_BINARY(fmax)
WB_BINARY(fmod)
WB_BINARY(copysign)

WB_VERB float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
WB_VERB double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
WB_VERB float rsqrtf(float x) { return float(1. / sqrt(x)); }
WB_VERB double rsqrt(double x) { return 1. / sqrt(x); }
WB_VERB float __expf(float x) { return expf(x); }
WB_VERB float __logf(float x) { return logf(x); }
WB_VERB float __log2f(float x) { return log2f(x); }
WB_VERB float __sinf(float x) { return sinf(x); }
WB_VERB float __cosf(float x) { return cosf(x); }
WB_VERB float __frcp_rn(float x) { return 1.f / x; }
WB_VERB float __fdividef(float a, float b) { return a / b; }
WB_VERB float __fadd_rn(float a, float b) { return a + b; }
WB_VERB float __fmul_rn(float a, float b) { return a * b; }
WB_VERB float __fdiv_rn(float a, float b) { return a / b; }
WB_VERB void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
WB_VERB bool isnan(double x) { return x != x; }
WB_VERB bool isinf(double x) { return __builtin_isinf(x); }
WB_VERB bool isfinite(double x) { return __builtin_isfinite(x); }

template <class T>
WB_VERB constexpr T abs(T x) {
  return x < 0 ? -x : x;
}
template <class A, class B>
WB_VERB constexpr auto min(A a, B b) -> decltype(true ? +a : +b) {
  return b < a || a != a ? b : a;
}
template <class A, class B>
WB_VERB constexpr auto max(A a, B b) -> decltype(true ? +a : +b) {
  return b > a || a != a ? b : a;
}

WB_VERB int __popc(unsigned x) { return __builtin_popcount(x); }
WB_VERB int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
WB_VERB int __ffs(int x) { return __builtin_ffs(x); }
WB_VERB int __clz(int x) { return x ? __builtin_clz(x) : 32; }
WB_VERB unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
WB_VERB unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return ((unsigned long long)high << 32 | low) >> (by & 31);
}
WB_VERB unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i)
    result |= unsigned(bytes >> (choice >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

#define WB_REINTERPRET(name, To, From) \
  WB_VERB To name(From from) { return __builtin_bit_cast(To, from); }
WB_REINTERPRET(__float_as_uint, unsigned, float)
WB_REINTERPRET(__float_as_int, int, float)
WB_REINTERPRET(__uint_as_float, float, unsigned)
WB_REINTERPRET(__int_as_float, float, int)
WB_REINTERPRET(__double_as_longlong, long long, double)
WB_REINTERPRET(__longlong_as_double, double, long long)
