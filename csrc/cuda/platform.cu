// The host half of platform.cuh and hopper.cuh: the only file that calls the CUDA runtime.
#include <map>
#include <mutex>

#include "cuda/hopper.cuh"

namespace fastlm::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error in a fastlm kernel launch: ") +
                           cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_;
};

__global__ void probe() {}

// Has no multiprocessors if this build cannot run on the device.
Gpu inspect(int device) {
  const DeviceGuard guard(device);
  cudaFuncAttributes code;
  if (cudaFuncGetAttributes(&code, probe) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  int multiprocessors, shared_limit, major;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  // What counts is the target that the code was compiled for, which may be older than the card.
  return {multiprocessors, static_cast<size_t>(shared_limit), code.ptxVersion >= 90,
          code.ptxVersion == 90 && major == 9};
}

}  // namespace

const bool kOnGpu = true;
const int kRuntimeVersion = CUDART_VERSION;

std::string driver_problem() {
  int count;
  const cudaError_t status = cudaGetDeviceCount(&count);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

const Gpu& gpu_of(Stream stream) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::lock_guard lock(mutex);
  auto found = known.find(stream.device);
  if (found == known.end()) found = known.emplace(stream.device, inspect(stream.device)).first;
  decline_unless(found->second.multiprocessors > 0,
                 "this build has no code that this GPU and driver can run");
  return found->second;
}

TileMap map_tiles(const Tensor& tensor, int rows, Stream stream) {
  // The driver's library is not linked, so that the module loads on a machine without one.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  // The driver needs a context in this thread, which may have made no CUDA call yet.
  const DeviceGuard guard(stream.device);
  check(cudaSetDevice(stream.device));
  cuuint64_t sizes[4], strides[3];
  for (int dimension = 0; dimension < 4; ++dimension) sizes[3 - dimension] = tensor.shape[dimension];
  for (int dimension = 0; dimension < 3; ++dimension) {
    strides[2 - dimension] = tensor.stride[dimension] ? 2 * tensor.stride[dimension] : 16;
  }
  const cuuint32_t box[4] = {64, static_cast<cuuint32_t>(rows), 1, 1}, steps[4] = {1, 1, 1, 1};
  TileMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, tensor.data, sizes, strides, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  decline_unless(status == CUDA_SUCCESS, "the tensor memory accelerator cannot address this tensor");
  return map;
}

void launch_untyped(const void* kernel, const Grid& grid, Stream stream, void* arguments) {
  const Gpu& gpu = gpu_of(stream);
  const DeviceGuard guard(stream.device);
  if (grid.shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_limit));
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (gpu.has_clusters) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config = {grid.blocks,       grid.threads,
                                     grid.shared_bytes, static_cast<cudaStream_t>(stream.handle),
                                     attributes,        count};
  check(cudaLaunchKernelExC(&config, kernel, &arguments));
}

}  // namespace fastlm::cuda
