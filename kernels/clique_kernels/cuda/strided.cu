// Copies between a run of an array with any strides and contiguous memory.
#include "arguments.cuh"
#include "device.cuh"

namespace clique {

template <class Unit>
__device__ inline void copy_units(const Strided& call) {
  Unit* const packed = reinterpret_cast<Unit*>(call.packed);
  const u64 threads = u64(gridDim.x) * blockDim.x;
  for (u64 index = blockIdx.x * blockDim.x + threadIdx.x; index < call.count; index += threads) {
    u64 rest = call.start + index;
    u8* at = call.array;
    for (u32 axis = 0; axis + 1 < call.axis_count; ++axis) {
      at += i64(rest % call.axes[axis].length) * call.axes[axis].stride;
      rest /= call.axes[axis].length;
    }
    Unit* const element = reinterpret_cast<Unit*>(at + i64(rest) * call.axes[call.axis_count - 1].stride);
    if (call.unpack) *element = packed[index];
    else packed[index] = *element;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) strided(const __grid_constant__ Strided call) {
  switch (call.unit) {
    case 16: return copy_units<uint4>(call);
    case 8: return copy_units<u64>(call);
    case 4: return copy_units<u32>(call);
    case 2: return copy_units<u16>(call);
    default: return copy_units<u8>(call);
  }
}

}  // namespace clique
