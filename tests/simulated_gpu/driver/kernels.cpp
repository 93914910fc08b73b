// Compiled kernels, which cannot run here. The Python half replaces each before it is launched, so
// a launch that arrives is work that was not done, and is reported.
#include <cxxabi.h>
#include <dlfcn.h>

#include <set>

#include "simulator.h"

namespace {

LASTING(kernel_names, std::map<const void*, const char*>)
LASTING(reported, std::set<const void*>)

cudaError_t report_launch(const void* kernel) {
  LOCKED();
  if (reported().insert(kernel).second) {
    const char* mangled = kernel_names().count(kernel) ? kernel_names()[kernel] : "one without a name";
    const char* readable = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
    report_finding("kernel did not run: " + std::string(readable ? readable : mangled).substr(0, 200));
  }
  return cudaSuccess;
}

int not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

// This library's function of that name, in its latest version.
void* function_named(const std::string& name) {
  Dl_info own;
  dladdr((void*)not_supported, &own);
  void* library = dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  if (void* function = dlsym(library, (name + "_v2").c_str())) return function;
  if (void* function = dlsym(library, name.c_str())) return function;
  return (void*)not_supported;
}

}  // namespace

// nvcc's code calls these when a library is loaded, and around each launch.

EXPORT void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

EXPORT void __cudaRegisterFatBinaryEnd(void**) {}

EXPORT void __cudaUnregisterFatBinary(void**) {}

EXPORT void __cudaRegisterVar() {}

EXPORT void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  LOCKED();
  kernel_names()[kernel] = name;
}

EXPORT unsigned __cudaPushCallConfiguration() { return 0; }

EXPORT cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }

EXPORT cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(const void* kernel) { return report_launch(kernel); }

EXPORT cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t) {
  return report_launch(kernel);
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* kernel, void**) {
  return report_launch(kernel);
}

EXPORT cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

// Libraries look most of the driver's functions up by name.

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long,
                                                    cudaDriverEntryPointQueryResult* result) {
  *function = function_named(name);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

EXPORT CUresult cuGetProcAddress_v2(const char* name, void** function, int, cuuint64_t,
                                    CUdriverProcAddressQueryResult* result) {
  *function = function_named(name);
  if (result) *result = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}
