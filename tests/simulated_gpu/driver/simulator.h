// A stand-in for the CUDA runtime, the CUDA driver and NVML. tests/simulated_gpu/__init__.py says
// how it fits with the Python half. This header holds what the library's files share.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

// A global that is made on first use and never destroyed. Libraries call CUDA before main() and
// after it, when ordinary globals do not exist.
#define LASTING(name, ...)                \
  static __VA_ARGS__& name() {            \
    static auto* value = new __VA_ARGS__; \
    return *value;                        \
  }

// Opens a function that, in CUDA, would create the current device's context. Takes the lock.
#define IN_CONTEXT()                                                  \
  std::lock_guard<std::recursive_mutex> held(lock());                 \
  if (cudaError_t error = open_context(current_device())) return error
#define LOCKED() std::lock_guard<std::recursive_mutex> held(lock())

// settings.cpp: the machine's settings, and its logs.

std::recursive_mutex& lock();
long setting(const char* name);
std::string shared_folder();
// Something that would be a fault on a real GPU, or that makes this simulation worthless.
void report_finding(const std::string& text);
// Something that a test may want to count.
void report_event(const std::string& text);

// devices.cpp: GPUs, contexts, errors, and the memory that each process has on each GPU.

cudaError_t fail(cudaError_t error);
cudaError_t initialize();
cudaError_t open_context(int device);
int& current_device();
int gpu_of(int device);  // from its index in this process to its index in the machine
long total_bytes();
long used_bytes(int gpu);  // by all living processes
bool charge(int device, long nbytes);  // false if the GPU is full; a negative size gives memory back

// memory.cpp

bool is_known_to_cuda(const void* pointer);  // device memory, or pinned host memory

// ordering.cpp: which work is known to come before which.

using StreamId = uintptr_t;
// For each stream, how many of its operations are known to have ended.
using Clock = std::map<StreamId, long>;

struct Range {
  uintptr_t start;
  uintptr_t nbytes;
  uintptr_t is_written;
};

StreamId id_of(cudaStream_t stream);
Clock& clock_of(StreamId stream);
void merge(Clock& into, const Clock& other);
void note_operation(StreamId stream, const Range* ranges, int count, const std::string& name);
bool host_knows(const Clock& clock);
void host_waits_for(Clock clock);
void host_waits_for_all();

// copies.cpp

void end_copies_known_to_host();

// streams.cpp

long capture_of(StreamId stream);  // the graph that it records into, or 0
cudaError_t refuse_in_capture();
