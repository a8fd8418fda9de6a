// Shared by all kernels. There are no includes, so that NVRTC needs no toolkit.
//
// Every kernel runs in blocks of BLOCK threads and takes one struct whose fields are all 8 bytes wide,
// which is how ../runtime.py packs it. Sums run in a fixed order with no atomics, so results repeat.

typedef long long Int;

constexpr int BLOCK = 256;
constexpr int WARP = 32;
constexpr int MAX_SEGMENTS = 16;
constexpr float LOWEST = -3.402823466e38f;

// A float32 or bfloat16 tensor of up to three dimensions, with any strides.
struct Strided {
  const void* data;
  Int bfloat16;
  Int stride[3];

  __device__ float at(Int i, Int j = 0, Int k = 0) const {
    const Int offset = i * stride[0] + j * stride[1] + k * stride[2];
    if (bfloat16) return __uint_as_float(unsigned(static_cast<const unsigned short*>(data)[offset]) << 16);
    return static_cast<const float*>(data)[offset];
  }
};

// Levels side by side: segment s is the columns from start[s] to start[s + 1].
struct Segments {
  Int count;
  Int start[MAX_SEGMENTS + 1];

  __device__ Int width() const { return start[count]; }

  __device__ int holding(Int column) const {
    int segment = 0;
    while (column >= start[segment + 1]) ++segment;
    return segment;
  }
};

// The threads that share one task: a warp for a short row, the whole block for a long one.
struct Team {
  int size;
  int member;
  Int task;

  __device__ explicit Team(Int threads)
      : size(int(threads)), member(threadIdx.x % size), task(Int(blockIdx.x) * (BLOCK / size) + threadIdx.x / size) {}

  // Every member gets the same result.
  template <class Combine>
  __device__ float reduce(float value, Combine combine) const {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    if (size == WARP) return value;
    __shared__ float of_warp[BLOCK / WARP];
    __syncthreads();  // an earlier reduction may still be reading
    if (member % WARP == 0) of_warp[member / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < BLOCK / WARP; ++warp) value = combine(value, of_warp[warp]);
    return value;
  }

  __device__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }

  __device__ float max(float value) const {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }
};

// A sum of exponentials, gathered in one pass as sum * exp(top) so that it cannot overflow.
struct ExpSum {
  float top = LOWEST;
  float sum = 0;

  __device__ void add(float exponent, float count = 1) {
    const float ratio = expf(-fabsf(exponent - top));
    sum = exponent > top ? sum * ratio + count : sum + count * ratio;
    top = fmaxf(top, exponent);
  }

  __device__ void merge(const Team& team) {
    const float highest = team.max(top);
    sum = team.sum(sum * expf(top - highest));
    top = highest;
  }

  __device__ float log() const { return top + logf(sum); }
};
