// Copies, which end as late as CUDA allows: when the host has waited for them.
//
// Until then, the pinned target of a copy to the host holds NaNs, and the pinned source of a copy
// to the device must not change. A copy to or from pageable memory ends at once, as in CUDA.
#include <cstring>
#include <list>
#include <vector>

#include "simulator.h"

EXPORT void simulator_zero(char* start, size_t nbytes);

namespace {

// A smaller source is not watched. vLLM rewrites such buffers in place, from step to step.
const size_t MIN_WATCHED_BYTES = 1024;

struct Copy {
  Clock end;
  bool is_to_host;
  char* pinned;
  std::vector<char> data;
  std::string name;
};

LASTING(unfinished, std::list<Copy>)
thread_local char caller[256];

// The bytes that a copy from here would read, once the earlier copies into this place have ended.
const void* after_earlier_copies(const void* source, size_t nbytes) {
  for (auto copy = unfinished().rbegin(); copy != unfinished().rend(); ++copy) {
    if (copy->is_to_host && copy->pinned == source && copy->data.size() >= nbytes) {
      return copy->data.data();
    }
  }
  return source;
}

}  // namespace

void end_copies_known_to_host() {
  unfinished().remove_if([](const Copy& copy) {
    if (!host_knows(copy.end)) return false;
    if (copy.is_to_host) {
      memcpy(copy.pinned, copy.data.data(), copy.data.size());
    } else if (memcmp(copy.pinned, copy.data.data(), copy.data.size()) != 0) {
      report_finding("race: the host changed the source of " + copy.name + " before its end");
    }
    return true;
  });
}

// Names the Python code behind this thread's next copies, for findings.
EXPORT void simulator_set_caller(const char* name) { strncpy(caller, name, sizeof caller - 1); }

EXPORT cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t nbytes,
                                   cudaMemcpyKind kind, cudaStream_t stream) {
  IN_CONTEXT();
  StreamId id = id_of(stream);
  bool is_to_host = kind == cudaMemcpyDeviceToHost, is_from_host = kind == cudaMemcpyHostToDevice;
  char* on_host = (char*)(is_to_host ? target : is_from_host ? source : nullptr);
  bool is_pinned = on_host && is_known_to_cuda(on_host);
  // The Python half records copies into a graph, along with its kernels.
  if (capture_of(id)) return on_host && !is_pinned ? refuse_in_capture() : cudaSuccess;

  std::string name = std::string("a copy in ") + caller;
  Range ranges[] = {{uintptr_t(source), is_from_host ? 0 : nbytes, false},
                    {uintptr_t(target), is_to_host ? 0 : nbytes, true}};
  note_operation(id, ranges, 2, name);

  const char* data = (const char*)after_earlier_copies(source, nbytes);
  size_t limit = setting("MAX_COMPUTED_BYTES");
  if (limit && nbytes > limit) {
    if (!is_to_host) simulator_zero((char*)target, nbytes);
  } else if (is_to_host && is_pinned) {
    unfinished().push_back({clock_of(id), true, on_host, {data, data + nbytes}, name});
    memset(target, 0xff, nbytes);
  } else {
    if (is_pinned && nbytes >= MIN_WATCHED_BYTES) {
      unfinished().push_back({clock_of(id), false, on_host, {data, data + nbytes}, name});
    }
    memmove(target, data, nbytes);
  }
  if (is_to_host && !is_pinned) host_waits_for(clock_of(id));
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpy(void* target, const void* source, size_t nbytes, cudaMemcpyKind kind) {
  if (cudaError_t error = cudaMemcpyAsync(target, source, nbytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

EXPORT cudaError_t cudaMemsetAsync(void* target, int value, size_t nbytes, cudaStream_t stream) {
  IN_CONTEXT();
  if (capture_of(id_of(stream))) report_finding("kernel did not run: a memset in a graph");
  Range range{uintptr_t(target), nbytes, true};
  note_operation(id_of(stream), &range, 1, "a memset");
  if (value == 0) {
    simulator_zero((char*)target, nbytes);
  } else {
    memset(target, value, nbytes);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemset(void* target, int value, size_t nbytes) {
  return cudaMemsetAsync(target, value, nbytes, nullptr);
}
