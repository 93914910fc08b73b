// Streams, events and the state of a graph's capture. The Python half records and replays graphs.
#include <chrono>
#include <vector>

#include "simulator.h"

namespace {

using Time = std::chrono::steady_clock;

// How often a host that only polls is told "not yet". torch's allocators poll as they go, and an
// early "done" would order work by chance, and hide a race. A count, unlike a time, repeats.
const int POLLS_UNTIL_DONE = 100;

struct Event {
  Clock clock;
  Time::time_point recorded_at;
  long capture = 0;
  int polls = 0;
};

LASTING(captures, std::map<StreamId, long>)
// For each stream, the operation that keeps it busy until the host waits for it.
LASTING(stalls, Clock)
long streams_made = 0, captures_made = 0;

Event& event_of(cudaEvent_t event) { return *(Event*)event; }

bool is_stalled(const Clock& clock) {
  for (auto [stream, number] : stalls()) {
    bool comes_after = clock.count(stream) && clock.at(stream) >= number;
    if (comes_after && !host_knows({{stream, number}})) return true;
  }
  return false;
}

}  // namespace

long capture_of(StreamId stream) { return captures().count(stream) ? captures()[stream] : 0; }

cudaError_t refuse_in_capture() { return fail(cudaErrorStreamCaptureUnsupported); }

EXPORT long simulator_capture_of(cudaStream_t stream) {
  LOCKED();
  return capture_of(id_of(stream));
}

EXPORT void simulator_stall(cudaStream_t stream) {
  LOCKED();
  StreamId id = id_of(stream);
  note_operation(id, nullptr, 0, "a stall");
  stalls()[id] = clock_of(id)[id];
}

// Streams

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  IN_CONTEXT();
  *stream = cudaStream_t(++streams_made * 16);  // torch keeps flags in a stream's lowest bits
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, 0);
}

EXPORT cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  IN_CONTEXT();
  if (capture_of(id_of(stream))) return refuse_in_capture();
  host_waits_for(clock_of(id_of(stream)));
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  IN_CONTEXT();
  return is_stalled(clock_of(id_of(stream))) ? cudaErrorNotReady : cudaStreamSynchronize(stream);
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  IN_CONTEXT();
  if (!captures().empty()) return refuse_in_capture();
  host_waits_for_all();
  return cudaSuccess;
}

EXPORT CUresult cuCtxSynchronize() { return CUresult(cudaDeviceSynchronize()); }

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  IN_CONTEXT();
  merge(clock_of(id_of(stream)), event_of(event).clock);
  // Waiting for an event of a capture draws a stream into that capture.
  if (event_of(event).capture && !captures().empty()) {
    captures()[id_of(stream)] = event_of(event).capture;
  }
  return cudaSuccess;
}

// Events

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  IN_CONTEXT();
  *event = cudaEvent_t(new Event);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  IN_CONTEXT();
  event_of(event) = {clock_of(id_of(stream)), Time::now(), capture_of(id_of(stream))};
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  IN_CONTEXT();
  host_waits_for(event_of(event).clock);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  IN_CONTEXT();
  Event& polled = event_of(event);
  bool is_early = polled.polls++ < POLLS_UNTIL_DONE || is_stalled(polled.clock);
  return is_early && !host_knows(polled.clock) ? cudaErrorNotReady : cudaEventSynchronize(event);
}

EXPORT cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  using Milliseconds = std::chrono::duration<float, std::milli>;
  *ms = Milliseconds(event_of(end).recorded_at - event_of(start).recorded_at).count();
  return cudaSuccess;
}

// Graphs. A graph's handle is the number of its capture.

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  IN_CONTEXT();
  if (id_of(stream) == 0) return refuse_in_capture();
  captures()[id_of(stream)] = ++captures_made;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  IN_CONTEXT();
  long capture = capture_of(id_of(stream));
  std::erase_if(captures(), [&](auto& each) { return each.second == capture; });
  *graph = cudaGraph_t(capture);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = simulator_capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* graph,
                                            const cudaGraphNode_t** nodes,
                                            const cudaGraphEdgeData** edges, size_t* count) {
  long capture = simulator_capture_of(stream);
  if (id) *id = capture;
  if (graph) *graph = cudaGraph_t(capture);
  if (nodes) *nodes = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;  // or torch would warn of an empty graph
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                                 unsigned long long) {
  *ready = cudaGraphExec_t(graph);
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  report_event("replayed " + std::to_string(uintptr_t(graph)));
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }

EXPORT cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
