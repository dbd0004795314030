// The graph's curves and arithmetic on single values, each under its name there.

INLINE float sigmoid_of(float x) { return __fdividef(1, 1 + __expf(-x)); }
INLINE float swish_of(float x) { return x * sigmoid_of(x); }
INLINE float tanh_of(float x) { return tanhf(x); }

// tanh(log(1 + e)) is n / (n + 2), with n = e (e + 2). From 20 on, that rounds to 1.
INLINE float mish_of(float x) {
  const float e = __expf(fminf(x, 20)), n = e * (e + 2);
  return x * __fdividef(n, n + 2);
}

INLINE float softplus_of(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }
INLINE float exp_of(float x) { return expf(x); }
INLINE float log_of(float x) { return logf(x); }
INLINE float erf_of(float x) { return erff(x); }
INLINE float sqrt_of(float x) { return sqrtf(x); }
INLINE float abs_of(float x) { return fabsf(x); }
INLINE float floor_of(float x) { return floorf(x); }
INLINE float ceil_of(float x) { return ceilf(x); }
INLINE float round_of(float x) { return rintf(x); }
INLINE float sign_of(float x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

INLINE float add_of(float x, float y) { return x + y; }
INLINE float subtract_of(float x, float y) { return x - y; }
INLINE float multiply_of(float x, float y) { return x * y; }
INLINE float divide_of(float x, float y) { return x / y; }
INLINE float power_of(float x, float y) { return y == 2 ? x * x : powf(x, y); }
INLINE float minimum_of(float x, float y) { return -max_or_nan(-x, -y); }
INLINE float maximum_of(float x, float y) { return max_or_nan(x, y); }
INLINE float less_of(float x, float y) { return x < y; }
INLINE float less_equal_of(float x, float y) { return x <= y; }
INLINE float equal_of(float x, float y) { return x == y; }
INLINE float second_of(float, float y) { return y; }
