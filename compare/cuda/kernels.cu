// Each kernel reads its tensors once, and leaves its numbers in one launch. A warp takes one block at a time.
#include "compare/cuda/arguments.h"

namespace freebench::compare::cuda {

using Word = unsigned long long;
constexpr int kRun = 8;  // consecutive values that one thread loads at once

template <class To, class From>
FREEBENCH_ANYWHERE To with_bits_of(From from) {
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

FREEBENCH_ANYWHERE float from_float16(unsigned short bits) {
  const unsigned size = (bits & 0x7FFFU) << 13;
  const float value =
      size >= 0x0F800000U ? with_bits_of<float>(size | 0x7F800000U) : with_bits_of<float>(size) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -value : value;
}

FREEBENCH_ANYWHERE float from_bfloat16(unsigned short bits) {
  return with_bits_of<float>(static_cast<unsigned>(bits) << 16);
}

template <class Stored, int kCount>
struct alignas(kCount == 1 ? sizeof(Stored) : 16) Packed {
  Stored values[kCount];
};

template <class Stored, int kCount, class T, class Convert>
__device__ __forceinline__ void load_as(const void* data, long first, T (&into)[kCount], Convert convert) {
  const auto packed =
      *reinterpret_cast<const Packed<Stored, kCount>*>(static_cast<const Stored*>(data) + first);
  FREEBENCH_UNROLL
  for (int i = 0; i < kCount; ++i) into[i] = static_cast<T>(convert(packed.values[i]));
}

template <class T, int kCount>
__device__ __forceinline__ void load(const Side& side, long first, T (&into)[kCount]) {
  if (side.element == Element::kFloat16) {
    load_as<unsigned short>(side.data, first, into, [](unsigned short x) { return from_float16(x); });
  } else if (side.element == Element::kBFloat16) {
    load_as<unsigned short>(side.data, first, into, [](unsigned short x) { return from_bfloat16(x); });
  } else if (sizeof(T) == sizeof(float) || side.element == Element::kFloat32) {
    load_as<float>(side.data, first, into, [](float x) { return x; });
  } else {
    load_as<double>(side.data, first, into, [](double x) { return x; });
  }
}

FREEBENCH_ANYWHERE double combined(int index, double a, double b) {
  return index < slot::kLargest ? a + b : larger(a, b);
}

__device__ __forceinline__ double over_warp(int index, double value) {
  FREEBENCH_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = combined(index, value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

/// Numbers that are not negative are ordered as their bits are.
__device__ __forceinline__ void add_atomically(int index, double* to, double value) {
  if (with_bits_of<Word>(value) == 0) return;
  if (index < slot::kLargest) {
    atomicAdd(to, value);
  } else {
    atomicMax(reinterpret_cast<Word*>(to), with_bits_of<Word>(value));
  }
}

/// One thread's part of a whole block. False if T cannot hold its squares, or a value is not finite.
template <class T>
__device__ __forceinline__ bool add_quickly(const PairArguments& given, long first, double* row) {
  T own[slot::kCount]{};
  bool differs = false;
  FREEBENCH_UNROLL
  for (int offset = 0; offset < kBlock; offset += kWarp * kRun) {
    T as[kRun];
    T rs[kRun];
    load(given.actual, first + offset, as);
    load(given.reference, first + offset, rs);
    FREEBENCH_UNROLL
    for (int i = 0; i < kRun; ++i) {
      add_finite_pair(as[i], rs[i], given.wanted, own);
      differs |= as[i] != rs[i];
    }
  }
  constexpr T kLeast = sizeof(T) == sizeof(float) ? static_cast<T>(kLeastFloatSquares) : 0;
  if (!is_finite(own[slot::kError2] + own[slot::kReference2]) || (own[slot::kError2] < kLeast && differs) ||
      (own[slot::kReference2] < kLeast && own[slot::kLargest] > 0))
    return false;
  FREEBENCH_UNROLL
  for (int i = 0; i < slot::kCount; ++i) row[i] = combined(i, row[i], own[i]);
  return true;
}

/// The same part, one value at a time: for any values and strides, and for the last block.
__device__ __forceinline__ void add_with_care(const PairArguments& given, long first, double* row) {
  for (int i = 0; i < kBlock / kWarp; ++i) {
    long rest = first + (static_cast<long>(i / kRun) * kWarp * kRun) + (i % kRun);
    if (rest >= given.count) return;
    long in_actual = given.dims == 0 ? rest : 0;
    long in_reference = in_actual;
    FREEBENCH_UNROLL
    for (int dim = 0; dim < kMostDims; ++dim) {
      if (dim >= given.dims) continue;
      const long position = rest % given.sizes[dim];
      in_actual += position * given.actual.strides[dim];
      in_reference += position * given.reference.strides[dim];
      rest /= given.sizes[dim];
    }
    double a[1];
    double r[1];
    load(given.actual, in_actual, a);
    load(given.reference, in_reference, r);
    add_pair(a[0], r[0], given.wanted, row);
  }
}

__device__ __forceinline__ long first_of_warp() {
  return ((static_cast<long>(blockIdx.x) * blockDim.x) + threadIdx.x) / kWarp;
}
__device__ __forceinline__ long all_warps() { return static_cast<long>(gridDim.x) * blockDim.x / kWarp; }

template <class T>
__device__ __forceinline__ void measure(const PairArguments& given) {
  __shared__ double of_threads[slot::kCount + 1];
  const int thread = static_cast<int>(threadIdx.x);
  const long lane = thread % kWarp;
  if (thread <= slot::kCount) of_threads[thread] = 0;
  __syncthreads();

  double row[slot::kCount]{};
  double error2 = 0;
  double reference2 = 0;
  Word worst = 0;
  for (long first = first_of_warp() * kBlock; first < given.count; first += all_warps() * kBlock) {
    row[slot::kError2] = row[slot::kReference2] = 0;
    if (given.dims > 0 || first + kBlock > given.count || !add_quickly<T>(given, first + (lane * kRun), row))
      add_with_care(given, first + (lane * kRun), row);
    error2 += row[slot::kError2];
    reference2 += row[slot::kReference2];
    const auto of_error = with_bits_of<Word>(over_warp(slot::kError2, row[slot::kError2]));
    const auto of_reference = with_bits_of<Word>(over_warp(slot::kReference2, row[slot::kReference2]));
    worst = larger(worst, (of_error >> 32 << 32) | (of_reference >> 32));
  }
  row[slot::kError2] = error2;
  row[slot::kReference2] = reference2;

  FREEBENCH_UNROLL
  for (int i = 0; i < slot::kCount; ++i) {
    const double value = over_warp(i, row[i]);
    if (lane == 0) add_atomically(i, of_threads + i, value);
  }
  if (lane == 0) add_atomically(slot::kCount, of_threads + slot::kCount, with_bits_of<double>(worst));
  __syncthreads();
  if (thread <= slot::kCount) add_atomically(thread, given.row + thread, of_threads[thread]);
}

/// For pairs of at most 32 bits: two near values have an exact difference in float32, which most GPUs need.
extern "C" __global__ void __launch_bounds__(kThreads, 2) measure_float(const PairArguments given) {
  measure<float>(given);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) measure_double(const PairArguments given) {
  measure<double>(given);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) checksum(const ChecksumArguments given) {
  const unsigned lane = threadIdx.x % kWarp;
  for (long line = first_of_warp(); line * kChecksumLine < given.count; line += all_warps()) {
    const short* words = given.words + (line * kChecksumLine);
    const long count = given.count - (line * kChecksumLine);
    unsigned sum = 0;
    FREEBENCH_UNROLL
    for (unsigned offset = 0; offset < kChecksumLine; offset += kWarp * kRun) {
      const unsigned first = offset + (lane * kRun);
      if (long{first} + kRun <= count) {
        int run[kRun];
        load_as<short>(words, first, run, [](short x) { return x; });
        FREEBENCH_UNROLL
        for (int i = 0; i < kRun; ++i) sum += run[i] * checksum_weight(first + i);
      } else {
        for (unsigned i = first; long{i} < count; ++i) sum += words[i] * checksum_weight(i);
      }
    }
    FREEBENCH_UNROLL
    for (int distance = kWarp / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    if (lane == 0)
      atomicAdd(given.sums + (line / given.lines_per_sum),
                sum * checksum_weight(~static_cast<unsigned>(line % given.lines_per_sum)));
  }
}

}  // namespace freebench::compare::cuda
