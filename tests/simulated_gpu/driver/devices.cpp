// GPUs and their contexts, CUDA's errors, and the memory that each process has on each GPU.
#include <dirent.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <fstream>
#include <set>
#include <sstream>
#include <vector>

#include "simulator.h"

namespace {

const long CONTEXT_BYTES = 100 << 20;
const int VERSION = 13000;

LASTING(visible_gpus, std::vector<int>)
LASTING(contexts, std::set<int>)
LASTING(own_bytes, std::map<int, long>)
pid_t initialized_by = 0;
thread_local cudaError_t last_error = cudaSuccess;

// An H100's.
int attribute(int name) {
  switch (name) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrUnifiedAddressing:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED: return setting("HAS_MPS");
    default: return 0;
  }
}

}  // namespace

// As in CUDA, the error stays until cudaGetLastError takes it.
cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t initialize() {
  LOCKED();
  if (initialized_by == 0) {
    initialized_by = getpid();
    if (const char* names = getenv("CUDA_VISIBLE_DEVICES")) {
      std::istringstream list(names);
      for (int gpu; list >> gpu && gpu >= 0 && gpu < setting("COUNT"); list.ignore())
        visible_gpus().push_back(gpu);
    } else {
      for (int gpu = 0; gpu < setting("COUNT"); gpu++) visible_gpus().push_back(gpu);
    }
  }
  if (initialized_by != getpid()) return fail(cudaErrorInitializationError);  // after a fork
  return visible_gpus().empty() ? fail(cudaErrorNoDevice) : cudaSuccess;
}

cudaError_t open_context(int device) {
  LOCKED();
  if (cudaError_t error = initialize()) return error;
  if (contexts().count(device)) return cudaSuccess;
  if (device < 0 || device >= int(visible_gpus().size())) return fail(cudaErrorInvalidDevice);
  if (setting("IS_EXCLUSIVE") && !setting("HAS_MPS") && used_bytes(gpu_of(device))) {
    return fail(cudaErrorDevicesUnavailable);
  }
  if (!charge(device, CONTEXT_BYTES)) return fail(cudaErrorMemoryAllocation);
  contexts().insert(device);
  return cudaSuccess;
}

int& current_device() {
  static thread_local int device = 0;
  return device;
}

int gpu_of(int device) { return visible_gpus().at(device); }

long total_bytes() { return setting("MEMORY_MIB") << 20; }

// Each process keeps its bytes on each GPU in the file memory/GPU-PID.
long used_bytes(int gpu) {
  std::string folder = shared_folder() + "/memory/";
  long sum = 0;
  DIR* files = opendir(folder.c_str());
  while (dirent* file = readdir(files)) {
    int its_gpu, pid;
    if (sscanf(file->d_name, "%d-%d", &its_gpu, &pid) != 2 || its_gpu != gpu) continue;
    bool is_alive = access(("/proc/" + std::to_string(pid) + "/exe").c_str(), F_OK) == 0;
    long nbytes = 0;
    if (is_alive) std::ifstream(folder + file->d_name) >> nbytes;
    sum += nbytes;
  }
  closedir(files);
  return sum;
}

bool charge(int device, long nbytes) {
  int gpu = gpu_of(device);
  if (nbytes > 0 && used_bytes(gpu) + nbytes > total_bytes()) return false;
  std::string name = std::to_string(gpu) + "-" + std::to_string(getpid());
  std::string draft = shared_folder() + "/" + name;
  std::ofstream(draft) << (own_bytes()[gpu] += nbytes);
  rename(draft.c_str(), (shared_folder() + "/memory/" + name).c_str());  // so no reader sees half
  return true;
}

// The runtime

EXPORT cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORT const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorDevicesUnavailable: return "CUDA-capable device(s) is/are busy or unavailable";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "an error of the simulated GPU";
  }
}

EXPORT const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

EXPORT cudaError_t cudaDriverGetVersion(int* version) {
  *version = VERSION;
  return cudaSuccess;
}

EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

EXPORT cudaError_t cudaGetDeviceCount(int* count) {
  cudaError_t error = initialize();
  *count = error ? 0 : visible_gpus().size();
  return error;
}

EXPORT cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return initialize();
}

EXPORT cudaError_t cudaSetDevice(int device) {
  if (cudaError_t error = open_context(device)) return error;
  current_device() = device;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (cudaError_t error = initialize()) return error;
  *properties = {};
  strcpy(properties->name, "NVIDIA H100 80GB HBM3");
  properties->totalGlobalMem = total_bytes();
  properties->uuid.bytes[15] = properties->pciBusID = gpu_of(device);
  properties->major = attribute(cudaDevAttrComputeCapabilityMajor);
  properties->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  properties->warpSize = attribute(cudaDevAttrWarpSize);
  properties->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  properties->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  properties->regsPerBlock = properties->regsPerMultiprocessor = 64 << 10;
  properties->l2CacheSize = 50 << 20;
  properties->unifiedAddressing = properties->canMapHostMemory = 1;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxGridSize[axis] = axis == 0 ? INT32_MAX : 65535;
    properties->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  *value = attribute(name);
  return initialize();
}

EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  IN_CONTEXT();
  *total = total_bytes();
  *free = total_bytes() - used_bytes(gpu_of(current_device()));
  return cudaSuccess;
}

// The driver. Its errors have the runtime's numbers, and a context is its device's index plus 1.

EXPORT CUresult cuInit(unsigned) { return CUresult(initialize()); }

EXPORT CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }

EXPORT CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }

EXPORT CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
  *value = attribute(name);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
  LOCKED();
  *context = contexts().count(current_device()) ? CUcontext(current_device() + 1L) : nullptr;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
  if (context) current_device() = uintptr_t(context) - 1;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device();
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = CUcontext(device + 1L);
  return CUresult(open_context(device));
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  LOCKED();
  *flags = 0;
  *is_active = contexts().count(device) && initialized_by == getpid();
  return CUDA_SUCCESS;
}
