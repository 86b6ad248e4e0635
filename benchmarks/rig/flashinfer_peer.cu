// FlashInfer's kernels for bfloat16, launched by its own code, with two hooks. It sizes its grids
// for a whole GPU, and its spins have no time limit, so ranks that share a GPU would deadlock. One
// hook tells it how many multiprocessors to plan for. The other shows a grid without launching it.
#include <cuda_runtime.h>
#include <tvm/ffi/container/array.h>

#include "flashinfer/norm.cuh"
#include "tvm_ffi_utils.h"

namespace hooks {

int* multiprocessors;  // where FlashInfer keeps the count, which it asks for once
bool dry;
int blocks, threads, cluster;
int together;  // how many such blocks fit on a multiprocessor

cudaError_t attribute(int* value, cudaDeviceAttr which, int device) {
  if (which == cudaDevAttrMultiProcessorCount && !multiprocessors) multiprocessors = value;
  return cudaDeviceGetAttribute(value, which, device);
}

template <typename Kernel, typename... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, Kernel kernel, Arguments... arguments) {
  if (!dry) return cudaLaunchKernelEx(config, kernel, arguments...);
  blocks = config->gridDim.x;
  threads = config->blockDim.x;
  cluster = config->attrs[1].val.clusterDim.x;
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(&together, kernel, threads, 0);
}

}  // namespace hooks

#define cudaDeviceGetAttribute hooks::attribute
#define cudaLaunchKernelEx hooks::launch
#include "flashinfer/comm/trtllm_allreduce_fusion.cuh"
#undef cudaDeviceGetAttribute
#undef cudaLaunchKernelEx

namespace {

namespace fusion = flashinfer::trtllm_allreduce_fusion;
using Pattern = fusion::AllReduceFusionPattern;
using Number = __nv_bfloat16;
using Parameters = fusion::AllReduceFusionParams<Number>;
using tvm::ffi::Optional;

// With sums in float32 and dependent launch, as vLLM calls it.
template <Pattern pattern>
cudaError_t start(const Parameters& p) {
  switch (p.nranks) {
    case 2: return fusion::allreduce_fusion_kernel_launcher<pattern, Number, 2, true>(p, true);
    case 4: return fusion::allreduce_fusion_kernel_launcher<pattern, Number, 4, true>(p, true);
    case 8: return fusion::allreduce_fusion_kernel_launcher<pattern, Number, 8, true>(p, true);
    default: return cudaErrorNotSupported;
  }
}

// Fused if it is given a weight. After a dry call it returns the grid.
tvm::ffi::Array<int64_t> all_reduce(TensorView workspace, int64_t rank, int64_t size, TensorView x,
                                    TensorView out, Optional<TensorView> residual,
                                    Optional<TensorView> new_residual, Optional<TensorView> weight,
                                    double eps, bool one_shot, bool early, int64_t multiprocessors,
                                    bool dry) {
  fusion::get_sm_count();
  TVM_FFI_ICHECK(hooks::multiprocessors) << "there is no GPU";
  *hooks::multiprocessors = multiprocessors;
  hooks::dry = dry;
  Parameters p{};
  p.nranks = size;
  p.rank = rank;
  p.size = x.numel();
  p.hidden_dim = x.size(1);
  p.workspace = static_cast<void**>(workspace.data_ptr());
  p.allreduce_in = x.data_ptr();
  p.use_oneshot = one_shot;
  p.trigger_completion_at_end = !early;
  p.stream = get_stream(x.device());
  cudaError_t status;
  if (weight.has_value()) {
    p.pattern = Pattern::kARResidualRMSNorm;
    p.norm_out = out.data_ptr();
    p.residual_in = residual.value().data_ptr();
    p.residual_out = new_residual.value().data_ptr();
    p.rms_gamma = weight.value().data_ptr();
    p.rms_eps = eps;
    status = start<Pattern::kARResidualRMSNorm>(p);
  } else {
    p.pattern = Pattern::kAllReduce;
    p.allreduce_out = out.data_ptr();
    status = start<Pattern::kAllReduce>(p);
  }
  TVM_FFI_ICHECK(status == cudaSuccess) << cudaGetErrorString(status);
  return {hooks::blocks, hooks::threads, hooks::cluster, hooks::together};
}

void add_and_norm(TensorView x, TensorView residual, TensorView weight, double eps) {
  const auto data = [](TensorView tensor) { return static_cast<Number*>(tensor.data_ptr()); };
  const uint32_t tokens = x.size(0), hidden = x.size(1);
  const cudaError_t status =
      flashinfer::norm::FusedAddRMSNorm(data(x), data(residual), data(weight), tokens, hidden,
                                        hidden, hidden, eps, true, get_stream(x.device()));
  TVM_FFI_ICHECK(status == cudaSuccess) << cudaGetErrorString(status);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(all_reduce, all_reduce);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_and_norm, add_and_norm);
