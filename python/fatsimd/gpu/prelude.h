/* One source for OpenCL C and CUDA. A kernel is C99 with the names below, and includes nothing:
 *
 *     KERNEL twice(GLOBAL float *x, int32_t n) { if (ITEM < n) x[ITEM] *= 2.0f; }
 *
 * SHARED declares a work-group's array at a kernel's top level, and IN_SHARED qualifies a pointer into one.
 * Every item of a group must reach each BARRIER, which orders global memory within the group too. */
#ifdef __OPENCL_VERSION__

#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define double_bits(x) as_ulong((double)(x))
#define bits_double(x) as_double((ulong)(x))
#endif

#define KERNEL __kernel void
#define FUNCTION static inline
#define GLOBAL __global
#define CONSTANT __constant
#define SHARED __local
#define IN_SHARED __local
#define RESTRICT restrict
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define GROUP ((int)get_group_id(0))
#define GROUP_SIZE ((int)get_local_size(0))
#define IN_GROUP ((int)get_local_id(0))

typedef char int8_t;
typedef long int64_t;
typedef ulong uint64_t;

#define float_bits(x) as_uint((float)(x))
#define bits_float(x) as_float((uint)(x))
#define leading_zeros64(x) ((int)clz((ulong)(x)))
#define multiply_high64(a, b) mul_hi((ulong)(a), (ulong)(b))
#define count_up(counter) atomic_inc(counter)
#define fabsf fabs
#define floorf floor
#define fmaf fma
#define sqrtf sqrt

#else

#define KERNEL extern "C" __global__ void
#define FUNCTION static __device__ inline
#define GLOBAL
#define CONSTANT static __device__ const
#define SHARED __shared__
#define IN_SHARED
#define RESTRICT __restrict__
#define BARRIER() __syncthreads()
#define GROUP ((int)blockIdx.x)
#define GROUP_SIZE ((int)blockDim.x)
#define IN_GROUP ((int)threadIdx.x)

typedef signed char int8_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define float_bits(x) __float_as_uint(x)
#define bits_float(x) __uint_as_float(x)
#define double_bits(x) ((uint64_t)__double_as_longlong(x))
#define bits_double(x) __longlong_as_double((int64_t)(x))
#define leading_zeros64(x) __clzll((int64_t)(x))
#define multiply_high64(a, b) __umul64hi(a, b)
#define count_up(counter) atomicAdd(counter, 1u)

#endif

typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;

#define ITEM ((int64_t)GROUP * GROUP_SIZE + IN_GROUP)

#line 1
