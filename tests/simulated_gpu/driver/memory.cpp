// Device memory and pinned memory. Both are pages of the host, which cost nothing until written.
#include <sys/mman.h>

#include <cstring>

#include "simulator.h"

namespace {

const size_t GRANULARITY = 2 << 20, PAGE = 4096;
const int PINNED = -1;

struct Block {
  size_t nbytes;
  int device;  // or PINNED
};

// What cuMemCreate makes. It lasts until it is released and no address maps it.
struct Physical {
  Block block;
  int references;
};

LASTING(blocks, std::map<uintptr_t, Block>)
LASTING(mapped, std::map<uintptr_t, Physical*>)

const Block* block_at(const void* pointer) {
  auto after = blocks().upper_bound(uintptr_t(pointer));
  if (after == blocks().begin()) return nullptr;
  auto& [start, block] = *--after;
  return uintptr_t(pointer) < start + block.nbytes ? &block : nullptr;
}

void* new_block(size_t nbytes, int device, int protection = PROT_READ | PROT_WRITE) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(nullptr, nbytes + GRANULARITY, protection, flags, -1, 0);
  if (pages == MAP_FAILED) abort();
  uintptr_t start = (uintptr_t(pages) + GRANULARITY - 1) / GRANULARITY * GRANULARITY;
  madvise((void*)start, nbytes, MADV_NOHUGEPAGE);
  blocks()[start] = {nbytes, device};
  return (void*)start;
}

// The addresses are never used again, so a kernel or a graph that still has one crashes.
void forbid(void* start, size_t nbytes) {
  madvise(start, nbytes, MADV_DONTNEED);
  mprotect(start, nbytes, PROT_NONE);
}

void free_block(void* start) {
  host_waits_for_all();  // as CUDA does
  Block block = blocks().at(uintptr_t(start));
  blocks().erase(uintptr_t(start));
  forbid(start, block.nbytes);
  if (block.device != PINNED) charge(block.device, -block.nbytes);
}

void release(Physical* physical) {
  if (--physical->references > 0) return;
  charge(physical->block.device, -physical->block.nbytes);
  delete physical;
}

}  // namespace

bool is_known_to_cuda(const void* pointer) { return block_at(pointer); }

EXPORT bool simulator_is_known_to_cuda(const void* pointer) {
  LOCKED();
  return is_known_to_cuda(pointer);
}

// Gives whole pages back to the host, so that a large zeroed tensor takes none of its memory.
EXPORT void simulator_zero(char* start, size_t nbytes) {
  if (nbytes < 16 * PAGE) {
    memset(start, 0, nbytes);
    return;
  }
  char* first = (char*)((uintptr_t(start) + PAGE - 1) / PAGE * PAGE);
  char* last = (char*)(uintptr_t(start + nbytes) / PAGE * PAGE);
  memset(start, 0, first - start);
  madvise(first, last - first, MADV_DONTNEED);
  memset(last, 0, start + nbytes - last);
}

EXPORT cudaError_t cudaMalloc(void** pointer, size_t nbytes) {
  IN_CONTEXT();
  if (!charge(current_device(), nbytes)) return fail(cudaErrorMemoryAllocation);
  *pointer = new_block(nbytes, current_device());
  return cudaSuccess;
}

EXPORT cudaError_t cudaFree(void* pointer) {
  IN_CONTEXT();
  if (pointer) free_block(pointer);
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostAlloc(void** pointer, size_t nbytes, unsigned) {
  IN_CONTEXT();
  report_event("pinned " + std::to_string(nbytes));
  *pointer = new_block(nbytes, PINNED);
  return cudaSuccess;
}

EXPORT cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

EXPORT cudaError_t cudaHostRegister(void* pointer, size_t nbytes, unsigned) {
  IN_CONTEXT();
  if (block_at(pointer)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  report_event("registered " + std::to_string(nbytes));
  blocks()[uintptr_t(pointer)] = {nbytes, PINNED};
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostUnregister(void* pointer) {
  IN_CONTEXT();
  return blocks().erase(uintptr_t(pointer)) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

EXPORT cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  *on_device = on_host;
  return cudaSuccess;
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  LOCKED();
  const Block* block = block_at(pointer);
  bool is_on_device = block && block->device != PINNED;
  *found = {};
  found->type = is_on_device ? cudaMemoryTypeDevice
                : block      ? cudaMemoryTypeHost
                             : cudaMemoryTypeUnregistered;
  found->device = is_on_device ? block->device : current_device();
  found->devicePointer = block ? const_cast<void*>(pointer) : nullptr;
  found->hostPointer = is_on_device ? nullptr : const_cast<void*>(pointer);
  return initialize();
}

// Virtual memory, on which vLLM builds its KV cache and its sleep mode.

EXPORT CUresult cuMemGetAllocationGranularity(size_t* nbytes, const CUmemAllocationProp*,
                                              CUmemAllocationGranularity_flags) {
  *nbytes = GRANULARITY;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr* start, size_t nbytes, size_t, CUdeviceptr,
                                    unsigned long long) {
  LOCKED();
  *start = CUdeviceptr(new_block(nbytes, current_device(), PROT_NONE));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  LOCKED();
  blocks().erase(start);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t nbytes,
                            const CUmemAllocationProp* properties, unsigned long long) {
  LOCKED();
  int device = properties->location.id;
  if (!charge(device, nbytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = CUmemGenericAllocationHandle(new Physical{{nbytes, device}, 1});
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  LOCKED();
  release((Physical*)handle);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemMap(CUdeviceptr start, size_t nbytes, size_t,
                         CUmemGenericAllocationHandle handle, unsigned long long) {
  LOCKED();
  mapped()[start] = (Physical*)handle;
  mapped()[start]->references++;
  mprotect((void*)start, nbytes, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemUnmap(CUdeviceptr start, size_t nbytes) {
  LOCKED();
  host_waits_for_all();
  auto first = mapped().lower_bound(start), end = mapped().lower_bound(start + nbytes);
  for (auto each = first; each != end; ++each) release(each->second);
  mapped().erase(first, end);
  forbid((void*)start, nbytes);
  return CUDA_SUCCESS;
}
